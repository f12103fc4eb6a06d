"""Call a user's policy, and check what it returns."""

import inspect
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController
from torch.distributions import Categorical, Distribution, OneHotCategorical

from tdformer._messages import InputError, option


class UserPolicy:
    """A function of raw observations (N, d), or a model. If it takes `rng`, it is given one."""

    def __init__(self, function: Any) -> None:
        function = _adapted(function)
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
            with torch.random.fork_rng(devices=[]):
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
        with torch.random.fork_rng(devices=[]):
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
        return self._function(observations.copy(), **({"rng": rng} if self.takes_rng else {}))


def one_blas_thread() -> AbstractContextManager[object]:
    """A policy's NumPy threads would otherwise spin against torch's after every call."""
    limits: AbstractContextManager[object] = _thread_pools().limit(limits=1, user_api="blas")
    return limits


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


def _adapted(policy: Any) -> Any:
    """Stable-Baselines3 and d3rlpy are known by their `predict`, so that neither is imported."""
    if callable(predict := getattr(policy, "predict", None)):
        if "deterministic" not in inspect.signature(predict).parameters:
            return lambda observations: predict(observations.astype(np.float32))
        shape = policy.observation_space.shape
        return lambda observations: predict(observations.reshape(-1, *shape), deterministic=True)[0]
    return partial(_call_module, policy) if isinstance(policy, torch.nn.Module) else policy


@torch.no_grad()
def _call_module(module: torch.nn.Module, observations: NDArray[Any]) -> Any:
    modes = {part: part.training for part in module.modules()}
    inputs = torch.as_tensor(observations).to(next(module.parameters(), torch.zeros(())))
    try:
        return module.eval()(inputs)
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
