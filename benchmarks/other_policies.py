"""Tasks with a logging policy and five others, for the benchmarks of policies that were never run.

Whether the log covers a policy was marked when it was written, before any was evaluated. The
estimator's constants were set on `TUNING` alone.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks.cache import Arrays, cached
from benchmarks.clinic import Clinic
from benchmarks.worlds import SEPSIS_FILE
from tdformer.tasks import collect
from tdformer.tasks.metaworld import MetaWorld

Policy = Callable[..., np.ndarray]
Rule = Callable[[np.ndarray], np.ndarray]


def exploring(rule: Rule, actions: int, epsilon: float) -> Policy:
    return lambda s: epsilon / actions + (1 - epsilon) * np.eye(actions)[rule(s).astype(int)]


def noisy(rule: Rule, noise: float, limit: float) -> Policy:
    def policy(s: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        intended = np.clip(rule(s), -limit, limit).reshape(len(s), -1)
        return np.clip(intended + noise * rng.normal(size=intended.shape), -limit, limit)

    return policy


@dataclass(frozen=True)
class Simulated:
    """Truth is the mean return of fresh episodes, which ignore the time limit."""

    name: str
    env: str
    gamma: float
    max_steps: int
    logging: Policy
    covered: dict[str, Policy]
    uncovered: dict[str, Policy] = field(default_factory=dict)
    truth_episodes: int = 500
    transitions: int = 10_000

    def log(self, seed: int) -> Arrays:
        def enough() -> Arrays:
            options = {"max_steps": self.max_steps, "seed": seed, "workers": 1}
            length = len(collect(self.env, self.logging, episodes=5, **options).log["rewards"]) / 5
            episodes, log = 0.7 * self.transitions / length, {"rewards": []}
            while len(log["rewards"]) < self.transitions:
                log = collect(
                    self.env, self.logging, episodes=int(episodes := episodes * 1.5), **options
                ).log
            log = {name: column[: self.transitions] for name, column in log.items()}
            log["timeouts"][-1] = not log["terminals"][-1]
            return log

        return cached(f"actions-{self.name}-{seed}", enough)

    def value(self, policy: Policy, episodes: int | None = None) -> np.ndarray:
        """The mean and its standard error."""
        steps = round(np.log(1e-3) / np.log(self.gamma))
        log = collect(
            self.env, policy, episodes=episodes or self.truth_episodes, max_steps=steps, seed=999
        ).log
        runs = np.split(log["rewards"], np.flatnonzero(log["terminals"] | log["timeouts"])[:-1] + 1)
        returns = [rewards @ self.gamma ** np.arange(len(rewards)) for rewards in runs]
        return np.array([np.mean(returns), np.std(returns, ddof=1) / len(returns) ** 0.5])


@dataclass(frozen=True)
class Tabulated:
    """Truth is an exact solve. `ends` marks terminal states, and `pay` is earned on arrival."""

    name: str
    gamma: float
    start: np.ndarray
    moves: np.ndarray  # (states, actions, states)
    pay: np.ndarray
    ends: np.ndarray
    logging: Policy
    covered: dict[str, Policy]
    uncovered: dict[str, Policy]
    transitions: int

    def log(self, seed: int) -> Arrays:
        def sample() -> Arrays:
            rng, rows, states = np.random.default_rng(seed), [], np.arange(len(self.start))
            acts, goes = self.logging(states[:, None]).cumsum(axis=1), self.moves.cumsum(axis=2)
            state, step = rng.choice(states, p=self.start), 0
            for left in reversed(range(self.transitions)):
                action = acts[state].searchsorted(rng.random() * acts[state, -1])
                after = goes[state, action].searchsorted(rng.random() * goes[state, action, -1])
                cut = (step == 499 or not left) and not self.ends[after]
                rows.append(([state], action, self.pay[after], [after], self.ends[after], cut))
                state, step = (
                    (rng.choice(states, p=self.start), 0)
                    if self.ends[after] or cut
                    else (after, step + 1)
                )
            names = (
                "observations",
                "actions",
                "rewards",
                "next_observations",
                "terminals",
                "timeouts",
            )
            return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))

        return cached(f"actions-{self.name}-{seed}", sample)

    def value(self, policy: Policy, episodes: int | None = None) -> np.ndarray:
        chosen = policy(np.flatnonzero(~self.ends)[:, None])
        chances = np.eye(self.moves.shape[1])[chosen] if chosen.ndim == 1 else chosen
        moves = np.einsum("sa,sau->su", chances, self.moves[~self.ends])
        values = np.linalg.solve(
            np.eye(len(moves)) - self.gamma * moves[:, ~self.ends], moves @ self.pay
        )
        return np.array([self.start[~self.ends] @ values, 0])


Task = Simulated | Tabulated | Clinic


def truth(task: Task, name: str) -> np.ndarray:
    policy = (task.covered | task.uncovered | {"logging": task.logging})[name]
    return cached(f"value-{task.name}-{name}", lambda: {"value": task.value(policy)})["value"]


def _epsilons(rule: Rule, actions: int, *epsilons: float) -> dict[str, Policy]:
    return {f"ε {epsilon}": exploring(rule, actions, epsilon) for epsilon in epsilons}


def _noises(rule: Rule, limit: float, *noises: float) -> dict[str, Policy]:
    return {f"noise {noise}": noisy(rule, noise, limit) for noise in noises}


def _lookup(chances: np.ndarray) -> Policy:
    return lambda s: chances[s[:, 0].astype(int)]


def _optimal(moves: np.ndarray, pay: np.ndarray, ends: np.ndarray, gamma: float) -> np.ndarray:
    q = np.zeros(moves.shape[:2])
    for _ in range(500):
        q = moves @ (pay + gamma * ~ends * q.max(axis=1))
    return np.eye(moves.shape[1])[q.argmax(axis=1)]


def _cartpole() -> Task:
    def lean(s: np.ndarray) -> np.ndarray:
        return s[:, 2] + 0.3 * s[:, 3] > 0

    covered = _epsilons(lean, 2, 1.0, 0.8, 0.5, 0.3) | {
        "angle only": exploring(lambda s: s[:, 2] > 0, 2, 0)
    }
    return Simulated("cartpole", "CartPole-v1", 0.98, 500, exploring(lean, 2, 0.7), covered)


def _mountaincar() -> Task:
    def rock(s: np.ndarray) -> np.ndarray:
        return 2 * (s[:, 1] >= 0)

    covered, logging = _epsilons(rock, 3, 0.6, 0.4, 0.15, 0), exploring(rock, 3, 0.3)
    uncovered = {"braking": exploring(lambda s: 2 - rock(s), 3, 0.2)}
    return Simulated("mountaincar", "MountainCar-v0", 0.99, 400, logging, covered, uncovered, 100)


def _pendulum() -> Task:
    def swing(s: np.ndarray) -> np.ndarray:
        cos, sin, speed = s.T
        pump = 2 * np.sign(speed * (15 * (1 - cos) - speed**2 / 2))
        return np.where(cos > 0.85, -10 * sin - 2 * speed, pump)

    covered = _noises(swing, 2, 0, 1, 3) | {"idle": noisy(lambda s: 0 * s[:, 0], 0.3, 2)}
    uncovered = {"reversed": noisy(lambda s: -swing(s), 0.3, 2)}
    return Simulated(
        "pendulum", "Pendulum-v1", 0.95, 50, noisy(swing, 1.5, 2), covered, uncovered, 1500
    )


def _acrobot() -> Task:
    def swing(s: np.ndarray) -> np.ndarray:
        return 2 * (s[:, 5] >= 0)

    covered, logging = _epsilons(swing, 3, 0.7, 0.5, 0.2, 0), exploring(swing, 3, 0.4)
    uncovered = {"damping": exploring(lambda s: 2 - swing(s), 3, 0.2)}
    return Simulated("acrobot", "Acrobot-v1", 0.98, 500, logging, covered, uncovered, 300)


def _continuous_car() -> Task:
    def rock(strength: float) -> Rule:
        return lambda s: strength * np.where(s[:, 1] >= 0, 1, -1)

    covered = {f"push {x}": noisy(rock(x), 0.3, 1) for x in (0.3, 0.5, 0.7, 1.0)}
    uncovered = {"braking": noisy(rock(-1), 0.3, 1)}
    logging = noisy(rock(0.6), 0.8, 1)
    return Simulated(
        "continuous-car", "MountainCarContinuous-v0", 0.99, 999, logging, covered, uncovered, 200
    )


def _inverted_pendulum() -> Task:
    def balance(s: np.ndarray) -> np.ndarray:
        return s @ np.array([0.1, 3.0, 0.2, 0.5])

    covered = _noises(balance, 3, 1.3, 0.8, 0.4) | {"idle": noisy(lambda s: 0 * s[:, 0], 0.3, 3)}
    uncovered = {"full push": noisy(lambda s: 3 + 0 * s[:, 0], 0.1, 3)}
    return Simulated(
        "inverted-pendulum",
        "InvertedPendulum-v5",
        0.97,
        1000,
        noisy(balance, 1, 3),
        covered,
        uncovered,
    )


def _manipulation(domain: str) -> Task:
    def scaled(gain: float) -> Rule:
        def rule(s: np.ndarray) -> np.ndarray:
            kinds, index = np.unique(s, axis=0, return_inverse=True)  # the script is slow
            return gain * np.clip(_script(domain)(kinds), -1, 1)[index]

        return rule

    covered = _noises(scaled(1), 1, 0.1, 0.4, 0.9) | {"slow": noisy(scaled(0.6), 0.3, 1)}
    uncovered = {"reversed": noisy(scaled(-1), 0.1, 1)}
    return Simulated(domain, domain, 0.95, 125, noisy(scaled(1), 0.6, 1), covered, uncovered, 50)


@cache
def _script(domain: str) -> Any:
    return MetaWorld(f"{domain}-v3", None).script


def _frozenlake() -> Task:
    lake: Any = gym.make("FrozenLake-v1").unwrapped
    moves = np.zeros((16, 4, 16))
    for state, action in np.ndindex(16, 4):
        for chance, after, *_ in lake.P[state][action]:
            moves[state, action, after] += chance
    pay, ends = 1.0 * (lake.desc.ravel() == b"G"), np.isin(lake.desc.ravel(), [b"G", b"H"])
    best = _optimal(moves, pay, ends, 0.99)
    logging, *others = (_lookup(e / 4 + (1 - e) * best) for e in (0.4, 1, 0.6, 0.25, 0.1, 0))
    covered = dict(zip(("ε 1", "ε 0.6", "ε 0.25", "ε 0.1", "ε 0"), others, strict=True))
    return Tabulated(
        "frozenlake",
        0.99,
        lake.initial_state_distrib,
        moves,
        pay,
        ends,
        logging,
        covered,
        {},
        10_000,
    )


def _sepsis() -> Task:
    with np.load(SEPSIS_FILE) as mdp:
        moves, start, clinicians = mdp["tx_mat"], mdp["d_0"], mdp["expert_policy"]
    states = np.arange(len(start))
    pay, ends = 1.0 * (states == 714), states >= 713
    best, worst = (_optimal(moves, sign * pay, ends, 0.99) for sign in (1, -1))
    covered = {
        f"{x:.0%} optimal": _lookup((1 - x) * clinicians + x * best) for x in (0.1, 0.5, 0.75, 1)
    }
    logging = _lookup(0.7 * clinicians + 0.3 * best)
    return Tabulated(
        "sepsis",
        0.99,
        start / start.sum(),
        moves,
        pay,
        ends,
        logging,
        covered,
        {"worst": _lookup(worst)},
        200_000,
    )


def _clinic() -> Task:
    def by_severity(s: np.ndarray) -> np.ndarray:
        return np.digitize(s[:, 0].astype(float), [3, 5.5])

    def by_marker(s: np.ndarray) -> np.ndarray:
        return np.where(s[:, 1] < np.where(s[:, 3] == "yes", 1.2, 2.2), 2, 1)

    rules: dict[str, Rule] = {
        "by severity": by_severity,
        "by marker": by_marker,
        "by unit": lambda s: 1 + (s[:, 2] != "ward"),
        "always low": lambda s: np.ones(len(s)),
        "always high": lambda s: np.full(len(s), 2),
    }
    covered = {name: exploring(rule, 3, 0) for name, rule in rules.items()}
    return Clinic(exploring(by_severity, 3, 0.6), covered)


TUNING = {
    "cartpole": _cartpole,
    "mountaincar": _mountaincar,
    "pendulum": _pendulum,
    "button-press": partial(_manipulation, "button-press"),
}
REPORTED = {
    "acrobot": _acrobot,
    "continuous-car": _continuous_car,
    "inverted-pendulum": _inverted_pendulum,
    "plate-slide": partial(_manipulation, "plate-slide"),
    "frozenlake": _frozenlake,
    "sepsis": _sepsis,
    "clinic": _clinic,
}
