"""The models, and random contexts for them and for their plain loops."""

from functools import partial

import pytest
import torch

from tdformer.models import (
    ChainOfThoughtTDTransformer,
    KernelTDTransformer,
    LinearTDTransformer,
    SoftmaxTDTransformer,
)
from tdformer.td import GaussianKernel, Transitions

MODELS = {
    "softmax": SoftmaxTDTransformer,
    "two-heads": partial(SoftmaxTDTransformer, heads=2),
    "cot": ChainOfThoughtTDTransformer,
    "kernel": partial(KernelTDTransformer, kernel=GaussianKernel()),
    "linear": LinearTDTransformer,
}
every_model = pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)


def problem(seed, n=12, d=3, queries=5, gamma=0.9, batch=()):
    """A context of several episodes, some terminated and some cut off, and queries."""
    generator = torch.Generator().manual_seed(seed)

    def uniform(*shape):
        return 2 * torch.rand(*batch, *shape, generator=generator, dtype=torch.float64) - 1

    path = uniform(n + 1, d)
    after = torch.where(uniform(n, 1) > 0.5, uniform(n, d), path[..., 1:, :])
    discounts = gamma * (uniform(n) > -0.6).double()
    return Transitions(path[..., :-1, :], uniform(n), after, discounts), uniform(queries, d)


def assert_equal(actual, expected, tolerance=1e-10):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)
