"""How the results in `stored/` were made, and what is asked of them."""

import numpy as np

import tdformer
from tdformer.models import SoftmaxTDTransformer
from tests.helpers.decisions import steering, table_log
from tests.helpers.processes import autoregression, walk

PLANE, LINE, IDS = [[0.0, 0.0], [1.0, -1.0]], [[0.0], [1.0]], [2, 4]


def drifting(seed):
    return autoregression(10, 4, seed)


def grouped(seed):
    """Patients recur in both logs, and the reader has something to say of each."""
    log = walk(20, seed)
    log["state"] = np.array(list("-abcde"))[log["state"]]
    return tdformer.load(log | {"patient": log["episode"] % 7, "x": 0}, group="patient")


def mistyped(seed):
    log = drifting(seed)
    log["observations"] = log["observations"].copy()
    log["observations"][0, 0] = 1e5
    return log


def sign(x):
    return np.where(x[:, 0] > 0, -1, 1)


# The log of each seed, the options of `evaluate`, and states to predict.
CASES = {
    "softmax": (drifting, {"method": "softmax-backup"}, PLANE),
    "model": (drifting, {"weights": SoftmaxTDTransformer(3, 2)}, PLANE),
    "cot": (drifting, {"method": "cot"}, PLANE),
    "kernel-horizon": (drifting, {"horizon": 6}, PLANE),
    "kernel-history": (drifting, {"history": 2}, [PLANE]),
    "kernel-starts": (drifting, {"start_states": PLANE}, PLANE),
    "tabular-horizon": (lambda seed: walk(20, seed), {"horizon": 6}, IDS),
    "tabular-history": (lambda seed: walk(20, seed), {"history": 2}, [[3, 2], [3, 4]]),
    "tabular-cut-off": (lambda seed: table_log(seed, 12, 5), {"start_states": IDS}, IDS),
    "tabular-groups": (grouped, {}, ["b", "d"]),
    "kernel-warp": (mistyped, {}, PLANE),
    "tabular-q-weighted": (
        lambda _: table_log(0, 12, 5) | {"propensity": np.full(60, 1 / 3)},
        {"policy": lambda x: x[:, 0] % 3, "estimator": "importance"},
        IDS,
    ),
    "kernel-advantages": (lambda seed: steering(True, 10 + seed, 4), {}, LINE),
    "tabular-advantages": (lambda seed: table_log(seed, 12, 5), {}, IDS),
    "kernel-q-discrete": (lambda _: steering(True, 10, 4), {"policy": sign, "horizon": 3}, LINE),
    "kernel-q-model": (
        lambda _: steering(True, 10, 4),
        {"policy": sign, "estimator": "model"},
        LINE,
    ),
}


def measured(name, result):
    log, options, states = CASES[name]
    found = {"predicted": result.predict(states)}
    if "policy" in options or name.endswith("advantages"):
        found["q"] = result.q(states)
    if not options.keys() & {"policy", "method", "weights"}:
        updated = result.update(log(1))
        found["updated"] = [updated.value, updated.logged_return, updated.transitions]
        found["updated width"] = np.ptp(updated.interval)
        found["updated predictions"] = updated.predict(states)
    return {key: np.asarray(numbers).tolist() for key, numbers in found.items()}
