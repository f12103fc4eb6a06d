"""Cells of the state that look like a typing error, or a code for a missing value."""

import numpy as np

from tdformer.logs.columns import Floats, Integers
from tdformer.logs.columns.states import StateSchema
from tdformer.logs.columns.table import Columns
from tdformer.logs.notes import Note
from tdformer.support.messages import quoted

_SAMPLED_ROWS = 1000
_FEWEST_VALUES = 3
_FAR = 10  # times the range of a column's usual values
_MOST_NOTES = 3


def far_cells(columns: Columns, schema: StateSchema, states: Floats, order: Integers) -> list[Note]:
    """Return notes on the cells that lie far from their column's others.

    `states` are in that `order`. Each value counts once, so a frequent code is found too.
    """
    sample, notes = states[:: len(states) // _SAMPLED_ROWS + 1], list[Note]()
    ends = np.stack([states.min(axis=0), states.max(axis=0)])
    for i, (name, labels) in enumerate(zip(schema.names, schema.category_counts, strict=True)):
        if labels or len(values := np.unique(sample[:, i])) <= _FEWEST_VALUES:
            continue
        spared = len(values) // 100 + 1
        low, high = values[spared], values[-1 - spared]
        middle, reach = (low + high) / 2, (_FAR + 0.5) * (high - low)
        if np.abs(ends[:, i] - middle).max() > reach and len(notes) < _MOST_NOTES:
            beyond = np.abs(states[:, i] - middle)
            worst = int(beyond.argmax())
            example = f"{states[worst, i]:.6g} in {columns.row(order[worst])}"
            notes.append(
                Note("far_cells", (quoted(name),), int((beyond > reach).sum()), 0, example)
            )
    return notes
