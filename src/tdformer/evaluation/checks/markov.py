"""Whether the step before says something of the future that the state does not."""

import torch
from torch import Tensor

from tdformer.evaluation.core.batch import Context
from tdformer.evaluation.core.lstd import Design
from tdformer.evaluation.core.tuning import Tuning


def history_gain(context: Context, design: Design, values: Tensor, tuning: Tuning) -> float:
    """The share of the variance of returns that the last move explains beyond held-out `values`.

    It is cross-validated, and 0 unless it is well beyond chance.
    """
    surprises = context.lambda_errors(values, tuning.history_trace)
    tokens = (context.is_source & (context.discounts.roll(1) > 0)).nonzero()[:, 0]
    if len(tokens) < tuning.history_block * tuning.blocks or not surprises.isfinite().all():
        return 0.0
    states, errors = design.encode(context.states), surprises[tokens] - surprises[tokens].mean()
    explain = _by_pair if design.is_table else _by_move
    explained = explain(states[tokens], states[tokens - 1], errors, context.fold_of(tokens), tuning)
    gains = errors.square() - (errors - explained).square()
    variance = float((values + surprises)[tokens].var())
    varies = variance > 1e-12 * float(values.square().mean())
    sure = is_clear_gain(gains, tuning.history_errors, tuning)
    return float(gains.mean()) / variance if varies and sure else 0.0


def is_clear_gain(gains: Tensor, standard_errors: float, tuning: Tuning) -> bool:
    """For gains of consecutive tokens, which are not independent: the method of batch means."""
    blocks = torch.stack([part.sum() for part in gains.tensor_split(tuning.blocks)])
    blocks = blocks / blocks.abs().max()
    return bool(blocks.mean() > standard_errors * blocks.std() / tuning.blocks**0.5)


def _by_pair(now: Tensor, before: Tensor, errors: Tensor, fold: Tensor, tuning: Tuning) -> Tensor:
    """The mean error of the same two states in the other folds."""
    pair = (now * (int(before.max()) + 1) + before).unique(return_inverse=True)[1]
    cell = pair * (int(fold.max()) + 1) + fold
    sums = torch.bincount(pair, errors)[pair] - torch.bincount(cell, errors)[cell]
    return sums / (torch.bincount(pair)[pair] - torch.bincount(cell)[cell] + tuning.history_prior)


def _by_move(now: Tensor, before: Tensor, errors: Tensor, fold: Tensor, tuning: Tuning) -> Tensor:
    """Ridge regression on the last move, with slopes that are linear in the state."""
    moves, places = (
        _principal_components(x, count).clamp(-tuning.history_clip, tuning.history_clip)
        for x, count in zip((now - before, now), tuning.history_components, strict=True)
    )
    places = torch.nn.functional.pad(places, (0, 1), value=1)
    features = (moves[:, :, None] * places[:, None]).flatten(1)
    system = features.T @ features + tuning.history_ridge * len(now) * torch.eye(features.shape[1])
    right, explained = features.T @ errors, torch.zeros_like(errors)
    for inside in (fold == k for k in fold.unique()):
        own = features[inside]
        explained[inside] = own @ torch.linalg.solve(
            system - own.T @ own, right - own.T @ errors[inside]
        )
    return explained


def _principal_components(columns: Tensor, count: int) -> Tensor:
    scaled = ((columns - columns.mean(dim=0)) / columns.std(dim=0)).nan_to_num(0, 0, 0)
    variances, directions = torch.linalg.eigh(scaled.T @ scaled / len(scaled))
    whitened: Tensor = scaled @ directions[:, -count:] / (variances[-count:] + 1e-3).sqrt()
    return whitened
