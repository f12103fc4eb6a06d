"""What is left to learn from when only the last token is rewarded."""

from typing import Any

import numpy as np
import torch

from tdformer.reasoning import PARITY, BooleanTask, BooleanTransformer, PolicyGradient, gradient
from tdformer.report.figures import band, panels
from tdformer.studies.boolean.conditions import (
    GATES,
    Condition,
    learned,
    run_conditions,
    without_attention,
)
from tdformer.studies.claims import Claim, line_fit
from tdformer.studies.experiments import Findings, Setup

_FINAL = PolicyGradient(reward="final")
_TARGETS = 8


def final_reward(setup: Setup) -> Findings:
    conditions = {gate.name: Condition(gate, _FINAL) for gate in GATES}
    conditions["PARITY, plain sign"] = Condition(PARITY, _FINAL, plain_sign=True)
    runs, widths = run_conditions(setup, conditions), [4, 6, 8, 10, 12]

    def measure(rng: np.random.Generator) -> dict[str, Any]:
        learners = {"final": _FINAL, "process": PolicyGradient()}
        return {name: [_variance(d, one, rng) for d in widths] for name, one in learners.items()}

    variances = setup.each_seed(measure)
    slope, explained = line_fit(widths, np.log2(variances["final"]))
    claims = [
        *(
            Claim(
                f"With the final reward only, the answer stays at chance, {name}",
                "its accuracy on uniform inputs",
                runs[name]["uniform_accuracy"],
                at_least=0.48,
                at_most=0.52,
                every_seed=True,
            )
            for name in ("PARITY", "PARITY, plain sign")
        ),
        *(
            learned(f"Nor does it learn the chain, {g.name}", runs[g.name], holds=False)
            for g in GATES[1:]
        ),
        Claim(
            "Its gradient's variance across parities falls with d",
            "slope of log₂ variance",
            slope,
            at_most=-0.5,
        ),
        Claim("That fall is exponential", "R² of log variance against d", explained, at_least=0.95),
    ]
    figure, (panel,) = panels(1)
    for name, values in variances.items():
        band(panel, widths, values, f"{name} reward")
    panel.set(xlabel="d, with k = d/2", ylabel="gradient variance across targets", yscale="log")
    return Findings(
        claims, {"widths": widths, "variances": variances} | without_attention(runs), figure
    )


def _variance(d: int, learner: PolicyGradient, rng: np.random.Generator) -> float:
    """Of exact gradients at the start. The chain is serial, since that allows every k."""
    model = BooleanTransformer(PARITY, d, d // 2, shape="serial")
    seeds = rng.integers(2**31, size=_TARGETS).tolist()
    tasks = (BooleanTask(PARITY, d, d // 2, shape="serial", seed=seed) for seed in seeds)
    return float(
        torch.stack([gradient(model, t, learner, None).mean for t in tasks]).var(dim=0).sum()
    )
