"""The shipped model, its prior, and training it further."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

import tdformer
from tdformer import models, td
from tdformer.models.adaptive.block import Block
from tdformer.models.adaptive.heads import Heads
from tdformer.pretraining import Recipe, pretrain, streams
from tdformer.tasks import BoyanChains, LoggedTasks, SyntheticProcesses
from tdformer.td.context import Context
from tests.helpers.checks import holds
from tests.helpers.decisions import steered_value, steering
from tests.helpers.stored_results import sign

GAMMA, PULL = 0.9, 0.8
MODEL = models.pretrained().requires_grad_(False)


def process(episodes=20, steps=40, width=3, seed=0):
    """Autoregressions that pay x₀ + x₁², as a log, a context, and some states with true values."""
    rng = np.random.default_rng(seed)
    path = rng.normal(size=(episodes, steps + 1, width))
    for t in range(steps):
        path[:, t + 1] = PULL * path[:, t] + (1 - PULL**2) ** 0.5 * path[:, t + 1]
    now, after = path[:, :-1].reshape(-1, width), path[:, 1:].reshape(-1, width)
    rewards, x = now[:, 0] + now[:, 1] ** 2, rng.normal(size=(200, width))
    log = {"observations": now, "rewards": rewards, "next_observations": after}
    log["timeouts"] = np.arange(len(now)) % steps == steps - 1
    truth = (
        1 / (1 - GAMMA) + x[:, 0] / (1 - GAMMA * PULL) + (x[:, 1] ** 2 - 1) / (1 - GAMMA * PULL**2)
    )
    return log, td.Transitions(now, rewards, after, GAMMA), x, truth


def error(values, truth):
    return np.sqrt(np.mean((np.asarray(values) - truth) ** 2)) / truth.std()


def test_it_finds_the_values_and_is_what_evaluate_runs():
    log, context, queries, truth = process(60)
    values = MODEL(context, queries).numpy()
    # Over six logs these are 0.24 ± 0.035, 0.20 ± 0.035 and 0.06 ± 0.02, as mean ± deviation.
    assert error(values, truth) < 0.3
    assert np.std(values - truth) < 0.2 * truth.std()
    assert error(tdformer.evaluate(log, GAMMA).predict(queries), values) < 0.1


def test_a_program_that_sets_the_number_of_threads_gets_the_same_value(tmp_path, monkeypatch):
    log = process(150)[0]  # long enough for systems that torch factorises in parallel
    np.savez(tmp_path / "log.npz", **log)
    # In a process of its own, since the setting cannot be undone.
    program = "import torch, tdformer; torch.set_num_threads(2)\n"
    program += f"print(tdformer.evaluate('log.npz', {GAMMA}).value)"
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")  # the other core is busy with other tests
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, timeout=300)
    assert float(printed) == pytest.approx(tdformer.evaluate(log, GAMMA).value, rel=1e-3)


def test_its_layers_come_to_rest_at_the_fixed_point():
    _, context, queries, _ = process()
    layers, rest = MODEL(context, queries, every_layer=True), MODEL(context, queries)
    assert layers.shape == (MODEL.layers + 1, len(queries))
    gaps = (layers - rest).abs().amax(dim=1)
    assert gaps[1] > 0.1 > gaps[50] > 1e-6 > gaps[-1]


def test_its_answer_depends_on_neither_the_order_nor_the_units_of_columns_and_rewards():
    _, context, queries, _ = process(width=5)

    def changed(states):
        states = np.asarray(states)[:, [3, 1, 4, 0, 2]] * [1e4, -1, 1e-3, 7, -50] + [
            0,
            1e3,
            5,
            0,
            1,
        ]
        return np.c_[states, np.full(len(states), 3.0)]

    other = td.Transitions(
        changed(context.states), 100 * context.rewards, changed(context.next_states), GAMMA
    )
    assert MODEL(other, changed(queries)) / 100 == pytest.approx(MODEL(context, queries), abs=1e-4)


def test_tasks_of_a_batch_padding_and_queries_do_not_affect_each_other():
    (_, first, queries, _), (_, second, *_) = process(5), process(5, seed=1)
    parts = [
        torch.stack(pair) for pair in zip(*(vars(x).values() for x in (first, second)), strict=True)
    ]
    parts[-1][1, 120:] = 0
    both = MODEL(td.Transitions(*parts), queries)
    assert both[0, :7] == pytest.approx(MODEL(first, queries[:7]))
    assert both[1] == pytest.approx(MODEL(second[:120], queries))


def test_it_recovers_the_exact_values_of_a_chain_from_counts():
    tasks = BoyanChains().draw(2, np.random.default_rng(0))
    here, there = torch.cartesian_prod(*[torch.arange(10)] * 2).T
    counts = 1e6 * tasks.stationary[:, here] * tasks.moves[:, here, there]
    states = tasks.features
    context = td.Transitions(states[:, here], tasks.rewards[:, here], states[:, there], 0.9, counts)
    assert (MODEL(context, states) - tasks.values).abs().max() < 0.01


@pytest.mark.parametrize("n", [1, 2, 7])
@pytest.mark.parametrize("spread", [0, 1])
def test_a_tiny_or_constant_context_has_an_answer(n, spread):
    states = spread * np.arange(n + 1.0)[:, None]
    values = MODEL(td.Transitions.from_path(states, np.ones(n), 0.5), [[0.0]])
    assert values.item() == pytest.approx(2)


def test_it_sees_past_hundreds_of_idle_columns():
    log, _, queries, truth = process(300, width=300)
    assert error(tdformer.evaluate(log, GAMMA).predict(queries), truth) < 0.3


def test_the_fixed_points_gradient_is_that_of_a_plain_solve():
    _, task, *_ = process(3, 10)
    context, counts = Context.of(task, 5)
    metric, scales, mixture, trace, decay = leaves = [
        torch.tensor(x, dtype=torch.float64, requires_grad=True)
        for x in ([[1, 0.2], [0, 0.5], [0.3, 0.1]], [[1, 1], [0.3, 0.6]], [1, 2], 0.7, 0.1)
    ]
    centres = context.states[:8] + 0.01

    def scores(x):
        own = [
            td.MaternKernel()(x @ metric * s, centres[:k] @ metric * s)
            for s, k in zip(scales, (8, 3), strict=True)
        ]
        return torch.cat([*own, torch.ones(len(x), 1)], dim=1)

    heads = Heads(metric, centres, scales, (8, 3), mixture)
    now, after, traces = scores(task.states), scores(task.next_states), []
    for i, row in enumerate(now):
        traces.append(row + (trace * GAMMA * traces[-1] if i % 10 else 0))
    traces = torch.stack(traces)
    system = traces.T @ (now - GAMMA * after) + decay * heads.penalty()
    plain = torch.linalg.solve(system, traces.T @ task.rewards)
    found = Block(context, counts, heads, trace, decay).fixed_point()
    assert found.detach() == pytest.approx(plain.detach())
    slopes = (
        torch.autograd.grad(w.square().sum(), leaves, retain_graph=True) for w in (found, plain)
    )
    for ours, theirs in zip(*slopes, strict=True):
        assert torch.allclose(ours, theirs, rtol=1e-5)


def test_the_prior_is_seeded_and_its_targets_are_what_its_logs_teach():
    source = SyntheticProcesses(64)
    tasks = source(6, 1000, np.random.default_rng(0))
    assert torch.equal(tasks.states, source(6, 1000, np.random.default_rng(0)).states)
    assert len(set(tasks.counts.sum(dim=1).tolist())) > 3
    asked = tasks[:, -64:]
    pairs = torch.stack([MODEL(tasks[:, :-64], asked.states), asked.rewards], dim=1)
    # Some of these short logs teach little. Unrelated targets would give 0 ± 0.05.
    assert np.mean([pair.corrcoef()[0, 1] for pair in pairs]) > 0.3


@pytest.mark.usefixtures("least_work")
def test_the_command_resumes_to_the_same_weights_and_evaluate_takes_them(run, monkeypatch):
    monkeypatch.setattr(streams, "_TRANSITIONS_PER_CALL", 1000)
    command = ("pretrain", "adaptive", "--context", 300, "--held-out", 16, "--json", "--out")
    for out, steps in (("whole", 4), ("parts", 2), ("parts", 4)):
        assert json.loads(run(*command, out, "--steps", steps).out)["diverged"] == []
    whole, parts = (models.load_models(out)[0] for out in ("whole", "parts"))
    assert all(map(torch.equal, whole.parameters(), parts.parameters()))
    log, _, queries, _ = process()
    own, usual = (tdformer.evaluate(log, GAMMA, weights=x) for x in ("whole", None))
    assert (own.method, own.status) == ("auto", "ok")
    assert 1e-3 < error(own.predict(queries), usual.predict(queries)) < 0.5
    log = steering(True, 10, 4)
    result = tdformer.evaluate(log, GAMMA, policy=sign, weights=whole)
    worst = log["reward"].min() / (1 - GAMMA)
    assert holds(result, steered_value(sign, log["state"][::4]), widest=-worst / 4)


def test_logged_tasks_hold_out_returns_from_other_episodes():
    log, *_ = process(8, 10)
    task = LoggedTasks([log], GAMMA, queries=5)(1, 100, np.random.default_rng(0))[0]
    rows = [
        (log["observations"] == x.numpy()).all(axis=1).argmax()
        for x in task.states[task.counts > 0]
    ]
    assert not {row // 10 for row in rows[:-5]} & {row // 10 for row in rows[-5:]}
    for row, asked in zip(rows[-5:], range(95, 100), strict=True):
        paid = log["rewards"][row : row // 10 * 10 + 10]
        assert task.rewards[asked] == pytest.approx(paid @ GAMMA ** np.arange(len(paid)))
        assert task.discounts[asked] == pytest.approx(GAMMA ** len(paid))


def test_fine_tuning_on_logs_of_different_widths_lowers_the_error_on_a_new_one():
    start = models.AdaptiveTDTransformer(blocks=1)
    with torch.no_grad():
        start.controller.set_directly.bias[3:6] += 2  # far too much decay
    source = LoggedTasks([process(width=2 + i, seed=i)[0] for i in range(3)], GAMMA, 64)
    recipe = Recipe(steps=25, context=400, held_out=64, tasks=1, learning_rate=0.01, half_life=20)
    tuned = pretrain(start, source, recipe)
    log, _, queries, truth = process(seed=9)
    before, after = (
        error(tdformer.evaluate(log, GAMMA, weights=x).predict(queries), truth)
        for x in (start, tuned)
    )
    assert after < 0.85 * before  # over fresh logs the ratio is 0.70, with a deviation of 0.06
    with pytest.raises(tdformer.InputError, match="held_out"):
        pretrain(start, BoyanChains(), replace(recipe, held_out=0))
