"""Whether multi-task TD finds the construction from a random start."""

from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from tdformer.models import SoftmaxTDTransformer, TDTransformer
from tdformer.pretraining import Recipe
from tdformer.report.figures import band, heat_map, panels
from tdformer.studies.claims import Claim
from tdformer.studies.experiments import Arrays, Findings, Setup, cosine, stacked
from tdformer.tasks import BoyanChains

_CHAINS = BoyanChains(states=10, features=8)
_D, _LAYERS = _CHAINS.features, 3


def emergence(setup: Setup) -> Findings:
    recipe = Recipe(
        steps=setup.pick(2500, 400), tasks=setup.pick(64, 32), learning_rate=1e-2, report_every=50
    )
    runs = {"masked": _train(setup, recipe, True), "unmasked": _train(setup, recipe, False)}
    claims = [claim for name, run in runs.items() for claim in _claims(name, run)]
    return Findings(claims, {"recipe": asdict(recipe)} | runs, _figure(runs))


def _train(setup: Setup, recipe: Recipe, masked: bool) -> Arrays:
    """Curves are (seeds, reports), and start before the first step."""
    rng = np.random.default_rng(2**32)
    tasks = _CHAINS.draw(256, rng)
    path = tasks.paths(recipe.context, rng)
    context = tasks.along(path)
    same_state = torch.arange(_CHAINS.states)[:, None] == path[:, None, :-1]

    @torch.no_grad()
    def measure(model: TDTransformer) -> dict[str, float]:
        assert isinstance(model, SoftmaxTDTransformer)
        own = (model.attention(context, tasks.features) * same_state).sum(dim=-1)
        visited = same_state.any(dim=-1)
        weights = dict(
            zip(("reward", "target", "value"), model.V[0, 0, -1, -3:].tolist(), strict=True)
        )
        return weights | {
            "cosine": cosine(model.A[0], SoftmaxTDTransformer(_D, 1).A),
            "same_state": float(own[visited].mean()),
            "least_same_state": float(own.where(visited, 1).amin(dim=1).median()),
        }

    model = SoftmaxTDTransformer(_D, _LAYERS, masked=masked, dtype=torch.float32)
    run = setup.pretrained(model, _CHAINS, recipe, measure)
    starts = stacked([measure(model.randomise(recipe.start_scale or 0, s)) for s in setup.seeds])
    curves = {name: np.c_[start, run.metrics[name].T] for name, start in starts.items()}
    final: list[Any] = [dict(trained.named_parameters()) for trained in run.models.values()]
    return curves | stacked(final) | {"step": np.r_[0, run.metrics["step"][:, 0]]}


def _claims(name: str, run: Arrays) -> list[Claim]:
    signed = np.stack([run["reward"], run["target"], -run["value"]])[..., -1]
    return [
        Claim(
            f"The value weights take signs (+, +, −), {name}",
            "the least of the three, signed so",
            signed.min(axis=0),
            at_least=0.1,
        ),
        Claim(
            f"A nears a multiple of I, {name}",
            "cosine to diag(I, 0)",
            run["cosine"][:, -1],
            at_least=0.9,
        ),
        Claim(
            f"Attention grows more diagonal, {name}",
            "rise in same-state attention",
            run["same_state"][:, -1] - run["same_state"][:, 0],
            at_least=0.15,
        ),
        Claim(
            f"It grows diagonal enough for the condition, {name}",
            "a task's least same-state attention",
            run["least_same_state"][:, -1],
            at_least=(1 + _CHAINS.gamma) / 2,
        ),
    ]


def _figure(runs: dict[str, Arrays]) -> Figure:
    figure, axes = panels(4, rows=2)
    blocks = {"s": _D, "r": 1, "t": 1, "v": 1}
    for row, (name, run) in enumerate(runs.items()):
        weights, attention, scores, values = axes[4 * row : 4 * row + 4]
        for slot in ("reward", "target", "value"):
            band(weights, run["step"], run[slot], slot)
        weights.set(xlabel="step", ylabel=f"value weights, {name}")
        band(attention, run["step"], run["cosine"], "cosine of A to I")
        band(attention, run["step"], run["same_state"], "same-state attention")
        attention.set(xlabel="step")
        heat_map(scores, run["A"][0, 0], "A, first seed", blocks)
        heat_map(values, run["V"][0, 0, 0], "V, first seed", blocks)
    return figure
