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
from tdformer.td.context import Context
from tdformer.transitions.layout import tails
from tdformer.transitions.log import Log
from tdformer.transitions.neighbours import gaps, nearest
from tdformer.transitions.survey import steps_worth


def shares_unknown(
    log: Log, scale: Callable[[Tensor], Tensor], on_policy: bool, settings: Settings
) -> tuple[float, float]:
    """Return the shares of a value that lie beyond the log's edge and at unfamiliar starts.

    The logging policy is followed from any given states. All else is judged at the cut-offs.
    """
    tuning, given, ends = settings.tuning, log.given, log.survey.ends.rows
    sample = log.sample.thinned(tuning.context_tokens, tuning.window, settings.rng(2))
    sample, last = replace(sample, states=scale(sample.states)), ends[ends.last]
    (weight, stage), unfamiliar = tails(last, settings), 0.0
    if WEIGHTS in last.columns and (shares := last.columns[WEIGHTS]).any():
        weight = weight * torch.from_numpy(shares / shares.mean())
    states = torch.from_numpy(np.where(last.has_outcome[:, None], last.next_states, last.states))
    if given is not None:
        given = given[settings.rng(2).permutation(len(given))[: tuning.probes]]
        unfamiliar = share_far_from(sample.states[sample.is_source], scale(given), settings)
        if on_policy:
            states, weight = given, given.new_ones(len(given))
            stage = torch.tensor((settings.stages or 1) - 1)
    beyond = _share_beyond(sample, scale(states), weight, stage, states is not given, settings)
    return beyond, unfamiliar


def share_far_from(logged: Tensor, states: Tensor, settings: Settings) -> float:
    """Return the share of `states` much farther from the logged ones than those lie apart."""
    tuning, rng = settings.tuning, settings.rng(2)
    spaced = logged[rng.permutation(len(logged))[: tuning.probes // 2]]
    usual = float(gaps(spaced, spaced, 2).quantile(1 - tuning.notable))
    found = gaps(states[rng.permutation(len(states))[: tuning.probes]], logged)
    return float((found > max(tuning.far_gap * usual, tuning.least_far_gap)).double().mean())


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
    tuning, ends, sources = settings.tuning, (~context.is_source).nonzero()[:, 0], context.sources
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
    stride = moves.square().mean(dim=0).sqrt().nan_to_num(1).clamp(min=tuning.least_gap)
    near = nearest(nodes / stride, context.states[sources] / stride, tuning.stitch_neighbours)
    near, count = sources[near], near.shape[1]
    stop = context.stops(near)
    chance = context.discount(near, stop).clamp(max=1 - 1e-6) * ~context.is_source[stop]
    chance *= context.sample_weights[near] / context.sample_weights[near].sum(dim=1, keepdim=True)
    cells = (torch.searchsorted(ends, stop).numpy().ravel(), np.arange(len(nodes)).repeat(count))
    onward = csr_array((chance.numpy().ravel(), cells), (len(nodes), len(nodes)))
    visits = first = np.r_[np.zeros(len(ends)), weight[weight > 0].numpy() / len(weight)]
    for _ in range(tuning.longest_rollout):
        visits, previous = first + onward @ visits, visits
        if (visits - previous).sum() < 1e-6:
            break

    low, high = np.quantile(context.states[sources], [tuning.edge, 1 - tuning.edge], axis=0)
    outside = (nodes.numpy() < low - 1e-9) | (nodes.numpy() > high + 1e-9)
    outside[len(ends) :] &= are_cut_offs  # the user's own states are judged by their distance
    excused = tuning.sure_errors * (2 * tuning.edge + 1 / max(len(ends), tuning.few_groups))
    exits, tail = float((visits @ outside).max() - excused * visits.sum()), float(weight.mean())
    share = tail * exits / (tail + exits) if exits > 0 else 0.0
    return share if share > tuning.notable else 0.0
