"""Censoring in a wide table, where some rows have no action at a later stage."""

import numpy as np
import pandas as pd
import pytest

import tdformer
from tests.helpers.checks import codes

STAGES = [{"state": "z", "action": "A1"}, {"state": "R", "action": "A2", "reward": "Y"}]


def trial(lost_responders=0.3, lost_others=0.3, rows=4000):
    """Half respond, need no second action, and score 10. The others score 0."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({name: rng.integers(2, size=rows) for name in ("z", "A1", "R", "A2")})
    frame["lost"] = rng.random(rows) < np.where(frame.R, lost_responders, lost_others)
    return frame.assign(A2=frame.A2.mask(frame.R == 1), Y=(10.0 * frame.R).mask(frame.lost))


def share_of_responders(log):
    """Among first steps whose result was seen, a responder's is the one that terminates."""
    seen = (log.observations[:, 0] == 1) & ~log._censored
    return np.average(log.terminated[seen], weights=log._weights[seen])


@pytest.mark.parametrize("censored", ["Y", "lost"])
@pytest.mark.parametrize("losses", [(0.3, 0.3), (0.6, 0.1)])
def test_the_responders_who_were_seen_stand_in_for_the_others(censored, losses):
    frame = trial(*losses).assign(z=np.random.default_rng(1).normal(size=4000))
    log = tdformer.load(frame, stages=STAGES, censored=censored)
    assert share_of_responders(log) == pytest.approx(frame.R.mean(), abs=0.002)
    assert codes(log) == []


@pytest.mark.parametrize("losses", [(0.3, 0.3), (0.6, 0.1)])
def test_the_value_is_that_of_the_whole_trial(losses):
    frame = trial(*losses)
    result = tdformer.evaluate(tdformer.load(frame, stages=STAGES, censored="Y"), 1)
    assert result.value == pytest.approx(10 * frame.R.mean(), abs=0.1)


def test_those_who_went_on_stand_in_for_those_who_left_before_their_second_action():
    frame = trial(0, 0.5)
    frame = frame.assign(A2=frame.A2.mask(frame.lost), w=1 + 2 * frame.R)
    log = tdformer.load(frame, stages=STAGES, censored="lost", weight="w")
    assert share_of_responders(log) == pytest.approx(
        np.average(frame.R, weights=frame.w), abs=0.002
    )


def test_an_earlier_reward_does_not_hide_that_the_last_is_missing():
    frame = trial().assign(early=1.0)
    log = tdformer.load(frame, stages=[STAGES[0] | {"reward": "early"}, STAGES[1]], censored="Y")
    assert log._censored.sum() == frame.lost.sum()


def test_responders_that_cannot_be_told_from_dropouts_are_warned_of():
    stages = [STAGES[0], {"action": "A2", "reward": "Y"}]
    assert codes(tdformer.load(trial(), stages=stages, censored="Y")) == ["uneven_censoring"]


def test_a_history_that_nobody_was_followed_from_is_warned_of():
    assert codes(tdformer.load(trial(1, 0), stages=STAGES, censored="lost")) == ["uneven_censoring"]
