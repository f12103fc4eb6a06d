"""Logged propensities are tested against the actions that were taken."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit
from scipy.stats import norm

import tdformer
from tests.helpers.checks import codes, holds, textbook_width
from tests.helpers.tuned import BRIEF_TRAINING, MODEST

QUICK = MODEST.but(**BRIEF_TRAINING)
ROWS = 4000


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def always(states):
    return np.ones(len(states), int)


def bandit(rng, state, chance, stated=None, hidden=0):
    """Action 1 has that `chance`, though the log says `stated`. It is worth −0.3 on average."""
    action = 1 * (rng.random(len(state)) < chance)
    stated = chance if stated is None else stated
    reward = state + hidden - 0.3 * action + 0.5 * rng.normal(size=len(state))
    columns = {"state": state, "action": action, "reward": reward}
    return pd.DataFrame(columns).assign(propensity=np.where(action, stated, 1 - stated))


def evaluated(table, policy=always, estimator="auto", **options):
    log = tdformer.load(table, state="state", one_step=True, **options)
    return QUICK.evaluate(log, 1, policy=policy, estimator=estimator)


def is_refuted(result):
    messages = [x.message for x in result.warnings if x.code == "implausible_propensities"]
    return any("actions refute the propensities" in message for message in messages)


@pytest.mark.parametrize("is_table", [True, False])
def test_even_chances_that_the_logger_did_not_use_are_set_aside(rng, is_table):
    state = rng.integers(-2, 3, ROWS) if is_table else rng.normal(size=ROWS)
    table = bandit(rng, state, 0.1 + 0.8 * expit(3 * state), stated=0.5)
    result = evaluated(table)
    assert codes(result) == ["implausible_propensities"]
    assert is_refuted(result)
    assert result.value == pytest.approx(state.mean() - 0.3, abs=0.05)
    # Each end is that of one reading: the column is wrong, or the state followed the action.
    by_plain_weighting = table.reward[table.action == 1].mean()
    assert result.value - 0.1 < result.interval[0] < result.value
    assert by_plain_weighting < result.interval[1] < by_plain_weighting + 0.15


def trial_with_later_column(rng, rows=ROWS):
    """Action 1 is a coin's toss. It costs 0.3, and raises the chance of `later` from 0.2 to 0.8."""
    action = rng.integers(2, size=rows)
    later = 1 * (rng.random(rows) < 0.2 + 0.6 * action)
    reward = later - 0.3 * action + 0.5 * rng.normal(size=rows)
    columns = {"site": rng.integers(2, size=rows), "later": later, "action": action}
    return pd.DataFrame(columns).assign(propensity=0.5, reward=reward, load=2 * later)


@pytest.mark.parametrize("estimator", ["auto", "td"])
def test_a_named_column_that_follows_the_action_leaves_the_truth_in_every_interval(rng, estimator):
    table = trial_with_later_column(rng)
    log = tdformer.load(table, state=["site", "later"], outcomes=["load"], one_step=True)
    policies = {"always": always, "never": lambda states: 0 * always(states)}
    # Twelve intervals must all hold, hence the level.
    comparison = QUICK.compare(log, 1, policies, by="site", estimator=estimator, confidence=0.999)
    # If `later` had come first, each would be 0.3 away, or 0.6 for the load and the difference.
    for part in [comparison, *comparison.segments.values()]:
        assert holds(part.results["always"], 0.5, widest=2 * 0.3)
        assert holds(part.results["always"].outcomes["load"], 1.6, widest=2 * 0.6)
        assert holds(part.results["never"], 0.2, widest=2 * 0.3)
        difference = part.difference("always", "never")
        assert holds(difference, 0.3, widest=2 * 0.6)
        assert not difference.clear
    warnings = comparison.results["always"].warnings
    (message,) = (x.message for x in warnings if x.code == "implausible_propensities")
    assert "they are wrong" in message
    assert "measured after the action" in message


def test_a_column_that_follows_a_continuous_action_leaves_the_truth_in_the_interval(rng):
    action = rng.normal(size=1000)
    later = action + rng.normal(size=1000)
    columns = {"state": later, "action": action, "propensity": norm.pdf(action)}
    table = pd.DataFrame(columns).assign(reward=later + 0.1 * rng.normal(size=1000))

    def policy(states):
        return torch.distributions.Normal(torch.full((len(states), 1), 0.5), 0.8)

    result = evaluated(table, policy)
    assert is_refuted(result)
    assert holds(result, 0.5, widest=2 * 0.5)  # the other reading gives 0


def test_refuted_propensities_do_not_hide_a_guess_that_decides(rng):
    """The column has half of each chance, so weighting by it cancels the tie of `bought`."""
    bought = rng.integers(2, size=ROWS)
    chance = 0.3 + 0.4 * bought
    action = 1 * (rng.random(ROWS) < chance)
    table = pd.DataFrame({"tier": rng.integers(3, size=ROWS), "action": action, "bought": bought})
    table["propensity"] = np.where(action, chance, 1 - chance) / 2
    table["reward"] = bought + rng.normal(size=ROWS)
    table = table[["tier", "bought", "action", "propensity", "reward"]]
    result = tdformer.evaluate(tdformer.load(table, one_step=True), 1, policy=always)
    assert is_refuted(result)
    assert "guessed_state" in codes(result)


def test_a_guess_is_judged_in_the_weighted_population(rng):
    """In the rows as they were drawn, `bought` does not go with the action. By weight it does."""
    action = rng.integers(2, size=ROWS)
    bought = rng.integers(2, size=ROWS)
    table = pd.DataFrame({"tier": rng.integers(3, size=ROWS), "bought": bought, "action": action})
    table["reward"] = bought + 0.5 * rng.normal(size=ROWS)
    table["w"] = np.where(bought == action, 3, 1)
    result = tdformer.evaluate(tdformer.load(table, one_step=True, weight="w"), 1, policy=always)
    assert "guessed_state" in codes(result)
    assert holds(result, 0.5)
    assert holds(result, 0.75, widest=2 * (0.75 - 0.5))


def test_the_propensities_of_another_logger_are_refuted(rng):
    state = rng.integers(-2, 3, ROWS)
    table = bandit(rng, state, expit(state / 2), stated=expit(state))
    result = evaluated(table, estimator="importance")
    assert is_refuted(result)
    assert result.value == pytest.approx(state.mean() - 0.3, abs=0.05)


def test_a_slight_error_that_rewards_magnify_does_not_decide(rng):
    state = 10 * rng.choice([-1, 1], ROWS)
    result = evaluated(bandit(rng, state, 0.5 + 0.003 * state, stated=0.5))
    assert any("may be slightly off" in note for note in result.assumptions)
    assert result.value == pytest.approx(state.mean() - 0.3, abs=0.05)


@pytest.mark.parametrize("is_table", [True, False])
def test_propensities_that_know_more_than_the_state_still_cure_confounding(rng, is_table):
    state = rng.integers(-2, 3, ROWS) if is_table else rng.normal(size=ROWS)
    hidden = rng.choice([-1, 1], ROWS)
    table = bandit(rng, state, expit(state / 2 + hidden), hidden=hidden)
    result = evaluated(table)
    assert result.estimates["td"].value > 0
    assert result.status == "ok"
    assert holds(result, -0.3, widest=2 * textbook_width(table.reward.std(), ROWS / 2))


def test_true_propensities_hold_under_weights_censoring_and_unlogged_masks(rng):
    state = rng.integers(-2, 3, 4 * ROWS)
    table = bandit(rng, state, expit(state / 2))
    weights = np.where(table.reward > 0, 1, 8)
    kept = table.assign(w=weights)[rng.random(len(table)) < 1 / weights]
    assert not is_refuted(evaluated(kept, weight="w"))
    assert is_refuted(evaluated(kept.drop(columns="w")))

    is_lost = (table.action == 1) & (rng.random(len(table)) < 0.6)
    censored = table.assign(reward=table.reward.mask(is_lost))
    assert not is_refuted(evaluated(censored, censored="reward"))
    assert not is_refuted(evaluated(bandit(rng, state, rng.choice([0, 0.6], len(state)))))


def test_a_guessed_column_that_may_follow_the_action_leaves_both_readings_open(rng):
    action = rng.integers(2, size=ROWS)
    bought = 1 * (rng.random(ROWS) < 0.1 + 0.15 * action)
    columns = {"tier": rng.integers(3, size=ROWS), "action": action, "bought": bought}
    table = pd.DataFrame(columns).assign(propensity=0.5, reward=bought * rng.uniform(20, 80, ROWS))
    result = tdformer.evaluate(tdformer.load(table, one_step=True), 1, policy=always)
    assert result.status == "doubtful"
    assert codes(result) == ["guessed_state", "implausible_propensities"]
    assert holds(result, 12.5, widest=2 * (12.5 - 8.75))  # the two readings


def test_rounded_propensities_are_not_refuted(rng):
    columns = {"state": rng.integers(3, size=30_000), "action": rng.integers(7, size=30_000)}
    table = pd.DataFrame(columns).assign(reward=rng.normal(size=30_000), propensity=0.14)
    assert evaluated(table).status == "ok"


@pytest.mark.parametrize("stated_slope", [1, 0])
@pytest.mark.usefixtures("least_work")
def test_densities_are_tested_too(rng, stated_slope):
    state = rng.normal(size=1000)
    action = rng.normal(5 * state, 5)
    density = norm.pdf(action, stated_slope * 5 * state, 5 if stated_slope else 50**0.5)
    columns = {"state": state, "action": action, "propensity": density}
    table = pd.DataFrame(columns).assign(reward=state + 0.1 * rng.normal(size=1000))

    def policy(states):
        return torch.distributions.Normal(torch.full((len(states), 1), 2.0), 3.0)

    result = evaluated(table, policy)
    assert is_refuted(result) == (not stated_slope)
    assert result.value == pytest.approx(state.mean(), abs=0.1)


@pytest.mark.parametrize(("claimed_spread", "is_refuted"), [(1.0, False), (1.3, True)])
@pytest.mark.usefixtures("modest_work")
def test_densities_of_many_columns_are_refuted_only_if_wrong(claimed_spread, is_refuted):
    rng = np.random.default_rng(0)
    actions = rng.normal(size=(2000, 25))
    table = {
        "observations": rng.normal(size=(2000, 2)),
        "actions": actions,
        "rewards": actions[:, 0],
        "terminals": np.ones(2000, bool),
        "propensity": norm.pdf(actions, scale=claimed_spread).prod(axis=1),
    }
    result = tdformer.evaluate(table, 1, policy=lambda x: np.zeros((len(x), 25)), estimator="td")
    assert ("implausible_propensities" in codes(result)) == is_refuted
