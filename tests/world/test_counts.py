"""Counts give the means and the draws of plain loops over the steps."""

import numpy as np
import pytest

from tdformer.world.counts import END, Counts


def test_pooled_counts_have_the_means_and_the_draws_of_their_steps():
    rng = np.random.default_rng(0)
    pairs, next_states = rng.choice([0, 1, 3], 60), rng.integers(END, 3, 60)
    weights, rewards = rng.uniform(0.5, 2, 60), rng.normal(size=60)

    def counts(rows):
        return Counts(
            pairs=pairs[rows],
            next_states=next_states[rows],
            weights=weights[rows],
            amounts=(weights * rewards)[rows, None],
        )

    pooled = counts(slice(25)) + counts(slice(25, None))
    assert len(pooled.pairs) == len(set(zip(pairs, next_states, strict=True)))
    assert pooled.has_any(np.arange(5), np.arange(1, 6)).tolist() == [1, 1, 0, 1, 0]
    evenly = (np.arange(2000) + 0.5) / 2000
    for pair in (0, 1, 3):
        own = weights * (pairs == pair)
        mean_next = np.average(next_states, weights=own)
        assert pooled.visits(5)[pair] == pytest.approx(own.sum())
        assert pooled.mean_amounts(5)[pair, 0] == pytest.approx(np.average(rewards, weights=own))
        assert pooled.expected(pooled.next_states, 5)[pair] == pytest.approx(mean_next)
        drawn = pooled.drawn(np.full(2000, pair), np.full(2000, pair + 1), evenly)
        assert pooled.next_states[drawn].mean() == pytest.approx(mean_next, abs=0.005)
