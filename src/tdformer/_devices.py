"""The device that a user asked for."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

import torch

from tdformer._messages import InputError, option, printable, quoted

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
    """Switch off a caller's `torch.autocast`, under which sums and solves would lose digits."""
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield


def moved(thing: _Thing, device: torch.device) -> _Thing:
    """A tensor, or a dataclass with all its tensors, on that device."""
    found: Any = thing
    if isinstance(thing, torch.Tensor):
        found = thing.to(device)
    elif type(thing) is tuple:
        found = tuple(moved(part, device) for part in found)
    elif is_dataclass(found) and not isinstance(found, type):
        parts = {f.name: moved(getattr(found, f.name), device) for f in fields(found) if f.init}
        found = replace(found, **parts)
    result: _Thing = found
    return result
