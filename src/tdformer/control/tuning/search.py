"""The search: differential evolution over the settings, one generation to a batch of rollouts.

It needs no gradient, and only asks which of two settings is better. So it is not thrown by a
threshold in the controller, by a loop that turns unstable, or by a setting that fails.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import Bounds, differential_evolution

from tdformer.control.tuning.family import Range, Setting, described
from tdformer.control.tuning.trials import Bench, Failure, Trial
from tdformer.logs.columns import Floats
from tdformer.settings.thresholds import NOTABLE
from tdformer.support.messages import InputError, option
from tdformer.support.progress import progress_bar

_LEAST_POPULATION = 14
_POPULATION_PER_PARAMETER = 6
_MUTATION = (0.3, 0.9)
_RECOMBINATION = 0.9
_OVERHANG = 0.05  # of a range. Points there stand for its end, which would else never be tried
_WARM_UP_PROBES = (0.3, 0.7)  # shares of each range
_STREAM = 31

# Half of what draws a warning, since the judging half is not quite the same log.
_MOST_UNCOVERED = NOTABLE / 2
# The judging half may fail to confirm a setting that just keeps a limit, or may have met a penalty
# that this half has not. So it also gets the best settings with margins that many times as wide.
_CAUTIONS = (1, 2, 4)

# The optimiser's losses. The asinh of any number is below the first.
_OUT_OF_BOUNDS = 1000.0
_FAILED = 2000.0


@dataclass(frozen=True, eq=False, kw_only=True)
class Search:
    """A search has all the `trials` that gave a value, and the `failures` of the other settings.

    Attributes:
        ranges: of the parameters that were searched.
        sign: -1 if values are costs, and else 1.
    """

    ranges: dict[str, Range]
    limits: Mapping[str, float]
    sign: int
    trials: list[Trial]
    failures: list[Failure]

    def finalists(self) -> list[Setting]:
        """Return the best setting at each level of caution, the boldest first, without repeats."""
        best = [min(self.trials, key=lambda x: self.standing(x, level)) for level in _CAUTIONS]
        return [trial.setting for k, trial in enumerate(best) if trial not in best[:k]]

    def without(self, failures: list[Failure]) -> "Search":
        """Return the search in which those settings have failed after all."""
        failed = [failure.setting for failure in failures]
        trials = [trial for trial in self.trials if trial.setting not in failed]
        search = replace(self, trials=trials, failures=self.failures + failures)
        search.require_trials()
        return search

    def require_trials(self) -> None:
        if not self.trials:
            first = self.failures[0]
            raise InputError(
                f"The controller failed at all {len(self.failures)} settings that were tried. At "
                f"{described(first.setting)}: {first.reason}. Mend it, or give other "
                f"{option('ranges')}."
            ) from first.error

    def standing(self, trial: Trial, caution: float = 1) -> tuple[float, float]:
        """Return how far a trial is out of bounds, and then its value as a loss. Less is better."""
        excess = self.beyond_coverage(trial, caution) + self.beyond_limits(trial, caution)
        # The penalty goes with the square of the distance from the log.
        return excess, caution**2 * trial.unseen_penalty - self.sign * trial.value

    def beyond_coverage(self, trial: Trial, caution: float = 1) -> float:
        return max(trial.uncovered - _MOST_UNCOVERED / caution, 0)

    def beyond_limits(self, trial: Trial, caution: float = 1) -> float:
        """Return the sum of the shares by which the outcomes may pass their limits."""
        total = 0.0
        for name, most in self.limits.items():
            highest = trial.outcomes[name] + caution * trial.margins[name]
            total += max(highest - most, 0) / (abs(most) or 1)
        return total


def searched(bench: Bench) -> Search:
    """Raise an `InputError` if no setting gives a value."""
    family, settings = bench.family, bench.fit.settings
    count = len(family.searched)
    per_parameter = max(_POPULATION_PER_PARAMETER, math.ceil(_LEAST_POPULATION / count))
    generations = 2 + 2 * count
    search = Search(
        ranges=family.searched,
        limits=bench.limits,
        sign=-1 if bench.fit.log.is_cost else 1,
        trials=[],
        failures=[],
    )
    bench.hasten_warm_up([family.setting_at([share] * count) for share in _WARM_UP_PROBES])
    with progress_bar("Trying settings", generations, settings.progress) as advance:
        differential_evolution(
            _Objective(bench, search, advance),  # type: ignore[arg-type]  # it is vectorised
            bounds=Bounds([-_OVERHANG] * count, [1 + _OVERHANG] * count),
            maxiter=generations - 1,
            popsize=per_parameter,
            tol=0,
            mutation=_MUTATION,
            recombination=_RECOMBINATION,
            seed=settings.rng(_STREAM),
            polish=False,
            init="halton",
            updating="deferred",
            vectorized=True,
        )
    search.require_trials()
    return search


class _Objective:
    """It gives the optimiser its losses, and enters each new setting in the search."""

    def __init__(self, bench: Bench, search: Search, advance: Callable[[int], None]) -> None:
        self._bench = bench
        self._search = search
        self._advance = advance
        self._losses: dict[str, float] = {}

    def __call__(self, points: Floats) -> Floats:
        """Map a generation's points (parameters, N) to their losses, (N,)."""
        settings = [self._bench.family.setting_at(point) for point in points.T]
        new = {described(x): x for x in settings if described(x) not in self._losses}
        for name, tried in zip(new, self._bench.tried(list(new.values())), strict=True):
            self._losses[name] = self._entered(tried)
        self._advance(1)
        return np.array([self._losses[described(setting)] for setting in settings])

    def _entered(self, tried: Trial | Failure) -> float:
        """Return one number that orders settings as their standings do, with failures last."""
        if isinstance(tried, Trial) and not math.isfinite(sum(self._search.standing(tried))):
            tried = Failure(tried.setting, InputError("The log gives it no finite value"))
        if isinstance(tried, Failure):
            self._search.failures.append(tried)
            return _FAILED
        self._search.trials.append(tried)
        excess, loss = self._search.standing(tried)
        return _OUT_OF_BOUNDS + math.asinh(excess) if excess else math.asinh(loss)
