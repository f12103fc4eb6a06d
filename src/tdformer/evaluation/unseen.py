"""The warning for states that a critic is asked about, and that the log does not have."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from tdformer.evaluation.scaling import Scaler
from tdformer.logs.states import UNKNOWN_CATEGORY

_held_back: ContextVar[list[tuple[Tensor, str]] | None] = ContextVar("held_back", default=None)


def warn_of_new_labels(scaler: Scaler, states: Tensor) -> None:
    labels = states[:, scaler.column[scaler.label >= 0].unique()]
    warn_of_unseen((labels == UNKNOWN_CATEGORY).any(dim=1), "are valued without that label")


def warn_of_unseen(unseen: Tensor, outcome: str) -> None:
    if (blocks := _held_back.get()) is not None:
        blocks.append((unseen, outcome))
    elif unseen.any():
        warnings.warn(
            f"{int(unseen.sum()):,} of {len(unseen):,} states (the first at index "
            f"{int(unseen.nonzero()[0])}) do not occur in the log, and {outcome}.",
            stacklevel=5,
        )


@contextmanager
def one_warning() -> Iterator[None]:
    """For a critic that is called on one block of states after another."""
    blocks: list[tuple[Tensor, str]] = []
    token = _held_back.set(blocks)
    try:
        yield
    finally:
        _held_back.reset(token)
    if blocks:
        warn_of_unseen(torch.cat([unseen for unseen, _ in blocks]), blocks[0][1])
