"""`tdformer compare`, `improve` and `demo`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

import tdformer
from tdformer.cli import flags, printing
from tdformer.cli.reading import LogFile, reads_a_log
from tdformer.evaluation.results.display import comparison_lines
from tdformer.support.files import writable_file, write_atomically
from tdformer.support.messages import InputError, quoted
from tdformer.support.progress import working

_DEMO_GAMMA, _DEMO_EPISODES = 0.99, 100


@reads_a_log
def compare(
    invocation: typer.Context,
    log: LogFile,
    gamma: flags.Gamma = None,
    policy: Annotated[
        list[str] | None,
        typer.Option(
            help="module:function, an ONNX file, or one from `improve`. Repeat it for more.",
            metavar="[NAME=]POLICY",
        ),
    ] = None,
    policy_columns: Annotated[
        list[str] | None,
        typer.Option(
            help="Columns that hold a policy's actions or probabilities.", metavar="[NAME=]A,B,..."
        ),
    ] = None,
    always: Annotated[
        list[str] | None,
        typer.Option(
            help="The policy that always takes this action, as a trial's arm does.",
            metavar="[NAME=]ACTION",
        ),
    ] = None,
    by: Annotated[
        str | None, typer.Option(help="Also by this column's value at the start, or auto.")
    ] = None,
    limits: flags.Limits = None,
    risk: flags.Risk = None,
    estimator: flags.Estimator = "auto",
    horizon: flags.Horizon = None,
    history: flags.History = None,
    confidence: flags.Confidence = 0.95,
    start_states: flags.StartStates = None,
    quick: flags.Quick = False,
    seed: flags.Seed = 0,
    device: flags.Device = "cpu",
    scheduler: flags.Scheduler = None,
    report: flags.Report = None,
    as_json: flags.Json = False,
) -> None:
    """Rank policies, the logging one included, with paired intervals on their differences."""
    files = [text.partition("=")[2] or text for text in policy or ()]
    flags.check_destinations([report], log.path, [start_states, *files])
    policies: dict[str, Any] = {}
    kinds = ((policy, flags.policy), (policy_columns, flags.names), (always, flags.constant_policy))
    for given, read in kinds:
        for text in given or ():
            name, _, source = text.partition("=")
            if name in policies:
                raise InputError(f"Two policies are called {quoted(name)}. Name them with NAME=.")
            policies[name] = read(source or name)
    columns = [name for given in policies.values() if isinstance(given, list) for name in given]
    # The report shows rows of the log, so it is then held in memory.
    most, keep = flags.limits(limits), columns if report else None
    trajectories, gamma = log.opened(invocation, gamma, device, scheduler, keep, by, list(most))
    comparison = tdformer.compare(
        trajectories,
        gamma,
        policies,
        by=by,
        limits=most,
        estimator=estimator,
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
    printing.comparison(comparison, as_json, risk)
    if report is not None:
        with working("Writing the report"):
            tdformer.write_report(comparison, trajectories, report)
    if all(result.status == "failed" for result in comparison.results.values()):
        raise typer.Exit(1)


@reads_a_log
def improve(
    invocation: typer.Context,
    log: LogFile,
    gamma: flags.Gamma = None,
    save: Annotated[
        Path | None, typer.Option(help="Save the policy. It may hold logged states.")
    ] = None,
    onnx: Annotated[
        Path | None, typer.Option(help="Write it as ONNX. This needs the onnx extra.")
    ] = None,
    allowed: Annotated[
        str | None, typer.Option(help="module:function that gives a mask of allowed actions.")
    ] = None,
    allowed_columns: Annotated[
        str | None, typer.Option(help="Or one column of flags for each action.", metavar="A,B,...")
    ] = None,
    horizon: flags.Horizon = None,
    history: flags.History = None,
    confidence: flags.Confidence = 0.95,
    seed: flags.Seed = 0,
    device: flags.Device = "cpu",
    as_json: flags.Json = False,
) -> None:
    """Derive a better policy from half of the episodes, and estimate its gain on the others."""
    flags.check_destinations([onnx], log.path, save=save, kind="policy")
    if onnx is not None:
        from tdformer.policies.onnx.files import require_libraries

        require_libraries("--onnx", "onnx", "onnxscript")
    flags.at_most_one(allowed=allowed, allowed_columns=allowed_columns)
    columns = flags.names(allowed_columns)
    mask = flags.imported("--allowed", allowed) if allowed else columns
    found = tdformer.improve(
        *log.opened(invocation, gamma, device, keep=columns or ()),
        allowed=mask,
        horizon=horizon,
        history=history,
        confidence=confidence,
        seed=seed,
        device=device,
        progress=True,
    )
    if save is not None:
        found.policy.save(save)
    if onnx is not None:
        with working("Writing the network"):
            write_atomically(onnx, _as_onnx(found.policy))
    printing.improvement(found, as_json)
    if found.gain is None:
        raise typer.Exit(1)


def _as_onnx(policy: "tdformer.Policy") -> bytes:
    from tdformer.policies.onnx import files

    module = policy.as_module()
    return files.as_bytes(module, module.examples(), module.interface)


def demo(seed: flags.Seed = 0, report: flags.Report = None, as_json: flags.Json = False) -> None:
    """Rank five CartPole policies from the log of one, beside their simulated values."""
    report = report and writable_file(report)
    with working("Logging CartPole episodes and simulating the truth"):
        from tdformer.tasks import cartpole

        log = cartpole.roll_out(_DEMO_EPISODES, seed)
        policies = {"logged": cartpole.LOGGING} | cartpole.RIVALS
        truths = {k: cartpole.simulated_value(x, _DEMO_GAMMA, seed) for k, x in policies.items()}
    found = tdformer.compare(log, _DEMO_GAMMA, cartpole.RIVALS, seed=seed, progress=True)
    if as_json:
        value, error = truths["logged"]
        own = {"truth": value, "truth_standard_error": error, "comparison": found.to_dict()}
        own["truths"] = {name: value for name, (value, _) in truths.items()}
        typer.echo(json.dumps(found.results["logged"].to_dict() | own, allow_nan=False))
    else:
        shown = {name: "{:.2f} ± {:.2f}".format(*truth) for name, truth in truths.items()}
        title = "CartPole, from the log of a controller that acts at random 60% of the time"
        printing.lines(comparison_lines(found, title, shown))
    printing.caveats_of(found)
    if report is not None:
        tdformer.write_report(found, log, report)
