"""The chart of a search by `tune`: the value of each setting that was tried."""

import math
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator
from scipy.interpolate import griddata

from tdformer.control.tuning.family import Range
from tdformer.control.tuning.tuned import Tuned
from tdformer.logs.columns import Flags, Floats
from tdformer.report.charts import finished, measure, short
from tdformer.report.figures import panels

_PANELS_IN_A_ROW = 3
_SHOWN_SHARE = 0.85  # of the values, from the best. An unstable loop's would flatten all the others
_GRID = 120
_RED = "#c0392b"
_CHOSEN: dict[str, Any] = {"marker": "*", "s": 190, "color": "#ffb000", "edgecolors": "k"}


class _Points(NamedTuple):
    """Points are the settings that gave a value. `values` stop at the worst that is shown."""

    settings: dict[str, Floats]
    values: Floats
    is_admitted: Flags
    is_chosen: Flags


def search_chart(found: Tuned) -> bytes:
    """Draw a map over two parameters, and otherwise the value against each."""
    points = _points(found)
    names = list(points.settings)
    label = measure(*found.comparison.results.values())
    figure = _map(found, points, label) if len(names) == 2 else _profiles(found, points, label)
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(
        handles, labels, loc="outside upper center", ncols=4, frameon=False, fontsize="small"
    )
    return finished(figure)


def _points(found: Tuned) -> _Points:
    search = found._search
    trials = search.trials
    merits = search.sign * np.array([trial.value for trial in trials])
    is_chosen = np.array([trial.setting == found.parameters for trial in trials])
    worst_shown = min(np.quantile(merits, 1 - _SHOWN_SHARE), merits[is_chosen].min())
    return _Points(
        settings={name: np.array([x.setting[name] for x in trials]) for name in search.ranges},
        values=search.sign * merits.clip(min=worst_shown),
        is_admitted=np.array([search.standing(trial)[0] == 0 for trial in trials]),
        is_chosen=is_chosen,
    )


def _map(found: Tuned, points: _Points, label: str) -> Figure:
    figure, (panel,) = panels(1)
    figure.set_size_inches(5.6, 4.2)
    search = found._search
    (across, x_range), (up, y_range) = search.ranges.items()
    x, y = points.settings.values()
    grid = np.linspace(0, 1, _GRID)
    tried = np.column_stack([_shares(x_range, x), _shares(y_range, y)])
    spans_an_area = np.linalg.matrix_rank(tried - tried[0]) == 2
    surface = griddata(
        tried,
        points.values,
        tuple(np.meshgrid(grid, grid)),
        "linear" if spans_an_area else "nearest",
    )
    colours = "viridis" if search.sign > 0 else "viridis_r"  # better is brighter
    mesh = panel.pcolormesh(_values(x_range, grid), _values(y_range, grid), surface, cmap=colours)
    figure.colorbar(mesh, label=label, extend="min" if search.sign > 0 else "max")
    _mark(panel, x, y, points)
    if search.failures:
        failed = [[each.setting[name] for each in search.failures] for name in (across, up)]
        panel.plot(*failed, "x", color="0.4", label="failed", clip_on=False)
    _scale(panel, "x", across, x_range)
    _scale(panel, "y", up, y_range)
    return figure


def _profiles(found: Tuned, points: _Points, label: str) -> Figure:
    search = found._search
    count = len(search.ranges)
    columns = min(count, _PANELS_IN_A_ROW)
    figure, every = panels(columns, rows=math.ceil(count / columns))
    for panel, (name, extent) in zip(every, search.ranges.items(), strict=False):
        x = points.settings[name]
        if count == 1:
            order = x.argsort()
            panel.plot(x[order], points.values[order], color="0.6", lw=1, zorder=0)
        _mark(panel, x, points.values, points)
        if search.failures:
            failed = [each.setting[name] for each in search.failures]
            on_axis = panel.get_xaxis_transform()
            panel.plot(
                failed, [0.03] * len(failed), "x", color="0.4", label="failed", transform=on_axis
            )
        _scale(panel, "x", name, extent)
        panel.set_ylabel(label)
    for spare in every[count:]:
        spare.remove()
    if count == 1:
        figure.set_size_inches(5.6, 3.6)
    return figure


def _mark(panel: Axes, x: Floats, y: Floats, points: _Points) -> None:
    kinds: list[tuple[str, Flags, dict[str, Any]]] = [
        ("tried", points.is_admitted, {"s": 12, "color": "k", "edgecolors": "w"}),
        ("ruled out", ~points.is_admitted, {"s": 12, "color": _RED, "edgecolors": "w"}),
        ("chosen", points.is_chosen, _CHOSEN),
    ]
    for label, rows, style in kinds:
        if rows.any():
            panel.scatter(x[rows], y[rows], label=label, linewidths=0.4, clip_on=False, **style)


def _scale(panel: Axes, direction: str, name: str, extent: Range) -> None:
    scale = "log" if extent.is_logarithmic else "linear"
    limits = extent.low, extent.high
    panel.set(**{f"{direction}scale": scale, f"{direction}label": short(name)})
    panel.set(**{f"{direction}lim": limits})
    if extent.is_logarithmic:  # the usual labels are set as mathematics, which the page turns off
        axis = panel.xaxis if direction == "x" else panel.yaxis
        is_wide = extent.high > 1000 * extent.low
        axis.set_major_locator(LogLocator(subs=(1,) if is_wide else (1, 2, 5)))
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter("")


def _shares(extent: Range, values: Floats) -> Floats:
    """Return how far up the range each value lies, from 0 to 1, on the range's own scale."""
    if extent.is_logarithmic:
        return np.log(values / extent.low) / math.log(extent.high / extent.low)
    return (values - extent.low) / (extent.high - extent.low)


def _values(extent: Range, shares: Floats) -> Floats:
    return np.array([extent.at(share) for share in shares])
