"""Simulated paths: where they start, what drives them from outside, and who acts."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from tdformer.api.model.subject import Subject
from tdformer.control.improving.policy import target_of
from tdformer.logs.columns import Flags, Floats, Integers
from tdformer.policies.memory import Memory
from tdformer.policies.targets import Target, column_names
from tdformer.policies.warming import warmed_up
from tdformer.support.files import Inputs
from tdformer.support.messages import InputError, listed, quoted
from tdformer.world.base import Model, ModelState, Starts
from tdformer.world.learned.model import LearnedModel, LearnedState
from tdformer.world.learned.script import Script, nearest_rows
from tdformer.world.rollouts import Act, Rollout
from tdformer.world.tracks import Contrast, Tracks, spaced_steps

_MOST_DRAWN = 400  # of the runs, and of the steps
_START_STREAM, _NOISE_STREAM, _POLICY_STREAM = 31, 32, 33


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Paths:
    """Paths are simulated runs, in the log's units. `WorldModel.simulate` makes them.

    A run that has terminated keeps its last observation and earns 0. Its actions mean nothing.

    Attributes:
        state_names: the d columns. As in `Trajectories`, a text column holds its label's index.
        observations: (runs, steps + 1, d), from the start on.
        actions: (runs, steps, k), or (runs, steps) labels.
        rewards: (runs, steps), or the costs of a log that has those. None if it has neither.
        alive: (runs, steps + 1), true until the run terminates.
        left_range: (runs, steps), true where a step led far from all that the log shows.
    """

    state_names: tuple[str, ...]
    observations: Floats
    actions: NDArray[Any]
    rewards: Floats | None
    alive: Flags
    left_range: Flags
    _contrast: Contrast
    _inputs: Inputs

    def __repr__(self) -> str:
        runs, steps = self.left_range.shape
        return f"Paths(runs={runs}, steps={steps}, columns={list(self.state_names)})"


def simulated(
    subject: Subject, policy: Any, steps: int, runs: int, after: Any, future: Any
) -> Paths:
    starts, rows = _starts(subject, after, runs)
    model = _with_future(subject, rows, steps, future)
    # The runs take turns among the members, so that their spread has the model's own doubt.
    state = model.reset(starts, member=torch.arange(runs) % model.members)
    if isinstance(state, LearnedState):
        state = replace(state, line=torch.arange(runs) * steps)
    act = _planned(subject, policy, steps) if _is_plan(policy) else _asked(subject, policy, starts)
    rng = subject.fit.settings.rng(_NOISE_STREAM)

    def draw(going: Tensor) -> Tensor:
        return torch.from_numpy(rng.random(len(going)))

    width = subject.schema.width
    observations, alive = [state.observations[:, :width]], [torch.ones(runs, dtype=torch.bool)]
    actions, rewards, left_range = [], [], []
    rollout = Rollout(model, state, act, draw)
    for moment in islice(rollout, steps):
        step, was_alive = moment.step, alive[-1]
        ends = draw(moment.runs) < step.ending
        alive.append(was_alive & ~ends)
        rollout.restart(~alive[-1], moment.state)
        observations.append(rollout.state.observations[:, :width])
        actions.append(moment.actions)
        rewards.append(torch.where(ends, step.final[:, 0], step.ongoing[:, 0]) * was_alive)
        left_range.append(step.left_range & alive[-1])

    seen, taken, is_alive = (torch.stack(x, dim=1) for x in (observations, actions, alive))
    imagined = _tracks(seen, taken, is_alive)
    return Paths(
        _contrast=Contrast(imagined, _logged(subject, starts, imagined.steps), subject.columns),
        _inputs=subject.fit.parts.source.files,
        state_names=subject.names,
        observations=seen.numpy(),
        actions=subject.actions.as_logged(taken),
        rewards=torch.stack(rewards, dim=1).numpy() if subject.has_reward else None,
        alive=is_alive.numpy(),
        left_range=torch.stack(left_range, dim=1).numpy(),
    )


def _tracks(observations: Tensor, actions: Tensor, alive: Tensor) -> Tracks:
    """Take some of the runs and steps. The last observation has no action."""
    steps = np.union1d(spaced_steps(alive.shape[1], _MOST_DRAWN), alive.shape[1] - 1)
    observations, actions, alive = (x[:_MOST_DRAWN] for x in (observations, actions, alive))
    actions = pad(actions.double().view(*actions.shape[:2], -1), (0, 0, 0, 1), value=torch.nan)
    cells = torch.cat([observations[:, steps], actions[:, steps]], dim=2)
    return Tracks(steps, cells.where(alive[:, steps, None], torch.nan).numpy())


def _logged(subject: Subject, starts: Starts, steps: Integers) -> Tracks:
    """Return what was logged from the starts on, or what led up to the end of another log."""
    assert starts.steps is not None
    assert starts.rows is not None
    if starts.steps is not subject.steps:
        steps = -steps[::-1].copy()
    return Tracks.logged(starts.steps, starts.rows[:_MOST_DRAWN], steps, subject.schema.width)


def _starts(subject: Subject, after: Any, runs: int) -> tuple[Starts, Tensor]:
    """Return the starts, and the rows of the model's log from which exogenous columns go on."""
    if after is None:
        rows = subject.logged_starts(runs, subject.fit.settings.rng(_START_STREAM))
        return Starts.logged(subject.steps, rows), rows
    past = subject.steps_up_to_end_of(after)
    starts = Starts.logged(past, torch.full((runs,), len(past) - 1))
    if not len(subject.exogenous):
        return starts, torch.zeros(runs, dtype=torch.int64)
    logged = subject.steps.states[:, subject.exogenous]
    spread = logged.std(dim=0, correction=0)
    return starts, nearest_rows(starts.states[:, subject.exogenous], logged, spread)


def _with_future(subject: Subject, rows: Tensor, steps: int, future: Any) -> Model:
    """Return the model with a script in which run i has the lines from i * steps on."""
    given = _read_future(subject, {} if future is None else future, steps)
    model = subject.model
    if not (isinstance(model, LearnedModel) and model.script):
        return model
    lines = [rows]
    for _ in range(steps - 1):
        lines.append(model.script.following[lines[-1]])
    coming = subject.steps.next_states[:, : subject.schema.width][torch.stack(lines, dim=1)]
    for place, values in given.items():
        coming[:, :, place] = values
    exogenous = model.latest(coming.flatten(0, 1))[:, subject.exogenous]
    following = torch.arange(1, len(exogenous) + 1)
    return replace(model, script=Script(following=following, exogenous=exogenous))


def _read_future(subject: Subject, future: Any, steps: int) -> dict[int, Tensor]:
    """Return the coming values of some exogenous columns, (steps,), by their places."""
    if not (isinstance(future, Mapping) or hasattr(future, "items")):
        raise InputError("`future` must map exogenous columns to their coming values.")
    places = {subject.names[place]: place for place in subject.exogenous.tolist()}
    given = {}
    for name, values in future.items():
        if name not in places:
            raise InputError(
                f"`future` has {quoted(name)}, but the model's exogenous columns are "
                f"{listed(places) if places else 'none'}. Leave it out, or name it in "
                "`exogenous` when the log is loaded."
            )
        cells = np.asarray(values)
        if cells.ndim != 1 or len(cells) < steps:
            raise InputError(
                f"`future` needs a value of {quoted(name)} after each of the {steps} steps, and "
                f"has the shape {cells.shape}. Give more values, or fewer steps."
            )
        given[places[name]] = _encoded(cells[:steps], name, subject.schema.labels_at(places[name]))
    return given


def _encoded(cells: NDArray[Any], name: str, labels: tuple[str, ...] | None) -> Tensor:
    refusal = InputError(
        f"Each value of {quoted(name)} in `future` must be "
        f"{f'one of {listed(labels)}' if labels else 'a finite number'}."
    )
    try:
        numbers = [labels.index(str(x)) if labels else float(x) for x in cells]
    except (TypeError, ValueError) as error:
        raise refusal from error
    if not np.isfinite(numbers).all():
        raise refusal
    return torch.tensor(numbers, dtype=torch.float64)


def _is_plan(policy: Any) -> bool:
    return isinstance(policy, list | tuple) or hasattr(policy, "__array__")


def _planned(subject: Subject, plan: Any, steps: int) -> Act:
    try:
        cells = np.array(plan)
    except ValueError as error:
        raise InputError("The planned actions differ in length. Give (steps, k).") from error
    if cells.ndim == 0 or len(cells) < steps:
        raise InputError(
            f"The plan needs an action for each of the {steps} steps, and has the shape "
            f"{cells.shape}. Give more actions, or fewer steps."
        )
    actions = iter(subject.actions.read(cells[:steps], steps))
    return lambda state, runs: next(actions)[None].repeat_interleave(len(runs), dim=0)


def _asked(subject: Subject, policy: Any, starts: Starts) -> Act:
    if policy is None or column_names(policy):
        raise InputError(
            "A simulation leaves the logged rows, so it needs the policy as a function, a model or "
            "an ONNX file, or else planned actions."
        )
    rng = subject.fit.settings.rng(_POLICY_STREAM)
    return _Actor(target_of(policy, subject.fit), starts, rng)


class _Actor:
    """An actor asks a policy at each step. One with memory first follows the logged past."""

    def __init__(self, target: Target, starts: Starts, rng: np.random.Generator) -> None:
        self._target = target
        self._rng = rng
        self._memory: Memory | None = None
        past, rows = starts.steps, starts.rows
        assert past is not None
        assert rows is not None

        def remember(logged: Integers, memory: Memory | None) -> Memory | None:
            return self._step(past.states[logged], memory)[1]

        if target.has_memory and past.steps_before[rows].any():
            self._memory = warmed_up(remember, past.steps_before.numpy(), rows.numpy())

    def __call__(self, state: ModelState, runs: Tensor) -> Tensor:
        actions, self._memory = self._step(state.observations, self._memory)
        return actions

    def _step(self, states: Tensor, memory: Memory | None) -> tuple[Tensor, Memory | None]:
        uniform = torch.from_numpy(self._rng.random(len(states)))
        return self._target.step(states, memory, self._rng, uniform)
