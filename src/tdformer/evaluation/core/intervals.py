"""From estimates and their errors by unit to one value and its interval."""

import math
from dataclasses import dataclass, replace

import torch
from scipy.special import ndtri, stdtrit
from torch import Tensor

from tdformer.evaluation.core.errors import (
    ABSOLUTE_WEIGHT,
    EPISODES,
    LAGGED,
    RETURNS,
    SQUARED_WEIGHT,
    THROUGH_FIT,
)
from tdformer.evaluation.core.log import Log
from tdformer.evaluation.core.settings import Settings
from tdformer.evaluation.core.survey import Range


@dataclass(frozen=True)
class Interval:
    """It is centre ± half_width, and further for what is `unseen`.

    Attributes:
        units, errors: how far each independent unit moves the centre, for paired comparisons.
        disagrees: TD and the logged returns differ by more than chance allows.
        td_bias: the size of that difference, if it is beyond chance.
        delayed_effects: another policy's actions go with later TD errors.
        dominant_units: about how many units carry the variance.
        unseen: below and above, for events that are too rare to have been seen.
        share: of the gap to TD, that was taken off the returns.
    """

    centre: float
    half_width: float
    units: Tensor
    errors: Tensor
    dominant_units: float = math.inf
    disagrees: bool = False
    td_bias: float = 0.0
    share: float = 0.0
    delayed_effects: bool = False
    unseen: tuple[float, float] = (0.0, 0.0)

    @property
    def sides(self) -> tuple[float, float]:
        """How far it reaches below and above the centre.

        Surprises of both signs only add variance. Those of one sign skew the estimate, and that
        side is as in Wilson's interval.
        """
        skews = ((x, (x - min(self.unseen)) / 2) for x in self.unseen)
        below, above = (skew + math.hypot(self.half_width, x - skew) for x, skew in skews)
        return below, above


@dataclass(frozen=True)
class Mean:
    """A mean of returns.

    Attributes:
        plain: its value under the fit.
        corrected: the same, less the fit's bias to first order.
        units, by_unit: its column of the `UnitSums`.
    """

    plain: float
    corrected: float
    units: Tensor
    by_unit: Tensor

    @property
    def through_starts(self) -> Tensor:
        """How far each unit moves it by its episodes' own returns. Given states have none."""
        returns, episodes = self.by_unit[:, RETURNS], self.by_unit[:, EPISODES]
        count = episodes.sum().clamp(min=1)
        return (returns - episodes * returns.sum() / count) / count

    @property
    def errors(self) -> Tensor:
        errors = self.by_unit[:, THROUGH_FIT] + self.through_starts
        return errors - errors.mean()


@dataclass(frozen=True)
class Estimand(Mean):
    """TD's: what the returns earned, plus ⟨functional, w⟩. `squares` are the `Errors`'."""

    functional: Tensor
    adjoint: Tensor
    squares: Tensor


def _of_td(td: Estimand, settings: Settings) -> Interval:
    """For start states that the user gave, or a log with too few groups to compare estimates."""
    half_width = t_half_width(errors := td.by_unit[:, THROUGH_FIT], settings.confidence)
    if len(starts := td.through_starts[td.by_unit[:, EPISODES] > 0]) > 1:
        half_width = math.hypot(half_width, t_half_width(starts, settings.confidence))
    # The correction is only of first order, so a large one leaves some of the bias behind.
    return Interval(td.corrected, math.hypot(half_width, td.corrected - td.plain), td.units, errors)


def elsewhere(given: Estimand, logged: Interval, settings: Settings) -> Interval:
    """Only TD reaches other start states. What the returns show of its bias carries over."""
    own = _of_td(given, settings)
    width = math.hypot(own.half_width, logged.td_bias)
    carried = logged.disagrees, logged.td_bias, logged.share
    return Interval(own.centre, width, own.units, own.errors, math.inf, *carried)


def blended(td: Estimand, returns: Estimand, log: Log, kept_share: float | None) -> Interval:
    """Start from the return-based estimate, and use its gap to TD as a control variate.

    The returns need no Markov state, and TD has less variance. If TD is sound the gap has mean
    zero, and taking off the best share of it can only narrow the interval. With a
    `kept_share`, the centre depends on nothing but sums.
    """
    if not log.layout.by_group:
        return _of_td(td, log.settings)
    base, confidence, tuning, noise = returns.errors, log.settings.confidence, log.tuning, log.noise
    gap, gap_errors = returns.corrected - td.corrected, base - td.errors
    # A gap can be beyond chance and still too small to matter beside the interval.
    matters = tuning.matters * t_half_width(base, tuning.suspect)
    disagrees = abs(gap) > max(t_half_width(gap_errors, tuning.reject), matters) + noise
    squared_bias = max(0.0, gap**2 - t_half_width(gap_errors, tuning.suspect) ** 2)
    gap_risk = float(gap_errors @ gap_errors) + squared_bias + noise**2
    share = min(max(float(base @ gap_errors) / gap_risk, 0.0), 1.0) if gap_risk else 0.0
    share = share if kept_share is None else kept_share

    blend, plain_width = base - share * gap_errors, t_half_width(base, confidence)
    half_width = math.hypot(
        t_half_width(blend, confidence, fitted=1),
        _quantile(confidence, len(base) - 1) * share * squared_bias**0.5,
    )
    if disagrees or not share or (kept_share is None and half_width >= plain_width):
        share, blend, half_width = 0.0, base, plain_width
    centre, bias = returns.corrected - share * gap, abs(gap) * (squared_bias > 0)
    dominant = _dominant_units(blend, noise)
    return Interval(centre, half_width, td.units, blend, dominant, disagrees, bias, share)


def off_policy(td: Mean, other_error: float, surprises: Range, log: Log) -> Interval:
    """`other_error` is a standard error for what TD errors do not show.

    If the state is Markov and the fit is sound, earlier actions leave no trace in a TD error, so
    the lagged sums have a mean of 0. A sum beyond chance counts as bias.
    """
    errors, lagged = td.errors, td.by_unit[:, LAGGED]
    confidence, tuning = log.settings.confidence, log.tuning
    other = float(ndtri((1 + confidence) / 2)) * other_error
    half_width = math.hypot(t_half_width(errors, confidence), other, td.corrected - td.plain)
    lag = abs(float(lagged.sum()))
    sure = max(t_half_width(lagged, tuning.sure), tuning.matters * half_width) + log.noise
    half_width = math.hypot(half_width, lag * (lag > t_half_width(lagged, tuning.suspect)))
    found = Interval(td.corrected, half_width, td.units, errors, _dominant_units(errors, log.noise))
    weight = float(td.by_unit[:, SQUARED_WEIGHT].sum() / td.by_unit[:, ABSOLUTE_WEIGHT].sum())
    return replace(found, delayed_effects=lag > sure, unseen=unseen(weight, surprises, log))


def widened(interval: Interval, by: float, unseen: tuple[float, float] = (0, 0)) -> Interval:
    below, above = map(math.hypot, interval.unseen, unseen)
    return replace(interval, half_width=math.hypot(interval.half_width, by), unseen=(below, above))


def on_more(interval: Interval, factor: float, confidence: float) -> Interval:
    """What it would be at best on that many times the units."""
    saved = t_half_width(interval.errors, confidence) ** 2 * (1 - 1 / factor)
    half_width, (below, above) = max(interval.half_width**2 - saved, 0) ** 0.5, interval.unseen
    return replace(interval, half_width=half_width, unseen=(below / factor, above / factor))


def summed(first: Interval, second: Interval, times: float, confidence: float) -> Interval:
    """Of first + times · second. Errors from the same units add up or cancel, and the rest not."""
    unpaired = sum(
        factor**2 * max(each.half_width**2 - t_half_width(each.errors, confidence) ** 2, 0)
        for each, factor in ((first, 1), (second, times))
    )
    units, unit = torch.cat([first.units, second.units]).unique(return_inverse=True)
    errors = torch.bincount(unit, torch.cat([first.errors, times * second.errors]))
    half_width = math.sqrt(t_half_width(errors, confidence) ** 2 + unpaired)
    theirs = second.unseen[:: 1 if times > 0 else -1]
    below, above = (math.hypot(x, times * y) for x, y in zip(first.unseen, theirs, strict=True))
    centre = first.centre + times * second.centre
    return Interval(centre, half_width, units, errors, unseen=(below, above))


def events_unseen(confidence: float) -> float:
    """How many may be expected of an event that never came: 3 at 95%, hence the rule of three."""
    return -math.log1p(-confidence)


def unseen(weight: float, surprises: Range, log: Log) -> tuple[float, float]:
    """The largest TD errors anywhere in the log may be as rare as that on the policy's way too.

    `weight` is that of a typical transition in the estimate, Σ w² / Σ |w|.
    """
    chance = events_unseen(log.settings.confidence) * (weight if math.isfinite(weight) else 0)
    # A cut-off's last row has no TD error, but its reward may be the only one of its kind.
    (lowest, highest), paid, every = log.bounds, log.survey.paid, log.survey.totals.ongoing
    surprises += Range(every.low - paid.low, every.high - paid.high)
    below, above = (
        chance * float(x.nan_to_num(0, 0, 0).clamp(0, highest - lowest))
        for x in (-surprises.low, surprises.high)
    )
    return below, above


def t_half_width(errors: Tensor, confidence: float, fitted: int = 0) -> float:
    """The t-interval of a sum of independent errors."""
    freedom = len(errors) - 1 - fitted
    if freedom < 1:
        return math.inf
    variance = float((errors - errors.mean()).square().sum()) * len(errors) / freedom
    return _quantile(confidence, freedom) * math.sqrt(variance)


def _quantile(confidence: float, degrees_of_freedom: int) -> float:
    return float(stdtrit(degrees_of_freedom, (1 + confidence) / 2))


def _dominant_units(errors: Tensor, noise: float) -> float:
    """Kish's effective sample size, of the squared errors."""
    largest = float(errors.abs().max())
    if not largest > noise:
        return math.inf
    squares = (errors / largest).square()
    return float(squares.sum() ** 2 / squares.square().sum())
