"""What a kind of features provides: its choice for a log, its fit, and a critic to keep."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tdformer._messages import Caveat
from tdformer.evaluation.checks.support import Support, support_of
from tdformer.evaluation.core.actions import ActionSpace
from tdformer.evaluation.core.errors import Errors
from tdformer.evaluation.core.log import Log, Starts
from tdformer.evaluation.core.lstd import Solution
from tdformer.evaluation.core.targets import Target
from tdformer.evaluation.core.tuning import Tuning
from tdformer.evaluation.features.nystrom import Nystrom

Tensors = dict[str, Tensor]
SUMMING = "Summing the transitions"


class Named:
    """A stored file gives its class by `name`."""

    name: ClassVar[str]

    @classmethod
    def called(cls, name: str) -> type[Self]:
        kinds = [cls]
        for kind in kinds:
            kinds += kind.__subclasses__()
        return next(kind for kind in kinds if vars(kind).get("name") == name)


class Critic(Named, ABC):
    """A fitted value function: what `predict` needs. It is on the CPU."""

    @abstractmethod
    def __call__(self, states: Tensor) -> Tensor: ...

    @abstractmethod
    def stored(self) -> tuple[dict[str, Any], Tensors]:
        """What it adds to a file's description, and its tensors."""

    @classmethod
    @abstractmethod
    def restored(cls, description: dict[str, Any], tensors: Tensors) -> "Critic": ...

    def unseen(self, states: Tensor) -> tuple[Tensor, str]:
        """Which of them the log has nothing like, and what becomes of those."""
        return torch.zeros(len(states), dtype=torch.bool), ""

    @property
    def kernel(self) -> Nystrom | None:
        """The one that says which states are alike. None if states are only names."""
        return None

    @property
    def of_actions(self) -> "ActionCritic | None":
        return None


class ActionCritic(Critic):
    """It also has the values of actions."""

    @property
    @abstractmethod
    def actions(self) -> ActionSpace: ...

    @abstractmethod
    def split(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """(base, slopes) such that Q(s, a) = base(s) + ⟨slopes(s), g(a)⟩."""

    @abstractmethod
    def usual_values(self, states: Tensor, tuning: Tuning) -> Tensor:
        """Q under the policy's mean action in states like these."""

    @abstractmethod
    def greedy(
        self, states: Tensor, support: Tensor, mask: Tensor | None, tuning: Tuning
    ) -> Tensor:
        """The best allowed action among those that the fit's `greedy_support` bears out."""

    @property
    def of_actions(self) -> "ActionCritic":
        return self

    def q(self, states: Tensor, actions: NDArray[np.generic]) -> Tensor:
        base, slopes = self.split(states)
        return base + (slopes * self.actions.embed(self.actions.read(actions, len(base)))).sum(
            dim=1
        )


@dataclass(frozen=True)
class Estimand:
    """A mean of values, ⟨functional, w⟩ plus what was earned, and its `column` among the errors.

    `corrected` is `plain` less the first-order bias of the decay.
    """

    functional: Tensor
    adjoint: Tensor
    plain: float
    corrected: float
    column: int


@dataclass(frozen=True)
class Assessment:
    """What the features know of an estimate, beyond its TD errors.

    Attributes:
        adjustment: to be added to another policy's value. NaN if it has none.
        error: a standard error for what that policy's TD errors do not show.
    """

    support: Support
    adjustment: float = 0.0
    error: float = 0.0


@dataclass(frozen=True, eq=False)
class Fit:
    """One target on one log.

    Attributes:
        functionals: the sums of those of the batches' `returns`, (m, returns, stages).
        logged: the logging policy's values, which may be rough, for the checks.
        kept: the features with their sums, if they can take further transitions.
    """

    log: Log
    target: Target
    solution: Solution
    functionals: Tensor
    critic: Critic
    logged: Solution
    kept: "Features | None"

    @cached_property
    def state_values(self) -> Tensor:
        return state_values(self.log, self.solution, self.target)

    def assess(self, starts: Starts, estimand: Estimand, errors: Errors) -> Assessment:
        encode = self.solution.design.encode
        return Assessment(support_of(self.log, encode, starts, self.target.on_policy))

    def greedy_support(self, errors: Errors) -> Tensor:
        """What `ActionCritic.greedy` needs to know of the log."""
        raise NotImplementedError


class Features(Named, ABC):
    """Those that a fit keeps for updates also define `stored`, `restored` and `without_sums`.

    Attributes:
        takes_new_labels: in a later log's states. Otherwise they count as unknown.
    """

    takes_new_labels = False

    @classmethod
    @abstractmethod
    def chosen(cls, log: Log, on_policy: bool) -> Self | None:
        """None if this kind does not suit the log."""

    @abstractmethod
    def fit(self, log: Log, targets: Sequence[Target]) -> list[Fit]:
        """Sum the log in one pass, add any sums that are kept, and solve for each target."""

    def doubts(self, log: Log) -> list[Caveat]:
        """About a log that they were not chosen on."""
        return []

    def without_sums(self) -> Self:
        raise NotImplementedError

    def stored(self) -> tuple[dict[str, Any], Tensors]:
        """All but what the critic stores."""
        raise NotImplementedError

    @classmethod
    def restored(cls, description: dict[str, Any], tensors: Tensors) -> Self:
        """From the critic's description and tensors together with their own."""
        raise NotImplementedError


def state_values(log: Log, solution: Solution, target: Target) -> Tensor:
    """Of some logged states, to check the fit on."""
    tokens, policy = log.checked_tokens, solution.design.decisions(log.pool, target)
    return solution.values(log.pool.states[tokens], policy[tokens])


def pack_stages(functionals: Tensor) -> Tensors:
    """With a horizon, episodes are cut off at few of its stages, and the others need no room."""
    used = functionals.flatten(0, -2).any(dim=0)
    return {"functionals": functionals[..., used], "used_stages": used}


def unpack_stages(tensors: Tensors) -> Tensor:
    packed, used = tensors["functionals"], tensors["used_stages"]
    functionals = packed.new_zeros(*packed.shape[:-1], len(used))
    functionals[..., used] = packed
    return functionals
