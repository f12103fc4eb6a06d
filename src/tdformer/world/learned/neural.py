"""Moves by an ensemble of networks: a brief trial of whether they would pay, and their training."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tdformer.networks.losses import Loss, at_rows
from tdformer.networks.training import BATCH_ROWS, WIDTH, Problem, Trainer
from tdformer.world.learned.examples import Teacher
from tdformer.world.learned.inputs import Inputs
from tdformer.world.learned.material import WIDE_FROM, Material
from tdformer.world.learned.model import LearnedModel
from tdformer.world.learned.moves import MoveLoss, Moves, output_widths

_DEPTH = 3  # hidden layers; two extrapolate worse, and four no better
_ROWS_PER_TRAINING_STEP = 4  # each further step takes this many more transitions
_HELD_OUT_PARTS = 7  # of a large log's fold
_TRIAL_STEPS = 200
_TRIAL_ROWS = 30_000


@dataclass(frozen=True, eq=False)
class NeuralMoves:
    """It trains networks on the moves of some `material`."""

    material: Material

    def trained(self, inputs: Inputs, teacher: Teacher) -> LearnedModel:
        """Return a model that has only its moves."""
        material, rows = self.material, self.material.going_on
        columns, examples = material.columns, material.examples(inputs, rows)
        least, most = teacher.effort.moves
        is_wide = len(rows) * len(columns.learned) >= WIDE_FROM
        problem = Problem(
            name="dynamics",
            inputs=examples.inputs.to(teacher.device),
            fold=examples.fold,
            weights=examples.weights,
            sizes=[*[2 * WIDTH if is_wide else WIDTH] * _DEPTH, self._outputs],
            loss=MoveLoss(columns, *material.observations_at(rows), teacher.device),
            members=teacher.members,
            steps=min(least + len(rows) // _ROWS_PER_TRAINING_STEP, most),
            batch_rows=2 * BATCH_ROWS if material.is_large else BATCH_ROWS,
            held_out_parts=_HELD_OUT_PARTS if material.is_large else 1,
            members_apart=material.is_large,
        )
        return material.bare_model(inputs, Moves(columns, teacher.trainer.train(problem)))

    def promise(self, model: LearnedModel, trainer: Trainer) -> float:
        """Return the share of a model's held-out error that one briefly trained network removes.

        The network adds to the model's outputs, so it shows only what that has missed: a bend, a
        jump, noise that depends on the state, or what changes a label. It adds in units of each
        column's error, or its own roughness would drown its gains where some are nearly exact.
        """
        material = self.material
        rows = material.going_on[:: len(material.going_on) // _TRIAL_ROWS + 1]
        examples = material.examples(model.inputs, rows)
        held_out = model.moves.predictor(examples.inputs)[examples.fold, torch.arange(len(rows))]
        now, after = material.observations_at(rows)
        learned = material.columns.learned
        errors = learned.standardised(now, after) - held_out[:, : len(learned)]
        units = torch.ones(held_out.shape[1])
        units[: len(learned)] = errors.abs().mean(dim=0)
        loss = _OnTopOf(
            MoveLoss(material.columns, now, after, trainer.device),
            outputs=held_out.to(trainer.device),
            units=units.to(trainer.device),
        )
        problem = Problem(
            name="first model",
            inputs=examples.inputs.to(trainer.device),
            fold=examples.fold,
            weights=examples.weights,
            sizes=[WIDTH, WIDTH, self._outputs],
            loss=loss,
            members=1,
            steps=_TRIAL_STEPS,
        )
        network = trainer.train(problem)
        unseen = (examples.fold == examples.fold.min()).nonzero().T.to(trainer.device)
        outputs = network(at_rows(problem.inputs, unseen))
        return float(loss(0 * outputs, unseen) - loss(outputs, unseen))

    @property
    def _outputs(self) -> int:
        return max(sum(output_widths(self.material.columns)), 1)


@dataclass(frozen=True, eq=False)
class _OnTopOf:
    """It is a `loss` of what a network adds to fixed `outputs` (rows, outputs), in `units`."""

    loss: Loss
    outputs: Tensor
    units: Tensor

    def __call__(self, outputs: Tensor, rows: Tensor) -> Tensor:
        return self.loss(self._sums(outputs, rows), rows)

    def slopes(self, outputs: Tensor, rows: Tensor) -> Tensor:
        return self.units * self.loss.slopes(self._sums(outputs, rows), rows)

    def _sums(self, outputs: Tensor, rows: Tensor) -> Tensor:
        return at_rows(self.outputs, rows) + self.units * outputs
