"""Work on a real Dask cluster gives the local answers."""

import json
import socket
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from distributed import Client

import tdformer
from tdformer import _cluster
from tdformer.evaluation import estimator, inputs, selection
from tdformer.evaluation.piecewise import passes
from tdformer.logs.streaming import opening, pieces
from tdformer.models import SoftmaxTDTransformer
from tdformer.pretraining import Recipe
from tdformer.studies.experiments import Setup
from tdformer.tasks import BoyanChains
from tests.cluster import Cluster, wait_until
from tests.processes import autoregression, walk
from tests.test_large_logs import STATES, assert_same, frame_of

pytestmark = pytest.mark.xdist_group("cluster")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.start_scheduler()
        cluster.workers = {name: cluster.start_worker(name) for name in "ab"}
        cluster.client = cluster.enter_context(Client(cluster.address, set_as_default=False))
        cluster.client.wait_for_workers(2, timeout=120)
        yield cluster


@pytest.fixture(autouse=True)
def small_logs_are_shared_out(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for module in (estimator, inputs):
        monkeypatch.setattr(module, "ONE_PIECE", 0)
    monkeypatch.setattr(opening, "_SMALL_BYTES", 0)
    monkeypatch.setattr(pieces, "_LEAST_ROWS", 512)
    monkeypatch.setattr(pieces, "_MOST_ROWS", 512)
    monkeypatch.setattr(selection, "_FINAL_CENTRES", 300)


def in_files(frame, ending="parquet"):
    Path("log").mkdir()
    for i, start in enumerate(range(0, len(frame), 610)):
        getattr(frame[start : start + 610], f"to_{ending}")(f"log/{i}.{ending}", index=False)
    return "log"


def jobs_done(cluster):
    return cluster.client.run(lambda dask_worker: dask_worker.state.executed_count)


def test_files_are_spread_over_both_workers_and_give_the_local_answer(cluster):
    log, before = in_files(frame_of(autoregression(200, 15))), jobs_done(cluster)
    local = tdformer.evaluate(log, 0.9)
    spread = tdformer.evaluate(log, 0.9, scheduler=cluster.client)
    assert_same(spread, local, STATES)
    assert spread.interval == pytest.approx(local.interval, rel=1e-7)
    assert [count > before[name] for name, count in jobs_done(cluster).items()] == [True, True]

    new = autoregression(100, 15, seed=1)
    more = spread.update(frame_of(new), scheduler=cluster.address)
    assert_same(more, local.update(frame_of(new)), STATES)


def test_the_command_takes_an_address(cluster, run):
    flags = ["evaluate", in_files(pd.DataFrame(walk(300)), "csv"), "--gamma", 0.9, "--json"]
    local, spread = (run(*flags, *more) for more in ([], ["--scheduler", cluster.address]))
    for key in ("value", "interval", "transitions"):
        assert json.loads(spread.out)[key] == pytest.approx(json.loads(local.out)[key], rel=1e-9)


def test_a_bad_cell_that_a_worker_finds_is_the_usual_message(cluster, run):
    frame = frame_of(autoregression(200, 15))
    frame.loc[2000, "x"] = np.nan
    outcome = run("evaluate", in_files(frame), "--gamma", 0.9, "--scheduler", cluster.address)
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


def test_a_worker_that_is_killed_midway_changes_nothing(cluster, monkeypatch):
    log, client = in_files(frame_of(autoregression(200, 15))), cluster.client
    local, victim = tdformer.evaluate(log, 0.9), cluster.workers["b"]
    workers = client.run(lambda dask_worker: dask_worker.name)
    address = next(address for address, name in workers.items() if name == "b")
    each_job, outcome = passes.each_job, _cluster._outcome

    def kill_once_it_has_a_job(*arguments):
        if victim.poll() is None:
            wait_until(lambda: client.processing()[address])
            victim.kill()
            victim.wait()
        return outcome(*arguments)

    def freeze_before_the_sums(title, *arguments):
        if title.startswith("Summing"):
            psutil.Process(victim.pid).suspend()
            monkeypatch.setattr(_cluster, "_outcome", kill_once_it_has_a_job)
        return each_job(title, *arguments)

    monkeypatch.setattr(passes, "each_job", freeze_before_the_sums)
    spread = tdformer.evaluate(log, 0.9, scheduler=client)
    assert victim.poll() is not None
    assert_same(spread, local, STATES)
    assert spread.interval == pytest.approx(local.interval, rel=1e-7)
    cluster.workers["b"] = cluster.start_worker("b")
    client.wait_for_workers(2, timeout=120)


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
