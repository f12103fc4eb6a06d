"""With a baseline and continuous actions, the agent learns a correction within its band."""

import itertools
import runpy
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import tdformer
from tdformer import Agent, InputError
from tdformer.control.agent.correcting import checks, imagining, learner, model, planning, screen
from tests.control.test_agent import agent_for

STEPS = 100  # of an episode
CALLS = itertools.count()


@pytest.fixture(autouse=True)
def few_runs(monkeypatch):
    monkeypatch.setattr(learner, "_STARTS", 400)
    monkeypatch.setattr(planning, "_PAIRS", 200)
    monkeypatch.setattr(planning, "_KEYS", 20)
    monkeypatch.setattr(planning, "_ROUNDS", 2)
    monkeypatch.setattr(planning, "_TRIALS", 30)
    monkeypatch.setattr(planning, "_PRELUDE", 8)
    monkeypatch.setattr(checks, "_RUNS", 30)
    monkeypatch.setattr(imagining, "_LONGEST_RUN", 14)
    monkeypatch.setattr(model, "_REWARD_KEYS", 40)
    monkeypatch.setattr(screen, "_RUNS", 200)


class Heater(gym.Env):
    """The temperature follows the power after a dead time, and should be 5. A load drifts."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Box(0, 10, (1,))

    def __init__(self, dead_time=0, trips_above=np.inf):
        self.dead_time, self.trips_above = dead_time, trips_above

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.temperature, self.steps, self.pipe = 4.0, 0, [4.0] * self.dead_time
        return np.array([self.temperature]), {}

    def step(self, action):
        reward = -abs(self.temperature - 5)
        *self.pipe, arrived = [float(action[0]), *self.pipe]
        self.temperature += 0.3 * (arrived - self.temperature) + 0.02 * self.np_random.normal()
        self.steps += 1
        trips = self.temperature > self.trips_above
        return np.array([self.temperature]), reward - 50 * trips, trips, self.steps == STEPS, {}


def too_cool(observations):
    """It holds the temperature at 4."""
    return 4 + 0.2 * (4 - observations)


def integrating(observations, memory=None):
    """So does this, by an integral that it changes in place."""
    memory = np.zeros_like(observations) if memory is None else memory
    memory += 0.01 * (4 - observations)
    return 4 + memory, memory


def temperatures(agent, env):
    agent.reset()
    observation, seen = env.reset(seed=1)[0], []
    for _ in range(30):
        observation, *_ = env.step(agent.act(observation, explore=False))
        seen.append(observation[0])
    return np.array(seen)


def test_it_starts_as_the_baseline_and_gains_within_its_band_with_no_gradient(monkeypatch):
    monkeypatch.setattr(torch.autograd, "grad", None)
    monkeypatch.setattr(torch.autograd, "backward", None)
    agent = agent_for(env := Heater(dead_time=3), baseline=too_cool, max_deviation=0.6)
    assert np.array_equal(agent([[3.3], [20.0], [90.0]]), [[4 + 0.2 * (4 - 3.3)], [4 - 3.2], [0]])
    agent.learn(env, 320)
    departures = np.abs(agent.log.actions - too_cool(agent.log.observations))
    assert departures[:50].max() < 1e-6
    assert 0.599 < departures.max() <= 0.6
    # At the edge of the band, T = 4 + 0.2 (4 − T) + 0.6.
    assert temperatures(agent, env)[20:].mean() == pytest.approx(4.5, abs=0.06)
    assert agent._learner.window >= 3


@pytest.mark.parametrize("trips", [False, True], ids=["unsafe", "terminating"])
def test_it_stops_short_of_a_limit_that_lies_before_the_best_state(trips):
    env = Heater(trips_above=4.6 if trips else np.inf)
    unsafe = None if trips else lambda o: o[:, 0] > 4.6
    agent = agent_for(env, baseline=too_cool, max_deviation=2, unsafe=unsafe)
    agent.learn(env, 460)
    seen = temperatures(agent, env)
    assert 4.15 < seen[10:].mean() < seen.max() < 4.6
    was_unsafe = agent.log.next_observations[:, 0] > 4.6
    assert agent.unsafe_steps == (0 if trips else was_unsafe.sum())
    assert trips or not was_unsafe[305:].any()  # it has a model from step 300 on


@pytest.mark.parametrize(("carries", "largest"), [(0, 0.2), (1, 0.06)])
def test_the_dither_is_small_in_a_wide_band_and_smaller_if_the_baseline_adds_it_up(
    carries, largest
):
    def baseline(observations):
        return 5 + carries * (observations - 5)

    agent, last = agent_for(Heater(), baseline=baseline), np.array([5.0])
    for _ in range(290):
        action = agent.act(last)
        agent.observe(last, action, 0.0, action, False, False)
        last = action
    departures = agent.log.actions - baseline(agent.log.observations)
    assert departures[150:].std() == pytest.approx(largest, rel=0.3)


def test_a_log_without_dither_leaves_the_baseline_as_it_is():
    log = tdformer.tasks.collect(Heater, too_cool, episodes=4, workers=1).log
    agent = agent_for(Heater(), log=log, baseline=too_cool, max_deviation=1)
    assert np.array_equal(agent([[4.0]]), [[4.0]])


def test_a_saved_agent_takes_its_functions_again_and_goes_on_exactly(tmp_path):
    functions = {"baseline": integrating, "unsafe": lambda o: o[:, 0] > 4.2}
    agent = agent_for(env := Heater(dead_time=1), max_deviation=[0.5], **functions)
    agent.learn(env, 300)
    for step in range(5):
        agent.observe([step], [4.0], step - 5, [step + 1], False, False)
    agent.save(path := tmp_path / "agent")
    for name in functions:
        with pytest.raises(InputError, match=f"had {name}="):
            tdformer.load_agent(path, **functions | {name: None})
    again = tdformer.load_agent(path, **functions)
    assert again.unsafe_steps == agent.unsafe_steps > 0
    for observation in ([3.9], [4.0], [4.05]):  # in the middle of an episode
        assert again.act(observation) == agent.act(observation)

    other = tdformer.load_agent(path, **functions | {"baseline": too_cool})
    assert again._learner._plan is not None
    assert other._learner._plan is None


def test_a_policy_with_memory_acts_as_the_agent_does_and_is_valued():
    log = tdformer.tasks.collect(lambda: Heater(2), too_cool, noise=0.5, episodes=4, workers=1).log
    agent = agent_for(env := Heater(2), log=log, baseline=integrating, max_deviation=1)
    own = temperatures(agent, env)
    assert own[-10:].mean() > 4.5

    with pytest.warns(UserWarning, match="reads earlier steps"):
        agent([[4.0]])
    observation, memory = env.reset(seed=1)[0], None
    for expected in own:
        actions, memory = agent.with_memory(np.tile(observation, (2, 1)), memory)
        observation = env.step(actions[1])[0]
        assert observation[0] == pytest.approx(expected, abs=1e-4)
    played = tdformer.tasks.collect(lambda: Heater(2), agent, episodes=1, max_steps=30, workers=1)
    assert played.log["observations"][-10:].mean() == pytest.approx(own[-10:].mean(), abs=0.1)


def test_a_task_without_dynamics_is_learned_in_each_column_that_may_deviate():
    actions = spaces.Box(-5, 5, (2,))
    agent = Agent(
        spaces.Discrete(2), actions, baseline=lambda o: np.zeros((len(o), 2)), max_deviation=[1, 0]
    )
    for side in np.random.default_rng(0).integers(2, size=300):
        action = agent.act(side)
        agent.observe(side, action, (2 * side - 1) * action.sum(), side, True, False)
    found, _ = agent.with_memory([[0], [1]])
    assert (found[0, 0] < -0.5, found[1, 0] > 0.5) == (True, True)
    assert not agent.log.actions[:, 1].any()


def test_the_example_cuts_the_error_with_no_alarm():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/beside_plant.py"))
    before, after, alarms = example["main"](300)
    assert (after < 0.85 * before, alarms) == (True, 0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_deviation": 1}, "Give baseline="),
        ({"baseline": 3}, "Give a policy"),
        ({"baseline": too_cool, "max_deviation": -1}, "not negative"),
        ({"baseline": too_cool, "max_deviation": np.nan}, "not negative"),
        ({"baseline": too_cool, "max_deviation": [1, 2]}, "for each column"),
        ({"baseline": too_cool, "max_deviation": "1"}, "for each column"),
        ({"baseline": lambda o: np.ones((len(o), 2))}, r"Return numbers \(N, 1\)"),
        ({"baseline": lambda o: o * np.nan}, "NaN or infinity at"),
        ({"baseline": lambda o: 4 + o[:1]}, "For 2 observations"),
        ({"baseline": lambda o: 0 * o + next(CALLS)}, "two answers"),
        ({"unsafe": "x > 1"}, "Give a function"),
        ({"unsafe": lambda o: o[:, 0]}, "True or False"),
        ({"unsafe": lambda o: o[0, 0] > 1}, "True or False"),
    ],
)
def test_bad_options_get_one_message(options, cause):
    with pytest.raises(InputError, match=cause):
        agent_for(Heater(), **options).learn(Heater(), 1)
