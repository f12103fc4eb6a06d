"""Work on a real Dask cluster gives the local answers."""

import importlib
import json
import os
import socket
import sys
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from distributed import Client, WorkerPlugin

import tdformer
from tdformer.models import SoftmaxTDTransformer
from tdformer.pretraining import Recipe
from tdformer.studies.experiments import Setup
from tdformer.support import cluster as _cluster
from tdformer.tasks import BoyanChains
from tests.helpers.cluster import Cluster
from tests.helpers.decisions import lookup, steering, table_log
from tests.helpers.processes import autoregression, walk
from tests.helpers.tuned import LEAST, in_pieces_of
from tests.values.test_large_logs import STATES, assert_same, frame_of

LARGE = LEAST.but(sizes=in_pieces_of(512))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.start_scheduler()
        cluster.workers = {name: cluster.start_worker(name) for name in "ab"}
        cluster.client = cluster.enter_context(Client(cluster.address, set_as_default=False))
        cluster.client.wait_for_workers(2, timeout=120)
        yield cluster


@pytest.fixture(autouse=True)
def in_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def in_files(frame, ending="parquet", rows=610):
    Path("log").mkdir()
    for i, start in enumerate(range(0, len(frame), rows)):
        getattr(frame[start : start + rows], f"to_{ending}")(f"log/{i}.{ending}", index=False)
    return "log"


def jobs_done(cluster):
    return cluster.client.run(lambda dask_worker: dask_worker.state.executed_count)


def test_files_are_spread_over_both_workers_and_give_the_local_answer(cluster):
    log, before = in_files(frame_of(autoregression(200, 15))), jobs_done(cluster)
    local = LARGE.evaluate(log, 0.9)
    spread = LARGE.evaluate(log, 0.9, scheduler=cluster.client)
    assert_same(spread, local, STATES)
    assert spread.interval == pytest.approx(local.interval, rel=1e-7)
    assert [count > before[name] for name, count in jobs_done(cluster).items()] == [True, True]

    new = autoregression(100, 15, seed=1)
    more = spread.update(frame_of(new), scheduler=cluster.address)
    assert_same(more, local.update(frame_of(new)), STATES)


@pytest.mark.parametrize("in_memory", [False, True])
@pytest.mark.usefixtures("least_work")
def test_other_policies_go_to_the_workers_and_give_the_local_answer(cluster, in_memory):
    frame = pd.DataFrame(steering(discrete=False, episodes=100)).eval("new = -0.4 * state")
    log, before = frame if in_memory else in_files(frame), jobs_done(cluster)
    network = torch.nn.Linear(1, 1, dtype=torch.float64)
    torch.nn.init.constant_(network.weight, -0.2)
    torch.nn.init.zeros_(network.bias)
    policies = {"random": lambda x, rng: rng.normal(-0.5 * x, 0.1), "column": "new", "net": network}
    local, spread = (
        LARGE.compare(log, 0.9, policies, by="state", scheduler=x) for x in (None, cluster.client)
    )
    assert [count > before[name] for name, count in jobs_done(cluster).items()] == [True, True]
    for ours, theirs in zip(*([x, *x.segments.values()] for x in (local, spread)), strict=True):
        for name, result in ours.results.items():
            assert theirs.results[name].interval == pytest.approx(result.interval, abs=1e-5)


def test_weights_on_the_workers_give_the_local_answer(cluster):
    log = pd.DataFrame(table_log(episodes=400, steps=4)).assign(propensity=1 / 3)
    options = {"policy": lookup(np.full((5, 3), [0.5, 0.3, 0.2])), "estimator": "doubly-robust"}
    local, spread = (
        LARGE.evaluate(log, 0.5, scheduler=x, **options) for x in (None, cluster.client)
    )
    assert spread.interval == pytest.approx(local.interval)


def test_the_command_sends_a_module_that_the_workers_lack(cluster, run):
    pd.DataFrame(table_log()).to_csv("log.csv", index=False)
    Path("own_rules.py").write_text("STEP = 3\ndef act(states):\n    return states[:, 0] % STEP")
    flags = ["compare", "log.csv", "--gamma", 0.9, "--policy", "new=own_rules:act", "--json"]
    spread = json.loads(run(*flags, "--scheduler", cluster.address).out)["results"]["new"]
    expected = tdformer.evaluate(table_log(), 0.9, policy=lookup(np.arange(5) % 3))
    assert spread["interval"] == pytest.approx(expected.interval)


@pytest.mark.parametrize("guard", ["contextlib.nullcontext()", "threading.Lock()"])
def test_workers_run_a_module_as_it_is_now_and_not_as_they_first_saw_it(
    cluster, monkeypatch, guard
):
    """A module with a lock cannot travel, so the workers must import it again."""
    monkeypatch.syspath_prepend(cluster._folder)
    for action in ("0", "1 + 1"):
        (cluster._folder / "edited.py").write_text(
            f"import contextlib, threading\nGUARD = {guard}\n"
            f"def act(o):\n    with GUARD:\n        return 0 * o[:, 0] + {action}"
        )
        importlib.invalidate_caches()
        sys.modules.pop("edited", None)
        act = importlib.import_module("edited").act
        cluster.client.run(importlib.import_module, "edited")
        spread = tdformer.evaluate(table_log(), 0.9, policy=act, scheduler=cluster.client)
        assert spread.value == pytest.approx(tdformer.evaluate(table_log(), 0.9, policy=act).value)


def test_the_scheduler_unpacks_nothing_of_a_job(cluster):
    """It may have no GPU for the job's tensors."""

    def leave_trace(folder):
        (folder / str(os.getpid())).touch()

    class Traced:
        def __reduce__(self):
            return leave_trace, (Path.cwd(),)

    with _cluster.spread_over(cluster.client):
        assert list(_cluster.on_cluster(bool, [Traced()] * 4)) == [False] * 4
    unpackers = {int(path.name) for path in Path.cwd().iterdir()}
    assert unpackers <= set(cluster.client.run(os.getpid).values())
    assert unpackers


def test_a_policy_that_cannot_be_sent_gets_one_message(cluster):
    lock = threading.Lock()

    def guarded(states):
        with lock:
            return states[:, 0] % 3

    with pytest.raises(tdformer.InputError, match=r"'held'.*cannot be sent.*lock.*scheduler="):
        tdformer.compare(table_log(), 0.9, {"held": guarded}, scheduler=cluster.client)


def test_the_command_takes_an_address(cluster, run):
    flags = [
        "evaluate",
        in_files(pd.DataFrame(walk(6000)), "csv", 20_000),
        "--gamma",
        0.9,
        "--json",
    ]
    local, spread = (run(*flags, *more) for more in ([], ["--scheduler", cluster.address]))
    for key in ("value", "interval", "transitions"):
        assert json.loads(spread.out)[key] == pytest.approx(json.loads(local.out)[key], rel=1e-9)


def test_a_bad_cell_that_a_worker_finds_is_the_usual_message(cluster, run):
    frame = frame_of(autoregression(4000, 15))
    frame.loc[20_170, "x"] = np.nan
    outcome = run(
        "evaluate", in_files(frame, rows=20_000), "--gamma", 0.9, "--scheduler", cluster.address
    )
    assert outcome.status == 2
    assert "'x' is empty or NaN in row 171" in outcome.err


def test_collecting_gives_the_local_log(cluster, run):
    before = sum(jobs_done(cluster).values())
    for name, flags in (("local", ["--workers", 1]), ("spread", ["--scheduler", cluster.address])):
        flags += ["--episodes", 40, "--out", f"{name}.parquet"]
        assert run("collect", "CartPole-v1", *flags).status == 0
    pd.testing.assert_frame_equal(*map(pd.read_parquet, ("local.parquet", "spread.parquet")))
    assert sum(jobs_done(cluster).values()) > before


def test_a_studys_seeds_give_the_local_numbers(cluster, tmp_path):
    setup = Setup((3, 4, 5), True, tmp_path, torch.device("cpu"), False)

    def measured():
        model, recipe = SoftmaxTDTransformer(3, 2), Recipe(steps=6, tasks=4, report_every=3)
        trained = setup.pretrained(model, BoyanChains(features=3), recipe, lambda _: {"one": 1.0})
        with torch.no_grad():
            drawn = setup.each_seed(lambda rng: {"draw": rng.random() + torch.is_grad_enabled()})[
                "draw"
            ]
        return drawn, trained.metrics["loss"], trained.models[5].A.detach()

    local, before = measured(), sum(jobs_done(cluster).values())
    with _cluster.spread_over(cluster.address):
        for ours, theirs in zip(measured(), local, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-9)
    assert sum(jobs_done(cluster).values()) == before + 2 + 3


def test_a_worker_that_is_killed_midway_changes_nothing(cluster):
    """It leaves one worker, so it is the last to use the cluster."""

    class DiesWhileSumming(WorkerPlugin):
        def setup(self, worker):
            self.worker = worker

        def transition(self, key, start, finish, **_):
            if self.worker.name == "b" and finish == "executing":
                (job,) = self.worker.state.tasks[key].run_spec.args
                if b"dense_sums" in job.packed:
                    os._exit(1)

    log, client = in_files(frame_of(autoregression(200, 15))), cluster.client
    local = LARGE.evaluate(log, 0.9)
    client.register_plugin(DiesWhileSumming(), name="fatal")
    spread = LARGE.evaluate(log, 0.9, scheduler=client)
    client.unregister_worker_plugin("fatal")
    assert cluster.workers["b"].wait(timeout=10) == 1
    assert_same(spread, local, STATES)
    assert spread.interval == pytest.approx(local.interval, rel=1e-7)


@pytest.mark.parametrize("listens", [False, True])
def test_an_unreachable_scheduler_gets_one_message(run, monkeypatch, listens):
    monkeypatch.setattr(_cluster, "_CONNECT_SECONDS", 1)
    pd.DataFrame(walk()).to_csv("log.csv", index=False)
    with socket.create_server(("127.0.0.1", 0)) if listens else socket.socket() as ours:
        if not listens:
            ours.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{ours.getsockname()[1]}"
        outcome = run("evaluate", "log.csv", "--gamma", 0.9, "--scheduler", address)
    assert outcome.status == 2
    assert outcome.err.count("\n") == 1
    assert f"No Dask scheduler answers at '{address}'" in outcome.err


def test_a_scheduler_without_workers_gets_one_message(run, monkeypatch, tmp_path):
    monkeypatch.setattr(_cluster, "_WORKER_SECONDS", 1)
    pd.DataFrame(walk()).to_csv("log.csv", index=False)
    with Cluster(tmp_path) as empty:
        empty.start_scheduler()
        outcome = run("evaluate", "log.csv", "--gamma", 0.9, "--scheduler", empty.address)
    assert outcome.status == 1
    assert "Start some with `dask worker`" in outcome.err
