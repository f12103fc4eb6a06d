"""A policy as a module of plain tensor operations, which `torch.export` and ONNX accept."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tdformer.control.improving.actor import FLOAT32_STEP, Network, best_allowed
from tdformer.evaluation.results.module import stacked
from tdformer.logs.columns.states import StateSchema
from tdformer.policies.exported import Interface
from tdformer.support.messages import InputError
from tdformer.transitions.actions import ActionSpace
from tdformer.transitions.table import StateTable

_EXACT_IN_FLOAT32 = 2**24  # whole numbers below it
_NEEDS_FLOAT64 = "The policy's states differ by less than float32 can hold, as large ids do."


class Lookup(nn.Module):
    """A lookup gives each action's rank in the nearest state. An unknown id has the last row.

    Attributes:
        is_fine: float32 could take one of its states for another.
    """

    rows: Tensor
    scale: Tensor
    ranks: Tensor

    def __init__(self, table: StateTable, ranks: Tensor) -> None:
        super().__init__()
        self._are_ids = not len(table.scale)
        has_large_ids = self._are_ids and table.rows.abs().max() >= _EXACT_IN_FLOAT32
        self.is_fine = bool(has_large_ids) or any(map(_is_too_fine, table.rows.T))
        dtype = torch.float64 if self.is_fine else torch.float32
        scale = torch.ones(table.rows.shape[1]) if self._are_ids else table.scale
        self.register_buffer("rows", table.rows.to(dtype, copy=True))
        self.register_buffer("scale", scale.to(dtype, copy=True))
        self.register_buffer("ranks", ranks.to(torch.float32, copy=True))

    def forward(self, states: Tensor) -> Tensor:
        """Map states (N, d) to ranks, (N, A)."""
        if self.is_fine and self.rows.dtype != torch.float64:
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
    return bool((is_real & (gaps < 4 * FLOAT32_STEP * size)).any())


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
        self,
        *,
        schema: StateSchema,
        body: Network | Lookup,
        actions: ActionSpace,
        mask: Tensor | bool,
    ) -> None:
        """`mask` is fixed flags (A,), or else says whether the caller must give some."""
        super().__init__()
        self._schema = schema
        self.body = body
        self.needs_mask = mask is True
        is_fine = body.is_fine if isinstance(body, Lookup) else body.needs_float64(schema.width)
        self.input_type = torch.float64 if is_fine else torch.float32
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
        return self.labels.index_select(0, best_allowed(outputs, mask))

    def examples(self) -> dict[str, Tensor]:
        """Return arguments for two rows, by their names, to export it with."""
        history = self._schema.history
        width = self._schema.width
        shape = (2, width) if history == 1 else (2, history, width)
        arguments = {"states": torch.zeros(shape, dtype=self.input_type)}
        if self.needs_mask and self.labels is not None:
            arguments["allowed"] = torch.ones(2, len(self.labels), dtype=torch.bool)
        return arguments


def _as_tensor(labels: tuple[Any, ...]) -> Tensor:
    """Return the actions exactly. A tensor holds no text, so that goes by its place."""
    array = np.array(labels)
    if array.dtype.kind not in "biuf":
        return torch.arange(len(array))
    exact = torch.from_numpy(array)
    if not exact.is_floating_point():
        return exact.long()
    return exact.float() if (exact.float() == exact).all() else exact
