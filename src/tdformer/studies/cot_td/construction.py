"""What the constructed weights compute, and how fast they converge."""

from typing import Any

import numpy as np
import torch

from tdformer.models import ChainOfThoughtTDTransformer
from tdformer.report.figures import band, panels
from tdformer.studies.claims import Claim, line_fit
from tdformer.studies.experiments import Findings, Setup
from tdformer.tasks import BoyanChains
from tdformer.td import batch_td, eun, mspbe

_CHAINS = BoyanChains(states=10, features=4)
_STEP_SIZE = 0.5
_CONVERGES = "Under known dynamics the error falls geometrically: O(log 1/ε) steps"


@torch.no_grad()
def equivalence(setup: Setup) -> Findings:
    model = ChainOfThoughtTDTransformer(_CHAINS.features, 50, step_size=_STEP_SIZE)

    def measure(rng: np.random.Generator) -> dict[str, Any]:
        tasks = _CHAINS.draw(16, rng)
        differences = [
            model.generate(context, cached=cached) - batch_td(context, 50, step_size=_STEP_SIZE)
            for context in (tasks.known_dynamics(), tasks.sample(100, rng))
            for cached in (True, False)
        ]
        return {"difference": torch.stack(differences).abs().max()}

    found = setup.each_seed(measure)
    claim = Claim(
        "Generation, cached or not, equals batch TD",
        "largest difference over 50 steps",
        found["difference"],
        at_most=1e-10,
        every_seed=True,
        tests="Each generated token is a step of batch TD",
    )
    return Findings([claim], found)


@torch.no_grad()
def convergence(setup: Setup) -> Findings:
    """Errors are shares of the first one. Curves are those of the median task."""
    steps, digits = setup.pick(4000, 1000), np.arange(2, 21, 2)
    model = ChainOfThoughtTDTransformer(_CHAINS.features, steps, step_size=_STEP_SIZE)
    shown = np.unique(np.geomspace(1, steps, 25).round().astype(int))

    def measure(rng: np.random.Generator) -> dict[str, Any]:
        tasks = _CHAINS.draw(setup.pick(101, 31), rng)
        known = tasks.known_dynamics()
        error = mspbe(model.generate(known), known).numpy()
        error = error / error[0]
        # The first step after which the error stays below 10^−digits.
        lasting = np.maximum.accumulate(error[::-1])[::-1]
        needed = (lasting[..., None] > 10.0**-digits).sum(axis=0)
        fits = [
            line_fit(np.arange(k), np.log(error[:k, i]))[1] for i, k in enumerate(needed[:, -1])
        ]
        found = {
            "mspbe": np.median(error[:401], axis=1),
            "r_squared": np.median(fits),
            "steps_needed": np.median(needed, axis=0),
        }
        for n in (30, 300):
            context = tasks.sample(n, rng)
            norm = eun(model.generate(context)[np.r_[0, shown]], context).nan_to_num(torch.inf)
            found[f"eun_{n}"] = (norm.mean(dim=1) / norm[0].mean())[1:]
            found[f"diverged_{n}"] = (norm[-1] > norm[0]).double().mean()
        return found

    found = setup.each_seed(measure)
    figure, (decay, effort, norms) = panels(3)
    band(decay, np.arange(401), found["mspbe"])
    decay.set(xlabel="steps", ylabel="MSPBE, known dynamics", yscale="log")
    band(effort, digits, found["steps_needed"])
    effort.set(xlabel="log₁₀(1/ε)", ylabel="steps to an MSPBE of ε")
    for n in (30, 300):
        band(norms, shown, found[f"eun_{n}"], f"n = {n}")
    norms.set(xlabel="steps", ylabel="mean EUN", xscale="log", yscale="log", ylim=(1e-24, 1e4))
    claims = [
        Claim(
            "Under known dynamics the MSPBE falls geometrically",
            "R² of log MSPBE against steps",
            found["r_squared"],
            at_least=0.99,
            tests=_CONVERGES,
        ),
        Claim(
            "An error of ε takes O(log 1/ε) steps",
            "steps to 1e-20 ÷ steps to 1e-10",
            found["steps_needed"][:, -1] / found["steps_needed"][:, 4],
            at_least=1.5,
            at_most=2.5,
            tests=_CONVERGES,
        ),
        *(
            Claim(
                f"The construction's EUN goes to 0, n = {n}",
                "last mean EUN ÷ first",
                found[f"eun_{n}"][:, -1],
                at_most=1e-6,
                tests="The construction minimises the pretraining loss (EUN)",
            )
            for n in (300, 30)
        ),
    ]
    return Findings(claims, {"digits": digits, "eun_steps": shown} | found, figure)
