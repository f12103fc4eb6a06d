"""The condition under which softmax TD is sure to converge."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tdformer.support.checks import real, require
from tdformer.support.messages import InputError
from tdformer.td.algorithms import DOT_PRODUCT
from tdformer.td.kernels import Kernel
from tdformer.td.transitions import as_floats

_SCORES_AT_ONCE = 2**22


class Diagonality(NamedTuple):
    """The outcome of `diagonality`, with one entry for each task.

    Attributes:
        margin: C = min_s M(s, s) − (1 + γ)/2. The condition holds if it is positive.
        depth: the layers after which (1 − C)^L is at most `error`. Infinite unless C > 0.
        self_attention: M(s, s) for each distinct state, (..., m).
    """

    margin: Tensor
    depth: Tensor
    self_attention: Tensor


def diagonality(
    states: Any,
    gamma: float,
    *,
    distribution: Any = None,
    score: Kernel = DOT_PRODUCT,
    error: float = 0.01,
) -> Diagonality:
    """How far every state attends to itself, under M(s, u) ∝ μ(u) exp score(u, s).

    The condition is sufficient, not necessary: softmax TD may converge without it.

    Args:
        states: a log's states with their repeats, (n, d); or an MRP's features, (..., m, d).
        gamma: the discount.
        distribution: the MRP's stationary μ, (..., m). For a log it is counted.
        score: as for `softmax_td`.
        error: the share of the starting error ‖v_π‖∞ that may be left, beside sampling error.
    """
    require("gamma", gamma, 0 <= real(gamma) <= 1, "a discount from 0 to 1")
    require("error", error, 0 < real(error) < 1, "a share between 0 and 1, such as 0.01")
    points = as_floats(states)
    mass = None if distribution is None else as_floats(distribution, like=points)
    fits = points.ndim == 2 if mass is None else mass.shape == points.shape[:-1] != ()
    if not (fits and points.numel() and points.isfinite().all()):
        raise InputError(
            f"States of shape {tuple(points.shape)} cannot be used. Give a log's finite states, "
            "(n, d), or an MRP's features (..., m, d) with a distribution (..., m)."
        )
    if mass is None:
        points, visits = points.unique(dim=0, return_counts=True)
        mass = visits.to(points)

    rows, own = max(1, _SCORES_AT_ONCE // mass.numel()), []
    for block, chunk in enumerate(points.split(rows, dim=-2)):
        attention = (score(points, chunk).mT + mass.log()[..., None, :]).softmax(dim=-1)
        own.append(attention.diagonal(block * rows, -2, -1).clone())
    self_attention = torch.cat(own, dim=-1)
    margin = self_attention.amin(dim=-1) - (1 + gamma) / 2
    depth = torch.where(margin > 0, (math.log(error) / torch.log1p(-margin)).ceil(), math.inf)
    return Diagonality(margin, depth, self_attention)
