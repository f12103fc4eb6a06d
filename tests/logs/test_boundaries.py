"""Where episodes end when cells are empty, and notes that add up over the pieces of a log."""

import numpy as np
import pandas as pd
import pytest

import tdformer
from tdformer.logs.notes import Note, joined
from tests.helpers.checks import codes
from tests.helpers.tuned import Tuned, in_pieces_of


@pytest.mark.parametrize(
    ("column", "empty", "transitions"), [("state", [6], 44), ("reward", range(0, 60, 5), 48)]
)
def test_the_edges_of_files_do_not_hide_the_end_flags(column, empty, transitions, tmp_path):
    table = pd.DataFrame({"state": np.arange(60.0), "reward": 1.0, "done": np.arange(60) % 5 == 4})
    table.loc[empty, column] = np.nan
    for i, rows in enumerate(np.split(np.arange(60), [22, 43])):
        table.iloc[rows].to_parquet(tmp_path / f"{i}.parquet", index=False)
    assert len(tdformer.load(tmp_path, reward_on="arriving", skip_incomplete=True)) == transitions


def test_an_empty_reward_after_the_only_inner_flag_is_no_final_row():
    log = {"state": np.arange(8.0), "reward": np.ones(8), "done": np.arange(8) % 4 == 3}
    log["reward"][4] = np.nan
    assert tdformer.load(log, skip_incomplete=True).observations[:, 0].tolist() == [0, 1, 2, 3]


def test_notes_add_their_counts_and_keep_the_first_example():
    first = Note("skipped_episodes", rows=990, episodes=9, example="row 12,345")
    second = Note("skipped_episodes", rows=20, episodes=2, example="row 99,999")
    (both,) = joined([first, second])
    assert str(both).startswith("11 episodes (1,010 rows)")
    assert "row 12,345" in str(both)


def test_a_warning_counts_the_whole_log_however_it_is_cut(tmp_path):
    rows = np.arange(6000)
    table = pd.DataFrame({"episode": rows // 6, "step": rows % 6, "state": rows % 6, "reward": 1.0})
    table["terminated"] = (rows % 6 == 5) | (rows % 60 == 2)
    table.to_parquet(path := tmp_path / "log.parquet")
    whole, pieces = (x.evaluate(path, 0.9) for x in (Tuned(), Tuned(sizes=in_pieces_of(1024))))
    assert pieces.warnings == whole.warnings
    assert (codes(whole)[0], "100 " in whole.warnings[0].message) == ("early_end_flags", True)
