"""The estimator's algebra, against plain loops."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tdformer
from tdformer.evaluation.fit.fit import Fit
from tdformer.logs.streaming.opening import read_whole
from tdformer.models import KernelTDTransformer
from tdformer.models.adaptive.heads import Heads
from tdformer.policies.targets import LoggingPolicy, as_target
from tdformer.settings.arguments import Settings
from tdformer.td import MaternKernel, Transitions
from tdformer.td.scan import accumulate
from tdformer.transitions.log import Request
from tdformer.transitions.scaling import Scaler, Warp
from tdformer.values.errors import THROUGH_FIT, Asked, Weighing, weigh
from tdformer.values.features.nystrom import Nystrom
from tdformer.values.features.pairs import PairKernel
from tdformer.values.sums import DenseSolution, dense_sums
from tests.helpers.processes import autoregression

GAMMA = 0.9


LOGGED = [LoggingPolicy()]


def set_up(episodes, steps, centres=20, **more):
    arrays = autoregression(episodes, steps) | more
    arrays["terminals"] = arrays["timeouts"] & (np.arange(episodes * steps) // steps % 2 == 0)
    log = tdformer.load(arrays)
    straight = Warp(torch.arange(0), torch.zeros(0, 2), torch.zeros(0))
    unscaled = Scaler(torch.arange(2), torch.full([2], -1), torch.zeros(2), torch.ones(2), straight)
    metric = torch.tensor([[1.0, 0.3], [0.0, 0.6]], dtype=torch.float64)
    return log, Nystrom(unscaled, Heads.single(metric, torch.tensor(log.observations[:centres])))


def surveyed(log, horizon=None):
    settings = Settings(gamma=GAMMA, horizon=horizon)
    return Fit.of(read_whole(log, 1), settings, Request(with_actions=log.actions is not None))


def summed(log, basis, horizon=None):
    fit = surveyed(log, horizon)
    return fit.passes.run("", partial(dense_sums, basis, LOGGED, fit.settings))


def solved(log, basis, decay, horizon=None):
    sums = summed(log, basis, horizon)
    return DenseSolution(basis, horizon, [True] * 5, sums, basis.penalty(), decay)


def kernel_scores(basis, states):
    return MaternKernel()(torch.as_tensor(states) @ basis.heads.metric, basis.keys)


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
    log, basis = set_up(episodes=6, steps=700)
    now, after = (
        with_constant(kernel_scores(basis, s)) for s in (log.observations, log.next_observations)
    )
    system, rewards, z = 0, 0, 0
    for i in range(len(log)):
        z = z + now[i]
        system = system + torch.outer(z, now[i] - GAMMA * (not log.terminated[i]) * after[i])
        rewards = rewards + z * log.rewards[i]
        z = z * GAMMA * trace * (not (log.terminated[i] or log.truncated[i]))
    total = summed(log, replace(basis, trace=trace)).total
    torch.testing.assert_close(total.gram[0], system, atol=1e-8, rtol=0)
    torch.testing.assert_close(total.rewards[0, :, 0], rewards, atol=1e-8, rtol=0)


@pytest.mark.parametrize("decay", [1e-2, 1e-1])
def test_iterating_the_td_update_reaches_the_direct_solution(decay):
    log, basis = set_up(episodes=20, steps=15)
    factor = torch.linalg.cholesky(kernel_scores(basis, basis.heads.centres))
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

    direct = solved(log, basis, decay * len(log)).values(torch.tensor(log.observations))
    torch.testing.assert_close(now @ weights, direct, atol=1e-4, rtol=0)


def test_a_deep_transformer_reaches_the_direct_solution_without_decay():
    log, basis = set_up(episodes=6, steps=2, centres=12)
    basis = replace(basis, heads=replace(basis.heads, metric=8 * basis.heads.metric))
    total = summed(log, basis).total
    weights = torch.linalg.solve(total.gram[0, :-1, :-1], total.rewards[0, :-1, 0])
    now, after = (
        torch.tensor(s) @ basis.heads.metric for s in (log.observations, log.next_observations)
    )
    model = KernelTDTransformer(2, 2000, kernel=MaternKernel(), step_size=0.5 * len(log))
    with torch.no_grad():
        values = model(Transitions(now, log.rewards, after, GAMMA * ~log.terminated), now)
    torch.testing.assert_close(values, kernel_scores(basis, log.observations) @ weights)


def test_the_gradient_matches_autograd():
    log, basis = set_up(episodes=10, steps=5)
    states = torch.tensor(log.next_observations[25:], requires_grad=True)
    weights = torch.linspace(-1, 1, 21, dtype=torch.float64)
    (with_constant(kernel_scores(basis, states)) @ weights).sum().backward()
    in_metric = basis.heads.gradients(basis.scaler(states.detach()), weights[:, None])[0]
    torch.testing.assert_close(in_metric @ basis.heads.metric.T / basis.scaler.spread, states.grad)


@pytest.mark.parametrize(("trace", "horizon"), [(0.0, None), (0.8, None), (0.0, 4)])
def test_influence_is_the_change_in_value_when_a_reward_changes(trace, horizon):
    # The fit without its fold has values of 0, so this transition's TD error is its reward.
    log, basis = set_up(episodes=6, steps=600, rewards=1.0 * (np.arange(3600) == 515))
    solution = solved(log, basis := replace(basis, trace=trace), 0.1, horizon)
    functional = solution.sums.functionals[0] / 6
    adjoints = torch.stack([solution.adjoint(each) for each in functional.unbind(1)], dim=1)
    value = float((functional[:, 0] * solution.weights).sum())
    asked = Asked(LOGGED[0], Weighing(solution.held_out_by_amount, adjoints))
    fit = surveyed(log, horizon)
    (answer,) = fit.passes.run("", partial(weigh, basis, [asked], fit.passes.layout))
    (errors,) = answer.errors
    own = errors.by_unit.units == fit.log.sample.unit[fit.log.sample.rewards.argmax()]
    assert abs(value) > 1e-5
    assert float(errors.by_unit.sums[own, THROUGH_FIT, 0].sum()) == pytest.approx(value, rel=1e-6)


def test_the_sums_of_several_policies_equal_a_loop_over_transitions():
    log, basis = set_up(episodes=6, steps=150, actions=np.arange(900) % 7 % 2)
    fit = surveyed(log)
    rules = [lambda s: 1 * (s[:, 0] > 0), lambda s: np.full((len(s), 2), 0.5)]
    own = {"centre_actions": torch.eye(2).double()[log.actions[:20]], "shared": 0.9}
    pairs = PairKernel(basis.scaler, basis.heads, actions=fit.log.actions, **own)
    targets = [as_target(rule, fit.log, fit.settings, is_table=False) for rule in rules]
    total = fit.passes.run("", partial(dense_sums, pairs, targets, fit.settings)).total

    def features(state, action):
        alike = torch.tensor(0.9 + 0.1 * (log.actions[:20] == action))
        return with_constant(kernel_scores(basis, state[None])[0] * alike)

    gram, first, second = 0, 0, 0
    for i, after in enumerate(log.next_observations):
        now, discount = features(log.observations[i], log.actions[i]), GAMMA * ~log.terminated[i]
        gram = gram + torch.outer(now, now)
        first = first + discount * torch.outer(now, features(after, after[0] > 0))
        second = second + discount * torch.outer(now, (features(after, 0) + features(after, 1)) / 2)
    torch.testing.assert_close(total.gram[0], gram)
    torch.testing.assert_close(torch.cat(total.lookaheads), torch.stack([first, second]))


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    rewards=st.lists(st.integers(-3, 3), min_size=4, max_size=4),
    gamma=st.sampled_from([0.0, 0.5, 0.9, 1.0]),
    horizon=st.sampled_from([None, 1, 2, 6]),
)
def test_bounds_are_the_extremes_over_all_episode_lengths(rewards, gamma, horizon):
    steps = horizon or 400
    possible = []
    for ongoing in rewards[::2]:
        earned = np.append(0, np.cumsum(ongoing * gamma ** np.arange(steps)))
        possible += [
            earned[-1],
            *(earned[t] + gamma**t * f for t in range(steps) for f in rewards[1::2]),
        ]
    expected = [np.inf * x if abs(x) > 200 else x for x in (min(possible), max(possible))]
    in_order = rewards[::2] + rewards[1::2]
    log = {"state": range(4), "reward": in_order, "terminated": np.arange(4) > 1}
    totals = surveyed(tdformer.load(log)).log.totals
    assert list(totals.value_bounds(gamma, horizon)) == pytest.approx(expected)
