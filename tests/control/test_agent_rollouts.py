"""The agent's reductions of a rollout equal plain loops that take one run at a time."""

import gymnasium as gym
import numpy as np
import pytest
import torch

from tdformer.control.agent import imagining
from tdformer.control.agent.planning import improved_plan
from tdformer.world.base import Starts
from tests.control.test_agent import Slider, agent_for, few_keys  # noqa: F401

GAMMA = 0.9
RUNS = 6


@pytest.fixture(params=[Slider, lambda: gym.make("CartPole-v1")], ids=["numbers", "labels"])
def planned(request, few_keys):  # noqa: F811
    env = request.param()
    agent = agent_for(env, gamma=GAMMA)
    agent.learn(env, 99)
    rng = np.random.default_rng(0)
    world = agent._learner._world(rng)
    return improved_plan(world, None, gamma=GAMMA, optimism=1, rng=rng), world


def greedy_step(plan, world, state, draw):
    """Return the action, the reward, the next state and the chance of ending, for one state."""
    point = plan.dynamics.as_points(state[None])
    action = plan.act(point, world.actions)
    step = world.model.step(world.model.reset(Starts(point)), action, draw)
    ending = float(step.ending)
    reward = (1 - ending) * float(step.ongoing) + ending * float(step.final)
    return action, reward, step.next_state.standardised[0], ending


def test_a_trial_is_the_mean_of_rewards_weighed_by_survival(planned):
    plan, world = planned
    rng = np.random.default_rng(1)
    firsts = world.visited.first_states(imagining._TRIALS, rng)
    draws = [world.model.shared_draws(1, rng) for _ in range(12)]
    total = 0.0
    for state in firsts:
        survival = 1.0
        for draw in draws:
            _, reward, state, ending = greedy_step(plan, world, state, draw)
            total += survival * reward
            survival *= 1 - ending
    found = imagining.trial_return(plan, world, 12, np.random.default_rng(1))
    assert found == pytest.approx(total / len(firsts), rel=1e-2)


def test_tokens_follow_the_greedy_action_and_runs_slip_and_restart(planned, monkeypatch):
    plan, world = planned
    slip, window = 0.3, imagining._WINDOW
    monkeypatch.setattr(imagining, "_SLIP", slip)
    positions = world.visited.starts(RUNS, np.random.default_rng(2))
    tokens, reached = imagining.imagine_tokens(plan, world, positions, np.random.default_rng(3))

    rng = np.random.default_rng(3)
    fresh = world.visited.starts((window + 1) * RUNS, rng).view(window + 1, RUNS, -1)
    states = [positions[i] if rng.random() < 0.5 else fresh[-1, i] for i in range(RUNS)]
    for t in range(window):
        draw = world.model.shared_draws(1, rng)
        random_actions = world.actions.random(RUNS, rng)
        slip_draws, ending_draws = rng.random(RUNS), rng.random(RUNS)
        for run in range(RUNS):
            token = imagining.Tokens(*(field[run * window + t] for field in tokens))
            assert torch.allclose(token.states, states[run], atol=5e-3)
            action, reward, after, ending = greedy_step(plan, world, token.states, draw)
            prediction = plan.dynamics.predict(token.states[None])
            q = plan.q(prediction, world.actions.probes)
            goes_on = ending_draws[run] < 1 - ending
            trace = 0.93 * GAMMA if goes_on and t < window - 1 else 0

            reward -= slip * float(q.max() - q.mean())
            assert float(token.rewards) == pytest.approx(reward, abs=5e-3)
            assert torch.allclose(token.next_states, after, atol=5e-3)
            assert float(token.discounts) == pytest.approx(GAMMA * (1 - ending), abs=5e-3)
            assert float(token.traces) == pytest.approx(trace)

            if slip_draws[run] < slip:
                both = world.actions.basis(torch.cat([action, random_actions[run, None]]))
                greedy_move, random_move = (both @ prediction.effects[0])[:, :-1]
                after = plan.dynamics.within_range(after - greedy_move + random_move)
            states[run] = after if goes_on else fresh[t, run]
    assert torch.allclose(reached, torch.stack(states), atol=5e-3)
