"""Closed forms on plants whose equations are known."""

import numpy as np
import pytest

import tdformer
from tdformer.world.learned.material import Material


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


def with_a_jump():
    """The copies of earlier levels are exactly linear, and say nothing of the one that jumps."""
    rng = np.random.default_rng(0)
    inflow, level = rng.normal(size=1500), np.zeros(1500)
    for t in range(1499):
        level[t + 1] = 0.5 * level[t] + np.sign(inflow[t] - level[t]) + 0.01 * rng.normal()
    copies = [np.roll(x, 1) for x in (level, inflow, level + inflow, level - inflow)]
    table = {"observations": np.column_stack([level, *copies]), "actions": inflow}
    return tdformer.load(table, reward=False)


def test_a_jump_is_left_to_networks_though_other_columns_are_exact():
    assert "networks" in repr(tdformer.fit_model(with_a_jump(), quick=True))


@pytest.mark.parametrize(("step_error", "winner"), [(2, "closed form"), (0.5, "networks")])
@pytest.mark.usefixtures("least_work")
def test_networks_that_forecast_worse_win_only_if_their_single_steps_are_better(
    monkeypatch, step_error, winner
):
    def usual_error(material, model):
        return 1 if model.is_closed_form else step_error

    def in_favour_of_networks(material, model, folds):
        return float(model.is_closed_form)

    def against_networks(material, model, folds=None):
        return forecast_losses(material, model, folds) + 10 * (not model.is_closed_form)

    forecast_losses = Material.forecast_losses
    monkeypatch.setattr(Material, "loss", in_favour_of_networks)
    monkeypatch.setattr(Material, "forecast_losses", against_networks)
    monkeypatch.setattr(Material, "usual_error", usual_error)
    assert winner in repr(tdformer.fit_model(with_a_jump(), quick=True))


@pytest.mark.parametrize("misses_alike", [True, False])
def test_replay_goes_past_the_log_only_if_the_model_misses_alike_in_all_states(misses_alike):
    """Two coupled levels were always filled alike. The policy leaves each within its own range."""
    rng = np.random.default_rng(0)
    inflows = rng.normal(size=(40, 50, 1)) + 0.15 * rng.normal(size=(40, 50, 2))
    levels = np.zeros_like(inflows)
    for t in range(1, 49):
        noise = 0.02 if misses_alike else 0.02 * np.exp(0.4 * levels[:, t])
        levels[:, t + 1] = 0.5 * levels[:, t] + inflows[:, t - 1] + noise * rng.normal(size=(40, 2))
    table = {
        "observations": levels.reshape(-1, 2),
        "actions": inflows.reshape(-1, 2),
        "rewards": levels.reshape(-1, 2) @ [1, -1],
        "timeouts": np.arange(2000) % 50 == 49,
    }
    apart = tdformer.evaluate(table, 0.8, policy=lambda x: 0 * x + [0.6, -0.6], quick=True)
    beyond = ["poor_coverage", "wide_interval"]
    assert [x.code for x in apart.warnings] == ([] if misses_alike else beyond)
    if misses_alike:  # the gap d' = 0.5 d + 1.2 opens after a step's delay
        assert apart.value == pytest.approx(1.2 * 0.8**2 / (1 - 0.8) / (1 - 0.4), rel=0.05)
