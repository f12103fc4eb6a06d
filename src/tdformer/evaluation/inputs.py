"""The log and the start states, as every entry point takes them."""

from collections.abc import Sequence
from typing import Any

import torch

from tdformer._messages import InputError, option
from tdformer.evaluation.answer import Starts
from tdformer.evaluation.settings import Settings
from tdformer.logs.history import with_history
from tdformer.logs.loading import load_for
from tdformer.logs.trajectories import Trajectories


def as_log(
    log: Any, settings: Settings, keep: Sequence[str] = (), by: str | None = None
) -> Trajectories:
    return with_history(
        log if isinstance(log, Trajectories) else load_for(log, keep, by), settings.history
    )


def as_starts(start_states: Any, log: Trajectories) -> Starts:
    if start_states is None:
        return Starts()
    states = torch.from_numpy(log._schema.read_first(start_states))
    if not len(states):
        raise InputError(f"{option('start_states')} is empty. Give at least one state.")
    return Starts(states)


def never_ends(log: Trajectories, settings: Settings) -> bool:
    return settings.gamma == 1 and settings.horizon is None and not log.terminated.any()
