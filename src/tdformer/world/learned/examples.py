"""What a part of the model learns from, and how long it may take."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tdformer.networks.ensemble import Ensemble
from tdformer.networks.losses import Loss
from tdformer.networks.training import WIDTH, Problem, Trainer


@dataclass(frozen=True, kw_only=True)
class Effort:
    """Effort is counted in training steps, which the members of an ensemble share.

    Attributes:
        moves: the most for the smallest log and for the largest.
        others: the most for a network whose errors do not compound along a rollout.
    """

    moves: tuple[int, int]
    others: int


@dataclass(frozen=True, eq=False)
class Examples:
    """Examples are the `inputs` of some logged steps, with those steps' folds and weights."""

    inputs: Tensor
    fold: Tensor
    weights: Tensor | None

    def __len__(self) -> int:
        return len(self.fold)

    def __getitem__(self, rows: Tensor) -> "Examples":
        weights = None if self.weights is None else self.weights[rows]
        return Examples(self.inputs[rows], self.fold[rows], weights)

    @property
    def weights_or_ones(self) -> Tensor:
        return torch.ones(len(self), dtype=torch.float64) if self.weights is None else self.weights

    def with_inputs(self, inputs: Tensor) -> "Examples":
        return replace(self, inputs=inputs)

    def with_weights(self, weights: Tensor) -> "Examples":
        return replace(self, weights=weights)


@dataclass(frozen=True, eq=False)
class Teacher:
    """A teacher trains the ensembles of one model, which all have that many `members`."""

    trainer: Trainer
    members: int
    effort: Effort

    @property
    def device(self) -> torch.device:
        return self.trainer.device

    def small_network(self, name: str, examples: Examples, loss: Loss, outputs: int) -> Ensemble:
        problem = Problem(
            name=name,
            inputs=examples.inputs.to(self.device),
            fold=examples.fold,
            weights=examples.weights,
            sizes=[WIDTH, WIDTH, outputs],
            loss=loss,
            members=self.members,
            steps=self.effort.others,
        )
        return self.trainer.train(problem)
