"""Weather, a tariff and an hour that wraps keep their logged course in rollouts."""

import numpy as np
import pytest

import tdformer
from tests.plants.simulators import GAMMA, Room, historian, thermostat, true_value

pytestmark = pytest.mark.xdist_group("a heated room")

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
def test_naming_them_overrules_the_search(record, named, said):
    result = evaluated(record, thermostat(at_peak=17), exogenous=named)
    assert said in " ".join(result.assumptions)
