"""Trajectories from a task source. They depend only on the seed and the step, so runs resume."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import count

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from tdformer.pretraining.recipe import Recipe
from tdformer.support.messages import InputError, option
from tdformer.td.transitions import Transitions, each_part

Source = Callable[[int, int, np.random.Generator], Transitions]

# Sampling is a loop over time, so many draws of tasks share one call.
_TRANSITIONS_PER_CALL = 40_000


def streams(
    source: Source,
    recipe: Recipe,
    seeds: Sequence[int],
    first: int,
    width: int | None,
    like: Tensor,
) -> Iterator[Transitions]:
    """Draw number `first` and those after it, each of shape (seeds, tasks, length)."""
    draws = max(1, _TRANSITIONS_PER_CALL // (recipe.tasks * _length(recipe)))
    for block in count(first // draws):
        samples = [
            sample(source, recipe, draws * recipe.tasks, width, [seed, block]).to(like.dtype)
            for seed in seeds
        ]
        widest = max(each.states.shape[-1] for each in samples)
        widened = [vars(_widened(each, widest)) for each in samples]
        parts = {
            name: torch.stack([each[name].unflatten(0, (draws, -1)) for each in widened], dim=1)
            for name in widened[0]
        }
        drawn = Transitions(**parts).to(like.device)
        for draw in range(max(first - block * draws, 0), draws):
            yield drawn[draw]


def _widened(drawn: Transitions, width: int) -> Transitions:
    room = (0, width - drawn.states.shape[-1])
    return replace(drawn, states=pad(drawn.states, room), next_states=pad(drawn.next_states, room))


def sample(
    source: Source, recipe: Recipe, tasks: int, width: int | None, seed: list[int]
) -> Transitions:
    drawn = source(tasks, _length(recipe), np.random.default_rng(seed))
    if width is None and isinstance(drawn, Transitions):  # the model takes any
        width = drawn.states.shape[-1]
    wanted = (tasks, _length(recipe), width)
    if not isinstance(drawn, Transitions) or drawn.states.shape != wanted:
        given = type(drawn).__name__
        if isinstance(drawn, Transitions):
            given = f"states of shape {tuple(drawn.states.shape)}"
        raise InputError(
            f"The task source returned {given}. It must return td.Transitions with states "
            f"(count, length, the model's state_dim), here {wanted}."
        )
    parts = (drawn.states, drawn.rewards, drawn.next_states)
    discounted = (drawn.discounts >= 0) & (drawn.discounts <= 1)
    counted = (drawn.counts == 1) | (drawn.counts == 0) & bool(recipe.held_out)
    if not (sum(x.sum() for x in parts) * 0 == 0 and (discounted & counted).all()):
        raise InputError(
            "The task source must return finite numbers, discounts from 0 to 1, and no counts. "
            f"With {option('held_out')}, it may pad with counts of 0."
        )
    return each_part(drawn, Tensor.detach)


def _length(recipe: Recipe) -> int:
    return recipe.context + (recipe.held_out or recipe.windows * recipe.steps_per_task)
