"""The first pass: counts and ranges of the whole log, and samples of it. All of it adds up."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields
from functools import reduce
from operator import add
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from tdformer._hashing import Hashes, Sketch, below, hash_rows, scramble
from tdformer.evaluation.core.layout import Hasher, discounted_rewards, remainder, whole_returns
from tdformer.evaluation.core.segments import Segments
from tdformer.evaluation.core.settings import Settings
from tdformer.logs.columns import Floats, Integers
from tdformer.logs.notes import Note, joined
from tdformer.logs.piece import Piece
from tdformer.logs.states import StateSchema
from tdformer.logs.streaming.plan import STRETCH


class Additive:
    """A dataclass whose sum is that of each field."""

    def __add__(self, other: Self) -> Self:
        names = [each.name for each in fields(self)]  # type: ignore[arg-type]
        return type(self)(*(getattr(self, name) + getattr(other, name) for name in names))


class Each(list[Any]):
    """A list whose sum is that of each item."""

    def __add__(self, other: list[Any]) -> "Each":
        return Each(map(add, self, other))


@dataclass(frozen=True)
class Counts(Additive):
    """Of some episodes.

    Attributes:
        returns: the sum of their logged returns.
        earned, tail_weight: the sums of those parts of their longest `Returns`.
        groups: their independent units.
    """

    rows: int
    transitions: int
    episodes: int
    returns: float
    earned: float
    tail_weight: float
    groups: Sketch


@dataclass(frozen=True)
class Rewards:
    """The least and the most reward of rows that go on, and of those that terminate, if any."""

    ongoing: tuple[float, ...]
    final: tuple[float, ...]

    @classmethod
    def of(cls, ongoing: Floats, final: Floats) -> "Rewards":
        return cls(*((float(x.min()), float(x.max())) if x.size else () for x in (ongoing, final)))

    def __add__(self, other: "Rewards") -> "Rewards":
        return self.of(np.array(self.ongoing + other.ongoing), np.array(self.final + other.final))

    @property
    def largest(self) -> float:
        return max(map(abs, self.ongoing + self.final))

    @property
    def never_change(self) -> bool:
        return not self.final and self.ongoing[0] == self.ongoing[1]

    def value_bounds(self, gamma: float, horizon: int | None) -> tuple[float, float]:
        """The values that they allow."""
        ongoing, final = np.array(self.ongoing), np.array(self.final)
        # Adding zero keeps −0.0 out of the answer.
        return 0.0 - _most(-ongoing, -final, gamma, horizon), _most(ongoing, final, gamma, horizon)


def steps_worth(gamma: float, steps: int | None) -> float:
    """1 + γ + γ² + …, to that many terms."""
    if gamma == 1:
        return math.inf if steps is None else steps
    return (1 - (0 if steps is None else gamma**steps)) / (1 - gamma)


def _most(ongoing: Floats, final: Floats, gamma: float, horizon: int | None) -> float:
    """The best return is monotone in an episode's length, so the extreme lengths decide it."""
    best_final = float(final.max(initial=-np.inf))
    if not ongoing.size:
        return best_final
    best = float(ongoing.max())
    never_ending = best * steps_worth(gamma, horizon) if best else 0.0
    if horizon is None or not final.size:
        return max(best_final, never_ending)
    ending_last = best * steps_worth(gamma, horizon - 1) + gamma ** (horizon - 1) * best_final
    return max(best_final, never_ending, ending_last)


@dataclass(frozen=True)
class Totals:
    """What a result keeps of the survey, for later updates.

    Attributes:
        contents: hashes of the episodes' `stretches`, to notice one that is added twice.
        low, high: each state column's range.
    """

    counts: Counts
    rewards: Rewards
    contents: Sketch
    stretches: int
    low: Tensor
    high: Tensor
    notes: tuple[Note, ...]

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(
            self.counts + other.counts,
            self.rewards + other.rewards,
            self.contents + other.contents,
            self.stretches + other.stretches,
            torch.minimum(self.low, other.low),
            torch.maximum(self.high, other.high),
            joined(self.notes + other.notes),
        )


@dataclass(frozen=True)
class Drawn:
    """The rows with the lowest hashes: a random sample that is the same on every machine."""

    hashes: Hashes
    rows: Piece
    most: int

    @classmethod
    def of(cls, hashes: Hashes, rows: Piece, among: Integers, most: int) -> "Drawn":
        chosen = among[np.argsort(hashes[among])[:most]]
        return cls(hashes[chosen], rows[chosen], most)

    def __add__(self, other: "Drawn") -> "Drawn":
        hashes, rows = np.r_[self.hashes, other.hashes], Piece.concatenate([self.rows, other.rows])
        return self.of(hashes, rows, np.arange(len(hashes)), self.most)


@dataclass(frozen=True)
class Episodes(Additive):
    """All episodes or a segment: their counts, and the first and last rows of a sample."""

    counts: Counts
    firsts: Drawn
    lasts: Drawn


@dataclass(frozen=True)
class Survey(Additive):
    """Besides the totals, what it takes to choose folds and features.

    Attributes:
        sizes: the transitions under each hash of a group, and under each of a stretch.
        first_column, states: the distinct values of that column, and the distinct states.
        fractions: how many pieces have a state with a number that is not whole.
        action_labels: those of each piece. None where the actions are continuous or missing.
        sample: whole stretches of episodes.
        pool: single rows, which reach more of the log than the sample does.
    """

    totals: Totals
    episodes: Episodes
    sizes: Integers
    first_column: Sketch
    states: Sketch
    fractions: int
    terminations: int
    action_labels: list[tuple[Any, ...] | None]
    sample: list[Piece]
    pool: list[Piece]


@dataclass(frozen=True)
class Surveyor:
    """`rows` are those of the whole log, and `stretch` is the unit if it has too few groups."""

    settings: Settings
    schema: StateSchema
    hasher: Hasher
    rows: int
    stretch: int
    with_actions: bool

    def survey(self, pieces: Iterable[Piece]) -> Survey:
        return reduce(add, (self._survey(piece.recoded(self.schema)) for piece in pieces))

    def by_segment(self, segments: Segments, pieces: Iterable[Piece]) -> Each:
        def split(piece: Piece) -> Each:
            return Each(self._episodes(piece[rows]) for rows in segments.masks(piece.episode))

        return reduce(add, map(split, pieces))

    def _survey(self, piece: Piece) -> Survey:
        tuning, hasher, known = self.settings.tuning, self.hasher, piece.has_outcome
        episodes, states = self._episodes(piece), hash_rows(piece.states)
        firsts = np.flatnonzero(piece.step % STRETCH == 0)
        contents = np.add.reduceat(scramble(states + scramble(hash_rows(piece.rewards))), firsts)
        # Any other next state is also the state of a row.
        finals = piece.next_states[(piece.last | piece.jumps) & known & ~piece.terminated]
        every = [torch.from_numpy(x) for x in (piece.states, finals) if len(x)]
        totals = Totals(
            episodes.counts,
            Rewards.of(piece.rewards[~piece.terminated], piece.rewards[piece.terminated]),
            Sketch().including(scramble(contents)),
            len(firsts),
            torch.stack([x.amin(dim=0) for x in every]).amin(dim=0),
            torch.stack([x.amax(dim=0) for x in every]).amax(dim=0),
            piece.notes,
        )
        units = (hasher.groups(piece), hasher.stretches(piece, self.stretch))
        buckets = (remainder(hashes[known], tuning.most_units) for hashes in units)
        return Survey(
            totals,
            episodes,
            np.stack([np.bincount(x, minlength=tuning.most_units) for x in buckets]),
            Sketch().including(hash_rows(piece.states[known, 0])),
            Sketch().including(states[known]),
            any((x != x.round()).any() for part in every for x in part.split(STRETCH)),
            int(piece.terminated.sum()),
            [piece.action_labels] * self.with_actions,
            [piece[below(hasher.stretches(piece, STRETCH), tuning.sample_rows / self.rows)]],
            [piece[below(hasher.rows(piece), tuning.pool_rows / self.rows)]],
        )

    def _episodes(self, piece: Piece) -> Episodes:
        settings, hashes = self.settings, self.hasher.rows(piece)
        firsts, lasts, earned, tails = whole_returns(piece, settings)
        counts = Counts(
            len(piece),
            int(piece.has_outcome.sum()),
            len(firsts),
            float(discounted_rewards(piece, settings.gamma, settings.horizon).sum()),
            float(earned.sum()),
            float(tails.weight.sum()),
            Sketch().including(self.hasher.groups(piece)),
        )
        most = settings.tuning.sampled_episodes
        return Episodes(counts, *(Drawn.of(hashes, piece, rows, most) for rows in (firsts, lasts)))
