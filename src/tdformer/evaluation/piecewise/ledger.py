"""What a result keeps so that it can take further transitions, and how that is stored."""

from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdformer._hashing import Sketch
from tdformer.evaluation.census import Census
from tdformer.evaluation.critics import KernelCritic, TableCritic
from tdformer.evaluation.fitting import ChosenKernel
from tdformer.evaluation.moments import Moments
from tdformer.evaluation.piecewise.checks import Checks
from tdformer.evaluation.piecewise.errors import ErrorSums
from tdformer.evaluation.piecewise.kernel_sums import KernelSums
from tdformer.evaluation.piecewise.survey import Totals
from tdformer.evaluation.piecewise.table_sums import TableSums
from tdformer.evaluation.tabular import Moves
from tdformer.logs.states import StateSchema

_PREFIX = "sums."


@dataclass(frozen=True)
class Choices:
    """What was chosen on the first log, and is kept.

    Attributes:
        kernel: None for a table.
        share: of the gap between TD and the returns, in the value.
    """

    schema: StateSchema
    kernel: ChosenKernel | None
    share: float


@dataclass(frozen=True)
class Ledger:
    """`options` say how the first log was read, and `given` are the user's start states."""

    choices: Choices
    options: dict[str, Any]
    totals: Totals
    sums: KernelSums | TableSums
    errors: ErrorSums
    checks: Checks
    given: Tensor | None

    def recoded(self, schema: StateSchema) -> "Ledger":
        """For a schema that has further labels. Only a table's can."""
        if not isinstance(self.sums, TableSums):
            return self

        def recode(states: Tensor) -> Tensor:
            return torch.from_numpy(schema.recode(states.numpy(), self.choices.schema))

        given = None if self.given is None else recode(self.given)
        return replace(self, sums=replace(self.sums, rows=recode(self.sums.rows)), given=given)

    def describe(self) -> dict[str, Any]:
        kernel, totals = self.choices.kernel, self.totals
        return {
            "kernel": kernel and {"trace": kernel.trace, "decay": kernel.decay},
            "stages": self.sums.starts.shape[1],
            "share": self.choices.share,
            "options": self.options,
            "census": totals.census.describe(),
            "stretches": totals.stretches,
            "earned": totals.earned,
            "tail_weight": totals.tail_weight,
        }

    def tensors(self) -> dict[str, Tensor]:
        sums, totals = self.sums, self.totals
        # With a horizon, episodes are cut off at few of its stages.
        stages = (sums.starts.any(dim=0) | sums.tails.any(dim=0)).nonzero()[:, 0]
        parts: dict[str, Any] = {
            "stages": stages,
            "starts": sums.starts[:, stages],
            "tails": sums.tails[:, stages],
            "groups": totals.groups.lowest.view(np.int64),
            "contents": totals.contents.lowest.view(np.int64),
            "low": totals.low,
            "high": totals.high,
            "checks": np.array(list(asdict(self.checks).values())),
            "given": self.given,
            **{f"errors.{name}": x for name, x in vars(self.errors).items()},
        }
        if isinstance(sums, KernelSums):
            parts |= vars(sums.moments)
        else:
            parts |= {f"moves.{name}": x for name, x in sums.moves._asdict().items()}
            parts["seen"] = sums.seen
        return {_PREFIX + name: torch.as_tensor(x) for name, x in parts.items() if x is not None}

    @classmethod
    def stored(
        cls,
        described: dict[str, Any],
        tensors: dict[str, Tensor],
        schema: StateSchema,
        critic: object,
    ) -> "Ledger":
        """The kernel and the table's rows are stored once, in the critic."""
        parts = {k.removeprefix(_PREFIX): x for k, x in tensors.items() if k.startswith(_PREFIX)}
        starts, tails = (
            x.new_zeros(len(x), described["stages"]).index_copy_(1, parts["stages"], x)
            for x in (parts["starts"], parts["tails"])
        )
        sums: KernelSums | TableSums
        if isinstance(critic, KernelCritic):
            kernel = ChosenKernel(critic.scaler, critic.basis, **described["kernel"])
            moments = Moments(parts["system"], parts["rewards"], parts.get("lookahead"))
            sums = KernelSums(moments, starts, tails)
        else:
            assert isinstance(critic, TableCritic)
            kernel = None
            moves = Moves._make(parts[f"moves.{name}"].numpy() for name in Moves._fields)
            sums = TableSums(critic.table.rows, moves, parts["seen"], starts, tails)
        totals = Totals(
            Census.described(described["census"]),
            Sketch(parts["groups"].numpy().view(np.uint64)),
            Sketch(parts["contents"].numpy().view(np.uint64)),
            described["stretches"],
            described["earned"],
            described["tail_weight"],
            parts["low"],
            parts["high"],
        )
        return cls(
            Choices(schema, kernel, described["share"]),
            described["options"],
            totals,
            sums,
            ErrorSums(*(parts[f"errors.{each.name}"] for each in fields(ErrorSums))),
            Checks(*parts["checks"].tolist()),
            parts.get("given"),
        )
