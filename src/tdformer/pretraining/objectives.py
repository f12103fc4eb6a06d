"""What a step of pretraining lowers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tdformer.models.adaptive.model import AdaptiveTDTransformer
from tdformer.models.base import TDTransformer, windows
from tdformer.models.chain_of_thought import ChainOfThoughtTDTransformer
from tdformer.pretraining.control_losses import LOSSES
from tdformer.pretraining.members import Members
from tdformer.pretraining.recipe import Recipe
from tdformer.support.arrays import Array, as_array, library_of
from tdformer.support.checks import require
from tdformer.support.messages import InputError, option
from tdformer.td.measures import eun
from tdformer.td.transitions import Transitions

_LEAST_ERROR = 1e-4  # of the targets' variance; a task that is solved gets no more effort
_EARLY_BLOCKS = 0.15  # the weight of each, beside the last block's 1

# From a range of windows to each seed's loss and to the gradient of each parameter.
Objective = Callable[[int, int], tuple[Array, list[Array]]]


def objective(model: TDTransformer, stream: Transitions, recipe: Recipe) -> Objective:
    if isinstance(model, Members) and (recipe.objective != "td" or _reads_actions(model, stream)):
        return _of_each_member(model, stream, recipe)
    if isinstance(model, Members) and isinstance(model.members[0], AdaptiveTDTransformer):
        remedy = "the number of each task's transitions to predict, such as 128"
        require(option("held_out"), recipe.held_out, recipe.held_out > 1, remedy)
        return _log_error_of_blocks(model, stream, recipe.context)
    if recipe.held_out:
        return _held_out_td_error(model, stream, recipe.context)
    if isinstance(model, ChainOfThoughtTDTransformer):
        return _update_norm(model, lambda x: model.generate(x)[-1], stream, recipe.context)
    if isinstance(model, Members) and isinstance(model.members[0], ChainOfThoughtTDTransformer):
        return _update_norm(model, model.last_iterate, stream, recipe.context)
    return _td_error(model, stream, recipe.context)


def _reads_actions(model: Members, stream: Transitions) -> bool:
    """These two have losses of their own, which take no notice of actions."""
    of_states = AdaptiveTDTransformer | ChainOfThoughtTDTransformer
    return stream.actions is not None and not isinstance(model.members[0], of_states)


def _of_each_member(model: Members, stream: Transitions, recipe: Recipe) -> Objective:
    """A loss on tasks with actions, or the user's own."""
    for name in ("windows", "steps_per_task"):
        remedy = "1, since only TD without actions slides a window"
        require(option(name), getattr(recipe, name), getattr(recipe, name) == 1, remedy)
    if isinstance(recipe.objective, str) and stream.actions is None:
        raise InputError(
            f"{option('objective')} {recipe.objective!r} needs tasks with actions. Give a source "
            "such as tasks.Bandits, or return td.Transitions(..., actions=)."
        )

    def loss(member: Any, _: int, tasks: Transitions) -> Tensor:
        if isinstance(recipe.objective, str):
            return LOSSES[recipe.objective](member, tasks, recipe)
        found = recipe.objective(member, tasks)
        if not (isinstance(found, Tensor) and found.numel() == 1 and found.requires_grad):
            raise InputError(
                "The objective must return one number as a tensor that has the model's gradient, "
                "such as the mean of its errors."
            )
        return found.reshape(())

    # As without actions, TD follows half the gradient of its squared error.
    slope = 0.5 if recipe.objective == "td" else 1.0

    def measure(first: int, stop: int) -> tuple[Array, list[Array]]:
        losses = model.by_seed(loss, stream)
        return as_array(losses), model._gradients(losses, torch.full_like(losses, slope))

    return measure


def _held_out_td_error(model: TDTransformer, stream: Transitions, context: int) -> Objective:
    def measure(first: int, stop: int) -> tuple[Array, list[Array]]:
        rest = stream[:, :, context:]
        queries = torch.cat([rest.states, rest.next_states], dim=-2)
        now, after = model(stream[:, :, :context], queries).chunk(2, dim=-1)
        errors = rest.rewards + rest.discounts * after.detach() - now
        losses = (rest.counts * errors.square()).sum(dim=(1, 2)) / rest.counts.sum(dim=(1, 2))
        return as_array(losses), model._gradients(losses, torch.full_like(losses, 0.5))

    return measure


def _log_error_of_blocks(model: Members, stream: Transitions, context: int) -> Objective:
    """The logarithm of the held-out TD error, so that easy and hard tasks count alike."""

    def loss(member: AdaptiveTDTransformer, task: Transitions) -> Tensor:
        rest = task[context:][task.counts[context:] > 0]
        values = member._by_block(task[:context], torch.cat([rest.states, rest.next_states]))
        now, after = values.chunk(2, dim=1)
        targets = rest.rewards + rest.discounts * after.detach()
        errors = (targets - now).square().mean(dim=1) / targets.var(dim=1)
        logs = (errors + _LEAST_ERROR).log() / 2
        return logs[-1] + _EARLY_BLOCKS * logs[:-1].sum()

    def of_tasks(member: AdaptiveTDTransformer, _: int, tasks: Transitions) -> Tensor:
        return torch.stack([loss(member, tasks[i]) for i in range(len(tasks.rewards))])

    def measure(first: int, stop: int) -> tuple[Array, list[Array]]:
        losses = model._each(of_tasks, stream).mean(dim=(1, 2))
        return as_array(losses), model._gradients(losses, torch.ones_like(losses))

    return measure


def _td_error(model: TDTransformer, stream: Transitions, context: int) -> Objective:
    """The squared TD error of the transition after each window, and half its semi-gradient.

    The next window predicts the target, which is held fixed. That takes a second query only
    where an episode was cut off, so that the next state is not where the stream goes on.
    """
    rewards, discounts = (as_array(x)[..., context:] for x in (stream.rewards, stream.discounts))
    reached = stream.next_states[..., context - 1 :, :]
    left = torch.cat([stream.states[..., context:, :], reached[..., -1:, :]], dim=-2)
    goes_on = not (as_array(reached - left)[..., 1:, :] * discounts[..., None]).any()
    queries = left[..., None, :] if goes_on else torch.stack([left, reached], dim=-2)
    predict = model._slide(stream, queries)

    def measure(first: int, stop: int) -> tuple[Array, list[Array]]:
        values, pull_back = predict(slice(first, stop + 1))
        targets = rewards[..., first:stop] + discounts[..., first:stop] * values[..., 1:, -1]
        excess = values[..., :-1, 0] - targets
        slope = library_of(values).zeros_like(values)
        slope[..., :-1, 0] = share = excess / (excess.shape[1] * excess.shape[2])
        return (share * excess).sum((1, 2)), pull_back(slope)

    return measure


def _update_norm(
    model: TDTransformer, think: Callable[[Transitions], Tensor], stream: Transitions, context: int
) -> Objective:
    def measure(first: int, stop: int) -> tuple[Array, list[Array]]:
        prompts = windows(stream, context, slice(first, stop))
        losses = eun(think(prompts), prompts).mean(dim=(1, 2))
        return as_array(losses), model._gradients(losses, torch.ones_like(losses))

    return measure
