"""`tdformer tune`."""

from typing import Annotated

import typer

import tdformer
from tdformer.cli import flags, printing
from tdformer.cli.reading import LogFile, reads_a_log
from tdformer.support.messages import InputError, quoted
from tdformer.support.progress import working


@reads_a_log
def tune(
    invocation: typer.Context,
    log: LogFile,
    family: Annotated[
        str, typer.Option(help="module:function, which makes a controller from its parameters.")
    ],
    ranges: Annotated[
        list[str],
        typer.Option(help="The parameters to search, and their ends.", metavar="NAME=LOW:HIGH,..."),
    ],
    gamma: flags.Gamma = None,
    limits: flags.Limits = None,
    horizon: flags.Horizon = None,
    history: flags.History = None,
    confidence: flags.Confidence = 0.95,
    quick: flags.Quick = False,
    seed: flags.Seed = 0,
    device: flags.Device = "cpu",
    report: flags.Report = None,
    as_json: flags.Json = False,
) -> None:
    """Search your controller's parameters on half of a log, and estimate the gain on the rest."""
    flags.check_destinations([report], log.path)
    ends = _ranges(",".join(ranges))
    most = flags.limits(limits)
    make = flags.imported("--family", family)
    trajectories, gamma = log.opened(invocation, gamma, device, keep=(), outcomes=list(most))
    found = tdformer.tune(
        trajectories,
        gamma,
        make,
        ends,
        limits=most,
        horizon=horizon,
        history=history,
        confidence=confidence,
        quick=quick,
        seed=seed,
        device=device,
        progress=True,
    )
    printing.improvement(found, as_json)
    if report is not None:
        with working("Writing the report"):
            tdformer.write_report(found, trajectories, report)
    if found.gain is None:
        raise typer.Exit(1)


def _ranges(text: str) -> dict[str, tuple[float, float]]:
    """Read a list such as `kp=0.1:5,ki=0.01:0.5,kd=0`. A single number is both ends."""
    ranges = {}
    for part in flags.names(text) or ():
        name, _, ends = map(str.strip, part.partition("="))
        if name in ranges:
            raise InputError(f"--ranges has {quoted(name)} twice. Give each parameter once.")
        low, is_pair, high = ends.partition(":")
        try:
            ranges[name] = float(low), float(high if is_pair else low)
        except ValueError:
            raise InputError(
                f"--ranges has {quoted(part)}. Give the ends of each, as in kp=0.1:5,ki=0.01:0.5."
            ) from None
    return ranges
