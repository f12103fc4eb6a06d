"""Decision processes that are drawn from parts which combine freely, with simulated true values."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from scipy.special import expit, softmax, stdtrit
from torch.distributions import Normal

from benchmarks.cache import Arrays

# A choice that is listed twice is drawn twice as often.
PARTS = {
    "states": ("table", "table", "numbers", "numbers", "idle columns"),
    "actions": ("two", "two", "several", "several", "few amounts", "many amounts"),
    "horizon": ("one step", "short", "short", "long", "long"),
    "ends": ("fixed length", "by state", "by age", "cut off"),
    "next states": ("logged", "missing"),
    "noise": ("slight", "normal", "normal", "clicks", "rare spending"),
    "hidden": ("nothing", "nothing", "nothing", "type", "confounder", "lag"),
    "drift": ("none", "none", "none", "demand", "demand and logger"),
    "logger": ("randomised", "by state", "by state", "mixed", "keeps its arm"),
    "propensities": ("logged", "missing"),
}
_SIMULATED_STEPS = 1_000_000
_LEAST_CHANCE = 0.15  # of a discrete logger's action being uniformly random


def drawn_parts(rng: Generator) -> dict[str, str]:
    """Parts that contradict each other, or that no log could identify, give way."""
    parts = {name: str(rng.choice(choices)) for name, choices in PARTS.items()}
    if parts["horizon"] == "one step":
        parts["ends"] = "fixed length"
        parts["hidden"] = parts["hidden"].replace("lag", "nothing")
    if "amounts" in parts["actions"] or parts["horizon"] == "one step":
        parts["logger"] = parts["logger"].replace("keeps its arm", "randomised")
    if parts["hidden"] == "confounder" or parts["drift"] == "demand and logger":
        parts["propensities"] = "logged"
    return parts


class Process:
    """A state has a few features. Actions push two of them, and earn by what the features are."""

    def __init__(self, seed: int) -> None:
        rng = np.random.default_rng([seed, 0])
        self.seed, self.parts = seed, (parts := drawn_parts(rng))
        self.is_table, self.is_discrete = (
            parts["states"] == "table",
            "amounts" not in parts["actions"],
        )
        spans = {"two": (2, 3), "several": (3, 7), "few amounts": (1, 4), "many amounts": (8, 31)}
        self.width = k = int(rng.integers(*spans[parts["actions"]]))
        spans = {"one step": (1, 2), "short": (2, 9), "long": (15, 61)}
        self.steps = int(rng.integers(*spans[parts["horizon"]]))
        self.episodes = max(round(1200 * 5 ** rng.random() / self.steps), 40)
        self.gamma = float(np.clip(1 - 1 / (self.steps * rng.uniform(0.3, 1.5)), 0.5, 0.97))
        if parts["ends"] == "fixed length" and rng.random() < 0.6:
            self.gamma = 1.0

        d, size = int(rng.integers(2, 7)), int(rng.integers(3, 25))
        self.idle = int(rng.integers(5, 25)) * (parts["states"] == "idle columns")
        self.places, self.moves = rng.normal(size=(size, d)), 1.5 * rng.normal(size=(size, size))
        self.pull, self.jitter = rng.uniform(0.3, 0.9), rng.uniform(0.1, 0.6)
        self.bend, self.reads = (rng.normal(size=(d, n)) / d**0.5 for n in (d, 5))
        self.push, self.pay = 0.4 * rng.normal(size=(2, d)), rng.normal(size=2)
        self.effect = rng.normal(size=(k, 2)) / (1 if self.is_discrete else k**0.5)
        self.habit, self.rule = rng.normal(size=(2, d, k)) / d**0.5
        self.habit *= parts["logger"] in ("by state", "mixed")
        self.lean, self.tilt = rng.normal(size=(2, k))
        self.slip, self.distance = rng.uniform(0.3, 0.8), rng.uniform(0.5, 3)
        self.power, self.spread = rng.choice([1, 2, 2]), rng.uniform(0.3, 1.5)

    @property
    def policies(self) -> dict[str, Callable[[np.ndarray], Any]]:
        """The near one is random, and the far one is not."""
        return {"near": self.near, "far": self.far}

    def near(self, observations: np.ndarray) -> Any:
        usual, far = self._usual(self._features(observations)), self.far(observations)
        if self.is_discrete:
            return 0.65 * self._chances(usual) + 0.35 * np.eye(self.width)[far]
        narrower = self.slip * 0.8 ** (1 / self.width)
        return Normal(torch.tensor(0.75 * usual + 0.25 * far), narrower)

    def far(self, observations: np.ndarray) -> np.ndarray:
        features = self._features(observations)
        wish = self.tilt + features @ self.rule * (self.parts["logger"] != "keeps its arm")
        if self.is_discrete:
            return wish.argmax(axis=1)
        wish = wish.clip(-3, 3)  # unbounded feedback could make the state explode
        return self._usual(features) + self.distance * self.slip * wish / (2 * self.width) ** 0.5

    def log(self, draw: int = 0) -> Arrays:
        """It has the true `propensity`, whether or not the parts say that it was logged."""
        rng = np.random.default_rng([self.seed, 1, *[draw] * bool(draw)])
        steps = list(self._run(None, self.episodes, self.steps, rng))
        log = {name: np.stack([x[name] for x in steps], axis=1) for name in steps[0]}
        ends = rng.random(log["hazard"].shape) < log.pop("hazard")
        log["reward"] = self._paid(log["reward"], rng)
        log["episode"], log["step"] = np.indices(ends.shape)
        log |= {"terminated": ends, "truncated": ~ends & (log["step"] == self.steps - 1)}
        for name in ("state", "next_state") * bool(self.idle):
            shown = log.get("idle", rng.normal(size=(self.episodes, self.steps + 1, self.idle)))
            log["idle"], part = shown, shown[:, :-1] if name == "state" else shown[:, 1:]
            log[name] = np.concatenate([log[name], part], axis=2)
        unlogged = {"idle", *["next_state"] * (self.parts["next states"] == "missing")}
        return {k: x[ends.cumsum(axis=1) == ends] for k, x in log.items() if k not in unlogged}

    def truth(self, policy: Callable[[np.ndarray], Any] | None) -> float:
        """From about a million steps, with mean rewards and with terminations as chances."""
        value, left = 0.0, 1.0
        for step in self.simulated(policy, np.random.default_rng([self.seed, 2])):
            value += np.mean(left * step["reward"])
            left = left * self.gamma * (1 - step["hazard"])
        return float(value)

    def simulated(self, policy: Any, rng: Generator) -> Any:
        """Yield the steps of many episodes side by side, which are never cut off."""
        steps = self.steps
        if self.parts["ends"] != "fixed length":
            steps = round(np.log(1e-4) / np.log(self.gamma))
        return self._run(policy, _SIMULATED_STEPS // steps, steps, rng)

    def _run(self, policy: Any, count: int, steps: int, rng: Generator) -> Any:
        parts, date = self.parts, np.linspace(-1, 1, count)
        kind, own = rng.choice([-1, 1], count), rng.choice([-1, 0, 1], count)
        leaning = 0.7 * own * (parts["logger"] == "mixed")
        leaning += 0.5 * kind * (parts["hidden"] == "confounder")
        leaning += date * (parts["drift"] == "demand and logger")
        level = 0.5 * kind * (parts["hidden"] in ("type", "confounder"))
        level += 0.5 * date * (parts["drift"] != "none")
        state = rng.normal(size=(count, self.places.shape[1]))
        state = rng.integers(len(self.places), size=(count, 1)) if self.is_table else state
        action, before = None, np.zeros((count, 2))
        for step in range(steps):
            features = self._features(state)
            if policy:
                action, chance = self._drawn(policy(state), rng)
            elif step and parts["logger"] == "keeps its arm":
                chance = np.ones(count)
            else:
                usual = self._usual(features)
                usual = usual + np.outer(leaning, self.lean / np.linalg.norm(self.lean))
                wish = (
                    self._chances(usual)
                    if self.is_discrete
                    else Normal(torch.tensor(usual), self.slip)
                )
                action, chance = self._drawn(wish, rng)
            force = self.effect[action] if self.is_discrete else action @ self.effect
            if parts["hidden"] == "lag":
                force, before = (force + before) / 2, force
            read = np.tanh(features @ self.reads)
            worth = level + read[:, 0] + 0.3 * np.sin(3 * read[:, 1])
            worth += 0.4 * (force * (self.pay + read[:, 2:4])).sum(axis=1)
            if not self.is_discrete:
                effort = np.square(action - self._usual(features)).mean(axis=1)
                worth -= 0.5 * effort ** (self.power / 2)
            after = self._moved(state, force, rng)
            outcome = {"reward": self._mean(worth), "hazard": self._hazard(step, read[:, 4])}
            yield {
                "state": state,
                "action": action,
                "propensity": chance,
                "next_state": after,
            } | outcome
            state = after

    def _features(self, observations: np.ndarray) -> np.ndarray:
        cells = np.asarray(observations)
        return self.places[cells[:, 0].astype(int)] if self.is_table else cells[:, : len(self.bend)]

    def _usual(self, features: np.ndarray) -> np.ndarray:
        return np.tanh(features @ self.habit)

    def _chances(self, logits: np.ndarray) -> np.ndarray:
        return (1 - _LEAST_CHANCE) * softmax(1.5 * logits, axis=1) + _LEAST_CHANCE / self.width

    def _drawn(self, wish: Any, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
        """Actions from a policy's output, with their chances or densities."""
        if isinstance(wish, Normal):
            action = rng.normal(wish.loc.numpy(), wish.scale.numpy())
            return action, wish.log_prob(torch.tensor(action)).sum(dim=1).exp().numpy()
        if not self.is_discrete or wish.ndim == 1:
            return wish, np.ones(len(wish))
        action = _chosen(wish, rng)
        return action, wish[np.arange(len(wish)), action]

    def _moved(self, state: np.ndarray, force: np.ndarray, rng: Generator) -> np.ndarray:
        if self.is_table:
            logits = self.moves[state[:, 0]] + force @ self.push @ self.places.T
            return _chosen(softmax(logits, axis=1), rng)[:, None]
        drawn = (1 - self.pull) * np.tanh(2 * state @ self.bend) + force @ self.push
        return self.pull * state + drawn + self.jitter * rng.normal(size=state.shape)

    def _hazard(self, step: int, danger: np.ndarray) -> np.ndarray:
        usual = min(1.5 / self.steps, 0.3)
        return (
            0 * danger
            + {
                "fixed length": step == self.steps - 1,
                "by state": usual * (1 + 0.8 * danger),
                "by age": usual * (0.3 + 1.7 / (1 + 4 * step / self.steps)),
                "cut off": 0,
            }[self.parts["ends"]]
        )

    def _mean(self, worth: np.ndarray) -> np.ndarray:
        return (
            expit(worth - 1.5) if self.parts["noise"] in ("clicks", "rare spending") else 1 + worth
        )

    def _paid(self, mean: np.ndarray, rng: Generator) -> np.ndarray:
        if (noise := self.parts["noise"]) == "clicks":
            return 1.0 * (rng.random(mean.shape) < mean)
        if noise == "rare spending":
            return (rng.random(mean.shape) < mean / 4) * rng.exponential(4, mean.shape)
        return rng.normal(mean, 0.05 if noise == "slight" else self.spread)


def _chosen(chances: np.ndarray, rng: Generator) -> np.ndarray:
    return (chances.cumsum(axis=1)[:, :-1] < rng.random((len(chances), 1))).sum(axis=1)


@dataclass(frozen=True)
class Textbook:
    """A textbook's method gives this value and 95% interval, where its conditions hold."""

    value: float
    half_width: float


def textbook(process: Process, log: Arrays, policy: Any) -> Textbook | None:
    """The t-interval of the returns, or self-normalised per-decision importance weighting.

    It needs episodes that leave under 1% of the discounted future unseen. For another policy it
    needs propensities that are logged or randomised, and 50 effective episodes.
    """
    shape, cells = (process.episodes, process.steps), (log["episode"], log["step"])
    if log["truncated"].sum() / shape[0] * process.gamma ** shape[1] > 0.01:
        return None
    ratios, paid = np.ones(shape), np.zeros(shape)
    paid[cells] = process.gamma ** log["step"] * log["reward"]
    if policy:
        wish, parts = policy(log["state"]), process.parts
        is_trial = process.is_discrete and parts["logger"] in ("randomised", "keeps its arm")
        if parts["propensities"] == "missing" and not is_trial:
            return None
        if isinstance(wish, Normal):
            chance = wish.log_prob(torch.tensor(log["action"])).sum(dim=1).exp().numpy()
        elif not process.is_discrete:
            return None
        else:
            chances = np.eye(process.width)[wish] if wish.ndim == 1 else wish
            chance = chances[np.arange(len(wish)), log["action"]]
        ratios[cells] = chance / log["propensity"]
    weights = ratios.cumprod(axis=1)
    last = weights[:, -1]
    if policy and (last.sum() ** 2 <= 50 * (last @ last) or abs(last.mean() - 1) > 0.5):
        return None
    weights /= weights.sum(axis=0)
    means = (weights * paid).sum(axis=0)
    errors = (weights * (paid - means)).sum(axis=1)
    quantile = stdtrit(shape[0] - 1, 0.975) * (shape[0] / (shape[0] - 1)) ** 0.5
    return Textbook(float(means.sum()), float(quantile * np.linalg.norm(errors)))
