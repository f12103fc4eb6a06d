"""`compare`: several policies on one log, with paired intervals on their differences."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from itertools import combinations
from typing import Any

import torch
from scipy.special import ndtri

from tdformer._cluster import spread_over
from tdformer._devices import usable_device
from tdformer._display import comparison_lines, results_table, warning_lines
from tdformer._messages import InputError, option
from tdformer.evaluation.api.conduct import Conduct
from tdformer.evaluation.api.policy import target_of
from tdformer.evaluation.api.result import Result, as_result, estimated, read_starts
from tdformer.evaluation.api.segmenting import gains_differ, proposed
from tdformer.evaluation.core.intervals import summed
from tdformer.evaluation.core.log import Log, Starts
from tdformer.evaluation.core.settings import Settings
from tdformer.evaluation.core.targets import LoggingPolicy, Target, column_names
from tdformer.evaluation.estimators.choice import as_asked
from tdformer.evaluation.estimators.estimate import Estimate
from tdformer.logs.roles import AUTO
from tdformer.logs.segments import Segments, table_of
from tdformer.logs.streaming.opening import open_pieces, read_whole
from tdformer.logs.streaming.pieces import MemoryPieces

LOGGED = "logged"


@dataclass(frozen=True)
class Difference:
    """`policy`'s value less `other`'s. `clear` if the interval leaves out 0 and both are "ok"."""

    policy: str
    other: str
    value: float
    interval: tuple[float, float]
    clear: bool


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """The outcome of `compare`.

    Attributes:
        results: by name, from the highest value to the lowest, and then those that failed. The
            policy that made the log is called "logged".
        differences: of each pair that has values, with the higher one first.
        segments: the same for each segment of the start states.
    """

    results: dict[str, Result]
    differences: list[Difference]
    segments: dict[str, "Comparison"] = field(default_factory=dict)
    _titles: dict[str, str] | None = None  # of the segments, if any were asked for
    _conduct: Conduct | None = None

    @property
    def best(self) -> str | None:
        """The policy to run: the one worth most on a cautious reading. None if all failed.

        A result with a warning counts at the low end of its interval, and one without a quarter
        of the way there, so that an estimate does not win by being wild.
        """
        counted = {
            name: x.interval[0] if x.warnings else (x.interval[0] + 3 * x.value) / 4
            for name, x in self.results.items()
            if x.interval is not None and x.value is not None
        }
        return max(counted, key=counted.__getitem__, default=None)

    @property
    def shortlist(self) -> list[str]:
        """`best`, and then those that the log cannot rule out as best, in the order of `results`.

        One is ruled out by a paired interval below `best`, or below a result without a warning.
        """
        best = self.best
        beaten = {
            x.other
            for x in self.differences
            if x.interval[0] > 0 and (x.policy == best or self.results[x.policy].status == "ok")
        }
        rest = [name for name in self.results if name != best and name not in beaten]
        return rest if best is None else [best, *rest]

    def difference(self, policy: str, other: str = LOGGED) -> Difference:
        for found in self.differences:
            if (found.policy, found.other) == (policy, other):
                return found
            if (found.other, found.policy) == (policy, other):
                low, high = found.interval
                return Difference(policy, other, -found.value, (-high, -low), found.clear)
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
        """The object that `tdformer compare --json` prints."""
        return {
            "ranking": list(self.results),
            "best": self.best,
            "shortlist": self.shortlist,
            "results": {name: result.to_dict() for name, result in self.results.items()},
            "differences": [asdict(d) | {"interval": list(d.interval)} for d in self.differences],
            "segments": {name: part.to_dict() for name, part in self.segments.items()},
        }


def compare(
    log: Any,
    gamma: float,
    policies: Mapping[str, Any],
    *,
    by: str | None = None,
    estimator: str = "auto",
    horizon: int | None = None,
    history: int = 1,
    confidence: float = 0.95,
    start_states: Any = None,
    seed: int = 0,
    device: Any = "cpu",
    scheduler: Any = None,
    progress: bool = False,
) -> Comparison:
    """Rank policies and the logging one. Each result is what `evaluate` would give.

    Args:
        policies: by name, each as for `evaluate`. Other arguments are as there too.
        by: a state column, or one that the log keeps. Episodes are split into segments by its
            value in their first row; by quartile if it is a number with over 12 values.
            "auto" finds segments on half of the episodes, and measures them on the others.
    """
    settings = Settings(
        gamma=gamma,
        estimator=estimator,
        horizon=horizon,
        history=history,
        confidence=confidence,
        seed=seed,
        device=usable_device(device, torch.float64),
        progress=progress,
    )
    return compare_with(settings, log, policies, by, start_states, scheduler)


def compare_with(
    settings: Settings,
    source: Any,
    policies: Mapping[str, Any],
    by: str | None = None,
    start_states: Any = None,
    scheduler: Any = None,
) -> Comparison:
    if not isinstance(policies, Mapping) or not all(isinstance(name, str) for name in policies):
        raise InputError("Give the policies by name, as in {'new': policy}.")
    if LOGGED in policies:
        raise InputError(f"{LOGGED!r} names the policy that made the log. Give yours another name.")
    if by is not None and start_states is not None:
        raise InputError(
            f"{option('by')} splits the log's own starts. Leave out {option('start_states')}."
        )
    keep = [name for policy in policies.values() for name in column_names(policy)]
    with spread_over(scheduler):
        opening = (source, settings.history, keep, by, settings.tuning.sizes)
        whole = read_whole(*opening) if by == AUTO else None
        pieces = whole or open_pieces(*opening, settings.progress)
        searched = whole if whole and AUTO not in table_of(whole.whole()[:1]) else None
        segments = None if by is None or searched else Segments.of(pieces, by, settings.progress)
        given = read_starts(start_states, pieces.schema)
        log = Log(pieces, settings, with_actions=bool(policies), segments=segments, given=given)
        found = compared(log, _targets(policies, log))
        return _with_found_segments(found, searched, settings, policies) if searched else found


def compared(log: Log, targets: dict[str, Target]) -> Comparison:
    by_starts = zip(*estimated(as_asked, log, list(targets.values())), strict=True)
    whole, *parts = (
        _ranked(dict(zip(targets, estimates, strict=True)), log, starts)
        for estimates, starts in zip(by_starts, log.starts, strict=True)
    )
    titles = log.layout.segments.titles if log.layout.segments else None
    conduct = Conduct.of(log, targets) if log.actions else None
    segments = dict(zip(titles or (), parts, strict=True))
    return replace(whole, segments=segments, _titles=titles, _conduct=conduct)


def _targets(policies: Mapping[str, Any], log: Log) -> dict[str, Target]:
    targets: dict[str, Target] = {LOGGED: LoggingPolicy()}
    for name, policy in policies.items():
        try:
            targets[name] = target_of(policy, log)
        except InputError as error:
            raise InputError(f"Policy {name!r}: {error}") from error
    return targets


def _with_found_segments(
    whole: Comparison, pieces: MemoryPieces, settings: Settings, policies: Mapping[str, Any]
) -> Comparison:
    """A split that one half proposes is kept if the gains on its two sides differ in the other."""
    whole, few = replace(whole, _titles={}), settings.tuning.few_groups
    if not policies or pieces.groups.max() < 4 * few or whole.results[LOGGED].status == "failed":
        return whole
    choosing, judging = pieces.halves(settings.rng())
    log = Log(choosing, settings, with_actions=True)
    splits = [] if log.never_ends else proposed(log, list(_targets(policies, log).values()))
    rows = judging.whole()
    starts = table_of(rows[rows.step == 0])
    splits = [x for x in splits if min(x.holds(starts).sum(), (~x.holds(starts)).sum()) > 1]
    if not (sides := [side for split in splits for side in (split, split.opposite())]):
        return whole
    log = Log(judging, settings, with_actions=True, segments=Segments.meeting(sides, rows))
    targets, segments = _targets(policies, log), {}
    by_starts = list(zip(*estimated(as_asked, log, list(targets.values())), strict=True))
    for pair in ((i, i + 1) for i in range(1, len(by_starts), 2)):
        if gains_differ(by_starts[pair[0]], by_starts[pair[1]], len(splits), settings.confidence):
            for i in pair:
                estimates = dict(zip(targets, by_starts[i], strict=True))
                segments[str(sides[i - 1])] = _ranked(estimates, log, log.starts[i])
    return replace(whole, segments=segments, _titles={name: name for name in segments})


def _ranked(estimates: dict[str, Estimate], log: Log, starts: Starts) -> Comparison:
    values = {name: x.verdict.value for name, x in estimates.items() if x.verdict.value is not None}
    order = sorted(values, key=lambda name: -values[name])
    results = {x: as_result(estimates[x], log, starts) for x in dict.fromkeys([*order, *estimates])}
    differences = []
    confidence = log.settings.confidence
    for first, second in combinations(order, 2):
        gap = values[first] - values[second]
        below, above = _sides(estimates[first], estimates[second], confidence, len(order))
        clear = gap > below and results[first].status == results[second].status == "ok"
        if math.isfinite(below + above):
            differences.append(Difference(first, second, gap, (gap - below, gap + above), clear))
    return Comparison(results, differences)


def _sides(first: Estimate, second: Estimate, confidence: float, policies: int) -> list[float]:
    """Of their difference, so that those of all pairs hold together (Šidák's correction).

    What each verdict added to its interval is added to this one too.
    """
    intervals, widening = [], 0.0
    for each in (first, second):
        assert each.evidence
        assert each.verdict.value is not None
        intervals.append(each.evidence.interval)
        widening += each.verdict.widening + abs(each.verdict.value - intervals[-1].centre)
    each_pair = confidence ** (1 / math.comb(policies, 2))
    stretch = float(ndtri((1 + each_pair) / 2) / ndtri((1 + confidence) / 2))
    difference = summed(intervals[0], intervals[1], -1, confidence)
    difference = replace(difference, half_width=stretch * difference.half_width)
    return [side + widening for side in difference.sides]
