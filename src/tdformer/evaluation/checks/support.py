"""How much of a value rests on continuous states that the log never goes on from.

A smooth fit extends over such states without complaint, so these checks do not use the fit.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from tdformer.evaluation.core.batch import Context
from tdformer.evaluation.core.layout import Tails
from tdformer.evaluation.core.log import Log, Starts
from tdformer.evaluation.core.neighbours import gaps, nearest
from tdformer.evaluation.core.settings import Settings
from tdformer.evaluation.core.survey import steps_worth

Scale = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Support:
    """Shares of a value that the log does not bear out.

    Attributes:
        unsupported: resting on states that the log never leaves from.
        unfamiliar: of the user's start states, unlike any in the log.
        uncovered: of another policy's future, on actions or states that the log does not cover.
    """

    unsupported: float = 0.0
    unfamiliar: float = 0.0
    uncovered: float = 0.0


def support_of(log: Log, scale: Scale, starts: Starts, on_policy: bool) -> Support:
    """The logging policy is followed from any given states. All else is judged at the cut-offs."""

    def measure() -> Support:
        settings, tuning, given = log.settings, log.tuning, starts.given
        sample = log.sample.thinned(tuning.search_tokens, tuning.window, settings.rng(2))
        sample = replace(sample, states=scale(sample.states))
        weight, stage, states, _ = map(torch.from_numpy, Tails.of(starts.lasts, settings))
        if given is None:
            return Support(_share_beyond(sample, scale(states), weight, stage, True, settings))
        given = scale(given[settings.rng(2).permutation(len(given))[: tuning.sampled_episodes]])
        if on_policy:
            weight, stage = given.new_ones(len(given)), torch.tensor((settings.stages or 1) - 1)
        states = given if on_policy else scale(states)
        return Support(
            _share_beyond(sample, states, weight, stage, not on_policy, settings),
            share_far_from(sample.states[sample.is_source], given, settings),
        )

    return log.sample.remembered((scale, starts, on_policy), measure)


def share_far_from(logged: Tensor, states: Tensor, settings: Settings) -> float:
    """The share of `states` much farther from the logged ones than those are from each other."""
    tuning, rng = settings.tuning, settings.rng(2)
    spaced = logged[rng.permutation(len(logged))[: tuning.spacing_probes]]
    usual = float(gaps(spaced, spaced, 2).quantile(tuning.usual_gaps))
    found = gaps(states[rng.permutation(len(states))[: tuning.checked_states]], logged)
    return float((found > max(tuning.far_gap * usual, tuning.least_far_gap)).double().mean())


def _share_beyond(
    context: Context,
    states: Tensor,
    weight: Tensor,
    stage: Tensor,
    are_cut_offs: bool,
    settings: Settings,
) -> float:
    """The discounted share of the future, from those states on, spent beyond the log's edge.

    Runs are stitched together: from each cut-off, carry on along the runs of the nearest logged
    states. If the process has settled, that wanders over the whole log. If it is still drifting,
    or spreading, it piles up on the cut-offs at the edge of some column.
    """
    tuning, ends, sources = settings.tuning, (~context.is_source).nonzero()[:, 0], context.sources
    if not (weight.any() and len(ends) and len(sources)):
        return 0.0
    if horizon := settings.stages:  # only as much of the future counts as the horizon leaves
        left = 1 + round(float((weight * stage).sum() / weight.sum()))
        context = context.looking_ahead(left)
        weight = weight * steps_worth(settings.gamma, left) / steps_worth(settings.gamma, horizon)
    nodes = torch.cat([context.states[ends], states[weight > 0]])

    # Distances are in units of a column's usual step, so that slow columns count the most.
    moves = context.states.diff(dim=0)[context.discounts[:-1] > 0]
    stride = moves.square().mean(dim=0).sqrt().nan_to_num(1).clamp(min=tuning.least_stride)
    near = sources[
        nearest(nodes / stride, context.states[sources] / stride, tuning.stitch_neighbours)
    ]
    stop, gamma = context.stops(near), min(float(context.discounts.max()), 1 - 1e-6)
    chance = gamma ** (stop - near).double() * ~context.is_source[stop] / near.shape[1]
    cells = (
        torch.searchsorted(ends, stop).numpy().ravel(),
        np.arange(len(nodes)).repeat(near.shape[1]),
    )
    onward = scipy.sparse.csr_array((chance.numpy().ravel(), cells), (len(nodes), len(nodes)))
    visits = first = np.r_[np.zeros(len(ends)), weight[weight > 0].numpy() / len(weight)]
    for _ in range(tuning.most_stitches):
        visits, previous = first + onward @ visits, visits
        if (visits - previous).sum() < 1e-6:
            break

    low, high = np.quantile(context.states[sources], [tuning.edge, 1 - tuning.edge], axis=0)
    outside = (nodes.numpy() < low - 1e-9) | (nodes.numpy() > high + 1e-9)
    outside[len(ends) :] &= are_cut_offs  # the user's own states are judged by their distance
    excused = tuning.chance_exits * (2 * tuning.edge + 1 / max(len(ends), tuning.least_cut_offs))
    exits, tail = float((visits @ outside).max() - excused * visits.sum()), float(weight.mean())
    share = tail * exits / (tail + exits) if exits > 0 else 0.0
    return share if share > tuning.least_beyond else 0.0
