"""The estimator's algebra, against plain loops."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tdformer
from tdformer.evaluation.anchors import episode_starts
from tdformer.evaluation.bounds import value_bounds
from tdformer.evaluation.census import Census
from tdformer.evaluation.context import lay_out
from tdformer.evaluation.cross_fit import CrossFit
from tdformer.evaluation.fixed_point import solve_values
from tdformer.evaluation.kernel_basis import KernelBasis
from tdformer.evaluation.kernel_space import KernelSpace
from tdformer.evaluation.moments import fold_moments
from tdformer.evaluation.settings import Settings
from tdformer.models import KernelTDTransformer
from tdformer.td import MaternKernel, Transitions
from tdformer.td.scan import accumulate
from tests.processes import autoregression

GAMMA = 0.9


def set_up(episodes, steps, centres=20):
    arrays = autoregression(episodes, steps)
    arrays["terminals"] = arrays["timeouts"] & (np.arange(episodes * steps) // steps % 2 == 0)
    log = tdformer.load(arrays)
    context, layout = lay_out(log, GAMMA, np.random.default_rng(0))
    metric = torch.tensor([[1.0, 0.3], [0.0, 0.6]], dtype=torch.float64)
    return log, context, layout, KernelBasis(metric, torch.tensor(log.observations[:centres]))


def kernel_scores(basis, states):
    return MaternKernel()(torch.as_tensor(states) @ basis.metric, basis.centres @ basis.metric)


def with_constant(features):
    return torch.nn.functional.pad(features, (0, 1), value=1.0)


@pytest.mark.parametrize("n", [1, 15, 16, 17, 700])
def test_the_scan_equals_its_recurrence(n):
    rng = np.random.default_rng(n)
    terms, decays = rng.normal(size=(n, 3)), rng.random(n) * (rng.random(n) > 0.02)
    expected = terms.copy()
    for j in range(1, n):
        expected[j] += decays[j] * expected[j - 1]
    assert accumulate(torch.tensor(terms), torch.tensor(decays)).numpy() == pytest.approx(expected)


@pytest.mark.parametrize("trace", [0.0, 0.8])
def test_chunked_sums_equal_a_loop_over_transitions(trace):
    log, context, _, basis = set_up(episodes=6, steps=700)
    now, after = (
        with_constant(kernel_scores(basis, s)) for s in (log.observations, log.next_observations)
    )
    system, rewards, z = 0, 0, 0
    for i in range(len(log)):
        z = z + now[i]
        system = system + torch.outer(z, now[i] - GAMMA * (not log.terminated[i]) * after[i])
        rewards = rewards + z * log.rewards[i]
        z = z * GAMMA * trace * (not (log.terminated[i] or log.truncated[i]))
    moments = fold_moments(context, basis, trace, horizon=False)
    torch.testing.assert_close(moments.system[-1], system, atol=1e-8, rtol=0)
    torch.testing.assert_close(moments.rewards[-1, :, 0], rewards, atol=1e-8, rtol=0)


@pytest.mark.parametrize("decay", [1e-2, 1e-1])
def test_iterating_the_td_update_reaches_the_direct_solution(decay):
    log, context, _, basis = set_up(episodes=20, steps=15)
    factor = torch.linalg.cholesky(kernel_scores(basis, basis.centres))
    now, after = (
        with_constant(kernel_scores(basis, states) @ factor.inverse().T)
        for states in (log.observations, log.next_observations)
    )
    rewards, discounts = torch.tensor(log.rewards), torch.tensor(GAMMA * ~log.terminated)
    weights = torch.zeros(21, dtype=torch.float64)
    decays = torch.tensor([decay] * 20 + [0.0], dtype=torch.float64)
    for _ in range(4000):
        errors = rewards + discounts * (after @ weights) - now @ weights
        weights += now.T @ errors / len(log) - decays * weights

    space = KernelSpace(basis, 0.0, decay * len(log), fold_moments(context, basis, 0.0, False))
    direct = space.read(torch.tensor(log.observations), solve_values(space.equations(), None))
    torch.testing.assert_close(now @ weights, direct[:, 0], atol=1e-4, rtol=0)


def test_a_deep_transformer_reaches_the_direct_solution_without_decay():
    log, context, _, basis = set_up(episodes=6, steps=2, centres=12)
    basis = replace(basis, metric=8 * basis.metric)
    moments = fold_moments(context, basis, 0.0, horizon=False)
    weights = torch.linalg.solve(moments.system[-1, :-1, :-1], moments.rewards[-1, :-1, 0])
    now, after = (torch.tensor(s) @ basis.metric for s in (log.observations, log.next_observations))
    model = KernelTDTransformer(2, 2000, kernel=MaternKernel(), step_size=0.5 * len(log))
    with torch.no_grad():
        values = model(Transitions(now, log.rewards, after, GAMMA * ~log.terminated), now)
    torch.testing.assert_close(values, kernel_scores(basis, log.observations) @ weights)


def test_the_gradient_matches_autograd():
    log, *_, basis = set_up(episodes=10, steps=5)
    states = torch.tensor(log.next_observations[25:], requires_grad=True)
    weights = torch.linspace(-1, 1, 21, dtype=torch.float64)
    (with_constant(kernel_scores(basis, states)) @ weights).sum().backward()
    torch.testing.assert_close(basis.gradients(states.detach(), weights), states.grad)


@pytest.mark.parametrize(("trace", "horizon"), [(0.0, None), (0.8, None), (0.0, 4)])
def test_influence_is_the_change_in_value_when_a_reward_changes(trace, horizon):
    log, context, layout, basis = set_up(episodes=6, steps=600)
    starts = episode_starts(log, context, layout, horizon)

    def fit(rewards):
        changed = replace(context, rewards=rewards)
        moments = fold_moments(changed, basis, trace, horizon is not None)
        return CrossFit(changed, KernelSpace(basis, trace, 0.1, moments), horizon)

    # With zero values, a transition's TD error is its reward.
    rewards = torch.zeros_like(context.rewards)
    rewards[515] = 1.0
    (estimate,) = fit(rewards).estimates([starts])
    assert abs(estimate.plain) > 1e-5
    assert float(estimate.per_token[515]) == pytest.approx(estimate.plain, rel=1e-6)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    rewards=st.lists(st.integers(-3, 3), min_size=4, max_size=4),
    gamma=st.sampled_from([0.0, 0.5, 0.9, 1.0]),
    horizon=st.sampled_from([None, 1, 2, 6]),
)
def test_bounds_are_the_extremes_over_all_episode_lengths(rewards, gamma, horizon):
    log = tdformer.load({"state": range(4), "reward": rewards, "terminated": [0, 1, 0, 1]})
    steps = horizon or 400
    possible = []
    for ongoing in rewards[::2]:
        earned = np.append(0, np.cumsum(ongoing * gamma ** np.arange(steps)))
        possible += [
            earned[-1],
            *(earned[t] + gamma**t * f for t in range(steps) for f in rewards[1::2]),
        ]
    expected = [np.inf * x if abs(x) > 200 else x for x in (min(possible), max(possible))]
    census = Census.of(log, Settings(gamma=gamma, confidence=0.95, seed=0))
    assert list(value_bounds(census, gamma, horizon)) == pytest.approx(expected)
