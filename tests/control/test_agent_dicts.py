"""An agent and `collect` put the parts of a Dict in the same order, whatever that is."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import tdformer
from tdformer import Agent
from tdformer.tasks import collect

TWO = spaces.Discrete(2)


class Matching(gym.Env):
    """Its episodes have one step. The action pays that equals the part with the first key."""

    action_space = TWO

    def __init__(self, keys, paying=None):
        self.observation_space = spaces.Dict([(key, spaces.Discrete(2)) for key in keys])
        self.paying = keys[0] if paying is None else paying

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        keys = sorted(self.observation_space.spaces)
        self.shown = {key: int(self.np_random.integers(2)) for key in keys}
        return self.shown, {}

    def step(self, action):
        return self.shown, float(action == self.shown[self.paying]), True, False, {}


def log_of(keys):
    return collect(lambda: Matching(keys), episodes=120, workers=1).log


def taught(env):
    agent = Agent(env.observation_space, TWO)
    agent.learn(env, 80)
    return agent


def reloaded(agent, folder):
    agent.save(folder / "agent")
    return tdformer.load_agent(folder / "agent")


@pytest.mark.parametrize("keys", [("z", "a"), ("a", "z"), (1, 0)])
def test_an_agent_starts_from_a_collected_log(keys, tmp_path):
    paying, other = keys
    agent = Agent(Matching(keys).observation_space, TWO, log=log_of(keys))
    for each in (agent, reloaded(agent, tmp_path)):
        assert each.act({paying: 1, other: 0}, explore=False) == 1
        assert each.act({other: 1, paying: 0}, explore=False) == 0


@pytest.mark.parametrize("keys", [("z", "a"), (1, 0)])
def test_an_agent_is_valued_on_a_collected_log(keys, tmp_path):
    agent = taught(Matching(keys))
    for each in (agent, reloaded(agent, tmp_path)):
        result = tdformer.evaluate(log_of(keys), 1, policy=each, estimator="td")
        assert result.value == pytest.approx(1)


def test_it_still_knows_the_keys_after_a_log_that_has_none():
    agent = Agent(Matching(("z", "a")).observation_space, TWO, log=log_of(("z", "a")))
    assert agent({"a": np.array([0, 1]), "z": np.array([1, 0])}).tolist() == [1, 0]


def test_nested_parts_are_in_gymnasiums_order():
    line = spaces.Box(-1, 1, (2,))
    inner = spaces.Dict([("y", line), ("x", spaces.Box(5, 6, (1,)))])
    space = spaces.Dict([("z", inner), ("a", spaces.Tuple([spaces.Box(2, 3, (1,)), inner]))])
    space.seed(0)
    observation = space.sample()
    agent = Agent(space, TWO)
    agent.observe(observation, 0, 0.0, observation, True, False)
    assert np.array_equal(agent.log.observations[0], spaces.flatten(space, observation))


def test_a_stored_agent_keeps_its_own_order_in_a_task_that_has_another(tmp_path):
    """The first agents' files list every Dict by its sorted keys."""
    agent = reloaded(taught(Matching(("a", "z"), paying="z")), tmp_path)
    agent.learn(Matching(("z", "a")), 20)
    log = agent.log
    assert np.array_equal(log.rewards, log.actions == log.observations[:, 1])
    assert agent.act({"z": 1, "a": 0}, explore=False) == 1
    played = collect(lambda: Matching(("z", "a")), agent, episodes=20, workers=1).log
    assert played["rewards"].all()
