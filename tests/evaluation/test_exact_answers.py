"""Ordinary logs whose exact answers are easy to miss, or to give too vaguely."""

from itertools import permutations
from unittest import mock

import numpy as np
import pytest
from scipy import stats

import tdformer
from benchmarks.cases import ALWAYS, CASES, NEVER, TRIALS, for_good, steps_of
from benchmarks.families import table
from benchmarks.processes import Process, textbook
from tdformer.evaluation.infer.conditions import Condition
from tdformer.evaluation.results import comparison
from tdformer.logs.columns.states import STEP, StateField, StateSchema
from tests.helpers.checks import codes, holds, textbook_width
from tests.helpers.decisions import steering
from tests.helpers.processes import autoregression
from tests.helpers.tuned import LEAST, MODEST, Tuned, in_pieces_of


def answer(name, seed=1, tuned=MODEST):
    case = CASES[name](np.random.default_rng(seed))
    return tuned.evaluate(case.log, case.gamma, policy=case.policy), case.truth


@pytest.mark.parametrize(
    ("name", "widest"),
    [
        ("time limit", 0.3),
        ("outcome in the state", 2.5),
        ("shared coin", 0.04),
        ("rarely random", 0.3),
        ("five visits", 1.1),
        ("lab value", 0.8),
        ("adaptive bandit", 0.1),
        ("rule outside the state", 0.15),
    ],
)
def test_the_truth_is_in_an_interval_that_decides(name, widest):
    """A 95% interval may miss on one log, so this asks for one and a half times its reach."""
    result, truth = answer(name)
    assert set(codes(result)) <= {"cut_off_early"} if name == "lab value" else not result.warnings
    assert abs(result.value - truth) < 0.75 * np.ptp(result.interval) < 0.75 * widest


def test_a_time_limit_is_allowed_for_in_pieces_too():
    result, truth = answer("time limit", tuned=Tuned(sizes=in_pieces_of(1024), pool_rows=2000))
    assert holds(result, truth, widest=0.3)
    assert result.predict([0, 1]) == pytest.approx([truth] * 2, rel=0.04)


def test_a_hazard_that_falls_with_the_step_is_not_carried_past_the_cut_off_with_confidence():
    result, truth = answer("loyalty")
    assert "cut_off_early" in codes(result)
    assert holds(result, truth, widest=truth)


def test_a_cusp_one_step_later_is_within_the_interval():
    assert holds(*answer("later cusp"), widest=1.5 * 0.64)  # the logging policy earns −0.64


def test_a_markov_state_is_not_given_the_step():
    log = steering(False, episodes=100, gain=-0.5)  # its rewards rise with the step
    for result in (MODEST.evaluate(log, 0.9), MODEST.evaluate(autoregression(), 0.9)):
        assert not any("allows for" in note for note in result.assumptions)


@pytest.mark.parametrize(
    ("effect", "expected"), [(lambda t: t == 0, []), (lambda t: t / 8, ["cut_off_early"])]
)
def test_only_a_lasting_effect_of_the_step_casts_doubt_on_what_follows_a_cut_off(effect, expected):
    rng, step = np.random.default_rng(0), steps_of((300, 9))
    log = table(False, state=rng.integers(2, size=step.shape), reward=rng.normal(1 + effect(step)))
    result = tdformer.evaluate(log, 0.9)
    assert any("allows for the step" in note for note in result.assumptions)
    assert codes(result) == expected
    assert expected or holds(result, 11, widest=2 * textbook_width(1, step.size) / (1 - 0.9))


@pytest.mark.parametrize("hidden_effect", [0, 2])
def test_logged_densities_show_confounding_for_a_policy_that_has_none(hidden_effect):
    rng = np.random.default_rng(0)
    hidden, state, slip = rng.normal(size=(3, 3000, 1, 1))
    action, density = 0.7 * hidden + slip, stats.norm.pdf(slip[..., 0])
    reward = rng.normal(action + hidden_effect * hidden, 0.3)[..., 0]
    log = table(True, state=state, action=action, reward=reward, propensity=density)
    result = MODEST.evaluate(log, 1, policy=lambda x: 1.5 + 0 * x)
    assert codes(result) == ["propensities_disagree"] * bool(hidden_effect)
    assert hidden_effect or holds(result, 1.5, widest=2 * textbook_width(reward.std(), 3000))


def test_two_policies_that_propose_the_same_split_from_either_side_get_it_once():
    rng = np.random.default_rng(0)
    plan, action = rng.choice(["basic", "pro"], (900, 1)), rng.integers(2, size=(900, 1))
    reward = rng.normal(np.where(plan == "pro", action, -action), 0.3)
    log = tdformer.load(table(True, plan=plan, action=action, reward=reward), state=["plan"])
    sides = [Condition("plan", x, other_label=y) for x, y in permutations(("basic", "pro"))]
    with mock.patch.object(comparison, "found_splits", return_value=sides):
        found = tdformer.compare(log, 1, {"always": ALWAYS, "never": NEVER}, by="auto")
    assert [x.best for x in found.segments.values()] == ["never", "always"]


def test_clocks_count_as_a_plain_loop_does():
    fields = StateField("x", 1, usual=(0,)), StateField("x missing", 1)
    schema = StateSchema(fields, clocks=(1, STEP), clock_limit=4)
    missing = 1.0 * (np.random.default_rng(0).random(70) < 0.7)
    steps, expected, age = np.arange(70) % 7, [], 0
    for step, is_missing in zip(steps, missing, strict=True):
        age = (age * (step > 0) + 1) * is_missing
        expected.append([min(age, 4), min(step, 4)])
    states = schema.with_clocks(np.c_[0 * missing, missing], steps)
    assert states[:, 2:].tolist() == expected
    assert (schema.advanced(states[:-1], states[1:, :2]) == states[1:])[steps[1:] > 0].all()


def test_coin_flips_are_not_explained_by_a_kernel_that_has_seen_them():
    rng = np.random.default_rng(0)
    state = rng.normal(size=(200, 1, 384)) + rng.normal(0, 0.3, (200, 8, 384))
    reward = for_good(rng.integers(2, size=200), 8) * (steps_of((200, 8)) == 7)
    assert MODEST.evaluate(table(True, state=state, reward=reward), 1).held_out_r2 < 0.02


def test_a_random_policys_own_draws_are_in_the_interval():
    def coin(states, rng):
        return rng.integers(2, size=len(states))

    action = np.random.default_rng(0).integers(2, size=(400, 1))
    log, few = (
        table(True, state=0 * action, action=action, reward=10 * action),
        Tuned(least_draws=900),
    )
    found = [few.evaluate(log, 1, policy=coin, seed=seed) for seed in range(20)]
    assert sum(holds(x, 5) for x in found) >= 18
    assert np.ptp(found[0].interval) == pytest.approx(2 * 1.96 * 5 / 30, rel=0.1)


@pytest.mark.parametrize("name", TRIALS)
def test_an_ab_test_gets_about_welchs_interval(name):
    trial = TRIALS[name](np.random.default_rng(1))
    found = MODEST.compare(trial.log, 1, {"A": NEVER, "B": ALWAYS})
    arms = (trial.returns[trial.arms == arm] for arm in (1, 0))
    low, high = stats.ttest_ind(*arms, equal_var=False).confidence_interval()
    assert [x.status for x in found.results.values()] == ["ok"] * 3
    assert found.difference("B", "A").interval == pytest.approx(
        (low, high), abs=0.12 * (high - low)
    )


def test_a_small_change_has_a_small_interval():
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(3000, 1))
    action = 1 * np.where((x > 0.5) & (x < 0.55), rng.random(x.shape) < 0.5, x < 0.5)
    log = table(True, state=x, action=action, reward=rng.normal(6 * x + action))
    rules = {"old": lambda s: 1 * (s[:, 0] < 0.5), "new": lambda s: 1 * (s[:, 0] < 0.55)}
    gain = MODEST.compare(log, 1, rules).difference("new", "old")
    assert (gain.clear, holds(gain, 0.05), np.ptp(gain.interval) < 0.075) == (True, True, True)


@pytest.mark.parametrize("by", ["young", "auto"])
def test_segments_by_a_column_outside_the_state_have_their_own_values(by):
    rng = np.random.default_rng(0)
    young, action = for_good(rng.integers(2, size=2000), 3), rng.integers(2, size=(2000, 3))
    reward = rng.normal(np.where(young, action, -action))
    log = table(True, state=steps_of(action.shape), young=young, action=action, reward=reward)
    found = tdformer.compare(tdformer.load(log, keep=["young"]), 1, {"all": ALWAYS}, by=by)
    for part, truth in zip(found.segments.values(), (-3, 3), strict=True):
        result = part.results["all"]
        # Half of an episode's three steps take the policy's action.
        assert holds(result, truth, widest=2 * textbook_width(3**0.5, result.episodes / 2))
        assert part.difference("all").clear


def test_segments_for_two_policies_are_found_and_a_column_does_as_well_as_a_function():
    rng = np.random.default_rng(0)
    plan, action = (
        for_good(rng.choice(["basic", "pro"], 900), 6),
        rng.choice(["call", "wait"], (900, 6)),
    )
    reward = rng.normal(1 + (action == "call") * np.where(plan == "pro", 1, -0.5), 0.3)
    columns = {"plan": plan, "usage": rng.normal(size=plan.shape), "visit": steps_of(plan.shape)}
    log = table(True, **columns, action=action, rule=np.full(plan.shape, "call"), reward=reward)
    log = tdformer.load(log, state=list(columns), keep=["rule"])
    policies = {
        "always": "rule",
        "pro only": lambda s: np.where(s["plan"] == "pro", "call", "wait"),
    }
    found = LEAST.compare(log, 0.9, policies, by="auto").segments
    assert list(found)[:2] in (["plan is basic", "plan is pro"], ["plan is pro", "plan is basic"])
    by_plan = LEAST.compare(log, 0.9, {"always": "rule"}, by="plan")
    whole = by_plan.segments["pro"].results["always"]
    truth = 2 * (1 - 0.9**6) / 0.1
    assert holds(whole, truth, widest=0.05 * truth)
    assert np.ptp(whole.interval) < np.ptp(found["plan is pro"].results["always"].interval)


def test_the_generators_truth_is_what_its_own_logs_and_weights_say(monkeypatch):
    monkeypatch.setattr("benchmarks.processes._SIMULATED_STEPS", 200_000)
    inside = []
    for process in map(Process, range(40)):
        policy = process.near if process.seed % 2 else None
        if process.steps < 9 and (found := textbook(process, process.log(), policy)):
            inside.append(abs(found.value - process.truth(policy)) < found.half_width)
    assert len(inside) >= 8
    assert sum(inside) >= len(inside) - 2
