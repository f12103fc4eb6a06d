"""What turns a result into a decision: segments, rules, advantages, and a critic for other code."""

import re

import numpy as np
import pandas as pd
import pytest
import torch

import tdformer
from tdformer.evaluation.infer.conditions import best_condition
from tests.helpers.checks import holds, textbook_width
from tests.helpers.decisions import GAMMA, exact_q, steering, table_log
from tests.helpers.processes import autoregression
from tests.helpers.tuned import BRIEF_TRAINING, MODEST
from tests.report.test_page import Page

pytestmark = pytest.mark.usefixtures("modest_work")


def offers(seed=0, count=1500, effect=lambda x: np.where(x["age"] > 60, 1, -1)):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"age": rng.uniform(20, 80, count), "spend": rng.normal(size=count)})
    table["region"], table["action"] = (
        rng.choice(names, count) for names in (["north", "south", "west"], ["call", "wait"])
    )
    table["reward"] = (table.action == "call") * effect(table) + rng.normal(table.spend, 0.5)
    return table


def loaded(table, **options):
    return tdformer.load(table, state=["age", "spend", "region"], one_step=True, **options)


def call(observations):
    return ["call"] * len(observations)


def segments_of(table):
    return tdformer.compare(loaded(table), 1, {"call": call}, by="auto", estimator="td")


def test_auto_finds_for_whom_a_policy_gains_and_measures_it_on_other_episodes():
    found = segments_of(table := offers())
    (young, below), (old, above) = found.segments.items()
    age = float(young.removeprefix("age ≤ "))
    assert (old, abs(age - 60) < 5) == (f"age > {age:g}", True)
    assert below.results["call"].episodes + above.results["call"].episodes == 750
    for part, rows in ((below, table.age <= age), (above, table.age > age)):
        widest = 1.5 * textbook_width(table.reward[rows].std(), rows.sum() / 2)
        gain = np.where(table.age[rows] > 60, 0.5, -0.5).mean()
        assert holds(part.difference("call"), gain, widest)
    assert f"Where age > {age:g} (" in str(found)


@pytest.mark.usefixtures("least_work")
def test_auto_finds_nothing_where_the_gain_is_the_same_for_all():
    found = [segments_of(offers(seed, 200, lambda _: 1)) for seed in range(8)]
    assert sum(bool(x.segments) for x in found) <= 1
    assert "No segment" in str(next(x for x in found if not x.segments))


def test_a_column_called_auto_is_split_by_and_segments_are_shown_with_their_column():
    table = offers(count=300).assign(auto=["yes", "no"] * 150, terminated=True)
    found = tdformer.compare(table, 1, {"same": "action"}, by="auto")
    assert (list(found.segments), "Where auto is no (" in str(found)) == (["no", "yes"], True)


def test_a_band_or_a_label_is_found_among_idle_columns():
    rng = np.random.default_rng(0)
    table = {"x": rng.uniform(0, 100, 999), "y": rng.random(999), "z": rng.choice(list("abc"), 999)}
    band = best_condition(table, 1.0 * (abs(table["x"] - 50) < 20)[:, None], 50, bands=True)[0]
    assert (band.column, band.low, band.high) == pytest.approx(("x", 30, 70), abs=4)
    assert str(best_condition(table, 1.0 * (table["z"] == "b")[:, None], 50)[0]) == "z is b"


def test_the_comparison_report_is_about_the_comparison_and_shows_dates(tmp_path):
    table = offers().assign(day=pd.date_range("2022-11-17", periods=1500).date)
    table["action"] = table.action.where((table.region != "west") | (table.index % 10 == 0), "wait")
    table["reward"] = (table.action == "call") * (table.age > 60) + 0.1 * table.spend
    table = table.assign(episode=table.index, visit=table.day, terminated=True)
    log = tdformer.load(table, state=["age", "spend", "region"], step="visit", keep=["day"])
    found = tdformer.compare(log, 1, {"call": call}, estimator="td", by="day")
    tdformer.write_report(found, log, tmp_path / "out.html")
    text = " ".join(Page((tmp_path / "out.html").read_text(encoding="utf-8")).text.split())
    assert "Run call" in text
    assert "Where day is 2022-11-17 to 2023-" in text
    acts, gains, thin = re.split("Where its gain comes from|Where the log is thin", text)
    assert re.search(r"by region .* westaction call: 100%, logged \d%", acts)
    by_age = list(map(float, re.findall(r"\d([+-][\d.e-]+)", gains)))
    assert sum(by_age) == pytest.approx(found.difference("call").value, rel=0.15)
    assert sum(by_age[-2:]) > 0.9 * sum(by_age)
    assert re.search(r"by region .* west\d% of", thin)
    assert re.search(r"step 202\d-\d\d-\d\d, things", thin)


def test_an_improved_policy_prints_as_a_rule_that_is_saved_with_it(tmp_path):
    found = MODEST.but(**BRIEF_TRAINING).improve(loaded(offers(count=1000)), 1)
    *lines, agreement = str(found.policy).split("\n")
    age = float(re.fullmatch(r"if age ≤ ([\d.]+): wait", lines[0])[1])
    assert (lines[1:], abs(age - 60) < 4) == ([f"if age > {age:g}: call"], True)
    fresh = offers(1)
    share = np.mean(found.policy(fresh) == np.where(fresh.age > age, "call", "wait"))
    assert int(re.search(r"(\d+)%", agreement)[1]) == pytest.approx(100 * share, abs=3)
    found.policy.save(tmp_path / "policy")
    assert repr(tdformer.load_policy(tmp_path / "policy")) == repr(found.policy) in str(found)


def test_a_policy_reads_columns_by_name_or_as_a_plain_array():
    def by_name(o):
        assert (o["age"].dtype, type(o[:, 0]), type(o[:, :2] + 1)) == (float, *[np.ndarray] * 2)
        return np.where((o["age"] > 60) & (o["region"] != "west"), "call", "wait")

    def by_place(o):
        return [("call" if age > 60 and region != "west" else "wait") for age, _, region in o]

    log = loaded(offers(count=300))
    found = tdformer.compare(log, 1, {"a": by_name, "b": by_place}, estimator="td").results
    assert found["a"].value == found["b"].value
    with pytest.raises(tdformer.InputError, match=r"'height'.*'age', 'spend'"):
        tdformer.evaluate(log, 1, policy=lambda o: o["height"])


def test_printing_gives_the_command_lines_table(run):
    pd.DataFrame(table_log(episodes=12)).to_csv("log.csv", index=False)
    for command, answer in (
        ("evaluate", tdformer.evaluate("log.csv", GAMMA)),
        ("compare", tdformer.compare("log.csv", GAMMA, {})),
        ("improve", tdformer.improve("log.csv", GAMMA)),
    ):
        assert str(answer).startswith(run(command, "log.csv", "--gamma", GAMMA).out.strip())
        assert len(repr(answer)) < 120


@pytest.mark.parametrize(
    "options", [{}, {"history": 2}, {"method": "softmax-backup"}, {"policy": lambda x: -x}]
)
@pytest.mark.filterwarnings("ignore:.*do not occur in the log")
def test_the_module_is_predict_with_gradients(options):
    result = tdformer.evaluate(steering(False, 20, 10), GAMMA, **options, estimator="td")
    shape = (2, 1) if "history" in options else (1,)
    states = torch.linspace(-0.3, 0.3, 6 * shape[0]).double().reshape(2, 3, *shape)
    critic = result.as_module().float()
    expected = result.predict(states.reshape(6, *shape).numpy())
    assert critic(states).numpy().ravel() == pytest.approx(expected)
    assert critic(states.float()).dtype == torch.float32
    assert torch.autograd.gradcheck(critic, states.requires_grad_(), atol=1e-3, eps=1e-5)
    assert {x.device.type for x in critic.to("meta").buffers()} == {"meta"}


def test_a_tables_module_reads_ids_and_refuses_another_width():
    result = tdformer.evaluate(table_log(), GAMMA)
    critic = result.as_module()
    assert critic(torch.arange(5)[:, None]).numpy() == pytest.approx(result.predict(np.arange(5)))
    with pytest.raises(tdformer.InputError, match=r"\(\.\.\., 1\)"):
        critic(torch.zeros(4, 2))


def test_the_logging_policys_q_is_the_exact_one_also_once_saved_or_updated(tmp_path):
    result, exact = tdformer.evaluate(table_log(episodes=200), GAMMA), exact_q(np.full(3, 1 / 3))
    result.save(tmp_path / "result")
    for each in (result, tdformer.load_result(tmp_path / "result"), result.update(table_log(1, 2))):
        assert each.q(np.arange(5)) == pytest.approx(exact, abs=0.1)
        gaps = exact - exact.mean(axis=1, keepdims=True)
        assert each.advantage([0, 3], [2, 1]) == pytest.approx(gaps[[0, 3], [2, 1]], abs=0.04)
    with pytest.raises(tdformer.InputError, match="no actions"):
        tdformer.evaluate(autoregression(10, 5), GAMMA).q([[0.0, 0.0]])


@pytest.mark.parametrize("discrete", [True, False])
def test_its_advantages_on_continuous_states_match_the_closed_form(discrete, tmp_path):
    log = steering(discrete, episodes=200)
    x, a = log["state"], log["action"]
    # V(x) = −x² / (1 − 0.64 γ) and a constant.
    exact = -GAMMA / (1 - 0.64 * GAMMA) * (0.8 * x * a + 0.25 * (a**2 - np.mean(a**2)))
    result = tdformer.evaluate(log, GAMMA)
    result.save(tmp_path / "result")
    found = tdformer.load_result(tmp_path / "result").advantage(x[:, None], a)
    assert np.std(found - exact) < 0.35 * exact.std()
    assert tdformer.row_values(result, log)["advantage"] == pytest.approx(found)


def test_the_table_by_episode_finds_the_bad_one(run):
    log = table_log(episodes=30, steps=10)
    log["reward"][73] -= 20
    pd.DataFrame(log).to_csv("log.csv", index=False)
    run("evaluate", "log.csv", "--gamma", GAMMA, "--episode-values", "out.csv")
    table, result = pd.read_csv("out.csv"), tdformer.evaluate(log, GAMMA)
    tails = GAMMA**10 * result.predict(log["next_state"][9::10])
    returns = log["reward"].reshape(30, 10) @ GAMMA ** np.arange(10) + tails
    assert table["return"].to_numpy() == pytest.approx(returns)
    assert table.surprise.to_numpy() == pytest.approx(returns - result.predict(log["state"][::10]))
    assert table.loc[table.surprise.idxmin(), ["episode", "steps"]].tolist() == [7, 10]
