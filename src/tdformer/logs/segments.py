"""Split a log's episodes by the value of a column in their first rows."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tdformer._messages import InputError, listed, option, quoted
from tdformer.logs.columns import Flags, Integers
from tdformer.logs.piece import Piece
from tdformer.logs.streaming.pieces import Pieces, one_pass

_MOST_NUMBERS = 12  # distinct ones, such as months, make a segment each; more are quartered
_MOST_LABELS = 50


@dataclass(frozen=True)
class Segments:
    """`episodes` are in sorted order, and `segment` says which of the `names` each belongs to."""

    names: list[str]
    episodes: Integers
    segment: Integers

    @classmethod
    def of(cls, pieces: Pieces, column: str, progress: bool) -> "Segments":
        found = one_pass("Finding the segments", partial(_first_values, column), pieces, progress)
        episodes, values = map(np.concatenate, zip(*found, strict=True))
        labels, segment = np.unique(values, return_inverse=True)
        is_text = values.dtype.kind == "U"
        if values.ndim > 1 or (is_text and len(labels) > _MOST_LABELS):
            raise InputError(
                f"The column {quoted(column)} has {len(labels):,} different values. Give "
                f"{option('by')} one with a single number in each row, or at most "
                f"{_MOST_LABELS} labels."
            )
        if is_text or len(labels) <= _MOST_NUMBERS:
            names = [str(x) if is_text else str(x).removesuffix(".0") for x in labels.tolist()]
        else:
            quartile = np.searchsorted(np.quantile(values, [0.25, 0.5, 0.75]), values)
            segment = np.unique(quartile, return_inverse=True)[1]
            parts = (values[segment == k] for k in range(segment.max() + 1))
            names = [f"{part.min():.8g} to {part.max():.8g}" for part in parts]
        return cls(names, np.sort(episodes), segment[np.argsort(episodes)])

    def masks(self, episodes: Integers) -> list[Flags]:
        segment = self.segment[self.episodes.searchsorted(episodes)]
        return [segment == k for k in range(len(self.names))]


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
