"""The one form in which every reader hands over a log."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tdformer.logs.columns import Flags, Floats, Integers
from tdformer.logs.columns.conversion import as_date
from tdformer.logs.columns.states import StateSchema
from tdformer.logs.formulas.formula import Formula
from tdformer.logs.notes import Note, as_assumptions, as_warnings
from tdformer.support.messages import Caveat, InputError, option

FEW_RUNS = 10  # a log with fewer is of long runs, and not of episodes


def has_reward(options: Mapping[str, Any]) -> bool:
    return options.get("reward") is not False


def require_reward(options: Mapping[str, Any]) -> None:
    if not has_reward(options):
        raise InputError(
            "The log was read with reward=False (--no-reward), so there is nothing to value. Give "
            f"{option('reward')} or {option('cost')} a column, or a formula such as 'abs(sp - pv)'."
        )


@dataclass(frozen=True)
class Origin:
    """An origin says how the source was read and, for each row, where it was and its keys."""

    roles: dict[str, str]
    options: dict[str, Any]
    rows: Integers
    episodes: NDArray[Any]
    steps: NDArray[Any]
    groups: NDArray[Any] | None
    date_units: dict[str, str | None]  # of the columns that held typed dates
    files: tuple[Path, ...] = ()
    formulas: dict[int, Formula] = field(default_factory=dict)  # by amount; 0 is the reward
    runs: int | None = None  # the episodes as given, if they were split at breaks

    def shown(self, role: str, key: Any) -> str:
        """Return an "episode" or a "step" as the user wrote it."""
        units = (self.date_units.get(name) for name, own in self.roles.items() if own == role)
        if (unit := next(filter(None, units), None)) and key == key:
            return as_date(key, unit)
        return str(key).removesuffix(".0") if isinstance(key, float) else str(key)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Trajectories:
    """Trajectories are a log with one row per step, ordered by episode and step.

    `tdformer.load` makes them.

    Attributes:
        observations: (rows, d). A text column holds the index of its label in sorted order.
        actions: (rows,) if discrete, (rows, k) if continuous, None if not logged.
        action_labels: the discrete actions in sorted order, or None. One-hot ones go by their 1.
        rewards: (rows,), earned on leaving the row's state. Of a log with costs, they are those.
        next_observations: (rows, d). NaN where the log does not say.
        terminated: (rows,), true on the last row of an episode that ended by itself.
        truncated: (rows,), true on the last row of an episode that was cut off.
        columns: the further columns that `load` was told to keep, by name.
    """

    observations: Floats
    actions: NDArray[Any] | None
    action_labels: tuple[Any, ...] | None
    rewards: Floats
    next_observations: Floats
    terminated: Flags
    truncated: Flags
    columns: Mapping[str, NDArray[Any]]
    _notes: tuple[Note, ...]
    _log_propensities: Floats | None
    _outcomes: Mapping[str, Floats] = field(default_factory=dict)
    _weights: Floats | None = None  # of each row's episode
    _censored: Flags | None = None  # only the row's state is known
    _resumes: Flags | None = None  # the row starts an episode only since a break precedes it
    _spare: Mapping[str, NDArray[Any]] = field(default_factory=dict)  # see `Roles`
    _durations: Floats  # of each step, in the units of the discount
    _groups: Integers  # numbered from 0
    _jumps: Flags  # the logged next state is not the following row's state
    _schema: StateSchema
    _origin: Origin

    @property
    def assumptions(self) -> tuple[str, ...]:
        """Return what the reader had to assume, as sentences."""
        return as_assumptions(self._notes)

    @property
    def warnings(self) -> tuple[Caveat, ...]:
        """Return the assumptions that are doubtful enough to mark every result."""
        return as_warnings(self._notes)

    @property
    def state_names(self) -> tuple[str, ...]:
        return self._schema.names

    @property
    def episodes(self) -> int:
        return int(np.sum(self.terminated | self.truncated))

    @property
    def transitions(self) -> int:
        """Count the rows whose outcome is known: all but the cut-off ones with no next state."""
        return int(np.sum(self.terminated | ~np.isnan(self.next_observations[:, 0])))

    def _rows(self, chosen: Flags | slice) -> "Trajectories":
        """Return some whole episodes."""

        def cut(parts: Mapping[str, Any]) -> dict[str, Any]:
            return {k: x[chosen] for k, x in parts.items() if isinstance(x, np.ndarray)}

        arrays = cut(vars(self))
        arrays["_groups"] = np.unique(arrays["_groups"], return_inverse=True)[1]
        origin = replace(self._origin, **cut(vars(self._origin)))
        arrays |= {name: cut(getattr(self, name)) for name in ("columns", "_spare", "_outcomes")}
        return replace(self, **arrays, _origin=origin)

    @property
    def _is_cost(self) -> bool:
        return "cost" in self._origin.roles.values()

    def _to_maximise(self) -> "Trajectories":
        """Return the log as a learner wants it: with costs negated, and no further outcomes."""
        require_reward(self._origin.options)
        roles = {name: "reward" if x == "cost" else x for name, x in self._origin.roles.items()}
        rewards = -self.rewards if self._is_cost else self.rewards
        formulas = {}
        if formula := self._origin.formulas.get(0):
            formulas[0] = formula.negated() if self._is_cost else formula
        origin = replace(self._origin, roles=roles, formulas=formulas)
        return replace(self, rewards=rewards, _outcomes={}, _origin=origin)

    def __len__(self) -> int:
        return len(self.rewards)

    def __repr__(self) -> str:
        return (
            f"Trajectories(episodes={self.episodes}, transitions={self.transitions}, "
            f"state_columns={len(self.state_names)})"
        )
