import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tdformer import InputError
from tdformer.models import KernelTDTransformer
from tdformer.td import (
    ExponentialKernel,
    GaussianKernel,
    LaplaceKernel,
    LinearKernel,
    MaternKernel,
    kernel_td,
)

KERNELS = [
    LinearKernel(),
    ExponentialKernel(3.0),
    GaussianKernel(0.7),
    LaplaceKernel(1.3),
    MaternKernel(0.9),
]


def problem(seed, n=12, d=3, queries=5, gamma=0.9, batch=()):
    generator = torch.Generator().manual_seed(seed)

    def uniform(*shape):
        return 2 * torch.rand(*batch, *shape, generator=generator, dtype=torch.float64) - 1

    discounts = gamma * (uniform(n) > -0.6).double()
    return uniform(n, d), uniform(n), uniform(n, d), discounts, uniform(queries, d)


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        (LinearKernel(), 16),
        (ExponentialKernel(4), math.exp(4)),
        (GaussianKernel(2), math.exp(-25 / 8)),
        (LaplaceKernel(2), math.exp(-5 / 2)),
        (MaternKernel(2), 3.5 * math.exp(-5 / 2)),
    ],
)
def test_kernels_match_their_formulas(kernel, expected):
    score = kernel(torch.tensor([[1.0, 2.0]]), torch.tensor([[4.0, 6.0]]))
    assert score.item() == pytest.approx(expected)


def test_the_loop_matches_arithmetic_done_one_number_at_a_time():
    states, rewards, successors, discounts, queries = (x.tolist() for x in problem(0, n=4))

    def value(point, layer):
        if layer == 0:
            return 0.0
        update = sum(
            (r + g * value(u, layer - 1) - value(s, layer - 1)) * math.exp(-math.dist(s, point))
            for s, r, u, g in zip(states, rewards, successors, discounts, strict=True)
        )
        return value(point, layer - 1) + 0.1 * update

    loop = kernel_td(*problem(0, n=4), kernel=LaplaceKernel(), step_sizes=[0.1] * 3)
    assert loop[-1].tolist() == pytest.approx([value(q, 3) for q in queries], abs=1e-12)


@settings(max_examples=80, derandomize=True, deadline=None)
@given(
    seed=st.integers(0, 10_000),
    n=st.integers(1, 60),
    d=st.integers(1, 6),
    queries=st.integers(1, 30),
    layers=st.integers(0, 12),
    gamma=st.sampled_from([0.0, 0.5, 0.99, 1.0]),
    kernel=st.sampled_from(KERNELS),
)
def test_the_transformer_equals_the_loop_layer_by_layer(seed, n, d, queries, layers, gamma, kernel):
    inputs = problem(seed, n, d, queries, gamma)
    steps = [0.8 / (n * math.sqrt(k + 1)) for k in range(layers)]
    model = KernelTDTransformer(d, kernel=kernel, step_sizes=steps)
    expected = kernel_td(*inputs, kernel=kernel, step_sizes=steps)
    torch.testing.assert_close(model(*inputs, every_layer=True), expected, atol=1e-10, rtol=0)


def test_the_raw_read_out_is_offset_by_the_discounted_value_of_the_origin():
    *context, queries = problem(1)
    model = KernelTDTransformer(3, kernel=GaussianKernel(), step_sizes=[0.05] * 6)
    offset = 0.9 * model(*context, torch.zeros(1, 3))
    assert offset.abs() > 1e-3
    raw = model(*context, queries, query_discount=0.9)
    torch.testing.assert_close(raw, model(*context, queries) - offset, atol=1e-12, rtol=0)


def test_tasks_in_a_batch_and_queries_in_a_pass_do_not_affect_each_other():
    *context, queries = problem(2, batch=(4,))
    model = KernelTDTransformer(3, kernel=LaplaceKernel(), step_sizes=[0.05] * 4)
    alone = model(*(part[2] for part in context), queries[2, 3:4])
    torch.testing.assert_close(model(*context, queries)[2, 3:4], alone, atol=1e-12, rtol=0)


def test_a_sharp_kernel_converges_to_the_exact_values_of_a_chain():
    states = torch.tensor([[0.0], [1.0], [2.0]])
    model = KernelTDTransformer(1, kernel=GaussianKernel(0.01), step_sizes=[1.0] * 3)
    values = model(states, [1, 2, 4], states + 1, [0.5, 0.5, 0], states)
    assert values.tolist() == pytest.approx([3, 4, 4])


@pytest.mark.parametrize("kernel", KERNELS)
def test_every_weight_takes_part_and_has_a_finite_gradient(kernel):
    model = KernelTDTransformer(3, kernel=kernel, step_sizes=[0.05] * 3, dtype=torch.float32)
    model(*problem(3)).square().sum().backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters()}
    assert set(gradients) == {"key", "query", "value", "step_sizes"}
    assert all(g.isfinite().all() and g.abs().sum() > 0 for g in gradients.values())


def test_wrong_shapes_and_bandwidths_are_refused():
    model = KernelTDTransformer(2, kernel=LinearKernel(), step_sizes=[0.1])
    with pytest.raises(InputError, match=r"states \(\.\.\., n, 2\)"):
        model(*problem(0, d=3))
    with pytest.raises(InputError, match="bandwidth"):
        LaplaceKernel(0)
