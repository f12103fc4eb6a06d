"""Click logs, blank cells, uneven visits, guessed states, and the JSON that such tables come in."""

import json

import numpy as np
import pandas as pd
import pytest

import tdformer
from tests.helpers.tuned import MODEST_WORK
from tests.helpers.walks import GAMMA, STREAMED, assert_read_as, walks

pytestmark = pytest.mark.usefixtures("modest_work")

TABLE = walks()
ROWS = TABLE[["episode", "obs_0", "obs_1", "reward", "terminated"]]


def clicks():
    rng = np.random.default_rng(0)
    slot, item = rng.integers(3, size=(2, 3000))
    return pd.DataFrame(
        {"slot": slot, "action": item, "reward": rng.random(3000) < 0.1 + 0.4 * (item == slot)}
    )


def test_each_row_of_a_click_log_is_an_episode(tmp_path):
    (table := clicks()).to_csv(tmp_path / "log.csv")
    log = tdformer.scan(tmp_path / "log.csv", one_step=True)
    for evaluate in (tdformer.evaluate, STREAMED.evaluate):
        result = evaluate(log, GAMMA)
        assert (result.episodes, result.value) == (3000, pytest.approx(table.reward.mean()))
        low, high = evaluate(log, GAMMA, policy=lambda o: o[:, 0]).interval
        assert 0.44 < low < 0.5 < high < 0.56


def test_a_table_with_no_sign_of_episodes_suggests_one_step():
    (warning,) = tdformer.load(clicks()).warnings
    assert (warning.code, "one_step=" in warning.message) == ("unrelated_rows", True)
    assert not tdformer.load(clicks(), ends="truncated").warnings
    with pytest.raises(tdformer.InputError, match="no use for episode"):
        tdformer.load(ROWS, one_step=True, episode="episode")


def test_a_word_in_place_of_a_reading_gets_a_remedy_that_suits_one_run(tmp_path):
    readings = [f"{x:.2f}" for x in np.linspace(50, 60, 40)]
    path = tmp_path / "export.csv"

    def write(third):
        cells = [*readings[:2], third, *readings[3:]]
        path.write_text("temp,reward\n" + "".join(f"{x},1\n" for x in cells), encoding="utf-8")

    write("Bad Input")
    with pytest.raises(tdformer.InputError, match=r"row 3 .* empty the cell and give missing="):
        tdformer.load(path, state="temp")
    write("")
    log = tdformer.load(path, state="temp", missing="carry")
    assert log.observations[2].tolist() == [float(readings[1]), 1]


def with_blanks():
    table = ROWS.assign(obs_2=np.where(TABLE.obs_0 > 0.5, "late", "early"))
    blank = np.random.default_rng(1).random((len(table), 2)) < 0.15
    return table.assign(obs_1=table.obs_1.mask(blank[:, 0]), obs_2=table.obs_2.mask(blank[:, 1]))


def test_an_empty_cell_takes_the_episodes_last_known_value_and_is_flagged():
    table = with_blanks()
    with pytest.raises(tdformer.InputError, match="missing='carry'"):
        tdformer.load(table)
    log, filled = tdformer.load(table, missing="carry"), table.groupby("episode").ffill()
    assert log.state_names[3:] == ("obs_0 missing", "obs_1 missing", "obs_2 missing")
    assert log.observations[:, 1] == pytest.approx(filled.obs_1.fillna(table.obs_1.median()))
    assert (log.observations[:, 2] == (filled.obs_2 == "late"))[filled.obs_2.notna()].all()
    assert (log.observations[:, 3:] == table[["obs_0", "obs_1", "obs_2"]].isna().to_numpy()).all()


def test_a_log_with_carried_cells_streams_predicts_is_stored_and_takes_updates(tmp_path):
    (table := with_blanks()).to_csv(tmp_path / "log.csv", index=False)
    log, complete = (
        tdformer.scan(tmp_path / "log.csv", missing="carry"),
        tdformer.evaluate(ROWS, GAMMA),
    )
    for result in (STREAMED.evaluate(log, GAMMA), tdformer.evaluate(log, GAMMA)):
        assert (result.status, result.value) == ("ok", pytest.approx(complete.value, rel=0.01))
    result.save(tmp_path / "result")
    stored = tdformer.load_result(tmp_path / "result")
    assert np.corrcoef(stored.predict(table), complete.predict(ROWS))[0, 1] > 0.95
    assert stored.update(table.assign(reward=table.reward + 1e-3)).episodes == 120


def visits(continuous, episodes=400):
    """Action 1 brings the next visit after 30 days, and action 0 after 2. Each pays about 1."""
    rng = np.random.default_rng(0)
    action = rng.integers(2, size=(episodes, 6))
    days, state = (
        np.where(action, 30, 2),
        rng.normal(size=action.shape) if continuous else 0 * action,
    )
    paid = rng.normal(1, 0.01, action.size)
    date = pd.Timestamp("2024-01-01") + pd.to_timedelta((days.cumsum(1) - days).ravel(), "D")
    columns = {"episode": np.arange(episodes).repeat(6), "state": state.ravel(), "date": date}
    return pd.DataFrame(
        columns | {"action": action.ravel(), "days": days.ravel(), "reward": paid, "pscore": 0.5}
    )


@pytest.mark.parametrize("continuous", [False, True])
def test_the_discount_is_per_unit_of_duration(tmp_path, continuous):
    (table := visits(continuous)).to_parquet(tmp_path / "log.parquet")
    log = tdformer.scan(tmp_path / "log.parquet", duration="days", ends="truncated")
    for evaluate in (tdformer.evaluate, STREAMED.but(**MODEST_WORK).evaluate):
        result = evaluate(log, 0.98)
        assert result.value == pytest.approx(1 / (1 - (0.98**table.days).mean()), rel=0.01)
        assert 0.2 < result.interval[1] - result.interval[0] < 0.4
    for estimator in ("auto", "importance"):
        result = tdformer.evaluate(log, 0.98, policy=lambda o: [1] * len(o), estimator=estimator)
        assert result.value == pytest.approx(1 / (1 - 0.98**30), rel=0.02)
    within = tdformer.evaluate(log, 0.98, horizon=2).value
    assert within == pytest.approx(1 + (0.98**2 + 0.98**30) / 2, abs=0.03)


def test_uneven_dates_point_to_duration_and_a_tiny_unit_is_refused():
    table = visits(False, 20)
    assert any("duration=" in x for x in tdformer.load(table).assumptions)
    assert not any("duration=" in x for x in tdformer.load(table, duration="days").assumptions)
    in_seconds = tdformer.scan(table.assign(days=table.days * 86400), duration="days")
    with pytest.raises(tdformer.InputError, match="larger unit"):
        tdformer.evaluate(in_seconds, 0.98)


def test_a_guessed_state_leaves_out_ids_and_propensities_and_names_the_text():
    table = walks(120).rename(columns={"obs_0": "marker", "obs_1": "weight"})
    table = table[["episode", "marker", "weight", "reward", "terminated"]]
    table = table.assign(patient=table.episode // 2, chart=table.episode * 31, propensity=0.5)
    table["version"] = [f"1.0.{i % 9}.0" for i in range(len(table))]
    log = tdformer.load(table.assign(diabetes=np.where(table.episode % 3, "yes", "no")))
    assert log.state_names == ("marker", "weight")
    assert "text columns 'version', 'diabetes'" in log.assumptions[1]
    assert "state=" in log.assumptions[1]
    assert "'patient', 'chart'" in log.assumptions[2]


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "lists", "episodes"])
def test_json_by_columns_or_by_episodes(tmp_path, orient):
    if orient == "lists":
        text = json.dumps(ROWS.to_dict("list"))
    elif orient == "episodes":
        each = (
            x.to_dict("list") | {"episode": i, "terminated": True}
            for i, x in ROWS.groupby("episode")
        )
        text = "\n".join(map(json.dumps, each))
    else:
        text = ROWS.to_json(orient=orient)
    (tmp_path / "log.json").write_text(text)
    assert_read_as(TABLE, tmp_path / "log.json")


def test_an_end_flag_that_is_only_written_where_it_is_true(tmp_path):
    rows = ({k: x for k, x in row.items() if x is not False} for row in ROWS.to_dict("records"))
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert_read_as(TABLE, tmp_path / "log.jsonl", skip_incomplete=True)


def test_rewards_written_as_money():
    table = {"state": [0, 1, 2, 3, 4], "done": [0, 0, 0, 0, 1]}
    paid = ["$20.88", "-$5", "$1,234.50", "($3.00)", "$-0.5"]
    assert tdformer.load(table | {"reward": paid}).rewards.tolist() == [20.88, -5, 1234.5, -3, -0.5]
    assert tdformer.load(table | {"reward": ["20,88 €"] * 5}).rewards[0] == 20.88
    with pytest.raises(tdformer.InputError, match="Convert them to one"):
        tdformer.load(table | {"reward": [*paid[:4], "€2"]})


def test_final_rows_with_no_action_leave_the_actions_discrete(tmp_path):
    table = TABLE[["episode", "obs_0", "action", "reward"]].astype({"action": float})
    table.loc[TABLE.terminated, ["action", "reward"]] = np.nan
    table.to_csv(tmp_path / "log.csv", index=False)
    assert tdformer.load(tmp_path / "log.csv").action_labels == (0, 1)
