"""Tianshou's plain buffers, which may be filled or saved without their usual counters."""

import pickle

import h5py
import numpy as np
import pytest

import tdformer


@pytest.mark.parametrize("was_loaded", [False, True])
@pytest.mark.parametrize(
    ("size", "next_slot", "last_index", "oldest"),
    [(12, 0, 0, 0), (8, 8, 7, 0), (12, 4, 3, 4)],
    ids=["from_data", "part full", "wrapped"],
)
def test_a_buffer_is_read_from_its_oldest(
    size, next_slot, last_index, oldest, was_loaded, tmp_path
):
    slots = np.arange(12)
    ends = slots % 4 == 3
    arrays = {"obs": slots + 0.5, "rew": 1.0 * slots, "terminated": ends, "done": ends}
    with h5py.File(path := tmp_path / "buffer.h5", "w") as file:
        for name, cells in arrays.items():
            file[f"_meta/{name}"] = cells
            file[f"_meta/{name}"].attrs["__data_type__"] = "ndarray"
        file["last_index"] = [last_index]
        for name, count in {"maxsize": 12, "_size": size, "_insertion_idx": next_slot}.items():
            if was_loaded:
                file[name] = np.frombuffer(pickle.dumps(np.int64(count)), np.byte)
                file[name].attrs["__data_type__"] = "int64"
            else:
                file.attrs[name] = count
    log = tdformer.load(path)
    assert log.rewards.tolist() == np.roll(slots[:size], -oldest).tolist()
    assert log.episodes == size // 4
    assert any("wrapped" in note for note in log.assumptions) == bool(oldest)
