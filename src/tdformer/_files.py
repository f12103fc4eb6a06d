"""File access that fails with a clear message and never leaves half a file."""

import os
import secrets
from pathlib import Path

from tdformer._messages import InputError, printable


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


def writable_file(path: str | os.PathLike[str]) -> Path:
    target = _as_path(path).resolve()
    if target.exists() and not target.is_file():
        raise InputError(f"Cannot write to {printable(path)}: it is not a file. Give a file name.")
    if not target.parent.is_dir():
        raise InputError(
            f"Cannot write to {printable(path)}: its folder does not exist. Create the folder."
        )
    return target


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Afterwards the file holds either all of `content` or what it held before."""
    target = writable_file(path)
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
