"""Checks of numeric arguments, with one wording."""

import math
from numbers import Integral, Real

from tdformer.support.messages import InputError


def require(name: str, value: object, holds: bool, remedy: str) -> None:
    if not holds or isinstance(value, bool):
        raise InputError(f"{name} is {value!r}. Give {remedy}.")


def real(value: object) -> float:
    """NaN, which fails every comparison, for anything but a number."""
    return float(value) if isinstance(value, Real) else math.nan


def require_whole(name: str, value: object, least: int = 1) -> None:
    holds = isinstance(value, Integral) and int(value) >= least
    require(name, value, holds, f"a whole number of at least {least}")


def require_positive(name: str, value: object) -> None:
    require(name, value, 0 < real(value) < math.inf, "a positive, finite number")
