"""Run one of the papers' constructions, or a trained model, on a log."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

import torch
from torch import Tensor
from torch.nn.functional import pad

from tdformer.evaluation.fit.fit import Fit
from tdformer.evaluation.results.layer_critics import ModelCritic, SoftmaxCritic
from tdformer.models.adaptive.heads import Heads, spread_out, with_bandwidth
from tdformer.models.base import TDTransformer
from tdformer.models.chain_of_thought import ChainOfThoughtTDTransformer
from tdformer.models.softmax import SoftmaxTDTransformer
from tdformer.settings.thresholds import (
    BANDWIDTH,
    WINDOW,
)
from tdformer.support.rows import distinct, shuffled_distinct
from tdformer.td.algorithms import kernel_attention, softmax_attention, summed_errors, targets
from tdformer.td.context import Context
from tdformer.td.convergence import diagonality
from tdformer.td.kernels import GaussianScore, MaternKernel
from tdformer.td.kernels import Kernel as Score
from tdformer.td.transitions import Transitions, shares
from tdformer.transitions.neighbours import gaps
from tdformer.values.critics.base import Critic
from tdformer.values.critics.kernel import Kernel
from tdformer.values.critics.table import value_iteration
from tdformer.values.features.nystrom import Nystrom

_ATTENDED_TOKENS = 3000  # a layer holds a matrix of this many squared
_BANDWIDTH_NEIGHBOUR = 5  # a state's distance to this neighbour is the spacing of the states
_BANDWIDTHS = {"softmax": 1, "softmax-backup": 0.4, "kernel": 3}  # in those spacings

# Chain-of-thought TD's features. Its prompt is three times as high as they are many.
_LEAST_FEATURES = 20
_MOST_FEATURES = 120
_STATES_PER_FEATURE = 20

_SAMPLE_STREAM = 0


@dataclass(frozen=True)
class Layers:
    """`Layers` hold what a layer-by-layer method computed.

    Attributes:
        critic: after the last layer.
        halfway: after half of them. None for a trained model, whose depth is its own.
        transitions: how many it read.
        margin: of the diagonality condition, for softmax TD.
    """

    critic: Critic
    halfway: Critic | None
    transitions: int
    margin: float | None = None


def constructed(method: str, depth: int, default: Critic, fit: Fit) -> Layers:
    """Build the method's layers in the metric of the `default` critic's kernel, and run them."""
    gamma = fit.settings.gamma
    if not default.kernel:
        # On one-hot features every method is batch TD with a full step: value iteration.
        margin = (1 - gamma) / 2 if method == "softmax" else None
        critics = value_iteration(fit.log, fit.passes)
        return _after(depth, critics, transitions=fit.log.totals.transitions, margin=margin)
    if method == "cot":
        return _chain_of_thought(default.kernel, depth, fit)

    sample = _attended(fit)
    kernel = _attention_kernel(default.kernel, sample, _BANDWIDTHS[method])
    context = _transitions(sample, kernel.place(sample.states))
    if method == "kernel":
        return _kernel_td(kernel, context, depth)

    attention = softmax_attention(context, GaussianScore())
    if method == "softmax":
        by_layer = summed_errors(context, attention, [1.0] * depth)
        margin = _margin(context, gamma, GaussianScore())
    else:
        by_layer = targets(context, attention, depth)
        margin = None
    counts = context.counts.contiguous()
    read_outs = (SoftmaxCritic(kernel, weights, counts=counts) for weights in by_layer)
    return _after(depth, read_outs, transitions=len(context.rewards), margin=margin)


def run_model(model: TDTransformer, fit: Fit) -> Layers:
    """Give a trained model a sample of the log as its context."""
    sample = _attended(fit)
    spare_columns = max(model.state_dim - sample.states.shape[1], 0)
    context = _transitions(sample, pad(sample.states, (0, spare_columns)))
    margin = None
    if isinstance(model, SoftmaxTDTransformer) and model.masked:
        margin = min(_margin(context, fit.settings.gamma, score) for score in model._state_scores())
    critic = ModelCritic(model, context)
    return Layers(critic, halfway=None, transitions=len(context.rewards), margin=margin)


def _attention_kernel(default: Nystrom, sample: Context, bandwidth: float) -> Nystrom:
    """Return a kernel with a centre at each transition, and a `bandwidth` in their spacings."""
    centres = default.scaler(sample.states[sample.is_source])
    first_of_each, _ = distinct(centres)
    keys = (centres @ default.heads.metric)[first_of_each]
    # A key's nearest point is itself.
    spacing = float(gaps(keys, keys, rank=_BANDWIDTH_NEIGHBOUR + 1).mean()) or 1.0
    metric = default.heads.metric / (bandwidth * spacing)
    return Nystrom(default.scaler, Heads.single(metric, centres))


def _kernel_td(kernel: Nystrom, context: Transitions, depth: int) -> Layers:
    attention = kernel_attention(context, MaternKernel())
    # The largest step at which no state's value overshoots its target.
    step_size = 1 / float(attention(context.states).sum(dim=1).max())
    by_layer = summed_errors(context, attention, [step_size] * depth)
    # The last weight is the constant's, which this method lacks.
    critics = (Kernel(kernel, pad(sums * shares(context), (0, 1))) for sums in by_layer)
    return _after(depth, critics, transitions=len(context.rewards))


def _chain_of_thought(kernel: Nystrom, depth: int, fit: Fit) -> Layers:
    """Run chain-of-thought TD on whitened features, where a step of 1 is a projected backup."""
    sample = fit.log.sample
    basis = _small_basis(kernel, fit)
    features = basis.of_states(sample.states)
    visited = features[sample.is_source]
    whitening = _whitening(visited, sample.sample_weights[sample.is_source])
    with torch.no_grad():
        model = ChainOfThoughtTDTransformer(whitening.shape[1], depth)
        iterates = model.generate(_transitions(sample, features @ whitening))
    critics = (Kernel(basis, whitening @ weights) for weights in iterates)
    return _after(depth, critics, transitions=len(visited))


def _small_basis(kernel: Nystrom, fit: Fit) -> Nystrom:
    """Return a kernel with few enough centres for a prompt, spread over the sample's states."""
    sample = fit.log.sample
    rng = fit.settings.rng(_SAMPLE_STREAM)
    states = shuffled_distinct(kernel.scaler(sample.states[sample.is_source]), len(sample), rng)
    size = min(max(len(states) // _STATES_PER_FEATURE, _LEAST_FEATURES), _MOST_FEATURES)
    metric = with_bandwidth(kernel.heads.metric, states, BANDWIDTH)
    centres = states[spread_out(states @ metric, size, rng)]
    return Nystrom(kernel.scaler, Heads.single(metric, centres))


def _whitening(features: Tensor, weights: Tensor) -> Tensor:
    variances, directions = torch.linalg.eigh(weights * features.T @ features / weights.sum())
    kept = variances > 1e-10 * variances[-1]
    whitening: Tensor = directions[:, kept] / variances[kept].sqrt()
    return whitening


def _margin(context: Transitions, gamma: float, score: Score) -> float:
    states, kind = context.states.unique(dim=0, return_inverse=True)
    visits = torch.bincount(kind, context.counts)
    return float(diagonality(states, gamma, distribution=visits, score=score).margin)


def _attended(fit: Fit) -> Context:
    """Return as much of the sample as a layer can attend to, without rows of no weight."""
    sample = fit.log.sample.thinned(_ATTENDED_TOKENS, WINDOW, fit.settings.rng(_SAMPLE_STREAM))
    return replace(sample, is_source=sample.is_source & (sample.sample_weights > 0))


def _transitions(context: Context, states: Tensor) -> Transitions:
    """Return the context's transitions, with those `states` in place of its own."""
    every = Transitions(
        states=states,
        rewards=context.rewards,
        next_states=states.roll(-1, dims=0),
        discounts=context.discounts,
        counts=context.sample_weights,
    )
    return every[context.is_source]


def _after(
    depth: int, critics: Iterator[Critic], transitions: int, margin: float | None = None
) -> Layers:
    """Keep two of the `critics`, which are those after 0, 1, 2, … layers."""
    halfway = next(islice(critics, depth // 2, None))
    (last,) = deque(islice(critics, depth - depth // 2), maxlen=1)
    return Layers(last, halfway=halfway, transitions=transitions, margin=margin)
