"""The distribution of a policy's returns: from weighted episodes, or by playing episodes out.

A value needs only mean rewards, and terminations as chances. Here both are drawn. What is kept for
that is plain arrays, so that a result does not hold on to its fit.
"""

import math
from dataclasses import dataclass
from functools import partial
from itertools import islice, pairwise

import numpy as np
import torch
from torch import Tensor

from tdformer.evaluation.fit.fit import Fit
from tdformer.evaluation.imagining.returns import Imagined, Payoffs
from tdformer.evaluation.scores import Distribution, MakeDistribution, t_half_width
from tdformer.logs.columns import Floats, Integers
from tdformer.settings.arguments import Settings
from tdformer.settings.thresholds import LONGEST_ROLLOUT, MATTERS, MOST_UNITS, NEGLIGIBLE, SUSPECT
from tdformer.transitions.batch import Batch, Episodes
from tdformer.transitions.table import StateTable
from tdformer.values.critics.table import SolvedTable
from tdformer.world.base import ModelState, Starts
from tdformer.world.counts import CountedModel, CountedState
from tdformer.world.learned.amounts import Scatter
from tdformer.world.rollouts import Rollout
from tdformer.world.steps import Steps

_PLAYING_STREAM, _SHARED_STREAM = 17, 18


def of_episodes(found: Episodes) -> Distribution:
    parts = found.returns, found.weights, found.episodes, found.units, found.left
    returns, weights, episodes, units, left = (x.numpy() for x in parts)
    return Distribution(returns, weights, episodes, units, left)


def of_counts(fit: Fit, solved: SolvedTable) -> MakeDistribution:
    """A table's policy is played out on the logged transitions themselves."""
    chances = solved.solution.policy
    assert chances is not None
    return partial(
        _played_on_counts,
        steps=fit.process.sampled_steps,
        table=solved.solution.design.table,
        chances=torch.from_numpy(chances),
        starts=fit.start_states,
        setting=_Setting.of(fit, solved.sample, solved.td_errors[:, 0]),
    )


def of_rollouts(fit: Fit, sample: Batch, imagined: Imagined, errors: Tensor) -> MakeDistribution:
    """The `errors` are the model's, on that sample."""
    of_ongoing, of_final = fit.process.model.scatters
    return partial(
        _played_again,
        payoffs=imagined.payoffs,
        origins=imagined.origins,
        of_ongoing=of_ongoing,
        of_final=of_final,
        setting=_Setting.of(fit, sample, errors),
    )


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
    def of(cls, fit: Fit, sample: Batch, errors: Tensor) -> "_Setting":
        log = fit.log
        episodes = log.firsts.episode[log.start_tokens()].numpy()
        episodes = episodes if log.given is None else np.full(len(log.given), -1)
        return cls(fit.settings, episodes, _shared_variance(fit, sample, errors))

    def distribution(
        self, returns: Floats, lengths: Floats, origins: Integers, units: Integers
    ) -> Distribution:
        """Return the distribution of those returns.

        What all steps share counts in proportion to an episode's discounted length.
        """
        spreads = lengths * (self.shared / np.mean(lengths**2)) ** 0.5
        returns = self.settings.rng(_SHARED_STREAM).normal(returns, spreads)
        ones = np.ones(len(returns))
        return Distribution(returns, ones, self.episodes[origins], units, 0 * ones, True)


def _shared_variance(fit: Fit, sample: Batch, errors: Tensor) -> float:
    """Return the variance that an episode's errors share.

    Under a Markov state the errors of an episode are uncorrelated, so their squares add up.

    A hidden trait moves them all alike, which leaves the mean return right and its spread too low.
    """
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
    steps: Steps, table: StateTable, chances: Tensor, starts: Tensor, setting: _Setting
) -> Distribution:
    """Roll out the policy that has those `chances` of each action in each entry of the table."""
    settings = setting.settings
    rng = settings.rng(_PLAYING_STREAM)
    thresholds = chances.cumsum(dim=1)[:, :-1]

    def draw(runs: Tensor) -> Tensor:
        return torch.from_numpy(rng.random(len(runs)))

    def act(state: ModelState, runs: Tensor) -> Tensor:
        assert isinstance(state, CountedState)
        return (thresholds[state.entry] <= draw(runs)[:, None]).sum(dim=1)

    model = CountedModel(steps, table, actions=chances.shape[1])
    origins = np.resize(rng.permutation(len(starts)), MOST_UNITS)
    rollout = Rollout(model, model.reset(Starts(starts))[torch.from_numpy(origins)], act, draw)
    returns, lengths = torch.zeros(2, len(origins), dtype=torch.float64)
    discounts = torch.ones_like(returns)
    for moment in islice(rollout, settings.stages or LONGEST_ROLLOUT):
        step = moment.step
        assert step.durations is not None
        returns.index_add_(0, moment.runs, discounts * step.amounts[:, 0])
        lengths.index_add_(0, moment.runs, discounts)
        discounts = discounts * (1 - step.ending) * settings.gamma**step.durations
        goes_on = discounts > NEGLIGIBLE
        rollout.keep(goes_on)
        discounts = discounts[goes_on]
    return setting.distribution(returns.numpy(), lengths.numpy(), origins, np.arange(len(origins)))


def _played_again(
    payoffs: Payoffs, origins: Integers, of_ongoing: Scatter, of_final: Scatter, setting: _Setting
) -> Distribution:
    """Play each recorded run several times, with its terminations and rewards drawn.

    A run that was dropped from the record goes on as another does.
    """
    rng = setting.settings.rng(_PLAYING_STREAM)
    runs = len(origins)
    played = np.tile(np.arange(runs), math.ceil(MOST_UNITS / 2 / runs))
    returns, lengths = np.zeros((2, len(played)))
    going = np.arange(len(played))
    edges = np.flatnonzero(np.diff(payoffs.step, prepend=-1, append=-1))
    for first, stop in pairwise(edges):  # the rows of one step
        row_of_run = first + np.arange(runs) % (stop - first)
        row_of_run[payoffs.run[first:stop]] = np.arange(first, stop)
        rows = row_of_run[played[going]]
        ends = rng.random(len(rows)) < payoffs.ending[rows]
        ongoing = payoffs.ongoing[rows[~ends]]
        paid = np.empty(len(rows))
        paid[~ends] = of_ongoing.drawn(ongoing, rng) + (payoffs.stands_for[first] - 1) * ongoing
        paid[ends] = of_final.drawn(payoffs.final[rows[ends]], rng)
        returns[going] += payoffs.discount[first] * paid
        lengths[going] += payoffs.discount[first] * payoffs.stands_for[first]
        going = going[~ends]
    return setting.distribution(returns, lengths, origins[played], played)
