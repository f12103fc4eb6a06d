"""A kept fit: the same answers as the functions, stored, updated and shared by threads."""

import gc
import json
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import safetensors
import torch

import tdformer
from benchmarks.cases import ALWAYS
from tdformer import InputError
from tdformer.networks.training import Trainer
from tdformer.world.learned.material import Material
from tests.helpers.checks import codes, holds, textbook_width
from tests.helpers.decisions import damped_width, steering, table_log
from tests.helpers.processes import autoregression
from tests.helpers.tuned import LEAST, MODEST, Tuned, in_pieces_of

GAMMA = 0.9


def damping(x):
    return -0.5 * x


def drifting(x):
    return 0.1 * x


def visits(episodes=150, seed=0, plans=("basic", "pro"), first=0):
    """A call earns 1 on the second plan and costs 0.5 on any other."""
    rng, count = np.random.default_rng(seed), 4 * episodes
    plan, action = rng.choice(plans, episodes).repeat(4), rng.choice(["call", "wait"], count)
    reward = rng.normal((action == "call") * np.where(plan == "pro", 1, -0.5), 0.2)
    columns = {"episode": first + np.arange(count) // 4, "visit": np.arange(count) % 4}
    columns |= {"plan": plan, "action": action, "reward": reward, "rule": "call"}
    frame = pd.DataFrame(columns | {"site": rng.choice(["north", "south"], episodes).repeat(4)})
    return frame.assign(terminated=frame["visit"] == 3)


def loaded(frame):
    return tdformer.load(
        frame, state=["plan", "visit"], keep=["rule", "site"], terminated="terminated"
    )


@pytest.fixture
def steps_trained(monkeypatch):
    """The name and the most steps of each training."""
    found, train = [], Trainer._trained

    def counted(trainer, problem, start, steps, pace):
        found.append((problem.name, steps))
        return train(trainer, problem, start, steps, pace)

    monkeypatch.setattr(Trainer, "_trained", counted)
    return found


@pytest.fixture
def fitted(least_work):
    return tdformer.fit(steering(False, 40), GAMMA, quick=True)


@pytest.mark.usefixtures("separate_rollouts")
def test_it_answers_exactly_as_the_functions_do_and_trains_nothing_more(fitted, steps_trained):
    policies, starts = {"damping": damping, "drifting": drifting}, [[0.5], [-1.0]]
    asked = {"confidence": 0.8, "start_states": starts, "estimator": "td"}
    ours = fitted.evaluate(damping, **asked), fitted.compare(policies), fitted.evaluate()
    assert steps_trained == []
    log = steering(False, 40)
    theirs = (
        tdformer.evaluate(log, GAMMA, policy=damping, quick=True, **asked),
        tdformer.compare(log, GAMMA, policies, quick=True),
        tdformer.evaluate(log, GAMMA, quick=True),
    )
    assert [x.to_dict() for x in ours] == [x.to_dict() for x in theirs]
    assert fitted.evaluate(damping).to_dict() == ours[1].results["damping"].to_dict()


def test_a_stored_one_answers_the_same_with_no_training(fitted, steps_trained, tmp_path):
    fitted.save(tmp_path / "fit")
    tdformer.load_evaluator(tmp_path / "fit").save(tmp_path / "again")
    opened = tdformer.load_evaluator(tmp_path / "again")
    assert opened.evaluate(damping).to_dict() == fitted.evaluate(damping).to_dict()
    assert steps_trained == []
    with safetensors.safe_open(tmp_path / "fit", "pt") as file:
        assert (file.metadata()["version"], "every row" in file.metadata()["description"]) == (
            "2",
            True,
        )
    with pytest.raises(InputError, match="not a tdformer result"):
        tdformer.load_result(tmp_path / "fit")


def test_threads_get_the_answers_of_one_thread(fitted):
    policies = [damping, drifting, None, damping]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(fitted.evaluate, policies))
    assert [x.to_dict() for x in together] == [fitted.evaluate(x).to_dict() for x in policies]


@pytest.mark.usefixtures("modest_work")
def test_an_update_trains_on_briefly_and_leaves_the_first_as_it_was(steps_trained, tmp_path):
    with pytest.MonkeyPatch.context() as patch:  # only networks have weights to train on from
        patch.setattr(Material, "suits_closed_form", lambda *_: False)
        fitted = tdformer.fit(steering(False, 40), GAMMA, quick=True)
    steps_trained.clear()
    before = fitted.evaluate(damping)
    updated = fitted.update(steering(False, 4, seed=1))
    assert 0 < dict(steps_trained)["dynamics"] < 60
    after = updated.evaluate(damping)
    assert (after.episodes, before.episodes) == (44, 40)
    assert after.value == pytest.approx(before.value, abs=np.ptp(before.interval) / 4)
    assert fitted.evaluate(damping).to_dict() == before.to_dict()
    # No member may have trained on what is now its fold.
    old, new = (x._fits[True].log.sample for x in (fitted, updated))
    folds = [
        dict(zip(x.row.tolist(), x.fold_of(torch.arange(len(x))).tolist(), strict=True))
        for x in (old, new)
    ]
    assert folds[0].items() <= folds[1].items()
    updated.save(tmp_path / "fit")
    assert tdformer.load_evaluator(tmp_path / "fit").evaluate(damping).to_dict() == after.to_dict()


def test_episodes_of_another_kind_are_learned_in_full(steps_trained):
    def log(gain, count, seed):
        rng = np.random.default_rng(seed)
        state, action = rng.normal(3 * gain, 1, (count, 1)), rng.normal(size=(count, 1))
        reward = np.sin(2 * gain * state[:, 0]) + action[:, 0] + rng.normal(0, 0.01 + gain, count)
        return tdformer.load({"state": state, "action": action, "reward": reward}, one_step=True)

    first = MODEST.but(short_training=1000).fit(log(0, 600, 0), 1)
    steps_trained.clear()
    first.update(log(1, 100, 1))
    assert [steps for name, steps in steps_trained if name == "last rewards"] == [29, 200]


def test_an_updated_table_matches_columns_by_name_and_takes_new_labels(tmp_path):
    first, more = visits(), visits(60, 1, ("agency", "pro"), first=150)
    tdformer.fit(loaded(first), 1).save(tmp_path / "fit")
    updated = tdformer.load_evaluator(tmp_path / "fit").update(more[more.columns[::-1]])
    whole = loaded(pd.concat([first, more]))
    ours, theirs = (
        compare({"calls": "rule"}, by="site", estimator="td")
        for compare in (updated.compare, tdformer.fit(whole, 1).compare)
    )
    assert ours.results["calls"].value == pytest.approx(theirs.results["calls"].value, rel=1e-9)
    assert list(ours.segments) == ["north", "south"]
    states = {"plan": ["agency", "pro"], "visit": [0, 0]}
    assert ours.results["calls"].predict(states) == pytest.approx([-2, 4], abs=0.3)
    assert updated.improve().policy(states).tolist() == ["wait", "call"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.drop(columns="plan"), "plan"),
        (lambda x: x.drop(columns="action"), "action"),
        (lambda x: x.assign(action=1 * (x["action"] == "call")), "same columns"),
        (lambda x: x.assign(propensity=0.5), "propensities"),
        (lambda x: tdformer.load(x, state=["visit", "plan"], keep=["rule", "site"]), "state is"),
    ],
)
def test_a_log_with_other_columns_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        tdformer.fit(loaded(visits()), 1).update(change(visits(20, 1)))


def test_an_improved_policy_reads_another_logs_columns_by_name_or_is_refused():
    policy, frame = tdformer.improve(loaded(visits()), 1).policy, visits(seed=1)

    def fit(*state):
        return tdformer.fit(tdformer.load(frame, state=state, terminated="terminated"), 1)

    usual, turned = (fit(*x).evaluate(policy) for x in (("plan", "visit"), ("visit", "plan")))
    assert holds(usual, 2, widest=1.5 * textbook_width(2, 150))  # an episode earns 0 or 4
    assert turned.value == pytest.approx(usual.value)
    with pytest.raises(InputError, match="plan"):
        fit("site", "visit").evaluate(policy)


def test_the_same_episodes_again_are_warned_of():
    log = autoregression(30)
    twice = MODEST.fit(log, GAMMA).update(log)
    result = twice.evaluate()
    assert (result.status, codes(result)) == ("doubtful", ["repeated_episodes"])


def test_a_streamed_log_is_stored_and_updated_whole(tmp_path):
    visits(300).to_parquet(tmp_path / "log.parquet")
    log = tdformer.scan(
        tmp_path / "log.parquet", state=["plan", "visit"], keep=["rule"], terminated="terminated"
    )
    streamed = Tuned(sizes=in_pieces_of(256)).fit(log, 1)
    streamed.save(tmp_path / "fit")
    values = [
        x.evaluate("rule", estimator="td").value
        for x in (streamed, tdformer.load_evaluator(tmp_path / "fit"))
    ]
    assert values[0] == pytest.approx(values[1], rel=1e-9)
    assert streamed.update(visits(10, 1)).evaluate().episodes == 310
    with pytest.raises(InputError, match=r"log\.parquet"):
        streamed.save(tmp_path / "log.parquet")


@pytest.mark.usefixtures("least_work")
def test_a_result_does_not_keep_its_fit_alive_and_nor_does_a_cycle():
    gc.collect()
    gc.disable()
    try:
        fitted = LEAST.fit(steering(False, 15), GAMMA)
        found = fitted.compare({"damping": damping})
        fit = fitted._fits[True]
        parts = [weakref.ref(x) for x in (fit.parts, fit.log.sample, fit.process.model)]
        del fitted, fit
        assert [part() for part in parts] == [None] * 3
    finally:
        gc.enable()
    assert found.best == "damping"


def test_a_large_logs_two_members_are_checked_on_rows_that_one_has_not_seen(monkeypatch):
    log = steering(False, 150)
    with monkeypatch.context() as small:
        small.setattr("tdformer.world.learned.material.LARGE_FROM", 1000)
        small.setattr("tdformer.world.learned.material.WIDE_FROM", 0)
        small.setattr("tdformer.world.learned.neural.WIDE_FROM", 0)
        small.setattr("tdformer.world.learned.neural.WIDTH", 32)
        small.setattr(Material, "suits_closed_form", lambda *_: False)
        tuned = MODEST.but(training=(600, 600), pool_rows=1000, checked_rows=600)
        fitted = tuned.fit(log, GAMMA)
    fit, result = fitted._fits[True], fitted.evaluate(damping)
    sample = fit.process.checked_sample
    assert (fit.process.model.members, sample.fold_edges[2]) == (2, len(sample))
    usual = MODEST.evaluate(log, GAMMA, policy=damping)
    assert (result.estimator, result.status) == ("model", "ok")
    assert holds(result, usual.value, widest=2 * damped_width(log["state"][::25]))


def test_saving_a_result_fits_no_advantages_and_they_are_the_same_afterwards(tmp_path):
    result = tdformer.evaluate(table_log(), GAMMA)
    result.save(tmp_path / "result")
    assert "_advantages" not in vars(result)
    assert np.array_equal(tdformer.load_result(tmp_path / "result").q([0, 1]), result.q([0, 1]))


def test_commands_take_the_file_in_place_of_a_log(run):
    visits().to_csv("log.csv", index=False)
    visits(30, 1, first=150).to_csv("more.csv", index=False)
    reading = ["--gamma", "1", "--state", "plan,visit", "--terminated", "terminated"]
    asking = ["--policy-columns", "calls=rule", "--by", "site", "--json"]
    made = run("fit", "log.csv", *reading, "--keep", "rule,site", "--save", "fit", "--json")
    assert json.loads(made.out) == {"saved": "fit", "episodes": 150, "transitions": 600}
    assert "contains the log's rows" in made.err
    kept = run("compare", "fit", *asking, "--report", "page.html")
    assert json.loads(kept.out) == json.loads(run("compare", "log.csv", *reading, *asking).out)
    assert run("update", "fit", "more.csv", "--save", "fit").status == 0
    assert (
        json.loads(run("evaluate", "fit", "--values", "values.csv", "--json").out)["episodes"]
        == 180
    )
    assert json.loads(run("improve", "fit", "--json").out)["better"]
    for words, message in (
        (["evaluate", "fit", "--gamma", "0.5"], "another gamma"),
        (["evaluate", "fit", "--quick"], "another quick"),
        (["evaluate", "fit", "--state", "plan"], "read its log already"),
        (["evaluate", "log.csv"], "--gamma"),
        (["update", "fit", "more.csv"], "would be lost"),
    ):
        refused = run(*words)
        assert (refused.status, message in refused.err) == (2, True)


def test_a_log_without_actions_is_fitted_for_its_own_policy():
    fitted = MODEST.fit(autoregression(10), GAMMA)
    assert fitted.evaluate().status == "ok"
    with pytest.raises(InputError, match="no actions"):
        fitted.evaluate(ALWAYS)
