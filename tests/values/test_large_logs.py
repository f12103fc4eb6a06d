"""Fitting in pieces, and adding new episodes to a result."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tdformer
from tdformer.transitions.log import Passes
from tests.helpers.checks import codes
from tests.helpers.decisions import steering
from tests.helpers.processes import autoregression, autoregression_values, counted_chain, walk
from tests.helpers.tuned import MODEST, in_pieces_of

STATES = np.random.default_rng(1).normal(size=(200, 2)).clip(-2, 2)
LARGE = MODEST.but(sizes=in_pieces_of(1024), sample_rows=1500)


@pytest.fixture(autouse=True)
def in_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def joined(*logs):
    return {name: np.concatenate([log[name] for log in logs]) for name in logs[0]}


def frame_of(log):
    now, after = log["observations"].T, log["next_observations"].T
    columns = {"x": now[0], "y": now[1], "next_x": after[0], "next_y": after[1]}
    return pd.DataFrame(columns | {"reward": log["rewards"], "truncated": log["timeouts"]})


def assert_same(result, other, states, tolerance=1e-5):
    """Keys are nearly collinear, so the order of the sums alone moves state values by 3e-5."""
    assert result.value == pytest.approx(other.value, rel=tolerance)
    assert result.logged_return == pytest.approx(other.logged_return, rel=1e-12)
    assert (result.episodes, result.transitions) == (other.episodes, other.transitions)
    assert result.predict(states) == pytest.approx(other.predict(states), abs=tolerance * 10)


@pytest.mark.parametrize("horizon", [None, 12])
def test_values_from_pieces_are_the_true_ones(horizon):
    result = LARGE.evaluate(autoregression(600, 20), 0.9, horizon=horizon)
    truth = autoregression_values(STATES, 0.9, horizon or 2000)
    low, high = result.interval
    assert (result.status, result.transitions) == ("ok", 12_000)
    assert low < autoregression_values([[0]], 0.9, horizon or 2000)[0] < high < low + 1.1
    assert np.std(result.predict(STATES) - truth) < 0.1 * truth.std()


def test_a_table_from_pieces_is_that_of_plain_counting():
    log = walk(800)
    pd.DataFrame(log).to_csv("log.csv", index=False)
    result = LARGE.evaluate("log.csv", 0.95)
    paid, moves = counted_chain(log["state"], log["reward"], log["terminated"], 6)
    exact = np.linalg.solve(np.eye(6) - 0.95 * moves, paid)
    assert result.predict(np.arange(1, 6)) == pytest.approx(exact[1:], rel=1e-10)
    assert result.value == pytest.approx(exact[3], rel=1e-10)


@pytest.mark.parametrize("log", [walk(400), autoregression(200, 15)], ids=["table", "kernel"])
def test_pieces_give_about_the_interval_of_one_piece(log):
    whole = MODEST.evaluate(log, 0.9)
    result = LARGE.evaluate(log, 0.9, kernel=whole)
    assert result.value == pytest.approx(whole.value, rel=1e-6)
    assert np.ptp(result.interval) == pytest.approx(np.ptp(whole.interval), rel=0.05)
    assert result.held_out_r2 == pytest.approx(whole.held_out_r2, abs=0.1)


@pytest.mark.parametrize(
    ("episodes", "steps", "history", "layers"), [(300, 20, 1, 4), (300, 20, 1, 0), (2, 5000, 2, 0)]
)
def test_neither_the_format_nor_the_size_of_pieces_matters(episodes, steps, history, layers):
    """Where pieces cut episodes, layers agree only as far as they have converged."""
    tuned = LARGE.but(most_layers=layers, centres=60)
    frame = frame_of(autoregression(episodes, steps))
    frame.to_parquet("log.parquet")
    Path("parts").mkdir()
    for i, start in enumerate(range(0, len(frame), 2310)):
        frame[start : start + 2310].to_csv(f"parts/{i}.csv", index=False)
    first, *others = (tuned.evaluate(x, 0.8, history=history) for x in (frame, "log.parquet"))
    longer = tuned.but(sizes=in_pieces_of(2048))
    for other in (*others, longer.evaluate("parts", 0.8, history=history)):
        assert_same(other, first, STATES.repeat(history, axis=0).reshape(-1, 2 * history))
        assert other.interval == pytest.approx(first.interval, abs=1e-5 * np.ptp(first.interval))


def test_a_transition_outside_the_sample_still_counts():
    log = autoregression(600, 20)
    base = LARGE.evaluate(log, 0.9)
    for row in (0, 6001, 11_999):
        changed = log | {"rewards": log["rewards"] + 50 * (np.arange(12_000) == row)}
        state = log["observations"][[row]]
        assert LARGE.evaluate(changed, 0.9, kernel=base).predict(state) > base.predict(state)


@pytest.fixture
def passes(monkeypatch):
    """The title of each pass that is made, with the share of the log that it reads."""
    made, run = [], Passes.run

    def noted(self, title, work):
        made.append((title, self.share))
        return run(self, title, work)

    monkeypatch.setattr(Passes, "run", noted)
    return made


def summed_rows(passes):
    return [share for title, share in passes if title.startswith("Summing")]


@pytest.mark.parametrize("horizon", [None, 6])
@pytest.mark.parametrize("policy", [None, lambda x: -x[:, 0] / 2], ids=["logged", "other"])
def test_layers_reach_the_answer_of_exact_sums(monkeypatch, passes, horizon, policy):
    log = steering(discrete=False, episodes=1200)
    options = {"horizon": horizon, "policy": policy, "estimator": "td"}
    # Layers would choose the decays on the sample.
    monkeypatch.setattr("tdformer.values.critics.kernel._FINAL_DECAYS", (1.0,))
    monkeypatch.setattr("tdformer.values.critics.action_kernel._DECAYS", (0.1,))
    tuned = LARGE.but(centres=300, action_centres=80, short_training=125, sizes=in_pieces_of(4096))
    layered = tuned.evaluate(log, 0.9, **options)
    assert max(summed_rows(passes)) < 0.25
    exact = tuned.but(most_layers=0).evaluate(log, 0.9, **options)
    assert max(summed_rows(passes)) == 1
    width, states = np.ptp(exact.interval), log["state"][::50]
    assert layered.value == pytest.approx(exact.value, abs=0.1 * width)
    assert np.ptp(layered.interval) == pytest.approx(width, rel=0.1)
    values = exact.predict(states)
    assert np.std(layered.predict(states) - values) < 0.03 * values.std()


def test_the_sample_grows_until_the_layers_converge(passes):
    strict = LARGE.but(sample_rows=500, layer_error=0, most_layers=1)
    strict.evaluate(autoregression(600, 20), 0.9)
    first, second, last = summed_rows(passes)
    assert (second, last) == (4 * first, 1)


def test_a_rare_region_keeps_its_value_though_the_sample_has_little_of_it():
    """One episode in a hundred stays far away, and earns 10 at every step."""
    log = autoregression(600, 20)
    rare = (np.arange(12_000) // 20 % 100 == 7)[:, None]
    log |= {name: log[name] + 12 * rare for name in ("observations", "next_observations")}
    log["rewards"] = np.where(rare[:, 0], 10, log["rewards"])
    exact = LARGE.but(most_layers=0)
    ours, theirs = (x.evaluate(log, 0.5).predict([[12, 12]])[0] for x in (LARGE, exact))
    assert theirs == pytest.approx(10 / (1 - 0.5), rel=0.1)
    assert ours == pytest.approx(theirs, rel=0.05)


def test_a_result_from_layers_takes_an_update_by_layers():
    logs = [autoregression(600, 20, seed) for seed in range(2)]
    (first := LARGE.evaluate(logs[0], 0.9)).save("critic.safetensors")
    exact = LARGE.but(most_layers=0)
    whole = exact.evaluate(joined(*logs), 0.9, kernel=first)
    for result in (
        first.update(logs[1]),
        tdformer.load_result("critic.safetensors").update(logs[1]),
    ):
        assert result.value == pytest.approx(whole.value, abs=0.1 * np.ptp(whole.interval))
        values = whole.predict(STATES)
        assert np.std(result.predict(STATES) - values) < 0.02 * values.std()


def test_logs_that_cannot_support_an_answer_are_told_in_pieces_too():
    log = autoregression(200, 20)
    assert codes(LARGE.evaluate(log, 1)) == ["no_terminations"]
    assert codes(LARGE.evaluate(log | {"rewards": 0 * log["rewards"]}, 0.9)) == ["zero_rewards"]
    far = LARGE.evaluate(log, 0.9, start_states=[[30, 30]])
    assert "unfamiliar_start_states" in codes(far)
    drift = np.tile(np.arange(20.0), 200)[:, None]
    now, after = log["observations"] + drift, log["next_observations"] + drift + 1
    drifting = log | {"observations": now, "next_observations": after, "rewards": now[:, 0]}
    assert "cut_off_early" in codes(LARGE.evaluate(drifting, 0.99))


@pytest.mark.parametrize(
    "options", [{}, {"horizon": 10}, {"history": 2}, {"start_states": STATES[:9]}], ids=list
)
def test_updates_equal_one_fit_with_the_same_kernel(options):
    logs = [autoregression(episodes, 15, seed) for seed, episodes in enumerate((60, 90, 3))]
    first = result = MODEST.evaluate(logs[0], 0.9, **options)
    for log in logs[1:]:
        result.save("critic.safetensors")
        result = tdformer.load_result("critic.safetensors").update(log)
    whole = MODEST.evaluate(joined(*logs), 0.9, kernel=first, **options)
    assert_same(result, whole, STATES.reshape(-1, 2 * options.get("history", 1)))
    assert np.ptp(result.interval) == pytest.approx(np.ptp(whole.interval), rel=0.25)
    assert np.ptp(result.interval) < np.ptp(first.interval)
    assert result.warnings == whole.warnings


def test_an_updated_table_takes_new_labels_and_equals_a_fresh_fit():
    old, new = walk(50), walk(70, seed=1)
    old["state"] = np.array(list("-bdfhj"))[old["state"]]
    new["state"], new["episode"] = np.array(list("-adfhk"))[new["state"]], new["episode"] + 50
    MODEST.evaluate(old, 1).save("table.safetensors")
    result = tdformer.load_result("table.safetensors").update(new)
    assert_same(result, MODEST.evaluate(joined(old, new), 1), list("abdfhjk"), 1e-10)


def test_an_update_warns_of_repeated_episodes_and_of_new_regions():
    log = autoregression(60)
    result = MODEST.evaluate(log, 0.9)
    assert codes(result.update(log)) == ["repeated_episodes"]
    shifted = {k: x + 20 if "obs" in k else x for k, x in autoregression(60, seed=1).items()}
    assert "outgrown_kernel" in codes(result.update(shifted))


def test_an_update_that_cannot_work_is_refused():
    log = autoregression(20)
    with pytest.raises(tdformer.InputError, match="but the earlier one's is"):
        MODEST.evaluate(log, 0.9).update(autoregression(20, columns=3))
    with pytest.raises(tdformer.InputError, match="keeps no sums"):
        MODEST.evaluate(log, 0.9, method="cot").update(log)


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
