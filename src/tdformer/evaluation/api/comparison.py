"""A comparison has several policies on one log, with paired intervals on their differences."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from tdformer._display import comparison_lines, results_table, warning_lines
from tdformer._messages import InputError, option
from tdformer.evaluation.api.result import Result, as_result, facts_of
from tdformer.evaluation.api.steps import SampledSteps
from tdformer.evaluation.core.survey import Totals, totals_by_segment
from tdformer.evaluation.core.targets import Target
from tdformer.evaluation.estimators.scoring import Valuation, valued
from tdformer.evaluation.fit.fit import Fit
from tdformer.evaluation.infer.choice import conclude
from tdformer.evaluation.infer.ranking import Difference, best_of, differences, found_splits
from tdformer.logs.streaming.pieces import MemoryPieces, OpenedPieces, one_pass
from tdformer.logs.streaming.segments import Segments, table_of

LOGGED = "logged"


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
    _steps: SampledSteps | None = None
    _beaten: frozenset[str] = frozenset()

    @property
    def best(self) -> str | None:
        """The policy to run, or None if all failed.

        It has the highest value, but for any of which the log says next to nothing.
        """
        return best_of(
            {
                name: (x.value, {"poor_coverage", "wide_interval"} <= {w.code for w in x.warnings})
                for name, x in self.results.items()
                if x.value is not None
            }
        )

    @property
    def shortlist(self) -> list[str]:
        """`best`, and then those that the log cannot rule out as best, from the highest down."""
        best = self.best
        rest = [name for name in self.results if name != best and name not in self._beaten]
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


def check_policies(policies: Mapping[str, Any], by: str | None, start_states: Any) -> None:
    if not isinstance(policies, Mapping) or not all(isinstance(name, str) for name in policies):
        raise InputError("Give the policies by name, as in {'new': policy}.")
    if LOGGED in policies:
        raise InputError(f"{LOGGED!r} names the policy that made the log. Give yours another name.")
    if by is not None and start_states is not None:
        raise InputError(
            f"{option('by')} splits the log's own starts. Leave out {option('start_states')}."
        )


def compared(
    fit: Fit,
    pieces: OpenedPieces,
    targets: dict[str, Target],
    segments: Segments | None = None,
    searched: MemoryPieces | None = None,
) -> Comparison:
    """A segment is a mean over its own episodes' terms, so nothing is fitted again for it."""
    valuations = dict(zip(targets, valued(fit, list(targets.values())), strict=True))
    whole = _ranked(valuations, fit, pieces)
    whole = replace(whole, _steps=SampledSteps.of(fit, targets) if fit.log.actions else None)
    if searched:
        segments = _found_segments(whole, valuations, fit, searched)
    if not (segments and segments.titles):
        return replace(whole, _titles={} if segments else None)
    count = partial(totals_by_segment, fit.passes.layout, segments)
    every = one_pass("Counting the segments", count, fit.passes.pieces, fit.settings.progress)
    parts = {}
    for name, members, totals in zip(segments.titles, segments.members, every, strict=True):
        episodes = segments.episodes[members]
        own = {
            policy: replace(x, scores=[score.among(episodes) for score in x.scores])
            for policy, x in valuations.items()
        }
        parts[name] = _ranked(own, fit, pieces, totals)
    return replace(whole, segments=parts, _titles=segments.titles)


def _ranked(
    valuations: dict[str, Valuation], fit: Fit, pieces: OpenedPieces, segment: Totals | None = None
) -> Comparison:
    facts, results, verdicts = facts_of(fit, segment), {}, {}
    for name, valuation in valuations.items():
        conclusion = conclude(valuation.scores, facts, fit.settings.estimator)
        own, results[name] = (
            conclusion.verdict,
            as_result(valuation, conclusion, fit, pieces, segment),
        )
        # The reader's warnings, which follow the verdict's, cast doubt on every value.
        verdicts[name] = replace(
            own, is_sound=own.is_sound and results[name].warnings == own.caveats
        )
    values = {name: x.value for name, x in results.items()}
    order = sorted(values, key=lambda name: np.inf if (x := values[name]) is None else -x)
    found, beaten = differences({name: verdicts[name] for name in order}, facts.confidence)
    return Comparison({name: results[name] for name in order}, found, _beaten=beaten)


def _found_segments(
    whole: Comparison, valuations: dict[str, Valuation], fit: Fit, pieces: MemoryPieces
) -> Segments:
    """Half of the groups propose splits, and the segments are of the other half."""
    rows = pieces.whole()
    firsts = np.flatnonzero(rows.step == 0)[np.argsort(rows.episode[rows.step == 0])]
    starts, episodes, groups = table_of(rows[firsts]), rows.episode[firsts], pieces.groups[firsts]
    chooses = fit.settings.rng().permutation(groups.max() + 1)[groups] % 2 == 0
    scores = [
        score
        for name, valuation in valuations.items()
        for score in valuation.scores
        if whole.results[name].interval and score.estimator == whole.results[name].estimator
    ]
    splits = []
    if groups.max() >= 4 * fit.settings.tuning.few_groups and whole.results[LOGGED].interval:
        splits = found_splits(scores, starts, episodes, chooses, facts_of(fit))
    sides = {str(side): side for split in splits for side in (split, split.opposite())}
    members = np.array([side.holds(starts) & ~chooses for side in sides.values()])
    return Segments({name: name for name in sides}, episodes, members)
