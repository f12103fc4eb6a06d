"""Tune a PID controller from a historian's log, under a limit on how much the valve moves.

The plant is the heat exchanger of `plant.py`. tdformer sees only the CSV, and the simulator then
checks its answer. To use `pid` on your own loop, change its column names and the valve's travel.
Usage: python examples/pid.py [ROWS]
"""

import sys

import numpy as np
import plant

import tdformer

VALVE_TRAVEL = (0.0, 100.0)
FILTER_RATIO = 5  # the derivative time over the time constant of its filter
RANGES = {"kp": (0.2, 8), "ti": (30, 1000), "td": (0, 60)}
MOST_WEAR = 12  # % of the valve's travel in a discounted 50 steps, about as much as in the log


def pid(kp, ti, td=0.0):
    """Return a PID controller with that gain, and those integral and derivative times in seconds.

    It is in velocity form: it adds a change to where the valve last was. So it takes over from
    another controller without a bump, and cannot wind up while the valve is at a stop. The
    derivative acts on the measurement, so that a new setpoint gives it no kick.
    """
    kept = td / (td + FILTER_RATIO * plant.SECONDS)

    def control(o, memory):
        temp = o["temp"]
        error = o["setpoint"] - temp
        if memory is None:  # start as if nothing had changed
            memory = {"error": error, "temp": temp, "slope": np.zeros_like(temp)}
        slope = kept * memory["slope"] + (1 - kept) * (temp - memory["temp"]) / plant.SECONDS

        proportional = error - memory["error"]
        integral = error * plant.SECONDS / ti
        derivative = -td * (slope - memory["slope"])
        valve = o["last_valve"] + kp * (proportional + integral + derivative)
        return np.clip(valve, *VALVE_TRAVEL), {"error": error, "temp": temp, "slope": slope}

    return control


def main(steps):
    log = plant.historian_log(steps, outcomes={"wear": "abs(valve - last_valve)"})
    limits = {"wear": MOST_WEAR}
    found = tdformer.tune(log, plant.GAMMA, pid, RANGES, limits=limits, progress=True)
    print(found, end="\n\n")

    truths = {
        "improved": plant.true_error(found.policy),
        "logged": plant.true_error(plant.pi(*plant.LOGGED_GAINS), plant.DITHER),
    }
    plant.print_errors(found.comparison, truths)
    return found, truths


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 10_000)
