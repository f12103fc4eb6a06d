"""A plant's log, with the controllers to choose from and their true values."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from benchmarks.cache import Arrays, cached
from benchmarks.plants.cases import shared_plant
from benchmarks.plants.generator import GeneratedPlant
from benchmarks.plants.simulation import Controller, Plant, policies, run_log, true_values


@dataclass(frozen=True)
class Problem:
    """The log and the truth are simulated when first asked for, and cached under `name`."""

    name: str
    plant: Plant
    seed: int  # of the log

    @property
    def state(self) -> list[str]:
        return self.plant.names

    @property
    def exogenous(self) -> list[str]:
        return self.plant.exogenous

    @property
    def controllers(self) -> dict[str, Controller]:
        return self.plant.candidates

    @property
    def policies(self) -> list[str]:
        """Return "logged" and then the controllers' names, which is the order of all values."""
        return list(policies(self.plant))

    def reward(self, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Return the true reward (N,). Higher is better, also where the table holds a cost."""
        return self.plant.reward(observations, actions)

    @cached_property
    def observations(self) -> np.ndarray:
        return self.plant.observe(self.states)

    @property
    def actions(self) -> np.ndarray:
        return self.states["actions"]

    @property
    def table(self) -> Arrays:
        """Return the columns as a historian would export them."""
        rows, width = self.actions.shape
        elapsed = np.arange(rows) * np.timedelta64(self.plant.seconds, "s")
        action_names = ["action"] if width == 1 else [f"action_{i}" for i in range(width)]
        rewards = self.reward(self.observations, self.actions)
        return {
            "timestamp": np.datetime64("2025-01-06T00:00:00") + elapsed,
            **dict(zip(self.state, self.observations.T, strict=True)),
            **dict(zip(action_names, self.actions.T, strict=True)),
            **({"cost": -rewards} if self.plant.is_cost else {"reward": rewards}),
        }

    @property
    def truth(self) -> np.ndarray:
        """Return each policy's mean discounted reward, from states all along the log."""
        return self._truth["values"]

    @property
    def truth_noise(self) -> float:
        """Return the largest standard error of a true value or gain, over the spread."""
        return float(self._truth["noise"])

    @cached_property
    def states(self) -> Arrays:
        """Return the full state at each row, and the actions."""

        def work() -> Arrays:
            states, actions = run_log(self.plant, self.seed)
            return states | {"actions": actions}

        return cached(f"plants-log-{self.name}", work)

    @cached_property
    def _truth(self) -> Arrays:
        return cached(
            f"plants-truth-{self.name}", lambda: true_values(self.plant, self.states, self.seed)
        )


def generated(seed: int) -> Problem:
    return Problem(f"generated-{seed}", GeneratedPlant(seed), seed)


def case(name: str, seed: int = 0) -> Problem:
    return Problem(f"{name}-{seed}", shared_plant(name), seed)
