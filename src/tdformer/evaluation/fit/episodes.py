"""What the log's own episodes earned."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tdformer.evaluation.fit.timeline import Timeline
from tdformer.logs.columns import Flags, Floats, Integers
from tdformer.settings.arguments import Settings
from tdformer.settings.thresholds import NOTABLE
from tdformer.transitions.totals import steps_worth
from tdformer.world.steps import Steps

_LATE_SHARE = 0.25  # of a cut-off episode's steps, whose mean amounts stand for all that follow


@dataclass(frozen=True, eq=False, kw_only=True)
class LoggedEpisodes:
    """These are the episodes that begin at the `firsts` of some steps.

    Attributes:
        lengths: the steps of each, up to as many as a rollout takes.
        terminated: the last of those steps ended the episode.
        earned: the discounted sums over those steps, (episodes, amounts).
        returns: the same over all steps, and any that would have followed a cut-off.
        left: the discount at which each was cut off, or else 0.
    """

    firsts: Tensor
    lengths: Integers
    terminated: Flags
    earned: Floats
    returns: Floats
    left: Floats

    @classmethod
    def of(cls, steps: Steps, firsts: Tensor, settings: Settings) -> "LoggedEpisodes":
        gamma, horizon = settings.gamma, settings.stages
        logged = (steps.steps_after[firsts] + 1).numpy().clip(1, horizon)
        lengths = logged.clip(max=len(Timeline.of(settings)))

        def ends_after(counts: Integers) -> Flags:
            return steps.terminated[firsts + torch.from_numpy(counts) - 1].numpy()

        left = np.where(ends_after(logged) | (logged == horizon), 0.0, gamma**logged)
        earned, returns = np.empty((2, len(firsts), steps.amounts.shape[1]))
        for episode, (first, count) in enumerate(zip(firsts.tolist(), logged, strict=True)):
            amounts = steps.amounts[first : first + count].numpy()
            sums = (gamma ** np.arange(count)[:, None] * amounts).cumsum(axis=0)
            steps_to_come = np.nan_to_num(steps_worth(gamma, horizon and horizon - count), posinf=0)
            late = amounts[int((1 - _LATE_SHARE) * count) :].mean(axis=0)
            earned[episode] = sums[lengths[episode] - 1]
            returns[episode] = sums[-1] + left[episode] * steps_to_come * late
        return cls(
            firsts=firsts,
            lengths=lengths,
            terminated=ends_after(lengths),
            earned=earned,
            returns=returns,
            left=left,
        )

    @property
    def are_whole(self) -> bool:
        """Tell whether little of their returns comes after the logged steps."""
        return bool(self.left.mean() <= NOTABLE)
