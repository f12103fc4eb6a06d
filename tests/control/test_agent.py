"""The agent learns small tasks whose best policies are known, and keeps all that it has seen."""

import json

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from typer.testing import CliRunner

import tdformer
import tdformer.tasks
from tdformer import Agent, InputError
from tdformer.cli import app
from tdformer.control.agent import imagining, kernel, planning
from tdformer.control.agent.actions import Actions
from tdformer.control.agent.spaces import columns_of
from tdformer.world.attention import fitting
from tdformer.world.attention.regression import Ridge

BOX = spaces.Box(-np.inf, np.inf, (2,))


@pytest.fixture(autouse=True)
def few_keys(monkeypatch):
    monkeypatch.setattr(fitting, "_KEYS", 40)
    monkeypatch.setattr(planning, "_KEYS", 150)
    monkeypatch.setattr(planning, "_RUNS", 100)
    monkeypatch.setattr(planning, "_PENALTY", 1e-3)  # fewer imagined tokens need a larger one
    monkeypatch.setattr(imagining, "_WINDOW", 10)
    monkeypatch.setattr(imagining, "_TRIALS", 8)
    monkeypatch.setattr(kernel, "_GROWTH", 0.3)


class Slider(gym.Env):
    """An action moves a point in a square, and a step costs its squared distance from 0."""

    def __init__(self, units=(1, 1), offset=0.0):
        self.units, self.offset = np.array(units), offset
        self.observation_space, self.action_space = BOX, spaces.Box(-2, 2, (2,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.point, self.steps = self.np_random.uniform(-1, 1, 2), 0
        return self.point * self.units + self.offset, {}

    def step(self, action):
        self.point, self.steps = (self.point + 0.2 * action).clip(-1, 1), self.steps + 1
        shown = self.point * self.units + self.offset
        return shown, -self.point @ self.point, False, self.steps == 10, {}


class Corridor(gym.Env):
    """Nothing is earned but at the far end, which random steps would hardly ever reach."""

    observation_space = spaces.Dict(place=spaces.Box(-np.inf, np.inf, ()), lit=spaces.Discrete(2))
    action_space = spaces.Discrete(3, start=-1)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.steps = 0.0, 0
        return {"place": np.array(self.place), "lit": 0}, {}

    def step(self, action):
        self.place, self.steps = max(self.place + action - 0.25, 0), self.steps + 1
        shown, ends = {"place": np.array(self.place), "lit": int(action > 0)}, self.place > 12
        return shown, float(ends), ends, self.steps == 40, {}


def agent_for(env, **options):
    return Agent(env.observation_space, env.action_space, **options)


def episode(agent, env, seed=1):
    observation, rewards, over = env.reset(seed=seed)[0], [], False
    while not over:
        action = agent.act(observation, explore=False)
        assert env.action_space.contains(action)
        observation, reward, *flags, _ = env.step(action)
        rewards, over = [*rewards, reward], any(flags)
    return rewards


@pytest.mark.parametrize(("units", "offset"), [((1, 1), 0), ((1e-3, -1e4), 50)])
def test_a_point_is_steered_home_in_any_units_with_no_gradient(units, offset, monkeypatch):
    monkeypatch.setattr(torch.autograd, "grad", None)
    monkeypatch.setattr(torch.autograd, "backward", None)
    agent = agent_for(env := Slider(units, offset), gamma=0.9)
    assert len(agent.learn(env, 205)) == 20
    # Three steps at full speed reach 0 from anywhere. Standing still costs 2/3 a step.
    assert np.mean([episode(agent, env, seed)[3:] for seed in range(5)]) > -0.03


def test_optimism_finds_a_far_reward_through_dict_observations():
    agent = agent_for(env := Corridor())
    agent.learn(env, 550)
    rewards = episode(agent, env)
    assert (rewards[-1], len(rewards) < 20) == (1, True)  # 17 steps are the fewest


def test_a_table_finds_the_shortest_path_along_the_cliff():
    agent = agent_for(env := gym.make("CliffWalking-v1", max_episode_steps=100))
    agent.learn(env, 1000)
    assert sum(episode(agent, env)) == -13


@pytest.mark.parametrize("space", [spaces.Discrete(1), spaces.Box(0, 1, (1,))], ids=str)
@pytest.mark.parametrize("terminates", [True, False])
def test_a_time_limit_is_no_termination(space, terminates):
    """Action 1 pays twice as much, and stops the episode. That is a loss only if it terminates."""
    agent, state = Agent(space, spaces.Discrete(2), gamma=0.9), np.zeros(space.shape)
    for step in range(60):
        stops = step % 2
        after = state + stops * isinstance(space, spaces.Box)
        agent.observe(state, stops, 1 + stops, after, stops and terminates, stops)
        if stops and not terminates:
            agent.observe(after, step % 4 // 2, 1.5, state, False, False)
    assert agent.act(state, explore=False) == (0 if terminates else 1)


@pytest.mark.parametrize("make", [Slider, Corridor, lambda: gym.make("Blackjack-v1")])
def test_a_saved_agent_goes_on_exactly_as_the_original(make, tmp_path):
    agent = agent_for(env := make(), seed=3)
    agent.learn(env, 65)
    agent.save(tmp_path / "agent")
    again = tdformer.load_agent(tmp_path / "agent")
    assert again.learn(make(), 45) == agent.learn(env, 45)
    assert np.array_equal(again.log.actions, agent.log.actions)
    assert np.array_equal(again(states := agent.log.observations), agent(states))


@pytest.mark.usefixtures("least_work")
def test_it_starts_from_a_log_and_compare_takes_it_as_a_policy():
    log = tdformer.tasks.collect(Slider, episodes=40, workers=1).log
    agent = agent_for(env := Slider(), gamma=0.9, log=log)
    assert np.array_equal(agent.log.observations, log["observations"])
    assert np.array_equal(agent.log.truncated, log["timeouts"])
    truth = np.mean([0.9 ** np.arange(10) @ episode(agent, env, seed) for seed in range(50)])
    found = tdformer.compare(agent.log, 0.9, {"agent": agent}, horizon=10, quick=True)
    assert found.best == "agent"
    assert truth > -0.5 > found.results["logged"].interval[1]


def test_a_log_without_next_states_serves_and_a_reset_cuts_an_episode_off():
    rng = np.random.default_rng(0)
    state, action = rng.normal(size=(200, 2)), rng.integers(2, size=200)
    rows = {"state": state, "action": action, "reward": (2 * action - 1) * state[:, 0]}
    agent = Agent(BOX, spaces.Discrete(2), log=tdformer.load(rows, one_step=True))
    assert agent([[1, 0], [-1, 0]]).tolist() == [1, 0]
    for start in (0, 1, 5):
        agent.observe([start, 0], 1, 0.0, [start + 1, 0], False, False)
    assert agent.log.truncated[-3:].tolist() == [False, True, True]
    assert agent.log.terminated.sum() == 200


def test_each_action_column_takes_its_best_label_or_the_peak_of_its_parabola():
    space = spaces.Tuple([spaces.Box(0, 4, (2,)), spaces.MultiDiscrete([3, 2], start=[1, 0])])
    actions = Actions(columns_of(space, "action"))
    tried = actions.random(500, np.random.default_rng(0))
    x, y, first, second = actions.decoded(tried).T
    worth = -((x - 1) ** 2) + y**2 - (first - 2) ** 2 + second
    weights = torch.linalg.lstsq(actions.basis(tried).double(), worth[:, None]).solution
    best = actions.decoded(actions.best((actions.probes @ weights.float()).T))
    assert best[0].tolist() == pytest.approx([1, 4, 2, 1], abs=1e-4)


def test_ridge_keeps_a_clean_signal_and_shrinks_noise():
    rng = np.random.default_rng(0)
    design, true = (torch.from_numpy(rng.normal(size=x)) for x in ((200, 20), 20))
    targets = torch.column_stack([design @ true, torch.from_numpy(rng.normal(size=200))])
    weights, _ = Ridge(design, torch.ones(200).double()).solve(targets)
    assert torch.allclose(weights[:, 0], true, atol=1e-5)
    assert weights[:, 1].norm() < 0.5 * torch.linalg.lstsq(design, targets).solution[:, 1].norm()


@pytest.mark.parametrize(
    ("observed", "acted", "cause"),
    [
        (spaces.Box(0, 255, (8, 8, 3), np.uint8), spaces.Discrete(2), "is an image"),
        (spaces.Box(0, 1, (64, 64)), spaces.Discrete(2), "4,096 numbers"),
        (spaces.Text(5), spaces.Discrete(2), "type Text"),
        (spaces.Discrete(9000), spaces.Box(0, 1, (1,)), "9,000 numbers or labels"),
        (BOX, BOX, "no bounds"),
        (BOX, spaces.Discrete(1000), "1,000 discrete actions"),
    ],
)
def test_spaces_that_it_cannot_serve_get_one_message(observed, acted, cause):
    with pytest.raises(InputError, match=cause):
        Agent(observed, acted)


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (([0, np.nan], 0, 1, [0, 0]), r"nan as observation\[1\]"),
        (([0, 0], 2, 1, [0, 0]), "whole number from 0 to 1"),
        (([0, 0], 0, np.inf, [0, 0]), "reward"),
        (([0, 0], 0, 1, [0]), "has 1 numbers"),
        (((np.zeros(2), {}), 0, 1, [0, 0]), "reset returns"),
    ],
)
def test_a_bad_step_is_refused_and_leaves_the_context_as_it_was(step, cause):
    agent = Agent(BOX, spaces.Discrete(2))
    with pytest.raises(InputError, match=cause):
        agent.observe(*step, False, False)
    assert repr(agent) == "Agent(steps=0, gamma=0.99)"


def test_the_command_learns_draws_saves_and_resumes(tmp_path, monkeypatch):
    def run(*flags):
        found = CliRunner().invoke(app, ["learn", "CliffWalking-v1", "--json", *flags])
        return json.loads(found.stdout)

    monkeypatch.chdir(tmp_path)
    run("--steps=400", "--save=agent", "--test-episodes=0")
    found = run("--steps=600", "--resume=agent", "--save=agent", "--out=log.csv", "--plot=a.png")
    assert (found["steps"], found["test_return"]) == (1000, -13)
    log = tdformer.load("log.csv")
    assert found["ends"] == [x + 1 for x in np.flatnonzero(log.terminated) if x >= 400]
    assert np.array_equal(log.actions, tdformer.load_agent("agent").log.actions)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
