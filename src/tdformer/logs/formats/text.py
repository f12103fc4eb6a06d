"""The bytes of a text file, decompressed and in UTF-8."""

import bz2
import codecs
import gzip
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tdformer._messages import InputError
from tdformer.logs.limits import LONGEST_LINE, Budget

COMPRESSED: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open}


def read_text(path: Path, by_lines: bool = True) -> bytes:
    budget, blocks, line = Budget(path), [], 0
    with COMPRESSED.get(path.suffix.lower(), open)(path, "rb") as file:
        while block := file.read(2**20):
            budget.spend(len(block))
            last_break = max(block.rfind(b"\n"), block.rfind(b"\r"))
            line = line + len(block) if last_break < 0 else len(block) - last_break
            if by_lines and line > LONGEST_LINE:
                raise InputError(
                    f"{budget.place} has a line of over {LONGEST_LINE >> 20} MB, which is the "
                    "limit. Give one line per step."
                )
            blocks.append(block)
    return _as_utf8(b"".join(blocks)).removeprefix(codecs.BOM_UTF8)


def _as_utf8(content: bytes) -> bytes:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16").encode()
    if b"\0" in content[:2] and b"\0\0" not in content[:4]:
        return content.decode("utf-16-be" if content[0] == 0 else "utf-16-le").encode()
    try:
        content.isascii() or content.decode()
    except UnicodeDecodeError:
        return content.decode("cp1252").encode()
    return content
