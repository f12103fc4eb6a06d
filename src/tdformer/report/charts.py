"""The report's charts, as PNG bytes."""

import warnings
from collections.abc import Mapping
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text

from tdformer.evaluation.infer.choice import Answer
from tdformer.evaluation.infer.risk import Risk
from tdformer.evaluation.results.result import Result
from tdformer.evaluation.scores import Distribution
from tdformer.logs.columns import Floats
from tdformer.report.figures import as_png, panels
from tdformer.support.messages import printable

_POINTS, _BINS = 4000, 36
_FAR_TAIL = 0.002  # returns beyond it join the outer bins
_POLICY_COLOURS = [f"C{i}" for i in range(10)]
_COLOURS = {"answer": "#1c2430", "doubtful": "#c77700", "td": "#1f77b4", "model": "#2b9a5b"}
_COLOURS |= {"importance": "#9467bd", "doubly-robust": "#d6457a", "episodes": "#8c564b"}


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
    # An estimator that says next to nothing would otherwise squeeze the answers together.
    answered, every = np.array([x.interval for x in shown.values()]), panel.get_xlim()
    if margin := np.ptp(answered) / 2:
        panel.set_xlim(
            max(every[0], answered.min() - margin), min(every[1], answered.max() + margin)
        )
    panel.set_yticks(range(len(shown)), [short(name, 22) for name in shown])
    panel.set(xlabel=measure(*shown.values()), ylim=(len(shown) - 0.3, -0.5))
    lines = {line.get_label(): line for line in panel.lines}
    names = [name for name in _COLOURS if name in lines]
    layout: dict[str, Any] = {"loc": "outside upper center", "ncols": 3, "frameon": False}
    figure.legend([lines[name] for name in names], names, fontsize="small", **layout)
    return finished(figure)


def trade_off(results: Mapping[str, Result], outcome: str, limit: float | None) -> bytes:
    """Each policy's value against one further outcome, with both intervals."""
    figure, panel = _chart()
    for (name, result), colour in zip(results.items(), cycle(_POLICY_COLOURS), strict=False):
        own = result.outcomes[outcome]
        if result.value is not None and result.interval and own.value is not None and own.interval:
            panel.plot(own.interval, [result.value] * 2, color=colour, lw=1, alpha=0.6)
            panel.plot([own.value] * 2, result.interval, color=colour, lw=1, alpha=0.6)
            panel.plot(own.value, result.value, "o", color=colour, label=f" {short(name, 18)}")
    if limit is not None:
        panel.axvline(limit, color="#c0392b", lw=1, ls="--")
        panel.axvspan(limit, (ends := panel.get_xlim())[1], color="#c0392b", alpha=0.07, lw=0)
        panel.set_xlim(ends)
    panel.set(xlabel=short(outcome), ylabel=measure(*results.values()))
    if panel.get_legend_handles_labels()[0]:
        figure.legend(loc="outside right upper", frameon=False, fontsize="small", handletextpad=0)
    return finished(figure)


def returns(each: dict[str, tuple[Risk, Distribution]], is_cost: bool) -> bytes:
    """A histogram for each policy, on one axis, with its worst share in red."""
    figure, panel = _chart()
    figure.set_size_inches(4.6, 1.6 + 0.36 * len(each))
    ends = [own.quantile(x) for _, own in each.values() for x in (_FAR_TAIL, 1 - _FAR_TAIL)]
    edges = np.histogram_bin_edges(ends, _BINS)
    for row, (risk, own) in enumerate(reversed(each.values())):
        order = np.argsort(-own.returns if is_cost else own.returns)
        amounts, weights = own.returns[order].clip(edges[0], edges[-1]), own.weights[order]
        worst = np.diff(weights.cumsum().clip(max=risk.share * weights.sum()), prepend=0)
        every, tail = (np.histogram(amounts, edges, weights=x)[0] for x in (weights, worst))
        for counts, colour in ((every, "#9db8d2"), (tail, "#c0392b")):
            panel.stairs(
                row + 0.85 * counts / every.max(), edges, baseline=row, fill=True, color=colour
            )
    panel.set_yticks(np.arange(len(each)) + 0.3, [short(name, 18) for name in reversed(each)])
    panel.tick_params(axis="y", length=0)
    panel.set(xlabel=f"an episode's {'cost' if is_cost else 'return'}", ylim=(0, len(each)))
    return finished(figure)


def values_over_states(result: Result, columns: dict[str, np.ndarray], values: Floats) -> bytes:
    """Against one column, or in colour over two."""
    figure, panel = _chart()
    shown = _thinned(len(values))
    (name, x), *second = [
        (short(name), _positions(panel, i, column)[shown])
        for i, (name, column) in enumerate(columns.items())
    ]
    if second:
        points = panel.scatter(x, second[0][1], c=values[shown], s=9, linewidths=0)
        figure.colorbar(points, label=measure(result))
    else:
        panel.scatter(x, values[shown], s=12, linewidths=0)
    panel.set(xlabel=name, ylabel=second[0][0] if second else measure(result))
    return finished(figure)


def along_episodes(result: Result, curves: dict[str, Floats]) -> bytes:
    figure, panel = _chart()
    for (label, values), style in zip(curves.items(), ("-", "--"), strict=False):
        panel.plot(values, style, label=label, marker="." if len(values) < 40 else "")
    panel.set(xlabel="steps into the episode", ylabel=measure(result))
    panel.legend(frameon=False)
    return finished(figure)


def predicted_against_realised(result: Result, predicted: Floats, realised: Floats) -> bytes:
    figure, panel = _chart()
    shown = _thinned(len(predicted))
    panel.scatter(predicted[shown], realised[shown], s=6, color="0.7", linewidths=0)
    tenths = np.array_split(np.argsort(predicted), min(10, len(predicted)))
    means = np.array([[predicted[part].mean(), realised[part].mean()] for part in tenths])
    panel.axline((means[0, 0], means[0, 0]), slope=1, color="0.2", lw=0.8, label="perfect")
    panel.plot(*means.T, "o", label="mean of each tenth")
    total = "cost" if result.lower_is_better else "return"
    panel.set(xlabel=f"predicted {total}", ylabel=f"realised {total}")
    panel.legend(frameon=False)
    return finished(figure)


def measure(result: Result, *_: Result) -> str:
    return "cost (lower is better)" if result.lower_is_better else "value"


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
        ticks, [short(labels[i], 14) for i in ticks], **style
    )
    return places


def _thinned(count: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(count)[:_POINTS]


def short(text: str, most: int = 40) -> str:
    text = printable(text)
    return text if len(text) <= most else text[: most - 1] + "…"


def finished(figure: Figure) -> bytes:
    """A user's text is no mathematics, and a letter that the font lacks is no fault."""
    for text in figure.findobj(Text):
        text.set(parse_math=False, usetex=False)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return as_png(figure, dpi=170)
