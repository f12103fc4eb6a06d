"""File access that fails with a clear message and never leaves half a file."""

import os
import secrets
from collections.abc import Iterable
from pathlib import Path

import safetensors

from tdformer.support.messages import InputError, printable
from tdformer.support.signals import signals_deferred

Inputs = Iterable[str | os.PathLike[str]]

# These hold a log or hours of training, which may exist nowhere else.
_COSTLY_KINDS = ("evaluator", "agent", "checkpoint")


def _as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"A {type(path).__name__} is no path. Give a file's name.")
    return Path(path).expanduser()


def existing_file(path: str | os.PathLike[str]) -> Path:
    found = _as_path(path)
    if found.is_dir():
        raise InputError(f"{printable(found)} is a folder. Give the path of one file.")
    if not found.is_file():
        raise InputError(f"There is no file {printable(found)}. Check the path.")
    return found


def stored_metadata(path: str | os.PathLike[str]) -> dict[str, str]:
    """Return the header's metadata, which is empty unless this is a sound safetensors file."""
    file = _as_path(path)
    if not file.is_file():
        return {}
    try:
        with safetensors.safe_open(file, framework="numpy") as stored:
            return stored.metadata() or {}
    except (safetensors.SafetensorError, OSError):
        return {}


def stored_kind(path: str | os.PathLike[str]) -> str | None:
    """Return what tdformer saved there, such as "result" or "agent", or None."""
    owner, _, kind = stored_metadata(path).get("format", "").partition("-")
    return kind if owner == "tdformer" else None


def writable_file(
    path: str | os.PathLike[str], inputs: Inputs = (), kind: str | None = None
) -> Path:
    """Return the path, if writing there loses nothing.

    Args:
        inputs: it must be none of these, under any name, nor a file within a folder among them.
        kind: what is to be saved, as `stored_kind` names it. None for a page, a table or a chart,
            which replace nothing that was saved.
    """
    target = _as_path(path).resolve()
    for other in (_as_path(each).resolve() for each in inputs):
        both_exist = target.exists() and other.exists()
        if target == other or (both_exist and (other in target.parents or target.samefile(other))):
            raise InputError(
                f"Writing {printable(path)} would overwrite an input or another output. Give "
                "another name."
            )
    if target.exists() and not target.is_file():
        raise InputError(f"Cannot write to {printable(path)}: it is not a file. Give a file name.")
    if not target.parent.is_dir():
        raise InputError(
            f"Cannot write to {printable(path)}: its folder does not exist. Create the folder."
        )
    present = stored_kind(target)
    if present not in (None, kind) and (kind is None or present in _COSTLY_KINDS):
        raise InputError(
            f"Writing {printable(path)} would overwrite the {printable(present)} that is saved "
            "there. Give another name, or delete that file."
        )
    return target


def write_atomically(
    path: str | os.PathLike[str], content: bytes, inputs: Inputs = (), kind: str | None = None
) -> None:
    """Afterwards the file holds either all of `content` or what it held before."""
    target = writable_file(path, inputs, kind)
    with signals_deferred():  # or else the partial file would be left behind
        _replace(target, content)


def _replace(target: Path, content: bytes) -> None:
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            if target.exists():
                partial.chmod(target.stat().st_mode)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(target)) from error
    finally:
        partial.unlink(missing_ok=True)
