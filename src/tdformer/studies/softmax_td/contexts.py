"""Tasks that meet the diagonality condition, and long contexts merged into a few tokens."""

import numpy as np
import torch
from torch import Tensor

from tdformer.tasks import BoyanChains, MRPs
from tdformer.td import DotProductScore, Transitions, diagonality
from tdformer.td.kernels import Kernel

CHAINS = BoyanChains(states=10, features=16, unit_features=True)
SCORE_SCALE, EDGE_MARGIN = 16.0, 0.005


def diagonal_tasks(count: int, rng: np.random.Generator) -> tuple[MRPs, Tensor]:
    """Those of `count` chains that meet the condition under A = I, and their margins."""
    tasks = CHAINS.draw(count, rng)
    margin = margins(tasks, SCORE_SCALE)
    parts = (SCORE_SCALE**0.5 * tasks.features, tasks.rewards, tasks.moves, tasks.start)
    features, rewards, moves, start = (part[margin > 0] for part in parts)
    return MRPs(features, rewards, moves, start, tasks.gamma), margin[margin > 0]


def edge_tasks(count: int, rng: np.random.Generator) -> tuple[MRPs, Tensor]:
    """Such chains, each with its features shrunk until it only just meets the condition."""
    tasks, margin = diagonal_tasks(count, rng)
    low, high = torch.zeros_like(margin), torch.ones_like(margin)

    def shrunk(factor: Tensor) -> MRPs:
        features = factor[:, None, None] * tasks.features
        return MRPs(features, tasks.rewards, tasks.moves, tasks.start, tasks.gamma)

    for _ in range(20):
        meets = margins(shrunk(middle := (low + high) / 2), 1.0) >= EDGE_MARGIN
        low, high = low.where(meets, middle), middle.where(meets, high)
    return shrunk(high), margins(shrunk(high), 1.0)


def margins(tasks: MRPs, score: Kernel | float) -> Tensor:
    """Under that score, or that multiple of the dot product."""
    score = score if callable(score) else DotProductScore(score)
    return diagonality(
        tasks.features, tasks.gamma, distribution=tasks.stationary, score=score
    ).margin


def endless(tasks: MRPs) -> Transitions:
    """The limit of a trajectory as n grows."""
    return _counted(tasks, tasks.stationary[..., None] * tasks.moves)


def merged(tasks: MRPs, path: Tensor) -> Transitions:
    """A trajectory as the count of each distinct transition, which a masked model reads alike."""
    m = tasks.rewards.shape[1]
    pairs = m * path[:, :-1] + path[:, 1:]
    counts = (
        torch.zeros(len(tasks), m * m)
        .double()
        .scatter_add_(1, pairs, torch.ones(pairs.shape).double())
    )
    return _counted(tasks, counts.view(-1, m, m))


def worst_error(values: Tensor, tasks: MRPs) -> Tensor:
    return (values - tasks.values).abs().amax(dim=-1)


def _counted(tasks: MRPs, counts: Tensor) -> Transitions:
    here, there = counts.any(dim=0).nonzero().T
    features = tasks.features
    return Transitions(
        features[:, here],
        tasks.rewards[:, here],
        features[:, there],
        tasks.gamma,
        counts[:, here, there],
    )
