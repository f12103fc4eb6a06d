"""The algorithms that `closest_algorithms` tries, each with the settings that it may tune."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from tdformer import td
from tdformer.td.transitions import Transitions

Grid = dict[str, tuple[float, ...]]


@dataclass(frozen=True)
class Algorithm:
    """`run(depth, **settings)` gives the outputs after 0, 1, …, depth steps.

    `grid` has the values of each setting from which the search starts.
    """

    name: str
    run: Callable[..., Tensor]
    grid: Grid


_STEP_SIZES: Grid = {"step_size": (0.1, 0.4, 1.0)}


def of_states(context: Transitions, queries: Tensor) -> list[Algorithm]:
    """Return the algorithms that give state values."""
    spread = _spread(context)
    scales: Grid = {"scale": (0.5 / spread, 4 / spread, 32 / spread)}
    bandwidths: Grid = {"bandwidth": tuple(factor * spread**0.5 for factor in (0.2, 0.6, 2))}

    def linear(depth: int, step_size: float) -> Tensor:
        weights = td.batch_td(context, depth, step_size=step_size)
        return (queries @ weights[..., None])[..., 0]

    def softmax(depth: int, step_size: float, scale: float) -> Tensor:
        score = td.DotProductScore(scale)
        return td.softmax_td(context, queries, depth, score=score, step_size=step_size)

    def backup(depth: int, scale: float) -> Tensor:
        return td.softmax_backup(context, queries, depth, score=td.DotProductScore(scale))

    def kernel(depth: int, step_size: float, bandwidth: float) -> Tensor:
        gaussian = td.GaussianKernel(bandwidth)
        return td.kernel_td(context, queries, depth, kernel=gaussian, step_size=step_size)

    return [
        Algorithm("linear TD", linear, {"step_size": (0.1 / spread, 0.5 / spread, 2 / spread)}),
        Algorithm("softmax backup", backup, scales),
        Algorithm("softmax TD", softmax, _STEP_SIZES | scales),
        Algorithm("kernel TD", kernel, {"step_size": (0.3, 1.0, 4.0)} | bandwidths),
    ]


def of_actions(context: Transitions, queries: Tensor, actions: int) -> list[Algorithm]:
    """Return the algorithms that give action values."""
    run = partial(td.q_learning, context, queries, actions=actions)
    grid: Grid = _STEP_SIZES | {"sharpness": (1.0, 5.0, 30.0)}
    largest = float(context.rewards.abs().max()) or 1.0
    sink: Grid = {"sink_value": (largest,), "sink_count": (0.5,)}
    return [
        Algorithm("Q-learning", run, grid),
        Algorithm("SARSA", partial(run, policy="logged"), grid),
        Algorithm("TD of the uniform policy", partial(run, beta=0), grid),
        Algorithm("Q-learning with a sink", run, grid | sink),
    ]


def mean_reward(context: Transitions) -> Tensor:
    """Return what is left of TD for a model that ignores states and actions, (tasks,)."""
    ending = (context.counts * (1 - context.discounts)).sum(dim=-1)
    return torch.nan_to_num((context.counts * context.rewards).sum(dim=-1) / ending, 0, 0, 0)


def _spread(context: Transitions) -> float:
    """Return the states' mean squared distance from their centre, or 1 if they have none."""
    return float(context.states.var(dim=-2, correction=0).sum(dim=-1).mean()) or 1.0
