"""Tasks with actions: their exact answers, their samples and their environments."""

import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env

from tdformer import InputError
from tdformer.tasks import Bandits, Darkroom, MDPs, RandomMDPs
from tests.helpers.contexts import assert_equal

SOURCES = [RandomMDPs(noise=0.1), Bandits(), Darkroom(size=4, horizon=10)]


@pytest.mark.parametrize("source", SOURCES)
def test_optimal_values_are_those_of_value_iteration(source):
    tasks = source.draw(4, np.random.default_rng(0))
    values = torch.zeros_like(tasks.rewards)
    for _ in range(300):
        best = values.amax(dim=-1)[:, None, None]
        values = tasks.rewards + tasks.gamma * (tasks.moves * best).sum(dim=-1)
    assert_equal(tasks.optimal_values, values)


def test_samples_follow_the_policy_the_moves_and_the_rewards():
    rng = np.random.default_rng(0)
    tasks = RandomMDPs(states=3, actions=2, noise=0.5).draw(2, rng)
    walk = tasks._walk(tasks._acting_by([0.3, 0.7], rng), 3000, rng)
    assert walk.actions.mean() == pytest.approx(0.7, abs=0.03)
    for task in range(2):
        state = np.bincount(walk.states[task]).argmax()
        taken = (walk.states[task] == state) & (walk.actions[task] == 1)
        shares = np.bincount(walk.next_states[task, taken], minlength=3) / taken.sum()
        assert shares == pytest.approx(tasks.moves[task, state, 1].numpy(), abs=0.06)
        noise = walk.rewards[task, taken] - tasks.rewards[task, state, 1].item()
        assert (noise.mean(), noise.std()) == pytest.approx((0, 0.5), abs=0.06)


def test_a_room_s_labels_and_best_return_follow_from_the_way_to_the_goal():
    room, rng = Darkroom(size=5, horizon=12, goals=[(3, 1)]), np.random.default_rng(0)
    steps = room(2, 30, rng)
    distance = (steps.states - torch.tensor([3, 1])).abs().sum(dim=-1)
    assert_equal(steps.optimal_values.amax(dim=-1), 10 * 0.9 ** (distance - 1).clamp(min=0))

    tasks = room.draw(1, rng)
    walk = tasks._walk(tasks._acting_by(None, rng), 36, rng)
    regret, best = tasks._regret(walk)
    assert best.tolist() == [12 - 3]
    assert regret[0].tolist() == pytest.approx(9 - walk.rewards.reshape(3, 12).sum(axis=1))


def test_regret_has_the_mean_of_the_shortfall_in_return():
    rng = np.random.default_rng(0)
    tasks = RandomMDPs(states=4, horizon=5, noise=0.3).draw(200, rng)
    walk = tasks._walk(tasks._acting_by(None, rng), 200, rng)
    regret, best = tasks._regret(walk)
    shortfall = best.mean().item() - 5 * walk.rewards.mean()
    assert regret.min() >= 0
    assert regret.mean() == pytest.approx(shortfall, rel=0.03)


@pytest.mark.parametrize("source", SOURCES)
def test_histories_are_those_of_a_learner(source):
    steps = source.histories(20, 160, np.random.default_rng(0))
    taken = steps.optimal_values.gather(-1, steps.actions[..., None])[..., 0]
    loss = steps.optimal_values.amax(dim=-1) - taken
    assert loss[:, -20:].mean() < 0.25 * loss[:, :20].mean()


@pytest.mark.parametrize("source", SOURCES)
def test_environments_pass_gymnasium_s_checks(source):
    env = source.as_env(seed=1)
    check_env(env, skip_render_check=True)
    with pytest.raises(InputError, match="from 0 to"):
        env.step(-1)


def test_the_room_and_the_bandit_as_environments():
    room = Darkroom(size=3, horizon=5, goals=[(1, 1)]).as_env()
    for _ in range(2):
        assert room.reset()[0].tolist() == [0, 0]
        seen, rewards, terminated, truncated, _ = zip(*map(room.step, [1, 0, 2, 4, 0]), strict=True)
        assert np.array(seen).tolist() == [[0, 0], [1, 0], [1, 1], [1, 1], [2, 1]]
        assert (rewards, any(terminated)) == ((0, 0, 1, 1, 0), False)
        assert truncated == (False, False, False, False, True)

    bandit = Bandits(noise=0).as_env(seed=3)
    bandit.reset()
    assert bandit.step(2)[1:4] == (bandit.task.rewards[0, 0, 2], True, False)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Darkroom(size=3, goals=[(3, 0)]), "from 0 to 2"),
        (lambda: Darkroom(goals=[]), "pairs"),
        (lambda: Darkroom(goals=(1, 2)), "pairs"),
        (lambda: Bandits(noise=-1), "noise"),
        (lambda: RandomMDPs(states=2, branching=3), "at most the 2"),
        (lambda: MDPs([[[0]]], [[[1, 2]]], [[[[1]]]], [[1]], 0.5, 3), "do not fit"),
        (lambda: MDPs([[[0]]], [[[1]]], [[[[0.5]]]], [[1]], 0.5, 3), "sum to 1"),
        (lambda: Bandits().as_env().task.action_values([1, 0]), "policy of shape"),
    ],
)
def test_bad_arguments_are_refused(build, message):
    with pytest.raises(InputError, match=message):
        build()
