"""File access that fails with a clear message and never leaves half a file."""

import os
import secrets
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tdformer._messages import InputError, printable

Inputs = Iterable[str | os.PathLike[str]]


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


def writable_file(path: str | os.PathLike[str], inputs: Inputs = ()) -> Path:
    """It must be none of the `inputs`, under any name, nor a file within a folder among them."""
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
    return target


def write_atomically(path: str | os.PathLike[str], content: bytes, inputs: Inputs = ()) -> None:
    """Afterwards the file holds either all of `content` or what it held before."""
    target = writable_file(path, inputs)
    with _termination_deferred():
        _replace(target, content)


@contextmanager
def _termination_deferred() -> Iterator[None]:
    """By default SIGTERM ends a process at once, which would leave the partial file behind."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    received: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if received:
            signal.raise_signal(signal.SIGTERM)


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
