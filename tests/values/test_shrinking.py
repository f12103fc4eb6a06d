"""Choosing the heads' amplitudes, on regressions whose truth is known."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import tdformer
from tdformer.models.adaptive.heads import Heads
from tdformer.td.context import Context
from tdformer.transitions.scaling import Scaler
from tdformer.values.features.nystrom import Nystrom
from tdformer.values.shrinking import best_amplitudes
from tdformer.values.sums import DenseSolution, Sums
from tdformer.values.td_layers import Probes
from tests.helpers.processes import autoregression
from tests.helpers.tuned import Tuned, in_pieces_of

ROWS = 5000


def errors_before_and_after(truth, noise, seed, starts=None):
    """The middle head sees only the first of four columns. The other two see all."""
    rng = np.random.default_rng(seed)
    states = torch.from_numpy(rng.normal(size=(ROWS, 4)))
    scales = torch.tensor([[1.0] * 4, [1, 0, 0, 0], [0.7] * 4]).double()
    metric, mixture = torch.eye(4).double(), torch.ones(3).double()
    heads = Heads(metric, states[:120], scales, sizes=(120, 20, 40), mixture=mixture)
    design = Nystrom(Scaler.standardising(states), heads)
    context = Context(
        states=states,
        actions=torch.zeros(ROWS),
        rewards=truth(states) + noise * torch.from_numpy(rng.normal(size=ROWS)),
        discounts=torch.zeros(ROWS).double(),
        is_source=torch.ones(ROWS, dtype=torch.bool),
        fold_edges=tuple(range(0, ROWS + 1, ROWS // 5)),
    )
    sums = Sums.zeros(design, folds=5).add(design, context)
    before = DenseSolution(design, None, [True] * 5, sums, design.penalty(), decay=0.1)
    probes = Probes(design.of_states(states[:1000]), design.of_centres())
    of_mean = design.of_states(states).mean(dim=0, keepdim=True)
    functionals = (of_mean if starts is None else design.of_states(starts)).T

    after, amplitudes = best_amplitudes(before, probes, functionals)
    stored = replace(heads, mixture=amplitudes)
    torch.testing.assert_close(after.penalty, stored.penalty())
    return [float((fit.values(states) - truth(states)).std()) for fit in (before, after)]


@pytest.mark.parametrize("seed", range(3))
def test_heads_that_fit_only_noise_are_turned_down(seed):
    before, after = errors_before_and_after(lambda x: x[:, 0].sin(), noise=1, seed=seed)
    assert after < 0.6 * before


@pytest.mark.parametrize("noise", [0, 0.3, 1])
def test_heads_that_the_values_need_are_kept(noise):
    before, after = errors_before_and_after(lambda x: (x * x.roll(1, 1)).sum(dim=1), noise, seed=0)
    assert after < 1.02 * before


def test_a_penalty_that_would_move_an_estimate_is_not_taken():
    """Less noise in the values moves single states' by about their standard errors."""
    starts = torch.from_numpy(np.random.default_rng(1).normal(size=(20, 4)))
    before, after = errors_before_and_after(lambda x: x[:, 0].sin(), noise=1, seed=0, starts=starts)
    assert after == before


def test_a_stored_result_keeps_the_chosen_penalty(tmp_path):
    tuned = Tuned(centres=150, sizes=in_pieces_of(4096), sample_rows=1500)
    log = autoregression(1500, 20, columns=6)
    first = tuned.evaluate(log, 0.9)
    first.save(path := tmp_path / "critic.safetensors")
    again = tuned.but(most_layers=0).evaluate(log, 0.9, kernel=tdformer.load_result(path))
    states = log["observations"][::100]
    values = again.predict(states)
    assert np.std(first.predict(states) - values) < 0.02 * values.std()
