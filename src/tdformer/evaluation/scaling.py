"""Put state columns on one scale, so that their units do not matter."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tdformer._messages import InputError, option, quoted
from tdformer.logs.states import StateSchema

_MOST_LABELS = 500
_MOST_COLUMNS = 4096
# A column that varies by less than this share of its size differs only by rounding.
_ROUNDING = 1e-13


@dataclass(frozen=True)
class Scaler:
    """Standardises numbers, drops constant columns, and gives each label an indicator.

    Output column k reads input column `column[k]`: an indicator of `label[k]` if that is not
    negative, and otherwise the number less `mean[k]`, over `spread[k]`.
    """

    column: Tensor
    label: Tensor
    mean: Tensor
    spread: Tensor

    @classmethod
    def fit(
        cls, states: Tensor, schema: StateSchema, ranges: tuple[Tensor, Tensor] | None = None
    ) -> "Scaler":
        """If the states are a sample, the columns' `ranges` are those of the whole log."""
        low, high = ranges or states.aminmax(dim=0)
        kept = varies(low, high) if varies(low, high).any() else high > low
        outputs = []
        for i, labels in enumerate(schema.category_counts):
            if labels > _MOST_LABELS:
                raise InputError(
                    f"The state column {quoted(schema.names[i])} has {labels:,} different labels, "
                    f"and beside numbers at most {_MOST_LABELS} are supported. If it is an id, "
                    f"leave it out with {option('state')}."
                )
            if kept[i]:
                outputs += [(i, label) for label in range(labels)] or [(i, -1)]
        if len(outputs) > _MOST_COLUMNS:
            raise InputError(
                f"The state has {len(outputs):,} columns, and at most {_MOST_COLUMNS:,} are "
                "supported. Log an embedding in place of images or other wide observations."
            )
        column, label = torch.tensor(outputs, dtype=torch.int64).reshape(-1, 2).T
        spread, mean = torch.std_mean(states, dim=0, correction=0)
        if ranges:
            spread = spread.where(varies(*states.aminmax(dim=0)), high - low)
        return cls(column, label, mean[column], spread[column])

    def __call__(self, states: Tensor) -> Tensor:
        cells = states[:, self.column]
        if (self.label < 0).all():
            return (cells - self.mean).div_(self.spread)
        return torch.where(self.label < 0, (cells - self.mean) / self.spread, cells == self.label)


def varies(low: Tensor, high: Tensor) -> Tensor:
    return high - low > _ROUNDING * high.abs()
