"""A model is held to the log's own episodes, which answer for the policy that made them."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

import tdformer
from tdformer.evaluation.imagining.drift import share_beyond
from tdformer.world.learned.fitting import Fitting
from tdformer.world.learned.model import LearnedModel
from tests.helpers.checks import codes
from tests.helpers.tuned import MODEST

GAMMA, STEPS = 0.9, 40
TUNED = MODEST.but(training=(500, 500), short_training=500, rollout_work=0)


def steering_to(goal, gain=0.5):
    def policy(observations, rng):
        return gain * (goal - observations) + 0.2 * rng.normal(size=observations.shape)

    return policy


def episodes_of(policy, count, rng):
    """A point moves by its action, and is paid the sine of where it is."""
    states, actions = np.empty((2, count, STEPS + 1, 1))
    states[:, 0] = rng.normal(0, 0.3, (count, 1))
    for t in range(STEPS):
        actions[:, t] = policy(states[:, t], rng)
        states[:, t + 1] = states[:, t] + actions[:, t] + 0.1 * rng.normal(size=(count, 1))
    return states, actions[:, :-1]


def returns_of(states):
    rewards = np.sin(states[:, :-1, 0])
    rest = GAMMA**STEPS / (1 - GAMMA) * rewards[:, -10:].mean(axis=1)
    return rewards @ GAMMA ** np.arange(STEPS) + rest


def truth_of(policy):
    return returns_of(episodes_of(policy, 20_000, np.random.default_rng(99))[0]).mean()


def log_of(policies, count=40):
    rng = np.random.default_rng(0)
    parts = [episodes_of(policy, count, rng) for policy in policies]
    states, actions = (np.concatenate(x) for x in zip(*parts, strict=True))
    table = {
        "timeouts": np.tile(np.arange(STEPS) == STEPS - 1, len(states)),
        "observations": states[:, :-1].reshape(-1, 1),
        "next_observations": states[:, 1:].reshape(-1, 1),
        "actions": actions.reshape(-1, 1),
        "rewards": np.sin(states[:, :-1]).ravel(),
    }
    return table, returns_of(states)


def fit_to(table):
    """No formula gives a sine, and the search for one would take most of the time."""
    with mock.patch("tdformer.world.learned.material.recovered", return_value=None):
        return TUNED.fit(table, GAMMA)


@pytest.fixture(scope="module")
def mixed():
    table, returns = log_of([steering_to(1.0), steering_to(-2.0)])
    return fit_to(table), returns


def test_a_loggers_own_episodes_are_found_among_others(mixed):
    fitted, returns = mixed
    value, (low, high) = fitted.evaluate(steering_to(1.0)).estimates["episodes"]
    assert value == pytest.approx(returns[:40].mean(), abs=0.02)
    assert low < truth_of(steering_to(1.0)) < high < low + 2


def overridden(observations, rng):
    """It is the first logger, but for a place that a few of its episodes reach."""
    return np.where(observations > 1.55, -3.0, steering_to(1.0)(observations, rng))


@pytest.mark.parametrize(
    "policy",
    [steering_to(1.15), steering_to(1.0, gain=0.7), lambda x: 0.5 * (1 - x), overridden],
    ids=["shifted", "stiffer", "not random", "overridden"],
)
def test_a_policy_that_only_resembles_a_logger_has_no_episodes(mixed, policy):
    assert "episodes" not in mixed[0].evaluate(policy).estimates


def test_a_sound_model_passes_its_backtest(mixed):
    result = mixed[0].evaluate(steering_to(1.2))
    low, high = result.interval
    assert codes(result) == []
    assert low < truth_of(steering_to(1.2)) < high < low + 1.5


class ForgetfulModel(LearnedModel):
    """It is right for a step from any logged state, and pays nothing once a run has left those."""

    def step(self, state, actions, draws):
        step = super().step(state, actions, draws)
        is_logged = np.isin(state.observations[:, 0], self.logged)
        return replace(step, ongoing=step.ongoing * step.ongoing.new_tensor(is_logged)[:, None])


def test_a_model_that_cannot_give_the_returns_back_is_not_believed(monkeypatch):
    table, _ = log_of([steering_to(1.0)])
    fitted = Fitting.model

    def forgetful(fitting):
        model = fitted(fitting)
        return ForgetfulModel(**{name: getattr(model, name) for name in model.__dataclass_fields__})

    monkeypatch.setattr(Fitting, "model", forgetful)
    monkeypatch.setattr(ForgetfulModel, "logged", table["observations"][:, 0], raising=False)
    kept = fit_to(table)

    other = kept.evaluate(steering_to(1.2), estimator="model")
    assert "backtest_failed" in codes(other)
    assert other.interval[1] > 0.9 * truth_of(steering_to(1.2))

    own = kept.evaluate(steering_to(1.0))
    assert (own.estimator, own.status) == ("episodes", "ok")
    assert own.value == pytest.approx(truth_of(steering_to(1.0)), abs=0.2)


def test_a_reward_that_jumps_where_the_policy_does_is_not_smoothed():
    def matching(observations):
        return np.digitize(observations[:, 0], [-1 / 3, 1 / 3])

    rng = np.random.default_rng(0)
    states, actions = rng.uniform(-1, 1, (2401, 2)), rng.integers(3, size=2400)
    table = {
        "timeouts": np.arange(2400) % STEPS == STEPS - 1,
        "observations": states[:-1],
        "next_observations": states[1:],
        "actions": actions,
        "rewards": (actions == matching(states[:-1])) + 0.1 * rng.normal(size=2400),
    }
    result = tdformer.evaluate(table, GAMMA, policy=matching, estimator="model", quick=True)
    low, high = result.interval
    assert result.value == pytest.approx(10, abs=0.15)
    assert low < 10 < high < low + 0.7


def test_a_drift_shows_though_every_column_stays_in_its_range():
    rng = np.random.default_rng(0)
    logged, again = torch.from_numpy(rng.normal(size=(2, 20_000, 36)))
    weights = torch.ones(20_000, dtype=torch.float64)
    assert share_beyond(logged, again, weights) < 0.003
    # Half a deviation in each column is three along the diagonal, whose 99.9% quantile is 3.09.
    assert share_beyond(logged, again + 0.5, weights) == pytest.approx(0.464, abs=0.05)
