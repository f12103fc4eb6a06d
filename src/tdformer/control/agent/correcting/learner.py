"""`CorrectingLearner`."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tdformer.control.agent.correcting.checks import beats_baseline, is_excited, is_stable
from tdformer.control.agent.correcting.correction import Correction, Reading
from tdformer.control.agent.correcting.dither import Dither
from tdformer.control.agent.correcting.imagining import World
from tdformer.control.agent.correcting.model import PlantModel
from tdformer.control.agent.correcting.planning import improved_correction, scattered
from tdformer.control.agent.correcting.screen import Screen
from tdformer.control.agent.experience import Experience
from tdformer.control.agent.guard import Band, Baseline, Unsafe
from tdformer.control.agent.history import LONGEST_WINDOW, Situation
from tdformer.control.agent.learner import for_small_products
from tdformer.control.agent.material import latest_material
from tdformer.support.records import flattened, rebuilt
from tdformer.support.storage import Description, Tensors, prefixed, under
from tdformer.world.learned.inputs import Inputs
from tdformer.world.learned.terms import Factor, Terms

_FIRST_PLAN = 300  # steps
_GROWTH = 0.5  # of the context between two plans while it explores
_SETTLED_GROWTH = 0.09  # and when it is asked not to
_MOST_NEW_STEPS = 2000  # between two plans
_STARTS = 2000  # of imagined runs
_PLANS_FOR_A_LOG = 3  # in a row, where the context has more than doubled at once
_RANGE_MARGIN = 0.25  # of a column's range so far; beyond that, the model is in doubt

_PROBES = 20
_PLAIN_FIELDS = ("low", "high", "probes", "answers")


@dataclass(frozen=True, eq=False, kw_only=True)
class _Plan:
    """A plan is a correction with all that guards its use.

    Attributes:
        low, high: they bound the observations at which it is trusted, (d,).
        probes, answers: some observations, and what the baseline that it corrects does there.
    """

    correction: Correction
    screen: Screen | None
    low: Tensor
    high: Tensor
    probes: Tensor
    answers: Tensor

    def tensors(self) -> Tensors:
        tensors = {name: getattr(self, name) for name in _PLAIN_FIELDS}
        tensors |= prefixed("correction.", self.correction.tensors())
        return tensors | prefixed("screen.", vars(self.screen) if self.screen else {})

    @classmethod
    def restored(cls, tensors: Tensors) -> "_Plan":
        of_screen = under("screen.", tensors)
        return cls(
            correction=Correction.restored(under("correction.", tensors)),
            screen=Screen(**of_screen) if of_screen else None,
            **{name: tensors[name] for name in _PLAIN_FIELDS},
        )


class CorrectingLearner:
    """It adds a correction to the baseline's action, and explores by a dither on top of that."""

    def __init__(
        self,
        experience: Experience,
        *,
        baseline: Baseline,
        band: Band,
        unsafe: Unsafe | None,
        gamma: float,
        seed: int,
    ) -> None:
        self._experience = experience
        self._baseline = baseline
        self._band = band
        self._dither = Dither(experience, baseline, band, seed)
        self._unsafe = unsafe
        self._gamma = gamma
        self._seed = seed
        self._plan: _Plan | None = None
        self._terms: Terms | None = None  # of the reward, in the latest model
        self._steps_behind = 0

    @property
    def window(self) -> int:
        return self._plan.correction.reading.window if self._plan else 0

    def update(self) -> None:
        self._plan_after(new_steps=_GROWTH * self._steps_behind)

    def settle(self, least_new: int = 1) -> None:
        self._plan_after(new_steps=max(least_new, _SETTLED_GROWTH * self._steps_behind))

    def explore(self, situation: Situation, rng: np.random.Generator) -> Tensor:
        return self._actions(situation, dither=self._dither.drawn(len(situation), rng))

    def exploit(self, situation: Situation) -> Tensor:
        self.settle()
        return self._actions(situation, dither=torch.zeros(()))

    def stored(self) -> tuple[Description, Tensors]:
        tensors = prefixed("plan.", self._plan.tensors()) if self._plan else {}
        terms = flattened(self._terms, "terms", tensors)
        return {"read": self._steps_behind, "terms": terms}, tensors

    def restore(self, description: Description, tensors: Tensors) -> None:
        """A plan for another baseline is dropped, and so is soon made afresh."""
        self._terms = rebuilt(description["terms"], tensors, classes=(Terms, Factor))
        of_plan = under("plan.", tensors)
        plan = _Plan.restored(of_plan) if of_plan else None
        if not plan or torch.allclose(self._baseline.first_actions(plan.probes), plan.answers):
            self._plan = plan
            self._steps_behind = description["read"]

    def _actions(self, situation: Situation, dither: Tensor) -> Tensor:
        """Return actions within the band. Where it is in doubt, they are the baseline's."""
        observations, suggested, plan = situation.observations, situation.suggested, self._plan
        assert suggested is not None
        limits = self._band.limits(suggested)
        actions = suggested
        if plan:
            is_known = ((plan.low <= observations) & (observations <= plan.high)).all(dim=1)
            actions = (suggested + plan.correction(situation) * is_known[:, None]).clamp(*limits)
        actions = (actions + dither).clamp(*limits)
        if not self._unsafe:
            return actions

        if plan and plan.screen:
            changes = actions - suggested
            passes = is_known & plan.screen.passes(
                situation, changes, plan.correction, self._unsafe
            )
        else:
            passes = ~self._unsafe(observations)
        return actions.where(passes[:, None], suggested)

    def _plan_after(self, new_steps: float) -> None:
        """Plan afresh, if the context has grown by that much since the last plan."""
        steps = len(self._experience)
        if steps < max(self._steps_behind + min(new_steps, _MOST_NEW_STEPS), _FIRST_PLAN):
            return
        has_doubled = steps > 2 * max(self._steps_behind, _FIRST_PLAN)
        with for_small_products():
            self._plan = self._new_plan(improvements=_PLANS_FOR_A_LOG if has_doubled else 1)
        self._steps_behind = steps

    def _new_plan(self, improvements: int) -> _Plan | None:
        """The plan in use stays if the new model cannot be trusted."""
        experience = self._experience
        rng = np.random.default_rng([self._seed, len(experience), 0])
        material = latest_material(experience)
        model = PlantModel.fit(material, experience, self._terms, rng)
        self._terms = model.terms
        world = World(
            material=material,
            model=model,
            baseline=self._baseline,
            band=self._band,
            reach=self._dither.reach,
            unsafe=self._unsafe,
            gamma=self._gamma,
            rng=rng,
        )
        reading = _reading_like(model.moves.inputs)
        starts = world.real_starts(experience, _STARTS, max(reading.window, self.window))
        correction = self._plan.correction if self._plan else None
        if not (is_excited(world, starts, reading) and is_stable(world, starts, correction)):
            return self._plan
        for _ in range(improvements):
            pool = scattered(world, starts, correction)
            reading = reading.scaled_for(world.situation_of(pool))
            correction = improved_correction(world, pool, reading, correction)
        assert correction
        if not beats_baseline(world, experience, correction):
            correction = correction.zeroed()

        low, high = model.moves.low, model.moves.high
        probes = starts.state.observations[:_PROBES]
        plan = _Plan(
            correction=correction,
            screen=Screen.fit(world, pool, correction) if self._unsafe else None,
            low=low - _RANGE_MARGIN * (high - low),
            high=high + _RANGE_MARGIN * (high - low),
            probes=probes,
            answers=self._baseline.first_actions(probes),
        )
        # Rounding depends on the layout in memory, which must be that of a loaded plan.
        return _Plan.restored({name: x.contiguous().clone() for name, x in plan.tensors().items()})


def _reading_like(inputs: Inputs) -> Reading:
    """Return a reading of those earlier steps that the model found to matter."""
    lags = inputs.lags
    window = LONGEST_WINDOW if lags.slow else max(lags.states, lags.actions, int(inputs.recalls))
    lagged = inputs.changes.column if inputs.changes and lags else torch.arange(0)
    return Reading(window=window, lagged=lagged)
