"""Smoothing over actions, events too rare to be seen, sparse cells, dirty columns and copies."""

from functools import partial

import numpy as np
import pytest

import tdformer
from benchmarks import families
from benchmarks.families import TUNING, constant, table
from tests.helpers.checks import codes, holds
from tests.helpers.decisions import table_log
from tests.helpers.processes import autoregression
from tests.helpers.tuned import MODEST, in_pieces_of


def answer(name, seed=0, **options):
    case = TUNING[name](np.random.default_rng(seed))
    case.log.pop("propensity", None)
    return MODEST.evaluate(case.log, case.gamma, policy=case.policy, **options), case.truth


@pytest.mark.parametrize("estimator", ["td", "model"])
def test_a_reward_that_peaks_at_the_policys_action_is_not_smoothed_away(estimator):
    result, truth = answer("peaked reward", estimator=estimator)
    assert holds(result, truth, widest=0.75 * (truth - 4))
    assert result.value > 8  # the logging policy earns 4


def test_a_reward_that_comes_to_a_point_there_is_within_the_models_interval():
    result, truth = answer("pointed reward", estimator="model")
    assert holds(result, truth, widest=1.5 * 0.64)
    assert result.interval[0] > -0.45  # the logging policy earns -0.64


def test_rare_clicks_do_not_shrink_toward_the_logging_policy():
    case = families.rare_clicks(np.random.default_rng(0))
    clicks, items = case.log["reward"], case.log["action"]
    by_item = np.bincount(items, clicks) / np.bincount(items)
    result, _ = answer("rare clicks", estimator="td")
    assert result.value == pytest.approx(case.policy([0])[0] @ by_item, abs=3e-4)
    assert (result.status, result.coverage > 0.97) == ("ok", True)


@pytest.mark.parametrize(
    ("name", "widest"), [("rare action", 3 * 0.6), ("rare termination", 1.2 * 500)]
)
def test_an_event_that_the_log_happens_to_lack_is_allowed_for(name, widest):
    """By the rule of three, the unseen events could be worth 0.6 and 500."""
    answers = [answer(name, seed) for seed in range(25)]
    lacking = [(x, truth) for x, truth in answers if x.value == 0 or x.value > 990]
    assert len(lacking) >= 4
    assert all(holds(*each, widest) or "zero_rewards" in codes(each[0]) for each in lacking)


def test_the_allowance_is_the_rule_of_three():
    action = np.repeat([0, 1], [900, 100])[:, None]
    log = table(True, state=0 * action, action=action, reward=np.arange(1000)[:, None] % 400 == 1)
    result = tdformer.evaluate(log, 1, policy=partial(constant, [0, 1]))
    assert result.value == 0
    assert result.interval == pytest.approx((0, 3 / 100), rel=0.02)


def test_cells_that_luck_left_empty_borrow_from_the_others():
    case = families.sparse_cells(np.random.default_rng(0))
    same, best = (
        tdformer.evaluate(case.log, 1, policy=policy)
        for policy in (partial(constant, [1 / 46] * 46), case.policy)
    )
    assert same.coverage > 0.97
    assert (same.status, np.ptp(same.interval) < 0.01) == ("ok", True)
    assert best.value == pytest.approx(case.log["reward"][case.log["action"] < 6].mean(), rel=0.08)


def test_cells_that_the_logging_policy_avoids_do_not():
    user = np.random.default_rng(0).integers(1000, size=(2000, 1))
    log = table(True, state=user, action=user % 2, reward=user % 7)
    result = tdformer.evaluate(log, 1, policy=partial(constant, [0, 1]))
    assert result.coverage == pytest.approx(0.5, abs=0.05)


def spoiled(kind):
    rng = np.random.default_rng(0)
    x, other = rng.normal(size=(2, 1500, 1))
    cells = {
        "outlier": np.where(np.arange(1500)[:, None] == 7, 1e6, x),
        "code": np.where(rng.random(x.shape) < 0.3, -999, x),
        "income": np.exp(3 * x),
    }[kind]
    log = table(True, x=cells, y=other, reward=rng.normal(np.tanh(2 * x), 0.1))
    queries = np.linspace(-1.5, 1.5, 7)
    return log, {"x": np.exp(3 * queries) if kind == "income" else queries, "y": 0 * queries}


@pytest.mark.parametrize("kind", ["outlier", "code", "income"])
def test_a_dirty_column_does_not_flatten_the_values_even_once_stored(kind, tmp_path):
    log, queries = spoiled(kind)
    result = MODEST.evaluate(log, 1)
    result.save(tmp_path / "result")
    for each in (result, tdformer.load_result(tmp_path / "result").update(log | {"y": -log["y"]})):
        assert each.predict(queries) == pytest.approx(np.tanh(np.linspace(-3, 3, 7)), abs=0.2)


@pytest.mark.parametrize(
    ("kind", "cell"), [("outlier", r"1e+06 in row 7"), ("code", "-999 in row")]
)
def test_a_note_names_the_suspicious_cell(kind, cell):
    (note,) = (x for x in tdformer.load(spoiled(kind)[0]).assumptions if "usual range" in x)
    assert "'x'" in note
    assert cell in note


def test_the_model_sees_past_a_skewed_column():
    result, truth = answer("skewed column", estimator="model")
    assert holds(result, truth, widest=truth / 4)
    assert result.interval[0] > 0.7 * truth


def test_predict_warns_of_states_far_from_the_log_and_of_no_others():
    log = autoregression(30, 20)
    result = MODEST.evaluate(log, 0.9)
    result.predict(autoregression(30, 20, seed=1)["observations"])  # a warning would be an error
    with pytest.warns(UserWarning, match="1 of 2 states .* index 1.* far from it"):
        result.predict([[0, 0], [50, 50]])


@pytest.mark.parametrize("tuned", [MODEST, MODEST.but(sizes=in_pieces_of(256))])
@pytest.mark.parametrize("log", [autoregression(40, 30), table_log(0, 40, 30)])
def test_copied_episodes_are_warned_of(log, tuned):
    assert "repeated_episodes" not in codes(tuned.evaluate(log, 0.9))
    twice = {name: np.concatenate([x, x[:300]]) for name, x in log.items()}
    assert "repeated_episodes" in codes(tuned.evaluate(twice, 0.9))


@pytest.mark.parametrize(("episodes", "steps"), [(40, 4), (200, 5), (1000, 1), (3000, 8)])
def test_short_episodes_that_recur_by_chance_are_not(episodes, steps):
    state = np.random.default_rng(0).integers(2 + (steps > 4), size=(episodes, steps))
    result = tdformer.evaluate(table(steps == 1, state=state, reward=state), 0.5)
    assert "repeated_episodes" not in codes(result)


def test_where_no_action_matters_few_logs_have_any_clear_difference():
    policies = {str(k): partial(constant, np.eye(3)[k]) for k in range(3)}
    logs = (families.no_action_matters(np.random.default_rng(seed)) for seed in range(40))
    found = [tdformer.compare(log, 0.9, policies, estimator="td") for log in logs]
    assert sum(any(x.clear for x in each.differences) for each in found) <= 3
