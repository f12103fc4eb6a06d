"""Each domain's best fixed temperature, against a kernel that is chosen in context."""

from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from tdformer.api.functions import evaluate
from tdformer.models import KernelTDTransformer
from tdformer.report.figures import band, panels
from tdformer.studies.claims import Claim
from tdformer.studies.cross_domain import domains
from tdformer.studies.cross_domain.domains import BUTTON_PRESS, DOMAINS, EPISODE, GAMMA, Test
from tdformer.studies.experiments import Arrays, Findings, Setup, stacked
from tdformer.support.parallel import in_parallel
from tdformer.td import GaussianKernel, Transitions

_TEMPERATURES = np.logspace(-4, 1, 11)
# Multiples of the largest step at which no state overshoots its target.
_STEPS, _DEPTHS = [1.0, 2.0, 4.0], [16, 64, 256]
_DECAYS = [1e-8, 1e-6, 1e-4]
_SOLVERS = {"layers": "transformer", "solved": "its fixed point"}


def temperature(setup: Setup) -> Findings:
    domains.collect_missing(setup)
    jobs = list(product(setup.seeds, DOMAINS))
    rows = in_parallel("Sweeping", partial(_sweep, setup), jobs, progress=setup.progress)
    found = {k: x.reshape(-1, len(DOMAINS), *x.shape[1:]) for k, x in stacked(rows).items()}
    curves = {name: _at_best_setting(found[name][..., 1].mean(axis=2)) for name in _SOLVERS}
    in_context = found["in_context"][..., 1].mean(axis=2)

    favourite = np.log10(_TEMPERATURES[curves["layers"].argmin(axis=-1)])
    shared = np.log(curves["layers"][:, :-1]).mean(axis=1).argmin(axis=-1)
    button = curves["layers"][:, -1]
    claims = [
        Claim(
            "Button-press's best temperature is unlike every other domain's",
            "decades from the nearest of theirs",
            np.abs(favourite[:, -1:] - favourite[:, :-1]).min(axis=1).round(6),
            at_least=0.5,
            tests=BUTTON_PRESS,
        ),
        Claim(
            "The others' best temperature costs button-press much",
            "its value error there ÷ at its own best",
            button[np.arange(len(button)), shared] / button.min(axis=1),
            at_least=2,
        ),
    ]
    for i, domain in enumerate(DOMAINS):
        rivals = np.concatenate([curve[:, i] for curve in curves.values()], axis=1)
        best = rivals[:, rivals.mean(axis=0).argmin()]
        claims.append(
            Claim(
                f"The in-context kernel matches the best fixed τ on {domain}",
                "its value error ÷ (that one's + its deviation over seeds)",
                in_context[:, i] / (best + best.std()),
                at_most=1,
            )
        )
    settings = {
        "axes": ["seed", "domain", "noise", "temperature", "setting", "TD loss or value error"],
        "domains": DOMAINS,
        "temperatures": _TEMPERATURES,
        "layers_settings": list(product(_STEPS, _DEPTHS)),
        "solved_settings": _DECAYS,
    }
    return Findings(claims, settings | found, _figure(curves, in_context))


def _sweep(setup: Setup, job: tuple[int, str]) -> dict[str, Any]:
    seed, domain = job
    tests = [Test(task) for task in domains.test_tasks(setup, domain, seed)]
    kernels = [GaussianKernel(float(np.sqrt(tau))) for tau in _TEMPERATURES]
    return {
        "layers": [[test.score(_by_layers(test, k)) for k in kernels] for test in tests],
        "solved": [[test.score(_solved(test, k)) for k in kernels] for test in tests],
        "in_context": [test.score(_in_context(test)) for test in tests],
        "truth_error": [test.truth_error for test in tests],
    }


@torch.no_grad()
def _by_layers(test: Test, kernel: GaussianKernel) -> Tensor:
    context = test.context
    safe = domains.safe_step(kernel, context)
    models = (
        KernelTDTransformer(domains.STATE_DIM, _DEPTHS[-1], kernel=kernel, step_size=step * safe)
        for step in _STEPS
    )
    return torch.cat([m(context, test.queries, every_layer=True)[_DEPTHS] for m in models])


def _solved(test: Test, kernel: GaussianKernel) -> Tensor:
    """Where infinitely many layers with weight decay would end."""
    context, n = test.context, len(test.context.rewards)
    now, after, asked = (
        kernel(x, context.states) for x in (context.states, context.next_states, test.queries)
    )
    systems = (now - GAMMA * after + n * decay * torch.eye(n) for decay in _DECAYS)
    return torch.stack([asked @ torch.linalg.solve(system, context.rewards) for system in systems])


def _in_context(test: Test) -> Tensor:
    result = evaluate(_as_log(test.context), GAMMA)
    if result.status == "failed":
        return torch.full(test.queries.shape[:1], torch.nan)
    values: Tensor = result.as_module()(test.queries)
    return values


def _as_log(context: Transitions) -> Arrays:
    return {
        "observations": context.states.numpy(),
        "rewards": context.rewards.numpy(),
        "next_observations": context.next_states.numpy(),
        "timeouts": np.arange(len(context.rewards)) % EPISODE == EPISODE - 1,
    }


def _at_best_setting(errors: np.ndarray) -> np.ndarray:
    """For each domain and τ, the setting that is best over the seeds, judged by the truth."""
    best = errors.mean(axis=0, keepdims=True).argmin(axis=-1, keepdims=True)
    return np.take_along_axis(errors, best, axis=-1)[..., 0]


def _figure(curves: Arrays, in_context: np.ndarray) -> Figure:
    figure, axes = panels(len(DOMAINS))
    for i, (panel, domain) in enumerate(zip(axes, DOMAINS, strict=True)):
        for name, label in _SOLVERS.items():
            band(panel, _TEMPERATURES, curves[name][:, i], None if i else label)
        level = in_context[:, [i, i]]
        band(panel, _TEMPERATURES[[0, -1]], level, None if i else "in-context kernel", marker="")
        panel.set(title=domain, xlabel="τ", ylabel="value error", xscale="log", yscale="log")
    return figure
