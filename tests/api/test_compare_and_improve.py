"""`compare` and `improve`."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tdformer
from tdformer import InputError
from tdformer.evaluation.infer.conditions import rule
from tests.helpers.checks import codes, holds, textbook_width
from tests.helpers.decisions import (
    GAMMA,
    MOVES,
    PAY,
    exact_q,
    lookup,
    steered_value,
    steering,
    table_log,
)
from tests.helpers.tuned import LEAST

STATES = np.arange(5)


def best_actions(allowed=True):
    q = np.zeros_like(PAY)
    for _ in range(300):
        q = np.where(allowed, PAY + GAMMA * MOVES @ q.max(axis=1), -np.inf)
    return q.argmax(axis=1)


def test_compare_ranks_by_value_and_repeats_what_evaluate_gives():
    log, policies = (
        table_log(),
        {"worst": lookup(PAY.argmin(axis=1)), "best": lookup(best_actions())},
    )
    found = tdformer.compare(log, GAMMA, policies)
    assert list(found.results) == ["best", "logged", "worst"]
    assert [difference.clear for difference in found.differences] == [True] * 3
    assert found.difference("worst").interval[1] < 0 < found.difference("best").interval[0]
    for name, result in found.results.items():
        assert (
            result.to_dict() == tdformer.evaluate(log, GAMMA, policy=policies.get(name)).to_dict()
        )


def test_segments_have_the_values_of_their_own_start_states():
    log, actions = table_log(), best_actions()
    log["site"] = np.repeat(["north", "south"] * 29 + ["rare"] * 2, 40)
    found = tdformer.compare(log, GAMMA, {"best": lookup(actions)}, by="site").segments
    for state, site in enumerate(["north", "south"]):
        for name, chances in (("best", np.eye(3)[actions]), ("logged", np.full((5, 3), 1 / 3))):
            low, high = found[site].results[name].interval
            assert low - 0.02 <= (chances * exact_q(chances))[state].sum() <= high + 0.02
            assert high - low < 2 * textbook_width(PAY.std() / np.sqrt(1 - GAMMA**2), 29)
    assert found["north"].results["best"].episodes == 29
    assert "few_episodes" in codes(found["rare"].results["logged"])


def test_a_numeric_state_column_is_split_into_quartiles():
    log = steering(discrete=True, episodes=16, steps=4)
    found = tdformer.compare(log, 0.5, {}, by="state").segments
    assert [part.results["logged"].episodes for part in found.values()] == [4] * 4


def test_improve_finds_the_optimal_table_and_its_gain_comes_from_the_other_half():
    found = tdformer.improve(table_log(episodes=200), GAMMA)
    assert found.policy(STATES).tolist() == best_actions().tolist()
    (gain,) = np.diff([(p * exact_q(p))[:2].sum() / 2 for p in (1 / 3, np.eye(3)[best_actions()])])
    assert found.better
    assert holds(found, gain, widest=gain / 4)
    assert found.comparison.results["improved"].episodes == 100


def test_where_actions_do_not_matter_a_gain_is_rarely_claimed():
    claims = 0
    for seed in range(30):
        log = table_log(seed, episodes=40, steps=10)
        log["reward"] = np.random.default_rng(seed).normal(size=400)
        claims += tdformer.improve(log, GAMMA).better
    assert claims <= 2


def test_a_lucky_action_that_was_taken_once_is_not_chosen():
    log = table_log()
    log["action"][0], log["reward"][0] = 3, 1000
    assert all(3 not in tdformer.improve(log, GAMMA, seed=seed).policy(STATES) for seed in range(4))


def test_a_mask_is_honoured_in_every_form_and_after_loading(tmp_path):
    log, allowed = table_log(episodes=200), np.eye(3)[best_actions()] == 0
    expected = best_actions(allowed).tolist()
    by_function = tdformer.improve(log, GAMMA, allowed=lookup(allowed)).policy
    assert by_function(STATES).tolist() == expected
    columns = {f"may_{a}": allowed[log["state"], a] for a in range(3)}
    by_columns = tdformer.improve(log | columns, GAMMA, allowed=list(columns)).policy
    assert by_columns(STATES, allowed=allowed).tolist() == expected

    by_function.save(path := tmp_path / "policy")
    assert tdformer.load_policy(path, allowed=lookup(allowed))(STATES).tolist() == expected
    with pytest.raises(InputError, match="made with a mask"):
        tdformer.load_policy(path)(STATES)
    with pytest.raises(InputError, match="allows no action"):
        by_function(STATES, allowed=[0, 0, 0])
    tdformer.improve(log, GAMMA, allowed=[True, False, True]).policy.save(path)
    assert tdformer.load_policy(path)(STATES).tolist() == best_actions([True, False, True]).tolist()


@pytest.mark.parametrize("discrete", [True, False])
def test_the_improved_policy_earns_more_in_simulation_with_logged_actions(discrete, tmp_path):
    log, rng = steering(discrete), np.random.default_rng(2)
    found = LEAST.but(policy_updates=30).improve(log, GAMMA)
    starts = log["state"][::100]
    found.policy.save(tmp_path / "policy")
    policy, states = tdformer.load_policy(tmp_path / "policy"), np.linspace(-2, 2, 9)[:, None]
    assert np.array_equal(policy(states), found.policy(states))
    assert log["action"].min() <= policy(states).min() < policy(states).max() <= log["action"].max()
    assert not discrete or np.isin(policy(states), log["action"]).all()
    before = steered_value(lambda x: rng.choice(log["action"], len(x)), starts, 30)
    assert found.better
    assert steered_value(policy, starts, 30) > 0.6 * before


@pytest.mark.parametrize(("horizon", "action", "gain"), [(1, 0, 0.15), (5, 1, 1.25)])
def test_a_short_horizon_favours_the_quick_reward(horizon, action, gain):
    """Action 0 pays 0.3 at once. Action 1 leads to state 1, which pays 1."""
    moves, pay = np.tile(np.eye(2), (2, 1, 1)), np.array([[0.3, 0], [1.3, 1]])
    log = table_log(episodes=200, chances=(0.5, 0.5), moves=moves, pay=pay)
    found = tdformer.improve(log, 1, horizon=horizon)
    assert found.policy([0, 1]).tolist() == [action] * 2
    assert found.gain == pytest.approx(gain, rel=0.25)


def test_with_history_the_improved_policy_acts_on_the_observation_before(tmp_path):
    cues, actions = np.random.default_rng(0).integers(2, size=(2, 140, 20))
    pays = actions == np.c_[cues[:, :1], cues[:, :-1]]
    log = {"state": cues.ravel(), "action": actions.ravel(), "reward": 1.0 * pays.ravel()}
    log["truncated"] = np.arange(2800) % 20 == 19
    found = tdformer.improve(log, 0.5, history=2)
    found.policy.save(tmp_path / "policy")
    policy = tdformer.load_policy(tmp_path / "policy")
    assert policy([[0, 0], [0, 1], [1, 0], [1, 1]]).tolist() == [0, 0, 1, 1]
    assert found.better
    assert tdformer.evaluate(log, 0.5, policy=policy, history=2).value == pytest.approx(2, abs=0.01)
    with pytest.raises(InputError, match="reads the last 2 observations"):
        tdformer.evaluate(log, 0.5, policy=policy)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda log: tdformer.compare(log, GAMMA, [np.abs]), "by name"),
        (lambda log: tdformer.compare(log, GAMMA, {"logged": np.abs}), "another name"),
        (lambda log: tdformer.compare(log, GAMMA, {"odd": np.sin}), "Policy 'odd'"),
        (lambda log: tdformer.compare(log, GAMMA, {}, by="site"), "no column 'site'"),
        (lambda log: tdformer.compare(tdformer.load(log), GAMMA, {}, by="site"), "keep="),
        (lambda log: tdformer.improve(log, GAMMA, allowed=[1, 0]), "each of the 3 actions"),
        (lambda log: tdformer.improve(table_log(episodes=2), GAMMA), "at least 4"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(InputError, match=message):
        call(table_log(episodes=6))


def test_the_commands_go_from_a_log_to_actions_that_stay_text(run):
    log, names = table_log(episodes=200), np.array(["=1+1", "\x1b[2Jwait", "go"])
    pd.DataFrame(log | {"action": names[log["action"]]}).to_csv("log.csv", index=False)
    pd.DataFrame({"state": STATES}).to_csv("states.csv", index=False)
    improved = run("improve", "log.csv", "--gamma", GAMMA, "--save", "new.safetensors")
    assert "The new policy is better." in improved.out
    flags = [
        "compare",
        "log.csv",
        "--gamma",
        GAMMA,
        "--policy",
        "new=new.safetensors",
        "--by",
        "state",
    ]
    answer = json.loads(run(*flags, "--json").out)
    assert (answer["ranking"], list(answer["segments"])) == (["new", "logged"], ["0", "1"])
    assert "Where state is 1 (100 episodes)" in run(*flags).out
    shown = np.array(["'=1+1", "\\x1b[2Jwait", "go"])[best_actions()].tolist()
    assert run("predict", "new.safetensors", "states.csv").out.splitlines() == ["action", *shown]


def test_a_stored_policy_keeps_its_rule_and_its_averaged_actions():
    folder = Path(__file__).parents[1] / "stored"
    expected = json.loads((folder / "expected-v4.json").read_text(encoding="utf-8"))
    policy = tdformer.load_policy(folder / "kernel-policy-v4.safetensors")
    assert policy([[0], [1]]).ravel() == pytest.approx(expected["actions"])
    assert repr(policy) == expected["rule"]


def test_a_stored_policy_with_a_warped_column_still_acts_the_same():
    policy = tdformer.load_policy(Path(__file__).parents[1] / "stored/kernel-policy-v3.safetensors")
    assert policy([[-1.0], [1.0], [0.3]]).tolist() == [1, -1, -1]


@pytest.mark.parametrize("version", ["v1", "v2"])
@pytest.mark.parametrize("kind", ["tabular", "kernel"])
def test_policies_and_action_values_of_every_released_version_still_open(kind, version):
    folder = Path(__file__).parents[1] / "stored"
    expected = json.loads((folder / f"expected-{version}.json").read_text())[kind]
    policy = tdformer.load_policy(folder / f"{kind}-policy-{version}.safetensors")
    result = tdformer.load_result(folder / f"{kind}-q-{version}.safetensors")
    assert policy([[0], [1]]).tolist() == expected["actions"]
    assert result.q([[0], [1]], expected["actions"]) == pytest.approx(expected["q"])


def test_a_printed_rule_has_one_line_for_sibling_branches_of_one_action():
    # Above 0 the second action is the commonest throughout, but less so beyond 1.
    rng = np.random.default_rng(0)
    x = rng.integers(-9, 11, 4000) / 5
    second = (x > 0) & ((x <= 1) | (rng.random(4000) < 0.6))
    as_amounts, as_actions = second[:, None] * 1.0, np.eye(2)[second * 1]
    assert len(rule({"x": x}, as_amounts, 6)) == 3
    assert [str(*leaf) for leaf in rule({"x": x}, as_actions, 6)] == ["x ≤ 0", "x > 0"]
