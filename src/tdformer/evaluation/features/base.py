"""What a kind of features provides: a fit to a log, and from it a critic that can store itself."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from tdformer._messages import Caveat
from tdformer._storage import Description, Tensors
from tdformer.evaluation.checks.balance import Balance
from tdformer.evaluation.checks.support import Support, support_of
from tdformer.evaluation.core.actions import ActionSpace
from tdformer.evaluation.core.intervals import Estimand
from tdformer.evaluation.core.log import Log, Starts
from tdformer.evaluation.core.lstd import Solution
from tdformer.evaluation.core.targets import Target
from tdformer.evaluation.core.tuning import Tuning
from tdformer.evaluation.features.nystrom import Nystrom

SUMMING = "Summing the transitions"


class Critic(ABC):
    """A fitted value function, on the CPU. A stored file gives its class by `name`.

    Attributes:
        kernel: says which states are alike. None if states are only names.
        actions: if it has their values too. It then defines `split`, `usual` and `greedy`.
    """

    name: ClassVar[str]
    kernel: Nystrom | None
    actions: ActionSpace | None

    @abstractmethod
    def __call__(self, states: Tensor) -> Tensor: ...

    @abstractmethod
    def stored(self) -> tuple[Description, Tensors]: ...

    @classmethod
    @abstractmethod
    def restored(cls, description: Description, tensors: Tensors) -> Self: ...

    def unseen(self, states: Tensor) -> tuple[Tensor, str]:
        """Which of them the log has nothing like, and what becomes of those."""
        none = torch.zeros(len(states), dtype=torch.bool)
        new = self.kernel.scaler.has_new_labels(states) if self.kernel else none
        return new, "are valued without that label"

    def split(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """(base, slopes) such that Q(s, a) = base(s) + ⟨slopes(s), g(a)⟩."""
        raise NotImplementedError

    def usual(self, states: Tensor, tuning: Tuning) -> Tensor:
        """Q under the policy's mean action in states like these."""
        return self(states)

    def greedy(
        self, states: Tensor, support: Tensor, mask: Tensor | None, tuning: Tuning
    ) -> Tensor:
        """The best allowed action among those that the fit's `greedy_support` bears out."""
        raise NotImplementedError

    def q(self, states: Tensor, actions: Any) -> Tensor:
        assert self.actions
        (base, slopes), taken = self.split(states), self.actions.read(actions, len(states))
        return base + (slopes * self.actions.embed(taken)).sum(dim=1)


class Features(Critic):
    """A critic that is linear in them. For the logging policy it keeps its sums, for updates."""

    takes_new_labels: ClassVar[bool] = False  # otherwise a later log's count as unknown

    @classmethod
    @abstractmethod
    def suits(cls, log: Log, on_policy: bool) -> bool: ...

    @classmethod
    @abstractmethod
    def fit(cls, log: Log, targets: Sequence[Target], earlier: Self | None) -> list["Fit"]:
        """Choose features or take the `earlier` ones, sum the log, and solve for each target.

        If the log is an addition to earlier ones, the sums are added to theirs.
        """

    def doubts(self, log: Log) -> list[Caveat]:
        """About a log that they were not chosen on."""
        return []


@dataclass(frozen=True, eq=False)
class Fit:
    """One target on one log.

    Attributes:
        functionals: the sums of those of the batches' `returns`, (m, returns, stages).
        logged: the logging policy's values, which may be rough, for the checks.
    """

    log: Log
    target: Target
    solution: Solution
    functionals: Tensor
    critic: Features
    logged: Solution

    @cached_property
    def state_values(self) -> Tensor:
        """Of some logged states, to check the fit on."""
        pool, tokens = self.log.pool, self.log.checked_tokens
        policy = self.solution.design.decisions(pool, self.target)
        return self.solution.values(pool.states[tokens], policy[tokens])

    @cached_property
    def td_errors(self) -> Tensor:
        """Of another policy, on the log's sample. With a horizon, at the first step."""
        sample, design = self.log.sample, self.solution.design
        policy = design.decisions(sample, self.target)
        q, v = design.read_transitions(sample, self.solution.weights[:, -2:], policy)
        later = v[:, 0].roll(-1) * (self.solution.horizon != 1)
        return (sample.rewards + sample.discounts * later - q[:, -1]) * sample.is_source

    def balanced(self, estimand: Estimand) -> tuple[Estimand, Balance]:
        """Less any bias of smoothing over actions, and with what may be left of it."""
        return estimand, Balance(torch.zeros(0))

    def support(self, starts: Starts, estimand: Estimand) -> Support:
        """What the features know of an estimate, beyond its TD errors."""
        return self.support_of_starts(starts)

    def support_of_starts(self, starts: Starts) -> Support:
        """What holds for any estimate from there."""
        return support_of(self.log, self.solution.design.encode, starts, self.target.on_policy)

    def greedy_support(self, estimand: Estimand) -> Tensor:
        raise NotImplementedError


def pack(functionals: Tensor) -> Tensors:
    """The whole log's. With a horizon, episodes are cut off at few stages, and the rest are 0."""
    used = functionals.any(dim=0).any(dim=0)
    return {"sums.functionals": functionals[:, :2, used], "sums.used_stages": used}


def unpack(tensors: Tensors) -> Tensor:
    packed, used = tensors["sums.functionals"], tensors["sums.used_stages"]
    functionals = packed.new_zeros(*packed.shape[:2], len(used))
    return functionals.index_copy_(2, used.nonzero()[:, 0], packed)
