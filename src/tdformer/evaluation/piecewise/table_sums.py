"""The second pass, for discrete states. Its memory grows with the distinct transitions only."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

import numpy as np
import torch
from torch import Tensor

from tdformer.evaluation.critics import TableCritic
from tdformer.evaluation.cross_fit import summed_features
from tdformer.evaluation.piecewise.tokens import Dealer, Tokens
from tdformer.evaluation.tabular import Moves, StateTable, TableFeatures, are_ids
from tdformer.logs.states import StateSchema
from tdformer.logs.streaming.pieces import Piece

_NEVER_HELD_OUT = -1


@dataclass(frozen=True)
class TableSums:
    """Per state and one more: how often it was `seen`, and the weights of its `Anchors`."""

    rows: Tensor
    moves: Moves
    seen: Tensor
    starts: Tensor
    tails: Tensor

    def __add__(self, other: "TableSums") -> "TableSums":
        table = StateTable.of(torch.cat([self.rows, other.rows]))
        ours, theirs = self._within(table), other._within(table)
        pairs = zip(ours.moves, theirs.moves, strict=True)
        return TableSums(
            table.rows,
            _merged(Moves._make(map(np.concatenate, pairs)), len(table.rows)),
            ours.seen + theirs.seen,
            ours.starts + theirs.starts,
            ours.tails + theirs.tails,
        )

    def without_folds(self) -> "TableSums":
        moves = self.moves._replace(fold=np.full_like(self.moves.fold, _NEVER_HELD_OUT))
        return replace(self, moves=_merged(moves, len(self.rows)))

    def critic(self, values: Tensor, schema: StateSchema) -> TableCritic:
        shares = self.seen[:-1] / self.seen.sum()
        spread = (shares @ (self.rows - shares @ self.rows).square()).sqrt()
        scale = (1 / spread).where((self.rows != self.rows[0]).any(dim=0), 0)
        ids = are_ids(self.rows, schema)
        return TableCritic(StateTable(self.rows), values.clone(), scale[:0] if ids else scale)

    def _within(self, table: StateTable) -> "TableSums":
        index = table.index(self.rows)

        def moved(by_state: Tensor) -> Tensor:
            larger = by_state.new_zeros(len(table.rows) + 1, *by_state.shape[1:])
            return larger.index_copy_(0, index, by_state[:-1])

        here, there = index.numpy()[self.moves.here], index.numpy()[self.moves.there]
        moves = self.moves._replace(here=here, there=there)
        return TableSums(table.rows, moves, moved(self.seen), moved(self.starts), moved(self.tails))


def table_sums(dealer: Dealer, pieces: Iterable[Piece]) -> TableSums:
    return reduce(add, (_of_piece(Tokens(piece, dealer), dealer) for piece in pieces))


def _of_piece(tokens: Tokens, dealer: Dealer) -> TableSums:
    table = StateTable.of(tokens.context.states)
    index, size = table.index(tokens.context.states), len(table.rows)
    tokens.context = tokens.context.with_states(index[:, None])
    starts, tails = (
        summed_features(TableFeatures(size), anchors, dealer.settings.stages)
        for anchors in (tokens.starts, tokens.tails)
    )
    seen = torch.bincount(index, minlength=size + 1).double()
    return TableSums(table.rows, _merged(Moves.of(tokens.context), size), seen, starts, tails)


def _merged(moves: Moves, size: int) -> Moves:
    keys = (moves.fold * size + moves.here) * size + moves.there
    _, first, alike = np.unique(keys, return_index=True, return_inverse=True)
    sums = (np.bincount(alike, column).astype(float) for column in moves[3:])
    return Moves._make([*(column[first] for column in moves[:3]), *sums])
