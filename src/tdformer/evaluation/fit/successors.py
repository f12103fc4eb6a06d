"""Next states for the last rows of cut-off episodes, where the log lacks them.

Left out, such rows would make terminations seem likelier than they are, since a row at the same
step that terminates needs no next state and is kept.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from tdformer.logs.columns import Floats
from tdformer.logs.streaming.piece import ACTIONS, CENSORED, LOG_PROPENSITIES, Piece
from tdformer.settings.thresholds import MATTERS
from tdformer.support.hashing import remainder, scramble
from tdformer.transitions.log import Log, spaced
from tdformer.transitions.neighbours import nearest
from tdformer.transitions.scaling import Scaler

_TIE_BREAK = 1e-3  # in standard deviations: it only tells equal states apart
_LOTS = 2**20


@dataclass(frozen=True, eq=False)
class Successors:
    """Called on a piece, this lends each row without a next state that of the likest donor."""

    scaler: Scaler
    donors: Piece

    @classmethod
    def if_needed(cls, log: Log) -> "Successors | None":
        """Return successors if their lack would matter beside the terminations' own noise."""
        rows = Piece.concatenate(log.survey.pool)
        if CENSORED in rows.columns:  # censoring takes rows whether they would terminate or not
            lacking_share = float(rows.lacks_next_state.mean())
        else:
            totals = log.survey.totals
            lacking_share = (totals.rows - totals.transitions) / totals.rows
        # The rate of terminations is too high by that share, and n of them measure it to 1/√n.
        bias_over_noise = lacking_share * log.survey.terminations**0.5

        donors = rows[rows.has_outcome & ~rows.terminated]
        if bias_over_noise <= MATTERS or not len(donors):
            return None
        return cls(
            scaler=Scaler.standardising(torch.from_numpy(rows.states)),
            donors=donors[spaced(len(donors)).numpy()],
        )

    def __call__(self, piece: Piece) -> Piece:
        piece = piece.recoded(self.donors.schema)
        lacking = piece.lacks_next_state
        donors = self._likest(piece[lacking])

        next_states = piece.next_states.copy()
        next_states[lacking] = donors.next_states
        duration = piece.duration.copy()
        duration[lacking] = np.where(duration[lacking] > 0, duration[lacking], donors.duration)
        columns = dict(piece.columns)
        if LOG_PROPENSITIES in columns:
            logs = columns[LOG_PROPENSITIES].copy()
            of_donors = donors.columns[LOG_PROPENSITIES]
            logs[lacking] = np.where(np.isnan(logs[lacking]), of_donors, logs[lacking])
            columns[LOG_PROPENSITIES] = logs
        return replace(piece, next_states=next_states, duration=duration, columns=columns)

    def _likest(self, rows: Piece) -> Piece:
        """Return a donor for each row."""
        queries = self._places(rows)
        points = self._places(self.donors)
        return self.donors[nearest(queries, points, count=1, precision=torch.float64)[:, 0].numpy()]

    def _places(self, rows: Piece) -> Tensor:
        """Place rows by their states and actions, and equal ones by lot, (rows, coordinates)."""
        states = self.scaler(torch.from_numpy(rows.states)).numpy()
        lots = remainder(scramble(rows.row), _LOTS) / _LOTS
        coordinates = [states, _TIE_BREAK * lots]
        if ACTIONS in rows.columns:
            coordinates.append(self._action_coordinates(rows))
        return torch.from_numpy(np.column_stack(coordinates))

    def _action_coordinates(self, rows: Piece) -> Floats:
        """Return a flag for each of the donors' labels, or amounts in the donors' spread."""
        of_donors = self.donors.columns[ACTIONS].reshape(len(self.donors), -1)
        width = of_donors.shape[1]
        actions = rows.columns[ACTIONS].reshape(len(rows), width)
        if self.donors.action_labels:
            labels = np.unique(of_donors, axis=0)
            return np.asarray((actions[:, None] == labels).all(axis=2), float)
        spread = np.maximum(of_donors.std(axis=0), _TIE_BREAK)
        return np.asarray(actions / spread / width**0.5)
