"""A learner turns experience into actions. One is for tables, and one for all other states."""

from typing import Protocol

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from tdformer.control.agent.experience import Experience
from tdformer.control.agent.imagining import World
from tdformer.control.agent.model import fitted
from tdformer.control.agent.planning import Plan, planned, trial_return
from tdformer.control.agent.spaces import as_points, check_width
from tdformer.control.agent.tuning import TUNING
from tdformer.support.storage import Description, Tensors, prefixed, under


class Learner(Protocol):
    def __init__(self, experience: Experience, gamma: float, seed: int) -> None: ...

    def update(self) -> None:
        """Take in the steps that the experience has gained."""

    def explore(self, observations: Tensor, rng: np.random.Generator) -> Tensor:
        """Encoded actions that seek what is still unknown."""

    def settle(self, least_new: int = 1) -> None:
        """Bring the plan that `exploit` follows up to date, if it lacks that many steps."""

    def exploit(self, observations: Tensor) -> Tensor:
        """Encoded actions that keep to what is known to work."""

    def stored(self) -> tuple[Description, Tensors]: ...

    def restore(self, description: Description, tensors: Tensors) -> None: ...


class KernelLearner:
    """It plans with optimism as its context grows, and with caution when asked not to explore."""

    def __init__(self, experience: Experience, gamma: float, seed: int) -> None:
        check_width(sum(x.labels or 1 for x in experience.columns), "observation")
        self._experience = experience
        self._gamma = gamma
        self._seed = seed
        self._plans: dict[str, Plan] = {}
        self._read = {"bold": 0, "cautious": 0}  # the steps behind each plan

    def update(self) -> None:
        count = len(self._experience)
        read = self._read["bold"]
        if count < read + max(TUNING.least_steps, TUNING.growth * read):
            return
        rng = np.random.default_rng([self._seed, count, 0])
        doubt = 1 + self._experience.episodes + count / TUNING.patience
        # Products are small, and a second thread would only wait for the first.
        with threadpool_limits(1):
            for _ in range(1 if count <= 2 * max(read, TUNING.least_steps) else TUNING.first_fits):
                world = self._world(rng)
                before = self._plans.get("bold")
                plan = planned(world, before, self._gamma, TUNING.optimism / doubt, rng)
                self._plans["bold"] = plan
                self._read["bold"] = count

    def explore(self, observations: Tensor, rng: np.random.Generator) -> Tensor:
        actions = self._experience.actions
        plan = self._plans.get("bold")
        if plan is None or rng.random() < TUNING.noise:
            return actions.random(len(observations), rng)
        best = plan.act(as_points(self._experience.columns, observations), actions)
        noise = torch.from_numpy(rng.standard_normal(best.shape, dtype=np.float32))
        return best.where(actions.labels > 0, (best + TUNING.wobble * noise).clamp(-1, 1))

    def exploit(self, observations: Tensor) -> Tensor:
        self.settle()
        actions = self._experience.actions
        plan = self._plans.get("cautious")
        if plan is None:
            return observations.new_zeros(len(observations), len(actions.columns))
        return plan.act(as_points(self._experience.columns, observations), actions)

    def stored(self) -> tuple[Description, Tensors]:
        parts = (prefixed(f"{name}.", plan.tensors()) for name, plan in self._plans.items())
        return {"read": self._read}, {k: x for part in parts for k, x in part.items()}

    def restore(self, description: Description, tensors: Tensors) -> None:
        self._read = description["read"]
        for name in filter(self._read.get, self._read):
            self._plans[name] = Plan.restored(under(f"{name}.", tensors), self._gamma)

    def settle(self, least_new: int = 1) -> None:
        """The cautious plan is made when it is needed. It stays until one beats it in the model."""
        count = len(self._experience)
        read = self._read["cautious"]
        plan = self._plans.get("bold")
        if count < read + max(least_new, TUNING.growth / 2 * read):
            return
        rng = np.random.default_rng([self._seed, count, 1])
        steps = self._experience.longest_episode
        finalists = [self._plans["cautious"]] if read else []
        with threadpool_limits(1):
            world = self._world(rng)
            draws = rng.integers(2**63)
            for _ in range(TUNING.finalists):
                finalists.append(plan := planned(world, plan, self._gamma, -TUNING.caution, rng))
            scores = [
                trial_return(x, world, steps, np.random.default_rng(draws)) for x in finalists
            ]
        self._plans["cautious"] = finalists[np.argmax(scores)]
        self._read["cautious"] = count

    def _world(self, rng: np.random.Generator) -> World:
        experience = self._experience
        plan = self._plans.get("bold")
        rows = rng.choice(len(experience), min(len(experience), TUNING.rows), replace=False)
        fit = fitted(experience.steps(rows), experience.actions, plan.model if plan else None, rng)
        return World(fit, experience.actions, rng)
