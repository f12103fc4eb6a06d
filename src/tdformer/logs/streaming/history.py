"""States that hold more than was loaded: further labels, the last observations, or clocks."""

from dataclasses import replace

import numpy as np

from tdformer.logs.columns.states import StateField, StateSchema, as_labels
from tdformer.logs.episodes.boundaries import positions
from tdformer.logs.streaming.piece import Piece
from tdformer.logs.trajectories import Trajectories


def with_labels(log: Trajectories, added: tuple[StateField, ...]) -> Trajectories:
    """Add spare text columns to the state. After an episode's last row they stay as they are."""
    if not added:
        return log
    codes = np.column_stack(
        [np.searchsorted(x.categories or (), as_labels(log._spare[x.name])) for x in added]
    )
    last = (log.terminated | log.truncated)[:, None]
    later = np.where(last, codes, np.roll(codes, -1, axis=0)) + 0 * log.next_observations[:, :1]
    return replace(
        log,
        observations=np.hstack([log.observations, codes]),
        next_observations=np.hstack([log.next_observations, later]),
        _schema=replace(log._schema, fields=log._schema.fields + added),
    )


def with_history(log: Trajectories, steps: int) -> Trajectories:
    """An episode's first observation stands in for those before it."""
    if steps == 1:
        return log
    schema = replace(log._schema, history=steps)
    back = np.minimum(np.arange(steps)[::-1], positions(log.terminated | log.truncated)[:, None])
    frames = log.observations[np.arange(len(log))[:, None] - back]
    later = np.concatenate([frames[:, 1:], log.next_observations[:, None]], axis=1)
    return replace(
        log,
        observations=schema.stack(frames),
        next_observations=schema.stack(later),
        _schema=schema,
    )


def with_clocks(schema: StateSchema, piece: Piece) -> Piece:
    """The `schema` is the piece's own, but for its clocks."""
    states = schema.with_clocks(piece.states, piece.step)
    later = schema.ticked(states[:, piece.states.shape[1] :], piece.next_states)
    return replace(
        piece, states=states, next_states=np.hstack([piece.next_states, later]), schema=schema
    )
