"""Choose a PI controller's gains from a historian's log of one unbroken run.

The heat exchanger is made up. Its temperature follows the valve after a minute of dead time, and a
load drifts unmeasured. tdformer sees only the CSV. The simulator then checks its answers.
Usage: python examples/plant.py [ROWS]
"""

import csv
import sys
import tempfile
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np

import tdformer

SECONDS = 10  # from row to row
DEAD_TIME = 6  # in rows
GAMMA = 0.98
DITHER = 0.3  # in % of the valve's travel
LOGGED_GAINS = (0.4, 0.02)
CANDIDATES = [(0.8, 0.05), (1.2, 0.09), (2.0, 0.2), (4.0, 0.4)]


def pi(kp, ki):
    """Return a PI controller in velocity form, which takes over from another without a bump."""

    def control(o, memory):
        error = o["setpoint"] - o["temp"]
        last_error = error if memory is None else memory
        return np.clip(o["last_valve"] + kp * (error - last_error) + ki * error, 0, 100), error

    return control


def simulate(plants, phases):
    """Run some plants through phases of (controller, dither, steps).

    Return the historian's columns by name, each (steps, plants).
    """
    rng = np.random.default_rng(0)
    temp, setpoint, load = np.full(plants, 60.0), np.full(plants, 60.0), np.zeros(plants)
    valve = np.full(plants, 50.0)
    on_the_way = [valve] * DEAD_TIME
    rows = []
    for controller, dither, steps in phases:
        memory = None
        for _ in range(steps):
            reading = temp + 0.05 * rng.normal(size=plants)
            row = {"temp": reading, "setpoint": setpoint, "last_valve": valve}
            wanted, memory = controller(row, memory)
            valve = np.clip(wanted + dither * rng.normal(size=plants), 0, 100)
            rows.append(row | {"valve": valve})
            on_the_way.append(valve)
            temp = temp + 0.1 * (20 + 0.8 * on_the_way.pop(0) + load - temp)
            load = 0.98 * load + 0.2 * rng.normal(size=plants)
            is_changed = rng.random(plants) < 0.01
            setpoint = np.where(is_changed, rng.uniform(55, 65, plants), setpoint)
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def write_historian(path, steps):
    columns = simulate(plants=1, phases=[(pi(*LOGGED_GAINS), DITHER, steps)])
    rows = np.hstack(list(columns.values())).round(3).tolist()
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["timestamp", *columns])
        for step, row in enumerate(rows):
            writer.writerow([datetime(2025, 1, 6) + timedelta(seconds=SECONDS * step), *row])


def historian_log(steps, **options):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "historian.csv"
        write_historian(path, steps)
        return tdformer.load(
            path,
            state=["temp", "setpoint", "last_valve"],
            action="valve",
            cost="abs(setpoint - temp)",
            **options,
        )


def true_error(controller, dither=0.0, steps=400):
    """Return the discounted mean error once a controller takes over from the logged one."""
    phases = [(pi(*LOGGED_GAINS), DITHER, steps), (controller, dither, steps)]
    columns = simulate(plants=1000, phases=phases)
    errors = np.abs(columns["setpoint"] - columns["temp"])[steps:].mean(axis=1)
    return np.average(errors, weights=GAMMA ** np.arange(steps))


def print_errors(ranking, truths):
    print(f"{'mean error in °C':<18}{'from the log':>14}{'simulated':>11}")
    for name, result in ranking.results.items():
        print(f"{name:<18}{result.per_step:>14.2f}{truths[name]:>11.2f}")


def main(steps):
    controllers = {f"kp {kp}, ki {ki}": pi(kp, ki) for kp, ki in CANDIDATES}
    ranking = tdformer.compare(historian_log(steps), GAMMA, controllers)
    print(ranking, end="\n\n")
    print(*ranking.results[ranking.best].assumptions, sep="\n", end="\n\n")

    truths = {name: true_error(controller) for name, controller in controllers.items()}
    truths["logged"] = true_error(pi(*LOGGED_GAINS), DITHER)
    print_errors(ranking, truths)
    return ranking, truths


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 10_000)
