"""Where a policy acts unlike the log, where its gain comes from, and where the log is thin."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tdformer.evaluation.api.result import Result
from tdformer.evaluation.api.steps import SampledSteps
from tdformer.evaluation.infer.conditions import Condition, Table, best_condition, bins
from tdformer.logs.columns import Floats

_RANGES, _LABELS = 5, 8
_ALIKE = 0.5  # in standard deviations, as the root mean square over a continuous action's entries


class Bar(NamedTuple):
    """The steps with a label or in a range. `length` is from −1 to 1."""

    name: str
    text: str
    length: float


class Split(NamedTuple):
    column: str | None
    bars: list[Bar]


def departures(steps: SampledSteps, name: str, result: Result) -> dict[str, Split]:
    """Each of the three is split by the column that tells most about it."""
    table, actions = steps.schema.table(steps.states.numpy()), steps.actions
    policy, critic = steps.decisions[name], result._require_function().critic
    slopes = critic.split(steps.states)[1]
    gains = (slopes * (policy.mean - actions.embed(steps.taken))).sum(dim=1).nan_to_num()
    if policy.draws is None:
        ours, theirs = policy.mean, actions.embed(steps.taken)
        changes, alike = ours - theirs, (ours * theirs).sum(dim=1)
    else:
        ours, theirs = policy.draws[policy.index], steps.taken
        changes = actions.standardised(ours) - actions.standardised(theirs)
        alike = torch.le(changes.square().mean(dim=1), _ALIKE**2).double()

    def acting(rows: Tensor) -> tuple[str, float]:
        change = changes[rows].mean(dim=0)
        k = int((change if actions.labels else change.abs()).argmax())
        own, logged = float(ours[rows, k].mean()), float(theirs[rows, k].mean())
        if actions.labels:
            return f"action {actions.labels[k]}: {own:.0%}, logged {logged:.0%}", float(change[k])
        entry = f"entry {k}: " * (len(change) > 1)
        return f"{entry}{own:.3g}, logged {logged:.3g}", abs(float(change[k]))

    def gaining(rows: Tensor) -> tuple[str, float]:
        gain = float(gains[rows] @ steps.weights[rows])
        return f"{gain:+.3g}", gain

    def matching(rows: Tensor) -> tuple[str, float]:
        share, count = float(alike[rows].mean()), float(rows.double().mean()) * result.transitions
        return f"{share:.0%} of {float(f'{count:.2g}'):,.0f} steps", share

    return {
        "acting": _bars(table, changes.numpy(), acting),
        "gaining": _bars(table, gains[:, None].numpy(), gaining),
        "matching": _bars(table, alike.numpy()[:, None], matching),
    }


def _bars(table: Table, targets: Floats, measure: Callable[[Tensor], tuple[str, float]]) -> Split:
    groups = {"everywhere": np.ones(len(targets), bool)}
    if best := best_condition(table, targets, len(targets) // 20 + 1, bands=True)[0]:
        parts = bins(table, best.column, _RANGES if best.label is None else _LABELS)
        groups = {_named(part): rows for part in parts if (rows := part.holds(table)).any()}
    found = {name: measure(torch.from_numpy(rows)) for name, rows in groups.items()}
    longest = max(abs(length) for _, length in found.values()) or 1
    bars = [Bar(name, text, length / longest) for name, (text, length) in found.items()]
    return Split(best.column if best else None, bars)


def _named(part: Condition) -> str:
    if part.label is not None:
        return part.label
    if math.isinf(part.low):
        return f"up to {part.high:.12g}"
    return (
        f"over {part.low:.12g}" if math.isinf(part.high) else f"{part.low:.12g} to {part.high:.12g}"
    )
