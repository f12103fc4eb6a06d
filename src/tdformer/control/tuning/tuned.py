"""`tune` searches on half of a log, and the other half judges what it found."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tdformer.control.improving.halves import Halves
from tdformer.control.improving.improvement import IMPROVED, Improvement, gain_of, of_one
from tdformer.control.improving.policy import target_of
from tdformer.control.tuning.family import Family, Setting, described
from tdformer.control.tuning.notes import notes_on
from tdformer.control.tuning.search import Search, searched
from tdformer.control.tuning.trials import Bench, Failure, for_trials
from tdformer.evaluation.estimators.scoring import valued
from tdformer.evaluation.fit.fit import Fit
from tdformer.evaluation.results.comparison import LOGGED, Comparison, check_limited, compared
from tdformer.evaluation.results.events import Recount, events_among
from tdformer.policies.targets import LoggingPolicy, Target
from tdformer.settings.arguments import Settings


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Tuned(Improvement):
    """This is the improvement that `tune` gives. It keeps the search, for notes and a report."""

    _search: Search

    def __repr__(self) -> str:
        return (
            f"Improvement(parameters={self.parameters!r}, gain={self.gain!r}, better={self.better})"
        )

    def to_dict(self) -> dict[str, Any]:
        kept = self.comparison.to_dict()
        return {
            "parameters": dict(self.parameters),
            **super().to_dict(),
            "limits": kept["limits"],
            "judged": kept["judged"],
            "notes": self._notes,
        }

    @property
    def _notes(self) -> list[str]:
        return notes_on(self._search, self.parameters)

    @property
    def _subject(self) -> str:
        return described(self.parameters)

    @property
    def _origin(self) -> str:
        count = len(self._search.trials)
        return f"The best of {count} settings, valued on rows that the search did not see"

    @property
    def _verdict(self) -> str:
        by_limits = self.comparison._by_limits
        if self.gain is not None and by_limits(IMPROVED) != "kept":
            return "The log does not show that this setting keeps the limits, so do not deploy it."
        if self.better:
            return "This setting is better than the logged controller."
        if self.gain is not None and by_limits(LOGGED) == "broken":
            return (
                "The log shows no clear gain, so do not deploy this setting for one. But it keeps "
                "the limits, which the logged controller breaks."
            )
        return "The log shows no clear gain, so do not deploy this setting."

    @property
    def _footnote(self) -> str:
        return " ".join([f"{self._subject}.", self._verdict, *self._notes])


@dataclass(frozen=True, eq=False)
class Tuner:
    """A tuner keeps the fits to the two halves of a log, for one search after another."""

    halves: Halves

    def tuned(self, family: Family, limits: Mapping[str, float], asked: Settings) -> Tuned:
        """The question that is `asked` may have a confidence of its own."""
        check_limited(limits, self.halves.whole)
        search = searched(Bench(self._proposing, family, limits))
        judging = self._judging.asked(asked, self._judging.log.given, by_episode=False)
        search, every = self._judged(search, family, judging)
        setting = max(search.finalists(), key=lambda x: _merit(every, described(x)))
        comparison = of_one(every, described(setting))
        return Tuned(family.policy(setting), comparison, setting, _search=search)

    def _judged(self, search: Search, family: Family, fit: Fit) -> tuple[Search, Comparison]:
        """Compare the finalists. One that fails in a state which only this half has is replaced."""
        finalists = search.finalists()

        def targets_in(asking: Fit) -> dict[str, Target]:
            others = {described(x): target_of(family.policy(x), asking) for x in finalists}
            return {LOGGED: LoggingPolicy(), **others}

        try:
            recount = None
            if events := events_among(list(search.limits), fit):
                undiscounted = fit.undiscounted()
                recount = Recount(events, undiscounted, targets_in(undiscounted))
            pieces = self.halves.judging
            return search, compared(
                fit, pieces, targets_in(fit), limits=search.limits, recount=recount
            )
        except Exception:
            failures = [x for setting in finalists if (x := _failure(fit, family, setting))]
            if not failures:
                raise
        return self._judged(search.without(failures), family, fit)

    @cached_property
    def _proposing(self) -> Fit:
        return self.halves.fit(self.halves.proposing, for_trials(self.halves.whole.settings))

    @cached_property
    def _judging(self) -> Fit:
        return self.halves.judge()


def _failure(fit: Fit, family: Family, setting: Setting) -> Failure | None:
    try:
        valued(fit, [target_of(family.policy(setting), fit)])
    except Exception as error:  # the user's own code may raise anything
        return Failure(setting, error)
    return None


def _merit(every: Comparison, finalist: str) -> tuple[bool, bool, float]:
    """Keeping the limits comes first, and then the largest clear gain, or the best lower bound."""
    gain = gain_of(every, finalist)
    if gain is None:
        return False, False, -float("inf")
    keeps_limits = every._by_limits(finalist) == "kept"
    is_clear = gain.clear and gain.value > 0
    return keeps_limits, is_clear, gain.value if is_clear else gain.interval[0]
