"""The construction under TD beside standard transformers under the field's two objectives."""

import time
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from tdformer.models import QLearningTransformer, StandardTransformer
from tdformer.pretraining import Recipe, play, pretrain
from tdformer.report.figures import band, panels
from tdformer.studies.claims import Claim
from tdformer.studies.control.exploration import BANDIT_CONSTRUCTION, ROOM_CONSTRUCTION
from tdformer.studies.control.keeping import kept
from tdformer.studies.experiments import Arrays, Findings, Setup
from tdformer.tasks import Bandits, Darkroom

_PLAYED_STEPS = 60
_OURS = "Q-learning by TD"
_UNTRAINED = "Q-learning as constructed"


@dataclass(frozen=True)
class _Task:
    """`steps` has each objective's Adam steps, which were chosen to take the same time."""

    source: Bandits | Darkroom
    episodes: int
    construction: dict[str, Any]
    layers: int
    steps: dict[str, int]


_TASKS = {
    "bandits": _Task(
        Bandits(),
        episodes=_PLAYED_STEPS,
        construction=BANDIT_CONSTRUCTION,
        layers=1,
        steps={"td": 4400, "optimal-action": 1070, "distillation": 950},
    ),
    "a small room": _Task(
        Darkroom(size=5, horizon=15),
        episodes=_PLAYED_STEPS // 15,
        construction=ROOM_CONSTRUCTION,
        layers=8,
        steps={"td": 1400, "optimal-action": 920, "distillation": 640},
    ),
}
_TRAINED = {
    _OURS: "td",
    "standard by optimal action": "optimal-action",
    "standard by distillation": "distillation",
}


def comparison(setup: Setup) -> Findings:
    runs: dict[str, dict[str, Arrays]] = {}
    claims = []
    for title, task in _TASKS.items():
        own = {name: kept(setup, _trained, (task, x)) for name, x in _TRAINED.items()}
        own |= {x: kept(setup, _untrained, (task, x)) for x in (_UNTRAINED, "teacher", "random")}
        runs[title] = own
        claims += _claims(title, own)
    settings = {title: asdict(task) for title, task in _TASKS.items()}
    return Findings(claims, {"settings": settings} | runs, _figure(runs))


def _trained(setup: Setup, setting: tuple[_Task, str], seed: int) -> dict[str, Any]:
    task, objective = setting
    state_dim, actions = task.construction["state_dim"], task.construction["actions"]
    steps = setup.pick(task.steps[objective], task.steps[objective] // 200)
    recipe = Recipe(
        objective=objective, steps=steps, context=_PLAYED_STEPS - 1, tasks=16, half_life=steps / 2
    )
    start: torch.nn.Module = StandardTransformer(state_dim, actions=actions)
    if objective == "td":
        recipe = replace(recipe, learning_rate=0.02)
        start = QLearningTransformer(
            state_dim, task.layers, actions=actions, sink_value=0, dtype=torch.float32
        )

    began = time.process_time()
    run = pretrain(start, task.source, recipe, seeds=[seed], device=setup.device)
    seconds = time.process_time() - began
    # Values are followed greedily, and logits are sampled, as their papers do.
    temperature = 0 if objective == "td" else 1
    model = run.models[seed]
    found = _played(setup, model, task, temperature, seed)
    if objective == "td":
        found["sink_value"] = model.sink_value[0]
    return found | {"seconds": seconds, "loss": run.metrics["loss"][:, 0]}


def _untrained(setup: Setup, setting: tuple[_Task, str], seed: int) -> dict[str, Any]:
    task, name = setting
    model = QLearningTransformer(**task.construction) if name == _UNTRAINED else name
    return _played(setup, model, task, temperature=0, seed=seed)


def _played(setup: Setup, model: Any, task: _Task, temperature: float, seed: int) -> dict[str, Any]:
    tasks = setup.pick(200, 16)
    played = play(
        model, task.source, task.episodes, tasks=tasks, temperature=temperature, seed=seed
    )
    return {"regret": played.regret.mean(dim=0)}


def _claims(title: str, runs: dict[str, Arrays]) -> list[Claim]:
    regret = {name: run["regret"].sum(axis=1) for name, run in runs.items()}
    seconds = np.array([runs[name]["seconds"] for name in _TRAINED])
    rivals = [name for name in _TRAINED if name != _OURS]
    return [
        Claim(
            f"The three have equal time, on {title}",
            "the longest training ÷ the shortest",
            seconds.max(axis=0) / seconds.min(axis=0),
            at_most=1.25,
        ),
        *(
            Claim(
                f"{_OURS} beats {rival}, on {title}",
                "its regret ÷ that one's",
                regret[_OURS] / regret[rival],
                at_most=1,
            )
            for rival in rivals
        ),
        Claim(
            f"{_UNTRAINED} beats all three, on {title}",
            "its regret ÷ the least of theirs",
            regret[_UNTRAINED] / np.min([regret[name] for name in _TRAINED], axis=0),
            at_most=1,
        ),
    ]


def _figure(runs: dict[str, dict[str, Arrays]]) -> Figure:
    figure, (bandits, room) = panels(2, height=3.8)
    for name, run in runs["bandits"].items():
        band(bandits, np.arange(_PLAYED_STEPS) + 1, run["regret"].cumsum(axis=1), name)
    bandits.set(title="bandits", xlabel="pulls", ylabel="regret so far")
    for run in runs["a small room"].values():
        episodes = np.arange(run["regret"].shape[1]) + 1
        band(room, episodes, run["regret"])
    room.set(title="a small room", xlabel="episode", ylabel="its regret", xticks=episodes)
    return figure
