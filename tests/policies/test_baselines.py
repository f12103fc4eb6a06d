"""Stable-Baselines3's models, against their own `predict`."""

import copy

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import tdformer
from tdformer import InputError
from tdformer.tasks import collect
from tests.policies.common import Task, ask

STATES = np.linspace(-1, 1, 5)[:, None]


def small():
    return {"policy_kwargs": {"net_arch": [4]}, "seed": 0, "device": "cpu"}


def trained(kind, env):
    own = {"n_steps": 8, "batch_size": 8, "n_epochs": 1} if kind is PPO else {"buffer_size": 9}
    return kind("MlpPolicy", env, **own, **small()).learn(8)


def normalised(**options):
    return VecNormalize(DummyVecEnv([Task]), **options)


def predicted(model, observations):
    return pytest.approx(model.predict(observations, deterministic=True)[0])


@pytest.mark.parametrize("kind", [PPO, SAC])
def test_a_loaded_model_needs_its_normaliser_with_its_statistics(kind, tmp_path):
    env = normalised()
    model = trained(kind, env)
    model.save(tmp_path / "model")
    env.save(tmp_path / "statistics")
    for wrong in (None, normalised()):
        with pytest.raises(InputError, match=r"VecNormalize\.load"):
            ask(kind.load(tmp_path / "model", wrong, device="cpu"), STATES)
    right = VecNormalize.load(tmp_path / "statistics", DummyVecEnv([Task]))
    loaded = kind.load(tmp_path / "model", right, device="cpu")
    assert ask(loaded, STATES) == predicted(model, env.normalize_obs(STATES))


@pytest.mark.parametrize("kind", [PPO, SAC])
def test_a_normaliser_of_rewards_leaves_the_observations_alone(kind, tmp_path):
    model = trained(kind, normalised(norm_obs=False))
    model.save(tmp_path / "model")
    loaded = kind.load(tmp_path / "model", normalised(norm_obs=False), device="cpu")
    for each in (model, loaded):
        assert ask(each, STATES) == predicted(model, STATES)


def test_the_environment_is_asked_for_only_where_the_file_leaves_a_doubt(tmp_path):
    ids = gym.spaces.Discrete(3)
    models = {PPO: trained(PPO, Task()), SAC: trained(SAC, Task())}
    models[DQN] = trained(DQN, Task(ids, ids))
    for kind, model in models.items():
        model.save(tmp_path / kind.__name__)
    assert ask(PPO.load(tmp_path / "PPO", device="cpu"), STATES) == predicted(models[PPO], STATES)
    assert ask(DQN.load(tmp_path / "DQN"), [[0], [2]]) == predicted(models[DQN], np.array([0, 2]))
    assert ask(SAC.load(tmp_path / "SAC", Task()), STATES) == predicted(models[SAC], STATES)
    with pytest.raises(InputError, match="the environment that it was trained on"):
        ask(SAC.load(tmp_path / "SAC"), STATES)


def test_a_bare_policy_is_refused_whatever_else_is_in_memory():
    network = copy.deepcopy(PPO("MlpPolicy", Task(), **small()).policy)
    with pytest.raises(InputError, match="Give the model itself"):
        ask(network, STATES)


def unsorted_task():
    box = gym.spaces.Box
    return Task(gym.spaces.Dict([("pos", box(0, 1, (2,))), ("goal", box(-9, -5, (2,)))]))


def test_a_dict_is_flat_in_gymnasiums_order_in_a_log_and_in_a_simulator():
    model = PPO("MultiInputPolicy", unsorted_task(), **small())
    model.policy.action_net.weight.data *= 30
    log = collect(unsorted_task, model, episodes=5, workers=1).log
    dicts = [unsorted_task().observation_space for _ in range(5)]
    dicts = list(map(gym.spaces.unflatten, dicts, log["observations"]))
    assert all((each["goal"] < 0).all() for each in dicts)
    expected = np.array([model.predict(each, deterministic=True)[0] for each in dicts])
    assert log["actions"] == pytest.approx(expected, abs=1e-6)
    names = [f"observations[{i}]" for i in range(4)]
    assert ask(model, log["observations"], names) == pytest.approx(expected, abs=1e-6)


def test_a_simulators_dict_is_read_by_its_keys():
    log = collect(unsorted_task, lambda o: o["pos"][:, 1], episodes=3, workers=1).log
    assert log["actions"][:, 0] == pytest.approx(log["observations"][:, 1])


def test_an_agent_gets_a_simulators_dict_by_its_keys():
    def task():
        parts = [("z", gym.spaces.Discrete(2)), ("a", gym.spaces.Discrete(2))]
        return Task(gym.spaces.Dict(parts), gym.spaces.Discrete(2))

    agent = tdformer.Agent(task().observation_space, task().action_space)
    for z, a, action in np.random.default_rng(0).integers(2, size=(200, 3)).tolist():
        agent.observe({"z": z, "a": a}, action, float(action == z), {"z": z, "a": a}, True, False)
    log = collect(task, agent, episodes=20, workers=1).log
    assert log["actions"].tolist() == log["observations"][:, 0].tolist()
