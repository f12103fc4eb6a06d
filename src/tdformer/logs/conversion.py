"""Turn a column of any library into a NumPy array of numbers, booleans or text."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray


def as_array(data: Any) -> NDArray[Any]:
    if isinstance(data, pa.ChunkedArray):
        data = data.combine_chunks()
    if isinstance(data, pa.Array):
        return _from_arrow(data)
    if hasattr(data, "detach"):  # a torch tensor
        data = data.detach().cpu().numpy()
    if np.ma.is_masked(data):
        raise ValueError("it has masked cells")
    array = np.asarray(data)
    if array.dtype.kind in "biuf" or array.ndim == 0:
        return array
    if array.dtype.kind not in "OSUTMm":
        raise TypeError(f"its type is {array.dtype}")
    cells = _from_arrow(pa.array(array.ravel(), from_pandas=True))
    return cells.reshape(array.shape + cells.shape[1:])


def _from_arrow(array: pa.Array) -> NDArray[Any]:
    kind = array.type
    if pa.types.is_dictionary(kind):
        labels = array.dictionary
        # Polars holds its labels as string views, from which Arrow cannot take.
        if pa.types.is_string_view(labels.type):
            labels = labels.cast(pa.large_string())
        return _from_arrow(labels.take(array.indices))
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return _from_vectors(array)
    if pa.types.is_temporal(kind):
        array = array.view(pa.int64() if kind.bit_width == 64 else pa.int32())
    elif pa.types.is_decimal(kind) or pa.types.is_null(kind):
        array = array.cast(pa.float64())
    elif pa.types.is_boolean(kind) and array.null_count:
        array = array.cast(pa.int8())
    elif not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)):
        array = pc.utf8_trim_whitespace(array.cast(pa.large_string())).fill_null("")
        return np.array(array.to_pylist(), dtype=str)
    return np.asarray(array.to_numpy(zero_copy_only=False))


def _from_vectors(array: pa.Array) -> NDArray[Any]:
    """A missing vector becomes a row of NaN."""
    present = np.flatnonzero(array.is_valid().to_numpy(zero_copy_only=False))
    if not len(present):
        return np.full(len(array), np.nan)
    lengths = pc.list_value_length(array.drop_null()).to_numpy()
    if (odd := np.flatnonzero(lengths != lengths[0])).size:
        raise ValueError(
            f"its first row has {lengths[0]} values, and the row at index {present[odd[0]]} has "
            f"{lengths[odd[0]]}"
        )
    cells = _from_arrow(array.flatten())
    cells = cells.reshape(len(present), cells.size // len(present))
    if len(present) == len(array):
        return cells
    rows = np.full((len(array), cells.shape[1]), np.nan)
    rows[present] = cells
    return rows
