"""Hashes that agree on every machine, for samples that do not depend on how work is split."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]

_SKETCH = 4096


def scramble(numbers: NDArray[Any], salt: int = 0) -> Hashes:
    """SplitMix64, of whole numbers."""
    x = numbers.astype(np.uint64) + np.uint64((salt + 1) * 0x9E3779B97F4A7C15 % 2**64)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(x ^ (x >> np.uint64(31)))


def hash_rows(array: NDArray[Any]) -> Hashes:
    """Of numbers or text, (n,) or (n, k). The number 1 is the same in any type."""
    if array.dtype.kind == "U":
        # Padding is zeros, which add nothing, so the array's width does not matter.
        words = np.ascontiguousarray(array).view(np.uint32).astype(np.uint64)
    else:
        words = (array.astype(np.float64) + 0.0).view(np.uint64)
        if array.dtype.kind in "iu":
            words = np.where(np.abs(array) > np.int64(2**53), array.astype(np.uint64), words)
        words ^= words >> np.uint64(29)
    words = words.reshape(len(array), words.size // max(len(array), 1))
    return scramble(words @ (scramble(np.arange(words.shape[1])) | np.uint64(1)))


def distinct_hashes(hashes: Hashes) -> Hashes:
    """Return each once, in order. Sorting is many times quicker than `np.unique`'s hash table."""
    ordered = np.sort(hashes)
    return np.concatenate([ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]])


def remainder(hashes: Hashes, modulus: int) -> NDArray[np.int64]:
    return (hashes % np.uint64(modulus)).astype(np.int64)


def below(hashes: Hashes, share: float) -> NDArray[np.bool_]:
    """True for that share of all hashes."""
    return hashes <= np.uint64(min(int(share * 2**64), 2**64 - 1))


@dataclass(frozen=True)
class Sketch:
    """The lowest of a set's distinct hashes. It counts the set exactly, or to 2% if it is large."""

    lowest: Hashes = field(default_factory=lambda: np.empty(0, np.uint64))

    def including(self, hashes: Hashes) -> "Sketch":
        both = np.concatenate([self.lowest, hashes[hashes <= self._limit]])
        return Sketch(distinct_hashes(both)[:_SKETCH])

    def __add__(self, other: "Sketch") -> "Sketch":
        return self.including(other.lowest)

    def __len__(self) -> int:
        return round(len(self.lowest) * 2**64 / (int(self._limit) + 1))

    @property
    def error(self) -> float:
        """What its length is off by at most, at four standard errors."""
        return 4 * len(self) / _SKETCH**0.5 if len(self.lowest) == _SKETCH else 0.0

    def share_also_in(self, other: "Sketch") -> float:
        comparable = self.lowest[self.lowest <= other._limit]
        return float(np.isin(comparable, other.lowest).mean()) if len(comparable) else 0.0

    @property
    def _limit(self) -> np.uint64:
        return np.uint64(self.lowest[-1] if len(self.lowest) == _SKETCH else 2**64 - 1)
