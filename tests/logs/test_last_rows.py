"""What stands at the end of an episode: rows with no action, final amounts, and a file's end."""

import numpy as np
import pandas as pd
import pytest

import tdformer
from tdformer import InputError
from tdformer.logs.limits import Sizes
from tdformer.logs.streaming.opening import open_pieces
from tests.helpers.checks import codes


def table(episodes=30, steps=4, flag="truncated"):
    rng = np.random.default_rng(0)
    episode, step = np.divmod(np.arange(episodes * steps), steps)
    drawn = {name: rng.normal(size=len(step)) for name in ("x", "action", "reward")}
    return pd.DataFrame({"episode": episode, "step": step, **drawn, flag: step == steps - 1})


def emptied(frame, *names):
    return frame.assign(**{name: frame[name].mask(frame.step == 3) for name in names})


@pytest.mark.parametrize("options", [{}, {"skip_incomplete": True}])
def test_a_cut_off_needs_no_last_action(options):
    full = tdformer.load(table())
    log = tdformer.load(emptied(table(), "action").sample(frac=1, random_state=0), **options)
    steps = ~full.truncated
    assert np.array_equal(log.rewards, full.rewards)
    assert np.array_equal(log.next_observations, full.next_observations, equal_nan=True)
    assert np.array_equal(log.actions[steps], full.actions[steps])


def test_a_last_row_with_part_of_a_state_is_left_out():
    log = tdformer.load(emptied(table(), "action", "x"))
    shorter = tdformer.load(table().query("step < 3"), ends="truncated")
    assert np.array_equal(log.observations, shorter.observations)
    assert np.array_equal(log.next_observations, shorter.next_observations, equal_nan=True)
    assert np.array_equal(log.truncated, shorter.truncated)


def test_a_final_state_without_an_action_pays_the_step_before():
    frame = emptied(table(flag="terminated").assign(chance=0.5), "action", "chance")
    log = tdformer.load(frame, state="x", propensity="chance")
    rewards = frame.reward.to_numpy().reshape(30, 4)
    expected = np.c_[rewards[:, :2], rewards[:, 2] + rewards[:, 3]]
    assert np.array_equal(log.rewards, expected.ravel())
    assert log.terminated.tolist() == [False, False, True] * 30


@pytest.mark.parametrize(("flag", "row"), [("truncated", 5), ("terminated", 7)])
def test_any_other_empty_action_is_refused(flag, row):
    frame = table(flag=flag)
    frame.loc[row, "action"] = np.nan
    with pytest.raises(InputError, match=f"'action' is empty or NaN in row {row} "):
        tdformer.load(frame)


@pytest.mark.parametrize("flag", ["terminated", "truncated"])
@pytest.mark.parametrize("empty", [["action"], ["action", "reward"]])
def test_a_crash_on_the_last_row_is_counted_or_warned_of(flag, empty, tmp_path):
    frame = emptied(table(200, flag=flag), *empty)
    frame["crash"] = ((frame.step == 3) & (frame.episode % 2 == 0)).map({True: "yes", False: "no"})
    frame.to_csv(path := tmp_path / "log.csv", index=False)
    log = tdformer.scan(path, state="x", outcomes="crash")
    small = Sizes(small_rows=1, small_bytes=1, piece_rows=(256, 256))
    pieces = list(open_pieces(log, history=1, sizes=small))
    assert len(pieces) > 1
    assert sum(piece.outcomes["crash"].sum() for piece in pieces) == 100
    is_on_no_transition = flag == "truncated" and "reward" not in empty
    assert ("unused_final_rewards" in codes(log.load())) == is_on_no_transition


@pytest.mark.parametrize(("flag", "last_step"), [("terminated", 2), ("truncated", 1)])
def test_an_amount_of_every_state_is_not_counted_twice_after_a_cut_off(flag, last_step):
    frame = emptied(table(flag=flag), "action", "reward").assign(fuel=1.0)
    log = tdformer.load(frame, state="x", outcomes="fuel")
    assert log._outcomes["fuel"].tolist() == [1, 1, last_step] * 30


def test_an_outcome_with_one_more_row_keeps_its_last():
    episode = {"obs": [0.0, 1, 2], "reward": [1, 1], "crash": [0, 0, 1], "terminated": True}
    log = tdformer.load([episode] * 2, outcomes="crash")
    assert log._outcomes["crash"].tolist() == [0, 1, 0, 1]


def test_an_episode_that_ends_before_any_step_is_warned_of():
    frame = emptied(table(flag="terminated"), "action", "reward")
    assert codes(tdformer.load(frame)) == []
    assert codes(tdformer.load(frame.drop([4, 5, 6]))) == ["skipped_episodes"]


@pytest.mark.parametrize(("runs_in_a_file", "expected"), [(1, []), (3, ["misplaced_ends"])])
def test_a_leap_between_files_is_no_hidden_reset(runs_in_a_file, expected, tmp_path):
    rng = np.random.default_rng(0)
    for number in range(10):
        runs = [rng.normal(0, 9) + rng.normal(0, 0.1, 50).cumsum() for _ in range(runs_in_a_file)]
        frame = pd.DataFrame({"x": np.concatenate(runs), "reward": 1.0})
        frame.to_csv(tmp_path / f"{number}.csv", index=False)
    assert codes(tdformer.load(tmp_path, ends="truncated")) == expected
