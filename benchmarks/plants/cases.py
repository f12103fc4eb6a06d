"""A heat exchanger, a building and a reactor, which are read from the shared folder."""

import runpy
from pathlib import Path
from typing import Any

import numpy as np
from numpy.random import Generator

from benchmarks.cache import Arrays
from benchmarks.plants.simulation import Controller

PLANTS_FILE = Path(__file__).parents[3] / "shared/cases/plants.py"
CASES = ("exchanger", "slow-exchanger", "building", "reactor")

_PI_RANGES = {"kp": (0.2, 8), "ki": (0.01, 1)}
_SCHEDULE_RANGES = {"day": (19, 25), "night": (14, 22), "start": (0, 7)}
_SCHEDULES = {
    "cooler": {"day": 21.0},
    "warmer": {"day": 23.0},
    "early": {"start": 3.0},
    "late": {"start": 6.5},
    "mild setback": {"day": 21.5, "night": 19.5},
    "sheds the peak": {"peak": 1.5},
}


class SharedPlant:
    """One of those plants as a `Plant`."""

    is_cost = False

    def __init__(
        self, plant: Any, exogenous: list[str], dither: float, candidates: dict[str, Controller]
    ) -> None:
        self.plant = plant
        self.names = list(plant.names)
        self.exogenous = exogenous
        self.seconds = plant.seconds
        self.low, self.high = np.array([plant.low]), np.array([plant.high])
        self.dither = np.array([dither])
        self.incumbent = plant.incumbent
        self.candidates = candidates
        self.family = plant.pi if hasattr(plant, "pi") else plant.schedule
        self.ranges = _PI_RANGES if hasattr(plant, "pi") else _SCHEDULE_RANGES
        self._spare_rng = np.random.default_rng(0)
        self._some_state = plant.reset(1, self._spare_rng)

    def reset(self, rng: Generator) -> Arrays:
        return {"full": self.plant.reset(1, rng)}

    def observe(self, state: Arrays) -> np.ndarray:
        return self.plant.observe(state["full"])

    def step(self, state: Arrays, actions: np.ndarray, rng: Generator) -> Arrays:
        return {"full": self.plant.step(state["full"], actions[:, 0], rng)[0]}

    def reward(self, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """The plant gives its reward with a step, but reads only the logged columns for it."""
        full = np.repeat(self._some_state, len(observations), axis=0)
        full[:, : len(self.names)] = observations
        with np.errstate(all="ignore"):  # the step is thrown away, and may be from a wild forecast
            return self.plant.step(full, actions[:, 0], self._spare_rng)[1]


def _pi_controllers(plant: Any, *gains: tuple[float, float]) -> dict[str, Controller]:
    return {f"PI {kp} {ki}": plant.pi(kp, ki) for kp, ki in gains}


def shared_plant(case: str) -> SharedPlant:
    classes = runpy.run_path(str(PLANTS_FILE))
    if case == "exchanger":
        plant = classes["Exchanger"]()
        gains = (0.5, 0.02), (1.5, 0.02), (1.5, 0.1), (2, 0.2), (3, 0.15), (3, 0.4)
        return SharedPlant(plant, ["sp"], 0.3, _pi_controllers(plant, *gains))
    if case == "slow-exchanger":
        plant = classes["Exchanger"](delay=6)
        gains = (0.5, 0.02), (0.5, 0.1), (1.5, 0.1), (2, 0.2), (4, 0.2), (4, 0.4)
        return SharedPlant(plant, ["sp"], 1.0, _pi_controllers(plant, *gains))
    if case == "building":
        plant = classes["Building"]()
        schedules = {name: plant.schedule(**x) for name, x in _SCHEDULES.items()}
        return SharedPlant(plant, ["outdoor", "price", "hour"], 0.02, schedules)
    if case == "reactor":
        plant = classes["Reactor"]()
        gains = (0.5, 0.03), (1, 0.03), (0.6, 0.1), (1.5, 0.12), (2, 0.1), (3, 0.25)
        return SharedPlant(plant, ["sp", "feed"], 0.2, _pi_controllers(plant, *gains))
    raise ValueError(f"There is no case {case!r}. Choose from {', '.join(CASES)}.")
