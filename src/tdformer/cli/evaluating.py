"""`tdformer fit`, `evaluate`, `update` and `predict`."""

import json
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import tdformer
from tdformer.cli import flags, printing
from tdformer.cli.flags import Json, Seed
from tdformer.cli.reading import LogFile, reads_a_log
from tdformer.support.messages import InputError
from tdformer.support.progress import working

if TYPE_CHECKING:
    from tdformer.api.evaluator import Evaluator


@reads_a_log
def fit(
    log: LogFile,
    gamma: Annotated[float, typer.Option(help="The discount per step, from 0 to 1.")],
    save: Annotated[Path, typer.Option(help="The file to write. It holds the log's rows.")],
    keep: Annotated[
        str | None,
        typer.Option(help="Columns for --policy-columns or --by.", metavar="A,B,..."),
    ] = None,
    horizon: flags.Horizon = None,
    history: flags.History = None,
    confidence: flags.Confidence = 0.95,
    start_states: flags.StartStates = None,
    quick: flags.Quick = False,
    seed: Seed = 0,
    device: flags.Device = "cpu",
    scheduler: flags.Scheduler = None,
    as_json: Json = False,
) -> None:
    """Fit a log once. `evaluate`, `compare`, `improve` and `update` then take the file."""
    flags.check_destinations([], log.path, [start_states], save=save, kind="evaluator")
    fitted = tdformer.fit(
        log.load(flags.names(keep) or ()),
        gamma,
        horizon=horizon,
        history=history,
        confidence=confidence,
        start_states=start_states,
        quick=quick,
        seed=seed,
        device=device,
        scheduler=scheduler,
        progress=True,
    )
    _keep(fitted, save, as_json)


def _keep(fitted: "Evaluator", path: Path, as_json: bool) -> None:
    fitted.save(path)
    log = fitted._whole().log
    for assumption in log.assumptions:
        printing.aside("note", assumption)
    printing.aside("note", "The file contains the log's rows. Share it only as you would the log.")
    saved = {"saved": str(path), "episodes": log.episodes, "transitions": log.transitions}
    if as_json:
        typer.echo(json.dumps(saved))
    else:
        printing.table(saved)
    for caveat in log.warnings:
        printing.aside(f"warning [{caveat.code}]", caveat.message)


@reads_a_log
def evaluate(
    invocation: typer.Context,
    log: LogFile,
    gamma: flags.Gamma = None,
    policy: Annotated[
        str | None, typer.Option(help="Another policy: module:function, ONNX, or from `improve`.")
    ] = None,
    policy_columns: Annotated[
        str | None,
        typer.Option(help="Or columns that hold its actions or probabilities.", metavar="A,B,..."),
    ] = None,
    risk: flags.Risk = None,
    estimator: flags.Estimator = "auto",
    horizon: flags.Horizon = None,
    history: flags.History = None,
    confidence: flags.Confidence = 0.95,
    start_states: flags.StartStates = None,
    method: Annotated[
        str, typer.Option(help="auto, or layer by layer: softmax, softmax-backup, cot, kernel.")
    ] = "auto",
    depth: Annotated[int | None, typer.Option(help="The layers of such a method.")] = None,
    weights: Annotated[Path | None, typer.Option(help="A checkpoint from `pretrain`.")] = None,
    kernel: Annotated[
        Path | None,
        typer.Option(help="A saved result, whose kernel is used in place of a new one."),
    ] = None,
    quick: flags.Quick = False,
    seed: Seed = 0,
    device: flags.Device = "cpu",
    scheduler: flags.Scheduler = None,
    save: Annotated[
        Path | None, typer.Option(help="Save the result for `predict`. It holds logged rows.")
    ] = None,
    report: flags.Report = None,
    values: Annotated[
        Path | None,
        typer.Option(help="Write each row's value, TD error and advantage: .csv or .parquet."),
    ] = None,
    episode_values: Annotated[
        Path | None, typer.Option(help="Write each episode's return and advantages, likewise.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Estimate the value of the policy that made a log, or of another, with an interval."""
    from tdformer.logs.formats.writing import table_destination, write_table

    inputs = [start_states, weights, policy, kernel]
    outputs = [report, values, episode_values]
    flags.check_destinations(outputs, log.path, inputs, save=save, kind="result")
    tables = {values: tdformer.row_values, episode_values: tdformer.episode_values}
    tables_asked = {table_destination(path): make for path, make in tables.items() if path}
    flags.at_most_one(policy=policy, policy_columns=policy_columns)
    columns = flags.names(policy_columns)
    other = flags.policy(policy) if policy else columns
    # These show rows of the log, so it is then held in memory.
    keep = (columns or []) if report or tables_asked else None
    trajectories, gamma = log.opened(invocation, gamma, device, scheduler, keep)
    result = tdformer.evaluate(
        trajectories,
        gamma,
        policy=other,
        estimator=estimator,
        horizon=horizon,
        history=history,
        confidence=confidence,
        start_states=start_states,
        method=method,
        depth=depth,
        weights=weights,
        kernel=kernel,
        quick=quick,
        seed=seed,
        device=device,
        scheduler=scheduler,
        progress=True,
    )
    printing.result(result, as_json, risk)
    if report is not None:
        with working("Writing the report"):
            tdformer.write_report(result, trajectories, report)
    if result.status == "failed":
        raise typer.Exit(1)
    if save is not None:
        result.save(save)
    for path, make in tables_asked.items():
        with working("Valuing each row"):
            write_table(path, make(result, trajectories))


@reads_a_log
def update(
    model: Annotated[Path, typer.Argument(help="A file from `evaluate --save` or `fit`.")],
    log: LogFile,
    save: Annotated[
        Path | None, typer.Option(help="Save the new one. It may replace MODEL.")
    ] = None,
    device: flags.Device = "cpu",
    scheduler: flags.Scheduler = None,
    as_json: Json = False,
) -> None:
    """Add new episodes to a saved result or fit. By default they are read as its first log was."""
    from tdformer.evaluation.results.stored import EVALUATOR, sources_of

    is_fit = EVALUATOR.holds(model)
    inputs, kind = (sources_of(model), "evaluator") if is_fit else ((), "result")
    flags.check_destinations([], log.path, inputs, save=save, kind=kind)
    if is_fit:
        if save is None:
            raise InputError("The new fit would be lost. Give --save, which may be the same file.")
        fitted = tdformer.load_evaluator(model, device=device, scheduler=scheduler, progress=True)
        _keep(fitted.update(log.unread()), save, as_json)
        return
    earlier = tdformer.load_result(model)
    result = earlier.update(log.unread(), device=device, scheduler=scheduler, progress=True)
    printing.result(result, as_json)
    if result.status == "failed":
        raise typer.Exit(1)
    if save is None:
        printing.aside("note", "The new result was not saved. To keep it, give --save.")
    else:
        result.save(save)


def predict(
    model: Annotated[
        Path, typer.Argument(help="A file from `evaluate --save` or `improve --save`.")
    ],
    states: Annotated[
        Path, typer.Argument(help="A table with the state's columns, or a .npy file.")
    ],
    as_json: Json = False,
) -> None:
    """Print the value of each state, or a saved policy's action there, in the order given."""
    from tdformer.evaluation.results.stored import POLICY

    result = None if POLICY.holds(model) else tdformer.load_result(model)
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        outputs = result.predict(states) if result else tdformer.load_policy(model)(states)
    caveats = [tdformer.Caveat("unseen_states", str(warning.message)) for warning in caught]
    caveats = result.warnings + caveats if result else caveats
    printing.column("value" if result else "action", outputs.tolist(), caveats, as_json)
