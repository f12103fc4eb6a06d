"""How the evaluators, policies and agents in `stored/` were made, and what is asked of them."""

import gymnasium as gym
import numpy as np
import pandas as pd

import tdformer
from tests.helpers.decisions import steering, table_log
from tests.helpers.stored_results import IDS, LINE, sign


def ward(seed=0, episodes=40):
    """A log with text, an outlier, a late effect of the action, terminations and an outcome."""
    rng, rows = np.random.default_rng(seed), []
    for episode in range(episodes):
        level, before = rng.normal(), 0.0
        for step in range(8):
            dose = rng.normal()
            load = np.exp(3 * rng.normal())
            room = "ab"[rng.integers(2)]
            after = 0.7 * level + 0.1 * dose + 0.6 * before + 0.05 * rng.normal()
            ends = bool(rng.random() < 0.1) or step == 7
            rows.append((episode, level, load, room, dose, -(level**2), int(level > 1), ends))
            level, before = after, dose
            if ends:
                break
    names = ["episode", "level", "load", "room", "action", "reward", "alarm", "terminated"]
    table = pd.DataFrame(rows, columns=names)
    return tdformer.load(table, state=["level", "load", "room"], outcomes="alarm")


def calming(states):
    return -0.3 * states["level"][:, None]


def by_remainder(states):
    return states[:, 0] % 3


# The log of each seed, the options of `fit`, and a policy to value.
EVALUATORS = {
    "evaluator-ward": (ward, {"quick": True}, calming),
    "evaluator-horizon": (lambda seed: steering(True, 10, 4, seed=seed), {"horizon": 3}, sign),
    "evaluator-table": (lambda seed: table_log(seed, 12, 5), {}, by_remainder),
}

# The log that was improved on, and states to act in.
POLICIES = {
    "policy-table": (lambda: table_log(0, 40, 10), IDS),
    "policy-discrete": (lambda: steering(True, 30, 5), LINE),
    "policy-continuous": (lambda: steering(False, 30, 5), LINE),
}

# The task, the steps that were taken in it, and states to act in.
AGENTS = {
    "agent-table": ("FrozenLake-v1", 300, [[0], [1], [4], [8]]),
    "agent-discrete": ("CartPole-v1", 60, [[0, 0, 0.1, 1], [0, 0, -0.1, -1]]),
    "agent-continuous": ("Pendulum-v1", 60, [[1, 0, 0.5], [0, 1, -2], [-1, 0, 3]]),
}


def trained_agent(name):
    task, steps, _ = AGENTS[name]
    env = gym.make(task)
    agent = tdformer.Agent(env.observation_space, env.action_space)
    agent.learn(env, steps)
    return agent
