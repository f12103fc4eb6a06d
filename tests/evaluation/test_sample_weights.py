"""A log with sample weights describes the population that the weights stand for."""

import numpy as np
import pandas as pd
import pytest

import tdformer
from tests.helpers.checks import holds
from tests.helpers.tuned import BRIEF_TRAINING, MODEST, Tuned, in_pieces_of

STATES = [[0], [1], [2]]
QUICK = MODEST.but(**BRIEF_TRAINING)


def always(states):
    return np.ones(len(states), int)


def chain(episodes, seed=0, steps=4):
    """Three states. Action 1 tends to move up, where the rewards are. Some runs are cut off."""
    rng, rows = np.random.default_rng(seed), []
    for episode in range(episodes):
        state, site = rng.integers(3), episode % 2
        for step in range(steps):
            chance = 0.3 + 0.2 * state
            action = int(rng.random() < chance)
            after = np.clip(state + (1 if rng.random() < 0.3 + 0.5 * action else -1), 0, 2)
            reward, ends = float(rng.random() < 0.1 + 0.15 * after), rng.random() < 0.3
            propensity = chance if action else 1 - chance
            rows.append((episode, step, site, state, after, action, propensity, reward, ends))
            if ends:
                break
            state = after
    names = "episode step site state next_state action propensity reward terminated"
    return pd.DataFrame(rows, columns=names.split())


def with_counts(table):
    """Weights of 0 to 4, which depend on how the episode went."""
    earned = table.groupby("episode").reward.transform("sum")
    return table.assign(w=np.where(earned > 0, table.episode % 2, 2 + table.episode % 3))


def repeated(table):
    copies = [table[table.w > k].assign(episode=lambda x, k=k: 5 * x.episode + k) for k in range(4)]
    return pd.concat(copies).sort_values(["episode", "step"]).drop(columns="w")


def loaded(table, **options):
    weight = {"weight": "w"} if "w" in table else {}
    return tdformer.load(table, state="state", keep="site", **weight, **options)


def drifting(episodes, seed=0):
    """A number that action 1 raises. It sets the chance of a reward at each of three steps."""
    rng, parts = np.random.default_rng(seed), []
    state = rng.normal(size=episodes)
    for step in range(3):
        action = rng.integers(2, size=episodes)
        reward = 1.0 * (rng.random(episodes) < 0.3 / (1 + np.exp(-2 * state)))
        columns = {"episode": range(episodes), "step": step, "state": state, "action": action}
        parts.append(pd.DataFrame(columns).assign(reward=reward, terminated=step == 2))
        state = 0.7 * state + action - 0.5 + 0.3 * rng.normal(size=episodes)
    return pd.concat(parts).sort_values(["episode", "step"]).assign(site=0)


def cases_and_controls(table, every):
    """Keep each episode that earned something, and one in `every` of the others."""
    is_case = table.groupby("episode").reward.transform("sum") > 0
    return table.assign(w=np.where(is_case, 1, every))[is_case | (table.episode % every == 0)]


@pytest.mark.parametrize("horizon", [None, 3])
@pytest.mark.parametrize("estimator", ["td", "importance"])
def test_whole_weights_are_repeated_episodes(estimator, horizon):
    table = with_counts(chain(400, steps=30))
    options = {"policy": always, "estimator": estimator, "horizon": horizon}
    ours, theirs = (tdformer.evaluate(loaded(x), 0.9, **options) for x in (table, repeated(table)))
    assert ours.value == pytest.approx(theirs.value, abs=1e-9)
    assert ours.q(STATES) == pytest.approx(theirs.q(STATES), abs=1e-9)


def test_the_logging_policy_has_the_values_and_risk_of_repeated_episodes():
    table = with_counts(chain(400, steps=30))
    ours, theirs = (tdformer.evaluate(loaded(x), 0.9) for x in (table, repeated(table)))
    assert ours.value == pytest.approx(theirs.value, abs=1e-9)
    assert ours.predict(STATES) == pytest.approx(theirs.predict(STATES), abs=1e-9)
    assert ours.q(STATES) == pytest.approx(theirs.q(STATES), abs=1e-9)
    assert ours.risk(0.9).tail_mean == pytest.approx(theirs.risk(0.9).tail_mean, abs=1e-9)
    assert np.ptp(ours.interval) > 1.1 * np.ptp(theirs.interval)  # a copy is no news


@pytest.mark.parametrize("scale", [1e-6, 1e9])
def test_the_scale_of_the_weights_changes_nothing(scale):
    table = with_counts(chain(300))
    ours, theirs = (
        tdformer.compare(loaded(x), 0.9, {"always": always}, by="site")
        for x in (table, table.assign(w=scale * table.w))
    )
    for own, other in [(ours, theirs), (ours.segments["1"], theirs.segments["1"])]:
        for name, result in own.results.items():
            assert result.interval == pytest.approx(other.results[name].interval)
            assert result.risk().interval == pytest.approx(other.results[name].risk().interval)


def test_a_segment_that_weighs_little_keeps_its_own_precision():
    table = chain(600, steps=30)
    light = table.assign(w=np.where(table.site == 1, 1e-5, 1))
    options = {"policies": {"always": always}, "by": "site", "estimator": "importance"}
    ours = tdformer.compare(loaded(light), 0.9, **options).segments["1"].results["logged"]
    theirs = tdformer.evaluate(loaded(table[table.site == 1]), 0.9)
    assert ours.value == pytest.approx(theirs.value, abs=0.03)
    assert np.ptp(ours.interval) == pytest.approx(np.ptp(theirs.interval), rel=0.2)
    assert (ours.status, ours.risk(0.8).status) == ("ok", "ok")


def test_a_few_heavy_episodes_that_happen_to_agree_do_not_narrow_the_interval():
    rewards = np.random.default_rng(0).normal(size=2000) * (np.arange(2000) >= 15)
    weights = np.where(np.arange(2000) < 15, 50, 1)
    table = pd.DataFrame({"state": 0, "site": 0, "reward": rewards, "w": weights})
    error = np.linalg.norm(weights) / weights.sum()  # if all episodes scatter alike
    half_width = np.ptp(tdformer.evaluate(loaded(table, one_step=True), 1).interval) / 2
    assert half_width > 1.6 * error


def test_a_segment_without_weight_has_no_value():
    table = chain(200).assign(w=lambda x: 1 - x.site)
    found = tdformer.compare(loaded(table), 0.9, {"always": always}, by="site")
    assert {x.status for x in found.segments["1"].results.values()} == {"failed"}


def test_an_action_that_only_weightless_episodes_took_is_not_covered():
    table = chain(300, steps=1).assign(w=lambda x: 1 - x.action, terminated=True)
    result = tdformer.evaluate(loaded(table.drop(columns="propensity")), 1, policy=always)
    assert result.coverage < 0.1


def test_a_saved_result_takes_further_weighted_episodes(tmp_path):
    table = with_counts(chain(400, steps=30))
    table["w"] *= np.where(table.episode < 200, 1, 3)
    first, second = table[table.episode < 200], table[table.episode >= 200]
    tdformer.evaluate(loaded(first), 0.9).save(tmp_path / "result")
    earlier = tdformer.load_result(tmp_path / "result")
    updated, whole = earlier.update(second), tdformer.evaluate(loaded(table), 0.9)
    assert updated.value == pytest.approx(whole.value, abs=1e-9)
    assert updated.interval == pytest.approx(whole.interval, abs=0.01)
    assert updated.q(STATES) == pytest.approx(whole.q(STATES), abs=1e-9)
    assert updated.risk(0.9).tail_mean == pytest.approx(whole.risk(0.9).tail_mean, abs=1e-9)
    with pytest.raises(tdformer.InputError, match="Only the first log has"):
        earlier.update(loaded(second.drop(columns="w")))


def test_a_streamed_log_has_the_same_weighted_values(tmp_path):
    table = with_counts(chain(600, steps=30))
    table.to_csv(tmp_path / "log.csv", index=False)
    scanned = tdformer.scan(tmp_path / "log.csv", state="state", weight="w")
    ours = Tuned(sizes=in_pieces_of(300)).compare(scanned, 0.9, {"always": always}, estimator="td")
    theirs = tdformer.compare(loaded(table), 0.9, {"always": always}, estimator="td")
    for name, result in ours.results.items():
        assert result.value == pytest.approx(theirs.results[name].value, abs=1e-9)


def test_keeping_episodes_by_their_outcome_raises_no_doubt():
    """Unweighted, such a sample has rewards that depend on the step and on earlier states."""
    population = chain(12_000, steps=30)
    policies = {"always": always}
    truth = tdformer.compare(loaded(population), 0.9, policies).results
    sample = cases_and_controls(population, 6)
    for table in (sample, sample.drop(columns="propensity")):
        for name, result in tdformer.compare(loaded(table), 0.9, policies).results.items():
            value = truth[name].value
            assert (result.status, holds(result, value, widest=0.1 * value)) == ("ok", True)
            assert not any("the step" in note for note in result.assumptions)
            for estimate in result.estimates.values():
                assert holds(estimate, value, widest=0.2 * value)


def test_continuous_states_have_the_values_of_the_population():
    population, states = drifting(4000), [[-1.0], [0.0], [1.0]]
    truth, ours = (
        QUICK.evaluate(loaded(x), 1) for x in (population, cases_and_controls(population, 5))
    )
    assert holds(ours, truth.value, widest=0.2 * truth.value)
    assert ours.predict(states) == pytest.approx(truth.predict(states), abs=0.06)


@pytest.mark.parametrize("horizon", [None, 3])
def test_layers_over_a_large_log_rest_where_the_weighted_sums_do(horizon):
    log, states = loaded(cases_and_controls(drifting(6000), 5)), [[-1.0], [0.0], [1.0]]
    exact = Tuned(centres=60, rough_centres=30)
    by_layers = exact.but(sample_rows=1500).evaluate(log, 0.9, horizon=horizon)
    expected = exact.evaluate(log, 0.9, horizon=horizon).predict(states)
    assert by_layers.predict(states) == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("method", ["softmax-backup", "kernel", "cot"])
def test_the_layered_methods_read_the_weights(method, tmp_path):
    population = drifting(1500).query("step == 0").assign(terminated=True)
    log = loaded(cases_and_controls(population, 5))
    result = QUICK.evaluate(log, 1, method=method, depth=40)
    assert result.value == pytest.approx(population.reward.mean(), abs=0.04)
    result.save(tmp_path / "result")
    assert tdformer.load_result(tmp_path / "result").predict([[0.5]]) == result.predict([[0.5]])


def test_the_model_and_its_q_describe_the_population():
    rng, count = np.random.default_rng(0), 12_000
    action = rng.integers(2, size=count)
    columns = {"episode": range(count), "state": rng.normal(size=count), "action": action}
    reward = 1.0 * (rng.random(count) < 0.05 + 0.05 * action)
    population = pd.DataFrame(columns).assign(reward=reward, terminated=True, site=0)
    log = loaded(cases_and_controls(population, 10))
    result = QUICK.evaluate(log, 1, policy=always, estimator="model")
    assert (result.status, holds(result, 0.1, widest=0.04)) == ("ok", True)
    assert result.q([[0.0]])[0] == pytest.approx([0.05, 0.1], abs=0.025)


def test_improve_serves_the_weighted_population():
    """A fifth of the rows gain from action 1 and the rest lose, but those few weigh most."""
    rng, count = np.random.default_rng(0), 2000
    gains, action = rng.random(count) < 0.2, rng.integers(2, size=count)
    columns = {"state": rng.integers(3, size=count), "action": action, "w": 1 + 19 * gains}
    table = pd.DataFrame(columns).assign(reward=1.0 * (action == gains), site=0)
    found = tdformer.improve(loaded(table, one_step=True), 1)
    assert (found.policy(STATES).tolist(), found.better) == ([1, 1, 1], True)
    assert holds(found, 1 / 3, widest=1 / 6)
