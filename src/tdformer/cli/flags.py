"""Flags that several commands share."""

import json
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer

import tdformer
from tdformer.support.files import stored_kind, writable_file
from tdformer.support.messages import InputError, printable, quoted

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
Seed = Annotated[int, typer.Option(min=0, help="The same seed gives the same answer.")]
Gamma = Annotated[
    float | None, typer.Option(help="The discount per step, from 0 to 1. A log needs it.")
]
Quick = Annotated[bool, typer.Option("--quick", help="Train briefly, for a first look.")]
Horizon = Annotated[int | None, typer.Option(help="Count this many steps only.")]
History = Annotated[
    int | None,
    typer.Option(
        help="The state is this many of the latest observations. Without it, lags are found."
    ),
]
Confidence = Annotated[float, typer.Option(help="The level of the interval.")]
StartStates = Annotated[
    Path | None, typer.Option(help="A file of states to start from, in place of the log's.")
]
Report = Annotated[Path | None, typer.Option(help="Write a page, such as out.html.")]
Scheduler = Annotated[
    str | None, typer.Option(help="Share the work out over a Dask cluster.", metavar="ADDRESS")
]
Estimator = Annotated[
    str, typer.Option(help="For other policies: td, model, importance, doubly-robust, or auto.")
]
Limits = Annotated[
    str | None, typer.Option(help="The most that further outcomes may be.", metavar="NAME=MOST,...")
]
Device = Annotated[str, typer.Option(help="cpu, or a GPU such as cuda.")]


def _checked_share(share: float | None) -> float | None:
    """Check it before the work, so that none is lost."""
    if share is not None and not 0 < share < 1:
        raise InputError(f"--risk is {share:g}. Give a share of episodes, such as 0.1.")
    return share


Risk = Annotated[
    float | None,
    typer.Option(
        help="Also the worst such share of returns.", metavar="SHARE", callback=_checked_share
    ),
]


def names(text: str | None) -> list[str] | None:
    return None if text is None else [name.strip() for name in text.split(",") if name.strip()]


def named_outcomes(text: str | None) -> list[str | dict[str, str]] | None:
    """Read a list such as `fuel,alarm=max(t1, t2) > 340`. A comma in brackets parts nothing."""
    if text is None:
        return None
    parts: list[str] = []
    for part in text.split(","):
        if parts and sum(map(parts[-1].count, "([")) > sum(map(parts[-1].count, ")]")):
            parts[-1] += f",{part}"
        else:
            parts.append(part)
    found: list[str | dict[str, str]] = []
    for part in filter(None, map(str.strip, parts)):
        named = re.fullmatch(r"([^=<>!]+?)\s*=(?!=)\s*(.+)", part)
        found.append({named[1]: named[2]} if named else part)
    return found


def limits(text: str | None) -> dict[str, float]:
    pairs = [each.rpartition("=") for each in names(text) or ()]
    with suppress(ValueError):
        if all(name for name, _, _ in pairs):
            return {name.strip(): float(most) for name, _, most in pairs}
    raise InputError(f"--limits is {quoted(text)}. Give the most of each, as in crash=0.1,fuel=30.")


def policy(text: str, flag: str = "--policy") -> Any:
    if text.lower().endswith(".onnx"):
        return Path(text)
    if text.lower().endswith((".pt", ".pt2", ".pth", ".zip")):
        raise InputError(
            f"{flag} is {quoted(text)}, and such a file could run code when it is opened. Load "
            "it in a module of your own and give module:name, or export it as ONNX."
        )
    if Path(text).expanduser().is_file() or text.endswith(".safetensors"):
        from tdformer.control.agent.stored import AGENT

        return (tdformer.load_agent if AGENT.holds(text) else tdformer.load_policy)(text)
    return imported(flag, text)


def constant_policy(text: str) -> Callable[[Any], Any]:
    """Return the policy that always takes an action, which is a number, a flag or else a label."""
    action: str | float = text
    with suppress(ValueError):
        if isinstance(number := json.loads(text.lower()), int | float):
            action = number
    return lambda observations: [action] * len(observations)


def at_most_one(**given: object) -> None:
    if all(value is not None for value in given.values()):
        both = " and ".join(f"--{flag.replace('_', '-')}" for flag in given)
        raise InputError(f"{both} do not go together. Give one of them.")


def typed(invocation: typer.Context, *names: str) -> dict[str, Any]:
    """Return those of the flags that were given, even if their values are the defaults."""
    sources = {name: invocation.get_parameter_source(name) for name in names}
    given = [name for name, source in sources.items() if source and source.name != "DEFAULT"]
    return {name: invocation.params[name] for name in given}


def check_destinations(
    outputs: Sequence[Path | None],
    log: Path,
    inputs: Sequence[Path | str | None] = (),
    *,
    save: Path | None = None,
    kind: str | None = None,
) -> None:
    """Before the work, so that none is lost. Each must differ from the inputs and the others.

    Args:
        outputs: pages, tables and other files that tdformer does not read back as its own.
        save, kind: a further output, and what is to be saved there, such as "result".
    """
    from tdformer.evaluation.results.stored import EVALUATOR, sources_of
    from tdformer.logs.formats.sources import files_of

    taken = [*files_of(log), *filter(None, inputs)]
    if stored_kind(log) == EVALUATOR.noun:
        taken += sources_of(log)
    if save:
        taken.append(writable_file(save, taken, kind))
    for path in filter(None, outputs):
        taken.append(writable_file(path, taken))


def search_this_folder() -> None:
    """Last, so that a file here cannot stand in for an installed package."""
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)


def imported(flag: str, name: str) -> Any:
    """The function that `module:function` names, in this folder or an installed package."""
    module, _, attribute = name.partition(":")
    remedy = "Give module:function, for a module in this folder or an installed one."
    if not all(part.isidentifier() for part in [*module.split("."), attribute]):
        raise InputError(f"{flag} is {quoted(name)}. {remedy}")
    search_this_folder()
    try:
        found = getattr(import_module(module), attribute, None)
    except (ImportError, SyntaxError) as error:
        raise InputError(
            f"{flag}: cannot import {module} ({printable(error)}). {remedy}"
        ) from error
    if not (callable(found) or hasattr(found, "predict")):
        raise InputError(f"{flag}: the module {module} has no function {attribute}. {remedy}")
    return found
