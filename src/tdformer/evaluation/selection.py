"""Choose the kernel's metric and bandwidth, the trace and the decay from the context."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tdformer.evaluation.contest import Candidate, Contest, Setting
from tdformer.evaluation.context import Context
from tdformer.evaluation.fixed_point import solve_values
from tdformer.evaluation.kernel_basis import KernelBasis
from tdformer.evaluation.kernel_space import KernelSpace
from tdformer.evaluation.moments import fold_moments

_SEARCH_TOKENS = 15_000
_SEARCH_CENTRES, _ROUGH_CENTRES = 300, 200
_FINAL_CENTRES = 1200
_PROBED_STATES = 2000

_DECAYS = (1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0, 100.0, 1e4)
_BANDWIDTH, _OTHER_BANDWIDTHS = 0.6, (0.2, 2.0)
_TRACE, _OTHER_TRACES = 0.85, (0.4, 0.97)
_COLUMN_ROUNDS = 3
_MOST_STRETCHES = 3
_STRETCH_POWER = 0.25
_FINAL_DECAY_FACTORS = (0.3, 1, 3)
# Held-out returns are noisy, so a setting is left only for a gain of this many standard errors.
_COLUMN_GAIN, _CLEAR_GAIN, _STRETCH_GAIN = 1.0, 2.0, 4.0


def choose_space(
    context: Context, horizon: int | None, rng: np.random.Generator, pool: Tensor | None = None
) -> KernelSpace:
    """The final centres are drawn from the `pool`, or else from the context.

    A horizon's is chosen on the discounted problem of similar reach.
    """
    if horizon is None:
        return _search(context, rng, pool, use_traces=True)
    space = _search(context.looking_ahead(horizon), rng, pool, use_traces=False)
    space = replace(space, moments=fold_moments(context, space.basis, 0.0, horizon=True))
    return steadied(context, space, horizon)


def steadied(context: Context, space: KernelSpace, horizon: int) -> KernelSpace:
    while space.decay < _DECAYS[-1] and _backups_grow(context, space, horizon):
        space = replace(space, decay=10 * space.decay)
    return space


def _search(
    context: Context, rng: np.random.Generator, pool: Tensor | None, *, use_traces: bool
) -> KernelSpace:
    """Search with few centres on a sample, then fit the winner with many on everything."""
    contest = Contest(context.sample(_SEARCH_TOKENS, rng), _SEARCH_CENTRES, rng)
    identity = torch.eye(context.states.shape[1], dtype=torch.float64)
    leader = contest.fit(Setting(identity, _BANDWIDTH, _TRACE if use_traces else 0.0), _DECAYS)
    leader = _weigh_columns(contest, leader)
    for setting in [replace(leader.setting, bandwidth=other) for other in _OTHER_BANDWIDTHS]:
        leader = contest.duel(leader, contest.fit(setting, _DECAYS), _CLEAR_GAIN)
    for trace in _OTHER_TRACES if use_traces else ():
        challenger = contest.fit(replace(leader.setting, trace=trace), _DECAYS)
        leader = contest.duel(leader, challenger, _CLEAR_GAIN)
    setting = _stretch(contest, leader)
    decays = [leader.space.decay * factor for factor in _FINAL_DECAY_FACTORS]
    return Contest(context, _FINAL_CENTRES, rng, pool).fit(setting, decays).space


class RoughFit(NamedTuple):
    """`held_out` has the value of each of the `sample`'s tokens, from the fit without its fold."""

    basis: KernelBasis
    weights: Tensor
    sample: Context
    held_out: Tensor


def rough_fit(context: Context, rng: np.random.Generator) -> RoughFit:
    """The logging policy's values and metric, from the first part of the search."""
    sample = context.sample(_SEARCH_TOKENS, rng)
    contest = Contest(sample, _ROUGH_CENTRES, rng)
    identity = torch.eye(context.states.shape[1], dtype=torch.float64)
    leader = _weigh_columns(contest, contest.fit(Setting(identity, _BANDWIDTH, _TRACE), _DECAYS))
    return RoughFit(leader.space.basis, leader.weights, sample, leader.held_out)


def _backups_grow(context: Context, space: KernelSpace, horizon: int) -> bool:
    """V_h − V_{h−1} is an average of V_{h−1} − V_{h−2}, so in truth its range never grows."""
    weights = solve_values(space.equations(), horizon)
    increments = weights.diff(dim=1, prepend=0 * weights[:, :1])[:, [0, horizon // 2, -1]]
    rewards = space.read(context.states[:: len(context) // _PROBED_STATES + 1], increments)
    if (context.is_source & (context.discounts == 0)).any():
        rewards = torch.nn.functional.pad(rewards, (0, 0, 0, 1))  # nothing follows a termination
    first, middle, last = (rewards.amax(dim=0) - rewards.amin(dim=0)).tolist()
    return not last <= 1.5 * middle + 1e-3 * first + 1e-9 * float(rewards[:, 0].abs().max())


def _weigh_columns(contest: Contest, leader: Candidate) -> Candidate:
    """Scale each column by how much the value changes along it, which silences irrelevant ones."""
    latest = leader
    for _ in range(_COLUMN_ROUNDS):
        strengths = _gradients(contest, latest).square().sum(dim=0)
        metric = torch.diag(_relative(strengths).sqrt())
        latest = contest.fit(replace(latest.setting, metric=metric), _DECAYS)
        leader = contest.duel(leader, latest, _COLUMN_GAIN)
    return leader


def _stretch(contest: Contest, leader: Candidate) -> Setting:
    """Gently stretch the directions along which the value changes: a power of Σ ∇v ∇vᵀ.

    A full matrix can memorise the folds that are held out, which flatters it in a duel. So the
    first stretch is not put to one, and further ones need an overwhelming gain.
    """

    def stretched(fit: Candidate) -> Setting:
        gradients = torch.linalg.solve(fit.setting.metric, _gradients(contest, fit).T)
        strengths, directions = torch.linalg.eigh(gradients @ gradients.T)
        stretch = directions * _relative(strengths) ** _STRETCH_POWER @ directions.T
        return replace(fit.setting, metric=fit.setting.metric @ stretch)

    setting = stretched(leader)
    for _ in range(_MOST_STRETCHES - 1):
        challenger = contest.fit(setting, _DECAYS)
        if contest.duel(leader, challenger, _STRETCH_GAIN) is leader:
            break
        leader, setting = challenger, stretched(challenger)
    return setting


def _gradients(contest: Contest, fit: Candidate) -> Tensor:
    gradients = fit.space.basis.gradients(contest.pool[:_PROBED_STATES], fit.weights)
    return (gradients / gradients.abs().max()).nan_to_num(0, 0, 0)


def _relative(strengths: Tensor) -> Tensor:
    """As shares of the largest, with a floor so that no direction is lost for good."""
    return (strengths / strengths.max()).nan_to_num(1) + 1e-4
