"""One model for each seed, run as one batch and trained by Adam, each on its own."""

import copy
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tdformer.models.base import TDTransformer
from tdformer.pretraining.recipe import Recipe

_BETA_1, _BETA_2, _EPSILON = 0.9, 0.999, 1e-8


class Ensemble:
    """A seed's weights are one row of a matrix, of which `model`'s parameters are views.

    So a step is a few operations whatever the number of seeds. `torch.optim.Adam`, to which the
    tests compare it, would spend longer on bookkeeping than a small model takes to run.
    """

    def __init__(
        self, template: TDTransformer, recipe: Recipe, seeds: Sequence[int], device: torch.device
    ) -> None:
        self._template, self._recipe, self._seeds = template, recipe, seeds
        members = [copy.deepcopy(template) for _ in seeds]
        if recipe.start_scale is not None:
            for member, seed in zip(members, seeds, strict=True):
                member.randomise(recipe.start_scale, seed)
        rows = [nn.utils.parameters_to_vector(member.parameters()) for member in members]
        self._rows = torch.stack(rows).detach().to(device)
        self._mean, self._square = torch.zeros_like(self._rows), torch.zeros_like(self._rows)
        self._trains = None
        if not all(weight.requires_grad for weight in template.parameters()):
            flags = [torch.full((w.numel(),), w.requires_grad) for w in template.parameters()]
            self._trains = torch.cat(flags).to(device)
        self.steps = 0
        self.model = copy.deepcopy(template).to(device)
        for name, weight in self.weights().items():
            setattr(self.model, name, nn.Parameter(weight))

    def weights(self) -> dict[str, Tensor]:
        """Views, each with the seeds as its first dimension."""
        shapes = {name: weight.shape for name, weight in self._template.named_parameters()}
        pieces = self._rows.split([shape.numel() for shape in shapes.values()], dim=1)
        return {
            name: piece.view(len(piece), *shape)
            for (name, shape), piece in zip(shapes.items(), pieces, strict=True)
        }

    def moments(self) -> dict[str, Tensor]:
        return {"adam.mean": self._mean, "adam.square": self._square}

    def members(self) -> dict[int, TDTransformer]:
        """Copies, on the template's device."""
        members = {seed: copy.deepcopy(self._template) for seed in self._seeds}
        for i, member in enumerate(members.values()):
            member.load_state_dict({name: w[i] for name, w in self.weights().items()})
        return members

    def step(self, gradients: Sequence[Tensor]) -> Tensor:
        """Returns each seed's gradient norm. A gradient that is not finite counts as 0."""
        seeds, recipe = len(self._rows), self._recipe
        gradient = torch.cat([part.reshape(seeds, -1) for part in gradients], dim=1)
        if self._trains is not None:
            gradient *= self._trains
        norm: Tensor = torch.linalg.vector_norm(gradient, dim=1, keepdim=True)
        # An infinite norm makes the divisor infinite or NaN, with or without a clip.
        gradient.div_((norm / (recipe.clip or math.inf)).clamp_(min=1)).nan_to_num_(0, 0, 0)

        self.steps += 1
        self._mean.lerp_(gradient, 1 - _BETA_1)
        self._square.lerp_(gradient.square_(), 1 - _BETA_2)
        root = math.sqrt(1 - _BETA_2**self.steps)
        size = recipe.learning_rate * root / (1 - _BETA_1**self.steps)
        self._rows.addcdiv_(self._mean, self._square.sqrt().add_(_EPSILON * root), value=-size)
        return norm
