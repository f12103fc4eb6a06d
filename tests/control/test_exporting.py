"""An improved policy's module and ONNX file act as the policy whose gain was estimated."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from typer.testing import CliRunner

import tdformer
from tdformer import InputError
from tdformer.cli import app
from tests.helpers.checks import holds, textbook_width


def one_step(reward, action, count=600):
    rng = np.random.default_rng(0)
    rows = {"x": rng.normal(size=count), "kind": rng.choice(["a", "b"], count)}
    rows["action"] = action(rng, count)
    return pd.DataFrame(rows).assign(reward=reward)


def as_tensor(rows):
    return torch.tensor(np.column_stack([rows.x, rows.kind == "b"]), dtype=torch.float32)


@pytest.mark.usefixtures("least_work")
def test_the_onnx_file_the_module_and_the_saved_policy_give_the_same_actions(tmp_path):
    def reward(rows):
        return -((rows.action - rows.x / 2 - (rows.kind == "b")) ** 2)

    rows = one_step(reward, lambda rng, count: rng.uniform(-2, 3, count))
    rows.reward += np.random.default_rng(1).normal(size=len(rows))
    rows.to_csv(log := tmp_path / "log.csv", index=False)
    files = [f"--{flag}={tmp_path / flag}" for flag in ("save", "onnx")]
    flags = ["--gamma=1", "--one-step", "--state=x,kind", *files]
    assert "is better" in CliRunner().invoke(app, ["improve", str(log), *flags]).stdout
    policy, states = tdformer.load_policy(tmp_path / "save"), as_tensor(rows)
    actions = policy(rows[["x", "kind"]])
    assert reward(rows.assign(action=actions[:, 0])).mean() > -0.15  # the log has −2.5
    assert np.array_equal(policy.as_module()(states), actions)
    (exported,) = onnxruntime.InferenceSession(tmp_path / "onnx").run(
        None, {"states": states.numpy()}
    )
    assert np.allclose(exported, actions, atol=1e-5)


def test_a_tables_module_takes_a_mask_and_can_be_exported():
    rng = np.random.default_rng(0)
    state, action = rng.integers(3, size=600), rng.choice([10, 20, 30], 600)
    rows = {"state": state, "action": action, "reward": -abs(action - 11 * state - 9)}
    log = tdformer.load(rows, one_step=True)
    states, mask = torch.arange(3.0)[:, None], torch.tensor([[False, True, True]] * 3)
    module = tdformer.improve(log, 1).policy.as_module()
    assert torch.export.export(module, (states,)).module()(states).tolist() == [10, 20, 30]
    masked = tdformer.improve(log, 1, allowed=lambda x: np.ones((len(x), 3))).policy.as_module()
    assert masked(states, mask).tolist() == [20, 20, 30]
    with pytest.raises(InputError, match="made with a mask"):
        masked(states)


@pytest.mark.usefixtures("least_work")
def test_where_no_action_matters_it_says_not_to_deploy():
    rows = one_step(
        lambda rows: rows.x + np.sin(rows.index), lambda rng, n: rng.integers(2, size=n)
    )
    found = tdformer.improve(tdformer.load(rows, state=["x", "kind"], one_step=True), 1)
    assert holds(found, 0, widest=1.5 * textbook_width(rows.reward.std(), len(rows) / 2))
    assert "do not deploy" in str(found)
