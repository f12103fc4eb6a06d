"""The backtest of returns: the log's own episodes, played again in the model.

The logged actions alone would not do, since an unstable plant falls under them in any model that is
not exact. So each run takes

    a = the logged action + μ(its own state) − μ(the logged state),

where μ is the fitted mean of the logging policy. That is the logged action for as long as the run
keeps to the log, and elsewhere the logger's feedback with the logger's own noise.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from tdformer.evaluation.fit.episodes import LoggedEpisodes
from tdformer.evaluation.fit.propensities import FittedLogger
from tdformer.evaluation.fit.timeline import Timeline
from tdformer.evaluation.scores import t_half_width
from tdformer.logs.columns import Floats
from tdformer.settings.arguments import Settings
from tdformer.settings.thresholds import NEGLIGIBLE, SUSPECT, UNSUPPORTED
from tdformer.world.base import ModelState, Starts
from tdformer.world.learned.model import LearnedModel
from tdformer.world.rollouts import Rollout
from tdformer.world.steps import Steps

_LEAST_SHARE = 0.25
_STREAM = 26


@dataclass(frozen=True, eq=False)
class Reenactment:
    """It has the `gaps` by which each logged episode earned more than its run, (episodes, amounts).

    The runs met that `noise_share` of the model's noise.
    """

    gaps: Floats
    noise_share: float

    @property
    def mean_gap(self) -> float:
        return float(self.gaps[:, 0].mean())


@dataclass(frozen=True, eq=False, kw_only=True)
class Stage:
    """A stage is all that it takes to play some `episodes` again. Actions must be continuous."""

    model: LearnedModel
    steps: Steps
    episodes: LoggedEpisodes
    logger: FittedLogger
    settings: Settings

    def reenactment(self, may_lower_noise: bool) -> Reenactment:
        """Play the episodes with all the noise, or else with as much as gives their returns back.

        The noise is drawn from the model's residuals. In a process that has next to none, those are
        the model's own errors, which a run then meets twice.
        """
        in_full = self._played(noise_share=1.0)
        if self._gives_returns_back(in_full) or not may_lower_noise:
            return in_full
        least = self._played(noise_share=_LEAST_SHARE)
        has_passed_the_returns = in_full.mean_gap * least.mean_gap < 0
        if has_passed_the_returns:
            way = in_full.mean_gap / (in_full.mean_gap - least.mean_gap)
            return self._played(noise_share=1 - way * (1 - _LEAST_SHARE))
        # If less noise does not close the gap, something else is wrong.
        return least if self._gives_returns_back(least) else in_full

    def _gives_returns_back(self, played: Reenactment) -> bool:
        gaps = played.gaps[:, 0]
        by_chance = t_half_width(gaps / len(gaps), SUSPECT)
        too_small_to_matter = UNSUPPORTED * np.abs(self.episodes.earned[:, 0]).mean()
        return bool(abs(gaps.mean()) <= max(by_chance, too_small_to_matter))

    def _played(self, noise_share: float) -> Reenactment:
        episodes, discounts = self.episodes, Timeline.of(self.settings).discounts
        lengths = torch.from_numpy(episodes.lengths)
        # A run that outlives an episode which terminated has that episode's noise over again.
        lifetimes = lengths.where(torch.from_numpy(~episodes.terminated), len(discounts))
        low, high = self.steps.actions.aminmax(dim=0)
        rng = self.settings.rng(_STREAM)
        step = 0

        def act(state: ModelState, runs: Tensor) -> Tensor:
            departures = self._departures[episodes.firsts[runs] + step % lengths[runs]]
            return (self.logger.mean_actions(state.observations) + departures).clamp(low, high)

        def draw(runs: Tensor) -> Tensor:
            return torch.from_numpy(rng.random(len(lengths)))[runs]

        model = self.model.with_less_noise(noise_share)
        rollout = Rollout(model, model.reset(Starts.logged(self.steps, episodes.firsts)), act, draw)
        returns = torch.zeros(episodes.earned.shape, dtype=torch.float64)
        alive = torch.ones(len(lengths), dtype=torch.float64)
        for moment in rollout:
            returns[moment.runs] += discounts[step] * alive[:, None] * moment.step.amounts
            step += 1
            alive = alive * (1 - moment.step.ending)
            goes_on = (lifetimes[moment.runs] > step) & (alive > NEGLIGIBLE)
            rollout.keep(goes_on)
            alive = alive[goes_on]
        return Reenactment(episodes.earned - returns.numpy(), noise_share)

    @cached_property
    def _departures(self) -> Tensor:
        """Return each logged action less the logger's mean, for the steps of the episodes."""
        steps = self.steps
        rows = (steps.steps_before < self.episodes.lengths.max()).nonzero()[:, 0]
        departures = steps.actions[rows] - self.logger.mean_actions(steps.states[rows])
        return torch.zeros_like(steps.actions).index_copy_(0, rows, departures)
