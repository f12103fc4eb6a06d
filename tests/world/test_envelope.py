import pytest
import torch

from tdformer.world.learned.envelope import Envelope

# A room is at 20 to 22 degrees by day, and at 14 to 18 by night.
DAYS = torch.column_stack([torch.linspace(20, 22, 500), torch.ones(500)])
NIGHTS = torch.column_stack([torch.linspace(14, 18, 500), torch.zeros(500)])
LOGGED = torch.cat([DAYS, NIGHTS]).double()
ASKED = torch.tensor([[21, 1], [17, 1], [17, 0], [26, 0], [10, 0]]).double()


@pytest.mark.parametrize(
    ("exogenous", "distances"), [([1], [0, 1.5, 0, 2, 1]), ([], [0, 0, 0, 0.5, 0.5])]
)
def test_a_state_is_set_against_the_range_under_its_own_conditions(exogenous, distances):
    envelope = Envelope.of(LOGGED, torch.tensor([0]), torch.tensor(exogenous))
    assert envelope.distance(ASKED).tolist() == pytest.approx(distances)
    assert envelope.distance(LOGGED).max() == pytest.approx(0)
