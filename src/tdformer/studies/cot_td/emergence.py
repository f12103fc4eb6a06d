"""Whether lowering the EUN finds the construction from a random start."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from tdformer.models import ChainOfThoughtTDTransformer, TDTransformer
from tdformer.pretraining import Recipe
from tdformer.report.figures import band, heat_map, panels
from tdformer.studies.claims import Claim
from tdformer.studies.experiments import Arrays, Findings, Setup, cosine, stacked
from tdformer.tasks import BoyanChains

_CHAINS = BoyanChains(states=10, features=4)
_D, _STEPS = _CHAINS.features, 8
_CONTEXT_ROWS = 2 * _D + 1
_DECAY = 1e-3
_EMERGES = "From a random start, pretraining finds block-sparse P and Q"


def emergence(setup: Setup) -> Findings:
    recipe = Recipe(
        steps=setup.pick(2500, 800), tasks=setup.pick(64, 32), clip=0.1, report_every=50
    )
    runs = {
        "dense": _train(setup, recipe, False),
        "weight decay": _train(setup, replace(recipe, weight_decay=_DECAY), False),
        "masked": _train(setup, recipe, True),
    }
    bearing: dict[str, dict[str, Any]] = {
        "dense": {"tests": _EMERGES},
        "weight decay": {"tests": _EMERGES, "change": f"a weight decay of {_DECAY:g}"},
        "masked": {},
    }
    claims = []
    for name, run in runs.items():
        claims += [
            Claim(
                f"{weight} nears the construction, {name}",
                "size of the cosine",
                run[f"{weight}_cosine"][:, -1],
                at_least=0.8,
                **bearing[name],
            )
            for weight in "PQ"
        ]
        claims.append(
            Claim(
                f"The blocks that read the context come out clean, {name}",
                "the same within those blocks, lesser of P and Q",
                run["context_cosine"][:, -1],
                at_least=0.95,
            )
        )
    return Findings(claims, {"recipe": asdict(recipe)} | runs, _figure(runs))


def _likeness(model: TDTransformer) -> dict[str, float]:
    """In size, since (cP, Q/c) is the same model."""
    assert isinstance(model, ChainOfThoughtTDTransformer)
    built, rows = ChainOfThoughtTDTransformer(_D, 1), _CONTEXT_ROWS
    return {
        "P_cosine": abs(cosine(model.P, built.P)),
        "Q_cosine": abs(cosine(model.Q, built.Q)),
        "context_cosine": min(
            abs(cosine(model.P[0, -_D:, :rows], built.P[0, -_D:, :rows])),
            abs(cosine(model.Q[0, :rows, rows:], built.Q[0, :rows, rows:])),
        ),
    }


def _train(setup: Setup, recipe: Recipe, masked: bool) -> Arrays:
    model = ChainOfThoughtTDTransformer(_D, _STEPS, masked=masked, dtype=torch.float32)
    run = setup.pretrained(model, _CHAINS, recipe, _likeness)
    final: list[Any] = [dict(trained.named_parameters()) for trained in run.models.values()]
    return {name: curves.T.numpy() for name, curves in run.metrics.items()} | stacked(final)


def _figure(runs: dict[str, Arrays]) -> Figure:
    figure, axes = panels(5, rows=2)
    blocks, built = (
        {"s": _D, "γs'": _D, "r": 1, "1": 1, "w": _D},
        ChainOfThoughtTDTransformer(_D, 1),
    )
    for row, weight in enumerate("PQ"):
        target = getattr(built, weight).detach().numpy()[0]
        heat_map(axes[5 * row], target, f"{weight}, constructed", blocks)
        for column, (name, run) in enumerate(runs.items(), start=1):
            learned = run[weight][0, 0] * np.sign(np.sum(run[weight][0, 0] * target))
            heat_map(axes[5 * row + column], learned, f"{weight}, {name}, first seed", blocks)
            band(axes[5 * row + 4], run["step"][0], run[f"{weight}_cosine"], name)
        axes[5 * row + 4].set(xlabel="step", ylabel=f"cosine of {weight} to the construction")
    return figure
