"""Models as a JSON description and tensors, and the checkpoint file that holds them."""

import copy
import os
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from tdformer._messages import InputError, listed, option
from tdformer._storage import Format
from tdformer.models.base import TDTransformer
from tdformer.models.chain_of_thought import ChainOfThoughtTDTransformer
from tdformer.models.kernel import KernelTDTransformer
from tdformer.models.linear import LinearTDTransformer
from tdformer.models.softmax import SoftmaxTDTransformer
from tdformer.td import kernels

CHECKPOINT = Format("checkpoint", "`tdformer pretrain`")

KINDS: dict[str, type[TDTransformer]] = {
    model._kind: model
    for model in (
        SoftmaxTDTransformer,
        ChainOfThoughtTDTransformer,
        KernelTDTransformer,
        LinearTDTransformer,
    )
}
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


def load_models(path: str | os.PathLike[str]) -> dict[int, TDTransformer]:
    """The model of each seed in a checkpoint, on the CPU."""
    return models_of(*CHECKPOINT.read(path))


def models_of(description: dict[str, Any], tensors: dict[str, Tensor]) -> dict[int, TDTransformer]:
    return {
        seed: rebuild(description["model"], {name: w[i] for name, w in weights_in(tensors).items()})
        for i, seed in enumerate(description["seeds"])
    }


def weights_in(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {k.removeprefix(WEIGHTS): w for k, w in tensors.items() if k.startswith(WEIGHTS)}


def describe(model: TDTransformer) -> dict[str, Any]:
    options = model._options() if type(model) in KINDS.values() else {}
    functions = {name: option for name, option in options.items() if callable(option)}
    if not options or any(type(each) not in _FUNCTIONS.values() for each in functions.values()):
        raise InputError(
            "A model with a class, kernel or score of your own cannot be stored, since files hold "
            "no code. Use those of tdformer, or go without a file and keep its state_dict()."
        )
    named: dict[str, Any] = functions
    stored = {name: {"class": type(f).__name__} | asdict(f) for name, f in named.items()}
    return {"kind": model._kind} | options | stored


def rebuild(description: dict[str, Any], weights: dict[str, Tensor]) -> TDTransformer:
    options = dict(description)
    for name, stored in description.items():
        if isinstance(stored, dict):
            arguments = dict(stored)
            options[name] = _FUNCTIONS[arguments.pop("class")](**arguments)
    options["dtype"] = next(iter(weights.values())).dtype
    model = KINDS[options.pop("kind")](**options)
    model.load_state_dict(weights)
    return model


def trained_model(weights: Any, method: str, depth: int | None, seed: int) -> TDTransformer:
    """A float64 copy of the model that the user means, at the depth that they gave."""
    if isinstance(weights, str | os.PathLike):
        models = load_models(weights)
        if len(models) > 1 and seed not in models:
            raise InputError(
                f"The checkpoint holds the seeds {listed(models)}. Pick one by {option('seed')}."
            )
        weights = models.get(seed, next(iter(models.values())))
    if not isinstance(weights, TDTransformer):
        raise InputError(
            f"{option('weights')} is a {type(weights).__name__}. Give a checkpoint's path, or one "
            "of tdformer.models."
        )
    if method not in ("auto", weights._kind):
        raise InputError(
            f"The weights are those of a {weights._kind} model. Leave out {option('method')}."
        )
    model = copy.deepcopy(weights).to("cpu", torch.float64)
    if not model.shared and depth not in (None, model.layers):
        raise InputError(
            f"Each of the model's {model.layers} layers has weights of its own. Leave out "
            f"{option('depth')}."
        )
    model.layers = depth or model.layers
    return model
