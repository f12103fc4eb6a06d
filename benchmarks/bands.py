"""How often a model's 90% bands hold values that it has not seen, on generated and real plants.

A generated plant's model is fitted to the first 70% of its log, and a real one's to one record.
The share is over all steps ahead, and all columns that the model forecasts.
"""

import argparse

import numpy as np

import tdformer
from benchmarks import real_logs
from benchmarks.plants.problems import generated
from benchmarks.tables import print_header, print_row

FIRST_PUBLISHED = 2000
FITTED_SHARE = 0.7


def held(training: tdformer.Trajectories, test: tdformer.Trajectories) -> np.ndarray:
    """Return the share at each step ahead."""
    backtest = tdformer.fit_model(training).backtest(test)
    return np.nanmean(np.delete(backtest.coverage, backtest._exogenous, axis=1), axis=1)


def halves(seed: int) -> list[tdformer.Trajectories]:
    problem = generated(seed)
    table = {name: x for name, x in problem.table.items() if name not in ("reward", "cost")}
    actions = [name for name in table if name.startswith("action")]
    cut = round(FITTED_SHARE * len(problem.actions))
    parts = ({name: x[rows] for name, x in table.items()} for rows in np.s_[:cut, cut:])
    return [tdformer.load(x, state=problem.state, action=actions, reward=False) for x in parts]


def print_shares(name: str, shares: np.ndarray) -> None:
    print_row(name, *(f"{x:.1%}" for x in (shares.mean(), shares[0], shares[-1])))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plants", type=int, default=20)
    parser.add_argument("--first", type=int, default=FIRST_PUBLISHED, help="the first seed")
    arguments = parser.parse_args()
    print_header("Plant", "Held", "One step ahead", "Twenty")
    every = []
    for seed in range(arguments.first, arguments.first + arguments.plants):
        every.append(held(*halves(seed)))
        print_shares(f"generated {seed}", every[-1])
    print_shares("all generated", np.mean(every, axis=0))
    if real_logs.LOGS.is_dir():
        rigs = {"cascaded tanks": real_logs.cascaded_tanks(), "TCLab": real_logs.tclab()}
        for name, (training, test) in rigs.items():
            print_shares(name, held(training.log(), test.log()))


if __name__ == "__main__":
    main()
