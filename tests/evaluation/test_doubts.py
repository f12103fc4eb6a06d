"""A doubt about a log reaches every answer from it."""

import numpy as np
import pandas as pd
import pytest

import tdformer
from tests.helpers.checks import codes, holds, textbook_width
from tests.helpers.tuned import MODEST

BRIEF = MODEST.but(training=(100, 100), short_training=100, rollout_work=0)
ARMS = {name: (lambda o, k=k: np.full(len(o), k)) for k, name in enumerate(("none", "a", "b"))}
CHANCES = np.array([0.02, 0.04, 0.06])


def mailings(rows=9000, **options):
    """Each mailing has its chance of a purchase, which pays about 100 and takes a parcel."""
    rng = np.random.default_rng(0)
    action = rng.integers(3, size=rows)
    bought = 1 * (rng.random(rows) < CHANCES[action])
    columns = {"years": rng.integers(3, size=rows), "action": action, "bought": bought}
    table = pd.DataFrame(columns | {"reward": bought * rng.normal(100, 10, rows), "parcel": bought})
    return table, tdformer.load(table, one_step=True, outcomes="parcel", **options)


def test_the_intervals_hold_both_readings_of_a_guessed_column():
    table, log = mailings()
    found = tdformer.compare(log, 1, ARMS, by="years")
    for part, rows in ((found, table), (found.segments["0"], table[table.years == 0])):
        own_means = rows.groupby("action")[["reward", "parcel"]].mean()
        noise = 2 * textbook_width(rows[["reward", "parcel"]].std(), len(rows) / 3)
        widest = own_means.max() - own_means.min() + noise
        for arm, name in enumerate(ARMS):
            result = part.results[name]
            assert holds(result, own_means.reward[arm], widest.reward)
            assert holds(result, rows.reward.mean())  # if the purchase had come first
            assert holds(result.outcomes["parcel"], own_means.parcel[arm], widest.parcel)
            gain = own_means.reward[arm] - rows.reward.mean()
            assert holds(part.difference(name), gain, widest.reward)
        assert holds(part.difference("b", "none"), own_means.reward[2] - own_means.reward[0])
        assert holds(part.difference("b", "none"), 0, widest.reward)


def test_a_guess_that_decides_one_value_marks_every_answer():
    _, log = mailings()
    found = tdformer.compare(log, 1, ARMS)
    for result in found.results.values():
        for answer in (result, result.outcomes["parcel"], result.risk(0.2)):
            assert "guessed_state" in codes(answer)
    assert not any(x.clear for x in found.differences)
    assert set(found.shortlist) == set(found.results)
    assert found.to_dict()["doubts"] == ["guessed_state"]
    assert "but the log is in doubt (guessed_state)" in str(found)
    assert "guessed_state" in codes(tdformer.improve(log, 1).comparison.results["improved"])


def test_a_policy_that_the_guess_hardly_moves_is_marked_alone_too():
    _, log = mailings()
    compared = tdformer.compare(log, 1, ARMS).results["a"].to_dict()
    assert tdformer.evaluate(log, 1, policy=ARMS["a"]).to_dict() == compared
    assert tdformer.fit(log, 1).evaluate(ARMS["a"]).to_dict() == compared


def test_a_named_state_leaves_no_doubt():
    found = tdformer.compare(mailings(state="years")[1], 1, ARMS)
    assert (found.best, found.to_dict()["doubts"]) == ("b", [])
    assert {x.status for x in found.results.values()} == {"ok"}


def test_a_guess_that_only_a_policy_of_the_state_shows_reaches_the_others():
    """The mailing helps in one region as much as it harms in the other."""
    rng = np.random.default_rng(0)
    region, action = rng.integers(2, size=(2, 4000))
    bought = 1 * (rng.random(4000) < 0.1 + 0.3 * (region == action))
    table = pd.DataFrame({"region": region, "action": action, "bought": bought, "reward": bought})
    policies = {"by region": lambda o: o["region"].astype(int), "always": ARMS["a"]}
    found = tdformer.compare(tdformer.load(table, one_step=True), 1, policies)
    assert all("guessed_state" in codes(x) for x in found.results.values())
    truth = bought[region == action].mean()
    assert holds(found.results["by region"], truth, widest=2 * (truth - bought.mean()))


def plant(delay, episodes=40, steps=25):
    """A level follows the command of `delay` steps ago, and its square is the cost."""
    rng = np.random.default_rng(0)
    x, waiting, rows = rng.normal(size=episodes), [np.zeros(episodes)] * delay, []
    for step in range(steps):
        waiting.append(command := -0.2 * x + 0.6 * rng.normal(size=episodes))
        columns = {"episode": range(episodes), "step": step, "state": x, "action": command}
        rows.append(pd.DataFrame(columns | {"cost": x**2, "effort": command**2}))
        x = 0.8 * x + 0.5 * waiting.pop(0) + 0.2 * rng.normal(size=episodes)
    table = pd.concat(rows).sort_values(["episode", "step"])
    return tdformer.load(table.assign(truncated=table.step == steps - 1), outcomes="effort")


GAINS = {"gentle": lambda o: -0.3 * o[:, :1], "firm": lambda o: -0.8 * o[:, :1]}


@pytest.mark.parametrize("delay", [2, 5])
def test_dead_time_marks_every_answer_and_shows_no_limit_to_be_kept(delay):
    log = plant(delay)
    found = BRIEF.compare(log, 0.8, GAINS, estimator="td", limits={"effort": 50})
    for result in found.results.values():
        for answer in (result, result.outcomes["effort"]):
            assert "delayed_effects" in codes(answer)
    assert "delayed_effects" in codes(found.results["logged"].risk(0.5))
    assert not any(x.clear for x in found.differences)
    assert (found.to_dict()["within_limits"], len(found.shortlist)) == (["logged"], 3)
    alone = BRIEF.evaluate(log, 0.8, policy=GAINS["gentle"], estimator="td")
    assert alone.warnings == found.results["gentle"].warnings
    assert f"{delay} steps later" in str(alone)


def test_a_plant_without_dead_time_is_not_doubted():
    found = BRIEF.compare(plant(0), 0.8, GAINS, estimator="td")
    assert found.to_dict()["doubts"] == []


def late_pay(**columns):
    """Each action is paid a step late, in episodes of three steps. Always acting earns 2."""
    rng = np.random.default_rng(0)
    actions = rng.integers(2, size=(600, 3))
    paid = np.column_stack([np.zeros(600), actions[:, :-1]])
    table = {"state": np.tile(range(3), 600), "action": actions.ravel(), "reward": paid.ravel()}
    return pd.DataFrame(table | columns).assign(terminated=lambda x: x.state == 2)


def test_improve_claims_no_gain_from_a_log_with_late_effects():
    found = tdformer.improve(late_pay(), 1)
    assert not found.better
    assert all("delayed_effects" in codes(x) for x in found.comparison.results.values())


def test_logged_propensities_on_whole_episodes_need_no_state():
    found = tdformer.compare(late_pay(propensity=0.5), 1, {"always": ARMS["a"]})
    result = found.results["always"]
    assert holds(result, 2, widest=textbook_width(0.5**0.5, 600))  # as for the logged returns
    assert (result.status, found.differences[0].clear) == ("ok", True)
