"""`tune`, against simulators and exact answers."""

import json
from pathlib import Path

import numpy as np
import pytest

import tdformer
from tdformer.control.tuning.family import Range
from tdformer.control.tuning.search import Search
from tdformer.control.tuning.trials import Trial
from tests.helpers.checks import holds
from tests.helpers.decisions import MOVES, PAY, exact_q, table_log
from tests.helpers.tuned import BRIEF_TRAINING, LEAST, MODEST
from tests.plants.simulators import GAMMA, Loop, Room, historian, logged, proportional, true_value

PLANT = Loop(delay=2)
SMALL = LEAST.but(last_discount=0.05)
GAINS = {"gain": (0.1, 8)}


def effort(now, valve):
    return np.abs(valve - now["sp"])


def loop_log(record):
    return tdformer.load(
        record[["pv", "sp", "valve"]],
        state=["pv", "sp"],
        action="valve",
        cost="abs(sp - pv)",
        outcomes={"effort": "abs(valve - sp)"},
    )


@pytest.fixture(scope="module")
def record():
    return historian(PLANT, proportional(0.1), dither=0.3)


@pytest.fixture(scope="module")
def fitted(record):
    return SMALL.unprepared(loop_log(record), GAMMA)


@pytest.fixture(scope="module")
def found(fitted):
    return fitted.tune(proportional, GAINS)


def test_it_finds_nearly_the_best_gain_and_the_interval_holds_the_truth(record, found):
    logged_cost = record.cost.mean() / (1 - GAMMA)
    costs = [true_value(PLANT, proportional(x), record) for x in np.geomspace(0.1, 8, 12)]
    gain = logged_cost - true_value(PLANT, found.policy, record)
    assert max(costs) > 3 * logged_cost  # the range holds unstable loops
    assert gain > 0.9 * (logged_cost - min(costs))
    assert found.better
    assert holds(found, gain, widest=0.75 * gain)
    assert str(found).startswith(f"gain={found.parameters['gain']}\n")


def test_a_limit_holds_it_back_and_is_truly_kept(record, fitted, found):
    most = 0.6 * true_value(PLANT, found.policy, record, effort)
    limited = fitted.tune(proportional, GAINS, limits={"effort": most})
    assert limited.better
    assert 0.4 * most < true_value(PLANT, limited.policy, record, effort) < most


def test_a_limit_that_no_setting_keeps_is_do_not_deploy(fitted):
    found = fitted.tune(proportional, {"gain": (0.5, 2)}, limits={"effort": 0.01})
    assert found.gain > 0
    assert not found.better
    assert "keeps the limits, so do not deploy" in str(found)


def test_a_family_that_cannot_gain_is_do_not_deploy(fitted):
    found = fitted.tune(lambda bias: lambda o: o["sp"] + bias, {"bias": (0.4, 0.8)})
    assert (found.parameters, found.better) == ({"bias": 0.4}, False)
    assert "do not deploy" in str(found)
    assert "'bias' is at the lower end" in str(found)


def test_settings_that_fail_are_passed_over_with_a_note(fitted):
    def fragile(gain):
        if gain > 4:
            raise ValueError("too high")
        return proportional(np.nan if gain > 0.8 else gain)

    found = fitted.tune(fragile, GAINS)
    assert 0.5 < found.parameters["gain"] <= 0.8
    assert "passed over" in found.to_dict()["notes"][0]
    with pytest.raises(tdformer.InputError, match=r"failed at all.*ValueError: too high"):
        fitted.tune(fragile, {"gain": (5, 8)})


def test_a_finalist_that_fails_only_on_the_judging_half_is_passed_over(record, fitted, found):
    judged_setpoint = record.sp[1100]
    assert judged_setpoint not in {*record.sp[:750], *record.sp[1500:2250]}

    def family(gain):
        def control(o):
            if gain == found.parameters["gain"] and (o["sp"] == judged_setpoint).any():
                raise KeyError("no entry")
            return proportional(gain)(o)

        return control

    other = fitted.tune(family, GAINS)
    assert other.better
    assert other.parameters != found.parameters
    assert "KeyError" in str(other)


@pytest.mark.parametrize(("kept", "is_brief"), [(0.5, True), (0.9999, False)])
def test_only_a_controller_that_forgets_is_warmed_up_briefly(fitted, monkeypatch, kept, is_brief):
    def family(ki):
        def control(o, memory):
            integral = o["sp"] - o["pv"] + (0 if memory is None else kept * memory)
            return o["sp"] + ki * integral, integral

        return control

    def stop_at_once(bench, settings):
        raise StopIteration(bench.fit.settings.tuning.longest_warm_up)

    monkeypatch.setattr("tdformer.control.tuning.trials.Bench.tried", stop_at_once)
    with pytest.raises(StopIteration) as stopped:
        fitted.tune(family, {"ki": (0.01, 0.05)})
    assert (stopped.value.value is not None) == is_brief


class Office(Room):
    """Cold costs only by day, which a thermostat that keeps the days warm never shows."""

    def cost(self, now, valve):
        is_day = (now["hour"] >= 9) & (now["hour"] < 18)
        return now["price"] * valve + is_day * np.maximum(19 - now["room"], 0)


def office_thermostat(day):
    def control(o):
        wanted = np.where((o["hour"] >= 5) & (o["hour"] < 18), day, 14)
        return np.clip(1.5 + 0.5 * (wanted - o["room"]), 0, 4)

    return control


def test_a_penalty_that_the_log_never_met_does_not_pass_for_a_saving():
    plant = Office()
    record = historian(plant, office_thermostat(22), dither=0.1, rows=4000)
    assert np.allclose(record.cost[24:], (record.price * record.valve)[24:])
    log = tdformer.load(logged(plant, record), state=list(plant.state), action="valve")
    found = SMALL.unprepared(log, GAMMA).tune(office_thermostat, {"day": (14, 24)})
    assert true_value(plant, found.policy, record) < record.cost.mean() / (1 - GAMMA)
    assert "as a formula" in str(found)


def test_the_judging_half_also_gets_settings_that_stay_nearer_to_the_log():
    """A saving of x lies x widths outside. Under a penalty of k x² / 8, the best x is 4 / k."""
    trials = [
        Trial(
            setting={"x": x}, value=x, unseen_penalty=x**2 / 8, outcomes={}, margins={}, uncovered=0
        )
        for x in np.arange(0, 8, 0.25)
    ]
    search = Search(ranges={"x": Range(0, 8)}, limits={}, sign=1, trials=trials, failures=[])
    assert search.finalists() == [{"x": 4}, {"x": 1}, {"x": 0.25}]


@pytest.mark.usefixtures("least_work")
def test_a_table_gets_the_exactly_best_member_of_the_family():
    def constant(action):
        return lambda states: np.full(len(states), round(action))

    values = [exact_q(np.eye(3)[a], moves=MOVES, pay=PAY)[:2, a].mean() for a in range(3)]
    found = tdformer.tune(table_log(), 0.9, constant, {"action": (0, 2)})
    assert round(found.parameters["action"]) == np.argmax(values)


def test_single_decisions_get_a_threshold_that_keeps_a_limit_on_a_chance():
    rng = np.random.default_rng(0)
    severity, treated = rng.random(3000), rng.integers(2, size=3000)
    table = {"severity": severity, "action": treated, "harm": treated * 1.0}
    table["reward"] = treated * (severity - 0.3) + 0.05 * rng.normal(size=3000)
    log = tdformer.load(table, state="severity", outcomes=["harm"], one_step=True)

    def rule(above):
        return lambda o: (o["severity"] > above).astype(int)

    found = (
        MODEST.but(**BRIEF_TRAINING, logged_starts=200)
        .unprepared(log, 1)
        .tune(rule, {"above": (0, 1)}, limits={"harm": 0.5})
    )
    assert found.better
    assert 0.5 < found.parameters["above"] < 0.7


@pytest.mark.parametrize(
    ("family", "ranges", "message"),
    [
        (proportional, {}, "by the parameters' names"),
        (proportional, [(0, 1)], "by the parameters' names"),
        (proportional, {"gain": (2, 1)}, "the lower one first"),
        (proportional, {"gain": (0, np.inf)}, "finite"),
        (proportional, {"gain": [0, 1, 2]}, "two finite numbers"),
        (proportional, {"gain": "01"}, "two finite numbers"),
        (proportional, {"gain": (1, 1)}, "nothing to search"),
        (proportional, {"gian": (0, 1)}, "cannot be called with just 'gian'"),
        (lambda o, gain: o, GAINS, "returns the controller"),
        ("pi", GAINS, "is a str"),
        (lambda gain: None, GAINS, "returned None"),
    ],
)
def test_bad_families_and_ranges_are_refused(fitted, family, ranges, message):
    with pytest.raises(tdformer.InputError, match=message):
        fitted.tune(family, ranges)


@pytest.mark.parametrize(
    ("ends", "middle"), [((0.01, 1), 0.1), ((1, 5), 3), ((0, 1), 0.5), ((-300, -100), -200)]
)
def test_a_range_is_searched_by_ratios_only_if_it_is_positive_and_wide(ends, middle):
    assert [Range(*ends).at(share) for share in (-0.1, 0.5, 1.1)] == [ends[0], middle, ends[1]]


@pytest.mark.usefixtures("least_work")
def test_the_command_prints_json_and_draws_a_report(run, record):
    record[["pv", "sp", "valve"]][:1200].to_csv("log.csv", index=False)
    Path("laws.py").write_text(
        "def law(gain, forward, bias):\n"
        "    return lambda o: bias + forward * o['sp'] + gain * (o['sp'] - o['pv'])\n"
    )
    command = [
        "tune",
        "log.csv",
        "--gamma",
        0.9,
        "--state",
        "pv,sp",
        "--action",
        "valve",
        "--quick",
    ]
    command += ["--cost", "abs(sp - pv)", "--family", "laws:law", "--ranges", "bias=0"]
    done = run(*command, "--ranges", "gain=0.1:8, forward=0:2", "--json", "--report", "page.html")
    printed = json.loads(done.out)
    assert printed["better"]
    assert printed["parameters"]["bias"] == 0
    assert printed["parameters"]["forward"] == pytest.approx(1, abs=0.3)
    page = Path("page.html").read_text(encoding="utf-8")
    assert f"Run <code>bias=0, gain={printed['parameters']['gain']:g}" in page
    assert 'alt="The value of each setting that was tried"' in page

    refused = run(*command, "--ranges", "gain=0.1-8")
    assert (refused.status, refused.out) == (2, "")
    assert "as in kp=0.1:5" in refused.err


def test_the_report_draws_one_parameter_too(fitted, found, tmp_path):
    tdformer.write_report(found, fitted, tmp_path / "page.html")
    assert "<h2>The search</h2>" in (tmp_path / "page.html").read_text(encoding="utf-8")
