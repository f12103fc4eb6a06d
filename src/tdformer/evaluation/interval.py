"""From estimates and their per-episode errors to one value and its margin."""

import math
from dataclasses import dataclass

import torch
from scipy.special import stdtrit
from torch import Tensor

from tdformer.evaluation.anchors import Anchors
from tdformer.evaluation.context import Layout
from tdformer.evaluation.cross_fit import Estimate

# Two-sided levels at which a gap between the TD and the return-based estimate starts to count
# as bias, and at which the user is told.
_SUSPECT, _REJECT = 0.95, 0.999


@dataclass(frozen=True)
class Margin:
    """The interval is centre ± half_width.

    Attributes:
        errors: how far each independent unit moves the centre, for paired comparisons.
        disagrees: TD and the logged returns differ by more than chance allows.
        td_bias: the size of that difference, if it is beyond chance.
        dominant_units: about how many units carry the variance.
    """

    centre: float
    half_width: float
    errors: Tensor
    disagrees: bool = False
    td_bias: float = 0.0
    dominant_units: float = math.inf


def td_margin(estimate: Estimate, starts: Anchors, layout: Layout, confidence: float) -> Margin:
    """For start states that the user gave, or a log with too few groups to compare estimates."""
    errors = _sum_by_unit(estimate.per_token, layout.unit)
    half_width = t_half_width(errors, confidence)
    if starts.token is not None and len(starts.token) > 1:
        start_errors = estimate.per_anchor / len(starts.token)
        half_width = math.hypot(half_width, t_half_width(start_errors, confidence))
    # The correction is only of first order, so a large one leaves some of the bias behind.
    return Margin(
        estimate.corrected, math.hypot(half_width, estimate.corrected - estimate.plain), errors
    )


def blended_margin(
    td: Estimate,
    returns: Estimate,
    starts: Anchors,
    layout: Layout,
    confidence: float,
    noise: float,
) -> Margin:
    """Start from the return-based estimate, and use its gap to TD as a control variate.

    The returns need no Markov state, and TD has less variance. If TD is sound the gap has mean
    zero, and taking off the best share of it can only narrow the interval. `noise` is the size
    of rounding errors.
    """
    assert starts.token is not None
    episode_unit = layout.unit[starts.token]

    def errors(estimate: Estimate) -> Tensor:
        terms = estimate.per_anchor
        by_episode = (terms - terms.mean()) / len(terms)
        by_unit = _sum_by_unit(estimate.per_token, layout.unit).index_add_(
            0, episode_unit, by_episode
        )
        return by_unit - by_unit.mean()

    base = errors(returns)
    gap, gap_errors = returns.corrected - td.corrected, base - errors(td)
    # A gap can be beyond chance and still too small to matter beside the interval.
    tolerance = max(t_half_width(gap_errors, _REJECT), t_half_width(base, _SUSPECT) / 2)
    disagrees = abs(gap) > tolerance + noise
    squared_bias = max(0.0, gap**2 - t_half_width(gap_errors, _SUSPECT) ** 2)
    gap_risk = float(gap_errors @ gap_errors) + squared_bias + noise**2
    share = min(max(float(base @ gap_errors) / gap_risk, 0.0), 1.0) if gap_risk else 0.0

    blend = base - share * gap_errors
    spread = t_half_width(blend, confidence, fitted=1)
    half_width = math.hypot(
        spread, _quantile(confidence, len(base) - 1) * share * squared_bias**0.5
    )
    if disagrees or half_width >= t_half_width(base, confidence):
        share, blend, half_width = 0.0, base, t_half_width(base, confidence)
    centre, td_bias = returns.corrected - share * gap, abs(gap) * (squared_bias > 0)
    return Margin(centre, half_width, blend, disagrees, td_bias, dominant_units(blend, noise))


def _sum_by_unit(per_token: Tensor, unit: Tensor) -> Tensor:
    return torch.bincount(unit, per_token)


def _quantile(confidence: float, degrees_of_freedom: int) -> float:
    return float(stdtrit(degrees_of_freedom, (1 + confidence) / 2))


def t_half_width(errors: Tensor, confidence: float, fitted: int = 0) -> float:
    """The t-interval of a sum of independent errors."""
    freedom = len(errors) - 1 - fitted
    if freedom < 1:
        return math.inf
    variance = float((errors - errors.mean()).square().sum()) * len(errors) / freedom
    return _quantile(confidence, freedom) * math.sqrt(variance)


def dominant_units(errors: Tensor, noise: float) -> float:
    largest = float(errors.abs().max())
    if not largest > noise:
        return math.inf
    squares = (errors / largest).square()
    return float(squares.sum() ** 2 / squares.square().sum())
