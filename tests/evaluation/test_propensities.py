"""Logged propensities: reading them, and the weighted estimators against plain loops and sums."""

import json
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch

import tdformer
from benchmarks import families
from benchmarks.families import constant, table
from tdformer import InputError
from tests.helpers.checks import codes, holds, textbook_width
from tests.helpers.tuned import MODEST, Tuned, in_pieces_of

WEIGHTED = ("importance", "doubly-robust")
MOSTLY_ONE = partial(constant, [0.2, 0.8])


def drawn(family, seed=0):
    return family(np.random.default_rng(seed))


def ragged(episodes=300, seed=0):
    """Episodes end by chance, sooner after action 0."""
    rng, rows = np.random.default_rng(seed), []
    for episode in range(episodes):
        ended, step = False, 0
        while not ended:
            state = rng.integers(3)
            chance = 0.4 + state / 10
            action = int(rng.random() < chance)
            ended = rng.random() < 0.5 - 0.2 * action
            taken = action, chance if action else 1 - chance
            rows.append((episode, step, state, *taken, rng.normal(action + state), ended))
            step += 1
    names = ["episode", "step", "state", "action", "propensity", "reward", "terminated"]
    return pd.DataFrame(rows, columns=names)


@pytest.mark.parametrize("horizon", [None, 2])
def test_importance_weighting_is_the_plain_loop(horizon):
    log, expected = ragged(), 0
    weights = np.ones(300)
    for step, rows in log[log["step"] < (horizon or 99)].groupby("step"):
        weights[rows["episode"]] *= np.where(rows["action"], 0.8, 0.2) / rows["propensity"]
        expected += 0.9**step * weights[rows["episode"]] @ rows["reward"] / weights.sum()
    result = tdformer.evaluate(log, 0.9, policy=MOSTLY_ONE, estimator="importance", horizon=horizon)
    assert result.estimator == "importance"
    assert result.value == pytest.approx(expected, rel=1e-10)


def test_on_every_path_in_its_exact_proportion_both_give_the_exact_value():
    """The reward depends on the whole path, so the state is far from Markov."""
    paths = np.array(list(product((0, 1), repeat=3)))
    paid = np.random.default_rng(0).normal(size=(8, 3))[
        np.arange(8)[:, None] // [4, 2, 1], [0, 1, 2]
    ]
    copies = np.repeat(np.arange(8), 80 * np.where(paths, 1, 3).prod(axis=1))
    log = table(
        True,
        state=np.tile(np.arange(3), (len(copies), 1)),
        action=paths[copies],
        reward=paid[copies],
        pscore=np.where(paths[copies], 0.25, 0.75),
    )
    truth = np.where(paths, 0.8, 0.2).prod(axis=1) @ paid @ 0.9 ** np.arange(3)
    result = tdformer.evaluate(log, 0.9, policy=MOSTLY_ONE)
    assert result.estimates["importance"].value == pytest.approx(truth, abs=1e-9)
    # Each fold has a critic of its own, so this one is exact only on average.
    assert result.estimates["doubly-robust"].value == pytest.approx(truth, abs=0.005)
    assert abs(result.estimates["td"].value - truth) > 0.02
    squares = (0.8**2 / 0.25 + 0.2**2 / 0.75) ** np.arange(1, 4)
    size = len(copies) / np.average(squares, weights=0.9 ** np.arange(3))
    assert result.effective_sample_size == pytest.approx(size)


def test_the_critic_takes_the_states_share_out_of_the_variance():
    rng = np.random.default_rng(0)
    state, taken = rng.integers(5, size=(500, 1)), families.coin(rng, np.full((500, 1), 0.1))
    log = table(True, state=state, reward=rng.normal(3 * state + taken["action"], 0.1), **taken)
    found = tdformer.evaluate(log, 1, policy=MOSTLY_ONE).estimates
    plain, robust = (np.ptp(found[name].interval) for name in WEIGHTED)
    assert robust < plain / 2
    assert found["doubly-robust"].value == pytest.approx(3 * state.mean() + 0.8, abs=0.05)


def test_intervals_hold_as_often_as_they_should_and_are_no_wider_than_needed():
    truth = (0.8 + 1) * (1 - (0.9 * 0.66) ** 3) / (1 - 0.9 * 0.66)
    logs = (ragged(200, seed) for seed in range(40))
    results = [tdformer.evaluate(log, 0.9, policy=MOSTLY_ONE, horizon=3) for log in logs]
    for name in WEIGHTED:
        found = [result.estimates[name] for result in results]
        assert sum(holds(x, truth) for x in found) >= 36
        width = np.median([np.ptp(x.interval) for x in found])
        assert width < 1.6 * 3.92 * np.std([x.value for x in found])


@pytest.mark.parametrize("family", [families.hidden_state, families.hidden_type])
def test_weights_answer_where_they_refute_td(family):
    case = drawn(family, 1)
    result = tdformer.evaluate(case.log, case.gamma, policy=case.policy)
    assert (result.status, result.estimator in WEIGHTED) == ("ok", True)
    assert holds(result, case.truth, widest=0.6 * abs(case.truth))
    assert any("the state misses something" in note for note in result.assumptions)


def test_weights_that_are_too_rough_to_answer_still_warn_of_confounding():
    rng = np.random.default_rng(0)
    frail = rng.binomial(1, 0.5, (400, 1)).repeat(40, axis=1) ^ rng.binomial(1, 0.5, (400, 40))
    taken = families.coin(rng, np.where(frail, 0.8, 0.2))
    log = table(False, state=rng.integers(3, size=frail.shape), reward=-1.0 * frail, **taken)
    result = tdformer.evaluate(log, 0.9, policy=partial(constant, [0, 1]))
    assert result.estimates["td"].value < -7
    assert (result.estimator, codes(result)[0]) == ("td", "propensities_disagree")
    assert "confounding" in result.warnings[0].message
    assert holds(result, -5, widest=7)  # values can range over 10


def test_weights_over_a_long_horizon_leave_the_answer_alone_and_are_doubtful_by_themselves():
    case = drawn(families.long_horizon)
    auto, td, weighted = (
        tdformer.evaluate(case.log, case.gamma, policy=case.policy, estimator=name)
        for name in ("auto", "td", "importance")
    )
    assert (auto.interval, auto.status) == (td.interval, "ok")
    assert "poor_coverage" in codes(weighted)
    assert weighted.effective_sample_size < 5


@pytest.mark.parametrize("bounded", [False, True])
def test_a_policy_that_returns_a_distribution_is_weighted_by_its_density(bounded):
    rng = np.random.default_rng(0)
    hidden, state = rng.normal(size=(2, 1500, 1, 1))
    slip = rng.normal(size=(1500, 1, 2))
    action = 0.3 * hidden + slip
    density = (-(slip**2) / 2 - np.log(2 * np.pi) / 2).sum(axis=2)
    reward = action[..., 0] + 2 * hidden[..., 0]
    log = table(True, state=state, action=action, reward=reward, action_logp=density)

    def policy(states):
        centre = torch.tensor([0.7, 0.0]).expand(len(states), 2)
        kinds = torch.distributions
        return kinds.Uniform(centre - 1, centre + 1) if bounded else kinds.Normal(centre, 0.7)

    before = torch.get_rng_state()
    result = MODEST.evaluate(log, 1, policy=policy, estimator="doubly-robust")
    assert torch.equal(before, torch.get_rng_state())
    assert result.status == "ok"
    assert holds(result, 0.7, widest=3 * textbook_width(reward.std(), 1500))
    assert result.estimates["td"].value > 0.9


def test_pieces_and_segments_give_what_their_episodes_do(tmp_path):
    log = ragged(600).assign(site=lambda x: np.where(x["episode"] % 3, "north", "south"))
    log.to_parquet(tmp_path / "log.parquet")
    options = {"estimator": "importance", "by": "site", "horizon": 3}
    streamed = Tuned(sizes=in_pieces_of(256)).compare(
        tmp_path / "log.parquet", 0.9, {"new": MOSTLY_ONE}, **options
    )
    del options["by"]
    for found, rows in ((streamed, log), (streamed.segments["south"], log[log["site"] == "south"])):
        alone = tdformer.evaluate(rows, 0.9, policy=MOSTLY_ONE, **options)
        # A segment's weights are normalised over the whole log, which matters to second order.
        within = 1e-10 if found is streamed else 1e-3
        assert found.results["new"].value == pytest.approx(alone.value, rel=within)
        assert found.results["new"].interval == pytest.approx(alone.interval, rel=0.02)


@pytest.mark.parametrize("name", ["pscore", "Action Prob", "action_logp", "log_prob", "mu", "ln_p"])
def test_they_are_found_or_named_also_as_logarithms_and_stay_out_of_the_state(name):
    log = ragged(50).rename(columns={"state": "x"})
    expected = tdformer.evaluate(log, 0.9, policy=MOSTLY_ONE, estimator="importance").value
    log[name] = (np.log if "l" in name else np.array)(log.pop("propensity"))
    read = tdformer.load(log, propensity=name if name in ("mu", "ln_p") else None)
    assert read.state_names == ("x",)
    result = tdformer.evaluate(read, 0.9, policy=MOSTLY_ONE, estimator="importance")
    assert result.value == pytest.approx(expected)


@pytest.mark.parametrize("cell", [0, -0.5, 1.5, np.nan])
def test_a_bad_cell_is_refused_if_the_column_was_named_and_else_only_noted(cell):
    log = ragged(50)
    log.loc[7, "propensity"] = cell
    with pytest.raises(InputError, match=r"'propensity' is .* in row 7"):
        tdformer.load(log, propensity="propensity")
    result = tdformer.evaluate(tdformer.load(log, skip_incomplete=True), 0.9, policy=MOSTLY_ONE)
    assert (list(result.estimates), result.episodes) == (["td"], 50)
    assert any("'propensity' is not used" in note for note in result.assumptions)
    with pytest.raises(InputError, match="cannot use 'propensity'"):
        tdformer.evaluate(log, 0.9, policy=MOSTLY_ONE, estimator="importance")


@pytest.mark.parametrize("seed", range(24))
def test_any_small_log_gets_coherent_weighted_answers(seed):
    rng = np.random.default_rng(seed)
    shape = rng.choice([1, 3, 30]), rng.choice([2, 5, 1500 if seed < 3 else 9])
    taken = families.coin(rng, rng.uniform(0.01, 0.99, shape))
    taken["action"].flat[:2] = 0, 1
    reward = rng.normal(size=shape) * (seed % 5 > 0)
    log = table(bool(seed % 2), state=rng.integers(4, size=shape), reward=reward, **taken)
    gamma, horizon = [(0.9, None), (1, 4), (0, None), (0.5, 1)][seed % 4]
    policies = {"new": partial(constant, [0, 1] if seed % 3 else [0.5, 0.5])}
    tuned = Tuned(sizes=in_pieces_of(256)) if seed % 2 else Tuned()
    found = tuned.compare(log, gamma, policies, horizon=horizon)
    json.dumps(found.to_dict(), allow_nan=False)
    for value, interval in found.results["new"].estimates.values():
        assert value is None or interval[0] <= value <= interval[1]
    assert set(WEIGHTED) < set(found.results["new"].estimates)


@pytest.mark.parametrize("estimator", ["auto", *WEIGHTED])
def test_the_chance_of_treatment_in_place_of_the_logged_actions_is_noticed(estimator):
    log = ragged(1000).assign(propensity=0.85)
    result = tdformer.evaluate(log, 0.9, policy=MOSTLY_ONE, estimator=estimator)
    (warning,) = (x for x in result.warnings if x.code == "implausible_propensities")
    assert "'propensity'" in warning.message
    assert result.estimator == estimator.replace("auto", "td")


@pytest.mark.parametrize(
    ("log", "options", "message"),
    [
        (
            ragged(20).drop(columns="propensity").eval("action = action + 0.5"),
            {"policy": lambda x: 0.0 * x},
            "Name them with",
        ),
        (ragged(20), {"policy": MOSTLY_ONE, "start_states": [1]}, "Leave out start_states"),
        (ragged(20), {}, "for another policy"),
        (ragged(20).eval("action = action + 0.5"), {"policy": lambda x: 0.0 * x}, "a distribution"),
    ],
)
def test_what_weights_cannot_do_is_said(log, options, message):
    with pytest.raises(InputError, match=message):
        tdformer.evaluate(log, 0.9, estimator="importance", **options)


def test_the_command_line_and_the_saved_file_have_the_effective_size(run):
    ragged().rename(columns={"propensity": "mu"}).assign(one=1).to_csv("log.csv", index=False)
    command = ["evaluate", "log.csv", "--gamma", 0.9, "--propensity", "mu", "--horizon", 2]
    command += ["--policy-columns", "one", "--estimator", "doubly-robust"]
    assert "effective size" in run(*command, "--save", "out").out
    printed = json.loads(run(*command, "--json").out)
    assert printed == tdformer.load_result("out").to_dict()
    assert 50 < printed["effective_sample_size"] < 200
