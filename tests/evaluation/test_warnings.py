"""Intervals, warnings and failures."""

import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import tdformer
from tests.helpers.checks import codes, holds
from tests.helpers.processes import from_paths, walk
from tests.helpers.tuned import Tuned


def width(result):
    return result.interval[1] - result.interval[0]


def two_state_log(seed, episodes=30, steps=100):
    """A chain that switches state with chance 0.2, from state 0, and pays its state."""
    switches = np.random.default_rng(seed).random((episodes, steps + 1)) < 0.2
    switches[:, 0] = False
    paths = switches.cumsum(axis=1) % 2
    return from_paths(paths, paths[:, :-1].astype(float))


def test_intervals_cover_and_are_narrower_than_those_of_the_returns():
    truth = 0.5 / (1 - 0.9) - 0.5 / (1 - 0.9 * 0.6)
    covered, ratios = 0, []
    for seed in range(100):
        log = two_state_log(seed)
        result = tdformer.evaluate(log, 0.9)
        returns = log["rewards"].reshape(30, 100) @ 0.9 ** np.arange(100)
        covered += result.interval[0] <= truth <= result.interval[1]
        ratios.append(width(result) / (2 * stats.t.ppf(0.975, 29) * stats.sem(returns)))
    assert covered >= 90
    assert np.mean(ratios) < 0.7


@pytest.mark.parametrize("confidence", [0.5, 0.95])
def test_where_td_can_add_nothing_the_interval_is_the_t_interval(confidence):
    log = walk()
    returns = log["reward"][log["terminated"]]
    expected = stats.t.interval(confidence, 59, returns.mean(), stats.sem(returns))
    low, high = tdformer.evaluate(log, 1, confidence=confidence).interval
    # The side of the longer tail is stretched a little.
    assert high == pytest.approx(expected[1], abs=1e-9)
    assert 0 <= expected[0] - low < 0.05 * (high - low)


def test_copies_of_an_episode_in_one_group_do_not_narrow_the_interval():
    log = walk()
    copies = {name: np.tile(column, 4) for name, column in log.items()}
    copies["patient"] = copies["episode"].copy()
    copies["episode"] = copies["episode"] + np.repeat(np.arange(4), len(log["step"])) * 100
    grouped = tdformer.evaluate(tdformer.load(copies, group="patient"), 1)
    assert grouped.interval == pytest.approx(tdformer.evaluate(log, 1).interval)
    assert width(tdformer.evaluate(copies, 1)) < 0.55 * width(grouped)


@pytest.mark.parametrize("episodes", [1, 2, 4, 5, 9])
def test_few_episodes_come_with_a_warning(episodes):
    result = tdformer.evaluate(two_state_log(0, episodes), 0.9)
    assert result.status == "doubtful"
    assert "few_episodes" in codes(result)


def test_a_state_that_hides_the_step_is_given_it():
    step = np.tile(np.arange(20), 50)
    rewards = (step >= 15) + np.random.default_rng(0).normal(0, 0.1, 1000)
    log = {"state": 0 * step, "reward": rewards, "terminated": step == 19}
    log = tdformer.load(log, terminated="terminated")
    for starts in (None, [0]):
        result = tdformer.evaluate(log, 0.8, start_states=starts)
        assert (result.status, result.value) == ("ok", pytest.approx(result.logged_return))
        assert any("allows for the step" in note for note in result.assumptions)


def test_a_state_that_hides_something_else_falls_back_on_the_returns():
    """Short episodes pay at every step and long ones never do."""
    rng = np.random.default_rng(0)
    is_short = rng.random(600) < 0.5
    episode = np.repeat(np.arange(600), rng.geometric(np.where(is_short, 0.5, 0.05)))
    log = {"episode": episode, "state": 0 * episode, "reward": 1.0 * is_short[episode]}
    log = tdformer.load(log, ends="terminated", reward_on="step")
    blind = Tuned(unexplained_trend=math.inf)  # the step tells much of the hidden kind
    result = blind.evaluate(log, 0.8)
    assert codes(result) == ["returns_disagree"]
    assert result.value == pytest.approx(result.logged_return)
    from_given = blind.evaluate(log, 0.8, start_states=[0])
    assert "returns_disagree" in codes(from_given)
    assert holds(from_given, result.logged_return, widest=1.5 * result.logged_return)


def test_a_few_identical_episodes_do_not_show_certainty():
    def successes(count):
        return {"state": [0] * count, "reward": [1] * count, "terminated": [1] * count}

    assert codes(tdformer.evaluate(successes(12), 0.9)) == ["no_variation"]
    assert codes(tdformer.evaluate(successes(100), 0.9)) == []


def test_a_single_success_is_flagged():
    log = {"state": np.zeros(200), "reward": np.arange(200) == 7, "terminated": np.ones(200)}
    assert codes(tdformer.evaluate(log, 0.9)) == ["rare_outcomes"]


def test_rewards_that_say_nothing_are_flagged():
    log = two_state_log(0, episodes=60, steps=10)
    zeros = tdformer.evaluate(log | {"rewards": np.zeros(600)}, 0.9)
    assert (zeros.value, codes(zeros)) == (0, ["zero_rewards"])
    ones = tdformer.evaluate(log | {"rewards": np.ones(600)}, 0.9)
    assert (ones.value, codes(ones)) == (pytest.approx(10), ["constant_rewards"])
    # By the rule of three, 3 steps in 600 might terminate, which would take this much off.
    unseen = 10 - 1 / (1 - 0.9 * (1 - 3 / 600))
    assert ones.logged_return - unseen < ones.interval[0] <= ones.logged_return
    assert ones.interval[1] == pytest.approx(10)


def test_values_that_only_memorise_are_flagged():
    rng = np.random.default_rng(0)
    log = {"state": rng.integers(100, size=300), "reward": rng.normal(size=300), "done": [1] * 300}
    result = tdformer.evaluate(log, 0.9)
    assert result.held_out_r2 < -0.25
    assert "poor_fit" in codes(result)


def test_held_out_fit_is_the_explained_share_of_variance():
    rng = np.random.default_rng(0)
    states = rng.integers(2, size=5000)
    log = {"state": states, "reward": 2 * states + rng.normal(size=5000), "done": [1] * 5000}
    assert tdformer.evaluate(log, 0.9).held_out_r2 == pytest.approx(0.5, abs=0.03)


def test_gamma_one_without_terminations_fails_and_has_no_values(tmp_path):
    result = tdformer.evaluate(two_state_log(0), 1)
    assert (result.status, result.value, result.interval) == ("failed", None, None)
    assert codes(result) == ["no_terminations"]
    with pytest.raises(tdformer.InputError, match="horizon"):
        result.predict([0])
    with pytest.raises(tdformer.InputError, match="failed"):
        result.save(tmp_path / "critic.safetensors")


@settings(max_examples=120, derandomize=True, deadline=None)
@given(
    seed=st.integers(0, 1000),
    rows=st.sampled_from([2, 3, 6, 25, 90]),
    discrete=st.booleans(),
    end_chance=st.sampled_from([0, 0.1, 0.5, 1]),
    cut_chance=st.sampled_from([0, 0.3]),
    gamma=st.sampled_from([0, 0.9, 1]),
    horizon=st.sampled_from([None, 1, 5]),
)
def test_any_small_log_gets_a_coherent_answer(
    seed, rows, discrete, end_chance, cut_chance, gamma, horizon
):
    rng = np.random.default_rng(seed)
    log = {
        "state": rng.integers(4, size=rows) if discrete else rng.normal(size=(rows, 2)),
        "reward": rng.random(rows),
        "terminated": rng.random(rows) < end_chance,
        "truncated": np.append(False, rng.random(rows - 1) < cut_chance),
    }
    result = tdformer.evaluate(log, gamma, horizon=horizon)
    json.dumps(result.to_dict(), allow_nan=False)
    if result.status == "failed":
        assert result.warnings
        assert (gamma == 1 and horizon is None) or result.transitions < 10
    else:
        most = np.sum(gamma ** np.arange(horizon or 10_000))
        assert 0 <= result.interval[0] <= result.value <= result.interval[1] <= most
        assert np.isfinite(result.predict(log["state"])).all()


@pytest.mark.parametrize(
    "arguments",
    [
        {"gamma": 1.01},
        {"gamma": -0.1},
        {"gamma": math.nan},
        {"gamma": "0.9"},
        {"horizon": 0},
        {"horizon": 2.5},
        {"horizon": 10**7},
        {"confidence": 95},
        {"seed": -1},
        {"method": "magic"},
        {"start_states": []},
    ],
)
def test_bad_arguments_are_named(arguments):
    with pytest.raises(tdformer.InputError, match=next(iter(arguments))):
        tdformer.evaluate(walk(), **{"gamma": 1} | arguments)
