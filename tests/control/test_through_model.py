"""The candidate that `improve` trains through the model, and the choice between candidates."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tdformer import Difference
from tdformer.control.improving.imitation import imitate
from tdformer.control.improving.improvement import chosen
from tdformer.control.improving.learners import ActorLearner
from tdformer.control.improving.through_model import lambda_returns, trained_through_model
from tdformer.control.improving.unsureness import Unsureness
from tdformer.world.learned.model import LearnedModel
from tests.helpers.decisions import GAMMA, steered_value, steering
from tests.helpers.tuned import BRIEF_TRAINING, FEW_CENTRES, Tuned


@pytest.fixture(scope="module")
def fit():
    """The log's actions are pure noise, so there is nothing to imitate."""
    tuned = Tuned(**BRIEF_TRAINING, **FEW_CENTRES, policy_updates=60)
    evaluator = tuned.unprepared(steering(discrete=False), GAMMA)
    return evaluator._fit(with_actions=True, settings=evaluator._settings)


def test_it_learns_what_the_log_never_did(fit):
    batch = fit.passes.layout.batch(fit.process.rows)
    clone = imitate(fit, batch, batch.actions, batch.sample_weights[batch.sources])
    with torch.no_grad():  # as a caller may have it
        trained = trained_through_model(fit, clone)

    def value_of(actor):
        return steered_value(lambda x: actor.act(torch.tensor(x), None).numpy(), starts, 30)

    starts = np.linspace(-1.5, 1.5, 15)[:, None]
    best = steered_value(lambda x: -1.6 * x, starts, 30)  # which cancels x in one step
    assert value_of(clone) < 2 * best
    assert value_of(trained) > 1.1 * best


def test_steps_that_the_log_never_took_are_charged_though_each_part_is_usual(fit, monkeypatch):
    """The log's actions ignore its states. The same actions in another order do not."""
    rng, steps = np.random.default_rng(0), fit.process.material.steps
    states, logged = steps.states[:500], steps.actions[:500]
    all_agree = torch.zeros(500)

    monkeypatch.setattr(LearnedModel, "holds_beyond_log", False)

    def charge_for(actions):
        unsureness = Unsureness(fit.process, rng)
        for _ in range(150):
            unsureness.learn(states, actions)
        with torch.no_grad():
            charges = unsureness.penalties(states, actions, all_agree) / unsureness.reward_size
            if_they_differ = unsureness.penalties(states, actions, all_agree + 1e3)
        assert if_they_differ.min() > unsureness.reward_size
        return charges.median()

    in_order_of_states = logged.sort(dim=0).values[states[:, 0].argsort().argsort()]
    assert charge_for(logged) == pytest.approx(0.15 * np.log(2), rel=0.3)  # even odds
    assert charge_for(in_order_of_states) > 2 * charge_for(logged)


def test_a_clipped_action_passes_no_gradient(fit):
    """Else the actor would chase gains beyond the limit, and end with every action there."""
    batch = fit.passes.layout.batch(fit.process.rows)
    clone = imitate(fit, batch, batch.actions, batch.sample_weights[batch.sources])
    jitter = torch.tensor([[0.0], [100.0], [-100.0]], requires_grad=True)
    actions = ActorLearner(clone, batch.actions).act(torch.zeros(3, 1), jitter)
    actions.sum().backward()
    assert jitter.grad[:, 0].tolist() == pytest.approx([float(batch.actions.std()), 0, 0], rel=0.01)


def test_a_lambda_return_is_the_weighted_mean_of_the_n_step_returns():
    rewards, discounts, values = np.random.default_rng(0).random((3, 4, 1))
    reached = np.cumprod(discounts)
    n_step = np.cumsum(rewards[:, 0] * np.append(1, reached[:-1])) + reached * values[:, 0]
    weights = np.array([0.1, 0.09, 0.081, 0.729])
    returns = lambda_returns(*map(torch.from_numpy, (rewards, discounts, values)))
    assert float(returns[0]) == pytest.approx(weights @ n_step)


@pytest.mark.parametrize(
    ("gain", "low", "choice"), [(50, -5, "bold"), (15, 9, "safe"), (50, -80, "safe")]
)
def test_a_clear_gain_gives_way_only_to_one_that_promises_far_more(gain, low, choice):
    every = SimpleNamespace(
        results={"logged": SimpleNamespace(lower_is_better=False)},
        differences=[
            Difference("safe", "logged", 10, (6, 14), clear=True),
            Difference("bold", "logged", gain, (low, 2 * gain - low), clear=False),
        ],
    )
    every.difference = {x.policy: x for x in every.differences}.get
    assert chosen(every, ["safe", "bold"]) == choice
