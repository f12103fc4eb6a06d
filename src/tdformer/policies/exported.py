"""A policy that tdformer exported, as a module or an ONNX file, in another log or a simulator.

A network reads and gives only numbers. Its `Interface` says what they stand for.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tdformer.policies.names import by_name, is_bare, places_of
from tdformer.policies.observations import Floats, Setting
from tdformer.support.messages import InputError, listed, option, quoted

_UNKNOWN_LABEL = -1
_FLAG = " missing"  # ends the name of a column that flags the empty cells of another


@dataclass(frozen=True)
class Interface:
    """What a network's numbers stand for.

    Attributes:
        names: of the d columns that it reads. The first exported files have none.
        labels: for each column, the text that 0, 1, 2, ... stand for, or None if it is a number.
        actions: likewise for its output.
        history: if above 1, it reads (N, history, d), with the latest observation last.
    """

    names: Sequence[str] | None
    labels: Sequence[Sequence[str] | None]
    actions: Sequence[Any] | None
    history: int


class ExportedPolicy:
    """Shows a network its own columns, and turns its output into actions as a log holds them."""

    def __init__(
        self, network: Callable[[Floats], Any], interface: Interface, setting: Setting
    ) -> None:
        self._network = network
        self._interface = interface
        self._places = _places(interface, setting)
        self._checks_width = not setting.names
        self._codes = [
            {label: code for code, label in enumerate(labels or ())} for labels in interface.labels
        ]

    @property
    def function(self) -> Callable[..., Any]:
        return self._act if self._interface.history == 1 else self._act_with_history

    def _act(self, observations: NDArray[Any]) -> NDArray[Any]:
        return self._decoded(self._network(self._encoded(observations)))

    def _act_with_history(
        self, observations: NDArray[Any], memory: Floats | None
    ) -> tuple[NDArray[Any], Floats]:
        """Its memory is the last observations. At the start they all equal the first."""
        latest = self._encoded(observations)[:, None]
        if memory is None:
            frames = latest.repeat(self._interface.history, axis=1)
        else:
            frames = np.concatenate([memory[:, 1:], latest], axis=1)
        return self._decoded(self._network(frames)), frames

    def _encoded(self, observations: NDArray[Any]) -> Floats:
        """Return the network's columns as numbers, (N, d)."""
        if self._checks_width and observations.shape[1] != len(self._places):
            raise _wrong_width(len(self._places), observations.shape[1])
        states = np.zeros((len(observations), len(self._places)))
        for column, (place, codes) in enumerate(zip(self._places, self._codes, strict=True)):
            if place is None:
                continue
            cells = observations[:, place]
            if codes:
                states[:, column] = [codes.get(_as_text(x), _UNKNOWN_LABEL) for x in cells.tolist()]
            else:
                require_numbers(cells[:1])
                states[:, column] = cells
        return states

    def _decoded(self, output: Any) -> NDArray[Any]:
        numbers = np.asarray(output.cpu() if hasattr(output, "cpu") else output)
        labels = self._interface.actions
        return np.take(labels, numbers, axis=0) if labels else numbers


def require_numbers(cells: NDArray[Any]) -> None:
    """Refuse an observation (d,) that holds text."""
    for cell in cells if cells.dtype == object else ():
        if isinstance(cell, str):
            raise InputError(
                f"The policy reads numbers, and the log's state has text such as {quoted(cell)}. "
                "Log the numbers that it was trained on, and name their columns with "
                f"{option('state')}."
            )


def _places(interface: Interface, setting: Setting) -> Sequence[int | None]:
    """Return where an observation holds each of the network's columns. None stands for zeros."""
    width = len(interface.labels)
    if not setting.names:
        return range(width)
    if interface.names is None:
        return _places_without_names(width, setting)
    # A log with no empty cells has no flags for them.
    flags = {name.partition("[")[0] + _FLAG for name in interface.names}
    places = by_name(tuple(interface.names), setting.names)
    needed = [
        name
        for name, place in zip(interface.names, places, strict=True)
        if place is not None or name.partition("[")[0] not in flags
    ]
    reads_added = any(place is not None and place >= len(setting.placed_names) for place in places)
    offered = setting.names if reads_added else setting.placed_names
    found = dict(zip(needed, places_of(needed, offered), strict=True))
    return [found.get(name) for name in interface.names]


def _places_without_names(width: int, setting: Setting) -> range:
    if width not in (len(setting.placed_names), len(setting.names)):
        raise _wrong_width(width, len(setting.placed_names))
    if width > 1 and not is_bare(setting.names[:width]):
        warnings.warn(
            "The policy's file does not name its columns, so it is given "
            f"{listed(setting.names[:width])} in that order. If it was made for another order, "
            f"give that with {option('state')}. A file that is exported again has the names.",
            stacklevel=2,
        )
    return range(width)


def _wrong_width(wanted: int, given: int) -> InputError:
    return InputError(
        f"The policy reads {wanted} columns, and the state has {given}. Name the columns that it "
        f"was trained on with {option('state')}."
    )


def _as_text(cell: Any) -> str:
    """A log in which all the labels are digits holds them as numbers."""
    is_whole = isinstance(cell, float) and cell.is_integer()
    return str(int(cell) if is_whole else cell)
