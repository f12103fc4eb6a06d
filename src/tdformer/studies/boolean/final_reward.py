"""What is left to learn from when only the last token is rewarded."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from tdformer.reasoning import PARITY, BooleanTask, BooleanTransformer, PolicyGradient, gradient
from tdformer.report.figures import band, panels
from tdformer.studies.boolean.conditions import Condition, run_conditions
from tdformer.studies.claims import Claim, line_fit
from tdformer.studies.experiments import Findings, Setup

_FINAL = PolicyGradient(reward="final")
_TARGETS = 8


def final_reward(setup: Setup) -> Findings:
    updates, adam = setup.pick(300, 100), partial(torch.optim.Adam, lr=0.1)
    large = Condition(PARITY, _FINAL, updates, rule=adam, freeze=False, samples=2**13)
    conditions = {
        "final reward": large,
        "final reward, d = 8, k = 4": replace(large, size=(8, 4)),
        "process rewards": replace(large, learner=PolicyGradient()),
    }
    runs, widths = run_conditions(setup, conditions), [4, 6, 8, 10, 12]

    def measure(rng: np.random.Generator) -> dict[str, Any]:
        learners = {"final": _FINAL, "process": PolicyGradient()}
        return {name: [_variance(d, one, rng) for d in widths] for name, one in learners.items()}

    variances = setup.each_seed(measure)
    slope, explained = line_fit(widths, np.log2(variances["final"]))
    stuck, small, guided = (run["uniform_accuracy"] for run in runs.values())
    accuracy = "the answer's accuracy on uniform inputs"
    of_paper = [
        Claim("With the final reward alone, parity stays at chance", accuracy, stuck, 0.48, 0.52),
        Claim(
            "Its gradient's variance across parities falls with d",
            "slope of log₂ variance",
            slope,
            at_most=-0.5,
        ),
        Claim("That fall is exponential", "R² of log variance against d", explained, at_least=0.95),
    ]
    claims = [
        *(replace(x, tests="The final reward alone cannot teach a large parity") for x in of_paper),
        Claim("The same budget solves d = 8, k = 4", accuracy, small, at_least=0.99),
        Claim("With process rewards it solves the large one", accuracy, guided, at_least=0.99),
    ]
    figure, (learning, panel) = panels(2)
    for name, run in runs.items():
        band(learning, range(updates + 1), run["accuracy"], name)
    learning.set(xlabel="Adam steps", ylabel="chain accuracy")
    for name, values in variances.items():
        band(panel, widths, values, f"{name} reward")
    panel.set(xlabel="d, with k = d/2", ylabel="gradient variance across targets", yscale="log")
    kept = {
        name: {k: run[k] for k in ("accuracy", "uniform_accuracy")} for name, run in runs.items()
    }
    return Findings(claims, {"widths": widths, "variances": variances} | kept, figure)


def _variance(d: int, learner: PolicyGradient, rng: np.random.Generator) -> float:
    """Of exact gradients at the start. The chain is serial, since that allows every k."""
    model = BooleanTransformer(PARITY, d, d // 2, shape="serial")
    seeds = rng.integers(2**31, size=_TARGETS).tolist()
    tasks = (BooleanTask(PARITY, d, d // 2, shape="serial", seed=seed) for seed in seeds)
    return float(
        torch.stack([gradient(model, t, learner, None).mean for t in tasks]).var(dim=0).sum()
    )
