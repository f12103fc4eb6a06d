"""Results on standard output; progress, notes and warnings on standard error."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING

import typer

from tdformer._messages import Caveat, printable

if TYPE_CHECKING:
    from tdformer.evaluation.result import Result


@contextmanager
def working(task: str) -> Iterator[None]:
    from rich.console import Console

    console = Console(stderr=True)
    if console.is_terminal:
        with console.status(task):
            yield
    else:
        yield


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


def values(numbers: list[float], caveats: list[Caveat], as_json: bool) -> None:
    if as_json:
        typer.echo(json.dumps({"values": numbers, "warnings": list(map(asdict, caveats))}))
    else:
        typer.echo("\n".join(["value", *map(repr, numbers)]))
    for caveat in caveats:
        aside(f"warning [{caveat.code}]", caveat.message)


def claims(rows: list[dict[str, str]]) -> None:
    for row in rows:
        typer.echo(f"{row['Verdict']:<7}{row['Claim']}")
        typer.echo(
            f"{'':7}{row['Measure']}: {row['Measured']} (seeds {row['Range over seeds']}); "
            f"needs {row['Threshold']}"
        )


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
        typer.echo(f"{label:<17}{printable(text)}")


def aside(label: str, message: str) -> None:
    typer.echo(f"{label}: {printable(message)}", err=True)
