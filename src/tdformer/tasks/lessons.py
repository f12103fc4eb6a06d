"""Logs of different sizes as one batch of tasks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch.nn.functional import pad

from tdformer.logs.loading import as_scan
from tdformer.logs.trajectories import Trajectories
from tdformer.support.checks import real, require, require_whole
from tdformer.support.messages import InputError
from tdformer.td.scan import discounted_returns
from tdformer.td.transitions import Transitions

_HELD_OUT = 0.25  # of a log's rows, in each task
_LEAST_ROWS = 20


class Lesson(NamedTuple):
    """A log, and transitions from other episodes to be predicted from it."""

    log: Transitions
    held_out: Transitions


def padded(lessons: list[Lesson], length: int) -> Transitions:
    """Each log, then counts of 0, then what is held out. Narrow states gain columns of 0."""
    width, tasks = max(lesson.log.states.shape[1] for lesson in lessons), []
    for log, held_out in lessons:
        gap, parts = length - len(log.rewards) - len(held_out.rewards), []
        for own, other in zip(vars(log).values(), vars(held_out).values(), strict=True):
            whole = torch.cat([own, own.new_zeros(gap, *own.shape[1:]), other])
            parts.append(pad(whole, (0, width - own.shape[1])) if own.ndim > 1 else whole)
        tasks.append(parts)
    return Transitions(*map(torch.stack, zip(*tasks, strict=True)))


class LoggedTasks:
    """A task source made from logs, to fine-tune on with `Recipe(held_out=queries)`.

    A task is a stretch of one log, of random length and padded with counts and columns of 0. Then
    come `queries` states from elsewhere in it. Each leads to its episode's end in one transition,
    which pays the discounted return.

    Args:
        logs: each is `Trajectories`, or anything that `load` reads without options.
    """

    def __init__(self, logs: Sequence[Any], gamma: float, queries: int = 128) -> None:
        is_list = isinstance(logs, list | tuple) and len(logs) > 0
        require("logs", type(logs).__name__, is_list, "a list of at least one")
        require("gamma", gamma, 0 <= real(gamma) <= 1, "a discount from 0 to 1")
        require_whole("queries", queries, least=2)
        self.queries = int(queries)
        read = (x if isinstance(x, Trajectories) else as_scan(x).load() for x in logs)
        self._logs = [_steps_and_returns(log, real(gamma)) for log in read]

    def __call__(self, count: int, length: int, rng: Generator) -> Transitions:
        require("length", length, length > self.queries, f"more than the {self.queries} queries")
        lessons = []
        for steps, returns, starts in (self._logs[i] for i in rng.choice(len(self._logs), count)):
            n, apart = len(steps.rewards), round(_HELD_OUT * len(steps.rewards))
            rows = np.roll(np.arange(n), -rng.choice(starts))
            # The context starts with an episode too, so that it shares none with the queries.
            later = np.flatnonzero(np.isin(rows[apart : n // 2], starts))
            rest = rows[apart + (later[0] if len(later) else 0) :][: length - self.queries]
            size = round(len(rest) ** rng.uniform(0.7, 1))
            lessons.append(
                Lesson(steps[rest[:size]], returns[rng.choice(rows[:apart], self.queries)])
            )
        return padded(lessons, length)


def _steps_and_returns(log: Trajectories, gamma: float) -> tuple[Transitions, Transitions, Any]:
    """Each transition; each on to its episode's end; and the rows at which a task may start."""
    if log.transitions < _LEAST_ROWS:
        raise InputError(
            f"A log has only {log.transitions} transitions. Give at least {_LEAST_ROWS} in each."
        )
    known = log.terminated | ~np.isnan(log.next_observations[:, 0])
    states, after = (
        np.hstack(
            [
                column[:, None] == np.arange(labels) if labels else column[:, None]
                for column, labels in zip(x[known].T, log._schema.category_counts, strict=True)
            ]
        )
        for x in (log.observations, np.nan_to_num(log.next_observations))
    )
    steps = Transitions(states, log.rewards[known], after, gamma * ~log.terminated[known])
    last = (log.terminated | log.truncated | np.append(~known[1:], True))[known]
    ends, rows = np.flatnonzero(last), np.arange(len(last))
    end = ends[np.searchsorted(ends, rows)]
    earned = discounted_returns(steps.rewards, steps.discounts * torch.from_numpy(~last))
    left = steps.discounts[end].numpy() * gamma ** (end - rows)
    starts = np.flatnonzero(np.roll(last, 1)) if len(ends) > 1 / _HELD_OUT else rows
    return steps, Transitions(states, earned, after[end], left), starts
