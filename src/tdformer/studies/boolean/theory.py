"""The separation condition, for the paper's gates and for one that fails it."""

from typing import Any, Literal

import numpy as np
import torch

from tdformer.reasoning import BooleanTask, Gate, PolicyGradient, separation
from tdformer.studies.boolean.conditions import (
    GATES,
    Condition,
    D,
    K,
    learned,
    run_conditions,
    without_attention,
)
from tdformer.studies.claims import Claim
from tdformer.studies.experiments import Findings, Setup

_INPUTS: tuple[Literal["sampled", "true"], ...] = ("sampled", "true")
_RIPPLED = Gate("rippled parity", torch.mul, lambda z: torch.sin(2.5 * torch.pi * z) ** 2)


def separation_margins(setup: Setup) -> Findings:
    """The margins are exact, and the same whatever subset a seed hides."""
    margins: dict[str, dict[str, Any]] = {
        gate.name: {
            inputs: [
                separation(BooleanTask(gate, D, K, seed=s), inputs).margins for s in setup.seeds
            ]
            for inputs in _INPUTS
        }
        for gate in (*GATES, _RIPPLED)
    }
    least = {name: np.min(list(both.values()), axis=(0, 2)) for name, both in margins.items()}
    runs = run_conditions(setup, {"rippled": Condition(_RIPPLED, PolicyGradient())})
    measure = "least margin of any level"
    claims = [
        *(
            Claim(
                f"Separation holds, {g.name}",
                measure,
                least[g.name],
                at_least=1e-9,
                every_seed=True,
                tests="PARITY, AND and OR meet the separation condition",
            )
            for g in GATES
        ),
        Claim(
            "It fails for parity with ψ = sin²(5πz/2)",
            measure,
            least[_RIPPLED.name],
            at_most=0,
            every_seed=True,
        ),
        learned("One RL update does not learn that gate", runs["rippled"], holds=False),
    ]
    for gate in GATES:
        tasks = (BooleanTask(gate, D, K, shape="serial", seed=seed) for seed in setup.seeds)
        margins[gate.name]["serial, true"] = own = [separation(x, "true").margins for x in tasks]
        name = f"Separation holds on the true serial chain, {gate.name}"
        claims.append(Claim(name, measure, np.min(own, axis=1), at_least=1e-9, every_seed=True))
    return Findings(claims, {"margins": margins} | without_attention(runs))
