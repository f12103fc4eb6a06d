"""Imitate sloppy demonstrations, and do better than them by weighting each step by its advantage.

A point is steered to the origin by someone who, half of the time, pushes the wrong way.
Usage: python examples/weighted_imitation.py [EPISODES]
"""

import sys

import numpy as np

import tdformer

episodes, steps, gamma = int(sys.argv[1]) if sys.argv[1:] else 400, 20, 0.9
rng = np.random.default_rng(0)


def run(policy):
    """A log, and its mean return."""
    state, rows = rng.normal(size=(episodes, 2)), []
    for step in range(steps):
        action = policy(state)
        after = 0.95 * state + 0.2 * action + 0.05 * rng.normal(size=state.shape)
        rows.append(
            (state, action, -np.hypot(*after.T), after, np.full(episodes, step == steps - 1))
        )
        state = after
    names = ("observations", "actions", "rewards", "next_observations", "timeouts")
    parts = [np.stack(part, axis=1) for part in zip(*rows, strict=True)]
    log = {name: np.concatenate(part) for name, part in zip(names, parts, strict=True)}
    return log, (parts[2] @ gamma ** np.arange(steps)).mean()


def imitated(log, weights):
    """A linear policy, by weighted least squares."""
    root = np.sqrt(weights)[:, None]
    gains = np.linalg.lstsq(root * log["observations"], root * log["actions"])[0]
    return lambda state: state @ gains


log, _ = run(lambda state: state * rng.choice([-1, 0.5], (len(state), 1)))
result = tdformer.evaluate(log, gamma)
advantage = tdformer.row_values(result, log)["advantage"]
plain = run(imitated(log, np.ones_like(advantage)))[1]
weighted = run(imitated(log, np.exp(advantage / advantage.std()).clip(max=20)))[1]
print(f"Plain imitation earns {plain:.2f}, and weighted imitation {weighted:.2f}.")

table = tdformer.episode_values(result, log)
print("The worst episodes:", table["episode"][table["mean_advantage"].argsort()[:5]])
