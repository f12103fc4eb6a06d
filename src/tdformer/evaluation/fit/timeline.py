"""The steps over which a return is added up."""

import math
from dataclasses import dataclass

import numpy as np

from tdformer.logs.columns import Floats
from tdformer.settings.arguments import Settings
from tdformer.settings.thresholds import LONGEST_ROLLOUT
from tdformer.transitions.totals import steps_worth


@dataclass(frozen=True, eq=False)
class Timeline:
    """A timeline has an entry for each imagined step.

    Attributes:
        discounts: γ to the power of the step.
        worths: the discounted steps whose rewards are taken to equal this one's. It is 1, but for
            the last step, which stands for all that follow.
        is_cut_short: the steps end at the longest rollout, and not at a horizon or a low discount.
    """

    discounts: Floats
    worths: Floats
    is_cut_short: bool

    @classmethod
    def of(cls, settings: Settings) -> "Timeline":
        gamma = settings.gamma
        horizon = settings.stages
        discounts = gamma ** np.arange(
            min(horizon or LONGEST_ROLLOUT, LONGEST_ROLLOUT), dtype=float
        )
        discounts = discounts[discounts >= settings.tuning.last_discount]
        steps = len(discounts)
        rest = steps_worth(gamma, horizon and horizon - steps + 1)
        worths = np.append(np.ones(steps - 1), rest if math.isfinite(rest) else 1.0)
        return cls(discounts, worths, is_cut_short=steps == LONGEST_ROLLOUT != horizon)

    def __len__(self) -> int:
        return len(self.discounts)
