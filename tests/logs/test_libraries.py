"""Logs as other libraries lay them out are read with no options."""

import base64
import json
import pickle

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

import tdformer
from tests.helpers.walks import assert_read_as, vectors, walks

pytestmark = pytest.mark.usefixtures("least_work")

TABLE = walks(limit=12)


def rllib(table):
    columns = {"eps_id": table.episode * 7919 % 1000, "agent_index": 0 * table.step}
    columns |= {"obs": vectors(table), "new_obs": vectors(table, "next_obs")}
    columns |= {"actions": table.action, "rewards": table.reward, "state_in_0": table.step}
    columns |= {"terminateds": table.terminated, "truncateds": table.truncated}
    return {
        name: x.tolist() for name, x in (columns | {"action_prob": table.step * 0 + 0.5}).items()
    }


@pytest.mark.parametrize("shuffled", [False, True])
def test_rllib_episodes_go_on_across_parquet_shards(tmp_path, shuffled):
    table = TABLE.sort_values("step", kind="stable") if shuffled else TABLE
    for i in range(0, len(table), 25):
        pyarrow.parquet.write_table(pa.table(rllib(table[i : i + 25])), tmp_path / f"{i}.parquet")
    log = assert_read_as(TABLE, tmp_path, streams=not shuffled)
    assert "'action_prob'" in " ".join(log.assumptions)


@pytest.mark.parametrize("wrapped", [False, True])
def test_rllib_writes_a_batch_of_steps_on_each_line(tmp_path, wrapped):
    batches = [{"type": "SampleBatch"} | rllib(TABLE[i : i + 50]) for i in range(0, len(TABLE), 50)]
    if wrapped:
        batches = [{"type": "MultiAgentBatch", "policy_batches": {"default": x}} for x in batches]
    (tmp_path / "output-0.json").write_text("\n".join(map(json.dumps, batches)))
    assert_read_as(TABLE, tmp_path)


def test_packed_observations_are_refused_unopened():
    packed = base64.b64encode(pickle.dumps(np.zeros(2), protocol=4)).decode()
    with pytest.raises(tdformer.InputError, match=r"pickle.*output_compress_columns"):
        tdformer.load(rllib(TABLE) | {"obs": [packed] * len(TABLE)})


def test_the_length_of_a_file_is_not_advised_as_a_time_limit(tmp_path):
    table = walks(episodes=12, limit=60, goal=np.inf)
    table = table[["obs_0", "obs_1", "reward"]].assign(done=table.truncated)
    for i in range(0, len(table), 20):
        table[i : i + 20].to_csv(tmp_path / f"{i}.csv", index=False)
    (warning,) = tdformer.load(tmp_path).warnings
    assert (warning.code, "time_limit=20" in warning.message) == ("cut_in_parts", False)


def reagent(row):
    state, after = ({"10": b, "2": a} for a, b in (row[3:5], row[7:9]))
    fields = {"mdp_id": f"m{row.episode}", "sequence_number": 3 * row.step, "step": 1}
    fields |= {"state_features": state, "next_state_features": dict(reversed(after.items()))}
    fields |= {"action": {str(row.action + 4): 1.0}, "reward": row.reward, "time_diff": 3}
    return fields | {"not_terminal": not row.terminated}


@pytest.mark.parametrize("ending", ["json", "parquet"])
def test_reagent_rows_are_shuffled_and_nested(tmp_path, ending):
    rows = [reagent(row) for row in TABLE.sample(frac=1, random_state=0).itertuples()]
    if ending == "json":
        (tmp_path / "log.json").write_text("\n".join(map(json.dumps, rows)))
    else:
        kinds = {name: pa.array([row[name] for row in rows]).type for name in rows[0]}
        maps = dict.fromkeys(list(kinds)[3:6], pa.map_(pa.string(), pa.float64()))
        table = pa.Table.from_pylist(rows, pa.schema(kinds | maps))
        pyarrow.parquet.write_table(table, tmp_path / "log.parquet")
    log = assert_read_as(TABLE, tmp_path / f"log.{ending}", streams=ending == "json")
    assert list(map(int, log.action_labels)) == [4, 5]


def test_naming_a_nested_object_selects_its_fields():
    nested = {"robot": {"x": TABLE.obs_0, "y": TABLE.obs_1}, "robots": TABLE.step}
    flat = {name: TABLE[name] for name in ("reward", "terminated", "truncated")}
    assert assert_read_as(TABLE, nested | flat, state="robot").state_names == ("robot/x", "robot/y")


def test_stable_baselines_flags_starts(tmp_path):
    table = walks()
    arrays = {"obs": vectors(table), "rewards": table.reward, "episode_starts": table.step == 0}
    np.savez(tmp_path / "log.npz", **arrays, episode_returns=np.zeros(60))
    assert_read_as(table, tmp_path / "log.npz", warnings=["assumed_ends"])
    pd.DataFrame(arrays | {"obs": vectors(table).tolist()}).to_parquet(tmp_path / "log.parquet")
    assert_read_as(table, tmp_path / "log.parquet", ends="terminated")


def test_robomimic_has_a_group_for_each_demonstration(tmp_path):
    table = walks()
    with h5py.File(tmp_path / "log.hdf5", "w") as file:
        file["mask/train"] = [b"demo_0"]
        for i, steps in table.groupby("episode"):
            steps = pd.concat([steps, steps[-1:].assign(obs_0=2.0), steps[-1:].assign(obs_0=3.0)])
            demo = file.create_group(f"data/demo_{i}")
            demo.update({"rewards": steps.reward, "dones": 1 * steps.terminated})
            demo.update({"states": np.ones((len(steps), 5)), "actions": steps[["obs_0"]]})
            for name in ("obs", "next_obs"):
                demo.update({f"{name}/arm": steps[f"{name}_0"], f"{name}/can": steps[f"{name}_1"]})
                demo[f"{name}/camera"] = np.full((len(steps), 40, 40, 3), 200, np.uint8)
    assert assert_read_as(table, tmp_path / "log.hdf5").state_names == ("obs/arm", "obs/can")


def test_rlds_without_is_terminal_ends_by_its_discount():
    finals = TABLE[TABLE.terminated | TABLE.truncated]
    finals = finals.assign(obs_0=finals.next_obs_0, obs_1=finals.next_obs_1, reward=0.0, step=99)
    steps = pd.concat([TABLE, finals]).sort_values(["episode", "step"])
    flags = {"is_first": steps.step == 0, "is_last": steps.step == 99}
    discount = np.where(steps.terminated | flags["is_last"], 0.0, 1.0)
    own = {"observation": vectors(steps), "reward": steps.reward, "discount": discount}
    assert_read_as(TABLE, flags | own)


def test_lerobot_cut_offs_stay_cut_offs():
    own = {"episode_index": TABLE.episode, "observation.state": vectors(TABLE)}
    ends = {"next.done": TABLE.terminated | TABLE.truncated, "next.truncated": TABLE.truncated}
    assert_read_as(TABLE, own | ends | {"next.reward": TABLE.reward})


def test_a_minari_episode_may_lack_its_final_observation(tmp_path):
    table = walks(limit=5)
    with h5py.File(tmp_path / "log.hdf5", "w") as file:
        for i, steps in table.groupby("episode"):
            states = np.r_[vectors(steps), vectors(steps, "next_obs")[-1:][: int(i > 0)]]
            own = {"observations": states, "rewards": steps.reward, "truncations": steps.truncated}
            file.create_group(f"episode_{i}").update(own | {"terminations": steps.terminated})
    log = assert_read_as(table, tmp_path / "log.hdf5")
    assert log.transitions == len(table) - 1
    assert "missing in 1 episode, first episode 0" in log.assumptions[0]
