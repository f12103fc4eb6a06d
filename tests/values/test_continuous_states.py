import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch

import tdformer
from benchmarks.coverage import Family, repeat
from tests.helpers.checks import codes, holds, textbook_width
from tests.helpers.processes import (
    SHARED_LOGS,
    autoregression,
    autoregression_spread,
    autoregression_values,
    from_paths,
    needs_shared_logs,
)

QUERIES = np.random.default_rng(9).normal(size=(100, 2)).clip(-2, 2)


@pytest.fixture(scope="module")
def log():
    return autoregression()


@pytest.fixture(scope="module")
def result(log):
    return tdformer.evaluate(log, 0.9)


def relative_error(values, truth):
    return np.sqrt(np.mean((values - truth) ** 2)) / truth.std()


@pytest.mark.usefixtures("modest_work")
def test_values_match_the_closed_form_on_a_log_larger_than_the_search_sample():
    result = tdformer.evaluate(autoregression(episodes=2000, steps=10), 0.9)
    assert relative_error(result.predict(QUERIES), autoregression_values(QUERIES, 0.9)) < 0.08
    assert result.status == "ok"
    assert result.interval[0] < 10 < result.interval[1] < result.interval[0] + 0.7
    assert result.logged_return == pytest.approx(10 * (1 - 0.9**10), abs=0.2)


def test_noise_columns_are_ignored():
    result = tdformer.evaluate(autoregression(episodes=200, noise_columns=20), 0.9)
    queries = np.c_[QUERIES, np.random.default_rng(1).normal(size=(100, 20))]
    assert relative_error(result.predict(queries), autoregression_values(QUERIES, 0.9)) < 0.2


@pytest.mark.parametrize(("gamma", "horizon"), [(1.0, 1), (1.0, 15), (0.95, 25)])
@pytest.mark.usefixtures("modest_work")
def test_a_horizon_within_and_beyond_the_episodes(gamma, horizon):
    result = tdformer.evaluate(autoregression(episodes=150), gamma, horizon=horizon)
    truth = autoregression_values(QUERIES, gamma, horizon)
    assert relative_error(result.predict(QUERIES), truth) < 0.25
    widest = 1.5 * textbook_width(autoregression_spread(gamma, horizon), 150)
    assert holds(result, autoregression_values([[0]], gamma, horizon)[0], widest)
    assert result.status == "ok"
    assert result.held_out_r2 > 0.1


def test_gamma_one_counts_the_steps_to_termination():
    rng, rows = np.random.default_rng(0), []
    for _ in range(60):
        x = rng.uniform(0, 5)
        while x < 10:
            after = x + rng.exponential()
            rows.append((x, 1.0, after >= 10))
            x = after
    result = tdformer.evaluate(pd.DataFrame(rows, columns=["state", "reward", "terminated"]), 1)
    assert result.predict([2.0, 5.0, 8.0]) == pytest.approx([9, 6, 3], abs=0.7)
    assert result.status == "ok"


def test_the_same_input_and_seed_give_the_same_answer_and_touch_no_global_generator(log, result):
    before = torch.get_rng_state()
    again = tdformer.evaluate(log, 0.9)
    assert again.to_dict() == result.to_dict()
    assert np.array_equal(again.predict(QUERIES), result.predict(QUERIES))
    assert torch.equal(before, torch.get_rng_state())
    assert tdformer.evaluate(log, 0.9, seed=1).interval != result.interval


@pytest.mark.parametrize("factor", [1e-9, -3.0, 1e12])
def test_scaling_the_rewards_scales_everything(log, result, factor):
    scaled = tdformer.evaluate(log | {"rewards": factor * log["rewards"]}, 0.9)
    assert scaled.value / factor == pytest.approx(result.value, rel=1e-7)
    assert sorted(np.divide(scaled.interval, factor)) == pytest.approx(result.interval, rel=1e-7)
    assert scaled.predict(QUERIES) / factor == pytest.approx(result.predict(QUERIES), abs=1e-6)


@pytest.mark.parametrize("shift", [-5.0, 1000.0])
def test_without_terminations_a_reward_shift_adds_its_discounted_sum(log, result, shift):
    shifted = tdformer.evaluate(log | {"rewards": log["rewards"] + shift}, 0.9)
    assert shifted.value - shift / 0.1 == pytest.approx(result.value, abs=1e-6)
    assert shifted.predict(QUERIES) - shift / 0.1 == pytest.approx(
        result.predict(QUERIES), abs=1e-5
    )


def test_units_and_constant_columns_do_not_matter(log, result):
    def convert(states):
        return np.c_[states * [1e6, -1e-5] + [273.0, 0.01], np.full(len(states), 7.7)]

    converted = {name: convert(log[name]) for name in ("observations", "next_observations")}
    other = tdformer.evaluate(log | converted, 0.9)
    assert other.predict(convert(QUERIES)) == pytest.approx(result.predict(QUERIES), abs=1e-6)


def test_labels_beside_numbers_are_part_of_the_state():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=400), "kind": rng.choice(["a", "b", "c"], 400)})
    frame = frame.assign(reward=frame.x + 3 * (frame.kind == "b"), terminated=True)
    result = tdformer.evaluate(tdformer.load(frame, state=["x", "kind"]), 0.9)
    assert result.predict([[0.5, "a"], [0.5, "b"]]) == pytest.approx([0.5, 3.5], abs=0.02)
    with pytest.warns(UserWarning, match="without that label"):
        result.predict({"kind": ["d"], "x": [0.0]})


def test_given_start_states_replace_the_logged_ones(log):
    result = tdformer.evaluate(log, 0.9, start_states=[[1.0, 0.0]])
    widest = 1.5 * textbook_width(autoregression_spread(0.9), 40)
    assert holds(result, autoregression_values([[1.0]], 0.9)[0], widest)
    assert result.value == pytest.approx(result.predict([[1.0, 0.0]])[0], abs=0.5)
    assert result.status == "ok"
    far = tdformer.evaluate(log, 0.9, start_states=[[30.0, 0.0]])
    assert "unfamiliar_start_states" in codes(far)


def test_one_unbroken_run_is_valued_from_starts_all_along_it():
    run = autoregression(episodes=1, steps=3000)
    result = tdformer.evaluate({name: run[name] for name in ("observations", "rewards")}, 0.9)
    assert codes(result) == []
    # A mean of these rewards varies as one of independent numbers with a spread of 3.
    widest = 1.5 * textbook_width(3, 3000) / (1 - 0.9)
    assert holds(result, autoregression_values(run["observations"], 0.9).mean(), widest)
    assert relative_error(result.predict(QUERIES), autoregression_values(QUERIES, 0.9)) < 0.25


@pytest.mark.parametrize("noisy_rewards", [False, True])
def test_mountain_car_cut_at_twenty_steps_is_flagged(noisy_rewards):
    env, rng, rows = gym.make("MountainCar-v0"), np.random.default_rng(0), []
    for episode in range(60):
        state, _ = env.reset(seed=episode)
        for step in range(20):
            action = int(rng.integers(3)) if rng.random() < 0.3 else 2 * int(state[1] >= 0)
            after, reward, *_ = env.step(action)
            rows.append((*state, reward + noisy_rewards * rng.normal(0, 0.1), step == 19))
            state = after
    result = tdformer.evaluate(pd.DataFrame(rows, columns=["x", "v", "reward", "truncated"]), 0.99)
    assert "cut_off_early" in codes(result)
    # The car reaches the goal after about 160 steps, which is worth −80. Never is worth −100.
    assert holds(result, -80, widest=1.5 * 100)


@needs_shared_logs
@pytest.mark.usefixtures("modest_work")
def test_a_horizon_far_beyond_the_episodes_does_not_diverge():
    with np.load(SHARED_LOGS / "imitation_pendulum/final.npz") as file:
        log = from_paths(file["obs"].reshape(56, 201, 3), file["rews"].reshape(56, 200))
    result = tdformer.evaluate(log, 1, horizon=1000)
    # The expert holds the pendulum up, so the last 800 steps cost next to nothing.
    assert result.value == pytest.approx(result.logged_return, rel=0.1)


def test_a_random_walk_that_is_still_spreading_is_flagged():
    paths = np.random.default_rng(0).normal(size=(150, 21, 1)).cumsum(axis=1)
    result = tdformer.evaluate(from_paths(paths, paths[:, :-1, 0] ** 2), 0.99)
    assert "cut_off_early" in codes(result)
    assert holds(result, 100 * 100, widest=2.5 * 100 * 100)


def test_with_a_horizon_no_held_out_fit_is_left_to_diverge():
    """On this log of the pendulum, one fold's backups grow at the decay that suits the whole."""
    result, _ = repeat(Family("horizon", "pendulum", 60, cut=50, horizon=50), updates=0, seed=10)
    assert (result["status"], result["held_out_r2"] > 0.9) == ("ok", True)
