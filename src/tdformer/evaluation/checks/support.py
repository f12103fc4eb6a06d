"""How much of a value rests on continuous states and actions that the log does not show.

A smooth fit extends over those without complaint, so these checks look at the log's neighbours.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from tdformer.evaluation.checks.balance import in_proportion
from tdformer.evaluation.core.actions import ActionSpace, Decisions
from tdformer.evaluation.core.batch import Batch
from tdformer.evaluation.core.errors import ABSOLUTE_WEIGHT, WEIGHT
from tdformer.evaluation.core.intervals import Estimand
from tdformer.evaluation.core.layout import tails
from tdformer.evaluation.core.log import Log, Starts
from tdformer.evaluation.core.lstd import Design
from tdformer.evaluation.core.neighbours import gaps, nearest
from tdformer.evaluation.core.settings import Settings
from tdformer.evaluation.core.survey import steps_worth
from tdformer.td.context import Context

Scale = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Support:
    """Shares of a value that the log does not bear out.

    Attributes:
        unsupported: resting on states that the log never leaves from.
        unfamiliar: of the user's start states, unlike any in the log.
        uncovered: of another policy's future, on actions or states that the log does not cover.
        adjustment: to be added to that policy's value. NaN if it has none.
        error: a standard error for what its TD errors do not show.
    """

    unsupported: float = 0.0
    unfamiliar: float = 0.0
    uncovered: float = 0.0
    adjustment: float = 0.0
    error: float = 0.0


def support_of(log: Log, scale: Scale, starts: Starts, on_policy: bool) -> Support:
    """The logging policy is followed from any given states. All else is judged at the cut-offs."""

    def measure() -> Support:
        settings, tuning, given = log.settings, log.tuning, starts.given
        sample = log.sample.thinned(tuning.context_tokens, tuning.window, settings.rng(2))
        sample = replace(sample, states=scale(sample.states))
        last = starts.ends[starts.ends.last]
        (weight, stage), unfamiliar = tails(last, settings), 0.0
        states = torch.from_numpy(
            np.where(last.has_outcome[:, None], last.next_states, last.states)
        )
        if given is not None:
            given = given[settings.rng(2).permutation(len(given))[: tuning.sampled_episodes]]
            unfamiliar = share_far_from(sample.states[sample.is_source], scale(given), settings)
            if on_policy:
                states, weight = given, given.new_ones(len(given))
                stage = torch.tensor((settings.stages or 1) - 1)
        beyond = _share_beyond(sample, scale(states), weight, stage, states is not given, settings)
        return Support(beyond, unfamiliar)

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
    near = nearest(nodes / stride, context.states[sources] / stride, tuning.stitch_neighbours)
    near, count = sources[near], near.shape[1]
    stop = context.stops(near)
    chance = context.discount(near, stop).clamp(max=1 - 1e-6) * ~context.is_source[stop] / count
    cells = (torch.searchsorted(ends, stop).numpy().ravel(), np.arange(len(nodes)).repeat(count))
    onward = csr_array((chance.numpy().ravel(), cells), (len(nodes), len(nodes)))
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


class Landmarks:
    """Some of a batch's tokens, as `keys` in the metric in which `place` puts raw states."""

    def __init__(self, batch: Batch, tokens: Tensor, place: Scale) -> None:
        self._place, self.keys = place, place(batch.states[tokens])
        self._columns = {name: x[tokens.numpy()] for name, x in batch.columns.items()}

    def near(self, states: Tensor, count: int) -> Tensor:
        return nearest(self._place(states), self.keys, count)

    def completed(self, batch: Batch) -> Batch:
        """A cut-off's final state is no row of the log, so it takes the nearest one's columns."""
        lacking, columns = ~batch.has_columns, {}
        near = self.near(batch.states[torch.from_numpy(lacking)], 1)[:, 0].numpy()
        for name, own in batch.columns.items():
            columns[name] = own.astype(np.result_type(own, self._columns[name]))
            columns[name][lacking] = self._columns[name][near]
        return replace(batch, columns=columns)


class Coverage:
    """What the log did in states like a given one. `tokens` are of its pool, in random order."""

    def __init__(self, log: Log, actions: ActionSpace, tokens: Tensor, place: Scale) -> None:
        self._log, self._actions, self.tokens, pool = log, actions, tokens, log.pool
        self.landmarks, self.taken = Landmarks(pool, tokens, place), pool.actions[tokens]
        self._next, self._probes = (tokens + 1) % len(pool), slice(log.tuning.coverage_probes)
        self._after_probes = self.taken[self._near(pool.states[self._next[self._probes]])]
        self._own = self.taken[self._near(pool.states[tokens[: log.tuning.spacing_probes]])]

    def uncovered(self, policy: Decisions, design: Design, estimand: Estimand) -> float:
        """The larger of two measures, both from the adjoint's weights on transitions.

        One is the weight on steps after which the policy acts unlike the log. The other is how far
        weights cancel: true ones are positive, so large ones of both signs mean extrapolation.
        """
        pool, tuning, probes = self._log.pool, self._log.tuning, self.tokens[self._probes]
        logged = self._actions.always(pool.actions[probes])
        weights = design.read(pool.states[probes], estimand.adjoint.sum(dim=1), logged)
        weights, following = (
            weights.abs() * pool.discounts[probes],
            policy[self._next[self._probes]],
        )
        unlike = self._actions.uncovered(following, self._after_probes, self._own, tuning)
        net, absolute = estimand.by_unit[:, [WEIGHT, ABSOLUTE_WEIGHT]].sum(dim=0)
        shares = [
            weights @ unlike / weights.sum(),
            1 - tuning.tolerated_cancelling * net / absolute,
        ]
        return float(torch.stack(shares).nan_to_num(0).max().clamp(0, 1))

    def untried(self, tokens: Context, visits: Tensor) -> float:
        """The share of visits whose actions are far from any taken in states like theirs."""
        tuning = self._log.tuning
        drawn = in_proportion(visits, tuning.spacing_probes)
        nearby = self.taken[self._near(tokens.states[drawn])]
        policy = self._actions.always(tokens.actions[drawn])
        shares = self._actions.uncovered(policy, nearby, self._own, tuning)
        return max(float((shares if self._actions.labels else shares.floor()).mean()), 0.0)

    def stitched_value(self, policy: Decisions, starts: Tensor, first: Decisions) -> float:
        """From following the logged transitions whose actions are most like the policy's.

        It only averages real rewards, so it is biased by smoothing but never extrapolates. NaN if
        it does not settle. `first` is what the policy does at the `starts`.
        """
        pool, tuning, horizon = self._log.pool, self._log.tuning, self._log.settings.stages
        onward = self._followed(self._after_landmarks, policy[self._next])
        paid, gammas = (x[self.tokens].numpy() for x in (pool.rewards, pool.discounts))
        values, tolerance = np.zeros_like(paid), tuning.stitched_error * np.abs(paid).max()
        for step in range(1, (horizon or tuning.stitched_steps) + 1):
            values, before = paid + gammas * (onward @ values), values
            if step == horizon or (not horizon and np.abs(values - before).max() <= tolerance):
                return float(np.mean(self._followed(self._near(starts), first) @ values))
        return math.nan

    @cached_property
    def _after_landmarks(self) -> Tensor:
        return self._near(self._log.pool.states[self._next])

    def _near(self, states: Tensor) -> Tensor:
        return self.landmarks.near(states, self._log.tuning.neighbours)

    def _followed(self, near: Tensor, policy: Decisions) -> csr_array:
        """The chance of going on along each landmark, from states with those neighbours."""
        chances = self._actions.likeness(policy, self.taken[near], self._log.tuning)
        rows, columns = chances.nonzero().T
        shares = (chances / chances.sum(dim=1, keepdim=True))[rows, columns]
        cells = (rows.numpy(), near[rows, columns].numpy())
        return csr_array((shares.numpy(), cells), (len(near), len(self.taken)))
