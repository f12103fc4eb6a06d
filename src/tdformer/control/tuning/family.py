"""A family of controllers, and the ranges in which its parameters are searched."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from tdformer.support.checks import real
from tdformer.support.messages import InputError, listed, option, printable, quoted

Setting = dict[str, float]  # a value for each parameter

_LOGARITHMIC_FROM = 10  # the ratio of a range's ends
_DIGITS = 3  # so that a setting which is printed is the very one that was valued


@dataclass(frozen=True)
class Range:
    """A range of positive numbers that spans a decade, as a gain's may, is searched by ratios."""

    low: float
    high: float

    @property
    def is_logarithmic(self) -> bool:
        return self.low > 0 and self.high >= _LOGARITHMIC_FROM * self.low

    def at(self, share: float) -> float:
        """Return the round value that lies that share of the way up. It stops at the ends."""
        if share <= 0:
            return self.low
        if share >= 1:
            return self.high
        if self.is_logarithmic:
            value = self.low * (self.high / self.low) ** share
            size = value
        else:
            size = self.high - self.low
            value = self.low + share * size
        rounded = round(value, _DIGITS - 1 - math.floor(math.log10(size)))
        return min(max(rounded, self.low), self.high)


@dataclass(frozen=True)
class Family:
    """A family will `make` a policy from a setting.

    Attributes:
        ranges: of all the parameters. One whose ends are equal is held there.
    """

    make: Callable[..., Any]
    ranges: dict[str, Range]

    @classmethod
    def checked(cls, make: Any, ranges: Any) -> Self:
        """Refuse what would fail at every setting, before any work is done."""
        if not (isinstance(ranges, Mapping) and ranges and all(isinstance(x, str) for x in ranges)):
            raise InputError(
                f"Give {option('ranges')} by the parameters' names, as in {{'kp': (0.1, 5)}}."
            )
        family = cls(make, {name: _checked_range(name, ends) for name, ends in ranges.items()})
        if not family.searched:
            raise InputError(
                f"Each of {option('ranges')} holds one value, so there is nothing to search. "
                "Widen one, or value that setting with compare."
            )
        _check_signature(make, list(ranges))
        return family

    @property
    def searched(self) -> dict[str, Range]:
        """Return the ranges that hold more than one value."""
        return {name: x for name, x in self.ranges.items() if x.low < x.high}

    def setting_at(self, shares: Iterable[float]) -> Setting:
        """Return the setting at a point of the unit cube, with an axis for each searched range."""
        share_of = dict(zip(self.searched, map(float, shares), strict=True))
        return {name: x.at(share_of.get(name, 0)) for name, x in self.ranges.items()}

    def policy(self, setting: Setting) -> Any:
        policy = self.make(**setting)
        if policy is None:  # which would stand for the logging policy
            raise InputError("The family returned None. Let it return the controller.")
        return policy


def described(setting: Setting) -> str:
    """Return a setting as the keywords of a call."""
    return ", ".join(f"{printable(name)}={value:.12g}" for name, value in setting.items())


def _checked_range(name: str, ends: Any) -> Range:
    is_sequence = isinstance(ends, Iterable) and not isinstance(ends, str | Mapping | set)
    numbers = [real(end) for end in ends] if is_sequence else []
    if len(numbers) != 2 or not 0 <= numbers[1] - numbers[0] < math.inf:
        raise InputError(
            f"The range of {quoted(name)} is {printable(repr(ends))}. Give two finite numbers, "
            "the lower one first."
        )
    return Range(*numbers)


def _check_signature(make: Any, names: list[str]) -> None:
    remedy = "Give a function that takes the parameters by name, and returns the controller."
    if not callable(make):
        raise InputError(f"{option('family')} is a {type(make).__name__}. {remedy}")
    try:
        signature = inspect.signature(make)
    except (TypeError, ValueError):  # some built-in functions have no signature
        return
    try:
        signature.bind(**dict.fromkeys(names))
    except TypeError as error:
        raise InputError(
            f"{option('family')} cannot be called with just {listed(names)}: {printable(error)}. "
            f"{remedy} Any that has no default needs one of {option('ranges')}."
        ) from error
