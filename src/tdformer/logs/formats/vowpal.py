"""Vowpal Wabbit's JSON decision logs, whose every record is an episode of one step."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tdformer._messages import InputError


def is_decision(record: Any) -> bool:
    return isinstance(record, dict) and record.keys() >= {"_label_cost", "_label_probability"}


def as_steps(place: str, records: Iterable[tuple[int, Any]]) -> list[dict[str, Any]]:
    """Turn Vowpal Wabbit's records into steps.

    Records of events that were never activated, or that only report an outcome, are no steps.
    """
    steps, offered = [], None
    for number, record in records:
        if not is_decision(record) or record.get("_skipLearn"):
            continue
        context = record.get("c", {})
        choices = context.get("_multi"), sorted(record.get("a", ()))
        if choices != (offered := offered or choices):
            raise InputError(
                f"In {place}, record {number} offers other actions than the first, or in another "
                "order, so an action's number has no fixed meaning. Give a log with one fixed set."
            )
        if not isinstance(record["_label_cost"], int | float):
            raise InputError(f"In {place}, the cost of record {number} is no number. Give it one.")
        plain = {key: x for key, x in record.items() if not isinstance(x, dict | list)}
        action = record["_label_Action"] if "_label_Action" in record else record["a"][0]
        own = {"action": action, "terminated": True, "truncated": False}
        steps.append(plain | own | dict(_features("c", context)))
    # Features are sparse. Without any, every decision is made in the same state.
    absent = {
        name: "(none)" if isinstance(x, str) else [0] * len(x) if isinstance(x, list) else 0
        for step in steps
        for name, x in step.items()
        if name.startswith("c.")
    }
    return [(dict(sorted(absent.items())) or {"c": 0}) | step for step in steps]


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
