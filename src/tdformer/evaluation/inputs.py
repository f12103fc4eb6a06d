"""The log and the start states, as every entry point takes them."""

from collections.abc import Sequence
from typing import Any

import torch

from tdformer._messages import InputError, option
from tdformer.evaluation.answer import Starts
from tdformer.evaluation.census import Census
from tdformer.evaluation.settings import Settings
from tdformer.logs.history import with_history
from tdformer.logs.loading import as_scan, load_for
from tdformer.logs.states import StateSchema
from tdformer.logs.streaming.opening import open_pieces
from tdformer.logs.streaming.pieces import MemoryPieces, Pieces
from tdformer.logs.trajectories import Trajectories

# Up to this many rows, a log is fitted at once, and its kernel is chosen on all of it.
ONE_PIECE = 50_000


def as_pieces(log: Any, settings: Settings) -> Pieces:
    if isinstance(log, Trajectories):
        return MemoryPieces(log, settings.history)
    return open_pieces(as_scan(log), settings.history, ONE_PIECE, settings.progress)


def as_log(
    log: Any, settings: Settings, keep: Sequence[str] = (), by: str | None = None
) -> Trajectories:
    return with_history(
        log if isinstance(log, Trajectories) else load_for(log, keep, by), settings.history
    )


def as_starts(start_states: Any, schema: StateSchema) -> Starts:
    if start_states is None:
        return Starts()
    states = torch.from_numpy(schema.read_first(start_states))
    if not len(states):
        raise InputError(f"{option('start_states')} is empty. Give at least one state.")
    return Starts(states)


def never_ends(log: Trajectories, settings: Settings) -> bool:
    return Census.of(log, settings).never_ends(settings)
