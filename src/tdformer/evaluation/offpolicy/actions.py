"""Actions as vectors g(a), so that a policy enters TD only through the mean of g."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import one_hot

from tdformer._messages import InputError, listed, option, quoted
from tdformer._policies import as_numbers, as_probabilities, wrong_shape
from tdformer.evaluation.kernel_basis import distinct_rows
from tdformer.logs.trajectories import Trajectories
from tdformer.td.kernels import GaussianKernel

_MOST_LABELS = 2000
_LANDMARKS = 24


class Choice(NamedTuple):
    """What a policy does at some states.

    Attributes:
        mean: of g(a), (N, p). For discrete actions these are the probabilities.
        draws: continuous actions that it took, (N, draws, k).
    """

    mean: Tensor
    draws: Tensor | None = None

    def at(self, rows: Tensor) -> "Choice":
        return Choice(self.mean[rows], None if self.draws is None else self.draws[rows])


@dataclass(frozen=True)
class DiscreteActions:
    labels: tuple[Any, ...]

    def read(self, actions: NDArray[Any], count: int) -> Tensor:
        """The index of each action's label, (count,)."""
        width = len(self.labels[0]) if isinstance(self.labels[0], tuple) else 1
        if actions.shape not in ((count, width), (count,) * (width == 1)) or not actions.ndim:
            wanted = "(N,)" if width == 1 else f"(N, {width})"
            raise wrong_shape(
                actions, count, f"actions {wanted} or probabilities (N, {len(self.labels)})"
            )
        if actions.dtype.kind == "f":
            as_numbers(actions)
        cells = actions.astype(str) if actions.dtype.kind == "O" else actions
        distinct, inverse = np.unique(
            cells.reshape(count, width), axis=0 if width > 1 else None, return_inverse=True
        )
        indices = []
        for action in distinct.reshape(-1, width).tolist():
            if (key := _key(action)) not in self._index:
                raise InputError(
                    f"The action {quoted(action if width > 1 else action[0])} does not occur in "
                    f"the log, so nothing is known of it. Use only {listed(self.labels)}."
                )
            indices.append(self._index[key])
        return torch.tensor(indices, dtype=torch.int64)[torch.from_numpy(inverse.ravel())]

    def embed(self, indices: Tensor) -> Tensor:
        return one_hot(indices, len(self.labels)).double()

    def choice(self, output: NDArray[Any], count: int) -> Choice:
        """From one call of a policy."""
        wide_labels = isinstance(self.labels[0], tuple) and len(self.labels[0]) == len(self.labels)
        could_be_actions = len(self.labels) == 1 or (wide_labels and output.dtype.kind != "f")
        if output.shape == (count, len(self.labels)) and not could_be_actions:
            return Choice(torch.from_numpy(as_probabilities(output)))
        return Choice(self.embed(self.read(output, count)))

    @cached_property
    def _index(self) -> dict[tuple[str, ...], int]:
        parts = (label if isinstance(label, tuple) else (label,) for label in self.labels)
        return {_key(label): i for i, label in enumerate(parts)}


def _key(action: Any) -> tuple[str, ...]:
    """1, 1.0, True and "1" are one action."""
    return tuple(
        str(int(part)) if not isinstance(part, str) and part == int(part) else str(part)
        for part in action
    )


@dataclass(frozen=True)
class ContinuousActions:
    """⟨g(a), g(b)⟩ is the mean of a linear and a Gaussian kernel on standardised actions."""

    mean: Tensor
    spread: Tensor
    landmarks: Tensor
    whitening: Tensor

    @classmethod
    def fit(cls, actions: Tensor, rng: np.random.Generator) -> "ContinuousActions":
        spread, mean = torch.std_mean(actions, dim=0, correction=0)
        spread = spread.where(spread > 0, 1) * actions.shape[1] ** 0.5
        pool = distinct_rows(actions[rng.permutation(len(actions))[:1000]])
        landmarks = (pool[:_LANDMARKS] - mean) / spread
        strengths, directions = torch.linalg.eigh(GaussianKernel()(landmarks, landmarks))
        kept = strengths > 1e-6 * strengths[-1]
        return cls(mean, spread, landmarks, directions[:, kept] / strengths[kept].sqrt())

    def read(self, actions: NDArray[Any], count: int) -> Tensor:
        width = len(self.mean)
        if actions.shape != (count, width) and (actions.shape, width) != ((count,), 1):
            remedy = f"(N, {width}). If the actions are discrete, set {option('action_type')}"
            raise wrong_shape(actions, count, remedy)
        return torch.from_numpy(as_numbers(actions).reshape(count, width))

    def embed(self, actions: Tensor) -> Tensor:
        scaled = self.scaled(actions)
        return (
            torch.cat([scaled, GaussianKernel()(scaled, self.landmarks) @ self.whitening], 1)
            / 2**0.5
        )

    def scaled(self, actions: Tensor) -> Tensor:
        return ((actions - self.mean) / self.spread).clamp(-1e6, 1e6)

    def choice(self, output: NDArray[Any], count: int) -> Choice:
        actions = self.read(output, count)
        return Choice(self.embed(actions), actions[:, None])


Actions = DiscreteActions | ContinuousActions


def actions_of(log: Trajectories, rng: np.random.Generator) -> Actions:
    if log.actions is None:
        raise InputError(
            "The log has no actions, so it says nothing of other policies. Name their column with "
            f"{option('action')}."
        )
    if log.action_labels is None:
        return ContinuousActions.fit(torch.from_numpy(log.actions), rng)
    if len(log.action_labels) > _MOST_LABELS:
        raise InputError(
            f"The log has {len(log.action_labels):,} different actions, and at most "
            f"{_MOST_LABELS:,} are supported. If they are amounts, set {option('action_type')} to "
            "'continuous'."
        )
    return DiscreteActions(log.action_labels)


def store_actions(actions: Actions) -> tuple[list[Any] | None, dict[str, Tensor]]:
    if isinstance(actions, DiscreteActions):
        return list(actions.labels), {}
    return None, {f"action.{name}": tensor for name, tensor in vars(actions).items()}


def stored_actions(labels: list[Any] | None, tensors: dict[str, Tensor]) -> Actions:
    if labels is not None:
        return DiscreteActions(tuple(tuple(x) if isinstance(x, list) else x for x in labels))
    names = ("mean", "spread", "landmarks", "whitening")
    return ContinuousActions(*(tensors[f"action.{name}"] for name in names))
