"""The agent's experience, as the world model's search for lags and its closed form read a log."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tdformer.control.agent.experience import Experience
from tdformer.control.agent.learner import MOST_ROWS
from tdformer.control.agent.spaces import Column, as_points
from tdformer.logs.columns.states import StateField, StateSchema
from tdformer.transitions.actions import ContinuousActions
from tdformer.transitions.scaling import Scaler
from tdformer.world.learned.material import Material, Spaces
from tdformer.world.steps import Steps

_FOLDS = 5
_BLOCKS_PER_FOLD = 4  # of steps in a row, so that each fold has early steps and late ones


def latest_material(experience: Experience) -> Material:
    """Return the latest steps. Each one's `row` is its place in the experience.

    Discrete actions are made one-hot. No step terminates, since moves are all that is asked.
    """
    rows = _moving_rows(experience)
    taken = experience.fields(experience.table[rows])
    states = torch.from_numpy(taken.observations)
    terminated = torch.from_numpy(taken.terminated > 0)
    actions = as_points(experience.actions.columns, torch.from_numpy(taken.actions))
    follows = (np.diff(rows, prepend=-2) == 1) & (experience.steps_before[rows] > 0)
    blocks = torch.arange(len(rows)) * _FOLDS * _BLOCKS_PER_FOLD // len(rows)
    steps = Steps(
        states=states,
        actions=actions,
        amounts=torch.from_numpy(taken.rewards)[:, None],
        next_states=states.where(terminated[:, None], torch.from_numpy(taken.next_observations)),
        terminated=torch.zeros_like(terminated),
        durations=states.new_ones(len(rows)),
        follows=torch.from_numpy(follows),
        fold=blocks % _FOLDS,
        row=torch.from_numpy(rows),
    )
    spaces = Spaces(
        schema=StateSchema(tuple(map(_as_field, experience.columns))),
        scaler=Scaler.standardising(states),
        actions=_standardising(actions),
        has_ids=False,
        folds=_FOLDS,
        formulas=(None,),
    )
    return Material(steps, spaces)


def _moving_rows(experience: Experience) -> NDArray[np.int64]:
    """Leave out the steps that terminate. If those are most, they count as standing still."""
    rows = np.arange(len(experience))[-MOST_ROWS:]
    goes_on = experience.fields(experience.table[rows]).terminated == 0
    return rows[goes_on] if goes_on.mean() >= 0.5 else rows


def _as_field(column: Column) -> StateField:
    labels = tuple(map(str, range(column.labels)))
    return StateField(column.name, width=1, categories=labels or None)


def _standardising(actions: Tensor) -> ContinuousActions:
    """Return an action space that only standardises. The model needs no kernel on actions."""
    scaler = Scaler.standardising(actions)
    spread = scaler.spread * actions.shape[1] ** 0.5
    return ContinuousActions(scaler.mean, spread, landmarks=actions[:0], whitening=actions[:0])
