"""Whether one domain's step size is safe on another, with a bounded kernel and an unbounded one."""

from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from tdformer.models import KernelTDTransformer
from tdformer.report.figures import number_grid, panels
from tdformer.studies.claims import Claim
from tdformer.studies.cross_domain import domains
from tdformer.studies.experiments import Arrays, Findings, Setup, stacked
from tdformer.support.parallel import in_parallel
from tdformer.td import ExponentialKernel, GaussianKernel, Transitions
from tdformer.td.kernels import Kernel

_LAYERS = 64
_TEMPERATURES = (0.3, 1.0)
_KERNELS: dict[str, Kernel] = {
    **{f"exponential, τ = {tau:g}": ExponentialKernel(tau) for tau in _TEMPERATURES},
    **{f"Gaussian, τ = {tau:g}": GaussianKernel(tau**0.5) for tau in _TEMPERATURES},
}
_DIVERGED = 1.0  # the TD loss of v = 0


def step_sizes(setup: Setup) -> Findings:
    """Each domain's largest safe step at high noise is tried on every domain at medium noise."""
    domains.collect_missing(setup, kinds=[domains.noisy_and_calm_task])
    rows = in_parallel("Measuring", partial(_measure, setup), setup.seeds, progress=setup.progress)
    found = stacked(rows)
    losses = {name: found[f"{name}: TD loss"] for name in _KERNELS}

    is_own = np.eye(len(domains.DOMAINS), dtype=bool)
    cases = {"its own domain": is_own, "the other domains": ~is_own}
    claims = [
        Claim(
            f"A step size is safe on {where}, {name}",
            "share of pairs with a TD loss above that of v = 0",
            (losses[name][:, pairs] > _DIVERGED).mean(axis=1),
            at_most=0,
        )
        for name, (where, pairs) in product(_KERNELS, cases.items())
    ]
    settings = {"axes": ["seed", "step size from", "tested on"], "domains": domains.DOMAINS}
    return Findings(claims, settings | found, _figure(losses))


@torch.no_grad()
def _measure(setup: Setup, seed: int) -> dict[str, Any]:
    pairs = [domains.noisy_and_calm_task(setup, domain, seed) for domain in domains.DOMAINS]
    noisy = [task.transitions() for task, _ in pairs]
    calm = [task.transitions() for _, task in pairs]
    found: dict[str, Any] = {}
    for name, kernel in _KERNELS.items():
        steps = [domains.safe_step(kernel, log) for log in noisy]
        found[f"{name}: step size"] = steps
        found[f"{name}: TD loss"] = [[_loss(kernel, step, log) for log in calm] for step in steps]
    return found


def _loss(kernel: Kernel, step_size: float, log: Transitions) -> float:
    context, held_out = domains.split(log)
    model = KernelTDTransformer(domains.STATE_DIM, _LAYERS, kernel=kernel, step_size=step_size)
    now, after = model(context, torch.cat([held_out.states, held_out.next_states])).chunk(2)
    return float(domains.td_loss(now, after, held_out.rewards))


def _figure(losses: Arrays) -> Figure:
    figure, axes = panels(len(losses))
    for panel, (name, by_seed) in zip(axes, losses.items(), strict=True):
        number_grid(panel, np.median(by_seed, axis=0), domains.DOMAINS, domains.DOMAINS, name)
        panel.set(xlabel="tested on", ylabel="step size from")
    return figure
