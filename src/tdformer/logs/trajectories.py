"""The one form in which every reader hands over a log."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tdformer._messages import Caveat
from tdformer.logs.columns import Flags, Floats, Integers
from tdformer.logs.states import StateSchema


@dataclass(frozen=True)
class Origin:
    """The role of each of the source's columns and, for each row, where it was and its keys."""

    roles: dict[str, str]
    rows: Integers
    episodes: NDArray[Any]
    steps: NDArray[Any]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Trajectories:
    """A log, one row per step, ordered by episode and step. `tdformer.load` makes one.

    Attributes:
        observations: (rows, d). A text column holds the index of its label in sorted order.
        actions: (rows,) if discrete, (rows, k) if continuous, None if not logged.
        action_labels: the discrete actions in sorted order, or None.
        rewards: (rows,), earned on leaving the row's state.
        next_observations: (rows, d). NaN where the log does not say.
        terminated: (rows,), true on the last row of an episode that ended by itself.
        truncated: (rows,), true on the last row of an episode that was cut off.
        columns: the further columns that `load` was told to keep, by name.
        assumptions: what the reader had to assume, as sentences.
        warnings: the assumptions that are doubtful enough to mark every result.
    """

    observations: Floats
    actions: NDArray[Any] | None
    action_labels: tuple[Any, ...] | None
    rewards: Floats
    next_observations: Floats
    terminated: Flags
    truncated: Flags
    columns: Mapping[str, NDArray[Any]]
    assumptions: tuple[str, ...]
    warnings: tuple[Caveat, ...]
    _groups: Integers  # numbered from 0
    _jumps: Flags  # the logged next state is not the following row's state
    _schema: StateSchema
    _origin: Origin

    @property
    def state_names(self) -> tuple[str, ...]:
        return self._schema.names

    @property
    def episodes(self) -> int:
        return int(np.sum(self.terminated | self.truncated))

    @property
    def transitions(self) -> int:
        """The rows whose outcome is known: all but the cut-off ones with no next state."""
        return int(np.sum(self._has_outcome))

    @property
    def _has_outcome(self) -> Flags:
        return self.terminated | ~np.isnan(self.next_observations[:, 0])

    def _rows(self, mask: Flags) -> "Trajectories":
        """Some whole episodes."""
        arrays = {k: x[mask] for k, x in vars(self).items() if isinstance(x, np.ndarray)}
        arrays["_groups"] = np.unique(arrays["_groups"], return_inverse=True)[1]
        origin = self._origin
        kept = Origin(origin.roles, origin.rows[mask], origin.episodes[mask], origin.steps[mask])
        changes: dict[str, Any] = arrays | {"_origin": kept}
        return replace(self, **changes, columns={k: x[mask] for k, x in self.columns.items()})

    def __len__(self) -> int:
        return len(self.rewards)

    def __repr__(self) -> str:
        return (
            f"Trajectories(episodes={self.episodes}, transitions={self.transitions}, "
            f"state_columns={len(self.state_names)})"
        )
