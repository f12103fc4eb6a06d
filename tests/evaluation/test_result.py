"""Predicting, saving and loading."""

import errno
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors
import safetensors.numpy

import tdformer
from tdformer import InputError
from tests.helpers.processes import autoregression, walk

STATES = pd.DataFrame({"x": [0.1, -1.0, 0.7], "y": [0.0, 0.5, 2.0]})


@pytest.fixture(scope="module")
def result():
    log = autoregression(episodes=8)
    x, y = log["observations"].T
    return tdformer.evaluate({"x": x, "y": y, "reward": x + y, "timeouts": log["timeouts"]}, 0.9)


@pytest.fixture
def path(tmp_path, result):
    result.save(tmp_path / "critic.safetensors")
    return tmp_path / "critic.safetensors"


def test_states_are_matched_by_name_or_by_position(result):
    values = result.predict(STATES.to_numpy())
    assert (values.shape, values.dtype) == ((3,), np.float64)
    assert np.array_equal(result.predict(STATES[["y", "x"]].assign(other=1)), values)
    assert np.array_equal(result.predict(pd.DataFrame(STATES.to_numpy())), values)
    assert result.predict([0.1, 0.0]) == pytest.approx(values[:1])
    assert result.predict(np.empty((0, 2))).shape == (0,)


@pytest.mark.parametrize(
    ("states", "message"),
    [
        (np.ones((4, 3)), "3 state columns, but the log's states have 2.*'x', 'y'"),
        (np.ones(5), "5 state columns"),
        (STATES[["x"]], "no column 'y'"),
        ([[0, 1], [np.nan, 1]], "NaN in row 1"),
        ([[0, 1], [1]], "differ in length"),
    ],
)
def test_bad_states_are_refused(result, states, message):
    with pytest.raises(InputError, match=message):
        result.predict(states)


def test_a_saved_kernel_result_is_identical(result, path):
    loaded = tdformer.load_result(path)
    path.write_bytes(b"")
    assert loaded.to_dict() == result.to_dict()
    assert (loaded.interval, loaded.warnings) == (result.interval, result.warnings)
    assert np.array_equal(loaded.predict(STATES), result.predict(STATES))


def test_a_saved_table_with_text_states_and_no_upper_bound_is_identical(tmp_path):
    log, names = walk(), np.array(["", "α", "b", "=c", "d d", "e"])
    result = tdformer.evaluate(log | {"state": names[log["state"]], "reward": log["step"]}, 1)
    result.save(tmp_path / "table")
    loaded = tdformer.load_result(tmp_path / "table")
    assert np.array_equal(loaded.predict(names[1:]), result.predict(names[1:]))


@pytest.mark.parametrize(
    ("stop", "message"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), r"No space.*critic\.safetensors"),
        (KeyboardInterrupt(), None),
    ],
)
def test_a_full_disk_or_ctrl_c_leaves_only_the_earlier_file(
    result, path, monkeypatch, stop, message
):
    def stopped(_):
        raise stop

    path.write_bytes(b"earlier")
    monkeypatch.setattr(os, "fsync", stopped)
    with pytest.raises(type(stop), match=message):
        result.save(path)
    assert path.read_bytes() == b"earlier"
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"version": "7"}, "version '7'.*Upgrade"), ({"format": "pt"}, "not a tdformer result")],
)
def test_other_versions_and_other_files_are_refused(path, changes, message):
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    assert metadata["version"] == "6"
    tensors = safetensors.numpy.load(path.read_bytes())
    path.write_bytes(safetensors.numpy.save(tensors, metadata | changes))
    with pytest.raises(InputError, match=message):
        tdformer.load_result(path)


@pytest.mark.parametrize("damage", [lambda b: b[:-9], lambda b: b[:-1] + bytes([b[-1] ^ 1])])
def test_a_damaged_file_is_refused(path, damage):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match="damaged"):
        tdformer.load_result(path)


@pytest.mark.parametrize(
    ("name", "value", "states", "values"),
    [
        ("tabular-v1", 0.6666666666666665, ["a", "e"], [0.1111111111111111, 0.9506903353057198]),
        ("kernel-v1", 1.962364220954873, [[0, 0], [1, -1]], [1.8991900429831219, 4.66237434326878]),
    ],
)
def test_files_of_every_released_version_still_open(name, value, states, values):
    result = tdformer.load_result(Path(__file__).parents[1] / f"stored/{name}.safetensors")
    assert result.value == value
    assert result.predict(states) == pytest.approx(values, rel=1e-9)


@pytest.mark.parametrize(
    ("name", "log", "value"),
    [
        ("tabular-sums-v1", walk(20, 1), 0.35793397011432937),
        ("kernel-sums-v1", autoregression(6, 4, 1), 8.718453079911882),
    ],
)
def test_stored_sums_of_every_released_version_still_take_new_episodes(name, log, value):
    result = tdformer.load_result(Path(__file__).parents[1] / f"stored/{name}.safetensors")
    assert result.update(log).value == pytest.approx(value, rel=1e-7)
