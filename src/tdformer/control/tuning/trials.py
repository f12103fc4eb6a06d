"""Quick values of many settings, on the half of a log that proposes.

A trial leaves out the checks that make an answer trustworthy, since the other half makes those for
the winner. All settings start from the same states and meet the same noise.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tdformer.control.improving.policy import target_of
from tdformer.control.tuning.family import Family, Setting
from tdformer.evaluation.estimators.model import MODEL
from tdformer.evaluation.estimators.replay import replayed_score
from tdformer.evaluation.estimators.scoring import valued
from tdformer.evaluation.fit.fit import Fit
from tdformer.evaluation.imagining.along import AlongTheLog, Followed
from tdformer.evaluation.imagining.policies import imagine
from tdformer.evaluation.imagining.recording import UnansweredError
from tdformer.evaluation.imagining.returns import Imagined
from tdformer.evaluation.infer.choice import conclude
from tdformer.evaluation.infer.intervals import Estimate
from tdformer.evaluation.results.events import events_among
from tdformer.evaluation.results.result import facts_of
from tdformer.evaluation.scores import Score
from tdformer.logs.columns import Floats
from tdformer.policies.targets import Target
from tdformer.settings.arguments import Settings
from tdformer.settings.thresholds import NEGLIGIBLE, SUSPECT
from tdformer.support.messages import InputError, printable

_STARTS_PER_MEMBER = 20  # the members' runs only give the margins of limits
_LAST_DISCOUNT = 0.05
_BRIEF_WARM_UP = 64  # steps


def for_trials(settings: Settings) -> Settings:
    """Return the settings under which a policy gets few and short rollouts."""
    runs = settings.tuning.trial_runs
    tuning = replace(
        settings.tuning, logged_starts=runs, rollouts=(runs, runs), last_discount=_LAST_DISCOUNT
    )
    return replace(settings, tuning=tuning)


@dataclass(frozen=True, kw_only=True)
class Trial:
    """A trial is what came of one setting.

    Attributes:
        value: the expected reward or cost, in the log's own sign.
        unseen_penalty: how much worse that may be, where a learned reward was never seen.
        outcomes, margins: each limited outcome's figure, and how far its interval reaches above.
        uncovered: the share of the value that the log does not cover. It passes 1 as the policy
            departs further from the logged actions than their dither can vouch for.
    """

    setting: Setting
    value: float
    unseen_penalty: float
    outcomes: dict[str, float]
    margins: dict[str, float]
    uncovered: float


@dataclass(frozen=True)
class Failure:
    """A failure is a setting at which the family or its controller raised that `error`."""

    setting: Setting
    error: Exception

    @property
    def reason(self) -> str:
        error: BaseException = self.error
        if isinstance(error, UnansweredError) and error.__cause__:
            error = error.__cause__
        kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
        return printable(f"{kind}{error}").rstrip(".")


class _Figures(NamedTuple):
    """A policy's `means` and `margins` have an entry for the reward, and then for each outcome."""

    means: Floats
    margins: Floats
    uncovered: float
    unseen_penalty: float = 0.0


@dataclass(eq=False)
class Bench:
    """A bench tries settings of a `family` in a `fit`, with an eye on the outcomes in `limits`."""

    fit: Fit
    family: Family
    limits: Mapping[str, float]

    def tried(self, settings: Sequence[Setting]) -> list[Trial | Failure]:
        discounted = self._figures(self.fit, settings)
        recounted = self._figures(self.fit.undiscounted(), settings) if self._events else discounted
        return [self._trial(*each) for each in zip(settings, discounted, recounted, strict=True)]

    def hasten_warm_up(self, probes: Sequence[Setting]) -> None:
        """Warm controllers up briefly from now on, if that changes no value at those settings.

        Following a long run row by row would take most of the time. A controller in velocity form
        forgets within a few steps, and one that sums its errors never does.
        """
        settings = self.fit.settings
        tuning = replace(settings.tuning, longest_warm_up=_BRIEF_WARM_UP)
        brief = replace(self.fit, settings=replace(settings, tuning=tuning))
        pairs = zip(self._figures(self.fit, probes), self._figures(brief, probes), strict=True)
        agreements = [
            math.isclose(thorough.means[0], hasty.means[0], rel_tol=NEGLIGIBLE)
            for thorough, hasty in pairs
            if isinstance(thorough, _Figures) and isinstance(hasty, _Figures)
        ]
        if all(agreements):
            self.fit = brief

    @cached_property
    def _events(self) -> list[str]:
        """Return the limited outcomes that are judged without the discount."""
        return list(events_among(list(self.limits), self.fit))

    def _trial(
        self, setting: Setting, discounted: _Figures | Exception, recounted: _Figures | Exception
    ) -> Trial | Failure:
        if isinstance(discounted, Exception):
            return Failure(setting, discounted)
        if isinstance(recounted, Exception):
            return Failure(setting, recounted)
        outcomes = {}
        margins = {}
        for name in self.limits:
            figures = recounted if name in self._events else discounted
            amount = 1 + self.fit.log.outcomes.index(name)
            outcomes[name] = float(figures.means[amount])
            margins[name] = float(figures.margins[amount])
        return Trial(
            setting=setting,
            value=float(discounted.means[0]),
            unseen_penalty=discounted.unseen_penalty,
            outcomes=outcomes,
            margins=margins,
            uncovered=discounted.uncovered,
        )

    def _figures(self, fit: Fit, settings: Sequence[Setting]) -> list[_Figures | Exception]:
        made = [self._target(fit, setting) for setting in settings]
        targets = [x for x in made if isinstance(x, Target)]
        figures = iter(_figures_of(fit, targets) if targets else ())
        return [next(figures) if isinstance(x, Target) else x for x in made]

    def _target(self, fit: Fit, setting: Setting) -> Target | Exception:
        try:
            return target_of(self.family.policy(setting), fit)
        except Exception as error:  # the user's own code may raise anything
            return error


def _figures_of(fit: Fit, targets: Sequence[Target]) -> list[_Figures | Exception]:
    """Roll the policies out together, where the log has a learned model."""
    modelled = fit.for_memory() if any(x.has_memory for x in targets) else fit
    modelled = modelled.clocked(on_policy=False)
    if modelled.ground.counts_pairs or any(MODEL.obstacle(modelled, x) for x in targets):
        return [_by_every_estimator(fit, target) for target in targets]
    if modelled.process.follows_log:
        along = AlongTheLog(modelled, _STARTS_PER_MEMBER)
        return [
            x if isinstance(x, Exception) else _of_replay(along, x) for x in along.follow(targets)
        ]
    return [x if isinstance(x, Exception) else _of_rollouts(x) for x in imagine(modelled, targets)]


def _by_every_estimator(fit: Fit, target: Target) -> _Figures | Exception:
    try:
        (valuation,) = valued(fit, [target])
    except Exception as error:  # the policy is called on all the logged states only now
        return error
    score = conclude(valuation.scores, facts_of(fit)).score
    assert score
    return _of_score(score)


def _of_score(score: Score) -> _Figures:
    estimates = [Estimate.scored(own) for own in score.by_amount]
    return _Figures(
        means=np.array([x.value for x in estimates]),
        margins=np.array([x.sides(SUSPECT)[1] for x in estimates]),
        uncovered=score.diagnostics.uncovered or 0.0,
    )


def _of_replay(along: AlongTheLog, followed: Followed) -> _Figures:
    score = replayed_score(along, followed)
    figures = _of_score(score)._replace(unseen_penalty=followed.unseen_penalty)
    if needed := score.diagnostics.dither_needed:
        excitation = along.fit.process.excitation
        assert excitation
        return figures._replace(uncovered=float(np.max(needed / excitation.dither.numpy())))
    return figures


def _of_rollouts(imagined: Imagined) -> _Figures:
    returns = imagined.returns
    of_runs = returns.std(axis=0) / math.sqrt(len(returns))
    margins = 2 * np.hypot(of_runs, imagined.members.std(axis=0))
    return _Figures(returns.mean(axis=0), margins, imagined.uncovered)
