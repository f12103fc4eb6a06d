"""A `torch.nn.Module` as a policy, with or without recurrent layers."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from tdformer.policies.exported import require_numbers
from tdformer.policies.memory import takes_memory, with_memory
from tdformer.support.messages import InputError


def as_function(module: nn.Module) -> Callable[..., Any]:
    has_second_argument = len(inspect.signature(module.forward).parameters) > 1
    if takes_memory(module.forward) or (recurrent_layers(module) and has_second_argument):
        return _Recurrent(module)
    refuse_recurrent(module)
    return ModuleCall(module)


def recurrent_layers(policy: Any) -> list[nn.Module]:
    """Return those of a module, or of the module that a model keeps as its `policy`."""
    network = policy if isinstance(policy, nn.Module) else getattr(policy, "policy", None)
    if not isinstance(network, nn.Module):
        return []
    return [part for part in network.modules() if isinstance(part, nn.RNNBase | nn.RNNCellBase)]


def refuse_recurrent(policy: Any) -> None:
    if recurrent_layers(policy):
        raise without_memory()


def without_memory() -> InputError:
    return InputError(
        "The policy is recurrent, and would be run without its memory. Give a function or a "
        "module f(observations, memory) that returns (actions, memory)."
    )


class ModuleCall:
    """Calls a module in evaluation mode, on a tensor of its own type and on its own device."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._parts = list(module.modules())
        first_layer = next(part for part in self._parts if not list(part.children()))
        # TorchScript keeps only the name of a layer's class.
        kind = getattr(first_layer, "original_name", None)
        self._reads_ids = isinstance(first_layer, nn.Embedding) or kind == "Embedding"
        self._device, self._dtype = _device_and_type(module)

    def __call__(self, observations: NDArray[Any], *memory: Any) -> Any:
        with self.evaluating():
            return self._module(self.inputs(observations), *memory)

    def inputs(self, observations: NDArray[Any]) -> Tensor:
        require_numbers(observations[:1].ravel())
        if self._reads_ids:
            return torch.as_tensor(observations).long().squeeze(-1).to(self._device)
        # The type comes first, since some devices have no float64.
        return torch.as_tensor(observations).to(self._dtype).to(self._device)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Switch off gradients and training mode, and then give each part its own mode back."""
        in_training = [part for part in self._parts if getattr(part, "training", False)]
        try:
            if in_training:
                self._stop_training(in_training)
            with torch.no_grad():
                yield
        finally:
            for part in in_training:
                part.training = True

    def _stop_training(self, parts: list[nn.Module]) -> None:
        if not any(isinstance(part, torch.fx.GraphModule) for part in self._parts):
            self._module.eval()
            return
        for part in parts:  # what `torch.export` made refuses `eval`
            part.training = False


def _device_and_type(module: nn.Module) -> tuple[torch.device, torch.dtype]:
    """Go by its first parameter. A module that has none may hold its weights as buffers."""
    for parameter in module.parameters():
        if parameter.is_floating_point():
            return parameter.device, parameter.dtype
    tensors = [*module.parameters(), *module.buffers()]
    device = next((x.device for x in tensors if not x.is_cpu), torch.device("cpu"))
    types = [x.dtype for x in tensors if x.is_floating_point()]
    return device, max(types, key=lambda dtype: dtype.itemsize, default=torch.float32)


class _Recurrent:
    """A module that hands its input to a recurrent layer as it is gets sequences of one step.

    Such a layer would otherwise take the rows for the steps of a single episode.
    """

    def __init__(self, module: nn.Module) -> None:
        self._call = ModuleCall(module)
        self._layer = next((x for x in module.modules() if isinstance(x, nn.RNNBase)), None)
        self._is_settled = False
        self._time_axis: int | None = None

    def __call__(self, observations: NDArray[Any], memory: Any) -> Any:
        if not self._is_settled:
            self._time_axis = self._find_time_axis(observations)
            self._is_settled = True
        if self._time_axis is None:
            return self._call(observations, memory)
        sequences = np.expand_dims(observations, self._time_axis)
        output, memory = with_memory(self._call(sequences, memory))
        if isinstance(output, Tensor) and output.shape[:2] == sequences.shape[:2]:
            output = output.squeeze(self._time_axis)
        return output, memory

    def _find_time_axis(self, observations: NDArray[Any]) -> int | None:
        """Return None if the module makes sequences of the rows by itself."""
        if self._layer is None:
            return None
        ranks: list[int] = []  # of what reaches the layer
        hook = self._layer.register_forward_pre_hook(lambda _, given: ranks.append(given[0].ndim))
        with hook, suppress(IndexError, RuntimeError, ValueError):
            self._call(observations[[0, 0, 0]], None)
            if 2 not in ranks:
                return None
        return 1 if self._layer.batch_first else 0
