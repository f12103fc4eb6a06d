"""`collect` on real Gymnasium and MetaWorld simulators."""

import json
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from joblib.externals.loky import get_reusable_executor

import tdformer
from tdformer import InputError
from tdformer.support.parallel import in_parallel
from tdformer.tasks import collect
from tdformer.tasks.metaworld import MetaWorld


def same(these, those):
    return these.keys() == those.keys() and all(np.array_equal(these[k], those[k]) for k in these)


def test_the_command_sends_a_user_s_policy_to_its_workers_and_keeps_existing_files(run):
    get_reusable_executor().shutdown()  # as in a new process; later tests reuse these workers
    Path("mine.py").write_text("def left(observations):\n    return [0] * len(observations)")
    flags = ["collect", "CartPole-v1", "--policy", "mine:left", "--episodes", "10"]
    assert run(*flags, "--workers", 2).status == 0
    assert not tdformer.load("CartPole-v1.npz").actions.any()
    again = run(*flags)
    assert (again.status, "--overwrite" in again.err) == (2, True)


def test_the_log_depends_on_the_seed_and_not_on_the_workers():
    def policy(observations, rng):
        return rng.dirichlet([1, 1], len(observations))

    options = {"episodes": 12, "true_values": 10, "gamma": 0.9, "rollouts": 2}
    alone, shared = (collect("CartPole-v1", policy, workers=n, **options) for n in (1, 2))
    assert same(alone.log, shared.log)
    assert same(alone.truth, shared.truth)
    assert not same(alone.log, collect("CartPole-v1", policy, episodes=12, seed=1, workers=1).log)


def test_logged_steps_are_the_simulator_s_and_cut_offs_are_no_terminations():
    log = collect("CartPole-v1", episodes=30, max_steps=20, workers=1).log
    env = gym.make("CartPole-v1").unwrapped
    for i, state in enumerate(log["observations"]):
        env.reset()
        env.state = state.astype(float)
        after, reward, terminated, *_ = env.step(log["actions"][i])
        assert after == pytest.approx(log["next_observations"][i], abs=1e-5)
        assert (reward, terminated) == (log["rewards"][i], log["terminals"][i])
    ends = np.flatnonzero(log["terminals"] | log["timeouts"])
    assert set(np.diff(ends, prepend=-1)[log["timeouts"][ends]]) == {20}
    assert len(ends) == tdformer.load(log).episodes == 30


def test_true_values_match_an_exact_solve_although_episodes_are_cut_off():
    def lake():
        return gym.make("FrozenLake-v1", desc=["SF", "HG"], max_episode_steps=2)

    moves, rewards = np.zeros((4, 4)), np.zeros(4)
    for state, by_action in lake().unwrapped.P.items():
        for chance, after, reward, ends in (o for outcomes in by_action.values() for o in outcomes):
            rewards[state] += chance * reward / 4
            moves[state, after] += chance * (not ends) / 4
    exact = np.linalg.solve(np.eye(4) - 0.9 * moves, rewards)
    truth = collect(lake, episodes=1, true_values=10, gamma=0.9, rollouts=400, workers=1).truth
    errors = truth["values"] - exact[truth["observations"][:, 0]]
    assert (np.abs(errors) < 4 * truth["standard_errors"]).all()
    assert truth["standard_errors"].max() < 0.025


def test_noise_is_added_after_clipping_or_replaces_a_discrete_action():
    options = {"episodes": 4, "noise": 0.5, "workers": 1}
    torques = collect("Pendulum-v1", lambda x: 9 + 0 * x[:, :1], **options).log["actions"]
    assert np.mean(2 - torques) == pytest.approx(0.5 / np.sqrt(2 * np.pi), rel=0.15)
    pushes = collect("MountainCar-v0", lambda x: [2], **options).log["actions"]
    assert np.mean(pushes == 2) == pytest.approx(2 / 3, abs=0.06)


def test_metaworld_s_script_reaches_the_goal_and_sees_a_copy_of_the_state():
    log = collect("door-open", episodes=2, max_steps=120, workers=1).log
    assert log["rewards"][log["timeouts"]].min() > 4
    assert np.array_equal(log["observations"][1:120], log["next_observations"][:119])
    goals = log["observations"][::120, -3:]
    assert not np.array_equal(*goals)
    fixed = collect("door-open-v3", episodes=2, max_steps=1, goal=3, workers=1).log
    assert np.array_equal(*fixed["observations"])


@pytest.mark.parametrize("domain", ["pick-place-v3", "bin-picking-v3"])
def test_a_restored_metaworld_state_goes_on_exactly_as_the_episode_did(domain):
    world = MetaWorld(domain, goal=None)
    states, actions, rewards = [world.reset(5)], [], []
    for _ in range(70):
        actions.append(world.script(states[-1][None].copy())[0].clip(-1, 1))
        state, reward, *_ = world.step(actions[-1])
        states.append(state)
        rewards.append(reward)
    world.reset(6)
    go_back = world.way_back(5, actions[:45], states[45])
    for _ in range(2):
        go_back(0)
        again = [world.step(action) for action in actions[45:]]
        assert np.array([step[0] for step in again]) == pytest.approx(
            np.array(states[46:]), abs=1e-9
        )
        assert [step[1] for step in again] == pytest.approx(rewards[45:], abs=1e-9)


def test_without_the_extra_it_says_how_to_install_it(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "metaworld.policies", None)
    outcome = run("collect", "pick-place-v3")
    assert outcome.status == 2
    assert "pip install '.[metaworld]'" in outcome.err


@pytest.mark.parametrize("ending", ["npz", "h5", "parquet", "csv"])
@pytest.mark.parametrize("env", ["Pendulum-v1", "Blackjack-v1", "FrozenLake-v1"])
def test_every_format_reads_back_as_the_arrays(run, env, ending):
    flags = ["--episodes", 4, "--max-steps", 9, "--true-values", 3, "--gamma", 0.5, "--json"]
    summary = json.loads(run("collect", env, "--out", f"log.{ending}", *flags).out)
    arrays = collect(env, episodes=4, max_steps=9, true_values=3, gamma=0.5)
    written, expected = tdformer.load(summary["log"]), tdformer.load(arrays.log)
    for name in ("observations", "actions", "rewards", "next_observations", "terminated"):
        assert np.array_equal(getattr(written, name), getattr(expected, name))
    assert (written.episodes, written.warnings) == (4, ())
    assert np.array_equal(written._schema.read(summary["truth"]), arrays.truth["observations"])


class Restless(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(10**6), gym.spaces.Discrete(2)
    count = 0

    def reset(self, *, seed=None, options=None):
        self.count += 1
        return self.count, {}

    def step(self, action):
        return self.count, 1.0, True, False, {}


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("CartPol-v1", {}, "Did you mean"),
        ("pick-plaze", {}, "'pick-place-v3'"),
        ("CartPole-v1", {"policy": "scripted"}, "for MetaWorld"),
        ("CartPole-v1", {"policy": lambda x: x}, r"shape \(1, 4\).*\(N, 2\)"),
        ("CartPole-v1", {"policy": lambda x: [0.5]}, "does not have"),
        ("CartPole-v1", {"policy": lambda x: [[0.9, 0.9]]}, "sums to 1.8"),
        ("Pendulum-v1", {"policy": lambda x: [[np.nan]]}, "NaN"),
        ("CartPole-v1", {"noise": 2}, "from 0 to 1"),
        ("CartPole-v1", {"goal": 1}, "only MetaWorld"),
        ("CartPole-v1", {"true_values": 5}, "--gamma"),
        (Restless, {"true_values": 1, "gamma": 0.5}, "different states"),
    ],
)
def test_bad_input_is_refused(env, options, message):
    with pytest.raises(InputError, match=message):
        collect(env, episodes=1, **options)


def test_workers_that_are_replaced_for_growing_lose_no_job():
    def work(job):
        if job in (2, 3):
            sys.kept_by_a_test = b"x" * 400_000_000
        time.sleep(0.6 + 0.5 * (job in (2, 3)))
        return job

    assert in_parallel("Growing", work, range(8), workers=2) == list(range(8))
