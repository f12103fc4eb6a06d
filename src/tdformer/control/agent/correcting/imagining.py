"""Imagined runs beside the baseline. Copies of a run meet the same disturbances."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from tdformer.control.agent.correcting.correction import Correction
from tdformer.control.agent.correcting.model import PlantModel
from tdformer.control.agent.experience import Experience
from tdformer.control.agent.guard import Band, Baseline, Unsafe
from tdformer.control.agent.history import History, Situation
from tdformer.control.agent.spaces import bounds_of
from tdformer.logs.columns import Integers
from tdformer.policies.memory import Memory
from tdformer.policies.warming import warmed_up
from tdformer.world.base import ModelState, Starts, Step
from tdformer.world.learned.material import Material
from tdformer.world.learned.model import LearnedState
from tdformer.world.rollouts import Rollout

# From a situation and the number of steps so far, to changes of the baseline's actions, (N, k).
Correct = Callable[[Situation, int], Tensor]

_LONGEST_RUN = 64  # steps; what a change of one action does has mostly died away by then
_UNSAFE_COST = 20  # of an unsafe step, in standard deviations of the reward


def following(correction: Correction | None) -> Correct:
    """With no correction, runs follow the baseline."""
    if correction:
        return lambda situation, _: correction(situation)
    return lambda situation, _: torch.zeros(len(situation), 1, dtype=torch.float64)


@dataclass(frozen=True, eq=False)
class Runs:
    """N runs stand at some `state` of the model, with their `history` and the baseline's memory."""

    state: LearnedState
    history: History
    memory: Memory | None

    def __len__(self) -> int:
        return len(self.state)

    def __getitem__(self, rows: Tensor) -> "Runs":
        """Return a copy, so that a baseline may change its memory in place."""
        memory = self.memory[rows.numpy()] if self.memory else None
        return Runs(self.state[rows], self.history.among(rows), memory)

    def some(self, count: int, rng: np.random.Generator) -> "Runs":
        return self[torch.from_numpy(rng.permutation(len(self))[:count])]

    def repeated(self, copies: int) -> "Runs":
        return self[torch.arange(len(self)).repeat(copies)]

    def under_each(self, members: int) -> "Runs":
        """Return a copy of them all for each member of the model in turn."""
        copies = self.repeated(members)
        member = torch.arange(members).repeat_interleave(len(self))
        state = replace(copies.state, member=member, mixture=torch.eye(members)[member])
        return replace(copies, state=state)


@dataclass(frozen=True, eq=False, kw_only=True)
class World:
    """A world is all that planning takes from the agent's latest steps, which are the material.

    Attributes:
        reach: the unit of the changes of an action that are tried, (k,).
    """

    material: Material
    model: PlantModel
    baseline: Baseline
    band: Band
    reach: Tensor
    unsafe: Unsafe | None
    gamma: float
    rng: np.random.Generator

    def real_starts(self, experience: Experience, count: int, window: int) -> Runs:
        """Begin runs at real steps, each with that many earlier ones, and under a random member."""
        steps = self.material.steps
        rows = torch.from_numpy(self.rng.integers(len(steps), size=count))
        member = torch.arange(count) % self.model.members
        own_rows = steps.row[rows].numpy()
        observations = torch.from_numpy(experience.fields(experience.table).observations)

        def remember(rows: Integers, memory: Memory | None) -> Memory | None:
            return self.baseline.step(observations[rows], memory, self.rng)[1]

        return Runs(
            state=self.model.reset(Starts.logged(steps, rows), member),
            history=experience.history(own_rows, window),
            memory=warmed_up(remember, experience.steps_before, own_rows),
        )

    def situation_of(self, runs: Runs) -> Situation:
        observations = runs.state.observations
        suggested, _ = self._ask_baseline(observations, runs.repeated(1).memory)
        return Situation(observations, runs.history, suggested)

    def steps(self, runs: Runs, correct: Correct, copies: int = 1) -> Iterator[tuple[Step, Runs]]:
        """Roll out that many copies of the runs. Yield each step, and where they then stand."""
        start = runs.repeated(copies)
        history, memory, taken = start.history, start.memory, 0

        def act(state: ModelState, _: Tensor) -> Tensor:
            nonlocal history, memory, taken
            suggested, memory = self._ask_baseline(state.observations, memory)
            changes = correct(Situation(state.observations, history, suggested), taken)
            actions = (suggested + changes).clamp(*self.band.limits(suggested))
            history = history.after(state.observations, actions)
            taken += 1
            return actions

        def draw(_: Tensor) -> Tensor:
            return torch.from_numpy(self.rng.random(len(runs))).repeat(copies)

        for moment in Rollout(self.model, start.state, act, draw):
            assert isinstance(moment.step.next_state, LearnedState)
            yield moment.step, Runs(moment.step.next_state, history, memory)

    def returns(self, runs: Runs, correct: Correct, copies: int) -> Tensor:
        """Return each run's discounted rewards, less the cost of its unsafe steps, (copies, N)."""
        totals = torch.zeros(copies * len(runs), dtype=torch.float64)
        discounts = torch.ones_like(totals)
        unsafe_cost = _UNSAFE_COST * (float(self.material.steps.amounts.std()) or 1.0)
        for step, _ in islice(self.steps(runs, correct, copies), self._run_length):
            totals += discounts * step.amounts[:, 0]
            if self.unsafe:
                totals -= discounts * unsafe_cost * self.unsafe(step.next_state.observations)
            discounts = discounts * self.gamma * (1 - step.ending)
        return totals.view(copies, -1)

    def share_astray(self, runs: Runs, correct: Correct) -> float:
        """Return the share of the runs that go far beyond the real steps' range, without ending."""
        survival = torch.ones(len(runs), dtype=torch.float64)
        astray = torch.zeros_like(survival)
        for step, _ in islice(self.steps(runs, correct), self._run_length):
            survival = survival * (1 - step.ending)
            astray = astray.maximum(survival * step.left_range)
        return float(astray.mean())

    def _ask_baseline(
        self, imagined: Tensor, memory: Memory | None
    ) -> tuple[Tensor, Memory | None]:
        """It may have no answer beyond the observation space, as for a negative level."""
        return self.baseline.step(imagined.clamp(*self._domain), memory, self.rng)

    @cached_property
    def _domain(self) -> tuple[Tensor, Tensor]:
        low, high = bounds_of(self.baseline.columns)
        return low.minimum(self.model.moves.low), high.maximum(self.model.moves.high)

    @property
    def _run_length(self) -> int:
        return min(round(4 / (1 - self.gamma)), _LONGEST_RUN)
