"""Logs in which each row's state was read after that row's action."""

import itertools

import numpy as np
import pytest

import tdformer
from tests.helpers.checks import codes
from tests.logs.historian import kinds, loop


def read_after(table):
    return table.assign(x=table.x.shift(-1))[:-1]


def test_a_step_starts_from_the_row_before_and_keeps_its_rows_action_and_cost():
    sound = loop(50)
    log = tdformer.load(read_after(sound), observed="after", outcomes={"size": "x * action"})
    steps = sound[1:-1]
    np.testing.assert_array_equal(log.observations[:, 0], steps.x)
    np.testing.assert_array_equal(log.actions[:, 0], steps.action)
    np.testing.assert_array_equal(log.rewards, steps.cost)
    np.testing.assert_array_equal(log._outcomes["size"], steps.x * steps.action)
    np.testing.assert_array_equal(log.next_observations[:, 0], sound.x[2:])
    assert not log.warnings


def test_propensities_and_end_flags_stay_with_their_actions():
    table = {
        "episode": [0, 0, 0, 1, 1],
        "x": [0.5, 1.5, 2.5, 3.5, 4.5],
        "action": [np.nan, 1, 0, np.nan, 1],
        "propensity": [np.nan, 0.1, 0.2, np.nan, 0.3],
        "reward": [np.nan, 1, 2, np.nan, 3],
        "terminated": [0, 0, 1, 0, 0],
    }
    log = tdformer.load(table, observed="after", skip_incomplete=True)
    assert log.observations[:, 0].tolist() == [0.5, 1.5, 3.5]
    assert (log.actions.tolist(), log.terminated.tolist()) == ([1, 0, 1], [False, True, False])
    np.testing.assert_allclose(np.exp(log._log_propensities), [0.1, 0.2, 0.3])


@pytest.mark.parametrize("gains", [{"kp": 0}, {"kp": 0.6}, {"kp": 0.3, "ki": 0.1}])
@pytest.mark.parametrize("noise", [0, 0.1])
def test_a_log_that_needs_the_option_is_warned_of(gains, noise):
    table = read_after(loop(2000, **gains))
    table["x"] += noise * np.random.default_rng(5).normal(size=len(table))
    assert codes(tdformer.load(table)) == ["observed_after"]


def test_feedback_and_dead_time_raise_no_alarm():
    gains = [{"kp": 0.2}, {"kp": -0.1}, {"kp": 0.1, "ki": 0.02}, {"kp": 0.1, "kd": 0.3}]
    for delay, own, dither in itertools.product([0, 1, 2, 6], gains, [0, 0.05, 0.5]):
        log = tdformer.load(loop(1500, delay, dither=dither, **own))
        assert "observed_after" not in kinds(log), (delay, own, dither)
