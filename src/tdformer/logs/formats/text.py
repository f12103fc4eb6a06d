"""The bytes of a text file, decompressed and in UTF-8."""

import bz2
import codecs
import gzip
import json
from collections.abc import Callable, Generator, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import chardet

from tdformer._messages import InputError
from tdformer.logs.limits import LONGEST_LINE, Budget

COMPRESSED: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open}
_ENCODINGS = ("utf-8", "utf-8-sig", "cp1252")
_READ_BYTES = 2**20


def read_text(path: Path, by_lines: bool = True) -> bytes:
    return _as_utf8(b"".join(_contents(path, by_lines)))


def text_blocks(path: Path, least_bytes: int) -> Generator[bytes]:
    """Yield whole lines, about that many bytes at a time. No block ends between quotes."""
    pending: list[bytes] = []
    size, quotes = 0, 0
    for part in _contents(path, True, min(least_bytes, _READ_BYTES)):
        end = _last_break(part, quotes) if size >= least_bytes else 0
        if end:
            yield _as_utf8(b"".join([*pending, part[:end]]))
            pending, size, quotes, part = [], 0, 0, part[end:]
        pending.append(part)
        size, quotes = size + len(part), quotes + part.count(b'"')
    if size:
        yield _as_utf8(b"".join(pending))


def _last_break(part: bytes, quotes_before: int) -> int:
    """Return where the last line that is not inside quotes ends, or 0."""
    mark = b"\n" if b"\n" in part else b"\r"
    end, quotes = len(part), quotes_before + part.count(b'"')
    while (earlier := part.rfind(mark, 0, end)) >= 0:
        end, quotes = earlier, quotes - part.count(b'"', earlier, end)
        if quotes % 2 == 0:
            return end + 1
    return 0


def _contents(path: Path, by_lines: bool, size: int = _READ_BYTES) -> Iterator[bytes]:
    """Yield a file's contents in parts. Those of UTF-16 are already UTF-8."""
    budget, line = Budget(path), 0
    with COMPRESSED.get(path.suffix.lower(), open)(path, "rb") as file:
        head = file.read(size)
        parts: Iterator[bytes] = chain([head], iter(lambda: file.read(size), b""))
        if not (wide := json.detect_encoding(head)).startswith("utf-8"):
            parts = (text.encode() for text in codecs.iterdecode(parts, wide))
        for part in parts:
            budget.spend(len(part))
            last_break = max(part.rfind(b"\n"), part.rfind(b"\r"))
            line = line + len(part) if last_break < 0 else len(part) - last_break
            if by_lines and line > LONGEST_LINE:
                raise InputError(
                    f"{budget.place} has a line of over {LONGEST_LINE >> 20} MB, which is the "
                    "limit. Give one line per step."
                )
            yield part


def _as_utf8(content: bytes) -> bytes:
    found = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS)
    return content.decode(found["encoding"] or "utf-8-sig", errors="replace").encode()
