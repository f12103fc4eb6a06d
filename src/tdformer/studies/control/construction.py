"""Whether the constructed layers are Q-learning, and whether they reach the optimal values."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdformer.models import QLearningTransformer
from tdformer.report.figures import band, panels
from tdformer.studies.claims import Claim, line_fit
from tdformer.studies.experiments import Findings, Setup
from tdformer.tasks import MDPs, RandomMDPs
from tdformer.tasks.mdps import Walk
from tdformer.td import Transitions, q_learning

_PROCESSES = RandomMDPs(states=8)
_COMPARED_LAYERS = 30
_DEPTH = 120
_GEOMETRIC_LAYERS = 60  # before the finite β leaves its floor
_SHARPNESS = {"sharp": 100.0, "soft": 1.0}
_SETTINGS: dict[str, dict[str, Any]] = {
    "Q-learning": {},
    "Q-learning with a sink": {"sink_value": 5.0, "sink_count": 0.5},
    "SARSA": {"policy": "logged"},
    "the evaluation of a fixed policy": {"policy": lambda states: states[..., :3].softmax(dim=-1)},
}


@torch.no_grad()
def equivalence(setup: Setup) -> Findings:
    def measure(rng: np.random.Generator) -> dict[str, Any]:
        tasks = _PROCESSES.draw(8, rng)
        context = tasks.sample(100, rng)
        found = {}
        for name, setting in _SETTINGS.items():
            options: dict[str, Any] = setting | {"actions": tasks.actions, "sharpness": 3.0}
            model = QLearningTransformer(
                _PROCESSES.features, _COMPARED_LAYERS, masked=False, **options
            )
            layers = model(context, tasks.features, every_layer=True)
            steps = q_learning(context, tasks.features, _COMPARED_LAYERS, **options)
            found[name] = (layers - steps).abs().max()
        return found

    found = setup.each_seed(measure)
    claims = [
        Claim(
            f"Each layer is a step of {name}",
            f"largest difference from the plain loop, over {_COMPARED_LAYERS} layers",
            differences,
            at_most=1e-10,
            every_seed=True,
        )
        for name, differences in found.items()
    ]
    return Findings(claims, found)


@torch.no_grad()
def convergence(setup: Setup) -> Findings:
    """With attention that is all but a table, and with attention that blurs states and actions."""
    lengths = 4 ** np.arange(4, setup.pick(8, 6))
    layer = np.arange(_DEPTH + 1)
    runs = {
        name: setup.each_seed(partial(_errors, sharpness, setup.pick(64, 8), lengths))
        for name, sharpness in _SHARPNESS.items()
    }

    figure, (*by_depth, by_length) = panels(3)
    claims = []
    for panel, (name, run) in zip(by_depth, runs.items(), strict=True):
        band(panel, layer, run["error"], "known dynamics")
        for i, length in enumerate(lengths):
            band(panel, layer, run["sampled_error"][:, i], f"n = {length:,}")
        panel.set(title=f"{name} attention", xlabel="layers", yscale="log")
        panel.set(ylabel="largest error of Q")
        floor = run["sampled_error"][..., -1]
        band(by_length, lengths, floor, name)
        early = slice(_GEOMETRIC_LAYERS + 1)
        claims += [
            Claim(
                f"With known dynamics the layers reach Q*, {name} attention",
                f"error at {_DEPTH} layers ÷ at none",
                run["error"][:, -1] / run["error"][:, 0],
                at_most=1e-3,
            ),
            Claim(
                f"The error falls by γ a layer, {name} attention",
                f"its factor a layer, over the first {_GEOMETRIC_LAYERS}",
                np.exp(line_fit(layer[early], np.log(run["error"][:, early]))[0]),
                at_most=_PROCESSES.gamma + 0.005,
            ),
            Claim(
                f"On one trajectory the floor falls as n^−½, {name} attention",
                "slope of log error against log n",
                line_fit(np.log(lengths), np.log(floor))[0],
                at_least=-0.65,
                at_most=-0.35,
            ),
        ]
    by_length.set(xlabel=f"context length n, at {_DEPTH} layers", xscale="log", yscale="log")
    return Findings(claims, {"lengths": lengths, "sharpness": _SHARPNESS} | runs, figure)


def _errors(
    sharpness: float, count: int, lengths: np.ndarray, rng: np.random.Generator
) -> dict[str, Any]:
    """Return the median task's largest error after each layer."""
    tasks = _PROCESSES.draw(count, rng)
    walk = tasks._walk(tasks._acting_by(None, rng), int(lengths[-1]), rng)
    model = QLearningTransformer(
        _PROCESSES.features, _DEPTH, actions=tasks.actions, sharpness=sharpness
    )

    def errors(context: Transitions) -> Tensor:
        values = model(_without_padding(context), tasks.features, every_layer=True)
        largest: Tensor = (values - tasks.optimal_values).abs().amax(dim=(-2, -1))
        return largest.nan_to_num(torch.inf).median(dim=1).values

    return {
        "error": errors(tasks.known_dynamics()),
        "sampled_error": [errors(merged(tasks, walk.part(slice(n)))) for n in lengths],
    }


def merged(tasks: MDPs, walk: Walk) -> Transitions:
    """Return a walk without noise as the count of each distinct transition, which reads alike."""
    counts = np.zeros((len(tasks), *tasks.moves.shape[1:]))
    where = (np.arange(len(tasks))[:, None], walk.states, walk.actions, walk.next_states)
    np.add.at(counts, where, 1)
    is_possible = tasks.moves.any(dim=0)
    return replace(tasks.known_dynamics(), counts=torch.from_numpy(counts)[:, is_possible])


def _without_padding(context: Transitions) -> Transitions:
    """Most transitions are impossible in any one task, and attending to them takes time."""
    most = int((context.counts > 0).sum(dim=1).max())
    order = context.counts.argsort(dim=1, descending=True)[:, :most]
    return context[torch.arange(len(order))[:, None], order]
