"""The baseline: least squares on lags of the states and actions, simulated in closed loop.

It is told the true reward, the logging policy, and which columns are exogenous or a clock. An
informed model is also told that setpoints, prices and the controller's memory do not drive the
process. It then learns the actions' effect from setpoint changes too, and not just from the dither.
Shapes: T rows, N runs, d state columns, k actions.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np

from benchmarks.plants.simulation import GAMMA, HORIZON, Controller, Plant, dithered, policies

_ORDERS = (1, 2, 4, 8, 16)  # of states, and of actions
_LONGEST = max(_ORDERS)
_FORECAST_STEPS = 20
_HELD_OUT = 0.3
_RIDGE = 1e-8  # only for columns that repeat others, as the last action may
_NOT_PHYSICAL = ("sp", "price", "e_prev", "op_prev")  # how those columns' names start
_START_EVERY = 10  # rows
_REWIND = 960  # rows to go back at the log's end, which are whole days for every clock here


@dataclass(frozen=True)
class Signals:
    """A log as standardised regressors: the modelled states, the exogenous ones, the actions."""

    values: np.ndarray  # (T, signals)
    mean: np.ndarray
    scale: np.ndarray
    modelled: list[int]  # the state columns that come first
    actions: int  # how many come last
    is_physical: np.ndarray  # (signals,), whether it may drive the process

    @classmethod
    def of(
        cls, plant: Plant, observations: np.ndarray, actions: np.ndarray, informed: bool = False
    ) -> "Signals":
        modelled = [i for i, name in enumerate(plant.names) if name not in plant.exogenous]
        columns = {plant.names[i]: observations[:, i] for i in modelled}
        for name in plant.exogenous:
            column = observations[:, plant.names.index(name)]
            if name == "hour":
                columns |= {"sin": np.sin(column * np.pi / 12), "cos": np.cos(column * np.pi / 12)}
            else:
                columns[name] = column
        raw = np.column_stack([*columns.values(), actions])
        is_physical = np.ones(raw.shape[1], bool)
        if informed:
            is_physical[: len(columns)] = [not name.startswith(_NOT_PHYSICAL) for name in columns]
        mean, scale = raw.mean(axis=0), raw.std(axis=0)
        scale[scale == 0] = 1
        return cls(
            values=(raw - mean) / scale,
            mean=mean,
            scale=scale,
            modelled=modelled,
            actions=actions.shape[1],
            is_physical=is_physical,
        )

    def windows(self, rows: np.ndarray) -> np.ndarray:
        """Return (lags, N, signals), the newest first. The first row stands for earlier ones."""
        return self.values[np.maximum(rows - np.arange(_LONGEST)[:, None], 0)]


@dataclass(frozen=True)
class Arx:
    """The next modelled states are `intercept` plus the sum over lags of signals @ `weights`."""

    orders: tuple[int, int]  # of states, and of actions
    weights: np.ndarray  # (lags, signals, modelled)
    intercept: np.ndarray

    def predict(self, windows: np.ndarray) -> np.ndarray:
        lags = max(self.orders)
        return self.intercept + (windows[:lags] @ self.weights[:lags]).sum(axis=0)


class LeastSquares:
    """The normal equations of the longest model, which hold those of every shorter one."""

    def __init__(self, signals: Signals, rows: np.ndarray) -> None:
        self.signals = signals
        inputs = signals.windows(rows).transpose(1, 0, 2).reshape(len(rows), -1)
        targets = signals.values[rows + 1, : len(signals.modelled)]
        self.input_mean, self.target_mean = inputs.mean(axis=0), targets.mean(axis=0)
        inputs -= self.input_mean
        self.gram = inputs.T @ inputs / len(rows)
        self.moments = inputs.T @ targets / len(rows)

    def solve(self, orders: tuple[int, int]) -> Arx:
        is_used = np.zeros((_LONGEST, self.signals.values.shape[1]), bool)
        is_used[: orders[0], : -self.signals.actions] = True
        is_used[: orders[1], -self.signals.actions :] = True
        is_physical = self.signals.is_physical
        is_process = is_physical[: len(self.target_mean)]
        weights = np.where(is_process, self._weights(is_used & is_physical), self._weights(is_used))
        intercept = self.target_mean - self.input_mean @ weights
        return Arx(orders, weights.reshape(*is_used.shape, -1), intercept)

    def _weights(self, is_used: np.ndarray) -> np.ndarray:
        used = np.flatnonzero(is_used)
        gram = self.gram[np.ix_(used, used)] + _RIDGE * np.eye(len(used))
        weights = np.zeros_like(self.moments)
        weights[used] = np.linalg.solve(gram, self.moments[used])
        return weights


def forecast_error(model: Arx, signals: Signals, rows: np.ndarray) -> float:
    """Return the mean squared error of forecasts over many steps, along the logged actions."""
    width = len(signals.modelled)
    windows = signals.windows(rows)
    errors = []
    for step in range(1, _FORECAST_STEPS + 1):
        newest = signals.values[rows + step]
        forecast = model.predict(windows)
        errors.append(np.mean((forecast - newest[:, :width]) ** 2))
        newest[:, :width] = forecast
        windows = np.concatenate([newest[None], windows[:-1]])
    return float(np.mean(errors))


def fit(signals: Signals) -> Arx:
    """Choose the orders on the end of the log, and then fit to all of it."""
    rows = np.arange(_LONGEST, len(signals.values) - 1)
    split = round((1 - _HELD_OUT) * len(rows))
    early = LeastSquares(signals, rows[:split])
    held_out = rows[split:-_FORECAST_STEPS:5]
    orders = min(
        product(_ORDERS, repeat=2), key=lambda x: forecast_error(early.solve(x), signals, held_out)
    )
    return LeastSquares(signals, rows).solve(orders)


class ClosedLoop:
    """The fitted model, in which controllers are valued with common random numbers.

    Residuals are resampled by whole rows, and exogenous columns follow the log from each start.
    """

    def __init__(
        self, plant: Plant, observations: np.ndarray, actions: np.ndarray, informed: bool = False
    ) -> None:
        self.plant = plant
        self.observations = observations
        self.signals = Signals.of(plant, observations, actions, informed)
        self.model = fit(self.signals)
        fitted = np.arange(_LONGEST, len(actions) - 1)
        following = self.signals.values[fitted + 1, : len(self.signals.modelled)]
        self.residuals = following - self.model.predict(self.signals.windows(fitted))

    def value(
        self,
        control: Controller,
        dither: np.ndarray,
        every: int = _START_EVERY,
        steps: int = HORIZON,
    ) -> float:
        """Return the mean discounted reward, from one start in `every` rows."""
        plant, signals, model = self.plant, self.signals, self.model
        width, k = len(signals.modelled), signals.actions
        length = len(self.observations)
        rng = np.random.default_rng(0)
        rows, value = np.arange(every // 2, length, every), 0.0
        windows = signals.windows(rows)[: max(model.orders)]
        for step in range(steps):
            seen = self.observations[rows]
            states = windows[0, :, :width]
            seen[:, signals.modelled] = signals.mean[:width] + signals.scale[:width] * states
            chosen = dithered(plant, control(seen), dither, rng)
            value += GAMMA**step * plant.reward(seen, chosen).mean()
            windows[0, :, -k:] = (chosen - signals.mean[-k:]) / signals.scale[-k:]

            rows = np.where(rows + 1 < length, rows + 1, rows + 1 - _REWIND)
            newest = signals.values[rows]
            noise = self.residuals[rng.integers(len(self.residuals), size=len(rows))]
            newest[:, :width] = model.predict(windows) + noise
            windows = np.concatenate([newest[None], windows[:-1]])
        return value


def arx_values(
    plant: Plant, observations: np.ndarray, actions: np.ndarray, informed: bool = False
) -> np.ndarray:
    """Return each policy's value in the fitted model."""
    loop = ClosedLoop(plant, observations, actions, informed)
    return np.array([loop.value(*policy) for policy in policies(plant).values()])
