"""The attention model learns a known process, and keeps to the interface of every model."""

from itertools import islice

import numpy as np
import pytest
import torch

from tdformer.world.attention.basis import ActionBasis
from tdformer.world.attention.fitting import Sample, fit_dynamics
from tdformer.world.attention.model import AttentionModel
from tdformer.world.base import Starts
from tdformer.world.rollouts import Rollout

NOISE = 0.5


@pytest.fixture(scope="module")
def model():
    """A level near 100 moves by −1 or 1, with noise, at a cost of 1. Passing 108 ends, paying 5."""
    rng = np.random.default_rng(0)
    levels = torch.from_numpy(rng.uniform(90, 108, (600, 1)))
    actions = torch.from_numpy(rng.integers(2, size=(600, 1))).float()
    after = levels + 2 * actions - 1 + torch.from_numpy(rng.normal(0, NOISE, (600, 1)))
    terminated = after[:, 0] > 108
    rewards = 5 * terminated.double() - 1
    sample = Sample(
        states=levels, actions=actions, rewards=rewards, next_states=after, terminated=terminated
    )
    return AttentionModel(fit_dynamics(sample, ActionBasis((2,)), None, rng), rng)


def at(model, levels):
    return model.reset(Starts(torch.tensor(levels, dtype=torch.float64)[:, None]))


def test_without_draws_a_rollout_follows_the_mean_in_the_tasks_units(model):
    rollout = Rollout(model, at(model, [95, 100]), lambda state, runs: torch.tensor([1, 0]))
    *_, last = islice(rollout, 3)
    assert last.step.next_state.observations[:, 0].tolist() == pytest.approx([98, 97], abs=0.3)
    assert last.step.amounts[:, 0].tolist() == pytest.approx([-1, -1], abs=1e-3)


def test_an_ending_has_its_own_reward_and_a_far_state_is_flagged(model):
    step = model.step(at(model, [100, 107.8, 130]), torch.ones(3), None)
    assert step.ending.tolist() == [0, 1, 1]
    assert float(step.final[1]) == pytest.approx(4, abs=1e-3)
    assert step.left_range.tolist() == [False, False, True]


def test_each_run_meets_the_noise_of_its_own_draw(model):
    state = at(model, np.linspace(92, 104, 200).tolist())
    draws = torch.from_numpy(np.random.default_rng(1).random(200))
    after = model.step(state, torch.ones(200), draws).next_state.observations
    assert float((after - state.observations).std()) == pytest.approx(NOISE, rel=0.25)
    for run in torch.arange(0, 200, 40)[:, None]:
        alone = model.step(state[run], torch.ones(1), draws[run]).next_state.observations
        assert float(alone) == pytest.approx(float(after[run]), abs=1e-3)
