"""Where a policy acts unlike the log, where its gain comes from, and where the log is thin."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import fdtri
from torch import Tensor

from tdformer.evaluation.infer.conditions import Condition, Table, best_condition, bins
from tdformer.evaluation.results.result import Result
from tdformer.evaluation.results.steps import SampledSteps
from tdformer.logs.columns import Flags, Floats

_RANGES, _LABELS = 5, 8
_THIN = 0.5  # of the largest share of steps that match
_SURE = 0.999  # that rows differ, since their column was picked as the one that tells most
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
    """Each of the three is split by the column that tells most about it, if its rows differ."""
    table, actions = steps.schema.table(steps.states.numpy()), steps.actions
    policy, critic = steps.decisions[name], result._require_function().critic
    slopes = critic.split(steps.states)[1]
    gains = (slopes * (policy.mean - actions.embed(steps.taken))).sum(dim=1).nan_to_num()
    gains *= result._sign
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

    found = {
        "acting": _bars(table, changes.numpy(), acting),
        "gaining": _bars(table, gains[:, None].numpy(), gaining),
        "matching": _bars(table, alike.numpy()[:, None], matching),
    }
    # The log is thin only where it follows the policy far less than it does elsewhere.
    if min(bar.length for bar in found["matching"].bars) > _THIN or not found["matching"].column:
        del found["matching"]
    return found if changes.any() else {}


def _bars(table: Table, targets: Floats, measure: Callable[[Tensor], tuple[str, float]]) -> Split:
    groups = {"everywhere": np.ones(len(targets), bool)}
    if best := best_condition(table, targets, len(targets) // 20 + 1, bands=True)[0]:
        parts = bins(table, best.column, _RANGES if best.label is None else _LABELS)
        split = {_named(part): rows for part in parts if (rows := part.holds(table)).any()}
        groups = split if _differ(targets, list(split.values())) else groups
    found = {name: measure(torch.from_numpy(rows)) for name, rows in groups.items()}
    longest = max(abs(length) for _, length in found.values()) or 1
    bars = [Bar(name, text, length / longest) for name, (text, length) in found.items()]
    return Split(best.column if best and len(bars) > 1 else None, bars)


def _differ(targets: Floats, groups: list[Flags]) -> bool:
    """Whether the groups' means differ beyond chance, by an F test of each target."""
    centred, freedom = targets - targets.mean(axis=0), (len(groups) - 1, len(targets) - len(groups))
    between = np.sum([centred[rows].sum(axis=0) ** 2 / rows.sum() for rows in groups], axis=0)
    within = np.square(centred).sum(axis=0) - between
    return bool(
        min(freedom) > 0
        and (between * freedom[1] > fdtri(*freedom, _SURE) * within * freedom[0] + 1e-12).any()
    )


def _named(part: Condition) -> str:
    if part.label is not None:
        return part.label
    if math.isinf(part.low):
        return f"up to {part.high:.12g}"
    return (
        f"over {part.low:.12g}" if math.isinf(part.high) else f"{part.low:.12g} to {part.high:.12g}"
    )
