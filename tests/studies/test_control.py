"""The parts of the control study that its claims rest on."""

import numpy as np
import torch

from tdformer.models import QLearningTransformer
from tdformer.studies.control import construction
from tdformer.studies.control.keeping import kept
from tdformer.studies.experiments import Setup
from tdformer.tasks import RandomMDPs
from tests.helpers.contexts import assert_equal


def test_a_merged_walk_reads_like_the_walk():
    rng = np.random.default_rng(0)
    tasks = RandomMDPs(states=4).draw(3, rng)
    walk = tasks._walk(tasks._acting_by(None, rng), 40, rng)
    model = QLearningTransformer(8, 5, actions=3, sharpness=1)
    merged = construction._without_padding(construction.merged(tasks, walk))
    assert_equal(model(merged, tasks.features), model(tasks._along(walk), tasks.features))


def test_only_what_is_missing_is_measured(tmp_path):
    calls = []

    def measure(setup, factor, seed):
        calls.append((factor, seed))
        return {"product": torch.tensor([factor * seed])}

    def products(factor, *seeds):
        setup = Setup(seeds, True, tmp_path, torch.device("cpu"), progress=False)
        return kept(setup, measure, factor)["product"].tolist()

    assert [products(2, 3), products(2, 3, 4), products(5, 3)] == [[[6]], [[6], [8]], [[15]]]
    assert calls == [(2, 3), (2, 4), (5, 3)]


def test_an_unknown_experiment_is_refused_with_the_known_ones(run):
    outcome = run("study", "control", "--only", "bandits")
    assert (outcome.status, "'exploration'" in outcome.err) == (2, True)
