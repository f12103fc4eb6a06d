"""The papers' methods on a log, layer by layer. They have no interval, so TD's judges them."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import islice
from typing import ClassVar, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from tdformer.evaluation.fit.fit import Fit
from tdformer.evaluation.infer.facts import Facts
from tdformer.evaluation.infer.verdict import Verdict
from tdformer.evaluation.valuation import Valuation
from tdformer.logs.columns.states import StateSchema
from tdformer.logs.notes import Note
from tdformer.models.adaptive.heads import Heads, spread_out, with_bandwidth
from tdformer.models.base import TDTransformer
from tdformer.models.chain_of_thought import ChainOfThoughtTDTransformer
from tdformer.models.softmax import SoftmaxTDTransformer
from tdformer.models.storing import WEIGHTS, describe, rebuild, weights_in
from tdformer.settings.thresholds import (
    BANDWIDTH,
    ENOUGH,
    MATTERS,
    NEGLIGIBLE,
    NOTABLE,
    OVERSHOOT,
    WINDOW,
)
from tdformer.support.messages import Caveat, InputError, listed, option
from tdformer.support.rows import distinct, shuffled_distinct
from tdformer.support.storage import Description, Tensors
from tdformer.td.algorithms import kernel_attention, softmax_attention, summed_errors, targets
from tdformer.td.context import Context
from tdformer.td.convergence import diagonality
from tdformer.td.kernels import GaussianScore, MaternKernel
from tdformer.td.kernels import Kernel as Score
from tdformer.td.transitions import Transitions, shares
from tdformer.transitions.batch import Batch
from tdformer.transitions.log import spaced
from tdformer.transitions.neighbours import gaps
from tdformer.transitions.totals import steps_worth
from tdformer.values.critics.base import Critic
from tdformer.values.critics.kernel import Kernel
from tdformer.values.critics.table import value_iteration
from tdformer.values.features.nystrom import Nystrom

_ATTENDED_TOKENS = 3000  # a layer holds a matrix of this many squared
_THOUGHT_FEATURES = (20, 120)  # the prompt is three times as high
_DEEPEST = 5000  # by default, to bound the time
_BANDWIDTH_NEIGHBOUR = 5  # attention reaches about this many states
_REACH = (("softmax", 1), ("softmax-backup", 0.4), ("kernel", 3))

_QUERIES_AT_ONCE = 1024


@dataclass(frozen=True, eq=False)
class SoftmaxCritic(Kernel):
    """This critic is a softmax read-out of the centres' `weights`, at a bandwidth of 1.

    `counts` are the centres' sample weights, or a single 1 if they count alike.
    """

    name: ClassVar[str] = "softmax"
    counts: Tensor = torch.ones(1, dtype=torch.float64)  # noqa: RUF009

    def __call__(self, states: Tensor) -> Tensor:
        keys = self.kernel.keys
        queries = (
            self.kernel.place(x).clamp(-1e100, 1e100) for x in states.split(_QUERIES_AT_ONCE)
        )
        scores = (GaussianScore()(keys, q) + self.counts.log().to(q)[:, None] for q in queries)
        return torch.cat([self.weights @ x.softmax(dim=0) for x in scores])

    def stored(self) -> tuple[Description, Tensors]:
        description, tensors = super().stored()
        return description, tensors | {"counts": self.counts}

    @classmethod
    def restored(cls, description: Description, tensors: Tensors) -> Self:
        critic = super().restored(description, tensors)
        return replace(critic, counts=tensors.get("counts", critic.counts))


@dataclass(frozen=True, eq=False)
class ModelCritic(Critic):
    """This critic is a trained model with its context.

    States with too few columns are padded with zeros.
    """

    name: ClassVar[str] = "model"
    model: TDTransformer
    context: Transitions
    kernel = actions = None

    def __call__(self, states: Tensor) -> Tensor:
        parts = pad(states, (0, self.model.state_dim - states.shape[1])).split(2 * _QUERIES_AT_ONCE)
        with torch.set_grad_enabled(states.requires_grad):
            return torch.cat([self.model(self.context, part) for part in parts])

    def stored(self) -> tuple[Description, Tensors]:
        weights = {WEIGHTS + name: x for name, x in self.model.state_dict().items()}
        return {"model": describe(self.model)}, vars(self.context) | weights

    @classmethod
    def restored(cls, description: Description, tensors: Tensors) -> Self:
        context = Transitions(*(tensors[part.name] for part in fields(Transitions)))
        return cls(rebuild(description["model"], weights_in(tensors)), context)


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


def by_layers(
    method: str,
    depth: int,
    model: TDTransformer | None,
    fit: Fit,
    facts: Facts,
    default: Valuation,
    verdict: Verdict,
) -> tuple[Verdict, Valuation, float | None]:
    """Run a trained `model`, or else a construction, and set it beside the default's `verdict`.

    Return its margin too.
    """
    log = fit.log
    critic = default.critics["td"]
    layers = _run_model(model, fit) if model else _construct(method, depth, critic, fit)
    if log.given is None:
        total = fit.passes.run(
            "Reading the start states", partial(_summed_at_starts, layers.critic)
        )
        value = total / log.totals.weights.episodes
    else:
        value = float(layers.critic(log.given).mean())
    sampled = f"The layers read a sample of {layers.transitions:,} transitions."
    notes = (Note("sentence", (sampled,)),) * (layers.transitions < log.totals.transitions)
    valuation = Valuation([], {"td": layers.critic}, notes, steps=default.steps)
    margin = layers.margin if layers.margin is None or math.isfinite(layers.margin) else None
    return _judge(layers, value, critic, verdict, facts, fit), valuation, margin


def _construct(method: str, depth: int, default: Critic, fit: Fit) -> Layers:
    """Build the method's layers in the default kernel's metric."""
    gamma = fit.settings.gamma
    if not (found := default.kernel):
        # On one-hot features every method is batch TD with a full step: value iteration.
        margin = (1 - gamma) / 2 if method == "softmax" else None
        return _after(
            depth, value_iteration(fit.log, fit.passes), fit.log.totals.transitions, margin
        )
    if method == "cot":
        return _chain_of_thought(found, depth, fit)

    sample = _attended(fit)
    centres = found.scaler(sample.states[sample.is_source])
    keys = (centres @ found.heads.metric)[distinct(centres)[0]]
    count = len(centres)
    spacing = float(gaps(keys, keys, _BANDWIDTH_NEIGHBOUR + 1).mean()) or 1.0
    metric = found.heads.metric / (dict(_REACH)[method] * spacing)
    kernel = Nystrom(found.scaler, Heads.single(metric, centres))
    context = _transitions(sample, kernel.place(sample.states))
    if method == "kernel":
        attention = kernel_attention(context, MaternKernel())
        # The largest step at which no state's value overshoots its target.
        size = 1 / float(attention(context.states).sum(dim=1).max())
        steps = summed_errors(context, attention, [size] * depth)
        critics = (Kernel(kernel, pad(sums * shares(context), (0, 1))) for sums in steps)
        return _after(depth, critics, count)

    attention = softmax_attention(context, GaussianScore())
    margin = None
    if method == "softmax":
        steps = summed_errors(context, attention, [1.0] * depth)
        margin = _margin(context, gamma, GaussianScore())
    else:
        steps = targets(context, attention, depth)
    read_outs = (SoftmaxCritic(kernel, x, counts=context.counts.contiguous()) for x in steps)
    return _after(depth, read_outs, count, margin)


def default_depth(fit: Fit) -> int:
    """Return the depth at which γ, or the ends of episodes, leave a thousandth of the error."""
    log = fit.log
    lifetime = 2 * log.totals.rows / max(log.survey.terminations, 1e-9)
    steps = min(steps_worth(log.discount, None), lifetime)
    return min(round(math.ceil(-math.log(NEGLIGIBLE)) * steps), _DEEPEST)


def check_width(weights: TDTransformer, schema: StateSchema) -> None:
    if any(schema.category_counts) or len(schema.names) > weights.state_dim:
        raise InputError(
            f"The model reads at most {weights.state_dim} numeric state columns, and the log has "
            f"{listed(schema.names)}. Choose among them with {option('state')}, or pretrain a "
            "model with more features."
        )


def _run_model(model: TDTransformer, fit: Fit) -> Layers:
    sample = _attended(fit)
    margin = None
    spare = model.state_dim - sample.states.shape[1]
    context = _transitions(sample, pad(sample.states, (0, spare)))
    if isinstance(model, SoftmaxTDTransformer) and model.masked:
        margin = min(_margin(context, fit.settings.gamma, x) for x in model._state_scores())
    return Layers(ModelCritic(model, context), None, len(context.rewards), margin)


def _margin(context: Transitions, gamma: float, score: Score) -> float:
    states, kind = context.states.unique(dim=0, return_inverse=True)
    visits = torch.bincount(kind, context.counts)
    return float(diagonality(states, gamma, distribution=visits, score=score).margin)


def _chain_of_thought(kernel: Nystrom, depth: int, fit: Fit) -> Layers:
    """Run chain-of-thought TD on whitened features, where a step of 1 is a projected backup."""
    sample = fit.log.sample
    rng = fit.settings.rng()
    pool = shuffled_distinct(kernel.scaler(sample.states[sample.is_source]), len(sample), rng)
    size = max(len(pool) // ENOUGH, _THOUGHT_FEATURES[0])
    metric = with_bandwidth(kernel.heads.metric, pool, BANDWIDTH)
    centres = pool[spread_out(pool @ metric, min(size, _THOUGHT_FEATURES[1]), rng)]
    basis = Nystrom(kernel.scaler, Heads.single(metric, centres))
    features = basis.of_states(sample.states)
    visited = features[sample.is_source]
    weights = sample.sample_weights[sample.is_source]
    variances, directions = torch.linalg.eigh(weights * visited.T @ visited / weights.sum())
    kept = variances > 1e-10 * variances[-1]
    whitening = directions[:, kept] / variances[kept].sqrt()
    with torch.no_grad():
        model = ChainOfThoughtTDTransformer(whitening.shape[1], depth)
        iterates = model.generate(_transitions(sample, features @ whitening))
    return _after(depth, (Kernel(basis, whitening @ x) for x in iterates), len(visited))


def _attended(fit: Fit) -> Context:
    sample = fit.log.sample.thinned(_ATTENDED_TOKENS, WINDOW, fit.settings.rng())
    return replace(sample, is_source=sample.is_source & (sample.sample_weights > 0))


def _transitions(context: Context, states: Tensor) -> Transitions:
    after = states.roll(-1, dims=0)
    every = Transitions(states, context.rewards, after, context.discounts, context.sample_weights)
    return every[context.is_source]


def _after(depth: int, steps: Iterator[Critic], read: int, margin: float | None = None) -> Layers:
    halfway = next(islice(steps, depth // 2, None))
    return Layers(deque(islice(steps, depth - depth // 2), maxlen=1)[0], halfway, read, margin)


def _summed_at_starts(critic: Critic, batches: Iterable[Batch]) -> float:
    total = 0.0
    for batch in batches:
        first = batch.starts.token
        total += float((batch.sample_weights[first] * critic(batch.states[first])).sum())
    return total


def _judge(
    layers: Layers, value: float, default: Critic, verdict: Verdict, facts: Facts, fit: Fit
) -> Verdict:
    """The `verdict` is the default's."""
    assert verdict.interval
    log = fit.log
    states = log.pool.states[spaced(len(log.pool))]
    values = layers.critic(states)
    low, high = verdict.interval
    lowest, highest = log.bounds
    usual = default(states)
    slack = OVERSHOOT * facts.span(usual.numpy()) + log.noise
    possible = math.isfinite(value) and lowest - slack <= value <= highest + slack
    if not possible or facts.is_wild(values.numpy(), usual.numpy()):
        return Verdict([_divergence(layers), *verdict.caveats])

    value = min(max(value, lowest), highest)
    caveats = []
    expected = usual.clamp(lowest, highest)
    size = float(expected.square().mean().sqrt())
    # Exact agreement is not asked of a finite depth, even where the log leaves no doubt.
    tolerance = 2 * NEGLIGIBLE * size + log.noise
    if layers.margin is not None and layers.margin <= 0:
        message = (
            f"The diagonality margin is {layers.margin:.3g}, so softmax TD may diverge at a "
            "greater depth. The method 'softmax-backup' cannot."
        )
        caveats.append(Caveat("not_diagonal", message))
    if layers.halfway is not None:
        moved = _distance(values, layers.halfway(states))
        if moved > NOTABLE * size + log.noise:
            message = (
                f"The state values moved by {moved:.3g} in the last half of the layers, so they "
                f"have not settled. Raise {option('depth')}, or use the default method."
            )
            caveats.append(Caveat("not_converged", message))
    gap = _distance(values.clamp(lowest, highest), expected)
    spread = float(expected.std(correction=0))
    inside = low - tolerance <= value <= high + tolerance
    if not inside or gap > MATTERS * spread + tolerance:
        message = (
            f"The default method finds a value from {low:.4g} to {high:.4g}. Its state values "
            f"have a spread of {spread:.3g}, and these differ from them by {gap:.3g}. Prefer the "
            "default."
        )
        caveats.append(Caveat("method_disagrees", message))
    interval = (min(low, value), max(high, value))
    return replace(verdict, caveats=caveats + verdict.caveats, value=value, interval=interval)


def _divergence(layers: Layers) -> Caveat:
    cause = ""
    remedy = f"Use the default method, or lower {option('depth')}."
    if layers.halfway is None:
        remedy = (
            "Pretrain on tasks like this log's, in its units and at its gamma, or leave out "
            f"{option('weights')}."
        )
    elif layers.margin is not None:
        cause = f" States do not attend enough to themselves: the margin is {layers.margin:.3g}."
        remedy = "Use the method 'softmax-backup', which is always stable, or the default."
    message = f"The layers diverged: values are far outside what the rewards allow.{cause} {remedy}"
    return Caveat("diverged", message)


def _distance(these: Tensor, those: Tensor) -> float:
    return float(torch.dist(these, those)) / math.sqrt(len(these))
