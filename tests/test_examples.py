"""The scripts in examples/, at a small size."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def example(monkeypatch):
    def run(name, size):
        monkeypatch.setattr(sys, "argv", [name, str(size)])
        monkeypatch.syspath_prepend(EXAMPLES)
        with torch.random.fork_rng():
            return runpy.run_path(str(EXAMPLES / f"{name}.py"))

    return run


@pytest.mark.usefixtures("least_work")
def test_choosing_a_checkpoint(example):
    ranking = example("choose_checkpoint", 800)["ranking"]
    assert len(ranking.results) == 5
    assert all(result.interval for result in ranking.results.values())


@pytest.mark.usefixtures("least_work")
def test_scores_during_training_reach_the_logger(example, capsys):
    results = example("score_during_training", 99)["scorer"].results
    assert [x.interval[0] < x.value < 0 for x in results.values()] == [True] * 3
    assert capsys.readouterr().out.count("offline/") == 3


@pytest.mark.usefixtures("least_work")
def test_the_treatment_rule_helps_those_without_diabetes_and_harms_the_others(example):
    segments = example("treatment_rule", 500)["ranking"].segments
    gains = {name: part.difference("high if severe").value for name, part in segments.items()}
    assert gains["diabetes is no"] > 0 > gains["diabetes is yes"]


@pytest.mark.usefixtures("modest_work")
def test_weighted_imitation_earns_more(example):
    found = example("weighted_imitation", 100)
    assert found["weighted"] > found["plain"] + 0.5


@pytest.mark.usefixtures("least_work")
def test_the_plant_demo_chooses_gains_that_are_truly_good(example):
    ranking, truths = example("plant", 0)["main"](3000)
    assert truths[ranking.best] < 1.05 * min(truths.values()) < truths["logged"]
    assert max(truths.values()) > 2 * truths["logged"]


@pytest.mark.usefixtures("least_work")
def test_the_pid_example_truly_cuts_the_error_within_its_limit(example):
    script = example("pid", 0)
    script["RANGES"].update(ti=(110, 110), td=(20, 20))  # one parameter is quicker to search
    found, truths = script["main"](3000)
    assert found.better
    assert truths["improved"] < 0.7 * truths["logged"]


def test_the_pid_controller_starts_without_a_bump_and_does_not_wind_up(example):
    control = example("pid", 0)["pid"](kp=2, ti=100, td=30)
    row = {"temp": np.array([50.0]), "setpoint": np.array([60.0]), "last_valve": np.array([37.0])}
    valve, memory = control(row, None)
    assert valve == pytest.approx(37 + 2 * 10 * 10 / 100)  # one step of the integral, and no more
    for _ in range(500):
        valve, memory = control(row | {"last_valve": valve}, memory)
    assert valve == 100
    assert control(row | {"last_valve": valve, "setpoint": np.array([49.0])}, memory)[0] < 80


@pytest.mark.usefixtures("modest_work")
def test_a_policy_that_is_trained_in_the_model_does_better_in_the_simulator(example):
    found = example("train_in_model", 3072)
    assert found["in_simulator"] > 3 * found["logged"]


def test_a_small_model_learns_to_explore_bandits(example):
    found = example("learn_to_explore", 80)
    assert found["regret"]["model"] < 0.5 * found["regret"]["chance"]
    assert found["matches"][0].error < 0.5
