"""Whether the construction is where multi-task TD comes to rest."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdformer.models import SoftmaxTDTransformer
from tdformer.report.figures import band, panels
from tdformer.studies.claims import Claim
from tdformer.studies.experiments import Findings, Setup
from tdformer.studies.softmax_td.contexts import CHAINS, edge_tasks, endless, merged
from tdformer.tasks import MRPs
from tdformer.td import Transitions, neu

_NOISE, _SHALLOW = 0.1, 64
_MINIMISES = "The construction minimises the norm of the expected update (NEU), as n and L grow"


def expected_update(setup: Setup) -> Findings:
    lengths, depths = 4 ** np.arange(3, setup.pick(9, 7)), [1, 2, 4, 8, 16, 32, 64, 128, 256]

    def measure(rng: np.random.Generator) -> dict[str, Any]:
        tasks, _ = edge_tasks(setup.pick(64, 16), rng)
        path, found = tasks.paths(int(lengths[-1]), rng), {}
        contexts = [merged(tasks, path[:, : n + 1]) for n in lengths]
        for name, model in _models(int(rng.integers(2**31))).items():
            found[f"{name}_by_length"] = [_neu(model, depths[-1], c, tasks) for c in contexts]
            found[f"{name}_by_depth"] = [_neu(model, d, endless(tasks), tasks) for d in depths]
        return found

    found = setup.each_seed(measure)
    figure, (by_length, by_depth) = panels(2)
    for name in _models(0):
        band(by_length, lengths, found[f"{name}_by_length"], name)
        band(by_depth, depths, found[f"{name}_by_depth"])
    limits = {"xscale": "log", "yscale": "log", "ylim": (1e-9, 1e4)}
    by_length.set(xlabel=f"context length n, at {depths[-1]} layers", ylabel="NEU", **limits)
    by_depth.set(xlabel="layers, at n = ∞", **limits)

    best = found["constructed_by_length"][:, -1]
    claims = [
        Claim(
            f"The construction's NEU falls with {symbol}",
            f"NEU at the largest {symbol} ÷ at the smallest",
            found[f"constructed_by_{axis}"][:, -1] / found[f"constructed_by_{axis}"][:, 0],
            at_most=0.1,
            tests=_MINIMISES,
        )
        for symbol, axis in (("n", "length"), ("L", "depth"))
    ]
    claims += [
        Claim(
            f"{name.capitalize()} weights have a larger NEU",
            "their NEU ÷ the construction's",
            np.nan_to_num(found[f"{name}_by_length"][:, -1], nan=np.inf, posinf=np.inf) / best,
            at_least=10,
            tests=_MINIMISES,
        )
        for name in ("perturbed", "random")
    ]
    # A sets whether and how fast the layers converge, and not where to.
    at = depths.index(_SHALLOW)
    claims += [
        Claim(
            f"With the right V, a {name} has a larger NEU at {_SHALLOW} layers",
            "its NEU ÷ the construction's, at n = ∞",
            found[f"{name}_by_depth"][:, at] / found["constructed_by_depth"][:, at],
            at_least=2,
        )
        for name in ("perturbed A", "random A")
    ]
    return Findings(claims, {"lengths": lengths, "depths": depths} | found, figure)


@torch.no_grad()
def _models(seed: int) -> dict[str, SoftmaxTDTransformer]:
    constructed, perturbed, random = (SoftmaxTDTransformer(CHAINS.features, 1) for _ in range(3))
    perturbed.randomise(_NOISE, seed)
    for noise, weight in zip(perturbed.parameters(), constructed.parameters(), strict=True):
        noise.add_(weight)
    models = {"constructed": constructed, "perturbed": perturbed, "random": random}
    random.randomise(_NOISE, seed + 1)
    for name in ("perturbed", "random"):
        models[f"{name} A"] = SoftmaxTDTransformer(CHAINS.features, 1)
        models[f"{name} A"].A.copy_(models[name].A)
    return models


def _neu(model: SoftmaxTDTransformer, depth: int, context: Transitions, tasks: MRPs) -> Tensor:
    """With the expectation over the query and its successor taken exactly."""
    model.layers = depth
    values = model(context, tasks.features)
    targets = tasks.rewards + tasks.gamma * (tasks.moves @ values[..., None])[..., 0]
    return neu(values, targets, model.parameters(), tasks.stationary)
