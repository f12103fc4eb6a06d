"""`tdformer pretrain`."""

import json
import math
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import typer

from tdformer.cli import printing
from tdformer.cli.flags import Device, Json, imported
from tdformer.support.messages import InputError, listed, quoted

_MODELS = ("softmax", "cot", "kernel", "linear", "adaptive", "q-learning", "standard")
_PROBED_TASKS = 16  # enough to show every action

# How the shipped weights were made. These replace the defaults of the adaptive model.
_SHIPPED: dict[str, Any] = {"source": "synthetic", "steps": 5400, "context": 12_000, "tasks": 1}
_SHIPPED |= {"held_out": 128, "learning_rate": 1.5e-3, "half_life": 1350}
_OWN_DEFAULTS = {"adaptive": _SHIPPED, "q-learning": {"source": "mdps"}}


def _flag(meaning: str, *names: str) -> Any:
    return typer.Option(*names, help=meaning)


def pretrain(
    invocation: typer.Context,
    model: Annotated[
        str, typer.Argument(help=f"{', '.join(_MODELS)}, or a module:function that builds one.")
    ],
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
        str,
        _flag(
            "The tasks: boyan, random, synthetic, mdps, bandits, darkroom, or module:function. "
            "For q-learning the default is mdps."
        ),
    ] = "boyan",
    objective: Annotated[
        str, _flag("td, optimal-action, distillation, or module:function.")
    ] = "td",
    states: Annotated[int | None, _flag("States of a built-in task (10).")] = None,
    features: Annotated[int | None, _flag("Features of a built-in task (4; mdps, 8).")] = None,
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
    """Train a transformer on many tasks. The same command resumes a run that was stopped.

    `adaptive` has defaults of its own, which rebuild the shipped weights.
    """
    import torch

    from tdformer import pretraining

    if model not in _MODELS and ":" not in model:
        raise InputError(
            f"There is no model {quoted(model)}. Give one of {listed(_MODELS)}, or module:function."
        )
    given = dict(invocation.params)
    for name, value in _OWN_DEFAULTS.get(model, {}).items():
        origin = invocation.get_parameter_source(name)
        given[name] = value if origin and origin.name == "DEFAULT" else given[name]
    given |= {name: given[name] or None for name in ("half_life", "clip", "start_scale")}
    if ":" in objective:
        given["objective"] = imported("--objective", objective)
    known = {each.name for each in fields(pretraining.Recipe)}
    recipe = pretraining.Recipe(**{name: x for name, x in given.items() if name in known})
    draw = _source(given["source"], recipe.held_out, states=states, features=features, gamma=gamma)
    with torch.random.fork_rng([]):  # so that the same command builds the same model again
        torch.default_generator.manual_seed(0)
        built = _built(model, draw, recipe.context, layers=layers, shared=shared, masked=masked)
    out = out or Path(f"{model.rpartition(':')[2]}.safetensors")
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


def _built(
    name: str, source: Any, context: int, *, layers: int | None, shared: bool, masked: bool
) -> Any:
    """Return the model, as wide as the source's states and with as many actions."""
    import numpy as np
    import torch

    from tdformer import models
    from tdformer.models.storing import KINDS
    from tdformer.td import GaussianKernel, Transitions

    if name not in (*KINDS, "q-learning", "adaptive") and not (shared and masked):
        raise InputError("Only the constructions take --per-layer and --dense. Leave them out.")
    if ":" in name:
        if layers is not None:
            raise InputError("Your function decides the model's depth. Leave out --layers.")
        return imported("MODEL", name)()
    if name == "adaptive":
        return models.AdaptiveTDTransformer(layers or 300, dtype=torch.float32)

    probe = source(_PROBED_TASKS, context + 1, np.random.default_rng(0))
    # `pretrain` says what is wrong with any other return value.
    width = probe.states.shape[-1] if isinstance(probe, Transitions) else 1
    actions = _number_of_actions(probe)
    depth = (8 if name == "cot" else 3) if layers is None else layers
    if name == "standard":
        return models.StandardTransformer(width, depth, actions=actions)
    options: dict[str, Any] = {"shared": shared, "masked": masked, "dtype": torch.float32}
    if name == "q-learning":
        if actions is None:
            raise InputError("That source has no actions. Give --source mdps, bandits or darkroom.")
        return models.QLearningTransformer(width, depth, actions=actions, sink_value=0, **options)
    if name == "kernel":
        options["kernel"] = GaussianKernel()
    return KINDS[name](width, depth, **options)


def _number_of_actions(probe: Any) -> int | None:
    if getattr(probe, "actions", None) is None:
        return None
    if probe.optimal_values is not None:
        return int(probe.optimal_values.shape[-1])
    return int(probe.actions.max()) + 1


def _source(name: str, held_out: int, **shape: Any) -> Any:
    from tdformer import tasks

    given = {option: value for option, value in shape.items() if value is not None}
    families: dict[str, Any] = {
        "boyan": tasks.BoyanChains,
        "random": tasks.RandomMRPs,
        "mdps": tasks.RandomMDPs,
        "bandits": tasks.Bandits,
        "darkroom": tasks.Darkroom,
    }
    family = families.get(name)
    taken = {field.name for field in fields(family)} if family else set()
    if refused := [option for option in given if option not in taken]:
        raise InputError(f"That source decides --{refused[0]}. Leave that flag out.")
    if family:
        return family(**given)
    return tasks.SyntheticProcesses(held_out) if name == "synthetic" else imported("--source", name)
