"""Whether pretraining makes the sink optimistic, under each objective."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from tdformer.models import QLearningTransformer
from tdformer.pretraining import Recipe, play, pretrain
from tdformer.pretraining.recipe import OBJECTIVES
from tdformer.report.figures import band, panels
from tdformer.studies.claims import Claim
from tdformer.studies.control.keeping import kept
from tdformer.studies.experiments import Arrays, Findings, Setup
from tdformer.tasks import Bandits

_BANDITS = Bandits()
_MEAN_ARM = 0.5
_SINK_VALUES = (0.5, 0.75, 1.0, 1.5, 2.0, 3.0, 5.0)
_RECIPE = Recipe(steps=800, context=50, tasks=32, learning_rate=0.1, half_life=300, report_every=25)


def learned_sink(setup: Setup) -> Findings:
    """One layer starts at random. Its values are then followed greedily, and its logits sampled."""
    recipe = replace(_RECIPE, steps=setup.pick(_RECIPE.steps, 25))
    runs = {x: kept(setup, _trained, replace(recipe, objective=x)) for x in OBJECTIVES}
    by_hand = kept(setup, _set_by_hand, _SINK_VALUES)
    thompson = by_hand["thompson"]
    claims = []
    for objective, run in runs.items():
        claims += [
            Claim(
                f"The sink becomes optimistic, by {objective}",
                f"its value, where the mean arm pays {_MEAN_ARM:g}",
                run["sink_value"][:, -1],
                at_least=_MEAN_ARM + 0.2,
            ),
            Claim(
                f"It then explores as well as Thompson sampling, by {objective}",
                "its regret ÷ that one's",
                run["regret"].sum(axis=1) / thompson.sum(axis=1),
                at_most=1,
            ),
        ]
    settings = {"recipe": asdict(recipe), "sink_values": _SINK_VALUES}
    return Findings(claims, settings | runs | {"by hand": by_hand}, _figure(runs, by_hand))


def _trained(setup: Setup, recipe: Recipe, seed: int) -> dict[str, Any]:
    start = QLearningTransformer(1, 1, actions=_BANDITS.arms, sink_value=0, dtype=torch.float32)
    run = pretrain(start, _BANDITS, recipe, seeds=[seed], measure=_sink_of, device=setup.device)
    temperature = 0 if recipe.objective == "td" else 1
    curves = {name: curve[:, 0] for name, curve in run.metrics.items()}
    return curves | {"regret": _regret(setup, run.models[seed], seed, temperature)}


def _set_by_hand(setup: Setup, values: tuple[float, ...], seed: int) -> dict[str, Any]:
    """Return the construction's regret for each value of its sink, and Thompson sampling's."""
    models = [QLearningTransformer(1, 1, actions=_BANDITS.arms, sink_value=x) for x in values]
    return {
        "regret": [_regret(setup, model, seed).sum() for model in models],
        "thompson": _regret(setup, "teacher", seed),
    }


def _regret(setup: Setup, model: Any, seed: int, temperature: float = 0) -> Tensor:
    """Return the mean regret of each pull."""
    played = play(model, _BANDITS, setup.pick(500, 30), temperature=temperature, seed=seed)
    return played.regret.mean(dim=0)


@torch.no_grad()
def _sink_of(model: QLearningTransformer) -> dict[str, float]:
    return {"sink_value": float(model.sink_value), "sink_count": float(model.sink_score.exp())}


def _figure(runs: dict[str, Arrays], by_hand: Arrays) -> Figure:
    figure, (values, counts, regret, sweep) = panels(4)
    thompson = by_hand["thompson"].cumsum(axis=1)
    pulls = np.arange(thompson.shape[1]) + 1
    for objective, run in runs.items():
        band(values, run["step"][0], run["sink_value"], objective)
        band(counts, run["step"][0], run["sink_count"])
        band(regret, pulls, run["regret"].cumsum(axis=1), objective)
    band(regret, pulls, thompson, "Thompson sampling", color="0.4")
    band(sweep, _SINK_VALUES, by_hand["regret"], "set by hand, with c = 1", color="C3")
    ends = [_SINK_VALUES[0], _SINK_VALUES[-1]]
    band(sweep, ends, thompson[:, [-1, -1]], color="0.4", marker="")
    sweep.set(xlabel="the sink's value", ylabel="regret of all pulls", ylim=(0, None))
    values.axhline(_MEAN_ARM, color="0.6", linestyle="--", linewidth=1)
    values.set(xlabel="step", ylabel="the sink's value")
    counts.set(xlabel="step", ylabel="its count c", yscale="log")
    regret.set(xlabel="pulls", ylabel="regret so far")
    return figure
