"""What all critics of one log share. Each part is made when it is first needed."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import cast

import torch
from torch import Tensor

from tdformer.policies.targets import LoggingPolicy
from tdformer.settings.arguments import Settings
from tdformer.settings.thresholds import CONTEXT_TOKENS, FOLDS, WINDOW
from tdformer.support.devices import CPU, moved
from tdformer.td.context import Context
from tdformer.transitions.batch import Batch
from tdformer.transitions.log import Log, Request
from tdformer.transitions.scaling import Scaler
from tdformer.transitions.table import StateTable
from tdformer.values import held_out
from tdformer.values.features.counts import TableSolution, count, is_table
from tdformer.values.features.in_context import set_without
from tdformer.values.features.nystrom import Nystrom
from tdformer.values.features.pairs import PairKernel, pair_kernel
from tdformer.values.lstd import Design
from tdformer.values.sums import Sums


class RoughValues(ABC):
    """Rough values are the logging policy's. They are cheap, and serve only to check and to guide.

    Attributes:
        design: features of the states, or None if those are the entries of a table.
    """

    design: Design | None

    @abstractmethod
    def encode(self, states: Tensor) -> Tensor:
        """Return raw states on one scale, or as places in a table."""

    @abstractmethod
    def held_out(self, batch: Batch) -> Tensor:
        """Return each token's value, by a fit that has seen no reward of its fold."""


class CountedValues(RoughValues):
    design = None

    def __init__(self, log: Log, settings: Settings) -> None:
        sample = log.sample.looking_ahead(settings.stages)
        sums = count([LoggingPolicy()], settings.stages, [sample])
        table = StateTable.scaled(sums.rows, log.schema)
        self._solution = TableSolution.of(
            table, sums.moves, policy=None, horizon=None, can_hold_out=log.can_hold_out
        )

    def encode(self, states: Tensor) -> Tensor:
        return self._solution.design.encode(states)

    def held_out(self, batch: Batch) -> Tensor:
        return self._solution.held_out_values(batch)


class KernelValues(RoughValues):
    """Each half of the folds is valued in a small kernel that was set on the other half."""

    design: Design

    def __init__(self, context: Context, pool: Tensor, scaler: Scaler, settings: Settings) -> None:
        halves = range(FOLDS // 2), range(FOLDS // 2, FOLDS)
        self._halves = [set_without(half, context, pool, scaler, settings) for half in halves]
        self._scaler = scaler
        self.design = self._halves[0].design

    @property
    def kernels(self) -> list[Nystrom]:
        return [cast(Nystrom, moved(half.design, CPU)) for half in self._halves]

    @property
    def backups(self) -> Callable[[Batch], Tensor]:
        """Return a function for r + γ V(s') at a batch's tokens, which a worker can be sent."""
        return partial(_backups, self.design, self._halves[0].weights[:, 0])

    def encode(self, states: Tensor) -> Tensor:
        return self._scaler(states)

    def held_out(self, batch: Batch) -> Tensor:
        first, second = (half.held_out_values(batch) for half in self._halves)
        middle = batch.fold_edges[FOLDS // 2]
        return torch.cat([first[:middle], second[middle:]])


def _backups(design: Design, weights: Tensor, batch: Batch) -> Tensor:
    return batch.rewards + batch.discounts * design.read(batch.states, weights).roll(-1)


@dataclass(frozen=True, eq=False)
class LoggedPairs:
    """These are the `sums` of the logged pairs (s, a), which no policy changes, and their decay."""

    sums: Sums
    decay: float


@dataclass(frozen=True, eq=False)
class Groundwork:
    """Groundwork is where the choice between a table and a kernel is made.

    Attributes:
        logged_pairs: by the share of the log that was summed.
    """

    log: Log
    settings: Settings
    request: Request
    logged_pairs: dict[float, LoggedPairs] = field(default_factory=dict)

    @cached_property
    def counts_states(self) -> bool:
        """Tell whether the states recur enough for the logging policy's values to be a table."""
        return is_table(self.log, on_policy=True, tuning=self.settings.tuning)

    @cached_property
    def counts_pairs(self) -> bool:
        """Tell whether states and actions recur enough for another policy's to be one."""
        if self.request.for_memory:
            return False
        return is_table(self.log, on_policy=False, tuning=self.settings.tuning)

    @cached_property
    def scaler(self) -> Scaler:
        return Scaler.of(self.log)

    @cached_property
    def context(self) -> Context:
        """Return what the pretrained model reads. A horizon becomes a discount of like reach."""
        context = self.log.sample.thinned(CONTEXT_TOKENS, WINDOW, self.settings.rng())
        return context.looking_ahead(self.settings.stages)

    @cached_property
    def rough(self) -> RoughValues:
        return CountedValues(self.log, self.settings) if self.counts_states else self.kernel_values

    @cached_property
    def kernel_values(self) -> KernelValues:
        return KernelValues(self.context, self.log.pool.states, self.scaler, self.settings)

    @cached_property
    def pair_kernel(self) -> PairKernel:
        return pair_kernel(self.log, self.kernel_values.kernels, self.settings)

    @cached_property
    def pair_penalty(self) -> Tensor:
        return moved(self.pair_kernel, self.settings.device).penalty()

    def held_out_values(self, batch: Batch) -> Tensor:
        """Return the logging policy's rough value of each token of a sample."""
        return batch.remembered("held-out values", partial(self.rough.held_out, batch))

    def history_gain(self, sample: Batch, errors: Tensor | None = None) -> float:
        """Return what the last move explains of a sample's returns, or of those `errors`."""

        def gain() -> float:
            values = self.held_out_values(sample)
            states = self.rough.encode(sample.states)
            return held_out.history_gain(sample, values, states, self.settings, errors)

        return sample.remembered("history gain", gain) if errors is None else gain()
