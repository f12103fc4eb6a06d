"""Logs and snapshots of neural policies, with their true values: what one picks a checkpoint from.

The MuJoCo policies are those of Deep OPE (Fu et al., 2021; Apache-2.0), read from the shared
folder. The DQN runs are trained here. The estimator's constants were set on `TUNING` alone.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks.cache import Arrays, cached

POLICIES = Path(__file__).parents[2] / "shared/policies"
GAMMA = 0.99
_COLUMNS = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")


@dataclass(frozen=True)
class Network:
    """Two ReLU layers, `fc0` and `fc1`, and then heads."""

    weights: Arrays

    def layer(self, name: str, inputs: np.ndarray) -> np.ndarray:
        return inputs @ self.weights[f"{name}/weight"].T + self.weights[f"{name}/bias"]

    def hidden(self, states: np.ndarray) -> np.ndarray:
        first = np.maximum(self.layer("fc0", states.astype(np.float32)), 0)
        return np.maximum(self.layer("fc1", first), 0)


class SquashedGaussian(Network):
    def __call__(self, states: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        hidden = self.hidden(states)
        spread = np.exp(self.layer("last_fc_log_std", hidden).clip(-20, 2))
        return np.tanh(self.layer("last_fc", hidden) + spread * rng.normal(size=spread.shape))


class Greedy(Network):
    def __call__(self, states: np.ndarray) -> np.ndarray:
        return self.layer("fc2", self.hidden(states)).argmax(axis=1)


def networks(kind: type[Network], weights: Arrays) -> dict[str, Any]:
    """From keys such as `3/fc0/weight`."""
    found: dict[str, Arrays] = {}
    for key, array in weights.items():
        name, _, layer = key.partition("/")
        found.setdefault(name, {})[layer] = array
    return {name: kind(found[name]) for name in sorted(found, key=int)}


def returns(name: str, policy: Network, episodes: int) -> np.ndarray:
    """Of fresh episodes that ignore the time limit, run side by side."""
    rng, envs = np.random.default_rng(999), [gym.make(name).unwrapped for _ in range(episodes)]
    act = partial(policy, rng=rng) if isinstance(policy, SquashedGaussian) else policy
    states = np.array([env.reset(seed=10_000 + i)[0] for i, env in enumerate(envs)])
    total, alive = np.zeros(episodes), np.ones(episodes, bool)
    for step in range(round(np.log(1e-3) / np.log(GAMMA))):
        for i, action in zip(np.flatnonzero(alive), act(states[alive]), strict=True):
            states[i], reward, terminated, *_ = envs[i].step(action)
            total[i] += GAMMA**step * reward
            alive[i] = not terminated
        if not alive.any():
            break
    return total


@dataclass(frozen=True)
class Problem:
    """`truth` has the mean and its standard error for each policy."""

    log: Arrays
    policies: dict[str, Any]
    truth: dict[str, np.ndarray]


def _truth(key: str, env: str, policies: dict[str, Any], episodes: int) -> dict[str, np.ndarray]:
    def measure() -> Arrays:
        samples = {name: returns(env, policy, episodes) for name, policy in policies.items()}
        return {k: np.array([x.mean(), x.std(ddof=1) / len(x) ** 0.5]) for k, x in samples.items()}

    return cached(f"snapshots-truth-{key}", measure)


def locomotion(env: str, loggers: tuple[int, ...], seed: int) -> Problem:
    """About 100,000 transitions in whole episodes, with equal shares from the `loggers`."""
    task = env.partition("-")[0].lower()
    with np.load(POLICIES / f"{task}.npz") as weights:
        policies = networks(SquashedGaussian, dict(weights))

    def record() -> Arrays:
        rng, simulator, rows = np.random.default_rng([seed, *loggers]), gym.make(env), []
        for share, logger in enumerate(loggers, 1):
            while len(rows) < 100_000 * share / len(loggers):
                state, over = simulator.reset(seed=int(rng.integers(2**31)))[0], False
                while not over:
                    action = policies[str(logger)](state[None], rng)[0]
                    after, reward, terminated, truncated, _ = simulator.step(action)
                    rows.append((state, action, reward, after, terminated, truncated > terminated))
                    state, over = after, terminated or truncated
        return dict(zip(_COLUMNS, map(np.array, zip(*rows, strict=True)), strict=True))

    log = cached(f"snapshots-{task}-{'-'.join(map(str, loggers))}-{seed}", record)
    return Problem(log, policies, _truth(task, env, policies, 100))


def dqn(seed: int) -> Problem:
    """Seven checkpoints of 30,000 steps on CartPole, and the run's replay buffer."""

    def train() -> Arrays:
        from stable_baselines3 import DQN

        settings = {"learning_rate": 2.3e-3, "batch_size": 64, "target_update_interval": 10}
        settings |= {"train_freq": 256, "gradient_steps": 128, "learning_starts": 1000}
        settings |= {"exploration_fraction": 0.16, "exploration_final_eps": 0.04}
        model, kept = DQN("MlpPolicy", "CartPole-v1", seed=seed, **settings), {}

        def keep(*_: Any) -> bool:
            index, left = divmod(model.num_timesteps, 4250)
            for i, layer in enumerate(model.q_net.q_net[::2] if not left else ()):
                for part, tensor in layer.state_dict().items():
                    kept[f"{index - 1}/fc{i}/{part}"] = tensor.numpy().copy()
            return True

        buffer = model.learn(30_000, keep).replay_buffer
        names = ("observations", "actions", "rewards", "next_observations", "dones", "timeouts")
        states, actions, rewards, after, done, cut = (
            getattr(buffer, name)[: buffer.pos, 0] for name in names
        )
        columns = (states, actions[:, 0], rewards, after, done > cut, cut > 0)
        return kept | dict(zip(_COLUMNS, columns, strict=True))

    weights = cached(f"snapshots-dqn-{seed}", train)
    log = {name: weights.pop(name) for name in _COLUMNS}
    policies = networks(Greedy, weights)
    return Problem(log, policies, _truth(f"dqn-{seed}", "CartPole-v1", policies, 500))


_MIXED, _SINGLE = (0, 2, 4, 6, 8), (3,)
Maker = Callable[[int], Problem]
TUNING: dict[str, Maker] = {
    "hopper-mixed": partial(locomotion, "Hopper-v5", _MIXED),
    "hopper-single": partial(locomotion, "Hopper-v5", _SINGLE),
    "dqn-tuning": lambda seed: dqn(100 + seed),
}
UNSEEN: dict[str, Maker] = {
    "halfcheetah-mixed": partial(locomotion, "HalfCheetah-v5", _MIXED),
    "halfcheetah-single": partial(locomotion, "HalfCheetah-v5", _SINGLE),
    "dqn": dqn,
}
