"""From a verdict to the `Result` that a user sees."""

import math
from dataclasses import dataclass

from torch import Tensor

from tdformer.evaluation.census import Census
from tdformer.evaluation.interval import Margin
from tdformer.evaluation.result import Result, ValueFunction
from tdformer.evaluation.settings import Settings
from tdformer.evaluation.verdict import Verdict


@dataclass(frozen=True)
class Starts:
    """What to average over: the user's `states`, or some `episodes` (a mask), or else all."""

    states: Tensor | None = None
    episodes: Tensor | None = None


@dataclass(frozen=True)
class Answer:
    verdict: Verdict
    function: ValueFunction | None = None
    spread: Margin | None = None
    held_out_r2: float | None = None
    coverage: float | None = None
    margin: float | None = None
    notes: tuple[str, ...] = ()

    def result(self, log: Census, settings: Settings, starts: Starts) -> Result:
        # The order of the rows matters only for finding start states.
        read = [c for c in log.warnings if starts.states is None or c.code != "unordered_rows"]
        return Result(
            value=self.verdict.value,
            interval=self.verdict.interval,
            warnings=self.verdict.caveats + read,
            logged_return=log.returns / log.episodes,
            held_out_r2=_if_finite(self.held_out_r2),
            gamma=settings.gamma,
            horizon=settings.horizon,
            confidence=settings.confidence,
            episodes=log.episodes,
            transitions=log.transitions,
            coverage=_if_finite(self.coverage),
            history=settings.history,
            seed=settings.seed,
            method=settings.method,
            depth=settings.depth,
            margin=_if_finite(self.margin),
            assumptions=[*log.assumptions, *self.notes],
            _function=None if self.verdict.value is None else self.function,
        )


def _if_finite(number: float | None) -> float | None:
    return number if number is not None and math.isfinite(number) else None
