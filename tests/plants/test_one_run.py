"""One long run of a loop with dead time, used as a control engineer would."""

import json

import numpy as np
import pandas as pd
import pytest

import tdformer
from tests.helpers.checks import codes, holds
from tests.helpers.tuned import LEAST
from tests.plants.simulators import GAMMA, Loop, historian, logged, proportional, true_value

PLANT = Loop(delay=4)
INCUMBENT = proportional(0.2)
CONTROLLERS = {"gentle": proportional(0.6), "unstable": proportional(3.0)}


def loaded(record, **options):
    return tdformer.load(logged(PLANT, record), state=["pv", "sp"], action="valve", **options)


def holds_closely(result, truth):
    return holds(result, truth, widest=0.4 * truth)


@pytest.fixture(scope="module")
def record():
    return historian(PLANT, INCUMBENT, dither=0.3)


@pytest.fixture(scope="module")
def fitted(record):
    return tdformer.fit(loaded(record), GAMMA, quick=True)


@pytest.fixture(scope="module")
def ranking(fitted):
    return fitted.compare(CONTROLLERS)


def test_the_value_is_a_mean_all_along_the_run(record, ranking):
    result = ranking.results["logged"]
    assert result.per_step == pytest.approx((1 - GAMMA) * result.value)
    assert result.per_step == pytest.approx(record.cost.mean(), rel=0.05)
    assert (result.status, result.episodes) == ("ok", 1)


def test_another_controller_gets_its_value(record, ranking):
    result, truth = ranking.results["gentle"], true_value(PLANT, CONTROLLERS["gentle"], record)
    assert result.status == "ok"
    assert holds_closely(result, truth)
    assert result.value == pytest.approx(truth, rel=0.15)


def test_a_controller_that_dead_time_makes_unstable_is_not_recommended(record, ranking):
    assert true_value(PLANT, CONTROLLERS["unstable"], record) > 2 * record.cost.mean() / (1 - GAMMA)
    assert ranking.results["unstable"].value > 2 * ranking.results["logged"].value
    assert ranking.best != "unstable"


def test_a_note_names_the_dead_time_and_the_setpoint(ranking):
    notes = " ".join(ranking.results["gentle"].assumptions)
    assert "a dead time of 4 steps" in notes
    assert "replayed as logged: 'sp'." in notes


@pytest.mark.usefixtures("least_work")
def test_history_overrules_the_lags(record):
    result = tdformer.evaluate(
        loaded(record), GAMMA, policy=CONTROLLERS["gentle"], history=6, quick=True
    )
    assert "reads 5 earlier states and 5 earlier actions," in " ".join(result.assumptions)
    assert holds_closely(result, true_value(PLANT, CONTROLLERS["gentle"], record))
    assert "delayed_effects" not in codes(result)


def test_too_short_a_history_does_not_pass_an_unstable_controller_as_ok(record):
    result = tdformer.evaluate(
        loaded(record), GAMMA, policy=CONTROLLERS["unstable"], history=1, quick=True
    )
    assert "delayed_effects" in codes(result)


def test_start_states_value_the_first_row(record, fitted):
    first = record[:1]
    result = fitted.evaluate(CONTROLLERS["gentle"], start_states=first[["pv", "sp"]])
    truth = true_value(PLANT, CONTROLLERS["gentle"], first)
    assert result.value == pytest.approx(truth, rel=0.3)
    assert holds_closely(result, truth)


def test_a_pi_controller_starts_with_the_integral_of_the_logged_past():
    def by_hidden_integral(o):
        return 0.3 * (o["sp"] - o["pv"]) + 0.08 * o["integral"]

    def by_memory(o, memory):
        integral = np.zeros(len(o)) if memory is None else memory
        error = o["sp"] - o["pv"]
        return 0.3 * error + 0.08 * integral, integral + error

    record = historian(PLANT, by_hidden_integral, dither=0.3)
    result = tdformer.evaluate(loaded(record), GAMMA, policy=by_memory, quick=True)
    warm = true_value(PLANT, by_hidden_integral, record)
    cold = true_value(PLANT, by_hidden_integral, record.assign(integral=0.0))
    assert holds_closely(result, warm)
    assert abs(result.value - warm) < abs(result.value - cold)


@pytest.mark.usefixtures("least_work")
def test_without_dither_other_controllers_are_not_covered():
    log = loaded(historian(PLANT, INCUMBENT, dither=0))
    ranking = tdformer.compare(log, GAMMA, CONTROLLERS | {"same": INCUMBENT}, quick=True)
    warnings = {x.code: x.message for x in ranking.results["gentle"].warnings}
    assert "dither" in warnings["poor_coverage"]
    assert not ranking.difference("gentle").clear
    assert "poor_coverage" not in codes(ranking.results["same"])


@pytest.mark.usefixtures("least_work")
def test_formulas_give_a_cost_and_an_alarm_that_the_log_never_shows(record):
    limit = round(record.pv.max() + 0.05, 2)
    log = tdformer.load(
        record[["pv", "sp", "valve"]],
        state=["pv", "sp"],
        action="valve",
        cost="abs(sp - pv)",
        outcomes={"alarm": f"pv > {limit}"},
    )
    results = tdformer.compare(log, GAMMA, CONTROLLERS, quick=True).results
    alarms = true_value(PLANT, CONTROLLERS["unstable"], record, lambda now, _: now["pv"] > limit)
    assert holds_closely(results["gentle"], true_value(PLANT, CONTROLLERS["gentle"], record))
    assert alarms > 1
    assert results["unstable"].outcomes["alarm"].value == pytest.approx(alarms, rel=0.3)
    assert "poor_coverage" in codes(results["unstable"])
    assert results["gentle"].outcomes["alarm"].value < 0.1 * alarms


def test_more_data_is_counted_in_runs_like_the_logged_one(ranking):
    low, high = ranking.difference("gentle").interval
    assert ranking.episodes_needed("gentle", difference=3 * (high - low)) == 1


def test_segments_split_the_starts(fitted):
    segments = fitted.compare({"gentle": CONTROLLERS["gentle"]}, by="sp").segments
    assert len(segments) > 1
    assert all(part.results["gentle"].interval for part in segments.values())


def test_a_saved_result_has_the_same_answer(ranking, tmp_path):
    for name in ("logged", "gentle"):
        result = ranking.results[name]
        result.save(tmp_path / name)
        again = tdformer.load_result(tmp_path / name)
        assert again.to_dict() == result.to_dict()
        assert again.predict([[0.0, 0.5]]) == pytest.approx(result.predict([[0.0, 0.5]]))


def test_a_saved_fit_has_the_same_answers(fitted, ranking, tmp_path):
    fitted.save(tmp_path / "fit")
    again = tdformer.load_evaluator(tmp_path / "fit").compare(CONTROLLERS)
    for name, result in ranking.results.items():
        assert again.results[name].interval == pytest.approx(result.interval)
        assert again.results[name].assumptions == result.assumptions


def test_a_result_takes_a_further_run(record, ranking):
    more = historian(PLANT, INCUMBENT, dither=0.3, seed=5)
    result = ranking.results["logged"].update(loaded(more))
    assert result.per_step == pytest.approx((record.cost.mean() + more.cost.mean()) / 2, rel=0.1)
    assert (result.episodes, result.transitions) == (2, 2 * len(record) - 2)


def test_a_fit_takes_a_further_run(record, fitted):
    more = historian(PLANT, INCUMBENT, dither=0.3, seed=5)
    result = fitted.update(loaded(more)).evaluate(CONTROLLERS["gentle"])
    truths = [true_value(PLANT, CONTROLLERS["gentle"], starts) for starts in (record, more)]
    assert holds_closely(result, np.mean(truths))
    assert "a dead time of 4 steps" in " ".join(result.assumptions)


def test_improve_takes_one_run():
    plant = Loop(delay=0)
    record = historian(plant, proportional(-0.5), dither=0.5, rows=2000)
    tuned = LEAST.but(last_discount=0.05, policy_updates=30)
    found = tuned.improve(loaded(record), GAMMA)

    def improved(o):
        return found.policy(np.column_stack([o["pv"], o["sp"]])).reshape(-1)

    assert found.better
    assert true_value(plant, improved, record, runs=500) < 0.8 * record.cost.mean() / (1 - GAMMA)


@pytest.mark.usefixtures("least_work")
def test_the_command_line_reads_a_historians_csv(run, tmp_path, record, ranking):
    times = pd.date_range("2025-03-01", periods=len(record), freq="10s")
    record[["pv", "sp", "valve"]].assign(timestamp=times).to_csv("loop.csv", index=False)
    (tmp_path / "loop_gains.py").write_text(
        "def gentle(o):\n    return o['sp'] + 0.6 * (o['sp'] - o['pv'])\n"
    )
    columns = ["--state", "pv,sp", "--action", "valve", "--cost", "abs(sp - pv)"]
    options = ["--gamma", GAMMA, "--policy", "loop_gains:gentle", "--quick", "--json"]
    done = run("compare", "loop.csv", *columns, *options)
    assert done.status == 0, done.err
    per_step = ranking.results["gentle"].per_step
    answer = json.loads(done.out)["results"]["loop_gains:gentle"]
    assert answer["per_step"] == pytest.approx(per_step, rel=0.02)
    assert "a dead time of 4 steps" in done.err


@pytest.mark.parametrize("kind", ["a switch", "two valves"])
@pytest.mark.usefixtures("least_work")
def test_dead_time_is_found_for_other_actions(kind):
    rng, level = np.random.default_rng(0), np.zeros(2000)
    first, second = rng.integers(2, size=len(level)), rng.normal(size=len(level))
    for t in range(5, len(level) - 1):
        level[t + 1] = 0.8 * level[t] + first[t - 2] + 0.1 * rng.normal()
        level[t + 1] += second[t - 5] * (kind == "two valves")
    table = {"level": level, "first": first, "second": second}
    action = "first" if kind == "a switch" else ["first", "second"]
    log = tdformer.load(table, state=["level"], action=action, cost="level**2")

    def shut(o):
        return np.zeros(len(o), int) if kind == "a switch" else np.zeros((len(o), 2))

    result = tdformer.evaluate(log, 0.9, policy=shut, quick=True)
    assert "a dead time of 2 steps" in " ".join(result.assumptions)
