"""`tdformer pretrain`."""

import json
import math
from dataclasses import fields
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from tdformer.cli import printing
from tdformer.cli.flags import Device, Json, imported
from tdformer.support.messages import InputError


class Model(StrEnum):
    softmax = "softmax"
    cot = "cot"
    kernel = "kernel"
    linear = "linear"
    adaptive = "adaptive"


# How the shipped weights were made. These replace the defaults of the adaptive model.
_SHIPPED: dict[str, Any] = {"source": "synthetic", "steps": 5400, "context": 12_000, "tasks": 1}
_SHIPPED |= {"held_out": 128, "learning_rate": 1.5e-3, "half_life": 1350}


def _flag(meaning: str, *names: str) -> Any:
    return typer.Option(*names, help=meaning)


def pretrain(
    invocation: typer.Context,
    model: Annotated[Model, typer.Argument(help="The architecture.")],
    out: Annotated[
        Path | None,
        typer.Option(
            help="The checkpoint, resumed if it exists.", show_default="MODEL.safetensors"
        ),
    ] = None,
    metrics: Annotated[
        Path | None, typer.Option(help="A CSV file.", show_default="beside the checkpoint")
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, help="How many models to train at once.")] = 1,
    seed: Annotated[int, typer.Option(min=0, help="The first of the seeds.")] = 0,
    device: Device = "cpu",
    as_json: Json = False,
    layers: Annotated[
        int | None, _flag("Layers (3 by default), or steps of a chain of thought (8).")
    ] = None,
    shared: Annotated[bool, _flag("One set of weights.", "--shared/--per-layer")] = True,
    masked: Annotated[bool, _flag("Train under sparsity masks.", "--masked/--dense")] = True,
    source: Annotated[
        str, _flag("The tasks: boyan, random, synthetic, or module:function.")
    ] = "boyan",
    states: Annotated[int | None, _flag("States of a built-in task (10).")] = None,
    features: Annotated[int | None, _flag("Features of a built-in task (4).")] = None,
    gamma: Annotated[float | None, _flag("The discount of a built-in task (0.9).")] = None,
    steps: Annotated[int, _flag("Adam steps.")] = 2500,
    context: Annotated[int, _flag("Transitions in a window.")] = 30,
    tasks: Annotated[int, _flag("Tasks in a step.")] = 64,
    windows: Annotated[int, _flag("Windows of each task in a step.")] = 1,
    steps_per_task: Annotated[int, _flag("Steps before new tasks are drawn.")] = 1,
    held_out: Annotated[int, _flag("Predict this many transitions, and do not slide.")] = 0,
    learning_rate: Annotated[float, _flag("Adam's learning rate.")] = 3e-3,
    half_life: Annotated[float, _flag("Steps in which that halves. 0 keeps it constant.")] = 0.0,
    weight_decay: Annotated[float, _flag("An L2 penalty on the weights.")] = 0.0,
    clip: Annotated[float, _flag("The largest gradient norm. 0 for no limit.")] = 1.0,
    start_scale: Annotated[
        float, _flag("The size of the random start. 0 starts from the construction.")
    ] = 0.03,
) -> None:
    """Train a TD transformer on many tasks. The same command resumes a run that was stopped.

    `adaptive` has defaults of its own, which rebuild the shipped weights.
    """
    import numpy as np
    import torch

    from tdformer import pretraining
    from tdformer.models import AdaptiveTDTransformer
    from tdformer.models.storing import KINDS
    from tdformer.td import GaussianKernel, Transitions

    given = dict(invocation.params)
    for name, value in _SHIPPED.items() if model == Model.adaptive else ():
        origin = invocation.get_parameter_source(name)
        given[name] = value if origin and origin.name == "DEFAULT" else given[name]
    given |= {name: given[name] or None for name in ("half_life", "clip", "start_scale")}
    known = {each.name for each in fields(pretraining.Recipe)}
    recipe = pretraining.Recipe(**{name: x for name, x in given.items() if name in known})
    draw = _source(given["source"], recipe.held_out, states=states, features=features, gamma=gamma)
    if model == Model.adaptive:
        built: torch.nn.Module = AdaptiveTDTransformer(layers or 300, dtype=torch.float32)
    else:
        probe = draw(1, recipe.context + 1, np.random.default_rng(0))
        # `pretrain` says what is wrong with any other return value.
        width = probe.states.shape[-1] if isinstance(probe, Transitions) else 1
        options: dict[str, Any] = {"shared": shared, "masked": masked, "dtype": torch.float32}
        options |= {"kernel": GaussianKernel()} if model == Model.kernel else {}
        depth = (8 if model == Model.cot else 3) if layers is None else layers
        built = KINDS[model](width, depth, **options)
    out = out or Path(f"{model}.safetensors")
    metrics = metrics or out.parent / f"{out.stem}.metrics.csv"
    run = pretraining.pretrain(
        built,
        draw,
        recipe,
        seeds=range(seed, seed + seeds),
        checkpoint=out,
        metrics=metrics,
        device=device,
        progress=True,
    )
    losses = [x if math.isfinite(x) else None for x in run.metrics["loss"][-1].tolist()]
    summary = {"checkpoint": str(out), "metrics": str(metrics), "steps": recipe.steps}
    if as_json:
        outcome = {"seeds": list(run.models), "loss": losses, "diverged": run.diverged}
        typer.echo(json.dumps(summary | outcome))
    else:
        final = ", ".join("none" if loss is None else f"{loss:.4g}" for loss in losses)
        printing.table(summary | {"final loss": final})
    if run.diverged:
        printing.aside(
            "warning",
            f"The seeds {run.diverged} diverged. Start afresh with a lower --learning-rate or "
            "--start-scale, or with smaller states and rewards.",
        )
    if len(run.diverged) == seeds:
        raise typer.Exit(1)


def _source(name: str, held_out: int, **shape: Any) -> Any:
    from tdformer.tasks import BoyanChains, RandomMRPs, SyntheticProcesses

    given = {option: value for option, value in shape.items() if value is not None}
    if family := {"boyan": BoyanChains, "random": RandomMRPs}.get(name):
        return family(**given)
    own = SyntheticProcesses(held_out) if name == "synthetic" else imported("--source", name)
    if given:
        raise InputError(f"That source decides --{next(iter(given))}. Leave that flag out.")
    return own
