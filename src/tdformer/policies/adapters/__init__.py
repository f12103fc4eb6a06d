"""Other libraries' models as functions of raw observations (N, d).

Each is known by its attributes, so none of those libraries is imported.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from tdformer.policies.adapters import baselines, compiled, modules, torchrl
from tdformer.policies.exported import ExportedPolicy, Interface
from tdformer.policies.observations import Setting
from tdformer.policies.onnx import OnnxPolicy, is_onnx


@dataclass(frozen=True)
class Adapter:
    """A policy as a function f(observations), or f(observations, memory) if it has one.

    Attributes:
        asks_by_row: it runs the model once for each row.
        finds_its_columns: it is to be given every column, and picks its own by their names.
    """

    function: Any
    asks_by_row: bool = False
    finds_its_columns: bool = False


def adapted(policy: Any, setting: Setting) -> Adapter:
    """Return a model as a function, and anything else as it is."""
    if is_onnx(policy):
        return _onnx(policy, setting)
    policy = compiled.portable(policy)
    if isinstance(policy, compiled.CompiledModule):
        return Adapter(policy.function, asks_by_row=policy.asks_by_row)
    if baselines.is_model(policy):
        return Adapter(baselines.as_function(policy, setting.placed_names))
    if callable(getattr(policy, "predict", None)):
        modules.refuse_recurrent(policy)
        return Adapter(partial(_d3rlpy, policy.predict))
    if isinstance(policy, nn.Module):
        return _module(policy, setting)
    modules.refuse_recurrent(policy)
    return Adapter(policy)


def _onnx(path: Any, setting: Setting) -> Adapter:
    network = OnnxPolicy(path, setting)
    if network.interface is None:
        return Adapter(network.function, asks_by_row=network.asks_by_row)
    exported = ExportedPolicy(network.function, network.interface, setting)
    return Adapter(exported.function, finds_its_columns=True)


def _module(module: nn.Module, setting: Setting) -> Adapter:
    interface = getattr(module, "interface", None)
    if isinstance(interface, Interface):
        exported = ExportedPolicy(modules.ModuleCall(module), interface, setting)
        return Adapter(exported.function, finds_its_columns=True)
    if torchrl.is_actor(module):
        modules.refuse_recurrent(module)
        return Adapter(torchrl.TorchRLActor(module))
    return Adapter(modules.as_function(module))


def _d3rlpy(predict: Callable[[NDArray[Any]], Any], observations: NDArray[Any]) -> Any:
    return predict(observations.astype(np.float32))
