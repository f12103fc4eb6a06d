"""MATLAB's files."""

import h5py
import numpy as np
import pytest
from scipy.io import savemat

import tdformer
from tdformer import InputError

RNG = np.random.default_rng(0)
STATES, ACTIONS, REWARDS = RNG.normal(size=(12, 2)), RNG.normal(size=12), RNG.normal(size=12)
ARRAYS = {"state": STATES, "action": ACTIONS, "reward": REWARDS}


def struct_array(records):
    array = np.empty(len(records), [(name, object) for name in records[0]])
    for i, record in enumerate(records):
        array[i] = tuple(record.values())
    return array


def assert_is_the_log(log):
    assert np.array_equal(log.observations, STATES)
    assert np.array_equal(log.actions[:, 0], ACTIONS)
    assert np.array_equal(log.rewards, REWARDS)


@pytest.mark.parametrize(
    ("variables", "options"),
    [
        (ARRAYS | {"dt": 0.1, "rig": "B", "gains": [1, 2, 3]}, {}),
        (ARRAYS | {"state": STATES.T, "reward": REWARDS[:, None]}, {}),
        (ARRAYS | {"state": np.r_[STATES, [[9, 9]]]}, {}),
        ({"data": ARRAYS, "dt": 0.1}, {}),
        ({"first": ARRAYS | {"reward": ACTIONS}, "second": ARRAYS}, {"sheet": "second"}),
        ({"M": np.c_[STATES, ACTIONS, REWARDS], "dt": 1}, {"names": ["x", "y", "action", "r"]}),
        ({"s": struct_array([{k: x[i] for k, x in ARRAYS.items()} for i in range(12)])}, {}),
        (
            {"s": struct_array([{k: x[i : i + 4] for k, x in ARRAYS.items()} for i in (0, 4, 8)])},
            {},
        ),
    ],
)
def test_the_ways_to_hold_a_log(variables, options, tmp_path):
    savemat(path := tmp_path / "log.mat", variables, do_compression=True)
    assert_is_the_log(tdformer.load(path, **options))


def test_several_structs_need_a_choice(tmp_path):
    savemat(path := tmp_path / "log.mat", {"first": ARRAYS, "second": ARRAYS})
    with pytest.raises(InputError, match=r"structs 'first', 'second'.*--sheet"):
        tdformer.load(path)


def test_a_cell_array_holds_labels(tmp_path):
    arms = np.array(["up", "down"] * 6, object)
    savemat(path := tmp_path / "log.mat", ARRAYS | {"action": arms})
    assert tdformer.load(path).actions.tolist() == arms.tolist()


def test_version_7_3_has_reversed_axes_and_text_behind_references(tmp_path):
    def put(name, array, kind):
        file[name] = np.atleast_2d(array.T)
        file[name].attrs["MATLAB_class"] = np.bytes_(kind)
        return file[name].ref

    sites = ["Zürich"] * 6 + ["Bern"] * 6
    with h5py.File(path := tmp_path / "log.mat", "w", userblock_size=512) as file:
        for name, array in ARRAYS.items():
            put(f"log/{name}", array, "double")
        file["log"].attrs["MATLAB_class"] = np.bytes_("struct")
        put("log/terminated", np.uint8(np.arange(12) % 6 == 5), "logical")
        codes = [np.array([[*map(ord, site)]], np.uint16) for site in sites]
        cells = [put(f"#refs#/{i}", x, "char") for i, x in enumerate(codes)]
        put("log/site", np.array(cells, h5py.ref_dtype), "cell")
    log = tdformer.load(path, keep="site")
    assert_is_the_log(log)
    assert (log.columns["site"].tolist(), log.episodes) == (sites, 2)


def test_a_table_is_refused_with_the_way_to_save_it(tmp_path):
    with h5py.File(path := tmp_path / "log.mat", "w", userblock_size=512) as file:
        file["T"] = np.ones((1, 6), np.uint32)
        file["T"].attrs["MATLAB_class"] = np.bytes_("table")
    with pytest.raises(InputError, match="table2struct"):
        tdformer.load(path)
