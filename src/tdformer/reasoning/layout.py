"""Where a chain's tokens stand, and what each may see. Nothing here knows the hidden subset."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from tdformer.support.checks import require, require_whole

Shape = Literal["tree", "serial"]

_MOST_INPUTS = 4096


@dataclass(frozen=True)
class Layout:
    d: int
    k: int
    shape: Shape

    def __post_init__(self) -> None:
        require_whole("d", self.d, least=2)
        require_whole("k", self.k, least=2)
        require("d", self.d, self.d <= _MOST_INPUTS, f"at most {_MOST_INPUTS:,} inputs")
        require("k", self.k, self.k <= self.d, f"at most d, which is {self.d}")
        require("shape", self.shape, self.shape in ("tree", "serial"), "'tree' or 'serial'")
        complete = self.shape == "serial" or self.k & (self.k - 1) == 0
        require("k", self.k, complete, "a power of two for a tree, or use shape='serial'")

    @property
    def tokens(self) -> int:
        return self.k - 1

    @cached_property
    def levels(self) -> list[slice]:
        """The tokens that are generated together, in order."""
        if self.shape == "serial":
            return [slice(j, j + 1) for j in range(self.tokens)]
        halvings = range(int(self.k).bit_length() - 1)
        return [slice(self.k - (self.k >> t), self.k - (self.k >> t + 1)) for t in halvings]

    def visible(self, masked: bool) -> Tensor:
        """(positions, tokens). With no mask, a token sees the inputs and every earlier level."""
        seen, before = torch.zeros(self.d + self.tokens, self.tokens, dtype=torch.bool), 0
        for level in self.levels:
            seen[before if masked else 0 : self.d + level.start, level] = True
            seen[: self.d, level] |= self.shape == "serial"
            before = self.d + level.start
        return seen
