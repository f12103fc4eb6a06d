"""What the user tells the agent to keep to: a baseline, a band around it, and what is unsafe."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tdformer.control.agent.actions import Actions
from tdformer.control.agent.spaces import Column, checked
from tdformer.policies.calling import UserPolicy
from tdformer.policies.memory import Memory
from tdformer.policies.observations import Observations
from tdformer.policies.onnx import is_onnx
from tdformer.support.checks import require
from tdformer.support.messages import InputError, option, quoted
from tdformer.transitions.outputs import as_probabilities

_ROUNDING = float(np.finfo(np.float32).eps)  # of an action, as most spaces hold it


class Baseline:
    """It gives a user's policy the agent's observations, and checks the actions that come back."""

    def __init__(
        self, policy: Any, columns: tuple[Column, ...], names: Sequence[str], actions: Actions
    ) -> None:
        is_policy = callable(policy) or hasattr(policy, "predict") or is_onnx(policy)
        remedy = "a policy, such as a function from observations (N, d) to actions"
        require(option("baseline"), policy, is_policy, remedy)
        low, high = actions.bounds
        bounds = (low.numpy(), high.numpy()) if actions.are_numbers else None
        self._policy = UserPolicy(policy, names, bounds=bounds)
        self.columns = columns
        self._actions = actions
        self._is_checked = False

    @property
    def has_memory(self) -> bool:
        return self._policy.has_memory

    def step(
        self, observations: Tensor, memory: Memory | None, rng: np.random.Generator
    ) -> tuple[Tensor, Memory | None]:
        """Return its actions (N, k), held within the action space, and what it then remembers."""
        if not self._is_checked:  # a fault must show before the first real step
            self.first_actions(observations[[0, 0]])
            self._is_checked = True
        return self._ask(observations, memory, rng)

    def first_actions(self, observations: Tensor) -> Tensor:
        """Return its actions in episodes that begin there. They must be the same each time."""
        once, again = (self._ask(observations, None, np.random.default_rng(0))[0] for _ in range(2))
        if not torch.allclose(once, again):
            raise InputError(
                f"{option('baseline')} gave two answers for the same observation. It is asked at "
                "imagined ones too, which would upset any state of its own. Keep that state in a "
                "second argument, `memory`, and draw any noise from an argument `rng`."
            )
        return once

    def _ask(
        self, observations: Tensor, memory: Memory | None, rng: np.random.Generator
    ) -> tuple[Tensor, Memory | None]:
        output, memory = self._policy.step(_as_shown(observations, self.columns), memory, rng)
        rows = self._as_rows(self._policy.as_array(output, rng), len(observations))
        if not np.isfinite(rows).all():
            observation = observations[int(np.isfinite(rows).all(axis=1).argmin())].tolist()
            raise InputError(
                f"{option('baseline')} returned NaN or infinity at {quoted(observation)}. It is "
                "asked at imagined observations too, so make it answer in all of their space."
            )
        actions = torch.from_numpy(checked(rows, self._actions.columns, "baseline's action"))
        return actions.clamp(*self._actions.bounds), memory

    def _as_rows(self, output: NDArray[Any], count: int) -> NDArray[Any]:
        """Of a label's probabilities, the likeliest is taken."""
        first, *others = self._actions.columns
        if not others and first.labels > 1 and output.shape == (count, first.labels):
            output = first.low + as_probabilities(output).argmax(axis=1)
        width = len(self._actions.columns)
        has_shape = output.shape[:1] == (count,) and output.size == count * width
        if not has_shape or output.dtype.kind not in "biuf":
            raise InputError(
                f"For {count:,} observations (N, d), {option('baseline')} returned "
                f"{output.dtype} of shape {output.shape}. Return numbers (N, {width})."
            )
        return output.reshape(count, width)


class Band:
    """The band is how far from the baseline's action the agent's may be, within its space.

    Attributes:
        deviation: for each column, (k,). It is the whole range if no `max_deviation` is given.
    """

    def __init__(self, max_deviation: Any, actions: Actions) -> None:
        self._bounds = low, high = actions.bounds
        self.deviation = (high - low).minimum(_as_deviation(max_deviation, actions))

    def limits(self, suggested: Tensor) -> tuple[Tensor, Tensor]:
        """Return the least and the most, (N, k). Rounding to float32 stays within the band."""
        deviation = (self.deviation - _ROUNDING * (suggested.abs() + self.deviation)).clamp(min=0)
        low, high = self._bounds
        return low.maximum(suggested - deviation), high.minimum(suggested + deviation)


def _as_deviation(given: Any, actions: Actions) -> Tensor:
    if given is None:
        return torch.tensor(torch.inf)
    if not actions.are_numbers:
        raise InputError(
            f"Discrete actions have no distance between them. Leave {option('max_deviation')} "
            "out, or give the actions as a Box of floats."
        )
    numbers, width = np.asarray(given), len(actions.columns)
    has_shape = numbers.size in (1, width) and numbers.dtype.kind in "iuf"
    is_sound = has_shape and bool((numbers >= 0).all())
    remedy = f"a number that is not negative, or one for each column of the action ({width})"
    require(option("max_deviation"), given, is_sound, remedy)
    return torch.tensor(numbers.ravel(), dtype=torch.float64)


class Unsafe:
    """It asks a user's function which observations (N, d) are unsafe, and gives flags (N,)."""

    def __init__(
        self, function: Callable[..., Any], columns: tuple[Column, ...], names: Sequence[str]
    ) -> None:
        remedy = "a function from observations (N, d) to flags (N,)"
        require(option("unsafe"), function, callable(function), remedy)
        self._function = function
        self._columns = columns
        self._names = names

    def __call__(self, observations: Tensor) -> Tensor:
        shown = Observations.of(_as_shown(observations, self._columns), self._names)
        flags = np.asarray(self._function(shown))
        count = len(observations)
        has_shape = flags.shape in ((count,), (count, 1))
        if not (has_shape and (flags.dtype == bool or np.isin(flags, (0, 1)).all())):
            raise InputError(
                f"For {count:,} observations (N, d), {option('unsafe')} returned {flags.dtype} of "
                f"shape {flags.shape}. Return True or False for each, as `o[:, 0] > 340` does."
            )
        return torch.from_numpy(flags.astype(bool).ravel())


def flags_on_arrival(unsafe: Unsafe | None, next_observations: NDArray[Any]) -> NDArray[np.bool_]:
    """Flag the real steps that ended in an unsafe state. A termination's may not be known."""
    flags = np.zeros(len(next_observations), bool)
    is_known = ~np.isnan(next_observations).any(axis=1)
    if unsafe and is_known.any():
        flags[is_known] = unsafe(torch.from_numpy(next_observations[is_known])).numpy()
    return flags


def _as_shown(observations: Tensor, columns: tuple[Column, ...]) -> NDArray[Any]:
    """Return a copy for a user's function. A forecast's labels are rounded to real ones."""
    cells = observations.numpy().copy()
    are_labels = np.array([column.labels > 0 for column in columns])
    cells[:, are_labels] = cells[:, are_labels].round()
    return cells.astype(np.int64) if are_labels.all() else cells
