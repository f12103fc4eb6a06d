"""Call a user's policy, and check what it returns."""

import inspect
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController
from torch.distributions import Categorical, Distribution, OneHotCategorical

from tdformer._messages import InputError, listed, option, quoted
from tdformer.policies.adapters import adapted
from tdformer.policies.distributions import global_state, log_density, seeded
from tdformer.policies.memory import Memory, takes_memory, with_memory
from tdformer.policies.onnx import OnnxPolicy, is_onnx


class Observations(np.ndarray[Any, Any]):
    """An array (N, d) whose columns can also be read by name. All that it gives is plain."""

    _names: tuple[str, ...] = ()
    _every: NDArray[Any]

    @classmethod
    def of(
        cls, array: NDArray[Any], names: Sequence[str], every: NDArray[Any] | None = None
    ) -> "Observations":
        """The `names` are those of `every` column, of which the array may have only the first."""
        named = array.view(cls)
        named._names, named._every = tuple(names), array if every is None else every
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
        place = entries or self._names.index(key)
        cells = (np.asarray(self) if np.max(place) < self.shape[1] else self._every)[:, place]
        return np.array(cells.tolist()) if cells.dtype == object else cells


class UserPolicy:
    """A function of raw observations (N, d), or a model. If it takes `rng`, it is given one.

    One that draws from a global generator has that seeded from `rng` for each call. The `names`
    are those of the columns, and `logged` holds some of the log's observations. The last
    `by_name` columns are text beside numbers, which it sees only if it asks for them by name.

    One that `has_memory` is at the start of an episode in every method but `step`.
    """

    def __init__(
        self,
        function: Any,
        names: Sequence[str] = (),
        logged: NDArray[Any] | None = None,
        by_name: int = 0,
    ) -> None:
        self._by_name, own = by_name, names[: len(names) - by_name]
        given, self.asks_by_row = function, False
        if is_onnx(given):
            network = OnnxPolicy(given)
            function, self.asks_by_row = network.function, network.asks_by_row
        else:
            function = adapted(given, own, self._by_place(logged))
        self._names = names if function is given else None
        if not callable(function):
            raise InputError(
                f"{option('policy')} is a {type(function).__name__}. Give a function from "
                "observations (N, d) to actions."
            )
        self._function, self.has_memory = function, takes_memory(function)
        self._axes: tuple[int, ...] | None = None  # of its memory
        self._draws_globally: bool | None = None  # its first call shows that
        try:
            self.takes_rng = "rng" in inspect.signature(function).parameters
        except (TypeError, ValueError):  # some built-in functions have no signature
            self.takes_rng = False

    def __call__(self, observations: NDArray[Any], rng: np.random.Generator) -> NDArray[Any]:
        return self.as_array(self.step(observations, None, rng)[0], rng)

    def step(
        self, observations: NDArray[Any], memory: Memory | None, rng: np.random.Generator
    ) -> tuple[Any, Memory | None]:
        """Return its output as it is, and what it then remembers."""
        if not self.has_memory:
            return self._output(observations, rng), None
        if self._axes is None:
            spare = np.random.default_rng(0)
            tried = (self._output(observations[[0] * n], spare, None) for n in (2, 3))
            self._axes = Memory.axes_of(*(with_memory(x)[1] for x in tried))
        with torch.no_grad():  # a graph through all the steps would fill the memory
            output, value = with_memory(self._output(observations, rng, memory and memory.value))
        return output, Memory(value, self._axes, len(observations))

    @staticmethod
    def as_array(output: Any, rng: np.random.Generator) -> NDArray[Any]:
        """Return the actions or the probabilities that an output stands for."""
        if isinstance(output, Categorical | OneHotCategorical):
            output = output.probs
        elif isinstance(output, Distribution):
            with seeded(int(rng.integers(2**63))):
                output = output.sample()
        if isinstance(output, torch.Tensor):
            output = _from_torch(output)
        try:
            return np.asarray(output)
        except ValueError as error:
            raise InputError(
                f"The policy returned a {type(output).__name__} that is no array. Return only the "
                "actions, one row for each observation."
            ) from error

    def has_density(self, observations: NDArray[Any], rng: np.random.Generator) -> bool:
        return isinstance(self.step(observations, None, rng)[0], Distribution)

    @torch.no_grad()
    def log_density(
        self, observations: NDArray[Any], actions: NDArray[Any], rng: np.random.Generator
    ) -> NDArray[np.float64]:
        return log_density(self._output(observations, rng), actions)

    def _output(self, observations: NDArray[Any], rng: np.random.Generator, *memory: Any) -> Any:
        """It gets a copy, since some policies write into their input."""
        own = self._by_place(observations).copy()
        own = own if self._names is None else Observations.of(own, self._names, observations)
        call = partial(self._function, own, *memory, **({"rng": rng} if self.takes_rng else {}))
        if self._draws_globally is False:
            return call()
        with seeded(int(rng.spawn(1)[0].integers(2**63))):  # which takes no draw from `rng`
            if self._draws_globally:
                return call()
            before, output = global_state(), call()
            self._draws_globally = global_state() != before
        return output

    def _by_place(self, observations: Any) -> Any:
        if observations is None or not self._by_name:
            return observations
        return np.array(observations[:, : -self._by_name].tolist())


def _from_torch(output: torch.Tensor) -> Any:
    """NumPy has no bfloat16, and in 16 bits probabilities only roughly sum to 1."""
    output = output.detach().cpu()
    if output.dtype in (torch.bfloat16, torch.float16):
        slack, output = torch.finfo(output.dtype).eps, output.float()
        if output.ndim == 2 and output.shape[1] > 1 and (output >= 0).all():
            totals = output.sum(dim=1, keepdim=True)
            output = output / totals if ((totals - 1).abs() <= slack).all() else output
    return output.numpy()


def one_blas_thread() -> AbstractContextManager[object]:
    """A policy's NumPy threads would otherwise spin against torch's after every call."""
    limits: AbstractContextManager[object] = _thread_pools().limit(limits=1, user_api="blas")
    return limits


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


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
