"""Inference that is handed its model and its logging policy, and so trains nothing.

The process is x' = 0.8 x + 0.5 a + noise, and a step pays x − a. Under a = −k x the mean state
shrinks by 0.8 − 0.5 k at each step, so values are geometric sums.
"""

from dataclasses import dataclass

import numpy as np
import pytest
import torch

from tdformer.evaluation.estimators.scoring import valued
from tdformer.evaluation.fit.fit import Fit
from tdformer.evaluation.fit.learning import Learning
from tdformer.evaluation.fit.propensities import FittedLogger
from tdformer.evaluation.results.result import only_result
from tdformer.logs.streaming.opening import read_whole
from tdformer.networks.ensemble import Ensemble
from tdformer.networks.training import Trainer
from tdformer.policies.targets import as_target
from tdformer.settings.arguments import Settings
from tdformer.settings.thresholds import FOLDS
from tdformer.settings.tuning import Tuning
from tdformer.transitions.log import Request
from tdformer.world.base import Model, ModelState, Step
from tdformer.world.learned.amounts import Scatter
from tests.helpers.checks import holds

GAMMA = 0.8
EPISODES, STEPS = 100, 10
NOISE = 0.1
TUNING = Tuning(centres=100, action_centres=100, rollouts=(1500, 1500))


def random_log():
    """The logging policy's actions are standard normal, whatever the state."""
    rng = np.random.default_rng(0)
    actions = rng.normal(size=(EPISODES, STEPS))
    states = np.empty((EPISODES, STEPS + 1))
    states[:, 0] = rng.normal(1, 0.2, EPISODES)
    for step in range(STEPS):
        noise = rng.normal(0, NOISE, EPISODES)
        states[:, step + 1] = 0.8 * states[:, step] + 0.5 * actions[:, step] + noise
    return {
        "state": states[:, :-1].ravel(),
        "action": actions.ravel(),
        "reward": (states[:, :-1] - actions).ravel(),
        "next_state": states[:, 1:].ravel(),
        "truncated": np.tile(np.arange(STEPS) == STEPS - 1, EPISODES),
    }


def exact_value(gain, horizon=None):
    start = random_log()["state"][::STEPS].mean()
    ratio = GAMMA * (0.8 - 0.5 * gain)
    left = 0 if horizon is None else ratio**horizon
    return start * (1 + gain) * (1 - left) / (1 - ratio)


@dataclass(frozen=True)
class Known(Model):
    """It is the process itself, but that it pays `excess` too much at each step."""

    excess: float = 0.0
    members = FOLDS

    # What estimators ask about a learned model, beside its steps
    transitions = EPISODES * STEPS
    reads_time = False
    recalls = False
    exogenous = ()
    work = 1
    scatters = (Scatter(torch.zeros(1), torch.zeros(1)),) * 2

    def reset(self, starts, member=None):
        return ModelState(starts.states)

    def step(self, state, actions, draws):
        states = state.observations
        after = 0.8 * states + 0.5 * actions + NOISE * torch.special.ndtri(draws)[:, None]
        rewards = states - actions + self.excess
        zeros = states.new_zeros(len(states))
        return Step(
            next_state=ModelState(after),
            ending=zeros,
            ongoing=rewards,
            final=rewards,
            left_range=zeros.bool(),
            disagreement=zeros,
        )


class Untrained(Trainer):
    """New networks answer 0, which is right for a logging policy that ignores the state."""

    def train(self, problem):
        sizes = [problem.inputs.shape[1], *problem.sizes]
        return Ensemble.drawn(problem.members, sizes, self.rng(0))


@pytest.fixture(autouse=True)
def no_training(monkeypatch):
    def refuse(trainer, problem):
        pytest.fail(f"The networks for the {problem.name} were trained.")

    monkeypatch.setattr(Trainer, "train", refuse)


def evaluate_in(model, gain, horizon=None):
    settings = Settings(gamma=GAMMA, horizon=horizon, estimator="model", tuning=TUNING)
    pieces = read_whole(random_log(), 1, (), None, TUNING.sizes)
    learning = Learning()
    fit = Fit.of(pieces, settings, Request(with_actions=True), learning)
    if model:
        key = Learning.key("", fit.log.schema)
        learning.models[key] = model
        learning.loggers[key] = FittedLogger.fit(
            fit.log.sample, fit.ground.scaler, fit.log.actions, Untrained(), steps=0
        )
    target = as_target(lambda states: -gain * states, fit.log, settings, is_table=False)
    (valuation,) = valued(fit, [target])
    return only_result(valuation, fit, pieces)


@pytest.mark.parametrize(("gain", "horizon"), [(0.0, None), (0.6, None), (0.6, 3)])
def test_the_true_model_gives_the_exact_value(gain, horizon):
    result = evaluate_in(Known(), gain, horizon)
    exact = exact_value(gain, horizon)
    low, high = result.interval
    assert result.estimator == "model"
    assert result.value == pytest.approx(exact, rel=0.03)
    assert low < exact < high
    assert high - low < 0.3 * exact


def test_the_real_transitions_correct_a_model_that_pays_too_much():
    result = evaluate_in(Known(excess=0.3), gain=0.3)
    exact = exact_value(gain=0.3)
    bias = 0.3 / (1 - GAMMA)
    assert abs(result.value - exact) < bias / 4
    assert holds(result, exact, widest=2 * bias)


def test_without_a_model_the_same_question_needs_training():
    with pytest.raises(pytest.fail.Exception, match="were trained"):
        evaluate_in(None, gain=0.3)
