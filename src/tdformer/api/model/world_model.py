"""The public model, which checks its arguments and hands each question on."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from tdformer.api.model.backtest import Backtest, backtested
from tdformer.api.model.paths import Paths, simulated
from tdformer.api.model.subject import Subject
from tdformer.support.checks import require_whole
from tdformer.support.messages import InputError
from tdformer.world.learned.closed_form import ClosedForm
from tdformer.world.learned.inputs import Lags

if TYPE_CHECKING:
    import gymnasium

_MOST_STEPS = 100_000
_MOST_RUNS = 100_000
_MOST_CELLS = 2**26  # of the paths, which then take half a gigabyte


@dataclass(frozen=True, eq=False, repr=False)
class WorldModel:
    """A world model is what was learned of how a log's state moves.

    `fit_model` and `Evaluator.model` give one. The same question always gets the same answer.
    """

    _subject: Subject
    _working: Callable[[], AbstractContextManager[None]]

    def simulate(
        self,
        policy: Any,
        steps: int,
        *,
        after: Any = None,
        future: Mapping[str, Any] | None = None,
        runs: int = 200,
    ) -> Paths:
        """Simulate some runs, each with its own noise.

        Args:
            policy: as for `evaluate`, but not columns. Or planned actions, (steps, k) or (steps,).
            after: a log with the same columns. The runs start at its last row, whose action they
                replace, and have its earlier rows as their past. By default they start where the
                model's own log has starts.
            future: for some exogenous columns, the value after each step. The others go on as they
                did in the model's log, from the row that is most like the start.
        """
        _require_count("steps", steps, _MOST_STEPS)
        _require_count("runs", runs, _MOST_RUNS)
        if runs * steps * (self._subject.schema.width + 2) > _MOST_CELLS:
            raise InputError(
                f"{runs:,} runs of {steps:,} steps would take too much memory. Give fewer `runs` "
                "or `steps`."
            )
        with self._working(), torch.no_grad():
            return simulated(self._subject, policy, int(steps), int(runs), after, future)

    def backtest(self, log: Any = None, *, steps: int = 20) -> Backtest:
        """Forecast 1 to `steps` steps ahead along logged actions, and measure the errors.

        Args:
            log: one with the same columns. By default, each part of the model's own log is
                forecast by the member of its ensemble that was fitted without that part.
        """
        _require_count("steps", steps, _MOST_STEPS)
        with self._working(), torch.no_grad():
            return backtested(self._subject, log, int(steps))

    def as_env(self) -> "gymnasium.Env[Any, Any]":
        """Return a Gymnasium environment, whose episodes begin at the log's starts.

        A discrete action is its label's place, and continuous ones span the logged range. Costs
        are negated. An episode is cut off at the length of the longest logged run, or at 1,000
        steps. `info["left_range"]` says that a step led far from all that the log shows.
        """
        from tdformer.api.model.environment import ModelEnvironment  # Gymnasium is slow to import

        with self._working():
            return ModelEnvironment(self._subject)

    def __repr__(self) -> str:
        subject = self._subject
        kind, lags, dead_time = "counts", Lags(), None
        if learned := subject.learned:
            kind, lags, dead_time = "networks", learned.inputs.lags, subject.fit.process.dead_time
            if isinstance(predictor := learned.moves.predictor, ClosedForm):
                kind = "closed form with attention" if predictor.attention else "closed form"
        parts = [
            f"kind={kind!r}",
            f"state_lags={lags.states + subject.schema.history - 1}",
            f"action_lags={lags.actions}",
            f"dead_time={dead_time}",
            f"exogenous={[subject.names[place] for place in subject.exogenous.tolist()]}",
        ]
        return f"WorldModel({', '.join(parts)})"


def _require_count(name: str, value: Any, most: int) -> None:
    require_whole(f"`{name}`", value, 1)
    if value > most:
        raise InputError(f"`{name}` is {value:,}. Give at most {most:,}.")
