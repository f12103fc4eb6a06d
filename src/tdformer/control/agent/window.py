"""The earlier steps that the kernel learner reads: how many, and as which further columns."""

from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tdformer.control.agent.experience import Experience
from tdformer.control.agent.history import History
from tdformer.control.agent.material import latest_material
from tdformer.control.agent.spaces import as_points, from_points, point_widths
from tdformer.world.attention.fitting import Fitted, Sample
from tdformer.world.learned.inputs import Lags
from tdformer.world.learned.searching import MOST_INPUTS, Search

_LONGEST = 8  # a kernel learns slowly in more dimensions
_LEAST_GAIN = 0.05  # of a move's variance, for earlier steps to be read at all
_MOST_LEFT = 0.5  # of what the kernel misses
_MOST_LEFT_BY_ACTIONS = 0.8  # of what the earlier states leave
_ENOUGH = 0.9  # of the best window's gain, which a shorter one must reach


@dataclass(frozen=True)
class Window:
    """A point is the observation with one-hot labels, and then the earlier steps of the `lags`.

    Those are the changes that they made and the bases of their actions, or 0 before the episode.
    """

    experience: Experience
    lags: Lags = field(default_factory=Lags)

    def points(self, observations: Tensor, history: History) -> Tensor:
        """Map observations (N, d) to points (N, width)."""
        columns, actions = self.experience.columns, self.experience.actions
        earlier = history.observations[:, : self.lags.states].unbind(dim=1)
        frames = [as_points(columns, x) for x in (observations, *earlier)]
        parts = [frames[0], *(later - before for later, before in pairwise(frames))]
        for taken in history.actions[:, : self.lags.actions].unbind(dim=1):
            basis = actions.basis(actions.encoded(taken).nan_to_num(0))[:, 1:]
            parts.append(basis.double() * ~taken[:, :1].isnan())
        return torch.cat(parts, dim=1)

    def observations(self, points: Tensor) -> Tensor:
        return from_points(self.experience.columns, points)

    def sample(self, rows: NDArray[np.int64]) -> Sample:
        """Return those steps of the experience as the kernel model reads them."""
        experience = self.experience
        steps = experience.fields(experience.table[rows])
        observations = torch.from_numpy(steps.observations)
        actions = torch.from_numpy(steps.actions)
        history = experience.history(rows, self.lags.states)
        return Sample(
            states=self.points(observations, history),
            actions=experience.actions.encoded(actions),
            rewards=torch.from_numpy(steps.rewards),
            next_states=self.points(
                torch.from_numpy(steps.next_observations), history.after(observations, actions)
            ),
            terminated=torch.from_numpy(steps.terminated > 0),
        )


def needed_lags(experience: Experience, plain: Fitted, rng: np.random.Generator) -> Lags:
    """Return the shortest window that explains what a kernel on the present alone misses.

    The world model's search gives a linear model's held-out errors under each window. Such a model
    gains from lags wherever the dynamics bend, so it must beat the `plain` kernel model by far.
    """
    material = latest_material(experience)
    if not material.suits_closed_form(MOST_INPUTS):
        return Lags()
    learned = material.columns.learned
    widths = torch.tensor(point_widths(experience.columns))
    places = (widths.cumsum(dim=0) - widths)[learned.columns]
    misses = (plain.steps.next_states - plain.expected_states)[:, places]
    missed = (misses * plain.dynamics.spread[places] / learned.spread).square().mean(dim=0)
    if not missed.max() > _LEAST_GAIN:
        return Lags()

    search = Search(material, material.inputs, lags=None, rng=rng)
    left = {lags: errors.square() for lags, errors in search.errors_by_lags().items()}
    gains = {}
    for lags in (x for x in left if x.states == x.actions <= _LONGEST):
        is_explained = (left[lags] < _MOST_LEFT * missed) & (missed - left[lags] > _LEAST_GAIN)
        gains[lags] = (missed - left[lags]) * is_explained
    enough = _ENOUGH * max(gain.sum() for gain in gains.values())
    shortest = next(lags for lags, gain in gains.items() if gain.sum() >= enough)

    # Each action moves its own lag a long way, so any error of V along that would sway the choice.
    without_actions = Lags(states=shortest.states)
    are_helped = left[shortest] < _MOST_LEFT_BY_ACTIONS * left[without_actions]
    return shortest if are_helped[gains[shortest] > 0].any() else without_actions
