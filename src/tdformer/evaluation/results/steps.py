"""What the policies would do at some logged steps, which a comparison keeps for its report."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tdformer.evaluation.fit.fit import Fit
from tdformer.logs.columns import Floats
from tdformer.logs.columns.states import StateSchema
from tdformer.logs.streaming.piece import Piece
from tdformer.policies.targets import Target
from tdformer.transitions.actions import ActionSpace, Decisions

_STEPS = 2000  # a share in a fifth of them is good to 2.5 points
_STEPS_STREAM = 14


@dataclass(frozen=True, eq=False)
class SampledSteps:
    """Sampled steps are what the report and the printed rule are made from.

    `taken` are the logged actions, and `weights` the steps' parts in an episode's return.
    """

    schema: StateSchema
    actions: ActionSpace
    states: Tensor
    taken: Tensor
    weights: Tensor
    decisions: dict[str, Decisions]

    @classmethod
    def of(cls, fit: Fit, targets: Mapping[str, Target]) -> "SampledSteps":
        log = fit.log
        assert log.actions
        pool = Piece.concatenate(log.survey.pool)
        shuffled = fit.settings.rng(_STEPS_STREAM).permutation(np.flatnonzero(pool.has_outcome))
        rows = pool[shuffled[:_STEPS]]
        batch = fit.passes.layout.batch(rows)
        tokens = batch.sources

        # A batch has an order of its own, which the rows must follow.
        order = rows.row.argsort()
        rows = rows[order[rows.row.searchsorted(batch.row[tokens].numpy(), sorter=order)]]
        weights = _parts_in_a_return(rows, fit) * batch.sample_weights[tokens].numpy()
        decisions = {
            name: target.decide(batch)[tokens]
            for name, target in targets.items()
            if not (target.on_policy or target.has_memory)
        }
        return cls(
            schema=log.schema,
            actions=log.actions,
            states=batch.states[tokens],
            taken=batch.actions[tokens],
            weights=torch.tensor(weights),
            decisions=decisions,
        )


def _parts_in_a_return(rows: Piece, fit: Fit) -> Floats:
    """Return each sampled row's discount, times the steps of one episode that it stands for."""
    settings = fit.settings
    totals = fit.log.totals
    discounts = settings.gamma**rows.elapsed * (rows.step < (settings.horizon or np.inf))
    return np.asarray(discounts * (totals.transitions / len(rows) / totals.episodes))
