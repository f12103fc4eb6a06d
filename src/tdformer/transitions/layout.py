"""From a piece to a batch. Units and folds come from hashes, so it does not matter where the log
was cut, or which machine reads a piece."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tdformer.logs.columns import Flags, Floats, Integers
from tdformer.logs.columns.states import StateSchema
from tdformer.logs.streaming.piece import ACTIONS, WEIGHTS, Piece
from tdformer.settings.arguments import Settings
from tdformer.settings.thresholds import FOLDS, MOST_UNITS
from tdformer.support.hashing import Hashes, remainder, scramble
from tdformer.transitions.actions import ActionSpace
from tdformer.transitions.batch import Batch, Episodes, Returns, UnitSums

UNPOOLED = 2**52  # a unit is then still exact as a float

# Streams of hashes. Each gives a row a lot that is independent of its others.
_UNIT_STREAM = 0
SAMPLING_STREAM = 1
_KEPT_EPISODES_STREAM = 2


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

    def hashed(self, rows: Integers, stream: int = _UNIT_STREAM) -> Hashes:
        """Return a hash of each of those numbers of rows."""
        return scramble(rows + self.rows_before, self.settings.seed + stream)

    def groups(self, piece: Piece) -> Hashes:
        """Return a hash of each row's group, which is its episode unless the log names groups."""
        if piece.group is None:
            return self.hashed(piece.episode)
        return scramble(piece.group, self.settings.seed)

    def stretches(self, piece: Piece, steps: int) -> Hashes:
        """Return a hash of each row's stretch, where episodes are cut every so many steps."""
        first_step = piece.step // steps * steps
        return self.hashed(piece.episode + first_step)

    def units(self, piece: Piece) -> Integers:
        """Return each row's independent unit."""
        return remainder(self._units(piece), self.modulus)

    def folds(self, piece: Piece) -> NDArray[np.int8]:
        assert self.dealt is not None
        return self.dealt[remainder(self._units(piece), len(self.dealt))]

    def batch(self, piece: Piece) -> Batch:
        """Turn rows into tokens, which are sorted by fold, episode and step."""
        piece = piece.recoded(self.schema)
        fold = self.folds(piece)
        tokens = _Tokens.of(piece, fold, self.stretch)
        row = tokens.row

        is_source = piece.has_outcome[row] & ~tokens.is_final
        goes_on = is_source & ~piece.terminated[row]
        discounts = self.settings.gamma ** piece.duration[row] * goes_on
        columns = {
            name: tokens.cells(of_rows=cells, following=piece.next_columns[name])
            for name, cells in piece.columns.items()
        }
        # After a last row or a jump, the log has the next state but no row for it.
        lacks_columns = tokens.is_final & (piece.last | piece.jumps)[row]
        weighting = None
        if WEIGHTS in piece.columns:
            weighting = torch.from_numpy(self.sample_weights(piece)[row])
        longest = tokens.placed(whole_returns(piece, self.settings))

        return Batch(
            states=torch.from_numpy(tokens.cells(piece.states, following=piece.next_states)),
            actions=self._read_actions(columns, len(row)),
            rewards=torch.from_numpy(piece.rewards[row] * is_source),
            discounts=torch.from_numpy(discounts),
            is_source=torch.from_numpy(is_source),
            fold_edges=tuple(np.searchsorted(fold[row], np.arange(FOLDS + 1)).tolist()),
            weighting=weighting,
            amounts=torch.from_numpy(piece.amounts[row] * is_source[:, None]),
            unit=torch.from_numpy(self.units(piece)[row]),
            episode=torch.from_numpy(piece.episode[row]),
            step=torch.from_numpy(piece.step[row] + tokens.is_final),
            row=torch.from_numpy(piece.row[row]),
            columns=columns,
            has_columns=~lacks_columns,
            starts=Returns.from_start(longest.first, self.settings.stages),
            tails=longest,
        )

    def summed(self, batch: Batch, by_token: Tensor) -> UnitSums:
        """Return amounts of the batch's tokens, (tokens, ...), added up by episode or by unit."""
        is_new = (batch.unit != batch.unit.roll(1)) | (batch.episode != batch.episode.roll(1))
        is_new[:1] = True
        sums = by_token.new_zeros(int(is_new.sum()), *by_token.shape[1:])
        sums.index_add_(0, is_new.cumsum(0) - 1, by_token)
        by_episode = UnitSums(
            modulus=self.modulus,
            units=batch.unit[is_new],
            sums=sums,
            episodes=batch.episode[is_new],
        )
        return by_episode if self.by_episode else by_episode.pooled()

    def episodes(self, batch: Batch, returns: Tensor, weights: Tensor, left: Tensor) -> Episodes:
        """Keep those figures of the episodes that start in the batch, or of a sample of them."""
        first = batch.starts.token
        episodes = batch.episode[first]
        hashes = self.hashed(episodes.numpy(), _KEPT_EPISODES_STREAM)
        every = Episodes(
            lots=torch.from_numpy(remainder(hashes, UNPOOLED)),
            episodes=episodes,
            units=batch.unit[first],
            returns=returns,
            weights=weights,
            left=left,
            most=MOST_UNITS,
        )
        return every.drawn()

    def _units(self, piece: Piece) -> Hashes:
        return self.groups(piece) if self.by_group else self.stretches(piece, self.stretch)

    def _read_actions(self, columns: dict[str, NDArray[Any]], tokens: int) -> Tensor:
        if self.actions is None:
            return torch.zeros(tokens, dtype=torch.int64)
        return self.actions.read(columns[ACTIONS], tokens)


@dataclass(frozen=True)
class _Tokens:
    """This says where the rows of a piece stand among the tokens of its batch.

    Each row has a token for its state, and its next state is usually the following row's token.
    Where that row does not follow, the next state gets a *final* token of its own.

    Attributes:
        row: each token's row, (tokens,). A final token has the row that led to it.
        is_final: (tokens,).
        of_row: the token of each row's own state, (rows,).
        has_next_state: the row goes on to a state that the log has, (rows,).
    """

    row: Integers
    is_final: Flags
    of_row: Integers
    has_next_state: Flags

    @classmethod
    def of(cls, piece: Piece, fold: NDArray[np.int8], stretch: int) -> "_Tokens":
        has_next_state = piece.has_outcome & ~piece.terminated
        ends_stretch = (piece.step + 1) % stretch == 0
        leads_to_next_row = piece.is_followed & ~piece.jumps & ~ends_stretch
        needs_final_token = has_next_state & ~leads_to_next_row

        order = np.lexsort((piece.step, piece.episode, fold))
        row = np.repeat(order, 1 + needs_final_token[order])
        is_final = np.append(False, row[1:] == row[:-1])
        of_row = np.flatnonzero(~is_final)[order.argsort()]
        return cls(row=row, is_final=is_final, of_row=of_row, has_next_state=has_next_state)

    def cells(self, of_rows: NDArray[Any], following: NDArray[Any]) -> NDArray[Any]:
        """Return each token's cell: that of its row, or for a final token the following one."""
        cells = of_rows[self.row]
        cells[self.is_final] = following[self.row[self.is_final]]
        return cells

    def placed(self, returns: Returns) -> Returns:
        """Turn the rows in `returns` into tokens. A return ends at its last row's next state."""
        token_of = torch.from_numpy(self.of_row)
        last_row = returns.token
        last_token = token_of[last_row] + torch.tensor(self.has_next_state)[last_row]
        return replace(returns, token=last_token, first=token_of[returns.first])


def tails(last_rows: Piece, settings: Settings) -> tuple[Tensor, Tensor]:
    """Return the discount and stage left after those rows, or at them if no state follows."""
    horizon = settings.stages
    is_complete = last_rows.terminated | (last_rows.step + 1 >= (horizon or np.inf))
    time_gone = last_rows.elapsed + last_rows.duration * last_rows.has_outcome
    discount = ~is_complete * settings.gamma**time_gone

    steps_gone = last_rows.step + last_rows.has_outcome
    first_stage = (horizon or 1) - 1
    stage = (first_stage - steps_gone).clip(min=0)
    return torch.from_numpy(discount), torch.from_numpy(stage)


def whole_returns(piece: Piece, settings: Settings) -> Returns:
    """Return the longest returns of the episodes that start here, with rows for tokens."""
    last_rows = np.flatnonzero(~piece.is_followed)
    first_rows = np.append(0, last_rows + 1)[:-1]
    discount_left, stage = tails(piece[last_rows], settings)

    paid = piece.discounted(settings.gamma, settings.stages)
    # Without its next state, a last row is itself the state to go on from, and V has its reward.
    counts_last_reward = piece.has_outcome[last_rows] | (discount_left == 0).numpy()
    paid[last_rows] *= counts_last_reward[:, None]
    earned = np.add.reduceat(paid, first_rows)

    starts_here = torch.from_numpy(piece.step[first_rows] == 0)
    return Returns(
        earned=torch.from_numpy(earned)[starts_here],
        weight=discount_left[starts_here],
        stage=stage[starts_here],
        token=torch.from_numpy(last_rows)[starts_here],
        first=torch.from_numpy(first_rows)[starts_here],
    )
