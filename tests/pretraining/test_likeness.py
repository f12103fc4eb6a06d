"""`closest_algorithms` must find an algorithm that was planted."""

import pytest
import torch

from tdformer import InputError, models, td
from tdformer.pretraining import closest_algorithms
from tdformer.tasks import Bandits, BoyanChains, RandomMDPs

CHAINS = BoyanChains(features=4)
PROCESSES = RandomMDPs(states=4, actions=2, features=4)
SMALL = {"context": 12, "tasks": 4, "max_depth": 8}


def q_learning(layers, **options):
    return models.QLearningTransformer(4, layers, actions=2, sharpness=4, **options)


@pytest.mark.parametrize(
    ("model", "source", "algorithm", "settings"),
    [
        (models.SoftmaxTDTransformer(4, 5, step_size=0.7), CHAINS, "softmax TD", {"scale": 1}),
        (models.LinearTDTransformer(4, 2, step_size=0.7), CHAINS, "linear TD", {}),
        (
            models.KernelTDTransformer(4, 3, kernel=td.GaussianKernel(0.8), step_size=0.7),
            CHAINS,
            "kernel TD",
            {"bandwidth": 0.8},
        ),
        (q_learning(4, step_size=0.7), PROCESSES, "Q-learning", {"sharpness": 4}),
        (q_learning(3, step_size=0.7, policy="logged"), PROCESSES, "SARSA", {"sharpness": 4}),
        (
            q_learning(2, step_size=0.7, sink_value=-2, sink_count=0.3),
            PROCESSES,
            "Q-learning with a sink",
            {"sharpness": 4, "sink_value": -2, "sink_count": 0.3},
        ),
    ],
)
def test_it_finds_the_algorithm_the_depth_and_the_step_size(model, source, algorithm, settings):
    best, *_, worst = closest_algorithms(model, source, **SMALL)
    assert (best.algorithm, best.depth) == (algorithm, model.layers)
    assert best.step_size == pytest.approx(0.7, rel=0.01)
    assert best.settings == pytest.approx(settings, rel=0.01)
    assert best.error < 1e-3 < 0.3 < worst.error
    assert str(best).startswith(f"{algorithm} (depth {model.layers}, step_size 0.7")


def test_logits_are_compared_up_to_a_scale_and_a_shift():
    optimist = models.QLearningTransformer(1, 1, actions=5, sink_value=1.5)

    def logits(context, queries):
        return 20 * optimist(context, queries) + context.rewards.sum(dim=1)[:, None, None]

    best = closest_algorithms(logits, Bandits(), logits=True, **SMALL | {"max_depth": 2})[0]
    assert (best.algorithm, best.error < 0.01) == ("Q-learning with a sink", True)


def test_a_deep_construction_on_a_long_context_is_near_the_true_values():
    chains = BoyanChains(states=3, features=8, gamma=0.5)
    model = models.SoftmaxTDTransformer(8, 30)
    best = closest_algorithms(model, chains, context=300, tasks=2, max_depth=1)[0]
    assert (best.algorithm, best.depth) == ("true values", None)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda _, queries: torch.zeros(queries.shape[:2]), {}, "all 0"),
        (models.LinearTDTransformer(4, 1), {"logits": True}, "no logit"),
        ({0: None}, {}, r"run.models\[0\]"),
    ],
)
def test_bad_arguments_are_refused(model, options, message):
    with pytest.raises(InputError, match=message):
        closest_algorithms(model, CHAINS, **SMALL, **options)
