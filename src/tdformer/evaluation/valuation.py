"""A policy's scores, with all that a result keeps beside them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from torch import Tensor

from tdformer.evaluation.scores import Score
from tdformer.logs.notes import Note
from tdformer.logs.streaming.piece import Piece
from tdformer.support.devices import full_precision
from tdformer.transitions.batch import UnitSums
from tdformer.transitions.long_runs import Cutting
from tdformer.transitions.totals import Range, Totals
from tdformer.values.critics.base import Critic, Features
from tdformer.values.held_out import Explanation, SampleChecks
from tdformer.world.tracks import Contrast

_Made = TypeVar("_Made")


class Later(Generic[_Made]):
    """It holds something that is made when it is first asked for, and then lets go of its maker."""

    def __init__(self, make: Callable[[], _Made] | None) -> None:
        self._make = make
        self._made: list[_Made] = []

    @classmethod
    def known(cls, made: _Made) -> "Later[_Made]":
        later = cls(None)
        later._made.append(made)
        return later

    def get(self) -> _Made:
        if make := self._make:
            with full_precision():
                self._made.append(make())
            self._make = None
        return self._made[0]

    def __getstate__(self) -> dict[str, object]:
        """A copy, or another process, gets the thing itself."""
        return {"_make": None, "_made": [self.get()]}


@dataclass(frozen=True)
class Statistics:
    """Statistics let a result take further transitions without the earlier ones.

    Attributes:
        share: of the gap between TD and the returns, in the value. It stays as first chosen.
        stretch: the step at multiples of which traces were cut.
        errors, surprises: for each amount, the sums and the range of the held-out TD errors.
        given: the user's start states.
        cutting, runs: as in a `Log`.
        weight_unit: the sample weight that counts as 1 in these sums. None if the log had none.
    """

    features: Features
    share: float
    stretch: int
    totals: Totals
    errors: list[UnitSums]
    checks: SampleChecks
    surprises: list[Range]
    given: Tensor | None
    weight_unit: float | None = None
    cutting: Cutting | None = None
    runs: int = 0


@dataclass(frozen=True)
class Valuation:
    """A valuation has one policy's scores, and what a result keeps beside them.

    Attributes:
        critics: by the name of the estimator that each belongs to. A policy with memory has none.
        unanswered: the estimators that the policy failed.
        steps: some logged ones, to fit the logging policy's advantages to.
        greedy_support: what a policy that is greedy for a critic needs.
        paths: some of its rollouts in the model, beside logged runs.
    """

    scores: list[Score]
    critics: dict[str, Later[Critic]] = field(default_factory=dict)
    notes: tuple[Note, ...] = ()
    unanswered: tuple[str, ...] = ()
    statistics: Statistics | None = None
    explanation: Explanation | None = None
    steps: Piece | None = None
    greedy_support: Later[Tensor] | None = None
    paths: Contrast | None = None
