"""Tianshou's replay buffers, in memory or as `save_hdf5` writes them. No pickled part is run."""

import pickletools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tdformer.logs.columns.table import Columns
from tdformer.logs.notes import Note

COUNTERS = ("maxsize", "last_index", "_size", "_offset", "_lengths", "_insertion_idx", "_index")


def ring_columns(
    place: str,
    counters: Mapping[str, Any],
    keys: Iterable[str],
    read: Callable[[str], NDArray[Any]],
) -> Columns:
    """A vector buffer is several rings side by side. Each is read from its oldest filled slot."""
    starts = np.atleast_1d(counters.get("_offset", 0))
    lengths = np.atleast_1d(counters["_lengths" if "_lengths" in counters else "_size"])
    last_added = np.atleast_1d(counters["last_index"]) - starts
    # `from_data` fills a plain buffer without moving `last_index`. The next slot is always right.
    next_slot = counters.get("_insertion_idx", counters.get("_index"))
    is_plain = "_lengths" not in counters and next_slot is not None
    newest = (np.asarray(next_slot) - 1) % np.maximum(lengths, 1) if is_plain else last_added
    if lengths.sum() > len(read("rew")):
        raise ValueError("it declares more steps than it has")
    rings = zip(starts, lengths, newest, strict=True)
    slots = np.concatenate([at + (last + 1 + np.arange(n)) % max(n, 1) for at, n, last in rings])
    ends = read("done")[slots].astype(bool) | np.isin(slots, starts + newest)
    homes = {_renamed(key): key for key in keys if not key.startswith(("info", "policy"))}

    def fetch(name: str) -> NDArray[Any]:
        return np.asarray(np.cumsum(ends) - ends if name == "episode" else read(homes[name])[slots])

    columns = Columns(place, ["episode", *homes], fetch)
    is_full = lengths == np.diff(starts, append=counters["maxsize"])
    if (is_full & (newest == last_added)).any():
        columns.notes.append(Note("wrapped_buffer"))
    if "act" in homes and read("act").dtype.kind == "f":
        columns.notes.append(Note("raw_actions"))
    return columns


def saved_counter(saved: bytes) -> int:
    """Read a counter of a buffer that was loaded and saved again, which is NumPy's int64, pickled.

    The pickle is only disassembled, for the number's eight bytes. Nothing in it is run.
    """
    operands = (operand for _, operand, _ in pickletools.genops(saved))
    (number,) = (x for x in operands if isinstance(x, bytes) and len(x) == 8)
    return int.from_bytes(number, "little", signed=True)


def _renamed(key: str) -> str:
    """The fields of a nested next state are found under `next_obs`."""
    return "next_obs" + key.removeprefix("obs_next") if key.startswith("obs_next/") else key
