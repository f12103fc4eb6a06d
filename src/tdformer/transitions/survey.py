"""The first pass over a log, which takes its totals and samples. All of it adds up over pieces."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tdformer.logs.columns import Integers
from tdformer.logs.streaming.piece import Drawn, Piece
from tdformer.logs.streaming.plan import STRETCH
from tdformer.settings.thresholds import MOST_UNITS, PROBES
from tdformer.support.hashing import Hashes, Sketch, below, hash_rows, remainder
from tdformer.support.parallel import Additive, added, in_threads
from tdformer.transitions.copies import Copies
from tdformer.transitions.layout import SAMPLING_STREAM, Layout
from tdformer.transitions.totals import Range, Totals


@dataclass(frozen=True)
class Survey(Additive):
    """A survey has a log's totals, and what it takes to choose folds and features.

    Attributes:
        group_sizes, stretch_sizes: the transitions under each hash of a group, and under each
            hash of a stretch, (`MOST_UNITS`,).
        first_column, states: the distinct values of that column, and the distinct states.
        fractions: how many pieces have a state with a number that is not whole.
        action_labels: those of each piece, or None for one whose actions are continuous or
            missing. The list is empty if the actions were not surveyed.
        sample: whole stretches of episodes.
        pool: single rows, which reach more of the log than the sample does.
        ends: the first and last rows of some episodes.
        steps: the range of the steps of the rows that are transitions.
    """

    totals: Totals
    terminations: int
    group_sizes: Integers
    stretch_sizes: Integers
    first_column: Sketch
    states: Sketch
    fractions: int
    action_labels: list[tuple[Any, ...] | None]
    sample: list[Piece]
    pool: list[Piece]
    ends: Drawn
    copies: Copies
    steps: Range


def survey(layout: Layout, rows: int, with_actions: bool, pieces: Iterable[Piece]) -> Survey:
    """Survey those pieces of a log that has that many `rows` in all."""
    of_piece = partial(_survey_of, layout=layout, rows=rows, with_actions=with_actions)
    recoded = (piece.recoded(layout.schema) for piece in pieces)
    return added(in_threads(of_piece, recoded))


def drawn_stretches(layout: Layout, share: float, pieces: Iterable[Piece]) -> list[Piece]:
    """Keep about that share of each piece, in whole stretches."""
    return [piece[below(layout.stretches(piece, STRETCH), share)] for piece in pieces]


def _survey_of(piece: Piece, layout: Layout, rows: int, with_actions: bool) -> Survey:
    tuning = layout.settings.tuning
    is_transition = piece.has_outcome
    is_in_pool = below(layout.hashed(piece.row, SAMPLING_STREAM), tuning.pool_rows / rows)
    return Survey(
        totals=Totals.of(piece, layout),
        terminations=int(piece.terminated.sum()),
        group_sizes=_sizes(layout.groups(piece)[is_transition]),
        stretch_sizes=_sizes(layout.stretches(piece, layout.stretch)[is_transition]),
        first_column=Sketch().including(hash_rows(piece.states[is_transition, 0])),
        states=Sketch().including(piece.state_hashes[is_transition]),
        fractions=_has_fractions(piece),
        action_labels=[piece.action_labels] if with_actions else [],
        sample=drawn_stretches(layout, tuning.sample_rows / rows, [piece]),
        pool=[piece[is_in_pool]],
        ends=_drawn_ends(piece, layout),
        copies=Copies.of(piece),
        steps=Range.of(piece.step[is_transition].astype(float)),
    )


def _sizes(hashes: Hashes) -> Integers:
    """Count the hashes that have each remainder, (`MOST_UNITS`,)."""
    return np.bincount(remainder(hashes, MOST_UNITS), minlength=MOST_UNITS)


def _has_fractions(piece: Piece) -> bool:
    # The first row often settles it, and spares a look at the others.
    parts = (piece.states[:1], piece.states, piece.final_states)
    return any((states != states.round()).any() for states in parts)


def _drawn_ends(piece: Piece, layout: Layout) -> Drawn:
    """Draw the first and last rows of about `PROBES` episodes."""
    is_end = (piece.step == 0) | piece.last
    lots = layout.hashed(piece.episode, SAMPLING_STREAM)
    return Drawn.of(lots, piece, among=np.flatnonzero(is_end), most=2 * PROBES)
