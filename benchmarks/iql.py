"""d3rlpy's implicit Q-learning, in an environment of its own, which has no tdformer.

`benchmarks.improving` starts this as `python iql.py FOLDER SECONDS...`. It trains on the folder's
`log.npz` with the settings of d3rlpy's reproduction of the paper. After each number of CPU seconds
it writes the policy there as `0.pt`, `1.pt` and so on. It prints the steps behind each, as JSON.
"""

import json
import sys
import time
from pathlib import Path

import d3rlpy
import numpy as np
from d3rlpy.preprocessing import ReturnBasedRewardScaler, StandardObservationScaler

STEPS_BETWEEN_LOOKS = 200


def main() -> None:
    folder, marks, steps = Path(sys.argv[1]), [float(x) for x in sys.argv[2:]], []
    log = np.load(folder / "log.npz")
    columns = (log[name].astype(np.float32) for name in ("observations", "actions", "rewards"))
    dataset = d3rlpy.dataset.MDPDataset(*columns, log["terminals"], log["timeouts"])
    d3rlpy.seed(0)
    learner = d3rlpy.algos.IQLConfig(
        observation_scaler=StandardObservationScaler(),
        reward_scaler=ReturnBasedRewardScaler(multiplier=1000.0),
    ).create()
    silent, start = d3rlpy.logging.NoopAdapterFactory(), time.process_time()
    epochs = learner.fitter(
        dataset, 10**9, STEPS_BETWEEN_LOOKS, logger_adapter=silent, show_progress=False
    )
    for epoch, _ in epochs:
        if time.process_time() - start >= marks[len(steps)]:
            learner.save_policy(str(folder / f"{len(steps)}.pt"))
            steps.append(epoch * STEPS_BETWEEN_LOOKS)
            if len(steps) == len(marks):
                break
    print(json.dumps(steps))


if __name__ == "__main__":
    main()
