"""Fit a context by table or by kernel, behind one interface."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from tdformer._devices import CPU
from tdformer.evaluation.anchors import Anchors
from tdformer.evaluation.context import Context
from tdformer.evaluation.critics import KernelCritic, TableCritic
from tdformer.evaluation.cross_fit import CrossFit
from tdformer.evaluation.kernel_basis import KernelBasis
from tdformer.evaluation.kernel_space import KernelSpace
from tdformer.evaluation.scaling import Scaler
from tdformer.evaluation.selection import choose_space
from tdformer.evaluation.support import share_beyond_horizon, unfamiliar_share
from tdformer.evaluation.tabular import Moves, StateTable, TableSpace, are_ids
from tdformer.logs.states import StateSchema


class TableFit(CrossFit):
    def __init__(self, context: Context, schema: StateSchema, horizon: int | None) -> None:
        table = StateTable.of(context.states)
        indexed = context.with_states(table.index(context.states)[:, None])
        super().__init__(
            indexed, TableSpace(Moves.of(indexed), len(table.rows), horizon is not None), horizon
        )
        scale = (1 / context.states.std(dim=0, correction=0)).nan_to_num(posinf=0)
        ids = are_ids(context.states, schema)
        self.critic = TableCritic(table, self.weights[:, -1].clone(), scale[:0] if ids else scale)

    def encode(self, states: Tensor) -> Tensor:
        return self.critic.locate(states)[0][:, None]

    def unsupported_share(self, anchors: Anchors) -> float:
        """Discounted arrivals at states that the log never leaves from."""
        return min(1.0, float(self.adjoint(anchors)[-1].sum()))

    def unfamiliar_share(self, states: Tensor) -> float:
        return float(self.critic.locate(states)[1].double().mean())


@dataclass(frozen=True)
class ChosenKernel:
    """All that the search settles."""

    scaler: Scaler
    basis: KernelBasis
    trace: float
    decay: float

    @classmethod
    def of(cls, scaler: Scaler, space: KernelSpace) -> "ChosenKernel":
        # A new basis leaves its cached m × m penalty behind.
        return cls(scaler, space.basis.to(CPU), space.trace, space.decay)


class KernelFit(CrossFit):
    def __init__(
        self, context: Context, schema: StateSchema, horizon: int | None, rng: np.random.Generator
    ) -> None:
        self._rng = rng
        self._scaler = Scaler.fit(context.states, schema)
        context = context.with_states(self._scaler(context.states))
        space = choose_space(context, horizon, rng)
        super().__init__(context, space, horizon)
        self.kernel = ChosenKernel.of(self._scaler, space)
        self.critic = KernelCritic(self._scaler, space.basis, self.weights[:, -1].clone())

    def encode(self, states: Tensor) -> Tensor:
        return self._scaler(states)

    def unsupported_share(self, anchors: Anchors) -> float:
        return share_beyond_horizon(self.context, anchors, self.horizon, self._rng)

    def unfamiliar_share(self, states: Tensor) -> float:
        return unfamiliar_share(self.context, self.encode(states), self._rng)
