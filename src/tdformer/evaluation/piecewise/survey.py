"""The first pass: counts and ranges of the whole log, and samples of it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tdformer._hashing import Hashes, Sketch, below, hash_rows, scramble
from tdformer.evaluation.anchors import Anchors, logged_returns
from tdformer.evaluation.census import Census
from tdformer.evaluation.context import FOLDS, Context
from tdformer.evaluation.piecewise.tokens import Dealer, Tokens
from tdformer.evaluation.settings import Settings
from tdformer.logs.streaming.pieces import Piece
from tdformer.logs.streaming.plan import STRETCH

_SAMPLE, _POOL, _TAILS = 30_000, 20_000, 2000


@dataclass(frozen=True)
class Totals:
    """What a result keeps of the survey.

    Attributes:
        contents: of the episodes and their stretches, to notice one that is added twice.
        earned, tail_weight: sums over the episodes' `Anchors` at their ends.
        low, high: each state column's range.
    """

    census: Census
    groups: Sketch
    contents: Sketch
    stretches: int
    earned: float
    tail_weight: float
    low: Tensor
    high: Tensor

    def __add__(self, other: "Totals") -> "Totals":
        groups = self.groups + other.groups
        return Totals(
            replace(self.census + other.census, groups=len(groups)),
            groups,
            self.contents + other.contents,
            self.stretches + other.stretches,
            self.earned + other.earned,
            self.tail_weight + other.tail_weight,
            torch.minimum(self.low, other.low),
            torch.maximum(self.high, other.high),
        )


@dataclass(frozen=True)
class Drawn:
    """Arrays in the order of their `hashes`, which is random, and the same on every machine."""

    hashes: Hashes
    arrays: tuple[NDArray[Any], ...]

    def joined(self, other: "Drawn", most: int | None = None) -> "Drawn":
        pairs = zip(self.arrays, other.arrays, strict=True)
        both = Drawn(np.concatenate([self.hashes, other.hashes]), tuple(map(np.concatenate, pairs)))
        return both.lowest(most)

    def lowest(self, most: int | None = None) -> "Drawn":
        order = np.argsort(self.hashes, kind="stable")[:most]
        return Drawn(self.hashes[order], tuple(array[order] for array in self.arrays))


@dataclass(frozen=True)
class Survey:
    """`distinct` counts the sources' first column and their states. `whole` is for all numbers."""

    totals: Totals
    distinct: tuple[Sketch, Sketch]
    whole: bool
    drawn_tokens: Drawn
    drawn_states: Drawn
    drawn_tails: Drawn

    def __add__(self, other: "Survey") -> "Survey":
        return Survey(
            self.totals + other.totals,
            (self.distinct[0] + other.distinct[0], self.distinct[1] + other.distinct[1]),
            self.whole and other.whole,
            self.drawn_tokens.joined(other.drawn_tokens),
            self.drawn_states.joined(other.drawn_states),
            self.drawn_tails.joined(other.drawn_tails, _TAILS),
        )

    def sample(self, dealer: Dealer) -> Context:
        """Whole stretches, each in the fold that the later passes give it."""
        group, *parts = self.drawn_tokens.arrays
        fold = dealer.folds(group, self.drawn_tokens.hashes)
        order = np.argsort(fold, kind="stable")
        states, rewards, discounts, is_source = (torch.from_numpy(part[order]) for part in parts)
        edges = tuple(np.searchsorted(fold[order], np.arange(FOLDS + 1)).tolist())
        return Context(states, rewards, discounts, is_source, edges, dealer.settings.device)

    @property
    def pool(self) -> Tensor:
        """Single states, which reach more of the log than the sample's stretches do."""
        return torch.from_numpy(self.drawn_states.arrays[0])

    @property
    def tails(self) -> Anchors:
        return Anchors(*map(torch.from_numpy, self.drawn_tails.arrays))


def survey(dealer: Dealer, rows: int, pieces: Iterable[Piece]) -> Survey:
    """`rows` are those of the whole log."""
    return reduce(add, (_survey_piece(piece, dealer, rows) for piece in pieces))


def _survey_piece(piece: Piece, dealer: Dealer, rows: int) -> Survey:
    tokens = Tokens(piece, dealer)
    log, context, tails = tokens.log, tokens.context, tokens.tails
    states = hash_rows(log.observations)
    firsts = np.flatnonzero(tokens.step % STRETCH == 0)
    contents = np.add.reduceat(scramble(states + scramble(hash_rows(log.rewards))), firsts)
    groups = Sketch().including(tokens.group)
    totals = Totals(
        replace(_census(piece, dealer.settings), groups=len(groups)),
        groups,
        Sketch().including(scramble(contents)),
        len(firsts),
        float(tails.earned.sum()),
        float(tails.weight.sum()),
        context.states.amin(dim=0),
        context.states.amax(dim=0),
    )
    distinct = [hash_rows(log.observations[:, 0]), states]
    first_column, all_columns = (Sketch().including(x[log._has_outcome]) for x in distinct)

    sampled = below(tokens.stretch[tokens.row], _SAMPLE / rows)
    parts = (context.states, context.rewards, context.discounts, context.is_source)
    drawn = (tokens.group[tokens.row][sampled], *(part.numpy()[sampled] for part in parts))
    pooled = below(tokens.own, _POOL / rows)
    of_tails = tuple(part.numpy() for part in vars(tails).values())
    return Survey(
        totals,
        (first_column, all_columns),
        all((part == part.round()).all() for part in context.states.split(STRETCH)),
        Drawn(tokens.stretch[tokens.row][sampled], drawn).lowest(),
        Drawn(tokens.own[pooled], (log.observations[pooled],)).lowest(),
        Drawn(tokens.own[tokens.step == 0], of_tails).lowest(_TAILS),
    )


def _census(piece: Piece, settings: Settings) -> Census:
    census, before = Census.of(piece.log, settings), piece.steps_before
    if not before:
        return census
    left = settings.horizon and settings.horizon - before
    over = left is not None and left <= 0
    later = 0.0 if over else float(logged_returns(piece.log, settings.gamma, left)[0])
    return replace(census, episodes=0, returns=settings.gamma**before * later)
