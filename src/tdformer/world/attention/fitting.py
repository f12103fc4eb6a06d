"""Fit the dynamics to a sample of steps, in closed form."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from tdformer.world.attention.basis import ActionBasis
from tdformer.world.attention.dynamics import Dynamics, finite_or_zero
from tdformer.world.attention.endings import Endings
from tdformer.world.attention.kernels import head_over, metric_along, slopes, some_rows
from tdformer.world.attention.regression import Regression

_KEYS = 300
_BANDWIDTH = 1.0
_ROUNDING = 1e-14  # of a column's size in float64; one that varies by less is constant
_METRIC_ROWS = 500
_OUTLIER = 1.5  # times the upper quartile of errors; a step beyond that weighs less
_FILLING_ROUNDS = 3
_MARGIN = 0.1  # how far imagined states may leave a column's range, as a share of it
_PILE = 3  # times as many states at an extreme as at the next value make it a wall


@dataclass(frozen=True, eq=False, kw_only=True)
class Sample:
    """A sample is N steps in any order.

    Attributes:
        states, next_states: (N, d). The next state of a termination is NaN if it is not known.
        actions: (N, k), as `ActionBasis` takes them.
        rewards, terminated: (N,).
    """

    states: Tensor
    actions: Tensor
    rewards: Tensor
    next_states: Tensor
    terminated: Tensor


@dataclass(frozen=True, eq=False, kw_only=True)
class Fitted:
    """Fitted dynamics come with the steps that they were fitted to.

    Attributes:
        steps: standardised. A next state that was not known is the expected one.
        expected_states, expected_rewards: the mean outcome of each step, (N, d) and (N,).
        regression: fits any other target on those steps.
    """

    dynamics: Dynamics
    basis: ActionBasis
    steps: Sample
    expected_states: Tensor
    expected_rewards: Tensor
    regression: Regression


def fit_dynamics(
    sample: Sample, basis: ActionBasis, earlier: Dynamics | None, rng: np.random.Generator
) -> Fitted:
    """The sample is in the task's units.

    Any `earlier` dynamics lend their slopes to the metric, and show which steps are outliers.
    """
    is_known = ~sample.next_states.isnan().any(dim=1, keepdim=True)
    sample = replace(sample, next_states=sample.next_states.where(is_known, sample.states))
    mean, spread = _scaling(torch.cat([sample.states, sample.next_states]))
    states = ((sample.states - mean) / spread).float()
    next_states = ((sample.next_states - mean) / spread).float()
    action_basis = basis(sample.actions)

    if earlier:
        metric = _metric(earlier, some_rows(sample.states, _METRIC_ROWS, rng), spread)
        row_weights = _discounting_outliers(earlier, sample, action_basis)
    else:
        metric = torch.eye(len(mean), dtype=torch.float64)
        row_weights = torch.ones(len(states), dtype=torch.float64)
    if not _are_most(~is_known):
        row_weights *= is_known[:, 0]

    heads = head_over(states, metric, keys=_KEYS, bandwidth=_BANDWIDTH, rng=rng)
    regression = Regression(heads, states, action_basis, row_weights)
    move_weights, moves = regression.solve((next_states - states).double())
    reward_weights, expected_rewards, payoffs = _fit_rewards(regression, sample)

    low, high = _range(torch.cat([states, next_states]))
    expected_states = (states + moves.float()).clamp(low, high)
    next_states = next_states.where(is_known, expected_states)
    dynamics = Dynamics(
        mean=mean,
        spread=spread,
        heads=heads,
        weights=torch.cat([move_weights, reward_weights[..., None]], dim=2).float(),
        low=low,
        high=high,
        endings=Endings.fit(next_states, sample.terminated, payoffs.float(), rng),
    )
    steps = replace(sample, states=states, next_states=next_states, rewards=sample.rewards.float())
    return Fitted(
        dynamics=dynamics,
        basis=basis,
        steps=steps,
        expected_states=expected_states,
        expected_rewards=expected_rewards.float(),
        regression=regression,
    )


def _are_most(flags: Tensor) -> bool:
    return 2 * int(flags.sum()) > len(flags)


def _scaling(points: Tensor) -> tuple[Tensor, Tensor]:
    """Return each column's mean and spread. That of a constant column is infinite."""
    spread, mean = torch.std_mean(points, dim=0, correction=0)
    return mean, spread.where(spread > _ROUNDING * mean.abs(), torch.inf)


def _fit_rewards(regression: Regression, sample: Sample) -> tuple[Tensor, Tensor, Tensor]:
    """Return the weights, each step's expected reward, and what its termination paid on top.

    A last reward is often of another kind, so it is filled in from those of the other steps.
    """
    rewards = sample.rewards
    is_usual = ~sample.terminated | _are_most(sample.terminated)
    expected = rewards[is_usual].mean().expand(len(rewards))
    for _ in range(_FILLING_ROUNDS):
        weights, expected = regression.solve_one(rewards.where(is_usual, expected))
    payoffs = (rewards - expected) * ~is_usual
    return weights, expected, payoffs


def _metric(earlier: Dynamics, points: Tensor, spread: Tensor) -> Tensor:
    """A column counts as much as the outputs bend along it. The linear part takes the rest."""
    states = earlier.standardised(points)
    _, functions, outputs = earlier.weights.shape
    kernel_weights = earlier.weights[: earlier.heads.size].flatten(1)
    slope_variances = slopes(earlier.heads, states, kernel_weights).var(dim=1, correction=0)
    bends = slope_variances.view(functions, outputs, -1).sum(dim=0)  # (outputs, d)
    bends *= finite_or_zero(spread / earlier.spread).square()  # in the new units

    effects = earlier.predict(states).effects.double()
    output_variances = effects.var(dim=0, correction=0).sum(dim=0)
    totals = bends.sum(dim=1) + output_variances + 1e-20
    shares = (bends / totals[:, None]).sum(dim=0)
    shares = shares.where(earlier.spread.isfinite(), shares.mean())  # it may have begun to vary
    return metric_along(shares.diag())


def _discounting_outliers(earlier: Dynamics, sample: Sample, action_basis: Tensor) -> Tensor:
    """Return each step's weight, (N,).

    Impacts are too sudden for a smooth fit, and would spoil it elsewhere. They weigh less.
    """
    states = earlier.standardised(sample.states)
    moves = earlier.standardised(sample.next_states) - states
    expected_moves = earlier.predict(states).under(action_basis)[:, :-1]
    errors: Tensor = finite_or_zero((moves - expected_moves) / moves.std(dim=0)).norm(dim=1)
    largest_usual = _OUTLIER * errors.quantile(0.75) + 1e-6
    return (largest_usual / errors).clamp(max=1).double()


def _range(states: Tensor) -> tuple[Tensor, Tensor]:
    """Return where imagined states may go: up to a wall, and a little beyond any other extreme."""
    low, high = states.aminmax(dim=0)
    margin = _MARGIN * (high - low)
    return low - margin * ~_is_wall(states, low), high + margin * ~_is_wall(states, high)


def _is_wall(states: Tensor, extreme: Tensor) -> Tensor:
    """Tell for each column whether states pile up at that extreme, (d,)."""
    gaps = (states - extreme).abs()
    is_at_extreme = gaps == 0
    is_at_next_value = gaps == gaps.masked_fill(is_at_extreme, torch.inf).amin(dim=0)
    return is_at_extreme.sum(dim=0) > _PILE * is_at_next_value.sum(dim=0)
