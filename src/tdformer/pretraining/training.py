"""`pretrain`: the loop."""

import os
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tdformer.models.adaptive.model import AdaptiveTDTransformer
from tdformer.pretraining.checkpoint import Checkpoint
from tdformer.pretraining.ensemble import Ensemble
from tdformer.pretraining.metrics import Measure, as_csv, extended, measured, summarise
from tdformer.pretraining.objectives import objective
from tdformer.pretraining.recipe import Recipe
from tdformer.pretraining.streams import Source, streams
from tdformer.support.arrays import Array
from tdformer.support.checks import require, require_whole
from tdformer.support.devices import usable_device
from tdformer.support.files import writable_file, write_atomically
from tdformer.support.messages import InputError, option, printable
from tdformer.support.progress import progress_bar

_SECONDS_BETWEEN_SAVES = 5.0
_DEFAULT_RECIPE = Recipe()


@dataclass(frozen=True)
class Pretrained:
    """The outcome of `pretrain`.

    Attributes:
        models: the final model of each seed.
        metrics: each of shape (reports, seeds): `step`; the mean `loss` and `gradient_norm` since
            the report before; the share of those steps `skipped` for a gradient that was not
            finite; and whatever `measure` returned.
    """

    models: dict[int, Any]
    metrics: dict[str, Tensor]

    @property
    def diverged(self) -> list[int]:
        """The seeds that skipped most of their last steps."""
        shares = self.metrics["skipped"][-1].tolist()
        return [seed for seed, share in zip(self.models, shares, strict=True) if share > 0.5]


def pretrain(
    model: nn.Module,
    source: Source,
    recipe: Recipe = _DEFAULT_RECIPE,
    *,
    seeds: Iterable[int] = (0,),
    checkpoint: str | os.PathLike[str] | None = None,
    metrics: str | os.PathLike[str] | None = None,
    measure: Measure | None = None,
    device: str | torch.device = "cpu",
    progress: bool = False,
) -> Pretrained:
    """Train copies of a model on many tasks, by the recipe's objective.

    Args:
        model: any module whose `forward(context, queries)` takes `Transitions` (tasks, n) and
            states (tasks, q, d) to values (tasks, q), or to a number for each action,
            (tasks, q, A). It is left unchanged. Parameters with `requires_grad=False` keep their
            starting values.
        source: `source(count, length, rng)` returns `Transitions` of shape (count, length): a
            trajectory from each of `count` tasks. Episodes may end within it. For distillation it
            must be a learner's, so a source's `histories` are used if it has them.
        seeds: a seed decides its model's start and data, whatever the other seeds are.
        checkpoint: a file, written every few seconds and at the end. If it exists the run goes on
            from it, and ends with the same weights as if it had never stopped.
        metrics: a CSV file, written at the same times.
        measure: from a model to further metrics by name, called at each report.
        progress: show a bar on standard error.
    """
    is_module = isinstance(model, nn.Module) and any(True for _ in model.parameters())
    require("model", model, is_module, "a torch.nn.Module with parameters")
    require("source", source, callable(source), "a function of count, length and rng")
    require("recipe", recipe, isinstance(recipe, Recipe), "a Recipe")
    if recipe.objective == "distillation":
        source = getattr(source, "histories", source)
    dtype = next(model.parameters()).dtype
    dtypes = {weight.dtype for weight in model.parameters()}
    is_uniform = dtypes in ({torch.float32}, {torch.float64})
    require("The model's dtype", dtypes, is_uniform, "float32 or float64 throughout")
    if not any(weight.requires_grad for weight in model.parameters()):
        raise InputError("Every parameter of the model is frozen. Let one require gradients.")
    seeds = _checked_seeds(seeds)
    saved = None if checkpoint is None else writable_file(checkpoint, kind="checkpoint")
    table = None if metrics is None else writable_file(metrics)
    _check_metrics_file(table, saved)
    # The adaptive model sums and solves in float64, whatever its weights are.
    needed = torch.float64 if isinstance(model, AdaptiveTDTransformer) else dtype
    ensemble = Ensemble(model, recipe, seeds, usable_device(device, needed))
    file = None if saved is None else Checkpoint(saved, model, source, recipe, seeds)
    record = file.restore(ensemble) if file else {}

    def save() -> None:
        if file:
            file.save(ensemble, record)
        if table:
            write_atomically(table, as_csv(record, seeds))

    last_save, width = time.monotonic(), getattr(model, "state_dim", None)
    with progress_bar("Pretraining", recipe.steps, progress, ensemble.steps) as advance:
        for losses, norms in _reports(ensemble, source, recipe, seeds, width):
            report = summarise(ensemble.steps, losses, norms)
            report |= measured(measure, ensemble.members()) if measure else {}
            record = extended(record, report)
            advance(len(losses))
            if time.monotonic() - last_save >= _SECONDS_BETWEEN_SAVES:
                save()
                last_save = time.monotonic()
    save()
    return Pretrained(ensemble.members(), record)


@torch.enable_grad()
def _reports(
    ensemble: Ensemble, source: Source, recipe: Recipe, seeds: list[int], width: int | None
) -> Iterator[tuple[list[Array], list[Array]]]:
    """Take the remaining steps, and stop at each report with their losses and gradient norms."""
    model, per_task = ensemble.model, recipe.steps_per_task
    like = next(model.parameters())
    draws = streams(source, recipe, seeds, ensemble.steps // per_task, width, like)
    losses, norms, measure = [], [], None
    for step in range(ensemble.steps, recipe.steps):
        if measure is None or step % per_task == 0:
            measure = objective(model, next(draws), recipe)
        first = step % per_task * recipe.windows
        with np.errstate(all="ignore"):  # overflow is counted, as a skipped step
            loss, gradients = measure(first, first + recipe.windows)
            norms.append(ensemble.step(gradients))
        losses.append(loss)
        if ensemble.steps % recipe.report_every == 0 or ensemble.steps == recipe.steps:
            yield losses, norms
            losses, norms = [], []


def _checked_seeds(seeds: Iterable[int]) -> list[int]:
    given = list(seeds) if isinstance(seeds, Iterable) else []
    for seed in given:
        require_whole("A seed", seed, least=0)
    require("seeds", seeds, 0 < len(given) == len(set(given)), "distinct ones, such as range(10)")
    return [int(seed) for seed in given]


def _check_metrics_file(table: Path | None, checkpoint: Path | None) -> None:
    if table is None:
        return
    header, start = b"step,seed,loss,", b""
    if table.exists():
        with table.open("rb") as file:
            start = file.read(len(header))
    if table == checkpoint or start not in (b"", header):
        raise InputError(
            f"The metrics would overwrite {printable(table)}, which is no file of metrics. Give "
            f"another name with {option('metrics')}."
        )
