"""A formula that knows where its columns are in an encoded state and in an action."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tdformer.logs.columns import Floats
from tdformer.logs.columns.states import StateSchema
from tdformer.logs.formulas.language import Expression, parsed


@dataclass(frozen=True)
class Input:
    """An input is a column that a formula reads, at that `place` in the state or the action."""

    name: str
    place: int
    is_action: bool

    def cells(
        self, schema: StateSchema, states: Floats, actions: NDArray[Any] | None
    ) -> NDArray[Any]:
        """Return the column, (N,), as floats or as text."""
        if self.is_action:
            logged = np.asarray(actions)
            column: NDArray[Any] = logged if logged.ndim == 1 else logged[:, self.place]
            column = np.array(column.tolist()) if column.dtype == object else column
            return column if column.dtype.kind == "U" else column.astype(np.float64)
        column = np.asarray(states[:, self.place]).astype(np.float64)
        if labels := schema.labels_at(self.place):
            return np.take([*labels, ""], column.astype(int))  # an unknown label's code is -1
        return column


@dataclass(frozen=True)
class Formula:
    """A formula gives a reward, a cost or an outcome exactly, in any state and for any action.

    Attributes:
        text: as the user wrote it.
        inputs: the columns that it names.
        sign: -1 if the log's costs were turned into rewards.
    """

    text: str
    inputs: tuple[Input, ...]
    sign: float = 1.0

    @property
    def is_flag(self) -> bool:
        """Tell whether it is a comparison, whose value is 0 or 1."""
        return self.sign > 0 and self.expression.is_flag

    @property
    def expression(self) -> Expression:
        return parsed(self.text, tuple(each.name for each in self.inputs))

    def of(self, schema: StateSchema, states: Floats, actions: NDArray[Any] | None) -> Floats:
        """Return the amount of each step, (N,). It is not finite where the formula has no value.

        Args:
            states: (N, d), encoded by the `schema`. Only the latest observation is read.
            actions: as logged, (N,) labels or (N, k).
        """
        cells = [each.cells(schema, states, actions) for each in self.inputs]
        return self.sign * self.expression.value(cells)

    def negated(self) -> "Formula":
        return replace(self, sign=-self.sign)

    def describe(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def described(cls, stored: dict[str, Any]) -> "Formula":
        inputs = tuple(Input(**each) for each in stored["inputs"])
        return cls(stored["text"], inputs, stored["sign"])
