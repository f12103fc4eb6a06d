"""What a page shows of a model: its paths beside the logged ones, and its backtest."""

from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from tdformer.api.model.backtest import Backtest
from tdformer.logs.columns import Floats, Integers
from tdformer.report.charts import finished, short
from tdformer.report.figures import panels
from tdformer.world.tracks import Column, Contrast

_MODEL, _LOGGED = "#1f77b4", "#556070"
_LEAST_RUNS = 0.05  # the share that must still be going, for a step to be drawn
_LABELS_SHOWN = 6


class Chart(NamedTuple):
    name: str
    image: bytes


def about_paths(contrast: Contrast, most: int) -> dict[str, Any]:
    """Chart the columns of the state and then of the action, or the `most` that differ most."""
    imagined, logged, columns = contrast
    ours, theirs = imagined.cells, logged.cells
    gaps = np.array([_gap(ours[..., k], theirs[..., k]) for k in range(len(columns))])
    shown = np.sort(np.argsort(-gaps, kind="stable")[:most])
    charts = []
    for k in shown:
        figure, panel = _chart(columns[k], "steps from the start")
        _draw_runs(panel, logged.steps, theirs[..., k], columns[k], is_logged=True)
        _draw_runs(panel, imagined.steps, ours[..., k], columns[k], is_logged=False)
        charts.append(Chart(columns[k].name, _with_legend(figure)))
    return {"charts": charts, "left_out": len(columns) - len(shown)}


def about_backtest(test: Backtest, most: int) -> dict[str, Any]:
    """Tabulate each column, and chart the `most` numbers that are forecast worst."""
    held, linear = test.baselines["last value"][-1], test.baselines["linear"][-1]
    errors = test.errors[-1]
    numbers = [k for k, x in enumerate(test._columns) if not (x.labels or k in test._exogenous)]
    shares = errors / np.where(held > 0, held, np.inf)
    shown = sorted(sorted(numbers, key=lambda k: -shares[k])[:most])
    rows = [
        (column.name, errors[k], held[k], linear[k], test.coverage[-1, k])
        for k, column in enumerate(test._columns)
        if k in shown or (column.labels and k not in test._exogenous)
    ]
    return {
        "steps": len(test.errors),
        "starts": test.starts,
        "rows": rows,
        "has_labels": any(x.labels for x in test._columns),
        "charts": [Chart(test._columns[k].name, _forecasts(test, k)) for k in shown],
        "left_out": len(numbers) - len(shown),
    }


def _gap(ours: Floats, theirs: Floats) -> float:
    ours, theirs = ours[np.isfinite(ours)], theirs[np.isfinite(theirs)]
    if not (len(ours) and len(theirs)):
        return 0.0
    spread = np.hypot(ours.std(), theirs.std()) or 1.0
    return float(np.hypot(ours.mean() - theirs.mean(), ours.std() - theirs.std()) / spread)


def _draw_runs(
    panel: Axes, steps: Integers, cells: Floats, column: Column, is_logged: bool
) -> None:
    """Draw the median and 90% band of some runs, (runs, T), or the shares of their labels."""
    is_drawn = np.isfinite(cells).mean(axis=0) >= _LEAST_RUNS
    if not is_drawn.any():
        return
    steps, cells = steps[is_drawn], cells[:, is_drawn]
    style: dict[str, Any] = {"lw": 1.2, "ls": "--"} if is_logged else {"lw": 1.8}
    style["marker"] = "." if len(steps) < 15 else None
    if not column.labels:
        name, colour = ("logged", _LOGGED) if is_logged else ("simulated", _MODEL)
        low, median, high = np.nanquantile(cells, [0.05, 0.5, 0.95], axis=0)
        panel.fill_between(steps, low, high, color=colour, alpha=0.17, lw=0)
        panel.plot(steps, median, color=colour, label=name, **style)
        return
    counts = np.bincount(cells[np.isfinite(cells)].astype(int))
    for place in np.argsort(-counts, kind="stable")[: min(_LABELS_SHOWN, (counts > 0).sum())]:
        shares = (cells == place).sum(axis=0) / np.isfinite(cells).sum(axis=0)
        label = None if is_logged else f" {short(str(column.labels[place]), 14)}"
        panel.plot(steps, shares, color=f"C{place % 10}", label=label, **style)
    panel.set(ylabel="share of runs (dashed: logged)", ylim=(-0.03, 1.03))


def _forecasts(test: Backtest, place: int) -> bytes:
    """Draw one forecast after another over a measured run."""
    figure, panel = _chart(test._columns[place], "steps along a measured run")
    measured, ahead = test._measured[:, place], len(test.errors)
    panel.plot(measured, color="#1c2430", lw=0.9, label="measured", zorder=3)
    for window, bands in enumerate(test._windows[..., place]):
        start = window * ahead
        mean, low, high = (np.append(measured[start], x) for x in bands)
        steps = start + np.arange(ahead + 1)
        panel.fill_between(steps, low, high, color=_MODEL, alpha=0.17, lw=0)
        label = None if window else "forecast, from each dot"
        panel.plot(steps, mean, color=_MODEL, lw=2, marker="o", ms=4, markevery=[0], label=label)
    return _with_legend(figure)


def _chart(column: Column, along: str) -> tuple[Figure, Axes]:
    figure, (panel,) = panels(1)
    figure.set_size_inches(4.6, 2.9)
    panel.set_title(short(column.name), loc="left", fontsize="medium", fontweight="bold")
    panel.set_xlabel(along)
    panel.xaxis.set_major_locator(MaxNLocator(7, integer=True))
    return figure, panel


def _with_legend(figure: Figure) -> bytes:
    if figure.axes[0].get_legend_handles_labels()[0]:
        figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize="small")
    return finished(figure)
