"""What a model gets wrong on held-out steps, and whether the past would have told."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tdformer.networks.training import Trainer
from tdformer.world.base import Starts
from tdformer.world.learned.columns import LINK_ERRORS, correlations
from tdformer.world.learned.inputs import Inputs
from tdformer.world.learned.material import Material
from tdformer.world.learned.model import LearnedModel
from tdformer.world.learned.ridge import Moments

_MOST_ROWS = 20_000
_LEAST_CORRELATION = 0.15  # in a large log, whose errors go a little with anything
_FOLDS = 4
_STREAM = 14


@dataclass(frozen=True, eq=False)
class Residuals:
    """These are the errors at some `rows` that have a step before them.

    Attributes:
        of_moves, of_reward: in a step with drawn noise, (N, columns) and (N, 1).
        of_expected: those of the learned numbers with no noise, in units of their usual moves.
    """

    material: Material
    rows: Tensor
    of_moves: Tensor
    of_reward: Tensor
    of_expected: Tensor

    @classmethod
    def of(cls, model: LearnedModel, material: Material, trainer: Trainer) -> "Residuals":
        steps, learned = material.steps, material.columns.learned
        model = material.following_steps(model)
        rows = (steps.follows & (steps.fold < model.members)).nonzero()[:, 0]
        rows = rows[:: len(rows) // _MOST_ROWS + 1]
        state = model.reset(Starts.logged(steps, rows), member=steps.fold[rows])
        draws = torch.from_numpy(trainer.rng(_STREAM).random(len(rows)))
        drawn, typical = (model.step(state, steps.actions[rows], x) for x in (draws, None))
        real, goes_on = model.latest(steps.next_states[rows]), ~steps.terminated[rows, None]
        of_moves, of_typical = (
            (real - model.latest(step.next_state.observations)) * goes_on
            for step in (drawn, typical)
        )
        rewards = drawn.amounts[:, :1]
        return cls(
            material,
            rows,
            of_moves=of_moves,
            of_reward=steps.amounts[rows, : rewards.shape[1]] - rewards,
            of_expected=of_typical[:, learned.columns] / learned.spread,
        )

    def go_with_last_action(self) -> bool:
        """Tell whether any error goes with the action before, or the reward's with its change."""
        if not len(self.rows):
            return False
        actions, steps = self.material.spaces.actions, self.material.steps
        now, before = (actions.standardised(steps.actions[self.rows - lag]) for lag in (0, 1))
        every = torch.cat([self.of_moves, self.of_reward], dim=1)
        strongest = float(correlations(before, every).abs().max())
        by_chance = LINK_ERRORS / len(self.rows) ** 0.5
        if strongest > max(by_chance, _LEAST_CORRELATION if self.material.is_large else 0):
            return True
        of_wear = correlations((now - before).abs(), self.of_reward).abs().max()
        return float(of_wear) > max(by_chance, _LEAST_CORRELATION)

    def share_explained_by(self, inputs: Inputs) -> float:
        """Return the share of the errors that the past in those inputs explains, held out.

        It is what that adds to the present, and a mean over the learned numbers.
        """
        if not self.of_expected.numel():
            return 0.0
        read = inputs.of_steps(self.material.steps, self.rows)
        blocks = torch.arange(len(read)) * _FOLDS // len(read)
        moments = Moments.of(read, self.of_expected, blocks, _FOLDS, weights=None)
        left = [
            own.held_out_squares(own.without_each_fold(own.best_penalties())).sum(dim=0)
            for own in (moments.among(torch.arange(inputs.present_width)), moments)
        ]
        return float((1 - left[1] / left[0]).nan_to_num(0, 0, 0).mean())
