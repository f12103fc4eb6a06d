"""The scripts in examples/, at a small size."""

import runpy
import sys
from pathlib import Path

import pytest
import torch


@pytest.fixture
def example(monkeypatch):
    def run(name, size):
        monkeypatch.setattr(sys, "argv", [name, str(size)])
        with torch.random.fork_rng():
            return runpy.run_path(str(Path(__file__).parents[1] / f"examples/{name}.py"))

    return run


def test_choosing_a_checkpoint(example):
    ranking = example("choose_checkpoint", 800)["ranking"]
    assert len(ranking.results) == 5
    assert all(result.interval for result in ranking.results.values())


def test_scores_during_training_reach_the_logger(example, capsys):
    results = example("score_during_training", 402)["scorer"].results
    assert [x.interval[0] < x.value < 0 for x in results.values()] == [True] * 3
    assert capsys.readouterr().out.count("offline/") == 3


def test_the_treatment_rule_helps_those_without_diabetes_and_harms_the_others(example):
    segments = example("treatment_rule", 500)["ranking"].segments
    gains = {name: part.difference("high if severe").value for name, part in segments.items()}
    assert gains["diabetes is no"] > 0 > gains["diabetes is yes"]


def test_weighted_imitation_earns_more(example):
    found = example("weighted_imitation", 100)
    assert found["weighted"] > found["plain"] + 0.5


def test_the_plant_demo_chooses_gains_that_are_truly_good(example):
    ranking, truths = example("plant", 0)["main"](3000)
    assert truths[ranking.best] < 1.05 * min(truths.values()) < truths["logged"]
    assert max(truths.values()) > 2 * truths["logged"]
