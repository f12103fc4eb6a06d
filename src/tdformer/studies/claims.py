"""A claim, its measurement on every seed, and what several come to for a paper."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike


@dataclass(frozen=True)
class Claim:
    """It holds if the median over seeds, or else every seed, is within the limits.

    A seed whose value is NaN counts against the claim.

    Attributes:
        tests: the paper's claim that it bears on. Without one it is a question of our own.
        change: what it takes that the paper does not have.
    """

    claim: str
    measure: str
    values: ArrayLike
    at_least: float = -math.inf
    at_most: float = math.inf
    every_seed: bool = False
    tests: str | None = None
    change: str | None = None

    @property
    def source(self) -> str:
        return "paper" if self.tests and not self.change else "ours"

    @property
    def measured(self) -> float:
        """The median; or the seed that is closest to a limit, or furthest past it."""
        values = self._ranked()
        if self.every_seed:
            with np.errstate(invalid="ignore"):
                excess = np.fmax(self.at_least - values, values - self.at_most)
            return float(values[np.argmax(excess)])
        return (float(values[(len(values) - 1) // 2]) + float(values[len(values) // 2])) / 2

    @property
    def holds(self) -> bool:
        return self.at_least <= self.measured <= self.at_most

    @property
    def threshold(self) -> str:
        limits = f"{self.at_least:g} to {self.at_most:g}"
        if self.at_most == math.inf:
            limits = f"at least {self.at_least:g}"
        elif self.at_least == -math.inf:
            limits = f"at most {self.at_most:g}"
        return f"{'every seed' if self.every_seed else 'median'} {limits}"

    def to_dict(self) -> dict[str, Any]:
        values = np.asarray(self.values, dtype=float)
        return {
            "claim": self.claim,
            "source": self.source,
            "tests": self.tests,
            "change": self.change,
            "measure": self.measure,
            "measured": self.measured,
            "spread": [values.min(), values.max()],
            "threshold": self.threshold,
            "holds": self.holds,
            "by_seed": values,
        }

    def cells(self) -> dict[str, str]:
        values = self._ranked()
        passing = np.sum((self.at_least <= values) & (values <= self.at_most))
        titles, words = ("Claim", "Verdict"), ("FAILS", "holds")
        if self.source == "ours":
            titles, words = ("Hypothesis", "Found"), ("no", "yes")
        return {
            titles[0]: self.claim,
            "Measure": self.measure,
            "Measured": f"{self.measured:.3g}",
            "Range over seeds": f"{values[0]:.3g} to {values[-1]:.3g}",
            "Threshold": self.threshold,
            "Seeds within it": f"{passing}/{len(values)}",
            titles[1]: words[self.holds],
        }

    def _ranked(self) -> np.ndarray:
        values = np.asarray(self.values, dtype=float)
        worst = math.inf if self.at_most < math.inf else -math.inf
        return np.sort(np.where(np.isnan(values), worst, values))


def verdicts(claims: Sequence[Claim]) -> dict[str, str]:
    """On each of the paper's claims, from all the measurements that test it."""
    found = {}
    for stated in dict.fromkeys(claim.tests for claim in claims if claim.tests):
        own = [claim for claim in claims if claim.tests == stated]
        plain, changed = [c.holds for c in own if not c.change], [c for c in own if c.change]
        if plain and all(plain):
            found[stated] = "Reproduces"
        elif changed and all(claim.holds for claim in changed):
            found[stated] = f"Needs a change: {changed[0].change}"
        elif any(plain):
            found[stated] = f"In part: {sum(plain)} of {len(plain)} measurements hold"
        else:
            found[stated] = "Does not reproduce"
    return found


def line_fit(x: ArrayLike, by_seed: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """The least-squares slope and R² along the last dimension."""
    run, rise = (np.asarray(v, dtype=float) for v in (x, by_seed))
    with np.errstate(invalid="ignore", divide="ignore"):
        run, rise = run - run.mean(), rise - rise.mean(axis=-1, keepdims=True)
        slope = rise @ run / (run @ run)
        return slope, slope**2 * (run @ run) / np.square(rise).sum(axis=-1)
