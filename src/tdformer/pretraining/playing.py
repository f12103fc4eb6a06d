"""`play`: a model acts, and its own steps are its context."""

import copy
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tdformer.models.calling import outputs_of, require_action_outputs
from tdformer.models.q_table import IndexedSteps, QTable, has_table_form
from tdformer.support.checks import real, require, require_whole
from tdformer.support.messages import InputError
from tdformer.support.progress import progress_bar
from tdformer.tasks.mdps import Actor, Indices, MDPs, Walk
from tdformer.tasks.teachers import chosen
from tdformer.td.context import slices
from tdformer.td.transitions import Transitions

# Pretraining draws from the streams [seed, 0], [seed, 1], …, and never gets this far.
UNSEEN_STREAM = 2**32
_SCORES_AT_ONCE = 2**21  # between transitions, which bounds the memory of attention


@dataclass(frozen=True)
class Played:
    """The outcome of `play`. Returns are not discounted.

    Attributes:
        returns: (tasks, episodes).
        regret: (tasks, episodes), what each episode's actions lose in expectation. It is exact,
            and never negative.
        optimal_returns: (tasks,), the best expected return of an episode.
        steps: all that happened, (tasks, episodes × horizon).
    """

    returns: Tensor
    regret: Tensor
    optimal_returns: Tensor
    steps: Transitions = field(repr=False)


@torch.no_grad()
def play(
    model: Any,
    source: Any,
    episodes: int,
    *,
    tasks: int = 200,
    temperature: float = 0.0,
    context: int | None = None,
    seed: int = 0,
    progress: bool = False,
) -> Played:
    """Let a model act in fresh tasks. No weight changes, so it learns only from its context.

    Before each step it reads its earlier steps in that task, of all episodes. The first action
    has no context, and is drawn at random.

    Args:
        model: a module or a function that takes `Transitions` (tasks, n) and states (tasks, 1, d)
            to a number for each action, (tasks, 1, A). It may get the tasks in several parts. Two
            baselines go by name: "random", and "teacher", the source's own learner.
        source: one with `draw(count, rng)`, such as `tasks.Bandits()`; or `tasks.MDPs` themselves.
        episodes: how many are played in each task.
        tasks: how many are drawn.
        temperature: actions are drawn from softmax(outputs / temperature). 0 takes the best, and
            breaks ties at random. Give 1 for a model whose outputs are logits.
        context: read only this many of the latest steps.
        seed: the same one gives every model the same tasks, from a stream that pretraining lacks.
        progress: show a bar on standard error.
    """
    require("source", source, not isinstance(source, type), "an instance, such as tasks.Bandits()")
    require_whole("episodes", episodes)
    require_whole("tasks", tasks)
    require_whole("seed", seed, least=0)
    require("temperature", temperature, 0 <= real(temperature) < math.inf, "0 or more")
    if context is not None:
        require_whole("context", context)
    for_tasks, for_world, for_actor = np.random.default_rng([seed, UNSEEN_STREAM]).spawn(3)
    drawn = source.draw(tasks, for_tasks) if hasattr(source, "draw") else source
    if not isinstance(drawn, MDPs):
        raise InputError(
            f"A {type(source).__name__} gives no tasks to act in. Give tasks.Bandits(), "
            "tasks.Darkroom(), tasks.RandomMDPs(), or anything whose draw(count, rng) returns "
            "tasks.MDPs."
        )

    if callable(model):
        actor: Actor = _InContext(model, drawn, temperature, context, for_actor)
    else:
        actor = _baseline(model, source, drawn, for_actor)
    length = episodes * drawn.horizon
    with progress_bar("Playing", length, progress) as advance:

        def counted(walk: Walk, states: Indices) -> Indices:
            advance(1)
            return actor(walk, states)

        walk = drawn._walk(counted, length, for_world)

    regret, optimal_returns = drawn._regret(walk)
    return Played(
        returns=torch.from_numpy(walk.rewards).unflatten(1, (episodes, -1)).sum(dim=-1),
        regret=regret,
        optimal_returns=optimal_returns,
        steps=drawn._along(walk, labelled=False),
    )


def for_inference(model: Any) -> Any:
    """Return a module's copy with dropout off, or a function as it is."""
    return copy.deepcopy(model).eval() if isinstance(model, nn.Module) else model


def _baseline(name: Any, source: Any, tasks: MDPs, rng: np.random.Generator) -> Actor:
    remedy = 'a module such as run.models[0], a function, "random" or "teacher"'
    shown = name if isinstance(name, str) else type(name).__name__
    require("model", shown, shown in ("random", "teacher"), remedy)
    if name == "random":
        return tasks._acting_by(None, rng)
    if not hasattr(source, "_teacher"):
        raise InputError("That source has no teacher. Give one such as tasks.Bandits().")
    teacher: Actor = source._teacher(tasks, rng)
    return teacher


class _InContext:
    """An actor that asks the model."""

    def __init__(
        self,
        model: Any,
        tasks: MDPs,
        temperature: float,
        context: int | None,
        rng: np.random.Generator,
    ) -> None:
        self._model = for_inference(model)
        self._tasks = tasks
        self._temperature = temperature
        self._latest = slice(-context if context else 0, None)
        self._rng = rng
        self._table = None
        # A model of the wrong shape is left to the plain call, which says what is wrong.
        shape = (tasks.features.shape[-1], tasks.actions)
        if has_table_form(model) and (model.state_dim, model.actions) == shape:
            self._table = QTable(model, tasks.features, tasks.gamma)

    def __call__(self, walk: Walk, states: Indices) -> Indices:
        if not walk.actions.size:
            return self._rng.integers(self._tasks.actions, size=len(states))
        outputs = self._outputs(walk.part(self._latest), states)
        if outputs.isnan().any() or outputs.isposinf().any():
            raise InputError(
                f"The model's outputs are not finite at step {walk.actions.shape[1] + 1}. Its "
                "layers may have diverged: try fewer, or a smaller step size."
            )
        return chosen(outputs.numpy(), self._temperature, self._rng)

    def _outputs(self, walk: Walk, states: Indices) -> Tensor:
        if self._table:
            steps = IndexedSteps._make(map(torch.from_numpy, walk))
            values = self._table.values(steps, torch.from_numpy(states))
            if values is not None:
                return values
        context = self._tasks._along(walk, labelled=False)
        queries = self._tasks._features_of(states[:, None])
        at_once = max(1, _SCORES_AT_ONCE // walk.actions.shape[1] ** 2)
        parts = []
        for some in slices(0, len(states), at_once):
            outputs = outputs_of(self._model, context[some], queries[some])
            require_action_outputs(outputs, self._tasks.actions)
            parts.append(outputs[:, 0])
        return torch.cat(parts)
