"""Other programs' ONNX files are run as their models act, or refused."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from scipy import stats
from stable_baselines3 import PPO, SAC, TD3
from torch import nn

import tdformer
from tdformer import InputError
from tdformer.policies.calling import UserPolicy
from tdformer.tasks import collect
from tests.policies.common import Calling, Task, ask, traced

STATES = np.linspace(-1, 1, 20)[:, None]
ROW = torch.zeros(1, 1)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "actor.onnx"


def in_log(path, low, high, states=STATES):
    """Return the file's actions beside a log whose own run from `low` to `high`."""
    return ask(path, states, logged=states, actions=np.linspace(low, high, 50)[:, None])


def model_of(kind, low, high):
    own = {} if kind is PPO else {"buffer_size": 9}
    task = Task(actions=gym.spaces.Box(low, high, (1,)))
    return kind("MlpPolicy", task, policy_kwargs={"net_arch": [4]}, seed=0, device="cpu", **own)


def unscaled(network, x):
    return network(x, deterministic=True)


@pytest.mark.parametrize("kind", [SAC, TD3])
@pytest.mark.parametrize(("low", "high"), [(-2, 2), (0, 1), (-0.4, 0.4), (-1, 1)])
def test_a_squashed_actor_is_scaled_in_a_simulator_and_refused_by_a_log(kind, low, high, path):
    model = model_of(kind, low, high)
    expected = pytest.approx(model.predict(STATES, deterministic=True)[0], abs=1e-5)
    traced(Calling(unscaled, model.policy), path, ROW)
    log = collect(lambda: Task(actions=model.action_space), path, episodes=3, workers=1).log
    own = model.predict(log["observations"], deterministic=True)[0]
    assert log["actions"] == pytest.approx(own, abs=1e-5)
    if (low, high) != (-1, 1):
        with pytest.raises(InputError, match=r"low \+ \(actions \+ 1\) / 2"):
            in_log(path, low, high)
        scaled = Calling(lambda x, y: low + (unscaled(x, y) + 1) / 2 * (high - low), model.policy)
        traced(scaled, path, ROW)
    assert in_log(path, low, high) == expected


def test_an_unclipped_actor_runs_while_it_stays_within_the_logs_actions(path):
    model = model_of(PPO, -2, 2)
    traced(Calling(lambda x, y: unscaled(x, y)[1::-1], model.policy), path, ROW)  # values first
    assert in_log(path, -2, 2) == pytest.approx(model.predict(STATES, deterministic=True)[0])
    model.policy.action_net.bias.data += 2.6
    traced(Calling(unscaled, model.policy), path, ROW, rows=False)
    log = {"state": STATES[:, 0], "action": 1.9 * STATES[::-1, 0], "reward": STATES[:, 0]}
    with pytest.raises(InputError, match=r"clamp\(low, high\)"):
        tdformer.evaluate(tdformer.load(log, one_step=True), 1, policy=path)
    traced(Calling(lambda x, y: unscaled(x, y)[0].clamp(-2, 2), model.policy), path, ROW)
    assert (in_log(path, -2, 2) == 2).all()


def test_any_other_network_is_refused_just_if_its_range_is_unlike_the_logs(path):
    traced(nn.Tanh(), path, ROW)
    assert in_log(path, -1.1, 1.1) == pytest.approx(np.tanh(STATES), abs=1e-6)
    with pytest.raises(InputError, match="ends in a tanh"):
        in_log(path, -3, 3)
    with pytest.raises(InputError, match="ends in a tanh"):
        collect(lambda: Task(actions=gym.spaces.Box(0, 1)), path, episodes=1, workers=1)
    with pytest.raises(InputError, match=r"gives actions such as -0\.76"):
        in_log(path, 0, 1)
    traced(Calling(lambda _, x: x.tanh().clamp(-1, 1)), path, ROW)
    assert in_log(path, -3, 3) == pytest.approx(np.tanh(STATES), abs=1e-6)


@pytest.mark.parametrize(
    ("outputs", "names"),
    [
        (lambda x: (x + 5, -x), ["value", "mu"]),
        (lambda x: (x + 5, -x), ["other", "mean_action"]),
        (lambda x: (x + 5, -x, x.exp()), ["a", "actions", "action_std"]),
        (lambda x: (torch.tensor([3.0]), -x), None),
        (lambda x: (x.repeat(1, 3), -x), None),
    ],
)
def test_the_actions_are_found_among_the_outputs(outputs, names, path):
    traced(Calling(lambda _, x: outputs(x)), path, ROW, outputs=names)
    assert in_log(path, -1, 1) == pytest.approx(-STATES)


def test_outputs_that_could_all_be_actions_must_be_named(path):
    traced(Calling(lambda _, x: (x / 2, -x)), path, ROW)
    with pytest.raises(InputError, match="named 'actions'"):
        in_log(path, -1, 1)
    traced(Calling(lambda _, x: (x / 2, (x > 0).long())), path, ROW)
    assert np.array_equal(ask(path, STATES), STATES > 0)


def test_unitys_sensors_mask_and_memory_are_fed(path):
    def agent(_, first, second, mask, memory):
        scores = (torch.cat([first, second[:, 1:]], dim=1) + memory[:, 0]).exp() * mask
        action = scores.argmax(dim=1, keepdim=True)
        return torch.tensor([3.0]), memory + torch.tensor([0, 9.0]), action, action * 1

    inputs = ["obs_0", "obs_1", "action_masks", "recurrent_in"]
    outputs = ["version_number", "recurrent_out", "discrete_actions", "deterministic_actions"]
    examples = [ROW, torch.zeros(1, 2), torch.ones(1, 2), torch.zeros(1, 1, 2)]
    traced(Calling(agent), path, *examples, inputs=inputs, outputs=outputs)
    policy, rng = UserPolicy(path), np.random.default_rng(0)
    states = np.array([[1.0, 5, 0], [0, 0, 1]])
    first, memory = policy.step(states, None, rng)
    assert (first.tolist(), policy.step(states, memory, rng)[0].tolist()) == ([[0], [1]], [[1]] * 2)


def test_a_second_input_that_is_no_memory_is_refused(path):
    module = Calling(lambda _, x, goal: (goal - x, x * goal))
    traced(module, path, ROW, ROW + 1, inputs=["x", "goal"], outputs=["actions", "value"])
    with pytest.raises(InputError, match="also reads 'goal'"):
        ask(path, STATES)


def test_rows_that_affect_each_other_and_fractions_for_ids_are_refused(path):
    traced(Calling(lambda _, x: x.cumsum(dim=0)), path, ROW)
    with pytest.raises(InputError, match="depends on the other rows"):
        in_log(path, -9, 9)
    traced(Calling(lambda _, x: x + 1), path, torch.zeros(1, dtype=torch.int64))
    assert ask(path, [[2**40], [3]]).tolist() == [2**40 + 1, 4]
    with pytest.raises(InputError, match="int64 cannot hold"):
        ask(path, STATES)


def test_a_file_for_one_bare_observation_is_asked_by_row(path):
    traced(Calling(lambda _, x: -x), path, torch.zeros(2), rows=False)
    assert ask(path, STATES.reshape(10, 2)) == pytest.approx(-STATES.reshape(10, 2))


CHANCES = torch.tensor([[0.2, 0.1, 0.7]])


@pytest.mark.parametrize("rows", [True, False])
@pytest.mark.parametrize(
    ("draw", "law"),
    [
        (lambda x: x + 2 * torch.randn_like(x), stats.norm(0.3, 2)),
        (lambda x: x + torch.rand_like(x) - torch.rand_like(x), stats.triang(0.5, -0.7, 2)),
        (torch.bernoulli, stats.bernoulli(0.3)),
        (
            lambda x: torch.multinomial(CHANCES + 0 * x, 1),
            stats.rv_discrete(values=([0, 1, 2], [0.2, 0.1, 0.7])),
        ),
    ],
    ids=["normal", "uniform", "bernoulli", "multinomial"],
)
def test_a_random_graph_keeps_its_law_and_follows_the_seed(draw, law, rows, path):
    traced(Calling(lambda _, x: draw(x)), path, ROW, rows=rows)
    states = np.full((2000, 1), 0.3)
    found = ask(path, states)
    for point in (0.1, 0.6, 1.1):
        assert np.mean(found <= point) == pytest.approx(law.cdf(point), abs=0.04)
    assert np.array_equal(found[:50], ask(path, states)[:50])
    assert not np.array_equal(ask(path, states[:50]), ask(path, states[:50], seed=1))


def test_each_collected_episode_of_a_random_graph_has_its_own_draws(path):
    traced(Calling(lambda _, x: 0.1 * torch.randn_like(x)), path, ROW)
    first, again = (collect(Task, path, episodes=20, workers=1).log["actions"] for _ in range(2))
    assert np.array_equal(first, again)
    assert len(np.unique(first)) == 20


def test_dropout_that_was_left_on_is_refused(path):
    traced(nn.Dropout(), path, ROW, training=torch.onnx.TrainingMode.TRAINING)
    with pytest.raises(InputError, match="evaluation mode"):
        ask(path, STATES)
