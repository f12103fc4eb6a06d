"""An improved policy acts alike as itself, as a module and as an ONNX file, in any log."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch

import tdformer
from tdformer import InputError
from tdformer.policies.calling import UserPolicy
from tdformer.policies.names import places_of
from tdformer.policies.onnx import files
from tdformer.tasks import collect
from tests.policies.common import Task, ask

RELEASED_FILE = Path(__file__).parents[1] / "stored" / "policy-table-a74a473.onnx"


def table(x=(0, 1), actions=(0, 1), count=400):
    """The action in the same place as x pays 1, whatever y is."""
    place, y, taken = np.random.default_rng(0).integers(2, size=(3, count))
    columns = {"x": np.take(x, place), "y": y, "action": np.take(actions, taken)}
    return pd.DataFrame(columns | {"reward": 1.0 * (place == taken)})


def loaded(rows, **options):
    return tdformer.load(rows, one_step=True, action_type="discrete", **options)


def forms(log, folder, **options):
    policy = tdformer.improve(log, 1, **options).policy
    module = policy.as_module()
    (folder / "new.onnx").write_bytes(files.as_bytes(module, module.examples(), module.interface))
    return policy, module, folder / "new.onnx"


def value(log, policy):
    return tdformer.evaluate(log, 1, policy=policy).value


def test_columns_go_by_their_names_and_actions_come_back_exactly(tmp_path):
    rows = table(x=(20240100, 20240101), actions=(0.1, 0.3))
    rows["z"] = rows.y + 1
    for policy in forms(loaded(rows, state=["x", "y"]), tmp_path):
        assert value(loaded(rows, state=["y", "z", "x"]), policy) == pytest.approx(1)
        renamed = rows.rename(columns={"x": "X"})
        assert value(loaded(renamed, state=["y", "X"]), policy) == pytest.approx(1)
        with pytest.raises(InputError, match="'x'"):
            value(loaded(rows, state=["z", "y"]), policy)


def test_guessed_text_and_text_actions_travel_with_it(tmp_path):
    rows = table(x=("b", "a"), actions=("right", "left"))
    for policy in forms(loaded(rows), tmp_path):
        assert value(loaded(rows), policy) == pytest.approx(1)
        assert value(loaded(rows[rows.x == "b"], state=["x", "y"]), policy) == pytest.approx(1)


def test_a_lone_column_is_not_taken_for_another():
    policy = tdformer.improve(loaded(table(), state="x"), 1).policy
    for form in (policy, policy.as_module()):
        assert value(loaded(table().rename(columns={"x": "state"})), form) == pytest.approx(1)
        assert value(loaded(table(), state=["y", "x"]), form) == pytest.approx(1)
        with pytest.raises(InputError, match="reads 'x', and the state has 'y'"):
            value(loaded(table(), state="y"), form)


def test_a_simulators_dict_is_matched_by_its_keys():
    def task():
        bit = gym.spaces.Discrete(2)
        return Task(gym.spaces.Dict([("y", bit), ("x", gym.spaces.Discrete(2))]), bit)

    rows = table().rename(columns={"x": "obs.x", "y": "obs.y"})
    policy = tdformer.improve(loaded(rows, state=["obs.x", "obs.y"]), 1).policy
    for form in (policy, policy.as_module()):
        log = collect(task, form, episodes=20, workers=1).log
        assert log["actions"].tolist() == log["observations"][:, 1].tolist()


def test_flags_of_empty_cells_are_zero_in_a_log_that_has_none():
    rows = table()
    gappy = rows.assign(y=rows.y.where(rows.index % 5 > 0))
    policy = tdformer.improve(loaded(gappy, state=["x", "y"], missing="carry"), 1).policy
    assert value(loaded(rows, state=["y", "x"]), policy.as_module()) == pytest.approx(1)


@pytest.mark.parametrize("x", [(2**24, 2**24 + 1), (2**50, 2**50 + 1), (1e6 + 0.01, 1e6 + 0.02)])
def test_a_module_tells_apart_what_float32_cannot_or_says_so(x):
    module = tdformer.improve(loaded(table(x), state="x"), 1).policy.as_module()
    states = torch.from_numpy(np.array(x)[:, None])
    assert module(states).tolist() == module(states.double()).tolist() == [0, 1]
    with pytest.raises(InputError, match="Give them as float64"):
        module(states.float())
    with pytest.raises(InputError, match="keep its type"):
        module.float()(states)


def test_a_file_with_history_remembers_the_earlier_observations(tmp_path):
    """The action that repeats the observation before pays."""
    rng = np.random.default_rng(0)
    x, action = rng.integers(2, size=(2, 200, 4))
    before = np.column_stack([x[:, 0], x[:, :-1]])
    log = {"x": x, "action": action, "reward": 1.0 * (action == before)}
    log["terminated"] = np.tile(np.arange(4) == 3, (200, 1))
    log = tdformer.load({name: column.ravel() for name, column in log.items()}, state="x")
    for form in forms(log, tmp_path, history=2)[1:]:
        policy, memory = UserPolicy(form, ["x"]), None
        for step in range(4):
            actions, memory = policy.step(x[:, step, None], memory, rng)
            assert actions.tolist() == before[:, step].tolist()


def test_a_released_file_has_no_names_and_says_which_order_it_takes():
    """It was made from `table(("b", "a"), (0.1, 0.3))`, whose state was guessed as y and x."""
    log = loaded(table(("b", "a"), (0.1, 0.3)))
    with pytest.warns(UserWarning, match="given 'y', 'x' in that order"):
        assert value(log, RELEASED_FILE) == pytest.approx(1)
    swapped = np.array([["a", 0]], dtype=object)
    with pytest.warns(UserWarning, match="order"), pytest.raises(InputError, match="has text"):
        ask(RELEASED_FILE, swapped, ["x", "y"])


@pytest.mark.parametrize(
    ("wanted", "names", "places"),
    [
        ("observations[0] observations[1]", "obs_1 obs_0", [1, 0]),
        ("observations[0] observations[1]", "b a", [0, 1]),
        ("a b", "state[0] state[1]", [0, 1]),
        ("obs/pos[0] obs/pos[1]", "goal Pos_1 Pos_0", [2, 1]),
        ("A a", "a A", [1, 0]),
        ("t1 t2", "p1 p2", None),
        ("obs[0] obs[1]", "obs[0] obs[1] obs[2]", None),
        ("obs_0 obs_1", "obs_0 obs_1 obs_2", None),
    ],
)
def test_names_are_matched_unless_they_say_nothing(wanted, names, places):
    if places is None:
        with pytest.raises(InputError, match="The policy reads"):
            places_of(wanted.split(), names.split())
    else:
        assert places_of(wanted.split(), names.split()) == places
