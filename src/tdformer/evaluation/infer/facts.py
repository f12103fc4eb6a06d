"""What inference knows of a log, beyond the scores."""

import math
from dataclasses import dataclass

import numpy as np

from tdformer.logs.columns import Floats
from tdformer.settings.thresholds import (
    NOTABLE,
)

_WILD_SLACK = 0.5  # of the bounds' span: a state value this far out is wild
_WILD_REACH = 10.0  # times the values' span, on a side that the rewards do not bound


@dataclass(frozen=True, kw_only=True)
class Facts:
    """Facts are all that inference knows of a log, or of a segment, beyond the scores.

    Attributes:
        groups: the independent ones among the episodes.
        bounds, own_range: the values that the rewards allow, and those of the log's own returns.
        noise: the size of the rounding errors in a value.
        tail_share: the mean discount at which episodes were cut off.
        tail_steps: if no episode terminates, the discounted steps after a cut-off, as a share of
            the logged transitions.
        is_constant: every reward is the same, and no episode terminates.
        propensities: the name of their column.
        lacks_step: the step matters, and a note says that the values of states ignore it.
    """

    episodes: int
    groups: int
    bounds: tuple[float, float]
    own_range: tuple[float, float]
    confidence: float = 0.95
    noise: float = 0.0
    tail_share: float = 0.0
    tail_steps: float = 0.0
    is_constant: bool = False
    propensities: str | None = None
    is_segment: bool = False
    lacks_step: bool = False

    def span(self, state_values: Floats) -> float:
        """Return the span of the possible values.

        With gamma = 1 the rewards may set no limit, and the fitted values stand in.
        """
        span = self.bounds[1] - self.bounds[0]
        return span if math.isfinite(span) else 2 * float(np.abs(state_values).max())

    def is_wild(self, state_values: Floats, usual: Floats) -> bool:
        """Tell whether many values are far outside the bounds, or else the `usual` values."""
        span = self.span(usual)
        reach = _WILD_REACH * span
        slack = _WILD_SLACK * span + self.noise
        low, high = np.nan_to_num(self.bounds, neginf=-reach, posinf=reach)
        inside = (state_values >= low - slack) & (state_values <= high + slack)
        return bool(1 - inside.mean() > NOTABLE)
