"""Results as a small HTML table, for notebooks."""

from collections.abc import Mapping
from html import escape
from typing import Any

from tdformer._messages import printable


def results_table(results: Mapping[str, Any], footnote: str = "") -> str:
    first = next(iter(results.values()))
    titles = ("", "value", f"{100 * first.confidence:g}% interval", "status", "episodes")
    rows, notes = [_row("th", *titles)], [footnote] if footnote else []
    for name, result in results.items():
        value = "" if result.value is None else f"{result.value:.5g}"
        interval = "" if result.interval is None else "{:.5g} to {:.5g}".format(*result.interval)
        rows.append(_row("td", name, value, interval, result.status, f"{result.episodes:,}"))
        notes += [f"{name}: {caveat}" for caveat in result.warnings]
    items = "".join(f"<li>{_text(note)}</li>" for note in notes)
    # The classes keep notebooks from reading a user's dollar signs as mathematics.
    body = f"<table>{''.join(rows)}</table><ul>{items}</ul>"
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


def _row(tag: str, *cells: str) -> str:
    return "<tr>" + "".join(f"<{tag}>{_text(cell)}</{tag}>" for cell in cells) + "</tr>"


def _text(text: str) -> str:
    return escape(printable(text))
