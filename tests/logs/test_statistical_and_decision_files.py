"""Statistical packages' files, decision logs, rings, lists, and columns that hold no state."""

import json
import sys
import warnings
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pyreadstat
import pytest
import rdata
import torch

import tdformer
from tdformer import InputError
from tests.helpers.checks import holds, textbook_width
from tests.helpers.walks import STREAMED, assert_read_as, vectors, walks

pytestmark = pytest.mark.usefixtures("least_work")

TABLE = walks()
CASES = Path(__file__).parents[3] / "shared/cases/tables"
WRITERS = {
    "dta": lambda table, path: table.to_stata(path, write_index=False),
    "sav": pyreadstat.write_sav,
    "xpt": pyreadstat.write_xport,
    "rds": lambda table, path: rdata.write_rds(path, table),
    "RData": lambda table, path: rdata.write_rda(path, {"trial": table, "seed": 1}),
}


@pytest.mark.parametrize("ending", WRITERS)
def test_the_files_of_stata_spss_sas_and_r(tmp_path, ending):
    table = TABLE.astype({"terminated": int, "truncated": int})
    WRITERS[ending](table, path := tmp_path / f"log.{ending}")
    assert assert_read_as(TABLE, path).action_labels == (0, 1)
    path.write_bytes(path.read_bytes()[:90])
    with pytest.raises(InputError, match="Check that it is complete"):
        tdformer.load(path)


def test_an_r_file_of_several_frames_asks_for_one_and_factors_are_labels(tmp_path):
    arms = pd.Categorical(np.where(TABLE.action, "drug", "placebo"))
    frames = {"pilot": TABLE[:9], "main": TABLE.assign(action=arms)}
    rdata.write_rda(path := tmp_path / "study.rda", frames)
    with pytest.raises(InputError, match=r"'pilot', 'main'.*--sheet"):
        tdformer.load(path)
    assert assert_read_as(TABLE, path, sheet="main").action_labels == ("drug", "placebo")


def test_without_the_extra_the_message_names_it(tmp_path, monkeypatch):
    TABLE.to_stata(tmp_path / "log.dta")
    monkeypatch.setitem(sys.modules, "pyreadstat", None)
    with pytest.raises(InputError, match=r"needs pyreadstat.*\[stats\]"):
        tdformer.load(tmp_path / "log.dta")


def decisions(count=900):
    """Action k is clicked with chance k / 5, and a click costs −1. The logger prefers the first."""
    rng, chances = np.random.default_rng(0), [0.5, 0.3, 0.2]
    for i in range(count):
        action = int(rng.choice(3, p=chances)) + 1
        user = {
            "sky": str(rng.choice(["wet", "dry"])),
            "_ua": str(i),
            **({"paid": 1} if i % 2 else {}),
        }
        yield {
            "_label_cost": -float(rng.random() < action / 5),
            "_label_probability": chances[action - 1],
            "_label_Action": action,
            "o": [{"v": 1.0}] * (i % 2),
            "a": [action, *({1, 2, 3} - {action})],
            "c": {"User": [user], "_multi": [{"item": {"id": x}} for x in "abc"]},
        }


def test_a_vowpal_wabbit_log_is_read_as_decisions_with_costs(tmp_path):
    records = list(decisions())
    others = [{"RewardValue": 1, "EventId": "late"}, records[0] | {"_skipLearn": True}]
    (path := tmp_path / "log.json").write_text("\n".join(map(json.dumps, records + others)))
    log = tdformer.load(path)
    assert (log.episodes, log.state_names) == (900, ("c.User.paid", "c.User.sky"))
    assert log.rewards.tolist() == [x["_label_cost"] for x in records]
    result = tdformer.evaluate(log, 1, policy=lambda o: np.full(len(o), 3), estimator="importance")
    assert holds(result, -0.6, widest=1.5 * textbook_width(0.5, 0.2 * 900))
    assert result.status == "ok"
    records[5]["c"]["_multi"].reverse()
    path.write_text(json.dumps(records))
    with pytest.raises(InputError, match="record 6 offers other actions"):
        tdformer.load(path)


def test_tianshous_rings_are_read_from_their_oldest_filled_slots(tmp_path):
    """The first ring has wrapped around, and the second is part full."""
    first, second = TABLE[TABLE.episode < 30], TABLE[TABLE.episode >= 30]
    size, names = len(first), {"act": "action", "rew": "reward"}
    slots = np.r_[(np.arange(size) + 7) % size, size + np.arange(len(second))]
    arrays = {x: TABLE[names.get(x, x)] for x in ("act", "rew", "terminated", "truncated")}
    arrays |= {"obs": vectors(TABLE), "obs_next": vectors(TABLE, "next_obs")}
    with h5py.File(path := tmp_path / "buffer.hdf5", "w") as file:
        for name, cells in (arrays | {"done": TABLE.terminated}).items():
            ring = np.zeros((2000, *cells.shape[1:]), cells.dtype)
            ring[slots] = cells
            file[f"_meta/{name}"] = ring
            file[f"_meta/{name}"].attrs["__data_type__"] = "ndarray"
        file["_offset"], file["_lengths"] = [0, size], [size, len(second)]
        file["last_index"] = [6, len(TABLE) - 1]
        file.attrs.update(maxsize=2000, _size=0)
    assert assert_read_as(TABLE, path).rewards.tolist() == TABLE.reward.tolist()


@pytest.mark.skipif(not CASES.is_dir(), reason="no shared files")
def test_files_that_tianshou_and_stata_wrote():
    buffer = tdformer.load(CASES / "part_filled_tianshou.hdf5")
    assert (buffer.episodes, len(buffer)) == (120, 1200)
    assert holds(tdformer.evaluate(buffer, 1), 10, widest=0.1 * 10)
    trial = tdformer.scan(CASES / "trial.dta", one_step=True)
    rewards = tdformer.load(CASES / "trial.dta", one_step=True).rewards
    widest = 1.5 * textbook_width(rewards.std(), len(rewards))
    assert holds(tdformer.evaluate(trial, 1), 0.5, widest)


@pytest.mark.parametrize(("environments", "steps"), [(4, 12), (4, 54), (1, 200)])
def test_a_torchrl_buffer_has_only_its_filled_steps_in_order(tmp_path, environments, steps):
    with warnings.catch_warnings(action="ignore"):
        from tensordict import TensorDict
        from torchrl.data import LazyTensorStorage, ReplayBuffer

    clock = (1000 * torch.arange(environments)[:, None] + torch.arange(steps))[..., None].float()
    after = {"observation": clock + 1, "reward": clock, "done": clock % 10 == 9}
    every = TensorDict({"observation": clock, "next": after}, clock.shape[:2]).squeeze(0)
    buffer = ReplayBuffer(storage=LazyTensorStorage(160, ndim=every.ndim))
    for part in every.split(2, dim=-1):
        buffer.extend(part)
    buffer.dumps(tmp_path)
    kept = clock[:, -160 // environments :].flatten().tolist()
    for source in (buffer, tmp_path):
        log = tdformer.load(source)
        assert log.rewards.tolist() == kept
        assert any("wrapped" in x for x in log.assumptions) == (steps > 12)


def test_a_reward_for_each_of_several_agents_gets_one_message():
    after = {
        "observation": np.ones((20, 3)),
        "reward": np.ones((20, 3, 1)),
        "done": np.ones((20, 1)),
    }
    with pytest.raises(InputError, match="several agents"):
        tdformer.load({"observation": np.ones((20, 3)), "next": after})


@pytest.mark.parametrize("form", ["json", "frame"])
def test_reagents_documented_rows_have_sparse_features_and_named_actions(tmp_path, form):
    rows = [
        {
            "ds": "2019-01-01",
            "mdp_id": str(row.episode),
            "sequence_number": row.step,
            "state_features": {10: row.obs_1, 2: row.obs_0} | ({3: 1.0} if row.step else {}),
            "action": str(row.action),
            "reward": row.reward,
            "action_probability": 0.5,
            "possible_actions": ["0", "1"],
            "metrics": {"reward": row.reward},
        }
        for row in TABLE[TABLE.episode < 10].itertuples()
    ]
    (path := tmp_path / "log.json").write_text("\n".join(map(json.dumps, rows)))
    log, table = tdformer.load(path if form == "json" else pd.DataFrame(rows)), TABLE[: len(rows)]
    assert log.observations == pytest.approx(np.c_[table.obs_0, table.step > 0, table.obs_1])
    assert log.action_labels == (0, 1)


def test_rllibs_nested_runs_are_one_log_and_its_packed_episodes_are_refused(tmp_path):
    table = TABLE[["reward", "action", "terminated", "truncated"]].assign(
        eps_id=TABLE.episode, obs=list(vectors(TABLE)), new_obs=list(vectors(TABLE, "next_obs"))
    )
    for i, first in enumerate(range(0, len(table), 200)):
        (run := tmp_path / f"out/cartpole-v1/run-000001-{i + 1:05}").mkdir(parents=True)
        table[first : first + 200].to_parquet(run / "0_000000_000000.parquet", index=False)
    assert_read_as(TABLE, tmp_path / "out")
    pd.DataFrame({"item": [b"\x8f\xa3id_"] * 3}).to_parquet(tmp_path / "episodes.parquet")
    with pytest.raises(InputError, match="output_write_episodes=False"):
        tdformer.load(tmp_path / "episodes.parquet")


ROWS = range(len(TABLE))
UNUSABLE = {
    "lists of them": [[{"k": i}] * (i % 3) for i in ROWS],
    "free text": [f"the patient said {i} things" for i in ROWS],
    "images": [np.full((32, 32), 0.5).tolist() for _ in ROWS],
}


@pytest.mark.parametrize("name", ["obs_more", "more"])
@pytest.mark.parametrize("kind", UNUSABLE)
def test_objects_free_text_and_images_are_left_out_with_a_note(tmp_path, kind, name):
    table = TABLE.drop(columns=["next_obs_0", "next_obs_1"]).assign(**{name: UNUSABLE[kind]})
    table = table.rename(columns={} if name == "obs_more" else {"obs_0": "x", "obs_1": "y"})
    table.to_parquet(tmp_path / "log.parquet")
    for source in (table, tmp_path / "log.parquet"):
        result = STREAMED.evaluate(source, 0.9)
        assert result.predict(vectors(TABLE)[:3]).shape == (3,)
        assert any(f"{kind}: {name!r}" in note for note in result.assumptions)


def test_depth_images_are_no_part_of_a_robomimic_state(tmp_path):
    with h5py.File(tmp_path / "demos.hdf5", "w") as file:
        demo = file.create_group("data/demo_0")
        demo["obs/depth"], demo["obs/joint"] = np.ones((3, 84, 84, 1), "f"), [0.5, 1.5, 2.5]
        demo["rewards"], demo["dones"] = [0.0, 0.0, 1.0], [0, 0, 1]
    assert tdformer.load(tmp_path / "demos.hdf5").state_names == ("obs/joint",)


@pytest.mark.parametrize("form", ["logs", "tables", "episodes", "steps"])
def test_a_list_is_one_log(form):
    halves = [x.assign(episode=x.episode % 30) for _, x in TABLE.groupby(TABLE.episode < 30)]
    episodes = [
        {
            "observations": np.vstack([vectors(x), vectors(x, "next_obs")[-1:]]),
            "actions": x.action.to_numpy(),
            "rewards": x.reward.tolist(),
            "terminated": bool(x.terminated.any()),
        }
        for _, x in TABLE.groupby("episode")
    ]
    lists = {"logs": [*map(tdformer.load, halves)], "tables": halves, "episodes": episodes}
    log = assert_read_as(TABLE, lists.get(form, TABLE.to_dict("records")))
    assert log.transitions == len(TABLE)


def test_listed_logs_must_agree_and_take_no_new_options():
    log = tdformer.load(TABLE)
    with pytest.raises(InputError, match="state is 'obs_0', but"):
        tdformer.load([log, tdformer.load(TABLE, state="obs_0")])
    with pytest.raises(InputError, match=r"read already.*--time-limit"):
        tdformer.load([log, log], time_limit=5)
