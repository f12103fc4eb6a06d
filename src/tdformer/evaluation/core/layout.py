"""From a piece to a batch. Units and folds come from hashes, so it does not matter where the log
was cut, or which machine reads a piece."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from tdformer._hashing import Hashes, scramble
from tdformer.evaluation.core.actions import ActionSpace
from tdformer.evaluation.core.batch import Batch, Returns
from tdformer.evaluation.core.segments import Segments
from tdformer.evaluation.core.settings import Settings
from tdformer.logs.columns import Flags, Floats, Integers
from tdformer.logs.piece import ACTIONS, Piece
from tdformer.logs.states import StateSchema

UNPOOLED = 2**62


@dataclass(frozen=True)
class Hasher:
    """Hashes for each row. After an update, rows are numbered on from `rows_before`."""

    seed: int
    rows_before: int

    def groups(self, piece: Piece) -> Hashes:
        names = piece.episode + self.rows_before if piece.group is None else piece.group
        return scramble(names, self.seed)

    def stretches(self, piece: Piece, steps: int) -> Hashes:
        """A stretch is that many steps of an episode."""
        return scramble(piece.episode + piece.step // steps * steps + self.rows_before, self.seed)

    def rows(self, piece: Piece) -> Hashes:
        return scramble(piece.row + self.rows_before, self.seed + 1)


@dataclass(frozen=True)
class Folds:
    """The independent units, and the fold of each.

    Attributes:
        by_group: units are episodes or groups. If those are too few, units are stretches.
        stretch: runs of transitions, and so traces, are cut at multiples of this step.
        modulus: a unit is a hash modulo this. A small one pools many groups.
        dealt: the fold of each hash, modulo this array's length.
        can_hold_out: false for a fold that has none of the transitions, or all.
    """

    hasher: Hasher
    by_group: bool
    stretch: int
    modulus: int
    dealt: NDArray[np.int8]
    can_hold_out: list[bool]

    def assign(self, piece: Piece) -> tuple[Integers, Integers]:
        """Each row's unit and fold."""
        hasher = self.hasher
        hashes = hasher.groups(piece) if self.by_group else hasher.stretches(piece, self.stretch)
        fold = self.dealt[remainder(hashes, len(self.dealt))]
        return remainder(hashes, self.modulus), fold.astype(np.int64)


def remainder(hashes: Hashes, modulus: int) -> Integers:
    return (hashes % np.uint64(modulus)).astype(np.int64)


def deal(sizes: Integers, folds: int) -> NDArray[np.int8]:
    """Units go round the folds in order of size, so that the folds come out about equal."""
    return (np.argsort(-sizes, kind="stable").argsort() % folds).astype(np.int8)


class Tails(NamedTuple):
    """Where episodes stop: the discount that is left, the stage, and the state to go on from."""

    weight: Floats
    stage: Integers
    states: Floats
    is_next_state: Flags

    @classmethod
    def of(cls, last_rows: Piece, settings: Settings) -> "Tails":
        horizon, terminated = settings.stages, last_rows.terminated
        # Without its next state, a last row is itself the state to go on from.
        is_next = last_rows.has_outcome & ~terminated
        steps = last_rows.step + is_next
        complete = terminated | (last_rows.step + 1 >= (horizon or np.inf))
        return cls(
            ~complete * settings.gamma**steps,
            np.zeros_like(steps) if horizon is None else (horizon - 1 - steps).clip(min=0),
            np.where(is_next[:, None], last_rows.next_states, last_rows.states),
            is_next,
        )


def discounted_rewards(piece: Piece, gamma: float, horizon: int | None) -> Floats:
    """Each row's part in its episode's return."""
    return np.asarray(piece.rewards * gamma**piece.step * (piece.step < (horizon or np.inf)))


def whole_returns(piece: Piece, settings: Settings) -> tuple[Integers, Integers, Floats, Tails]:
    """For each episode that starts in the piece: its first and last row there, what it earned
    before its tail, and that tail."""
    ends = np.flatnonzero(~_followed(piece))
    firsts = np.append(0, ends[:-1] + 1)[: len(ends)]
    paid = discounted_rewards(piece, settings.gamma, settings.stages)
    earned = np.add.reduceat(paid, firsts) if len(ends) else paid
    firsts, ends, earned = (x[piece.step[firsts] == 0] for x in (firsts, ends, earned))
    tails = Tails.of(piece[ends], settings)
    earned -= paid[ends] * (tails.weight > 0) * ~tails.is_next_state
    return firsts, ends, earned, tails


def _followed(piece: Piece) -> Flags:
    """The rows whose episode goes on in the piece's next row."""
    follows = (np.diff(piece.episode) == 0) & (np.diff(piece.step) == 1)
    return np.asarray(~piece.last & np.append(follows, False)[: len(piece)])


@dataclass(frozen=True)
class Layout:
    """All that a worker needs to make batches."""

    settings: Settings
    schema: StateSchema
    folds: Folds
    actions: ActionSpace | None
    segments: Segments | None

    def batch(self, piece: Piece) -> Batch:
        piece, settings, count = piece.recoded(self.schema), self.settings, len(piece)
        (unit, fold), known = self.folds.assign(piece), piece.has_outcome
        goes_on = _followed(piece) & ~piece.jumps & ((piece.step + 1) % self.folds.stretch != 0)
        adds_final_state = known & ~piece.terminated & ~goes_on

        order = np.lexsort((piece.step, piece.episode, fold))
        row = np.repeat(order, 1 + adds_final_state[order])
        is_final = np.append(False, row[1:] == row[:-1])
        is_source, token = known[row] & ~is_final, np.empty(count, np.int64)
        token[order] = np.flatnonzero(~is_final)

        def by_token(own: NDArray[Any], following: NDArray[Any]) -> NDArray[Any]:
            cells = own[row]
            cells[is_final] = following[row[is_final]]
            return cells

        columns = {k: by_token(x, piece.next_columns[k]) for k, x in piece.columns.items()}
        actions = torch.zeros(len(row), dtype=torch.int64)
        if self.actions:
            actions = self.actions.read(columns[ACTIONS], len(row))

        firsts, ends, earned, tails = whole_returns(piece, settings)
        first, ones = token[firsts], np.ones(len(firsts))
        top = np.full(len(firsts), (settings.stages or 1) - 1)
        tail = token[ends] + tails.is_next_state
        segments = self.segments.masks(piece.episode[firsts]) if self.segments else []
        return Batch(
            torch.from_numpy(by_token(piece.states, piece.next_states)),
            actions,
            torch.from_numpy(piece.rewards[row] * is_source),
            torch.from_numpy(settings.gamma * (is_source & ~piece.terminated[row])),
            torch.from_numpy(is_source),
            tuple(np.searchsorted(fold[row], np.arange(settings.tuning.folds + 1)).tolist()),
            torch.from_numpy(unit[row]),
            piece.row[row],
            columns,
            ~(is_final & (piece.last | piece.jumps)[row]),
            Returns(*map(torch.from_numpy, (0 * ones, ones, top, first, first))),
            Returns(*map(torch.from_numpy, (earned, tails.weight, tails.stage, tail, first))),
            [np.ones(len(firsts), bool), *segments],
        )
