"""Costs, further outcomes, limits, risk and the episodes needed, against exact answers."""

import json
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import tdformer
from tdformer import InputError
from tdformer.evaluation.infer.intervals import Estimate
from tdformer.evaluation.infer.sample_size import _at_upper_limit
from tests.helpers.checks import codes, holds, textbook_width
from tests.helpers.decisions import GAMMA, MOVES, PAY, exact_q, lookup, steering, table_log
from tests.helpers.tuned import MODEST, Tuned, in_pieces_of
from tests.report.test_page import HOSTILE, Page

ARMS = {name: (lambda x, k=k: np.full(len(x), k)) for k, name in enumerate(("safe", "bold"))}
FUEL = np.arange(15.0).reshape(5, 3) % 4


def trial(count=2000, seed=0, gain=1.0, spread=3.0):
    """Arm 1 earns `gain` more, with a `spread` in place of 1, and harms 30% in place of 10%."""
    rng = np.random.default_rng(seed)
    arm = rng.integers(2, size=count)
    log = {"state": rng.integers(3, size=count), "action": arm, "terminated": np.ones(count, bool)}
    log["reward"] = rng.normal(gain * arm, np.where(arm, spread, 1))
    return log | {"harm": rng.random(count) < 0.1 + 0.2 * arm, "propensity": np.full(count, 0.5)}


def as_costs(log):
    return {k: x for k, x in log.items() if k != "reward"} | {"cost": -log["reward"]}


def text_of(path):
    return " ".join(Page(Path(path).read_text(encoding="utf-8")).text.split())


def normal_tail(mean, spread, share=0.1):
    return mean - spread * stats.norm.pdf(stats.norm.ppf(share)) / share


def test_costs_give_the_mirror_image_of_rewards_and_the_same_decisions(tmp_path):
    paid, costly = (tdformer.compare(x, 1, ARMS) for x in (trial(), as_costs(trial())))
    assert list(costly.results) == list(paid.results) == ["bold", "logged", "safe"]
    assert (costly.best, costly.shortlist) == ("bold", paid.shortlist)
    for ours, theirs in zip(costly.differences, paid.differences, strict=True):
        assert (ours.policy, ours.clear) == (theirs.policy, True)
        assert ours.interval == pytest.approx([-x for x in theirs.interval[::-1]])
    ours, theirs = costly.results["logged"], paid.results["logged"]
    assert ours.value == pytest.approx(-theirs.value)
    assert ours.advantage([[0]]) == pytest.approx(theirs.advantage([[0]]))
    assert ours.risk().interval == pytest.approx([-x for x in theirs.risk().interval[::-1]])
    assert ours.risk().quantile == -theirs.risk().quantile
    assert costly.episodes_needed("bold", "safe") == paid.episodes_needed("bold", "safe")
    tdformer.write_report(costly, as_costs(trial()), tmp_path / "page")
    text = text_of(tmp_path / "page")
    assert "Run bold: it is clearly the best" in text
    assert f"{costly.difference('bold').value:.2f}"[:-1] in text.partition(", better")[0][-8:]


@pytest.mark.parametrize("make", [trial, table_log])
def test_improve_finds_the_same_policy_and_gain_from_costs_as_from_rewards(make):
    log = make()
    costs = tdformer.load(as_costs(log) | {"turns": log["action"] != 0}, outcomes="turns")
    paid, costly = (tdformer.improve(x, 0.5) for x in (log, costs))
    states = log["state"][:50, None]
    assert costly.policy(states).tolist() == paid.policy(states).tolist()
    assert (costly.gain, *costly.interval) == pytest.approx((paid.gain, *paid.interval))
    assert costly.better
    results = costly.comparison.results
    assert results["logged"].value - results["improved"].value == pytest.approx(costly.gain)
    assert "turns" in str(costly)


def test_an_agent_that_starts_from_a_log_of_costs_avoids_them():
    spaces = gym.spaces.Discrete(3), gym.spaces.Discrete(2)
    log = {k: x for k, x in as_costs(trial(300, spread=1)).items() if k != "harm"}
    assert tdformer.Agent(*spaces, log=log)(np.arange(3)[:, None]).tolist() == [1, 1, 1]


def test_the_worst_step_of_a_log_of_costs_is_the_one_that_raised_them():
    log = table_log(episodes=10)
    paid, costly = (
        tdformer.episode_values(tdformer.evaluate(x, GAMMA), x) for x in (log, as_costs(log))
    )
    assert costly["worst_step"].tolist() == paid["worst_step"].tolist()
    assert costly["return"] == pytest.approx(-paid["return"])


def test_a_cost_is_taken_by_its_name_only_if_there_is_no_reward():
    both = trial(20) | {"cost": np.arange(20.0)}
    assert not tdformer.evaluate(tdformer.load(both, state="state"), 1).lower_is_better
    assert tdformer.evaluate(tdformer.load(both, state="state", cost="cost"), 1).value == 9.5
    assert "If lower is" in " ".join(tdformer.load(both, state="state", reward="cost").assumptions)
    with pytest.raises(InputError, match="takes the place of"):
        tdformer.load(both, reward="reward", cost="cost")
    with pytest.raises(InputError, match="first log has a cost"):
        tdformer.evaluate(as_costs(trial(20)), 1).update(trial(20))


@pytest.mark.parametrize("horizon", [None, 6])
def test_an_outcome_has_its_exact_value_whole_or_in_pieces(horizon):
    log, choices = table_log(), [0, 1, 2, 1, 0]
    log = tdformer.load(log | {"fuel": FUEL[log["state"], log["action"]]}, outcomes="fuel")
    for policy, chances in ((None, np.full((5, 3), 1 / 3)), (lookup(choices), np.eye(3)[choices])):
        truth = (exact_q(chances, steps=horizon or 400, pay=FUEL) * chances).sum(axis=1)[:2].mean()
        for library in (tdformer, Tuned(sizes=in_pieces_of(1024))):
            fuel = library.evaluate(log, GAMMA, policy=policy, horizon=horizon).outcomes["fuel"]
            assert (holds(fuel, truth), fuel.status) == (True, "ok")
            assert np.ptp(fuel.interval) < 0.3 * truth


def test_an_outcome_is_valued_as_it_would_be_as_the_reward_and_leaves_the_reward_alone():
    log = trial()
    both = tdformer.evaluate(tdformer.load(log, outcomes="harm"), 1, policy=ARMS["bold"])
    for own, column in ((both, "reward"), (both.outcomes["harm"], "harm")):
        loaded = tdformer.load(log, state="state", reward=column)
        alone = tdformer.evaluate(loaded, 1, policy=ARMS["bold"])
        assert (own.value, *own.interval) == pytest.approx((alone.value, *alone.interval))


def test_the_model_gives_the_outcomes_and_the_tail_of_a_simulation():
    def policy(x):
        return -0.8 * x

    log = steering(discrete=False, episodes=80, steps=15)
    log |= {"effort": log["action"] ** 2, "crash": np.zeros(1200)}
    loaded = tdformer.load(log, outcomes=["effort", "crash"])
    result = tdformer.evaluate(loaded, 0.8, policy=policy, quick=True)
    rng = np.random.default_rng(1)
    x, paid, effort = rng.normal(size=50_000), 0, 0
    for step in range(40):
        paid, effort = paid - 0.8**step * x**2, effort + 0.8**step * np.mean(policy(x) ** 2)
        x = 0.8 * x + 0.5 * policy(x) + 0.1 * rng.normal(size=len(x))
    assert holds(result.outcomes["effort"], effort, widest=0.75 * effort)
    assert result.outcomes["effort"].value == pytest.approx(effort, rel=0.3)
    risk, worst = result.risk(0.2), np.sort(paid)[:10_000].mean()
    assert (risk.source, holds(risk, worst, widest=0.75 * abs(worst))) == ("rollouts", True)
    assert risk.interval[1] < result.interval[0]
    crash = result.outcomes["crash"]
    assert (codes(crash), crash.interval[1] >= 1) == (["never_seen"], True)


@pytest.mark.parametrize(
    ("most", "best", "shortlist"),
    [
        (0.5, "bold", ["bold"]),
        (0.3, "logged", ["logged", "bold"]),
        (0.15, "safe", ["safe"]),
        (0.1, None, ["safe"]),
        (0.01, None, []),
    ],
)
def test_the_best_policy_is_one_that_is_shown_to_keep_within_the_limits(most, best, shortlist):
    found = tdformer.compare(trial(), 1, ARMS, limits={"harm": most})
    assert (found.best, found.shortlist) == (best, shortlist)
    assert ("none is shown to keep" in str(found)) == (best is None)


def test_a_handful_of_harmless_episodes_shows_no_limit_to_be_kept():
    assert tdformer.compare(trial(4), 1, ARMS, limits={"harm": 1}).best is None


@pytest.mark.parametrize(
    ("log", "limits", "message"),
    [
        (tdformer.load, {"harm": 1}, "no outcome of the log"),
        (dict, {"hurt": 1}, "hurt"),
        (dict, {"harm": np.nan}, "the most of each outcome"),
        (dict, ["harm"], "the most of each outcome"),
    ],
)
def test_a_limit_that_cannot_be_used_is_refused(log, limits, message):
    with pytest.raises(InputError, match=message):
        tdformer.compare(log(trial(50)), 1, ARMS, limits=limits)


def test_the_logging_policy_s_risk_is_that_of_its_sorted_returns():
    log = trial()
    risk, worst = tdformer.evaluate(log, 1).risk(0.05), np.sort(log["reward"])[:100]
    assert (risk.quantile, risk.tail_mean) == pytest.approx((worst[-1], worst.mean()))
    assert (risk.status, risk.source) == ("ok", "episodes")
    with pytest.raises(InputError, match="a share of episodes"):
        tdformer.evaluate(log, 1).risk(10)


def test_intervals_of_the_tail_mean_hold_it_and_are_not_idle():
    risks = [tdformer.evaluate(trial(600, x), 1, policy=ARMS["bold"]).risk() for x in range(60)]
    assert sum(holds(x, normal_tail(1, 3)) for x in risks) >= 55
    assert {x.status for x in risks} == {"ok"}
    spread = np.std([x.tail_mean for x in risks])
    assert np.median([np.ptp(x.interval) for x in risks]) < 6 * spread


def test_a_table_s_risk_is_that_of_the_process_played_out():
    choices, rng = np.array([0, 1, 2, 1, 0]), np.random.default_rng(0)
    state, returns = np.arange(40_000) % 2, 0
    for step in range(80):
        returns += GAMMA**step * PAY[state, choices[state]]
        upto = MOVES[state, choices[state]].cumsum(axis=1)[:, :-1]
        state = (upto < rng.random((len(state), 1))).sum(axis=1)
    risk = tdformer.evaluate(table_log(episodes=200), GAMMA, policy=lookup(choices)).risk()
    assert risk.source == "rollouts"
    assert holds(risk, np.sort(returns)[:4000].mean(), widest=returns.std())
    assert risk.quantile == pytest.approx(np.quantile(returns, 0.1), abs=0.3 * returns.std())


def test_a_risk_that_the_log_cannot_support_says_so():
    assert codes(tdformer.evaluate(trial(40), 1).risk()) == ["thin_tail"]
    assert codes(tdformer.evaluate(trial(), 1, policy=ARMS["bold"]).risk(5e-4)) == ["thin_tail"]
    assert codes(tdformer.evaluate(table_log(0, 200, 3), GAMMA).risk()) == ["cut_off_early"]
    given = tdformer.evaluate(trial(), 1, start_states=[[0]]).risk()
    assert (given.status, codes(given)) == ("failed", ["no_distribution"])


def test_risk_follows_sample_weights_and_segments():
    log = trial(6000)
    log["reward"] += 5 * (log["state"] == 2)
    by_state = tdformer.compare(log, 1, ARMS, by="state").segments["2"].results["safe"]
    loaded = tdformer.load(log | {"w": 1e-6 + (log["state"] == 2)}, weight="w")
    for result in (by_state, tdformer.evaluate(loaded, 1, policy=ARMS["safe"])):
        assert result.risk().tail_mean == pytest.approx(normal_tail(5, 1), abs=0.2)


@pytest.mark.parametrize("make", [table_log, lambda: steering(True, 30, 12)])
def test_a_saved_result_keeps_its_outcomes_and_risk_and_takes_more_episodes(make, tmp_path):
    log = as_costs(make())
    log["twice"], half = 2 * log["cost"], len(log["cost"]) // 2
    first, second = (
        {k: x[rows] for k, x in log.items()} for rows in (slice(half), slice(half, None))
    )
    result = MODEST.evaluate(tdformer.load(first, outcomes="twice"), 0.6)
    result.save(tmp_path / "result")
    loaded = tdformer.load_result(tmp_path / "result")
    assert (loaded.to_dict(), loaded.risk(0.3)) == (result.to_dict(), result.risk(0.3))
    updated, whole = (
        loaded.update(second),
        MODEST.evaluate(log | {"twice": 0 * log["cost"]}, 0.6),
    )
    assert updated.outcomes["twice"].interval == pytest.approx(2 * np.array(updated.interval), 0.05)
    assert updated.risk(0.3).tail_mean == pytest.approx(whole.risk(0.3).tail_mean, rel=0.01)
    with pytest.raises(InputError, match="other outcomes="):
        loaded.update(tdformer.load(second, state="state"))


def test_the_episodes_needed_are_the_textbook_s_for_a_trial():
    """Against the logger, an arm differs by half of the gain, with half of its standard error."""
    found = tdformer.compare(trial(2000, 1, 0, 1), 1, {"bold": ARMS["bold"]})
    usual = 4 * (stats.norm.ppf(0.975) + stats.norm.ppf(0.8)) ** 2 / 0.05**2
    assert found.episodes_needed("bold", "logged", 0.025) == pytest.approx(usual, rel=0.1)
    assert f"About {found.episodes_needed(*found.shortlist):,} episodes in all" in str(found)
    with pytest.raises(InputError, match="other than 0"):
        found.episodes_needed("bold", "logged", 0)


def test_that_many_episodes_give_a_clear_difference_four_times_in_five():
    def compared(count, seed):
        return tdformer.compare(trial(count, seed, 0.3, 1), 1, {"bold": ARMS["bold"]})

    count = compared(2000, 0).episodes_needed("bold", "logged", 0.15)
    assert 0.7 <= np.mean([compared(count, x).differences[0].clear for x in range(1, 81)]) <= 0.9


def test_an_estimated_difference_needs_the_episodes_that_assure_a_clear_one():
    """True differences are drawn around 0. Those that gave such an estimate get a z-test."""
    found = tdformer.compare(trial(2000, 1, 0.07, 1), 1, {"bold": ARMS["bold"]})
    gap, count = found.difference("bold"), found.episodes_needed("bold")
    error, rng = np.ptp(gap.interval) / 2 / 1.96, np.random.default_rng(0)
    truths = rng.normal(0, np.hypot(gap.value, error), 1_000_000)
    truths = truths[abs(rng.normal(truths, error) - gap.value) < 0.05 * error]
    later_error = error * (2000 / count) ** 0.5
    is_clear = abs(rng.normal(truths, later_error)) > 1.96 * later_error
    assert is_clear.mean() == pytest.approx(0.8, abs=0.02)
    assert count > 1.2 * found.episodes_needed("bold", difference=gap.value)


def test_a_spread_that_rests_on_few_episodes_is_planned_for_at_its_upper_limit():
    """The limit is that of χ², for a first log of 30 normal returns."""
    errors = stats.norm.ppf((np.arange(30) + 0.5) / 30)
    planned = _at_upper_limit(Estimate(0.0, np.arange(30), errors))
    assert planned.errors == pytest.approx(errors * (29 / stats.chi2.ppf(0.2, 29)) ** 0.5, rel=0.02)


def test_more_of_the_same_episodes_do_not_cover_a_policy():
    log = trial()
    log["action"][log["state"] > 0] = 0
    del log["propensity"]
    found = tdformer.compare(log, 1, {"bold": ARMS["bold"]})
    with pytest.warns(UserWarning, match="poor_coverage. Log episodes of 'bold' instead"):
        assert found.episodes_needed("bold") is None
    assert found.to_dict()["episodes_needed"]["log_instead"] == ["bold"]


def test_a_bias_that_stays_is_not_cured_by_more_episodes():
    found = tdformer.compare(trial(), 1, {"bold": ARMS["bold"]})
    prospects = found._planning.prospects
    biased = replace(prospects["bold"].estimates[0], bias={"model's weights": np.ones(1)})
    prospects["bold"] = replace(prospects["bold"], estimates=[biased])
    with pytest.warns(UserWarning, match="its bias is too large beside it. Log episodes of 'bold'"):
        assert found.episodes_needed("bold") is None
    # A bias within ±1 may also lower the estimate, so four in five need 1 + 0.84 / 1.96 = 1.43.
    with pytest.warns(UserWarning, match="its bias is too large beside it"):
        assert found.episodes_needed("bold", difference=1.4) is None
    # In a smaller log it is √(2000 / n) times as large, and also comes off the difference.
    assert found.episodes_needed("bold", difference=1.5) == 2000
    fewer = 2000 * ((1 + 1.43) / 6) ** 2
    assert found.episodes_needed("bold", difference=6) == pytest.approx(fewer, rel=0.02)


def test_the_command_line_takes_all_of_it_from_a_log_or_a_fit(run):
    log = as_costs(trial()) | {"safe": np.zeros(2000, int), "bold": np.ones(2000, int)}
    log[HOSTILE.replace("=", "")] = np.where(log.pop("harm"), "yes", "no")
    name = list(log)[-1]
    pd.DataFrame(log).to_csv("log.csv", index=False)
    reading = "log.csv", "--gamma", 1, "--state", "state"
    run("fit", *reading, "--outcomes", name, "--keep", "safe,bold", "--save", "fit")
    asked = "--policy-columns", "safe", "--policy-columns", "bold", "--limits", f"{name}=0.15"
    direct, kept = (run("compare", *x, *asked, "--risk", 0.1, "--json") for x in (reading, ["fit"]))
    printed = json.loads(direct.out)
    assert printed == json.loads(kept.out)
    assert (printed["best"], printed["within_limits"]) == ("safe", ["safe"])
    low, high = printed["results"]["bold"]["risk"]["interval"]
    # The mean of the worst tenth varies twice as much as the mean of all.
    assert low < -normal_tail(1, 3) < high < low + 2 * textbook_width(2 * 3, 1000)
    assert "broken" in run("compare", *reading, *asked, "--report", "out.html").out
    page = Page(Path("out.html").read_text(encoding="utf-8"))
    assert (len(page.sources), name in page.text) == (4, True)
    assert "Run safe: it is clearly the best within the limits" in text_of("out.html")
    assert "worst 20%" in run("evaluate", "fit", "--risk", 0.2).out
    for bad in (["--limits", "harm"], ["--risk", 5]):
        assert run("compare", "fit", *bad).status == 2


@pytest.mark.parametrize("chances", [(0.5, 0.5, 0.5), (0.5, 0.5, 0.1)])
def test_the_page_says_where_the_log_is_thin_only_if_that_differs(chances, tmp_path):
    log = trial()
    chance = np.take(chances, log["state"])
    log["action"] = np.random.default_rng(1).binomial(1, chance)
    log["propensity"] = np.where(log["action"], chance, 1 - chance)
    tdformer.write_report(tdformer.compare(log, 1, {"bold": ARMS["bold"]}), log, tmp_path / "page")
    assert ("Where the log is thin" in text_of(tmp_path / "page")) == (chances[-1] == 0.1)


@pytest.mark.parametrize(
    ("options", "cells", "expected"),
    [
        ({}, ["no", "yes", "no", "no", "no", "yes"], [0, 1, 0, 0, 0, 1]),
        ({"reward_on": "arriving"}, [np.nan, 1, 2, np.nan, 3, 4], [1, 2, 3, 4]),
        ({"reward_on": "episode"}, [5, 5, 5, 7, 7, 7], [0, 0, 5, 0, 0, 7]),
        ({"skip_incomplete": True}, [1, np.nan, 2, 3, 4, 5], [3, 4, 5]),
    ],
)
def test_an_outcome_is_paid_where_the_reward_is(options, cells, expected):
    log = {"episode": [0, 0, 0, 1, 1, 1], "x": np.arange(6.0), "terminated": [0, 0, 1] * 2}
    loaded = tdformer.load(log | {"reward": [1] * 6, "y": cells}, outcomes="y", **options)
    assert (loaded._outcomes["y"].tolist(), loaded.state_names) == (expected, ("x",))
    assert tdformer.load(log | {"y": cells}, cost="y", **options).rewards.tolist() == expected


def test_a_wide_table_has_costs_by_stage_and_outcomes_at_the_end():
    wide = {"x": [1, 2], "a": [0, 1], "b": [1, np.nan], "c": [3.0, 4.0], "sick": ["yes", "no"]}
    stages = [{"state": "x", "action": "a"}, {"action": "b", "cost": "c"}]
    log = tdformer.load(wide, stages=stages, outcomes="sick")
    assert (log._is_cost, log.rewards.tolist()) == (True, [0, 3, 4])
    assert log._outcomes["sick"].tolist() == [0, 1, 0]
    with pytest.raises(InputError, match="a number, or yes or no"):
        tdformer.load(wide | {"sick": ["yes", "very"]}, stages=stages, outcomes="sick")
