"""Call a user's policy, and check what it returns."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController
from torch.distributions import Categorical, Distribution, OneHotCategorical

from tdformer.policies.adapters import adapted
from tdformer.policies.distributions import global_state, log_density, seeded
from tdformer.policies.memory import Memory, takes_memory, with_memory
from tdformer.policies.observations import Floats, Observations, Setting, without_last
from tdformer.support.messages import InputError, option


class UserPolicy:
    """A function of raw observations (N, d), or a model. If it takes `rng`, it is given one.

    One that draws from a global generator has that seeded from `rng` for each call. One that
    `has_memory` is at the start of an episode in every method but `step`. One that `asks_by_row`
    is slow, since it takes a single row at a time.

    Args:
        names: of the d columns.
        logged: some of the log's observations.
        by_name: how many of the last columns are text that it sees only by asking for them.
        actions: some of the log's actions (M, k), if they are continuous.
        bounds: a simulator's lowest and highest action, if they are continuous.
    """

    def __init__(
        self,
        function: Any,
        names: Sequence[str] = (),
        logged: NDArray[Any] | None = None,
        by_name: int = 0,
        *,
        actions: Floats | None = None,
        bounds: tuple[Floats, Floats] | None = None,
    ) -> None:
        if hasattr(function, "_as_policy"):  # an agent, which may need a memory
            function = function._as_policy()
        setting = Setting(
            names=tuple(names), added=by_name, observations=logged, actions=actions, bounds=bounds
        )
        adapter = adapted(function, setting)
        if not callable(adapter.function):
            raise InputError(
                f"{option('policy')} is a {type(function).__name__}. Give a function from "
                "observations (N, d) to actions."
            )
        self.asks_by_row = adapter.asks_by_row
        self.has_memory = takes_memory(adapter.function)
        self.takes_rng = _takes_rng(adapter.function)
        self._function = adapter.function
        self._names = setting.names if adapter.function is function else None
        self._hidden_columns = 0 if adapter.finds_its_columns else by_name
        self._memory_axes: tuple[int, ...] | None = None
        self._draws_globally: bool | None = None  # its first call shows that

    def __call__(self, observations: NDArray[Any], rng: np.random.Generator) -> NDArray[Any]:
        output, _ = self.step(observations, None, rng)
        return self.as_array(output, rng)

    def step(
        self, observations: NDArray[Any], memory: Memory | None, rng: np.random.Generator
    ) -> tuple[Any, Memory | None]:
        """Return its output as it is, and what it then remembers."""
        if not self.has_memory:
            return self._output(observations, rng), None
        if self._memory_axes is None:
            self._memory_axes = self._find_memory_axes(observations[:1])
        remembered = None if memory is None else memory.value
        with torch.no_grad():  # a graph through all the steps would fill the memory
            output, remembered = with_memory(self._output(observations, rng, remembered))
        return output, Memory(remembered, self._memory_axes, len(observations))

    @staticmethod
    def as_array(output: Any, rng: np.random.Generator) -> NDArray[Any]:
        """Return the actions or the probabilities that an output stands for."""
        if type(output) is np.ndarray:
            return output
        if isinstance(output, Categorical | OneHotCategorical):
            output = output.probs
        elif isinstance(output, Distribution):
            with seeded(int(rng.integers(2**63))):
                output = output.sample()
        if isinstance(output, torch.Tensor):
            return _from_torch(output)
        try:
            return np.asarray(output)
        except ValueError as error:
            raise InputError(
                f"The policy returned a {type(output).__name__} that is no array. Return only the "
                "actions, one row for each observation."
            ) from error

    def has_density(self, observations: NDArray[Any], rng: np.random.Generator) -> bool:
        output, _ = self.step(observations, None, rng)
        return isinstance(output, Distribution)

    @torch.no_grad()
    def log_density(
        self, observations: NDArray[Any], actions: NDArray[Any], rng: np.random.Generator
    ) -> Floats:
        return log_density(self._output(observations, rng), actions)

    def _find_memory_axes(self, observation: NDArray[Any]) -> tuple[int, ...]:
        spare_rng = np.random.default_rng(0)
        _, of_two = with_memory(self._output(observation.repeat(2, axis=0), spare_rng, None))
        _, of_three = with_memory(self._output(observation.repeat(3, axis=0), spare_rng, None))
        return Memory.axes_of(of_two, of_three)

    def _output(self, observations: NDArray[Any], rng: np.random.Generator, *memory: Any) -> Any:
        """Call it, with the global generators seeded unless it is known not to use them."""
        if self._draws_globally is False:
            return self._call(observations, rng, memory)
        seed = int(rng.spawn(1)[0].integers(2**63))  # which takes no draw from `rng`
        with seeded(seed):
            if self._draws_globally:
                return self._call(observations, rng, memory)
            before = global_state()
            output = self._call(observations, rng, memory)
            self._draws_globally = global_state() != before
        return output

    def _call(
        self, observations: NDArray[Any], rng: np.random.Generator, memory: tuple[Any, ...]
    ) -> Any:
        # It gets a copy, since some policies write into their input.
        shown = without_last(observations, self._hidden_columns)
        if self._names is not None:
            shown = Observations.of(shown, self._names, every=observations)
        if self.takes_rng:
            return self._function(shown, *memory, rng=rng)
        return self._function(shown, *memory)


def _takes_rng(function: Callable[..., Any]) -> bool:
    try:
        return "rng" in inspect.signature(function).parameters
    except (TypeError, ValueError):  # some built-in functions have no signature
        return False


def _from_torch(output: torch.Tensor) -> NDArray[Any]:
    """NumPy has no bfloat16, and in 16 bits probabilities only roughly sum to 1."""
    output = output.detach().cpu()
    if output.dtype not in (torch.bfloat16, torch.float16):
        return output.numpy()
    rounding = torch.finfo(output.dtype).eps
    output = output.float()
    if output.ndim == 2 and output.shape[1] > 1 and (output >= 0).all():
        totals = output.sum(dim=1, keepdim=True)
        if ((totals - 1).abs() <= rounding).all():
            output = output / totals
    return output.numpy()


def one_blas_thread() -> AbstractContextManager[object]:
    """A policy's NumPy threads would otherwise spin against torch's after every call."""
    limits: AbstractContextManager[object] = _thread_pools().limit(limits=1, user_api="blas")
    return limits


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()
