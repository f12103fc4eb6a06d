"""The agent's two uses of a rollout: tokens for the TD layers, and the trial of a plan."""

from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tdformer.control.agent.actions import Actions
from tdformer.control.agent.guard import Unsafe
from tdformer.control.agent.plan import Plan
from tdformer.control.agent.visited import Visited
from tdformer.control.agent.window import Window
from tdformer.world.attention.fitting import Fitted
from tdformer.world.attention.model import AttentionModel, AttentionState
from tdformer.world.base import ModelState
from tdformer.world.rollouts import Act, Moment, Rollout

_WINDOW = 25  # steps of each run, in one round of policy iteration
_CHANCE_TO_CARRY_ON = 0.5  # from where the last round left a run
_TRACE = 0.93  # λ
_SLIP = 0.05  # the chance of a random action, which leaves a safety margin

_TRIALS = 48  # imagined episodes for each plan
_LONGEST_TRIAL = 400
_NEGLIGIBLE_CHANCE = 1e-3  # that a trial is still going


@dataclass(frozen=True, eq=False, kw_only=True)
class World:
    """A world is all that planning takes from one sample of the agent's experience."""

    fitted: Fitted
    visited: Visited
    model: AttentionModel
    actions: Actions
    window: Window
    unsafe: Unsafe | None

    def rollout(self, states: Tensor, act: Act, rng: np.random.Generator) -> Rollout:
        """Begin a noisy run at each of these standardised states."""
        model = self.model
        return Rollout(model, model.at(states), act, lambda x: model.shared_draws(len(x), rng))


class Tokens(NamedTuple):
    """Tokens are N imagined steps under the greedy action, with standardised states.

    Attributes:
        states, next_states: (N, d).
        rewards: (N,).
        discounts: γ times the chance that the episode goes on, (N,).
        traces: γλ if the next token continues this one, and otherwise 0, (N,).
    """

    states: Tensor
    rewards: Tensor
    next_states: Tensor
    discounts: Tensor
    traces: Tensor


def imagine_tokens(
    plan: Plan, world: World, positions: Tensor, rng: np.random.Generator
) -> tuple[Tokens, Tensor]:
    """Roll the plan out for a window of steps. A run whose episode ends starts afresh.

    Args:
        positions: where the last round left each run, (runs, d). Some start afresh at once.

    Returns:
        The tokens in order of run and step, and the runs' new positions.
    """
    runs = len(positions)
    fresh = world.visited.starts((_WINDOW + 1) * runs, rng).view(_WINDOW + 1, runs, -1)
    carries_on = _by_chance(_CHANCE_TO_CARRY_ON, runs, rng)
    greedy = _Greedy(plan, world)
    rollout = world.rollout(positions.where(carries_on[:, None], fresh[-1]), greedy, rng)

    by_step = []
    for index, moment in enumerate(islice(rollout, _WINDOW)):
        step = moment.step
        after_slips = _after_slips(moment, world, rng)
        survival = 1 - step.ending.float()
        goes_on = _by_chance(survival, runs, rng)
        is_continued = goes_on & (index < _WINDOW - 1)
        rewards = step.amounts[:, 0].float() - plan.penalties(step.next_state.observations)
        tokens = Tokens(
            states=_standardised(moment.state),
            # A slip counts by its expected cost, which has less noise than its draw.
            rewards=rewards - _SLIP * greedy.lead_over_random,
            next_states=_standardised(step.next_state),
            discounts=plan.gamma * survival,
            traces=_TRACE * plan.gamma * is_continued.float(),
        )
        by_step.append(tokens)
        rollout.state = world.model.at(after_slips)
        rollout.restart(~goes_on, world.model.at(fresh[index]))

    by_run = (torch.stack(field, dim=1).flatten(0, 1) for field in zip(*by_step, strict=True))
    return Tokens(*by_run), _standardised(rollout.state)


def trial_return(
    plan: Plan, world: World, steps: int, rng: np.random.Generator, act: Act | None = None
) -> float:
    """Return a plan's mean total reward over that many steps from real first states.

    The world may be newer than the plan's own dynamics. If another policy is to `act`, the plan
    gives only the penalties.
    """

    def planned(state: ModelState, runs: Tensor) -> Tensor:
        return plan.act(state.observations, world.actions)

    rollout = world.rollout(world.visited.first_states(_TRIALS, rng), act or planned, rng)
    survival = torch.ones(_TRIALS, dtype=torch.float64)
    total = 0.0
    for moment in islice(rollout, min(steps, _LONGEST_TRIAL)):
        step = moment.step
        rewards = step.amounts[:, 0] - plan.penalties(step.next_state.observations)
        total += float(survival @ rewards)
        survival = survival * (1 - step.ending)
        if survival.max() < _NEGLIGIBLE_CHANCE:
            break
    return total / _TRIALS


class _Greedy:
    """It takes the best actions of a plan that was made for the world's own dynamics.

    Attributes:
        lead_over_random: the best Q less the mean Q in each of the latest states, (N,).
    """

    lead_over_random: Tensor

    def __init__(self, plan: Plan, world: World) -> None:
        self._plan = plan
        self._model = world.model
        self._actions = world.actions

    def __call__(self, state: ModelState, runs: Tensor) -> Tensor:
        q = self._plan.q(self._model.predict(state), self._actions.probes)
        self.lead_over_random = q.amax(dim=1) - q.mean(dim=1)
        return self._actions.best(q)


def _after_slips(moment: Moment, world: World, rng: np.random.Generator) -> Tensor:
    """Return the next states (N, d), with a few moved to where a random action would have led."""
    actions = world.actions
    runs = len(moment.runs)
    random_actions = actions.random(runs, rng)
    slips = _by_chance(_SLIP, runs, rng)
    taken = random_actions.where(slips[:, None], moment.actions)
    change_of_basis = actions.basis(taken) - actions.basis(moment.actions)
    shifts = world.model.predict(moment.state).under(change_of_basis)[:, :-1]
    return world.model.dynamics.within_range(_standardised(moment.step.next_state) + shifts)


def _by_chance(chance: float | Tensor, count: int, rng: np.random.Generator) -> Tensor:
    return torch.from_numpy(rng.random(count)) < chance


def _standardised(state: ModelState) -> Tensor:
    assert isinstance(state, AttentionState)
    return state.standardised
