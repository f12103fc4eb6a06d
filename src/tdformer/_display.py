"""Results as short tables: lines of text for a terminal, and HTML for notebooks."""

import math
from collections.abc import Mapping
from html import escape
from typing import Any

from tdformer._messages import printable


def result_lines(answer: Any) -> list[str]:
    rows, digits = {}, 4
    if answer.value is not None and answer.interval is not None:
        low, high = answer.interval
        digits = _digits(answer.value, high - low)
        steps = f" over {answer.horizon:,} steps" if answer.horizon else ""
        starts = "the given" if answer._own_starts else "the log's"
        rows["value"] = (
            f"{answer.value:.{digits}g}  (expected return{steps} from {starts} start states, "
            f"gamma {answer.gamma:g})"
        )
        rows[f"{100 * answer.confidence:g}% interval"] = f"{low:.{digits}g} to {high:.{digits}g}"
    rows["status"] = answer.status
    if answer.coverage is not None:
        rows["coverage"] = f"{answer.coverage:.1%}  (of the policy's future, by the log)"
    for name, (value, interval) in answer.estimates.items() if len(answer.estimates) > 1 else ():
        said = "no answer"
        if value is not None and interval is not None:
            said = f"{value:.{digits}g}  ({interval[0]:.{digits}g} to {interval[1]:.{digits}g})"
        rows[f"by {name}"] = said + ", chosen" * (name == answer.estimator)
    if answer.effective_sample_size is not None:
        rows["effective size"] = f"{answer.effective_sample_size:,.0f}  (episodes, once weighted)"
    if answer.depth is not None:
        rows["method"] = f"{answer.method}, depth {answer.depth:,}"
    if answer.margin is not None:
        rows["margin"] = f"{answer.margin:.3g}  (of diagonality: if positive, it must converge)"
    rows["logged return"] = f"{answer.logged_return:.{digits}g}  (plain mean of the episodes)"
    if answer.held_out_r2 is not None:
        rows["held-out R2"] = f"{answer.held_out_r2:.2f}  (of returns, by state values)"
    rows["episodes"] = f"{answer.episodes:,}"
    rows["transitions"] = f"{answer.transitions:,}"
    return labelled(rows)


def _digits(value: float, width: float) -> int:
    """Enough significant digits to tell the ends of the interval apart."""
    if not (value and width):
        return 6
    return min(max(4, math.ceil(math.log10(abs(value) / width)) + 2), 8)


def comparison_lines(found: Any, title: str = "", truths: Mapping[str, str] = {}) -> list[str]:
    """The ranking and the choice, and then each segment's."""
    logged = found.results["logged"]
    rows = [["policy", "value", f"{100 * logged.confidence:g}% interval", "less logged", "status"]]
    rows[0] += ["simulated truth"] * bool(truths)
    for name, answer in found.results.items():
        row = [printable(name), "", "", "", answer.status, *([truths[name]] if truths else [])]
        if answer.value is not None:
            row[1:3] = f"{answer.value:.5g}", "{:.5g} to {:.5g}".format(*answer.interval)
        if any({name, "logged"} == {each.policy, each.other} for each in found.differences):
            gap = found.difference(name)
            row[3] = "{:+.4g} ({:+.4g} to {:+.4g})".format(gap.value, *gap.interval)
            row[3] += ", clear" * gap.clear
        rows.append(row)
    lines = [f"{printable(title)} ({logged.episodes:,} episodes)"] if title else []
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if found.best is not None:
        best, *rest = found.shortlist
        lines += labelled({"best": best} | ({"not ruled out": ", ".join(rest)} if rest else {}))
    for name, part in found.segments.items():
        lines += ["", *comparison_lines(part, f"Where {(found._titles or {}).get(name, name)}")]
    return lines + ["No segment's gain differs beyond chance."] * (found._titles == {})


def improvement_lines(found: Any) -> list[str]:
    title = f"Made by {found._method}, and valued on episodes that did not train it"
    table = comparison_lines(found.comparison, title)
    return [*repr(found.policy).split("\n"), "", *table[:4], verdict_on(found)]


def verdict_on(improvement: Any) -> str:
    if improvement.better:
        return "The new policy is better."
    return "The log shows no clear gain, so do not deploy the new policy."


def warning_lines(found: Any) -> list[str]:
    """Of a comparison. A segment repeats none of the whole's."""
    lines = []
    for segment, part in (("", found), *found.segments.items()):
        for name, answer in part.results.items():
            known = [] if part is found else [c.code for c in found.results[name].warnings]
            where = (
                name
                if part is found
                else f"{name}, where {(found._titles or {}).get(segment, segment)}"
            )
            own = (caveat for caveat in answer.warnings if caveat.code not in known)
            lines += [printable(f"warning [{x.code}]: {where}: {x.message}") for x in own]
    return lines


def labelled(rows: Mapping[str, object]) -> list[str]:
    return [f"{label:<16} {printable(text)}" for label, text in rows.items()]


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
