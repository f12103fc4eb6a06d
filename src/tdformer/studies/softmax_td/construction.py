"""What the constructed weights compute where the diagonality condition holds."""

from typing import Any

import numpy as np
import torch

from tdformer.models import SoftmaxTDTransformer
from tdformer.report.figures import band, panels
from tdformer.studies.claims import Claim, line_fit
from tdformer.studies.experiments import Findings, Setup
from tdformer.studies.softmax_td.contexts import (
    CHAINS,
    diagonal_tasks,
    endless,
    merged,
    worst_error,
)
from tdformer.tasks import BoyanChains
from tdformer.td import softmax_td


@torch.no_grad()
def equivalence(setup: Setup) -> Findings:
    def measure(rng: np.random.Generator) -> dict[str, Any]:
        tasks = BoyanChains(features=8).draw(16, rng)
        inputs = (tasks.sample(100, rng), tasks.features)
        blocks = (SoftmaxTDTransformer(8, 30, heads=heads, masked=False) for heads in (1, 2))
        layers = torch.stack([block(*inputs, every_layer=True) for block in blocks])
        return {"difference": (layers - softmax_td(*inputs, 30)).abs().max()}

    found = setup.each_seed(measure)
    claim = Claim(
        "Both blocks equal softmax TD",
        "largest difference over 30 layers",
        found["difference"],
        at_most=1e-10,
        every_seed=True,
    )
    return Findings([claim], found)


@torch.no_grad()
def convergence(setup: Setup) -> Findings:
    depth, lengths = 200, 4 ** np.arange(4, setup.pick(9, 7))
    model, layer = SoftmaxTDTransformer(CHAINS.features, depth), torch.arange(depth + 1)

    def measure(rng: np.random.Generator) -> dict[str, Any]:
        tasks, margin = diagonal_tasks(setup.pick(128, 32), rng)
        path = tasks.paths(int(lengths[-1]), rng)
        exact, *sampled = (
            worst_error(model(context, tasks.features, every_layer=True), tasks)
            for context in (endless(tasks), *(merged(tasks, path[:, : n + 1]) for n in lengths))
        )
        bound = (1 - margin) ** layer[:, None] * exact[0]
        return {
            "tasks": len(tasks),
            "error": exact.mean(dim=1),
            "bound": bound.mean(dim=1),
            "share_of_bound": (exact / bound)[1:].max(),
            "sampled_error": torch.stack(sampled).mean(dim=2),
        }

    found = setup.each_seed(measure)
    floor = found["sampled_error"][..., -1]
    figure, (by_depth, by_length) = panels(2)
    band(by_depth, layer, found["bound"], "(1 − C)^L bound", color="0.4", linestyle="--")
    band(by_depth, layer, found["error"], "n = ∞")
    for i in range(0, len(lengths), 2):
        band(by_depth, layer, found["sampled_error"][:, i], f"n = {lengths[i]:,}")
    by_depth.set(xlabel="layers", ylabel="largest value error", yscale="log")
    band(by_length, lengths, floor, f"{depth} layers")
    reference = np.median(floor[:, 0]) * np.sqrt(lengths[0] / lengths)
    band(by_length, lengths, [reference], "slope −1/2", color="0.4", linestyle="--", marker="")
    by_length.set(xlabel="context length n", xscale="log", yscale="log")
    claims = [
        Claim(
            "The error falls geometrically with depth",
            "R² of log error against L",
            line_fit(layer, np.log(found["error"]))[1],
            at_least=0.99,
        ),
        Claim(
            "It stays inside the (1 − C)^L bound",
            "largest error ÷ bound, any task and layer",
            found["share_of_bound"],
            at_most=1,
            every_seed=True,
        ),
        Claim(
            "The floor falls as n^−½",
            "slope of log error against log n",
            line_fit(np.log(lengths), np.log(floor))[0],
            at_least=-0.6,
            at_most=-0.4,
        ),
    ]
    return Findings(claims, {"lengths": lengths} | found, figure)
