"""An actor is a small float32 network from states to actions, and so is a table's lookup.

Both are plain tensor operations, which `torch.export` and ONNX accept.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from tdformer.evaluation.results.module import stacked
from tdformer.logs.columns.states import UNKNOWN_CATEGORY, StateSchema
from tdformer.policies.exported import Interface
from tdformer.settings.tuning import Tuning
from tdformer.support.messages import InputError
from tdformer.support.storage import Description, Tensors, prefixed, under
from tdformer.transitions.actions import ActionSpace, stored_actions
from tdformer.transitions.table import StateTable

_EXACT_IN_FLOAT32 = 2**24  # whole numbers below it
_FLOAT32_STEP = torch.finfo(torch.float32).eps
_BLUR = 0.01  # of a change's usual size
_NEEDS_FLOAT64 = "The policy's states differ by less than float32 can hold, as large ids do."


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

    def needs_float64(self, width: int) -> bool:
        """Tell whether float32 would blur the changes from one observation (d,) to the next."""
        is_number = self.label < 0
        is_latest = self.column < width
        levels = self.centre.new_zeros(width)
        levels[self.column[is_number & is_latest]] = self.centre[is_number & is_latest].abs()
        is_change = is_number & ~is_latest
        rounding = _FLOAT32_STEP * levels[self.column[is_change] % width]
        return bool((rounding > _BLUR * self.spread[is_change]).any())

    def forward(self, states: Tensor) -> Tensor:
        hidden = self.inputs(states.float())
        own = self._buffers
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
        has_large_ids = self._are_ids and table.rows.abs().max() >= _EXACT_IN_FLOAT32
        self._is_fine = bool(has_large_ids) or any(map(_is_too_fine, table.rows.T))
        dtype = torch.float64 if self._is_fine else torch.float32
        scale = torch.ones(table.rows.shape[1]) if self._are_ids else table.scale
        self.register_buffer("rows", table.rows.to(dtype, copy=True))
        self.register_buffer("scale", scale.to(dtype, copy=True))
        self.register_buffer("ranks", ranks.to(torch.float32, copy=True))

    def needs_float64(self, width: int) -> bool:
        return self._is_fine

    def forward(self, states: Tensor) -> Tensor:
        if self._is_fine and self.rows.dtype != torch.float64:
            raise InputError(f"{_NEEDS_FLOAT64} Call as_module() again, and keep its type.")
        offsets = (states.to(self.rows.dtype)[:, None] - self.rows) * self.scale
        distances, index = offsets.square().sum(dim=2).min(dim=1)
        if self._are_ids:
            index = torch.where(distances > 0, len(self.rows), index)
        return self.ranks.index_select(0, index)


def _is_too_fine(column: Tensor) -> bool:
    """Tell whether float32 could take one of a column's values for another."""
    values = column.unique()
    if (values.float() == values).all():
        return False
    size = values.abs().max()
    gaps = values.diff()
    is_real = gaps > 2 * torch.finfo(torch.float64).eps * size  # unlike that of 0.3 and 0.1 + 0.2
    return bool((is_real & (gaps < 4 * _FLOAT32_STEP * size)).any())


class PolicyModule(nn.Module):
    """A policy's module maps states (N, d), or (N, history, d), to actions.

    If its mask comes from outside, it takes that as a second argument, (N, A).

    Attributes:
        interface: the names of its columns, and the text that its numbers stand for.
        input_type: float32, or float64 if the states need that to be told apart.
    """

    labels: Tensor | None
    mask: Tensor | None

    def __init__(
        self, schema: StateSchema, body: Network | Lookup, actions: ActionSpace, mask: Tensor | bool
    ) -> None:
        super().__init__()
        self._schema = schema
        self.body = body
        self.needs_mask = mask is True
        self.input_type = torch.float64 if body.needs_float64(schema.width) else torch.float32
        is_text = np.array(actions.labels or ()).dtype.kind == "U"
        self.interface = Interface(
            names=schema.names[: schema.width],
            labels=[field.categories for field in schema.fields for _ in range(field.width)],
            actions=actions.labels if is_text else None,
            history=schema.history,
        )
        self.register_buffer("labels", _as_tensor(actions.labels) if actions.labels else None)
        self.register_buffer("mask", mask.clone() if isinstance(mask, Tensor) else None)

    def forward(self, states: Tensor, allowed: Tensor | None = None) -> Tensor:
        mask = self.mask if allowed is None else allowed
        if mask is None and self.needs_mask:
            raise InputError("The policy was made with a mask. Give it too, as flags (N, A).")
        rows = stacked(states, self._schema, self.input_type)
        is_rounded = states.is_floating_point() and states.dtype != torch.float64
        if is_rounded and self.input_type == torch.float64:
            raise InputError(f"{_NEEDS_FLOAT64} Give them as float64, or as integers.")
        outputs: Tensor = self.body(rows)
        if self.labels is None:
            return outputs
        return self.labels.index_select(0, _best(outputs, mask))

    def examples(self) -> dict[str, Tensor]:
        """Return arguments for two rows, by their names, to export it with."""
        history = self._schema.history
        width = self._schema.width
        shape = (2, width) if history == 1 else (2, history, width)
        found = {"states": torch.zeros(shape, dtype=self.input_type)}
        if self.needs_mask and self.labels is not None:
            found["allowed"] = torch.ones(2, len(self.labels), dtype=torch.bool)
        return found


def _as_tensor(labels: tuple[Any, ...]) -> Tensor:
    """Return the actions exactly. A tensor holds no text, so that goes by its place."""
    array = np.array(labels)
    if array.dtype.kind not in "biuf":
        return torch.arange(len(array))
    exact = torch.from_numpy(array)
    if not exact.is_floating_point():
        return exact.long()
    return exact.float() if (exact.float() == exact).all() else exact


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
