"""Results on standard output; progress, notes and warnings on standard error."""

import csv
import json
import sys
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import typer

from tdformer.evaluation.results.display import (
    comparison_lines,
    labelled,
    result_lines,
    result_warnings,
    warning_lines,
)
from tdformer.support.messages import Caveat, as_cell, printable

if TYPE_CHECKING:
    from tdformer.control.improving.improvement import Improvement
    from tdformer.evaluation.results.comparison import Comparison
    from tdformer.evaluation.results.result import Result


def result(answer: "Result", as_json: bool, share: float | None = None) -> None:
    for assumption in answer.assumptions:
        aside("note", assumption)
    if as_json:
        typer.echo(json.dumps(answer.to_dict() | _risk(answer, share), allow_nan=False))
    else:
        lines(result_lines(answer, share))
    for line in result_warnings(answer, share):
        typer.echo(line, err=True)


def comparison(found: "Comparison", as_json: bool, share: float | None) -> None:
    if as_json:
        printed = found.to_dict()
        for own, part in zip(
            [printed, *printed["segments"].values()], [found, *found.segments.values()], strict=True
        ):
            for name, answer in part.results.items():
                own["results"][name] |= _risk(answer, share)
        typer.echo(json.dumps(printed, allow_nan=False))
    else:
        lines(comparison_lines(found, share=share))
    caveats_of(found, share)


def improvement(found: "Improvement", as_json: bool) -> None:
    if as_json:
        typer.echo(json.dumps(found.to_dict(), allow_nan=False))
    else:
        lines(found._lines())
    for note in found._notes:
        aside("note", note)
    caveats_of(found.comparison)


def _risk(answer: "Result", share: float | None) -> dict[str, Any]:
    return {} if share is None else {"risk": answer.risk(share).to_dict()}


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


def lines(text: Iterable[str]) -> None:
    typer.echo("\n".join(text))


def caveats_of(found: "Comparison", share: float | None = None) -> None:
    of_log = found.results["logged"].assumptions
    of_others = [x.assumptions for name, x in found.results.items() if name != "logged"]
    shared = [note for notes in of_others for note in notes if all(note in x for x in of_others)]
    for assumption in dict.fromkeys([*of_log, *shared]):
        aside("note", assumption)
    for line in warning_lines(found, share):
        typer.echo(line, err=True)


def claims(rows: list[dict[str, str]], verdicts: Mapping[str, str]) -> None:
    for title, kind in (("Measurements of the paper's claims", "Claim"), ("Ours", "Hypothesis")):
        own = [row for row in rows if kind in row]
        if not own:
            continue
        typer.echo(title)
        for row in own:
            claim, measure, measured, spread, threshold, _, verdict = row.values()
            typer.echo(f"{verdict:<7}{claim}")
            typer.echo(f"{'':7}{measure}: {measured} (seeds {spread}); needs {threshold}")
        typer.echo()
    for claim, verdict in verdicts.items():
        typer.echo(f"{claim}\n{'':7}{verdict}")


def table(rows: Mapping[str, object]) -> None:
    lines(labelled(rows))


def aside(label: str, message: str) -> None:
    typer.echo(f"{label}: {printable(message)}", err=True)
