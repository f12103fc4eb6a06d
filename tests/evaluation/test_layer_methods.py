"""`evaluate` layer by layer, and with pretrained weights."""

import json

import numpy as np
import pytest
import torch

import tdformer
from tdformer import InputError, td
from tdformer.models import ChainOfThoughtTDTransformer, SoftmaxTDTransformer, load_models
from tests.helpers.checks import codes
from tests.helpers.processes import autoregression, autoregression_values, counted_chain, walk

METHODS = ["softmax", "softmax-backup", "cot", "kernel"]


def corridor(episodes=25):
    """x falls by a random step until it is below 0, paying the distance: V(x) ≈ x at γ = 1."""
    rng, rows = np.random.default_rng(0), []
    for x in rng.uniform(0.9, 1, episodes):
        while x >= 0:
            after = x - rng.uniform(0.05, 0.15)
            rows.append(([x], x - max(after, 0), [after], after < 0))
            x = after
    names = ("observations", "rewards", "next_observations", "terminals")
    return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))


@pytest.mark.parametrize("method", METHODS)
def test_on_discrete_states_each_layer_is_one_backup_of_the_counted_chain(method):
    log = walk()
    paid, moves = counted_chain(log["state"], log["reward"], log["terminated"], 6)
    shallow = tdformer.evaluate(log, 0.9, method=method, depth=3)
    expected = paid + 0.9 * moves @ (paid + 0.9 * moves @ paid)
    assert shallow.predict(np.arange(1, 6)) == pytest.approx(expected[1:])
    assert {"not_converged", "method_disagrees"} <= set(codes(shallow))
    deep = tdformer.evaluate(log, 0.9, method=method)
    assert (deep.status, deep.value) == (
        "ok",
        pytest.approx(tdformer.evaluate(log, 0.9).value, 1e-3),
    )
    assert deep.margin == (pytest.approx(0.05) if method == "softmax" else None)


@pytest.mark.parametrize("method", ["softmax-backup", "cot", "kernel"])
def test_terminations_end_the_return_and_the_result_can_be_saved(method, tmp_path):
    result, states = tdformer.evaluate(corridor(), 1, method=method, depth=600), [[0.2], [0.7]]
    assert result.predict(states) == pytest.approx([0.2, 0.7], abs=0.03)
    assert result.interval[0] <= result.value <= result.interval[1]
    result.save(tmp_path / "saved")
    loaded = tdformer.load_result(tmp_path / "saved")
    assert (loaded.method, loaded.depth) == (method, 600)
    assert np.array_equal(loaded.predict(states), result.predict(states))


def test_cut_off_episodes_are_bootstrapped():
    result = tdformer.evaluate(autoregression(episodes=200, steps=5), 0.8, method="cot")
    states = [[-1, 0], [1, 0]]
    assert result.predict(states) == pytest.approx(autoregression_values(states, 0.8), abs=0.7)


def test_softmax_td_that_diverges_fails_with_its_margin_and_a_remedy_that_works(run):
    np.savez("log.npz", **autoregression(episodes=100, steps=4))
    outcome = run("evaluate", "log.npz", "--gamma", 0.99, "--method", "softmax", "--json")
    answer = json.loads(outcome.out)
    assert (outcome.status, answer["value"], answer["warnings"][0]["code"]) == (1, None, "diverged")
    assert answer["margin"] < 0
    assert "softmax-backup" in outcome.err
    assert run("evaluate", "log.npz", "--gamma", 0.99, "--method", "softmax-backup").status == 0


def test_a_shallow_softmax_td_outside_the_condition_is_doubtful():
    result = tdformer.evaluate(autoregression(episodes=20), 0.5, method="softmax", depth=4)
    assert "not_diagonal" in codes(result)


def test_a_checkpoint_s_model_reads_the_raw_log(run):
    log = autoregression(episodes=10, steps=8)
    np.savez("log.npz", **log)
    run("pretrain", "softmax", "--steps", 20, "--seeds", 2, "--start-scale", 0)
    flags = ["--weights", "softmax.safetensors", "--seed", 1, "--depth", 2, "--save", "saved"]
    answer = json.loads(run("evaluate", "log.npz", "--gamma", 0.9, *flags, "--json").out)
    model = load_models("softmax.safetensors")[1].double()
    model.layers = 2
    now, after = (np.pad(log[k], [(0, 0), (0, 2)]) for k in ("observations", "next_observations"))
    with torch.no_grad():
        expected = model(td.Transitions(now, log["rewards"], after, 0.9), now[::8]).numpy()
    assert (answer["method"], answer["status"]) == ("softmax", "doubtful")
    assert [x["code"] for x in answer["warnings"]] == ["not_diagonal", "method_disagrees"]
    assert answer["value"] == pytest.approx(expected.mean())
    assert tdformer.load_result("saved").predict(now[::8, :2]) == pytest.approx(expected)


def test_weights_that_blow_up_give_no_value():
    model = ChainOfThoughtTDTransformer(2, 400, step_size=50)
    result = tdformer.evaluate(autoregression(episodes=10), 0.9, weights=model)
    assert (result.status, codes(result)[0]) == ("failed", "diverged")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"depth": 5}, "straight to its layers' fixed point"),
        ({"method": "cot", "depth": 0}, "at least 1"),
        ({"method": "cot", "horizon": 5}, "Only the default"),
        ({"method": "cot", "weights": SoftmaxTDTransformer(2, 1)}, "of a softmax model"),
        ({"weights": SoftmaxTDTransformer(1, 1)}, "at most 1 numeric"),
        ({"weights": SoftmaxTDTransformer(2, 2, shared=False), "depth": 3}, "weights of its own"),
        ({"weights": __file__}, "not a saved checkpoint"),
    ],
)
def test_options_that_do_not_go_together_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        tdformer.evaluate(autoregression(episodes=3), 0.9, **options)
