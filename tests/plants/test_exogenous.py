"""Weather, a tariff and an hour that wraps keep their logged course in rollouts."""

from unittest import mock

import numpy as np
import pytest
import torch

import tdformer
from tdformer.world.learned import exogenous
from tests.plants.simulators import GAMMA, Room, historian, thermostat, true_value

PLANT = Room()


@pytest.fixture(scope="module")
def record():
    return historian(PLANT, thermostat(at_peak=20), dither=0.2, rows=2400)


def evaluated(record, policy, **options):
    table = record[[*PLANT.state, "valve"]]
    cost = "price * valve + 0.2 * abs(room - 20)"
    log = tdformer.load(table, state=list(PLANT.state), action="valve", cost=cost, **options)
    return tdformer.evaluate(log, GAMMA, policy=policy, quick=True)


def test_they_are_found_and_the_hour_wraps(record):
    control, seen = thermostat(at_peak=17), []

    def watched(o):
        seen.append(np.column_stack([o["hour"], o["price"]]))
        return control(o)

    result = evaluated(record, watched)
    assert "replayed as logged: 'outdoor', 'price', 'hour'." in " ".join(result.assumptions)
    assert result.value == pytest.approx(true_value(PLANT, control, record), rel=0.04)
    hour, price = np.concatenate(seen).round(6).T
    assert set(hour) == set(range(24))
    assert (hour == 23).mean() == pytest.approx(1 / 24, rel=0.2)
    assert ((price == 0.5) == ((hour >= 16) & (hour < 20))).all()


@pytest.mark.parametrize(
    ("named", "said"),
    [(["price", "hour"], "as logged: 'price', 'hour'."), ([], "No column is taken as exogenous.")],
)
@pytest.mark.usefixtures("least_work")
def test_naming_them_overrules_the_search(record, named, said):
    result = evaluated(record, thermostat(at_peak=17), exogenous=named)
    assert said in " ".join(result.assumptions)


def found_where(gain_at):
    """The action drives the first of three columns, and the second with that gain."""
    rng, rows = np.random.default_rng(0), 4000
    actions, states = rng.normal(size=(rows, 1)), np.zeros((rows + 1, 3))
    for t in range(rows):
        gains = np.array([1, gain_at(t, states[t]), 0])
        states[t + 1] = 0.8 * states[t] + gains * actions[t] + 0.3 * rng.normal(size=3)
    states, before = torch.from_numpy(states), torch.arange(rows)
    steps = mock.MagicMock(
        states=states[:-1],
        next_states=states[1:],
        follows=before > 0,
        steps_before=before,
        terminated=before < 0,
    )
    steps.__len__.return_value = rows
    return exogenous.exogenous_columns(steps, 3, torch.from_numpy(actions)).tolist()


def test_a_column_that_actions_drive_only_late_in_a_log_is_not_exogenous(monkeypatch):
    monkeypatch.setattr(exogenous, "_MOST_ROWS", 1000)
    assert found_where(lambda t, state: t >= 1000) == [False, False, True]


def test_a_column_that_actions_drive_one_way_and_later_the_other_is_not_exogenous():
    assert found_where(lambda t, state: (-1) ** (t // 400)) == [False, False, True]


def test_a_column_that_actions_drive_as_another_column_says_is_not_exogenous():
    assert found_where(lambda t, state: np.sin(state[2])) == [False, False, True]
