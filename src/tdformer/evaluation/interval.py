"""From estimates and their per-episode errors to one value and its margin."""

import math
from dataclasses import dataclass, replace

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
        share: of the gap to TD, that was taken off the returns.
    """

    centre: float
    half_width: float
    errors: Tensor
    disagrees: bool = False
    td_bias: float = 0.0
    dominant_units: float = math.inf
    share: float = 0.0


@dataclass(frozen=True)
class UnitErrors:
    """An `Estimate`, with how far each independent unit moves it.

    Attributes:
        through_fit: by its transitions.
        through_anchors: by its episodes' own terms.
    """

    plain: float
    corrected: float
    through_fit: Tensor
    through_anchors: Tensor

    @classmethod
    def of(cls, estimate: Estimate, starts: Anchors, layout: Layout) -> "UnitErrors":
        through_fit, terms = torch.bincount(layout.unit, estimate.per_token), estimate.per_anchor
        errors = (terms - terms.mean()) / len(terms)
        if starts.token is None:  # the user's own states are no sample
            errors = errors[:0]
        elif layout.units_are_groups:
            errors = torch.zeros_like(through_fit).index_add_(0, layout.unit[starts.token], errors)
        return cls(estimate.plain, estimate.corrected, through_fit, errors)

    @property
    def total(self) -> Tensor:
        errors = self.through_fit + self.through_anchors
        return errors - errors.mean()


def td_margin(td: UnitErrors, confidence: float) -> Margin:
    """For start states that the user gave, or a log with too few groups to compare estimates."""
    half_width = t_half_width(td.through_fit, confidence)
    if len(td.through_anchors) > 1:
        half_width = math.hypot(half_width, t_half_width(td.through_anchors, confidence))
    # The correction is only of first order, so a large one leaves some of the bias behind.
    return Margin(td.corrected, math.hypot(half_width, td.corrected - td.plain), td.through_fit)


def margin_elsewhere(given: UnitErrors, logged: Margin, confidence: float) -> Margin:
    """Only TD reaches other start states. What the returns show of its bias carries over."""
    own = td_margin(given, confidence)
    half_width = math.hypot(own.half_width, logged.td_bias)
    return replace(
        own,
        half_width=half_width,
        disagrees=logged.disagrees,
        td_bias=logged.td_bias,
        share=logged.share,
    )


def blended_margin(
    td: UnitErrors,
    returns: UnitErrors,
    confidence: float,
    noise: float,
    kept_share: float | None = None,
) -> Margin:
    """Start from the return-based estimate, and use its gap to TD as a control variate.

    The returns need no Markov state, and TD has less variance. If TD is sound the gap has mean
    zero, and taking off the best share of it can only narrow the interval. `noise` is the size
    of rounding errors. With a `kept_share`, the centre depends on nothing but sums.
    """
    base = returns.total
    gap, gap_errors = returns.corrected - td.corrected, base - td.total
    # A gap can be beyond chance and still too small to matter beside the interval.
    tolerance = max(t_half_width(gap_errors, _REJECT), t_half_width(base, _SUSPECT) / 2)
    disagrees = abs(gap) > tolerance + noise
    squared_bias = max(0.0, gap**2 - t_half_width(gap_errors, _SUSPECT) ** 2)
    gap_risk = float(gap_errors @ gap_errors) + squared_bias + noise**2
    share = min(max(float(base @ gap_errors) / gap_risk, 0.0), 1.0) if gap_risk else 0.0
    share = share if kept_share is None else kept_share

    blend = base - share * gap_errors
    spread = t_half_width(blend, confidence, fitted=1)
    half_width = math.hypot(
        spread, _quantile(confidence, len(base) - 1) * share * squared_bias**0.5
    )
    if (
        disagrees
        or not share
        or (kept_share is None and half_width >= t_half_width(base, confidence))
    ):
        share, blend, half_width = 0.0, base, t_half_width(base, confidence)
    centre, td_bias = returns.corrected - share * gap, abs(gap) * (squared_bias > 0)
    return Margin(
        centre, half_width, blend, disagrees, td_bias, dominant_units(blend, noise), share
    )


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
