"""What every model of a process provides: `reset`, and `step`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import Self

from torch import Tensor

from tdformer.world.steps import Steps

ALL_MEMBERS = -1  # a run that follows the mean of an ensemble's members


@dataclass(frozen=True, eq=False)
class Starts:
    """Starts are the states at which some runs begin, (N, d).

    Those that are `rows` of logged `steps` have a past, which a model may read. Others have none.
    """

    states: Tensor
    steps: Steps | None = None
    rows: Tensor | None = None

    @classmethod
    def logged(cls, steps: Steps, rows: Tensor) -> "Starts":
        return cls(steps.states[rows], steps, rows)

    def __len__(self) -> int:
        return len(self.states)

    def __getitem__(self, index: Tensor) -> "Starts":
        rows = None if self.rows is None else self.rows[index]
        return Starts(self.states[index], self.steps, rows)


@dataclass(frozen=True, eq=False)
class ModelState:
    """A model's state has a row for each of N runs. Callers read only the `observations`.

    Those are (N, d), encoded as the log's states are. A model adds fields for all else that it
    remembers, each a tensor with a row for each run.
    """

    observations: Tensor

    def __len__(self) -> int:
        return len(self.observations)

    def __getitem__(self, rows: Tensor) -> Self:
        return type(self)(*(part.index_select(0, rows) for part in self._parts()))

    def where(self, kept: Tensor, other: Self) -> Self:
        """Return these rows where `kept` (N,) is set, and elsewhere those of the other state."""
        pairs = zip(self._parts(), other._parts(), strict=True)
        return type(self)(
            *(own.where(kept.view(-1, *[1] * (own.ndim - 1)), theirs) for own, theirs in pairs)
        )

    def detached(self) -> Self:
        """Return the same state, through which no gradient passes back to earlier steps."""
        return type(self)(*(part.detach() for part in self._parts()))

    def _parts(self) -> list[Tensor]:
        return [getattr(self, each.name) for each in fields(self)]


@dataclass(frozen=True, eq=False, kw_only=True)
class Step:
    """A step is what a model makes of N states and actions.

    Terminations are left as chances, so that a caller can either weigh by them or draw them. The
    *amounts* are the reward and then any further outcomes.

    Attributes:
        next_state: what follows if the episode goes on.
        ending: the chance that it terminates instead, (N,).
        ongoing, final: the mean amounts if it goes on, and if it terminates, (N, amounts).
        left_range: the next state would have been far from all that the log shows, (N,).
        disagreement: how far an ensemble's members are apart about the move, (N,).
        durations: the time that each step takes, (N,). None if each takes one unit.
    """

    next_state: ModelState
    ending: Tensor
    ongoing: Tensor
    final: Tensor
    left_range: Tensor
    disagreement: Tensor
    durations: Tensor | None = None

    @property
    def amounts(self) -> Tensor:
        """Return the mean amounts, whether or not the episode goes on."""
        return self.ongoing.lerp(self.final, self.ending[:, None])


class Model(ABC):
    """A model takes many runs one step further at a time. Its tensors are on the CPU."""

    @property
    def members(self) -> int:
        """Return the size of its ensemble. Member k has not seen fold k of the log."""
        return 1

    @abstractmethod
    def reset(self, starts: Starts, member: Tensor | None = None) -> ModelState:
        """Begin a run at each start.

        Args:
            member: the one that each run follows, or `ALL_MEMBERS`, which is the default. (N,).
        """

    @abstractmethod
    def step(self, state: ModelState, actions: Tensor, draws: Tensor | None) -> Step:
        """Take one step of each run.

        Args:
            actions: (N,) places among the labels, or (N, k) numbers.
            draws: (N,), uniform on [0, 1). They pick the noise, so two runs with the same draws
                meet the same noise. With None, each takes its most typical step.
        """
