"""Buffers, models and environments that Stable-Baselines3, TorchRL, Minari and Gymnasium made."""

import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import tdformer
from tdformer.tasks import collect
from tests.helpers.walks import STREAMED


class Paid(gym.Env):
    """One step, which pays the action. Its observations are far from standardised."""

    def __init__(self, low=-2.0, high=2.0, nested=False):
        self.action_space, box = gym.spaces.Box(low, high), gym.spaces.Box(0, 100, (2,))
        parts = [("place", box), ("kind", gym.spaces.Discrete(3))]
        self.observation_space = gym.spaces.Dict(parts) if nested else box

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        place = self.np_random.uniform(40, 60, 2).astype(np.float32)
        nested = {"place": place, "kind": int(self.np_random.integers(3))}
        self.state = nested if self.observation_space.shape is None else place
        return self.state, {}

    def step(self, action):
        return self.state, float(action[0]), True, False, {}


def explored(env, policy="MlpPolicy"):
    """An untrained model, with a buffer of random actions."""
    options = {"policy_kwargs": {"net_arch": [8]}, "buffer_size": 1000, "seed": 0}
    return SAC(policy, env, learning_starts=1000, **options).learn(600)


def simulated(model, episodes=400):
    env = model.get_env()
    states = env.reset()
    for _ in range(episodes):
        actions = model.predict(states, deterministic=True)[0]
        states = env.step(actions)[0]
        yield actions[0, 0]


@pytest.mark.parametrize("limits", [(-2, 2), (0, 1), (-0.4, 0.4)])
def test_a_buffers_actions_are_in_the_environments_units(limits):
    log = tdformer.load(explored(Paid(*limits)).replay_buffer)
    assert log.actions[:, 0] == pytest.approx(log.rewards, abs=1e-6)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.usefixtures("modest_work")
def test_a_model_is_shown_what_it_was_trained_on(nested):
    keys = {"norm_obs_keys": ["place"]} if nested else {}
    env = VecNormalize(DummyVecEnv([lambda: Paid(nested=nested)]), **keys)
    model = explored(env, "MultiInputPolicy" if nested else "MlpPolicy")
    env.training, truth = False, np.mean(list(simulated(model)))
    result = tdformer.evaluate(model.replay_buffer, 0.9, policy=model, estimator="td")
    assert result.value == pytest.approx(truth, abs=0.06)
    collected = collect(lambda: Paid(nested=nested), model, episodes=400, workers=1)
    assert collected.log["rewards"].mean() == pytest.approx(truth, abs=0.06)


def test_a_model_that_was_loaded_without_its_normalisation_is_refused(tmp_path):
    model = PPO(
        "MlpPolicy", VecNormalize(DummyVecEnv([Paid])), n_steps=64, n_epochs=1, device="cpu"
    )
    model.learn(64).save(tmp_path / "model")
    with pytest.raises(tdformer.InputError, match=r"VecNormalize\.load"):
        collect(Paid, PPO.load(tmp_path / "model", device="cpu"), episodes=1, workers=1)


def guesses(one_hot):
    state, action = np.random.default_rng(0).integers(2, size=(2, 400))
    logged = np.eye(2, dtype=one_hot)[action] if one_hot else action
    return {"state": state, "action": logged, "reward": action, "done": np.ones(400, bool)}


@pytest.mark.parametrize("kind", [int, float])
@pytest.mark.parametrize("answer", [[0.0, 1.0], [0, 1], 1])
def test_one_hot_actions_go_by_the_place_of_their_one(kind, answer):
    result = tdformer.evaluate(guesses(kind), 0.9, policy=lambda o: np.array([answer] * len(o)))
    assert result.value == pytest.approx(1)


def test_a_module_that_starts_with_an_embedding_is_given_ids():
    module = torch.nn.Sequential(torch.nn.Embedding.from_pretrained(torch.eye(2).flip(0)))
    log = guesses(None)
    assert tdformer.evaluate(log, 0.9, policy=module).value == pytest.approx(
        1 - log["state"].mean()
    )


def test_the_smallest_of_nested_time_limits_holds():
    def task():
        return gym.wrappers.TimeLimit(gym.make("Pendulum-v1"), 7)

    assert len(collect(task, episodes=2, workers=1).log["rewards"]) == 14


@pytest.fixture(scope="module")
def rollout():
    with warnings.catch_warnings(action="ignore"):
        from torchrl.envs import GymEnv, SerialEnv

        env = SerialEnv(8, lambda: GymEnv("CartPole-v1"))
        env.set_seed(0)
        return env.rollout(200, break_when_any_done=False, break_when_all_done=True).contiguous()


@pytest.mark.parametrize("form", ["itself", "flat keys", "h5", "memmap", "buffer"])
@pytest.mark.usefixtures("least_work")
def test_a_torchrl_rollout_has_one_episode_for_each_environment(rollout, form, tmp_path):
    from torchrl.data import LazyTensorStorage, ReplayBuffer

    source = {"itself": rollout, "flat keys": rollout.flatten_keys(), "h5": tmp_path / "a.h5"}
    if form == "h5":
        rollout.to_h5(source["h5"]).close()
    elif form == "memmap":
        rollout.memmap(tmp_path)
    elif form == "buffer":
        buffer = ReplayBuffer(storage=LazyTensorStorage(5000))
        buffer.extend(rollout.reshape(-1))
        buffer.dumps(tmp_path)
    lengths = rollout["next", "done"][..., 0].int().argmax(dim=1) + 1
    for evaluate in (tdformer.evaluate, STREAMED.evaluate):
        result = evaluate(source.get(form, tmp_path), 1)
        assert (result.episodes, result.logged_return) == (8, lengths.double().mean())
    assert tdformer.load(source.get(form, tmp_path)).action_labels == ((1, 0), (0, 1))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("storage", ["hdf5", "arrow", "parquet"])
def test_minari_tuples_are_in_numeric_order_and_small_grids_are_kept(
    storage, tmp_path, monkeypatch
):
    import minari
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    grid = gym.spaces.Box(0, 10, (16, 16, 3), np.uint8)
    space = gym.spaces.Tuple([*[gym.spaces.Discrete(20)] * 11, grid])
    observations = (*(np.full(3, i) for i in range(11)), np.full((3, *grid.shape), 7, np.uint8))
    ends = {"terminations": [False, True], "truncations": [False, False]}
    episode = EpisodeBuffer(
        observations=observations, actions=np.zeros(2, int), rewards=[0, 1], **ends
    )
    spaces = {"observation_space": space, "action_space": gym.spaces.Discrete(2)}
    minari.create_dataset_from_buffers("grid-v0", [episode], **spaces, data_format=storage)
    assert tdformer.load("grid-v0").observations[0].tolist() == [*range(11), *[7] * 768]


def test_jpeg_files_of_equal_length_are_not_a_state(tmp_path):
    """Minari 0.5.3 stores even a small grid so."""
    import h5py
    from PIL import Image

    Image.new("RGB", (16, 16)).save(tmp_path / "frame.jpg")
    with h5py.File(tmp_path / "log.hdf5", "w") as file:
        episode = file.create_group("episode_0")
        episode["observations/grid"] = [np.fromfile(tmp_path / "frame.jpg", np.uint8)] * 3
        episode["observations/speed"] = [0.5, 1.5, 2.5]
        episode["rewards"], episode["terminations"] = [0.0, 1.0], [False, True]
    assert tdformer.load(tmp_path / "log.hdf5").observations.ravel().tolist() == [0.5, 1.5]
