"""Flags that several commands share."""

import sys
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer

from tdformer._messages import InputError, printable, quoted

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
Seed = Annotated[int, typer.Option(min=0, help="The same seed gives the same answer.")]
Device = Annotated[str, typer.Option(help="cpu, or a GPU such as cuda.")]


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
    if not callable(found):
        raise InputError(f"{flag}: the module {module} has no function {attribute}. {remedy}")
    return found
