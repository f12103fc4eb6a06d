"""Two small plants, with a historian's log of each and true values by simulation."""

import numpy as np
import pandas as pd

GAMMA = 0.95
STEPS = 160  # after which the discount leaves next to nothing


class Loop:
    """A level follows a valve with a lag and a `delay`. A load drifts, and is not logged."""

    state = ("pv", "sp")

    def __init__(self, delay):
        self.delay = delay

    def first(self):
        start = {"pv": 0.0, "sp": 0.0, "load": 0.0, "integral": 0.0}
        start |= {f"pipe{k}": 0.0 for k in range(self.delay)}
        return {name: np.array([value]) for name, value in start.items()}

    def step(self, now, valve, rng):
        count = len(valve)
        pipe = [valve] + [now[f"pipe{k}"] for k in range(self.delay)]
        after = {f"pipe{k}": pipe[k] for k in range(self.delay)}
        after["pv"] = 0.8 * now["pv"] + 0.2 * pipe[-1] + now["load"]
        after["load"] = 0.9 * now["load"] + 0.01 * rng.normal(size=count)
        after["sp"] = np.where(rng.random(count) < 0.02, rng.uniform(-1, 1, count), now["sp"])
        after["integral"] = now["integral"] + now["sp"] - now["pv"]
        return after

    def cost(self, now, valve):
        return np.abs(now["sp"] - now["pv"])


class Room:
    """A heated room loses heat to the weather. Heat is dear from 16:00 to 20:00."""

    state = ("room", "outdoor", "price", "hour")

    def first(self):
        start = {"room": 19.0, "outdoor": 5.0, "price": 0.1, "hour": 0.0}
        return {name: np.array([value]) for name, value in start.items()}

    def step(self, now, valve, rng):
        hour = (now["hour"] + 1) % 24
        noise = rng.normal(size=(2, len(valve)))
        return {
            "room": now["room"] + 0.1 * (now["outdoor"] - now["room"]) + valve + 0.05 * noise[0],
            "outdoor": 5 + 0.95 * (now["outdoor"] - 5) + 0.5 * noise[1],
            "price": np.where((hour >= 16) & (hour < 20), 0.5, 0.1),
            "hour": hour,
        }

    def cost(self, now, valve):
        return now["price"] * valve + 0.2 * np.abs(now["room"] - 20)


def proportional(gain):
    def control(o):
        return np.clip(o["sp"] + gain * (o["sp"] - o["pv"]), -5, 5)

    return control


def thermostat(at_peak):
    def control(o):
        wanted = np.where((o["hour"] >= 16) & (o["hour"] < 20), at_peak, 20)
        return np.clip(1.5 + 0.5 * (wanted - o["room"]), 0, 4)

    return control


def historian(plant, control, dither, rows=3000, seed=0):
    """Return one run, with the columns that a historian would not have too."""
    rng, now, records = np.random.default_rng(seed), plant.first(), []
    for _ in range(rows):
        valve = control(now) + dither * rng.normal(size=1)
        record = now | {"valve": valve, "cost": plant.cost(now, valve)}
        records.append({name: cell[0] for name, cell in record.items()})
        now = plant.step(now, valve, rng)
    return pd.DataFrame(records)


def logged(plant, run):
    return run[[*plant.state, "valve", "cost"]]


def true_value(plant, control, starts, amount=None, runs=3000):
    """Return the mean discounted cost, or other amount, from those rows of a run."""
    amount = amount or plant.cost
    rng, total = np.random.default_rng(1), 0.0
    now = {name: np.resize(starts[name].to_numpy(), runs) for name in plant.first()}
    for step in range(STEPS):
        valve = control(now)
        total += GAMMA**step * amount(now, valve).mean()
        now = plant.step(now, valve, rng)
    return total
