"""Each further outcome is judged as the reward is, with an estimator of its own."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from tdformer.evaluation.infer.caveats import with_new
from tdformer.evaluation.infer.choice import conclude
from tdformer.evaluation.infer.facts import Facts
from tdformer.evaluation.infer.verdict import status_of
from tdformer.evaluation.infer.wording import worded
from tdformer.evaluation.scores import Score
from tdformer.support.messages import Caveat

# For an outcome that the log never shows, these only repeat that.
_FOLLOW = ("poor_coverage", "wide_interval", "no_variation")


@dataclass(frozen=True)
class Outcome:
    """An outcome is a column's expected discounted sum. Its fields are as in `Result`."""

    value: float | None
    interval: tuple[float, float] | None
    warnings: list[Caveat]
    estimator: str

    @property
    def status(self) -> Literal["ok", "doubtful", "failed"]:
        return status_of(self.value, self.warnings)

    def doubted(self, doubts: Sequence[Caveat]) -> "Outcome":
        return replace(self, warnings=with_new(self.warnings, doubts))

    def to_dict(self) -> dict[str, Any]:
        interval = self.interval and list(self.interval)
        return {"status": self.status} | asdict(self) | {"interval": interval}


def outcome_of(
    scores: Sequence[Score], facts: Facts, asked: str, is_shown: bool, read: Sequence[Caveat]
) -> Outcome:
    """Conclude on one further outcome.

    It `is_shown` unless it is 0 throughout the log. `read` are the reader's warnings.
    """
    conclusion = conclude(scores, facts, asked)
    verdict = conclusion.verdict
    score = conclusion.score
    caveats = []
    if not verdict.is_sound:
        # The estimate of a rare event often falls just below 0, which is no cause for doubt.
        caveats = [x for x in verdict.caveats if x.code != "clipped_value"]
    if not is_shown:
        caveats = [worded("never_seen"), *(x for x in caveats if x.code not in _FOLLOW)]
    estimator = score.estimator if score else "td"
    return Outcome(verdict.value, verdict.interval, [*caveats, *read], estimator)
