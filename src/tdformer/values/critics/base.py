"""Each kind of features gives a solution on a log, and from it a critic that can store itself."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from tdformer.logs.columns.states import StateSchema
from tdformer.policies.targets import Target
from tdformer.settings.tuning import Tuning
from tdformer.support.messages import Caveat
from tdformer.support.storage import Description, Tensors
from tdformer.transitions.actions import ActionSpace, Decisions
from tdformer.transitions.batch import Batch
from tdformer.transitions.log import Passes, spaced
from tdformer.values.errors import Errors
from tdformer.values.features.nystrom import Nystrom
from tdformer.values.groundwork import Groundwork
from tdformer.values.lstd import Solution
from tdformer.values.sums import Sums
from tdformer.values.td_layers import Probes

SUMMING = "Summing the transitions"


class Critic(ABC):
    """A critic is a fitted value function, on the CPU. A stored file gives its class by `name`.

    Attributes:
        kernel: says which states are alike. None if states are only names.
        actions: if it has their values too. It then defines `split` and `greedy`.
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
        """Flag the states that the log has nothing like, and say what becomes of those."""
        outcome = "are valued without that label"
        if self.kernel is None:
            return torch.zeros(len(states), dtype=torch.bool), outcome
        return self.kernel.scaler.has_new_labels(states), outcome

    def split(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """Return (base, slopes) such that Q(s, a) = base(s) + ⟨slopes(s), g(a)⟩."""
        raise NotImplementedError

    def greedy(
        self, states: Tensor, support: Tensor, mask: Tensor | None, tuning: Tuning
    ) -> Tensor:
        """Return the best allowed action among those that the `support` bears out."""
        raise NotImplementedError

    def q(self, states: Tensor, actions: Any) -> Tensor:
        assert self.actions
        base, slopes = self.split(states)
        taken = self.actions.read(actions, len(states))
        return base + (slopes * self.actions.embed(taken)).sum(dim=1)


class Features(Critic):
    """`Features` are a critic that is linear in some features.

    For the logging policy it keeps its sums, for updates.
    """

    takes_new_labels: ClassVar[bool] = False  # otherwise a later log's count as unknown
    is_dense: ClassVar[bool] = True  # so its sums cost m² a row

    @classmethod
    @abstractmethod
    def suits(cls, ground: Groundwork, on_policy: bool) -> bool: ...

    @classmethod
    @abstractmethod
    def solve(
        cls, ground: Groundwork, passes: Passes, targets: Sequence[Target], earlier: Self | None
    ) -> list["Solved"]:
        """Choose features or take the `earlier` ones, sum the log, and solve for each target.

        If the log is an addition to earlier ones, the sums are added to theirs.
        """

    def recoded(self, schema: StateSchema, own: StateSchema) -> Self:
        """Return the critic with its sums, for labels that are numbered as in that schema."""
        return self

    def doubts(self, ground: Groundwork) -> list[Caveat]:
        """Return the doubts about using these features on a log that they were not chosen on."""
        return []


@dataclass(frozen=True, eq=False)
class Solved:
    """A target is solved by TD's weights.

    Attributes:
        functionals: the sums of the batches' `returns`, (m, returns, stages).
        errors: those of each amount, if the pass that solved it has weighed them too.
    """

    ground: Groundwork
    passes: Passes
    target: Target
    solution: Solution
    functionals: Tensor
    critic: Features
    errors: list[Errors] | None = None

    @cached_property
    def state_values(self) -> Tensor:
        """Return the values of some logged states, to check the solution on, (states, amounts)."""
        pool = self.ground.log.pool
        design = self.solution.design
        policy = design.decisions(pool, self.target)
        tokens = spaced(len(pool))
        return design.read(pool.states[tokens], self.solution.by_amount[..., -1], policy[tokens])

    @property
    def sample(self) -> Batch:
        return self.passes.sample

    @property
    def multiplicities(self) -> Tensor:
        """Return how many of the summed transitions each token of the sample stands for.

        That times a fitted visit ratio is the token's weight in an estimate.
        """
        sample = self.sample
        summed = self.passes.share * self.ground.log.totals.transitions
        return summed / max(len(sample.sources), 1) * sample.sample_weights * sample.is_source

    @property
    def decisions(self) -> Decisions:
        """Return the policy's decisions at the tokens of the sample."""
        return self.solution.design.decisions(self.sample, self.target)

    @cached_property
    def td_errors(self) -> Tensor:
        """Return another policy's TD errors, (tokens, amounts), at a horizon's first step."""
        sample = self.sample
        weights = self.solution.by_amount[..., -2:]  # for the next state and for this one
        q, v = self.solution.design.read_transitions(sample, weights.flatten(1), self.decisions)
        q = q.unflatten(1, weights.shape[1:])[..., -1]
        next_values = v.unflatten(1, weights.shape[1:])[..., 0].roll(-1, 0)
        if self.solution.horizon == 1:
            next_values = torch.zeros_like(next_values)
        errors: Tensor = sample.amounts + sample.discounts[:, None] * next_values - q
        return errors * sample.is_source[:, None]

    def with_sums(self, sums: Sums, passes: Passes) -> "Solved":
        """Return the solution in the same dense features for one target's sums of those passes."""
        raise NotImplementedError

    def with_best_penalty(self, probes: Probes, functionals: list[Tensor]) -> "Solved":
        """Return the solution under the penalty that suits a large log, if there is a choice.

        The estimates of those `functionals`, each (m, stages), must stay about as they are.
        """
        return self

    def greedy_support(self) -> Tensor:
        """Return what a greedy policy needs in order to keep to the logged actions."""
        raise NotImplementedError


def last_stage(solution: Solution) -> Tensor:
    """Return the weights that a critic keeps: the reward's over the whole horizon, on the CPU."""
    return solution.weights[:, -1].cpu().clone()


def pack(functionals: Tensor) -> Tensors:
    """Return the functionals as they are stored.

    With a horizon, episodes are cut off at few stages, and the rest are 0.
    """
    used = functionals.any(dim=0).any(dim=0)
    return {"sums.functionals": functionals[:, :, used], "sums.used_stages": used}


def unpack(tensors: Tensors) -> Tensor:
    packed = tensors["sums.functionals"]
    used = tensors["sums.used_stages"]
    functionals = packed.new_zeros(*packed.shape[:2], len(used))
    return functionals.index_copy_(2, used.nonzero()[:, 0], packed)
