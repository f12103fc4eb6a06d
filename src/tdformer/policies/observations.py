"""What a policy is shown: observations with named columns, and the setting that they come from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tdformer.policies.names import by_name
from tdformer.support.messages import InputError, listed, option, quoted

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Setting:
    """What is known of the log or the simulator in which a policy is to act.

    Attributes:
        names: of the d columns of an observation. A simulator's may have none.
        added: how many of the last columns are text that was guessed into a state of numbers. A
            policy sees those only if it asks for them by name.
        observations: some of the log's, (N, d).
        actions: some of the log's, (M, k), if they are continuous.
        bounds: a simulator's lowest and highest action, (k,) each, if they are continuous.
    """

    names: tuple[str, ...] = ()
    added: int = 0
    observations: NDArray[Any] | None = None
    actions: Floats | None = None
    bounds: tuple[Floats, Floats] | None = None

    @property
    def placed_names(self) -> tuple[str, ...]:
        """Return the names of the columns that a policy reads by their place."""
        return self.names[: len(self.names) - self.added]

    @property
    def action_width(self) -> int | None:
        """Return k, if the actions are continuous."""
        if self.actions is not None:
            return int(self.actions.shape[1])
        return None if self.bounds is None else len(self.bounds[0])


def without_last(observations: NDArray[Any], count: int) -> NDArray[Any]:
    """Return a copy without that many columns of text, in the type that the others share."""
    if not count:
        return observations.copy()
    return np.array(observations[:, :-count].tolist())


class Observations(np.ndarray[Any, Any]):
    """An array (N, d) whose columns can also be read by name. All that it gives is plain."""

    _names: tuple[str, ...] = ()
    _every: NDArray[Any]

    @classmethod
    def of(
        cls, array: NDArray[Any], names: Sequence[str], every: NDArray[Any] | None = None
    ) -> "Observations":
        """The `names` are those of `every` column, of which the array may have only the first."""
        named = array.view(cls)
        named._names = tuple(names)
        named._every = array if every is None else every
        return named

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()] if return_scalar else np.asarray(array)

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            return np.asarray(self)[key]
        place = self._place_of(key)
        is_shown = np.max(place) < self.shape[1]
        cells = (np.asarray(self) if is_shown else self._every)[:, place]
        return np.array(cells.tolist()) if cells.dtype == object else cells

    def ordered_as(self, names: tuple[str, ...]) -> NDArray[Any]:
        """Return a plain array with its columns in that order, if those are their names."""
        places = [place for place in by_name(names, self._names) if place is not None]
        if sorted(places) != list(range(self.shape[1])):
            return np.asarray(self)
        return np.asarray(self)[:, places]

    def _place_of(self, name: str) -> int | list[int]:
        """Return the place of a column, or those of a vector's entries."""
        entries = [i for i, own in enumerate(self._names) if own.startswith(f"{name}[")]
        if entries:
            return entries
        if name not in self._names:
            raise InputError(
                f"The policy asked for {quoted(name)}, which is not in the state "
                f"({listed(self._names)}). Add it with {option('state')}."
            )
        return self._names.index(name)
