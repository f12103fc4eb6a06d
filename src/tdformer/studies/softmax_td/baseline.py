"""A standard transformer, pretrained by the same TD loss, beside the constructions."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdformer.models import LinearTDTransformer, SoftmaxTDTransformer, StandardTransformer
from tdformer.pretraining import Recipe
from tdformer.report.figures import band, panels
from tdformer.studies.claims import Claim
from tdformer.studies.experiments import Findings, Setup, stacked
from tdformer.tasks import BoyanChains
from tdformer.td import Transitions, msve

_CHAINS = BoyanChains(states=10, features=8)
_LAYERS, _CONSTRUCTED_LAYERS = 3, 30
_RECIPE = Recipe(steps=2000, tasks=16, held_out=10, half_life=1000)
_LENGTHS = [5, 10, 30, 100, 300]


def baseline(setup: Setup) -> Findings:
    d, recipe = _CHAINS.features, replace(_RECIPE, steps=setup.pick(_RECIPE.steps, 100))
    starts = {
        "standard, pretrained": StandardTransformer(d, _LAYERS),
        "softmax, pretrained": SoftmaxTDTransformer(d, _LAYERS, dtype=torch.float32),
    }
    rates = dict(zip(starts, (3e-3, 2e-2), strict=True))
    trained = {
        name: setup.pretrained(start, _CHAINS, replace(recipe, learning_rate=rates[name])).models
        for name, start in starts.items()
    }
    fixed = {
        "softmax, constructed": SoftmaxTDTransformer(d, _CONSTRUCTED_LAYERS),
        "linear, constructed": LinearTDTransformer(d, _CONSTRUCTED_LAYERS, step_size=0.5),
        "mean reward": _mean_reward,
    }
    found = stacked(
        [_errors({k: x[seed] for k, x in trained.items()} | fixed, seed) for seed in setup.seeds]
    )
    figure, (panel,) = panels(1, height=3.6)
    for name, errors in found.items():
        band(panel, _LENGTHS, errors, name)
    panel.set(xlabel="context length n", ylabel="value error", xscale="log", yscale="log")
    standard, own = found["standard, pretrained"], _LENGTHS.index(recipe.context)
    claims = [
        Claim(
            f"A standard transformer beats {rival}, at n = {_LENGTHS[at]}",
            "its value error ÷ that one's",
            standard[:, at] / found[name][:, at],
            at_most=1,
        )
        for rival, name, at in (
            ("the mean reward", "mean reward", own),
            ("the pretrained softmax model", "softmax, pretrained", own),
            ("the softmax construction", "softmax, constructed", own),
            ("the softmax construction", "softmax, constructed", -1),
        )
    ]
    settings = {"recipe": asdict(recipe), "learning_rates": rates, "lengths": _LENGTHS}
    return Findings(claims, settings | found, figure)


def _mean_reward(context: Transitions, queries: Tensor) -> Tensor:
    """What is left of TD for a model that ignores the states."""
    return context.rewards.mean(dim=-1, keepdim=True) / (1 - _CHAINS.gamma)


@torch.no_grad()
def _errors(models: dict[str, Any], seed: int) -> dict[str, list[Tensor]]:
    """Of the median task, since a few short contexts make linear TD diverge."""
    rng = np.random.default_rng([seed, 2**32])
    tasks = _CHAINS.draw(128, rng)
    context, states = tasks.sample(_LENGTHS[-1], rng).to(torch.float32), tasks.features.float()
    return {
        name: [
            msve(model(context[:, :n], states), tasks.values, tasks.stationary).median()
            for n in _LENGTHS
        ]
        for name, model in models.items()
    }
