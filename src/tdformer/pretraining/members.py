"""Any module as one model with a leading dimension of seeds, as tdformer's own models have."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tdformer.models.base import TDTransformer
from tdformer.support.arrays import Array, as_array, library_of
from tdformer.support.messages import InputError
from tdformer.td.transitions import Transitions


class Members(TDTransformer):
    """Each seed's module runs on its own tasks, as one batch (tasks, n, d).

    Its dropout draws from its seed and the `step` alone.
    """

    def __init__(self, members: Sequence[nn.Module], seeds: Sequence[int]) -> None:
        nn.Module.__init__(self)
        self.members, self._seeds, self.step = nn.ModuleList(members), seeds, 0

    def forward(self, context: Transitions, queries: Any, *, every_layer: bool = False) -> Tensor:
        asked = queries.flatten(1, -3)

        def values(member: Any, i: int, own: Transitions) -> Tensor:
            found = member(own, asked[i])
            if not isinstance(found, Tensor) or found.shape != asked.shape[1:-1]:
                given = tuple(found.shape) if isinstance(found, Tensor) else type(found).__name__
                raise InputError(
                    f"For queries of shape {tuple(asked.shape[1:])} the model returned {given}. "
                    f"It must return one value for each, {tuple(asked.shape[1:-1])}."
                )
            return found

        return self._each(values, context)

    def last_iterate(self, context: Transitions) -> Tensor:
        """Of a chain of thought."""
        return self._each(lambda member, _, own: member.generate(own)[-1], context)

    def _each(self, run: Callable[[Any, int, Transitions], Tensor], context: Transitions) -> Tensor:
        batch, found, device = context.rewards.shape[:-1], [], context.rewards.device
        flat = Transitions(*(part.flatten(1, len(batch) - 1) for part in vars(context).values()))
        gpus = [device] if device.type == "cuda" else []
        generator = torch.cuda.default_generators[device.index] if gpus else torch.default_generator
        for i, (member, seed) in enumerate(zip(self.members, self._seeds, strict=True)):
            with torch.random.fork_rng(gpus):
                generator.manual_seed(int(np.random.default_rng([seed, self.step]).integers(2**63)))
                found.append(run(member, i, flat[i]))
        return torch.stack(found).reshape(*batch, -1)

    def _gradients(self, outputs: Tensor, slope: Tensor) -> list[Array]:
        every = super()._gradients(outputs, slope)
        each, stack = len(every) // len(self.members), library_of(as_array(outputs)).stack
        return [stack(every[k::each]) for k in range(each)]
