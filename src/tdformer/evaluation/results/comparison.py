"""A comparison has several policies on one log, with paired intervals on their differences."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from tdformer.evaluation.estimators.scoring import valued
from tdformer.evaluation.fit.fit import Fit
from tdformer.evaluation.infer.caveats import one_of_each
from tdformer.evaluation.infer.choice import conclude
from tdformer.evaluation.infer.doubts import OF_THE_LOG, reaching
from tdformer.evaluation.infer.limits import Ruling, Undiscounted, ruling_on, worst_of
from tdformer.evaluation.infer.outcomes import Outcome
from tdformer.evaluation.infer.ranking import Difference, differences, found_splits
from tdformer.evaluation.infer.sample_size import Need, Planning, Prospect
from tdformer.evaluation.infer.verdict import Verdict
from tdformer.evaluation.results.display import comparison_lines, results_table, warning_lines
from tdformer.evaluation.results.events import Recount
from tdformer.evaluation.results.result import (
    Result,
    as_result,
    doubts_in,
    facts_of,
    outcome_named,
    readers_warnings,
    with_doubts,
)
from tdformer.evaluation.results.steps import SampledSteps
from tdformer.evaluation.valuation import Valuation
from tdformer.logs.streaming.pieces import MemoryPieces, OpenedPieces, one_pass
from tdformer.logs.streaming.segments import Segments, table_of
from tdformer.policies.targets import Target
from tdformer.settings.thresholds import FEW_GROUPS
from tdformer.support.checks import real, require
from tdformer.support.messages import Caveat, InputError, option, quoted
from tdformer.support.storage import Description, Tensors
from tdformer.transitions.totals import Totals, totals_by_segment
from tdformer.world.tracks import Contrast

LOGGED = "logged"
_UNKNOWN = frozenset({"poor_coverage", "wide_interval"})


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """A comparison is the outcome of `compare`.

    Attributes:
        results: by name, from the best value to the worst, and then those that failed. The
            policy that made the log is called "logged".
        differences: of each pair that has values, with the better one first.
        segments: the same for each segment of the start states.
    """

    results: dict[str, Result]
    differences: list[Difference]
    segments: dict[str, "Comparison"] = field(default_factory=dict)
    _titles: dict[str, str] | None = None  # of the segments, if any were asked for
    _steps: SampledSteps | None = None
    _beats: frozenset[tuple[str, str]] = frozenset()
    _limits: Mapping[str, float] = field(default_factory=dict)
    _undiscounted: Mapping[str, Undiscounted] = field(default_factory=dict)  # of limited events
    _planning: Planning | None = None
    _doubts: Sequence[Caveat] = ()  # about the log, whichever answer they showed in
    _paths: Mapping[str, Contrast] = field(default_factory=dict)
    _learned: tuple[Description, Tensors] | None = None  # the model as it is stored, for a report

    @property
    def best(self) -> str | None:
        """Return the policy to run, or None if all failed or none is shown to keep the limits.

        It has the best value of those that are, but for any of which the log says next to nothing.
        """

        def is_unknown(name: str) -> bool:
            return _UNKNOWN.issubset(x.code for x in self.results[name].warnings)

        return min(self._within_limits, key=is_unknown, default=None)

    @property
    def shortlist(self) -> list[str]:
        """Return `best`, and then the others that may be best, from the best value down."""
        best = self.best
        within = self._within_limits
        beaten = {second for first, second in self._beats if first in within}
        rest = [
            x for x in self.results if x not in (best, *beaten) and self._by_limits(x) != "broken"
        ]
        return rest if best is None else [best, *rest]

    def episodes_needed(
        self, a: str, b: str = LOGGED, difference: float | None = None
    ) -> int | None:
        """Return how many episodes, in all and logged as these were, would show a difference.

        It is then `clear` four times in five. If more of these would not help, the answer is None,
        and a `UserWarning` says which policy to log instead.

        Args:
            difference: the true value of `a` less that of `b`. By default it is the estimated one,
                and the number allows for that estimate's error.
        """
        need = self._need(a, b, difference)
        if need.advice:
            warnings.warn(need.advice, stacklevel=2)
        return need.episodes

    def difference(self, policy: str, other: str = LOGGED) -> Difference:
        for found in self.differences:
            if (found.policy, found.other) == (policy, other):
                return found
            if (found.other, found.policy) == (policy, other):
                low, high = found.interval
                return Difference(policy, other, 0 - found.value, (0 - high, 0 - low), found.clear)
        raise InputError(
            f"{policy!r} and {other!r} are not two policies with values. See `results`."
        )

    def __str__(self) -> str:
        return "\n".join(comparison_lines(self) + warning_lines(self))

    def __repr__(self) -> str:
        return f"Comparison(best={self.best!r}, shortlist={self.shortlist!r})"

    def _repr_html_(self) -> str:
        return results_table(self.results, f"Best: {self.best}" if self.best else "")

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `tdformer compare --json` prints."""
        return {
            "ranking": list(self.results),
            "best": self.best,
            "shortlist": self.shortlist,
            "doubts": [x.code for x in self._doubts],
            "results": {name: result.to_dict() for name, result in self.results.items()},
            "differences": [asdict(d) | {"interval": list(d.interval)} for d in self.differences],
            "segments": {name: part.to_dict() for name, part in self.segments.items()},
            "limits": dict(self._limits),
            "judged": {name: self._account_of(name) for name in self._limits},
            "within_limits": self._within_limits,
            "episodes_needed": self._next_step(),
        }

    @property
    def _within_limits(self) -> list[str]:
        valued = (name for name, x in self.results.items() if x.value is not None)
        return [name for name in valued if self._by_limits(name) == "kept"]

    def _by_limits(self, policy: str) -> Ruling:
        return worst_of(self._by_limit(policy, name) for name in self._limits)

    def _by_limit(self, policy: str, outcome: str) -> Ruling:
        undiscounted = self._judged(policy, outcome) if outcome in self._undiscounted else None
        discounted = self.results[policy].outcomes[outcome]
        ruling = ruling_on(self._limits[outcome], discounted, undiscounted)
        # No interval allows for late effects. The logging policy's own episodes include them.
        misses_effects = policy != LOGGED and any(
            x.code == "delayed_effects" for x in self._judged(policy, outcome).warnings
        )
        return "in doubt" if ruling == "kept" and misses_effects else ruling

    def _judged(self, policy: str, outcome: str) -> Outcome:
        """Return the figure that a limit on the outcome is set against."""
        if outcome in self._undiscounted:
            return self._undiscounted[outcome].by_policy[policy]
        return self.results[policy].outcomes[outcome]

    def _figure_of(self, outcome: str) -> tuple[str, int | None]:
        """Return what kind of figure that is, and the number of steps that count in it."""
        if found := self._undiscounted.get(outcome):
            return "chance" if found.event.is_flag else "sum", found.horizon
        logged = self.results[LOGGED]
        return "sum" if logged.gamma == 1 else "discounted sum", logged.horizon

    def _account_of(self, outcome: str) -> dict[str, Any]:
        """Say, for the JSON, how the limit on an outcome was judged."""
        figure, horizon = self._figure_of(outcome)
        results = {
            policy: self._judged(policy, outcome).to_dict()
            | {"limit": self._by_limit(policy, outcome)}
            for policy in self.results
        }
        return {"figure": figure, "horizon": horizon, "results": results}

    def _need(self, a: str, b: str, difference: float | None) -> Need:
        estimated = self.difference(a, b).value
        if difference is not None:
            is_usable = math.isfinite(real(difference)) and difference != 0
            require("difference=", difference, is_usable, "a number other than 0")
        assert self._planning
        if difference is None:
            return self._planning.need(a, b, LOGGED, estimated, is_estimated=True)
        return self._planning.need(a, b, LOGGED, real(difference), is_estimated=False)

    def _next_step(self) -> dict[str, Any] | None:
        """Say what would part the top two, if their difference is not clear."""
        top = [x for x in self.shortlist if self.results[x].value is not None][:2]
        if not any({x.policy, x.other} == set(top) and not x.clear for x in self.differences):
            return None
        episodes, advice, instead = self._need(top[0], top[1], None)
        found = {"episodes": episodes, "advice": advice, "log_instead": list(instead)}
        return {"policy": top[0], "other": top[1]} | found


def checked_limits(limits: Mapping[str, float] | None) -> dict[str, float]:
    given = {} if limits is None else limits
    is_usable = isinstance(given, Mapping) and all(
        isinstance(name, str) and math.isfinite(real(most)) for name, most in given.items()
    )
    require(option("limits"), limits, is_usable, "the most of each outcome, as in {'crash': 0.1}")
    return {name: real(most) for name, most in given.items()}


def check_policies(policies: Mapping[str, Any], by: str | None, start_states: Any) -> None:
    if not isinstance(policies, Mapping) or not all(isinstance(name, str) for name in policies):
        raise InputError("Give the policies by name, as in {'new': policy}.")
    if LOGGED in policies:
        raise InputError(f"{LOGGED!r} names the policy that made the log. Give yours another name.")
    if by is not None and start_states is not None:
        raise InputError(
            f"{option('by')} splits the log's own starts. Leave out {option('start_states')}."
        )


def check_limited(limits: Mapping[str, float], fit: Fit) -> None:
    for name in limits:
        if name not in fit.log.outcomes:
            raise InputError(
                f"There is a limit on {quoted(name)}, which is no outcome of the log. Name it with "
                f"{option('outcomes')} when the log is loaded or fitted."
            )


def compared(
    fit: Fit,
    pieces: OpenedPieces,
    targets: Mapping[str, Target],
    segments: Segments | None = None,
    searched: MemoryPieces | None = None,
    limits: Mapping[str, float] = {},
    recount: Recount | None = None,
) -> Comparison:
    """Compare the targets, on the whole log and in each segment.

    Args:
        searched: the log in which to find segments, if none are given.
        recount: for any limits that are on events.
    """
    valuations = _valued_by_name(fit, targets)
    steps = SampledSteps.of(fit, targets) if fit.log.actions else None
    paths = {name: x.paths for name, x in valuations.items() if x.paths}
    whole = replace(_ranked(valuations, fit, pieces), _limits=limits, _steps=steps, _paths=paths)
    if searched:
        segments = _found_segments(whole, valuations, fit, searched)
    parts = {
        name: replace(_ranked(own, fit, pieces, totals, whole._doubts), _limits=limits)
        for name, own, totals in _by_segment(valuations, fit, segments)
    }
    if recount:
        recounted = _valued_by_name(recount.fit, recount.targets)
        whole = _with_events(whole, recount, recounted)
        for name, own, totals in _by_segment(recounted, recount.fit, segments):
            parts[name] = _with_events(parts[name], recount, own, totals)
    return replace(whole, segments=parts, _titles=segments.titles if segments else None)


def _valued_by_name(fit: Fit, targets: Mapping[str, Target]) -> dict[str, Valuation]:
    return dict(zip(targets, valued(fit, list(targets.values())), strict=True))


def _by_segment(
    valuations: dict[str, Valuation], fit: Fit, segments: Segments | None
) -> Iterator[tuple[str, dict[str, Valuation], Totals]]:
    """Yield each segment's name, valuations and totals.

    A segment is a mean over its own episodes' terms, so nothing is fitted again for it.
    """
    if not (segments and segments.titles):
        return
    count = partial(totals_by_segment, fit.passes.layout, segments)
    every = one_pass("Counting the segments", count, fit.passes.pieces, fit.settings.progress)
    for name, members, totals in zip(segments.titles, segments.members, every, strict=True):
        episodes = segments.episodes[members]
        own = {
            policy: replace(x, scores=[score.among(episodes) for score in x.scores])
            for policy, x in valuations.items()
        }
        yield name, own, totals


def _with_events(
    found: Comparison,
    recount: Recount,
    valuations: dict[str, Valuation],
    segment: Totals | None = None,
) -> Comparison:
    """Add the events' figures without the discount, from the `valuations` of the recount's fit."""
    undiscounted = {}
    for name, event in recount.events.items():
        by_policy = {}
        for policy, valuation in valuations.items():
            outcome = outcome_named(name, valuation, recount.fit, segment, (event.low, event.high))
            known = found.results[policy].outcomes[name].warnings
            doubts = [x for x in known if x.code in OF_THE_LOG]
            by_policy[policy] = event.within_range(outcome).doubted(doubts)
        undiscounted[name] = Undiscounted(event, recount.fit.settings.horizon, by_policy)
    return replace(found, _undiscounted=undiscounted)


def _ranked(
    valuations: dict[str, Valuation],
    fit: Fit,
    pieces: OpenedPieces,
    segment: Totals | None = None,
    known_doubts: Sequence[Caveat] = (),
) -> Comparison:
    """Rank the policies in the log, or in a segment, which has the `known_doubts` of the whole."""
    facts = facts_of(fit, segment)
    conclusions = {}
    results = {}
    doubts = list(known_doubts)
    for name, valuation in valuations.items():
        conclusions[name] = conclude(valuation.scores, facts, fit.settings.estimator)
        results[name] = as_result(valuation, conclusions[name], fit, pieces, segment)
        doubts += doubts_in(results[name], valuation, f"the value of {quoted(name)}")
    doubts = one_of_each(doubts)

    verdicts = {}
    prospects = {}
    for name, valuation in valuations.items():
        conclusion = conclusions[name]
        own = reaching(doubts, conclusion, facts)
        results[name] = with_doubts(results[name], own)
        # The logging policy's value rests on its own returns. Only its rank is in doubt.
        of_the_value = readers_warnings(valuation, fit) + ([] if name == LOGGED else own)
        verdicts[name] = _doubted(conclusion.verdict, of_the_value)
        prospects[name] = Prospect.of(valuation.scores, conclusion, verdicts[name])

    losses = {k: np.inf if x.value is None else -x._sign * x.value for k, x in results.items()}
    order = sorted(losses, key=losses.__getitem__)
    ordered = {name: verdicts[name] for name in order}
    pairs, beats, stretch = differences(ordered, facts.confidence, fit.log.is_cost)
    return Comparison(
        {name: results[name] for name in order},
        pairs,
        _beats=beats,
        _planning=Planning(prospects, stretch, facts, fit.log.runs if fit.log.cutting else None),
        _doubts=doubts,
    )


def _doubted(verdict: Verdict, doubts: Sequence[Caveat]) -> Verdict:
    """Return the verdict with just the warnings that cast doubt on its value, these included."""
    caveats = [*(() if verdict.is_sound else verdict.caveats), *doubts]
    return replace(verdict, caveats=caveats, is_sound=not caveats)


def _found_segments(
    whole: Comparison, valuations: dict[str, Valuation], fit: Fit, pieces: MemoryPieces
) -> Segments:
    """Find the segments in which a policy's gain differs.

    Half of the groups propose splits, and the segments are of the other half.
    """
    rows, groups = pieces.whole(), pieces.groups
    if fit.log.cutting:
        rows = fit.log.cutting(rows)
        assert rows.group is not None
        groups = np.unique(rows.group, return_inverse=True)[1]
    firsts = np.flatnonzero(rows.step == 0)[np.argsort(rows.episode[rows.step == 0])]
    starts = table_of(rows[firsts])
    episodes = rows.episode[firsts]
    groups = groups[firsts]
    chooses = fit.settings.rng().permutation(groups.max() + 1)[groups] % 2 == 0
    scores = [
        score
        for name, valuation in valuations.items()
        for score in valuation.scores
        if whole.results[name].interval and score.estimator == whole.results[name].estimator
    ]
    splits = []
    if groups.max() >= 4 * FEW_GROUPS and whole.results[LOGGED].interval:
        splits = found_splits(scores, starts, episodes, chooses, facts_of(fit))
    sides = {str(side): side for split in splits for side in (split, split.opposite())}
    members = np.array([side.holds(starts) & ~chooses for side in sides.values()])
    return Segments({name: name for name in sides}, episodes, members)
