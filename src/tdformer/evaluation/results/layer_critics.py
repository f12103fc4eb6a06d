"""The value functions that only the layer-by-layer methods give."""

from dataclasses import dataclass, fields, replace
from typing import ClassVar, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from tdformer.models.base import TDTransformer
from tdformer.models.storing import restore_from_result, store_in_result
from tdformer.support.storage import Description, Tensors
from tdformer.td.kernels import GaussianScore
from tdformer.td.transitions import Transitions
from tdformer.values.critics.base import Critic
from tdformer.values.critics.kernel import Kernel

_QUERIES_AT_ONCE = 1024
_FARTHEST = 1e100  # its square is finite


@dataclass(frozen=True, eq=False)
class SoftmaxCritic(Kernel):
    """This critic is a softmax read-out of the centres' `weights`, at a bandwidth of 1.

    `counts` are the centres' sample weights, or a single 1 if they count alike.
    """

    name: ClassVar[str] = "softmax"
    counts: Tensor = torch.ones(1, dtype=torch.float64)  # noqa: RUF009

    def __call__(self, states: Tensor) -> Tensor:
        return torch.cat([self._read_out(chunk) for chunk in states.split(_QUERIES_AT_ONCE)])

    def _read_out(self, states: Tensor) -> Tensor:
        queries = self.kernel.place(states).clamp(-_FARTHEST, _FARTHEST)
        log_counts = self.counts.log().to(queries)[:, None]
        scores: Tensor = GaussianScore()(self.kernel.keys, queries) + log_counts
        return self.weights @ scores.softmax(dim=0)

    def stored(self) -> tuple[Description, Tensors]:
        description, tensors = super().stored()
        return description, tensors | {"counts": self.counts}

    @classmethod
    def restored(cls, description: Description, tensors: Tensors) -> Self:
        critic = super().restored(description, tensors)
        return replace(critic, counts=tensors.get("counts", critic.counts))


@dataclass(frozen=True, eq=False)
class ModelCritic(Critic):
    """This critic is a trained model with its context.

    States with too few columns are padded with zeros.
    """

    name: ClassVar[str] = "model"
    model: TDTransformer
    context: Transitions
    kernel = actions = None

    def __call__(self, states: Tensor) -> Tensor:
        padded = pad(states, (0, self.context.states.shape[1] - states.shape[1]))
        parts = padded.split(2 * _QUERIES_AT_ONCE)
        with torch.set_grad_enabled(states.requires_grad):
            return torch.cat([self.model(self.context, part) for part in parts])

    def stored(self) -> tuple[Description, Tensors]:
        description, weights = store_in_result(self.model)
        return {"model": description}, vars(self.context) | weights

    @classmethod
    def restored(cls, description: Description, tensors: Tensors) -> Self:
        parts = {part.name: tensors.get(part.name) for part in fields(Transitions)}
        return cls(restore_from_result(description["model"], tensors), Transitions(**parts))
