"""What the constructed weights compute, and when they converge."""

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
    margins,
    merged,
    worst_error,
)
from tdformer.tasks import BoyanChains
from tdformer.td import DotProductScore, softmax_backup, softmax_td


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


@torch.no_grad()
def broken_condition(setup: Setup) -> Findings:
    """On U(−1, 1) features, at the paper's score scale of 1 and around it."""
    depth, scales = setup.pick(1000, 300), [0.125, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0]

    def measure(rng: np.random.Generator) -> dict[str, Any]:
        tasks = BoyanChains(features=8).draw(setup.pick(200, 50), rng)
        contexts = {"endless": endless(tasks), "short": merged(tasks, tasks.paths(30, rng))}
        found: dict[str, Any] = {"meets": [(margins(tasks, s) > 0).double().mean() for s in scales]}
        limit = 2 * tasks.rewards.abs().amax(dim=1) / (1 - tasks.gamma)
        for label, run in (("td", softmax_td), ("backup", softmax_backup)):
            for length, context in contexts.items():
                outputs = (
                    run(context, tasks.features, depth, score=DotProductScore(s)) for s in scales
                )
                errors = torch.stack([worst_error(values[-1], tasks) for values in outputs])
                found[f"{label}_{length}_diverged"] = 1 - (errors <= limit).double().mean(dim=1)
                found[f"{label}_{length}_error"] = errors.nan_to_num(torch.inf).median(dim=1).values
        return found

    found, usual = setup.each_seed(measure), scales.index(1.0)
    figure, (shares, errors) = panels(2)
    band(shares, scales, found["meets"], "meet the condition")
    band(shares, scales, found["td_endless_diverged"], "TD diverges, n = ∞")
    band(shares, scales, found["td_short_diverged"], "TD diverges, n = 30")
    shares.set(xlabel="score scale", ylabel="share of tasks", xscale="log")
    band(errors, scales, found["td_endless_error"], "softmax TD")
    band(errors, scales, found["backup_endless_error"], "softmax backup")
    errors.set(xlabel="score scale", ylabel="median error at n = ∞", xscale="log", yscale="log")
    claims = [
        Claim(
            "U(−1, 1) features break the condition",
            "share of tasks that meet it",
            found["meets"][:, usual],
            at_most=0.01,
        ),
        Claim(
            "Without it softmax TD can diverge",
            "share of tasks, n = 30",
            found["td_short_diverged"][:, usual],
            at_least=0.01,
        ),
        Claim(
            "The softmax backup never diverges",
            "share of tasks, at the worst scale",
            np.maximum(found["backup_endless_diverged"], found["backup_short_diverged"]).max(
                axis=1
            ),
            at_most=0,
            every_seed=True,
        ),
    ]
    return Findings(claims, {"scales": scales, "depth": depth} | found, figure)
