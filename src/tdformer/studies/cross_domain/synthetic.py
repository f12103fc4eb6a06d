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
from tdformer.studies.cross_domain.walk import GAMMA, GRID, grid, share_of_gain, successors
from tdformer.studies.experiments import Arrays, Findings, Setup
from tdformer.td import GaussianKernel, Transitions, kernel_td

_BANDWIDTH, _SHIFT, _COMPARED_LAYERS = 0.3, 3.0, 30
_WIDTHS = {"smooth": _BANDWIDTH, "sharp": _BANDWIDTH / 4}
_SAME_LOSS, _MOST_OF_THE_GAIN = 1.1, 0.95
_CONVERGES = "The offset does not harm the convergence of the TD errors"
_IMPROVES = "The offset does not harm policy improvement"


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
            f"largest departure from a plain loop of kernel TD, over {_COMPARED_LAYERS} layers",
            smooth["offset_departure"],
            at_most=1e-10,
            every_seed=True,
            tests="The layers run kernel TD, up to a constant offset",
        ),
        *_of_convergence(smooth),
        *_of_improvement(smooth, sharp),
    ]
    return Findings(claims, {"depths": depths} | runs, _figure(runs, depths))


def _of_convergence(run: Arrays) -> list[Claim]:
    return [
        Claim(
            f"The offset leaves the TD loss unchanged, with {case}",
            "final TD loss with it ÷ without it",
            run[key][:, -1] / run["loss"][:, -1],
            at_most=_SAME_LOSS,
            tests=tests,
            change=change,
        )
        for case, key, tests, change in (
            ("the origin amid the data", "raw_loss", _CONVERGES, None),
            ("a centred read-out", "centred_loss", _CONVERGES, "a centred read-out"),
            ("the origin far from the data", "shifted_loss", None, None),
        )
    ]


def _of_improvement(smooth: Arrays, sharp: Arrays) -> list[Claim]:
    return [
        Claim(
            f"A greedy step on the {case}",
            "true gain in return ÷ that of a step on the true values",
            shares,
            at_least=_MOST_OF_THE_GAIN,
            tests=tests,
        )
        for case, shares, tests in (
            ("raw read-out improves the policy", smooth["raw_gain"], _IMPROVES),
            ("raw read-out does so for a value too sharp", sharp["raw_gain"], None),
            ("raw read-out does so where the walk may stop", smooth["raw_stopping_gain"], None),
            ("centred read-out does so there", smooth["centred_stopping_gain"], None),
        )
    ]


@torch.no_grad()
def _measure(width: float, depths: np.ndarray, n: int, rng: np.random.Generator) -> dict[str, Any]:
    centres, heights = (torch.from_numpy(rng.uniform(-1, 1, shape)) for shape in ((8, 2), 8))

    def value(states: Tensor) -> Tensor:
        return torch.matmul(GaussianKernel(width)(states, 0.8 * centres), heights)

    def reward(states: Tensor) -> Tensor:
        return value(states) - GAMMA * value(successors(states)).mean(dim=-1)

    states = torch.from_numpy(rng.uniform(-1, 1, (n // 4, 2))).repeat_interleave(4, dim=0)
    after = successors(states[::4]).flatten(0, 1)
    context = Transitions(states, reward(states), after, GAMMA)
    points, probes = grid(), torch.from_numpy(rng.uniform(-1, 1, (100, 2)))
    queries = torch.cat([points, probes, successors(probes).flatten(0, 1)])
    kernel = GaussianKernel(_BANDWIDTH)
    size = 1 / float(kernel(states, states).mean(dim=1).max())
    model = KernelTDTransformer(2, int(depths[-1]), kernel=kernel, step_size=size)
    exact, raw = (
        model(context, queries, every_layer=True, query_discount=g)[depths] for g in (0, GAMMA)
    )
    moved = Transitions(states + _SHIFT, context.rewards, after + _SHIFT, GAMMA)
    shifted = model(moved, queries + _SHIFT, every_layer=True, query_discount=GAMMA)[depths]
    centred = raw + _centring(model, context)[depths, None]

    def ahead(values: Tensor) -> Tensor:
        return values[:, -4 * len(probes) :].reshape(len(values), -1, 4)

    def td_loss(values: Tensor) -> Tensor:
        """Of the expected TD error, which is 0 for the true values."""
        here = values[:, len(points) : len(points) + len(probes)]
        errors = reward(probes) + GAMMA * ahead(values).mean(dim=-1) - here
        return errors.square().mean(dim=1) / reward(probes).square().mean()

    truth, gain = value(points), partial(share_of_gain, rewards=reward(points))
    final = torch.stack([raw, exact, centred])[:, -1, : len(points)]
    return {
        "surfaces": torch.stack([truth, *final[:2]]).float(),
        "error": (exact[:, : len(points)] - truth).square().mean(dim=1).sqrt() / truth.std(),
        "loss": td_loss(exact),
        "raw_loss": td_loss(raw),
        "shifted_loss": td_loss(shifted),
        "centred_loss": td_loss(centred),
        "raw_gain": gain(final[0]),
        "raw_stopping_gain": gain(final[0], may_stop=True),
        "centred_stopping_gain": gain(final[2], may_stop=True),
        "offset": -GAMMA * exact[-1, len(points) // 2],
        "offset_departure": _departure(context[:200], probes, kernel, size),
    }


def _centring(model: KernelTDTransformer, context: Transitions) -> Tensor:
    """Return, for each depth, the constant that gives the raw read-out a mean TD error of 0."""
    queries = torch.cat([context.states, context.next_states])
    now, after = model(context, queries, every_layer=True, query_discount=GAMMA).chunk(2, dim=1)
    centring: Tensor = (context.rewards + GAMMA * after - now).mean(dim=1) / (1 - GAMMA)
    return centring


def _departure(context: Transitions, queries: Tensor, kernel: GaussianKernel, size: float) -> float:
    """Return how far the raw read-out is from v(s) − γ v(0), where v comes from `kernel_td`."""
    # Without masks the model takes no shortcut: K, Q and V act on the whole prompt in each layer.
    model = KernelTDTransformer(2, _COMPARED_LAYERS, kernel=kernel, step_size=size, masked=False)
    raw = model(context, queries, every_layer=True, query_discount=GAMMA)
    with_origin = torch.cat([queries, queries.new_zeros(1, 2)])
    values = kernel_td(context, with_origin, _COMPARED_LAYERS, kernel=kernel, step_size=size)
    return float((raw - values[:, :-1] + GAMMA * values[:, -1:]).abs().max())


def _figure(runs: dict[str, Arrays], depths: np.ndarray) -> Figure:
    figure, axes = panels(4, rows=2)
    for row, (name, run) in enumerate(runs.items()):
        surfaces = run["surfaces"][0].reshape(3, GRID, GRID)
        titles = (f"true value, {name}", "raw read-out", "offset removed")
        for panel, surface, title in zip(axes[4 * row :], surfaces, titles, strict=False):
            heat_map(panel, surface, title, limit=np.abs(surfaces).max())
            panel.set(xticks=[], yticks=[])
        curves = axes[4 * row + 3]
        band(curves, depths, run["error"], "value error")
        band(curves, depths, run["loss"], "TD loss")
        band(curves, depths, run["raw_loss"], "TD loss with the offset")
        band(curves, depths, run["centred_loss"], "TD loss, centred")
        curves.set(xlabel="layers", xscale="log", yscale="log")
    return figure
