"""A learner turns experience into actions. `table` has the one for discrete states and actions.

Each keeps two plans. The *bold* one explores, and the *cautious* one keeps to what is known.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from tdformer.control.agent.experience import Experience
from tdformer.control.agent.imagining import World, trial_return
from tdformer.control.agent.plan import Plan
from tdformer.control.agent.planning import improved_plan
from tdformer.control.agent.spaces import as_points, check_width
from tdformer.control.agent.visited import Visited
from tdformer.support.storage import Description, Tensors, prefixed, under
from tdformer.world.attention.fitting import fit_dynamics
from tdformer.world.attention.model import AttentionModel

_BOLD = "bold"
_CAUTIOUS = "cautious"
_STREAMS = {_BOLD: 0, _CAUTIOUS: 1}

# When to plan. The cost of a plan has a limit, so each step's share of it falls.
LEAST_STEPS = 50  # before the first bold plan, and between two
_GROWTH = 0.18  # of the context between two bold plans, and half that between two cautious ones
_MOST_ROWS = 8000  # that one plan reads
_PLANS_FOR_A_LOG = 4  # in a row, where the context has more than doubled at once

# For a step in a novel state, in root-mean-square rewards
_OPTIMISM = 4.0  # the bold plan's bonus at first; it falls with each episode
_CAUTION = 0.5  # the cautious plan's penalty
_PATIENCE = 1000  # steps that lower the optimism as much as one episode

_RANDOM_CHANCE = 0.05  # of an action while exploring
_WOBBLE = 0.2  # the noise on a continuous action then, in half-ranges
_CHALLENGERS = 3  # successive cautious plans, which compete with the one in use


class Learner(Protocol):
    """Observations are (N, d) as the experience holds them. Actions are (N, k), encoded."""

    def update(self) -> None:
        """Take in the steps that the experience has gained."""

    def explore(self, observations: Tensor, rng: np.random.Generator) -> Tensor:
        """Return actions that seek what is still unknown."""

    def settle(self, least_new: int = 1) -> None:
        """Bring the plan that `exploit` follows up to date, if it lacks that many steps."""

    def exploit(self, observations: Tensor) -> Tensor:
        """Return actions that keep to what is known to work."""

    def stored(self) -> tuple[Description, Tensors]: ...

    def restore(self, description: Description, tensors: Tensors) -> None: ...


class KernelLearner:
    """It plans with optimism as its context grows, and with caution when asked not to explore."""

    def __init__(self, experience: Experience, *, gamma: float, seed: int) -> None:
        check_width(sum(column.labels or 1 for column in experience.columns), "observation")
        self._experience = experience
        self._actions = experience.actions
        self._gamma = gamma
        self._seed = seed
        self._plans: dict[str, Plan] = {}
        self._steps_behind = {_BOLD: 0, _CAUTIOUS: 0}

    def update(self) -> None:
        steps = len(self._experience)
        known = self._steps_behind[_BOLD]
        if steps < known + max(LEAST_STEPS, _GROWTH * known):
            return
        rng = self._stream(_BOLD)
        optimism = _OPTIMISM / (1 + self._experience.episodes + steps / _PATIENCE)
        has_doubled = steps > 2 * max(known, LEAST_STEPS)
        with _for_small_products():
            for _ in range(_PLANS_FOR_A_LOG if has_doubled else 1):
                world = self._world(rng)
                self._plans[_BOLD] = improved_plan(
                    world, self._plans.get(_BOLD), gamma=self._gamma, optimism=optimism, rng=rng
                )
                self._steps_behind[_BOLD] = steps

    def explore(self, observations: Tensor, rng: np.random.Generator) -> Tensor:
        if _BOLD not in self._plans or rng.random() < _RANDOM_CHANCE:
            return self._actions.random(len(observations), rng)
        best = self._act(_BOLD, observations)
        noise = torch.from_numpy(rng.standard_normal(best.shape, dtype=np.float32))
        wobbled = (best + _WOBBLE * noise).clamp(-1, 1)
        return best.where(self._actions.labels > 0, wobbled)

    def settle(self, least_new: int = 1) -> None:
        """The cautious plan is made when it is needed. It stays until one beats it in the model."""
        steps = len(self._experience)
        known = self._steps_behind[_CAUTIOUS]
        if steps < known + max(least_new, _GROWTH / 2 * known):
            return
        with _for_small_products():
            self._plans[_CAUTIOUS] = self._best_cautious_plan(self._stream(_CAUTIOUS))
        self._steps_behind[_CAUTIOUS] = steps

    def exploit(self, observations: Tensor) -> Tensor:
        self.settle()
        if _CAUTIOUS not in self._plans:  # it has seen no step
            return observations.new_zeros(len(observations), len(self._actions.columns))
        return self._act(_CAUTIOUS, observations)

    def stored(self) -> tuple[Description, Tensors]:
        tensors: Tensors = {}
        for name, plan in self._plans.items():
            tensors |= prefixed(f"{name}.", plan.tensors())
        return {"read": self._steps_behind}, tensors

    def restore(self, description: Description, tensors: Tensors) -> None:
        self._steps_behind = description["read"]
        for name, steps in self._steps_behind.items():
            if steps:
                self._plans[name] = Plan.restored(under(f"{name}.", tensors), self._gamma)

    def _act(self, plan: str, observations: Tensor) -> Tensor:
        points = as_points(self._experience.columns, observations)
        return self._plans[plan].act(points, self._actions)

    def _stream(self, plan: str) -> np.random.Generator:
        """Return a fresh stream, so that a plan does not depend on when the other was made."""
        return np.random.default_rng([self._seed, len(self._experience), _STREAMS[plan]])

    def _best_cautious_plan(self, rng: np.random.Generator) -> Plan:
        world = self._world(rng)
        trial_seed = rng.integers(2**63)  # so that all finalists meet the same noise
        finalists = [self._plans[_CAUTIOUS]] if _CAUTIOUS in self._plans else []
        latest = self._plans.get(_BOLD)
        for _ in range(_CHALLENGERS):
            latest = improved_plan(world, latest, gamma=self._gamma, optimism=-_CAUTION, rng=rng)
            finalists.append(latest)

        steps = self._experience.longest_episode
        returns = [
            trial_return(plan, world, steps, np.random.default_rng(trial_seed))
            for plan in finalists
        ]
        return finalists[np.argmax(returns)]

    def _world(self, rng: np.random.Generator) -> World:
        """Fit a model to a new sample of the experience."""
        experience = self._experience
        rows = rng.choice(len(experience), min(len(experience), _MOST_ROWS), replace=False)
        earlier = self._plans[_BOLD].dynamics if _BOLD in self._plans else None
        fitted = fit_dynamics(experience.sample(rows), self._actions.basis, earlier, rng)
        return World(
            fitted=fitted,
            visited=Visited(fitted, experience.is_first(rows), rng),
            model=AttentionModel(fitted, rng),
            actions=self._actions,
        )


@contextmanager
def _for_small_products() -> Iterator[None]:
    """A second thread would only wait for the first, and autograd's records would slow each."""
    with threadpool_limits(1), torch.inference_mode():
        yield
