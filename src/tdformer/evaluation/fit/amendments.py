"""Two ways in which a log, as it was read, would mislead any estimator, and their remedies."""

from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from tdformer.evaluation.scores import t_half_width
from tdformer.logs.streaming.piece import ACTIONS, CENSORED, LOG_PROPENSITIES, Piece
from tdformer.settings.arguments import Settings
from tdformer.settings.thresholds import MATTERS, REJECT, ROUNDING
from tdformer.support.hashing import remainder, scramble
from tdformer.td.context import slices
from tdformer.transitions import weighted
from tdformer.transitions.log import Log, spaced
from tdformer.transitions.neighbours import nearest
from tdformer.transitions.scaling import Scaler
from tdformer.values.lstd import Design

_TIE_BREAK = 1e-3  # in standard deviations: it only tells equal states apart
_ROWS_AT_ONCE = 4096


@dataclass(frozen=True, eq=False)
class Successors:
    """`Successors` supply next states that the log lacks.

    A cut-off's last row, if it has no next state, borrows that of the likest of the `donors`.

    Left out, such rows would make terminations seem likelier than they are, since a row at the
    same step that terminates needs no next state and is kept.
    """

    scaler: Scaler
    donors: Piece

    @classmethod
    def if_needed(cls, log: Log) -> "Successors | None":
        """Return successors if their lack would matter beside the terminations' own noise."""
        totals = log.survey.totals
        rows = Piece.concatenate(log.survey.pool)
        bias = (totals.rows - totals.transitions) / totals.rows
        if CENSORED in rows.columns:  # it takes rows whether they would terminate or not
            bias = float(rows.lacks_next_state.mean())
        donors = rows[rows.has_outcome & ~rows.terminated]
        if bias * log.survey.terminations**0.5 <= MATTERS or not len(donors):
            return None
        donors = donors[spaced(len(donors)).numpy()]
        return cls(Scaler.standardising(torch.from_numpy(rows.states)), donors)

    def __call__(self, piece: Piece) -> Piece:
        piece = piece.recoded(self.donors.schema)
        lacking = piece.lacks_next_state
        next_states = piece.next_states.copy()
        near = nearest(self._places(piece[lacking]), self._places(self.donors), 1, torch.float64)
        donors = self.donors[near[:, 0].numpy()]
        duration = piece.duration.copy()
        columns = {}
        next_states[lacking] = donors.next_states
        duration[lacking] = np.where(duration[lacking] > 0, duration[lacking], donors.duration)
        if LOG_PROPENSITIES in piece.columns:
            columns[LOG_PROPENSITIES] = own = piece.columns[LOG_PROPENSITIES].copy()
            theirs = donors.columns[LOG_PROPENSITIES]
            own[lacking] = np.where(np.isnan(own[lacking]), theirs, own[lacking])
        columns = piece.columns | columns
        return replace(piece, next_states=next_states, duration=duration, columns=columns)

    def _places(self, rows: Piece) -> Tensor:
        """Place rows by their states, then by their actions, and then by lot."""
        lots = remainder(scramble(rows.row), 2**20) / 2**20
        parts = [self.scaler(torch.from_numpy(rows.states)).numpy(), _TIE_BREAK * lots]
        if ACTIONS in rows.columns:
            own, theirs = (
                x.columns[ACTIONS].reshape(len(x), -1 if len(x) else self._width)
                for x in (rows, self.donors)
            )
            if self.donors.action_labels:
                parts.append((own[:, None] == np.unique(theirs, axis=0)).all(axis=2))
            else:
                parts.append(own / np.maximum(theirs.std(axis=0), _TIE_BREAK) / self._width**0.5)
        return torch.from_numpy(np.column_stack(parts))

    @property
    def _width(self) -> int:
        return int(self.donors.columns[ACTIONS][0].size)


class StepEffect(IntEnum):
    """A step effect says whether the step matters beyond the state.

    An effect that is only `EARLY` has faded before the log's cut-offs.
    """

    NONE, EARLY, LASTING = range(3)


def step_effects(
    log: Log, design: Design | None, by_action: bool, settings: Settings
) -> list[StepEffect]:
    """Tell whether each amount, or terminations, go with the step beyond the state.

    It tests the covariance of the two residuals (Shah and Peters, 2020), for a trend, for the
    first and the last step, and for a late trend. States are explained by the `design`, or without
    one are names. With `by_action`, as for another policy, the action explains them too.
    """
    sample = log.sample
    tuning = settings.tuning
    tokens = log.sample.sources
    step = sample.step[tokens].double()
    none = [StepEffect.NONE] * log.amounts
    outcomes = [sample.amounts[tokens], sample.discounts[tokens] == 0]
    last = log.survey.steps.high
    late = (step - 2 * last / 3) * (step > last / 3)  # a trend that leaves out the first third
    weights = sample.sample_weights[tokens]
    late -= (step > last / 3) * weighted.mean(late, weights * (step > last / 3))
    columns = torch.column_stack([step, step == 0, step == last, late, *outcomes])
    if len(tokens) < 2 or not settings.gamma:
        return none
    columns -= weighted.mean(columns, weights)
    unit = sample.unit[tokens].unique(return_inverse=True)[1]

    def covariances(of: Tensor) -> tuple[Tensor, Tensor]:
        products = weights[:, None] * (of[:, :4, None] * of[:, None, 4:]).flatten(1)
        by_unit = products.new_zeros(int(unit.max()) + 1, products.shape[1])
        by_unit.index_add_(0, unit, products)
        chance = [t_half_width(x.numpy(), REJECT) for x in by_unit.T]
        total = by_unit.sum(dim=0)
        return total, total.abs() > torch.tensor(chance) + ROUNDING * products.abs().sum(0)

    plain, is_related = covariances(columns)
    if not is_related.any():
        return none
    taken = step.new_zeros(len(tokens), 0)
    if by_action and log.actions:
        taken = log.actions.embed(sample.actions[tokens])
    fitted = explained(sample.states[tokens], taken, columns, weights, design)
    left, is_left = covariances(columns - fitted)
    # An imperfect fit leaves a little of any trend that the state carries.
    found = (is_related & is_left & (left / plain > tuning.unexplained_trend)).view(4, -1)
    # Terminations are too few to show that their trend has stopped.
    lasts = found[:, -1].any() | found[2:, :-1].any(dim=0)
    return [
        StepEffect.LASTING if lasting else StepEffect(int(own.any()))
        for lasting, own in zip(lasts, found.T[:-1], strict=True)
    ]


def explained(
    states: Tensor, taken: Tensor, columns: Tensor, weights: Tensor, design: Design | None
) -> Tensor:
    """Regress the columns on the states' features and on what was `taken`, and return the fit."""
    if design is None:
        is_named = bool((taken == taken.round()).all())
        entry = torch.cat([states, taken * is_named], dim=1).unique(dim=0, return_inverse=True)[1]

        def means(of: Tensor) -> Tensor:
            sums = of.new_zeros(len(of), of.shape[1]).index_add_(0, entry, weights[:, None] * of)
            return (sums[entry] / torch.bincount(entry, weights)[entry, None]).nan_to_num(0)

        known = means(columns)
        features = taken - means(taken)
    else:
        rows = slices(0, len(states), _ROWS_AT_ONCE)
        scores = torch.cat([design.of_states(states[x]).cpu() for x in rows])
        known = torch.zeros_like(columns)
        features = torch.cat([scores, taken], dim=1)
    counted = weights[:, None] * features
    gram = counted.T @ features
    gram.diagonal().mul_(1 + 1e-9).add_(1e-9)
    fitted: Tensor = known + features @ torch.linalg.solve(gram, counted.T @ columns)
    return fitted
