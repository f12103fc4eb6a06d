"""How much of a value rests on continuous states that the log never goes on from.

A smooth fit extends over such states without complaint, so this check does not use the fit.
"""

from dataclasses import replace

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from tdformer.evaluation.anchors import Anchors
from tdformer.evaluation.bounds import steps_worth
from tdformer.evaluation.context import CHUNK, Context

_SAMPLE = 15_000
_MOST_ANCHORS = 2000
_NEIGHBOURS = 10
_EDGE = 0.005  # this share of the log, at either end of a column, counts as its edge
_NOISE_FLOOR = 0.05
# Some final states are at the edge by chance alone. This many times as many are excused.
_CHANCE_EXITS = 3


def share_beyond_horizon(
    context: Context, anchors: Anchors, horizon: int | None, rng: np.random.Generator
) -> float:
    """`share_beyond_log`, of only as much of the future as a horizon leaves."""
    if horizon is not None and anchors.weight.any():
        gamma = float(context.discounts.max())
        steps_left = 1 + round(
            float(anchors.weight @ anchors.stage.double() / anchors.weight.sum())
        )
        part_left = steps_worth(gamma, steps_left) / steps_worth(gamma, horizon)
        context = context.looking_ahead(steps_left)
        anchors = replace(anchors, weight=anchors.weight * part_left)
    return share_beyond_log(context, anchors, rng)


def share_beyond_log(context: Context, anchors: Anchors, rng: np.random.Generator) -> float:
    """The discounted share of the future, from the anchors on, spent beyond the log's edge.

    Runs are stitched together: from each cut-off, carry on along the runs of the nearest logged
    states. If the process has settled, that wanders over the whole log. If it is still drifting,
    or spreading, it piles up on the cut-offs at the edge of some column.
    """
    context = context.sample(_SAMPLE, rng)
    chosen = anchors.weight.nonzero()[:, 0]
    ends, sources = (~context.is_source).nonzero()[:, 0], context.is_source.nonzero()[:, 0]
    if not (len(chosen) and len(ends)):
        return 0.0
    chosen = chosen[rng.permutation(len(chosen))[:_MOST_ANCHORS]]
    tail = float(anchors.weight.mean())
    nodes = torch.cat([context.states[ends], anchors.states[chosen]])

    # Distances are in units of a column's usual step, so that slow columns count the most.
    moves = context.states.diff(dim=0)[context.discounts[:-1] > 0]
    stride = moves.square().mean(dim=0).sqrt().nan_to_num(1).clamp(min=0.1)
    nearest = sources[_nearest(nodes / stride, context.states[sources] / stride, _NEIGHBOURS)[1]]
    stop = context.stops(nearest)
    gamma = min(float(context.discounts.max()), 1 - 1e-6)
    chance = gamma ** (stop - nearest).double() * ~context.is_source[stop] / nearest.shape[1]
    arrivals = (
        torch.searchsorted(ends, stop).ravel(),
        torch.arange(len(nodes)).repeat_interleave(nearest.shape[1]),
    )
    onward = scipy.sparse.csr_array(
        (chance.ravel().numpy(), (arrivals[0].numpy(), arrivals[1].numpy())),
        (len(nodes), len(nodes)),
    )
    first = np.zeros(len(nodes))
    first[len(ends) :] = (anchors.weight[chosen] / anchors.weight[chosen].sum() * tail).numpy()
    visits = _expected_visits(onward, first)

    low, high = torch.from_numpy(np.quantile(context.states[sources], [_EDGE, 1 - _EDGE], axis=0))
    outside = ((nodes < low - 1e-9) | (nodes > high + 1e-9)).double()
    if anchors.token is None:  # `unfamiliar_share` judges the user's own states
        outside[len(ends) :] = 0
    excused = _CHANCE_EXITS * (2 * _EDGE + 1 / max(len(ends), 10))
    exits = float((visits @ outside).max() - excused * visits.sum())
    share = tail * exits / (tail + exits) if exits > 0 else 0.0
    return share if share > _NOISE_FLOOR else 0.0


def unfamiliar_share(context: Context, states: Tensor, rng: np.random.Generator) -> float:
    """The share of `states` much farther from the log than its own states are from each other."""
    logged = context.sample(_SAMPLE, rng)
    return share_far_from(logged.states[logged.is_source], states, rng)


def share_far_from(sources: Tensor, states: Tensor, rng: np.random.Generator) -> float:
    spaced = sources[rng.permutation(len(sources))[:1000]]
    usual_gap = float(_nearest(spaced, spaced, 2)[0][:, -1].quantile(0.95))
    gaps = _nearest(states[rng.permutation(len(states))[:_MOST_ANCHORS]], sources, 1)[0]
    return float((gaps > max(2 * usual_gap, 0.5)).double().mean())


def _nearest(queries: Tensor, points: Tensor, count: int) -> tuple[Tensor, Tensor]:
    found = [
        torch.cdist(chunk, points).topk(min(count, len(points)), largest=False)
        for chunk in queries.split(CHUNK // 4)
    ]
    return torch.cat([part.values for part in found]), torch.cat([part.indices for part in found])


def _expected_visits(onward: scipy.sparse.csr_array, first: np.ndarray) -> Tensor:
    """Σ_k onwardᵏ first. A thousand stitches settle it, or show that it never would."""
    visits = first
    for _ in range(1000):
        visits, previous = first + onward @ visits, visits
        if (visits - previous).sum() < 1e-6:
            break
    return torch.from_numpy(visits)
