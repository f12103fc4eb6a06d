"""A run is split at gaps in its clock and where its logger hung, and nowhere else."""

import numpy as np
import pandas as pd
import pytest

import tdformer
from tdformer.logs.streaming.opening import read_whole
from tests.logs.historian import assert_streams_alike, kinds, loop


def hung(table, *stretches):
    table = table.copy()
    for first, stop in stretches:
        table.loc[first : stop - 1, ["x", "action", "cost"]] = table.loc[
            first, ["x", "action", "cost"]
        ].to_numpy(float)
    return table


def assert_only_true_steps(log, sound):
    """Each transition is one that the process made, with its own action and cost."""
    true = set(zip(sound.x, sound.action, sound.cost, sound.x[1:], strict=False))
    known = ~np.isnan(log.next_observations[:, 0])
    steps = np.column_stack([log.observations, log.actions, log.rewards, log.next_observations])
    assert set(map(tuple, steps[known])) <= true
    assert not log.terminated.any()


CLOCKS = {
    "dates": lambda t: t,
    "iso": lambda t: t.assign(timestamp=t.timestamp.astype(str)),
    "us": lambda t: t.assign(timestamp=t.timestamp.dt.strftime("%m/%d/%Y %H:%M:%S")),
    "time of day": lambda t: t.assign(timestamp=t.timestamp.dt.strftime("%H:%M:%S")),
    "any name": lambda t: t.rename(columns={"timestamp": "Zeit"}),
    "seconds": lambda t: t.drop(columns="timestamp").assign(**{"Time (sec)": 10.0 * t.index}),
    "step": lambda t: t.drop(columns="timestamp").assign(step=t.index),
}


@pytest.mark.parametrize("clock", CLOCKS)
def test_a_run_is_split_at_each_gap(clock):
    sound = loop(start="2024-01-08 23:00")
    log = tdformer.load(CLOCKS[clock](sound.drop([100, *range(300, 340)])))
    assert (log.episodes, log.transitions, log.state_names) == (3, 556, ("x",))
    assert "gaps" in kinds(log)
    assert not log.warnings
    assert read_whole(log, 1).is_split
    assert_only_true_steps(log, sound)


def test_recordings_whose_clock_starts_again_are_episodes():
    table = loop().drop(columns="timestamp")
    assert tdformer.load(table.assign(time=table.index % 200 * 3.0)).episodes == 3
    assert tdformer.load(table.assign(time=table.index / 4 % 24)).episodes == 1


def local_times(start):
    times = pd.date_range(start, periods=600, freq="15min", tz="Europe/Berlin")
    return times.tz_localize(None)


UNBROKEN = {
    "jitter": lambda rng: np.arange(600) + rng.uniform(-0.4, 0.4, 600),
    "a late stamp": lambda rng: np.arange(600) + 0.9 * (np.arange(600) == 50),
    "arrivals": lambda rng: rng.exponential(size=600).cumsum(),
    "uneven": lambda rng: rng.lognormal(0, 0.4, 600).cumsum(),
    "working days": lambda rng: pd.bdate_range("2020-01-01", periods=600),
    "months": lambda rng: pd.date_range("1970-01-01", periods=600, freq="MS"),
    "spring": lambda rng: local_times("2024-03-29"),
    "autumn": lambda rng: local_times("2024-10-25").astype(str),
}


@pytest.mark.parametrize("clock", UNBROKEN)
@pytest.mark.parametrize("step", [None, "timestamp"])
def test_an_uneven_clock_splits_nothing(clock, step):
    table = loop().assign(timestamp=UNBROKEN[clock](np.random.default_rng(0)))
    log = tdformer.load(table, step=step)
    assert log.episodes == 1
    np.testing.assert_array_equal(log.observations[:, 0], table.x)
    assert not read_whole(log, 1).is_split


def test_an_hour_that_is_missing_on_another_night_is_a_gap():
    table = loop().assign(timestamp=local_times("2024-06-28")).drop(range(200, 204))
    assert tdformer.load(table).episodes == 2


def test_steps_with_durations_are_not_split():
    assert tdformer.load(loop().drop(range(50, 90)).assign(d=1), duration="d").episodes == 1


def test_many_episodes_are_split_only_at_long_gaps():
    table = loop().assign(episode=np.arange(600) // 50).drop([20, *range(110, 130)])
    log = tdformer.load(table, ends="truncated")
    assert log.episodes == 13
    assert np.flatnonzero(log._resumes).tolist() == [109]
    assert not read_whole(log, 1).is_split


def test_the_newest_row_may_come_first():
    table = loop()
    np.testing.assert_array_equal(tdformer.load(table[::-1]).observations[:, 0], table.x)


@pytest.mark.parametrize("decimals", [4, 2])
def test_a_hang_is_no_step_and_nor_is_the_jump_out_of_it(decimals):
    sound = loop().round({"x": decimals})
    log = tdformer.load(hung(sound, (100, 110), (300, 380), (590, 600)))
    assert (len(log), log.episodes) == (600 - 9 - 79 - 9, 3)
    assert_only_true_steps(log, sound)


def test_the_hour_of_the_day_may_run_on_through_a_hang():
    table = hung(loop(), (100, 110)).assign(hour=np.arange(600) / 4 % 24)
    log = tdformer.load(table, state=["x", "hour"])
    assert (len(log), log.episodes) == (591, 2)


def simulated(advance, actions, x=0.3):
    states = [x]
    for action in actions[:-1]:
        states.append(advance(states[-1], action))
    return {"x": np.array(states), "action": actions, "reward": -np.abs(states)}


def held(rng, steps):
    return rng.uniform(-1, 1, 2000 // steps).repeat(steps)


AT_REST = {
    "quantised": lambda rng: simulated(lambda x, u: round(0.7 * x + 3 * u, 1), held(rng, 40)),
    "settled": lambda rng: simulated(lambda x, u: round(0.1 * x + u, 4), held(rng, 40)),
    "integrator": lambda rng: simulated(
        lambda x, u: x + u, held(rng, 10) * (np.arange(2000) % 20 < 10)
    ),
    "at a limit": lambda rng: simulated(
        lambda x, u: max(x + rng.normal() - 0.5, 0.0), np.zeros(2000)
    ),
    "lazy": lambda rng: simulated(
        lambda x, u: x if rng.random() < 0.5 else rng.normal(), np.zeros(2000)
    ),
    "discrete": lambda rng: simulated(
        lambda x, u: x if rng.random() < 0.9 else rng.integers(500), np.zeros(2000), x=0
    ),
    "absorbed": lambda rng: {
        "x": np.r_[rng.normal(size=100), np.full(50, 0.123)],
        "reward": np.zeros(150),
    },
}


@pytest.mark.parametrize("process", AT_REST)
def test_a_process_that_repeats_a_row_has_no_hang(process):
    table = AT_REST[process](np.random.default_rng(1))
    log = tdformer.load(table)
    assert (len(log), log.episodes) == (len(table["x"]), 1)


@pytest.mark.parametrize("options", [{}, {"observed": "after"}, {"reward_on": "arriving"}])
def test_no_step_takes_its_cost_or_action_from_beyond_a_break(options):
    sound = loop()
    late = {"observed": ["action", "cost"], "reward_on": ["cost"]}.get(next(iter(options), ""), [])
    table = sound.assign(**{name: sound[name].shift(fill_value=0) for name in late})
    log = tdformer.load(hung(table, (300, 320)).drop(range(100, 110)), **options)
    assert (log.episodes, log.transitions) == (3, 599 - 11 - 20)
    assert_only_true_steps(log, sound)
    own_cost = dict(zip(sound.x, sound.cost, strict=True))
    assert log.rewards.tolist() == [own_cost[x] for x in log.observations[:, 0]]


@pytest.mark.parametrize("options", [{}, {"observed": "after"}, {"cost": "abs(x) + action"}])
@pytest.mark.parametrize("runs", [1, 3])
def test_a_streamed_log_is_split_as_a_loaded_one(tmp_path, options, runs):
    table = hung(loop(6000), (60, 70), (126, 131), (250, 257), (2500, 4900), (5990, 6000))
    table = table.drop([191, *range(5100, 5120)])
    if runs > 1:
        table["episode"] = np.searchsorted([2300, 5500], table.index)
        options = options | {"ends": "truncated"}
    log, found = assert_streams_alike(table, tmp_path, **options)
    assert log.episodes == 6 + runs
    assert found.is_split
