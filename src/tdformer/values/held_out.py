"""How well the logging policy's values predict episodes that they were not fitted to."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from tdformer.settings.arguments import Settings
from tdformer.settings.thresholds import BLOCKS, FEW_GROUPS, LEAST_ERROR, SURE_ERRORS, TRACE
from tdformer.support.hashing import hash_rows, remainder
from tdformer.td.context import Context
from tdformer.td.scan import discounted_returns
from tdformer.transitions import weighted
from tdformer.transitions.log import Log
from tdformer.values.errors import SURPRISES_SHOWN
from tdformer.values.lstd import Solution, Trace

# Principal components of the last move and of the state, whose products make 84 features.
_MOVE_COMPONENTS = 12
_STATE_COMPONENTS = 6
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
        """Return the checks of both logs together, where these are the newer one's."""
        share = log.survey.totals.weights.transitions / log.totals.weights.transitions
        episode_share = log.survey.totals.weights.episodes / log.totals.weights.episodes

        def mixed(new: float, old: float, share: float = share) -> float:
            return share * new + (1 - share) * old

        between_logs = share * (1 - share) * (self.mean - earlier.mean) ** 2
        return SampleChecks(
            mean=mixed(self.mean, earlier.mean),
            variance=mixed(self.variance, earlier.variance) + between_logs,
            error=mixed(self.error, earlier.error),
            history_gain=mixed(self.history_gain, earlier.history_gain),
            unsupported=mixed(self.unsupported, earlier.unsupported, episode_share),
            unfamiliar=min(self.unfamiliar, earlier.unfamiliar),
        )

    def r2(self, log: Log) -> float | None:
        """Return the share of the returns' variance that the values explain, if they vary."""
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
    checks = SampleChecks(
        mean=float(weighted.mean(realised, weights)),
        variance=float(weighted.variance(realised, weights)),
        error=float(weighted.mean((realised - predicted).square(), weights)),
    )
    drawn = weighted.in_proportion(context, context.sources, len(realised))
    shown = torch.searchsorted(context.sources, drawn)
    shown = shown[settings.rng().permutation(len(shown))[:_CHARTED_RETURNS]]
    returns = torch.stack([predicted[shown], realised[shown]]).nan_to_num(0).float()
    return checks, returns


def returns_from(context: Context, values: Tensor, horizon: int | None) -> Tensor:
    """Return the return from each source. At a cut-off, the value counts for the steps left."""
    start = context.sources
    stop = context.stops(start).minimum(start + (horizon or len(context)))
    share_left = 1 - (stop - start) / horizon if horizon else torch.ones(len(start))
    to_end_of_run = discounted_returns(context.rewards, context.discounts)
    beyond_horizon = (share_left == 0) * to_end_of_run[stop]
    correction = torch.where(context.is_source[stop], -beyond_horizon, share_left * values[stop])
    return to_end_of_run[start] + context.discount(start, stop) * correction


def attended(log: Log, solution: Solution, parts: list[Tensor]) -> Tensor:
    """Return the `surprises` of an `Explanation`, from the `largest` of the `Errors`."""
    sample = log.sample
    largest = torch.cat(parts)
    largest = largest[largest[:, 0].abs().argsort(descending=True)[:SURPRISES_SHOWN]]
    errors, rows, rewards, units = largest[:, :4].unbind(dim=1)
    states = largest[:, 4:]
    surprises = torch.stack([errors, rows, row_print(states, rewards)], dim=1)

    is_of_others = sample.is_source & (sample.unit != units[:, None].long())
    weights = _attention(sample, solution, states) * is_of_others
    top_weights, tokens = weights.topk(min(_ATTENDED, len(sample)))
    prints = row_print(sample.states[tokens], sample.rewards[tokens])
    sources = torch.stack([top_weights, sample.row[tokens], prints], dim=2)
    return torch.cat([surprises[:, None], sources], dim=1)


def _attention(sample: Context, solution: Solution, states: Tensor) -> Tensor:
    """Return how far a unit of reward at each token moves each state's value, (states, tokens)."""
    design = solution.design
    adjoints = []
    for state in states.to(design.device).split(1):
        features = design.of_states(state).T @ state.new_ones(1, 1)
        at_last_stage = pad(features, ((solution.horizon or 1) - 1, 0))
        adjoints.append(solution.adjoint(at_last_stage).sum(dim=1))
    columns = torch.stack(adjoints, dim=1)

    on_device = sample.on(design.device)
    parts = []
    for _, rows in sample.chunks(design.chunk_rows):
        features, _ = design.of_transitions(on_device, rows, policies=())
        parts.append(features @ columns)
    ratios = Trace(design.trace, sample.discounts)(torch.cat(parts).cpu(), slice(0, len(sample)))
    return ratios.T.nan_to_num(0) * sample.sample_weights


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
    has_last_move = context.is_source & (context.discounts.roll(1) > 0)
    tokens = has_last_move.nonzero()[:, 0]
    if len(tokens) < FEW_GROUPS * BLOCKS:
        return 0.0
    surprises = context.lambda_errors(values, TRACE)
    if not surprises.isfinite().all():
        return 0.0
    weights = context.sample_weights[tokens]
    variance = float(weighted.variance((values + surprises)[tokens], weights))
    variance *= len(tokens) / (len(tokens) - 1)

    if errors is not None:
        surprises = discounted_returns(errors, TRACE * context.discounts)
    centred = surprises[tokens] - weighted.mean(surprises[tokens], weights)
    explain = _by_pair if encoded.ndim == 1 else _by_move
    fold = context.fold_of(tokens)
    explained = explain(encoded[tokens], encoded[tokens - 1], centred, weights, fold)
    gains = centred.square() - (centred - explained).square()
    varies = variance > 1e-12 * float(values.square().mean())
    if not (varies and is_clear_gain(weights * gains)):
        return 0.0
    return float(weighted.mean(gains, weights)) / variance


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

    def in_other_folds(terms: Tensor) -> Tensor:
        return torch.bincount(pair, terms)[pair] - torch.bincount(cell, terms)[cell]

    return in_other_folds(weights * errors) / (in_other_folds(weights) + FEW_GROUPS)


def _by_move(now: Tensor, before: Tensor, errors: Tensor, weights: Tensor, fold: Tensor) -> Tensor:
    """Explain the errors by a ridge regression on the last move, times the state."""
    moves = _principal_components(now - before, _MOVE_COMPONENTS).clamp(-SURE_ERRORS, SURE_ERRORS)
    places = _principal_components(now, _STATE_COMPONENTS).clamp(-SURE_ERRORS, SURE_ERRORS)
    features = (moves[:, :, None] * pad(places, (0, 1), value=1)[:, None]).flatten(1)
    counted = weights[:, None] * features
    system = counted.T @ features + LEAST_ERROR * len(now) * torch.eye(features.shape[1])
    right = counted.T @ errors

    explained = torch.zeros_like(errors)
    for held_out in fold.unique():
        inside = fold == held_out
        slopes = torch.linalg.solve(
            system - counted[inside].T @ features[inside],
            right - counted[inside].T @ errors[inside],
        )
        explained[inside] = features[inside] @ slopes
    return explained


def _principal_components(columns: Tensor, count: int) -> Tensor:
    scaled = ((columns - columns.mean(dim=0)) / columns.std(dim=0)).nan_to_num(0, 0, 0)
    variances, directions = torch.linalg.eigh(scaled.T @ scaled / len(scaled))
    whitened: Tensor = scaled @ directions[:, -count:] / (variances[-count:] + 1e-3).sqrt()
    return whitened
