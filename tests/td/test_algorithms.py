"""The plain algorithms and measures, against arithmetic done another way."""

import math

import numpy as np
import pytest
import torch

from tdformer import InputError, td
from tdformer.tasks import BoyanChains
from tests.helpers.contexts import assert_equal, problem


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        (td.LinearKernel(), 16),
        (td.ExponentialKernel(4), math.exp(4)),
        (td.GaussianKernel(2), math.exp(-25 / 8)),
        (td.LaplaceKernel(2), math.exp(-5 / 2)),
        (td.MaternKernel(2), 3.5 * math.exp(-5 / 2)),
        (td.DotProductScore(3), 48),
        (td.GaussianScore(2), -25 / 8),
    ],
)
def test_kernels_and_scores_match_their_formulas(kernel, expected):
    score = kernel(torch.tensor([[1.0, 2.0], [0.0, 9.0]]), torch.tensor([[4.0, 6.0]]))
    assert score[0].item() == pytest.approx(expected)


def one_number_at_a_time(context, queries, steps, weights, backup=False):
    rows = list(zip(*(x.tolist() for x in list(vars(context).values())[:4]), strict=True))

    def value(point, step):
        if step == 0:
            return 0.0
        pairs = zip(weights([row[0] for row in rows], point), rows, strict=True)
        if backup:
            return sum(k * (r + g * value(u, step - 1)) for k, (_, r, u, g) in pairs)
        errors = (
            k * (r + g * value(u, step - 1) - value(s, step - 1)) for k, (s, r, u, g) in pairs
        )
        return value(point, step - 1) + 0.7 * sum(errors)

    return pytest.approx([value(query, steps) for query in queries.tolist()], abs=1e-12)


def laplace(states, point):
    return np.exp([-math.dist(state, point) for state in states])


def test_kernel_td_takes_the_mean_over_the_context():
    context, queries = problem(0, n=4)
    values = td.kernel_td(context, queries, 3, kernel=td.LaplaceKernel(), step_size=0.7)[-1]
    assert values.tolist() == one_number_at_a_time(context, queries, 3, lambda *x: laplace(*x) / 4)


def test_the_logarithm_of_a_kernel_as_score_gives_normalised_kernel_td():
    def weights(*arguments):
        return laplace(*arguments) / laplace(*arguments).sum()

    def score(sources, points):
        return td.LaplaceKernel()(sources, points).log()

    context, queries = problem(0, n=4)
    values = td.softmax_td(context, queries, 3, score=score, step_size=0.7)[-1]
    assert values.tolist() == one_number_at_a_time(context, queries, 3, weights)
    values = td.softmax_backup(context, queries, 3, score=score)[-1]
    assert values.tolist() == one_number_at_a_time(context, queries, 3, weights, backup=True)


def test_sharp_scores_on_one_hot_states_give_tabular_td():
    rng = np.random.default_rng(0)
    path, rewards, table = rng.integers(4, size=41), rng.normal(size=40), np.zeros(4)
    for _ in range(6):
        errors = rewards + 0.9 * table[path[1:]] - table[path[:-1]]
        table = table + 0.5 * np.bincount(path[:-1], errors) / np.bincount(path[:-1])
    context = td.Transitions.from_path(np.eye(4)[path], rewards, 0.9)
    values = td.softmax_td(context, np.eye(4), 6, score=td.DotProductScore(60), step_size=0.5)
    assert_equal(values[-1], torch.tensor(table))


def test_the_linear_kernel_gives_linear_td_which_ends_at_lstd():
    context, queries = problem(1, n=60)
    iterates = td.batch_td(context, 400)
    assert_equal(
        td.kernel_td(context, queries, 400, kernel=td.LinearKernel()), iterates @ queries.T
    )
    now, after = context.states, context.discounts[:, None] * context.next_states
    assert_equal(iterates[-1], torch.linalg.solve(now.T @ (now - after), now.T @ context.rewards))


def test_the_backup_contracts_where_softmax_td_diverges():
    context = td.Transitions([[1.0], [-1.0]], [1.0, 0.0], [[3.0], [-3.0]], 0.99)
    score = td.DotProductScore(0.3)
    assert td.softmax_td(context, [[1.0]], 300, score=score)[-1].abs() > 1e6
    changes = td.softmax_backup(context, [[1.0]], 300, score=score).diff(dim=0).abs()[:, 0]
    assert (changes <= 0.99 ** torch.arange(300)).all()


def test_the_margin_of_a_log_counts_repeats_and_takes_the_minimum():
    log, score = np.eye(2)[[0, 0, 0, 1]], td.DotProductScore(5)
    found = td.diagonality(log, 0.5, score=score, error=1e-3)
    margin = math.exp(5) / (math.exp(5) + 3) - 0.75
    assert found.margin.item() == pytest.approx(margin)
    assert (1 - margin) ** found.depth <= 1e-3 < (1 - margin) ** (found.depth - 1)
    known = td.diagonality(np.eye(2), 0.5, distribution=[0.75, 0.25], score=score)
    assert known.margin.item() == pytest.approx(margin)
    assert td.diagonality(log, 0.5).depth == math.inf


def test_a_long_log_in_blocks_gives_the_whole_matrix_s_diagonal():
    states = problem(0, n=2500)[0].states.unique(dim=0)
    expected = (states @ states.T).softmax(dim=1).diagonal()
    assert_equal(td.diagonality(states, 0.9).self_attention, expected)


def test_the_promised_depth_is_enough():
    tasks = BoyanChains(features=16, unit_features=True).draw(5, np.random.default_rng(0))
    score = td.DotProductScore(40)
    found = td.diagonality(tasks.features, 0.9, distribution=tasks.stationary, score=score)
    every = torch.arange(10)
    exact = td.Transitions(
        tasks.features[:, every.repeat_interleave(10)],
        tasks.rewards[:, every.repeat_interleave(10)],
        tasks.features[:, every.repeat(10)],
        0.9,
        (tasks.stationary[..., None] * tasks.moves).flatten(1),
    )
    values = td.softmax_td(exact, tasks.features, int(found.depth.max()), score=score)[-1]
    assert ((values - tasks.values).abs().amax(1) <= 0.01 * tasks.values.abs().amax(1)).all()


def test_the_measures_match_their_matrix_forms():
    tasks, w = BoyanChains().draw(1, np.random.default_rng(0)), np.array([0.5, -1, 2, 0])
    x, r, p, mu, v = (
        getattr(tasks, name)[0].numpy()
        for name in ("features", "rewards", "moves", "stationary", "values")
    )
    bellman = r + 0.9 * p @ x @ w - x @ w
    projected = x @ np.linalg.lstsq(np.sqrt(mu)[:, None] * x, np.sqrt(mu) * bellman)[0]
    known = tasks.known_dynamics()
    assert td.mspbe(w, known).item() == pytest.approx(mu @ projected**2)
    assert td.eun(w, known).item() == pytest.approx(np.sum((x.T @ (mu * bellman)) ** 2))
    assert td.msve(x @ w, v, mu).item() == pytest.approx(mu @ (x @ w - v) ** 2)
    theta = torch.tensor(w, requires_grad=True)
    targets = known.rewards + 0.9 * known.next_states @ theta
    norm = td.neu(known.states @ theta, targets, [theta], tasks.stationary)
    assert norm.item() == pytest.approx(np.linalg.norm(x.T @ (mu * bellman)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda c: td.Transitions(c.states, c.rewards[1:], c.states, 0.9),
            r"rewards \(\.\.\., n\)",
        ),
        (lambda c: td.Transitions([["a"]], [1], [[1]], 0.9), "array of numbers"),
        (lambda c: td.softmax_td(c, np.ones((2, 5)), 3), r"\(\.\.\., q, 3\)"),
        (lambda c: td.batch_td(c, 3, step_size=[1, 2]), "or 3 of them"),
        (lambda c: td.batch_td(c, -1), "at least 0"),
        (lambda c: td.eun([1, 2], c), r"Give \(\.\.\., 3\)"),
        (lambda c: td.diagonality(c.states[None], 0.9), "with a distribution"),
        (lambda c: td.diagonality(c.states, 1.5), "from 0 to 1"),
        (lambda c: td.LaplaceKernel(0), "bandwidth"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(InputError, match=message):
        call(problem(0)[0])
