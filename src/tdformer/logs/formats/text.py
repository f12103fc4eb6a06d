"""The contents of a text file, decompressed and in UTF-8."""

import bz2
import gzip
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from itertools import filterfalse, islice
from pathlib import Path
from typing import Any

import chardet

from tdformer.logs.limits import LONGEST_LINE, Budget
from tdformer.support.messages import InputError, printable

COMPRESSED: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open}
_ENCODINGS = (
    "ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252",
)  # fmt: skip
_READ_SIZE = 2**20
_SAMPLED_PARTS, _SAMPLED_SIZE = 16, 2**16


def read_text(path: Path, by_lines: bool = True) -> bytes:
    return b"".join(_contents(path, by_lines))


def text_blocks(path: Path, least_bytes: int) -> Generator[bytes]:
    """Yield whole lines, about that many bytes at a time. No block ends between quotes."""
    pending: list[bytes] = []
    size, quotes = 0, 0
    for part in _contents(path, by_lines=True, size=min(least_bytes, _READ_SIZE)):
        end = _last_break(part, quotes) if size >= least_bytes else 0
        if end:
            yield b"".join([*pending, part[:end]])
            pending, size, quotes, part = [], 0, 0, part[end:]
        pending.append(part)
        size, quotes = size + len(part), quotes + part.count(b'"')
    if size:
        yield b"".join(pending)


def _last_break(part: bytes, quotes_before: int) -> int:
    """Return where the last line that is not inside quotes ends, or 0."""
    mark = b"\n" if b"\n" in part else b"\r"
    end, quotes = len(part), quotes_before + part.count(b'"')
    while (earlier := part.rfind(mark, 0, end)) >= 0:
        end, quotes = earlier, quotes - part.count(b'"', earlier, end)
        if quotes % 2 == 0:
            return end + 1
    return 0


def _contents(path: Path, by_lines: bool, size: int = _READ_SIZE) -> Iterator[bytes]:
    """Yield a file's text in parts of `size` characters, as the UTF-8 that Arrow parses."""
    line_length = 0
    try:
        for text in _parts(path, size, mode="rt", encoding=_encoding(path), newline=""):
            part = text.encode()
            last_break = max(part.rfind(b"\n"), part.rfind(b"\r"))
            line_length = line_length + len(part) if last_break < 0 else len(part) - last_break
            if by_lines and line_length > LONGEST_LINE:
                raise InputError(
                    f"{printable(path)} has a line of over {LONGEST_LINE >> 20} MB, which is the "
                    "limit. Give one line per step."
                )
            yield part
    except UnicodeError as error:
        raise _undecodable(path) from error


def _encoding(path: Path) -> str:
    """Ask chardet for the whole file's encoding.

    Its sample passes over stretches of ASCII, since a first accent may come after gigabytes.
    """
    with closing(_parts(path, _SAMPLED_SIZE, mode="rb")) as parts:
        sample = [next(parts, b""), *islice(filterfalse(bytes.isascii, parts), _SAMPLED_PARTS)]
    found = chardet.detect(
        b"".join([*sample, b"\n"]),  # or a last accent would pass for a cut-off character
        max_bytes=(_SAMPLED_PARTS - 1) * _SAMPLED_SIZE,
        include_encodings=_ENCODINGS,
        no_match_encoding=None,
    )
    if found["encoding"] is None:
        raise _undecodable(path)
    return found["encoding"]


def _parts(path: Path, size: int, **how: str) -> Generator[Any]:
    budget = Budget(path)
    with COMPRESSED.get(path.suffix.lower(), open)(path, **how) as file:
        while part := file.read(size):
            budget.spend(len(part))
            yield part


def _undecodable(path: Path) -> InputError:
    return InputError(
        f"Cannot read {printable(path)} as text: it is not in one encoding throughout, of UTF-8, "
        "UTF-16 and Windows-1252. Check that it is complete, and save it as UTF-8."
    )
