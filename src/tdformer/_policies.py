"""Call a user's policy, and check what it returns."""

import copy
import inspect
import math
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from threading import Lock
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController
from torch.distributions import Categorical, Distribution, OneHotCategorical

from tdformer._messages import InputError, listed, option, quoted

_SEEDING = Lock()  # a distribution draws from torch's one generator, which all threads share


class Observations(np.ndarray[Any, Any]):
    """An array (N, d) whose columns can also be read by name. All that it gives is plain."""

    _names: tuple[str, ...] = ()

    @classmethod
    def of(cls, array: NDArray[Any], names: Sequence[str]) -> "Observations":
        named = array.view(cls)
        named._names = tuple(names)
        return named

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()] if return_scalar else np.asarray(array)

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            return np.asarray(self)[key]
        entries = [i for i, name in enumerate(self._names) if name.startswith(f"{key}[")]
        if not (entries or key in self._names):
            raise InputError(
                f"The policy asked for {quoted(key)}, which is not in the state "
                f"({listed(self._names)}). Add it with {option('state')}."
            )
        cells = np.asarray(self)[:, entries or self._names.index(key)]
        return np.array(cells.tolist()) if cells.dtype == object else cells


class UserPolicy:
    """A function of raw observations (N, d), or a model. If it takes `rng`, it is given one.

    The `names` of those columns tell which part of a dict observation each is.
    """

    def __init__(self, function: Any, names: Sequence[str] = ()) -> None:
        given, function = function, _adapted(function, names)
        self._names = names if function is given else None
        if not callable(function):
            raise InputError(
                f"{option('policy')} is a {type(function).__name__}. Give a function from "
                "observations (N, d) to actions."
            )
        self._function = function
        try:
            self.takes_rng = "rng" in inspect.signature(function).parameters
        except (TypeError, ValueError):  # some built-in functions have no signature
            self.takes_rng = False

    def __call__(self, observations: NDArray[Any], rng: np.random.Generator) -> NDArray[Any]:
        output = self._output(observations, rng)
        if isinstance(output, Categorical | OneHotCategorical):
            output = output.probs
        elif isinstance(output, Distribution):
            with _SEEDING, torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(int(rng.integers(2**63)))
                output = output.sample()
        if hasattr(output, "detach"):
            output = output.detach().cpu().numpy()
        try:
            return np.asarray(output)
        except ValueError as error:
            raise InputError(
                f"The policy returned a {type(output).__name__} that is no array. Return only the "
                "actions, one row for each observation."
            ) from error

    def has_density(self, observations: NDArray[Any], rng: np.random.Generator) -> bool:
        return isinstance(self._output(observations, rng), Distribution)

    @torch.no_grad()
    def log_density(
        self, observations: NDArray[Any], actions: NDArray[Any], rng: np.random.Generator
    ) -> NDArray[np.float64]:
        """Of each action (N, k). A distribution for each column counts as their product."""
        distribution = self._output(observations, rng)
        with _SEEDING, torch.random.fork_rng(devices=[]):
            example = distribution.sample()
        given = torch.as_tensor(actions).to(example).reshape(example.shape)
        inside = distribution.support.check(given)
        inside = inside.reshape(*inside.shape, *[1] * (given.ndim - inside.ndim))
        logs = distribution.log_prob(given.where(inside, example)).reshape(len(given), -1).sum(1)
        possible = inside.reshape(len(given), -1).all(dim=1) & ~logs.isnan()
        found: NDArray[np.float64] = logs.where(possible, -torch.inf).double().cpu().numpy()
        return found

    def _output(self, observations: NDArray[Any], rng: np.random.Generator) -> Any:
        """It gets a copy, since some policies write into their input."""
        own = observations.copy()
        own = own if self._names is None else Observations.of(own, self._names)
        return self._function(own, **({"rng": rng} if self.takes_rng else {}))


def one_blas_thread() -> AbstractContextManager[object]:
    """A policy's NumPy threads would otherwise spin against torch's after every call."""
    limits: AbstractContextManager[object] = _thread_pools().limit(limits=1, user_api="blas")
    return limits


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


def _adapted(policy: Any, names: Sequence[str]) -> Any:
    """Stable-Baselines3 and d3rlpy are known by their `predict`, so that neither is imported."""
    if callable(predict := getattr(policy, "predict", None)):
        if "deterministic" not in inspect.signature(predict).parameters:
            return lambda observations: predict(observations.astype(np.float32))
        return partial(_call_baselines, policy, _normaliser(policy), names)
    return partial(_call_module, policy) if isinstance(policy, torch.nn.Module) else policy


def _normaliser(model: Any) -> Any:
    """A copy of the `VecNormalize` that the model was trained under, without its environments."""
    if (found := getattr(model, "get_vec_normalize_env", lambda: None)()) is not None:
        return copy.deepcopy(found)
    # A saved on-policy model keeps its last observation both ways, and not the statistics.
    raw, shown = (getattr(model, name, None) for name in ("_last_original_obs", "_last_obs"))
    if hasattr(model, "rollout_buffer") and raw is not None and str(raw) != str(shown):
        raise InputError(
            "The model was trained under VecNormalize, and was loaded without it. Load it with "
            "env=VecNormalize.load(path, env), so that it is shown what it was trained on."
        )
    return None


def _call_baselines(
    model: Any, normaliser: Any, names: Sequence[str], observations: NDArray[Any]
) -> Any:
    space = model.observation_space
    parts = getattr(space, "spaces", {"": space})
    sizes = {key: math.prod(part.shape) for key, part in sorted(parts.items())}
    if (width := sum(sizes.values())) != observations.shape[1]:
        raise InputError(
            f"The model reads {width} numbers, and the log's state has {observations.shape[1]}. "
            f"Name the columns that it was trained on with {option('state')}."
        )
    keys = [re.sub(r"^.*?[./]|\[\d+\]$", "", name) for name in names]
    if Counter(keys) != sizes:  # then the columns are in the order of the keys
        keys = [key for key, size in sizes.items() for _ in range(size)]
    shown: Any = {
        key: observations[:, np.array(keys) == key].reshape(-1, *part.shape)
        for key, part in parts.items()
    }
    shown = shown.get("", shown)
    shown = normaliser.normalize_obs(shown) if normaliser else shown
    return model.predict(shown, deterministic=True)[0]


@torch.no_grad()
def _call_module(module: torch.nn.Module, observations: NDArray[Any]) -> Any:
    modes = {part: part.training for part in module.modules()}
    inputs = torch.as_tensor(observations).to(next(module.parameters(), torch.zeros(())))
    first = next(part for part in modes if not any(True for _ in part.children()))
    if isinstance(first, torch.nn.Embedding):
        inputs = torch.tensor(observations, device=inputs.device).long().squeeze(1)
    try:
        output = module.eval()(inputs)
        # A TorchRL module answers with each of its keys.
        keys = getattr(module, "out_keys", ())
        return output[keys.index("action")] if len(keys) > 1 and "action" in keys else output
    finally:
        for part, training in modes.items():
            part.training = training


def as_numbers(output: NDArray[Any]) -> NDArray[np.float64]:
    if output.dtype.kind not in "biuf" or not np.isfinite(output).all():
        raise InputError("The policy returned NaN, infinity or no numbers. Return finite numbers.")
    return output.astype(np.float64)


def as_probabilities(output: NDArray[Any]) -> NDArray[np.float64]:
    chances = as_numbers(output)
    totals = chances.sum(axis=1, keepdims=True)
    if (chances < 0).any() or np.abs(totals - 1).max() > 1e-3:
        raise InputError(
            "The policy returned probabilities that are negative or do not sum to 1 (one row sums "
            f"to {totals[np.abs(totals - 1).argmax(), 0]:.4g}). Pass logits through a softmax."
        )
    normalised: NDArray[np.float64] = chances / totals
    return normalised


def wrong_shape(output: NDArray[Any], observations: int, wanted: str) -> InputError:
    return InputError(
        f"For {observations:,} observations the policy returned shape {output.shape}. "
        f"Return {wanted}."
    )
