"""Each seed's own initial weights, for any module."""

import copy

import torch
from torch import nn

from tdformer.models.adaptive.model import AdaptiveTDTransformer
from tdformer.models.base import TDTransformer


def started(template: nn.Module, scale: float | None, seed: int) -> nn.Module:
    """Return a copy of the template with the seed's weights, or with its own if `scale` is None."""
    member = copy.deepcopy(template).cpu()
    if scale is not None:
        with torch.random.fork_rng([]), torch.no_grad():
            torch.default_generator.manual_seed(seed)
            _redraw(member, scale, seed)
    return member


def _redraw(module: nn.Module, scale: float, seed: int) -> None:
    """Parts come first, so that a module's own `reset_parameters` has the last word."""
    # The adaptive model is built as a working estimator, and is fine-tuned from its weights.
    if isinstance(module, AdaptiveTDTransformer):
        return
    for part in module.children():
        if any(weight.requires_grad for weight in part.parameters()):
            _redraw(part, scale, seed=int(torch.randint(2**62, ())))

    # torch's attention has the method under the private name.
    reset = getattr(module, "reset_parameters", getattr(module, "_reset_parameters", None))
    if reset is not None:
        frozen = [weight for weight in module.parameters() if not weight.requires_grad]
        kept = [(tensor, tensor.clone()) for tensor in (*frozen, *module.buffers())]
        reset()
        for tensor, before in kept:
            tensor.copy_(before)
    elif isinstance(module, TDTransformer):
        module.randomise(scale, seed)
    else:
        for weight in module.parameters(recurse=False):
            if weight.requires_grad:
                weight.add_(scale * torch.randn_like(weight))
