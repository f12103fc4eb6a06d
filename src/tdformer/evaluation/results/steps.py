"""What the policies would do at some logged steps, which a comparison keeps for its report."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from tdformer.evaluation.fit.fit import Fit
from tdformer.logs.columns.states import StateSchema
from tdformer.logs.streaming.piece import Piece
from tdformer.policies.targets import Target
from tdformer.transitions.actions import ActionSpace, Decisions

_STEPS = 2000  # a share in a fifth of them is good to 2.5 points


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
        settings = fit.settings
        assert log.actions
        rows = Piece.concatenate(log.survey.pool)
        known = rows.has_outcome.nonzero()[0]
        rows = rows[settings.rng(14).permutation(known)[:_STEPS]]
        batch = fit.passes.layout.batch(rows)
        order = rows.row.argsort()
        rows = rows[order[rows.row[order].searchsorted(batch.row[batch.sources].numpy())]]
        weights = settings.gamma**rows.elapsed * (rows.step < (settings.horizon or torch.inf))
        weights *= log.totals.transitions / len(rows) / log.totals.episodes
        weights *= batch.sample_weights[batch.sources].numpy()
        steps = batch.states[batch.sources], batch.actions[batch.sources], torch.tensor(weights)
        decisions = {
            k: x.decide(batch)[batch.sources]
            for k, x in targets.items()
            if not (x.on_policy or x.has_memory)
        }
        return cls(log.schema, log.actions, *steps, decisions)
