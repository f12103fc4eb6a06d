"""Logs and snapshots of neural policies, with their true values: what one picks a checkpoint from.

The MuJoCo and Adroit policies are those of Deep OPE (Fu et al., 2021; Apache-2.0), and those of
LunarLander are from DLR-RM's rl-trained-agents (MIT). Both are read from the shared folder. The DQN
runs are trained here.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks.cache import Arrays, cached

POLICIES = Path(__file__).parents[2] / "shared/policies"
GAMMA = 0.99
SINGLE_LOGGER = 3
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


class ClippedGaussian(Network):
    """Adroit's policies have tanh layers."""

    def __call__(self, states: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        hidden = np.tanh(self.layer("fc1", np.tanh(self.layer("fc0", states.astype(np.float32)))))
        spread = np.exp(self.layer("last_fc_log_std", hidden))
        return (self.layer("last_fc", hidden) + spread * rng.normal(size=spread.shape)).clip(-1, 1)


@dataclass(frozen=True)
class Lander(Network):
    """An agent of the zoo takes its largest output, or with a chance of `epsilon` any action."""

    activation: Callable[[np.ndarray], np.ndarray]
    epsilon: float = 0.0

    def __call__(self, states: np.ndarray) -> np.ndarray:
        hidden = self.activation(self.layer("1", self.activation(self.layer("0", states))))
        greedy = np.eye(4)[self.layer("2", hidden).argmax(axis=1)]
        return (1 - self.epsilon) * greedy + self.epsilon / 4


class Greedy(Network):
    def __call__(self, states: np.ndarray) -> np.ndarray:
        return self.layer("fc2", self.hidden(states)).argmax(axis=1)


def networks(kind: type[Network], weights: Arrays) -> dict[str, Any]:
    """From keys such as `3/fc0/weight`."""
    found: dict[str, Arrays] = {}
    for key, array in weights.items():
        name, _, layer = key.partition("/")
        found.setdefault(name, {})[layer] = array
    return {name: kind(found[name]) for name in sorted(found, key=lambda x: (len(x), x))}


def make(name: str) -> gym.Env:
    return gym.make(f"gymnasium_robotics:{name}" if name.startswith("Adroit") else name)


def actions_of(policy: Network, rng: np.random.Generator, states: np.ndarray) -> np.ndarray:
    if isinstance(policy, Lander):
        return (policy(states).cumsum(axis=1)[:, :-1] < rng.random((len(states), 1))).sum(axis=1)
    return policy(states) if isinstance(policy, Greedy) else policy(states, rng)


def returns(name: str, policy: Network, episodes: int, horizon: int | None) -> np.ndarray:
    """The returns are those of fresh episodes that ignore the time limit, run side by side."""
    rng, envs = np.random.default_rng(999), [make(name).unwrapped for _ in range(episodes)]
    act = partial(actions_of, policy, rng)
    states = np.array([env.reset(seed=10_000 + i)[0] for i, env in enumerate(envs)])
    total, alive = np.zeros(episodes), np.ones(episodes, bool)
    for step in range(horizon or round(np.log(1e-3) / np.log(GAMMA))):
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
    horizon: int | None = None


def _truth(
    key: str, env: str, policies: dict[str, Any], episodes: int, horizon: int | None = None
) -> dict[str, np.ndarray]:
    def measure() -> Arrays:
        samples = {name: returns(env, x, episodes, horizon) for name, x in policies.items()}
        return {k: np.array([x.mean(), x.std(ddof=1) / len(x) ** 0.5]) for k, x in samples.items()}

    return cached(f"snapshots-truth-{key}", measure)


def deep_ope(task: str, loggers: tuple[int, ...], seed: int) -> Problem:
    """The log is of whole episodes, with equal shares from the `loggers`."""
    env, kind, size, horizon = _DEEP_OPE[task]
    with np.load(POLICIES / f"{task}.npz") as weights:
        policies = networks(kind, dict(weights))
    rng = np.random.default_rng([seed, *loggers])
    record = partial(recorded, env, [policies[str(k)] for k in loggers], size, rng)
    log = cached(f"snapshots-{task}-{'-'.join(map(str, loggers))}-{seed}", record)
    return Problem(log, policies, _truth(task, env, policies, 100, horizon), horizon)


def lander(kind: str, seed: int) -> Problem:
    """Seed 0 is the shared log. The others are made as it was, with about 30,000 transitions."""
    with np.load(POLICIES / "lunarlander.npz") as weights:
        layers = networks(Network, dict(weights))
    policies = {
        name: Lander(x.weights, partial(np.maximum, 0) if "dqn" in name else np.tanh)
        for name, x in layers.items()
    }
    loggers = [
        replace(x, epsilon=0.2) for k, x in policies.items() if kind == "mixed" or k == "ppo"
    ]
    for name, epsilon in (("ppo", 0.3), ("dqn", 0.4), ("qrdqn", 0.6)):
        policies[f"{name}, ε = {epsilon}"] = replace(policies[name], epsilon=epsilon)
    if seed:
        rng = np.random.default_rng(seed)
        record = partial(recorded, "LunarLander-v3", loggers, 30_000, rng)
        log = cached(f"snapshots-lander-{kind}-{seed}", record)
    else:
        log = dict(np.load(POLICIES / f"lunarlander-{kind}-log.npz"))
    return Problem(log, policies, _truth("lander", "LunarLander-v3", policies, 300))


def recorded(env: str, loggers: list[Network], size: int, rng: np.random.Generator) -> Arrays:
    simulator, rows = make(env), []
    for share, logger in enumerate(loggers, 1):
        while len(rows) < size * share / len(loggers):
            state, over = simulator.reset(seed=int(rng.integers(2**31)))[0], False
            while not over:
                action = actions_of(logger, rng, state[None])[0]
                after, reward, terminated, truncated, _ = simulator.step(action)
                rows.append((state, action, reward, after, terminated, truncated > terminated))
                state, over = after, terminated or truncated
    return dict(zip(_COLUMNS, map(np.array, zip(*rows, strict=True)), strict=True))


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


_DEEP_OPE = {
    "hopper": ("Hopper-v5", SquashedGaussian, 100_000, None),
    "halfcheetah": ("HalfCheetah-v5", SquashedGaussian, 100_000, None),
    "walker2d": ("Walker2d-v5", SquashedGaussian, 100_000, None),
    "relocate": ("AdroitHandRelocate-v1", ClippedGaussian, 50_000, 200),
    "door": ("AdroitHandDoor-v1", ClippedGaussian, 50_000, 200),
}
_LOGGERS = {"mixed": (0, 2, 4, 6, 8), "single": (SINGLE_LOGGER,)}
MAKERS: dict[str, Callable[[int], Problem]] = {
    **{f"{x}-{k}": partial(deep_ope, x, _LOGGERS[k]) for x in _DEEP_OPE for k in _LOGGERS},
    **{f"lander-{k}": partial(lander, k) for k in _LOGGERS},
    "dqn": dqn,
}
