"""Each transformer equals its plain loop, and its own definition with any weights."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import pad

from tdformer import InputError, td
from tdformer.models import (
    ChainOfThoughtTDTransformer,
    KernelTDTransformer,
    LinearTDTransformer,
    SoftmaxTDTransformer,
)
from tdformer.tasks import BoyanChains
from tests.helpers.contexts import MODELS, assert_equal, every_model, problem

KERNELS = [
    td.LinearKernel(),
    td.ExponentialKernel(3.0),
    td.GaussianKernel(0.7),
    td.LaplaceKernel(1.3),
    td.MaternKernel(0.9),
]
examples = settings(max_examples=60, derandomize=True, deadline=None)
problems = st.builds(
    problem,
    seed=st.integers(0, 10_000),
    n=st.integers(1, 60),
    d=st.integers(1, 6),
    queries=st.integers(1, 30),
    gamma=st.sampled_from([0.0, 0.5, 0.99, 1.0]),
    batch=st.sampled_from([(), (2,), (2, 3)]),
)


@st.composite
def options(draw):
    layers, shared = draw(st.integers(1, 10)), draw(st.booleans())
    size = 0.4 if shared else [0.6 / (k + 1) for k in range(layers)]
    return layers, size, {"step_size": size, "shared": shared, "masked": draw(st.booleans())}


@examples
@given(problems, options(), st.sampled_from([None, td.GaussianScore(0.5), td.LaplaceKernel()]))
def test_both_softmax_blocks_equal_softmax_td(inputs, chosen, score):
    layers, size, keywords = chosen
    expected = td.softmax_td(*inputs, layers, score=score or td.DotProductScore(), step_size=size)
    for heads in (1, 2):
        model = SoftmaxTDTransformer(
            inputs[1].shape[-1], layers, heads=heads, score=score, **keywords
        )
        assert_equal(model(*inputs, every_layer=True), expected)


@examples
@given(problems, options(), st.sampled_from(KERNELS))
def test_the_kernel_transformer_equals_kernel_td(inputs, chosen, kernel):
    layers, size, keywords = chosen
    model = KernelTDTransformer(inputs[1].shape[-1], layers, kernel=kernel, **keywords)
    expected = td.kernel_td(*inputs, layers, kernel=kernel, step_size=size)
    assert_equal(model(*inputs, every_layer=True), expected)


@examples
@given(problems, options())
def test_the_chain_of_thought_and_the_linear_transformer_equal_batch_td(inputs, chosen):
    (context, queries), (layers, size, keywords) = inputs, chosen
    expected = td.batch_td(context, layers, step_size=size)
    thinker = ChainOfThoughtTDTransformer(queries.shape[-1], layers, **keywords)
    assert_equal(thinker.generate(context), expected)
    assert_equal(thinker.generate(context, cached=False), expected)
    for model in (thinker, LinearTDTransformer(queries.shape[-1], layers, **keywords)):
        assert_equal(model(*inputs, every_layer=True), (queries @ expected[..., None])[..., 0])


def test_dense_two_head_weights_act_as_the_matrices_say():
    states, rewards = problem(0, n=7)[0].states, problem(0, n=6)[0].rewards
    model = SoftmaxTDTransformer(3, 4, heads=2, shared=False, masked=False).randomise(0.4)
    z = pad(torch.cat([states.T, pad(rewards, (0, 1))[None]]), (0, 0, 0, 2))
    mask = torch.tensor([0] * 6 + [-torch.inf])[:, None]
    shift = 0.9 * torch.ones(6, dtype=torch.float64).diag(-1)
    for a, (first, second) in zip(model.A, model.V, strict=True):
        read = z @ (z.T @ a @ z + mask).softmax(dim=0)
        z = z + first @ read + second @ read @ shift
    assert_equal(model(td.Transitions.from_path(states, rewards, 0.9), states[-1:])[0], z[-1, -1])


def test_dense_linear_weights_act_as_the_matrices_say():
    context, queries = problem(0, queries=1)
    model = LinearTDTransformer(3, 4, shared=False, masked=False).randomise(0.3)
    ahead = context.discounts[:, None] * context.next_states
    z = torch.cat([context.states, ahead, context.rewards[:, None]], dim=1)
    z = torch.cat([z, pad(queries, (0, 4))]).T
    for p, q in zip(model.P, model.Q, strict=True):
        z = z + p @ z[:, :-1] @ z[:, :-1].T @ q @ z / 12
    assert_equal(model(context, queries)[0], -z[-1, -1])


def test_a_dense_chain_of_thought_reads_its_earlier_thoughts_with_or_without_the_cache():
    context, _ = problem(0)
    model = ChainOfThoughtTDTransformer(3, 5, masked=False).randomise(0.3)
    z = model.prompt(context)
    for _ in range(5):
        z = torch.cat([z, z[:, -1:] + model.P[0] @ z @ z.T @ model.Q[0] @ z[:, -1:] / 12], dim=1)
    assert_equal(model.generate(context), z[-3:, 12:].T)
    assert_equal(model.generate(context, cached=False), z[-3:, 12:].T)


def test_under_known_dynamics_the_chain_of_thought_finds_the_true_values():
    tasks = BoyanChains(features=2, representable=True).draw(3, np.random.default_rng(0))
    values = ChainOfThoughtTDTransformer(2, 2000)(tasks.known_dynamics(), tasks.features)
    assert_equal(values, tasks.values, tolerance=1e-8)


def test_the_raw_kernel_read_out_is_offset_by_the_discounted_value_of_the_origin():
    context, queries = problem(1)
    model = MODELS["kernel"](3, 6)
    offset = 0.9 * model(context, torch.zeros(1, 3))
    assert offset.abs() > 1e-3
    raw, exact = model(context, queries, query_discount=0.9), model(context, queries)
    assert_equal(raw, exact - offset)
    assert torch.equal(raw.argsort(), exact.argsort())  # so a greedy choice is unchanged


@pytest.mark.parametrize("name", ["K", "Q", "V"])
def test_a_masked_kernel_model_obeys_weights_that_were_set_by_hand(name):
    masked, free = (
        KernelTDTransformer(3, 4, kernel=td.GaussianKernel(), masked=x) for x in (True, False)
    )
    before = masked(*problem(0))
    for model in (masked, free):
        getattr(model, name).data[:, 0, -1, -1] += 0.3
    assert (masked(*problem(0)) - before).abs().max() > 1e-3
    assert_equal(masked(*problem(0)), free(*problem(0)))


def test_the_temperature_divides_the_kernel_s_argument():
    model = KernelTDTransformer(3, 4, kernel=td.ExponentialKernel())
    model.log_temperature.data.fill_(np.log(5))
    assert_equal(
        model(*problem(0)), td.kernel_td(*problem(0), 4, kernel=td.ExponentialKernel(5))[-1]
    )


@every_model
def test_tasks_in_a_batch_and_queries_in_a_pass_do_not_affect_each_other(build):
    context, queries = problem(2, batch=(4,))
    model = build(3, 3, masked=False).randomise(0.3)
    assert_equal(model(context, queries)[2, 3:4], model(context[2], queries[2, 3:4]))


@every_model
def test_a_count_is_the_same_as_repeating_a_transition(build):
    context, queries = problem(2, n=4)
    counted = td.Transitions(*list(vars(context).values())[:4], [3, 0, 1, 2])
    model = build(3, 4)
    assert_equal(model(counted, queries), model(context[torch.tensor([0, 0, 0, 2, 3, 3])], queries))


@every_model
@pytest.mark.parametrize("masked", [True, False])
def test_gradients_reach_every_weight_and_stay_within_the_masks(build, masked):
    model = build(3, 3, masked=masked, dtype=torch.float32).randomise(0.3)
    model(*problem(3)).square().sum().backward()
    for name, weight in model.named_parameters():
        outside = getattr(model, f"{name}_mask", torch.ones(())).expand_as(weight) == 0
        assert weight.grad.isfinite().all()
        assert weight.grad.any()
        assert not weight.grad[outside].any()
        assert not weight[outside].any()


@every_model
def test_every_tensor_of_a_model_moves_with_it(build):
    model = build(3, 2).to("meta")
    held = [x for x in vars(model).values() if isinstance(x, torch.Tensor)]
    assert {x.device.type for x in (*held, *model.buffers(), *model.parameters())} == {"meta"}


@every_model
def test_only_shared_layers_can_be_deepened(build):
    model = build(3, 2)
    model.layers = 6
    assert_equal(model(*problem(0)), build(3, 6)(*problem(0)))
    with pytest.raises(InputError, match="weights of its own"):
        build(3, 2, shared=False).layers = 6


@every_model
def test_a_context_of_another_width_is_refused(build):
    with pytest.raises(InputError, match=r"states \(\.\.\., n, 2\)"):
        build(2, 1)(*problem(0, d=3))
