"""Signs of progress on standard error. They are drawn only in a terminal or a notebook."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Lock
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress


class _Display:
    """A terminal has room for one live display, so the tasks of all threads share it."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._bars: Progress | None = None

    @contextmanager
    def task(self, title: str, total: int | None, done: int) -> Iterator[Callable[[int], None]]:
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import Progress

        console = Console(stderr=True)
        if not (console.is_terminal or console.is_jupyter):
            yield _ignore
            return
        with self._lock:
            bars = self._bars or Progress(console=console, transient=True, redirect_stdout=False)
            self._bars = bars
            bars.start()
            task = bars.add_task(escape(title), total=total, completed=done)
        try:
            yield lambda amount: bars.advance(task, amount)
        finally:
            with self._lock:
                bars.remove_task(task)
                if not bars.tasks:
                    bars.stop()
                    self._bars = None


_DISPLAY = _Display()


@contextmanager
def progress_bar(
    task: str, total: int | None, shown: bool, done: int = 0
) -> Iterator[Callable[[int], None]]:
    """Give a function to call with each amount done."""
    if not shown:
        yield _ignore
        return
    with _DISPLAY.task(task, total, done) as advance:
        yield advance


@contextmanager
def working(task: str, shown: bool = True) -> Iterator[None]:
    """Show a pulsing bar, for work of unknown length."""
    with progress_bar(task, None, shown):
        yield


def _ignore(amount: int) -> None:
    """Take an amount of progress that nobody sees."""
