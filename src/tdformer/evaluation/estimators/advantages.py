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
from tdformer.settings.thresholds import BANDWIDTH, FOLDS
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

_TRACE = 0.98  # one step's error is mostly V's own, where a step changes little
_CENTRES = 400  # for the usual action, which the departures only need roughly
_FEATURES = 600  # in all; an action's effect varies less than the value does
_DECAYS = (0.1, 1.0, 10.0, 100.0, 1e3, 1e4)
_STIFFNESS = 10.0  # a peak's sharpness varies less over states than its place
_MEDIAN_STEPS = 2  # of reweighting; more move it little
_LEAST_DISTANCE = 0.1  # in standard deviations, so that no action at the median has all the weight

_ROWS_AT_ONCE = 2048
_MOST_CELLS = 2**22  # of the states that a result keeps for them
_CENTRES_STREAM = 0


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
        if settings.stages:
            discounts *= reach(settings.stages)
        next_values = values(torch.from_numpy(np.nan_to_num(rows.next_states)))
        td_errors = torch.from_numpy(rows.rewards) + discounts * next_values - values(states)

        if isinstance(critic, Table) and actions.labels:
            state = critic.table.locate(states)
            errors = td_errors - _means(state, td_errors, weights)[state]
            return cls._of_table(actions, torch.column_stack([states, taken]), errors, weights)

        goes_on = torch.from_numpy(rows.is_followed & ~rows.jumps)
        errors = discounted_returns(td_errors, _TRACE * discounts * goes_on)  # the λ-return less V
        kernel = _small_kernel(critic.kernel, states, settings)
        return cls._of_kernel(actions, kernel, states, taken, errors=errors, weights=weights)

    @classmethod
    def _of_table(
        cls, actions: ActionSpace, pairs: Tensor, errors: Tensor, weights: Tensor
    ) -> "Advantages":
        table = StateTable.of(pairs)
        means = _means(table.locate(pairs), errors, weights)
        slopes = pad(means, (0, 1))  # the table's last entry is for any other pair
        return cls(actions=actions, states=table, slopes=slopes, usual=slopes.new_zeros(0))

    @classmethod
    def _of_kernel(
        cls,
        actions: ActionSpace,
        kernel: Nystrom,
        states: Tensor,
        taken: Tensor,
        errors: Tensor,
        weights: Tensor,
    ) -> "Advantages":
        """Regress the action on the state, and then the errors on the action's departure."""
        scores = kernel.of_states(states)
        penalty = kernel.penalty()
        standardised = actions.standardised(taken)
        usual = _ridge(scores, penalty, standardised, weights)
        if not actions.labels:
            usual = _with_median(usual, scores, penalty, standardised, weights)
        departures = _departures(actions, taken, scores @ usual)

        # There is a feature for each leading score times each column of the departures.
        columns = departures.shape[1]
        leading = min(_FEATURES // columns + 1, kernel.size)
        features = (_leading(scores, leading)[:, :, None] * departures[:, None]).flatten(1)
        of_slopes = _penalty_of_slopes(penalty, leading, columns, has_distance=not actions.labels)
        slopes = _ridge(features, of_slopes, errors[:, None], weights, cautious=True)
        return cls(actions=actions, states=kernel, slopes=slopes.reshape(leading, -1), usual=usual)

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
        return cls(actions=actions, states=states, slopes=tensors["slopes"], usual=tensors["usual"])


def steps_to_keep(parts: list[Piece]) -> Piece | None:
    """Return what `fit` needs of a sample, or None if the log has no actions."""
    if not all(ACTIONS in part.columns for part in parts):
        return None
    names = [name for name in (ACTIONS, WEIGHTS) if name in parts[0].columns]

    def slim(part: Piece) -> Piece:
        return replace(part, columns={name: part.columns[name] for name in names}, next_columns={})

    rows = Piece.concatenate([slim(part) for part in parts if len(part)])
    most_rows = _MOST_CELLS // len(rows.schema.names)
    rows = rows[np.arange(min(len(rows), most_rows))]  # a copy, which lets the rest go
    return replace(rows, action_labels=all_labels([part.action_labels for part in parts]))


def _means(entry: Tensor, errors: Tensor, weights: Tensor) -> Tensor:
    return (torch.bincount(entry, weights * errors) / torch.bincount(entry, weights)).nan_to_num(0)


def _small_kernel(own: Nystrom | None, states: Tensor, settings: Settings) -> Nystrom:
    """Return V's first head with fewer keys, or a plain one if V has none."""
    if own:
        centres = own.heads.centres[:_CENTRES]
        return Nystrom(own.scaler, Heads.single(own.heads.metric, centres))
    scaler = Scaler.standardising(states)
    centres = shuffled_distinct(scaler(states), _CENTRES, settings.rng(_CENTRES_STREAM))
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
        nearness = weights / (distances[:, 0] + _LEAST_DISTANCE)
        median = _ridge(scores, penalty, actions, nearness / nearness.mean())
    distances = (actions - scores @ median).norm(dim=1, keepdim=True)
    return torch.cat([mean, median, _ridge(scores, penalty, distances, weights)], dim=1)


def _leading(scores: Tensor, count: int) -> Tensor:
    """The first keys are spread over the whole log. The last feature is the constant."""
    return torch.cat([scores[:, : count - 1], scores[:, -1:]], dim=1)


def _penalty_of_slopes(penalty: Tensor, leading: int, columns: int, has_distance: bool) -> Tensor:
    """Repeat the kernel's penalty on its `leading` scores for each column of the departures."""
    of_leading = _leading(_leading(penalty, leading).T, leading).contiguous()
    stiffness = penalty.new_ones(columns)
    if has_distance:
        stiffness[-1] = _STIFFNESS
    of_slopes = torch.kron(of_leading, stiffness.diag())
    # The constant's slopes, which all states share, are hardly held back at any decay.
    of_slopes.diagonal()[-columns:] = 1 / _DECAYS[-1]
    return of_slopes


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
    roots = row_weights[:, None].sqrt()
    targets = roots * targets
    fold_features = (roots * features).tensor_split(FOLDS)
    fold_targets = targets.tensor_split(FOLDS)
    grams = torch.stack([x.T @ x for x in fold_features])
    moments = torch.stack([x.T @ y for x, y in zip(fold_features, fold_targets, strict=True)])
    gram = grams.sum(dim=0)
    moment = moments.sum(dim=0)
    penalty = penalty + 1e-9 * torch.eye(len(penalty))

    def held_out_losses(decay: float) -> Tensor:
        predictions = []
        for fold, x in enumerate(fold_features):
            system = gram - grams[fold] + decay * penalty
            predictions.append(x @ torch.linalg.solve(system, moment - moments[fold]))
        return (torch.cat(predictions) - targets).square().sum(dim=1)

    losses = {decay: held_out_losses(decay) for decay in _DECAYS}
    best = min(_DECAYS, key=lambda decay: float(losses[decay].sum()))
    chosen = best
    if cautious:
        chosen = max(decay for decay in _DECAYS if not is_clear_gain(losses[decay] - losses[best]))
    coefficients: Tensor = torch.linalg.solve(gram + chosen * penalty, moment)
    return coefficients
