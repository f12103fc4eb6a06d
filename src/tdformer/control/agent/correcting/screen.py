"""The screen forecasts what an action leads to, and lets it pass only if that is safe.

A change of the action is held for a few steps, and then the baseline takes over, as it would if the
next change were refused. Rolling that out at every step would be slow, so the forecasts are
regressed once for each plan on imagined runs.
"""

from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from tdformer.control.agent.correcting.correction import Correction
from tdformer.control.agent.correcting.imagining import Runs, World
from tdformer.control.agent.guard import Unsafe
from tdformer.control.agent.history import Situation
from tdformer.world.attention.smoothing import Smooth

_STEPS_AHEAD = torch.tensor([1, 2, 3, 5, 8, 12, 17, 24, 32])
_HELD_STEPS = 3
_RUNS = 1000
_SCENARIOS = 32
_MOSTLY = 0.9  # of the steps, in which a setpoint stays as it is
_MARGIN = 1.5  # times the real disturbances, which the scenarios meet


@dataclass(frozen=True, eq=False, kw_only=True)
class Screen:
    """Its forecasts are how the observation has moved after each of H numbers of steps.

    Attributes:
        weights: of a correction's features, for the moves under the baseline, (features, H × d).
        effects: what a change of each column of the action adds to those, (k, H × d).
        scenarios: what disturbances may add, (scenarios, H × d). The first is none.
        low, high: they keep exogenous columns and labels to the values seen, (d,).
    """

    weights: Tensor
    effects: Tensor
    scenarios: Tensor
    low: Tensor
    high: Tensor

    @classmethod
    def fit(cls, world: World, pool: Runs, correction: Correction) -> "Screen":
        runs = pool.some(_RUNS, world.rng)
        situation = world.situation_of(runs)
        suggested = situation.suggested
        assert suggested is not None
        draws = torch.from_numpy(world.rng.uniform(-1, 1, suggested.shape))
        changes = (suggested + draws * world.reach).clamp(*world.band.limits(suggested))
        changes -= suggested
        with_and_without = torch.cat([changes, torch.zeros_like(changes)])

        def held(_: Situation, step: int) -> Tensor:
            return with_and_without * (step < _HELD_STEPS)

        steps = islice(world.steps(runs, held, copies=2), int(_STEPS_AHEAD[-1]))
        paths = torch.stack([step.next_state.observations for step, _ in steps], dim=1)
        changed, plain = paths[:, _STEPS_AHEAD - 1].chunk(2)
        moves = (plain - situation.observations[:, None]).flatten(1)
        inputs = correction.reading(situation)
        forecast = Smooth.fit(correction.function.heads, inputs, moves)
        misses = (moves - forecast(inputs))[_with_fewest_jumps(world, situation, plain)]

        moving = world.material.columns.learned.columns
        return cls(
            weights=forecast.weights,
            effects=torch.linalg.pinv(changes) @ (changed - plain).flatten(1),
            scenarios=torch.cat([torch.zeros_like(misses[:1]), _MARGIN * misses]),
            low=world.model.moves.low.index_fill(0, moving, -torch.inf),
            high=world.model.moves.high.index_fill(0, moving, torch.inf),
        )

    def passes(
        self, situation: Situation, changes: Tensor, correction: Correction, unsafe: Unsafe
    ) -> Tensor:
        """Flag the changes (N, k) that are no riskier than the baseline's own action.

        Where even the undisturbed forecast is unsafe, a change must lower the risk.
        """
        plain = correction.with_weights(self.weights)(situation)
        of_baseline = self._flags(situation, plain, unsafe)
        of_changes = self._flags(situation, plain + changes @ self.effects, unsafe)
        added_risk = of_changes.sum(dim=(1, 2)) - of_baseline.sum(dim=(1, 2))
        is_expected = of_changes[:, 0].any(dim=1)
        return torch.where(is_expected, added_risk < 0, added_risk <= 0)

    def _flags(self, situation: Situation, moves: Tensor, unsafe: Unsafe) -> Tensor:
        """Flag the unsafe forecasts, (N, scenarios, H)."""
        disturbed = (moves[:, None] + self.scenarios).unflatten(2, (len(_STEPS_AHEAD), -1))
        forecasts = (situation.observations[:, None, None] + disturbed).clamp_(self.low, self.high)
        return unsafe(forecasts.flatten(0, 2)).view(forecasts.shape[:3])


def _with_fewest_jumps(world: World, situation: Situation, paths: Tensor) -> Tensor:
    """Choose the runs for the scenarios, from their `paths` (N, H, d).

    A setpoint's jump is no disturbance. From another level it would lead where no setpoint is.
    """
    steps, exogenous = world.material.steps, world.material.columns.exogenous
    is_held = (steps.states == steps.next_states)[:, exogenous].double().mean(dim=0) > _MOSTLY
    has_jumped = (paths != situation.observations[:, None])[..., exogenous[is_held]]
    return has_jumped.sum(dim=(1, 2)).argsort(stable=True)[:_SCENARIOS]
