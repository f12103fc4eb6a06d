"""Whether a policy keeps the limits on its outcomes.

An *event* is an outcome that happens at most once in an episode, such as a crash. A limit on one
means its chance, and a discount would let a late event pass for an unlikely one. So an event is
judged without the discount, and any other outcome by its discounted sum.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from tdformer.evaluation.infer.outcomes import Outcome

Ruling = Literal["kept", "broken", "in doubt"]

# Under these warnings the interval may be too narrow, so it shows no limit to be kept.
_TOO_NARROW = ("few_episodes",)


@dataclass(frozen=True)
class Event:
    """What the log shows of an event.

    Attributes:
        low, high: the least and the most that it comes to in one episode.
    """

    low: float
    high: float

    @property
    def is_flag(self) -> bool:
        return (self.low, self.high) == (0, 1)

    def within_range(self, outcome: Outcome) -> Outcome:
        """Move a figure into the event's range, which a fit does not know of."""
        if outcome.value is None or outcome.interval is None:
            return outcome
        value, low, high = (
            min(max(x, self.low), self.high) for x in (outcome.value, *outcome.interval)
        )
        return replace(outcome, value=value, interval=(low, high))


@dataclass(frozen=True)
class Undiscounted:
    """An event's figure without the discount, for each policy by name.

    Attributes:
        horizon: the steps that count, or None if episodes count to their ends.
    """

    event: Event
    horizon: int | None
    by_policy: Mapping[str, Outcome]


def ruling_on(most: float, discounted: Outcome, undiscounted: Outcome | None = None) -> Ruling:
    """Judge one limit. Only an event has an `undiscounted` figure."""
    if undiscounted is None:
        return _by_interval(most, discounted)
    ruling = _by_interval(most, undiscounted)
    # A discount only draws a figure toward 0, so it can show a limit to be broken, but never kept.
    if most >= 0 and _by_interval(most, discounted) == "broken":
        return "in doubt" if ruling == "kept" else "broken"
    return ruling


def worst_of(rulings: Iterable[Ruling]) -> Ruling:
    """Return the ruling on several limits together."""
    found = set(rulings)
    if "broken" in found:
        return "broken"
    return "in doubt" if "in doubt" in found else "kept"


def _by_interval(most: float, outcome: Outcome) -> Ruling:
    if outcome.interval is None:
        return "in doubt"
    low, high = outcome.interval
    if low > most:
        return "broken"
    is_too_narrow = any(x.code in _TOO_NARROW for x in outcome.warnings)
    return "kept" if high <= most and not is_too_narrow else "in doubt"
