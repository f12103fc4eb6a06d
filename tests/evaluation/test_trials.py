"""Trials and cohorts as their owners save them, each made with a known answer."""

import json

import numpy as np
import pandas as pd
import pytest

import tdformer
from tdformer import InputError
from tests.helpers.checks import holds, textbook_width
from tests.helpers.tuned import MODEST, in_pieces_of
from tests.helpers.walks import walks

WHOLE = MODEST.but(training=(100, 100), short_training=100, rollout_work=0)
IN_PIECES = WHOLE.but(sizes=in_pieces_of(512, block_rows=400, text_bytes=9000))
ARMS = {"never": lambda o: np.zeros(len(o), int), "always": lambda o: np.ones(len(o), int)}
N = 3000


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=["in memory", "streamed"])
def results(request, tmp_path):
    """A function that compares policies on a table, at γ = 1, and gives their results."""

    def results(table, policies=ARMS, **options):
        table, tuned = pd.DataFrame(table), WHOLE
        if request.param == "streamed":
            table.to_csv(path := tmp_path / "log.csv", index=False, header="names" not in options)
            table, tuned = path, IN_PIECES
        found = tuned.compare(tdformer.scan(table, **options), 1, policies).results
        assert not any("memory whole" in note for note in found["logged"].assumptions)
        return found

    return results


def warned(result):
    return {warning.code: warning.message for warning in result.warnings}


def widest_for(rewards, arms=2):
    """Allow one and a half times the textbook interval of one of so many equal arms."""
    return 1.5 * textbook_width(np.std(rewards), N / arms)


def mailing(rng):
    """An e-mail doubles the chance of buying, from 10%, and a purchase pays 50."""
    tenure, action = rng.integers(5, size=N), rng.integers(2, size=N)
    bought = 1 * (rng.random(N) < 0.1 + 0.1 * action)
    return pd.DataFrame(
        {"tenure": tenure, "action": action, "bought": bought, "reward": 50 * bought}
    )


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [2, 0, 3, 1]], ids=["after", "before"])
def test_a_guessed_column_that_follows_the_action_is_named_with_the_state_to_give(
    results, rng, order
):
    table = mailing(rng).iloc[:, order]
    guessed, named = results(table, one_step=True), results(table, one_step=True, state="tenure")
    assert guessed["logged"].interval == pytest.approx(named["logged"].interval, rel=0.05)
    assert list(warned(guessed["logged"])) == ["guessed_state"]
    for name, truth in (("never", 5), ("always", 10)):
        message = warned(guessed[name])["guessed_state"]
        assert "without 'bought'" in message
        assert "state=['tenure']" in message
        said = float(message.partition("about ")[2].partition(". ")[0])
        assert said == pytest.approx(named[name].value, abs=0.2)
        assert holds(named[name], truth, widest_for(table.reward))
        assert named[name].status == "ok"


def test_a_column_that_follows_the_action_is_noticed_in_longer_episodes(results, rng):
    table = mailing(rng).assign(episode=np.arange(N) // 3, terminated=np.arange(N) % 3 == 2)
    found = results(table, {"never": ARMS["never"]})["never"]
    assert "without 'bought'" in warned(found)["guessed_state"]


# Where severity is only guessed to come before the action, intervals span two values 1 apart.
BOTH_READINGS = 1.5


def severities(rng):
    """The sick are treated more often. Treatment gains 1, and being sick costs 3."""
    sick = rng.random(N) < 0.5
    action = 1 * (rng.random(N) < 0.2 + 0.6 * sick)
    columns = {"visits": rng.integers(4, size=N), "severity": np.where(sick, "high", "low")}
    return pd.DataFrame(columns).assign(
        action=action, reward=action - 3 * sick + rng.normal(size=N)
    )


def test_text_with_few_labels_joins_the_guessed_state_of_other_policies(results, rng):
    policies = {
        "never": lambda o: (0 * o @ np.ones(1)).astype(int),  # by place, it sees only numbers
        "always": ARMS["always"],
        "the sick": lambda o: 1 * (o["severity"] == "high"),
    }
    found = results(severities(rng), policies, one_step=True)
    for name, truth in (("never", -1.5), ("always", -0.5), ("the sick", -1)):
        assert holds(found[name], truth, widest=BOTH_READINGS)


def test_a_loaded_log_keeps_that_text_through_fits_files_and_improvement(rng, tmp_path):
    log = tdformer.load(severities(rng), one_step=True)
    assert log.state_names == ("visits",)
    tdformer.fit(log, 1).save(tmp_path / "fit")
    fitted = tdformer.load_evaluator(tmp_path / "fit").update(severities(rng))
    result = fitted.evaluate(ARMS["never"])
    assert (result.episodes, holds(result, -1.5, widest=BOTH_READINGS)) == (2 * N, True)
    assert result.predict([[0, "high"], [0, "low"]]) == pytest.approx([-3, 0], abs=0.3)
    with pytest.warns(UserWarning, match="lack 'severity'"):
        assert result.predict(log.observations).shape == (N,)
    assert tdformer.improve(log, 1).gain == pytest.approx(0.5, abs=0.15)
    found = tdformer.compare(log, 1, ARMS)
    values = tdformer.row_values(found.results["never"], log)["value"]
    assert values.mean() == pytest.approx(found.results["never"].value, abs=0.02)
    tdformer.write_report(found, log, tmp_path / "page.html")
    assert "severity" in (tmp_path / "page.html").read_text(encoding="utf-8")


def prompts(rng):
    """A prompt gains 1. It is sent to 60% of those who are available, who earn 1 more anyway."""
    state, available = rng.integers(3, size=N), 1 * (rng.random(N) < 0.6)
    action = available * (rng.random(N) < 0.6)
    reward = 0.4 + available + action + rng.normal(size=N)
    columns = {"state": state, "can_send": available, "weather": rng.normal(size=N)}
    return pd.DataFrame(columns).assign(action=action, reward=reward)


def test_a_column_that_was_left_out_and_drove_the_action_is_named(results, rng):
    table, never = prompts(rng), {"never": ARMS["never"]}
    message = warned(results(table, never, one_step=True)["never"])["guessed_state"]
    assert "with 'can_send' in it" in message
    assert "state=['state', 'can_send']" in message
    settled = results(table, never, one_step=True, state=["state", "can_send"])["never"]
    means = table[table.action == 0].groupby("can_send").reward.mean()
    assert settled.value == pytest.approx(means[table.can_send].mean(), abs=0.01)
    assert settled.status == "ok"


@pytest.mark.parametrize("names", [("x", "y"), ("obs_0", "obs_1")])
def test_a_simulators_log_gets_no_warning_about_its_state(rng, names):
    """Its logger steers by the state, the state is noisy, and further columns tell nothing new."""
    rows = []
    for episode in range(100):
        x, y, earned = *rng.normal(size=2), 0
        for step in range(20):
            action = int(rng.random() < (0.8 if x < 0 else 0.2))
            earned += (reward := y - x**2)
            rows.append((action, episode, x, y, reward, step == 19, earned, x + y))
            x, y = 0.8 * np.array([x + action - 0.5, y]) + 0.4 * rng.normal(size=2)
    table = pd.DataFrame(
        rows, columns=["action", "episode", *names, "reward", "timeout", "so_far", "q"]
    )
    table = table.iloc[:, :-2] if names[0] == "x" else table
    policies = ARMS | {"steer": lambda o: 1 * (o[:, 0] < 0)}
    found = WHOLE.compare(table, 0.8, policies, estimator="td").results
    assert [name for name, x in found.items() if "guessed_state" in warned(x)] == []


def test_a_reward_that_is_only_called_r_is_noted():
    table = walks().rename(columns={"reward": "R"})
    notes = [tdformer.load(table, **x).assumptions for x in ({}, {"reward": "R"})]
    assert [any("'R' is taken for the reward" in x for x in own) for own in notes] == [True, False]


STAGES = [{"state": "base", "action": "A1"}, {"state": ["R"], "action": "A2", "reward": "Y"}]


def smart(rng):
    """Responders get no second treatment. (1, 1) is worth 10 + 1 + 0.4 · 1 + 0.6 · (2 + 0.5)."""
    base, first = rng.integers(-1, 2, N), rng.choice([-1, 1], N)
    responds = rng.random(N) < 0.3 + 0.1 * first
    second = np.where(responds, np.nan, rng.choice([-1, 1], N))
    later = np.where(responds, 1, second * (2 + 0.5 * first))
    columns = {"ID": np.arange(N), "base": base, "A1": first, "R": 1 * responds, "A2": second}
    return pd.DataFrame(columns).assign(Y=10 + base + first + later + rng.normal(size=N))


def test_a_wide_table_has_a_step_for_each_decision(results, rng):
    policies = {"both": ARMS["always"], "switch": lambda o: np.where(o["stage"] == 1, 1, -o["A1"])}
    found = results(table := smart(rng), policies, stages=STAGES)
    assert found["logged"].value == pytest.approx(table.Y.mean())
    assert found["logged"].transitions == N + table.A2.count()
    assert holds(found["both"], 12.9, widest_for(table.Y, arms=4))
    assert holds(found["switch"], 9.9, widest_for(table.Y, arms=4))
    assert found["both"].status == "ok"


def test_a_stage_sees_all_before_it_and_takes_the_rewards_of_those_that_are_skipped():
    table = {"a": [0, 1, 1], "r": [1, 2, 3], "x": ["u", None, None], "b": [1, None, None]}
    table |= {"s": [10, 20, None], "c": [0, 1, None], "y": [100, 200, None], "p": [0.5] * 3}
    stages = [
        {"action": "a", "reward": "r", "propensity": "p"},
        {"state": "x", "action": "b", "reward": "s", "propensity": "p"},
        {"action": "c", "reward": "y", "propensity": "p"},
    ]
    log = tdformer.load(pd.DataFrame(table), stages=stages)
    assert log.state_names == ("stage", "a", "r", "x", "b", "s")
    assert log.rewards.tolist() == [1, 10, 100, 22, 200, 3]
    assert log.observations[[0, 1, 2, 4]].tolist() == [
        [1, 0, 0, 0, 0, 0],
        [2, 0, 1, 1, 0, 0],
        [3, 0, 1, 1, 1, 10],
        [3, 1, 2, 0, -1, 20],
    ]


def test_the_commands_take_stages_and_update_with_them(run, rng):
    (table := smart(rng)).assign(Y=table.Y.where(table.ID % 5 > 0)).to_csv("wide.csv", index=False)
    flags = ["--stages", json.dumps(STAGES), "--gamma", 1, "--json"]
    assert "--censored" in run("evaluate", "wide.csv", *flags).err
    printed = json.loads(run("evaluate", "wide.csv", *flags, "--censored", "Y", "--save", "a").out)
    assert printed["value"] == pytest.approx(table.Y.mean(), abs=0.15)
    assert json.loads(run("update", "a", "wide.csv", "--json").out)["episodes"] == 2 * N
    assert "not JSON" in run("inspect", "wide.csv", "--stages", "base:A1").err


@pytest.mark.parametrize("options", [{"stages": STAGES}, {"one_step": True, "reward": "Y"}])
def test_a_row_of_totals_is_no_episode_and_a_bare_header_is_empty(rng, options):
    table = smart(rng)[:50].fillna(1)
    for rows, message in (
        (pd.concat([table, table.sum().to_frame().T]), "totals"),
        (table[:0], "empty"),
    ):
        with pytest.raises(InputError, match=message):
            tdformer.load(rows, **options)


def test_an_outcome_on_every_row_is_noticed_and_paid_once(results, rng):
    lengths, survived = rng.integers(2, 9, 400), rng.random(400) < 0.7
    episode = np.repeat(np.arange(400), lengths)
    table = {"episode": episode, "score": rng.integers(3, size=len(episode))}
    table |= {"reward": 1 * survived[episode], "done": np.diff(episode, append=-1) != 0}
    assert "reward_on='episode'" in warned(results(table, {})["logged"])["repeated_outcome"]
    once, each = (results(table, {}, reward_on=x)["logged"] for x in ("episode", "step"))
    assert (once.value, each.value) == pytest.approx((survived.mean(), survived @ lengths / 400))
    assert "repeated_outcome" not in warned(once) | warned(each)


def cohort(rng, people=1500):
    """The frail have the higher hazard, and are lost to follow-up more often."""
    rows = []
    for person in range(people):
        frail = int(rng.integers(2))
        for period in range(5):
            lost, dies = rng.random() < 0.05 + 0.25 * frail, rng.random() < 0.04 + 0.16 * frail
            rows.append((person, frail, period, int(lost), np.nan if lost else float(dies)))
            if lost or dies:
                break
    return pd.DataFrame(rows, columns=["episode", "frail", "period", "censored", "reward"])


def kaplan_meier(table):
    hazards = table[table.censored == 0].groupby(["frail", "period"]).reward.mean()
    risks = 1 - (1 - hazards).groupby("frail").prod()
    return risks[table[table.period == 0].frail].mean()


@pytest.mark.parametrize("form", ["by name", "zeros", "no flag", "no ids", "lingering"])
def test_censored_episodes_go_on_as_the_others_do(results, rng, form):
    table = given = cohort(rng)
    options = {"state": ["frail", "period"]}
    if form == "zeros":
        given, options["censored"] = table.fillna(0), "censored"
    elif form == "no flag":
        given, options["censored"] = table.drop(columns="censored"), "reward"
    elif form == "no ids":
        ends = (table.reward == 1) | ((table.period == 4) & (table.censored == 0))
        given = table.drop(columns="episode").assign(terminated=ends)
    elif form == "lingering":
        later = table[table.censored == 1].assign(frail=np.nan, period=9)
        given = pd.concat([table, later]).sort_values("episode", kind="stable")
    found = results(given, {}, **options)["logged"]
    assert found.value == pytest.approx(kaplan_meier(table), abs=2e-3)
    assert holds(found, 1 - (0.96**5 + 0.8**5) / 2, widest=2 * textbook_width(0.5, 1500))
    assert found.status == "ok"


def test_an_empty_outcome_is_refused_with_no_remedy_that_would_bias_it(rng):
    with pytest.raises(InputError, match="--censored") as refusal:
        tdformer.load(cohort(rng, 50).drop(columns="censored"))
    assert "skip" not in str(refusal.value)


def test_other_policies_allow_for_outcomes_that_were_never_seen(results, rng):
    table = severities(rng)
    table.loc[(table.severity == "high") & (rng.random(N) < 0.6), "reward"] = np.nan
    found = results(table, one_step=True, state="severity", censored="reward")
    for name, truth in (("never", -1.5), ("always", -0.5), ("logged", -1)):
        assert holds(found[name], truth, widest_for(table.reward.dropna(), arms=3))


def survey(rng):
    """The old, who gain 3 where the young lose 1, are half of the rows and a tenth of people."""
    old, action = rng.integers(2, size=(2, N))
    columns = {"old": old, "sample_weight": 9 - 8 * old, "action": action}
    return pd.DataFrame(columns).assign(reward=action * (4 * old - 1) + rng.normal(size=N))


@pytest.mark.parametrize("state", ["old", "unrelated"])
def test_episodes_count_by_their_weights(results, rng, state):
    table = survey(rng).assign(unrelated=rng.integers(2, size=N))
    found = results(table, one_step=True, state=state)
    assert holds(found["always"], -0.6, widest_for(table["reward"]))
    assert holds(found["never"], 0, widest_for(table["reward"]))
    weights, logged = table.sample_weight, found["logged"]
    assert logged.value == pytest.approx(np.average(table.reward, weights=weights), abs=2e-3)
    error = np.linalg.norm(weights * (table.reward - logged.value)) / weights.sum()
    assert np.ptp(logged.interval) == pytest.approx(2 * 1.96 * error, rel=0.15)


def test_weights_hold_for_the_model_and_over_longer_episodes():
    table = walks(200)
    table["share"] = 1.0 * (table.groupby("episode").obs_1.transform("first") > 1.5)
    log, chosen = tdformer.load(table, weight="share"), table[table.share > 0]
    for policy, estimator in ((None, "auto"), (ARMS["always"], "model")):
        ours, theirs, plain = (
            WHOLE.evaluate(x, 0.9, policy=policy, estimator=estimator).value
            for x in (log, chosen, table)
        )
        assert abs(ours - theirs) < abs(plain - theirs) / 5


def test_a_score_may_be_the_chance_of_treatment(results, rng):
    x = rng.integers(-1, 2, N)
    action = 1 * (rng.random(N) < (score := 1 / (1 + np.exp(-x))))
    table = {"state": 0 * x, "action": action, "pscore": score, "reward": x + action}
    unsaid = results(table, one_step=True)["never"]
    assert "--propensity-of" in warned(unsaid)["implausible_propensities"]
    found = results(table, one_step=True, propensity_of="1")
    assert holds(found["never"], 0, widest_for(table["reward"]))
    assert holds(found["always"], 1, widest_for(table["reward"]))


@pytest.mark.parametrize("elsewhere", [0.6, 0, np.nan])
def test_the_chance_of_treatment_holds_only_where_it_is_available(results, rng, elsewhere):
    table = prompts(rng).assign(rule=lambda x: x.can_send)
    table["rand_prob"] = np.where(table.can_send, 0.6, elsewhere)
    options = {"state": "state", "propensity": "rand_prob", "propensity_of": 1, "one_step": True}
    found = results(table, {"never": ARMS["never"], "rule": "rule"}, **options)
    assert holds(found["never"], 1, widest_for(table["reward"]))
    assert holds(found["rule"], 1.6, widest_for(table["reward"]))
    assert "implausible_propensities" not in warned(found["never"])


def test_arms_that_are_written_as_floats_are_discrete(results, rng):
    table = mailing(rng).astype({"action": float}).sort_values("action")
    found = results(table, one_step=True, state="tenure")["always"]
    assert found.q([[0]]).shape == (1, 2)
    assert any("taken for discrete actions" in note for note in found.assumptions)
    assert tdformer.load(table, one_step=True, action_type="continuous").action_labels is None


def test_a_table_without_a_header_takes_names(results, tmp_path):
    table = walks()[["obs_0", "action", "reward", "terminated"]] * 1.0
    names = ["state", "action", "reward", "terminated"]
    found = results(table.set_axis(range(4), axis=1), {}, names=names)["logged"]
    assert found.logged_return == pytest.approx(table.reward.sum() / 60)
    assert len(tdformer.load(table.to_numpy(), names=names)) == len(table)
    table.assign(end="").to_csv(path := tmp_path / "bare.csv", header=False, index=False)
    assert len(tdformer.load(path, names=names)) == len(table)
    table.to_csv(path, header=False, index=False)
    for options, message in (
        ({}, "no header.*--names"),
        ({"names": names[1:]}, "4 columns.*and 3"),
    ):
        with pytest.raises(InputError, match=message):
            tdformer.load(path, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight": "obs_0"}, "weight 'obs_0' changes after row 0"),
        ({"weight": "debt"}, "weight 'debt' is negative in row 0"),
        ({"reward_on": "episode"}, "'reward' changes within an episode"),
        ({"reward_on": "episode", "time_limit": 5}, "nothing to be earned"),
        ({"propensity_of": 1}, "needs a propensity"),
        ({"propensity_of": 2, "propensity": "half"}, "is '2', and the actions are '0', '1'"),
        ({"propensity_of": 1, "propensity": "debt"}, "does not allow the logged action"),
        ({"censored": "obs_0"}, "true or false"),
        ({"stages": [{"state": "obs_0", "reward": "reward"}]}, "Give each an action"),
        ({"stages": STAGES, "one_step": True}, "no use for one_step="),
        ({"stages": STAGES}, "no column 'base'"),
    ],
)
def test_bad_options_get_one_message(options, message):
    with pytest.raises(InputError, match=message):
        tdformer.load(walks(5).assign(debt=-1, half=0.5), **options)


def stateless_trial(rng, arms=(0, 1)):
    """A third of the outcomes are lost."""
    arm = rng.integers(2, size=N)
    stroke = np.where(rng.random(N) < 1 / 3, np.nan, rng.random(N) < 0.3 - 0.1 * arm)
    return pd.DataFrame({"arm": np.take(arms, arm), "stroke": stroke})


STATELESS = {"action": "arm", "cost": "stroke", "censored": "stroke", "one_step": True}


@pytest.mark.parametrize("ids", [None, np.arange(N), [f"P-{i % 2900}" for i in range(N)]])
def test_a_trial_with_no_covariates_gets_the_means_of_its_arms(results, rng, ids):
    table = stateless_trial(rng)
    found = results(table if ids is None else table.assign(patient_id=ids), **STATELESS)
    means = table.groupby("arm").stroke.mean().tolist()
    assert [found[name].value for name in ARMS] == pytest.approx(means, abs=0.002)
    assert holds(found["always"], 0.2, widest=widest_for(table.stroke, arms=3))


def test_a_fit_to_such_a_trial_takes_more_patients(rng):
    table = stateless_trial(rng)
    fitted = WHOLE.fit(tdformer.load(table[:1000], **STATELESS), 1).update(table[1000:])
    assert fitted.evaluate().value == pytest.approx(table.stroke.mean(), abs=0.002)


@pytest.mark.parametrize("columns", [["patient_id"], ["patient_id", "arm", "stroke"]])
def test_such_a_trial_gives_any_patient_the_same_answer(rng, columns):
    table = stateless_trial(rng).assign(patient_id=np.arange(N))
    found = WHOLE.evaluate(tdformer.load(table, **STATELESS), 1)
    means = table.groupby("arm").stroke.mean().tolist()
    assert found.predict(table[columns][:2]) == pytest.approx([table.stroke.mean()] * 2, abs=0.002)
    assert found.q(table[columns][:2]) == pytest.approx(np.array([means, means]), abs=0.005)


def test_a_few_ids_that_come_again_and_again_are_a_state(rng):
    table = stateless_trial(rng).assign(user_id=rng.integers(20, size=N))
    assert tdformer.load(table, **STATELESS).state_names == ("user_id",)


@pytest.mark.parametrize("arms", [("Placebo", "Drug"), (0, 2.5), (False, True)])
def test_the_commands_name_an_arm_and_count_only_outcomes_that_were_seen(run, rng, arms):
    table = stateless_trial(rng, arms)
    table.to_csv("trial.csv", index=False)
    flags = ["trial.csv", "--one-step", "--action", "arm", "--cost", "stroke"]
    flags += ["--censored", "stroke", "--action-type", "discrete", "--json"]
    found = json.loads(run("compare", *flags, "--gamma", 1, "--always", f"new={arms[1]}").out)
    treated = table.stroke[table.arm == arms[1]].mean()
    assert found["results"]["new"]["value"] == pytest.approx(treated, abs=0.002)
    inspected = json.loads(run("inspect", *flags).out)
    assert inspected["rewards"]["mean"] == pytest.approx(table.stroke.mean())
