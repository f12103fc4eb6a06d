"""Any module as one model with a leading dimension of seeds, as tdformer's own models have."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tdformer.models.base import TDTransformer
from tdformer.models.calling import check_outputs
from tdformer.support.arrays import Array, as_array, library_of
from tdformer.td.transitions import Transitions, each_part


class Members(TDTransformer):
    """Each seed's module runs on its own tasks, as one batch (tasks, n, d).

    Its dropout, and whatever else torch draws for it, depend on its seed and the `step` alone.
    """

    def __init__(self, members: Sequence[nn.Module], seeds: Sequence[int]) -> None:
        nn.Module.__init__(self)
        self.members, self._seeds, self.step = nn.ModuleList(members), seeds, 0

    def forward(self, context: Transitions, queries: Any, *, every_layer: bool = False) -> Tensor:
        asked = queries.flatten(1, -3)

        def values(member: Any, i: int, own: Transitions) -> Tensor:
            found: Tensor = member(own, asked[i])
            check_outputs(found, asked[i], may_have_actions=False)
            return found

        return self._each(values, context)

    def last_iterate(self, context: Transitions) -> Tensor:
        """Of a chain of thought."""
        return self._each(lambda member, _, own: member.generate(own)[-1], context)

    def _each(self, run: Callable[[Any, int, Transitions], Tensor], context: Transitions) -> Tensor:
        batch = context.rewards.shape[:-1]
        flat = each_part(context, lambda part: part.flatten(1, len(batch) - 1))
        return self.by_seed(run, flat).reshape(*batch, -1)

    def by_seed(self, run: Callable[[Any, int, Transitions], Tensor], tasks: Transitions) -> Tensor:
        """Stack what `run` gives for each member, its index and its own part of the tasks."""
        device = tasks.rewards.device
        gpus = [device] if device.type == "cuda" else []
        generators = [torch.cuda.default_generators[gpu.index] for gpu in gpus]
        found = []
        for i, (member, seed) in enumerate(zip(self.members, self._seeds, strict=True)):
            own_seed = int(np.random.default_rng([seed, self.step]).integers(2**63))
            with torch.random.fork_rng(gpus):
                for generator in (torch.default_generator, *generators):
                    generator.manual_seed(own_seed)
                found.append(run(member, i, tasks[i]))
        return torch.stack(found)

    def _gradients(self, outputs: Tensor, slope: Tensor) -> list[Array]:
        every = super()._gradients(outputs, slope)
        each, stack = len(every) // len(self.members), library_of(as_array(outputs)).stack
        return [stack(every[k::each]) for k in range(each)]
