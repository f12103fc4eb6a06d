"""The learner that plans with TD layers in a model of kernel attention.

It keeps two plans. The *bold* one explores, and the *cautious* one keeps to what is known.
"""

from dataclasses import astuple
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tdformer.control.agent.experience import Experience
from tdformer.control.agent.guard import Baseline, Unsafe
from tdformer.control.agent.history import Situation
from tdformer.control.agent.imagining import World, trial_return
from tdformer.control.agent.learner import (
    LEAST_STEPS,
    MOST_ROWS,
    defers_to_baseline,
    for_small_products,
)
from tdformer.control.agent.plan import Plan
from tdformer.control.agent.planning import improved_plan
from tdformer.control.agent.spaces import check_width, point_widths
from tdformer.control.agent.visited import Visited
from tdformer.control.agent.window import Window, needed_lags
from tdformer.support.storage import Description, Tensors, prefixed, under
from tdformer.world.attention.fitting import Fitted, fit_dynamics
from tdformer.world.attention.model import AttentionModel
from tdformer.world.base import ModelState
from tdformer.world.learned.inputs import Lags
from tdformer.world.rollouts import Act

_BOLD = "bold"
_CAUTIOUS = "cautious"
_WINDOW = "window"
_STREAMS = {_BOLD: 0, _CAUTIOUS: 1, _WINDOW: 2}

# When to plan. The cost of a plan has a limit, so each step's share of it falls.
_GROWTH = 0.18  # of the context between two bold plans, and half that between two cautious ones
_PLANS_FOR_A_LOG = 4  # in a row, where the context has more than doubled at once
_LEAST_STEPS_FOR_WINDOW = 200  # with fewer, a kernel misses much even of a Markov task

# For a step in a novel state, in root-mean-square rewards
_OPTIMISM = 4.0  # the bold plan's bonus at first; it falls with each episode
_CAUTION = 0.5  # the cautious plan's penalty
_PATIENCE = 1000  # steps that lower the optimism as much as one episode

_RANDOM_CHANCE = 0.05  # of an action while exploring
_WOBBLE = 0.2  # the noise on a continuous action then, in half-ranges
_CHALLENGERS = 3  # successive cautious plans, which compete with the one in use


class KernelLearner:
    """It plans with optimism as its context grows, and with caution when asked not to explore."""

    def __init__(
        self,
        experience: Experience,
        *,
        baseline: Baseline | None,
        unsafe: Unsafe | None,
        gamma: float,
        seed: int,
    ) -> None:
        check_width(sum(point_widths(experience.columns)), "observation")
        self._experience = experience
        self._actions = experience.actions
        self._baseline = baseline
        self._unsafe = unsafe
        self._gamma = gamma
        self._seed = seed
        self._plans: dict[str, Plan] = {}
        self._window = Window(experience)  # of the plans to come
        self._steps_behind = {_BOLD: 0, _CAUTIOUS: 0, _WINDOW: 0}
        self._baseline_wins = baseline is not None

    @property
    def window(self) -> int:
        return self._plans[_CAUTIOUS].window.lags.states if _CAUTIOUS in self._plans else 0

    def update(self) -> None:
        steps = len(self._experience)
        known = self._steps_behind[_BOLD]
        if steps < known + max(LEAST_STEPS, _GROWTH * known):
            return
        rng = self._stream(_BOLD)
        optimism = _OPTIMISM / (1 + self._experience.episodes + steps / _PATIENCE)
        with for_small_products():
            self._review_window()
            is_far_behind = steps > 2 * max(known if self._to_go_on_from(_BOLD) else 0, LEAST_STEPS)
            for _ in range(_PLANS_FOR_A_LOG if is_far_behind else 1):
                world = self._world(rng)
                self._plans[_BOLD] = improved_plan(
                    world, self._to_go_on_from(_BOLD), gamma=self._gamma, optimism=optimism, rng=rng
                )
                self._steps_behind[_BOLD] = steps

    def explore(self, situation: Situation, rng: np.random.Generator) -> Tensor:
        if situation.suggested is not None and defers_to_baseline(len(self._experience), rng):
            return situation.suggested
        if _BOLD not in self._plans:
            return self._actions.decoded(self._actions.random(len(situation), rng))
        plan = self._plans[_BOLD]
        points = plan.window.points(situation.observations, situation.history)
        best = plan.act(points, self._actions)
        if rng.random() < _RANDOM_CHANCE:
            tried = self._actions.random(len(situation), rng)
        else:
            noise = torch.from_numpy(rng.standard_normal(best.shape, dtype=np.float32))
            tried = best.where(self._actions.labels > 0, (best + _WOBBLE * noise).clamp(-1, 1))
        if situation.suggested is None:
            return self._unless_risky(plan, points, tried, fallback=self._actions.decoded(best))
        return self._unless_risky(plan, points, tried, fallback=situation.suggested)

    def settle(self, least_new: int = 1) -> None:
        """The cautious plan is made when it is needed. It stays until one beats it in the model."""
        steps = len(self._experience)
        known = self._steps_behind[_CAUTIOUS]
        if steps < known + max(least_new, _GROWTH / 2 * known):
            return
        with for_small_products():
            self._hold_contest(self._stream(_CAUTIOUS))
        self._steps_behind[_CAUTIOUS] = steps

    def exploit(self, situation: Situation) -> Tensor:
        self.settle()
        if situation.suggested is not None and self._baseline_wins:
            return situation.suggested
        if _CAUTIOUS not in self._plans:  # it has seen no step
            return self._actions.decoded(torch.zeros(len(situation), len(self._actions.columns)))
        plan = self._plans[_CAUTIOUS]
        points = plan.window.points(situation.observations, situation.history)
        best = plan.act(points, self._actions)
        if situation.suggested is None:
            return self._actions.decoded(best)
        return self._unless_risky(plan, points, best, fallback=situation.suggested)

    def stored(self) -> tuple[Description, Tensors]:
        tensors: Tensors = {}
        for name, plan in self._plans.items():
            tensors |= prefixed(f"{name}.", plan.tensors())
        description = {
            "read": self._steps_behind,
            "windows": {name: astuple(plan.window.lags) for name, plan in self._plans.items()},
            "window": astuple(self._window.lags),
            "baseline_wins": self._baseline_wins,
        }
        return description, tensors

    def restore(self, description: Description, tensors: Tensors) -> None:
        self._steps_behind = description["read"]
        self._window = Window(self._experience, Lags(*description["window"]))
        self._baseline_wins = description["baseline_wins"]
        for name, lags in description["windows"].items():
            self._plans[name] = Plan.restored(
                under(f"{name}.", tensors),
                gamma=self._gamma,
                window=Window(self._experience, Lags(*lags)),
                unsafe=self._unsafe,
            )

    def _unless_risky(self, plan: Plan, points: Tensor, tried: Tensor, fallback: Tensor) -> Tensor:
        """Decode the actions that are to be `tried`, and replace any that may prove unsafe."""
        is_risky = plan.is_risky(points, tried, self._actions)
        return fallback.where(is_risky[:, None], self._actions.decoded(tried))

    def _stream(self, purpose: str) -> np.random.Generator:
        """Return a fresh stream, so that a plan does not depend on when the other was made."""
        return np.random.default_rng([self._seed, len(self._experience), _STREAMS[purpose]])

    def _review_window(self) -> None:
        """Ask again which earlier steps matter, each time that the context has doubled."""
        steps = len(self._experience)
        if steps < max(2 * self._steps_behind[_WINDOW], _LEAST_STEPS_FOR_WINDOW):
            return
        rng = self._stream(_WINDOW)
        plain, _ = self._fitted(Window(self._experience), rng)
        self._window = Window(self._experience, needed_lags(self._experience, plain, rng))
        self._steps_behind[_WINDOW] = steps

    def _to_go_on_from(self, name: str) -> Plan | None:
        """Return that plan, if it reads the same points as the plans to come."""
        plan = self._plans.get(name)
        return plan if plan and plan.window == self._window else None

    def _hold_contest(self, rng: np.random.Generator) -> None:
        """Make the best of some finalists the cautious plan, and try any baseline against it."""
        world = self._world(rng)
        trial_seed = rng.integers(2**63)  # so that all finalists meet the same noise
        in_use = self._to_go_on_from(_CAUTIOUS)
        finalists = [in_use] if in_use else []
        latest = self._to_go_on_from(_BOLD)
        for _ in range(_CHALLENGERS):
            latest = improved_plan(world, latest, gamma=self._gamma, optimism=-_CAUTION, rng=rng)
            finalists.append(latest)

        trial = partial(trial_return, world=world, steps=self._experience.longest_episode)
        returns = [trial(plan, rng=np.random.default_rng(trial_seed)) for plan in finalists]
        self._plans[_CAUTIOUS] = winner = finalists[np.argmax(returns)]
        if self._baseline:
            act = _acting_as(self._baseline, world, rng)
            of_baseline = trial(winner, rng=np.random.default_rng(trial_seed), act=act)
            has_tried_others = len(self._experience) > LEAST_STEPS
            self._baseline_wins = not (has_tried_others and max(returns) > of_baseline)

    def _world(self, rng: np.random.Generator) -> World:
        fitted, is_first = self._fitted(self._window, rng)
        return World(
            fitted=fitted,
            visited=Visited(fitted, is_first, rng),
            model=AttentionModel(fitted, rng),
            actions=self._actions,
            window=self._window,
            unsafe=self._unsafe,
        )

    def _fitted(self, window: Window, rng: np.random.Generator) -> tuple[Fitted, Tensor]:
        """Fit dynamics to a new sample of the experience, and flag its episodes' first steps."""
        experience = self._experience
        rows = rng.choice(len(experience), min(len(experience), MOST_ROWS), replace=False)
        bold = self._plans.get(_BOLD)
        earlier = bold.dynamics if bold and bold.window == window else None
        fitted = fit_dynamics(window.sample(rows), self._actions.basis, earlier, rng)
        return fitted, experience.is_first(rows)


def _acting_as(baseline: Baseline, world: World, rng: np.random.Generator) -> Act:
    """Return the baseline as a policy for imagined runs that all begin together."""
    memory = None

    def act(state: ModelState, runs: Tensor) -> Tensor:
        nonlocal memory
        actions, memory = baseline.step(world.window.observations(state.observations), memory, rng)
        return world.actions.encoded(actions)

    return act
