"""The papers' layer-by-layer methods on a log, in the default estimator's metric."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from tdformer.evaluation.bounds import steps_worth
from tdformer.evaluation.context import Context
from tdformer.evaluation.critics import Critic, KernelCritic, SoftmaxCritic, TableCritic
from tdformer.evaluation.fitting import KernelFit, TableFit
from tdformer.evaluation.kernel_basis import KernelBasis, distinct_rows
from tdformer.evaluation.tabular import Moves, TableSpace
from tdformer.logs.trajectories import Trajectories
from tdformer.models.chain_of_thought import ChainOfThoughtTDTransformer
from tdformer.td.algorithms import kernel_attention, softmax_attention, summed_errors, targets
from tdformer.td.convergence import diagonality
from tdformer.td.kernels import GaussianScore, MaternKernel
from tdformer.td.transitions import Transitions

ATTENDED_TOKENS = 3000  # a layer holds a matrix of this many squared
_THOUGHT_TOKENS, _THOUGHT_FEATURES = 30_000, 120
_DEEPEST_BY_DEFAULT = 5000
_NEIGHBOUR = 5
_REACH = {"softmax": 1.0, "softmax-backup": 0.4, "kernel": 3.0}  # in distances to that neighbour


@dataclass(frozen=True)
class Layers:
    """What a method computed.

    Attributes:
        critic: after the last layer.
        halfway: after half of them. None if the depth is not the user's to choose.
        transitions: how many it read.
        margin: of the diagonality condition, for softmax TD.
    """

    critic: Critic
    halfway: Critic | None
    transitions: int
    margin: float | None = None


def default_depth(log: Trajectories, gamma: float) -> int:
    """About where a contraction by γ, or the ends of episodes, leave a thousandth of the error."""
    lifetime = 2 * len(log) / max(int(log.terminated.sum()), 1e-9)
    return min(round(7 * min(steps_worth(gamma, None), lifetime)), _DEEPEST_BY_DEFAULT)


def run_layers(
    fit: TableFit | KernelFit, method: str, depth: int, gamma: float, rng: np.random.Generator
) -> Layers:
    if isinstance(fit, TableFit):
        return _tabular(fit, depth, (1 - gamma) / 2 if method == "softmax" else None)
    if method == "cot":
        return _chain_of_thought(fit, depth, rng)

    scaler, metric = fit.critic.scaler, fit.critic.basis.metric
    sample = fit.context.sample(ATTENDED_TOKENS, rng)
    centres = sample.states[sample.is_source]
    metric = metric / (_REACH[method] * _neighbour_distance(centres @ metric))
    context = transitions_of(sample.with_states(sample.states @ metric))
    if method == "kernel":
        attention = kernel_attention(context, MaternKernel())
        # The largest step at which no state's value overshoots its target.
        size = 1 / float(attention(context.states).sum(dim=1).max())
        basis = KernelBasis(metric, centres)
        last, halfway = (
            KernelCritic(scaler, basis, torch.nn.functional.pad(sums / len(centres), (0, 1)))
            for sums in _last_and_halfway(summed_errors(context, attention, [size] * depth), depth)
        )
        return Layers(last, halfway, len(centres))

    attention, margin = softmax_attention(context, GaussianScore()), None
    if method == "softmax":
        steps = summed_errors(context, attention, [1.0] * depth)
        margin = float(diagonality(context.states, gamma, score=GaussianScore()).margin)
    else:
        steps = targets(context, attention, depth)
    final, earlier = (
        SoftmaxCritic(scaler, metric, centres, values) for values in _last_and_halfway(steps, depth)
    )
    return Layers(final, earlier, len(centres), margin)


def transitions_of(context: Context) -> Transitions:
    after = context.states.roll(-1, dims=0)
    return Transitions(context.states, context.rewards, after, context.discounts)[context.is_source]


def _tabular(fit: TableFit, depth: int, margin: float | None) -> Layers:
    """On one-hot features every method is batch TD with a full step: value iteration."""
    table, scale = fit.critic.table, fit.critic.scale
    equations = TableSpace(Moves.of(fit.context), len(table.rows), horizon=True).equations()
    first = equations.solve(equations.rewards)

    def iterate() -> Iterator[Tensor]:
        values = torch.zeros_like(first)
        while True:
            yield values[:, 0]
            values = first + equations.back_up(values)

    last, halfway = (TableCritic(table, v, scale) for v in _last_and_halfway(iterate(), depth))
    return Layers(last, halfway, int(fit.context.is_source.sum()), margin)


def _chain_of_thought(fit: KernelFit, depth: int, rng: np.random.Generator) -> Layers:
    """On kernel features with an identity covariance, where a step of 1 is a projected backup."""
    sample = fit.context.sample(_THOUGHT_TOKENS, rng)
    pool = distinct_rows(sample.states[sample.is_source])
    size = min(_THOUGHT_FEATURES, max(len(pool) // 400, 1) * 20)
    basis = KernelBasis.draw(pool, fit.critic.basis.metric, 0.6, size, rng)
    features = basis.features(sample.states)
    visited = features[sample.is_source]
    variances, directions = torch.linalg.eigh(visited.T @ visited / len(visited))
    kept = variances > 1e-10 * variances[-1]
    whitening = directions[:, kept] / variances[kept].sqrt()
    with torch.no_grad():
        model = ChainOfThoughtTDTransformer(whitening.shape[1], depth)
        iterates = model.generate(transitions_of(sample.with_states(features @ whitening)))
    last, halfway = (
        KernelCritic(fit.critic.scaler, basis, whitening @ iterates[k]) for k in (depth, depth // 2)
    )
    return Layers(last, halfway, len(visited))


def _last_and_halfway(steps: Iterator[Tensor], depth: int) -> tuple[Tensor, Tensor]:
    halfway = next(islice(steps, depth // 2, None))
    return deque(islice(steps, depth - depth // 2), maxlen=1)[0], halfway


def _neighbour_distance(points: Tensor) -> float:
    distinct = distinct_rows(points)
    nearest = torch.cdist(distinct, distinct).kthvalue(min(_NEIGHBOUR + 1, len(distinct)), dim=1)
    return float(nearest.values.mean()) or 1.0
