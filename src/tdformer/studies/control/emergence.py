"""Whether multi-task TD finds the Q-learning construction from a random start."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from tdformer.models import QLearningTransformer
from tdformer.pretraining import Recipe, closest_algorithms, pretrain
from tdformer.pretraining.playing import UNSEEN_STREAM
from tdformer.report.figures import band, heat_map, panels
from tdformer.studies.claims import Claim
from tdformer.studies.control.keeping import kept
from tdformer.studies.experiments import Arrays, Findings, Setup
from tdformer.tasks import RandomMDPs

_DEPTHS = [1, 2, 4, 8, 16, 32, 64, 128]
_SLOTS = ("reward", "target", "value")


@dataclass(frozen=True)
class _Setting:
    """All weights start near 0, except that `beta` is added to the second attention's."""

    processes: RandomMDPs
    layers: int
    recipe: Recipe
    beta: float = 0.0


_PROCESSES = RandomMDPs(states=5, actions=3, features=4)
_RECIPE = Recipe(
    steps=800, context=60, tasks=8, held_out=20, learning_rate=0.05, half_life=400, report_every=25
)
_SETTINGS = {
    "γ = 0.9": _Setting(_PROCESSES, layers=8, recipe=_RECIPE),
    "γ = 0.5": _Setting(replace(_PROCESSES, gamma=0.5), layers=8, recipe=_RECIPE),
    "γ = 0.5, from β = 3": _Setting(replace(_PROCESSES, gamma=0.5), 8, _RECIPE, beta=3.0),
}


def emergence(setup: Setup) -> Findings:
    settings = {
        name: replace(x, recipe=replace(x.recipe, steps=setup.pick(x.recipe.steps, 25)))
        for name, x in _SETTINGS.items()
    }
    runs = {name: kept(setup, _trained, setting) for name, setting in settings.items()}
    claims = [claim for name, run in runs.items() for claim in _claims(name, run)]
    described = {name: asdict(setting) for name, setting in settings.items()}
    return Findings(claims, {"settings": described, "depths": _DEPTHS} | runs, _figure(runs))


def _trained(setup: Setup, setting: _Setting, seed: int) -> dict[str, Any]:
    processes, recipe = setting.processes, setting.recipe
    rng = np.random.default_rng([seed, UNSEEN_STREAM])
    tasks = processes.draw(64, rng)
    walk = tasks._walk(tasks._acting_by(None, rng), recipe.context, rng)
    context = tasks._along(walk)
    pairs = torch.arange(processes.states * tasks.actions).view(-1, tasks.actions, 1)
    same_pair = pairs == torch.from_numpy(tasks.actions * walk.states + walk.actions)[:, None, None]

    @torch.no_grad()
    def measure(model: QLearningTransformer) -> dict[str, float]:
        own = (model.attention(context, tasks.features) * same_pair).sum(dim=-1)
        values = model(context, tasks.features)
        second_attention = (model.beta * values).softmax(dim=-1)
        best = values.argmax(dim=-1, keepdim=True)
        return dict(zip(_SLOTS, model.V[0, -1, -3:].tolist(), strict=True)) | {
            "beta": float(model.beta),
            "same_pair": float(own[same_pair.any(dim=-1)].mean()),
            "best_action": float(second_attention.gather(-1, best).mean()),
        }

    start = QLearningTransformer(
        processes.features, setting.layers, actions=processes.actions, dtype=torch.float32
    )
    with torch.no_grad():
        start.randomise(seed=seed).beta.add_(setting.beta)
    recipe = replace(recipe, start_scale=None)
    run = pretrain(start, processes, recipe, seeds=[seed], measure=measure, device=setup.device)
    model = run.models[seed].double()
    search: dict[str, Any] = {"tasks": setup.pick(16, 1), "max_depth": setup.pick(32, 2)}
    matches = closest_algorithms(model, processes, context=recipe.context, seed=seed, **search)

    model.layers = _DEPTHS[-1]
    with torch.no_grad():
        values = model(context, tasks.features, every_layer=True)[_DEPTHS]
    errors = (values - tasks.optimal_values).square().mean(dim=(1, 2, 3))
    return {name: curve[:, 0] for name, curve in run.metrics.items()} | {
        "error": errors.nan_to_num(torch.inf, torch.inf),
        "A": model.A[0],
        **{f"from {match.algorithm}": match.error for match in matches},
    }


def _claims(name: str, run: Arrays) -> list[Claim]:
    setting = _SETTINGS[name]
    gamma = setting.processes.gamma
    reward, target, value = (run[slot][:, -1] for slot in _SLOTS)
    rivals = np.minimum(run["from SARSA"], run["from TD of the uniform policy"])
    return [
        Claim(
            f"The value weights take signs (+, +, −), {name}",
            "the least of the three, signed so",
            np.minimum.reduce([reward, target, -value]),
            at_least=0.1,
        ),
        Claim(
            f"The first attention finds the same state and action, {name}",
            "its share on them",
            run["same_pair"][:, -1],
            at_least=0.5,
        ),
        Claim(
            f"The second attention finds the best action, {name}",
            "its share on that",
            run["best_action"][:, -1],
            at_least=0.8,
        ),
        Claim(
            f"The outputs are nearer to Q-learning than to SARSA or policy evaluation, {name}",
            "error to it ÷ to the nearer of those",
            run["from Q-learning"] / rivals,
            at_most=0.5,
        ),
        Claim(
            f"The trained weights imply the task's discount, {name}",
            "γ × target weight ÷ −value weight",
            -gamma * target / value,
            at_least=round(gamma - 0.05, 2),
            at_most=round(gamma + 0.05, 2),
        ),
        Claim(
            f"They converge with depth, {name}",
            f"error of Q at {_DEPTHS[-1]} layers ÷ at their own depth",
            run["error"][:, -1] / run["error"][:, _DEPTHS.index(setting.layers)],
            at_most=1.5,
        ),
    ]


def _figure(runs: dict[str, Arrays]) -> Figure:
    figure, axes = panels(4, rows=len(runs), height=2.8)
    blocks = {"s": _PROCESSES.features, "a": _PROCESSES.actions}
    compared = slice(sum(blocks.values()))
    for row, (name, run) in enumerate(runs.items()):
        weights, attention, scores, errors = axes[4 * row : 4 * row + 4]
        steps = run["step"][0]
        for slot in _SLOTS:
            band(weights, steps, run[slot], slot)
        weights.set(xlabel="step", ylabel="value weights", title=name)
        band(attention, steps, run["same_pair"], "first, on the same pair")
        band(attention, steps, run["best_action"], "second, on the best action")
        attention.set(xlabel="step", ylabel="attention", ylim=(0, 1))
        heat_map(scores, run["A"][0, compared, compared], "A, first seed", blocks)
        band(errors, _DEPTHS, run["error"].clip(max=1e4))
        errors.set(xlabel="layers", ylabel="squared error of Q", xscale="log", yscale="log")
    return figure
