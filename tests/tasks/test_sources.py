import numpy as np
import pytest
import torch

from tdformer import InputError
from tdformer.tasks import BoyanChains, MRPs, RandomMRPs
from tests.helpers.contexts import assert_equal

FAMILIES = [BoyanChains(states=5), RandomMRPs(states=5, laziness=0.5), BoyanChains(states=2)]


@pytest.mark.parametrize("family", FAMILIES)
def test_values_and_the_stationary_distribution_match_simulation(family):
    rng = np.random.default_rng(0)
    task = family.draw(1, rng)
    parts = (task.features, task.rewards, task.moves, task.start)
    copies = MRPs(*(x.expand(20_000, *x.shape[1:]) for x in parts), task.gamma)
    paths = copies.paths(80, rng)
    returns = task.rewards[0, paths] @ 0.9 ** torch.arange(81.0).double()
    assert_equal(returns.mean(), task.start[0] @ task.values[0], tolerance=0.05)
    assert_equal(paths[:, -1].bincount().double() / 20_000, task.stationary[0], tolerance=0.015)


def test_a_boyan_chain_moves_one_or_two_states_on_until_the_last():
    rng = np.random.default_rng(0)
    paths = BoyanChains().draw(50, rng).paths(100, rng)
    here, jump = paths[:, :-1], paths.diff()
    assert set(jump[here < 8].tolist()) == {1, 2}
    assert set(jump[here == 8].tolist()) == {1}
    assert set(paths[:, 1:][here == 9].tolist()) == set(range(10))


def test_a_sample_pays_the_reward_of_the_state_that_it_leaves():
    tasks = MRPs([[[0.0], [1.0]]], [[5, 7]], [[[0, 1], [1, 0]]], [[1, 0]], 0.5)
    sample = tasks.sample(3, np.random.default_rng(0))[0]
    assert (sample.states[:, 0].tolist(), sample.rewards.tolist()) == ([0, 1, 0], [5, 7, 5])
    assert sample.next_states[:, 0].tolist() == [1, 0, 1]


def test_representable_values_are_linear_in_the_features():
    tasks = RandomMRPs(representable=True, unit_features=True).draw(3, np.random.default_rng(0))
    fitted = tasks.features @ torch.linalg.pinv(tasks.features) @ tasks.values[..., None]
    assert_equal(fitted[..., 0], tasks.values)
    assert_equal(tasks.features.norm(dim=-1), torch.ones_like(tasks.rewards))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: BoyanChains(states=1), "at least 2"),
        (lambda: RandomMRPs(gamma=1), "below 1"),
        (lambda: MRPs([[[1]]], [[1]], [[[0.5]]], [[1]], 0.9), "sum to 1"),
        (lambda: MRPs([[1]], [1], [[1]], [1], 0.9), r"features \(T, m, d\)"),
        (lambda: MRPs([np.eye(2)], [[0, 1]], [np.eye(2)], [[1, 0]], 0.9).stationary, "more than"),
    ],
)
def test_impossible_tasks_are_refused(call, message):
    with pytest.raises(InputError, match=message):
        call()
