"""Q-learning, SARSA and the evaluation of a fixed policy as one plain loop, from Q = 0."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from tdformer.support.checks import real, require, require_positive, require_whole
from tdformer.support.messages import InputError
from tdformer.td.algorithms import StepSize, schedule
from tdformer.td.transitions import Transitions, as_floats, as_queries

# "greedy", "logged", or a function from states (..., d) to each action's chance, (..., A).
Policy = str | Callable[[Tensor], Any]

SHARPNESS = 30.0  # another action then gets e^−30 of the attention, which makes a table
BETA = 1000.0


def q_learning(
    context: Transitions,
    queries: Any,
    steps: int,
    *,
    actions: int,
    policy: Policy = "greedy",
    beta: float = BETA,
    sharpness: float = SHARPNESS,
    sink_value: float | None = None,
    sink_count: float = 1.0,
    step_size: StepSize = 1.0,
) -> Tensor:
    """Q(x) ← Q(x) + α Σ_i K(x_i, x) δ_i, where δ_i = r_i + γ_i Σ_b π(b | s'_i) Q(s'_i, b) − Q(x_i).

    x is a state joined to a one-hot action. K(·, x) is the softmax of −sharpness ‖x − ·‖² / 2.

    Args:
        context: transitions with `actions`.
        queries: states, (..., q, d), or (q, d) for all tasks alike.
        steps: L.
        actions: A, how many there are.
        policy: π. "greedy" is softmax(βQ), which gives Q-learning. "logged" is the action that
            came next, which gives SARSA. A function of states gives a fixed policy's chances.
        beta: β. At 0 the greedy policy is the uniform one.
        sink_value: if given, every x has `sink_count` more visits that pay this and terminate.
        step_size: α, or one for each step.

    Returns:
        (L + 1, ..., q, A): the action values at the queries after 0, 1, …, L steps.
    """
    check_settings(actions, policy, beta, sharpness, sink_value, sink_count)
    taken = one_hot_actions(context, actions)
    n = context.rewards.shape[-1]
    states = torch.cat([context.states, context.next_states, as_queries(queries, context)], dim=-2)

    # From each of those states, with each action, to each transition: (..., states, A, n).
    state_gaps = (states[..., :, None, :] - context.states[..., None, :, :]).square().sum(dim=-1)
    action_gaps = 2 * (1 - taken.mT)
    scores = -sharpness / 2 * (state_gaps[..., :, None, :] + action_gaps[..., None, :, :])
    scores = scores + context.counts.log()[..., None, None, :]
    sink_score = -math.inf if sink_value is None else math.log(sink_count)
    attention = pad(scores, (0, 1), value=sink_score).softmax(dim=-1)
    to_transitions = attention[..., :n].flatten(-3, -2).contiguous()
    to_sink = attention[..., n]

    fixed_chances, has_target = fixed_policy(context, policy, actions)
    values = torch.zeros_like(to_sink)
    history = [values[..., 2 * n :, :]]
    for size in schedule(step_size, steps):
        now, ahead = values[..., :n, :], values[..., n : 2 * n, :]
        chances = (beta * ahead).softmax(dim=-1) if fixed_chances is None else fixed_chances
        targets = context.rewards + context.discounts * (chances * ahead).sum(dim=-1)
        errors = has_target * (targets - (taken * now).sum(dim=-1))
        update = (to_transitions @ errors[..., None]).view_as(values)
        if sink_value is not None:
            update = update + to_sink * (sink_value - values)
        values = values + size * update
        history.append(values[..., 2 * n :, :])
    return torch.stack(history)


def fixed_policy(
    context: Transitions, policy: Policy, actions: int
) -> tuple[Tensor | None, Tensor]:
    """Return π(· | s'_i), (..., n, A), and a 1 for each transition that has a target, (..., n).

    The greedy policy is not fixed, so it gives None. SARSA has no target where the context does
    not show the next action, which is at its end and where an episode was cut off.
    """
    everywhere = torch.ones_like(context.rewards)
    if callable(policy):
        chances = as_floats(policy(context.next_states), like=context.states)
        fits = chances.shape == (*everywhere.shape, actions)
        if not (fits and (chances >= 0).all() and ((chances.sum(dim=-1) - 1).abs() < 1e-5).all()):
            raise InputError(
                f"For states {tuple(context.states.shape)} the policy returned "
                f"{tuple(chances.shape)}. It must return {actions} chances for each that sum to 1."
            )
        return chances, everywhere
    if policy == "greedy":
        return None, everywhere
    joins = (context.next_states[..., :-1, :] == context.states[..., 1:, :]).all(dim=-1)
    goes_on = pad(joins & (context.counts[..., 1:] > 0), (0, 1))
    next_actions = one_hot_actions(context, actions).roll(-1, dims=-2)
    return next_actions, everywhere * (goes_on | (context.discounts == 0))


def one_hot_actions(context: Transitions, actions: int) -> Tensor:
    """Return the context's actions, (..., n, A), in the dtype of its states."""
    if context.actions is None:
        raise InputError(
            "The transitions have no actions. Give td.Transitions(..., actions=), or a source "
            "such as tasks.RandomMDPs."
        )
    if ((context.actions < 0) | (context.actions >= actions)).any():
        raise InputError(
            f"The transitions have actions from {int(context.actions.min())} to "
            f"{int(context.actions.max())}, and the model has {actions}. Number them from 0, and "
            "give the model as many as the task has."
        )
    return one_hot(context.actions, actions).to(context.states)


def check_settings(
    actions: int,
    policy: Policy,
    beta: float,
    sharpness: float,
    sink_value: float | None,
    sink_count: float,
) -> None:
    require_whole("actions", actions)
    is_policy = callable(policy) or (isinstance(policy, str) and policy in ("greedy", "logged"))
    require("policy", policy, is_policy, '"greedy", "logged", or a function of states')
    require("beta", beta, math.isfinite(real(beta)), f"a finite number, such as {BETA:g}")
    require_positive("sharpness", sharpness)
    is_value = sink_value is None or math.isfinite(real(sink_value))
    require("sink_value", sink_value, is_value, "a finite number, or None for no sink")
    require_positive("sink_count", sink_count)
