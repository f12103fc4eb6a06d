"""Whether multi-task TD finds the construction from a random start, and whether that converges."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from tdformer.models import SoftmaxTDTransformer, TDTransformer
from tdformer.pretraining import Recipe
from tdformer.report.figures import band, heat_map, panels
from tdformer.studies.claims import Claim
from tdformer.studies.experiments import Arrays, Findings, Setup, cosine, stacked
from tdformer.studies.softmax_td.contexts import CHAINS, margins
from tdformer.tasks import BoyanChains, MRPs
from tdformer.td import msve

_USUAL = BoyanChains(states=10, features=8)
_DEPTHS = [1, 2, 3, 6, 12, 30, 60, 120, 300]
_EMERGES = (
    "Pretraining gives value weights (+, +, −), A near a multiple of I, and sharper attention"
)
_MEETS = "The pretrained attention meets the diagonality condition"
_AS_IN_THE_PAPER = "3 layers"


@dataclass(frozen=True, kw_only=True)
class _SharpChains(BoyanChains):
    """These chains have stretched features, which multiply every score by `score_scale`."""

    score_scale: float

    def draw(self, count: int, rng: np.random.Generator) -> MRPs:
        tasks = super().draw(count, rng)
        features = self.score_scale**0.5 * tasks.features
        return MRPs(features, tasks.rewards, tasks.moves, tasks.start, tasks.gamma)


@dataclass(frozen=True)
class _Setting:
    """A setting is one way to pretrain. `change` marks those offered to meet the condition."""

    layers: int = 3
    masked: bool = True
    chains: BoyanChains = _USUAL
    recipe: Recipe = Recipe(steps=1500, tasks=32, learning_rate=1e-2)  # noqa: RUF009
    change: str | None = None


_BRIEF = Recipe(steps=600, tasks=8, held_out=32, learning_rate=2e-2, half_life=300)
# From a larger start, sharp scores can lock into attending to unlike states.
_GENTLE = replace(_BRIEF, learning_rate=1e-2, start_scale=3e-3)
_SHARP = _SharpChains(features=32, unit_features=True, score_scale=128)
_WIDER_AND_SHARPER = "more features than states, of equal length, and much sharper scores"
_SETTINGS = {
    _AS_IN_THE_PAPER: _Setting(),
    "no masks": _Setting(masked=False),
    "120 layers": _Setting(120, recipe=_BRIEF),
    # The condition's bar is lower here, and a long context leaves little noise to smooth.
    "γ = 0.5": _Setting(
        6, chains=replace(CHAINS, gamma=0.5), recipe=replace(_BRIEF, context=200, learning_rate=0.1)
    ),
    "wide": _Setting(chains=replace(_SHARP, score_scale=1), recipe=_GENTLE),
    "sharp": _Setting(chains=replace(_SHARP, features=8), recipe=_GENTLE),
    "wide and sharp": _Setting(chains=_SHARP, recipe=_GENTLE, change=_WIDER_AND_SHARPER),
    "wide, sharp and deep": _Setting(120, chains=_SHARP, recipe=_GENTLE, change=_WIDER_AND_SHARPER),
}


def emergence(setup: Setup) -> Findings:
    runs = {name: _train(setup, setting) for name, setting in _SETTINGS.items()}
    claims = [x for name in (_AS_IN_THE_PAPER, "no masks") for x in _likeness(name, runs[name])]
    claims += [claim for name, run in runs.items() for claim in _convergence(name, run)]
    settings = {name: asdict(setting) for name, setting in _SETTINGS.items()}
    return Findings(claims, {"settings": settings, "depths": _DEPTHS} | runs, _figure(runs))


def _train(setup: Setup, setting: _Setting) -> Arrays:
    """Curves are (seeds, reports), and start before the first step."""
    chains, recipe, rng = setting.chains, setting.recipe, np.random.default_rng(2**32)
    few = recipe.steps // 8 if setting.layers < 10 else 15
    recipe = replace(recipe, steps=setup.pick(recipe.steps, few))
    tasks = chains.draw(setup.pick(256, 32), rng)
    path = tasks.paths(recipe.context, rng)
    context = tasks.along(path)
    same_state = torch.arange(chains.states)[:, None] == path[:, None, :-1]

    @torch.no_grad()
    def measure(model: TDTransformer) -> dict[str, float]:
        assert isinstance(model, SoftmaxTDTransformer)
        own = (model.attention(context, tasks.features) * same_state).sum(dim=-1)
        reward, target, value = model.V[0, 0, -1, -3:].tolist()
        return {
            "reward": reward,
            "target": target,
            "value": value,
            "cosine": cosine(model.A[0], SoftmaxTDTransformer(chains.features, 1).A),
            "same_state": float(own[same_state.any(dim=-1)].mean()),
        }

    @torch.no_grad()
    def outcome(model: SoftmaxTDTransformer) -> dict[str, Any]:
        model.layers = _DEPTHS[-1]
        values = model.double()(context, tasks.features, every_layer=True)[_DEPTHS]
        errors = msve(values, tasks.values, tasks.stationary).mean(dim=1)
        found = {"error": errors.nan_to_num(torch.inf, torch.inf), "meets": _meeting(model, tasks)}
        return found | dict(model.named_parameters())

    options: dict[str, Any] = {"masked": setting.masked, "dtype": torch.float32}
    model = SoftmaxTDTransformer(chains.features, setting.layers, **options)
    run = setup.pretrained(model, chains, recipe, measure)
    starts = stacked([measure(model.randomise(recipe.start_scale or 0, s)) for s in setup.seeds])
    curves = {name: np.c_[start, run.metrics[name].T] for name, start in starts.items()}
    curves["discount"] = -chains.gamma * curves["target"] / curves["value"]
    curves["step"] = np.r_[0, run.metrics["step"][:, 0]]
    untrained = (model.randomise(recipe.start_scale or 0, s).double() for s in setup.seeds)
    curves["meets_at_start"] = np.array([_meeting(start, tasks) for start in untrained])
    return curves | stacked(list(map(outcome, run.models.values())))


def _meeting(model: SoftmaxTDTransformer, tasks: MRPs) -> float:
    """The share of tasks on which its first layer meets the diagonality condition."""
    return float((margins(tasks, model._state_scores()[0]) > 0).double().mean())


def _likeness(name: str, run: Arrays) -> list[Claim]:
    signed = np.stack([run["reward"], run["target"], -run["value"]])[..., -1]
    tests = _EMERGES if _SETTINGS[name].masked else None
    return [
        Claim(
            f"The value weights take signs (+, +, −), {name}",
            "the least of the three, signed so",
            signed.min(axis=0),
            at_least=0.1,
            tests=tests,
        ),
        Claim(
            f"A nears a multiple of I, {name}",
            "cosine to diag(I, 0)",
            run["cosine"][:, -1],
            at_least=0.9,
            tests=tests,
        ),
        Claim(
            f"Attention grows more diagonal, {name}",
            "rise in same-state attention",
            run["same_state"][:, -1] - run["same_state"][:, 0],
            at_least=0.15,
            tests=tests,
        ),
    ]


def _convergence(name: str, run: Arrays) -> list[Claim]:
    setting = _SETTINGS[name]
    trained, gamma = _DEPTHS.index(setting.layers), setting.chains.gamma
    return [
        Claim(
            f"The trained weights imply the task's discount, {name}",
            "γ × target weight ÷ −value weight",
            run["discount"][:, -1],
            at_least=round(gamma - 0.05, 2),
            at_most=round(gamma + 0.05, 2),
        ),
        Claim(
            f"They converge with depth, {name}",
            f"value error at {_DEPTHS[-1]} layers ÷ at their own depth",
            run["error"][:, -1] / run["error"][:, trained],
            at_most=1.5,
        ),
        Claim(
            f"Their attention meets the condition, {name}",
            "share of tasks",
            run["meets"],
            at_least=0.5,
            tests=_MEETS if name == _AS_IN_THE_PAPER or setting.change else None,
            change=setting.change,
        ),
    ]


def _figure(runs: dict[str, Arrays]) -> Figure:
    figure, axes = panels(4, rows=len(runs), height=2.6)
    for row, (name, run) in enumerate(runs.items()):
        weights, attention, scores, errors = axes[4 * row : 4 * row + 4]
        for slot in ("reward", "target", "value"):
            band(weights, run["step"], run[slot], None if row else slot)
        weights.set(xlabel="step", ylabel="value weights", title=name)
        for key, label in (("cosine", "cosine of A to I"), ("same_state", "same-state attention")):
            band(attention, run["step"], run[key], None if row else label)
        attention.set(xlabel="step", ylim=(-0.3, 1.05))
        blocks = {"s": _SETTINGS[name].chains.features, "r": 1, "t": 1, "v": 1}
        heat_map(scores, run["A"][0, 0], "A, first seed", blocks)
        band(errors, _DEPTHS, run["error"])
        errors.set(xlabel="layers", ylabel="value error", xscale="log", yscale="log")
        errors.set_ylim(1e-3, 1e4)
    return figure
