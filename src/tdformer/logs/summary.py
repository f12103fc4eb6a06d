"""How a log was understood, for `tdformer inspect`."""

from dataclasses import asdict
from typing import Any

import numpy as np

from tdformer.logs.episodes.boundaries import elapsed, positions
from tdformer.logs.trajectories import Trajectories, has_reward


def summarise(log: Trajectories, gamma: float) -> dict[str, Any]:
    last = log.terminated | log.truncated
    step = positions(last)
    lengths = step[last] + 1
    returns = np.add.reduceat(
        log.rewards * gamma ** elapsed(log._durations, step), np.flatnonzero(step == 0)
    )
    seen = log.rewards if log._censored is None else log.rewards[~log._censored]
    kind = (
        None if log.actions is None else "continuous" if log.action_labels is None else "discrete"
    )
    return {
        "columns": dict(log._origin.roles),
        "outcomes": list(log._outcomes),
        "has_reward": has_reward(log._origin.options),
        "lower_is_better": log._is_cost,
        "state_columns": list(log.state_names),
        "action_type": kind,
        "action_labels": log.action_labels and list(log.action_labels),
        "rows": len(log),
        "transitions": log.transitions,
        "episodes": log.episodes,
        "groups": int(log._groups.max()) + 1,
        "lengths": {
            "least": int(lengths.min()),
            "median": float(np.median(lengths)),
            "most": int(lengths.max()),
        },
        "terminated": int(log.terminated.sum()),
        "truncated": int(log.truncated.sum()),
        "rewards": {"least": seen.min(), "mean": seen.mean(), "most": seen.max()},
        "gamma": gamma,
        "logged_return": returns.mean(),
        "logged_return_error": returns.std(ddof=1) / len(returns) ** 0.5
        if len(returns) > 1
        else None,
        "assumptions": list(log.assumptions),
        "warnings": [asdict(caveat) for caveat in log.warnings],
    }
