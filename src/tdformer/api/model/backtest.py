"""Backtests: the model's forecasts along logged actions, against what was measured."""

from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdformer.api.model.baseline import ORDER, linear_forecasts
from tdformer.api.model.subject import Subject
from tdformer.logs.columns import Floats
from tdformer.support.files import Inputs
from tdformer.support.messages import InputError
from tdformer.world.base import Model, Starts
from tdformer.world.learned.inputs import Lags
from tdformer.world.rollouts import Rollout
from tdformer.world.steps import Steps
from tdformer.world.tracks import Column

_MOST_STARTS = 200
_RUNS = 39  # from each start. A further one then falls between the second from each end 9 in 10
_WINDOWS = 6  # forecasts in a row, for a chart
_ROUNDING = 1e-6  # of a column's spread: a value this near the band is in it
_NOISE_STREAM = 34


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Backtest:
    """A backtest has a row for each number of steps ahead, and a column for each of the state's.

    `WorldModel.backtest` makes it. The error of a column of text is its share of wrong labels, and
    it has NaN for the linear model and the band.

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
    _columns: list[Column]
    _exogenous: list[int]
    _measured: Floats  # a stretch of one run, (steps, d)
    _windows: Floats  # one forecast after another along it, (windows, 3, steps, d)
    _inputs: Inputs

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
            lines.append(f"  {name!r}: {self._described(place)}")
        return "\n".join(lines)

    def _described(self, place: int) -> str:
        own, held = self.errors[-1, place], self.baselines["last value"][-1, place]
        if place in self._exogenous:
            return "exogenous, and so taken from the log"
        if self._columns[place].labels:
            return f"model {own:.0%} wrong, last value {held:.0%}"
        return (
            f"model {own:.3g}, last value {held:.3g}, linear "
            f"{self.baselines['linear'][-1, place]:.3g}; the 90% band held "
            f"{self.coverage[-1, place]:.0%}"
        )


def backtested(subject: Subject, log: Any, ahead: int) -> Backtest:
    is_own = log is None
    steps = subject.steps if is_own else subject.steps_of(log)
    possible = _starts(subject, steps, ahead, is_own)
    rows = possible[torch.linspace(0, len(possible) - 1, min(_MOST_STARTS, len(possible))).long()]
    if is_own:
        linear = _held_out_linear(subject, rows, ahead)
    else:
        linear = linear_forecasts(subject, torch.arange(len(subject.steps)), steps, rows, ahead)

    width = subject.schema.width
    drawn = _one_after_another(possible, steps, ahead)
    every = _forecasts(subject, steps, torch.cat([rows, drawn]), ahead, is_own)
    typical, low, high = every[:, :, : len(rows)]
    real = steps.next_states[rows + torch.arange(ahead)[:, None], :width]
    slack = _ROUNDING * subject.steps.states[:, :width].std(dim=0, correction=0)
    is_within = (low - slack <= real) & (real <= high + slack)
    is_text = _is_text(subject).numpy()

    def errors_of(forecasts: Tensor) -> Floats:
        wrong = (forecasts != real).double().mean(dim=1)
        return np.where(is_text, wrong, (forecasts - real).square().mean(dim=1).sqrt())

    first, stop = int(drawn[0]), int(drawn[-1]) + ahead
    measured = torch.cat([steps.states[first : first + 1], steps.next_states[first:stop]])
    return Backtest(
        state_names=subject.names,
        starts=len(rows),
        errors=errors_of(typical),
        baselines={
            "last value": errors_of(steps.states[rows, :width]),
            "linear": np.where(is_text, np.nan, errors_of(linear)),
        },
        coverage=np.where(is_text, np.nan, is_within.double().mean(dim=1).numpy()),
        _columns=subject.columns[:width],
        _exogenous=subject.exogenous.tolist(),
        _measured=measured[:, :width].numpy(),
        _windows=every[:, :, len(rows) :].permute(2, 0, 1, 3).numpy(),
        _inputs=subject.fit.parts.source.files,
    )


def _starts(subject: Subject, steps: Steps, ahead: int, is_own: bool) -> Tensor:
    """Return the rows from which the state is known for `ahead` steps."""
    rows = (steps.steps_after >= ahead - 1).nonzero()[:, 0]
    rows = rows[~steps.terminated[rows + ahead - 1]]
    if is_own and subject.learned:
        rows = rows[steps.fold[rows] < subject.learned.members]
    if not len(rows):
        raise InputError(f"No run of the log goes on for {ahead:,} steps. Give fewer `steps`.")

    # Where most can, a forecast has all the past that is read. Where any can, it keeps to its fold.
    lags = subject.learned.inputs.lags if subject.learned else Lags()
    has_past = steps.steps_before[rows] >= max(lags.states, lags.actions, ORDER - 1)
    rows = rows[has_past] if has_past.double().mean() > 0.5 else rows
    part = (steps.fold != steps.fold.roll(1)).cumsum(dim=0)
    stays = part[rows] == part[rows + ahead - 1]
    return rows[stays] if stays.any() else rows


def _one_after_another(possible: Tensor, steps: Steps, ahead: int) -> Tensor:
    """Return a few of the `possible` starts, each where the forecast before it ends."""
    chains = possible[:, None] + ahead * torch.arange(_WINDOWS)
    is_in_run = chains - possible[:, None] <= steps.steps_after[possible, None]
    lengths = (torch.isin(chains, possible) & is_in_run).cumprod(dim=1).sum(dim=1)
    return chains[lengths.argmax(), : lengths.max()]


def _forecasts(subject: Subject, steps: Steps, rows: Tensor, ahead: int, is_own: bool) -> Tensor:
    """Return the mean, or the likeliest label, and the ends of the band, (3, ahead, N, d).

    Each of the model's own steps is forecast without its fold.
    """
    learned, fold = subject.learned, steps.fold[rows]
    if learned:
        model = learned.along(steps) if len(subject.exogenous) else learned
        members = fold.repeat_interleave(_RUNS)
        if not is_own:
            model, members = model.in_doubt(), torch.arange(len(members)) % learned.members
        return _summaries(subject, model, Starts.logged(steps, rows), ahead, members)
    if not is_own:
        return _summaries(subject, subject.model, Starts.logged(steps, rows), ahead)
    found = steps.states.new_empty(3, ahead, len(rows), subject.schema.width)
    weights = torch.ones_like(steps.durations) if steps.weights is None else steps.weights
    for own in fold.unique():
        counts = subject.counts_of(replace(steps, weights=weights * (steps.fold != own)))
        starts = Starts.logged(steps, rows[fold == own])
        found[:, :, fold == own] = _summaries(subject, counts, starts, ahead)
    return found


def _summaries(
    subject: Subject, model: Model, starts: Starts, ahead: int, members: Tensor | None = None
) -> Tensor:
    """Follow the logged actions several times from each start, and summarise as `_forecasts`."""
    each_run = starts[torch.arange(len(starts)).repeat_interleave(_RUNS)]
    steps, rows = each_run.steps, each_run.rows
    assert steps is not None
    assert rows is not None
    logged_actions = (steps.actions[rows + k] for k in range(ahead))
    rng = subject.fit.settings.rng(_NOISE_STREAM)
    rollout = Rollout(
        model,
        model.reset(each_run, members),
        act=lambda state, runs: next(logged_actions),
        draw=lambda runs: torch.from_numpy(rng.random(len(runs))),
    )
    summaries = []
    for moment in islice(rollout, ahead):
        observations = moment.step.next_state.observations[:, : subject.schema.width]
        ordered = observations.unflatten(0, (-1, _RUNS)).sort(dim=1).values
        typical = ordered.mode(dim=1).values.where(_is_text(subject), ordered.mean(dim=1))
        summaries.append(torch.stack([typical, ordered[:, 1], ordered[:, -2]]))
    return torch.stack(summaries, dim=1)


def _is_text(subject: Subject) -> Tensor:
    return torch.tensor(subject.schema.category_counts[: subject.schema.width]) > 0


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
