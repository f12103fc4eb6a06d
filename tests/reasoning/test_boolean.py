"""The Boolean laboratory, against enumeration by plain loops and autograd."""

import itertools
import math
from functools import partial

import numpy as np
import pytest
import torch

from tdformer import InputError
from tdformer.reasoning import (
    AND,
    OR,
    PARITY,
    BooleanTask,
    BooleanTransformer,
    Gate,
    PolicyGradient,
    SignUpdate,
    Supervised,
    critical_component,
    gradient,
    separation,
    train,
)
from tests.helpers.contexts import assert_equal

NAND = Gate("NAND", lambda a, b: -torch.minimum(a, b), lambda z: 1 - torch.relu(z))
RIPPLED = Gate("rippled", torch.mul, lambda z: torch.sin(2.5 * torch.pi * z) ** 2)
every_gate = pytest.mark.parametrize("gate", [PARITY, AND, OR, NAND], ids=lambda gate: gate.name)
every_shape = pytest.mark.parametrize("shape", ["tree", "serial"])
LEARNERS = [
    PolicyGradient(),
    PolicyGradient(labels="true"),
    PolicyGradient(reward="final"),
    Supervised(),
    Supervised(teacher_forcing=True),
]


def pair(gate, d=5, k=4, shape="tree", spread=0.0, masked=True):
    model = BooleanTransformer(gate, d, k, shape=shape, masked=masked)
    noise = torch.randn(model.scores.shape, generator=torch.Generator().manual_seed(0))
    model.scores.data += spread * noise
    return model, BooleanTask(gate, d, k, shape=shape, seed=1)


def all_bits(count):
    return torch.tensor(list(itertools.product([-1.0, 1.0], repeat=count)), dtype=torch.float64)


def chances_of(model, task, sequences):
    plus = model(sequences)
    return torch.where(sequences[:, task.d :] > 0, plus, 1 - plus) / 2 ** (task.d / (task.k - 1))


def autograd_gradient(model, task, learner):
    if isinstance(learner, Supervised):
        truth = task.sequences(all_bits(task.d))
        read = truth if learner.teacher_forcing else model.generate(all_bits(task.d))
        hinge = (1 - (2 * model(read) - 1) * truth[:, task.d :]).clamp(min=0)
        return torch.autograd.grad(-hinge.mean(), model.scores)[0]
    sequences = all_bits(task.d + task.k - 1)
    chance, truth = (
        chances_of(model, task, sequences).prod(dim=1),
        task.sequences(sequences[:, : task.d]),
    )
    if learner.reward == "final":
        return torch.autograd.grad(chance @ (sequences[:, -1] * truth[:, -1]), model.scores)[0]
    source, found = sequences if learner.labels == "own" else truth, torch.zeros_like(model.scores)
    paid = sequences[:, task.d :] * task.gate.combine(*source[:, task.children].unbind(-1))
    for level in task._layout.levels:
        reward = chance @ paid[:, level].sum(dim=1) / (task.k - 1)
        found[:, level] = torch.autograd.grad(reward, model.scores, retain_graph=True)[0][:, level]
    return found


@every_shape
@pytest.mark.parametrize(("gate", "whole"), [(PARITY, math.prod), (AND, min), (OR, max)])
def test_the_last_token_is_the_function_of_the_hidden_bits(gate, whole, shape):
    task, inputs = BooleanTask(gate, 10, 8, shape=shape), all_bits(10)
    expected = [whole(row) for row in inputs[:, task.subset].tolist()]
    assert task.sequences(inputs)[:, -1].tolist() == expected


@every_gate
@every_shape
def test_exercises_put_every_pair_before_every_gate(gate, shape):
    task = BooleanTask(gate, 20, 16, shape=shape)
    sequences = task.sequences(task.exercises(60, np.random.default_rng(0)))
    assert [len(sequences[:, children].unique(dim=0)) for children in task.children] == [4] * 15
    assert task.accuracy(torch.cat([sequences[:, :20], -torch.ones(60, 15)], dim=1)) < 0.5


def test_the_mask_shows_a_level_the_whole_level_before_it():
    def seen(token, **options):
        return (
            BooleanTransformer(PARITY, 9, 8, **options).visible[:, token].nonzero()[:, 0].tolist()
        )

    assert (seen(3), seen(4), seen(6)) == ([*range(9)], [9, 10, 11, 12], [13, 14])
    assert seen(5, masked=False) == [*range(13)]
    assert seen(3, shape="serial") == [*range(9), 11]


@every_gate
@every_shape
@pytest.mark.parametrize("learner", LEARNERS, ids=str)
def test_exact_gradients_match_autograd_and_sampled_ones_match_those(gate, shape, learner):
    model, task = pair(gate, shape=shape, spread=0.7)
    exact, sampled = gradient(model, task, learner, None), gradient(model, task, learner, 40_000)
    assert exact.mean.abs().max() > 1e-3
    assert_equal(exact.mean, autograd_gradient(model, task, learner))
    assert ((sampled.mean - exact.mean).abs() <= 5 * sampled.standard_error + 1e-12).all()


@every_gate
def test_standard_errors_are_the_spread_of_repeats_also_where_the_activation_is_0_or_1(gate):
    model, task = pair(gate, d=6)
    repeats = [gradient(model, task, PolicyGradient(), 500, seed) for seed in range(150)]
    means, errors = (torch.stack(part)[:, :6, :2] for part in zip(*repeats, strict=True))
    assert (means.std(dim=0) / errors.mean(dim=0)).mean().item() == pytest.approx(1, abs=0.1)
    exact = gradient(model, task, PolicyGradient(), None).mean[:6, :2]
    assert ((means.mean(dim=0) - exact).abs() < 0.4 * errors.mean(dim=0)).all()


@every_gate
@every_shape
def test_the_critical_component_gives_autograd_s_gradient(gate, shape):
    model, task = pair(gate, shape=shape, spread=0.7)
    sequences, attention = all_bits(8), model.attention().detach()
    critical = critical_component(model, task, sequences)
    centred = attention * (critical - (attention * critical).sum(dim=1, keepdim=True))
    mean = torch.einsum("n,npt->pt", chances_of(model, task, sequences).prod(dim=1), centred)
    assert_equal(mean, autograd_gradient(model, task, PolicyGradient()))


@pytest.mark.parametrize("gate", [PARITY, AND, OR, NAND, RIPPLED], ids=lambda gate: gate.name)
@pytest.mark.parametrize(
    ("shape", "inputs", "k"),
    [("tree", "sampled", 8), ("tree", "true", 8), ("serial", "sampled", 5), ("serial", "true", 8)],
)
def test_separation_matches_enumeration(gate, shape, inputs, k):
    model, task = pair(gate, d=8, k=k, shape=shape)
    sequences = all_bits(8 + k - 1) if inputs == "sampled" else task.sequences(all_bits(8))
    weights = chances_of(model, task, sequences).prod(dim=1).detach()
    weights = weights if inputs == "sampled" else torch.full_like(weights, 2**-8)
    mean = torch.einsum("n,npt->pt", weights, critical_component(model, task, sequences))
    expected = []
    for token in (level.start for level in task._layout.levels):
        others = model.visible[:, token].clone()
        others[task.children[token]] = False
        rival = mean[others, token].max() if others.any() else -math.inf
        expected.append(float(mean[task.children[token], token].min() - rival))
    assert separation(task, inputs).margins == pytest.approx(expected, abs=1e-10)


def test_on_a_true_serial_and_a_late_input_ties_with_the_bits_before_it():
    margins = separation(BooleanTask(AND, 20, 16, shape="serial"), "true").margins
    assert min(margins[:10]) > 0 == min(margins[10:]) == max(margins[10:])


def test_a_level_that_fails_separation_is_the_one_that_is_not_learned():
    model, task = pair(RIPPLED, d=20, k=16)
    found = separation(task)
    assert (found.learnable, [margin > 0 for margin in found.margins]) == (
        False,
        [True, False, True, True],
    )
    slopes = task.child_attention(gradient(model, task, PolicyGradient(), 1_500_000).mean)
    assert (slopes[8:12] < 0).all()
    assert (slopes[12:14] > 0).all()
    stepped = Gate("stepped", torch.mul, lambda z: (z.abs() > 0.5).double())
    assert not separation(BooleanTask(stepped, 20, 16)).learnable


def test_two_rl_updates_follow_the_closed_form():
    model, task = pair(PARITY, d=20, k=16)
    history = train(model, task, PolicyGradient(), updates=2, rule=SignUpdate(0.5), samples=50_000)
    visible = torch.tensor([20] * 8 + [8] * 4 + [4] * 2 + [2], dtype=torch.float64)
    assert_equal(history.child_attention[2], 1 / (2 + (visible - 2) * math.exp(-2)))


@every_gate
def test_rl_takes_one_update_and_fine_tuning_one_for_each_level(gate):
    def learned(learner):
        history = train(*pair(gate, d=10, k=8), learner, updates=2, samples=50_000)
        assert history.accuracy[-1] == 1 > history.accuracy[0]
        return (history.child_attention > 0.45).sum(dim=1).tolist()

    assert learned(PolicyGradient()) == learned(Supervised(teacher_forcing=True)) == [1, 7, 7]
    assert learned(Supervised()) == [1, 5, 7]


def test_the_loss_filter_withholds_all_after_the_first_unsettled_token():
    model, task = pair(PARITY, shape="serial", spread=0.7)
    model.scores.data[task.children[0], 0] = 9
    moved = gradient(model, task, Supervised(loss_filter=True), None).mean.any(dim=0)
    assert moved.tolist() == [True, True, False]


def test_an_ordinary_optimiser_learns_too():
    adam = partial(torch.optim.Adam, lr=0.3)
    history = train(*pair(PARITY, d=8), PolicyGradient(), updates=25, samples=2000, rule=adam)
    assert history.accuracy[-1] == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: BooleanTask(AND, 4, 8), "at most d"),
        (lambda: BooleanTransformer(AND, 20, 6), "power of two"),
        (lambda: train(*pair(AND, 128, 64), Supervised(), samples=None), r"2\^128 cases"),
        (lambda: gradient(*pair(AND, 20, 16), PolicyGradient(), None), r"2\^35 cases"),
        (lambda: train(pair(AND, 6)[0], pair(AND)[1], Supervised()), "same d, k and shape"),
        (lambda: pair(AND)[0].generate([[0, 1, 1, 0, 1]]), "Give ±1"),
        (lambda: Gate("first", lambda a, b: a, torch.square), "must be symmetric"),
        (lambda: Gate("steep", torch.mul, lambda z: 3 * z**2 - 2 * z**4), r"to \[0, 1\]"),
        (lambda: Gate("plain", min, torch.relu), "torch operations"),
        (lambda: PolicyGradient("dense"), "'process' or 'final'"),
    ],
)
def test_impossible_requests_are_refused(call, message):
    with pytest.raises(InputError, match=message):
        call()
