"""Vowpal Wabbit's JSON decision logs, whose every record is an episode of one step."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tdformer.logs.columns.table import Columns
from tdformer.logs.notes import Note
from tdformer.support.messages import InputError, quoted

_WEIGHT, _NO_LABEL = "sample_weight", "(none)"
_CONTEXT = "c"
# Beside the features of a record that has no "c", these describe the event.
_OF_THE_EVENT = ("pdrop", "EventId", "Timestamp", "Version", "VWState", "DeferredAction")
_TEXT_LABEL = re.compile(r"(shared|\d+:[-+.\deE]+:[.\deE-]+)( \S+)? *\|")


@dataclass(frozen=True)
class Decisions:
    """Decisions are a file's steps, the list of actions that all offer, and what to say of it."""

    steps: list[dict[str, Any]]
    offered: str
    notes: list[Note]


def is_decision(record: Any) -> bool:
    return isinstance(record, dict) and record.keys() >= {"_label_cost", "_label_probability"}


def may_hold_decisions(content: bytes) -> bool:
    return b'"_label_cost"' in content and b'"_label_probability"' in content


def refuse_text_format(place: str, lines: Sequence[str]) -> None:
    """Refuse lines such as `1:2:0.4 | a c`, which would pass for a table parted by bars."""
    examples = [line for line in lines if _TEXT_LABEL.match(line)]
    if examples and all("|" in line for line in lines if line.strip()) and examples[0] in lines[:2]:
        raise text_format_error(place)


def text_format_error(place: str) -> InputError:
    return InputError(
        f"{place} is in Vowpal Wabbit's text format, which is not read. Give its JSON decision "
        "log, or a table with the features and the columns action, cost and propensity."
    )


def decisions(place: str, records: Iterable[tuple[int, Any]]) -> Decisions:
    """Turn Vowpal Wabbit's numbered records into steps.

    Records of events that were never activated, or that only report an outcome, are no steps.
    """
    steps, offered, passed_over = [], None, 0
    for number, record in records:
        if not is_decision(record) or record.get("_skipLearn"):
            passed_over += 1
            continue
        context = _context(record)
        choices = context.get("_multi"), sorted(_ranked_actions(record))
        offered = offered or choices
        if choices != offered:
            raise InputError(
                f"In {place}, record {number} offers other actions than the first, or in another "
                "order, so an action's number has no fixed meaning. Give a log with one fixed set."
            )
        steps.append(_step(f"record {number} of {place}", record, context))
    if not steps:
        raise InputError(f"{place} has no decision that was activated. Give a log that has some.")

    # Features are sparse. Without any, every decision is made in the same state.
    absent = {name: _absent(x) for step in steps for name, x in step.items() if _is_feature(name)}
    defaults = dict(sorted(absent.items())) or {_CONTEXT: 0}
    if any(_WEIGHT in step for step in steps):
        defaults[_WEIGHT] = 1.0
    notes = [Note("no_decisions", rows=passed_over)] if passed_over else []
    return Decisions([defaults | x for x in steps], json.dumps(offered, sort_keys=True), notes)


def with_same_columns(files: Sequence[Columns]) -> list[Columns]:
    """Give each file's decisions the features, and the weights, that only other files have."""
    homes = {name: file for file in files for name in file.names}
    features = sorted(filter(_is_feature, homes)) or [_CONTEXT]
    names = [*features, *(x for x in homes if not _is_feature(x) and x != _CONTEXT)]

    def fetch(file: Columns, name: str) -> NDArray[Any]:
        if name in file.names:
            return file.array(name)
        rows = len(file.array("action"))
        if not _is_feature(name):
            return np.full(rows, 1.0 if name == _WEIGHT else np.nan)
        example = homes[name].array(name)
        return np.full((rows, *example.shape[1:]), _NO_LABEL if example.dtype.kind == "U" else 0)

    return [replace(file, names=names, fetch=partial(fetch, file)) for file in files]


def _has_own_context(record: dict[str, Any]) -> bool:
    """Tell the layout of `--dsjson` from that of `--json`, which has its features at the top."""
    return "_multi" not in record and (isinstance(record.get("c"), dict) or _is_ranked(record))


def _is_ranked(record: dict[str, Any]) -> bool:
    return isinstance(record.get("a"), list) and all(isinstance(x, int) for x in record["a"])


def _ranked_actions(record: dict[str, Any]) -> list[int]:
    return record["a"] if _is_ranked(record) else []


def _context(record: dict[str, Any]) -> dict[str, Any]:
    if _has_own_context(record):
        return record.get("c") or {}
    of_the_event = (*_OF_THE_EVENT, *(("a", "p", "o") if _is_ranked(record) else ()))
    return {key: x for key, x in record.items() if key not in of_the_event}


def _step(place: str, record: dict[str, Any], context: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(record["_label_cost"], int | float):
        raise InputError(f"The cost in {place} is no number. Give it one.")
    step = {key: x for key, x in record.items() if not isinstance(x, dict | list)}
    step |= {"action": _action(place, record), "terminated": True, "truncated": False}
    # An event that was dropped from the log with chance p stands for 1 / (1 − p) events.
    if dropped := record.get("pdrop"):
        if not (isinstance(dropped, float) and 0 < dropped < 1):
            raise InputError(
                f"'pdrop' is {quoted(dropped)} in {place}. Give the chance that such an event is "
                "dropped, from 0 to below 1."
            )
        step[_WEIGHT] = 1 / (1 - dropped)
    return step | dict(_features(_CONTEXT, context))


def _action(place: str, record: dict[str, Any]) -> Any:
    """Return the chosen action's number, which counts from 1."""
    if "_label_Action" in record:
        return record["_label_Action"]
    if ranked := _ranked_actions(record):
        return ranked[0]
    if isinstance(record.get("_labelIndex"), int):
        return record["_labelIndex"] + 1
    raise InputError(f"No action is chosen in {place}. Give it '_label_Action'.")


def _is_feature(name: str) -> bool:
    return name.startswith(f"{_CONTEXT}.")


def _absent(example: Any) -> Any:
    if isinstance(example, str):
        return _NO_LABEL
    return [0] * len(example) if isinstance(example, list) else 0


def _features(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A namespace may be a list of objects. Names that start with `_` are not features."""
    if isinstance(value, Mapping):
        for key in (x for x in value if not x.startswith("_")):
            yield from _features(f"{name}.{key}", value[key])
    elif isinstance(value, list) and any(isinstance(part, Mapping) for part in value):
        for part in value:
            yield from _features(name, part)
    elif value not in (None, []):
        yield name, value
