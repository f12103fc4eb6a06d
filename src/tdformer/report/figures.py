"""Small plotting helpers. They bypass pyplot, so they need no display and change no setting."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike


def panels(columns: int, rows: int = 1, height: float = 3.2) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(3.9 * columns, height * rows), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False).ravel())
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def band(
    panel: Axes, x: ArrayLike, by_seed: ArrayLike, label: str | None = None, **style: Any
) -> None:
    """The median over seeds (the first dimension), shaded from the lowest to the highest."""
    values = np.asarray(by_seed, dtype=float)
    values = np.where(np.abs(values) < 1e100, values, np.nan)
    x = np.asarray(x)
    style.setdefault("marker", "." if len(x) < 15 else None)
    (line,) = panel.plot(x, np.median(values, axis=0), label=label, **style)
    panel.fill_between(
        x, values.min(axis=0), values.max(axis=0), color=line.get_color(), alpha=0.2, lw=0
    )
    if label:
        panel.legend(frameon=False, fontsize="small")


def heat_map(
    panel: Axes,
    matrix: ArrayLike,
    title: str,
    blocks: dict[str, int] | None = None,
    limit: float = 0,
) -> None:
    """Red is positive and blue negative. `blocks` names runs of rows, and of columns alike."""
    values = np.nan_to_num(np.asarray(matrix, dtype=float))
    limit = limit or np.abs(values).max() or 1.0
    image = panel.imshow(values, cmap="RdBu_r", vmin=-limit, vmax=limit)
    panel.figure.colorbar(image, ax=panel, shrink=0.75)
    panel.set_title(title, fontsize="medium")
    panel.spines[:].set_visible(True)
    if blocks:
        sizes = np.array(list(blocks.values()))
        edges = sizes.cumsum() - 0.5
        panel.set_xticks(edges - sizes / 2, list(blocks))
        panel.set_yticks(edges - sizes / 2, list(blocks))
        for edge in edges[:-1]:
            panel.axhline(edge, color="0.6", lw=0.5)
            panel.axvline(edge, color="0.6", lw=0.5)


def number_grid(
    panel: Axes, matrix: np.ndarray, rows: Sequence[str], columns: Sequence[str], title: str
) -> None:
    """Positive numbers as text, darker where they are larger."""
    shades = np.log10(np.nan_to_num(matrix, nan=10).clip(1e-3, 10))
    panel.imshow(shades, cmap="Oranges", vmin=-3, vmax=2, aspect="auto")
    for (row, column), number in np.ndenumerate(matrix):
        text = f"{number:.2g}" if number < 100 else ">100"
        panel.text(column, row, text, ha="center", va="center", fontsize="x-small")
    panel.set_xticks(range(len(columns)), columns, rotation=30, ha="right", fontsize="x-small")
    panel.set_yticks(range(len(rows)), rows, fontsize="x-small")
    panel.set_title(title, fontsize="medium")


def as_png(figure: Figure, dpi: int = 100) -> bytes:
    for panel in figure.axes:
        panel.tick_params(axis="x", which="minor", labelbottom=False)  # they would overlap
    figure.savefig(image := io.BytesIO(), format="png", dpi=dpi, metadata={"Software": None})
    return image.getvalue()
