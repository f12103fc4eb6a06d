"""The third stage alone, on made-up scores: by simulation, and against SciPy's tests."""

import math
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from tdformer.evaluation.infer.choice import conclude
from tdformer.evaluation.infer.facts import Facts
from tdformer.evaluation.infer.intervals import Estimate, stretches
from tdformer.evaluation.infer.ranking import differences
from tdformer.evaluation.infer.verdict import judge
from tdformer.evaluation.scores import MARKOV, Diagnostics, Score, Terms

FACTS = Facts(episodes=400, groups=400, bounds=(-100, 100), own_range=(-10, 10))


def terms(values, units=None):
    episodes = np.arange(len(values))
    return Terms(episodes if units is None else units, episodes, np.ones(len(values)), 1.0 * values)


def noise(seed, size=400):
    """Symmetric draws with a mean of 0, whose t-interval reaches about 0.1 each way."""
    half = np.random.default_rng(seed).normal(size=size // 2)
    return np.random.default_rng(seed).permutation(np.r_[half, -half])


def codes(verdict):
    return [caveat.code for caveat in verdict.caveats]


def test_with_nothing_else_the_interval_is_the_t_interval_of_the_units():
    values, units = noise(0), np.arange(400) // 4
    means = np.bincount(units, values) / 4
    for own, sample in (
        (terms(values), values),
        (terms(np.repeat(noise(1, 100), 4), units), noise(1, 100)),
    ):
        expected = stats.ttest_1samp(sample, 0).confidence_interval()
        assert judge(Score("a", own), FACTS).interval == pytest.approx(tuple(expected))
    assert means.mean() == pytest.approx(terms(values, units).mean)


def test_a_long_tail_stretches_its_own_side_and_improves_the_coverage():
    rng, ours, plain = np.random.default_rng(0), 0, 0
    stretched = []
    for values in rng.lognormal(0, 1.2, (600, 60)):
        low, high = judge(Score("a", terms(values)), FACTS).interval
        usual = stats.ttest_1samp(values, 0).confidence_interval()
        assert low == pytest.approx(usual.low)
        stretched.append((high - low) / (usual.high - usual.low))
        ours, plain = (
            ours + (low < np.exp(0.72) < high),
            plain + (usual.low < np.exp(0.72) < usual.high),
        )
    assert ours > max(plain + 15, 0.9 * 600)
    assert np.median(stretched) < 1.5


def test_a_difference_loses_the_noise_and_the_bias_that_both_share():
    shared, own = 10 * noise(0), noise(1)
    first = Score("a", terms(shared + own + 1), bias={"both": np.array([3.0, 0.3])})
    second = Score("a", terms(shared), bias={"both": np.array([3.0]), "own": np.array([0.4])})
    gap = Estimate.scored(first) - Estimate.scored(second)
    paired = stats.ttest_rel(shared + own, shared).confidence_interval().high
    assert (gap.value, gap.bound) == pytest.approx((1, 0.5))
    assert gap.sides(0.95) == pytest.approx([math.hypot(paired, 0.5)] * 2)


def test_independent_policies_get_tukeys_critical_value_and_equal_ones_cost_nothing():
    each = [Estimate.of(terms(noise(0), 400 * k + np.arange(400))) for k in range(6)]
    tukey = stats.studentized_range.ppf(0.95, 6, np.inf) / 2**0.5
    every, to_best = stretches(each, 0.95)
    assert every * 1.96 == pytest.approx(tukey, abs=0.03)
    assert to_best * 1.96 == pytest.approx([2.23] * 6, abs=0.04)  # Dunnett's, one-sided
    assert stretches(each[:2] * 3, 0.95)[0] == pytest.approx(1, abs=0.02)


def test_among_equal_policies_few_logs_have_a_clear_difference_or_rule_one_out():
    rng, clear, beaten = np.random.default_rng(0), 0, 0
    for _ in range(150):
        values = rng.normal(size=200) + rng.normal(size=(5, 200)) * np.arange(1, 6)[:, None]
        verdicts = {str(k): judge(Score("a", terms(x)), FACTS) for k, x in enumerate(values)}
        found = differences(dict(sorted(verdicts.items(), key=lambda x: -x[1].value)), 0.95)
        clear += any(x.clear for x in found.pairs)
        beaten += any(second == "0" for _, second in found.beats)
    assert 2 <= clear <= 12
    assert beaten <= 12


@pytest.mark.parametrize(
    ("spread", "bias", "chosen"), [(0.3, 0, "td"), (0.95, 0, "weights"), (0.3, 0.4, "weights")]
)
def test_an_estimator_that_assumes_more_must_agree_and_be_much_narrower(spread, bias, chosen):
    weights = Score("weights", terms(noise(0)), refutation="propensities_disagree")
    td = Score("td", terms(spread * noise(0) + bias), assumes=MARKOV)
    found = conclude([td, weights], FACTS)
    assert (found.score.estimator, codes(found.verdict)) == (chosen, [])
    assert found.refuted == ("td",) * bool(bias)


def test_shared_noise_does_not_hide_a_disagreement():
    shared = 10 * noise(0)
    weights = Score("weights", terms(shared + noise(1)), refutation="propensities_disagree")
    td = Score("td", terms(shared + 0.6), assumes=MARKOV)
    found = conclude([td, weights], FACTS, asked="td")
    assert found.answers["td"].interval[0] < 0 < 0.6 < found.answers["weights"].interval[1]
    assert found.verdict.estimate.bound == pytest.approx(0.6, abs=0.02)
    assert conclude([td, weights], FACTS, asked="weights").refuted == ("td",)


def test_what_the_log_does_not_cover_is_worth_anything_in_its_own_range():
    verdict = judge(Score("a", terms(noise(0) / 1e6 + 8), Diagnostics(uncovered=0.25)), FACTS)
    assert verdict.interval == pytest.approx((8 - 18 / 4, 8 + 10 / 4))
    assert codes(verdict) == ["poor_coverage"]


def test_an_interval_that_is_wider_than_the_logs_own_returns_is_warned_of():
    score = Score("a", terms(noise(0)), Diagnostics(uncovered=0), {"bias": np.array([15.0])})
    assert codes(judge(score, FACTS)) == ["wide_interval"]
    assert codes(judge(score, replace(FACTS, own_range=(-20, 20)))) == []


@pytest.mark.parametrize(("gap", "expected"), [(0.02, []), (0.1, ["returns_disagree"])])
def test_a_warning_about_state_values_alone_leaves_a_difference_clear(gap, expected):
    logged = judge(Score("td", terms(noise(0)), Diagnostics(returns_gap=gap)), FACTS)
    new = judge(Score("td", terms(noise(1) + 1)), FACTS)
    assert codes(logged) == expected
    assert differences({"new": new, "logged": logged}, 0.95)[0][0].clear


@pytest.mark.parametrize(
    ("value", "bias", "state_value", "code", "answer"),
    [
        (math.nan, 0.1, 0.5, "undetermined", None),
        (math.inf, 0.1, 0.5, "undetermined", None),
        (0.5, math.nan, 0.5, "undetermined", None),
        (1.5, 0.1, 0.5, "impossible_value", None),
        (-1.0, 0.1, 0.5, "impossible_value", None),
        (0.5, 0.1, 40.0, "diverged", None),
        (0.5, 0.1, math.nan, "diverged", None),
        (1.02, 0.1, 0.5, "clipped_value", 1.0),
    ],
)
def test_a_broken_estimate_is_never_an_ordinary_answer(value, bias, state_value, code, answer):
    diagnostics = Diagnostics(state_values=np.full(9, state_value))
    score = Score("a", terms(np.full(400, value)), diagnostics, {"bias": np.array([bias])})
    verdict = judge(score, replace(FACTS, bounds=(0, 1)))
    assert (codes(verdict), verdict.value) == ([code], answer)
