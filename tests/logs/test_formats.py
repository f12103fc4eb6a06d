"""One log, saved in every format by the libraries that own them, reads as the same."""

import bz2
import gzip
import json
import warnings
from pathlib import Path

import gymnasium as gym
import h5py
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch

import tdformer
from tdformer import InputError
from tdformer.tasks import collect
from tests.helpers.checks import codes
from tests.helpers.processes import SHARED_LOGS, needs_shared_logs

LOG = collect("CartPole-v1", episodes=12, max_steps=18, workers=1).log
LAST = LOG["terminals"] | LOG["timeouts"]
EPISODE = np.cumsum(LAST) - LAST
STEP = np.arange(len(LAST)) - np.searchsorted(EPISODE, EPISODE)
EPISODES = [{name: column[i == EPISODE] for name, column in LOG.items()} for i in range(12)]


def path_of(episode):
    return np.vstack([episode["observations"], episode["next_observations"][-1]])


def assert_same(log, knows_final_states=True):
    for ours, theirs in [
        ("observations",) * 2,
        ("rewards",) * 2,
        ("terminated", "terminals"),
        ("truncated", "timeouts"),
    ]:
        assert np.array_equal(getattr(log, ours), LOG[theirs])
    assert np.array_equal(log.actions.ravel(), LOG["actions"])
    known = ~LOG["terminals"] if knows_final_states else ~LAST
    assert np.array_equal(log.next_observations[known], LOG["next_observations"][known])
    assert codes(log) == []


def frame():
    columns = {
        f"{k}_{i}": LOG[k][:, i].astype(float)
        for k in ("observations", "next_observations")
        for i in range(4)
    }
    flat = {name: column for name, column in LOG.items() if column.ndim == 1}
    return pd.DataFrame({"episode": EPISODE, "step": STEP} | columns | flat)


def json_lines():
    rows = (
        {
            "obs": {"cart": s[:2], "pole": {"x": s[2:]}},
            "next": {"obs": {"cart": u[:2], "pole": {"x": u[2:]}}},
            "action": a,
            "reward": r,
            "terminated": t,
            "truncated": c,
        }
        for s, a, r, u, t, c in zip(*(column.tolist() for column in LOG.values()), strict=True)
    )
    return [json.dumps(row) for row in rows]


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("log.tsv", lambda p: frame().to_csv(p, sep="\t")),
        ("log.csv.gz", lambda p: frame().to_csv(p)),
        ("log.csv.bz2", lambda p: frame().to_csv(p)),
        ("log.feather", lambda p: frame().to_feather(p)),
        ("log.jsonl", lambda p: p.write_text("\n".join(json_lines()))),
        ("log.jsonl.gz", lambda p: p.write_bytes(gzip.compress("\n".join(json_lines()).encode()))),
        (
            "log.json.bz2",
            lambda p: p.write_bytes(bz2.compress(f"[{','.join(json_lines())}]".encode())),
        ),
        ("log.parquet", lambda p: pl.DataFrame(map(json.loads, json_lines())).write_parquet(p)),
    ],
)
def test_files(name, write, tmp_path):
    write(tmp_path / name)
    assert_same(tdformer.load(tmp_path / name))


@pytest.mark.parametrize("engine", ["openpyxl", "xlsxwriter"])
def test_a_workbook_with_a_title_and_a_second_sheet(engine, tmp_path):
    with pd.ExcelWriter(path := tmp_path / "log.xlsx", engine=engine) as book:
        pd.DataFrame({"Runs of May": []}).to_excel(book, sheet_name="runs", index=False)
        frame().to_excel(book, sheet_name="runs", startrow=2, index=False)
        frame().describe().to_excel(book, sheet_name="summary")
    with pytest.raises(InputError, match=r"'runs', 'summary'.*--sheet"):
        tdformer.load(path)
    log = tdformer.load(path, sheet="runs")
    assert log.observations == pytest.approx(LOG["observations"], rel=1e-15)  # Excel has 16 digits
    assert np.array_equal(log.terminated, LOG["terminals"])


@pytest.mark.parametrize("storage", ["hdf5", "arrow", "parquet"])
@pytest.mark.parametrize("nested", [False, True])
def test_minari_by_folder_and_by_id(storage, nested, tmp_path, monkeypatch):
    import minari
    from minari.data_collector import EpisodeBuffer

    def shaped(states):
        return (
            {"cart": states[:, :2], "pole": (states[:, 2:3], states[:, 3:])} if nested else states
        )

    def box(size):
        return gym.spaces.Box(-np.inf, np.inf, (size,))

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    space = (
        gym.spaces.Dict(cart=box(2), pole=gym.spaces.Tuple([box(1), box(1)])) if nested else box(4)
    )
    buffers = [
        EpisodeBuffer(
            i,
            None,
            None,
            shaped(path_of(e)),
            e["actions"],
            e["rewards"],
            e["terminals"],
            e["timeouts"],
            {},
        )
        for i, e in enumerate(EPISODES)
    ]
    with warnings.catch_warnings(action="ignore"):
        minari.create_dataset_from_buffers(
            "pole/test-v0",
            buffers,
            observation_space=space,
            action_space=gym.spaces.Discrete(2),
            data_format=storage,
        )
    assert_same(tdformer.load("pole/test-v0"))
    assert_same(tdformer.load(tmp_path / "pole/test-v0"))


@pytest.mark.parametrize("by_dict", [False, True])
def test_a_stable_baselines_buffer_that_has_wrapped_around(by_dict):
    from stable_baselines3.common import buffers

    space = gym.spaces.Box(-np.inf, np.inf, (4,))
    kind, space = (
        (buffers.DictReplayBuffer, gym.spaces.Dict(x=space))
        if by_dict
        else (buffers.ReplayBuffer, space)
    )
    buffer = kind(len(LAST), space, gym.spaces.Discrete(2), device="cpu")
    for i in [*range(7), *range(len(LAST))]:
        now, after = (
            {"x": LOG[k][i]} if by_dict else LOG[k][i]
            for k in ("observations", "next_observations")
        )
        infos = [{"TimeLimit.truncated": LOG["timeouts"][i]}]
        buffer.add(now, after, LOG["actions"][i], LOG["rewards"][i], LAST[i], infos)
    assert_same(tdformer.load(buffer))


@pytest.mark.parametrize("compact", [False, True])
def test_a_buffer_that_an_algorithm_filled_from_two_environments(compact):
    from stable_baselines3 import DQN
    from stable_baselines3.common.env_util import make_vec_env

    options = {
        "optimize_memory_usage": compact,
        "replay_buffer_kwargs": {"handle_timeout_termination": not compact},
    }
    agent = DQN(
        "MlpPolicy",
        make_vec_env("CartPole-v1", 2, seed=0),
        buffer_size=200,
        learning_starts=999,
        device="cpu",
        **options,
    )
    log, env = tdformer.load(agent.learn(300).replay_buffer), gym.make("CartPole-v1").unwrapped
    assert len(log) == 200 - 2 * compact
    for i in range(len(log)):
        env.reset()
        env.state = log.observations[i]
        after, _, terminated, *_ = env.step(log.actions[i])
        assert terminated == log.terminated[i]
        assert terminated or log.next_observations[i] == pytest.approx(after, abs=1e-5)


def test_torchrl_s_layout_takes_outcomes_from_next():
    def column(values):
        return torch.tensor(values).reshape(1, len(LAST), -1)

    outcome = {
        "observation": LOG["next_observations"],
        "reward": LOG["rewards"],
        "done": LAST,
        "terminated": LOG["terminals"],
        "truncated": LOG["timeouts"],
    }
    before = {
        "observation": LOG["observations"],
        "action": LOG["actions"],
        "done": 0 * LAST,
        "terminated": 0 * LAST,
    }
    steps = {k: column(x) for k, x in before.items()} | {
        "next": {k: column(x) for k, x in outcome.items()}
    }
    assert_same(tdformer.load(steps))


def test_d3rlpy_2(tmp_path):
    with h5py.File(tmp_path / "log.h5", "w") as file:
        file.update(num_episodes=12, version="2.1", columns=["observations", "actions"])
        for i, e in enumerate(EPISODES):
            file.update(
                {f"observations_{i}": e["observations"], f"terminated_{i}": e["terminals"][-1]}
            )
            file.update({f"{name}_{i}": e[name][:, None] for name in ("actions", "rewards")})
    assert_same(tdformer.load(tmp_path / "log.h5"), knows_final_states=False)


def save_as_imitation(path, terminal):
    splits = np.flatnonzero(LAST)[:-1] + 1
    arrays = {
        "obs": np.vstack(list(map(path_of, EPISODES))),
        "acts": LOG["actions"],
        "rews": LOG["rewards"],
    }
    np.savez(path, **arrays, indices=splits, terminal=terminal, infos=np.array([{}], object))


def test_imitation_and_its_time_outs_that_pass_for_terminations(tmp_path):
    save_as_imitation(path := tmp_path / "log.npz", LOG["terminals"][LAST])
    assert_same(tdformer.load(path))
    save_as_imitation(path, np.ones(12, bool))
    assert codes(tdformer.load(path)) == ["possible_time_limit"]


@pytest.mark.parametrize(
    "layout", ["data/chunk-000/episode_{:06}.parquet", "data/chunk-{:03}/file-000.parquet"]
)
def test_lerobot(layout, tmp_path):
    (tmp_path / "meta").mkdir()
    (tmp_path / "meta/info.json").write_text('{"data_path": "../elsewhere"}')
    pd.DataFrame({"length": [1]}).to_parquet(tmp_path / "meta/episodes.parquet")
    table = pd.DataFrame(
        {
            "observation.state": list(LOG["observations"]),
            "action": LOG["actions"],
            "observation.image": [{"bytes": b"\xff", "path": "x"}] * len(LAST),
            "episode_index": EPISODE,
            "frame_index": STEP,
            "timestamp": STEP / 30,
            "next.reward": LOG["rewards"],
            "next.done": LOG["terminals"],
            "task_index": 0,
        }
    )
    for i, part in table.groupby(EPISODE // (1 if "episode" in layout else 5)):
        (file := tmp_path / layout.format(i)).parent.mkdir(parents=True, exist_ok=True)
        part.to_parquet(file, index=False)
    assert_same(tdformer.load(tmp_path), knows_final_states=False)


def with_final_rows():
    """T + 1 rows an episode. The last has only a state."""
    parts = [
        pd.DataFrame(
            {
                "episode": i,
                "observation": list(path_of(e)),
                "action": pd.array([*e["actions"], None]),
                "reward": [*e["rewards"], None],
                "terminated": pd.array([*e["terminals"], None]),
                "truncated": pd.array([*e["timeouts"], None]),
            }
        )
        for i, e in enumerate(EPISODES)
    ]
    return pd.concat(parts, ignore_index=True)


def test_final_rows_by_an_empty_reward_by_rlds_flags_or_by_late_rewards():
    table = with_final_rows()
    assert_same(tdformer.load(table))
    assert_same(tdformer.load(table.drop(columns="episode")))

    final = table["reward"].isna()
    rlds = table[["observation", "action", "reward"]].fillna({"action": 0, "reward": 0})
    terminal = table["terminated"].shift(fill_value=False).fillna(False)
    assert_same(
        tdformer.load(
            rlds.assign(
                is_first=final.shift(fill_value=True),
                is_last=final,
                is_terminal=terminal,
                discount=1,
            )
        )
    )

    outcomes = ["reward", "terminated", "truncated"]
    late = table.assign(**table.groupby("episode")[outcomes].shift())
    with pytest.raises(InputError, match="--reward-on"):
        tdformer.load(late)
    assert_same(tdformer.load(late, reward_on="arriving"))


@pytest.mark.parametrize("dropped", [[], ["step"], ["episode"], ["episode", "step"]], ids=str)
@pytest.mark.parametrize("split", ["by episode", "midway"])
def test_folders_and_globs(dropped, split, tmp_path):
    by_episode = split == "by episode"
    for i, part in frame().groupby(EPISODE if by_episode else np.arange(len(LAST)) // 25):
        numbered = part.assign(episode=0) if by_episode else part
        numbered.drop(columns=dropped).to_csv(tmp_path / f"run-{i}.csv", index=False)
    (tmp_path / "notes.txt").write_text("nothing")
    assert_same(tdformer.load(tmp_path / "run-*.csv"))
    assert_same(log := tdformer.load(tmp_path))
    assert "'notes.txt'" in log.assumptions[0]


def test_a_reward_on_an_rlds_final_row_is_warned_of_and_a_bare_is_last_is_only_an_end():
    table = {"observation": [0, 1, 2] * 2, "reward": [0, 0, 1] * 2, "is_last": [0, 0, 1] * 2}
    assert tdformer.load(table).rewards.tolist() == table["reward"]
    table["is_terminal"] = table["is_last"]
    assert codes(tdformer.load(table)) == ["unused_final_rewards"]
    assert tdformer.load(table, reward_on="arriving").rewards.tolist() == [0, 1, 0, 1]


def test_one_run_that_is_listed_newest_first_is_put_in_order_of_date():
    table = {"date": ["2024-03-03", "2024-03-02", "2024-02-28"], "x": [3, 2, 1], "r": [0, 0, 0]}
    assert tdformer.load(table).observations[:, 0].tolist() == [1, 2, 3]


def test_a_fault_in_one_of_many_files_names_that_file(tmp_path):
    frame().to_csv(tmp_path / "a.csv")
    frame().assign(rewards=lambda t: t["rewards"].mask(t.index == 4)).to_csv(tmp_path / "b.csv")
    with pytest.raises(InputError, match=r"row 5 \(counting from 1\) of .*b\.csv"):
        tdformer.load(tmp_path)
    frame().drop(columns="actions").to_csv(tmp_path / "b.csv")
    with pytest.raises(InputError, match="differ in the columns 'actions'"):
        tdformer.load(tmp_path)


@needs_shared_logs
@pytest.mark.parametrize(
    ("file", "figures", "warned"),
    [
        (
            "d3rlpy_v1_cartpole/cartpole_random_v1.1.0.h5",
            (4512, 99_999, 19.45, 0.13),
            ["early_end_flags"],
        ),
        ("imitation_pendulum/final.npz", (56, 11_200, -150.86, 12.18), ["possible_time_limit"]),
        ("deepracer/22-iteration.csv", (20, 3001, 51.44, 3.06), []),
    ],
)
def test_inspect_gives_the_published_figures_of_public_logs(run, file, figures, warned):
    found = json.loads(run("inspect", SHARED_LOGS / file, "--json").out)
    keys = ("episodes", "rows", "logged_return", "logged_return_error")
    assert [found[key] for key in keys] == pytest.approx(figures, abs=0.005)
    assert [warning["code"] for warning in found["warnings"]] == warned


def test_inspect_shows_roles_ends_and_assumptions(run):
    Path("log.csv").write_text("run,x,note,r,done\n7,1,a,0,False\n7,2,b,1,True\n8,1,c,0,False\n")
    shown = " ".join(run("inspect", "log.csv").out.split())
    for part in (
        "state 'x'",
        "not used 'note'",
        "1 terminated, 1 cut off",
        "1 to 2",
        "only end flag",
    ):
        assert part in shown
