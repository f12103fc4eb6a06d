"""Counts, sums and ranges of a log. Those of its pieces add up to those of the whole."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from tdformer.logs.columns import Floats
from tdformer.logs.notes import Note
from tdformer.logs.streaming.piece import Piece
from tdformer.logs.streaming.plan import STRETCH
from tdformer.logs.streaming.segments import Segments
from tdformer.settings.arguments import Settings
from tdformer.support.hashing import Hashes, Sketch, hash_rows, scramble
from tdformer.support.parallel import Additive, Each, added
from tdformer.transitions.layout import Layout, whole_returns


@dataclass(frozen=True)
class Range:
    """A range has the least and the most of each column. Without rows it runs from ∞ to −∞."""

    low: Tensor
    high: Tensor

    @classmethod
    def of(cls, rows: Floats) -> "Range":
        return cls(
            low=torch.tensor(rows.min(axis=0, initial=np.inf)),
            high=torch.tensor(rows.max(axis=0, initial=-np.inf)),
        )

    def __add__(self, other: "Range") -> "Range":
        return Range(self.low.minimum(other.low), self.high.maximum(other.high))

    @property
    def varies(self) -> Tensor:
        """Flag the columns that vary by more than rounding."""
        return self.high - self.low > 1e-13 * self.high.abs()


@dataclass(frozen=True)
class Paid(Additive):
    """`Paid` sums up one amount over some rows: the reward, or a further outcome.

    Attributes:
        returns, earned, ongoing, final: as in `Totals`, where they are the reward's.
        known: the amount's range over the rows that are transitions.
    """

    returns: float
    earned: float
    ongoing: Range
    final: Range
    known: Range

    @classmethod
    def of(cls, piece: Piece, earnings: Tensor, settings: Settings) -> Each:
        """Return that of each amount, given the weighted `earnings`, (episodes, amounts)."""
        discounted = piece.discounted(settings.gamma, settings.horizon)
        return Each(
            cls(
                returns=float(discounted[:, amount].sum()),
                earned=float(earnings[:, amount].sum()),
                ongoing=Range.of(cells[~piece.terminated]),
                final=Range.of(cells[piece.terminated]),
                known=Range.of(cells[piece.has_outcome]),
            )
            for amount, cells in enumerate(piece.amounts.T)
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
        transitions: the rows that terminate or have a next state.
        stretches: the episodes, where a long one counts once for each `STRETCH` steps.
        returns: the plain sum of the logged returns.
        earned, tail_weight: the weighted sums of those parts of the episodes' longest `Returns`.
        time, timed: the sum of the durations of the transitions that go on, and their number.
        groups: the independent units that have some weight.
        contents: hashes of the stretches, to notice one that is added twice.
        ongoing, final: the range of the rewards of rows that go on, and of those that terminate.
        states: the range of each column, with the final states.
        durations: the range of those that make up the `time`.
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
        longest = whole_returns(piece, layout.settings)
        row_weights = layout.sample_weights(piece)
        episode_weights = torch.from_numpy(row_weights)[longest.first]
        paid = Paid.of(piece, episode_weights[:, None] * longest.earned, layout.settings)
        of_reward = paid[0]
        contents = _hashes_of_stretches(piece)
        durations = piece.duration[piece.has_outcome & ~piece.terminated]
        return cls(
            rows=len(piece),
            transitions=int(piece.has_outcome.sum()),
            episodes=len(longest.first),
            stretches=len(contents),
            returns=of_reward.returns,
            earned=of_reward.earned,
            tail_weight=float((episode_weights * longest.weight).sum()),
            time=float(durations.sum()),
            timed=len(durations),
            groups=Sketch().including(layout.groups(piece)[row_weights > 0]),
            contents=Sketch().including(contents),
            ongoing=of_reward.ongoing,
            final=of_reward.final,
            states=Range.of(piece.states) + Range.of(piece.final_states),
            durations=Range.of(durations),
            notes=piece.notes,
            weights=WeightSums(
                episodes=float(episode_weights.sum()),
                squares=float(episode_weights.square().sum()),
                transitions=float(row_weights[piece.has_outcome].sum()),
            ),
            paid=paid,
        )

    def of_outcome(self, amount: int) -> "Totals":
        """Return the totals with that amount in the reward's place."""
        paid = self.paid[amount]
        return replace(
            self,
            returns=paid.returns,
            earned=paid.earned,
            ongoing=paid.ongoing,
            final=paid.final,
            paid=Each([paid]),
        )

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
        """Return the largest size of any reward."""
        rewards = self.ongoing + self.final
        return float(rewards.high.maximum(-rewards.low))

    def value_bounds(self, gamma: float, horizon: int | None) -> tuple[float, float]:
        """Return the values that the rewards allow, however long each step takes."""
        durations = [1.0]
        if self.timed:
            durations = [float(self.durations.low), float(self.durations.high)]

        def best(ongoing: Tensor, final: Tensor) -> float:
            rewards = float(ongoing), float(final)
            return max(_best_return(*rewards, gamma**duration, horizon) for duration in durations)

        # Subtracting from zero keeps −0.0 out of the answer.
        lowest = 0.0 - best(-self.ongoing.low, -self.final.low)
        highest = best(self.ongoing.high, self.final.high)
        return lowest, highest


def totals_by_segment(layout: Layout, segments: Segments, pieces: Iterable[Piece]) -> Each:
    return added(
        Each(Totals.of(piece[rows], layout) for rows in segments.masks(piece.episode))
        for piece in pieces
    )


def steps_worth(gamma: float, steps: int | None) -> float:
    """Return 1 + γ + γ² + …, to that many terms."""
    if gamma == 1:
        return math.inf if steps is None else steps
    discount_left = 0 if steps is None else gamma**steps
    return (1 - discount_left) / (1 - gamma)


def episode_worth(totals: Totals, gamma: float, horizon: int | None) -> float:
    """Return an episode's discounted steps. Terminations keep them to the mean length."""
    steps = steps_worth(gamma, horizon)
    return min(steps, totals.rows / totals.episodes) if totals.terminates else steps


def _best_return(ongoing: float, final: float, gamma: float, horizon: int | None) -> float:
    """Return the best return, if a step pays `ongoing` to go on and `final` to terminate.

    Either is −∞ if the log has no such step. A return is monotone in the episode's length, so the
    best episode ends at once, ends at the horizon, or never ends.
    """
    if ongoing == -math.inf:
        return final
    never_ending = ongoing * steps_worth(gamma, horizon) if ongoing else 0.0
    if horizon is None or final == -math.inf:
        return max(final, never_ending)
    ending_last = ongoing * steps_worth(gamma, horizon - 1) + gamma ** (horizon - 1) * final
    return max(final, never_ending, ending_last)


def _hashes_of_stretches(piece: Piece) -> Hashes:
    """Return a hash of the states and rewards in each stretch."""
    first_rows = np.flatnonzero(piece.step % STRETCH == 0)
    by_row = scramble(piece.state_hashes + scramble(hash_rows(piece.rewards)))
    return scramble(np.add.reduceat(by_row, first_rows))
