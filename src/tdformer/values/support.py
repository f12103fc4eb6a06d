"""How much of a value rests on continuous states that the log does not go on from.

A smooth fit extends over those without complaint, so these checks look at the log's neighbours.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from tdformer.logs.columns import Floats
from tdformer.logs.streaming.piece import WEIGHTS
from tdformer.settings.arguments import Settings
from tdformer.settings.thresholds import (
    CONTEXT_TOKENS,
    EDGE,
    FAR_GAP,
    FEW_GROUPS,
    LEAST_GAP,
    LONGEST_ROLLOUT,
    NOTABLE,
    PROBES,
    SURE_ERRORS,
    WINDOW,
)
from tdformer.td.context import Context
from tdformer.transitions.layout import tails
from tdformer.transitions.log import Log
from tdformer.transitions.neighbours import gaps, nearest
from tdformer.transitions.totals import steps_worth

_STITCH_NEIGHBOURS = 10  # a cut-off carries on along this many runs, to average them
_LEAST_FAR_GAP = 0.5  # in standard deviations; a kernel interpolates over less
_PROBES_STREAM = 2


def shares_unknown(
    log: Log, scale: Callable[[Tensor], Tensor], on_policy: bool, settings: Settings
) -> tuple[float, float]:
    """Return the shares of a value that lie beyond the log's edge and at unfamiliar starts.

    The logging policy is followed from any given states. All else is judged at the cut-offs.
    """
    sample = log.sample.thinned(CONTEXT_TOKENS, WINDOW, settings.rng(_PROBES_STREAM))
    sample = replace(sample, states=scale(sample.states))
    origins = _cut_offs(log, scale, settings)
    if log.given is None:
        return _share_beyond(sample, origins, settings), 0.0

    given = scale(log.given[settings.rng(_PROBES_STREAM).permutation(len(log.given))[:PROBES]])
    unfamiliar = share_far_from(sample.states[sample.is_source], given, settings)
    if on_policy:
        origins = _Origins(
            states=given,
            weight=torch.ones(len(given), dtype=torch.float64),
            stage=torch.tensor((settings.stages or 1) - 1),
            are_cut_offs=False,
        )
    return _share_beyond(sample, origins, settings), unfamiliar


def share_far_from(logged: Tensor, states: Tensor, settings: Settings) -> float:
    """Return the share of `states` much farther from the logged ones than those lie apart."""
    rng = settings.rng(_PROBES_STREAM)
    some_logged = logged[rng.permutation(len(logged))[: PROBES // 2]]
    usual_gap = float(gaps(some_logged, some_logged, 2).quantile(1 - NOTABLE))
    distances = gaps(states[rng.permutation(len(states))[:PROBES]], logged)
    return float((distances > max(FAR_GAP * usual_gap, _LEAST_FAR_GAP)).double().mean())


@dataclass(frozen=True)
class _Origins:
    """Origins are scaled states from which the future is followed, each with a `weight`."""

    states: Tensor
    weight: Tensor
    stage: Tensor
    are_cut_offs: bool


def _cut_offs(log: Log, scale: Callable[[Tensor], Tensor], settings: Settings) -> _Origins:
    ends = log.survey.ends.rows
    last = ends[ends.last]
    weight, stage = tails(last, settings)
    if WEIGHTS in last.columns and (shares := last.columns[WEIGHTS]).any():
        weight = weight * torch.from_numpy(shares / shares.mean())
    states = torch.from_numpy(np.where(last.has_outcome[:, None], last.next_states, last.states))
    return _Origins(scale(states), weight, stage, are_cut_offs=True)


def _share_beyond(context: Context, origins: _Origins, settings: Settings) -> float:
    """Return the discounted share of the future, from the origins on, spent beyond the log's edge.

    Runs are stitched together: from each cut-off, carry on along the runs of the nearest logged
    states. If the process has settled, that wanders over the whole log. If it is still drifting,
    or spreading, it piles up on the cut-offs at the edge of some column.
    """
    weight = origins.weight
    ends = (~context.is_source).nonzero()[:, 0]
    sources = (context.is_source & (context.sample_weights > 0)).nonzero()[:, 0]
    if not (weight.any() and len(ends) and len(sources)):
        return 0.0
    if horizon := settings.stages:  # only as much of the future counts as the horizon leaves
        left = 1 + round(float((weight * origins.stage).sum() / weight.sum()))
        context = context.looking_ahead(left)
        weight = weight * steps_worth(settings.gamma, left) / steps_worth(settings.gamma, horizon)

    # The nodes are the context's own cut-offs, and then the origins.
    nodes = torch.cat([context.states[ends], origins.states[weight > 0]])
    at_first = np.r_[np.zeros(len(ends)), weight[weight > 0].numpy() / len(weight)]
    visits = _visits(_stitched(context, nodes, ends, sources), at_first)

    low, high = np.quantile(context.states[sources], [EDGE, 1 - EDGE], axis=0)
    is_outside = (nodes.numpy() < low - 1e-9) | (nodes.numpy() > high + 1e-9)
    is_outside[len(ends) :] &= origins.are_cut_offs  # given states are judged by their distance
    by_chance = SURE_ERRORS * (2 * EDGE + 1 / max(len(ends), FEW_GROUPS))
    exits = float((visits @ is_outside).max() - by_chance * visits.sum())
    tail = float(weight.mean())
    share = tail * exits / (tail + exits) if exits > 0 else 0.0
    return share if share > NOTABLE else 0.0


def _stitched(context: Context, nodes: Tensor, ends: Tensor, sources: Tensor) -> csr_array:
    """Return the discounted chance of going on from each node to each cut-off, (to, from)."""
    # Distances are in units of a column's usual step, so that slow columns count the most.
    moves = context.states.diff(dim=0)[context.discounts[:-1] > 0]
    stride = moves.square().mean(dim=0).sqrt().nan_to_num(1).clamp(min=LEAST_GAP)
    near = sources[nearest(nodes / stride, context.states[sources] / stride, _STITCH_NEIGHBOURS)]

    stop = context.stops(near)
    chance = context.discount(near, stop).clamp(max=1 - 1e-6) * ~context.is_source[stop]
    chance *= context.sample_weights[near] / context.sample_weights[near].sum(dim=1, keepdim=True)
    to_node = torch.searchsorted(ends, stop).numpy().ravel()
    from_node = np.arange(len(nodes)).repeat(near.shape[1])
    return csr_array((chance.numpy().ravel(), (to_node, from_node)), (len(nodes), len(nodes)))


def _visits(onward: csr_array, at_first: Floats) -> Floats:
    """Return the discounted visits to each node, until they have settled."""
    visits = at_first
    for _ in range(LONGEST_ROLLOUT):
        visits, previous = at_first + onward @ visits, visits
        if (visits - previous).sum() < 1e-6:
            break
    return visits
