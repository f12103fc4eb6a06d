"""Gradients through a learned model's steps, against differences of its own rollouts."""

from itertools import islice

import numpy as np
import pytest
import torch

import tdformer
from tdformer.world.base import Starts
from tdformer.world.rollouts import Rollout
from tests.helpers.tuned import BRIEF_TRAINING, Tuned
from tests.plants.simulators import GAMMA, Loop, historian, logged, proportional

STEPS = 5
PLANT = Loop(delay=1)


def loop_log(**options):
    record = historian(PLANT, proportional(0.2), dither=0.3, rows=600)
    return tdformer.load(logged(PLANT, record), state=["pv", "sp"], action="valve", **options)


def falling_log():
    """A level drifts with the action, and the episode is likelier to end the higher that is."""
    rng = np.random.default_rng(0)
    level, action = rng.normal(size=(2, 600, 1))
    return {
        "observations": level,
        "actions": action,
        "next_observations": 0.8 * level + 0.3 * action,
        "rewards": np.sin(level + action)[:, 0],
        "terminals": (level[:, 0] > 2.0) | (rng.random(600) < 0.1 * (1 + np.tanh(level[:, 0]))),
        "timeouts": np.ones(600, bool),
    }


CASES = {
    "a formula and lags": lambda: (loop_log(cost="(sp - pv)**2 + 0.1 * valve**2"), {}),
    "terms and a history": lambda: (loop_log(), {"history": 3}),
    "networks and endings": lambda: (falling_log(), {}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_gradient_of_a_return_is_its_slope_in_the_first_action(case):
    log, options = CASES[case]()
    fitted = Tuned(**BRIEF_TRAINING).unprepared(log, GAMMA, **options)
    process = fitted._fit(with_actions=True, settings=fitted._settings).process
    model, steps = process.drawing_model, process.material.steps
    rows = torch.arange(20, 420, 4)
    draws = torch.linspace(0, 0.99, len(rows), dtype=torch.float64)

    def returns(first_actions):
        planned = iter([first_actions])

        def act(state, runs):
            return next(planned, -0.3 * state.observations[:, :1])

        state = model.reset(Starts.logged(steps, rows))
        total, alive = 0, 1
        for moment in islice(Rollout(model, state, act, draw=lambda runs: draws), STEPS):
            total = total + alive * moment.step.amounts[:, 0] + 0.1 * moment.step.disagreement
            alive = alive * (1 - moment.step.ending)
        return total

    actions = steps.actions[rows].requires_grad_()
    (gradient,) = torch.autograd.grad(returns(actions).sum(), actions)
    with torch.no_grad():
        slopes = (returns(actions + 1e-3) - returns(actions - 1e-3)) / 2e-3
    assert (gradient[:, 0] - slopes).abs().median() < 0.02 * slopes.abs().median()
