"""Backtests: the model's forecasts along logged actions, against what was measured."""

from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdformer.api.model.baseline import ORDER, linear_forecasts
from tdformer.api.model.subject import Subject
from tdformer.logs.columns import Floats
from tdformer.support.messages import InputError
from tdformer.world.base import Starts
from tdformer.world.rollouts import Rollout
from tdformer.world.steps import Steps

_MOST_STARTS = 200
_RUNS = 39  # from each start. A further one then falls between the second from each end 9 in 10
_ROUNDING = 1e-6  # of a column's spread: a value this near the band is in it
_NOISE_STREAM = 34


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Backtest:
    """A backtest has a row for each number of steps ahead, and a column for each of the state's.

    Columns of text have NaN. `WorldModel.backtest` makes it.

    Attributes:
        starts: the number of forecasts.
        errors: the root-mean-square errors of the model's mean forecast, (steps, d).
        baselines: likewise those of holding the "last value", and of a "linear" model, ARX(5).
        coverage: the share of the measured values within the model's 90% band, (steps, d).
    """

    state_names: tuple[str, ...]
    starts: int
    errors: Floats
    baselines: dict[str, Floats]
    coverage: Floats

    def to_dict(self) -> dict[str, Any]:
        """Return the same as plain data for JSON, with None for NaN."""
        return {
            "state_names": list(self.state_names),
            "starts": self.starts,
            "errors": _plain(self.errors),
            "baselines": {name: _plain(errors) for name, errors in self.baselines.items()},
            "coverage": _plain(self.coverage),
        }

    def __repr__(self) -> str:
        lines = [f"Errors {len(self.errors)} steps ahead, from {self.starts} starts:"]
        for place, name in enumerate(self.state_names):
            others = (f"{kind} {x[-1, place]:.3g}" for kind, x in self.baselines.items())
            lines.append(
                f"  {name!r}: model {self.errors[-1, place]:.3g}, {', '.join(others)}; "
                f"the 90% band held {self.coverage[-1, place]:.0%}"
            )
        return "\n".join(lines)


def backtested(subject: Subject, log: Any, ahead: int) -> Backtest:
    is_own = log is None
    steps = subject.steps if is_own else subject.steps_of(log)
    rows = _starts(subject, steps, ahead, is_own)
    if is_own:
        members = steps.fold[rows, None].expand(-1, _RUNS)
        linear = _held_out_linear(subject, rows, ahead)
    else:
        members = (torch.arange(_RUNS) % subject.model.members).expand(len(rows), -1)
        linear = linear_forecasts(subject, torch.arange(len(subject.steps)), steps, rows, ahead)

    width = subject.schema.width
    real = steps.next_states[rows + torch.arange(ahead)[:, None], :width]
    mean, low, high = _forecasts(subject, steps, rows, members, ahead)
    slack = _ROUNDING * subject.steps.states[:, :width].std(dim=0, correction=0)
    is_within = (low - slack <= real) & (real <= high + slack)
    is_text = np.array(subject.schema.category_counts[:width]) > 0

    def errors_of(forecasts: Tensor) -> Floats:
        return np.where(is_text, np.nan, (forecasts - real).square().mean(dim=1).sqrt().numpy())

    return Backtest(
        state_names=subject.names,
        starts=len(rows),
        errors=errors_of(mean),
        baselines={
            "last value": errors_of(steps.states[rows, :width]),
            "linear": errors_of(linear),
        },
        coverage=np.where(is_text, np.nan, is_within.double().mean(dim=1).numpy()),
    )


def _starts(subject: Subject, steps: Steps, ahead: int, is_own: bool) -> Tensor:
    """Return evenly spaced rows from which the state is known for `ahead` steps."""
    rows = (steps.steps_after >= ahead - 1).nonzero()[:, 0]
    rows = rows[~steps.terminated[rows + ahead - 1]]
    if is_own:
        rows = rows[steps.fold[rows] < subject.model.members]
    if not len(rows):
        raise InputError(f"No run of the log goes on for {ahead:,} steps. Give fewer `steps`.")

    # Where the log allows, a forecast has all the past that is read, and stays in its fold.
    lags = subject.model.inputs.lags
    has_past = steps.steps_before[rows] >= max(lags.states, lags.actions, ORDER - 1)
    rows = rows[has_past] if has_past.any() else rows
    part = (steps.fold != steps.fold.roll(1)).cumsum(dim=0)
    stays = part[rows] == part[rows + ahead - 1]
    rows = rows[stays] if stays.any() else rows
    return rows[torch.linspace(0, len(rows) - 1, min(_MOST_STARTS, len(rows))).long()]


def _forecasts(
    subject: Subject, steps: Steps, rows: Tensor, members: Tensor, ahead: int
) -> tuple[Tensor, ...]:
    """Return the mean and the ends of the band, each (ahead, N, d). `members` is (N, runs)."""
    model = subject.model.along(steps) if len(subject.exogenous) else subject.model
    each_run = rows.repeat_interleave(_RUNS)
    logged_actions = (steps.actions[each_run + k] for k in range(ahead))
    rng = subject.fit.settings.rng(_NOISE_STREAM)
    rollout = Rollout(
        model,
        model.reset(Starts.logged(steps, each_run), members.flatten()),
        act=lambda state, runs: next(logged_actions),
        draw=lambda runs: torch.from_numpy(rng.random(len(runs))),
    )
    summaries = []
    for moment in islice(rollout, ahead):
        observations = moment.step.next_state.observations[:, : subject.schema.width]
        ordered = observations.unflatten(0, members.shape).sort(dim=1).values
        summaries.append(torch.stack([ordered.mean(dim=1), ordered[:, 1], ordered[:, -2]]))
    return torch.stack(summaries, dim=1).unbind()


def _held_out_linear(subject: Subject, rows: Tensor, ahead: int) -> Tensor:
    """Forecast from each fold's rows by a fit to the other folds, as the model's members do."""
    steps = subject.steps
    forecasts = steps.states.new_empty(ahead, len(rows), subject.schema.width)
    for fold in steps.fold[rows].unique():
        others = (steps.fold != fold).nonzero()[:, 0]
        if not len(others):
            raise InputError("The log is too small to hold a part out. Give another as `log`.")
        is_in = steps.fold[rows] == fold
        forecasts[:, is_in] = linear_forecasts(subject, others, steps, rows[is_in], ahead)
    return forecasts


def _plain(table: Floats) -> list[list[float | None]]:
    return [[x if np.isfinite(x) else None for x in row] for row in table.tolist()]
