"""Split a log's episodes by the value of a column in their first rows."""

import numpy as np
import torch
from torch import Tensor

from tdformer._messages import InputError, listed, option, quoted
from tdformer.logs.episodes import positions
from tdformer.logs.trajectories import Trajectories

_MOST_NUMBERS, _MOST_LABELS = 12, 50


def segments_of(log: Trajectories, column: str) -> dict[str, Tensor]:
    """A mask over the episodes for each segment."""
    first = positions(log.terminated | log.truncated) == 0
    if column in log.columns:
        values = log.columns[column][first]
    elif column in log.state_names:
        values = np.array(
            log._schema.as_logged(log.observations[first])[
                :, log.state_names.index(column)
            ].tolist()
        )
    else:
        raise InputError(
            f"{quoted(column)} is neither a state column ({listed(log.state_names)}) nor one that "
            f"the log keeps. Load the log with keep=[{quoted(column)}]."
        )
    distinct = np.unique(values)
    if values.ndim > 1 or (values.dtype.kind == "U" and len(distinct) > _MOST_LABELS):
        raise InputError(
            f"The column {quoted(column)} has {len(distinct):,} different values. Give "
            f"{option('by')} one with a single number in each row, or at most {_MOST_LABELS} "
            "labels."
        )
    if values.dtype.kind == "U" or len(distinct) <= _MOST_NUMBERS:
        return {
            str(x).removesuffix(".0") if isinstance(x, float) else str(x): torch.from_numpy(
                values == x
            )
            for x in distinct.tolist()
        }
    quartile = np.searchsorted(np.quantile(values, [0.25, 0.5, 0.75]), values)
    masks = [quartile == q for q in np.unique(quartile)]
    return {f"{values[m].min():.8g} to {values[m].max():.8g}": torch.from_numpy(m) for m in masks}
