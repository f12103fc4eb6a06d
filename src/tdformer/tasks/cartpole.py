"""The demo's task: Gymnasium's CartPole under controllers that sometimes act at random."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

NAME = "CartPole-v1"
_TRUTH_EPISODES = 5000

# From observations to the chances of pushing left and right.
Chances = Callable[[NDArray[Any]], NDArray[Any]]


def _controller(damping: float, random_share: float, observations: NDArray[Any]) -> NDArray[Any]:
    """Push the cart under the falling pole."""
    intended = observations[..., 2] + damping * observations[..., 3] > 0
    right = random_share / 2 + (1 - random_share) * intended
    return np.stack([1 - right, right], axis=-1)


LOGGING: Chances = partial(_controller, 0.3, 0.6)
RIVALS: dict[str, Chances] = {
    "30% random": partial(_controller, 0.3, 0.3),
    "50% random": partial(_controller, 0.3, 0.5),
    "80% random": partial(_controller, 0.3, 0.8),
    "angle only": partial(_controller, 0.0, 0.0),
}


def _act(policy: Chances, observations: NDArray[Any], rng: np.random.Generator) -> NDArray[Any]:
    return 1 * (rng.random(observations.shape[:-1]) < policy(observations)[..., 1])


def roll_out(episodes: int, seed: int) -> dict[str, NDArray[Any]]:
    """A log in the D4RL layout."""
    rng, steps = np.random.default_rng(seed), []
    with gym.make(NAME) as env:
        for _ in range(episodes):
            observation, _ = env.reset(seed=int(rng.integers(2**31)))
            terminated = truncated = False
            while not (terminated or truncated):
                action = int(_act(LOGGING, observation, rng))
                successor, reward, terminated, truncated, _ = env.step(action)
                steps.append((observation, action, reward, successor, terminated, truncated))
                observation = successor
    names = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
    return dict(zip(names, map(np.array, zip(*steps, strict=True)), strict=True))


def simulated_value(policy: Chances, gamma: float, seed: int) -> tuple[float, float]:
    """The mean return of fresh episodes, run until they terminate, and its standard error."""
    rng, episodes = np.random.default_rng([seed, 1]), _TRUTH_EPISODES
    envs = gym.make_vec(NAME, episodes, "vector_entry_point", max_episode_steps=10**9)
    observations, _ = envs.reset(seed=seed)
    returns, weight = np.zeros(episodes), np.ones(episodes)
    while weight.max() > 1e-6:
        observations, rewards, terminated, _, _ = envs.step(_act(policy, observations, rng))
        returns += weight * rewards
        weight *= gamma * ~terminated
    envs.close()
    return float(returns.mean()), float(returns.std(ddof=1) / np.sqrt(episodes))
