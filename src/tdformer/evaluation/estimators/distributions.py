"""The distribution of a policy's returns: from weighted episodes, or by playing episodes out.

A value needs only mean rewards, and terminations as chances. Here both are drawn. What is kept for
that is plain arrays, so that a result does not hold on to its fit.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tdformer.evaluation.dynamics.outcomes import Scatter
from tdformer.evaluation.dynamics.rollouts import Moment, Rollouts
from tdformer.evaluation.scores import Distribution, MakeDistribution, t_half_width
from tdformer.logs.columns import Floats, Integers
from tdformer.settings.arguments import Settings
from tdformer.settings.thresholds import LONGEST_ROLLOUT, MATTERS, MOST_UNITS, NEGLIGIBLE, SUSPECT
from tdformer.td.context import Context
from tdformer.transitions.batch import Episodes
from tdformer.values.critics.base import Solved
from tdformer.values.critics.table import SolvedTable
from tdformer.values.features.counts import StateTable


def of_episodes(found: Episodes) -> Distribution:
    parts = found.returns, found.weights, found.episodes, found.units, found.left
    returns, weights, episodes, units, left = (x.numpy() for x in parts)
    return Distribution(returns, weights, episodes, units, left)


def of_counts(solved: SolvedTable) -> MakeDistribution:
    """A table's policy is played out on the logged transitions themselves."""
    log = solved.fit.log
    sample = solved.sample
    solution = solved.solution
    assert solution.policy is not None
    starts = log.firsts.states[log.start_tokens()] if log.given is None else log.given
    parts = sample.states, sample.actions, sample.rewards, sample.discounts, sample.is_source
    logged = Context(*parts, sample.fold_edges, weighting=sample.weighting)
    counted = logged, solution.design.table, solution.policy, starts
    return partial(_played_on_counts, *counted, _Setting.of(solved, solved.td_errors[:, 0]))


def of_rollouts(solved: Solved, rollouts: Rollouts, errors: Tensor) -> MakeDistribution:
    """The `errors` are the model's, on the solution's sample."""
    played = rollouts.moments, rollouts.origins.numpy(), solved.fit.model.scatter
    return partial(_played_in_model, *played, _Setting.of(solved, errors))


@dataclass(frozen=True)
class _Setting:
    """A setting is what playing out needs beside the steps.

    Attributes:
        episodes: the logged one of each start state.
        shared: the variance of what all steps of an episode share beyond their states.
    """

    settings: Settings
    episodes: Integers
    shared: float

    @classmethod
    def of(cls, solved: Solved, errors: Tensor) -> "_Setting":
        log = solved.fit.log
        episodes = log.firsts.episode[log.start_tokens()].numpy()
        episodes = episodes if log.given is None else np.full(len(log.given), -1)
        return cls(solved.fit.settings, episodes, _shared_variance(solved, errors))

    def distribution(
        self, returns: Floats, lengths: Floats, origins: Integers, units: Integers
    ) -> Distribution:
        """Return the distribution of those returns.

        What all steps share counts in proportion to an episode's discounted length.
        """
        spreads = lengths * (self.shared / np.mean(lengths**2)) ** 0.5
        returns = self.settings.rng(18).normal(returns, spreads)
        ones = np.ones(len(returns))
        return Distribution(returns, ones, self.episodes[origins], units, 0 * ones, True)


def _shared_variance(solved: Solved, errors: Tensor) -> float:
    """Return the variance that an episode's errors share.

    Under a Markov state the errors of an episode are uncorrelated, so their squares add up.

    A hidden trait moves them all alike, which leaves the mean return right and its spread too low.
    """
    fit = solved.fit
    sample = solved.sample
    counted = sample.step < (fit.settings.stages or torch.inf)
    discounted = fit.log.discount ** sample.step.double() * errors.nan_to_num(0, 0, 0) * counted
    discounted *= sample.sample_weights.sqrt()  # the products below then have the whole weight
    episode = sample.episode.unique(return_inverse=True)[1]
    excess = torch.bincount(episode, discounted) ** 2 - torch.bincount(episode, discounted**2)
    excess /= float(sample.sample_weights[sample.starts.token].sum()) or 1
    if not excess.sum() > t_half_width(excess.numpy(), SUSPECT):
        return 0.0
    # The trait goes on after a cut-off.
    left = min(fit.log.totals.tail_share, MATTERS)
    return float(excess.sum()) / (1 - left) ** 2


def _played_on_counts(
    logged: Context, table: StateTable, policy: Floats, starts: Tensor, setting: _Setting
) -> Distribution:
    """Each step is a logged one with that state and action, or else with that state, or any."""
    settings = setting.settings
    rng = setting.settings.rng(17)
    states = table.locate(logged.states).numpy()
    tokens = logged.sources.numpy()
    width = len(policy.T)
    tokens = tokens[logged.sample_weights.numpy()[tokens] > 0]
    pairs = states[tokens] * width + logged.actions.numpy()[tokens]
    tokens = tokens[pairs.argsort()]
    edges = np.sort(pairs).searchsorted(np.arange(policy.size + 1))
    reach = np.append(0, logged.sample_weights.numpy()[tokens].cumsum())
    origins = np.resize(rng.permutation(len(starts)), MOST_UNITS)
    returns, lengths = np.zeros((2, len(origins)))
    rows = np.arange(len(origins))
    state = table.locate(starts).numpy()[origins]
    left = np.ones(len(origins))
    upto = policy.cumsum(axis=1)
    rewards = logged.rewards.numpy()
    discounts = logged.discounts.numpy()
    for _ in range(settings.stages or LONGEST_ROLLOUT):
        pair = state * width + (upto[state, :-1] <= rng.random((len(state), 1))).sum(axis=1)
        first = edges[pair]
        stop = edges[pair + 1]
        for wider in ((edges[state * width], edges[(state + 1) * width]), (0, len(tokens))):
            first, stop = [
                np.where(first < stop, *x) for x in zip((first, stop), wider, strict=True)
            ]
        if logged.weighting is None:
            token = tokens[rng.integers(first, stop)]
        else:
            marks = rng.uniform(reach[first], reach[stop])
            token = tokens[(reach.searchsorted(marks, side="right") - 1).clip(first, stop - 1)]
        returns[rows] += left * rewards[token]
        lengths[rows] += left
        left = left * discounts[token]
        if not (goes_on := left > NEGLIGIBLE).any():
            break
        rows = rows[goes_on]
        state = states[token[goes_on] + 1]
        left = left[goes_on]
    return setting.distribution(returns, lengths, origins, np.arange(len(origins)))


def _played_in_model(
    moments: list[Moment], origins: Integers, scatter: list[Scatter], setting: _Setting
) -> Distribution:
    """Each rollout is played several times. One that was dropped goes on as another does."""
    rng = setting.settings.rng(17)
    count = len(origins)
    rollouts = np.tile(np.arange(count), -(-MOST_UNITS // 2 // count))
    returns, lengths = np.zeros((2, len(rollouts)))
    rows = np.arange(len(rollouts))
    for moment in (x for x in moments if len(x.rollouts)):
        places = np.arange(count) % len(moment.rollouts)
        places[moment.rollouts] = np.arange(len(moment.rollouts))
        own = places[rollouts[rows]]
        ends = rng.random(len(own)) < moment.ending[own]
        means = np.where(ends, moment.final[own], moment.ongoing[own])
        paid = (moment.stands_for - 1) * moment.ongoing[own] * ~ends
        for kind, among in zip(scatter, (~ends, ends), strict=True):
            paid[among] += kind.drawn(means[among], rng)
        returns[rows] += moment.discount * paid
        lengths[rows] += moment.discount * moment.stands_for
        rows = rows[~(ends | moment.lost[own])]
    return setting.distribution(returns, lengths, origins[rollouts], rollouts)
