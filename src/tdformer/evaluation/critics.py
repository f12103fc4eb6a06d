"""Fitted value functions: what `predict` needs, and all that a saved result keeps of the log."""

import warnings
from dataclasses import dataclass
from typing import ClassVar

import torch
from scipy.spatial import KDTree
from torch import Tensor

from tdformer.evaluation.context import CHUNK
from tdformer.evaluation.kernel_basis import KernelBasis
from tdformer.evaluation.scaling import Scaler
from tdformer.evaluation.tabular import StateTable
from tdformer.logs.states import UNKNOWN_CATEGORY


@dataclass(frozen=True)
class KernelCritic:
    name: ClassVar[str] = "kernel"
    scaler: Scaler
    basis: KernelBasis
    weights: Tensor

    def __call__(self, states: Tensor) -> Tensor:
        labels = states[:, self.scaler.column[self.scaler.label >= 0].unique()]
        _warn_of_unseen((labels == UNKNOWN_CATEGORY).any(dim=1), "are valued without that label")
        return torch.cat(
            [self.basis.read(self.scaler(chunk), self.weights) for chunk in states.split(CHUNK)]
        )

    def tensors(self) -> dict[str, Tensor]:
        return vars(self.scaler) | {
            "metric": self.basis.metric,
            "centres": self.basis.centres,
            "weights": self.weights,
        }

    @classmethod
    def from_tensors(cls, stored: dict[str, Tensor]) -> "KernelCritic":
        scaler = Scaler(stored["column"], stored["label"], stored["mean"], stored["spread"])
        return cls(scaler, KernelBasis(stored["metric"], stored["centres"]), stored["weights"])


@dataclass(frozen=True)
class TableCritic:
    """`values` has one entry per row of the table, and then their visit-weighted mean.

    `scale` makes columns comparable, to find the nearest row. It is empty if states are ids.
    """

    name: ClassVar[str] = "tabular"
    table: StateTable
    values: Tensor
    scale: Tensor

    def __call__(self, states: Tensor) -> Tensor:
        index, unseen = self.locate(states)
        outcome = "get the nearest one's value" if len(self.scale) else "get the mean value"
        _warn_of_unseen(unseen, outcome)
        return self.values[index]

    def locate(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """Each state's entry in `values`, and whether it is not in the table."""
        index = self.table.index(states)
        unseen = index == len(self.table.rows)
        if len(self.scale) and unseen.any():
            tree = KDTree((self.table.rows * self.scale).numpy())
            distance, nearest = tree.query((states[unseen] * self.scale).numpy())
            index[unseen] = torch.as_tensor(nearest)
            # A state that was only rounded, say to float32, is still that state.
            unseen[unseen.clone()] = torch.as_tensor(distance) > 1e-4
        return index, unseen

    def tensors(self) -> dict[str, Tensor]:
        return {"rows": self.table.rows, "values": self.values, "scale": self.scale}

    @classmethod
    def from_tensors(cls, stored: dict[str, Tensor]) -> "TableCritic":
        return cls(StateTable(stored["rows"]), stored["values"], stored["scale"])


Critic = KernelCritic | TableCritic


def _warn_of_unseen(unseen: Tensor, outcome: str) -> None:
    if unseen.any():
        warnings.warn(
            f"{int(unseen.sum()):,} of {len(unseen):,} states (the first at index "
            f"{int(unseen.nonzero()[0])}) do not occur in the log, and {outcome}.",
            stacklevel=4,
        )
