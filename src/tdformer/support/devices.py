"""The device that a user asked for."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, is_dataclass, replace
from threading import Lock
from typing import Any, TypeVar

import torch

from tdformer.support.messages import InputError, option, printable, quoted

CPU = torch.device("cpu")

_Thing = TypeVar("_Thing")


def usable_device(name: str | torch.device, dtype: torch.dtype) -> torch.device:
    try:
        probe = torch.zeros(1, dtype=dtype, device=name)
        probe.item()
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        cause = printable(str(error).split("\n")[0][:120])
        raise InputError(
            f"{option('device')} {quoted(name)} cannot be used here ({cause}). Give 'cpu', or a "
            "GPU that this build of torch supports, such as 'cuda'."
        ) from error
    return probe.device


@contextmanager
def full_precision() -> Iterator[None]:
    """Switch off a caller's `torch.autocast` and TF32, under which sums and solves lose digits."""
    with (
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
        _EXACT_PRODUCTS,
    ):
        yield


class _ExactProducts:
    """Keeps matrix products in true float32 while any thread is inside.

    The setting is one for the whole process, so the last thread to leave gives the caller's back.
    Torch keeps it twice: for all backends, and for each.
    """

    def __init__(self) -> None:
        self._lock = Lock()
        self._inside = 0
        self._callers: tuple[str, list[str]] | None = None

    def __enter__(self) -> None:
        with self._lock:
            self._inside += 1
            by_backend = [backend.fp32_precision for backend in _backends()]
            if self._callers is None and not set(by_backend) <= {"none", "ieee"}:
                self._callers = _overall_precision(), by_backend
                torch.set_float32_matmul_precision("highest")

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if self._inside or self._callers is None:
                return
            overall, by_backend = self._callers
            self._callers = None
            torch.set_float32_matmul_precision(overall)
            for backend, precision in zip(_backends(), by_backend, strict=True):
                backend.fp32_precision = "none"  # which follows `torch.backends.fp32_precision`
                if backend.fp32_precision != precision:
                    backend.fp32_precision = precision


_EXACT_PRODUCTS = _ExactProducts()


def _backends() -> list[Any]:
    backends: Any = torch.backends
    return [backends.cuda.matmul, backends.mkldnn.matmul]


def _overall_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # the caller set only those of the backends
        return "highest"


def moved(thing: _Thing, device: torch.device, only: type | None = None) -> _Thing:
    """Return a tensor, or a dataclass with all its tensors, on that device.

    With `only`, just its parts of that class are moved.
    """
    if only and isinstance(thing, only):
        only = None
    found: Any = thing
    if isinstance(thing, torch.Tensor):
        found = thing if only else thing.to(device)
    elif type(thing) is tuple:
        found = tuple(moved(part, device, only) for part in found)
    elif is_dataclass(found) and not isinstance(found, type):
        names = [each.name for each in fields(found) if each.init]
        parts = {x: moved(getattr(found, x), device, only) for x in names}
        found = replace(found, **parts)
    result: _Thing = found
    return result
