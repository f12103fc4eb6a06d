"""`tdformer learn` loses no step, however it ends."""

import errno
import json
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import pytest

import tdformer
from tdformer.support import files as _files


class Chain(gym.Env):
    """It calls `trouble` in its twentieth step."""

    observation_space, action_space = gym.spaces.Discrete(3), gym.spaces.Discrete(2)

    def __init__(self, trouble):
        self.trouble, self.steps = trouble, 0

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        self.steps += 1
        if self.steps == 20:
            self.trouble()
        return self.steps % 3, float(action), self.steps % 3 == 0, False, {}


@pytest.fixture
def learn(run, monkeypatch):
    def learn(*flags, trouble=lambda: None):
        spec = gym.envs.registration.EnvSpec("Chain-v0", lambda: Chain(trouble))
        monkeypatch.setitem(gym.registry, spec.id, spec)
        return run("learn", spec.id, "--steps=30", "--test-episodes=0", *flags)

    return learn


@pytest.fixture(params=["SIGINT", "SIGTERM", "SIGHUP"])
def number(request):
    """A signal that ends a process, whatever the process that runs the tests does with it."""
    if not hasattr(signal, request.param):
        pytest.skip("this system has no such signal")
    number = getattr(signal, request.param)
    before = signal.signal(number, signal.SIG_DFL)
    yield number
    signal.signal(number, before)


def steps_in(path):
    return len(tdformer.load(path) if path.endswith(".csv") else tdformer.load_agent(path).log)


def test_a_signal_ends_the_run_and_a_second_does_not_stop_the_saving(learn, number, monkeypatch):
    def send(*_):
        signal.raise_signal(number)

    monkeypatch.setattr(_files.os, "fsync", send)
    assert learn("--save=agent", "--out=log.csv", trouble=send).status == 128 + number
    assert steps_in("agent") == steps_in("log.csv") == 19
    assert signal.getsignal(number) == signal.SIG_DFL


def test_an_ignored_signal_stays_ignored(learn, number):
    signal.signal(number, signal.SIG_IGN)
    assert learn("--save=agent", trouble=lambda: signal.raise_signal(number)).status == 0
    assert steps_in("agent") == 30


def test_steps_outlast_an_error_in_the_task(learn):
    with pytest.raises(ZeroDivisionError):
        learn("--save=agent", "--out=log.csv", trouble=lambda: 1 / 0)
    assert steps_in("agent") == steps_in("log.csv") == 19


@pytest.mark.parametrize(("fails", "kept"), [("agent", "log.csv"), ("log.csv", "agent")])
def test_each_file_is_written_though_the_other_fails(learn, fails, kept, monkeypatch):
    write = _files._replace

    def on_a_full_disk(target, content):
        if target.name == fails:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(target, content)

    monkeypatch.setattr(_files, "_replace", on_a_full_disk)
    ended = learn("--save=agent", "--out=log.csv")
    assert (ended.status, "No space left" in ended.err, steps_in(kept)) == (1, True, 30)


def test_a_stored_agent_is_replaced_only_by_its_successor_or_on_request(learn):
    learn("--save=agent")
    learn("--save=other")
    learn("--resume=agent", f"--save={Path('agent').resolve()}")
    for flags in ([], ["--resume=other"]):
        refused = learn("--save=agent", *flags)
        assert (refused.status, "--overwrite" in refused.err, steps_in("agent")) == (2, True, 60)
    learn("--save=agent", "--overwrite")
    assert steps_in("agent") == 30


def test_the_flags_give_a_baseline_its_band_and_what_is_unsafe_also_on_resuming(run, monkeypatch):
    guards = SimpleNamespace(hold=lambda o: 0 * o[:, :1] + 1, always=lambda o: o[:, 0] < 2)
    monkeypatch.setitem(sys.modules, "guards", guards)
    command = ["learn", "Pendulum-v1", "--steps=60", "--test-episodes=0", "--json"]
    baseline = "--baseline=guards:hold"
    run(*command, baseline, "--max-deviation=0.01", "--save=agent")
    assert "had baseline=" in run(*command, "--resume=agent").err
    assert "as in 0.5,2" in run(*command, baseline, "--max-deviation=half").err
    run(*command, baseline, "--resume=agent", "--out=log.csv")
    assert 0.001 < abs(tdformer.load("log.csv").actions - 1).max() <= 0.01
    ended = run(*command, baseline, "--resume=agent", "--unsafe=guards:always")
    assert json.loads(ended.out)["unsafe_steps"] == 60
