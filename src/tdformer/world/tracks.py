"""Imagined and logged runs side by side, as charts need them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tdformer.logs.columns import Floats, Integers
from tdformer.logs.columns.states import StateSchema
from tdformer.transitions.actions import ActionSpace
from tdformer.world.steps import Steps


class Column(NamedTuple):
    """A column of an observation or an action. One with `labels` holds their places."""

    name: str
    labels: tuple[Any, ...] | None


def columns_of(schema: StateSchema, actions: ActionSpace, roles: Mapping[str, str]) -> list[Column]:
    """Return the columns of an observation, and then those of an action."""
    observed = [Column(schema.names[k], schema.labels_at(k)) for k in range(schema.width)]
    names = [name for name, role in roles.items() if role == "action"]
    if actions.labels:
        return [*observed, Column(", ".join(names) or "action", actions.labels)]
    if len(names) != actions.width:  # the log has a column of vectors
        names = [f"action[{k}]" for k in range(actions.width)]
    return [*observed, *(Column(name, None) for name in names)]


@dataclass(frozen=True, eq=False)
class Tracks:
    """Tracks have the `cells` of some runs at some `steps`, (runs, T, columns).

    A run that is over has NaN.
    """

    steps: Integers
    cells: Floats

    @classmethod
    def logged(cls, log: Steps, rows: Tensor, steps: Integers, width: int) -> "Tracks":
        """Follow the log from each of those rows. An observation has that `width`.

        Negative steps are those before the row.
        """
        offsets = torch.from_numpy(steps)
        is_logged = offsets <= log.steps_after[rows, None]
        is_logged &= -offsets <= log.steps_before[rows, None]
        places = (rows[:, None] + offsets).clamp(0, len(log) - 1)
        actions = log.actions[places].view(*places.shape, -1)
        cells = torch.cat([log.states[places, :width], actions], dim=2)
        return cls(steps, cells.where(is_logged[..., None], torch.nan).numpy())


class Contrast(NamedTuple):
    """A contrast sets a policy's `imagined` runs against `logged` ones."""

    imagined: Tracks
    logged: Tracks
    columns: list[Column]


def spaced_steps(count: int, most: int) -> Integers:
    return np.arange(0, count, -(-count // most))
