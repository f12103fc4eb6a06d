"""The report's charts, as PNG bytes."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text

from tdformer._messages import printable
from tdformer.evaluation.api.result import Result
from tdformer.evaluation.infer.choice import Answer
from tdformer.logs.columns import Floats
from tdformer.report.figures import as_png, panels

_POINTS = 4000
_COLOURS = {"answer": "#1c2430", "doubtful": "#c77700", "td": "#1f77b4", "model": "#2b9a5b"}
_COLOURS |= {"importance": "#9467bd", "doubly-robust": "#d6457a"}


def intervals(results: Mapping[str, Result]) -> bytes:
    """Each policy's answer, with that of each estimator under it."""
    shown = {name: x for name, x in results.items() if x.interval}
    kinds = list(
        dict.fromkeys(k for x in shown.values() if len(x.estimates) > 1 for k in x.estimates)
    )
    figure, panel = _chart()
    figure.set_size_inches(5.4, 1.1 + len(shown) * (0.3 + 0.08 * len(kinds)))
    for row, result in enumerate(shown.values()):
        own = {"doubtful" if result.warnings else "answer": Answer(result.value, result.interval)}
        own |= result.estimates if len(result.estimates) > 1 else {}
        for kind, (value, ends) in own.items():
            if value is not None and ends:
                place = kinds.index(kind) + 1 if kind in kinds else 0
                colour = _COLOURS[kind]
                height = row + 0.7 * place / (len(kinds) + 1)
                panel.plot(ends, [height] * 2, color=colour, lw=1 if place else 3, label=kind)
                panel.plot(value, height, "o", color=colour, ms=3 if place else 7)
    if logged := shown.get("logged"):
        panel.axvline(logged.value or 0, color="0.6", lw=0.8, ls=":", zorder=0)
    panel.set_yticks(range(len(shown)), [_short(name, 22) for name in shown])
    panel.set(xlabel="value", ylim=(len(shown) - 0.3, -0.5))
    lines = {line.get_label(): line for line in panel.lines}
    names = [name for name in _COLOURS if name in lines]
    layout: dict[str, Any] = {"loc": "outside upper center", "ncols": 3, "frameon": False}
    figure.legend([lines[name] for name in names], names, fontsize="small", **layout)
    return _finished(figure)


def values_over_states(columns: dict[str, np.ndarray], values: Floats) -> bytes:
    """Against one column, or in colour over two."""
    figure, panel = _chart()
    shown = _thinned(len(values))
    (name, x), *second = [
        (_short(name), _positions(panel, i, column)[shown])
        for i, (name, column) in enumerate(columns.items())
    ]
    if second:
        points = panel.scatter(x, second[0][1], c=values[shown], s=9, linewidths=0)
        figure.colorbar(points, label="value")
    else:
        panel.scatter(x, values[shown], s=12, linewidths=0)
    panel.set(xlabel=name, ylabel=second[0][0] if second else "value")
    return _finished(figure)


def along_episodes(curves: dict[str, Floats]) -> bytes:
    figure, panel = _chart()
    for (label, values), style in zip(curves.items(), ("-", "--"), strict=False):
        panel.plot(values, style, label=label, marker="." if len(values) < 40 else "")
    panel.set(xlabel="steps into the episode", ylabel="value")
    panel.legend(frameon=False)
    return _finished(figure)


def predicted_against_realised(predicted: Floats, realised: Floats) -> bytes:
    figure, panel = _chart()
    shown = _thinned(len(predicted))
    panel.scatter(predicted[shown], realised[shown], s=6, color="0.7", linewidths=0)
    tenths = np.array_split(np.argsort(predicted), min(10, len(predicted)))
    means = np.array([[predicted[part].mean(), realised[part].mean()] for part in tenths])
    panel.axline((means[0, 0], means[0, 0]), slope=1, color="0.2", lw=0.8, label="perfect")
    panel.plot(*means.T, "o", label="mean of each tenth")
    panel.set(xlabel="predicted return", ylabel="realised return")
    panel.legend(frameon=False)
    return _finished(figure)


def _chart() -> tuple[Figure, Axes]:
    figure, (panel,) = panels(1)
    figure.set_size_inches(4.6, 3.3)
    return figure, panel


def _positions(panel: Axes, axis: int, column: np.ndarray) -> np.ndarray:
    if column.dtype.kind != "U":
        return column
    labels, places = np.unique(column, return_inverse=True)
    ticks = np.arange(len(labels))[:: len(labels) // 10 + 1]
    style: dict[str, Any] = {"rotation": 30, "ha": "right"} if axis == 0 else {}
    (panel.xaxis, panel.yaxis)[axis].set_ticks(
        ticks, [_short(labels[i], 14) for i in ticks], **style
    )
    return places


def _thinned(count: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(count)[:_POINTS]


def _short(text: str, most: int = 40) -> str:
    text = printable(text)
    return text if len(text) <= most else text[: most - 1] + "…"


def _finished(figure: Figure) -> bytes:
    """A user's text is no mathematics, and a letter that the font lacks is no fault."""
    for text in figure.findobj(Text):
        text.set(parse_math=False, usetex=False)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return as_png(figure, dpi=170)
