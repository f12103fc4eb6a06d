"""ReAgent's rows, whose features are sparse maps from ids to numbers."""

from dataclasses import replace
from typing import Any

import numpy as np

from tdformer.logs.columns.libraries import LIBRARIES, library_of
from tdformer.logs.columns.table import Columns, canonical
from tdformer.logs.formats.episodic import in_order
from tdformer.logs.notes import Note

_NOW, _NEXT = "state_features", "next_state_features"


def with_dense_features(columns: Columns) -> Columns:
    """Turn sparse features into vectors.

    Features go in the order of their ids, and one that a row lacks is 0, as in ReAgent.
    """
    if library_of(map(canonical, columns.names)) is not LIBRARIES["ReAgent"]:
        return columns
    fields = {part: columns.fields_of(part) for part in (_NOW, _NEXT)}
    ids = {name[len(part) :] for part, names in fields.items() for name in names}
    homes = {name: part for part in fields if fields[part] for name in (part + x for x in ids)}

    def fetch(name: str) -> Any:
        if name not in homes:
            return columns.fetch(name)
        own = fields[homes[name]]
        # A row with no features at all has no state, as after a termination.
        empty = np.column_stack([columns.empty_cells(x) for x in own]).all(axis=1)
        if name not in own:
            return np.where(empty, np.nan, 0)
        cells, absent = columns.array(name), (columns.empty_cells(name).T & ~empty).T
        return np.where(absent, 0, cells) if cells.dtype.kind == "f" else cells

    others = [name for name in columns.names if not any(name in x for x in fields.values())]
    dense = replace(columns, names=[*others, *in_order(homes)], fetch=fetch)
    dense.notes.append(Note("sparse_features"))
    return dense
