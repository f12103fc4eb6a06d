"""Models as a JSON description and tensors, and the checkpoint file that holds them."""

import copy
import os
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tdformer.models.adaptive.model import AdaptiveTDTransformer
from tdformer.models.base import TDTransformer
from tdformer.models.calling import Wrapped
from tdformer.models.chain_of_thought import ChainOfThoughtTDTransformer
from tdformer.models.kernel import KernelTDTransformer
from tdformer.models.linear import LinearTDTransformer
from tdformer.models.q_learning import QLearningTransformer
from tdformer.models.softmax import SoftmaxTDTransformer
from tdformer.models.standard import StandardTransformer
from tdformer.support.checks import require, require_whole
from tdformer.support.messages import InputError, listed, option, printable, quoted
from tdformer.support.storage import Description, Format, Tensors
from tdformer.td import kernels

_SHIPPED = Path(__file__).parent / "adaptive/weights.safetensors"

Model = TDTransformer | AdaptiveTDTransformer


def _from_version_1(description: Description, tensors: Tensors) -> None:
    description["recipe"] |= {"weight_decay": 0.0, "half_life": None}


def _from_version_2(description: Description, tensors: Tensors) -> None:
    description["recipe"]["objective"] = "td"


CHECKPOINT = Format("checkpoint", "`tdformer pretrain`", (_from_version_1, _from_version_2))

# The constructions that give state values.
KINDS: dict[str, type[TDTransformer]] = {
    model._kind: model
    for model in (
        SoftmaxTDTransformer,
        ChainOfThoughtTDTransformer,
        KernelTDTransformer,
        LinearTDTransformer,
    )
}
_STORED: dict[str, Any] = KINDS | {
    model._kind: model
    for model in (AdaptiveTDTransformer, QLearningTransformer, StandardTransformer)
}
_OWN = TDTransformer._kind  # that of every other module
_FUNCTIONS: dict[str, Any] = {
    function.__name__: function
    for function in (
        kernels.LinearKernel,
        kernels.ExponentialKernel,
        kernels.GaussianKernel,
        kernels.LaplaceKernel,
        kernels.MaternKernel,
        kernels.DotProductScore,
        kernels.GaussianScore,
    )
}
WEIGHTS = "weights."


def pretrained() -> AdaptiveTDTransformer:
    """A fresh copy of the model that `evaluate` runs, with the weights that the package holds."""
    return copy.deepcopy(shipped())


@cache
def shipped() -> AdaptiveTDTransformer:
    model: AdaptiveTDTransformer = load_models(_SHIPPED)[0].double()
    return model


def load_models(path: str | os.PathLike[str], model: nn.Module | None = None) -> dict[int, Any]:
    """The model of each seed in a checkpoint, on the CPU.

    Args:
        model: a module like the one that was trained, whose copies get the weights. A file holds
            no code, so a class, kernel, score or policy of your own needs it.
    """
    description, tensors = CHECKPOINT.read(path)
    is_module = model is None or isinstance(model, nn.Module)
    require("model", model, is_module, "a torch.nn.Module like the one that was trained")
    if model is None and description["model"]["kind"] == _OWN:
        raise InputError(
            f"{printable(path)} holds the weights of a {quoted(description['model']['class'])}, "
            "and no code. Build one in Python, and open the file by "
            "models.load_models(path, model=that)."
        )
    models = {}
    for i, seed in enumerate(description["seeds"]):
        weights = {name: each[i] for name, each in weights_in(tensors).items()}
        if model is None:
            models[seed] = rebuild(description["model"], weights)
        else:
            models[seed] = _filled(model, weights, getattr(torch, description["dtype"]))
    return models


def _filled(template: nn.Module, weights: Tensors, dtype: torch.dtype) -> nn.Module:
    model = copy.deepcopy(template).to("cpu", dtype)
    ours, theirs = (_shapes(state) for state in (model.state_dict(), weights))
    if unlike := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
        raise InputError(
            f"The checkpoint's weights do not fit that model, at {listed(unlike)}. Build it as it "
            "was built for pretraining."
        )
    model.load_state_dict(weights)
    return model


def weights_in(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {k.removeprefix(WEIGHTS): w for k, w in tensors.items() if k.startswith(WEIGHTS)}


def describe(model: Any) -> Description:
    """Return what rebuilds one of tdformer's models, or what tells any other module apart."""
    options = model._options() if type(model) in _STORED.values() else {}
    functions: dict[str, Any] = {name: x for name, x in options.items() if callable(x)}
    if not options or any(type(each) not in _FUNCTIONS.values() for each in functions.values()):
        return {
            "kind": _OWN,
            "class": type(model).__qualname__,
            "shapes": _shapes(model.state_dict()),
            "attributes": _plain_attributes(model),
        }
    stored = {name: {"class": type(f).__name__} | asdict(f) for name, f in functions.items()}
    return {"kind": model._kind} | options | stored


def _shapes(state: Tensors) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in state.items()}


def _plain_attributes(model: nn.Module) -> dict[str, str]:
    """Return the settings that no weight's shape shows, such as a depth or a rate of dropout."""
    attributes = {
        f"{path}.{name}": repr(value)
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, int | float | str) and name != "training" and name[0] != "_"
    }
    if isinstance(model, TDTransformer):
        attributes[".layers"] = repr(model.layers)
    return attributes


def rebuild(description: dict[str, Any], weights: dict[str, Tensor]) -> Any:
    options = dict(description)
    for name, stored in description.items():
        if isinstance(stored, dict):
            arguments = dict(stored)
            options[name] = _FUNCTIONS[arguments.pop("class")](**arguments)
    options["dtype"] = next(iter(weights.values())).dtype
    with torch.random.fork_rng([]):  # building draws weights, which are then replaced
        model = _STORED[options.pop("kind")](**options)
    model.load_state_dict(weights)
    return model


def store_in_result(model: TDTransformer) -> tuple[Description, Tensors]:
    """A result must open by itself, so its model must be one that `rebuild` knows."""
    module = model.module if isinstance(model, Wrapped) else model
    description = describe(module)
    if description["kind"] == _OWN:
        raise InputError(
            "A result of a model with a class, kernel or score of your own cannot be saved, since "
            "files hold no code. Keep its checkpoint, and the result's to_dict()."
        )
    return description, {WEIGHTS + name: x for name, x in module.state_dict().items()}


def restore_from_result(description: Description, tensors: Tensors) -> TDTransformer:
    model = rebuild(description, weights_in(tensors))
    return model if isinstance(model, TDTransformer) else Wrapped(model)


def trained_model(weights: Any, method: str, depth: int | None, seed: int) -> Model:
    """A copy of the model that the user means, for float64 states, at the depth that they gave."""
    module = copy.deepcopy(_chosen_module(weights, seed)).cpu().eval()
    if isinstance(module, QLearningTransformer | StandardTransformer) and module.actions:
        raise InputError(
            f"{option('weights')} gives a number for each action, and a log is valued by its "
            "states. Give a model that was pretrained without actions."
        )
    model = module.double() if isinstance(module, Model) else Wrapped(module)
    if method != "auto" and (method != model._kind or method not in KINDS):
        whose = "a model of your own" if model._kind == _OWN else f"a {model._kind} model"
        raise InputError(f"The weights are those of {whose}. Leave out {option('method')}.")
    if isinstance(model, AdaptiveTDTransformer) or depth in (None, model.layers):
        return model
    if isinstance(model, Wrapped):
        raise InputError(f"That model decides its own depth. Leave out {option('depth')}.")
    if not model.shared:
        raise InputError(
            f"Each of the model's {model.layers} layers has weights of its own. Leave out "
            f"{option('depth')}."
        )
    model.layers = depth or model.layers
    return model


def _chosen_module(weights: Any, seed: int) -> nn.Module:
    """Take a module as it is, or pick one from a checkpoint, a run, or `load_models`' answer."""
    require_whole(option("seed"), seed, least=0)
    if isinstance(weights, nn.Module):
        return weights
    is_path = isinstance(weights, str | os.PathLike)
    models = load_models(weights) if is_path else getattr(weights, "models", weights)
    members = list(models.values()) if isinstance(models, dict) else []
    if not members or not all(isinstance(member, nn.Module) for member in members):
        raise InputError(
            f"{option('weights')} is a {type(weights).__name__}. Give a checkpoint's path, or a "
            "torch.nn.Module."
        )
    if len(models) > 1 and seed not in models:
        raise InputError(
            f"The checkpoint holds the seeds {listed(models)}. Pick one by {option('seed')}."
        )
    chosen: nn.Module = models.get(seed, members[0])
    return chosen
