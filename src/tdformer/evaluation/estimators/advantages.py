"""The logging policy's advantages: how much of its errors against returns the action explains.

With u(s, a) the action's departure from the usual one in that state, A(s, a) = ⟨u, slopes(s)⟩.
Since u averages 0 in each state, an error in V moves no slope (Robinson, 1988).
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from tdformer.logs.streaming.piece import ACTIONS, WEIGHTS, Piece
from tdformer.models.adaptive.heads import Heads, with_bandwidth
from tdformer.settings.arguments import Settings
from tdformer.settings.thresholds import BANDWIDTH, FOLDS, LEAST_GAP
from tdformer.support.rows import shuffled_distinct
from tdformer.support.storage import Description, Tensors, prefixed, under
from tdformer.td.context import reach, slices
from tdformer.td.scan import discounted_returns
from tdformer.transitions.actions import ActionSpace, action_space, all_labels, stored_actions
from tdformer.transitions.scaling import Scaler
from tdformer.transitions.table import StateTable
from tdformer.values.critics.base import Critic
from tdformer.values.critics.table import Table
from tdformer.values.features.nystrom import Nystrom
from tdformer.values.held_out import is_clear_gain

_ADVANTAGE_TRACE = 0.98  # one step's error is mostly V's own, where a step changes little
_ADVANTAGE_CENTRES = 400  # for the usual action, which the departures only need roughly
_ADVANTAGE_FEATURES = 600  # in all; an action's effect varies less than the value does
_ADVANTAGE_DECAYS = (0.1, 1.0, 10.0, 100.0, 1e3, 1e4)
_ADVANTAGE_STIFFNESS = 10.0  # a peak's sharpness varies less over states than its place
_MEDIAN_STEPS = 2  # of reweighting; more move it little

_ROWS_AT_ONCE = 2048
_MOST_CELLS = 2**22  # of the states that a result keeps for them


@dataclass(frozen=True, eq=False)
class Advantages:
    """`Advantages` say how much better than usual each action of the logging policy is.

    `slopes` has an entry for each pair in a table, or a row for each leading feature.

    Attributes:
        usual: the kernel's weights for the mean action. For a continuous one, those for the median
            action and for the mean distance from that follow.
    """

    actions: ActionSpace
    states: StateTable | Nystrom
    slopes: Tensor
    usual: Tensor

    def __call__(self, states: Tensor, actions: Tensor) -> Tensor:
        if isinstance(self.states, StateTable):
            return self.slopes[self.states.locate(torch.column_stack([states, actions]))]
        parts = [states.new_zeros(0)]
        for rows in slices(0, len(states), _ROWS_AT_ONCE):
            scores = self.states.of_states(states[rows])
            departures = _departures(self.actions, actions[rows], scores @ self.usual)
            parts.append((_leading(scores, len(self.slopes)) @ self.slopes * departures).sum(dim=1))
        return torch.cat(parts)

    @classmethod
    def fit(
        cls, rows: Piece, critic: Critic, values: Callable[[Tensor], Tensor], settings: Settings
    ) -> "Advantages":
        """Fit the advantages.

        `rows` are runs of steps, in order. An action that a table's state never took has 0.
        """
        actions = action_space([rows.action_labels], [rows], settings)
        assert actions
        rows = rows[rows.has_outcome]
        weights = torch.tensor(rows.columns.get(WEIGHTS, np.ones(len(rows))))
        weights = (weights / weights.mean()).nan_to_num(1)
        states = torch.from_numpy(rows.states)
        taken = actions.read(rows.columns[ACTIONS], len(rows))
        discounts = torch.from_numpy(settings.gamma**rows.duration * ~rows.terminated)
        discounts *= reach(settings.stages) if settings.stages else 1
        later = values(torch.from_numpy(np.nan_to_num(rows.next_states)))
        errors = torch.from_numpy(rows.rewards) + discounts * later - values(states)
        if isinstance(critic, Table) and actions.labels:
            table = StateTable.of(pairs := torch.column_stack([states, taken]))
            entry = critic.table.locate(states)
            errors -= _means(entry, errors, weights)[entry]
            slopes = pad(_means(table.locate(pairs), errors, weights), (0, 1))
            return cls(actions, table, slopes, slopes[:0].clone())

        goes_on = torch.from_numpy(rows.is_followed & ~rows.jumps)
        errors = discounted_returns(errors, _ADVANTAGE_TRACE * discounts * goes_on)
        kernel = _small_kernel(critic.kernel, states, settings)
        scores = kernel.of_states(states)
        penalty = kernel.penalty()
        usual = _ridge(scores, penalty, own := actions.standardised(taken), weights)
        if not actions.labels:
            usual = _with_median(usual, scores, penalty, own, weights)
        departures = _departures(actions, taken, scores @ usual)
        count = min(_ADVANTAGE_FEATURES // departures.shape[1] + 1, kernel.size)
        penalty = _leading(_leading(penalty, count).T, count).contiguous()
        features = (_leading(scores, count)[:, :, None] * departures[:, None]).flatten(1)
        stiffness = penalty.new_ones(departures.shape[1])
        stiffness[-1] = 1 if actions.labels else _ADVANTAGE_STIFFNESS
        penalty = torch.kron(penalty, stiffness.diag())
        penalty.diagonal()[-len(stiffness) :] = 1 / _ADVANTAGE_DECAYS[-1]  # shared slopes
        slopes = _ridge(features, penalty, errors[:, None], weights, cautious=True)
        return cls(actions, kernel, slopes.reshape(count, -1), usual)

    def stored(self) -> tuple[Description, Tensors]:
        states = self.states
        own = states.tensors() if isinstance(states, Nystrom) else {"pairs": states.rows}
        tensors = prefixed("states.", {name: x.clone() for name, x in own.items()})
        tensors |= {"slopes": self.slopes, "usual": self.usual} | self.actions.tensors()
        return {"actions": self.actions.labels}, tensors

    @classmethod
    def restored(cls, description: Description, tensors: Tensors) -> "Advantages":
        own = under("states.", tensors)
        actions = stored_actions(description["actions"], tensors)
        states = StateTable.of(own["pairs"]) if "pairs" in own else Nystrom.restored(own)
        return cls(actions, states, tensors["slopes"], tensors["usual"])


def steps_to_keep(parts: list[Piece]) -> Piece | None:
    """Return what `fit` needs of a sample, or None if the log has no actions."""
    if not all(ACTIONS in part.columns for part in parts):
        return None
    labels = [part.action_labels for part in parts]
    kept = [name for name in (ACTIONS, WEIGHTS) if name in parts[0].columns]
    slim = (replace(x, columns={k: x.columns[k] for k in kept}, next_columns={}) for x in parts)
    rows = Piece.concatenate([x for x in slim if len(x)])
    rows = rows[np.arange(min(len(rows), _MOST_CELLS // len(rows.schema.names)))]
    return replace(rows, action_labels=all_labels(labels))


def _means(entry: Tensor, errors: Tensor, weights: Tensor) -> Tensor:
    return (torch.bincount(entry, weights * errors) / torch.bincount(entry, weights)).nan_to_num(0)


def _small_kernel(own: Nystrom | None, states: Tensor, settings: Settings) -> Nystrom:
    """Return V's first head with fewer keys, or a plain one if V has none."""
    if own:
        centres = own.heads.centres[:_ADVANTAGE_CENTRES]
        return Nystrom(own.scaler, Heads.single(own.heads.metric, centres))
    scaler = Scaler.standardising(states)
    centres = shuffled_distinct(scaler(states), _ADVANTAGE_CENTRES, settings.rng())
    metric = with_bandwidth(torch.eye(states.shape[1]).double(), centres, BANDWIDTH)
    return Nystrom(scaler, Heads.single(metric, centres))


def _departures(space: ActionSpace, actions: Tensor, usual: Tensor) -> Tensor:
    """A continuous action's distance counts too, since a good policy acts near a peak."""
    if space.labels:
        return space.embed(actions) - usual
    own = space.standardised(actions)
    mean, median = usual[:, :-1].chunk(2, dim=1)
    distance = (own - median).norm(dim=1, keepdim=True)
    return torch.cat([own - mean, distance - usual[:, -1:]], dim=1)


def _with_median(
    mean: Tensor, scores: Tensor, penalty: Tensor, actions: Tensor, weights: Tensor
) -> Tensor:
    """Move the usual action from the mean toward the median, by Weiszfeld's reweighting.

    Slips pull the mean off the action that was meant.
    """
    median = mean
    for _ in range(_MEDIAN_STEPS):
        distances = (actions - scores @ median).norm(dim=1, keepdim=True)
        nearness = weights / (distances[:, 0] + LEAST_GAP)
        median = _ridge(scores, penalty, actions, nearness / nearness.mean())
    distances = (actions - scores @ median).norm(dim=1, keepdim=True)
    return torch.cat([mean, median, _ridge(scores, penalty, distances, weights)], dim=1)


def _leading(scores: Tensor, count: int) -> Tensor:
    """The first keys are spread over the whole log. The last feature is the constant."""
    return torch.cat([scores[:, : count - 1], scores[:, -1:]], dim=1)


def _ridge(
    features: Tensor,
    penalty: Tensor,
    targets: Tensor,
    row_weights: Tensor,
    cautious: bool = False,
) -> Tensor:
    """Solve a weighted ridge regression, at the decay that does best on held-out stretches.

    Or `cautious`, at the largest that is not clearly worse: returns share their noise with V.
    """
    features, targets = (row_weights[:, None].sqrt() * x for x in (features, targets))
    folds = list(zip(*(x.tensor_split(FOLDS) for x in (features, targets)), strict=True))
    grams = torch.stack([x.T @ x for x, _ in folds])
    rights = torch.stack([x.T @ y for x, y in folds])
    penalty = penalty + 1e-9 * torch.eye(len(penalty))

    def losses(decay: float) -> Tensor:
        systems = zip(grams.sum(0) - grams + decay * penalty, rights.sum(0) - rights, strict=True)
        held_out = (
            x @ torch.linalg.solve(*own) for (x, _), own in zip(folds, systems, strict=True)
        )
        return (torch.cat(list(held_out)) - targets).square().sum(dim=1)

    found = {decay: losses(decay) for decay in _ADVANTAGE_DECAYS}
    decay = best = min(found, key=lambda x: float(found[x].sum()))
    if cautious:
        decay = max(x for x in found if not is_clear_gain(found[x] - found[best]))
    weights: Tensor = torch.linalg.solve(grams.sum(0) + decay * penalty, rights.sum(0))
    return weights
