"""The checked arguments of `evaluate`."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

from tdformer._messages import InputError, option

_LONGEST_HORIZON = 10_000


@dataclass(frozen=True)
class Settings:
    gamma: float
    horizon: int | None
    confidence: float
    seed: int

    @property
    def stages(self) -> int | None:
        """The horizon, unless discounting leaves nothing of what lies beyond it."""
        return None if self.horizon is None or self.gamma**self.horizon < 1e-12 else self.horizon


def check_settings(
    gamma: float, horizon: int | None, confidence: float, method: str, seed: int
) -> Settings:
    def require(keyword: str, value: object, holds: bool, remedy: str) -> None:
        if not holds or isinstance(value, bool):
            raise InputError(f"{option(keyword)} is {value!r}. Give {remedy}.")

    require("gamma", gamma, 0 <= _real(gamma) <= 1, "a discount from 0 to 1, such as 0.99")
    require("confidence", confidence, 0 < _real(confidence) < 1, "a share such as 0.95")
    require("method", method, method == "auto", "'auto'")
    require("seed", seed, _whole(seed) >= 0, "a whole number that is not negative")
    require("horizon", horizon, horizon is None or _whole(horizon) > 0, "a positive whole number")
    settings = Settings(float(gamma), horizon and int(horizon), float(confidence), int(seed))
    remedy = f"at most {_LONGEST_HORIZON:,}, or leave it out and give a gamma below 1"
    require("horizon", horizon, (settings.stages or 0) <= _LONGEST_HORIZON, remedy)
    return settings


def _real(value: object) -> float:
    return float(value) if isinstance(value, Real) else math.nan


def _whole(value: object) -> int:
    return int(value) if isinstance(value, Integral) else -1
