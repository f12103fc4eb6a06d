"""What the constructed weights compute where the diagonality condition holds."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from tdformer.models import SoftmaxTDTransformer
from tdformer.report.figures import band, panels
from tdformer.studies.claims import Claim, line_fit
from tdformer.studies.experiments import Findings, Setup
from tdformer.studies.softmax_td.contexts import (
    CHAINS,
    diagonal_tasks,
    edge_tasks,
    endless,
    merged,
    worst_error,
)
from tdformer.tasks import BoyanChains, MRPs
from tdformer.td import DotProductScore, LinearKernel, Transitions, batch_td, kernel_td, softmax_td

_DEPTH = 200
_CASE_DEPTH = 30
_CONVERGES = "Under the diagonality condition the error falls geometrically, to a floor of n^−½"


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
        tests="Each layer, with two heads or with one and a shift, is a step of softmax TD",
    )
    return Findings([claim], found)


@torch.no_grad()
def special_cases(setup: Setup) -> Findings:
    """Tabular TD is the limit of sharp scores. Linear TD needs weights that no softmax gives."""

    def measure(rng: np.random.Generator) -> dict[str, Any]:
        tasks = BoyanChains(features=4).draw(16, rng)
        states = tasks.rewards.shape[1]
        path = tasks.paths(300, rng)
        # A softmax has no answer of its own for a state that the context lacks.
        is_visited = one_hot(path[:, :-1], states).any(dim=1).all(dim=1)

        table = torch.eye(states, dtype=torch.float64)
        context = tasks.along(path)
        indexed = Transitions.from_path(table[path], context.rewards, tasks.gamma)
        sharp = SoftmaxTDTransformer(states, _CASE_DEPTH, score=DotProductScore(60))
        tabular = sharp(indexed, table) - _tabular_td(path, context.rewards, tasks)

        weights = batch_td(context, _CASE_DEPTH, step_size=0.5)[-1]
        linear = (tasks.features @ weights[..., None])[..., 0]
        weighted = kernel_td(
            context, tasks.features, _CASE_DEPTH, kernel=LinearKernel(), step_size=0.5
        )
        return {
            "tasks": is_visited.sum(),
            "tabular": tabular[is_visited].abs().max(),
            "linear": (weighted[-1] - linear).abs().max(),
        }

    found = setup.each_seed(measure)
    cases = {
        "tabular": "With one-hot states and sharp scores, the layers are tabular TD",
        "linear": "With the weights ⟨s_i, s⟩ / n in place of the softmax, the update is linear TD",
    }
    claims = [
        Claim(
            claim,
            f"largest difference after {_CASE_DEPTH} steps",
            found[name],
            at_most=1e-10,
            every_seed=True,
            tests="Tabular and linear TD are special cases of the weighted update",
        )
        for name, claim in cases.items()
    ]
    return Findings(claims, found)


def _tabular_td(path: Tensor, rewards: Tensor, tasks: MRPs) -> Tensor:
    """Move each state's value by the mean TD error of its visits, again and again."""
    here, there = path[:, :-1], path[:, 1:]
    values = torch.zeros_like(tasks.rewards)
    for _ in range(_CASE_DEPTH):
        errors = rewards + tasks.gamma * values.gather(1, there) - values.gather(1, here)
        values += torch.zeros_like(values).scatter_reduce(
            1, here, errors, "mean", include_self=False
        )
    return values


@torch.no_grad()
def convergence(setup: Setup) -> Findings:
    """With attention that is all but a table, and with attention at the condition's edge."""
    lengths, layer = 4 ** np.arange(4, setup.pick(9, 7)), np.arange(_DEPTH + 1)
    draws = {"sharp": diagonal_tasks, "at the edge": edge_tasks}
    runs = {
        name: setup.each_seed(partial(_errors, partial(draw, setup.pick(128, 32)), lengths))
        for name, draw in draws.items()
    }
    figure, (*by_depth, by_length) = panels(3)
    claims = []
    for panel, (name, run) in zip(by_depth, runs.items(), strict=True):
        band(panel, layer, run["bound"], "(1 − C)^L bound", color="0.4", linestyle="--")
        band(panel, layer, run["error"], "n = ∞")
        for i in range(0, len(lengths), 2):
            band(panel, layer, run["sampled_error"][:, i], f"n = {lengths[i]:,}")
        panel.set(title=name, xlabel="layers", ylabel="largest value error", yscale="log")
        band(by_length, lengths, floor := run["sampled_error"][..., -1], name)
        claims += [
            Claim(
                f"The error falls geometrically with depth, {name}",
                "R² of log error against L",
                line_fit(layer, np.log(run["error"]))[1],
                at_least=0.99,
                tests=_CONVERGES,
            ),
            Claim(
                f"It stays inside the (1 − C)^L bound, {name}",
                "largest error ÷ bound, any task and layer",
                run["share_of_bound"],
                at_most=1,
                every_seed=True,
                tests=_CONVERGES,
            ),
            Claim(
                f"The floor falls as n^−½, {name}",
                "slope of log error against log n",
                line_fit(np.log(lengths), np.log(floor))[0],
                at_least=-0.6,
                at_most=-0.4,
                tests=_CONVERGES,
            ),
        ]
    by_length.set(xlabel=f"context length n, at {_DEPTH} layers", xscale="log", yscale="log")
    return Findings(claims, {"lengths": lengths} | runs, figure)


def _errors(
    draw: Callable[[np.random.Generator], tuple[MRPs, Tensor]],
    lengths: np.ndarray,
    rng: np.random.Generator,
) -> dict[str, Any]:
    model, (tasks, margin) = SoftmaxTDTransformer(CHAINS.features, _DEPTH), draw(rng)
    path = tasks.paths(int(lengths[-1]), rng)
    exact, *sampled = (
        worst_error(model(context, tasks.features, every_layer=True), tasks)
        for context in (endless(tasks), *(merged(tasks, path[:, : n + 1]) for n in lengths))
    )
    bound = (1 - margin) ** torch.arange(_DEPTH + 1)[:, None] * exact[0]
    return {
        "tasks": len(tasks),
        "least_self_attention": margin.median() + (1 + tasks.gamma) / 2,
        "error": exact.mean(dim=1),
        "bound": bound.mean(dim=1),
        "share_of_bound": (exact / bound)[1:].max(),
        "sampled_error": torch.stack(sampled).mean(dim=2),
    }
