"""A standard transformer, pretrained by the same TD loss, beside the constructions."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from tdformer.models import LinearTDTransformer, SoftmaxTDTransformer
from tdformer.models.base import linear_tokens
from tdformer.pretraining import Recipe
from tdformer.report.figures import band, panels
from tdformer.studies.claims import Claim
from tdformer.studies.experiments import Findings, Setup, stacked
from tdformer.tasks import BoyanChains
from tdformer.td import Transitions, msve

_CHAINS = BoyanChains(states=10, features=8)
_WIDTH, _HEADS, _LAYERS, _CONSTRUCTED_LAYERS = 32, 4, 3, 30
_RECIPE = Recipe(steps=2000, tasks=16, held_out=10, half_life=1000)
_LENGTHS = [5, 10, 30, 100, 300]


class _Block(nn.Module):
    """Pre-norm attention and an MLP. Only the first n tokens are sources."""

    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(_WIDTH)
        self.attention = nn.MultiheadAttention(_WIDTH, _HEADS, batch_first=True)
        hidden = nn.Linear(_WIDTH, 2 * _WIDTH), nn.GELU(), nn.Linear(2 * _WIDTH, _WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(_WIDTH), *hidden)

    def forward(self, tokens: Tensor, n: int) -> Tensor:
        sources = (normed := self.norm(tokens))[:, :n]
        tokens = tokens + self.attention(normed, sources, sources, need_weights=False)[0]
        changed: Tensor = tokens + self.mlp(tokens)
        return changed


class StandardTransformer(nn.Module):
    """On the linear construction's prompt, with a flag for the queries and no positions."""

    def __init__(self, state_dim: int) -> None:
        super().__init__()
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            self.embed = nn.Linear(2 * state_dim + 2, _WIDTH)
            self.blocks = nn.ModuleList(_Block() for _ in range(_LAYERS))
            self.read = nn.Linear(_WIDTH, 1)

    def forward(self, context: Transitions, queries: Tensor) -> Tensor:
        sources, n = pad(linear_tokens(context), (0, 1), value=1), context.rewards.shape[-1]
        asked = pad(queries, (0, sources.shape[-1] - queries.shape[-1]))
        tokens = self.embed(torch.cat([sources, asked], dim=1))
        for block in self.blocks:
            tokens = block(tokens, n)
        values: Tensor = self.read(tokens[:, n:])[..., 0]
        return values


def baseline(setup: Setup) -> Findings:
    d, recipe = _CHAINS.features, replace(_RECIPE, steps=setup.pick(_RECIPE.steps, 100))
    starts = {
        "standard, pretrained": StandardTransformer(d),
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
