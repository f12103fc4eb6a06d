"""Fitted action values, with the state values of the policy that they belong to."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from tdformer.evaluation.critics import KernelCritic, TableCritic
from tdformer.evaluation.offpolicy.actions import (
    Actions,
    DiscreteActions,
    store_actions,
    stored_actions,
)
from tdformer.evaluation.offpolicy.basis import ActionBasis
from tdformer.evaluation.offpolicy.neighbours import Neighbours
from tdformer.evaluation.scaling import Scaler
from tdformer.evaluation.unseen import warn_of_new_labels


@dataclass(frozen=True)
class TableQ:
    name: ClassVar[str] = "tabular-q"
    values: TableCritic
    actions: DiscreteActions
    table: Tensor

    def __call__(self, states: Tensor) -> Tensor:
        return self.values(states)

    def split(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """(base, slopes) such that Q(s, a) = base(s) + ⟨slopes(s), g(a)⟩."""
        base = self.values(states)
        return base, self.table[self.values.locate(states)[0]] - base[:, None]

    def tensors(self) -> dict[str, Tensor]:
        return self.values.tensors() | {"q": self.table}


@dataclass(frozen=True)
class KernelQ:
    """A file holds no code, so the policy is kept as its `choices` at logged states, the `keys`.

    A state's value is Q under the choice at the nearest of them.
    """

    name: ClassVar[str] = "kernel-q"
    scaler: Scaler
    actions: Actions
    basis: ActionBasis
    weights: Tensor
    keys: Tensor
    choices: Tensor

    def __call__(self, states: Tensor) -> Tensor:
        base, slopes = self.split(states)
        nearest = Neighbours(self.keys, self.choices).of(self.place(states), 1)[:, 0]
        return base + (slopes * self.choices[nearest]).sum(dim=1)

    def split(self, states: Tensor) -> tuple[Tensor, Tensor]:
        warn_of_new_labels(self.scaler, states)
        return self.basis.split(self.scaler(states), self.weights)

    def place(self, states: Tensor) -> Tensor:
        return self.scaler(states) @ self.basis.states.metric

    def tensors(self) -> dict[str, Tensor]:
        own = {"centre_actions": self.basis.actions, "keys": self.keys, "choices": self.choices}
        states = KernelCritic(self.scaler, self.basis.states, self.weights)
        return states.tensors() | own | store_actions(self.actions)[1]


QCritic = TableQ | KernelQ


def describe_q(critic: QCritic) -> dict[str, Any]:
    return {"critic": critic.name, "actions": store_actions(critic.actions)[0]}


def stored_q(description: dict[str, Any], tensors: dict[str, Tensor]) -> QCritic:
    actions = stored_actions(description["actions"], tensors)
    if description["critic"] == TableQ.name:
        assert isinstance(actions, DiscreteActions)
        return TableQ(TableCritic.from_tensors(tensors), actions, tensors["q"])
    states = KernelCritic.from_tensors(tensors)
    basis = ActionBasis(states.basis, tensors["centre_actions"])
    return KernelQ(
        states.scaler, actions, basis, states.weights, tensors["keys"], tensors["choices"]
    )
