"""The first pass: counts and ranges of the whole log, and samples of it. All of it adds up."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdformer.logs.columns import Floats, Integers
from tdformer.logs.notes import Note
from tdformer.logs.streaming.piece import Drawn, Piece
from tdformer.logs.streaming.plan import STRETCH
from tdformer.logs.streaming.segments import Segments
from tdformer.settings.arguments import Settings
from tdformer.settings.thresholds import MOST_UNITS, PROBES
from tdformer.support.hashing import Sketch, below, hash_rows, remainder, scramble
from tdformer.support.parallel import Additive, Each, added, in_threads
from tdformer.transitions.copies import Copies
from tdformer.transitions.layout import Layout, whole_returns


@dataclass(frozen=True)
class Range:
    """A range has the least and the most of each column. Without rows it runs from ∞ to −∞."""

    low: Tensor
    high: Tensor

    @classmethod
    def of(cls, rows: Floats) -> "Range":
        return cls(*map(torch.tensor, (rows.min(0, initial=np.inf), rows.max(0, initial=-np.inf))))

    def __add__(self, other: "Range") -> "Range":
        return Range(self.low.minimum(other.low), self.high.maximum(other.high))

    @property
    def varies(self) -> Tensor:
        """Flag the columns that vary by more than rounding."""
        return self.high - self.low > 1e-13 * self.high.abs()


@dataclass(frozen=True)
class Paid(Additive):
    """`Paid` sums up one amount over some rows. The first four fields are as in `Totals`.

    `known` is the range over the rows that are transitions.
    """

    returns: float
    earned: float
    ongoing: Range
    final: Range
    known: Range

    @classmethod
    def of(cls, piece: Piece, earnings: Tensor, settings: Settings) -> Each:
        """Return that of each amount, given the episodes' weighted `earnings`."""
        kinds = ~piece.terminated, piece.terminated, piece.has_outcome
        returns = piece.discounted(settings.gamma, settings.horizon)
        return Each(
            cls(float(own.sum()), float(earned.sum()), *(Range.of(cells[x]) for x in kinds))
            for own, earned, cells in zip(returns.T, earnings.T, piece.amounts.T, strict=True)
        )


@dataclass(frozen=True)
class WeightSums(Additive):
    """These are sums of sample weights. In a log without any, they are plain counts.

    Attributes:
        episodes, squares: the sums over the episodes of their weights, and of the squares.
        transitions: the sum over the transitions.
    """

    episodes: float
    squares: float
    transitions: float


@dataclass(frozen=True)
class Totals(Additive):
    """Totals sum up a log or a segment. A result keeps them for later updates.

    Attributes:
        returns: the plain sum of the logged returns.
        earned, tail_weight: the weighted sums of those parts of the episodes' longest `Returns`.
        groups: the independent units that have some weight.
        contents: hashes of the episodes' `stretches`, to notice one that is added twice.
        durations, time: the range and the sum of those of the rows that go on, `timed` in number.
        ongoing, final: the rewards of rows that go on, and of those that terminate.
        paid: a `Paid` for each amount. A result of an earlier release has none.
    """

    rows: int
    transitions: int
    episodes: int
    stretches: int
    returns: float
    earned: float
    tail_weight: float
    time: float
    timed: int
    groups: Sketch
    contents: Sketch
    ongoing: Range
    final: Range
    states: Range
    durations: Range
    notes: tuple[Note, ...]
    weights: WeightSums
    paid: Each = field(default_factory=Each)

    @classmethod
    def of(cls, piece: Piece, layout: Layout) -> "Totals":
        settings = layout.settings
        whole = whole_returns(piece, layout.settings)
        firsts = np.flatnonzero(piece.step % STRETCH == 0)
        contents = scramble(piece.state_hashes + scramble(hash_rows(piece.rewards)))
        durations = piece.duration[piece.has_outcome & ~piece.terminated]
        weights = layout.sample_weights(piece)
        of_episodes = torch.from_numpy(weights)[whole.first]
        paid = Paid.of(piece, of_episodes[:, None] * whole.earned, settings)
        return cls(
            len(piece),
            int(piece.has_outcome.sum()),
            len(whole.first),
            len(firsts),
            paid[0].returns,
            paid[0].earned,
            float((of_episodes * whole.weight).sum()),
            float(durations.sum()),
            len(durations),
            Sketch().including(layout.groups(piece)[weights > 0]),
            Sketch().including(scramble(np.add.reduceat(contents, firsts))),
            paid[0].ongoing,
            paid[0].final,
            Range.of(piece.states) + Range.of(piece.final_states),
            Range.of(durations),
            piece.notes,
            WeightSums(
                episodes=float(of_episodes.sum()),
                squares=float(of_episodes.square().sum()),
                transitions=float(weights[piece.has_outcome].sum()),
            ),
            paid,
        )

    def of_outcome(self, amount: int) -> "Totals":
        """Return the totals with that amount in the reward's place."""
        paid = self.paid[amount]
        own = {name: getattr(paid, name) for name in ("returns", "earned", "ongoing", "final")}
        return replace(self, **own, paid=Each([paid]))

    @property
    def tail_share(self) -> float:
        """Return the mean discount at which episodes were cut off."""
        return self.tail_weight / (self.weights.episodes or 1)

    @property
    def design_effect(self) -> float:
        """Return Kish's factor, by which uneven sample weights raise the variance of a mean."""
        weights = self.weights
        return self.episodes * weights.squares / weights.episodes**2 if weights.episodes else 1.0

    @property
    def terminates(self) -> bool:
        return bool(self.final.low <= self.final.high)

    @property
    def largest_reward(self) -> float:
        every = self.ongoing + self.final
        return float(every.high.maximum(-every.low))

    def value_bounds(self, gamma: float, horizon: int | None) -> tuple[float, float]:
        """Return the values that the rewards allow, however long each step takes."""

        def most(ongoing: float, final: float) -> float:
            durations = map(float, vars(self.durations).values()) if self.timed else [1.0]
            return max(at_a_discount(ongoing, final, gamma**x) for x in durations)

        def at_a_discount(ongoing: float, final: float, gamma: float) -> float:
            """The best return is monotone in an episode's length, so the extreme lengths decide."""
            if ongoing == -math.inf:
                return final
            never_ending = ongoing * steps_worth(gamma, horizon) if ongoing else 0.0
            if horizon is None or final == -math.inf:
                return max(final, never_ending)
            ending_last = ongoing * steps_worth(gamma, horizon - 1) + gamma ** (horizon - 1) * final
            return max(final, never_ending, ending_last)

        # Subtracting from zero keeps −0.0 out of the answer.
        lowest = 0.0 - most(-float(self.ongoing.low), -float(self.final.low))
        return lowest, most(float(self.ongoing.high), float(self.final.high))


def steps_worth(gamma: float, steps: int | None) -> float:
    """Return 1 + γ + γ² + …, to that many terms."""
    if gamma == 1:
        return math.inf if steps is None else steps
    return (1 - (0 if steps is None else gamma**steps)) / (1 - gamma)


@dataclass(frozen=True)
class Survey(Additive):
    """A survey has a log's totals, and what it takes to choose folds and features.

    Attributes:
        sizes: the transitions under each hash of a group, and under each of a stretch.
        first_column, states: the distinct values of that column, and the distinct states.
        fractions: how many pieces have a state with a number that is not whole.
        action_labels: those of each piece. None where the actions are continuous or missing.
        sample: whole stretches of episodes.
        pool: single rows, which reach more of the log than the sample does.
        ends: the first and last rows of some episodes.
        steps: the range of the steps of the rows that are transitions.
    """

    totals: Totals
    terminations: int
    sizes: Integers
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

    def of(piece: Piece) -> Survey:
        tuning = layout.settings.tuning
        known = piece.has_outcome
        units = (layout.groups(piece), layout.stretches(piece, layout.stretch))
        buckets = (remainder(hashes[known], MOST_UNITS) for hashes in units)
        ends = (piece.step == 0) | piece.last
        most = 2 * PROBES
        every = piece.states[:1], piece.states, piece.final_states  # the first often settles it
        return Survey(
            Totals.of(piece, layout),
            int(piece.terminated.sum()),
            np.stack([np.bincount(x, minlength=MOST_UNITS) for x in buckets]),
            Sketch().including(hash_rows(piece.states[known, 0])),
            Sketch().including(piece.state_hashes[known]),
            any((x != x.round()).any() for x in every),
            [piece.action_labels] * with_actions,
            drawn_stretches(layout, tuning.sample_rows / rows, [piece]),
            [piece[below(layout.hashed(piece.row, 1), tuning.pool_rows / rows)]],
            Drawn.of(layout.hashed(piece.episode, 1), piece, np.flatnonzero(ends), most),
            Copies.of(piece),
            Range.of(piece.step[known].astype(float)),
        )

    return added(in_threads(of, (piece.recoded(layout.schema) for piece in pieces)))


def drawn_stretches(layout: Layout, share: float, pieces: Iterable[Piece]) -> list[Piece]:
    return [piece[below(layout.stretches(piece, STRETCH), share)] for piece in pieces]


def totals_by_segment(layout: Layout, segments: Segments, pieces: Iterable[Piece]) -> Each:
    return added(
        Each(Totals.of(piece[rows], layout) for rows in segments.masks(piece.episode))
        for piece in pieces
    )


def episode_worth(totals: Totals, gamma: float, horizon: int | None) -> float:
    """Return an episode's discounted steps. Terminations keep them to the mean length."""
    steps = steps_worth(gamma, horizon)
    return min(steps, totals.rows / totals.episodes) if totals.terminates else steps
