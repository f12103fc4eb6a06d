"""Two ways to write a policy's value as observed rewards plus the values of some states."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tdformer.evaluation.context import Context, Layout
from tdformer.logs.episodes import positions
from tdformer.logs.trajectories import Trajectories


@dataclass(frozen=True)
class Anchors:
    """The value is the mean over e of earned[e] + weight[e] · V(state[e]) at stage[e]."""

    earned: Tensor
    weight: Tensor
    stage: Tensor
    states: Tensor
    token: Tensor | None = None  # where the states are in the context, if they are

    def among(self, mask: Tensor | None) -> "Anchors":
        if mask is None:
            return self
        token = None if self.token is None else self.token[mask]
        return Anchors(
            self.earned[mask], self.weight[mask], self.stage[mask], self.states[mask], token
        )


def given_starts(states: Tensor, horizon: int | None, token: Tensor | None = None) -> Anchors:
    ones = torch.ones(len(states), dtype=torch.float64)
    return Anchors(0 * ones, ones, torch.full((len(states),), (horizon or 1) - 1), states, token)


def episode_starts(
    log: Trajectories, context: Context, layout: Layout, horizon: int | None
) -> Anchors:
    """Nothing observed: the value of each episode's first state."""
    token = layout.token[torch.from_numpy(positions(log.terminated | log.truncated) == 0)]
    return given_starts(context.states[token], horizon, token)


def episode_tails(
    log: Trajectories, context: Context, layout: Layout, gamma: float, horizon: int | None
) -> Anchors:
    """Everything observed: each episode's return, and the value of where it was cut off."""
    last = log.terminated | log.truncated
    lengths, terminated, known = (
        positions(last)[last] + 1,
        log.terminated[last],
        log._has_outcome[last],
    )
    complete = terminated | (lengths >= (horizon or np.inf))
    # Without its next state, a last row is itself the state to go on from.
    drops_last_row = ~complete & ~known
    steps = lengths - drops_last_row
    earned = logged_returns(log, gamma, horizon) - drops_last_row * gamma**steps * log.rewards[last]
    token = layout.token[torch.from_numpy(last)] + torch.from_numpy(known & ~terminated)
    stage = np.zeros_like(steps) if horizon is None else (horizon - 1 - steps).clip(min=0)
    return Anchors(
        torch.from_numpy(earned),
        torch.from_numpy(~complete * gamma**steps),
        torch.from_numpy(stage),
        context.states[token],
        token,
    )


def logged_returns(log: Trajectories, gamma: float, horizon: int | None) -> np.ndarray:
    """Each episode's discounted return, with nothing added where it was cut off."""
    step = positions(log.terminated | log.truncated)
    terms = log.rewards * gamma**step * (step < (horizon or np.inf))
    return np.add.reduceat(terms, np.flatnonzero(step == 0))
