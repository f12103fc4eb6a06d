"""Fitted value functions: what `predict` needs, and all that a saved result keeps of the log."""

from dataclasses import dataclass, fields
from typing import Any, ClassVar

import torch
from scipy.spatial import KDTree
from torch import Tensor

from tdformer.evaluation.context import CHUNK
from tdformer.evaluation.kernel_basis import KernelBasis
from tdformer.evaluation.scaling import Scaler
from tdformer.evaluation.tabular import StateTable
from tdformer.evaluation.unseen import warn_of_new_labels, warn_of_unseen
from tdformer.models.base import TDTransformer
from tdformer.models.storing import WEIGHTS, describe, rebuild, weights_in
from tdformer.td.kernels import GaussianScore
from tdformer.td.transitions import Transitions


@dataclass(frozen=True)
class KernelCritic:
    name: ClassVar[str] = "kernel"
    scaler: Scaler
    basis: KernelBasis
    weights: Tensor

    def __call__(self, states: Tensor) -> Tensor:
        warn_of_new_labels(self.scaler, states)
        values = self.weights.new_empty(len(states))  # in place, for the reason given in `read`
        for chunk, part in zip(states.split(CHUNK), values.split(CHUNK), strict=True):
            part.copy_(self.basis.read(self.scaler(chunk), self.weights))
        return values

    def tensors(self) -> dict[str, Tensor]:
        return vars(self.scaler) | {
            "metric": self.basis.metric,
            "centres": self.basis.centres,
            "weights": self.weights,
        }

    @classmethod
    def from_tensors(cls, stored: dict[str, Tensor]) -> "KernelCritic":
        basis = KernelBasis(stored["metric"], stored["centres"])
        return cls(_stored_scaler(stored), basis, stored["weights"])


@dataclass(frozen=True)
class SoftmaxCritic:
    """One softmax read-out of the centres' `weights`, with a Gaussian score of bandwidth 1."""

    name: ClassVar[str] = "softmax"
    scaler: Scaler
    metric: Tensor
    centres: Tensor
    weights: Tensor

    def __call__(self, states: Tensor) -> Tensor:
        warn_of_new_labels(self.scaler, states)
        keys = self.centres @ self.metric
        queries = ((self.scaler(x) @ self.metric).clamp(-1e100, 1e100) for x in states.split(CHUNK))
        return torch.cat([self.weights @ GaussianScore()(keys, q).softmax(dim=0) for q in queries])

    def tensors(self) -> dict[str, Tensor]:
        own = {"metric": self.metric, "centres": self.centres, "weights": self.weights}
        return vars(self.scaler) | own

    @classmethod
    def from_tensors(cls, stored: dict[str, Tensor]) -> "SoftmaxCritic":
        return cls(_stored_scaler(stored), stored["metric"], stored["centres"], stored["weights"])


@dataclass(frozen=True)
class ModelCritic:
    """A trained model with its context. States with too few columns are padded with zeros."""

    name: ClassVar[str] = "model"
    model: TDTransformer
    context: Transitions

    @torch.no_grad()
    def __call__(self, states: Tensor) -> Tensor:
        padded = torch.nn.functional.pad(states, (0, self.model.state_dim - states.shape[1]))
        return torch.cat([self.model(self.context, chunk) for chunk in padded.split(4 * CHUNK)])

    def tensors(self) -> dict[str, Tensor]:
        return vars(self.context) | {WEIGHTS + k: w for k, w in self.model.state_dict().items()}

    @classmethod
    def from_tensors(cls, stored: dict[str, Tensor], model: dict[str, Any]) -> "ModelCritic":
        context = Transitions(*(stored[part.name] for part in fields(Transitions)))
        return cls(rebuild(model, weights_in(stored)), context)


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
        warn_of_unseen(unseen, outcome)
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


Critic = KernelCritic | SoftmaxCritic | ModelCritic | TableCritic


def describe_critic(critic: Critic) -> dict[str, Any]:
    model = {"model": describe(critic.model)} if isinstance(critic, ModelCritic) else {}
    return {"critic": critic.name} | model


def stored_critic(description: dict[str, Any], tensors: dict[str, Tensor]) -> Critic:
    if description["critic"] == ModelCritic.name:
        return ModelCritic.from_tensors(tensors, description["model"])
    kinds = {kind.name: kind.from_tensors for kind in (KernelCritic, SoftmaxCritic, TableCritic)}
    return kinds[description["critic"]](tensors)


def _stored_scaler(stored: dict[str, Tensor]) -> Scaler:
    return Scaler(stored["column"], stored["label"], stored["mean"], stored["spread"])
