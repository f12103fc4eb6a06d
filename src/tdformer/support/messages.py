"""How tdformer tells a user that something is wrong."""

from collections.abc import Iterable
from dataclasses import dataclass


class ClusterError(ConnectionError):
    """The cluster failed midway. The message has the cause and the remedy."""


class InputError(ValueError):
    """The input cannot be used. The message names the place and the remedy."""


@dataclass(frozen=True)
class Caveat:
    """A reason to doubt a result: a stable `code` for programs and a `message` for people."""

    code: str
    message: str

    def __str__(self) -> str:
        return self.message


def quoted(value: object) -> str:
    """A user's text, short and with control characters escaped, so that it is safe to print."""
    text = str(value)
    return repr(text if len(text) <= 60 else text[:57] + "...")


def listed(values: Iterable[object], most: int = 20) -> str:
    names = [quoted(value) for value in values]
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def printable(value: object) -> str:
    """A path or another library's message, on one line and without control characters."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))


def as_cell(value: object) -> object:
    """Text that a spreadsheet would take for a formula gets a leading apostrophe."""
    if not isinstance(value, str):
        return value
    return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + printable(value)


def option(keyword: str) -> str:
    """An option as both Python and the command line spell it."""
    return f"{keyword}= (--{keyword.replace('_', '-')})"
