"""Plants that are drawn from parts which combine freely.

Each of k loops has a valve, a dead time and a chain of first-order lags, whose last is measured.
Inside, a valve runs from 0 to 1 and the steady gain is about 1. The log has other units.
"""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from benchmarks.cache import Arrays
from benchmarks.plants.simulation import Controller

# A choice that is listed twice is drawn twice as often.
PARTS = {
    "control": ("PI", "PI", "proportional", "schedule"),
    "loops": ("1", "1", "1", "1", "2", "2", "3"),
    "dynamics": ("first order", "second order", "third order", "oscillating", "inverse response"),
    "dead time": ("none", "short", "short", "long", "long"),
    "bend": ("none", "curved valve", "fading valve", "curved loss"),
    "saturation": ("rare", "rare", "frequent"),
    "load": ("slight", "drifting", "drifting", "steps"),
    "weather": ("none", "none", "drifting", "daily"),
    "sensors": ("output", "output", "inner too"),
    "error cost": ("absolute", "squared", "outside a band"),
}
_DEAD_TIMES = {"none": (0, 1), "short": (1, 5), "long": (5, 13)}
_STEPS_A_DAY = 96
_BUSY_HOURS = (7, 19)
_PEAK_HOURS = (16, 20)
_PRICES = {"night": 0.5, "day": 1.0, "peak": 2.0}


def drawn_parts(rng: Generator) -> dict[str, str]:
    parts = {name: str(rng.choice(choices)) for name, choices in PARTS.items()}
    if parts["control"] == "schedule":
        parts["weather"] = "daily"
        parts["error cost"] = "outside a band"
    if parts["dynamics"] == "first order":
        parts["sensors"] = "output"
    return parts


def log_uniform(rng: Generator, low: float, high: float, size: int | None = None) -> np.ndarray:
    return np.exp(rng.uniform(np.log(low), np.log(high), size))


class Unit(NamedTuple):
    """The log shows `offset + scale * x` for the plant's own x."""

    offset: np.ndarray | float
    scale: np.ndarray | float


class GeneratedPlant:
    """A `Plant`. Every array of its state is (N, k) or (N, 1), but for `lags` and `pipe`."""

    def __init__(self, seed: int) -> None:
        rng = np.random.default_rng([seed, 0])
        self.parts = drawn_parts(rng)
        self.loops = int(self.parts["loops"])
        self._draw_dynamics(rng)
        self._draw_disturbances(rng)
        self._draw_costs(rng)
        self._draw_columns(rng)
        self._draw_controllers(rng)

    def _draw_dynamics(self, rng: Generator) -> None:
        k, kind = self.loops, self.parts["dynamics"]
        order = {"first order": 1, "third order": 3}.get(kind, 2)
        shares = np.vstack([rng.uniform(0.1, 0.6, (order - 1, k)), np.ones(k)])
        self.time_constants = shares * log_uniform(rng, 5, 30, k)  # (order, k), the slowest last
        self.rates = 1 - np.exp(-1 / self.time_constants)
        self.dead_times = rng.integers(*_DEAD_TIMES[self.parts["dead time"]], size=k)
        self.feedback = rng.uniform(1, 2.5) if kind == "oscillating" else 0.0
        self.inverse = rng.uniform(0.5, 1.2) if kind == "inverse response" else 0.0
        self.coupling = np.eye(k) + (1 - np.eye(k)) * rng.uniform(-0.2, 0.4, (k, k)) / max(k - 1, 1)
        self.curvature = rng.uniform(0.3, 0.7)

    def _draw_disturbances(self, rng: Generator) -> None:
        is_slight = self.parts["load"] == "slight"
        self.load_size = rng.uniform(0.003, 0.01) if is_slight else rng.uniform(0.02, 0.06)
        self.load_steps = log_uniform(rng, 30, 300)
        self.sensor_noise = log_uniform(rng, 0.0005, 0.006)
        self.weather_effect = rng.uniform(0.03, 0.08, self.loops)
        self.weather_steps = log_uniform(rng, 30, 200)
        self.setpoint_steps = log_uniform(rng, 50, 200)
        self.setpoint_range = rng.uniform(0.06, 0.18)
        self.level = rng.uniform(0.4, 0.6)
        if self.parts["saturation"] == "frequent":
            self.level = 0.92 - self.setpoint_range

    def _draw_costs(self, rng: Generator) -> None:
        self.is_cost = bool(rng.random() < 0.4)
        self.money = log_uniform(rng, 0.1, 1000)
        self.move_cost = log_uniform(rng, 0.05, 0.8)
        self.effort_cost = rng.uniform(0.02, 0.3)
        self.discomfort_cost = rng.uniform(8, 20)
        self.band = rng.uniform(0.01, 0.03)

    def _draw_columns(self, rng: Generator) -> None:
        k, parts = self.loops, self.parts
        scale = log_uniform(rng, 0.5, 500, k)
        reading = Unit(offset=scale * rng.uniform(-0.5, 5, k), scale=scale)
        # Per cent, a fraction, milliamperes, a speed, and a valve that acts in reverse.
        valves = np.array([(0, 100), (0, 1), (4, 16), (600, 2400), (100, -100)], float)
        self.valve = Unit(*valves[rng.integers(len(valves), size=k)].T)
        ends = [self.valve.offset, self.valve.offset + self.valve.scale]
        self.low, self.high = np.sort(ends, axis=0)

        self.units = {"pv": reading}
        if parts["control"] != "schedule":
            self.units["sp"] = reading
        if parts["control"] == "PI":
            self.units |= {"e_prev": Unit(0.0, scale), "op_prev": self.valve}
        if parts["sensors"] == "inner too":
            self.units["inner"] = reading
        if parts["weather"] != "none":
            self.units["weather"] = Unit(rng.uniform(0, 25), rng.uniform(2, 5))
        if parts["weather"] == "daily":
            self.units["hour"] = Unit(0.0, 1.0)
        if parts["control"] == "schedule":
            self.units["price"] = Unit(0.0, log_uniform(rng, 0.1, 100))

        self.names, self.exogenous, self.columns = [], [], {}
        for signal in self.units:
            is_single = k == 1 or signal in ("weather", "hour", "price")
            names = [signal] if is_single else [f"{signal}_{loop}" for loop in range(k)]
            self.columns[signal] = slice(len(self.names), len(self.names) + len(names))
            self.names += names
            if signal in ("sp", "weather", "hour", "price"):
                self.exogenous += names
        self.seconds = int(rng.choice([1, 5, 10, 60]))
        if parts["weather"] == "daily":
            self.seconds = 86_400 // _STEPS_A_DAY

    def _draw_controllers(self, rng: Generator) -> None:
        """Gains are multiples of a tight tuning by Skogestad's half rule."""
        faster = self.time_constants[:-1]
        lag = (self.time_constants[-1] + faster.sum(axis=0) / 2) / (1 + self.feedback)
        delay = self.dead_times + 1 + faster.sum(axis=0) * (0.5 + self.inverse)
        kp = np.minimum(lag / (2 * delay), 4)
        ki = kp / np.minimum(lag + self.feedback * delay / 2, 8 * delay)
        caution = rng.uniform(0.4, 0.8)

        def about(x: float) -> float:
            return x * rng.uniform(0.85, 1.15)

        if self.parts["control"] == "PI":
            # The velocity form adds its dither up, so it needs less.
            dither = log_uniform(rng, 0.002, 0.01)
            multiples = {
                "sluggish": (0.5, 0.4),
                "little integral": (1.4, 0.45),
                "much integral": (0.7, 1.6),
                "firmer": (1.4, 1.2),
                "tight": (2.0, 1.8),
                "aggressive": (2.6, 3.4),
            }
            self.incumbent = self._pi(caution * kp, caution * ki)
            self.candidates = {
                name: self._pi(about(p) * caution * kp, about(i) * caution * ki)
                for name, (p, i) in multiples.items()
            }
            self.family = lambda p, i: self._pi(p * caution * kp, i * caution * ki)
            self.ranges = {"p": (0.25, 6), "i": (0.25, 6)}
        elif self.parts["control"] == "proportional":
            dither = log_uniform(rng, 0.01, 0.04)
            forward = rng.uniform(0.4, 0.7)
            self.incumbent = self._proportional(caution * kp, forward)
            self.candidates = {
                "sluggish": self._proportional(about(0.3) * caution * kp, about(0.6) * forward),
                "no feedforward": self._proportional(caution * kp, 0.0),
                "feedforward": self._proportional(caution * kp, about(1.0)),
                "biased": self._proportional(caution * kp, forward, bias=about(-0.05)),
                "firmer": self._proportional(about(2) * caution * kp, forward),
                "tight": self._proportional(about(1.5) * kp, about(0.9)),
            }
            self.family = lambda p, forward: self._proportional(p * caution * kp, forward)
            self.ranges = {"p": (0.25, 6), "forward": (0, 1.5)}
        else:
            dither = log_uniform(rng, 0.015, 0.05)
            usual = {
                "gain": about(1.2) * kp,
                "margin": rng.uniform(0.01, 0.06),
                "setback": rng.uniform(0.06, 0.15),
                "start": rng.uniform(3, 6),
                "shed": 0.0,
            }
            changes = {
                "warmer": {"margin": usual["margin"] + about(0.04)},
                "cooler": {"margin": usual["margin"] - about(0.04)},
                "early": {"start": usual["start"] - about(2.5)},
                "late and deep": {"start": usual["start"] + about(1.5), "setback": about(0.2)},
                "no setback": {"setback": 0.0},
                "sheds the peak": {"shed": about(0.08), "gain": about(1.6) * kp},
            }
            self.incumbent = self._schedule(**usual)
            self.candidates = {name: self._schedule(**usual | x) for name, x in changes.items()}
            self.family = lambda **changed: self._schedule(**usual | changed)
            self.ranges = {"margin": (-0.05, 0.12), "setback": (0, 0.25), "start": (0, 7)}
        self.dither = dither * (self.high - self.low)

    def _pi(self, kp: np.ndarray, ki: np.ndarray) -> Controller:
        def control(observations: np.ndarray) -> np.ndarray:
            error = self._read(observations, "sp") - self._read(observations, "pv")
            change = kp * (error - self._read(observations, "e_prev")) + ki * error
            return self._action(self._read(observations, "op_prev") + change)

        return control

    def _proportional(self, gain: np.ndarray, forward: float, bias: float = 0.0) -> Controller:
        def control(observations: np.ndarray) -> np.ndarray:
            setpoint = self._read(observations, "sp")
            demand = setpoint - self.level
            if "weather" in self.units:
                demand = demand - self.weather_effect * self._read(observations, "weather")
            error = setpoint - self._read(observations, "pv")
            return self._action(self.level + bias + forward * demand + gain * error)

        return control

    def _schedule(
        self, gain: np.ndarray, margin: float, setback: float, start: float, shed: float
    ) -> Controller:
        def control(observations: np.ndarray) -> np.ndarray:
            hour = self._read(observations, "hour")
            is_night = (hour < start) | (hour >= _BUSY_HOURS[1])
            is_dear = self._read(observations, "price") > 1.5 * _PRICES["day"]
            target = self.level + margin - setback * is_night - shed * is_dear
            demand = target - 0.5 * self.weather_effect * self._read(observations, "weather")
            return self._action(demand + gain * (target - self._read(observations, "pv")))

        return control

    def _read(self, observations: np.ndarray, signal: str) -> np.ndarray:
        """Return a signal's columns in the plant's own units."""
        unit = self.units[signal]
        return (np.asarray(observations, float)[:, self.columns[signal]] - unit.offset) / unit.scale

    def _action(self, opening: np.ndarray) -> np.ndarray:
        return self.valve.offset + self.valve.scale * opening.clip(0, 1)

    def _opening(self, actions: np.ndarray) -> np.ndarray:
        return (actions - self.valve.offset) / self.valve.scale

    def reset(self, rng: Generator) -> Arrays:
        steady = np.full((1, self.loops), self.level)
        state = dict.fromkeys(("pv", "sp", "op_prev", "inner"), steady)
        state |= dict.fromkeys(("e_prev", "load"), np.zeros_like(steady))
        state |= dict.fromkeys(("weather", "front", "hour"), np.zeros((1, 1)))
        state["price"] = tariff(state["hour"])
        state["lags"] = np.full((1, *self.rates.shape), self.level)
        state["pipe"] = np.full((1, self.dead_times.max(), self.loops), self.level)
        return state

    def observe(self, state: Arrays) -> np.ndarray:
        shown = [unit.offset + unit.scale * state[name] for name, unit in self.units.items()]
        return np.concatenate(shown, axis=1)

    def step(self, state: Arrays, actions: np.ndarray, rng: Generator) -> Arrays:
        opening = self._opening(actions)
        pipe = np.concatenate([opening[:, None], state["pipe"]], axis=1)  # the newest first
        lags = self._next_lags(state, arrived=pipe[:, self.dead_times, np.arange(self.loops)])
        output = lags[:, -1]
        if self.inverse:
            # A zero in the right half-plane: the output first moves against the faster lag.
            share = self.inverse * self.time_constants[0] / self.time_constants[-1]
            output = output - share * (lags[:, 0] - output)
        after = state | self._next_disturbances(state, rng)
        after |= {"lags": lags, "pipe": pipe[:, :-1], "op_prev": opening}
        after["e_prev"] = state["sp"] - state["pv"]
        after["pv"] = output + self.sensor_noise * rng.normal(size=output.shape)
        if "inner" in self.units:
            after["inner"] = lags[:, 0] + self.sensor_noise * rng.normal(size=output.shape)
        return after

    def _next_lags(self, state: Arrays, arrived: np.ndarray) -> np.ndarray:
        lags = state["lags"].copy()
        flow = arrived - self.level
        if self.parts["bend"] == "curved valve":
            flow = flow + self.curvature * flow**2
        elif self.parts["bend"] == "fading valve":
            flow = np.tanh(3 * self.curvature * flow) / (3 * self.curvature)
        drive = self.level + flow @ self.coupling + state["load"]
        drive = drive + self.weather_effect * state["weather"]
        if self.parts["bend"] == "curved loss":
            drive = drive - 1.5 * self.curvature * (lags[:, -1] - self.level) ** 2
        drive = drive + self.feedback * (drive - lags[:, -1])
        for stage, rate in enumerate(self.rates):
            lags[:, stage] += rate * (drive - lags[:, stage])
            drive = lags[:, stage]
        return lags

    def _next_disturbances(self, state: Arrays, rng: Generator) -> Arrays:
        moved = {}
        if self.parts["load"] == "steps":
            moved["load"] = jumped(state["load"], self.load_steps, 0.0, 1.7 * self.load_size, rng)
        else:
            moved["load"] = drifted(state["load"], self.load_steps, self.load_size, rng)
        if "sp" in self.units:
            moved["sp"] = jumped(
                state["sp"], self.setpoint_steps, self.level, self.setpoint_range, rng
            )
        if "weather" in self.units:
            moved["front"] = drifted(state["front"], self.weather_steps, 0.8, rng)
            moved["weather"] = moved["front"]
        if "hour" in self.units:
            moved["hour"] = (state["hour"] + 24 / _STEPS_A_DAY) % 24
            moved["weather"] = moved["front"] - np.cos(2 * np.pi * (moved["hour"] - 4) / 24)
        if "price" in self.units:
            moved["price"] = tariff(moved["hour"])
        return moved

    def reward(self, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        opening = self._opening(actions)
        output = self._read(observations, "pv")
        if self.parts["control"] == "schedule":
            is_busy = between(self._read(observations, "hour"), _BUSY_HOURS)
            too_low = np.maximum(self.level - output, 0)
            too_high = np.maximum(output - self.level - 4 * self.band, 0)
            bill = self._read(observations, "price") * opening
            cost = bill + self.discomfort_cost * is_busy * (too_low + too_high)
        else:
            cost = self._error_cost(np.abs(self._read(observations, "sp") - output))
            if self.parts["control"] == "PI":
                cost += self.move_cost * np.abs(opening - self._read(observations, "op_prev"))
            else:
                cost += self.effort_cost * (opening - self.level) ** 2
        return -self.money * cost.sum(axis=1)

    def _error_cost(self, error: np.ndarray) -> np.ndarray:
        if self.parts["error cost"] == "squared":
            return error**2 / self.setpoint_range
        if self.parts["error cost"] == "outside a band":
            return np.maximum(error - self.band, 0)
        return error


def drifted(x: np.ndarray, steps: float, deviation: float, rng: Generator) -> np.ndarray:
    """Take one step of an AR(1) process that forgets in about `steps`."""
    kept = 1 - 1 / steps
    return kept * x + deviation * np.sqrt(1 - kept**2) * rng.normal(size=x.shape)


def jumped(x: np.ndarray, steps: float, centre: float, reach: float, rng: Generator) -> np.ndarray:
    """Jump to a uniform draw, once in about `steps`."""
    drawn = rng.uniform(centre - reach, centre + reach, x.shape)
    return np.where(rng.random(x.shape) < 1 / steps, drawn, x)


def between(hour: np.ndarray, hours: tuple[int, int]) -> np.ndarray:
    return (hours[0] <= hour) & (hour < hours[1])


def tariff(hour: np.ndarray) -> np.ndarray:
    off_peak = np.where(hour < 6, _PRICES["night"], _PRICES["day"])
    return np.where(between(hour, _PEAK_HOURS), _PRICES["peak"], off_peak)
