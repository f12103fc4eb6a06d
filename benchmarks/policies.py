"""Noisy controllers. Each factory returns `policy(observation, rng) -> action`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

Policy = Callable[[np.ndarray, np.random.Generator], Any]


def _explore(rule: Callable[[np.ndarray], int], actions: int, epsilon: float) -> Policy:
    return lambda s, rng: int(rng.random() * actions) if rng.random() < epsilon else rule(s)


def balance_pole(epsilon: float) -> Policy:
    return _explore(lambda s: int(s[2] + 0.3 * s[3] > 0), 2, epsilon)


def rock_car(epsilon: float) -> Policy:
    return _explore(lambda s: 2 if s[1] >= 0 else 0, 3, epsilon)


def swing_acrobot(epsilon: float) -> Policy:
    return _explore(lambda s: 2 if s[5] >= 0 else 0, 3, epsilon)


def rock_continuous_car(noise: float) -> Policy:
    def policy(s: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return np.array([min(1.0, max(-1.0, math.copysign(0.7, s[1]) + noise * rng.normal()))])

    return policy


def swing_up_pendulum(noise: float) -> Policy:
    def policy(s: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        cos, sin, speed = s.tolist()
        if cos > 0.85:
            torque = -10 * sin - 2 * speed
        else:
            missing_energy = 15 * (1 - cos) - speed**2 / 2
            torque = math.copysign(2, speed * missing_energy)
        return np.array([min(2.0, max(-2.0, torque + noise * rng.normal()))])

    return policy


def linear_feedback(observations: int, actions: int, gain: float, noise: float) -> Policy:
    """A fixed random linear controller with Gaussian noise, for any MuJoCo body."""
    matrix = np.random.default_rng(0).normal(size=(actions, observations))
    matrix *= gain / math.sqrt(observations)
    return lambda s, rng: np.tanh(matrix @ s + noise * rng.normal(size=actions))


def balance_inverted_pendulum(noise: float) -> Policy:
    gains = np.array([0.1, 3.0, 0.2, 0.5])
    return lambda s, rng: np.clip([gains @ s + noise * rng.normal()], -3, 3)
