"""A log that is streamed in many small pieces gives what it gives when it is read whole."""

import gzip
import re

import h5py
import numpy as np
import pandas as pd
import pytest

import tdformer
from tdformer.logs import limits
from tdformer.logs.formats import text
from tdformer.logs.streaming import opening, pieces

ARRAYS = ("observations", "rewards", "terminated", "truncated")


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(opening, "_SMALL_BYTES", 0)
    monkeypatch.setattr(pieces, "_LEAST_ROWS", 256)
    monkeypatch.setattr(pieces, "_MOST_ROWS", 256)
    monkeypatch.setattr(limits, "_BLOCK_ROWS", 150)
    monkeypatch.setattr(text, "_BLOCK", 2**14)


def table(seed=0, episodes=120, mean_length=25):
    rng = np.random.default_rng(seed)
    lengths = rng.geometric(1 / mean_length, episodes) + 1
    episode, rows = np.repeat(np.arange(episodes), lengths), lengths.sum()
    last = np.append(np.diff(episode) > 0, True)
    ends = last & (rng.random(rows) < 0.6)
    x = rng.normal(size=rows + 1).round(4)
    return pd.DataFrame(
        {
            "episode": episode,
            "step": np.concatenate([np.arange(n) for n in lengths]),
            "x": x[:-1],
            "next_x": np.where(last, 9.0, x[1:]),
            "reward": rng.normal(size=rows).round(3),
            "terminated": ends,
            "truncated": last & ~ends,
        }
    )


def streamed(source, history=1, **options):
    return opening.open_pieces(tdformer.scan(source, **options), history, 0, False)


def assert_streams_as_whole(source, **options):
    whole, found = tdformer.load(source, **options), streamed(source, **options)
    assert isinstance(found, pieces.FilePieces)
    for parts in ([found], found.split(3)):
        logs = [piece.log for part in parts for piece in part]
        assert len(logs) > 3
        for name in ARRAYS:
            joined = np.concatenate([getattr(log, name) for log in logs])
            np.testing.assert_array_equal(joined, getattr(whole, name), err_msg=name)
        after = np.concatenate([log.next_observations for log in logs])
        goes_on = ~whole.terminated
        np.testing.assert_array_equal(after[goes_on], whole.next_observations[goes_on])
    notes = found.notes([note for log in logs for note in log.assumptions])
    # A piece cannot see the jump at its own end, so that count can be a little low.
    ours, theirs = (
        sorted(re.sub(r"^In \d+ rows, first .*?, ", "", note) for note in each)
        for each in (notes, whole.assumptions)
    )
    assert ours == theirs
    assert {w.code for log in logs for w in log.warnings} == {w.code for w in whole.warnings}


LAYOUTS = {
    "everything": [],
    "no next state": ["next_x"],
    "ids only": ["next_x", "step", "terminated", "truncated"],
    "flags only": ["next_x", "step", "episode"],
    "steps only": ["next_x", "episode", "truncated"],
    "terminations and next states": ["step", "episode", "truncated"],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("ending", ["csv", "parquet"])
@pytest.mark.parametrize("files", [1, 4])
def test_every_layout_streams_as_it_loads(layout, ending, files, tmp_path):
    frame = table().drop(columns=LAYOUTS[layout])
    (tmp_path / "log").mkdir()
    for i, rows in enumerate(np.array_split(np.arange(len(frame)), files)):
        part, path = frame.iloc[rows], f"log/part-{i}.{ending}"
        if ending == "csv":
            part.to_csv(path, index=False)
        else:
            part.to_parquet(path, index=False, row_group_size=400)
    assert_streams_as_whole("log")


@pytest.mark.parametrize(
    "written",
    [
        {"sep": ";", "decimal": ","},
        {"encoding": "utf-16", "sep": "\t"},
        {"encoding": "utf-8-sig", "lineterminator": "\r\n"},
        {"index": True},
    ],
    ids=str,
)
def test_exported_tables_stream(written):
    table().to_csv("log.csv", **{"index": False} | written)
    assert_streams_as_whole("log.csv")


def test_compressed_text_with_a_title_and_empty_rows_streams():
    lines = table().to_csv(index=False).splitlines()
    lines[700:700] = ["", ",,,,,,"]
    with gzip.open("log.csv.gz", "wt") as file:
        file.write("\n".join(["Runs of May", "", *lines]))
    assert_streams_as_whole("log.csv.gz")


def test_d4rl_streams():
    frame = table()
    with h5py.File("log.hdf5", "w") as file:
        file["observations"] = frame[["x", "next_x"]].to_numpy("float32")
        file["rewards"], file["terminals"] = frame["reward"], frame["terminated"]
        file["timeouts"] = frame["truncated"]
    assert_streams_as_whole("log.hdf5")


def test_hdf5_with_a_group_for_each_episode_streams():
    with h5py.File("log.hdf5", "w") as file:
        for episode, rows in table().groupby("episode"):
            group = file.create_group(f"episode_{episode}")
            group["observations"] = np.append(rows["x"], 9.0)[:, None]
            group["rewards"], group["terminations"] = rows["reward"], rows["terminated"]
            group["truncations"] = rows["truncated"]
    assert_streams_as_whole("log.hdf5")


@pytest.mark.parametrize(
    "options",
    [{"time_limit": 30}, {"ends": "truncated"}, {"reward_on": "arriving"}, {"group": "site"}],
    ids=str,
)
def test_options_apply_to_every_piece(options):
    frame = table().drop(columns="next_x")
    frame.assign(site=frame["episode"] // 7).to_parquet("log.parquet")
    assert_streams_as_whole("log.parquet", state="x", **options)


def test_labels_that_first_occur_late_are_known_from_the_start():
    frame = table().drop(columns=["x", "next_x"])
    frame.assign(state=[f"room {e // 10}" for e in frame["episode"]]).to_csv("log.csv", index=False)
    assert_streams_as_whole("log.csv")


def test_incomplete_episodes_are_left_out_of_every_piece():
    frame = table()
    frame.loc[[5, 900, 2000], "reward"] = np.nan
    frame.to_csv("log.csv", index=False)
    assert_streams_as_whole("log.csv", skip_incomplete=True)


@pytest.mark.parametrize("ending", ["csv", "parquet"])
@pytest.mark.parametrize("cell", [np.nan, np.inf])
def test_a_bad_cell_in_a_late_piece_is_named_as_in_the_whole(ending, cell):
    frame = table()
    frame.loc[2000, "x"] = cell
    getattr(frame, f"to_{ending}")(path := f"log.{ending}", index=False)
    with pytest.raises(tdformer.InputError) as whole:
        tdformer.load(path)
    with pytest.raises(tdformer.InputError) as late:
        list(streamed(path))
    assert str(late.value).endswith(str(whole.value).removeprefix("In "))


@pytest.mark.parametrize("order", ["shuffled", "interleaved"])
def test_scattered_episodes_are_read_whole_with_a_note(order):
    frame = table()
    scattered = frame.sample(frac=1, random_state=0) if order == "shuffled" else frame
    scattered.sort_values([] if order == "shuffled" else ["step"]).to_csv("log.csv", index=False)
    found = streamed("log.csv")
    assert isinstance(found, pieces.MemoryPieces)
    assert "read into memory whole" in found.log.assumptions[-1]
    assert np.array_equal(np.sort(found.log.rewards), np.sort(frame["reward"]))


def test_a_file_that_changes_between_passes_is_refused():
    table().to_parquet("log.parquet")
    found = streamed("log.parquet")
    table(seed=1).to_parquet("log.parquet")
    with pytest.raises(tdformer.InputError, match="changed while it was being read"):
        list(found)


@pytest.mark.parametrize("path", ["states.csv", "states.parquet", "states.npy"])
def test_predicting_in_blocks_keeps_the_order_and_warns_once(path):
    frame = table().drop(columns=["x", "next_x"])
    result = tdformer.evaluate(frame.assign(state=frame["step"] % 5), 0.9)
    states = pd.DataFrame({"state": np.arange(9000) % 5})
    expected = result.predict(np.arange(5)[:, None])[states["state"]]
    states.loc[[700, 8000], "state"] = 77
    states.to_csv("states.csv", index=False)
    states.to_parquet("states.parquet")
    np.save("states.npy", states.to_numpy())
    with pytest.warns(UserWarning, match=r"2 of 9,000 states \(the first at index 700\)") as caught:
        values = result.predict(path)
    assert len(caught) == 1
    assert np.flatnonzero(values != expected).tolist() == [700, 8000]
