"""The construction with a sink, and no training, on the field's two standard tasks."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from tdformer.models import QLearningTransformer
from tdformer.pretraining import play
from tdformer.report.figures import band, panels
from tdformer.studies.claims import Claim
from tdformer.studies.control.keeping import kept
from tdformer.studies.experiments import Arrays, Findings, Setup
from tdformer.tasks import Bandits, Darkroom


@dataclass(frozen=True)
class _Trial:
    """The `player` is a baseline's name, or the construction's arguments."""

    source: Bandits | Darkroom
    player: str | dict[str, Any]
    episodes: int
    tasks: int


_ONE_PULL = {"state_dim": 1, "layers": 1, "actions": 5}
_IN_A_ROOM = {"state_dim": 2, "layers": 20, "actions": 5}
BANDIT_CONSTRUCTION = _ONE_PULL | {"sink_value": 1.5, "sink_count": 1.0}
# To stay on the goal is worth 1 / (1 − γ) = 10, and to step on and off it 1 / (1 − γ²) = 5.3.
# A sink between the two searches until it has found the first, and no longer.
ROOM_CONSTRUCTION = _IN_A_ROOM | {"sink_value": 8.0, "sink_count": 0.01}

_ON_BANDITS: dict[str, str | dict[str, Any]] = {
    "with a sink": BANDIT_CONSTRUCTION,
    "without a sink": _ONE_PULL,
    "Thompson sampling": "teacher",
}
_IN_ROOMS: dict[str, str | dict[str, Any]] = {
    "with a sink": ROOM_CONSTRUCTION,
    "without a sink": _IN_A_ROOM,
    "with a low sink": ROOM_CONSTRUCTION | {"sink_value": 2.0},
}


def exploration(setup: Setup) -> Findings:
    pulls = setup.pick(500, 100)
    room = setup.pick(Darkroom(), Darkroom(size=4, horizon=12))
    bandit_trials = {
        name: _Trial(Bandits(), player, episodes=pulls, tasks=200)
        for name, player in _ON_BANDITS.items()
    }
    # A room takes long, so the ablations get fewer.
    room_trials = {
        name: _Trial(room, player, 10, setup.pick(200 if player is ROOM_CONSTRUCTION else 25, 16))
        for name, player in _IN_ROOMS.items()
    }
    bandits = {name: kept(setup, _played, trial) for name, trial in bandit_trials.items()}
    rooms = {name: kept(setup, _played, trial) for name, trial in room_trials.items()}

    regret = {name: run["regret"].sum(axis=1) for name, run in bandits.items()}
    claims = [
        Claim(
            f"On bandits the construction is as good as Thompson sampling, {name}",
            "its regret ÷ that one's",
            regret[name] / regret["Thompson sampling"],
            at_most=1,
            every_seed=True,
        )
        for name in ("with a sink", "without a sink")
    ]
    claims += [
        Claim(
            f"It solves Darkroom by the tenth episode, {name}",
            "that episode's return ÷ the optimal one",
            run["share"][:, -1],
            at_least=0.9,
            every_seed=True,
        )
        for name, run in rooms.items()
    ]
    trials = {"bandits": bandit_trials, "rooms": room_trials}
    settings = {task: {k: asdict(x) for k, x in own.items()} for task, own in trials.items()}
    numbers = {"settings": settings, "bandits": bandits, "rooms": rooms}
    return Findings(claims, numbers, _figure(bandits, rooms))


def _played(setup: Setup, trial: _Trial, seed: int) -> dict[str, Any]:
    player = trial.player
    model = player if isinstance(player, str) else QLearningTransformer(**player)
    played = play(model, trial.source, trial.episodes, tasks=trial.tasks, seed=seed)
    return {
        "regret": played.regret.mean(dim=0),
        "standard_error": played.regret.sum(dim=1).std() / trial.tasks**0.5,
        "share": played.returns.mean(dim=0) / played.optimal_returns.mean(),
    }


def _figure(bandits: dict[str, Arrays], rooms: dict[str, Arrays]) -> Figure:
    figure, (left, right) = panels(2)
    for name, run in bandits.items():
        band(left, np.arange(run["regret"].shape[1]) + 1, run["regret"].cumsum(axis=1), name)
    left.set(title="five-armed bandits", xlabel="pulls", ylabel="regret so far", ylim=(0, 20))
    for name, run in rooms.items():
        band(right, np.arange(run["share"].shape[1]) + 1, run["share"], name)
    right.set(title="Darkroom", xlabel="episode", ylabel="return ÷ the optimal", ylim=(0, 1.02))
    return figure
