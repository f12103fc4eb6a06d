"""Signs of progress on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext


@contextmanager
def working(task: str, shown: bool = True) -> Iterator[None]:
    """A spinner, for work of unknown length. It draws only in a terminal."""
    from rich.console import Console

    console = Console(stderr=True)
    with console.status(task) if shown and console.is_terminal else nullcontext():
        yield


@contextmanager
def progress_bar(
    task: str, total: int, shown: bool, done: int = 0
) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with each amount done. It draws only in a terminal or notebook."""
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    console = Console(stderr=True)
    if not (shown and (console.is_terminal or console.is_jupyter)):
        yield lambda _: None
        return
    with Progress(console=console, transient=True, redirect_stdout=False) as bar:
        handle = bar.add_task(escape(task), total=total, completed=done)
        yield lambda amount: bar.advance(handle, amount)
