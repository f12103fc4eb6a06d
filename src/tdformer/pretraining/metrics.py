"""The record of a run: for each report and seed, a few numbers."""

import csv
import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tdformer.support.arrays import Array, library_of
from tdformer.support.messages import InputError, listed

Measure = Callable[[Any], Mapping[str, float]]
Metrics = dict[str, Tensor]

_OWN = ("step", "seed", "loss", "gradient_norm", "skipped")


def summarise(step: int, losses: list[Array], norms: list[Array]) -> Metrics:
    """One report, (1, seeds), from the steps since the last."""
    loss, norm = (
        torch.as_tensor(library_of(x[0]).stack(x)).cpu().double() for x in (losses, norms)
    )
    taken = norm.isfinite()
    report = {
        "step": torch.full_like(loss[0], step),
        "loss": loss.where(taken, torch.nan).nanmean(dim=0),
        "gradient_norm": norm.where(taken, torch.nan).nanmean(dim=0),
        "skipped": (~taken).double().mean(dim=0),
    }
    return {name: row[None] for name, row in report.items()}


def measured(measure: Measure, models: dict[int, Any]) -> Metrics:
    found = [measure(model) for model in models.values()]
    if not all(
        isinstance(name, str) and name.isidentifier() and name not in _OWN for name in found[0]
    ):
        raise InputError(
            f"measure= returned the names {listed(found[0])}. Give identifiers other than "
            f"{listed(_OWN)}."
        )
    return {
        name: torch.tensor(
            [[float(torch.as_tensor(each[name]).detach()) for each in found]]
        ).double()
        for name in found[0]
    }


def extended(metrics: Metrics, report: Metrics) -> Metrics:
    """A measure that one of the two lacks is NaN there."""
    if not metrics:
        return report
    return {
        name: torch.cat([part.get(name, part["step"] * torch.nan) for part in (metrics, report)])
        for name in metrics | report
    }


def as_csv(metrics: Metrics, seeds: Sequence[int]) -> bytes:
    names = [*_OWN[2:], *sorted(set(metrics) - set(_OWN))]
    cells = torch.stack([metrics[name] for name in names], dim=-1).tolist()
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(["step", "seed", *names])
    for step, report in zip(metrics["step"][:, 0].long().tolist(), cells, strict=True):
        writer.writerows([step, seed, *row] for seed, row in zip(seeds, report, strict=True))
    return text.getvalue().encode()
