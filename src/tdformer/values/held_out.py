"""How well the logging policy's values predict episodes that they were not fitted to."""

import math
from dataclasses import astuple, dataclass, replace

import torch
from torch import Tensor

from tdformer.settings.arguments import Settings
from tdformer.settings.thresholds import BLOCKS, FEW_GROUPS, LEAST_ERROR, SURE_ERRORS, TRACE
from tdformer.support.hashing import hash_rows, remainder
from tdformer.td.context import Context
from tdformer.td.scan import discounted_returns
from tdformer.transitions import weighted
from tdformer.transitions.log import Log
from tdformer.values.errors import SURPRISES_SHOWN
from tdformer.values.lstd import Solution, Trace

_HISTORY_COMPONENTS = (12, 6)  # of the last move and the state: 84 features

_CHARTED_RETURNS = 4000  # more points would only overlap
_ATTENDED = 3  # transitions that the report lists under each surprise


@dataclass(frozen=True)
class SampleChecks:
    """These checks are measured on a log's sample, in a form that later logs can be averaged into.

    Attributes:
        mean, variance: of the returns from logged states.
        error: their mean squared difference from the held-out values.
        history_gain: the share of that variance that the step before would explain.
        unsupported, unfamiliar: as in `Diagnostics`.
    """

    mean: float = 0.0
    variance: float = 0.0
    error: float = 0.0
    history_gain: float = 0.0
    unsupported: float = 0.0
    unfamiliar: float = 0.0

    def after(self, earlier: "SampleChecks", log: Log) -> "SampleChecks":
        new = log.survey.totals.weights
        every = log.totals.weights
        shares = [new.transitions / every.transitions] * 4 + [new.episodes / every.episodes]
        parts = zip(shares, astuple(self), astuple(earlier), strict=False)
        mixed = SampleChecks(*(share * now + (1 - share) * old for share, now, old in parts))
        between = shares[0] * (1 - shares[0]) * (self.mean - earlier.mean) ** 2
        unfamiliar = min(self.unfamiliar, earlier.unfamiliar)
        return replace(mixed, variance=mixed.variance + between, unfamiliar=unfamiliar)

    def r2(self, log: Log) -> float | None:
        """Return the share of the variance of returns that the values explain.

        None if none varies.
        """
        varies = math.sqrt(self.variance) > log.noise and any(log.can_hold_out)
        return 1 - self.error / self.variance if varies else None


@dataclass(frozen=True)
class Explanation:
    """An explanation is what the report shows of a fit.

    Attributes:
        returns: (2, points). Some held-out values, and the returns that followed.
        surprises: (surprises, 1 + attended, 3), each as (amount, row of the log, `row_print`).
            First comes one of the largest held-out TD errors. Then come the sampled transitions of
            other episodes that weigh most in its value: how far a unit of reward there moves it.
    """

    returns: Tensor
    surprises: Tensor


def measured(
    context: Context, values: Tensor, horizon: int | None, settings: Settings
) -> tuple[SampleChecks, Tensor]:
    """Return the checks of held-out values, and some of those beside the returns that followed."""
    predicted = values[context.is_source]
    realised = returns_from(context, values, horizon)
    if not len(realised):
        return SampleChecks(), torch.zeros(2, 0)
    weights = context.sample_weights[context.is_source]
    moments = (
        weighted.mean(realised, weights),
        weighted.variance(realised, weights),
        weighted.mean((realised - predicted).square(), weights),
    )
    drawn = weighted.in_proportion(context, context.sources, len(realised))
    shown = torch.searchsorted(context.sources, drawn)
    shown = shown[settings.rng().permutation(len(shown))[:_CHARTED_RETURNS]]
    returns = torch.stack([predicted[shown], realised[shown]]).nan_to_num(0).float()
    return SampleChecks(*map(float, moments)), returns


def returns_from(context: Context, values: Tensor, horizon: int | None) -> Tensor:
    """Return the return from each source.

    At a cut-off, the value counts for the steps that are left.
    """
    token = context.sources
    stop = context.stops(token).minimum(token + (horizon or len(context)))
    left = 1 - (stop - token) / horizon if horizon else torch.ones(len(token))
    to_go = discounted_returns(context.rewards, context.discounts)
    rest = (left * values[stop]).where(~context.is_source[stop], (left == 0) * -to_go[stop])
    return to_go[token] + context.discount(token, stop) * rest


def attended(log: Log, solution: Solution, parts: list[Tensor]) -> Tensor:
    """Return the `surprises` of an `Explanation`, from the largest of the `Errors`."""
    sample = log.sample
    design = solution.design
    adjoints = []
    largest = torch.cat(parts)
    largest = largest[largest[:, 0].abs().argsort(descending=True)[:SURPRISES_SHOWN]]
    for state in largest[:, 4:].to(design.device).split(1):
        features = design.of_states(state).T @ state.new_ones(1, 1)
        functional = torch.nn.functional.pad(features, ((solution.horizon or 1) - 1, 0))
        adjoints.append(solution.adjoint(functional).sum(dim=1))
    there = sample.on(design.device)
    adjoint = torch.stack(adjoints, dim=1)
    chunks = (design.of_transitions(there, x, ())[0] for _, x in sample.chunks(design.chunk_rows))
    ratios = torch.cat([features @ adjoint for features in chunks]).cpu()
    weights = Trace(design.trace, sample.discounts)(ratios, slice(0, len(sample))).T
    weights = weights.nan_to_num(0) * sample.sample_weights
    weights *= sample.is_source & (sample.unit != largest[:, 3:4].long())
    weight, token = weights.topk(min(_ATTENDED, len(sample)))
    prints = row_print(sample.states[token], sample.rewards[token])
    largest[:, 2] = row_print(largest[:, 4:], largest[:, 2])
    return torch.cat([largest[:, None, :3], torch.stack([weight, sample.row[token], prints], 2)], 1)


def row_print(states: Tensor, rewards: Tensor) -> Tensor:
    """Return a hash by which a row is known again, short enough for a float."""
    cells = torch.cat([states, rewards[..., None]], dim=-1).flatten(0, -2).numpy()
    return torch.from_numpy(remainder(hash_rows(cells), 2**53)).double().view(rewards.shape)


def history_gain(
    sample: Context,
    values: Tensor,
    encoded: Tensor,
    settings: Settings,
    errors: Tensor | None = None,
) -> float:
    """Return the share of the returns' variance that the last move explains beyond `values`.

    Those are of the sample's tokens, whose states are `encoded` as scaled numbers or as indices.
    If the state is Markov there is none. It is cross-validated, and 0 unless well beyond chance.
    The last move also tells which of several policies is being logged, which is no concern of
    another policy. So for that, its own one-step `errors` given the action are to be explained.
    """
    context = sample.looking_ahead(settings.stages)
    tokens = (context.is_source & (context.discounts.roll(1) > 0)).nonzero()[:, 0]
    if len(tokens) < FEW_GROUPS * BLOCKS:
        return 0.0
    if not (surprises := context.lambda_errors(values, TRACE)).isfinite().all():
        return 0.0
    weights = context.sample_weights[tokens]
    variance = float(weighted.variance((values + surprises)[tokens], weights))
    variance *= len(tokens) / (len(tokens) - 1)
    if errors is not None:
        surprises = discounted_returns(errors, TRACE * context.discounts)
    errors = surprises[tokens]
    explain = _by_pair if encoded.ndim == 1 else _by_move
    errors = errors - weighted.mean(errors, weights)
    fold = context.fold_of(tokens)
    explained = explain(encoded[tokens], encoded[tokens - 1], errors, weights, fold)
    gains = errors.square() - (errors - explained).square()
    varies = variance > 1e-12 * float(values.square().mean())
    sure = is_clear_gain(weights * gains)
    return float(weighted.mean(gains, weights)) / variance if varies and sure else 0.0


def is_clear_gain(gains: Tensor) -> bool:
    """Tell whether the gains of consecutive tokens are clearly positive.

    They are not independent, so this uses batch means.
    """
    blocks = torch.stack([part.sum() for part in gains.tensor_split(BLOCKS)])
    blocks = blocks / blocks.abs().max()
    return bool(blocks.mean() > SURE_ERRORS * blocks.std() / BLOCKS**0.5)


def _by_pair(now: Tensor, before: Tensor, errors: Tensor, weights: Tensor, fold: Tensor) -> Tensor:
    """Return the mean error of the same two states in the other folds."""
    pair = (now * (int(before.max()) + 1) + before).unique(return_inverse=True)[1]
    cell = pair * (int(fold.max()) + 1) + fold
    sums, counts = (
        torch.bincount(pair, x)[pair] - torch.bincount(cell, x)[cell]
        for x in (weights * errors, weights)
    )
    return sums / (counts + FEW_GROUPS)


def _by_move(now: Tensor, before: Tensor, errors: Tensor, weights: Tensor, fold: Tensor) -> Tensor:
    """Explain the errors by a ridge regression on the last move, times the state."""
    moves, places = (
        _principal_components(x, count).clamp(-SURE_ERRORS, SURE_ERRORS)
        for x, count in zip((now - before, now), _HISTORY_COMPONENTS, strict=True)
    )
    places = torch.nn.functional.pad(places, (0, 1), value=1)
    features = (moves[:, :, None] * places[:, None]).flatten(1)
    counted = weights[:, None] * features
    system = counted.T @ features + LEAST_ERROR * len(now) * torch.eye(features.shape[1])
    right = counted.T @ errors
    explained = torch.zeros_like(errors)
    for inside in (fold == k for k in fold.unique()):
        own = features[inside]
        left = counted[inside].T
        slopes = torch.linalg.solve(system - left @ own, right - left @ errors[inside])
        explained[inside] = own @ slopes
    return explained


def _principal_components(columns: Tensor, count: int) -> Tensor:
    scaled = ((columns - columns.mean(dim=0)) / columns.std(dim=0)).nan_to_num(0, 0, 0)
    variances, directions = torch.linalg.eigh(scaled.T @ scaled / len(scaled))
    whitened: Tensor = scaled @ directions[:, -count:] / (variances[-count:] + 1e-3).sqrt()
    return whitened
