"""From a piece to a batch. Units and folds come from hashes, so it does not matter where the log
was cut, or which machine reads a piece."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tdformer.logs.columns import Floats, Integers
from tdformer.logs.columns.states import StateSchema
from tdformer.logs.streaming.piece import ACTIONS, WEIGHTS, Piece
from tdformer.settings.arguments import Settings
from tdformer.settings.thresholds import FOLDS, MOST_UNITS
from tdformer.support.hashing import Hashes, remainder, scramble
from tdformer.transitions.actions import ActionSpace
from tdformer.transitions.batch import Batch, Episodes, Returns, UnitSums

UNPOOLED = 2**52  # a unit is then still exact as a float


@dataclass(frozen=True)
class Layout:
    """A layout is all that a worker needs to make batches.

    What has a default is settled by the survey.

    Attributes:
        rows_before: those of earlier logs, from which this one's are numbered on.
        stretch: runs of transitions, and so traces, are cut at multiples of this step.
        by_group: the independent units are episodes or groups, or if those are too few, stretches.
        modulus: a unit is a hash modulo this. A small one pools many groups.
        dealt: the fold of each hash, modulo this array's length.
        by_episode: sums are kept for each episode, and not only for each unit.
        weight_unit: the sample weight that counts as 1, which is the mean over the episodes.
    """

    settings: Settings
    schema: StateSchema
    rows_before: int
    stretch: int
    by_group: bool = True
    modulus: int = UNPOOLED
    dealt: NDArray[np.int8] | None = None
    actions: ActionSpace | None = None
    by_episode: bool = True
    weight_unit: float = 1.0

    def sample_weights(self, piece: Piece) -> Floats:
        """Return how much each row counts."""
        weights: Floats = piece.columns.get(WEIGHTS, np.ones(len(piece))) / self.weight_unit
        return weights

    def hashed(self, rows: Integers, stream: int = 0) -> Hashes:
        return scramble(rows + self.rows_before, self.settings.seed + stream)

    def groups(self, piece: Piece) -> Hashes:
        named = piece.group
        return self.hashed(piece.episode) if named is None else scramble(named, self.settings.seed)

    def stretches(self, piece: Piece, steps: int) -> Hashes:
        return self.hashed(piece.episode + piece.step // steps * steps)

    def folds(self, piece: Piece) -> NDArray[np.int8]:
        assert self.dealt is not None
        return self.dealt[remainder(self._units(piece), len(self.dealt))]

    def _units(self, piece: Piece) -> Hashes:
        return self.groups(piece) if self.by_group else self.stretches(piece, self.stretch)

    def batch(self, piece: Piece) -> Batch:
        piece, settings, known = piece.recoded(self.schema), self.settings, piece.has_outcome
        hashes = self._units(piece)
        fold = self.folds(piece)
        goes_on = piece.is_followed & ~piece.jumps & ((piece.step + 1) % self.stretch != 0)
        has_next = known & ~piece.terminated

        order = np.lexsort((piece.step, piece.episode, fold))
        row = np.repeat(order, 1 + (has_next & ~goes_on)[order])
        is_final = np.append(False, row[1:] == row[:-1])
        is_source = known[row] & ~is_final
        token = torch.from_numpy(np.flatnonzero(~is_final)[order.argsort()])

        def by_token(own: NDArray[Any], following: NDArray[Any]) -> NDArray[Any]:
            cells = own[row]
            cells[is_final] = following[row[is_final]]
            return cells

        columns = {k: by_token(x, piece.next_columns[k]) for k, x in piece.columns.items()}
        no_actions = torch.zeros(len(row), dtype=torch.int64)
        whole = whole_returns(piece, settings)
        first = token[whole.first]
        last = token[whole.token] + torch.tensor(has_next)[whole.token]
        weights = torch.from_numpy(self.sample_weights(piece)[row])
        return Batch(
            torch.from_numpy(by_token(piece.states, piece.next_states)),
            self.actions.read(columns[ACTIONS], len(row)) if self.actions else no_actions,
            torch.from_numpy(piece.rewards[row] * is_source),
            torch.from_numpy(
                settings.gamma ** piece.duration[row] * (is_source & ~piece.terminated[row])
            ),
            torch.from_numpy(is_source),
            tuple(np.searchsorted(fold[row], np.arange(FOLDS + 1)).tolist()),
            torch.from_numpy(piece.amounts[row] * is_source[:, None]),
            torch.from_numpy(remainder(hashes, self.modulus)[row]),
            torch.from_numpy(piece.episode[row]),
            torch.from_numpy(piece.step[row] + is_final),
            torch.from_numpy(piece.row[row]),
            columns,
            ~(is_final & (piece.last | piece.jumps)[row]),
            Returns.from_start(first, settings.stages),
            replace(whole, token=last, first=first),
            weighting=weights if WEIGHTS in piece.columns else None,
        )

    def summed(self, batch: Batch, by_token: Tensor) -> UnitSums:
        """Return amounts of the batch's tokens, (tokens, ...), added up by episode or by unit."""
        is_new = (batch.unit != batch.unit.roll(1)) | (batch.episode != batch.episode.roll(1))
        is_new[:1] = True
        sums = by_token.new_zeros(int(is_new.sum()), *by_token.shape[1:])
        sums.index_add_(0, is_new.cumsum(0) - 1, by_token)
        found = UnitSums(self.modulus, batch.unit[is_new], sums, batch.episode[is_new])
        return found if self.by_episode else found.pooled()

    def episodes(self, batch: Batch, returns: Tensor, weights: Tensor, left: Tensor) -> Episodes:
        """Keep those figures of the episodes that start in the batch, or of a sample of them."""
        episodes, units = (x[batch.starts.token] for x in (batch.episode, batch.unit))
        lots = torch.from_numpy(remainder(self.hashed(episodes.numpy(), 2), UNPOOLED))
        most = MOST_UNITS
        return Episodes(lots, episodes, units, returns, weights, left, most).drawn()


def tails(last_rows: Piece, settings: Settings) -> tuple[Tensor, Tensor]:
    """Return the discount and stage left after those rows, or at them if no state follows."""
    horizon = settings.stages
    steps = last_rows.step + last_rows.has_outcome
    complete = last_rows.terminated | (last_rows.step + 1 >= (horizon or np.inf))
    stage = ((horizon or 1) - 1 - steps).clip(min=0)
    time = last_rows.elapsed + last_rows.duration * last_rows.has_outcome
    return torch.from_numpy(~complete * settings.gamma**time), torch.from_numpy(stage)


def whole_returns(piece: Piece, settings: Settings) -> Returns:
    """Return the longest returns of the episodes that start here, with rows for tokens."""
    ends = np.flatnonzero(~piece.is_followed)
    firsts = np.append(0, ends + 1)[:-1]
    paid = piece.discounted(settings.gamma, settings.stages)
    weight, stage = tails(piece[ends], settings)
    # Without its next state, a last row is itself the state to go on from.
    paid[ends] *= (piece.has_outcome[ends] | (weight == 0).numpy())[:, None]
    earned, ends_at, starts_at = map(
        torch.from_numpy, (np.add.reduceat(paid, firsts), ends, firsts)
    )
    started = torch.from_numpy(piece.step[firsts] == 0)
    return Returns(*(x[started] for x in (earned, weight, stage, ends_at, starts_at)))
