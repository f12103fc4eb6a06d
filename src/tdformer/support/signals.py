"""The signals that end a process wait until what it has to save is on disk."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

_Outcome = TypeVar("_Outcome")

# SIGHUP comes when a terminal closes. Windows has none.
_ENDING = [x for x in signal.Signals if x.name in ("SIGINT", "SIGTERM", "SIGHUP")]
_SHELL_OFFSET = 128  # a shell reports this plus the number of the signal that ended a program


@contextmanager
def signals_deferred() -> Iterator[None]:
    """A signal that comes during the block takes effect after it."""
    received: list[int] = []
    try:
        with _handled_by(received.append):
            yield
    finally:
        if received:
            signal.raise_signal(received[0])


def run_and_finish(work: Callable[[], _Outcome], finish: Callable[[], None]) -> _Outcome:
    """Call `work`, and then `finish`, however the work ends.

    A signal stops the work at once, but no signal stops `finish`. The process then exits.
    """
    received: list[int] = []
    is_finishing = False

    def stop(number: int) -> None:
        received.append(number)
        if not is_finishing:
            raise SystemExit(_SHELL_OFFSET + number)

    with _handled_by(stop):
        try:
            outcome = work()
        finally:
            is_finishing = True
            finish()
    if received:
        raise SystemExit(_SHELL_OFFSET + received[0])
    return outcome


@contextmanager
def _handled_by(handle: Callable[[int], None]) -> Iterator[None]:
    """A signal that the program handles itself, or ignores as under nohup, is left alone."""
    replaced = {}
    if threading.current_thread() is threading.main_thread():
        for number in _ENDING:
            if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                replaced[number] = signal.signal(number, lambda number, _: handle(number))
    try:
        yield
    finally:
        for number, handler in replaced.items():
            signal.signal(number, handler)
