"""How much of a value rests on continuous states that the log does not go on from.

A smooth fit extends over those without complaint, so these checks look at the log's neighbours.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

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


def shares_unknown(
    log: Log, scale: Callable[[Tensor], Tensor], on_policy: bool, settings: Settings
) -> tuple[float, float]:
    """Return the shares of a value that lie beyond the log's edge and at unfamiliar starts.

    The logging policy is followed from any given states. All else is judged at the cut-offs.
    """
    given = log.given
    ends = log.survey.ends.rows
    sample = log.sample.thinned(CONTEXT_TOKENS, WINDOW, settings.rng(2))
    sample = replace(sample, states=scale(sample.states))
    last = ends[ends.last]
    weight, stage = tails(last, settings)
    unfamiliar = 0.0
    if WEIGHTS in last.columns and (shares := last.columns[WEIGHTS]).any():
        weight = weight * torch.from_numpy(shares / shares.mean())
    states = torch.from_numpy(np.where(last.has_outcome[:, None], last.next_states, last.states))
    if given is not None:
        given = given[settings.rng(2).permutation(len(given))[:PROBES]]
        unfamiliar = share_far_from(sample.states[sample.is_source], scale(given), settings)
        if on_policy:
            states = given
            weight = given.new_ones(len(given))
            stage = torch.tensor((settings.stages or 1) - 1)
    beyond = _share_beyond(sample, scale(states), weight, stage, states is not given, settings)
    return beyond, unfamiliar


def share_far_from(logged: Tensor, states: Tensor, settings: Settings) -> float:
    """Return the share of `states` much farther from the logged ones than those lie apart."""
    rng = settings.rng(2)
    spaced = logged[rng.permutation(len(logged))[: PROBES // 2]]
    usual = float(gaps(spaced, spaced, 2).quantile(1 - NOTABLE))
    found = gaps(states[rng.permutation(len(states))[:PROBES]], logged)
    return float((found > max(FAR_GAP * usual, _LEAST_FAR_GAP)).double().mean())


def _share_beyond(
    context: Context,
    states: Tensor,
    weight: Tensor,
    stage: Tensor,
    are_cut_offs: bool,
    settings: Settings,
) -> float:
    """Return the discounted share of the future, from those states on, spent beyond the log's edge.

    Runs are stitched together: from each cut-off, carry on along the runs of the nearest logged
    states. If the process has settled, that wanders over the whole log. If it is still drifting,
    or spreading, it piles up on the cut-offs at the edge of some column.
    """
    ends = (~context.is_source).nonzero()[:, 0]
    sources = context.sources
    sources = sources[context.sample_weights[sources] > 0]
    if not (weight.any() and len(ends) and len(sources)):
        return 0.0
    if horizon := settings.stages:  # only as much of the future counts as the horizon leaves
        left = 1 + round(float((weight * stage).sum() / weight.sum()))
        context = context.looking_ahead(left)
        weight = weight * steps_worth(settings.gamma, left) / steps_worth(settings.gamma, horizon)
    nodes = torch.cat([context.states[ends], states[weight > 0]])

    # Distances are in units of a column's usual step, so that slow columns count the most.
    moves = context.states.diff(dim=0)[context.discounts[:-1] > 0]
    stride = moves.square().mean(dim=0).sqrt().nan_to_num(1).clamp(min=LEAST_GAP)
    near = nearest(nodes / stride, context.states[sources] / stride, _STITCH_NEIGHBOURS)
    near, count = sources[near], near.shape[1]
    stop = context.stops(near)
    chance = context.discount(near, stop).clamp(max=1 - 1e-6) * ~context.is_source[stop]
    chance *= context.sample_weights[near] / context.sample_weights[near].sum(dim=1, keepdim=True)
    cells = (torch.searchsorted(ends, stop).numpy().ravel(), np.arange(len(nodes)).repeat(count))
    onward = csr_array((chance.numpy().ravel(), cells), (len(nodes), len(nodes)))
    visits = first = np.r_[np.zeros(len(ends)), weight[weight > 0].numpy() / len(weight)]
    for _ in range(LONGEST_ROLLOUT):
        visits, previous = first + onward @ visits, visits
        if (visits - previous).sum() < 1e-6:
            break

    low, high = np.quantile(context.states[sources], [EDGE, 1 - EDGE], axis=0)
    outside = (nodes.numpy() < low - 1e-9) | (nodes.numpy() > high + 1e-9)
    outside[len(ends) :] &= are_cut_offs  # the user's own states are judged by their distance
    excused = SURE_ERRORS * (2 * EDGE + 1 / max(len(ends), FEW_GROUPS))
    exits = float((visits @ outside).max() - excused * visits.sum())
    tail = float(weight.mean())
    share = tail * exits / (tail + exits) if exits > 0 else 0.0
    return share if share > NOTABLE else 0.0
