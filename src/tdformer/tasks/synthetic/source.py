"""Logs of random processes as a task source, with the clutter that real logs have."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from scipy.signal import lfilter

from tdformer.support.checks import require, require_whole
from tdformer.tasks.lessons import Lesson, padded
from tdformer.tasks.synthetic.motions import (
    Body,
    Drift,
    Errand,
    Floats,
    Machine,
    Motion,
    log_uniform,
)
from tdformer.tasks.synthetic.outcomes import Process
from tdformer.td.transitions import Transitions

_SHORTEST, _TO_SHORT = 200, 1.25  # lengths lean to the short, which teach as much for less
_QUERIED_EPISODES, _LAST_DISCOUNT = 48, 0.02
# Of the values' variance. More noise than that in the rollouts' means would teach nothing.
_MOST_NOISE = 0.3


@dataclass(frozen=True)
class SyntheticProcesses:
    """Machines under feedback, pick-and-place errands and autoregressions, with random rewards.

    A task is a log of random length and width, padded with counts and columns of 0. Then come
    `queries` states of other episodes, as terminations whose rewards are their true values. So
    pretrain with `Recipe(held_out=queries)`.

    An episode ends at its time limit, and in some processes at a limit on the state or by a
    hazard. Rewards pay for survival, outcomes or progress, or are smooth or sharp functions of a
    few directions. Some are logged with noise, or as clicks.
    """

    queries: int = 128

    def __post_init__(self) -> None:
        require_whole("queries", self.queries, least=2)

    def __call__(self, count: int, length: int, rng: Generator) -> Transitions:
        longest = length - self.queries
        require("length", length, longest >= _SHORTEST, f"at least {_SHORTEST + self.queries}")
        lessons: list[Lesson] = []
        while len(lessons) < count:
            size = round(_SHORTEST * (longest / _SHORTEST) ** rng.random() ** _TO_SHORT)
            lessons += filter(None, [_lesson(size, self.queries, rng)])
        return padded(lessons, length)


def _lesson(size: int, queries: int, rng: Generator) -> Lesson | None:
    """None if the values hardly vary."""
    kinds: list[Callable[[Generator], Motion]] = [Machine, Body, Errand, Drift]
    motion = kinds[rng.choice(4, p=[0.38, 0.33, 0.15, 0.14])](rng)
    steps = round(min(motion.lifetime * log_uniform(rng, 0.5, 3), 400))
    process = Process(motion, min(steps, 200), rng)
    reach = np.clip(steps * log_uniform(rng, 0.06, 1.5), 4, 100) if rng.random() < 0.975 else 1
    gamma = 1 - 1 / reach
    steps = min(steps if rng.random() < 0.85 else round(steps * rng.uniform(0.1, 0.5)), size // 2)
    steps = max(steps, 1) if gamma else 1

    paths, _, lengths, _ = _episodes(process, _QUERIED_EPISODES * (1 + (steps < 5)), steps, rng)
    if steps > 5 and lengths.mean() < 4:
        return None
    logged = np.argwhere(np.arange(steps)[:, None] < lengths)
    step, episode = logged[rng.integers(len(logged), size=queries)].T
    asked = paths[np.stack([np.maximum(step - 1, 0), step], axis=1), episode[:, None]]
    rollouts = round(1.5 * size ** (1 / 3))  # a longer log is judged against a finer truth
    returns = _returns(process, np.repeat(asked[:, 1], rollouts, axis=0), gamma, rng)
    values, noise = returns.reshape(queries, -1).mean(axis=1), returns.reshape(queries, -1).var(1)
    if not noise.mean() / rollouts + 1e-6 * np.square(values).mean() < _MOST_NOISE * values.var():
        return None

    paths, rewards, lengths, ended = _episodes(
        process, math.ceil(1.15 * size / lengths.mean()) + 1, steps, rng
    )
    episode, step = np.nonzero(np.arange(steps + 1) <= lengths[:, None])
    rows = np.flatnonzero(step < lengths[episode])[:size]
    episode, step = episode[: rows[-1] + 2], step[: rows[-1] + 2]
    states = motion.shown(np.concatenate([paths[step, episode], *asked]))
    states = _cluttered(states, np.r_[step == 0, np.tile([True, False], queries)], rng)
    goes_on = ~ended[episode[rows]] | (step[rows] + 1 < lengths[episode[rows]])
    rewards = process.logged(rewards[step[rows], episode[rows]], rng)
    log = Transitions(states[rows], rewards, states[rows + 1], gamma * goes_on)
    asked = states[len(step) + 1 :: 2]
    return Lesson(log, Transitions(asked, values, asked, 0.0))


def _episodes(process: Process, count: int, steps: int, rng: Generator) -> tuple[Floats, ...]:
    """States and rewards by step and episode; each episode's length, and whether it terminated."""
    first, alive, lengths = process.motion.start(count, rng), np.arange(count), np.zeros(count, int)
    paths, rewards = np.zeros((steps + 1, *first.shape)), np.zeros((steps, count))
    paths[0] = first
    for t in range(steps):
        lengths[alive] += 1
        paths[t + 1, alive], rewards[t, alive], ended = process.step(paths[t, alive], rng)
        if not len(alive := alive[~ended]):
            break
    return paths, rewards, lengths, ~np.isin(np.arange(count), alive)


def _returns(process: Process, states: Floats, gamma: float, rng: Generator) -> Floats:
    """What is left at the end is taken to be the last reward, kept up."""
    returns, alive, weight = np.zeros(len(states)), np.arange(len(states)), 1.0
    while weight > _LAST_DISCOUNT and len(alive):
        states, rewards, ended = process.step(states, rng)
        returns[alive] += weight * rewards
        weight *= gamma
        if ended.any():
            states, rewards, alive = states[~ended], rewards[~ended], alive[~ended]
    returns[alive] += weight * rewards / (1 - gamma)
    return returns


def _cluttered(states: Floats, is_first: Floats, rng: Generator) -> Floats:
    """Skewed, mixed, embedded, repeated or blurred columns, and ones that mean nothing."""
    x = ((states - states.mean(axis=0)) / (states.std(axis=0) + 1e-9)).clip(-30, 30)
    n, d = x.shape

    def mixed(columns: Floats, width: int) -> Floats:
        mixture: Floats = columns @ rng.normal(size=(columns.shape[1], width))
        return mixture / columns.shape[1] ** 0.5

    if rng.random() < 0.08:
        x = np.where(rng.random(d) < 0.4, np.expm1(0.6 * x.clip(max=5)), x)
    if (kind := rng.random()) < 0.07:
        width = round(log_uniform(rng, 16, 200))
        for _ in range(rng.integers(1, 3)):
            x = np.tanh(mixed(x, width) * rng.uniform(0.5, 1.5) + 0.5 * rng.normal(size=width))
    elif kind < 0.15:
        x = mixed(x, d + int(rng.integers(4)))
    elif kind < 0.3:
        x = np.hstack([x, np.sin(mixed(x, more := int(rng.integers(1, 9))) + rng.random(more))])
    if rng.random() < 0.08:
        x = x + log_uniform(rng, 0.01, 0.3) * rng.normal(size=x.shape)
    if rng.random() < 0.15 and x.shape[1] < 30:
        x = np.hstack([x, np.where(is_first[:, None], x, np.roll(x, 1, axis=0))])
    if rng.random() < 0.25:
        count = round(log_uniform(rng, 1, 30 if rng.random() < 0.75 else 300))
        idle, kind = rng.normal(size=(n, count)), rng.random()
        if kind < 0.45:
            kept = 1 - log_uniform(rng, 0.02, 0.5)
            idle = lfilter([(1 - kept**2) ** 0.5], [1, -kept], idle, axis=0)
        elif kind < 0.6:
            idle = idle[is_first.cumsum() - 1, :10]
        x = np.hstack([x, idle])
    return x
