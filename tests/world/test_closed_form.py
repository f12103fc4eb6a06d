"""Closed forms on plants whose equations are known."""

import numpy as np
import pytest

import tdformer


def test_a_clipped_level_is_followed_to_its_wall_and_back():
    rng = np.random.default_rng(0)
    inflow, level = rng.normal(size=1000), np.zeros(1000)
    for t in range(999):
        level[t + 1] = min(0.9 * level[t] + inflow[t] + 0.01 * rng.normal(), 2)
    log = tdformer.load({"observations": level, "actions": inflow}, reward=False)
    model = tdformer.fit_model(log, quick=True)

    # A fit to the clipped steps too would find a weaker inflow, and call the rest noise.
    assert "closed form" in repr(model)
    assert model.backtest(steps=10).errors.max() < 0.03
    paths = model.simulate([2, 2, 2, 2, 2, 2, -1], 7)
    assert np.median(paths.observations[:, -2:, 0], axis=0) == pytest.approx([2, 0.8], abs=0.03)
