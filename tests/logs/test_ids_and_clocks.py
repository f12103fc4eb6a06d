"""Ids and labels are text, and a clock orders rows only as far as it can."""

import json
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

import tdformer
from tests.helpers.walks import assert_read_as, walks

pytestmark = pytest.mark.usefixtures("least_work")

TABLE = walks()
ROWS = TABLE[["episode", "obs_0", "obs_1", "reward"]]
ENDS = {"ends": "terminated"}
LONG = 89014103211118510000


@pytest.mark.parametrize(
    "spell", ["1.{}".format, lambda i: LONG + i, lambda i: "0" * (i // 9) + str(i % 9)]
)
def test_ids_in_a_csv_are_never_merged_as_floats(tmp_path, spell):
    ROWS.assign(episode=ROWS.episode.map(spell)).to_csv(tmp_path / "log.csv", index=False)
    assert_read_as(TABLE, tmp_path / "log.csv", **ENDS)


def test_long_ids_in_json_and_in_frames_are_not_merged(tmp_path):
    rows = ROWS.assign(episode=[LONG + i for i in ROWS.episode])
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows.to_dict("records"))))
    assert_read_as(TABLE, tmp_path / "log.jsonl", **ENDS)
    assert_read_as(TABLE, rows, **ENDS)
    assert_read_as(TABLE, ROWS.assign(episode=[uuid.UUID(int=i) for i in ROWS.episode]), **ENDS)


@pytest.mark.parametrize(
    "kind", [pa.binary(), pa.binary(16), pa.uuid(), pa.decimal128(38)], ids=str
)
def test_binary_and_decimal_ids(tmp_path, kind):
    ids = [uuid.uuid5(uuid.NAMESPACE_OID, str(i)).bytes for i in ROWS.episode]
    ids = [Decimal(LONG + i) for i in ROWS.episode] if pa.types.is_decimal(kind) else ids
    table = pa.table(ROWS).set_column(0, "episode", pa.array(ids, kind))
    pyarrow.parquet.write_table(table, tmp_path / "log.parquet")
    assert_read_as(TABLE, tmp_path / "log.parquet", **ENDS)


def test_labels_that_are_equal_as_floats_stay_apart_and_numbers_stay_numbers(tmp_path):
    sections, doses = ["1.1", "1.10", "2.3"], ["0.5", "0.50", "1.0"]
    table = ROWS.assign(
        obs_0=np.take(sections, TABLE.step % 3), obs_1=np.take(doses, TABLE.step % 3)
    )
    table.to_csv(tmp_path / "log.csv", index=False)
    states = tdformer.load(tmp_path / "log.csv", **ENDS).observations
    assert states[:3].tolist() == [[0, 0.5], [1, 0.5], [2, 1]]


def test_an_episode_is_a_key_of_several_columns_and_given_ends_beat_a_found_flag(tmp_path, run):
    table = ROWS.drop(columns="episode").assign(game=ROWS.episode // 7, drive=ROWS.episode % 7)
    table.assign(timeout=TABLE.step == 2).to_csv(tmp_path / "log.csv", index=False)
    assert_read_as(TABLE, tmp_path / "log.csv", episode=["game", "drive"], **ENDS)
    printed = run("inspect", "log.csv", "--episode=game,drive", "--ends=terminated", "--json")
    assert json.loads(printed.out)["episodes"] == 60


def timed(unit, start="2024-01-01 21:00"):
    return pd.Timestamp(start) + pd.to_timedelta(TABLE.step, unit)


@pytest.mark.parametrize("named", [{}, {"step": "time"}])
def test_times_past_midnight_shuffle_no_rows(tmp_path, named):
    ROWS.assign(time=timed("h").dt.time).to_csv(tmp_path / "log.csv", index=False)
    assert_read_as(TABLE, tmp_path / "log.csv", streams=not named, **named, **ENDS)


@pytest.mark.parametrize("flaw", ["tie", "blank"])
def test_newest_first_is_reversed_despite_a_flaw(tmp_path, flaw):
    dates = timed("D").dt.date
    dates[2] = dates[1] if flaw == "tie" else None
    ROWS.assign(date=dates)[::-1].to_csv(tmp_path / "log.csv", index=False)
    assert_read_as(TABLE, tmp_path / "log.csv", **ENDS)


def test_a_clock_that_cannot_order_the_rows_is_warned_of():
    wrapping = ROWS.assign(time=(21 + TABLE.step) % 24)
    assert_read_as(TABLE, wrapping, warnings=["unordered_clock"], **ENDS)
    tied = ROWS.assign(date=timed("D").where(TABLE.step != 3, timed("D")[2]))
    (warning,) = tdformer.load(tied.sample(frac=1, random_state=0), **ENDS).warnings
    assert warning.code == "unordered_clock"


def test_end_flags_show_that_a_clock_counts_down():
    assert_read_as(TABLE, ROWS.assign(time=900 - 30 * TABLE.step, terminated=TABLE.terminated))


@pytest.mark.parametrize("ending", ["csv", "parquet", "jsonl"])
@pytest.mark.parametrize("named", [{}, {"step": "timestamp"}])
def test_nanoseconds_keep_their_digits(tmp_path, ending, named):
    table, path = (
        ROWS.assign(timestamp=timed("ns")).sample(frac=1, random_state=0),
        tmp_path / f"a.{ending}",
    )
    if ending == "jsonl":
        table.to_json(path, orient="records", lines=True, date_format="iso", date_unit="ns")
    else:
        (table.to_csv if ending == "csv" else table.to_parquet)(path, index=False)
    assert_read_as(TABLE, path, streams=ending == "jsonl", **named, **ENDS)
