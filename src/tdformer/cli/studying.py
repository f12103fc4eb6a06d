"""`tdformer study`."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from tdformer.cli import printing
from tdformer.cli.flags import Device, Json, Scheduler


class Study(StrEnum):
    softmax_td = "softmax-td"
    cot_td = "cot-td"
    cross_domain = "cross-domain"
    boolean = "boolean"
    control = "control"


def study(
    name: Annotated[Study, typer.Argument(help="A paper, or our own study of control.")],
    out: Annotated[Path, typer.Option(help="The folder for figures and numbers.")] = Path(
        "studies"
    ),
    quick: Annotated[bool, typer.Option("--quick", help="A small run, to see it work.")] = False,
    only: Annotated[str | None, typer.Option(help="Run just this experiment.")] = None,
    seeds: Annotated[
        int | None, typer.Option(min=1, help="How many seeds.", show_default="the study's own")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="The first of the seeds.")] = 0,
    device: Device = "cpu",
    scheduler: Scheduler = None,
    as_json: Json = False,
) -> None:
    """Measure a paper's claims. A claim that fails is a finding, and the exit status stays 0."""
    from tdformer.studies.running import run_study
    from tdformer.support.cluster import spread_over

    with spread_over(scheduler):
        outcome = run_study(
            name.value,
            out,
            quick=quick,
            only=only,
            first_seed=seed,
            seeds=seeds,
            device=device,
            announce=lambda step: printing.aside("running", step),
        )
    if as_json:
        typer.echo(json.dumps(outcome.summary, allow_nan=False))
    else:
        printing.claims([claim.cells() for claim in outcome.claims], outcome.summary["verdicts"])
    if quick:
        printing.aside("note", "A quick run is too small to judge the claims by.")
    printing.aside("note", f"Wrote {len(outcome.summary['files'])} files to {out}.")
