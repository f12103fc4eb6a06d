"""A log that is streamed in many small pieces gives what it gives when it is read whole."""

import gzip
import re

import h5py
import numpy as np
import pandas as pd
import pytest

import tdformer
from tdformer.logs.notes import as_assumptions, as_warnings, joined
from tdformer.logs.streaming import opening, pieces
from tdformer.logs.streaming.piece import Piece
from tests.helpers.tuned import in_pieces_of

SIZES = in_pieces_of(256, block_rows=150, text_bytes=2**14)


@pytest.fixture(autouse=True)
def in_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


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
    return opening.open_pieces(tdformer.scan(source, **options), history, sizes=SIZES)


def assert_streams_as_whole(source, **options):
    whole, found = tdformer.load(source, **options), streamed(source, **options)
    assert isinstance(found, pieces.FilePieces)
    for parts in ([found], found.split(3)):
        read = [piece for part in parts for piece in part]
        assert len(read) > 3
        rows, goes_on = Piece.concatenate(read), ~whole.terminated
        np.testing.assert_array_equal(rows.states, whole.observations)
        np.testing.assert_array_equal(rows.rewards, whole.rewards)
        np.testing.assert_array_equal(rows.terminated, whole.terminated)
        np.testing.assert_array_equal(rows.last, whole.terminated | whole.truncated)
        np.testing.assert_array_equal(rows.next_states[goes_on], whole.next_observations[goes_on])
    notes = joined([*found.notes, *(note for piece in read for note in piece.notes)])
    # A piece cannot see the jump at its own end, so that count can be a little low.
    ours, theirs = (
        sorted(re.sub(r"^In \d+ rows, first .*?, ", "", note) for note in each)
        for each in (as_assumptions(notes), whole.assumptions)
    )
    assert ours == theirs
    assert {w.code for w in as_warnings(notes)} == {w.code for w in whole.warnings}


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
    states = pd.DataFrame({"state": np.arange(90_000) % 5})
    expected = result.predict(np.arange(5)[:, None])[states["state"]]
    states.loc[[700, 80_000], "state"] = 77
    states.to_csv("states.csv", index=False)
    states.to_parquet("states.parquet")
    np.save("states.npy", states.to_numpy())
    with pytest.warns(
        UserWarning, match=r"2 of 90,000 states \(the first at index 700\)"
    ) as caught:
        values = result.predict(path)
    assert len(caught) == 1
    assert np.flatnonzero(values != expected).tolist() == [700, 80_000]
