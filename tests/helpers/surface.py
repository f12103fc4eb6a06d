"""What a program can rely on: public names, their arguments, flags and JSON keys."""

import dataclasses
import inspect
import json
from importlib import import_module
from pathlib import Path

import pandas as pd
import typer

from tdformer.cli import app
from tests.helpers.decisions import table_log

PACKAGES = ("", ".models", ".td", ".tasks", ".pretraining", ".reasoning")
COMMANDS = {
    "evaluate": "evaluate log.csv --gamma 0.9 --state state --save result",
    "update": "update result log.csv",
    "predict": "predict result log.csv",
    "inspect": "inspect log.csv --state state",
    "compare": "compare log.csv --gamma 0.9 --policy-columns new --by state",
    "improve": "improve log.csv --gamma 0.9 --state state --save policy",
    "predict actions": "predict policy log.csv",
    "fit": "fit log.csv --gamma 0.9 --state state --save fit",
    "learn": "learn FrozenLake-v1 --steps 20",
    "demo": "demo",
    "collect": "collect CartPole-v1 --episodes 2 --true-values 2 --gamma 0 --workers 1 --out a.npz",
    "pretrain": "pretrain softmax --steps 2",
}


def arguments(function):
    """Each as `name`, `name=default`, or with a leading `*` if it is given by keyword only."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    plain = (bool, int, float, str, type(None))
    return [
        "*" * (p.kind == p.KEYWORD_ONLY)
        + p.name
        + ("" if p.default is p.empty else f"={p.default if type(p.default) in plain else '…'}")
        for p in parameters
        if not p.name.startswith("_")
    ]


def names():
    found = {}
    for package in (import_module(f"tdformer{part}") for part in PACKAGES):
        for name in package.__all__:
            thing, path = getattr(package, name), f"{package.__name__}.{name}"
            # Only `load` and `scan` make these.
            found[path] = [] if name in ("Trajectories", "Scan") else arguments(thing)
            if inspect.isclass(thing):
                own = [c for c in thing.__mro__ if c.__module__.startswith("tdformer")]
                members = {member for c in own for member in vars(c)}
                if dataclasses.is_dataclass(thing):
                    members |= {field.name for field in dataclasses.fields(thing)}
                for member in sorted(members):
                    if not member.startswith("_") or member == "__call__":
                        found[f"{path}.{member}"] = arguments(getattr(thing, member, None))
    return found


def flags():
    group = typer.main.get_command(app)
    return {
        name: [
            ("*" + p.opts[0] if p.opts[0].startswith("-") else p.name)
            + ("" if p.required else f"={p.default}")
            for p in command.params
        ]
        for name, command in {"": group, **group.commands}.items()
    }


def json_keys(run, names=COMMANDS):
    log = table_log(episodes=8, steps=10)
    pd.DataFrame(log | {"new": log["state"] % 3}).to_csv(Path("log.csv"), index=False)
    return {
        name: sorted(paths(json.loads(run(*COMMANDS[name].split(), "--json").out)))
        for name in names
    }


def paths(printed, above=""):
    if isinstance(printed, list):
        return {path for item in printed for path in paths(item, above)}
    if not isinstance(printed, dict):
        return set()
    return {
        path for key, x in printed.items() for path in (above + key, *paths(x, f"{above}{key}."))
    }
