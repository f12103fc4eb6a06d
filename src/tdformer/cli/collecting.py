"""`tdformer collect`."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from tdformer.cli import flags, printing
from tdformer.cli.flags import Json, Seed, search_this_folder
from tdformer.support.messages import InputError, printable


def collect(
    env: Annotated[
        str, typer.Argument(help="A Gymnasium id, or a MetaWorld domain such as pick-place-v3.")
    ],
    out: Annotated[
        Path | None,
        typer.Option(help="A .npz, .h5, .parquet or .csv file.", show_default="ENV.npz"),
    ] = None,
    policy: Annotated[
        str | None,
        typer.Option(
            help="random, scripted, module:function, or a file from `improve`.",
            show_default="MetaWorld's script, or random",
        ),
    ] = None,
    episodes: Annotated[int, typer.Option(help="How many to log.")] = 100,
    max_steps: Annotated[
        int | None, typer.Option(help="Cut episodes off here.", show_default="the task's limit")
    ] = None,
    noise: Annotated[
        float, typer.Option(help="Gaussian on continuous actions; else the chance of a random one.")
    ] = 0.0,
    goal: Annotated[int | None, typer.Option(help="One MetaWorld goal for all episodes.")] = None,
    true_values: Annotated[
        int, typer.Option(help="Also value this many held-out states, in NAME.truth.ENDING.")
    ] = 0,
    gamma: Annotated[float | None, typer.Option(help="The discount of the true values.")] = None,
    rollouts: Annotated[int, typer.Option(help="Returns behind each true value.")] = 20,
    seed: Seed = 0,
    workers: Annotated[
        int | None, typer.Option(help="Processes.", show_default="all cores")
    ] = None,
    scheduler: flags.Scheduler = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace existing files.")] = False,
    as_json: Json = False,
) -> None:
    """Write a log of a policy in a Gymnasium or MetaWorld task."""
    from tdformer import tasks
    from tdformer.logs.formats.writing import log_destination, write_log

    out = out or Path(re.sub(r"[^\w-]+", "-", env) + ".npz")
    files = {"log": out, "truth": out.parent / f"{out.stem}.truth{out.suffix}"}
    for path in files.values():
        if log_destination(path).exists() and not overwrite:
            raise InputError(f"{printable(path)} exists. Give another --out, or --overwrite.")
    search_this_folder()
    settings: dict[str, Any] = {
        "episodes": episodes,
        "max_steps": max_steps,
        "noise": noise,
        "goal": goal,
        "true_values": true_values,
        "gamma": gamma,
        "rollouts": rollouts,
        "seed": seed,
    }
    acting = policy if policy in (None, "random", "scripted") else flags.policy(str(policy))
    collected = tasks.collect(
        env, acting, **settings, workers=workers, scheduler=scheduler, progress=True
    )

    origin = {"env": env, "policy": policy} | settings
    write_log(out, collected.log, origin)
    summary = {
        "log": str(out),
        "episodes": episodes,
        "transitions": len(collected.log["rewards"]),
        "mean_return": float(collected.log["rewards"].sum() / episodes),
    }
    if collected.truth is not None:
        write_log(files["truth"], collected.truth, origin)
        summary["truth"] = str(files["truth"])
    elif files["truth"].exists():
        printing.aside("warning", f"{files['truth']} belongs to the log that was replaced.")
    if as_json:
        typer.echo(json.dumps(summary))
    else:
        printing.table({key.replace("_", " "): value for key, value in summary.items()})
