"""d3rlpy's fitted Q evaluation, in an environment of its own, which has no tdformer.

`benchmarks.off_policy` starts this as `python fqe.py PROBLEM.npz`. The problem holds the log, and
draws of the policy's action at every logged state. It prints JSON.
"""

import json
import sys
import time

import d3rlpy
import numpy as np
import torch
from d3rlpy.preprocessing import StandardObservationScaler, StandardRewardScaler


class DrawnPolicy:
    """Stands in for a trained algorithm: FQE asks it for actions, and it returns a draw."""

    def __init__(
        self, scaler: StandardObservationScaler, states: np.ndarray, draws: np.ndarray
    ) -> None:
        keys = scaler.transform(torch.tensor(states)).numpy()
        self.row = {key.tobytes(): i for i, key in enumerate(keys)}
        self.draws, self.impl = torch.tensor(draws), self

    def predict_best_action(self, states: torch.Tensor) -> torch.Tensor:
        # After a termination d3rlpy asks about a state of zeros, and ignores the answer.
        rows = [self.row.get(key.tobytes(), 0) for key in states.numpy()]
        return self.draws[rows, torch.randint(self.draws.shape[1], (len(rows),))]


def main() -> None:
    problem = dict(np.load(sys.argv[1]))
    states, discrete = problem["observations"].astype(np.float32), bool(problem["action_count"])
    draws = problem["draws"] if discrete else problem["draws"].astype(np.float32)
    d3rlpy.seed(0)
    start = time.perf_counter()
    dataset = d3rlpy.dataset.MDPDataset(
        states,
        problem["actions"] if discrete else problem["actions"].astype(np.float32),
        problem["rewards"].astype(np.float32),
        problem["terminals"],
        problem["timeouts"],
        action_space=d3rlpy.ActionSpace.DISCRETE if discrete else d3rlpy.ActionSpace.CONTINUOUS,
        action_size=int(problem["action_count"]) or problem["actions"].shape[1],
    )
    scaler = StandardObservationScaler(states.mean(axis=0), states.std(axis=0))
    size = float(np.sqrt(np.mean(problem["rewards"] ** 2)))
    config = d3rlpy.ope.FQEConfig(
        gamma=float(problem["gamma"]),
        observation_scaler=scaler,
        reward_scaler=StandardRewardScaler(mean=0.0, std=size, eps=0.0),
    )
    kind = d3rlpy.ope.DiscreteFQE if discrete else d3rlpy.ope.FQE
    fqe = kind(algo=DrawnPolicy(scaler, states, draws), config=config)
    silent = d3rlpy.logging.NoopAdapterFactory()
    steps, fitting = int(problem["steps"]), time.perf_counter()
    fqe.fit(dataset, steps, steps, logger_adapter=silent, show_progress=False, save_interval=2)
    fitting = time.perf_counter() - fitting
    first = np.flatnonzero(np.roll(problem["terminals"] | problem["timeouts"], 1))
    values = [fqe.predict_value(states[first], draws[first, k]) for k in range(draws.shape[1])]
    times = {"seconds": time.perf_counter() - start, "fitting": fitting}
    print(json.dumps({"value": size * float(np.mean(values))} | times))


if __name__ == "__main__":
    main()
