"""Judge a treatment rule from a table with blank lab values and logged propensities.

The ward is made up: a high dose helps severe patients, and harms those with diabetes.
Usage: python examples/treatment_rule.py [PATIENTS]
"""

import sys

import numpy as np

import tdformer

patients, visits = int(sys.argv[1]) if sys.argv[1:] else 2000, 3
rng = np.random.default_rng(0)
diabetes, severity, rows = rng.random(patients) < 0.3, rng.uniform(0, 10, patients), []
for visit in range(visits):
    chance = 0.3 + 0.04 * severity.clip(0, 10)
    high = rng.random(patients) < chance
    after = severity - high * np.where(diabetes, -1.5, 0.4 * severity) + rng.normal(size=patients)
    rows.append(
        {
            "patient": np.arange(patients),
            "visit": np.full(patients, visit),
            "severity": severity,
            "lactate": np.where(rng.random(patients) < 0.15, np.nan, rng.normal(severity / 3)),
            "diabetes": np.where(diabetes, "yes", "no"),
            "dose": np.where(high, "high", "low"),
            "propensity": np.where(high, chance, 1 - chance),
            "reward": -after,
        }
    )
    severity = after
table = {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}


def rule(o):
    return np.where(o["severity"] > 3, "high", "low")


log = tdformer.load(
    table,
    state=["severity", "lactate", "diabetes", "visit"],
    action="dose",
    episode="patient",
    step="visit",
    missing="carry",
    ends="terminated",
)
ranking = tdformer.compare(log, gamma=1, policies={"high if severe": rule}, by="auto")
print(ranking)
