"""A limit on an event means its chance, which is known here by construction."""

import json

import numpy as np
import pandas as pd
import pytest

import tdformer
from tests.evaluation.test_outcomes import text_of
from tests.helpers.checks import holds, textbook_width
from tests.helpers.tuned import MODEST, Tuned, in_pieces_of

POLICIES = {"risky": lambda o: np.ones(len(o), int), "safe": lambda o: np.zeros(len(o), int)}
STEPS, DANGER = 12, 9


def track(chance=1.0, episodes=300, ends="terminated"):
    """Action 1 earns 1. At step 9 it crashes with that chance, or never in a wide lane."""
    rng = np.random.default_rng(0)
    step = np.tile(np.arange(STEPS), episodes)
    action = rng.integers(2, size=len(step))
    crash = (step == DANGER) & (action == 1) & (rng.random(len(step)) < chance)
    columns = {"episode": np.repeat(np.arange(episodes), STEPS), "state": step, "action": action}
    reward = action + 0.1 * rng.normal(size=len(step))
    return pd.DataFrame(columns | {"reward": reward, "crash": 1 * crash, ends: step == STEPS - 1})


def rulings(found, outcome="crash"):
    results = found.to_dict()["judged"][outcome]["results"]
    return {name: x["limit"] for name, x in results.items()}


@pytest.mark.parametrize("chance", [1.0, 0.5])
@pytest.mark.parametrize(("ends", "horizon"), [("terminated", None), ("truncated", STEPS - 1)])
def test_a_late_event_breaks_a_limit_that_its_discounted_sum_would_keep(chance, ends, horizon):
    found = tdformer.compare(track(chance, ends=ends), 0.7, POLICIES, limits={"crash": 0.15})
    assert found.results["risky"].outcomes["crash"].interval[1] < 0.15
    assert rulings(found) == {"risky": "broken", "logged": "broken", "safe": "kept"}
    assert (found.best, found.shortlist) == ("safe", ["safe"])
    judged = json.loads(json.dumps(found.to_dict()))["judged"]["crash"]
    assert (judged["figure"], judged["horizon"]) == ("chance", horizon)
    low, high = judged["results"]["risky"]["interval"]
    assert 0 <= low <= chance <= high + 1e-9
    assert high <= 1
    assert high - low < 2 * textbook_width(0.5, 150)


def test_the_printout_and_the_page_say_which_figure_was_judged(tmp_path):
    table = track().assign(fuel=lambda x: x.action)
    log = tdformer.load(table, outcomes=["crash", "fuel"])
    found = tdformer.compare(log, 0.7, POLICIES, limits={"crash": 0.1, "fuel": 4})
    tdformer.write_report(found, log, tmp_path / "page.html")
    for text in (str(found), text_of(tmp_path / "page.html")):
        assert "at most 0.1 (chance, not discounted)" in text
        assert "at most 4 (discounted sum)" in text
    assert "1 (1 to 1)" in str(found)
    # Fuel is spent again and again: 12 in all, and 3.3 with the discount.
    assert rulings(found, "fuel")["risky"] == "kept"


def test_a_kept_fit_a_streamed_log_and_segments_judge_the_same_chance(tmp_path):
    table = track().assign(lane=lambda x: x.episode % 2)
    table["crash"] *= table.lane
    table.to_csv(path := tmp_path / "log.csv", index=False)
    options = {"state": ["state", "lane"], "outcomes": "crash"}
    asked = {"limits": {"crash": 0.1}, "by": "lane"}
    log = tdformer.load(table, **options)
    direct = tdformer.compare(log, 0.7, POLICIES, **asked)
    assert tdformer.fit(log, 0.7).compare(POLICIES, **asked).to_dict() == direct.to_dict()
    in_pieces = Tuned(sizes=in_pieces_of(512, block_rows=400, text_bytes=9000))
    streamed = in_pieces.compare(tdformer.scan(path, **options), 0.7, POLICIES, **asked)
    for found in (direct, streamed):
        assert holds(found._judged("risky", "crash"), 0.5, widest=1.5 * textbook_width(0.5, 300))
        assert {name: x.best for name, x in found.segments.items()} == {"0": "risky", "1": "safe"}


def test_an_event_on_the_last_row_of_a_cut_off_is_not_overlooked():
    table = track(ends="truncated").assign(crash=lambda x: x.truncated * x.action)
    found = rulings(tdformer.compare(table, 0.5, POLICIES, limits={"crash": 0.2}))
    assert found["logged"] == "broken"
    assert found["risky"] != "kept"


def test_an_event_counts_only_within_a_given_horizon():
    for horizon, best in ((DANGER, "risky"), (DANGER + 1, "safe")):
        found = tdformer.compare(track(), 0.7, POLICIES, limits={"crash": 0.1}, horizon=horizon)
        assert found.best == best


@pytest.mark.parametrize(
    ("size", "most", "expected"), [(500, 100, ("broken", "kept")), (-1, -0.9, ("kept", "broken"))]
)
def test_an_event_may_have_any_size_or_sign(size, most, expected):
    table = track().assign(crash=lambda x: size * x.crash)
    found = rulings(tdformer.compare(table, 0.7, POLICIES, limits={"crash": most}))
    assert (found["risky"], found["safe"]) == expected


def test_an_event_that_ends_episodes_of_measured_states_is_judged_by_its_chance():
    """A cart moves by about 1 in a step. From 6 on, action 1 crashes it half of the time."""
    rng, rows = np.random.default_rng(0), []
    for _ in range(200):
        x, ends = rng.random(), False
        while not ends:
            action = rng.integers(2)
            crash = bool(x > 6 and action and rng.random() < 0.5)
            ends = crash or x > 8
            rows.append((x, action, action, crash, ends))
            x += rng.normal(1, 0.1)
    table = pd.DataFrame(rows, columns=["state", "action", "reward", "crash", "terminated"])
    brief = MODEST.but(short_training=100)
    found = brief.compare(table, 0.6, POLICIES, limits={"crash": 0.4}, estimator="td")
    assert found.results["risky"].outcomes["crash"].interval[1] < 0.4
    assert (rulings(found)["risky"], found.best) == ("broken", "safe")


def test_a_limit_is_in_doubt_where_the_log_does_not_give_the_chance():
    """Single transitions, none of which terminates, do not say how long an episode is."""
    table = track().drop(columns=["episode", "terminated"]).assign(truncated=True)
    table["next_state"] = (table.state + 1) % STEPS
    found = tdformer.compare(table, 0.7, POLICIES, limits={"crash": 0.9})
    assert found.results["risky"].outcomes["crash"].interval[1] < 0.9
    assert (set(rulings(found).values()), found.best) == ({"in doubt"}, None)
