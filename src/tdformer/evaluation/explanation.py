"""Where the logging policy's fit is surprised, and what its values rest on."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tdformer.evaluation.anchors import given_starts
from tdformer.evaluation.context import Layout
from tdformer.evaluation.cross_fit import CrossFit
from tdformer.evaluation.goodness import realised_returns
from tdformer.td.scan import accumulate

_SURPRISES, _ATTENDED = 5, 3


@dataclass(frozen=True)
class Surprise:
    """A row of the log with its held-out TD error, and other episodes' rows that weigh most."""

    row: int
    error: float
    attended: list[tuple[int, float]]


@dataclass(frozen=True)
class Explanation:
    """Returns, beside their predictions by fits that had not seen their episodes."""

    predicted: Tensor
    realised: Tensor
    surprises: list[Surprise]


def explain(fit: CrossFit, layout: Layout, gamma: float) -> Explanation:
    context = fit.context
    row = torch.zeros(len(context), dtype=torch.int64).index_copy_(
        0, layout.token, torch.arange(len(layout.token))
    )
    token, later = torch.arange(len(context)), fit.held_out
    if fit.horizon:
        later = fit.held_out_values(token, torch.full_like(token, max(fit.horizon - 2, 0))) * (
            fit.horizon > 1
        )
    errors = (context.rewards + context.discounts * later.roll(-1) - fit.held_out).nan_to_num(0)
    sources, surprises = token[context.is_source], []
    for j in sources[errors[sources].abs().topk(min(_SURPRISES, len(sources))).indices].tolist():
        weights = _influence(fit, j).where(layout.unit != layout.unit[j], 0)
        top = sources[weights[sources].topk(min(_ATTENDED, len(sources))).indices]
        attended = [(int(row[i]), float(weights[i])) for i in top if weights[i] > 0]
        surprises.append(Surprise(int(row[j]), float(errors[j]), attended))
    return Explanation(fit.held_out[sources], realised_returns(fit, gamma), surprises)


def _influence(fit: CrossFit, token: int) -> Tensor:
    """How far that token's value moves for one more unit of reward at each token."""
    context = fit.context
    adjoint = fit.adjoint(given_starts(context.states[token, None], fit.horizon))
    ratios = (
        fit.space.read(context.states, adjoint.sum(dim=1, keepdim=True))
        * context.is_source[:, None]
    )
    return accumulate(ratios, fit.space.trace * context.discounts.roll(1))[:, 0]
