"""What an estimator gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from tdformer.evaluation.checks.held_out import Explanation, HeldOutFit
from tdformer.evaluation.checks.verdict import Evidence, Verdict
from tdformer.evaluation.core.errors import UnitSums
from tdformer.evaluation.core.log import Log
from tdformer.evaluation.core.survey import Totals
from tdformer.evaluation.core.targets import Target
from tdformer.evaluation.features.base import Critic, Features
from tdformer.logs.notes import Note


@dataclass(frozen=True)
class Statistics:
    """What a result keeps so that it can take further transitions without the earlier ones.

    Attributes:
        features: with their sums.
        share: of the gap between TD and the returns, in the value. It stays as first chosen.
        stretch: the step at multiples of which traces were cut.
        options: how the first log was read.
        unsupported: the share of the value that rests on states that the log never leaves.
        given: the user's start states, and `unfamiliar` the share of them unlike the log's.
    """

    features: Features
    share: float
    stretch: int
    options: dict[str, object]
    totals: Totals
    errors: UnitSums
    held_out: HeldOutFit
    unsupported: float
    unfamiliar: float
    given: Tensor | None


@dataclass(frozen=True)
class Estimate:
    """One policy's value from some start states. Only a failed one may lack evidence and a critic.

    Attributes:
        margin: of the diagonality condition, for softmax TD.
        notes: beyond those on the log.
        greedy_support: gives what a policy that is greedy for the critic needs.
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


class Estimator(Protocol):
    def __call__(self, log: Log, targets: Sequence[Target]) -> list[list[Estimate]]:
        """For each target, an estimate for each of the log's `starts`.

        None may depend on which other targets are asked for.
        """
