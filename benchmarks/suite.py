"""The logs of the accuracy benchmark. The estimator's constants were set on `TUNING` alone."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from benchmarks import policies
from benchmarks.cache import Arrays, cached
from benchmarks.policies import linear_feedback
from benchmarks.worlds import (
    SEPSIS_FILE,
    Finite,
    Manipulation,
    Simulated,
    World,
    icu_sepsis,
    toy_text,
)

_DOMAINS = ("door-open", "drawer-open", "hammer", "push", "window-close")
_TUNING_DOMAINS = ("button-press", "pick-place")
_WORLDS: dict[str, Callable[[], World]] = {
    "cartpole": lambda: Simulated(0.99, 500, "CartPole-v1", policies.balance_pole(0.6), 100),
    "mountaincar": lambda: Simulated(0.99, 400, "MountainCar-v0", policies.rock_car(0.3), 60),
    "pendulum": lambda: Simulated(0.95, 200, "Pendulum-v1", policies.swing_up_pendulum(1), 40),
    "walker": lambda: Simulated(0.99, 1000, "Walker2d-v5", linear_feedback(17, 6, 0.3, 0.4), 40),
    "reacher": lambda: Simulated(0.9, 50, "Reacher-v5", linear_feedback(10, 2, 0.05, 0.1), 30),
    "cheetah": lambda: Simulated(0.9, 200, "HalfCheetah-v5", linear_feedback(17, 6, 0.5, 0.3), 50),
    "cliff": lambda: toy_text("CliffWalking-v1", 0.95, 0.2, 200, is_slippery=True),
    "acrobot": lambda: Simulated(0.99, 500, "Acrobot-v1", policies.swing_acrobot(0.3), 60),
    "continuous-car": lambda: Simulated(
        0.99, 999, "MountainCarContinuous-v0", policies.rock_continuous_car(0.8), 60
    ),
    "wobbly-cartpole": lambda: Simulated(0.97, 500, "CartPole-v1", policies.balance_pole(0.8), 300),
    "hopper": lambda: Simulated(0.99, 1000, "Hopper-v5", linear_feedback(11, 3, 0.5, 0.4), 50),
    "swimmer": lambda: Simulated(0.9, 200, "Swimmer-v5", linear_feedback(8, 2, 1.0, 0.5), 40),
    "inverted-pendulum": lambda: Simulated(
        0.97, 1000, "InvertedPendulum-v5", policies.balance_inverted_pendulum(0.8), 60
    ),
    "frozenlake": lambda: toy_text("FrozenLake-v1", 0.99, 0.1, 200, map_name="8x8"),
    "taxi": lambda: toy_text("Taxi-v4", 0.95, 0.3, 200),
    "sepsis-ids": lambda: icu_sepsis(0.99, features=False),
    "sepsis-features": lambda: icu_sepsis(0.99, features=True),
    **{name: partial(Manipulation, 0.9, 125, name, 0.25) for name in _DOMAINS + _TUNING_DOMAINS},
}


@cache
def world(name: str) -> World:
    return _WORLDS[name]()


def available(task: str) -> bool:
    missing = task.startswith("sepsis") and not SEPSIS_FILE.exists()
    if missing:
        print(f"skipping {task}: there is no {SEPSIS_FILE}", file=sys.stderr)
    return not missing


@dataclass(frozen=True)
class Case:
    task: str
    transitions: int
    cut: int | None = None
    noise_columns: int = 0
    embedding: int = 0

    @property
    def name(self) -> str:
        cut = f"-cut{self.cut}" if self.cut else ""
        noise = f"-noise{self.noise_columns}" if self.noise_columns else ""
        embedded = f"-embedded{self.embedding}" if self.embedding else ""
        return f"{self.task}-{self.transitions}{cut}{noise}{embedded}"

    @property
    def gamma(self) -> float:
        return world(self.task).gamma

    def log(self, seed: int) -> Arrays:
        log = cached(
            f"log-{self.task}-{self.transitions}-{self.cut}-{seed}",
            lambda: world(self.task).log(self.transitions, seed, self.cut),
        )
        if self.noise_columns:
            rng = np.random.default_rng([3, seed])
            noise = rng.normal(size=(self.transitions + 1, self.noise_columns))
            after = noise[1:].copy()
            last = log["terminals"] | log["timeouts"]
            after[last] = rng.normal(size=(last.sum(), self.noise_columns))
            log["observations"] = np.hstack([log["observations"], noise[:-1]])
            log["next_observations"] = np.hstack([log["next_observations"], after])
        return log | {x: self._embedded(log[x]) for x in ("observations", "next_observations")}

    def truth(self) -> Arrays:
        truth = self._plain_truth()
        if self.noise_columns:
            noise = np.random.default_rng(4).normal(size=(len(truth["values"]), self.noise_columns))
            truth["observations"] = np.hstack([truth["observations"], noise])
        return truth | {"observations": self._embedded(truth["observations"])}

    def _plain_truth(self) -> Arrays:
        count = 2000 if isinstance(world(self.task), Finite) else 250
        return cached(
            f"truth-{self.task}-{self.cut}", lambda: world(self.task).unseen_states(count, self.cut)
        )

    def _embedded(self, states: np.ndarray) -> np.ndarray:
        if not self.embedding:
            return states
        usual = self._plain_truth()["observations"]
        return embedded((states - usual.mean(axis=0)) / usual.std(axis=0), self.embedding)


def embedded(states: np.ndarray, width: int) -> np.ndarray:
    """Standardised states through a fixed random network of two tanh layers."""
    rng = np.random.default_rng(5)
    for _ in range(2):
        weights = rng.normal(size=(states.shape[1], width)) * 1.5 / states.shape[1] ** 0.5
        states = np.tanh(states @ weights + 0.5 * rng.normal(size=width))
    return states


def _short(*tasks: str) -> list[Case]:
    return [Case(task, transitions) for task in tasks for transitions in (1_000, 400)]


TUNING = [
    Case("cartpole", 10_000),
    Case("cartpole", 1_500),
    Case("cartpole", 10_000, noise_columns=20),
    Case("mountaincar", 10_000),
    Case("mountaincar", 1_500),
    Case("mountaincar", 10_000, noise_columns=20),
    Case("pendulum", 10_000),
    Case("pendulum", 1_500),
    Case("pendulum", 10_000, cut=30),
    Case("pendulum", 10_000, noise_columns=20),
    Case("cartpole", 10_000, cut=40),
    Case("walker", 10_000),
    Case("walker", 1_500),
    Case("reacher", 10_000),
    Case("cheetah", 10_000),
    Case("cliff", 10_000),
]
TUNING_SHORT_AND_WIDE = [
    Case("pendulum", 10_000, embedding=384),
    Case("cartpole", 10_000, noise_columns=300),
    *_short("cartpole", "mountaincar", "pendulum", "walker", "reacher", "cheetah"),
    *(Case(domain, size) for domain in _TUNING_DOMAINS for size in (10_000, 1_000, 400)),
]

REPORTED = [
    Case("acrobot", 10_000),
    Case("acrobot", 1_500),
    Case("acrobot", 10_000, noise_columns=20),
    Case("continuous-car", 10_000),
    Case("continuous-car", 1_500),
    Case("wobbly-cartpole", 10_000),
    Case("wobbly-cartpole", 10_000, cut=20),
    Case("inverted-pendulum", 10_000),
    Case("hopper", 10_000),
    Case("hopper", 1_500),
    Case("swimmer", 10_000, cut=25),
    Case("frozenlake", 10_000),
    Case("frozenlake", 1_500),
    Case("taxi", 10_000),
    Case("sepsis-ids", 10_000),
    Case("sepsis-features", 10_000),
    *(Case(domain, 10_000) for domain in _DOMAINS),
]
SHORT_AND_WIDE = [
    Case("continuous-car", 10_000, embedding=384),
    Case("wobbly-cartpole", 10_000, noise_columns=300),
    *_short("acrobot", "continuous-car", "wobbly-cartpole", "inverted-pendulum", "hopper"),
    *_short("swimmer", "sepsis-features", *_DOMAINS),
]
