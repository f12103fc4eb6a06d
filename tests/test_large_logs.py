"""Fitting in pieces, and adding new episodes to a result."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tdformer
from tdformer.evaluation import estimator, inputs, selection
from tdformer.evaluation.piecewise import kernel_sums, survey
from tdformer.logs.streaming import opening, pieces
from tests.processes import autoregression, autoregression_values, codes, counted_chain, walk

STATES = np.random.default_rng(1).normal(size=(200, 2)).clip(-2, 2)


def cut_into(rows, monkeypatch):
    monkeypatch.setattr(pieces, "_LEAST_ROWS", rows)
    monkeypatch.setattr(pieces, "_MOST_ROWS", rows)


@pytest.fixture(autouse=True)
def few_centres(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(selection, "_FINAL_CENTRES", 300)


@pytest.fixture
def every_log_is_large(monkeypatch):
    for module in (estimator, inputs):
        monkeypatch.setattr(module, "ONE_PIECE", 0)
    monkeypatch.setattr(opening, "_SMALL_BYTES", 0)
    monkeypatch.setattr(survey, "_SAMPLE", 1500)
    cut_into(1024, monkeypatch)


large = pytest.mark.usefixtures("every_log_is_large")


def joined(*logs):
    return {name: np.concatenate([log[name] for log in logs]) for name in logs[0]}


def frame_of(log):
    now, after = log["observations"].T, log["next_observations"].T
    columns = {"x": now[0], "y": now[1], "next_x": after[0], "next_y": after[1]}
    return pd.DataFrame(columns | {"reward": log["rewards"], "truncated": log["timeouts"]})


def assert_same(result, other, states, tolerance=1e-7):
    assert result.value == pytest.approx(other.value, rel=tolerance)
    assert result.logged_return == pytest.approx(other.logged_return, rel=1e-12)
    assert (result.episodes, result.transitions) == (other.episodes, other.transitions)
    assert result.predict(states) == pytest.approx(other.predict(states), abs=tolerance * 10)


@large
@pytest.mark.parametrize("horizon", [None, 12])
def test_values_from_pieces_are_the_true_ones(horizon):
    result = tdformer.evaluate(autoregression(600, 20), 0.9, horizon=horizon)
    truth = autoregression_values(STATES, 0.9, horizon or 2000)
    low, high = result.interval
    assert (result.status, result.transitions) == ("ok", 12_000)
    assert low < autoregression_values([[0]], 0.9, horizon or 2000)[0] < high < low + 1.1
    assert np.std(result.predict(STATES) - truth) < 0.1 * truth.std()


@large
def test_a_table_from_pieces_is_that_of_plain_counting():
    log = walk(800)
    pd.DataFrame(log).to_csv("log.csv", index=False)
    result = tdformer.evaluate("log.csv", 0.95)
    paid, moves = counted_chain(log["state"], log["reward"], log["terminated"], 6)
    exact = np.linalg.solve(np.eye(6) - 0.95 * moves, paid)
    assert result.predict(np.arange(1, 6)) == pytest.approx(exact[1:], rel=1e-10)
    assert result.value == pytest.approx(exact[3], rel=1e-10)


@pytest.mark.parametrize("log", [walk(400), autoregression(200, 15)], ids=["table", "kernel"])
def test_pieces_give_about_the_interval_of_one_piece(log, request):
    whole = tdformer.evaluate(log, 0.9)
    request.getfixturevalue("every_log_is_large")
    result = tdformer.evaluate(log, 0.9, kernel=whole)
    assert result.value == pytest.approx(whole.value, rel=1e-6)
    assert np.ptp(result.interval) == pytest.approx(np.ptp(whole.interval), rel=0.05)
    assert result.held_out_r2 == pytest.approx(whole.held_out_r2, abs=0.1)


@large
@pytest.mark.parametrize(("episodes", "steps", "history"), [(300, 20, 1), (2, 5000, 2)])
def test_neither_the_format_nor_the_size_of_pieces_matters(episodes, steps, history, monkeypatch):
    frame = frame_of(autoregression(episodes, steps))
    frame.to_parquet("log.parquet")
    Path("parts").mkdir()
    for i, start in enumerate(range(0, len(frame), 2310)):
        frame[start : start + 2310].to_csv(f"parts/{i}.csv", index=False)
    first, *others = (tdformer.evaluate(x, 0.8, history=history) for x in (frame, "log.parquet"))
    cut_into(2048, monkeypatch)
    for other in (*others, tdformer.evaluate("parts", 0.8, history=history)):
        assert_same(other, first, STATES.repeat(history, axis=0).reshape(-1, 2 * history))
        assert other.interval == pytest.approx(first.interval, rel=1e-6)


@large
def test_a_transition_outside_the_sample_still_counts():
    log = autoregression(600, 20)
    base = tdformer.evaluate(log, 0.9)
    for row in (0, 6001, 11_999):
        changed = log | {"rewards": log["rewards"] + 50 * (np.arange(12_000) == row)}
        state = log["observations"][[row]]
        assert tdformer.evaluate(changed, 0.9, kernel=base).predict(state) > base.predict(state)


@large
def test_float32_sums_give_the_values_of_float64(monkeypatch):
    log, used = autoregression(400, 20, noise_columns=4), []
    exact = tdformer.evaluate(log, 0.9)
    monkeypatch.setattr(kernel_sums, "_ROWS_FOR_FLOAT32", 0)
    running = kernel_sums.RunningMoments
    monkeypatch.setattr(kernel_sums, "RunningMoments", lambda *x: used.append(x[-1]) or running(*x))
    quick, states = tdformer.evaluate(log, 0.9), log["observations"]
    assert used[-1] is not None
    assert (
        np.std(quick.predict(states) - exact.predict(states)) < 2e-3 * exact.predict(states).std()
    )
    assert quick.interval == pytest.approx(exact.interval, rel=1e-3)


@large
def test_logs_that_cannot_support_an_answer_are_told_in_pieces_too():
    log = autoregression(200, 20)
    assert codes(tdformer.evaluate(log, 1)) == ["no_terminations"]
    assert codes(tdformer.evaluate(log | {"rewards": 0 * log["rewards"]}, 0.9)) == ["zero_rewards"]
    far = tdformer.evaluate(log, 0.9, start_states=[[30, 30]])
    assert "unfamiliar_start_states" in codes(far)
    drift = np.tile(np.arange(20.0), 200)[:, None]
    now, after = log["observations"] + drift, log["next_observations"] + drift + 1
    drifting = log | {"observations": now, "next_observations": after, "rewards": now[:, 0]}
    assert "cut_off_early" in codes(tdformer.evaluate(drifting, 0.99))


@pytest.mark.parametrize(
    "options", [{}, {"horizon": 10}, {"history": 2}, {"start_states": STATES[:9]}], ids=list
)
def test_updates_equal_one_fit_with_the_same_kernel(options):
    logs = [autoregression(episodes, 15, seed) for seed, episodes in enumerate((60, 90, 3))]
    first = result = tdformer.evaluate(logs[0], 0.9, **options)
    for log in logs[1:]:
        result.save("critic.safetensors")
        result = tdformer.load_result("critic.safetensors").update(log)
    whole = tdformer.evaluate(joined(*logs), 0.9, kernel=first, **options)
    assert_same(result, whole, STATES.reshape(-1, 2 * options.get("history", 1)))
    assert np.ptp(result.interval) == pytest.approx(np.ptp(whole.interval), rel=0.25)
    assert np.ptp(result.interval) < np.ptp(first.interval)
    assert result.warnings == whole.warnings


def test_an_updated_table_takes_new_labels_and_equals_a_fresh_fit():
    old, new = walk(50), walk(70, seed=1)
    old["state"] = np.array(list("-bdfhj"))[old["state"]]
    new["state"], new["episode"] = np.array(list("-adfhk"))[new["state"]], new["episode"] + 50
    tdformer.evaluate(old, 1).save("table.safetensors")
    result = tdformer.load_result("table.safetensors").update(new)
    assert_same(result, tdformer.evaluate(joined(old, new), 1), list("abdfhjk"), 1e-10)


def test_an_update_warns_of_repeated_episodes_and_of_new_regions():
    log = autoregression(60)
    result = tdformer.evaluate(log, 0.9)
    assert codes(result.update(log)) == ["repeated_episodes"]
    shifted = {k: x + 20 if "obs" in k else x for k, x in autoregression(60, seed=1).items()}
    assert "outgrown_kernel" in codes(result.update(shifted))


def test_an_update_that_cannot_work_is_refused():
    log = autoregression(20)
    with pytest.raises(tdformer.InputError, match="but the result's is"):
        tdformer.evaluate(log, 0.9).update(autoregression(20, columns=3))
    with pytest.raises(tdformer.InputError, match="keeps no sums"):
        tdformer.evaluate(log, 0.9, method="cot").update(log)


def test_the_command_updates_a_file_in_place_with_the_first_flags(run):
    for name, seed in (("old", 0), ("new", 1)):
        frame = pd.DataFrame(walk(seed=seed)).rename(columns={"state": "room", "reward": "pay"})
        frame.assign(other=1.5).to_csv(f"{name}.csv", index=False)
    flags = ["--gamma", 1, "--state", "room", "--reward", "pay", "--save", "model"]
    assert run("evaluate", "old.csv", *flags).status == 0
    Path("old.csv").unlink()
    printed = json.loads(run("update", "model", "new.csv", "--save", "model", "--json").out)
    assert printed["episodes"] == tdformer.load_result("model").episodes == 120
    assert printed["value"] == pytest.approx((walk()["reward"].sum() + frame["pay"].sum()) / 120)
