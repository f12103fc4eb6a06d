"""`evaluate(policy=)`, against exact solves and simulation."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import tdformer
from tdformer import InputError
from tdformer.tasks import collect
from tests.helpers.checks import codes, holds, textbook_width
from tests.helpers.decisions import GAMMA, PAY, exact_q, lookup, steered_value, steering, table_log
from tests.helpers.processes import autoregression
from tests.helpers.tuned import MODEST

CHANCES = np.random.default_rng(1).dirichlet([1] * 3, 5)
STATES = np.arange(5)


@pytest.mark.parametrize(("gamma", "horizon"), [(GAMMA, None), (1, 6)])
def test_a_table_gives_the_exact_values_of_the_counted_process(gamma, horizon):
    log, moves = table_log(), np.zeros((5, 3, 5))
    np.add.at(moves, (log["state"], log["action"], log["next_state"]), 1)
    q = exact_q(CHANCES, gamma, horizon or 400, moves / moves.sum(axis=2, keepdims=True))
    values = (CHANCES * q).sum(axis=1)
    result = tdformer.evaluate(log, gamma, policy=lookup(CHANCES), horizon=horizon)
    assert (result.status, result.coverage) == ("ok", 1)
    assert result.value == pytest.approx(values[:2].mean())
    assert result.q(STATES) == pytest.approx(q)
    assert result.advantage(STATES, [2] * 5) == pytest.approx(q[:, 2] - values)


def test_intervals_and_paired_intervals_cover_the_truth():
    other = 0.8 * CHANCES + 0.2 / 3
    first, second = ((p * exact_q(p)).sum(axis=1)[:2].mean() for p in (CHANCES, other))
    alone, paired = [], []
    for seed in range(60):
        policies = {"a": lookup(CHANCES), "b": lookup(other)}
        found = tdformer.compare(table_log(seed, 30, 20), GAMMA, policies)
        alone.append(found.results["a"])
        paired.append(found.difference("a", "b"))
    for answers, truth in ((alone, first), (paired, first - second)):
        assert sum(holds(x, truth) for x in answers) >= 54
        needed = textbook_width(np.std([x.value for x in answers]), 1)
        assert np.median([np.ptp(x.interval) for x in answers]) < 2 * needed
    assert np.ptp(found.difference("a", "b").interval) < 0.5 * np.ptp(found.results["a"].interval)


def test_one_policy_in_every_form_has_one_value():
    log = table_log()
    actions, names = np.array([2, 0, 1, 1, 0]), np.array(["hold", "sell", "wait"])
    expected = tdformer.evaluate(log, GAMMA, policy=lookup(actions)).value
    flags = {f"p{a}": 1.0 * (actions[log["state"]] == a) for a in range(3)}
    text = {key: np.array(list("abcde"))[log[key]] for key in ("state", "next_state")}
    for changes, policy in [
        ({}, lookup(np.eye(3)[actions])),
        ({}, lambda s: torch.tensor(actions[s], dtype=torch.float32)),
        ({"new": actions[log["state"]]}, "new"),
        (flags, list(flags)),
        (
            text | {"action": names[log["action"]]},
            lambda s: [names[actions[ord(x) - 97]] for x in s[:, 0]],
        ),
    ]:
        assert tdformer.evaluate(log | changes, GAMMA, policy=policy).value == pytest.approx(
            expected
        )


def test_a_random_policy_is_averaged_whether_or_not_it_takes_rng():
    def draw(states, rng):
        return (CHANCES[states[:, 0]].cumsum(axis=1) < rng.random((len(states), 1))).sum(axis=1)

    log, own = table_log(), np.random.default_rng(5)
    expected = tdformer.evaluate(log, GAMMA, policy=lookup(CHANCES)).value
    for policy in (draw, lambda states: draw(states, own)):
        assert tdformer.evaluate(log, GAMMA, policy=policy).value == pytest.approx(
            expected, rel=0.005
        )


@pytest.mark.parametrize(
    ("discrete", "policy", "horizon"),
    [
        (True, lambda x: np.where(x[:, 0] > 0, -1, 1), None),
        (False, lambda x: -0.5 * x, None),
        (False, lambda x: 0.3 - 0.3 * x, 8),
    ],
)
@pytest.mark.usefixtures("least_work")
def test_continuous_states_match_simulation_and_the_result_can_be_saved(
    discrete, policy, horizon, tmp_path
):
    log = steering(discrete)
    starts, states = log["state"][::25], log["state"][:50, None]
    result = tdformer.evaluate(log, GAMMA, policy=policy, horizon=horizon)
    truth = steered_value(policy, starts, horizon or 100)
    assert (result.status, result.value) == ("ok", pytest.approx(truth, rel=0.05))
    assert result.advantage(states, policy(states)) == pytest.approx(0, abs=1e-3)
    result.save(tmp_path / "q")
    loaded = tdformer.load_result(tmp_path / "q")
    assert loaded.to_dict() == result.to_dict()
    assert np.array_equal(
        loaded.advantage(states, log["action"][:50]), result.advantage(states, log["action"][:50])
    )


@pytest.mark.usefixtures("modest_work")
def test_columns_give_what_the_function_gives_also_at_cut_offs():
    log = steering(discrete=False, episodes=30)
    by_function = tdformer.evaluate(log, GAMMA, policy=lambda x: -0.5 * x, estimator="td")
    by_column = tdformer.evaluate(log | {"new": -0.5 * log["state"]}, GAMMA, policy="new")
    assert by_column.value == pytest.approx(by_function.value, rel=0.005)


@pytest.mark.usefixtures("modest_work")
def test_actions_that_the_log_does_not_cover_are_warned_of_and_widen_the_interval():
    log = steering(discrete=False, episodes=30, gain=-0.5, noise=0.02)
    result = tdformer.evaluate(log, GAMMA, policy=lambda x: 0.3 * x + 0.5)
    assert "poor_coverage" in codes(result)

    log = table_log()
    kept = ~((log["state"] == 3) & (log["action"] == 0))
    log = {key: column[kept] for key, column in log.items()} | {
        "truncated": np.ones(kept.sum(), bool)
    }
    result = tdformer.evaluate(log, GAMMA, policy=lookup([0] * 5), start_states=[0])
    assert "poor_coverage" in codes(result)
    possible = np.ptp(PAY) / (1 - GAMMA)
    assert holds(result, exact_q(np.eye(3)[[0] * 5])[0, 0], widest=possible / 2)


def test_an_action_that_acts_a_step_late_is_warned_of():
    rng = np.random.default_rng(0)
    actions = rng.integers(2, size=(60, 31))
    log = {
        "state": rng.normal(size=1800),
        "action": actions[:, 1:].ravel(),
        "reward": actions[:, :-1].ravel(),
    }
    log["truncated"] = np.arange(1800) % 30 == 29
    result = tdformer.evaluate(log, GAMMA, policy=lambda s: np.ones(len(s), int), estimator="td")
    assert "delayed_effects" in codes(result)


def test_baird_s_counterexample_with_rewards_does_not_diverge():
    features = np.c_[2 * np.eye(7), np.ones(7)]
    features[6, 6:] = 1, 2
    moves = np.stack([np.tile([1 / 6] * 6 + [0], (7, 1)), np.tile(np.eye(7)[6], (7, 1))], axis=1)
    pay = np.c_[np.zeros(7), np.linspace(-1, 1, 7)]
    log = table_log(chances=(6 / 7, 1 / 7), moves=moves, pay=pay)
    truth = exact_q(np.eye(2)[[1] * 7], 0.99, 5000, moves, pay)[:2, 1].mean()
    rng = np.random.default_rng(0)
    for jitter in (0, 0.01):  # with jitter no state repeats, and the kernel takes over
        shown = {
            k: features[log[k]] + jitter * rng.normal(size=(2400, 8))
            for k in ("state", "next_state")
        }
        shown["next_state"][~log["truncated"]] = shown["state"][1:][~log["truncated"][:-1]]
        result = tdformer.evaluate(
            log | shown, 0.99, policy=lambda s: np.ones(len(s), int), estimator="td"
        )
        assert result.value == pytest.approx(truth, rel=0.03)


def test_mountain_car_does_not_diverge():
    def rock(s):
        return 2 * (s[:, 1] >= 0)

    log = collect("MountainCar-v0", rock, noise=0.3, episodes=30, max_steps=400, workers=1).log
    truth = tdformer.evaluate(
        collect("MountainCar-v0", rock, episodes=30, workers=1).log, 0.99
    ).logged_return
    policies = {"rock": rock, "brake": lambda s: 2 - rock(s)}
    found = MODEST.but(training=(750, 750)).compare(log, 0.99, policies).results
    assert found["rock"].value == pytest.approx(truth, rel=0.1)
    assert holds(found["rock"], truth, widest=(truth + 100) / 3)  # never arriving is worth −100
    assert "poor_coverage" in codes(found["brake"]) or found["brake"].value == pytest.approx(-100)
    assert list(found) == ["rock", "logged", "brake"]


def test_a_loop_that_never_ends_at_gamma_1_gives_no_confident_number():
    rows = [(0, "stay", -1, 0, False), (0, "leave", -1, 0, True)] * 70
    log = pd.DataFrame(rows, columns=["state", "action", "reward", "next_state", "terminated"])
    assert tdformer.evaluate(log, 1, policy=lambda s: ["stay"] * len(s)).status == "failed"


@pytest.mark.usefixtures("least_work", "separate_rollouts")
def test_torch_and_stable_baselines_models_are_policies():
    from stable_baselines3 import PPO

    log = collect("CartPole-v1", episodes=12, workers=1).log
    agent = PPO("MlpPolicy", "CartPole-v1", seed=0, device="cpu")
    network = torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.Dropout(), torch.nn.Softmax(1))
    policies = {
        "agent": agent,
        "agent by hand": lambda s: agent.predict(s, deterministic=True)[0],
        "network": network,
        "network by hand": lambda s: network[0](torch.tensor(s).float()).softmax(1),
    }
    found = tdformer.compare(log, 0.9, policies).results
    assert found["agent"].value == found["agent by hand"].value
    assert found["network"].value == found["network by hand"].value != found["agent"].value
    assert network.training


@pytest.mark.filterwarnings("ignore")
def test_a_d3rlpy_algorithm_is_a_policy():
    d3rlpy = pytest.importorskip("d3rlpy", reason="it pins another Gymnasium")
    log, agent = (
        collect("CartPole-v1", episodes=12, workers=1).log,
        d3rlpy.algos.DQNConfig().create(),
    )
    agent.create_impl((4,), 2)
    found = tdformer.compare(log, 0.9, {"a": agent, "b": lambda s: agent.predict(s)}).results
    assert found["a"].value == found["b"].value is not None


def test_history_recovers_a_hidden_velocity_and_a_warning_says_that_it_would(tmp_path):
    rng = np.random.default_rng(0)
    angle = rng.uniform(0, 2 * np.pi, (60, 1)) + 0.4 * np.arange(40)
    log = {"state": np.sin(angle).ravel(), "reward": np.sin(angle).ravel()}
    log["truncated"] = np.tile(np.arange(40) == 39, 60)
    assert "history_would_help" in codes(tdformer.evaluate(log, 0.8))
    assert "history_would_help" not in codes(tdformer.evaluate(autoregression(), 0.8))
    result = tdformer.evaluate(log, 0.8, history=2)
    assert "history_would_help" not in codes(result)
    result.save(tmp_path / "result")
    now = np.array([0.5, 2.5, 4])
    truth = np.sin(now[:, None] + 0.4 * np.arange(100)) @ 0.8 ** np.arange(100)
    frames = np.sin(now[:, None, None] + [[-0.4], [0]])
    assert tdformer.load_result(tmp_path / "result").predict(frames) == pytest.approx(
        truth, abs=0.1
    )
    with pytest.raises(InputError, match=r"\(N, 2, 1\)"):
        result.predict(frames[:, 0])


def test_history_helps_a_table_and_a_policy_still_sees_one_observation():
    state = np.tile([0, 1, 0, 2], 500)
    log = {"state": state, "reward": 1.0 * (state == 1), "action": 0 * state}
    log["truncated"] = np.arange(2000) % 40 == 39
    assert "history_would_help" in codes(tdformer.evaluate(log, 0.5))
    result = tdformer.evaluate(log, 0.5, history=2, policy=lookup([0, 0, 0]))
    assert result.predict([[2, 0], [1, 0]]) == pytest.approx([8 / 15, 2 / 15])


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (lambda s: np.zeros((len(s), 2)), r"shape \(\d+, 2\).*probabilities \(N, 3\)"),
        (lambda s: 0, r"shape \(\)"),
        (lambda s: np.full(len(s), np.nan), "NaN"),
        (lambda s: np.full(len(s), 7), "'7' does not occur in the log"),
        (lambda s: np.full((len(s), 3), 0.5), "do not sum to 1"),
        (lambda s: (np.zeros(len(s)), None), "Return only the actions"),
        ("nothing", "no column 'nothing'"),
        (3, "Give a function"),
    ],
)
def test_a_faulty_policy_is_told_what_is_wrong(policy, message):
    with pytest.raises(InputError, match=message):
        tdformer.evaluate(table_log(episodes=4), GAMMA, policy=policy)


def test_a_log_without_actions_cannot_value_another_policy():
    with pytest.raises(InputError, match="no actions"):
        tdformer.evaluate(autoregression(episodes=2), GAMMA, policy=np.zeros_like)


def test_the_command_takes_a_function_or_columns(run):
    log = table_log()
    pd.DataFrame(log | {"new": log["state"] % 3}).to_csv("log.csv", index=False)
    Path("thirds.py").write_text("def act(observations):\n    return observations[:, 0] % 3")
    first, second = (
        json.loads(run("evaluate", "log.csv", "--gamma", GAMMA, *flags, "--json").out)["value"]
        for flags in (["--policy", "thirds:act"], ["--policy-columns", "new"])
    )
    assert first == second == tdformer.evaluate(log, GAMMA, policy=lookup(STATES % 3)).value
