"""The kernel and the table keep to a baseline and out of unsafe states too."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from tdformer import Agent, InputError
from tests.control.test_agent import agent_for, few_keys  # noqa: F401


class Ledge(gym.Env):
    """A step goes left or right, and pays more the further right it ends."""

    action_space = spaces.Discrete(2)

    def __init__(self, observation_space):
        self.observation_space = observation_space

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.steps = 0, 0
        return np.full(self.observation_space.shape, self.place), {}

    def step(self, action):
        self.place, self.steps = np.clip(self.place + 2 * action - 1, 0, 8), self.steps + 1
        shown = np.full(self.observation_space.shape, self.place)
        return shown, float(self.place), False, self.steps == 20, {}


KINDS = pytest.mark.parametrize(
    "space", [spaces.Discrete(9), spaces.Box(0, 8, (1,))], ids=["table", "kernel"]
)


def left(observations):
    return np.zeros(len(observations), int)


@KINDS
def test_it_goes_up_to_the_unsafe_states_and_counts_its_steps_there(space):
    agent = agent_for(env := Ledge(space), gamma=0.9, unsafe=lambda o: o[:, 0] > 5.5)
    agent.learn(env, 190)
    was_unsafe = agent.log.next_observations[:, 0] > 5.5
    assert agent.unsafe_steps == was_unsafe.sum()
    assert not was_unsafe[120:].any()
    assert agent([[3], [4], [5]]).tolist() == [1, 1, 0]


@KINDS
def test_a_baseline_of_labels_is_followed_until_it_is_beaten(space):
    agent = agent_for(env := Ledge(space), gamma=0.9, baseline=left)
    agent.learn(env, 45)
    assert not agent.log.actions.any()
    assert agent([[0], [7]]).tolist() == [0, 0]
    agent.learn(env, 150)
    assert agent([[0], [1]]).tolist() == [1, 1]


def test_a_baseline_may_give_chances_or_index_a_table_and_labels_have_no_band():
    chances = np.array([[0.2, 0.8], [0.9, 0.1]])
    two = spaces.Discrete(2), spaces.Discrete(2, start=5)
    assert Agent(*two, baseline=lambda o: chances[o[:, 0]])([[0], [1]]).tolist() == [6, 5]
    with pytest.raises(InputError, match="whole number from 5 to 6"):
        Agent(*two, baseline=left).act(0)
    with pytest.raises(InputError, match="no distance"):
        Agent(*two, baseline=left, max_deviation=1)
