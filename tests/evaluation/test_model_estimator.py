"""The model estimator and the choice between it and TD, against exact solves and simulation."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tdformer
from benchmarks.snapshots import Greedy, networks
from tdformer import InputError
from tests.helpers.checks import codes, holds
from tests.helpers.decisions import GAMMA, damped_width, exact_q, steered_value, steering, table_log
from tests.helpers.processes import SHARED_LOGS
from tests.helpers.tuned import LEAST, MODEST, in_pieces_of

CASES = SHARED_LOGS.parent / "cases"
SHORT_TRAINING = MODEST.but(training=(1000, 1000))


def damping(x):
    return -0.5 * x[:, :1]


def modelled(log, gamma, policy, tuned=MODEST, **options):
    result = tuned.evaluate(log, gamma, policy=policy, estimator="model", **options)
    assert result.estimator == "model"
    return result


def episodes_of(step, first, steps):
    """`step` takes the states of all episodes to their actions, rewards and next states."""
    rows, x = [], first
    for t in range(steps):
        action, reward, after = step(x)
        rows.append((x, action, reward, after, np.full(len(x), t == steps - 1)))
        x = after
    parts = (np.stack(part, axis=1) for part in zip(*rows, strict=True))
    names = ("observations", "actions", "rewards", "next_observations", "timeouts")
    return {name: x.reshape(-1, *x.shape[2:]) for name, x in zip(names, parts, strict=True)}


@pytest.mark.parametrize(("gamma", "horizon"), [(GAMMA, None), (1, 7), (0, None)])
def test_given_start_states_and_predictions_match_simulation(gamma, horizon):
    starts = np.array([[-1.5], [1.0]])
    result = modelled(steering(False), gamma, damping, horizon=horizon, start_states=starts)
    truths = [steered_value(damping, start, horizon or 100, gamma) for start in starts]
    assert result.value == pytest.approx(np.mean(truths), rel=0.03)
    assert result.predict(starts) == pytest.approx(truths, rel=0.08)


def test_noise_that_depends_on_the_action_is_modelled():
    """The state's mean stays 0, so a model without noise would value every policy at 0."""
    rng = np.random.default_rng(0)

    def step(x):
        action = rng.integers(2, size=len(x))
        noise = (0.3 + 0.7 * action[:, None]) * rng.normal(size=x.shape)
        return action, -(x[:, 0] ** 2), 0.6 * x + noise

    log = episodes_of(step, np.zeros((200, 1)), 25)
    policies = {"calm": lambda x: np.zeros(len(x), int), "wild": lambda x: np.ones(len(x), int)}
    found = MODEST.compare(log, GAMMA, policies, estimator="model").results
    for name, deviation in (("calm", 0.3), ("wild", 1)):
        truth = -(deviation**2) * GAMMA / (1 - GAMMA) / (1 - 0.36 * GAMMA)
        assert found[name].value == pytest.approx(truth, rel=0.1)
        assert holds(found[name], truth, widest=abs(truth) / 2)


def test_labels_constants_and_terminations_by_chance():
    rng, log, names = np.random.default_rng(0), table_log(episodes=500), np.array(list("abcde"))
    ends = rng.random(len(log["state"])) < 0.2 * (log["state"] == 3)
    episode = np.arange(len(ends)) // 40
    kept = pd.Series(ends).groupby(episode).cumsum() == ends
    frame = pd.DataFrame({"room": names[log["state"]], "noise": rng.normal(size=len(ends))})
    frame = frame.assign(site="north", one=1.0, episode=episode, terminated=ends)
    frame = frame.assign(action=log["action"], reward=log["reward"])[kept]
    actions = np.array([2, 0, 1, 1, 0])

    def policy(states):
        return actions[names.searchsorted(states[:, 0].astype(str))]

    loaded = tdformer.load(frame, state=["room", "noise", "site", "one"])
    result = modelled(loaded, GAMMA, policy, SHORT_TRAINING)
    q = exact_q(np.eye(3)[actions], GAMMA * np.array([[[1]], [[1]], [[1]], [[0.8]], [[1]]]))
    truth = q[[0, 1], actions[:2]].mean()
    assert (result.status, result.value) == ("ok", pytest.approx(truth, rel=0.05))
    assert holds(result, truth, widest=0.1 * truth)


@pytest.mark.parametrize("kind", ["embedding", "noise"])
def test_hundreds_of_columns(kind):
    log, rng, wide = steering(False, episodes=80), np.random.default_rng(0), {}
    (weights, shifts), noise = rng.normal(size=(2, 199)), rng.normal(size=(80, 26, 199))
    for key, steps in (("state", slice(-1)), ("next_state", slice(1, None))):
        embedded = np.tanh(log[key][:, None] * weights + shifts)
        wide[key] = np.c_[
            log[key], noise[:, steps].reshape(-1, 199) if kind == "noise" else embedded
        ]
    result = modelled(log | wide, GAMMA, damping, SHORT_TRAINING)
    starts = log["state"][::25]
    truth = steered_value(damping, starts)
    assert result.value == pytest.approx(truth, rel=0.08)
    assert holds(result, truth, widest=2 * damped_width(starts))


def springs(act, steps, episodes=100):
    """Only the position is logged. It starts at rest, as `history` takes it to."""
    rng = np.random.default_rng(0)
    velocity = np.zeros((episodes, 1))

    def step(x):
        action = act(x, rng)
        velocity[:] = 0.7 * velocity + 0.3 * (action - x) + 0.02 * rng.normal(size=x.shape)
        return action, -(x[:, 0] ** 2), x + velocity

    return episodes_of(step, rng.normal(size=(episodes, 1)), steps)


def test_history_makes_a_hidden_velocity_visible():
    log = springs(lambda x, rng: 0.7 * rng.normal(size=x.shape), 25)
    rewards = springs(lambda x, _: 0.4 * x, 80)["rewards"].reshape(100, -1)
    truth = rewards.mean(axis=0) @ GAMMA ** np.arange(80)
    unaided = MODEST.evaluate(log, GAMMA, policy=lambda x: 0.4 * x, history=1)
    assert "history_would_help" in codes(unaided)
    by_lags = MODEST.evaluate(log, GAMMA, policy=lambda x: 0.4 * x)
    assert (by_lags.status, by_lags.value) == ("ok", pytest.approx(truth, rel=0.04))
    result = modelled(log, GAMMA, lambda x: 0.4 * x, history=2)
    assert (result.status, result.value) == ("ok", pytest.approx(truth, rel=0.04))


def test_an_action_that_acts_a_step_late_is_recalled():
    def lagging(act, steps):
        rng, last = np.random.default_rng(0), np.zeros((100, 1))

        def step(x):
            action = act(x, rng)
            after = 0.8 * x + 0.1 * action + 0.4 * last + 0.1 * rng.normal(size=x.shape)
            last[:] = action
            return action, -((x[:, 0] - 1) ** 2), after

        return episodes_of(step, rng.normal(size=(100, 1)), steps)

    rewards = lagging(lambda x, _: 0.6 - 0.3 * x, 80)["rewards"].reshape(100, -1)
    log = lagging(lambda x, rng: 0.7 * rng.normal(size=x.shape), 25)
    result = modelled(log, GAMMA, lambda x: 0.6 - 0.3 * x)
    assert result.value == pytest.approx(rewards.mean(axis=0) @ GAMMA ** np.arange(80), rel=0.06)


def test_a_log_in_pieces_is_sampled_for_the_model():
    log, tuned = (
        steering(False, 120),
        MODEST.but(sizes=in_pieces_of(512), model_rows=1000, model_leads=1000),
    )
    result = tuned.evaluate(log, GAMMA, policy=damping, estimator="model")
    assert result.value == pytest.approx(steered_value(damping, log["state"][::25]), rel=0.05)


@pytest.mark.usefixtures("separate_rollouts")
def test_each_estimator_s_answer_is_shown_and_compare_repeats_evaluate(tmp_path):
    log = steering(False, episodes=20)
    both, alone = (LEAST.evaluate(log, GAMMA, policy=damping, estimator=x) for x in ("auto", "td"))
    assert (list(both.estimates), list(alone.estimates)) == (["td", "model"], ["td"])
    assert both.estimates["td"].value == alone.value != both.estimates["model"].value
    assert both.estimates[both.estimator] == (both.value, both.interval)
    policies = {"other": lambda x: 0 * x, "same": damping, "column": "new"}
    found = LEAST.compare(log | {"new": -0.5 * log["state"]}, GAMMA, policies).results
    assert found["same"].to_dict() == both.to_dict()
    assert list(found["column"].estimates) == list(found["logged"].estimates) == ["td"]
    both.save(tmp_path / "result")
    assert tdformer.load_result(tmp_path / "result").estimates == both.estimates


def test_a_policy_that_knows_only_the_logged_states_keeps_td():
    log = steering(False, episodes=20, steps=10)
    known = {x: -0.5 * x for x in np.r_[log["state"], log["next_state"]]}
    work = partial(LEAST.evaluate, log, GAMMA, policy=lambda s: [known[x] for x in s[:, 0]])
    result = work()
    assert (result.value, result.estimates["model"]) == (work(estimator="td").value, (None, None))
    with pytest.raises(InputError, match=r"model imagined \(KeyError"):
        work(estimator="model")


def test_segments_have_their_own_rollouts():
    log = steering(False)
    starts = log["state"][::25]
    log["far"] = np.where(abs(starts) > 0.7, "yes", "no").repeat(25)
    found = LEAST.compare(log, GAMMA, {"new": damping}, by="far", estimator="model").segments
    for name, part in found.items():
        own = starts[log["far"][::25] == name]
        truth = steered_value(damping, own)
        assert part.results["new"].value == pytest.approx(truth, rel=0.1)
        assert holds(part.results["new"], truth, widest=2 * damped_width(own))


@pytest.mark.parametrize(
    ("episodes", "steps", "code"),
    [(1, 30, "few_episodes"), (2, 2, "few_episodes"), (12, 1, "poor_coverage")],
)
def test_a_tiny_log_gives_no_confident_wrong_answer(episodes, steps, code):
    log = steering(False, episodes, steps)
    result = MODEST.but(training=(600, 600)).evaluate(log, GAMMA, policy=damping)
    assert (result.status, code in codes(result)) == ("doubtful", True)
    worst = log["reward"].min() / (1 - GAMMA)
    assert holds(result, steered_value(damping, log["state"][::steps]), widest=-1.01 * worst)


def test_a_policy_that_leaves_the_log_is_doubtful_and_is_not_picked():
    log = steering(False, gain=-0.5, noise=0.3)
    log["reward"] = np.minimum(log["state"], 4) - np.maximum(log["state"] - 4, 0) ** 2
    policies = {"wild": lambda x: 3 + 0 * x, "mild": lambda x: 0.2 - 0.5 * x}
    found = MODEST.compare(log, GAMMA, policies)
    assert {"poor_coverage", "wide_interval"} <= set(codes(found.results["wild"]))
    assert next(iter(found.results)) == "wild"
    assert found.shortlist == ["mild", "wild"]
    assert found.best == found.to_dict()["best"] == "mild"


def test_a_policy_s_own_episodes_can_contradict_the_answer(monkeypatch):
    rng, steps = np.random.default_rng(0), 30
    steady = np.arange(400) % 4 == 0

    def step(x):
        """Action 1 pays only while no other has been taken, which the state does not show."""
        action = np.where(steady, 1, rng.random(400) < 0.5)
        loyal[:] &= action == 1
        return action, 1.0 * loyal, rng.normal(size=x.shape)

    loyal = np.ones(400, bool)
    log = episodes_of(step, rng.normal(size=(400, 1)), steps)
    monkeypatch.setattr(
        "tdformer.world.learned.residuals.LINK_ERRORS", np.inf
    )  # earlier actions would give it away
    result = SHORT_TRAINING.evaluate(log, GAMMA, policy=lambda x: np.ones(len(x), int))
    assert result.estimates["model"].value < 8
    assert result.estimates["doubly-robust"].value == pytest.approx(9.9, abs=0.3)
    assert (result.estimator, result.value) == ("episodes", pytest.approx(10))
    assert holds(result, 9.9, widest=0.4)  # the rule of three gives 0.3


def test_estimators_that_disagree_are_warned_of():
    log = steering(False)
    log["reward"] = log["reward"] + 1
    hasty = MODEST.but(last_discount=0.85)  # rollouts stop after two steps
    result = hasty.evaluate(log, GAMMA, policy=damping, start_states=[[2.0]], estimator="model")
    assert "estimators_disagree" in codes(result)
    values = [answer.value for answer in result.estimates.values()]
    assert all(holds(result, value, widest=1.2 * np.ptp(values)) for value in values)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"estimator": "model"}, "needs policy=.* as a function"),
        ({"estimator": "model", "policy": "action"}, "needs policy=.* as a function"),
        ({"estimator": "best"}, "one of .*auto.*td.*model"),
    ],
)
def test_an_estimator_that_cannot_run_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        tdformer.evaluate(steering(False, 4, 4), GAMMA, **options)


@pytest.mark.usefixtures("least_work")
def test_the_commands_show_both_estimators_and_the_pick(run):
    pd.DataFrame(steering(False, 20, 10)).to_csv("log.csv", index=False)
    Path("damper.py").write_text("def act(x):\n    return -0.5 * x")
    given = ("log.csv", "--gamma", GAMMA, "--policy")
    printed = run("evaluate", *given, "damper:act", "--estimator", "model").out.splitlines()
    assert [x.split()[1] for x in printed if x.endswith("chosen")] == ["model"]
    found = json.loads(run("compare", *given, "new=damper:act", "--estimator", "td", "--json").out)
    assert (found["best"], list(found["results"]["new"]["estimates"])) == ("new", ["td"])


@pytest.mark.skipif(not CASES.is_dir(), reason="no ../shared/cases")
def test_dqn_checkpoints_are_ranked_from_their_replay_buffer():
    weights = dict(np.load(CASES / "cartpole_checkpoints.npz"))
    truth = weights.pop("truth")
    policies = networks(Greedy, {key: x for key, x in weights.items() if "/" in key})
    found = tdformer.compare(CASES / "cartpole_buffer.npz", 0.99, policies)
    results = [found.results[name] for name in policies]
    assert [x.value for x in results] == pytest.approx(truth, abs=0.06 * np.ptp(truth))
    assert sum(map(holds, results, truth)) >= 6
    assert max(np.ptp(x.interval) for x in results) < 0.25 * np.ptp(truth)
    assert found.best == str(truth.argmax())
