"""Formulas as rewards, costs and outcomes; exogenous columns; and logs with no reward."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import tdformer
from tdformer import InputError
from tdformer.cli import app
from tdformer.cli.flags import named_outcomes
from tdformer.logs import keeping
from tdformer.logs.streaming.opening import read_whole
from tests.logs.historian import assert_streams_alike, kinds, loop

STATE = ["pv", "Set Point (°C)", "hour", "mode", "yield"]


def plant(seed=0, rows=60):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "pv": rng.normal(size=rows),
            "Set Point (°C)": rng.normal(size=rows),
            "hour": np.arange(rows) % 24,
            "mode": rng.choice(["heat", "cool", "off"], rows),
            "yield": rng.random(rows),
            "valve": rng.random(rows),
            "fuel": rng.random(rows),
        }
    )


def load(table=None, **options):
    table = plant() if table is None else table
    return tdformer.load(table, **{"state": STATE, "action": "valve"} | options)


BY_ROW = {
    "abs(Set Point (°C) - pv) + 0.1 * valve**2": lambda r: abs(r[1] - r[0]) + 0.1 * r[5] ** 2,
    "`set point (°c)` − PV*1e-1": lambda r: r[1] - r[0] / 10,
    "7 <= hour < 19": lambda r: 7 <= r[2] < 19,
    "pv > 0 and not mode == 'off' or hour == 3": lambda r: (
        (r[0] > 0 and r[3] != "off") or r[2] == 3
    ),
    "(pv > 0) - (hour > 5)": lambda r: (r[0] > 0) - (r[2] > 5),
    "action if mode in ('heat', 'cool') else -1": lambda r: r[5] if r[3] != "off" else -1,
    "max(yield, pv, 0.5) * ((hour > 1) == True)": lambda r: max(r[4], r[0], 0.5) * (r[2] > 1),
}


@pytest.mark.parametrize("text", BY_ROW)
def test_a_formula_gives_what_a_plain_loop_does(text):
    log = load(cost=text)
    np.testing.assert_allclose(log.rewards, [BY_ROW[text](row) for row in plant().to_numpy()])
    assert log._is_cost


def test_formulas_give_a_pieces_amounts_whatever_follows_the_observation():
    log = load(cost="pv * valve", outcomes=["fuel", {"alarm": "pv > 1 and mode != 'off'"}])
    for own in (log, log._to_maximise()):
        pieces = read_whole(own, history=3)
        rows = pieces.whole()
        for amount, formula in pickle.loads(pickle.dumps(pieces.formulas)).items():
            found = formula.of(pieces.schema, rows.states, own.actions)
            np.testing.assert_array_equal(found, rows.amounts[:, amount])
    assert {i: x.is_flag for i, x in read_whole(log, 1).formulas.items()} == {0: False, 2: True}
    np.testing.assert_array_equal(log._to_maximise().rewards, -plant().pv * plant().valve)


def test_entries_of_vectors_and_labels_of_actions():
    rng = np.random.default_rng(0)
    obs, pushes = rng.normal(size=(2, 30, 2))
    log = tdformer.load({"obs": obs, "actions": pushes}, reward="obs[1] - action[0] * actions[1]")
    np.testing.assert_allclose(log.rewards, obs[:, 1] - pushes.prod(axis=1))
    labels = rng.choice(["on", "off"], 30)
    log = tdformer.load({"obs": obs, "action": labels}, cost="2 * (action == 'on')")
    np.testing.assert_array_equal(log.rewards, 2 * (labels == "on"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("pv + fuel", "'fuel', which is neither in the state"),
        ("abs(pv - valv)", "did you mean 'valve'"),
        ("fule", "no column 'fule' .did you mean 'fuel'"),
        ("sqr(pv)", "did you mean 'sqrt'"),
        ("log(pv)", r"gives nan in row 1 "),
        ("pv + 9**9**9**9", "gives inf"),
        ("pv^2", r"x\*\*2"),
        ("pv > 0 & hour > 1", "Write and"),
        ("abs(pv", "cannot be parsed"),
        ("mode + 1", "mixes text"),
        ("pv == 'heat'", "mixes text"),
        ("abs(pv, hour)", "wrong arguments"),
        ("mode == heat", "label in quotes"),
        ("1 + 1", "names no column"),
        ("__import__('os')", "no function"),
        ("(pv).real", "no column"),
        ("(pv)[0]", "operation that formulas lack"),
        ("pv + ...", "mixes text"),
    ],
)
def test_a_bad_formula_gets_one_message(text, message):
    with pytest.raises(InputError, match=message):
        load(cost=text)


def test_a_label_that_no_row_has_is_pointed_out():
    assert "unseen_label" in kinds(load(cost="mode == 'heet'"))
    assert "unseen_label" not in kinds(load(cost="mode == 'heat'"))


def test_a_formulas_columns_join_a_guessed_state():
    table = plant()[["pv", "mode", "valve"]].assign(obs=1.5)
    log = load(table, state=None, cost="pv * (mode == 'heat')")
    assert log.state_names == ("obs", "pv", "mode")
    log = load(table.drop(columns="obs"), state=None, cost="pv * (mode == 'heat')")
    assert log.state_names == ("pv", "mode")


def test_formulas_and_exogenous_columns_are_stored_and_kept_for_a_further_log():
    log = load(cost="abs(pv)", outcomes={"alarm": "pv > 1"}, exogenous=["HOUR", "Set Point (°C)"])
    description, tensors = keeping.stored(log)
    restored = read_whole(keeping.restored(json.loads(json.dumps(description)), tensors), 1)
    both = read_whole(keeping.extended(restored, plant(1)), 1)
    pv = np.r_[plant().pv, plant(1).pv]
    np.testing.assert_array_equal(both.whole().amounts, np.c_[np.abs(pv), pv > 1])
    assert both.formulas == read_whole(log, 1).formulas
    assert both.exogenous == (1, 2)
    with pytest.raises(InputError, match="formula"):
        keeping.extended(restored, load(cost="pv**2", outcomes={"alarm": "pv > 1"}))


def test_a_saved_result_is_updated_by_its_formula(tmp_path):
    first, second = (loop(200, seed=seed).assign(episode=np.arange(200) // 10) for seed in (0, 1))
    options = {"state": "x", "ends": "truncated"}
    values = []
    for cost, column in (("abs(x)", {}), ("size", {"size": lambda t: t.x.abs()})):
        result = tdformer.evaluate(tdformer.load(first.assign(**column), cost=cost, **options), 0.5)
        result.save(path := tmp_path / f"{len(values)}.safetensors")
        values.append(tdformer.load_result(path).update(second.assign(**column)).value)
    assert values[0] == pytest.approx(values[1])


def test_exogenous_columns_are_in_the_state():
    assert read_whole(load(reward="fuel"), 1).exogenous is None
    assert read_whole(load(reward="fuel", exogenous=[]), 1).exogenous == ()
    with pytest.raises(InputError, match="'fuel', which is not in the state"):
        load(reward="fuel", exogenous="fuel")


@pytest.mark.parametrize("paid", [{"cost": "abs(x) + action**2"}, {"reward": False}])
def test_streaming_gives_the_same_amounts(tmp_path, paid):
    options = {"outcomes": {"high": "x > 1", "cost": "cost"}, "exogenous": []} | paid
    log, found = assert_streams_alike(loop(2500), tmp_path, **options)
    assert log.state_names == ("x",)
    assert found.has_reward == ("cost" in paid)


@pytest.mark.parametrize(
    "ask",
    [
        tdformer.evaluate,
        tdformer.fit,
        tdformer.improve,
        lambda log, gamma: tdformer.compare(log, gamma, {"same": lambda x: x[:, :1]}),
    ],
)
def test_a_log_with_no_reward_cannot_be_valued(ask):
    for log in (load(reward=False), tdformer.scan(loop(), reward=False)):
        with pytest.raises(InputError, match=r"nothing to value\. Give reward="):
            ask(log, 0.9)


def test_the_flags(tmp_path):
    assert named_outcomes("fuel, hot = max(a, b) >= 3,a==1") == [
        "fuel",
        {"hot": "max(a, b) >= 3"},
        "a==1",
    ]
    loop().to_csv(path := tmp_path / "log.csv", index=False)
    flags = ["--no-reward", "--exogenous", "none", "--outcomes", "cost,high=x>1", "--json"]
    found = json.loads(CliRunner().invoke(app, ["inspect", str(path), *flags]).stdout)
    assert (found["has_reward"], found["outcomes"]) == (False, ["cost", "high"])
