"""An actor is a small float32 network from states to actions."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from tdformer.logs.columns.states import UNKNOWN_CATEGORY
from tdformer.support.storage import Description, Tensors, prefixed, under
from tdformer.transitions.actions import ActionSpace, stored_actions

FLOAT32_STEP = torch.finfo(torch.float32).eps
_BLUR = 0.01  # of a change's usual size; more rounding than that calls for float64
_NO_LABEL = -1  # of an input that is a number
_QUANTILES = (0.16, 0.5, 0.84)  # for a normal distribution, a standard deviation apart


class Network(nn.Module):
    """A network gives each discrete action's score, or a continuous action.

    Input k is an indicator of `label[k]` in column `column[k]`, if that label is not negative.
    Otherwise it is asinh((x − centre[k]) / spread[k]), which keeps an outlier from swamping it.
    Layer i has `weight{i}` and `bias{i}`. The outputs stay between `low` and `high`.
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

    def forward(self, states: Tensor) -> Tensor:
        """Map states (N, d) to (N, outputs)."""
        hidden = self.inputs(states.float())
        for i in range(self._depth):
            if i:
                hidden = hidden.relu()
            hidden = torch.addmm(getattr(self, f"bias{i}"), hidden, getattr(self, f"weight{i}"))
        return torch.maximum(torch.minimum(hidden, self.high), self.low)

    def inputs(self, states: Tensor) -> Tensor:
        """Map states (N, d) to (N, inputs)."""
        cells = states.index_select(1, self.column)
        scaled = torch.asinh((cells - self.centre) / self.spread)
        if not self._has_labels:
            return scaled
        return torch.where(self.label < 0, scaled, (cells == self.label).to(scaled.dtype))

    def needs_float64(self, width: int) -> bool:
        """Tell whether float32 would blur the changes from one observation to the next.

        A state's first `width` columns are the latest observation, and any others are changes.
        """
        is_number = self.label < 0
        is_level = is_number & (self.column < width)
        is_change = is_number & ~is_level
        levels = self.centre.new_zeros(width)
        levels[self.column[is_level]] = self.centre[is_level].abs()
        rounding = FLOAT32_STEP * levels[self.column[is_change] % width]
        return bool((rounding > _BLUR * self.spread[is_change]).any())


@dataclass(frozen=True, eq=False)
class Actor:
    """An actor stands where a policy's critic would. Its `tensors` are those of a `Network`."""

    name: ClassVar[str] = "network"
    actions: ActionSpace
    tensors: Tensors

    @classmethod
    def blank(cls, states: Tensor, label_counts: list[int], actions: ActionSpace) -> Self:
        """Return an actor with no layers yet, whose inputs are scaled for those states (N, d).

        Args:
            label_counts: of each column, or 0 for a number.
        """
        columns: list[int] = []
        labels: list[int] = []
        for column, count in enumerate(label_counts):
            columns += [column] * max(count, 1)
            labels += range(count) if count else [_NO_LABEL]
        centre, spread = _robust_scaling(states)
        tensors = {
            "column": torch.tensor(columns),
            "label": torch.tensor(labels).float(),
            "centre": centre[columns],
            "spread": spread[columns],
        }
        return cls(actions, tensors)

    def with_layers(self, layers: list[Tensor], *, low: Tensor, high: Tensor) -> Self:
        """Each layer is (inputs + 1, outputs), with the bias last. Outputs stay in the range."""
        added = {"low": low.float(), "high": high.float()}
        for i, layer in enumerate(layers):
            added[f"weight{i}"] = layer[:-1].float()
            added[f"bias{i}"] = layer[-1].float()
        return replace(self, tensors=self.tensors | added)

    @property
    def layers(self) -> list[Tensor]:
        """Return them as `with_layers` takes them."""
        tensors = self.tensors
        depths = range(sum(name.startswith("weight") for name in tensors))
        return [torch.vstack([tensors[f"weight{i}"], tensors[f"bias{i}"]]) for i in depths]

    @cached_property
    def network(self) -> Network:
        return Network(self.tensors)

    def act(self, states: Tensor, mask: Tensor | None) -> Tensor:
        """Return places among the labels (N,), or continuous actions (N, k)."""
        outputs: Tensor = self.network(states.float())
        return best_allowed(outputs, mask) if self.actions.labels else outputs.double()

    def unseen(self, states: Tensor) -> tuple[Tensor, str]:
        """Flag the states with a label that the log never had, and say what becomes of them."""
        label_columns = self.network.column[self.network.label >= 0].unique()
        is_unseen = (states[:, label_columns] == UNKNOWN_CATEGORY).any(dim=1)
        return is_unseen, "are read without that label"

    def stored(self) -> tuple[Description, Tensors]:
        tensors = prefixed("network.", self.tensors) | self.actions.tensors()
        return {"actions": self.actions.labels}, tensors

    @classmethod
    def restored(cls, description: Description, tensors: Tensors) -> Self:
        return cls(stored_actions(description["actions"], tensors), under("network.", tensors))


def best_allowed(scores: Tensor, mask: Tensor | None) -> Tensor:
    """Return the place of the highest of the scores (N, A) that the mask allows, (N,)."""
    if mask is not None:
        scores = scores.masked_fill(mask == 0, -torch.inf)
    return scores.argmax(dim=1)


def _robust_scaling(states: Tensor) -> tuple[Tensor, Tensor]:
    """Return each column's median and spread, (d,).

    The spread comes from quantiles. Where those coincide it is the standard deviation, or else 1.
    """
    low, median, high = np.quantile(states, _QUANTILES, axis=0)
    deviation = states.std(dim=0, correction=0).numpy()
    fallback = np.where(deviation > 0, deviation, 1)
    spread = np.where(high > low, (high - low) / 2, fallback)
    return torch.from_numpy(median).float(), torch.from_numpy(spread).float()
