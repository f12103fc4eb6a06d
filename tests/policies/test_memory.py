"""Policies with memory or masks, and ONNX files, against plain loops and the real libraries."""

import json
import logging
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch

import tdformer
from tdformer import InputError
from tdformer.policies.calling import UserPolicy
from tdformer.policies.targets import as_target
from tdformer.settings.arguments import Settings
from tdformer.tasks import collect
from tests.helpers.checks import holds, textbook_width
from tests.helpers.decisions import steering

RNG = np.random.default_rng(0)


def cued(episodes=600):
    """A cue shows at the first of three steps, and the last pays for the action that names it."""
    rng = np.random.default_rng(0)
    cue, action = rng.integers(2, size=(episodes, 1)), rng.integers(2, size=(episodes, 3))
    step = np.tile(np.arange(3), (episodes, 1))
    log = {"state": np.where(step, 1 + step, cue), "action": action, "terminated": step == 2}
    log |= {"reward": 1.0 * (step == 2) * (action == cue), "propensity": np.full(step.shape, 0.5)}
    return {name: x.ravel() for name, x in log.items()}


def recalling(observations, memory):
    memory = observations[:, 0] if memory is None else memory
    return memory, memory


@pytest.mark.usefixtures("least_work")
def test_weights_carry_a_memory_that_no_state_shows(tmp_path):
    result = tdformer.evaluate(cued(), 1, policy=recalling, quick=True)
    assert holds(result, 1, widest=textbook_width(0.5, 600))
    assert result.interval[0] > 0.8
    assert "td" not in result.estimates
    result.save(tmp_path / "result")
    assert tdformer.load_result(tmp_path / "result").to_dict() == result.to_dict()
    tdformer.write_report(result, cued(), tmp_path / "page")
    with pytest.raises(InputError, match="a state alone has no value"):
        result.predict([[0]])
    with pytest.raises(InputError, match="TD cannot carry"):
        tdformer.evaluate(cued(), 1, policy=recalling, estimator="td")


@pytest.mark.usefixtures("modest_work")
def test_rollouts_carry_the_memory():
    """The policy keeps pushing against where it started, which is far worse than forgetting."""

    def stubborn(observations, memory):
        memory = {"first": observations} if memory is None else memory
        return -0.5 * memory["first"], memory

    log = steering(discrete=False, episodes=80, steps=15)
    fitted, x = tdformer.fit(log, 0.85, quick=True), log["state"][::15].repeat(100)
    first, truth = x, 0
    for step in range(50):
        truth -= 0.85**step * np.mean(x**2)
        x = 0.8 * x - 0.25 * first + 0.1 * np.random.default_rng(step).normal(size=len(x))
    found = fitted.compare({"own": stubborn, "wiped": lambda x: stubborn(x, None)[0]}).results
    assert found["own"].estimator == "model"
    assert holds(found["own"], truth, widest=0.75 * abs(truth))
    assert found["own"].value == pytest.approx(truth, rel=0.2)
    assert not holds(found["wiped"], truth)


class Cell(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = torch.nn.GRUCell(1, 1)

    def forward(self, x, hidden=None):
        return (hidden := self.cell(x, hidden)), hidden


class Stacked(torch.nn.Module):
    """It takes sequences. Its memory is (2, N, 3), so few episodes look like another axis."""

    def __init__(self, batch_first):
        super().__init__()
        self.lstm, self.head = (
            torch.nn.LSTM(1, 3, 2, batch_first=batch_first),
            torch.nn.Linear(3, 1),
        )

    def forward(self, x, state):
        outputs, state = self.lstm(x, state)
        return self.head(outputs), state


def decided(policy, log):
    """Return the policy's action at each row of the log, as the estimators ask for them."""
    fitted = tdformer.Evaluator._of(log, Settings(gamma=0.5))
    fit = fitted._fit(True, fitted._settings)
    batch = fit.log.sample
    found = as_target(policy, fit.log, fit.settings, False).decide(batch)
    actions = found.mean.argmax(dim=1) if found.draws is None else found.draws[found.index][:, 0]
    return actions[batch.sources][batch.row[batch.sources].argsort()].numpy()


def uneven(discrete=False):
    """Episodes of 9, 4, 14 and 1 steps, which are too few to stay whole in the folds."""
    log = steering(discrete, episodes=1, steps=28)
    log["truncated"][[8, 12, 26]] = True
    return log | {"action": log["action"].clip(min=0)} if discrete else log


def looped(step, log):
    memory, actions = None, []
    for state, ends in zip(log["state"], log["truncated"], strict=True):
        action, memory = step(np.float32([[state]]), memory)
        actions.append(np.ravel(action)[0])
        memory = None if ends else memory
    return actions


@torch.no_grad()
@pytest.mark.parametrize("make", [Cell, lambda: Stacked(True), lambda: Stacked(False)])
def test_a_recurrent_module_follows_each_logged_episode_as_a_loop_does(make):
    module, shape = make(), (1, 1) if make is Cell else (1, 1, 1)
    expected = looped(lambda x, memory: module(torch.tensor(x).view(shape), memory), uneven())
    assert decided(module, uneven()) == pytest.approx(expected, abs=1e-6)


class Line(gym.Env):
    def __init__(self, observations=None, actions=None):
        self.observation_space = observations or gym.spaces.Box(-9, 9, (1,))
        self.action_space = actions or gym.spaces.Box(-9, 9, (1,))

    def reset(self, seed=None, options=None):
        return np.float32([1]), {}

    def step(self, action):
        return np.float32([0]), 0.0, False, False, {}


def test_recurrent_ppo_keeps_its_memory_along_the_log_and_in_a_simulator():
    from sb3_contrib import RecurrentPPO

    model = RecurrentPPO("MlpLstmPolicy", Line(), policy_kwargs={"lstm_hidden_size": 4}, seed=0)

    def step(observations, memory):
        return model.predict(observations, state=memory, deterministic=True)

    expected = looped(step, uneven())
    for form in (model, step):
        assert decided(form, uneven()) == pytest.approx(expected, rel=1e-3, abs=1e-8)
    log = collect(Line, model, episodes=2, max_steps=4, workers=1).log
    expected = looped(step, {"state": log["observations"][:, 0], "truncated": log["timeouts"]})
    assert log["actions"][:, 0] == pytest.approx(expected, rel=1e-3, abs=1e-8)
    with pytest.raises(InputError, match="no true value"):
        collect(Line, model, episodes=1, max_steps=2, true_values=1, gamma=0.5, workers=1)


def test_maskable_ppo_gets_the_masks_in_its_observation_or_asks_for_them():
    from sb3_contrib import MaskablePPO

    bare = MaskablePPO("MlpPolicy", Line(actions=gym.spaces.Discrete(2)))
    with pytest.raises(InputError, match=r"action_masks=masks\(o\)"):
        tdformer.evaluate(uneven(True), 0.5, policy=bare)
    space = gym.spaces.Dict(x=gym.spaces.Box(-9, 9, (1,)), action_mask=gym.spaces.MultiBinary(3))
    model = MaskablePPO("MultiInputPolicy", Line(space, gym.spaces.Discrete(3)))
    allowed, names = np.arange(30) % 3, ["x", *(f"action_mask_{i}" for i in range(3))]
    observations = np.column_stack([np.linspace(-1, 1, 30), np.eye(3)[allowed]])
    assert UserPolicy(model, names)(observations, RNG).tolist() == allowed.tolist()


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (lambda x, memory: x, r"pair \(actions, memory\)"),
        (lambda x, memory: (x, np.zeros(7)), "a row for each observation"),
        (lambda x, memory: (x, x.tolist()), "a row for each observation"),
    ],
)
def test_a_memory_that_cannot_be_carried_is_refused(policy, message):
    with pytest.raises(InputError, match=message):
        tdformer.evaluate(uneven(), 0.5, policy=policy)


def test_a_second_argument_with_a_default_is_no_memory():
    assert not any(UserPolicy(x).has_memory for x in (lambda x, k=2: x, lambda x, rng: x))


def exported(module, path, *inputs, any_rows=True):
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    shapes = [{0: torch.export.Dim("rows")}] * len(inputs) if any_rows else None
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module.eval(), inputs, path, dynamic_shapes=shapes, verbose=False)
    return path


@torch.no_grad()
@pytest.mark.parametrize("rows", [1, 2])
def test_an_onnx_file_with_memory_acts_as_its_module(rows, tmp_path):
    module, example = Cell(), [torch.zeros(rows, 1) for _ in range(2)]
    path = exported(module, tmp_path / "actor.onnx", *example, any_rows=rows > 1)
    assert decided(path, uneven()) == pytest.approx(decided(module, uneven()), abs=1e-5)


def test_an_onnx_file_is_a_policy_in_python_and_on_the_command_line(run):
    log = cued(200) | {"terminated": np.ones(600, bool)}
    pd.DataFrame(log).to_csv("log.csv", index=False)
    module = torch.nn.Sequential(torch.nn.Linear(1, 2), torch.nn.Softmax(dim=1))
    exported(module, "actor.onnx", torch.zeros(2, 1))
    expected = tdformer.evaluate(log, 1, policy=module).value
    assert tdformer.evaluate(log, 1, policy="actor.onnx").value == pytest.approx(expected)
    printed = run("compare", "log.csv", "--gamma", 1, "--policy", "new=actor.onnx", "--json").out
    assert json.loads(printed)["results"]["new"]["value"] == pytest.approx(expected)
    Path("bad.onnx").write_text("import os")
    for name in ("bad.onnx", "absent.onnx"):
        refused = run("evaluate", "log.csv", "--gamma", 1, "--policy", name)
        assert (refused.status, "cannot be read as ONNX" in refused.err) == (2, True)
    with pytest.raises(InputError, match="Name the columns that it was trained on"):
        tdformer.evaluate(log | {"state_2": log["state"]}, 1, policy=Path("actor.onnx"))


def test_an_improved_policy_comes_back_from_onnx_with_its_text(run):
    """The second log lacks the first label, so places among its own labels would be wrong."""
    rng = np.random.default_rng(0)
    state, action = rng.choice(["a", "b", "c"], 600), rng.choice(["left", "right"], 600)
    log = pd.DataFrame({"state": state, "action": action, "terminated": True})
    log["reward"] = 1.0 * ((state == "b") == (action == "left"))
    log.to_csv("log.csv", index=False)
    run("improve", "log.csv", "--gamma", 1, "--onnx", "new.onnx")
    assert tdformer.evaluate(log[state != "a"], 1, policy="new.onnx").value == pytest.approx(1)
    exported(torch.nn.Linear(1, 1), "other.onnx", torch.zeros(2, 1))
    with pytest.raises(InputError, match="reads numbers, and the log's state has text"):
        tdformer.evaluate(log, 1, policy="other.onnx")
