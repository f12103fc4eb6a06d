"""The losses on tasks with actions. Each takes one seed's model and its tasks, (tasks, length)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tdformer.models.calling import check_outputs, require_action_outputs
from tdformer.pretraining.recipe import Recipe
from tdformer.support.messages import InputError, option
from tdformer.td.control import one_hot_actions
from tdformer.td.transitions import Transitions

_PREDICTED = 16  # the most transitions that are predicted from one prefix
_TIE = 1e-6  # of the largest optimal value: actions that are this near to the best are optimal too


def td_error(model: Any, tasks: Transitions, recipe: Recipe) -> Tensor:
    """The squared error to r + γ max_b Q(s', b), which is held fixed, or to r + γ v(s')."""
    outputs, steps = _predictions(model, tasks, recipe, ("states", "next_states"), _PREDICTED)
    now, after = outputs.unbind(dim=2)
    if now.ndim == 3:
        now = (one_hot_actions(steps, now.shape[-1]) * now).sum(dim=-1)
        after = after.amax(dim=-1)
    errors = steps.rewards + steps.discounts * after.detach() - now
    return _mean(errors.square(), steps)


def optimal_action(model: Any, tasks: Transitions, recipe: Recipe) -> Tensor:
    """The cross-entropy to a state's optimal actions, among which the label is shared evenly."""
    if tasks.optimal_values is None:
        raise InputError(
            f"{option('objective')} 'optimal-action' needs labels. Give a source such as "
            "tasks.Bandits, or return td.Transitions(..., actions=, optimal_values=)."
        )
    outputs, steps = _predictions(model, tasks, recipe, ("states",), _PREDICTED)
    logits, values = outputs[:, :, 0], steps.optimal_values
    assert values is not None
    require_action_outputs(logits, values.shape[-1])
    shortfall = values.amax(dim=-1, keepdim=True) - values
    is_best = shortfall <= _TIE * values.abs().amax(dim=-1, keepdim=True)
    return _cross_entropy(logits, is_best / is_best.sum(dim=-1, keepdim=True), steps)


def distillation(model: Any, tasks: Transitions, recipe: Recipe) -> Tensor:
    """The cross-entropy to the action that a learner took next."""
    # Only the very next action was chosen from this context.
    outputs, steps = _predictions(model, tasks, recipe, ("states",), most=1)
    logits = outputs[:, :, 0]
    if logits.ndim != 3:
        raise InputError(
            f"{option('objective')} 'distillation' needs a model that returns a number for each "
            "action, (tasks, queries, actions)."
        )
    return _cross_entropy(logits, one_hot_actions(steps, logits.shape[-1]), steps)


LOSSES: dict[str, Callable[[Any, Transitions, Recipe], Tensor]] = {
    "td": td_error,
    "optimal-action": optimal_action,
    "distillation": distillation,
}


def _predictions(
    model: Any, tasks: Transitions, recipe: Recipe, asked: tuple[str, ...], most: int
) -> tuple[Tensor, Transitions]:
    """Return outputs (tasks, p, len(asked), ...) for p transitions, and those transitions.

    Each is predicted from earlier ones alone. A model that plays meets contexts of every length,
    so without `held_out` it learns from all prefixes: at once if it is causal, or else from a
    random one in each step.
    """

    def queries(steps: Transitions) -> Tensor:
        return torch.stack([getattr(steps, name) for name in asked], dim=2)

    is_causal = hasattr(model, "stepwise") and getattr(model, "actions", True)
    if is_causal and not recipe.held_out:
        steps = tasks[:, 1:]
        outputs = model.stepwise(tasks[:, :-1], queries(steps))
        check_outputs(outputs, queries(steps), may_have_actions=True)
        return outputs, steps

    cut = recipe.context if recipe.held_out else int(torch.randint(recipe.context, ())) + 1
    steps = tasks[:, cut : cut + (recipe.held_out or most)]
    points = queries(steps).flatten(1, 2)
    outputs = model(tasks[:, :cut], points)
    check_outputs(outputs, points, may_have_actions=True)
    return outputs.unflatten(1, (-1, len(asked))), steps


def _cross_entropy(logits: Tensor, labels: Tensor, steps: Transitions) -> Tensor:
    return _mean(-(labels * logits.log_softmax(dim=-1)).sum(dim=-1), steps)


def _mean(losses: Tensor, steps: Transitions) -> Tensor:
    return (steps.counts * losses).sum() / steps.counts.sum()
