"""The hand-written gradients, against autograd."""

import numpy as np
import pytest
import torch

from tdformer.networks.ensemble import Ensemble
from tdformer.networks.losses import CrossEntropy, LogSquaredError, RareEventLoss
from tdformer.world.learned.columns import Columns
from tdformer.world.learned.moves import MoveLoss, output_widths

MEMBERS, ROWS = 3, 50
RNG = np.random.default_rng(0)
BATCH = torch.from_numpy(RNG.integers(ROWS, size=(MEMBERS, 20)))
LABELS = torch.from_numpy(RNG.integers(4, size=ROWS))


def normal(*shape):
    return torch.from_numpy(np.random.default_rng(shape).normal(size=shape)).float()


def by_autograd(function, leaves):
    leaves = [x.clone().requires_grad_() for x in leaves]
    return torch.autograd.grad(function(*leaves).sum(), leaves)


def test_back_propagation():
    layers = [normal(MEMBERS, 6, 8), normal(MEMBERS, 9, 7), normal(MEMBERS, 8, 2)]
    inputs, slopes = normal(MEMBERS, 20, 5), normal(MEMBERS, 20, 2)

    def plain(*layers):
        hidden = inputs
        for depth, layer in enumerate(layers):
            hidden = (hidden.relu() if depth else hidden) @ layer[:, :-1] + layer[:, -1:]
        return hidden * slopes

    network = Ensemble(tuple(layers))
    found = network.gradients(network.activations(inputs), slopes)
    torch.testing.assert_close(tuple(found), by_autograd(plain, layers))


@pytest.mark.parametrize(
    ("loss", "width"),
    [
        (LogSquaredError(normal(ROWS, 3), scale=0.7), 3),
        (CrossEntropy(LABELS, normal(4)), 4),
        (CrossEntropy(LABELS, normal(ROWS, 4), floor=0.01), 4),
        (RareEventLoss((LABELS == 0).float(), log_odds=-1.5), 1),
    ],
)
def test_a_loss_s_slopes(loss, width):
    outputs = normal(MEMBERS, 20, width)
    (expected,) = by_autograd(lambda x: loss(x, BATCH), [outputs])
    torch.testing.assert_close(loss.slopes(outputs, BATCH), expected)


@pytest.mark.parametrize("carries", [False, True])
def test_the_slopes_of_the_moves_loss(carries):
    rng = np.random.default_rng(1)
    cells = np.dstack([rng.normal(size=(2, ROWS, 2)), rng.integers(2, size=(2, ROWS, 2))])
    now, after = torch.from_numpy(cells)
    none = torch.zeros(4, dtype=torch.bool)
    columns = Columns.fit(
        now,
        after,
        weights=None,
        are_names=none.tolist(),
        is_idle=none,
        is_exogenous=none,
        carries=carries,
    )
    assert output_widths(columns) == [2, 2, 2, 2]
    loss, outputs = MoveLoss(columns, now, after, torch.device("cpu")), 3 * normal(MEMBERS, 20, 8)
    (expected,) = by_autograd(lambda x: loss(x, BATCH), [outputs])
    found = loss.slopes(outputs, BATCH)
    torch.testing.assert_close(found[..., 2:], expected[..., 2:])

    def of_locations(x):
        """The scales' loss must not pull the locations. At the largest scale it hardly can."""
        return loss(torch.cat([x, torch.full_like(x, 3), outputs[..., 4:]], dim=2), BATCH)

    (expected,) = by_autograd(of_locations, [outputs[..., :2]])
    torch.testing.assert_close(found[..., :2], expected, atol=1e-3, rtol=0)
