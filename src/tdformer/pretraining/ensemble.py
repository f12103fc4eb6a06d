"""One model for each seed, run as one batch and trained by Adam, each on its own."""

import copy
import math
from collections.abc import Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from tdformer.models.base import TDTransformer
from tdformer.models.storing import KINDS
from tdformer.pretraining.members import Members
from tdformer.pretraining.recipe import Recipe
from tdformer.pretraining.starts import started
from tdformer.support.arrays import Array, as_array, library_of

_BETA_1, _BETA_2, _EPSILON = 0.9, 0.999, 1e-8


def _takes_seeds(model: nn.Module) -> TypeGuard[TDTransformer]:
    """Only tdformer's own code is known to keep a leading dimension of seeds apart."""
    return type(model) in KINDS.values() and not any(True for _ in model.children())


class Ensemble:
    """A seed's weights are one row of a matrix, of which `model`'s parameters are views.

    So a step is a few operations whatever the number of seeds. `torch.optim.Adam`, to which the
    tests compare it, would spend longer on bookkeeping than a small model takes to run.
    """

    def __init__(
        self, template: nn.Module, recipe: Recipe, seeds: Sequence[int], device: torch.device
    ) -> None:
        self._template, self._recipe, self._seeds = template, recipe, seeds
        members = [started(template, recipe.start_scale, seed) for seed in seeds]
        rows = [torch.cat([w.reshape(-1) for w in member.parameters()]) for member in members]
        self._rows = torch.stack(rows).detach().to(device)
        self._mean, self._square = torch.zeros_like(self._rows), torch.zeros_like(self._rows)
        self._arrays = [as_array(x) for x in (self._rows, self._mean, self._square)]
        flags = [torch.full((w.numel(),), w.requires_grad) for w in template.parameters()]
        self._trains = as_array(torch.cat(flags).to(self._rows))
        self.steps = 0
        self.model: TDTransformer
        if _takes_seeds(template) and recipe.objective == "td":
            self.model = copy.deepcopy(template).to(device)
            for name, weight in self._weights().items():
                setattr(
                    self.model, name, nn.Parameter(weight, getattr(template, name).requires_grad)
                )
        else:
            self.model = Members(members, seeds).to(device)
            for name, weight in self._weights().items():
                for member, own in zip(members, weight, strict=True):
                    member.get_parameter(name).data = own

    def _weights(self) -> dict[str, Tensor]:
        """Views, each with the seeds as its first dimension."""
        shapes = {name: weight.shape for name, weight in self._template.named_parameters()}
        pieces = self._rows.split([shape.numel() for shape in shapes.values()], dim=1)
        return {
            name: piece.view(len(piece), *shape)
            for (name, shape), piece in zip(shapes.items(), pieces, strict=True)
        }

    def moments(self) -> dict[str, Tensor]:
        return {"adam.mean": self._mean, "adam.square": self._square}

    def states(self) -> list[dict[str, Tensor]]:
        """Each seed's `state_dict`, with its buffers. Writing to these tensors changes it."""
        if isinstance(self.model, Members):
            return [member.state_dict() for member in self.model.members]
        weights = self._weights()
        return [{name: w[i] for name, w in weights.items()} for i in range(len(self._seeds))]

    def members(self) -> dict[int, Any]:
        """Copies, on the template's device."""
        members = {seed: copy.deepcopy(self._template) for seed in self._seeds}
        for member, state in zip(members.values(), self.states(), strict=True):
            member.load_state_dict(state)
        return members

    def set_steps(self, steps: int) -> None:
        """The count also seeds the members' dropout."""
        self.steps = steps
        if isinstance(self.model, Members):
            self.model.step = steps

    def step(self, gradients: Sequence[Array]) -> Array:
        """Returns each seed's gradient norm. A gradient that is not finite counts as 0."""
        rows, mean, square = self._arrays
        recipe, library = self._recipe, library_of(rows)
        gradient = library.concatenate([part.reshape(len(rows), -1) for part in gradients], 1)
        gradient *= self._trains
        norm = (gradient * gradient).sum(1) ** 0.5
        if recipe.clip:
            gradient /= (norm[:, None] / recipe.clip).clip(min=1)
        gradient[~library.isfinite(norm)] = 0
        if recipe.weight_decay:
            gradient += recipe.weight_decay * self._trains * rows

        self.set_steps(self.steps + 1)
        mean += (1 - _BETA_1) * (gradient - mean)
        square += (1 - _BETA_2) * (gradient * gradient - square)
        root = math.sqrt(1 - _BETA_2**self.steps)
        size = recipe.learning_rate * root / (1 - _BETA_1**self.steps)
        size *= 0.5 ** ((self.steps - 1) / (recipe.half_life or math.inf))
        rows -= size * mean / (square**0.5 + _EPSILON * root)
        return norm
