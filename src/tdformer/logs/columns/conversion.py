"""Turn a column of any library into a NumPy array of numbers, booleans or text."""

import math
import re
from contextlib import suppress
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

_VECTOR = r"(?s)^((array|tensor)\()?\[.*\](,? *\w+=[^\]]*)?\)?$"
_MOST_TEXT = 2**30
# A grid of codes is smaller than a state may be, and narrow or far darker than a picture.
_MOST_CELLS, _LEAST_SIDE, _MOST_CODES = 4096, 32, 63
_COARSE_SPANS = ("m8[W]", "m8[D]", "m8[h]", "m8[m]")  # Arrow has no such units
PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
SECONDS = "seconds"  # in place of a date's unit, for spans of time that were put in seconds


class NoValuesError(TypeError):
    """The cells are no numbers, labels or vectors. Its text says what they are."""


def is_image(frame: tuple[int, ...], first: NDArray[Any]) -> bool:
    """Tell whether cells of that shape are pictures, to judge by the `first` one."""
    is_wide = sum(side >= _LEAST_SIDE for side in frame) > 1
    is_grid = is_wide and first.dtype.kind != "f" and first.max(initial=0) <= _MOST_CODES
    return (is_wide and not is_grid) or (math.prod(frame) > _MOST_CELLS and len(frame) > 1)


def as_array(data: Any) -> NDArray[Any]:
    if isinstance(data, pa.ChunkedArray):
        data = data.combine_chunks()
    if isinstance(data, pa.Array):
        return _from_arrow(data)
    if hasattr(data, "detach"):  # a torch tensor
        data = data.detach().cpu()
        data = (data.float() if "bfloat" in str(data.dtype) else data).numpy()
    if np.ma.is_masked(data):
        raise ValueError("it has masked cells")
    array = np.asarray(data)
    if array.dtype.kind in "biuf" or array.ndim == 0:
        return array
    if array.dtype.kind not in "OSUTMm":
        raise TypeError(f"its type is {array.dtype}")
    cells = _from_arrow(as_arrow(array.ravel()))
    return cells.reshape(array.shape + cells.shape[1:])


def date_unit(data: Any) -> str | None:
    """Return NumPy's name for the unit in which `as_array` counts a column's dates, if any."""
    if pa.types.is_date(kind := _time_type(data)):
        return "D" if kind == pa.date32() else "ms"
    return kind.unit if pa.types.is_timestamp(kind) else None


def span_unit(data: Any) -> str | None:
    """Return NumPy's name for the unit of the column's spans of time, if it has any."""
    return kind.unit if pa.types.is_duration(kind := _time_type(data)) else None


def _time_type(data: Any) -> Any:
    if isinstance(data, pa.Array | pa.ChunkedArray):
        return data.type
    is_array = isinstance(data, np.ndarray | list) or hasattr(data, "iloc")
    first = np.asarray(data[:1] if is_array else []).ravel()
    return as_arrow(first).type if first.dtype.kind in "OMm" else pa.null()


def as_date(count: float, unit: str) -> str:
    """Write a count as a date, with no more of the time of day than it has."""
    moment = np.array(int(count), f"datetime64[{unit}]")
    return str(np.datetime_as_string(moment, unit="auto")).replace("T", " ")


def as_arrow(cells: Any) -> Any:
    """Turn cells into an Arrow array.

    Python's UUIDs and longest integers, which Arrow may not take, become text.
    """
    if isinstance(cells, np.ndarray) and cells.dtype.str[1:] in _COARSE_SPANS:
        cells = cells.astype("m8[s]")
    try:
        return pa.array(cells, from_pandas=True)
    except (OverflowError, pa.ArrowInvalid, pa.ArrowTypeError):
        if not all(isinstance(cell, int | UUID | None) for cell in cells):
            refuse_objects(cells)
            raise
    return pa.array([None if cell is None else str(cell) for cell in cells])


def refuse_objects(cells: Any) -> None:
    if any(map(_is_object, cells)):
        raise NoValuesError("objects")


def _is_object(cell: Any) -> bool:
    if isinstance(cell, list | tuple):
        return any(map(_is_object, cell))
    return not (cell is None or np.isscalar(cell) or hasattr(cell, "shape"))


def _from_arrow(array: pa.Array) -> NDArray[Any]:
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        return _from_arrow(array.storage)
    if pa.types.is_map(kind):
        return _from_map(array)
    if pa.types.is_struct(kind):
        raise NoValuesError("objects")
    if pa.types.is_dictionary(kind):
        labels = array.dictionary
        # Polars holds its labels as string views, from which Arrow cannot take.
        if pa.types.is_string_view(labels.type):
            labels = labels.cast(pa.large_string())
        cells = _from_arrow(labels)
        _check_size(len(array) * cells[:1].nbytes)
        return _from_arrow(labels.take(array.indices))
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return _from_vectors(array)
    if pa.types.is_time(kind):  # as text, it is still known as a time of day
        return _from_text(array.cast(pa.large_string()).fill_null(""))
    if pa.types.is_temporal(kind):
        array = array.view(pa.int64() if kind.bit_width == 64 else pa.int32())
    elif _floats_would_merge(array):
        return _from_text(array.cast(pa.large_string()).fill_null(""))
    elif pa.types.is_decimal(kind) or pa.types.is_null(kind):
        array = array.cast(pa.float64())
    elif pa.types.is_boolean(kind) and array.null_count:
        array = array.cast(pa.int8())
    elif not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)):
        return _from_text(pc.utf8_trim_whitespace(_as_text(array)).fill_null(""))
    return np.asarray(array.to_numpy(zero_copy_only=False))


def nanoseconds(cells: list[str]) -> NDArray[Any] | None:
    """Return the nanoseconds since 1970 of ISO times that are too fine for a float."""
    if not re.search(r":\d\d\.\d{6}", " ".join(cells[:100])):
        return None
    for zone in (None, "UTC"):
        with suppress(pa.ArrowInvalid):
            return _from_arrow(pa.array(cells).cast(pa.timestamp("ns", zone)))
    return None


def iso_seconds(cells: list[str]) -> NDArray[Any] | None:
    """Return the seconds since 1970 if all cells are ISO dates, which Arrow reads quickly."""
    for zone in (None, "UTC"):
        with suppress(pa.ArrowInvalid):
            micro = _from_arrow(pa.array(cells, pa.string()).cast(pa.timestamp("us", zone)))
            return np.asarray(micro / PER_SECOND["us"])
    return None


def _floats_would_merge(array: pa.Array) -> bool:
    """Tell whether these are long whole numbers that NumPy can only hold as floats."""
    is_whole = pa.types.is_decimal(array.type) and array.type.scale == 0
    if not (is_whole or (pa.types.is_integer(array.type) and array.null_count)):
        return False
    return any(abs(bound or 0) > 2**53 for bound in pc.min_max(array).as_py().values())


def _as_text(array: pa.Array) -> pa.Array:
    """Turn cells into text. Bytes that are no text, such as a UUID's, become hexadecimal."""
    if "binary" in str(array.type):
        return pa.array([_spelled(cell or b"") for cell in array.to_pylist()], pa.large_string())
    return array.cast(pa.large_string())


def _spelled(cell: bytes) -> str:
    with suppress(UnicodeDecodeError):
        if (text := cell.decode()).isprintable():
            return text
    return cell.hex()


def _from_map(array: pa.Array) -> NDArray[Any]:
    """Return a vector in the order of the keys, or the key if each row has a single one."""
    rows = [dict(pairs or ()) for pairs in array.to_pylist()]
    keys = sorted({key for row in rows for key in row})
    if all(str(key).isdecimal() for key in keys):
        keys.sort(key=int)
    if len(keys) > 1 and all(len(row) == 1 for row in rows):
        only = np.array([next(iter(row)) for row in rows])
        return only.astype(np.int64) if all(str(key).isdecimal() for key in keys) else only
    _check_size(8 * len(rows) * len(keys), array.nbytes)
    return np.array([[row.get(key, np.nan) for key in keys] for row in rows], dtype=np.float64)


def _from_text(text: pa.Array) -> NDArray[Any]:
    """Return vectors if the cells spell them: [0.1, 0.2], or as NumPy and torch print them."""
    filled = pc.not_equal(text, "")
    bracketed = pc.match_substring_regex(text.filter(filled), _VECTOR)
    if len(bracketed) and pc.all(bracketed).as_py():
        if pc.any(pc.match_substring(text, "...")).as_py():
            raise ValueError("NumPy shortened its vectors with '...'; write them with tolist()")
        inner = pc.replace_substring_regex(text, r"^[^\[]+|[^\]]+$|np\.\w+|[\[\](),;]", " ")
        parts = pc.utf8_split_whitespace(pc.utf8_trim_whitespace(inner))
        with suppress(pa.ArrowInvalid):  # then they are labels
            parts = pc.if_else(filled, parts, None)
            whole = not pc.any(pc.match_substring_regex(inner, r"[^\d\s-]")).as_py()
            return _from_vectors(parts.cast(pa.large_list(pa.int64() if whole else pa.float64())))
    _check_size(4 * len(text) * (pc.max(pc.utf8_length(text)).as_py() or 0), text.nbytes)
    return np.array(text.to_pylist(), dtype=str)


def _check_size(size: int, stored: int = 0) -> None:
    """Refuse text that is too large, since NumPy gives every cell the room of the longest."""
    if size > _MOST_TEXT + 16 * stored:
        raise ValueError("a few of its cells are far longer than the rest")


def _from_vectors(array: pa.Array) -> NDArray[Any]:
    """Turn vectors into a matrix. A missing one becomes a row of NaN."""
    present = np.flatnonzero(array.is_valid().to_numpy(zero_copy_only=False))
    if not len(present):
        return np.full(len(array), np.nan)
    lengths, inner = pc.list_value_length(array.drop_null()).to_numpy(), array.type.value_type
    if pa.types.is_struct(inner):
        raise NoValuesError("lists of objects")
    if np.ptp(lengths) and "string" in str(inner):
        raise NoValuesError("lists of text")
    if (odd := np.flatnonzero(lengths != lengths[0])).size:
        raise ValueError(
            f"its first row has {lengths[0]} values, and the row at index {present[odd[0]]} has "
            f"{lengths[odd[0]]}"
        )
    cells = _from_arrow(array.flatten())
    if len(present) == len(array):
        return cells.reshape(len(array), lengths[0], *cells.shape[1:])
    cells = cells.reshape(len(present), cells.size // len(present))
    _check_size(len(array) * cells.shape[1] * 8, cells.nbytes)
    rows = np.full((len(array), cells.shape[1]), np.nan)
    rows[present] = cells
    return rows
