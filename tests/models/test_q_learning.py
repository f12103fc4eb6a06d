"""`QLearningTransformer` and `td.q_learning`, against loops over numbers and exact solves."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from tdformer import InputError, td
from tdformer.models import QLearningTransformer
from tdformer.models.q_table import IndexedSteps, QTable
from tdformer.tasks import Bandits, Darkroom, RandomMDPs
from tests.helpers.contexts import assert_equal, problem

ACTIONS = 3


def leaning(states):
    return states.softmax(dim=-1)


SETTINGS = {
    "Q-learning": {"beta": 4.0},
    "sink": {"sink_value": 2.0, "sink_count": 0.4},
    "SARSA": {"policy": "logged"},
    "fixed policy": {"policy": leaning, "sink_value": -1.0},
}
every_setting = pytest.mark.parametrize("setting", SETTINGS.values(), ids=SETTINGS)


def with_actions(seed, **shape):
    context, queries = problem(seed, **shape)
    rng = np.random.default_rng(seed)
    actions, counts = rng.integers(ACTIONS, size=(2, *context.rewards.shape))
    return replace(context, actions=actions, counts=counts + 1), queries


def by_hand(context, queries, sizes, sharpness, policy="greedy", beta=1000, **sink):
    """Q is a dictionary, and every sum a loop."""
    states, after, asked = (
        [tuple(row) for row in x.tolist()] for x in (context.states, context.next_states, queries)
    )
    actions, n = context.actions.tolist(), len(states)
    values = {(s, a): 0.0 for s in states + after + asked for a in range(ACTIONS)}

    def error(i):
        ahead = np.array([values[after[i], b] for b in range(ACTIONS)])
        if policy == "greedy":
            chances = np.exp(beta * (ahead - ahead.max()))
            next_value = chances @ ahead / chances.sum()
        elif policy != "logged":
            next_value = policy(context.next_states[i]).numpy() @ ahead
        elif i + 1 < n and after[i] == states[i + 1]:
            next_value = ahead[actions[i + 1]]
        elif context.discounts[i] == 0:
            next_value = 0
        else:
            return 0
        target = context.rewards[i] + context.discounts[i] * next_value
        return float(target) - values[states[i], actions[i]]

    history = [[[0.0] * ACTIONS for _ in asked]]
    for size in sizes:
        errors = [error(i) for i in range(n)]
        for (s, a), value in list(values.items()):
            total = sink.get("sink_count", 1) if sink else 0
            update = total * (sink.get("sink_value", 0) - value)
            for i in range(n):
                gap = math.dist(s, states[i]) ** 2 + 2 * (a != actions[i])
                weight = float(context.counts[i]) * math.exp(-sharpness * gap / 2)
                total, update = total + weight, update + weight * errors[i]
            values[s, a] = value + size * update / total
        history.append([[values[s, a] for a in range(ACTIONS)] for s in asked])
    return torch.tensor(history, dtype=torch.float64)


@every_setting
def test_every_layer_is_a_step_of_the_plain_loop(setting):
    context, queries = with_actions(0)
    sizes = [0.9, 0.3, 1.0, 0.6]
    expected = by_hand(context, queries, sizes, sharpness=2, **setting)
    options = setting | {"actions": ACTIONS, "sharpness": 2, "step_size": sizes}
    assert_equal(td.q_learning(context, queries, 4, **options), expected)
    for masked in (True, False):
        model = QLearningTransformer(3, 4, shared=False, masked=masked, **options)
        assert_equal(model(context, queries, every_layer=True), expected)


@every_setting
def test_tasks_in_a_batch_and_queries_do_not_affect_each_other(setting):
    context, queries = with_actions(1, batch=(2, 3))
    model = QLearningTransformer(3, 3, actions=ACTIONS, masked=False, **setting).randomise(0.3)
    assert_equal(model(context, queries)[1, 2, :2], model(context[1, 2], queries[1, 2, :2]))


def test_on_known_dynamics_each_layer_is_a_step_of_value_iteration():
    tasks = RandomMDPs(states=5).draw(3, np.random.default_rng(0))
    model = QLearningTransformer(8, 20, actions=3, sharpness=200, beta=1e9)
    layers = model(tasks.known_dynamics(), tasks.features, every_layer=True)
    values = torch.zeros_like(tasks.rewards)
    for layer in layers:
        assert_equal(layer, values, 1e-8)
        best = values.amax(dim=-1)
        values = tasks.rewards + 0.9 * (tasks.moves * best[:, None, None]).sum(dim=-1)


def test_a_fixed_policy_and_sarsa_reach_that_policy_s_values():
    rng, policy = np.random.default_rng(0), torch.tensor([0.8, 0.2], dtype=torch.float64)
    tasks = RandomMDPs(states=3, actions=2, branching=3, gamma=0.5).draw(2, rng)
    truth = tasks.action_values(policy)
    assert (tasks.optimal_values - truth).amax() > 0.3

    fixed = QLearningTransformer(8, 50, actions=2, policy=lambda s: policy.expand(2, s.shape[1], 2))
    assert_equal(fixed(tasks.known_dynamics(), tasks.features), truth, 1e-8)
    sarsa = QLearningTransformer(8, 10, actions=2, policy="logged")
    assert_equal(sarsa(tasks.sample(500, rng, policy), tasks.features), truth, 0.12)


def test_the_sink_is_a_bonus_by_counts():
    pulls = td.Transitions([[0]] * 4, [1, 0, 0.5, 0.2], [[0]] * 4, 0, actions=[0, 0, 0, 1])
    model = QLearningTransformer(1, 5, actions=3, sink_value=1.5, sink_count=2)
    expected = [(1.5 + 2 * 1.5) / (3 + 2), (0.2 + 2 * 1.5) / (1 + 2), 1.5]
    assert model(pulls, [[0]])[0].tolist() == pytest.approx(expected)
    to_sink = 1 - model.attention(pulls, [[0]])[0].sum(dim=-1)
    assert to_sink.tolist() == pytest.approx([2 / 5, 2 / 3, 1])


@pytest.mark.parametrize("source", [RandomMDPs(features=2), Darkroom(size=4), Bandits()])
@pytest.mark.parametrize("sink_value", [None, 2.0])
@pytest.mark.parametrize("is_trained", [False, True])
def test_the_table_form_gives_the_model_s_outputs(source, sink_value, is_trained):
    rng = np.random.default_rng(0)
    tasks = source.draw(3, rng)
    width, actions = tasks.features.shape[-1], tasks.actions
    model = QLearningTransformer(width, 5, actions=actions, sink_value=sink_value)
    model = model.randomise(0.5) if is_trained else model
    walk = tasks._walk(tasks._acting_by(None, rng), 15, rng)
    steps = IndexedSteps._make(map(torch.from_numpy, walk))
    found = QTable(model, tasks.features, tasks.gamma).values(steps, steps.next_states[:, -1])
    context = tasks._along(walk)
    assert_equal(found, model(context, context.next_states[:, -1:])[:, 0].detach(), 1e-8)


@pytest.mark.parametrize(
    ("options", "changes", "message"),
    [
        ({}, {"actions": None}, "no actions"),
        ({"actions": 2}, {}, "the model has 2"),
        ({}, {"actions": [0.5] * 12}, "a whole number for each"),
        ({}, {"actions": np.eye(12, 3)}, "a whole number for each"),
        ({"policy": "sarsa"}, {}, '"logged"'),
        ({"policy": lambda states: states}, {}, "sum to 1"),
        ({"sink_count": 0}, {}, "sink_count is 0"),
        ({"beta": math.inf}, {}, "a finite number"),
    ],
)
def test_bad_arguments_are_refused(options, changes, message):
    context, queries = with_actions(0)
    with pytest.raises(InputError, match=message):
        QLearningTransformer(3, 1, **{"actions": 3} | options)(replace(context, **changes), queries)
