"""Random rewards and terminations, sized on a trial run of the motion."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from scipy.special import expit

from tdformer.tasks.synthetic.motions import Floats, Motion, log_uniform, random_network

_TRIAL_EPISODES = 24

Term = Callable[[Floats], Floats]


class Process:
    """A motion with its outcomes."""

    def __init__(self, motion: Motion, steps: int, rng: Generator) -> None:
        self.motion, path = motion, [motion.start(_TRIAL_EPISODES, rng)]
        for _ in range(steps):
            path.append(motion.step(path[-1], rng))
        trial = np.concatenate(path)
        shown, has_purpose = motion.shown(trial), motion.progress(trial[:1]) is not None
        ending = rng.choice(["never", "limit", "chance"], p=motion.endings)

        self._limits: tuple[Floats, Floats] | None = None
        if ending == "limit":
            self._limits, alive = _limits(
                shown.reshape(steps + 1, _TRIAL_EPISODES, -1), motion, rng
            )
            trial, shown = trial[alive], shown[alive]
        self._mean, self._spread = shown.mean(axis=0), shown.std(axis=0) + 1e-9
        scaled = (shown - self._mean) / self._spread
        self._hazard = _term(scaled, rng) if ending == "chance" else None
        self._odds, self._outlook = np.log(log_uniform(rng, 0.005, 0.3)), _term(scaled, rng)

        is_sparse = ending != "never" and rng.random() < (0.2 if has_purpose else 0.55)
        count = 0 if is_sparse or has_purpose else int(rng.integers(1, 4))
        self._terms = [(log_uniform(rng, 0.2, 1), _term(scaled, rng)) for _ in range(count)]
        self._has_purpose = has_purpose and not is_sparse
        self._living = rng.choice([-1, 0, 1]) * log_uniform(rng, 0.3, 3) * (ending != "never")
        self._final = log_uniform(rng, 1, 100) * (not self._living or rng.random() < 0.2)
        self._is_won = rng.random() < (0.8 if ending == "chance" else 0.25)
        self._noise = log_uniform(rng, 0.02, 2) * (rng.random() < (0.1 if is_sparse else 0.35))
        self._clicks, self._tails = count and rng.random() < 0.05, rng.choice([3, 30])

    def step(self, states: Floats, rng: Generator) -> tuple[Floats, Floats, Floats]:
        """The next states, the mean rewards, and which episodes terminate."""
        after = self.motion.step(states, rng)
        shown = self.motion.shown(after)
        ended: Floats = np.zeros(len(states), bool)
        scaled = (shown - self._mean) / self._spread
        rewards = np.full(len(states), self._living, float)
        for weight, term in self._terms:
            rewards += weight * term(scaled)
        rewards = expit(rewards - 2) if self._clicks else rewards
        rewards += self.motion.progress(after) if self._has_purpose else 0
        if self._limits:
            ended = (shown @ self._limits[0] > self._limits[1]).any(axis=1)
        if self._hazard:
            ended = rng.random(len(states)) < expit(self._odds + self._hazard(scaled))
        if ended.any():
            lost = self._is_won * (rng.logistic(size=ended.sum()) > self._outlook(scaled[ended]))
            rewards[ended] += self._final * (1 - lost)
        return after, rewards, ended

    def logged(self, rewards: Floats, rng: Generator) -> Floats:
        """Noisy ones with those means."""
        if self._clicks:
            return np.floor(rewards + rng.random(len(rewards)))
        return rewards + self._noise * rng.standard_t(self._tails, len(rewards))


def _directions(width: int, count: int, rng: Generator) -> Floats:
    """Mostly along single columns, as in most tasks."""
    along = np.eye(width)[:, rng.integers(width, size=count)] * rng.choice([-1, 1], count)
    others = rng.normal(size=along.shape) * (
        rng.random(along.shape) < rng.choice([0, 0, 0.3, 0.6, 1])
    )
    directions: Floats = along + others
    return directions


def _limits(paths: Floats, motion: Motion, rng: Generator) -> tuple[tuple[Floats, Floats], Floats]:
    """Planes that about half the episodes have crossed after a while, and the steps before that."""
    directions = np.zeros((paths.shape[2], count := int(rng.integers(1, 4))))
    directions[: motion.slow] = _directions(motion.slow, count, rng)
    directions[:, 0] = np.eye(len(directions))[0] * -1 if rng.random() < 0.5 else directions[:, 0]
    scores, lifetime = paths @ directions, round(log_uniform(rng, 0.15, 1) * len(paths)) + 1
    if rng.random() < 0.55:
        directions, scores = np.hstack([directions, -directions]), np.dstack([scores, -scores])
    reached = np.quantile(scores[:lifetime].max(axis=0), 1 - 0.6 / scores.shape[2], axis=0)
    first = scores[0].max(axis=0)
    limits = first + np.maximum(rng.uniform(0.5, 1) * (reached - first), 0.3 * scores.std((0, 1)))
    crossed = (scores > limits).any(axis=2)
    return (directions, limits), (crossed.cumsum(axis=0) - crossed == 0).ravel()


def _term(scaled: Floats, rng: Generator) -> Term:
    """A function of few directions, standardised on those states."""
    directions = _directions(scaled.shape[1], int(rng.integers(1, 4)), rng)
    directions /= (scaled @ directions).std(axis=0) + 1e-6
    centre = scaled[rng.integers(len(scaled))] @ directions * (rng.random() < 0.7)
    width, network = log_uniform(rng, 0.3, 1.5), random_network(rng, len(centre), 1)
    shapes: list[Term] = [
        lambda x: x[:, 0],
        lambda x: x[:, 0],
        lambda x: -(x * x).sum(axis=1),
        lambda x: -((x * x).sum(axis=1) ** 0.5),
        lambda x: 1 / (1 + (x * x).sum(axis=1) / width**2),
        lambda x: 1.0 * (x[:, 0] > 0),
        lambda x: network(x)[:, 0],
    ]
    shape = shapes[rng.integers(len(shapes))]
    usual = shape(scaled @ directions - centre)
    mean, spread = usual.mean(), usual.std() + 1e-3
    return lambda x: ((shape(x @ directions - centre) - mean) / spread).clip(-10, 10)
