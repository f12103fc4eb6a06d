"""What an estimator gives."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from tdformer.evaluation.checks.held_out import Explanation, SampleChecks
from tdformer.evaluation.checks.verdict import Evidence, Verdict
from tdformer.evaluation.core.errors import UnitSums
from tdformer.evaluation.core.log import Log
from tdformer.evaluation.core.survey import Range, Totals
from tdformer.evaluation.core.targets import Target
from tdformer.evaluation.features.base import Critic, Features
from tdformer.logs.notes import Note


@dataclass(frozen=True)
class Statistics:
    """What a result keeps so that it can take further transitions without the earlier ones.

    Attributes:
        share: of the gap between TD and the returns, in the value. It stays as first chosen.
        stretch: the step at multiples of which traces were cut.
        options: how the first log was read.
        surprises: the range of the held-out TD errors.
        given: the user's start states.
    """

    features: Features
    share: float
    stretch: int
    options: dict[str, Any]
    totals: Totals
    errors: UnitSums
    checks: SampleChecks
    surprises: Range
    given: Tensor | None


class Answer(NamedTuple):
    """One estimator's. Both are None if it failed."""

    value: float | None
    interval: tuple[float, float] | None


@dataclass(frozen=True)
class Estimate:
    """One policy's value from some start states. Only a failed one may lack a critic.

    Attributes:
        margin: of the diagonality condition, for softmax TD.
        notes: beyond those on the log.
        greedy_support: gives what a policy that is greedy for the critic needs.
        effective_episodes: of the weights from logged propensities.
        answers: of each estimator, if more than this one ran.
    """

    verdict: Verdict
    evidence: Evidence | None = None
    critic: Critic | None = None
    coverage: float | None = None
    margin: float | None = None
    notes: tuple[Note, ...] = ()
    explanation: Explanation | None = None
    statistics: Statistics | None = None
    greedy_support: Callable[[], Tensor] | None = None
    estimator: str = "td"
    effective_episodes: float | None = None
    answers: dict[str, Answer] | None = None

    @property
    def reach(self) -> float:
        """The interval's half-width, before it was kept to what the rewards allow."""
        if self.verdict.value is None or self.evidence is None:
            return math.inf
        return sum(self.evidence.interval.sides) / 2 + self.verdict.widening


# For each target, an estimate for each of the log's `starts`. None depends on the other targets.
Estimator = Callable[[Log, Sequence[Target]], list[list[Estimate]]]
