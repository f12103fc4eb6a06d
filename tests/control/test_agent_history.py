"""The agent reads earlier steps where the present hides something, and only there."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import tdformer
from tdformer.control.agent.window import Window, needed_lags
from tdformer.world.learned.inputs import Lags
from tests.control.test_agent import agent_for, few_keys  # noqa: F401


class Puck(gym.Env):
    """A push changes its speed, which is hidden unless it is `shown`. It should come to 0."""

    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, shown=False):
        self.width = 1 + shown
        self.observation_space = spaces.Box(-np.inf, np.inf, (self.width,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.steps = np.array([self.np_random.uniform(-2, 2), 0]), 0
        return self.state[: self.width], {}

    def step(self, action):
        speed = 0.95 * self.state[1] + 0.1 * action[0]
        self.state, self.steps = np.array([self.state[0] + speed, speed]), self.steps + 1
        return self.state[: self.width], -abs(self.state[0]), False, self.steps == 25, {}


def random_log(make, episodes=20):
    return tdformer.tasks.collect(make, episodes=episodes, max_steps=25, workers=1).log


def distances(agent, env):
    agent.reset()
    observation = env.reset(seed=3)[0]
    for _ in range(25):
        observation, reward, *_ = env.step(agent.act(observation, explore=False))
        yield -reward


def test_a_hidden_speed_is_read_from_the_step_before_also_after_loading(tmp_path):
    agent = agent_for(env := Puck(), gamma=0.9, log=random_log(Puck))
    first = list(distances(agent, env))
    assert agent._learner.window == 1
    assert (first[0] > 1, max(first[-8:]) < 0.3) == (True, True)
    agent.save(tmp_path / "agent")
    assert list(distances(tdformer.load_agent(tmp_path / "agent"), env)) == first
    assert list(distances(agent, env)) == first  # `reset` has made it forget


@pytest.mark.parametrize(
    ("make", "lags"),
    [
        (lambda: Puck(shown=True), Lags()),
        (lambda: gym.make("Pendulum-v1"), Lags()),
        (Puck, Lags(states=1)),
    ],
    ids=["shown", "curved", "hidden"],
)
def test_lags_are_needed_only_where_something_is_hidden(make, lags, monkeypatch):
    monkeypatch.setattr("tdformer.control.agent.kernel.KernelLearner.update", lambda _: None)
    agent, rng = agent_for(make(), log=random_log(make)), np.random.default_rng(0)
    plain, _ = agent._learner._fitted(Window(agent._experience), rng)
    assert needed_lags(agent._experience, plain, rng) == lags


def test_the_history_in_acting_is_that_in_the_experience():
    agent = agent_for(Puck())
    remembered = []
    for step in range(9):
        if step == 7:
            agent.reset()
        if step % 2:  # an operator overrules it, and at other steps it is not even asked
            agent.act([step])
        agent.observe([step], [step / 10], 0.0, [step + 1], False, step == 3)
        remembered.append(agent._episode.history)
    assert agent.log.truncated.tolist() == [step in (3, 6, 8) for step in range(9)]
    assert remembered[3] is None
    for step in (0, 1, 2, 4, 5, 7):
        logged = agent._experience.history(np.array([step + 1]), 3)
        torch.testing.assert_close(remembered[step].latest(3), logged, equal_nan=True)
    assert remembered[5].observations[0, :3, 0].tolist() == [5, 4, 4]
