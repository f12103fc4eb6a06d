"""Resets that leak into a log are read rightly, or else warned of. Sound logs are left alone."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import tdformer
from tests.helpers.walks import GAMMA, STREAMED, assert_read_as, mean_return, vectors, walks

pytestmark = pytest.mark.usefixtures("least_work")

FLAGS, NEXT = ["terminated", "truncated"], ["next_obs_0", "next_obs_1"]
BARE = ["obs_0", "obs_1", "action", "reward", *FLAGS]


@pytest.fixture(params=["csv", "parquet"])
def written(request, tmp_path):
    def write(table):
        path = tmp_path / f"log.{request.param}"
        (table.to_csv if request.param == "csv" else table.to_parquet)(path, index=False)
        return path

    return write


def until_first_end(table):
    return table[table.groupby("episode").terminated.cumsum() <= table.terminated]


@pytest.mark.parametrize("more", [[], NEXT, ["episode"]])
def test_terminals_that_linger_until_a_time_out_end_the_episode_at_the_first(written, more):
    table = walks(limit=20, goal=np.inf)
    table["terminated"] = table.next_obs_0 > 1.2
    log = assert_read_as(until_first_end(table), written(table[BARE + more]))
    assert any("ended at its first" in note for note in log.assumptions)


def test_terminals_that_linger_for_a_few_rows_are_told_by_the_resets(written):
    table = walks(goal=1.3)
    table["terminated"] = table.next_obs_0 > 1
    assert_read_as(until_first_end(table), written(table[BARE]))


def test_an_outcome_that_is_flagged_on_every_row_is_no_lingering_end():
    table = walks(limit=11)
    flagged = table.assign(terminated=table.groupby("episode").terminated.transform("max"))
    assert_read_as(table, flagged, warnings=["early_end_flags"])


def test_many_episodes_of_one_step_are_no_lingering_ends(written):
    long, short = walks(), walks(episodes=200, goal=0, seed=1)
    table = pd.concat(
        [long.assign(episode=long.episode * 4), short.assign(episode=short.episode + 0.5)]
    )
    table = table.sort_values(["episode", "step"])
    assert_read_as(table, written(table[BARE]))


def test_padding_by_the_last_row_is_left_out(written):
    table = walks(limit=12)
    spare = (14 - table.step) * (table.terminated | table.truncated)
    assert_read_as(table, written(table.loc[table.index.repeat(1 + spare), BARE + NEXT]))


@pytest.mark.parametrize("spare_rows", [0, 4])
def test_like_episodes_of_one_step_are_no_padding_if_each_has_its_own_id(written, spare_rows):
    long_one = [(0, 0.0, False), (1, 0.0, False), (2, 1.0, True)]
    episodes = ([long_one] + 8 * [long_one[-1:]]) * 20
    rows = [(episode, *row) for episode, own in enumerate(episodes) for row in own]
    table = pd.DataFrame(rows, columns=["episode", "state", "reward", "terminated"])
    is_padded = table.terminated & (table.episode % 9 == 0)
    log = tdformer.load(written(table.loc[table.index.repeat(1 + spare_rows * is_padded)]))
    assert log.rewards.tolist() == table.reward.tolist()
    assert log.terminated.tolist() == table.terminated.tolist()


@pytest.mark.parametrize("more", [[], NEXT])
def test_idle_rows_from_a_final_state_to_the_next_start_are_left_out(written, more):
    table = walks(limit=12)
    idle = table[table.terminated | table.truncated][:-1].assign(reward=0.0, step=99)
    idle[["obs_0", "obs_1"]], idle[FLAGS] = idle[NEXT], False
    idle[NEXT] = vectors(table[table.step == 0][1:])
    both = pd.concat([table, idle]).sort_values(["episode", "step"])
    assert_read_as(table, written(both[BARE + more]))


@pytest.mark.parametrize("task", ["CartPole-v1", "FrozenLake-v1", "Pendulum-v1"])
def test_a_gymnasium_vector_loop_gives_the_episodes_that_it_counts(task):
    env = gym.wrappers.vector.RecordEpisodeStatistics(gym.make_vec(task, 1, "sync"))
    env.action_space.seed(0)
    (state, _), rows, lengths = env.reset(seed=0), [], []
    while len(lengths) < 12:
        after, reward, terminated, truncated, info = env.step(env.action_space.sample())
        rows.append((state[0], reward[0], after[0], terminated[0], truncated[0]))
        state, lengths = after, lengths + list(info.get("episode", {}).get("l", []))
    names = ("obs", "reward", "next_obs", *FLAGS)
    log = tdformer.load(dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True)))
    assert np.diff(np.flatnonzero(log.terminated | log.truncated), prepend=-1).tolist() == lengths


def test_a_next_state_that_is_already_the_next_start_is_not_used(written):
    table = walks(limit=8, goal=np.inf)
    leaked = table.copy()
    leaked[NEXT] = np.roll(vectors(table), -1, axis=0)
    log = assert_read_as(table, written(leaked[BARE + NEXT]))
    assert np.isnan(log.next_observations[log.truncated]).all()


def test_a_run_that_is_only_chopped_up_keeps_its_next_states():
    table = walks(episodes=1, limit=600, goal=np.inf)
    table["truncated"] = table.step % 50 == 49
    assert tdformer.load(table[BARE + NEXT]).transitions == 600


def drifting():
    table = walks(episodes=30, limit=20, goal=np.inf)
    return table, table.assign(truncated=np.arange(len(table)) % 21 == 20)


@pytest.mark.parametrize("has_flags", [True, False])
def test_resets_that_no_flag_marks_are_warned_of_with_advice_that_settles_it(written, has_flags):
    table, late = drifting()
    path = written(late[BARE].assign(truncated=late.truncated & has_flags))
    for result in (tdformer.evaluate(path, GAMMA), STREAMED.evaluate(path, GAMMA)):
        (message,) = (x.message for x in result.warnings if x.code == "misplaced_ends")
        assert "time_limit=20" in message
    assert_read_as(table, path, time_limit=20)


def test_next_states_show_where_flags_are_out_of_step(written):
    table, late = drifting()
    assert_read_as(table, written(late[BARE + NEXT]))


def test_flags_on_first_rows_are_warned_of_with_advice_that_settles_it():
    table = walks()
    late = table[BARE[:4]].assign(done=(table.step == 0) & (table.episode > 0))
    (warning,) = tdformer.load(late).warnings
    assert warning.code == "misplaced_ends"
    assert "episode_starts" in warning.message
    renamed = late.rename(columns={"done": "episode_starts"})
    result = tdformer.evaluate(tdformer.scan(renamed, ends="terminated"), GAMMA)
    assert result.logged_return == pytest.approx(mean_return(table))


def test_a_clock_in_the_state_is_no_reset():
    table = walks(episodes=1, limit=1000, goal=np.inf)[BARE]
    assert not tdformer.load(table.assign(obs_0=np.arange(1000) % 24 / 24)).warnings
