import h5py
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch

import tdformer
from tdformer import InputError
from tests.helpers.checks import codes

FRAME = pd.DataFrame(
    {
        "episode": ["a", "a", "a", "b", "b"],
        "step": [0, 1, 2, 0, 1],
        "x": [0.5, 1.5, 2.5, 3.5, 4.5],
        "y": [-1.25, 0.0, 1.0, 2.0, 3.0],
        "action": [0, 1, 1, 0, 2],
        "reward": [1.0, 0.0, 2.5, -1.0, 4.0],
        "terminated": [False, False, True, False, False],
        "truncated": [False, False, False, False, True],
    }
)
ARRAYS = {
    "observations": FRAME[["x", "y"]].to_numpy(),
    "actions": FRAME.action.to_numpy(),
    "rewards": FRAME[["reward"]].to_numpy(),
    "terminals": FRAME[["terminated"]].to_numpy(float),
    "timeouts": FRAME.truncated.to_numpy(),
}


def assert_is_the_log(log):
    assert log.observations.tolist() == [[0.5, -1.25], [1.5, 0], [2.5, 1], [3.5, 2], [4.5, 3]]
    np.testing.assert_array_equal(log.next_observations[:, 0], [1.5, 2.5, np.nan, 4.5, np.nan])
    assert log.rewards.tolist() == [1, 0, 2.5, -1, 4]
    assert log.terminated.tolist() == [0, 0, 1, 0, 0]
    assert log.truncated.tolist() == [0, 0, 0, 0, 1]
    assert (log.actions.tolist(), log.action_labels) == ([0, 1, 1, 0, 2], (0, 1, 2))
    assert (log.episodes, log.transitions, log.warnings) == (2, 4, ())


def write_hdf5(path):
    with h5py.File(path, "w") as file:
        file.update(ARRAYS | {"infos/goal": np.zeros(3), "metadata/algorithm": "sac"})


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("log.csv", FRAME.to_csv),
        ("log.CSV", lambda p: FRAME.to_csv(p, sep=";", decimal=",", encoding="utf-8-sig")),
        ("log.tsv", lambda p: FRAME.to_csv(p, sep="\t", encoding="utf-16", lineterminator="\r\n")),
        ("log.csv", lambda p: p.write_text(FRAME.to_csv() + "  \n,,,,,,,,\n")),
        ("log.parquet", FRAME.to_parquet),
        ("log.parquet", pl.DataFrame(ARRAYS | {"rewards": FRAME.reward}).write_parquet),
        ("log.npz", lambda p: np.savez(p, **ARRAYS, infos=np.array([{}] * 5))),
        ("log.hdf5", write_hdf5),
    ],
)
def test_files_that_other_libraries_wrote(tmp_path, name, write):
    write(tmp_path / name)
    assert_is_the_log(tdformer.load(tmp_path / name))


@pytest.mark.parametrize(
    "source",
    [
        FRAME,
        FRAME.iloc[[3, 1, 4, 0, 2]],
        FRAME.set_index(["episode", "step"]),
        FRAME.rename(columns=str.upper),
        FRAME.astype({"episode": "category", "x": "Float64", "terminated": str}),
        FRAME.drop(columns=["x", "y"]).assign(
            obs=list(ARRAYS["observations"]), info=[{}, 1] * 2 + [0]
        ),
        FRAME.drop(columns="terminated").assign(done=FRAME.terminated | FRAME.truncated),
        FRAME.drop(columns=["episode", "truncated"]),
        pl.from_pandas(FRAME).with_columns(pl.col("episode").cast(pl.Categorical)),
        ARRAYS,
        {name: torch.tensor(array) for name, array in ARRAYS.items()},
        {name: array.tolist() for name, array in ARRAYS.items()},
        ARRAYS | {"observations": {"x": FRAME.x, "y": FRAME.y}},
    ],
)
def test_frames_and_arrays(source):
    assert_is_the_log(tdformer.load(source))


def test_columns_can_be_named():
    frame = FRAME.set_axis(list("abcdefgh"), axis=1)
    names = {"episode": "a", "step": "b", "action": "e", "reward": "f"}
    assert_is_the_log(
        tdformer.load(frame, state=["c", "d"], terminated="g", truncated="h", **names)
    )


def test_a_guessed_state_is_stated():
    log = tdformer.load(FRAME.assign(outcome="won", timestamp=range(5)))
    assert log.state_names == ("x", "y")
    assert "'x', 'y'" in log.assumptions[0]
    assert "text columns 'outcome'" in log.assumptions[1]
    assert "'timestamp'" in log.assumptions[2]


def test_the_step_may_be_part_of_the_state():
    log = tdformer.load(FRAME.iloc[::-1], state=["step", "x"])
    assert log.observations[:, 0].tolist() == [0, 1, 2, 0, 1]


def test_actions_may_be_continuous_text_or_absent():
    assert tdformer.load(FRAME, action_type="continuous").actions.shape == (5, 1)
    assert tdformer.load(FRAME.assign(action=list("ababc"))).action_labels == ("a", "b", "c")
    assert tdformer.load(FRAME.drop(columns="action")).actions is None


def test_explicit_next_states_keep_cut_off_rows_and_may_be_empty_at_ends():
    frame = FRAME.assign(next_x=[1.5, 2.5, None, 4.5, 9], next_y=[0, 1, None, 3, 9])
    log = tdformer.load(frame)
    assert (log.transitions, log.next_observations[-1].tolist()) == (5, [9, 9])
    with pytest.raises(InputError, match=r"'next_x' is empty or NaN in row 1 "):
        tdformer.load(frame.assign(next_x=[1.5, None, None, 4.5, 9]))


def test_a_jump_in_next_states_marks_an_unflagged_time_limit():
    states = np.r_[0:10, 20:30] / 2
    log = tdformer.load(
        {"obs": states, "next_obs": states + 0.5, "reward": states, "done": [0] * 20}
    )
    assert np.flatnonzero(log.truncated).tolist() == [9, 19]


def test_shuffled_transitions_need_start_states():
    states = np.random.default_rng(0).integers(8, size=400)
    log = {"obs": states, "next_obs": (states + 1) % 8, "reward": states == 0, "done": [0] * 400}
    assert "unordered_rows" in codes(tdformer.evaluate(log, 0.5))
    result = tdformer.evaluate(log, 0.5, start_states=[0])
    assert (result.status, result.value) == ("ok", pytest.approx(1 / (1 - 0.5**8)))


def episodes_of(lengths):
    step = np.concatenate([np.arange(length) for length in lengths])
    return pd.DataFrame({"state": step, "reward": 1.0, "done": np.roll(step, -1) == 0})


def test_one_flag_that_piles_up_at_a_length_is_doubted_and_can_be_overridden():
    frame = episodes_of([20, 7, 20, 12, 20])
    assert codes(tdformer.load(frame)) == ["possible_time_limit"]
    both = frame.assign(terminals=frame.done, timeouts=frame.state == 19).drop(columns="done")
    assert codes(tdformer.load(both)) == ["possible_time_limit"]
    assert codes(tdformer.load(episodes_of([20, 7, 19, 12]))) == []
    for options, terminations in [
        ({"time_limit": 20}, 2),
        ({"terminated": "done"}, 5),
        ({"truncated": "done"}, 0),
        ({"ends": "truncated"}, 0),
    ]:
        log = tdformer.load(frame, **options)
        assert (log.episodes, log.terminated.sum(), log.warnings) == (5, terminations, ())


@pytest.mark.parametrize(("lengths", "terminations"), [([4, 4, 4], 0), ([4, 2, 5], 3)])
def test_without_flags_the_guess_is_a_warning(lengths, terminations):
    frame = episodes_of(lengths).drop(columns="done").assign(step=lambda f: f.state)
    log = tdformer.load(frame)
    assert (log.episodes, log.terminated.sum(), codes(log)) == (3, terminations, ["assumed_ends"])


def test_episode_terminals_outrank_doubled_terminals():
    flags = {"terminals": [0, 1, 1, 0, 0], "episode_terminals": [0, 0, 1, 0, 1]}
    log = tdformer.load({k: v for k, v in ARRAYS.items() if k != "timeouts"} | flags)
    assert (log.episodes, log.terminated.sum(), codes(log)) == (2, 1, ["early_end_flags"])


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"step": [0, 1, 5, 0, 1]}, "missing_steps"),
        ({"terminated": [0, 1, 1, 0, 0]}, "early_end_flags"),
        ({"step": [0.3, 9.0, 0.7, 2.0, 2.1], "terminated": 0}, "assumed_step"),
        ({"next_x": 0.0, "next_y": 0.0}, "broken_episodes"),
    ],
)
def test_inconsistent_episodes_mark_the_result(changes, code):
    assert code in codes(tdformer.evaluate(FRAME.assign(**changes), 0.9))


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (FRAME, {"reward": "rewad"}, r"no column 'rewad' \(did you mean 'reward'\?\).*--reward"),
        (FRAME.drop(columns="reward"), {}, "no column is called 'reward'.*--reward"),
        (FRAME.drop(columns=["x", "y"]), {}, "no column is left for the state.*--state"),
        (
            FRAME.assign(y=[0, 1, np.nan, 3, 4]),
            {},
            r"'y' is empty or NaN in row 2 \(counting from 0",
        ),
        (FRAME.assign(reward=[0, np.inf, 0, 0, 0]), {}, "'reward' is 'inf' in row 1"),
        (FRAME.assign(x=["1", "2", "oops", "4", "5"]), {}, "'x' is 'oops' in row 2"),
        (FRAME.assign(x=["15%"] * 5), {}, "'x' is '15%' in row 0"),
        (
            FRAME.assign(episode=["a", None, "a", "b", "b"]),
            {},
            "'episode' is empty or NaN in row 1",
        ),
        (
            FRAME.assign(terminated=[0, 0, 2, 0, 0]),
            {},
            "'terminated' is '2' in row 2.*true or false",
        ),
        (FRAME.assign(step=[0, 1, 1, 0, 1]), {}, "row 2 .* repeats 'step'"),
        (FRAME.assign(next_x=0.0), {}, "'y' has none.*--next-state"),
        (pd.concat([FRAME, FRAME.x], axis=1), {}, "several columns are called 'x'"),
        (FRAME.iloc[:0], {}, "the log is empty"),
        (FRAME.iloc[:1], {}, "no row has a next state"),
        (ARRAYS | {"terminals": [0, 1]}, {}, "'terminals' has 2 rows but .* has 5"),
        (ARRAYS | {"rewards": np.ones((5, 2))}, {}, "'rewards' has 2 values in each row"),
        (ARRAYS | {"observations": [[1], [1, 2]] * 2}, {}, "'observations' cannot be read"),
        (ARRAYS | {"next_observations": np.ones((5, 3))}, {}, "3 state columns.* have 2"),
        (FRAME.assign(day=[1, 1, 2, 2, 2]), {"group": "day"}, "'day' changes within an episode"),
        (FRAME.drop(columns="step").assign(day=[1, 2, 2, 2, 2]), {"group": "day"}, "'day' changes"),
        (FRAME, {"time_limit": True}, "--time-limit"),
        (FRAME, {"state": 1.5}, "no column '1.5'"),
        (FRAME, {"ends": "both"}, "--ends"),
        (FRAME, {"time_limit": 0}, "--time-limit"),
        (np.ones((5, 2)), {}, "Cannot read a ndarray"),
    ],
)
def test_bad_input_names_the_place(source, options, message):
    with pytest.raises(InputError, match=message):
        tdformer.load(source, **options)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("log.pkl", b"x", "pickle.*numpy.savez"),
        ("log.xyz", b"x", "format"),
        ("log.csv", b"", "is empty"),
        ("log.csv", b"x,reward\n", "is empty"),
        ("log.csv", b"x,reward\n1,2\n3\n", "Cannot read"),
        (
            "log.csv",
            b"x,reward\n1,2\n3,\n4,5\n",
            r"'reward' is empty or NaN in row 2 \(counting from 1",
        ),
        ("log.parquet", b"junk", "Cannot read"),
        ("log.npz", b"junk", "Cannot read"),
        ("log.h5", b"junk", "Cannot read"),
    ],
)
def test_bad_files_are_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        tdformer.load(tmp_path / name)


def test_pickled_arrays_and_links_to_other_files_are_not_opened(tmp_path):
    np.savez(tmp_path / "log.npz", **ARRAYS | {"rewards": np.ones(5, object)})
    with pytest.raises(InputError, match="'rewards' cannot be read"):
        tdformer.load(tmp_path / "log.npz")
    write_hdf5(tmp_path / "other.h5")
    with h5py.File(tmp_path / "log.h5", "w") as file:
        file["observations"] = ARRAYS["observations"]
        file["rewards"] = h5py.ExternalLink(tmp_path / "other.h5", "rewards")
    with pytest.raises(InputError, match="no column is called 'reward'"):
        tdformer.load(tmp_path / "log.h5")


def test_episodes_may_be_numbered_afresh_in_each_group():
    frame = FRAME.rename(columns={"episode": "patient"}).assign(episode=0)
    assert_is_the_log(tdformer.load(frame, group="patient"))


def test_with_only_a_truncation_flag_other_ends_are_terminations():
    log = tdformer.load(FRAME.drop(columns="terminated"))
    assert (log.terminated.tolist(), codes(log)) == ([0, 0, 1, 0, 0], ["assumed_ends"])


def test_a_final_score_on_rows_without_a_next_state_is_doubted():
    frame = episodes_of([20] * 30)
    assert codes(tdformer.load(frame.assign(reward=frame.state), ends="truncated")) == []
    scored = frame.assign(reward=10 * frame.done)
    assert codes(tdformer.load(scored, ends="truncated")) == ["unused_final_rewards"]
