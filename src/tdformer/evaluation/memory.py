"""Whether the step before says something of the future that the state does not."""

import torch
from torch import Tensor

from tdformer.evaluation.context import Context
from tdformer.td.scan import discounted_returns

_TRACE = 0.9
_MOVES, _PLACES = 12, 6  # principal components of the last move, and of the state
_BLOCKS, _STANDARD_ERRORS = 20, 4
_MOST_TOKENS = 50_000


def history_gain(context: Context, values: Tensor, tabular: bool) -> float:
    """The share of the variance of returns that the last move explains beyond held-out `values`.

    It is cross-validated, and 0 unless it is well beyond chance.
    """
    surprises = discounted_returns(context.td_errors(values), _TRACE * context.discounts)
    tokens = (context.is_source & (context.discounts.roll(1) > 0)).nonzero()[:, 0]
    tokens = tokens[:: len(tokens) // _MOST_TOKENS + 1].contiguous()
    if len(tokens) < 10 * _BLOCKS or not surprises.isfinite().all():
        return 0.0
    now, before, errors = context.states[tokens], context.states[tokens - 1], surprises[tokens]
    errors = errors - errors.mean()
    fold = torch.bucketize(tokens, torch.tensor(context.fold_edges[1:]), right=True)
    explained = (_by_pair if tabular else _by_move)(now, before, errors, fold)
    gains = errors.square() - (errors - explained).square()
    blocks = torch.stack([part.mean() for part in gains.tensor_split(_BLOCKS)])
    variance = float((values + surprises)[tokens].var())
    varies = variance > 1e-12 * float(values.square().mean())
    if not (varies and blocks.mean() > _STANDARD_ERRORS * blocks.std() / _BLOCKS**0.5):
        return 0.0
    return float(gains.mean()) / variance


def _by_pair(now: Tensor, before: Tensor, errors: Tensor, fold: Tensor) -> Tensor:
    pair = (now[:, 0] * (int(before.max()) + 1) + before[:, 0]).unique(return_inverse=True)[1]
    cell = pair * (int(fold.max()) + 1) + fold
    sums = torch.bincount(pair, errors)[pair] - torch.bincount(cell, errors)[cell]
    return sums / (torch.bincount(pair)[pair] - torch.bincount(cell)[cell] + 10)


def _by_move(now: Tensor, before: Tensor, errors: Tensor, fold: Tensor) -> Tensor:
    """Linear in the last move, with slopes that are linear in the state."""
    places = torch.nn.functional.pad(_components(now, _PLACES), (0, 1), value=1)
    features = (_components(now - before, _MOVES)[:, :, None] * places[:, None]).flatten(1)
    system = features.T @ features + 0.01 * len(now) * torch.eye(features.shape[1])
    right, explained = features.T @ errors, torch.zeros_like(errors)
    for inside in (fold == k for k in fold.unique()):
        own = features[inside]
        explained[inside] = own @ torch.linalg.solve(
            system - own.T @ own, right - own.T @ errors[inside]
        )
    return explained


def _components(columns: Tensor, count: int) -> Tensor:
    scaled = ((columns - columns.mean(dim=0)) / columns.std(dim=0)).nan_to_num(0, 0, 0)
    variances, directions = torch.linalg.eigh(scaled.T @ scaled / len(scaled))
    whitened: Tensor = scaled @ directions[:, -count:] / (variances[-count:] + 1e-3).sqrt()
    return whitened.clamp(-4, 4)
