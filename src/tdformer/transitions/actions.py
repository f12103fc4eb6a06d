"""Actions as vectors g(a), so that a policy enters TD only through the mean of g."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tdformer.logs.columns.actions import is_one_hot, sorted_labels
from tdformer.logs.streaming.piece import ACTIONS, Piece
from tdformer.settings.arguments import Settings
from tdformer.settings.thresholds import LEAST_EXAMPLES
from tdformer.settings.tuning import Tuning
from tdformer.support.messages import InputError, listed, option, quoted
from tdformer.support.rows import distinct
from tdformer.td.kernels import GaussianKernel
from tdformer.transitions.outputs import as_numbers, as_probabilities, wrong_shape

_ACTION_LANDMARKS = 24  # enough for a Gaussian kernel on a few action columns
_CANDIDATE_ACTIONS = 16  # continuous ones, from the nearest states only

_MOST_LABELS = 2000
_LANDMARK_STREAM = 3


@dataclass(frozen=True)
class Decisions:
    """Decisions are what a policy does at some tokens.

    Token j has entry `index[j]`, which others may share.

    Attributes:
        means: of g(a), (entries, p). For discrete actions these are the probabilities.
        draws: a continuous action that it took, (entries, k).
    """

    means: Tensor
    draws: Tensor | None
    index: Tensor

    def __getitem__(self, tokens: Tensor | slice) -> "Decisions":
        return replace(self, index=self.index[tokens])

    @property
    def mean(self) -> Tensor:
        return self.means[self.index]


@dataclass(frozen=True)
class DiscreteActions:
    """The actions are the `labels`, and the estimators hold each as its place among them."""

    labels: tuple[Any, ...]

    @property
    def width(self) -> int:
        """Return the width of a standardised action."""
        return len(self.labels)

    def read(self, actions: NDArray[Any], count: int) -> Tensor:
        """Turn `count` of the log's actions, or of a user's, into indices."""
        cells = self._as_rows(actions, count)
        axis = 0 if self._columns > 1 else None  # a flat array sorts much faster
        kinds, kind = np.unique(cells, axis=axis, return_inverse=True)
        index = self._float32_index if cells.dtype == np.float32 else self._index
        indices = [self._look_up(x, index) for x in kinds.reshape(-1, self._columns).tolist()]
        return torch.tensor(indices, dtype=torch.int64)[torch.from_numpy(kind.ravel())]

    def as_logged(self, actions: Tensor) -> NDArray[Any]:
        return np.take(self.labels, actions.numpy(), axis=0)

    def embed(self, actions: Tensor) -> Tensor:
        """Return g(a), (N, p)."""
        return (actions[:, None] == torch.arange(len(self.labels), device=actions.device)).double()

    def standardised(self, actions: Tensor) -> Tensor:
        return self.embed(actions)

    def always(self, actions: Tensor) -> Decisions:
        """Return the decisions to take just those actions."""
        one_hot = torch.eye(len(self.labels), dtype=torch.float64)
        return Decisions(means=one_hot, draws=None, index=actions)

    def decisions(self, output: NDArray[Any], count: int) -> Decisions:
        """Return the decisions from one call of a policy, which gave actions or probabilities."""
        # An action may have as many columns as there are labels. Only floats are then chances.
        is_ambiguous = self._columns == len(self.labels)
        could_be_actions = len(self.labels) == 1 or (is_ambiguous and output.dtype.kind != "f")
        if output.shape == (count, len(self.labels)) and not could_be_actions:
            chances = torch.from_numpy(as_probabilities(output))
            return Decisions(means=chances, draws=None, index=torch.arange(count))
        return self.always(self.read(output, count))

    def mean_actions(self, output: NDArray[Any], count: int) -> Tensor:
        """Return the mean standardised action in each row of a policy's output."""
        return self.decisions(output, count).mean

    def drawn(self, output: NDArray[Any], uniform: Tensor) -> Tensor:
        """Return one action for each row of a policy's output. `uniform` are draws from [0, 1)."""
        chances = self.mean_actions(output, len(uniform))
        return (chances.cumsum(dim=1)[:, :-1] <= uniform[:, None]).sum(dim=1)

    def best(self, slopes: Tensor, nearby: Tensor, mask: Tensor | None, tuning: Tuning) -> Tensor:
        """Return the action with the highest ⟨slopes, g(a)⟩ that enough neighbours took."""
        counts = torch.zeros(len(nearby), len(self.labels), dtype=torch.float64)
        counts.scatter_add_(1, nearby, torch.ones(nearby.shape, dtype=torch.float64))
        return best_allowed(ranks(slopes, counts, counts >= LEAST_EXAMPLES), mask)

    def tensors(self) -> dict[str, Tensor]:
        return {}

    def _as_rows(self, actions: NDArray[Any], count: int) -> NDArray[Any]:
        """Check the actions' shape and numbers, and return them as (count, columns)."""
        columns = self._columns
        if actions.shape == (count,) and self._is_one_hot:  # given as the place of the 1
            actions = (as_numbers(actions)[:, None] == np.arange(columns)).astype(int)
        is_flat = columns == 1 and actions.shape == (count,)
        if not (is_flat or actions.shape == (count, columns)):
            shape = "(N,)" if columns == 1 else f"(N, {columns})"
            wanted = f"actions {shape} or probabilities (N, {len(self.labels)})"
            raise wrong_shape(actions, count, wanted)
        if actions.dtype.kind == "f":
            as_numbers(actions)  # it refuses NaN
        if actions.dtype.kind == "O":
            actions = actions.astype(str)
        return actions.reshape(count, columns)

    def _look_up(self, action: list[Any], index: dict[tuple[str, ...], int]) -> int:
        key = _key(action)
        if key not in index:
            raise InputError(
                f"The action {quoted(action if len(action) > 1 else action[0])} does not occur in "
                f"the log, so nothing is known of it. Use only {listed(self.labels)}, or if "
                f"actions are amounts, set {option('action_type')} to 'continuous'."
            )
        return index[key]

    @property
    def _columns(self) -> int:
        """Return the number of the log's columns that make up an action."""
        return len(self.labels[0]) if isinstance(self.labels[0], tuple) else 1

    @cached_property
    def _is_one_hot(self) -> bool:
        return is_one_hot(np.array(self.labels))

    @cached_property
    def _index(self) -> dict[tuple[str, ...], int]:
        parts = (label if isinstance(label, tuple) else (label,) for label in self.labels)
        return {_key(label): i for i, label in enumerate(parts)}

    @cached_property
    def _float32_index(self) -> dict[tuple[str, ...], int]:
        """A network's 0.1 is the log's 0.1, unless float32 cannot tell two labels apart."""
        labels = np.array(self.labels).reshape(len(self.labels), -1)
        if labels.dtype.kind != "f":
            return self._index
        rounded = {_key(label): i for i, label in enumerate(labels.astype(np.float32).tolist())}
        return rounded if len(rounded) == len(labels) else self._index


def _key(action: Any) -> tuple[str, ...]:
    """Return an action's key, under which 1, 1.0, True and "1" are the same."""
    return tuple(
        str(int(part)) if not isinstance(part, str) and part == int(part) else str(part)
        for part in action
    )


def ranks(values: Tensor, counts: Tensor, supported: Tensor) -> Tensor:
    """Rank the supported actions by value, and below them the rest by how often they were taken."""
    by_value = values.argsort(dim=1, stable=True).argsort(dim=1)
    by_count = counts.argsort(dim=1, stable=True).argsort(dim=1)
    return torch.where(supported, values.shape[1] + by_value, by_count)


def best_allowed(ranking: Tensor, mask: Tensor | None) -> Tensor:
    return (ranking if mask is None else ranking.where(mask, -1)).argmax(dim=1)


@dataclass(frozen=True)
class ContinuousActions:
    """Continuous actions have an embedding g, and the same methods as discrete ones.

    ⟨g(a), g(b)⟩ is the mean of a linear kernel on standardised actions and the Nyström
    approximation of a Gaussian one.

    Attributes:
        mean, spread: of each of the k columns. The spread is the standard deviation times √k, so
            that a scaled action has a length of about 1.
        landmarks: some scaled actions, (landmarks, k).
        whitening: turns the kernel's scores against those into features, (landmarks, features).
    """

    mean: Tensor
    spread: Tensor
    landmarks: Tensor
    whitening: Tensor
    labels = None

    @classmethod
    def fit(cls, actions: Tensor, settings: Settings) -> "ContinuousActions":
        spread, mean = torch.std_mean(actions, dim=0, correction=0)
        spread = spread.where(spread > 0, 1) * actions.shape[1] ** 0.5
        shuffled = actions[settings.rng(_LANDMARK_STREAM).permutation(len(actions))]
        first_of_each, _ = distinct(shuffled)
        landmarks = (shuffled[first_of_each[:_ACTION_LANDMARKS]] - mean) / spread
        eigenvalues, directions = torch.linalg.eigh(GaussianKernel()(landmarks, landmarks))
        kept = eigenvalues > 1e-6 * eigenvalues[-1]
        whitening = directions[:, kept] / eigenvalues[kept].sqrt()
        return cls(mean=mean, spread=spread, landmarks=landmarks, whitening=whitening)

    @property
    def width(self) -> int:
        return len(self.mean)

    def read(self, actions: NDArray[Any], count: int) -> Tensor:
        width = len(self.mean)
        is_flat = width == 1 and actions.shape == (count,)
        if not (is_flat or actions.shape == (count, width)):
            remedy = f"(N, {width}). If the actions are discrete, set {option('action_type')}"
            raise wrong_shape(actions, count, remedy)
        return torch.from_numpy(as_numbers(actions).reshape(count, width))

    def as_logged(self, actions: Tensor) -> NDArray[Any]:
        return actions.numpy()

    def embed(self, actions: Tensor) -> Tensor:
        scaled = self._scaled(actions)
        curved = GaussianKernel()(scaled, self.landmarks) @ self.whitening
        return torch.cat([scaled, curved], dim=1) / 2**0.5

    def standardised(self, actions: Tensor) -> Tensor:
        return self._scaled(actions).mul_(len(self.mean) ** 0.5)

    def standardised_mean(self, decisions: Decisions) -> Tensor:
        """Return a policy's mean action, from the linear part of its mean g."""
        return decisions.mean[:, : len(self.mean)].mul((2 * len(self.mean)) ** 0.5)

    def always(self, actions: Tensor) -> Decisions:
        return Decisions(means=self.embed(actions), draws=actions, index=torch.arange(len(actions)))

    def decisions(self, output: NDArray[Any], count: int) -> Decisions:
        return self.always(self.read(output, count))

    def mean_actions(self, output: NDArray[Any], count: int) -> Tensor:
        return self.standardised(self.read(output, count))

    def drawn(self, output: NDArray[Any], uniform: Tensor) -> Tensor:
        return self.read(output, len(uniform))

    def best(self, slopes: Tensor, nearby: Tensor, mask: Tensor | None, tuning: Tuning) -> Tensor:
        """Return the mean of the few `nearby` actions with the highest ⟨slopes, g(a)⟩."""
        candidates = nearby[:, :_CANDIDATE_ACTIONS]
        embedded = self.embed(candidates.flatten(0, 1)).unflatten(0, candidates.shape[:2])
        values = (embedded @ slopes[..., None])[..., 0]
        best = values.topk(min(tuning.averaged_actions, values.shape[1])).indices
        return candidates.take_along_dim(best[..., None], dim=1).mean(dim=1)

    def tensors(self) -> dict[str, Tensor]:
        return {f"action.{name}": tensor for name, tensor in vars(self).items()}

    def _scaled(self, actions: Tensor) -> Tensor:
        return ((actions - self.mean) / self.spread).clamp(-1e6, 1e6)


ActionSpace = DiscreteActions | ContinuousActions


def action_space(
    labels: Sequence[tuple[Any, ...] | None], pool: Sequence[Piece], settings: Settings
) -> ActionSpace | None:
    """Return the action space, from each piece's labels if those were surveyed.

    One piece of amounts makes all amounts.
    """
    if not labels:
        return None
    if ACTIONS not in pool[0].columns:
        raise InputError(
            "The log has no actions, so it says nothing of other policies. Name their column with "
            f"{option('action')}."
        )
    found = all_labels(labels)
    if found is None:
        parts = (piece.columns[ACTIONS] for piece in pool)
        actions = np.concatenate([x[:, None] if x.ndim == 1 else x for x in parts])
        return ContinuousActions.fit(torch.from_numpy(as_numbers(actions)), settings)
    if len(found) > _MOST_LABELS:
        raise InputError(
            f"The log has {len(found):,} different actions, and at most {_MOST_LABELS:,} are "
            f"supported. If they are amounts, set {option('action_type')} to 'continuous'."
        )
    return DiscreteActions(found)


def all_labels(by_piece: Sequence[tuple[Any, ...] | None]) -> tuple[Any, ...] | None:
    """Return the labels of all the pieces, or None if some piece has amounts."""
    if None in by_piece:
        return None
    return sorted_labels(np.concatenate([np.array(labels) for labels in by_piece]))


def stored_actions(labels: list[Any] | None, tensors: dict[str, Tensor]) -> ActionSpace:
    if labels is not None:
        return DiscreteActions(tuple(tuple(x) if isinstance(x, list) else x for x in labels))
    names = ("mean", "spread", "landmarks", "whitening")
    return ContinuousActions(**{name: tensors[f"action.{name}"] for name in names})
