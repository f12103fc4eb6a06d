"""MetaWorld tasks, each one goal at one level of noise, collected once and kept on disk."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdformer.logs.formats.writing import write_log
from tdformer.pretraining import Recipe
from tdformer.pretraining.streams import Source
from tdformer.studies.experiments import Arrays, Setup
from tdformer.support.parallel import in_parallel
from tdformer.support.storage import checksum
from tdformer.tasks import collect
from tdformer.tasks.metaworld import domain_name
from tdformer.td import Transitions
from tdformer.td.kernels import Kernel

DOMAINS = ("pick-place", "pick-place-wall", "shelf-place", "plate-slide", "button-press")
GAMMA, EPISODE, STATE_DIM = 0.9, 125, 39
TRAINING_NOISE, TEST_NOISE = 0.5, {"medium": 0.25, "low": 0.1}
MEASURES = ("TD loss", "value error")
BUTTON_PRESS = "They do not transfer to button-press, which wants another temperature"


@dataclass(frozen=True)
class Task:
    domain: str
    options: dict[str, Any]
    folder: Path

    def is_cached(self) -> bool:
        return self._path("log").exists()

    def collect(self) -> None:
        collected = collect(self.domain, **self.options, workers=1)
        # The log goes last, so that it marks the pair as complete.
        for part, arrays in (("truth", collected.truth), ("log", collected.log)):
            if arrays is not None:
                write_log(self._path(part), arrays, {"env": self.domain} | self.options)

    def read(self, part: str) -> Arrays:
        with np.load(self._path(part)) as arrays:
            return {name: arrays[name] for name in arrays.files if arrays[name].ndim}

    def transitions(self) -> Transitions:
        log = self.read("log")
        return Transitions(log["observations"], log["rewards"], log["next_observations"], GAMMA)

    def _path(self, part: str) -> Path:
        key = checksum(repr((self.options, version("metaworld"), version("mujoco"))), {})[:12]
        return self.folder / f"{self.domain}-{key}.{part}.npz"


class Test:
    """A task's first episodes are contexts. The rest, and states with true values, judge them."""

    def __init__(self, task: Task) -> None:
        truth = task.read("truth")
        self.context, self._held_out = split(task.transitions())
        self._values = torch.from_numpy(truth["values"])
        states = torch.from_numpy(truth["observations"])
        self.queries = torch.cat([self._held_out.states, self._held_out.next_states, states])
        self.truth_error = np.sqrt(np.mean(truth["standard_errors"] ** 2)) / truth["values"].std()

    def score(self, values: Tensor) -> Tensor:
        """From values at the queries, (..., q), to the TD loss and the value error, (..., 2).

        The loss is a share of that of v = 0, and the error a share of the true values' spread.
        """
        rewards, count = self._held_out.rewards, len(self._held_out.rewards)
        now, after, asked = values.double().split([count, count, len(self._values)], dim=-1)
        loss = td_loss(now, after, rewards)
        error = (asked - self._values).square().mean(dim=-1).sqrt() / self._values.std(correction=0)
        return torch.stack([loss, error], dim=-1).nan_to_num(torch.inf, posinf=torch.inf)


def split(steps: Transitions) -> tuple[Transitions, Transitions]:
    """Return a context, and the last third of the steps to judge it by."""
    cut = len(steps.rewards) * 2 // 3
    return steps[:cut], steps[cut:]


def td_loss(now: Tensor, after: Tensor, rewards: Tensor) -> Tensor:
    """Return the mean squared TD error as a share of that of v = 0. An overflow is infinite."""
    loss = (rewards + GAMMA * after - now).square().mean(dim=-1) / rewards.square().mean()
    return loss.nan_to_num(torch.inf, posinf=torch.inf)


def safe_step(kernel: Kernel, context: Transitions) -> float:
    """Return the largest step size at which no state overshoots its target."""
    return 1 / float(kernel(context.states, context.states).mean(dim=1).max())


def context_lengths(setup: Setup) -> list[int]:
    return [EPISODE * episodes for episodes in setup.pick([1, 2, 4, 8], [1, 2])]


def training_tasks(setup: Setup, domain: str, seed: int) -> list[Task]:
    options = {"noise": TRAINING_NOISE, "episodes": setup.pick(6, 3)}
    return [_task(setup, domain, 10 * seed + i, options) for i in range(setup.pick(4, 1))]


def training_source(setup: Setup, domain: str, seed: int) -> Source:
    """Whole episodes of one of those tasks at a time, in a random order."""
    tasks = [task.transitions() for task in training_tasks(setup, domain, seed)]

    def source(count: int, length: int, rng: np.random.Generator) -> Transitions:
        draws = []
        for task in rng.integers(len(tasks), size=count):
            episodes = rng.permutation(len(tasks[task].rewards) // EPISODE)
            steps = (EPISODE * episodes[:, None] + np.arange(EPISODE)).ravel()[:length]
            draws.append(vars(tasks[task][steps]).values())
        return Transitions(*(torch.stack(part) for part in zip(*draws, strict=True)))

    return source


def recipe(setup: Setup) -> Recipe:
    return Recipe(
        steps=setup.pick(200, 20),
        context=2 * EPISODE,
        held_out=EPISODE,
        tasks=setup.pick(2, 1),
        learning_rate=0.05,
        start_scale=None,
    )


def test_tasks(setup: Setup, domain: str, seed: int) -> list[Task]:
    """One for each level of test noise, with goals that training never has."""
    options = {
        "episodes": context_lengths(setup)[-1] // EPISODE * 3 // 2,
        "true_values": setup.pick(40, 5),
        "gamma": GAMMA,
        "rollouts": setup.pick(4, 2),
    }
    return [
        _task(setup, domain, 10 * seed + 9 - i, options | {"noise": noise})
        for i, noise in enumerate(TEST_NOISE.values())
    ]


def noisy_and_calm_task(setup: Setup, domain: str, seed: int) -> list[Task]:
    """Return a training task, and another goal at medium noise. Neither needs true values."""
    calm = {"noise": TEST_NOISE["medium"], "episodes": setup.pick(6, 3)}
    return [training_tasks(setup, domain, seed)[0], _task(setup, domain, 10 * seed + 9, calm)]


def collect_missing(
    setup: Setup,
    kinds: Sequence[Callable[[Setup, str, int], list[Task]]] = (test_tasks, training_tasks),
) -> None:
    domain_name(DOMAINS[0])  # without MetaWorld, says how to install it
    (setup.folder / "rollouts").mkdir(exist_ok=True)
    missing = [
        task
        for tasks in kinds
        for seed in setup.seeds
        for domain in DOMAINS
        for task in tasks(setup, domain, seed)
        if not task.is_cached()
    ]
    in_parallel("Collecting", Task.collect, missing, progress=setup.progress)


def _task(setup: Setup, domain: str, goal: int, options: dict[str, Any]) -> Task:
    chosen = options | {"goal": goal, "seed": goal, "max_steps": EPISODE}
    return Task(domain, chosen, setup.folder / "rollouts")
