"""The dither is the noise that the agent adds to its actions, so that their effect shows."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from tdformer.control.agent.experience import Experience
from tdformer.control.agent.guard import Band, Baseline
from tdformer.control.agent.learner import LEAST_STEPS
from tdformer.world.learned.exogenous import copies_action

# Of an action's range. The second holds where the baseline adds changes up, or may do so.
_LARGEST_REACH = 0.05
_SMALL_REACH = 0.015
_PROBING_STEPS = 150  # show whether it does

# These are standard deviations, in units of the reach.
_LARGEST = 0.4
_LEAST = 0.2
_STEPS_AT_LARGEST = 900  # it then falls with the root of the steps

_HELD_STEPS = 8  # half of the variance is held that long, since a slow plant hardly feels the rest


class Dither:
    """It is 0 for the first steps, and grows gradually. However wide the band, it stays small."""

    def __init__(self, experience: Experience, baseline: Baseline, band: Band, seed: int) -> None:
        self._experience = experience
        self._baseline = baseline
        self._band = band
        self._seed = seed

    @property
    def reach(self) -> Tensor:
        """Return the unit of the changes that are tried, really or in the model, (k,)."""
        low, high = self._experience.actions.bounds
        shares = torch.full_like(low, _SMALL_REACH)
        if len(self._experience) >= _PROBING_STEPS:
            shares[~self._adds_up] = _LARGEST_REACH
        return self._band.deviation.minimum(shares * (high - low))

    def drawn(self, count: int, rng: np.random.Generator) -> Tensor:
        """Return that for the next step, (count, k)."""
        steps, reach = len(self._experience), self.reach
        rise = np.interp(steps, [LEAST_STEPS, _PROBING_STEPS], [0, 1])
        size = np.clip(_LARGEST * (_STEPS_AT_LARGEST / max(steps, 1)) ** 0.5, _LEAST, _LARGEST)
        held_rng = np.random.default_rng([self._seed, steps // _HELD_STEPS, 1])
        held, fresh = (x.standard_normal((count, len(reach))) for x in (held_rng, rng))
        return reach * torch.from_numpy(rise * size * (held + fresh) / 2**0.5)

    @cached_property
    def _adds_up(self) -> Tensor:
        """Flag the columns in which the baseline goes on from the last action, (k,).

        A controller in velocity form does, and so turns a dither into a random walk. It shows when
        the observations that hold the last action are swapped between steps.
        """
        steps = self._experience.fields(self._experience.table[:_PROBING_STEPS])
        goes_on = steps.terminated == 0
        after = torch.from_numpy(steps.next_observations[goes_on])
        taken = torch.from_numpy(steps.actions[goes_on])
        if len(taken) < LEAST_STEPS:  # it takes one step at a time
            return torch.zeros(taken.shape[1], dtype=torch.bool)
        shift = len(taken) // 2
        swapped = after.roll(shift, dims=0).where(copies_action(after, taken), after)
        plain, changed = map(self._baseline.first_actions, (after, swapped))
        swaps = taken.roll(shift, dims=0) - taken
        carried = ((changed - plain) * swaps).sum(dim=0) / swaps.square().sum(dim=0)
        return carried > 0.5
