"""Results on standard output; progress, notes and warnings on standard error."""

import csv
import json
import math
import sys
from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import typer

from tdformer._messages import Caveat, as_cell, printable

if TYPE_CHECKING:
    from tdformer.evaluation.api.comparison import Comparison
    from tdformer.evaluation.api.result import Result


def result(answer: "Result", as_json: bool, own_starts: bool = False) -> None:
    for assumption in answer.assumptions:
        aside("note", assumption)
    if as_json:
        typer.echo(json.dumps(answer.to_dict(), allow_nan=False))
    else:
        table(_rows(answer, own_starts))
    for caveat in answer.warnings:
        aside(f"warning [{caveat.code}]", caveat.message)


def demo(answer: "Result", truth: float, error: float, episodes: int, as_json: bool) -> None:
    if as_json:
        typer.echo(json.dumps(answer.to_dict() | {"truth": truth, "truth_standard_error": error}))
        return
    typer.echo("CartPole, under a controller that often acts at random\n")
    result(answer, as_json=False)
    table({"simulated truth": f"{truth:.2f} ± {error:.2f}, from {episodes:,} fresh episodes"})


def column(name: str, rows: list[Any], caveats: list[Caveat], as_json: bool) -> None:
    """As CSV, with one column for each entry if the rows are vectors."""
    if as_json:
        typer.echo(json.dumps({f"{name}s": rows, "warnings": list(map(asdict, caveats))}))
    else:
        vectors = bool(rows) and isinstance(rows[0], list)
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow([f"{name}_{i}" for i in range(len(rows[0]))] if vectors else [name])
        writer.writerows(map(as_cell, row if vectors else [row]) for row in rows)
    for caveat in caveats:
        aside(f"warning [{caveat.code}]", caveat.message)


def comparison(found: "Comparison", title: str | None = None) -> None:
    logged = found.results["logged"]
    rows = [["policy", "value", f"{100 * logged.confidence:g}% interval", "less logged", "status"]]
    for name, answer in found.results.items():
        row = [printable(name), "", "", "", answer.status]
        if answer.value is not None and answer.interval is not None:
            row[1:3] = f"{answer.value:.5g}", "{:.5g} to {:.5g}".format(*answer.interval)
        if any({name, "logged"} == {each.policy, each.other} for each in found.differences):
            gap = found.difference(name)
            row[3] = "{:+.4g} ({:+.4g} to {:+.4g})".format(gap.value, *gap.interval)
            row[3] += ", clear" * gap.clear
        rows.append(row)
    if title:
        typer.echo(f"\n{printable(title)} ({logged.episodes:,} episodes)")
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    for row in rows:
        typer.echo("  ".join(map(str.ljust, row, widths)).rstrip())


def choice(found: "Comparison") -> None:
    if found.best is not None:
        best, *rest = found.shortlist
        table({"best": best} | ({"not ruled out": ", ".join(rest)} if rest else {}))


def caveats_of(found: "Comparison") -> None:
    """A segment repeats none of the whole's."""
    for assumption in found.results["logged"].assumptions:
        aside("note", assumption)
    for segment, part in (("", found), *found.segments.items()):
        for name, answer in part.results.items():
            known = [] if part is found else [c.code for c in found.results[name].warnings]
            for caveat in (c for c in answer.warnings if c.code not in known):
                where = name if part is found else f"{name}, {segment}"
                aside(f"warning [{caveat.code}]", f"{where}: {caveat.message}")


def claims(rows: list[dict[str, str]], verdicts: Mapping[str, str]) -> None:
    for title, kind in (("Measurements of the paper's claims", "Claim"), ("Ours", "Hypothesis")):
        typer.echo(title)
        for row in (row for row in rows if kind in row):
            claim, measure, measured, spread, threshold, _, verdict = row.values()
            typer.echo(f"{verdict:<7}{claim}")
            typer.echo(f"{'':7}{measure}: {measured} (seeds {spread}); needs {threshold}")
        typer.echo()
    for claim, verdict in verdicts.items():
        typer.echo(f"{claim}\n{'':7}{verdict}")


def _rows(answer: "Result", own_starts: bool) -> dict[str, str]:
    rows, digits = {}, 4
    if answer.value is not None and answer.interval is not None:
        low, high = answer.interval
        digits = _digits(answer.value, high - low)
        steps = f" over {answer.horizon:,} steps" if answer.horizon else ""
        starts = "the given" if own_starts else "the log's"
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
    return rows


def _digits(value: float, width: float) -> int:
    """Enough significant digits to tell the ends of the interval apart."""
    if not (value and width):
        return 6
    return min(max(4, math.ceil(math.log10(abs(value) / width)) + 2), 8)


def table(rows: Mapping[str, object]) -> None:
    for label, text in rows.items():
        typer.echo(f"{label:<16} {printable(text)}")


def aside(label: str, message: str) -> None:
    typer.echo(f"{label}: {printable(message)}", err=True)
