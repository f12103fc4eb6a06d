"""What a plant is, and how it gives a log and true values.

Shapes: N runs side by side, d logged state columns, k actions.
"""

from collections.abc import Callable
from typing import Protocol

import numpy as np
from numpy.random import Generator

from benchmarks.cache import Arrays

Controller = Callable[[np.ndarray], np.ndarray]  # observations (N, d) to actions (N, k)

GAMMA = 0.98
HORIZON = 350  # leaves out less than 0.1% of the discounted future
ROWS = 10_000
_REPLICATES = 16  # in a batch
_STARTS = 256  # of a replicate
_THINNED_AT = (40, 80, 120, 160)  # steps
_NOISE_TARGET = 0.01  # of the spread
_MOST_BATCHES = 30


class Plant(Protocol):
    """A full state is a dict of arrays, each with a row for each run."""

    names: list[str]  # of the logged state
    exogenous: list[str]  # those that no action affects
    seconds: int  # in a step
    is_cost: bool  # whether the log holds minus the reward, as a cost
    low: np.ndarray  # (k,), as are the next two
    high: np.ndarray
    dither: np.ndarray  # the deviation of the noise on the incumbent's actions
    incumbent: Controller
    candidates: dict[str, Controller]
    family: Callable[..., Controller]  # the incumbent's, to be tuned
    ranges: dict[str, tuple[float, float]]  # of the family's parameters

    def reset(self, rng: Generator) -> Arrays:
        """Return the first state of one run."""

    def observe(self, state: Arrays) -> np.ndarray: ...

    def step(self, state: Arrays, actions: np.ndarray, rng: Generator) -> Arrays:
        """Draw the same random numbers whatever the actions, so that controllers can share them."""

    def reward(self, observations: np.ndarray, actions: np.ndarray) -> np.ndarray: ...


def policies(plant: Plant) -> dict[str, tuple[Controller, np.ndarray]]:
    """Return each controller with its dither: the logging policy first, then the candidates."""
    calm = np.zeros_like(plant.dither)
    candidates = {name: (control, calm) for name, control in plant.candidates.items()}
    return {"logged": (plant.incumbent, plant.dither)} | candidates


def dithered(plant: Plant, actions: np.ndarray, dither: np.ndarray, rng: Generator) -> np.ndarray:
    noisy = actions + dither * rng.normal(size=actions.shape)
    return np.minimum(np.maximum(noisy, plant.low), plant.high)


def run_log(plant: Plant, seed: int, rows: int = ROWS) -> tuple[Arrays, np.ndarray]:
    """Return the full state at each row of one run under the incumbent, and its actions."""
    rng = np.random.default_rng(seed)
    state = plant.reset(rng)
    states, actions = [], []
    for _ in range(rows):
        action = dithered(plant, plant.incumbent(plant.observe(state)), plant.dither, rng)
        states.append(state)
        actions.append(action)
        state = plant.step(state, action, rng)
    joined = {name: np.concatenate([x[name] for x in states]) for name in state}
    return joined, np.concatenate(actions)


def spread_rows(rows: int, count: int, rng: Generator) -> np.ndarray:
    """Return evenly spaced rows that go once round the log, from a random one."""
    return (rng.integers(rows) + np.arange(count) * rows // count) % rows


def replicate_values(
    plant: Plant,
    control: Controller,
    dither: np.ndarray,
    states: Arrays,
    seed: list[int],
    starts: int = _STARTS,
) -> np.ndarray:
    """Return independent, unbiased estimates of a mean value over the log's `states`.

    One seed gives all controllers the same starts and random numbers. Late steps count for little,
    so every other run is dropped now and then.
    """
    rng = np.random.default_rng(seed)
    length = len(next(iter(states.values())))
    rows = np.concatenate([spread_rows(length, starts, rng) for _ in range(_REPLICATES)])
    state = {name: x[rows] for name, x in states.items()}
    values = np.zeros(_REPLICATES)
    for step in range(HORIZON):
        if step in _THINNED_AT:
            state = {name: x[::2] for name, x in state.items()}
        observations = plant.observe(state)
        actions = dithered(plant, control(observations), dither, rng)
        rewards = plant.reward(observations, actions)
        values += GAMMA**step * rewards.reshape(_REPLICATES, -1).mean(axis=1)
        state = plant.step(state, actions, rng)
    return values


def _standard_error(estimates: np.ndarray) -> float:
    return float(estimates.std(ddof=1) / np.sqrt(len(estimates)))


def true_values(plant: Plant, states: Arrays, seed: int) -> Arrays:
    """Return the policies' mean `values` over the log's full `states`, and their `noise`.

    A value is the logging policy's plus a paired gain. The noise is the largest standard error of
    those terms, over the spread of the values. Each term gets more runs until its noise is small.
    """
    logger, *candidates = policies(plant).values()
    logged = np.empty(0)
    gains = [np.empty(0) for _ in candidates]
    tolerance = 0.0
    for batch in range(_MOST_BATCHES):
        stream = [seed, 2, batch]
        baseline = replicate_values(plant, *logger, states, stream)
        logged = np.append(logged, baseline)
        for i, candidate in enumerate(candidates):
            if batch == 0 or _standard_error(gains[i]) > tolerance:
                paired = replicate_values(plant, *candidate, states, stream) - baseline
                gains[i] = np.append(gains[i], paired)
        values = logged.mean() + np.array([0, *map(np.mean, gains)])
        tolerance = _NOISE_TARGET * np.ptp(values)
        noise = max(map(_standard_error, [logged, *gains]))
        if noise <= tolerance:
            break
    return {"values": values, "noise": np.array(noise / np.ptp(values))}
