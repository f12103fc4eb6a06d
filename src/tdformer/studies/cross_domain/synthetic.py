"""A walk on a square whose true value is a sum of Gaussian bumps."""

from functools import partial
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from tdformer.models import KernelTDTransformer
from tdformer.report.figures import band, heat_map, panels
from tdformer.studies.claims import Claim
from tdformer.studies.experiments import Arrays, Findings, Setup
from tdformer.td import GaussianKernel, Transitions

_GAMMA, _STRIDE, _BANDWIDTH, _GRID, _SHIFT = 0.9, 0.15, 0.3, 31, 3.0
_WIDTHS = {"smooth": _BANDWIDTH, "sharp": _BANDWIDTH / 4}


def synthetic(setup: Setup) -> Findings:
    depths = np.unique(np.geomspace(1, setup.pick(1000, 300), 13).round().astype(int))
    runs = {
        name: setup.each_seed(partial(_measure, width, depths, setup.pick(1500, 600)))
        for name, width in _WIDTHS.items()
    }
    smooth, sharp = runs.values()
    claims = [
        Claim(
            "A value in the kernel's RKHS is recovered",
            "value error",
            smooth["error"][:, -1],
            at_most=0.25,
            tests="A value function in the kernel's RKHS is recovered",
        ),
        Claim(
            "A value too sharp for the kernel is missed",
            "value error",
            sharp["error"][:, -1],
            at_least=0.5,
        ),
        Claim(
            "The raw read-out is off by the constant −γ v(0)",
            "largest departure from that",
            smooth["offset_departure"],
            at_most=1e-10,
            every_seed=True,
            tests="The layers run kernel TD, up to a constant offset",
        ),
        *(
            Claim(
                f"The offset leaves the TD loss unchanged, with the origin {where} the data",
                "final TD loss with it ÷ without it",
                smooth[key][:, -1] / smooth["loss"][:, -1],
                at_most=1.1,
            )
            for where, key in (("amid", "raw_loss"), ("far from", "shifted_loss"))
        ),
    ]
    return Findings(claims, {"depths": depths} | runs, _figure(runs, depths))


def _successors(states: Tensor) -> Tensor:
    """After each of four equally likely moves, (..., 4, 2)."""
    moves = _STRIDE * torch.tensor([[1, 0], [-1, 0], [0, 1], [0, -1]]).double()
    return (states[..., None, :] + moves).clamp(-1, 1)


@torch.no_grad()
def _measure(width: float, depths: np.ndarray, n: int, rng: np.random.Generator) -> dict[str, Any]:
    centres, heights = (torch.from_numpy(rng.uniform(-1, 1, shape)) for shape in ((8, 2), 8))

    def value(states: Tensor) -> Tensor:
        return torch.matmul(GaussianKernel(width)(states, 0.8 * centres), heights)

    def reward(states: Tensor) -> Tensor:
        return value(states) - _GAMMA * value(_successors(states)).mean(dim=-1)

    states = torch.from_numpy(rng.uniform(-1, 1, (n // 4, 2))).repeat_interleave(4, dim=0)
    after = _successors(states[::4]).flatten(0, 1)
    context = Transitions(states, reward(states), after, _GAMMA)
    grid = torch.cartesian_prod(*[torch.linspace(-1, 1, _GRID, dtype=torch.float64)] * 2)
    probes = torch.from_numpy(rng.uniform(-1, 1, (100, 2)))
    queries = torch.cat([grid, probes, _successors(probes).flatten(0, 1)])
    kernel = GaussianKernel(_BANDWIDTH)
    size = 1 / float(kernel(states, states).mean(dim=1).max())
    model = KernelTDTransformer(2, int(depths[-1]), kernel=kernel, step_size=size)
    exact, raw = (
        model(context, queries, every_layer=True, query_discount=g)[depths] for g in (0, _GAMMA)
    )
    moved = Transitions(states + _SHIFT, context.rewards, after + _SHIFT, _GAMMA)
    shifted = model(moved, queries + _SHIFT, every_layer=True, query_discount=_GAMMA)[depths]

    def ahead(values: Tensor) -> Tensor:
        return values[:, -4 * len(probes) :].reshape(len(values), -1, 4)

    def td_loss(values: Tensor) -> Tensor:
        """Of the expected TD error, which is 0 for the true values."""
        here = values[:, len(grid) : len(grid) + len(probes)]
        errors = reward(probes) + _GAMMA * ahead(values).mean(dim=-1) - here
        return errors.square().mean(dim=1) / reward(probes).square().mean()

    truth, origin = value(grid), exact[-1, len(grid) // 2]
    return {
        "surfaces": torch.stack([truth, raw[-1, : len(grid)], exact[-1, : len(grid)]]).float(),
        "error": (exact[:, : len(grid)] - truth).square().mean(dim=1).sqrt() / truth.std(),
        "loss": td_loss(exact),
        "raw_loss": td_loss(raw),
        "shifted_loss": td_loss(shifted),
        "offset": -_GAMMA * origin,
        "offset_departure": (raw[-1] - exact[-1] + _GAMMA * origin).abs().max(),
    }


def _figure(runs: dict[str, Arrays], depths: np.ndarray) -> Figure:
    figure, axes = panels(4, rows=2)
    for row, (name, run) in enumerate(runs.items()):
        surfaces = run["surfaces"][0].reshape(3, _GRID, _GRID)
        titles = (f"true value, {name}", "raw read-out", "offset removed")
        for panel, surface, title in zip(axes[4 * row :], surfaces, titles, strict=False):
            heat_map(panel, surface, title, limit=np.abs(surfaces).max())
            panel.set(xticks=[], yticks=[])
        curves = axes[4 * row + 3]
        band(curves, depths, run["error"], "value error")
        band(curves, depths, run["loss"], "TD loss")
        band(curves, depths, run["raw_loss"], "TD loss with the offset")
        curves.set(xlabel="layers", xscale="log", yscale="log")
    return figure
