"""Several policies are rolled out together, so that they share each call of the model.

Run i of every policy meets the same noise, whatever its company. Their differences are then less
noisy than their values.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tdformer.evaluation.imagining.runs import Runs
from tdformer.logs.columns import Flags, Floats, Integers
from tdformer.policies.calling import one_blas_thread
from tdformer.policies.memory import Memory
from tdformer.policies.targets import Target
from tdformer.policies.warming import warmed_up
from tdformer.settings.arguments import Settings
from tdformer.support.messages import InputError, option
from tdformer.support.parallel import alternate
from tdformer.world.base import Model, Starts
from tdformer.world.rollouts import Moment, Rollout
from tdformer.world.steps import Steps

_LEAST_CHANCE = 1e-3  # a run that is less likely to be still going changes no answer
_RUNS_FOR_TWO_CORES = 1200  # with fewer, a step is mostly overhead, which threads cannot share
_MODEL_STREAM, _POLICY_STREAM, _CHOICE_STREAM = 11, 12, 22


class UnansweredError(InputError):
    """A policy may know the logged states only, as one that looks them up does."""


@contextmanager
def asking_off_the_log() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise UnansweredError(
            f"The policy failed on a state that the model imagined ({type(error).__name__}: "
            f"{error}). Let it answer for any state, or set {option('estimator')} to 'td'."
        ) from error


@dataclass(frozen=True, eq=False, kw_only=True)
class Record:
    """A record has a row for each step of each run, in order of step and then of run.

    A termination is not drawn. It lowers the chance that the run is still `alive`.

    Attributes:
        alive: that chance before the step.
        ongoing, final, ending, left_range, disagreement: as in a model's `Step`.
    """

    step: Integers
    run: Integers
    states: Floats
    actions: NDArray[Any]
    alive: Floats
    ongoing: Floats
    final: Floats
    ending: Floats
    left_range: Flags
    disagreement: Floats

    def __len__(self) -> int:
        return len(self.step)

    def __getitem__(self, rows: Flags | Integers | slice) -> "Record":
        return Record(**{name: column[rows] for name, column in vars(self).items()})

    @classmethod
    def joined(cls, parts: Sequence["Record"]) -> "Record":
        names = [each.name for each in fields(cls)]
        return cls(**{name: np.concatenate([getattr(x, name) for x in parts]) for name in names})

    @property
    def going_on(self) -> Floats:
        return 1 - self.ending

    @property
    def amounts(self) -> Floats:
        """Return each step's mean amounts, whether or not it terminates, (rows, amounts)."""
        return self.ongoing + self.ending[:, None] * (self.final - self.ongoing)


class _Player:
    """A player asks one policy for its actions, and keeps its memory of each run."""

    def __init__(self, target: Target, starts: Starts, settings: Settings) -> None:
        self.failure: UnansweredError | None = None
        self._target = target
        self._rng = settings.rng(_POLICY_STREAM)
        self._memory: Memory | None = None
        self._remembered_runs = np.arange(len(starts))
        if target.has_memory and starts.steps and starts.rows is not None:
            self._warm_up(starts.steps, starts.rows.numpy(), settings.tuning.longest_warm_up)

    def _warm_up(self, steps: Steps, rows: Integers, longest: int | None) -> None:
        def remember(logged: Integers, memory: Memory | None) -> Memory | None:
            draws = torch.from_numpy(self._rng.random(len(logged)))
            return self._target.step(steps.states[logged], memory, self._rng, draws)[1]

        steps_before = steps.steps_before.numpy().clip(0, longest)
        if steps_before[rows].any():  # else they are the starts of episodes
            self._memory = warmed_up(remember, steps_before, rows)

    def act(self, states: Tensor, runs: Integers, draws: Tensor) -> Tensor | None:
        """Return the actions, or None if the policy fails, which does not stop the others."""
        if self._memory is not None and len(runs) < len(self._remembered_runs):
            self._memory = self._memory[self._remembered_runs.searchsorted(runs)]
        self._remembered_runs = runs
        try:
            with asking_off_the_log():
                actions, self._memory = self._target.step(states, self._memory, self._rng, draws)
        except UnansweredError as error:
            self.failure = error
            return None
        return actions


class _Company:
    """A company has the runs of several policies in one row, one policy after another.

    A user's policy is only ever called from the caller's thread, so a step has two parts.
    """

    def __init__(
        self, recorder: "Recorder", targets: Sequence[Target], every: Sequence[Runs]
    ) -> None:
        settings = recorder.settings
        self._recorder = recorder
        self._players = [
            _Player(target, recorder.starts[torch.from_numpy(runs.origin)], settings)
            for target, runs in zip(targets, every, strict=True)
        ]
        self._own_run = np.concatenate([np.arange(len(runs)) for runs in every])
        noise = np.concatenate([runs.noise for runs in every])
        self._lifetime = np.concatenate([runs.lifetime for runs in every])
        self._edges = np.cumsum([0, *map(len, every)])
        draws = partial(_draws, noise, recorder.most_runs)
        self._draws_for_choices = partial(draws, settings.rng(_CHOICE_STREAM))
        self._decided = decided = list[Tensor]()

        origins = torch.from_numpy(np.concatenate([runs.origin for runs in every]))
        members = torch.from_numpy(np.concatenate([runs.member for runs in every]))
        self._rollout = Rollout(
            recorder.model,
            recorder.model.reset(recorder.starts[origins], members),
            act=lambda state, runs: decided.pop(),
            draw=partial(draws, settings.rng(_MODEL_STREAM)),
        )
        self._moments = enumerate(self._rollout)
        self._alive = np.ones(len(origins))
        self._steps: list[list[Record]] = [[] for _ in targets]

    def prepare(self) -> bool:
        """Ask the policies for their actions. One that fails takes a blank one for a last step."""
        runs, blank = self._rollout.runs, self._recorder.blank_action
        states = self._rollout.state.observations
        own_runs = self._own_run[runs.numpy()]
        draws = self._draws_for_choices(runs)
        actions = blank.new_zeros(len(runs), *blank.shape)
        for place, part in enumerate(self._parts(runs.numpy())):
            if part.start == part.stop:
                continue
            taken = self._players[place].act(states[part], own_runs[part], draws[part])
            if taken is None:
                self._lifetime[self._edges[place] : self._edges[place + 1]] = 0
            else:
                actions[part] = taken
        self._decided.append(actions)
        return len(runs) > 0

    def advance(self) -> None:
        """Take those actions in the model, and note what comes of them."""
        step, moment = next(self._moments)
        runs = moment.runs.numpy()
        rows = _rows_of(moment, step, self._own_run[runs], self._alive)
        for own, part in zip(self._steps, self._parts(runs), strict=True):
            own.append(rows[part])
        alive = self._alive * rows.going_on
        goes_on = (self._lifetime[runs] > step + 1) & (alive > _LEAST_CHANCE)
        self._rollout.keep(torch.from_numpy(goes_on))
        self._alive = alive[goes_on]

    def records(self) -> list[Record | UnansweredError]:
        pairs = zip(self._players, self._steps, strict=True)
        return [player.failure or Record.joined(own) for player, own in pairs]

    def _parts(self, runs: Integers) -> list[slice]:
        """Return where each policy's are among some runs, which are in order."""
        return [slice(*ends) for ends in pairwise(runs.searchsorted(self._edges).tolist())]


def _draws(noise: Integers, most_runs: int, rng: np.random.Generator, runs: Tensor) -> Tensor:
    return torch.from_numpy(rng.random(most_runs)[noise[runs.numpy()]])


def _rows_of(moment: Moment, step: int, runs: Integers, alive: Floats) -> Record:
    ending = moment.step.ending.numpy()
    return Record(
        step=np.full(len(runs), step),
        run=runs,
        states=moment.state.observations.numpy(),
        actions=moment.actions.numpy(),
        alive=alive,
        ongoing=moment.step.ongoing.numpy(),
        final=moment.step.final.numpy(),
        ending=ending,
        left_range=moment.step.left_range.numpy(),
        disagreement=moment.step.disagreement.numpy(),
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class Recorder:
    """A recorder rolls policies out in a model.

    Attributes:
        blank_action: an action's shape and type.
        most_runs: that any policy has.
    """

    model: Model
    starts: Starts
    blank_action: Tensor
    most_runs: int
    settings: Settings

    def record(
        self, targets: Sequence[Target], every: Sequence[Runs]
    ) -> list[Record | UnansweredError]:
        """Return the record of each policy's runs, or why it has none."""
        parts = [slice(None)]
        if len(targets) > 1 and sum(map(len, every)) >= _RUNS_FOR_TWO_CORES:
            parts = [slice(len(targets) // 2), slice(len(targets) // 2, None)]
        with one_blas_thread(), torch.no_grad():
            companies = [_Company(self, targets[part], every[part]) for part in parts]
            alternate(companies, self.settings.device)
        records: list[Record | UnansweredError] = []
        while companies:  # each is let go once its steps are joined, and their memory with it
            records += companies.pop(0).records()
        return records
