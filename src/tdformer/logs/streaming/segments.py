"""Split or weigh a log's episodes by what their first rows hold."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tdformer.logs.columns import Flags, Integers
from tdformer.logs.columns.conversion import SECONDS, as_date
from tdformer.logs.streaming.piece import WEIGHTS, Piece
from tdformer.logs.streaming.pieces import ChangedPieces, MemoryPieces, Pieces, one_pass
from tdformer.support.messages import InputError, listed, option, quoted

_MOST_NUMBERS = 12  # distinct ones, such as months, make a segment each; more are quartered
_MOST_LABELS = 50


@dataclass(frozen=True)
class Segments:
    """Segments are parts of a log's episodes.

    `episodes` are in sorted order, and `members` flags those of each segment.

    `titles` has each segment's name, and what is shown for it.
    """

    titles: dict[str, str]
    episodes: Integers
    members: Flags

    @classmethod
    def of(
        cls, pieces: Pieces, column: str, progress: bool, cut: Callable[[Piece], Piece] | None
    ) -> "Segments":
        """Split the episodes by a column. Long runs are `cut` into episodes first."""
        episodic = ChangedPieces(pieces, cut, pieces.schema) if cut else pieces
        found = one_pass("Finding the segments", partial(_first_values, column), episodic, progress)
        episodes, values = map(np.concatenate, zip(*found, strict=True))
        labels, segment = np.unique(values, return_inverse=True)
        is_text = values.dtype.kind == "U"
        if values.ndim > 1 or (is_text and len(labels) > _MOST_LABELS):
            raise InputError(
                f"The column {quoted(column)} has {len(labels):,} different values. Give "
                f"{option('by')} one with a single number in each row, or at most "
                f"{_MOST_LABELS} labels."
            )
        ends = [[label] for label in labels.tolist()]
        if not is_text and len(labels) > _MOST_NUMBERS:
            cuts = [*np.nanquantile(values, [0.25, 0.5, 0.75]), np.inf]  # empty cells come after
            quartile = np.searchsorted(cuts, values)
            segment = np.unique(quartile, return_inverse=True)[1]
            parts = (values[segment == k] for k in range(segment.max() + 1))
            ends = [[part.min(), part.max()] for part in parts]
        unit = pieces.origin.date_units.get(column) if isinstance(pieces, MemoryPieces) else None
        unit, titles = None if unit == SECONDS else unit, {}
        for own in ends:
            name = "{:.8g} to {:.8g}".format(*own) if own[1:] else str(own[0])
            name = name if is_text else name.removesuffix(".0") if len(own) == 1 else name
            if own[0] == "" or own[0] != own[0]:
                titles["empty"] = f"{column} is empty"
                continue
            shown = " to ".join(as_date(x, unit) for x in own) if unit else name
            titles[name] = f"{column} is {shown}"
        members = segment[np.argsort(episodes)] == np.arange(len(ends))[:, None]
        return cls(titles, np.sort(episodes), members)

    def masks(self, episodes: Integers) -> list[Flags]:
        return list(self.members[:, self.episodes.searchsorted(episodes)])


def mean_weight(pieces: Pieces, progress: bool) -> float:
    """Return the mean of the episodes' sample weights, which is 1 if the log has none."""
    if "weight" not in pieces.roles.values():
        return 1.0
    found = one_pass("Reading the weights", partial(_first_values, WEIGHTS), pieces, progress)
    weights = np.concatenate([weights for _, weights in found])
    if not weights.any():
        raise InputError(f"Every episode's weight is 0. Check {option('weight')}.")
    return float(weights.mean())


def table_of(rows: Piece) -> dict[str, NDArray[Any]]:
    """Return the latest observation and the kept columns, by name."""
    latest = replace(rows.schema, history=1).table(rows.states)
    kept = {k: x for k, x in rows.columns.items() if not k.startswith("\0")}
    kept = {k: x if x.dtype.kind == "U" else 1.0 * x for k, x in kept.items() if x.ndim < 2}
    return latest | {k: x for k, x in kept.items() if (x == x).all()}


def _first_values(column: str, pieces: Iterable[Piece]) -> list[tuple[Integers, NDArray[Any]]]:
    firsts = (piece[piece.step == 0] for piece in pieces)
    return [(rows.episode, _values(rows, column)) for rows in firsts if len(rows)]


def _values(rows: Piece, column: str) -> NDArray[Any]:
    if column in rows.columns:
        return rows.columns[column]
    if column not in (names := rows.schema.names):
        raise InputError(
            f"{quoted(column)} is neither a state column ({listed(names)}) nor one that the log "
            f"keeps. Load the log with keep=[{quoted(column)}]."
        )
    return rows.schema.column(rows.states, names.index(column))
