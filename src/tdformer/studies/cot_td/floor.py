"""The error that is left on one trajectory, however long the chain of thought."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from tdformer.models import ChainOfThoughtTDTransformer
from tdformer.report.figures import band, panels
from tdformer.studies.claims import Claim, line_fit
from tdformer.studies.experiments import Findings, Setup
from tdformer.tasks import RandomMRPs
from tdformer.td import mspbe

# Far more states than features, or else more features would leave less to be wrong about.
_STATES, _STEPS = 200, 200
_LENGTH, _FEATURES = 4000, 8


@torch.no_grad()
def floor(setup: Setup) -> Findings:
    lengths, widths = 500 * 2 ** np.arange(setup.pick(7, 4)), [2, 4, 8, 16, 32]
    laziness = np.array([0, 0.5, 0.75, 0.9, 0.95])

    def error(
        rng: np.random.Generator, n: int = _LENGTH, d: int = _FEATURES, lazy: float = 0
    ) -> float:
        tasks = RandomMRPs(states=_STATES, features=d, laziness=lazy).draw(setup.pick(32, 8), rng)
        weights = ChainOfThoughtTDTransformer(d, _STEPS).generate(tasks.sample(n, rng))[-1]
        return float(mspbe(weights, tasks.known_dynamics()).mean().sqrt())

    def measure(rng: np.random.Generator) -> dict[str, Any]:
        return {
            "by_length": [error(rng, n=int(n)) for n in lengths],
            "by_width": [error(rng, d=d) for d in widths],
            "by_laziness": [error(rng, lazy=lazy) for lazy in laziness],
        }

    found = setup.each_seed(measure)
    figure, axes = panels(3)
    sweeps: list[tuple[str, Any, str, float]] = [
        ("by_length", lengths, "context length n", -0.5),
        ("by_width", widths, "features d", 0.5),
        ("by_laziness", (1 + laziness) / (1 - laziness), "autocorrelation time", 0.5),
    ]
    slopes = []
    for panel, (name, x, label, slope) in zip(axes, sweeps, strict=True):
        band(panel, x, found[name])
        reference = np.median(found[name][:, 0]) * (np.array(x) / x[0]) ** slope
        band(panel, x, [reference], f"slope {slope:g}", color="0.4", linestyle="--", marker="")
        panel.set(xlabel=label, ylabel="√MSPBE", xscale="log", yscale="log")
        slopes.append(line_fit(np.log(x), np.log(found[name]))[0])
    claims = [
        Claim("The floor falls as n^−½", "slope of log √MSPBE in log n", slopes[0], -0.6, -0.4),
        Claim("It rises as √d", "slope in log d", slopes[1], 0.4, 0.6),
        Claim(
            "It rises as the chain mixes more slowly",
            "slope in log autocorrelation time",
            slopes[2],
            0.25,
        ),
    ]
    tests = "On one trajectory it stops at a floor of √(d/n), which slow mixing raises"
    claims = [replace(claim, tests=tests) for claim in claims]
    return Findings(
        claims, {"lengths": lengths, "widths": widths, "laziness": laziness} | found, figure
    )
