"""Join what the reader said of each piece into what it would say of the whole."""

import re
from collections.abc import Iterable

from tdformer._messages import Caveat

# Quoted text is the user's, and is matched only to be passed over.
_COUNT = re.compile(
    r"""'[^']*'|"[^"]*"|(\d[\d,]*)(?= (?:cut-off |earlier |empty )?(?:row|episode|place)s?\b)"""
)


def joined_notes(notes: Iterable[str]) -> tuple[str, ...]:
    """Notes that differ only in their counts and their first example become one."""
    kinds: dict[str, str] = {}
    for note in notes:
        kind = _with_counts(note, None).replace("episodes", "episode")
        kind = re.sub(r", first .*", "", kind)
        kinds[kind] = _added(kinds[kind], note) if kind in kinds else note
    return tuple(kinds.values())


def joined_caveats(caveats: Iterable[Caveat]) -> tuple[Caveat, ...]:
    kinds: dict[str, str] = {}
    for caveat in caveats:
        known = kinds.get(caveat.code)
        kinds[caveat.code] = caveat.message if known is None else _added(known, caveat.message)
    return tuple(Caveat(*entry) for entry in kinds.items())


def _counts(text: str) -> list[int]:
    return [int(number.replace(",", "")) for number in _COUNT.findall(text) if number]


def _with_counts(text: str, counts: list[int] | None) -> str:
    written = (f"{count:,}" for count in counts or ())
    return _COUNT.sub(lambda found: next(written, "") if found[1] else found[0], text)


def _added(first: str, other: str) -> str:
    if len(_counts(first)) != len(_counts(other)):
        return first
    totals = [a + b for a, b in zip(_counts(first), _counts(other), strict=True)]
    return _with_counts(first, totals).replace("cut-off episode has", "cut-off episodes has")
