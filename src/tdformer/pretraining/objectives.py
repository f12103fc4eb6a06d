"""What a step of pretraining lowers."""

from collections.abc import Callable

import torch
from torch import Tensor

from tdformer.models.base import TDTransformer, windows
from tdformer.models.chain_of_thought import ChainOfThoughtTDTransformer
from tdformer.td.measures import eun
from tdformer.td.transitions import Transitions

# From a range of windows to each seed's loss and to the gradient of each parameter.
Objective = Callable[[int, int], tuple[Tensor, tuple[Tensor, ...]]]


def objective(model: TDTransformer, stream: Transitions, context: int) -> Objective:
    if isinstance(model, ChainOfThoughtTDTransformer):
        return _update_norm(model, stream, context)
    return _td_error(model, stream, context)


def _td_error(model: TDTransformer, stream: Transitions, context: int) -> Objective:
    """Half the squared TD error of the transition after each window.

    The next window predicts the target, which is held fixed. That takes a second query only
    where an episode was cut off, so that the next state is not where the stream goes on.
    """
    rewards, discounts = stream.rewards[..., context:], stream.discounts[..., context:]
    reached = stream.next_states[..., context - 1 :, :]
    left = torch.cat([stream.states[..., context:, :], reached[..., -1:, :]], dim=-2)
    goes_on = not ((reached - left)[..., 1:, :] * discounts[..., None]).any()
    queries = left[..., None, :] if goes_on else torch.stack([left, reached], dim=-2)
    predict, parameters = model._slide(stream, queries), list(model.parameters())

    def measure(first: int, stop: int) -> tuple[Tensor, tuple[Tensor, ...]]:
        values = predict(slice(first, stop + 1))
        fixed = values.detach()
        targets = rewards[..., first:stop].addcmul(discounts[..., first:stop], fixed[..., 1:, -1])
        excess = fixed[..., :-1, 0] - targets
        slope = torch.nn.functional.pad(excess[..., None], (0, values.shape[-1] - 1, 0, 1))
        gradients = torch.autograd.grad(
            values, parameters, slope.div_(excess[0].numel()), materialize_grads=True
        )
        return excess.square_().mean(dim=(1, 2)).div_(2), gradients

    return measure


def _update_norm(
    model: ChainOfThoughtTDTransformer, stream: Transitions, context: int
) -> Objective:
    def measure(first: int, stop: int) -> tuple[Tensor, tuple[Tensor, ...]]:
        prompts = windows(stream, context, slice(first, stop))
        losses = eun(model.generate(prompts)[-1], prompts).mean(dim=(1, 2))
        return losses.detach(), torch.autograd.grad(losses.sum(), list(model.parameters()))

    return measure
