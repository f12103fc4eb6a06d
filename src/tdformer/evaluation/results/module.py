"""A result's critic as a module for other people's training loops."""

import torch
from torch import Tensor, nn

from tdformer.evaluation.results.layer_critics import ModelCritic
from tdformer.logs.columns.states import StateSchema
from tdformer.support.messages import InputError
from tdformer.values.critics.base import Critic


class CriticModule(nn.Module):
    """A critic's module maps states (..., d), or (..., history, d), to values (...).

    It has nothing to train.
    """

    def __init__(self, schema: StateSchema, critic: Critic, bounds: tuple[float, float]) -> None:
        super().__init__()
        self._schema = schema
        self._critic = critic
        self._bounds = bounds
        # A trained model is called as it is. One of the user's own has no stored form.
        is_model = isinstance(critic, ModelCritic)
        self._description, tensors = ({}, {}) if is_model else critic.stored()
        self._dtypes = {k: x.dtype for k, x in tensors.items() if not k.startswith("sums.")}
        for name in self._dtypes:
            # A kernel's weights are large and cancel, so `.float()` must not find them.
            own = tensors[name].clone(memory_format=torch.contiguous_format)
            own = own.view(torch.int64) if own.dtype == torch.float64 else own
            self.register_buffer(name.replace(".", "_"), own)

    def forward(self, states: Tensor) -> Tensor:
        values = self._values(stacked(states, self._schema, torch.float64)).clamp(*self._bounds)
        state_axes = 1 if self._schema.history == 1 else 2
        values = values.reshape(states.shape[:-state_axes])
        return values.to(states.dtype) if states.is_floating_point() else values

    def _values(self, rows: Tensor) -> Tensor:
        if self._critic.kernel is None:  # a table is read on the CPU, and its gradient is 0
            return self._critic(rows.cpu()).to(rows.device) + 0 * rows.sum(dim=1)
        buffers = zip(self._dtypes.items(), self.buffers(), strict=True)
        tensors = {name: buffer.view(dtype) for (name, dtype), buffer in buffers}
        return self._critic.restored(self._description, tensors)(rows)


def stacked(states: Tensor, schema: StateSchema, dtype: torch.dtype) -> Tensor:
    """Turn observations (..., d), or (..., history, d) with the latest last, into states.

    This is `StateSchema.stack` in torch: the latest observation, and then for each earlier one its
    labels and the changes of its numbers.
    """
    shape = (schema.width,) if schema.history == 1 else (schema.history, schema.width)
    if not isinstance(states, Tensor) or states.shape[-len(shape) :] != shape:
        given = tuple(states.shape) if isinstance(states, Tensor) else type(states).__name__
        wanted = ", ".join(map(str, shape))
        raise InputError(f"The states are {given}. Give a tensor (..., {wanted}).")
    if schema.history == 1:
        return states.to(dtype).reshape(-1, schema.width)
    frames = states.to(dtype).reshape(-1, *shape).flip(1)  # the latest first
    is_label = torch.tensor(schema.category_counts[: schema.width], device=states.device) > 0
    earlier = frames[:, 1:].where(is_label, frames[:, :-1] - frames[:, 1:])
    return torch.cat([frames[:, :1], earlier], dim=1).flatten(1)
