"""Models as a JSON description and tensors, and the checkpoint file that holds them."""

import copy
import os
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tdformer.models.adaptive.model import AdaptiveTDTransformer
from tdformer.models.base import TDTransformer
from tdformer.models.chain_of_thought import ChainOfThoughtTDTransformer
from tdformer.models.kernel import KernelTDTransformer
from tdformer.models.linear import LinearTDTransformer
from tdformer.models.softmax import SoftmaxTDTransformer
from tdformer.support.checks import require_whole
from tdformer.support.messages import InputError, listed, option
from tdformer.support.storage import Description, Format, Tensors
from tdformer.td import kernels

_SHIPPED = Path(__file__).parent / "adaptive/weights.safetensors"

Model = TDTransformer | AdaptiveTDTransformer


def _from_version_1(description: Description, tensors: Tensors) -> None:
    description["recipe"] |= {"weight_decay": 0.0, "half_life": None}


CHECKPOINT = Format("checkpoint", "`tdformer pretrain`", (_from_version_1,))

KINDS: dict[str, type[TDTransformer]] = {
    model._kind: model
    for model in (
        SoftmaxTDTransformer,
        ChainOfThoughtTDTransformer,
        KernelTDTransformer,
        LinearTDTransformer,
    )
}
_STORED: dict[str, Any] = KINDS | {"adaptive": AdaptiveTDTransformer}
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


def load_models(path: str | os.PathLike[str]) -> dict[int, Any]:
    """The model of each seed in a checkpoint, on the CPU."""
    return models_of(*CHECKPOINT.read(path))


def models_of(description: dict[str, Any], tensors: dict[str, Tensor]) -> dict[int, Any]:
    return {
        seed: rebuild(description["model"], {name: w[i] for name, w in weights_in(tensors).items()})
        for i, seed in enumerate(description["seeds"])
    }


def weights_in(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {k.removeprefix(WEIGHTS): w for k, w in tensors.items() if k.startswith(WEIGHTS)}


def describe(model: Model) -> dict[str, Any]:
    options = model._options() if type(model) in _STORED.values() else {}
    functions = {name: option for name, option in options.items() if callable(option)}
    if not options or any(type(each) not in _FUNCTIONS.values() for each in functions.values()):
        raise InputError(
            "A model with a class, kernel or score of your own cannot be stored, since files hold "
            "no code. Use those of tdformer, or go without a file and keep its state_dict()."
        )
    named: dict[str, Any] = functions
    stored = {name: {"class": type(f).__name__} | asdict(f) for name, f in named.items()}
    return {"kind": model._kind} | options | stored


def rebuild(description: dict[str, Any], weights: dict[str, Tensor]) -> Any:
    options = dict(description)
    for name, stored in description.items():
        if isinstance(stored, dict):
            arguments = dict(stored)
            options[name] = _FUNCTIONS[arguments.pop("class")](**arguments)
    options["dtype"] = next(iter(weights.values())).dtype
    model = _STORED[options.pop("kind")](**options)
    model.load_state_dict(weights)
    return model


def trained_model(weights: Any, method: str, depth: int | None, seed: int) -> Model:
    """A float64 copy of the model that the user means, at the depth that they gave."""
    require_whole(option("seed"), seed, least=0)
    is_path = isinstance(weights, str | os.PathLike)
    if isinstance(
        models := load_models(weights) if is_path else getattr(weights, "models", 0), dict
    ):
        if len(models) > 1 and seed not in models:
            raise InputError(
                f"The checkpoint holds the seeds {listed(models)}. Pick one by {option('seed')}."
            )
        weights = models.get(seed, next(iter(models.values())))
    if not isinstance(weights, Model):
        raise InputError(
            f"{option('weights')} is a {type(weights).__name__}. Give a checkpoint's path, or one "
            "of tdformer.models."
        )
    if method != "auto" and (method != weights._kind or method not in KINDS):
        raise InputError(
            f"The weights are those of a {weights._kind} model. Leave out {option('method')}."
        )
    model = copy.deepcopy(weights).to("cpu", torch.float64)
    if isinstance(model, AdaptiveTDTransformer):
        return model
    if not model.shared and depth not in (None, model.layers):
        raise InputError(
            f"Each of the model's {model.layers} layers has weights of its own. Leave out "
            f"{option('depth')}."
        )
    model.layers = depth or model.layers
    return model
