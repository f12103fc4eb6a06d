"""Whether the log covers another policy's actions, and a coarse value for where it does not."""

import math
from functools import cached_property

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from tdformer.evaluation.checks.support import Scale
from tdformer.evaluation.core.actions import ActionSpace, Decisions
from tdformer.evaluation.core.log import Log
from tdformer.evaluation.core.neighbours import nearest


class Coverage:
    """What the log did in states like a given one. `place` puts raw states in the kernel's metric.

    Attributes:
        landmarks: tokens of the log's pool, in random order.
        keys, taken: their places and their actions.
        probes: the first few of them, at which coverage is measured.
    """

    def __init__(self, log: Log, actions: ActionSpace, landmarks: Tensor, place: Scale) -> None:
        self._log, self._actions, self._place, pool = log, actions, place, log.pool
        self.landmarks, self.probes = landmarks, landmarks[: log.tuning.coverage_probes]
        self.keys, self.taken = place(pool.states[landmarks]), pool.actions[landmarks]
        self._next = (landmarks + 1) % len(pool)
        self._after_probes = self._near(pool.states[self._next[: len(self.probes)]])
        self._own = self._near(pool.states[landmarks[: log.tuning.spacing_probes]])

    def uncovered(self, policy: Decisions, weights: Tensor, cancelling: float) -> float:
        """The larger of two measures, both from the adjoint's weights on transitions.

        One is the weight on steps after which the policy acts unlike the log. The other is how far
        weights cancel: true ones are positive, so large ones of both signs mean extrapolation.

        Args:
            policy: at the pool's tokens.
            weights: of the probes.
            cancelling: Σ weight / Σ |weight|, over the whole log.
        """
        tuning, following = self._log.tuning, policy[self._next[: len(self.probes)]]
        nearby, own = self.taken[self._after_probes], self.taken[self._own]
        weights = weights.abs() * self._log.pool.discounts[self.probes]
        by_action = (
            weights @ self._actions.uncovered(following, nearby, own, tuning) / weights.sum()
        )
        shares = torch.tensor([by_action, 1 - tuning.tolerated_cancelling * cancelling])
        return float(shares.nan_to_num(0).max().clamp(0, 1))

    def stitched_value(self, policy: Decisions, starts: Tensor, first: Decisions) -> float:
        """From following the logged transitions whose actions are most like the policy's.

        It only averages real rewards, so it is biased by smoothing but never extrapolates. NaN if
        it does not settle. `first` is what the policy does at the `starts`.
        """
        pool, tuning, horizon = self._log.pool, self._log.tuning, self._log.settings.stages
        onward = self._followed(self._after_landmarks, policy[self._next])
        paid, gammas = (x[self.landmarks].numpy() for x in (pool.rewards, pool.discounts))
        values, tolerance = np.zeros_like(paid), tuning.stitched_error * np.abs(paid).max()
        for step in range(1, (horizon or tuning.stitched_steps) + 1):
            values, before = paid + gammas * (onward @ values), values
            if step == horizon or (not horizon and np.abs(values - before).max() <= tolerance):
                return float(np.mean(self._followed(self._near(starts), first) @ values))
        return math.nan

    @cached_property
    def _after_landmarks(self) -> Tensor:
        return self._near(self._log.pool.states[self._next])

    def _near(self, states: Tensor) -> Tensor:
        return nearest(self._place(states), self.keys, self._log.tuning.neighbours)

    def _followed(self, near: Tensor, policy: Decisions) -> csr_array:
        """The chance of going on along each landmark, from states with those neighbours."""
        chances = self._actions.likeness(policy, self.taken[near], self._log.tuning)
        rows, columns = chances.nonzero().T
        shares = (chances / chances.sum(dim=1, keepdim=True))[rows, columns]
        cells = (rows.numpy(), near[rows, columns].numpy())
        return csr_array((shares.numpy(), cells), (len(near), len(self.taken)))
