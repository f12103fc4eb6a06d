"""An actor is a small float32 network from states to actions, and so is a table's lookup.

Both are plain tensor operations, which `torch.export` and ONNX accept.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from tdformer._messages import InputError
from tdformer._storage import Description, Tensors, prefixed, under
from tdformer.evaluation.api.module import stacked
from tdformer.evaluation.core.actions import ActionSpace, stored_actions
from tdformer.evaluation.core.tuning import Tuning
from tdformer.evaluation.features.counts import StateTable
from tdformer.logs.columns.states import UNKNOWN_CATEGORY, StateSchema


class Network(nn.Module):
    """A network gives each discrete action's score, or a continuous action.

    Input k is an indicator of `label[k]` in column `column[k]`, if that label is not negative.
    Otherwise it is asinh((x − centre[k]) / spread[k]), which keeps an outlier from swamping it.
    """

    column: Tensor
    label: Tensor
    centre: Tensor
    spread: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, tensors: Tensors) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor.clone())
        self._depth = sum(name.startswith("weight") for name in tensors)
        self._has_labels = bool((self.label >= 0).any())

    def inputs(self, states: Tensor) -> Tensor:
        cells = states.index_select(1, self.column)
        scaled = torch.asinh((cells - self.centre) / self.spread)
        if not self._has_labels:
            return scaled
        return torch.where(self.label < 0, scaled, (cells == self.label).to(scaled.dtype))

    def forward(self, states: Tensor) -> Tensor:
        hidden, own = self.inputs(states), self._buffers
        for i in range(self._depth):
            hidden = torch.addmm(own[f"bias{i}"], hidden.relu() if i else hidden, own[f"weight{i}"])  # type: ignore[arg-type]
        return torch.maximum(torch.minimum(hidden, self.high), self.low)


class Lookup(nn.Module):
    """A lookup gives each action's rank in the nearest state. An unknown id has the last row."""

    rows: Tensor
    scale: Tensor
    ranks: Tensor

    def __init__(self, table: StateTable, ranks: Tensor) -> None:
        super().__init__()
        self._are_ids = not len(table.scale)
        scale = torch.ones(table.rows.shape[1]) if self._are_ids else table.scale
        for name, tensor in {"rows": table.rows, "scale": scale, "ranks": ranks}.items():
            self.register_buffer(name, tensor.float().clone())

    def forward(self, states: Tensor) -> Tensor:
        gaps, index = ((states[:, None] - self.rows) * self.scale).square().sum(dim=2).min(dim=1)
        if self._are_ids:
            index = torch.where(gaps > 0, len(self.rows), index)
        return self.ranks.index_select(0, index)


class PolicyModule(nn.Module):
    """A policy's module maps states (N, d), or (N, history, d), to actions.

    If its mask comes from outside, it takes that as a second argument, (N, A).
    """

    labels: Tensor | None
    mask: Tensor | None

    def __init__(
        self, schema: StateSchema, body: nn.Module, actions: ActionSpace, mask: Tensor | bool
    ) -> None:
        super().__init__()
        self._schema, self.body, self._needs_mask, labels = schema, body, mask is True, None
        if actions.labels:  # a tensor holds no text, so those go by their place
            own = np.array(actions.labels)
            labels = torch.from_numpy(own if own.dtype.kind in "biuf" else np.arange(len(own)))
            labels = labels.float() if labels.is_floating_point() else labels.long()
        self.register_buffer("labels", labels)
        self.register_buffer("mask", mask.clone() if isinstance(mask, Tensor) else None)

    def forward(self, states: Tensor, allowed: Tensor | None = None) -> Tensor:
        if (mask := self.mask if allowed is None else allowed) is None and self._needs_mask:
            raise InputError("The policy was made with a mask. Give it too, as flags (N, A).")
        outputs: Tensor = self.body(stacked(states, self._schema, torch.float32))
        if self.labels is None:
            return outputs
        return self.labels.index_select(0, _best(outputs, mask))


@dataclass(frozen=True, eq=False)
class Actor:
    """An actor stands where a policy's critic would, and is its own choice of actions."""

    name: ClassVar[str] = "network"
    actions: ActionSpace
    tensors: Tensors

    @classmethod
    def blank(cls, states: Tensor, counts: list[int], actions: ActionSpace) -> Self:
        """Return an actor that can read those states, whose columns have that many labels."""
        pairs = [(i, label) for i, count in enumerate(counts) for label in range(count) or [-1]]
        column, label = torch.tensor(pairs).T
        low, centre, high = np.quantile(states, [0.16, 0.5, 0.84], axis=0)
        usual = states.std(dim=0, correction=0).numpy()
        spread = np.where(high > low, (high - low) / 2, np.where(usual > 0, usual, 1))
        own = {"label": label, "centre": centre[column.numpy()], "spread": spread[column.numpy()]}
        return cls(
            actions, {"column": column} | {k: torch.as_tensor(x).float() for k, x in own.items()}
        )

    def with_layers(self, layers: list[Tensor], low: Tensor, high: Tensor) -> Self:
        """Each layer is (inputs + 1, outputs), with the bias last. Outputs stay in the range."""
        own = {"low": low, "high": high}
        for i, layer in enumerate(layers):
            own |= {f"weight{i}": layer[:-1], f"bias{i}": layer[-1]}
        return type(self)(self.actions, self.tensors | {k: x.float() for k, x in own.items()})

    @cached_property
    def network(self) -> Network:
        return Network(self.tensors)

    def greedy(self, states: Tensor, _: Tensor, mask: Tensor | None, tuning: Tuning) -> Tensor:
        outputs: Tensor = self.network(states.float())
        return _best(outputs, mask) if self.actions.labels else outputs.double()

    def unseen(self, states: Tensor) -> tuple[Tensor, str]:
        labels = states[:, self.network.column[self.network.label >= 0].unique()]
        return (labels == UNKNOWN_CATEGORY).any(dim=1), "are read without that label"

    def stored(self) -> tuple[Description, Tensors]:
        tensors = prefixed("network.", self.tensors) | self.actions.tensors()
        return {"actions": self.actions.labels}, tensors

    @classmethod
    def restored(cls, description: Description, tensors: Tensors) -> Self:
        return cls(stored_actions(description["actions"], tensors), under("network.", tensors))


def _best(scores: Tensor, mask: Tensor | None) -> Tensor:
    return (scores if mask is None else scores.masked_fill(mask == 0, -torch.inf)).argmax(dim=1)
