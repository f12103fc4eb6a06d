"""How many episodes would make a difference clear.

With n episodes in place of n₀, sampling errors and the biases that fade go as √(n₀ / n), and the
rule of three as n₀ / n. The other biases stay. The answer is the least n at which the difference,
less 0.84 standard deviations of its estimate, still passes the interval's side.
"""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from scipy.special import ndtri

from tdformer.evaluation.infer.choice import Conclusion
from tdformer.evaluation.infer.facts import Facts
from tdformer.evaluation.infer.intervals import Estimate
from tdformer.evaluation.infer.verdict import Verdict
from tdformer.evaluation.scores import FADING, MARKOV, Score
from tdformer.settings.thresholds import FEW_GROUPS, MATTERS
from tdformer.support.messages import quoted

_POWER = 0.8
_MOST_TIMES = 10_000  # the log's own size; beyond that it says nothing
_CURED = {"few_episodes", "rare_outcomes", "no_variation", "poor_fit"}
_CURED |= {"wide_interval", "clipped_value"}
_NO_HELP = "More episodes like these would not make the difference clear, since {}. {}."


class Need(NamedTuple):
    """A need is a number of `episodes`, or else the `advice` to log other policies."""

    episodes: int | None
    advice: str | None = None
    log_instead: tuple[str, ...] = ()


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
    """A planning has each policy's prospect, and the `stretch` of their differences."""

    prospects: Mapping[str, Prospect]
    stretch: float
    facts: Facts

    def need(self, first: str, second: str, logged: str, difference: float) -> Need:
        pair = {name: self.prospects[name] for name in (first, second)}
        return _need(pair, self.prospects[logged], difference, self.stretch, self.facts)


def _need(
    pair: Mapping[str, Prospect], logged: Prospect, difference: float, stretch: float, facts: Facts
) -> Need:
    """The `difference` is the first's value less the second's. `logged` may be one of the pair."""
    # A policy's own episodes would settle any doubt but those that the logging policy has too.
    for code in (x for own in pair.values() for x in own.lasting if x in logged.lasting):
        return Need(None, _NO_HELP.format(f"the log has the warning {code}", "Resolve that first"))
    if doubted := {name: own.lasting[0] for name, own in pair.items() if own.lasting}:
        causes = (f"{quoted(name)} has the warning {code}" for name, code in doubted.items())
        return _instead(" and ".join(causes), list(doubted))
    if not difference:
        return Need(None, "The two have the same value, so no number of episodes parts them.")
    first, second = (x.estimates for x in pair.values())
    gaps = [a - b if difference > 0 else b - a for a, b in product(first, second)]
    least = math.ceil(FEW_GROUPS * facts.episodes / facts.groups)
    counts = range(least, _MOST_TIMES * facts.episodes)

    def is_enough(count: float) -> bool:
        scaled = (_with_more(gap, count / facts.episodes) for gap in gaps)
        return any(
            abs(difference) - ndtri(_POWER) * x.deviation > x.sides(facts.confidence, stretch)[0]
            for x in scaled
        )

    if (index := bisect_left(counts, True, key=is_enough)) < len(counts):
        return Need(counts[index])
    if is_enough(math.inf):
        return Need(None, f"The difference is too small to show in {counts.stop:,} episodes.")
    floors = {k: max(_with_more(x.estimates[0], math.inf).sides(0.5)) for k, x in pair.items()}
    most = MATTERS * max(floors.values())
    names = [name for name, x in floors.items() if x >= most and pair[name] is not logged]
    return _instead("the bound on its bias is too large beside it", names or list(pair))


def _instead(cause: str, names: Sequence[str]) -> Need:
    advice = _NO_HELP.format(cause, f"Log episodes of {' and '.join(map(quoted, names))} instead")
    return Need(None, advice, tuple(names))


def _with_more(estimate: Estimate, times: float) -> Estimate:
    """Return the estimate as a log that many times as large would give it."""
    root = times**-0.5
    bias = {name: x * (root if name in FADING else 1) for name, x in estimate.bias.items()}
    unseen = estimate.unseen[0] / times, estimate.unseen[1] / times
    unknown = estimate.unknown[0] * root, estimate.unknown[1] * root
    return replace(
        estimate, errors=estimate.errors * root, bias=bias, unseen=unseen, unknown=unknown
    )
