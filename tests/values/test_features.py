"""The quick ways to read features, against plain formulas."""

import numpy as np
import pytest
import torch

from tdformer.models.adaptive import heads
from tdformer.td.context import Context
from tdformer.td.scan import accumulate, accumulate_backward
from tdformer.transitions.actions import Decisions, DiscreteActions
from tdformer.transitions.scaling import Scaler
from tdformer.values.features.pairs import PairKernel
from tdformer.values.lstd import Trace


def drawn(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng([seed, *shape]).normal(size=shape))


@pytest.mark.parametrize("is_intel", [False, True])
@pytest.mark.parametrize(("precision", "error"), [(torch.float64, 1e-11), (torch.float32, 1e-5)])
def test_scores_are_the_matern_kernel_on_any_processor(monkeypatch, is_intel, precision, error):
    monkeypatch.setattr(heads, "_has_quick_sqrt_and_exp", lambda: is_intel)
    metric, centres = drawn(3, 2), drawn(40, 3)
    states = torch.cat([drawn(4000, 3), centres, 1e9 * drawn(2, 3)])
    distances = ((states[:, None] - centres) @ metric).norm(dim=2)
    scores = heads.Heads.single(metric, centres).scores(states, precision).double()
    expected = (1 + distances) * (-distances).exp()
    torch.testing.assert_close(scores[:, :-1], expected, atol=error, rtol=0)
    assert scores[:, -1].numpy() == pytest.approx(1)


@pytest.mark.parametrize("columns", [1, 4, 9])
def test_pairs_are_read_alike_for_few_columns_and_for_many(columns):
    states, weights = drawn(50, 2), drawn(11, columns)
    actions = torch.arange(50) % 3
    kernel = PairKernel(
        Scaler.standardising(states),
        heads.Heads.single(drawn(2, 2), states[:10]),
        actions=DiscreteActions((0, 1, 2)),
        centre_actions=torch.eye(3).double()[actions[:10]],
        shared=0.9,
    )
    ones = torch.ones(50).double()
    context = Context(states, actions, ones, ones, is_source=ones > 0, fold_edges=(0, 50))
    policy = Decisions(means=drawn(50, 3).softmax(dim=1), draws=None, index=torch.arange(50))

    scores = kernel.of_states(states)[:, :-1]
    alike = [0.9 + 0.1 * (actions[:10] == action).double() for action in range(3)]
    by_action = torch.stack([(scores * each) @ weights[:-1] + weights[-1] for each in alike], dim=1)
    q, v = kernel.read_transitions(context, weights, policy)
    torch.testing.assert_close(q, by_action[torch.arange(50), actions])
    torch.testing.assert_close(v, (policy.means[:, :, None] * by_action).sum(dim=1))


@pytest.mark.parametrize("columns", [2, 40])
def test_a_trace_goes_on_across_chunks_and_leaves_its_terms_alone(columns):
    terms, discounts = drawn(100, columns), 0.9 * (torch.arange(100) % 45 != 44).double()
    trace = Trace(0.8, discounts)
    parts = [trace(terms[rows], rows) for rows in (slice(0, 30), slice(30, 33), slice(33, 100))]
    torch.testing.assert_close(torch.cat(parts), accumulate(terms, 0.8 * discounts.roll(1)))
    assert torch.equal(terms, drawn(100, columns))


def test_the_backward_scan_equals_its_recurrence():
    terms, decays = drawn(70, 3), drawn(70).sigmoid()
    expected = terms.clone()
    for row in reversed(range(69)):
        expected[row] += decays[row] * expected[row + 1]
    torch.testing.assert_close(accumulate_backward(terms, decays), expected)
