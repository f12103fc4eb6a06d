"""How many episodes would make a difference clear.

With n episodes in place of n₀, sampling errors and the biases that fade go as √(n₀ / n), and the
rule of three as n₀ / n. The other biases stay in a larger log, and grow like those in a smaller
one. A new estimate is taken to be normal, and to stray as far as its interval allows for. The
answer is the least n at which it passes the interval's side four times in five.

A fit to fewer episodes is smoother, which draws two values together. So for an n below n₀, the
bound on the fit's bias is also taken off the difference.

The sampling error is itself estimated, and mostly too low where a few episodes carry it. So the
plan takes its upper 80% limit (Browne, 1995).

A difference that was only estimated may truly be smaller, so its own error adds to that spread.
The chance is then the assurance of O'Hagan, Stevens and Campbell (2005), and not the power. Small
differences are more common than large ones, so the estimate is first drawn toward 0.
"""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from scipy.special import ndtr, ndtri

from tdformer.evaluation.infer.choice import Conclusion
from tdformer.evaluation.infer.facts import Facts
from tdformer.evaluation.infer.intervals import Estimate
from tdformer.evaluation.infer.verdict import Verdict
from tdformer.evaluation.scores import FADING, MARKOV, Score
from tdformer.settings.thresholds import FEW_GROUPS
from tdformer.support.messages import quoted

_POWER = 0.8
_MOST_TIMES = 10_000  # the log's own size; beyond that it says nothing
_TO_BLAME = 0.5  # of the larger lasting bias of two; a policy with as much should be logged

# More episodes of the same kind cure these warnings.
_CURED = {
    "few_episodes",
    "rare_outcomes",
    "no_variation",
    "poor_fit",
    "wide_interval",
    "clipped_value",
}
_NO_HELP = "More episodes like these would not make the difference clear, since {}. {}."


class Need(NamedTuple):
    """A need is a number of `episodes`, or else the `advice` to log other policies."""

    episodes: int | None
    advice: str | None = None
    log_instead: tuple[str, ...] = ()


class _Assumed(NamedTuple):
    """It is the true `difference` that is planned for, with its standard `error`."""

    difference: float
    error: float

    @classmethod
    def from_estimate(cls, estimate: float, error: float) -> "_Assumed":
        """Return the posterior under a normal prior around 0, of variance estimate² + error²."""
        if not error:
            return cls(estimate, error=0.0)
        kept = 1 - 1 / ((estimate / error) ** 2 + 2)
        return cls(kept * estimate, math.sqrt(kept) * error)


@dataclass(frozen=True)
class Prospect:
    """This is what more episodes could make of one policy's value.

    Attributes:
        estimates: the chosen one, and any that assumes less and would answer in a larger log.
        lasting: the codes of its warnings that more of the same episodes would not cure.
    """

    estimates: list[Estimate]
    lasting: list[str]

    @classmethod
    def of(cls, scores: Sequence[Score], conclusion: Conclusion, chosen: Verdict) -> "Prospect":
        """The `chosen` verdict has just the warnings that cast doubt on the value."""
        weighted = (x for x in scores if x.assumes < MARKOV and x.refutation)
        others = (conclusion.verdicts[x.estimator] for x in weighted)
        verdicts = [chosen, *(x for x in others if x.is_sound)]
        lasting = [x.code for x in chosen.caveats if x.code not in _CURED]
        return cls([x.estimate for x in verdicts if x.estimate], lasting)


@dataclass(frozen=True)
class Planning:
    """A planning has each policy's prospect, and the `stretch` of their differences.

    `runs` is the number of long runs that the facts' episodes were cut from, if they were.
    """

    prospects: Mapping[str, Prospect]
    stretch: float
    facts: Facts
    runs: int | None = None

    def need(
        self, first: str, second: str, logged: str, difference: float, *, is_estimated: bool
    ) -> Need:
        pair = {name: self.prospects[name] for name in (first, second)}
        ours, theirs = (self.prospects[name].estimates[0] for name in (first, second))
        assumed = _Assumed(difference, error=0.0)
        if is_estimated:
            assumed = _Assumed.from_estimate(difference, (ours - theirs).deviation)
        need = _need(pair, self.prospects[logged], assumed, self.stretch, self.facts)
        if self.runs and need.episodes:
            return Need(math.ceil(self.runs * need.episodes / self.facts.episodes))
        return need


def _need(
    pair: Mapping[str, Prospect], logged: Prospect, assumed: _Assumed, stretch: float, facts: Facts
) -> Need:
    """The difference is the first's value less the second's. `logged` may be one of the pair."""
    # A policy's own episodes would settle any doubt but those that the logging policy has too.
    shared = [code for own in pair.values() for code in own.lasting if code in logged.lasting]
    if shared:
        advice = _NO_HELP.format(f"the log has the warning {shared[0]}", "Resolve that first")
        return Need(None, advice)
    doubted = {name: own.lasting[0] for name, own in pair.items() if own.lasting}
    if doubted:
        causes = (f"{quoted(name)} has the warning {code}" for name, code in doubted.items())
        return _instead(" and ".join(causes), list(doubted))
    if not assumed.difference:
        return Need(None, "The two have the same value, so no number of episodes parts them.")

    better, worse = pair.values()
    if assumed.difference < 0:
        better, worse = worse, better
    candidates = product(better.estimates, worse.estimates)
    gaps = [_at_upper_limit(high - low) for high, low in candidates]

    def is_enough(episodes: float) -> bool:
        times = episodes / facts.episodes
        chances = (_chance(assumed, gap, times, stretch, facts.confidence) for gap in gaps)
        return max(chances) >= _POWER

    least = math.ceil(FEW_GROUPS * facts.episodes / facts.groups)
    counts = range(least, _MOST_TIMES * facts.episodes)
    first_enough = bisect_left(counts, True, key=is_enough)
    if first_enough < len(counts):
        return Need(counts[first_enough])
    if is_enough(math.inf):
        return Need(None, f"The difference is too small to show in {counts.stop:,} episodes.")
    return _instead("the bound on its bias is too large beside it", _most_biased(pair, logged))


def _at_upper_limit(gap: Estimate) -> Estimate:
    """The logarithm of a standard error that k units carry is unsure by about 1 / (2 √k)."""
    unsure = 0.5 / math.sqrt(gap.dominant_units())
    return replace(gap, errors=gap.errors * math.exp(ndtri(_POWER) * unsure))


def _chance(
    assumed: _Assumed, gap: Estimate, times: float, stretch: float, confidence: float
) -> float:
    """Return the chance that the `gap` is clear in a log that many `times` as large."""
    later = _with_more(gap, times)
    size = abs(assumed.difference)
    if times < 1:
        size = max(size - later.bound, 0)
    below, above = later.sides(confidence, stretch)
    spread = math.hypot(later.deviation, assumed.error)
    if not spread:
        return float(size > below)
    return float(ndtr((size - below) / spread) + ndtr((-size - above) / spread))


def _most_biased(pair: Mapping[str, Prospect], logged: Prospect) -> list[str]:
    """Name the policies whose intervals would stay widest, however large the log."""
    lasting = {}
    for name, prospect in pair.items():
        in_endless_log = _with_more(prospect.estimates[0], times=math.inf)
        lasting[name] = max(in_endless_log.sides(0.5))  # without noise, any level gives the same
    least = _TO_BLAME * max(lasting.values())
    names = [name for name in pair if lasting[name] >= least and pair[name] is not logged]
    return names or list(pair)


def _instead(cause: str, names: Sequence[str]) -> Need:
    remedy = f"Log episodes of {' and '.join(map(quoted, names))} instead"
    return Need(None, advice=_NO_HELP.format(cause, remedy), log_instead=tuple(names))


def _with_more(estimate: Estimate, times: float) -> Estimate:
    """Return the estimate as a log that many times as large would give it."""
    shrinking = times**-0.5
    lasting = max(shrinking, 1)
    bias = {
        name: x * (shrinking if name.startswith(FADING) else lasting)
        for name, x in estimate.bias.items()
    }
    unseen = estimate.unseen[0] / times, estimate.unseen[1] / times
    unknown = estimate.unknown[0] * shrinking, estimate.unknown[1] * shrinking
    return replace(
        estimate,
        errors=estimate.errors * shrinking,
        bias=bias,
        unseen=unseen,
        lean=estimate.lean * lasting,
        unknown=unknown,
    )
