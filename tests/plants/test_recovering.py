"""A logged reward's terms are recovered where it has them, and only there."""

import pytest
import torch

from tdformer.world.learned.recovering import recovered


def readings(spread, seed):
    """The columns are pv, sp, the valve and the valve before."""
    rng = torch.Generator().manual_seed(seed)
    noise = spread * torch.randn(2000, 4, generator=rng, dtype=torch.float64)
    return torch.tensor([60.0, 60.0, 50.0, 50.0]) + noise


def cost(cells):
    pv, sp, valve, before = cells.T
    return (sp - pv).abs() + 0.1 * (valve - before).abs()


def test_terms_are_exact_far_beyond_the_logged_range():
    near, far = readings(spread=1, seed=0), readings(spread=20, seed=1)
    terms = recovered(near, cost(near), comparable=4)
    assert terms(far).numpy() == pytest.approx(cost(far).numpy(), abs=0.01)


@pytest.mark.parametrize("signal", [0, 1])
def test_a_noisy_amount_has_no_terms(signal):
    cells = readings(spread=1, seed=0)
    noise = readings(spread=0.3, seed=2)[:, 0]
    assert recovered(cells, signal * cost(cells) + noise, comparable=4) is None
