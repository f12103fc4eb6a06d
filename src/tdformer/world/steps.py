"""The logged steps that a model learns from."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tdformer.logs.streaming.piece import ACTIONS, WEIGHTS, Piece
from tdformer.transitions.actions import ActionSpace


@dataclass(frozen=True, eq=False, kw_only=True)
class Steps:
    """Steps are N logged transitions in order of time. A *run* is an unbroken sequence of them.

    Attributes:
        states, next_states: (N, d). A step that terminates has its own state as the next.
        actions: (N,) places among the labels, or (N, k) numbers.
        amounts: the reward and then any further outcomes, (N, amounts).
        follows: the step before in this table is the one that led here.
        fold: the steps of one independent unit share it.
        row: each step's number in the log.
        weights: how much each counts. None if all count alike.
    """

    states: Tensor
    actions: Tensor
    amounts: Tensor
    next_states: Tensor
    terminated: Tensor
    durations: Tensor
    follows: Tensor
    fold: Tensor
    row: Tensor
    weights: Tensor | None = None

    @classmethod
    def of(cls, piece: Piece, folds: NDArray[np.int8], actions: ActionSpace) -> "Steps":
        """Take the rows of a piece whose outcome is known. `folds` has one for each row."""
        order = np.lexsort((piece.step, piece.episode))
        order = order[piece.has_outcome[order]]
        piece = piece[order]
        next_states = np.where(piece.terminated[:, None], piece.states, piece.next_states)
        weights = piece.columns.get(WEIGHTS)
        return cls(
            states=torch.from_numpy(piece.states),
            actions=actions.read(piece.columns[ACTIONS], len(piece)),
            amounts=torch.from_numpy(piece.amounts),
            next_states=torch.from_numpy(next_states),
            terminated=torch.from_numpy(piece.terminated),
            durations=torch.from_numpy(piece.duration),
            follows=torch.from_numpy(np.roll(piece.is_followed & ~piece.jumps, 1)),
            fold=torch.from_numpy(folds[order].astype(np.int64)),
            row=torch.from_numpy(piece.row),
            weights=None if weights is None else torch.from_numpy(weights / weights.mean()),
        )

    def __len__(self) -> int:
        return len(self.states)

    @cached_property
    def steps_before(self) -> Tensor:
        """Return the number of earlier steps in each one's run."""
        index = torch.arange(len(self))
        return index - index.where(~self.follows, 0).cummax(dim=0).values

    @cached_property
    def steps_after(self) -> Tensor:
        """Return the number of later steps in each one's run."""
        run = (~self.follows).cumsum(dim=0) - 1
        return torch.bincount(run)[run] - self.steps_before - 1

    def locate(self, log_rows: Tensor) -> Tensor:
        """Return the places of those rows of the log. One that is no step here gets another's."""
        ordered, places = self.row.sort()
        return places[torch.searchsorted(ordered, log_rows).clamp(max=len(self) - 1)]
