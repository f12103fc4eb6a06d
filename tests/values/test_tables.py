import numpy as np
import pytest

import tdformer
from tests.helpers.checks import codes
from tests.helpers.processes import counted_chain, from_paths, walk

INNER = np.arange(1, 6)


def exact_walk_values(log, gamma):
    paid, moves = counted_chain(log["state"], log["reward"], log["terminated"], 6)
    return np.linalg.solve(np.eye(6) - gamma * moves, paid)


@pytest.mark.parametrize("gamma", [0.0, 0.5, 0.95, 1.0])
def test_ids_get_the_exact_values_of_the_counted_chain(gamma):
    log = walk()
    result, exact = tdformer.evaluate(log, gamma), exact_walk_values(log, gamma)
    assert result.predict(INNER) == pytest.approx(exact[1:], abs=1e-12)
    assert result.value == pytest.approx(exact[3], abs=1e-12)
    assert result.status == "ok"


@pytest.mark.parametrize(
    "show",
    [
        lambda s: np.array(list("zabcde"))[s],
        lambda s: np.array([f"({i // 3}, {i % 3})" for i in range(6)])[s],
        lambda s: s + 2**60,
        lambda s: np.c_[np.sin(s), s / 7],
        lambda s: np.eye(6)[s],
        lambda s: s * 0.1,
    ],
    ids=["text", "cells", "hashes", "few rows", "one-hot", "rescaled"],
)
def test_every_kind_of_discrete_state_gets_the_same_answer(show):
    log = walk()
    result = tdformer.evaluate(log | {"state": show(log["state"])}, 0.9)
    assert result.predict(show(INNER)) == pytest.approx(exact_walk_values(log, 0.9)[1:], abs=1e-12)


@pytest.mark.parametrize(("gamma", "horizon"), [(1.0, 3), (1.0, 12), (0.9, 7)])
def test_a_horizon_matches_backward_induction(gamma, horizon):
    log = walk()
    paid, moves = counted_chain(log["state"], log["reward"], log["terminated"], 6)
    values = np.zeros(6)
    for _ in range(horizon):
        values = paid + gamma * moves @ values
    result = tdformer.evaluate(log, gamma, horizon=horizon)
    assert result.predict(INNER) == pytest.approx(values[1:], abs=1e-12)
    assert result.value == pytest.approx(values[3], abs=1e-12)
    in_time = log["step"] < horizon
    expected = np.sum(log["reward"] * gamma ** log["step"] * in_time) / 60
    assert result.logged_return == pytest.approx(expected)


def test_a_table_too_large_to_factor_is_still_exact():
    rng = np.random.default_rng(0)
    states, rewards = rng.integers(2500, size=30_000), rng.normal(size=30_000)
    ends = np.append(rng.random(29_999) < 0.1, True)
    paid, moves = counted_chain(states, rewards, ends, 2500)
    result = tdformer.evaluate({"state": states, "reward": rewards, "terminated": ends}, 0.95)
    exact = np.linalg.solve(np.eye(2500) - 0.95 * moves, paid)
    assert result.predict(states[:500]) == pytest.approx(exact[states[:500]], abs=1e-8)


def test_time_limits_are_bootstrapped_and_terminations_are_not():
    paths = np.tile(np.arange(5) % 2, (12, 1))
    log = from_paths(paths, 1.0 + paths[:, :-1])
    assert tdformer.evaluate(log, 0.9).value == pytest.approx((1 + 0.9 * 2) / (1 - 0.81))
    ended = tdformer.evaluate(tdformer.load(log, ends="terminated"), 1.0)
    assert ended.value == pytest.approx(6)


def test_an_unseen_id_gets_the_mean_value_with_a_warning():
    log = walk()
    result = tdformer.evaluate(log, 0.9)
    with pytest.warns(UserWarning, match="1 of 2 states .* do not occur in the log"):
        values = result.predict([3, 99])
    assert values[1] == pytest.approx(result.predict(log["state"]).mean())


def test_a_row_rounded_to_float32_is_still_the_same_state():
    log = walk()
    result = tdformer.evaluate(log | {"state": log["state"] / 7}, 0.9)
    assert np.array_equal(result.predict(np.float32(INNER / 7)), result.predict(INNER / 7))


def test_a_corridor_that_is_never_walked_to_its_end_is_flagged():
    paths = np.tile(np.arange(6), (30, 1))
    result = tdformer.evaluate(from_paths(paths, 1.0 + paths[:, :-1]), 0.9)
    assert "cut_off_early" in codes(result)
    nothing_more = np.sum(0.9 ** np.arange(5) * np.arange(1, 6))
    assert result.interval[0] <= nothing_more


def test_an_endless_loop_at_gamma_one_is_not_an_ordinary_answer():
    log = {
        "state": np.tile([0, 1, 0, 2, 2, 2], 10),
        "reward": np.ones(60),
        "terminated": np.tile([0, 1, 0, 0, 0, 0], 10),
        "truncated": np.tile([0, 0, 0, 0, 0, 1], 10),
    }
    assert "cut_off_early" in codes(tdformer.evaluate(log, 1.0))
