"""The demo's task: Gymnasium's CartPole under a controller that often acts at random."""

from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

NAME = "CartPole-v1"
_RANDOM_SHARE = 0.6


def _act(observations: NDArray[Any], rng: np.random.Generator) -> NDArray[np.int64]:
    """Push the cart under the falling pole."""
    shape = observations.shape[:-1]
    intended = observations[..., 2] + 0.3 * observations[..., 3] > 0
    return np.where(rng.random(shape) < _RANDOM_SHARE, rng.integers(2, size=shape), intended)


def roll_out(episodes: int, seed: int) -> dict[str, NDArray[Any]]:
    """A log in the D4RL layout."""
    rng, steps = np.random.default_rng(seed), []
    with gym.make(NAME) as env:
        for _ in range(episodes):
            observation, _ = env.reset(seed=int(rng.integers(2**31)))
            terminated = truncated = False
            while not (terminated or truncated):
                action = int(_act(observation, rng))
                successor, reward, terminated, truncated, _ = env.step(action)
                steps.append((observation, action, reward, successor, terminated, truncated))
                observation = successor
    names = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
    return dict(zip(names, map(np.array, zip(*steps, strict=True)), strict=True))


def simulated_value(gamma: float, episodes: int, seed: int) -> tuple[float, float]:
    """The mean return of fresh episodes, run until they terminate, and its standard error."""
    rng = np.random.default_rng([seed, 1])
    envs = gym.make_vec(NAME, episodes, "vector_entry_point", max_episode_steps=10**9)
    observations, _ = envs.reset(seed=seed)
    returns, weight = np.zeros(episodes), np.ones(episodes)
    while weight.max() > 1e-6:
        observations, rewards, terminated, _, _ = envs.step(_act(observations, rng))
        returns += weight * rewards
        weight *= gamma * ~terminated
    envs.close()
    return float(returns.mean()), float(returns.std(ddof=1) / np.sqrt(episodes))
