"""The agent records, reads and stores just what it was given."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

import tdformer
from tdformer import Agent, InputError
from tests.control.test_agent import Slider, agent_for, few_keys  # noqa: F401

LINE, TWO = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)


class Noise(gym.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.observation_space.sample(), 0.0, False, False, {}


class Sensors(spaces.Dict):
    """Some libraries have spaces of their own."""


@pytest.mark.parametrize(
    ("observed", "acted"),
    [
        (spaces.Box(0, np.inf, (2,), np.int64), TWO),
        (spaces.Box(-np.inf, np.inf, (2,), np.int32), spaces.Box(-2, 2, (1,), np.int8)),
        (spaces.Box(0, 1, (2,), bool), spaces.MultiDiscrete([2, 3], np.int32)),
        (spaces.MultiDiscrete([100], np.int8, start=[28]), spaces.MultiBinary([2, 1])),
        (spaces.Dict({(0, 1): LINE, (0, 0): TWO}), spaces.Dict({np.int64(1): TWO})),
        (spaces.Dict({1: LINE, "a": TWO}), spaces.Dict([("z", LINE), ("a", TWO)])),
        (Sensors(b=LINE, a=spaces.Tuple([TWO, LINE])), spaces.Box(0, 1, ())),
    ],
)
def test_every_agent_that_is_saved_loads_and_goes_on(observed, acted, tmp_path):
    agent = agent_for(env := Noise(observed, acted))
    agent.learn(env, 3)
    agent.save(tmp_path / "agent")
    again = tdformer.load_agent(tmp_path / "agent")
    for each in (agent, again):
        each.learn(env, 2)
    assert np.array_equal(again.log.actions, agent.log.actions)
    assert acted.contains(again.act(observed.sample()))


class InPlace(gym.Env):
    """It scales the action that it is given, and counts its steps in the array that it shows."""

    observation_space, action_space = spaces.Box(0, np.inf, (1,)), LINE

    def reset(self, seed=None, options=None):
        self.count, self.given = np.zeros(1), []
        return self.count, {}

    def step(self, action):
        self.given.append(action.copy())
        action *= 3
        self.count += 1
        return self.count, np.ones(1), False, False, {}


def test_a_task_may_change_its_action_and_its_observation_in_place():
    agent = agent_for(env := InPlace())
    agent.learn(env, 3)
    assert np.array_equal(agent.log.actions, env.given)
    observation = env.count
    action = agent.act(observation)
    after, reward, *flags, _ = env.step(action.copy())
    agent.observe(observation, action, reward, after, *flags)
    assert agent.log.observations[:, 0].tolist() == [0, 1, 2, 3]
    assert agent.log.next_observations[:, 0].tolist() == [1, 2, 3, 4]


def test_a_large_offset_hides_no_column():
    env = Slider(offset=1.7e9)
    agent = agent_for(env, gamma=0.9)
    agent.learn(env, 100)
    places = np.array([[0.7, -0.7], [-0.7, 0.7]])
    assert np.array_equal(np.sign(agent(places + env.offset)), -np.sign(places))


@pytest.mark.parametrize("space", [TWO, LINE], ids=["table", "kernel"])
def test_acting_without_exploration_heeds_the_latest_steps(space):
    agent, state = Agent(space, spaces.Discrete(3)), np.zeros(space.shape)
    for step in range(8):
        agent.observe(state, step % 2, step % 2, state, True, False)
    assert agent.act(state, explore=False) == 1
    for _ in range(4):
        agent.observe(state, 2, 5.0, state, True, False)
    assert agent.act(state, explore=False) == 2


def matching(*state):
    """A log in which the action pays that equals `x`."""
    x, y, action = np.random.default_rng(0).integers(2, size=(3, 200))
    columns = {"x": x, "y": y, "z": y, "word": np.array(["no", "yes"])[x], "obs_0": x, "obs_1": y}
    table = pd.DataFrame(columns | {"action": action, "reward": 1.0 * (action == x)})
    return tdformer.load(table, state=state, one_step=True)


def value(agent, log):
    return tdformer.evaluate(log, 1, policy=agent, estimator="td").value


@pytest.mark.parametrize("first", ["x", "word"])
def test_an_agent_from_a_log_reads_other_logs_by_name(first, tmp_path):
    Agent(spaces.MultiDiscrete([2, 2]), TWO, log=matching(first, "y")).save(tmp_path / "agent")
    agent = tdformer.load_agent(tmp_path / "agent")
    for log in (matching("y", first), matching("z", "y", first), matching("obs_0", "obs_1")):
        assert value(agent, log) == pytest.approx(1)
    assert value(agent, agent.log) == pytest.approx(1)
    table = pd.DataFrame({"y": [0, 1], "x": [1, 0], "word": ["yes", "no"]})
    assert agent(table).tolist() == agent([[1, 0], [0, 1]]).tolist() == [1, 0]
    with pytest.raises(InputError, match=r"The policy reads '(x|word)'"):
        value(agent, matching("y", "z"))


def test_the_keys_of_a_dict_are_names_too():
    agent = Agent(spaces.Dict(x=TWO, y=TWO), TWO, log=matching("y", "x"))
    assert agent.act({"x": 1, "y": 0}, explore=False) == 1
    assert value(agent, matching("y", "x")) == pytest.approx(1)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda agent: agent.learn("CartPole-v1", 5), "gymnasium.make"),
        (lambda agent: agent.learn(gym.make_vec("CartPole-v1", 1), 5), "vector environment"),
        (lambda agent: agent([["a"]]), "not all numbers"),
        (lambda agent: agent(np.zeros((0, 1))), "no rows"),
        (lambda _: Agent(spaces.Box(0, 1, (3, 720, 1280)), TWO), "2,764,800 numbers"),
        (lambda _: Agent(spaces.Dict({b"a": TWO}), TWO), "cannot save the keys"),
    ],
)
def test_misuse_gets_one_message(call, cause):
    with pytest.raises(InputError, match=cause):
        call(Agent(LINE, TWO))
