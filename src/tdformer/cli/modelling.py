"""`tdformer simulate` and `backtest`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import tdformer
from tdformer.cli import flags, printing
from tdformer.cli.reading import LogFile, reads_a_log
from tdformer.support.messages import InputError

if TYPE_CHECKING:
    from tdformer.api.model.world_model import WorldModel


@reads_a_log
def simulate(
    invocation: typer.Context,
    log: LogFile,
    steps: Annotated[int, typer.Option(min=1, help="The length of each run.")],
    out: Annotated[
        Path | None, typer.Option(help="The table of paths to write: .csv or .parquet.")
    ] = None,
    report: flags.Report = None,
    policy: Annotated[
        str | None, typer.Option(help="module:function, an ONNX file, or one from `improve`.")
    ] = None,
    plan: Annotated[
        Path | None, typer.Option(help="Or a table of the action's columns, a row for each step.")
    ] = None,
    after: Annotated[Path | None, typer.Option(help="Start at the last row of this log.")] = None,
    future: Annotated[
        Path | None, typer.Option(help="A table of exogenous columns, after each step.")
    ] = None,
    runs: Annotated[int, typer.Option(min=1, help="Each has its own noise.")] = 200,
    history: flags.History = None,
    quick: flags.Quick = False,
    seed: flags.Seed = 0,
    device: flags.Device = "cpu",
    as_json: flags.Json = False,
) -> None:
    """Simulate a policy or planned actions in a model of the log, and write or draw the paths."""
    from tdformer.api.model.tables import future_in, paths_table, plan_in
    from tdformer.logs.formats.writing import table_destination, write_table

    flags.at_most_one(policy=policy, plan=plan)
    if not (policy or plan):
        raise InputError("There is nothing to simulate. Give --policy or --plan.")
    if not (out or report):
        raise InputError("There is nowhere to put the paths. Give --out, --report or both.")
    flags.check_destinations([out, report], log.path, [policy, plan, after, future])
    destination = out and table_destination(out)
    acting = flags.policy(policy) if policy else None
    model = _model_of(invocation, log, history=history, quick=quick, seed=seed, device=device)
    subject = model._subject
    paths = model.simulate(
        plan_in(plan, subject) if plan else acting,
        steps,
        after=after,
        future=future_in(future) if future else None,
        runs=runs,
    )
    written: dict[str, Any] = {"runs": runs, "steps": steps}
    if destination:
        write_table(destination, paths_table(paths, subject))
        written["saved"] = str(out)
    if report:
        tdformer.write_report(paths, None, report)
        written["report"] = str(report)
    if as_json:
        typer.echo(json.dumps(written))
    else:
        printing.table(written)
    if strayed := int(paths.left_range.any(axis=1).sum()):
        printing.aside("warning", f"{strayed:,} of the runs went far from all that the log shows.")


@reads_a_log
def backtest(
    invocation: typer.Context,
    log: LogFile,
    on: Annotated[
        Path | None, typer.Option(help="Forecast this log, in place of held-out parts of LOG.")
    ] = None,
    steps: Annotated[int, typer.Option(min=1, help="Forecast this far ahead.")] = 20,
    report: flags.Report = None,
    history: flags.History = None,
    quick: flags.Quick = False,
    seed: flags.Seed = 0,
    device: flags.Device = "cpu",
    as_json: flags.Json = False,
) -> None:
    """Say how well a model of the log forecasts, beside the last value and a linear model."""
    flags.check_destinations([report], log.path, [on])
    model = _model_of(invocation, log, history=history, quick=quick, seed=seed, device=device)
    found = model.backtest(on, steps=steps)
    if report:
        tdformer.write_report(found, None, report)
    typer.echo(json.dumps(found.to_dict(), allow_nan=False) if as_json else repr(found))


def _model_of(invocation: typer.Context, log: LogFile, **options: Any) -> "WorldModel":
    model = log.model(invocation, **options)
    read = model._subject.whole().log
    for assumption in read.assumptions:
        printing.aside("note", assumption)
    for caveat in read.warnings:
        printing.aside(f"warning [{caveat.code}]", caveat.message)
    printing.aside("model", repr(model))
    return model
