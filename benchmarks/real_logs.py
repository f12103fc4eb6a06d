"""Forecasts on logs of real equipment, beside ARX(5) by least squares.

Each model is fitted to one record, and forecasts another along its logged actions.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import tdformer
from benchmarks.tables import print_header, print_row

LOGS = Path(__file__).parents[2] / "shared/logs"
FIRST_START = 20
STARTS = 100
ORDER = 5


@dataclass(frozen=True)
class Record:
    outputs: np.ndarray
    inputs: np.ndarray

    def __len__(self):
        return len(self.outputs)

    def log(self, rows=None):
        table = {"observations": self.outputs[:rows], "actions": self.inputs[:rows]}
        return tdformer.load(table, reward=False, action_type="continuous")


def cascaded_tanks():
    table = np.genfromtxt(LOGS / "cascaded_tanks/dataBenchmark.csv", delimiter=",", skip_header=1)
    return Record(table[:, [2]], table[:, [0]]), Record(table[:, [3]], table[:, [1]])


def tclab():
    training = np.loadtxt(LOGS / "tclab/training.txt", delimiter=",", skiprows=1)
    test = np.loadtxt(LOGS / "tclab/test.txt", delimiter=",", skiprows=1)
    test = test[::3]  # it has a row every second, and the other every third
    return Record(training[:, 3:5], training[:, 1:3]), Record(test[:, 3:5], test[:, 1:3])


def by_tdformer(training, seed):
    model = tdformer.fit_model(training.log(), seed=seed)

    def forecast(test, start, steps):
        paths = model.simulate(test.inputs[start:], steps, after=test.log(rows=start + 1))
        return paths.observations[:, 1:].mean(axis=0)

    return forecast


def by_arx(training):
    def regressors(outputs, inputs, row):
        window = slice(row + 1 - ORDER, row + 1)
        return np.r_[np.ravel(outputs[window]), inputs[window].ravel(), 1]

    rows = range(ORDER - 1, len(training) - 1)
    design = np.array([regressors(training.outputs, training.inputs, row) for row in rows])
    weights = np.linalg.lstsq(design, training.outputs[ORDER:], rcond=None)[0]

    def forecast(test, start, steps):
        outputs = list(test.outputs[: start + 1])
        for row in range(start, start + steps):
            outputs.append(regressors(outputs, test.inputs, row) @ weights)
        return np.array(outputs[start + 1 :])

    return forecast


def error_ahead(forecast, test, steps):
    """Return the root-mean-square error that many steps after evenly spaced starts."""
    starts = np.linspace(FIRST_START, len(test) - 1 - steps, STARTS).astype(int)
    errors = [forecast(test, start, steps)[-1] - test.outputs[start + steps] for start in starts]
    return np.sqrt(np.mean(np.square(errors)))


def free_run_error(forecast, test):
    """Return the root-mean-square error of one forecast to the end of the record."""
    measured = test.outputs[FIRST_START + 1 :]
    return np.sqrt(np.mean(np.square(forecast(test, FIRST_START, len(measured)) - measured)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    seeds = parser.parse_args().seeds
    if not LOGS.is_dir():
        raise SystemExit(f"The logs are not in {LOGS}.")
    print_header("Log", "Forecast", "ARX(5)", *(f"tdformer, seed {seed}" for seed in seeds))
    for name, records, steps in [("Cascaded tanks", cascaded_tanks, 50), ("TCLab", tclab, 20)]:
        training, test = records()
        forecasts = [by_arx(training), *(by_tdformer(training, seed) for seed in seeds)]
        errors = {
            f"{steps} steps ahead": [error_ahead(x, test, steps) for x in forecasts],
            "Free run": [free_run_error(x, test) for x in forecasts],
        }
        for measure, each in errors.items():
            print_row(name, measure, *(f"{error:.2f}" for error in each))


if __name__ == "__main__":
    main()
