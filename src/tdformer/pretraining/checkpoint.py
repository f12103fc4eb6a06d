"""Saving a run, and taking it up again."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tdformer.models.storing import CHECKPOINT, WEIGHTS, describe
from tdformer.pretraining.ensemble import Ensemble
from tdformer.pretraining.metrics import Metrics
from tdformer.pretraining.recipe import Recipe
from tdformer.pretraining.streams import Source, sample
from tdformer.support.messages import InputError, listed, option, printable
from tdformer.support.storage import checksum

_METRICS = "metrics."


class Checkpoint:
    def __init__(
        self, path: Path, model: Any, source: Source, recipe: Recipe, seeds: Sequence[int]
    ) -> None:
        described = describe(model)
        probe = sample(source, recipe, recipe.tasks, getattr(model, "state_dim", None), [0])
        given = dict(model.state_dict()) if recipe.start_scale is None else {}
        self._path = path
        self._run: dict[str, Any] = {
            "model": described,
            "dtype": str(next(model.parameters()).dtype).removeprefix("torch."),
            "frozen": [name for name, w in model.named_parameters() if not w.requires_grad],
            "recipe": vars(recipe) | {"objective": _name_of(recipe.objective)},
            "seeds": list(seeds),
            "source": _fingerprint(vars(probe)),
            "start": _fingerprint(given),
            "gamma": round(float(probe.discounts.max()), 6),
        }

    def save(self, ensemble: Ensemble, metrics: Metrics) -> None:
        states = ensemble.states()
        tensors = {WEIGHTS + name: torch.stack([x[name] for x in states]) for name in states[0]}
        tensors |= ensemble.moments() | {_METRICS + name: x for name, x in metrics.items()}
        CHECKPOINT.write(self._path, self._run | {"step": ensemble.steps}, tensors)

    def restore(self, ensemble: Ensemble) -> Metrics:
        """Refuses a file of any other run, which is thereby never overwritten."""
        if not self._path.exists():
            return {}
        stored, tensors = CHECKPOINT.read(self._path)
        place = printable(self._path)
        theirs, ours = (_settings(run) for run in (stored, self._run))
        if changed := [name for name in ours if ours[name] != theirs.get(name)]:
            # Other settings change the sample by which a source is known.
            changed = [name for name in changed if name != "source"] or changed
            hint = " (A source must draw all its randomness from rng.)" * ("source" in changed)
            raise InputError(
                f"{place} holds a run that differs in {listed(changed)}.{hint} Give the same "
                "settings to resume it, or another file to start afresh."
            )
        if stored["step"] > self._run["recipe"]["steps"]:
            raise InputError(
                f"{place} has already had {stored['step']:,} steps. Give at least that many with "
                f"{option('steps')}, or another file."
            )
        for i, state in enumerate(ensemble.states()):
            for name, tensor in state.items():
                tensor.copy_(tensors[WEIGHTS + name][i])
        for name, moment in ensemble.moments().items():
            moment.copy_(tensors[name])
        ensemble.set_steps(stored["step"])
        return {k.removeprefix(_METRICS): x for k, x in tensors.items() if k.startswith(_METRICS)}


def _name_of(objective: Any) -> str:
    """A file holds no code, so a function is known by its name alone."""
    if isinstance(objective, str):
        return objective
    return f"function {getattr(objective, '__qualname__', type(objective).__qualname__)}"


def _settings(run: dict[str, Any]) -> dict[str, Any]:
    """All that decides the weights after a given step."""
    settings: dict[str, Any] = run["model"] | run["recipe"] | run
    free = ("model", "recipe", "steps", "report_every")
    return {name: value for name, value in settings.items() if name not in free}


def _fingerprint(tensors: dict[str, Tensor]) -> str:
    # In float32, so that another machine's rounding gives the same one.
    return checksum("", {name: x.detach().float().cpu() for name, x in tensors.items()})
