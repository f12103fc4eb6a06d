"""Differences stay within what the returns allow, and a disagreement quotes real intervals."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import tdformer
from tdformer.evaluation.infer.choice import conclude
from tdformer.evaluation.infer.ranking import differences
from tdformer.evaluation.infer.verdict import judge
from tdformer.evaluation.scores import MARKOV, Score
from tests.evaluation.test_inference import FACTS, noise, terms
from tests.helpers.checks import codes, holds

NEVER = {"never": lambda o: np.zeros(len(o), int)}


def test_a_difference_is_no_larger_than_the_bounds_allow():
    facts = replace(FACTS, bounds=(0, 1))
    vague = Score("a", terms(noise(0) / 10 + 0.7), bias={"fit": np.array([50.0])})
    plain = Score("a", terms(noise(1) / 10 + 0.5))
    verdicts = {"vague": judge(vague, facts), "plain": judge(plain, facts)}
    assert differences(verdicts, 0.95).pairs[0].interval == (-1, 1)


def with_a_loop(visits, step_cost=0.0):
    """Episodes end at once, with a reward of 3/4 on average.

    But 20 of them start in state 1, where the log shows action 0 `visits` times, always staying.
    """
    rows = [(2 * (k % 2), k // 80, 1.0 * (k % 8 < 6), True) for k in range(160)]
    rows += [(1, 0, 0.0, False)] * visits + [(1, 1, 0.75 + (-1) ** k / 4, True) for k in range(20)]
    rows += [(0, 1, -step_cost, False), (0, 1, 1.0, True)]
    table = pd.DataFrame(rows, columns=["state", "action", "reward", "terminated"])
    return table.assign(episode=table.terminated.cumsum() - table.terminated)


@pytest.mark.parametrize("step_cost", [0, 0.1], ids=["bounded returns", "unbounded returns"])
def test_a_loop_that_was_seen_once_counts_as_not_covered(step_cost):
    found = tdformer.compare(with_a_loop(1, step_cost), 1, NEVER, estimator="td")
    result = found.results["never"]
    assert result.value == pytest.approx(0.75, abs=0.01)
    assert result.coverage == pytest.approx(1 - 20 / 181)
    assert "poor_coverage" in codes(result)
    assert np.abs(found.difference("never").interval).max() < 0.5


def test_a_loop_that_is_well_known_earns_nothing_and_its_differences_stay_in_bounds():
    found = tdformer.compare(with_a_loop(50), 1, NEVER, by="state", estimator="td")
    assert found.results["never"].value == pytest.approx(0.75 * 161 / 181, abs=0.01)
    assert holds(found.segments["1"].results["never"], 0, widest=1)
    for part in (found, *found.segments.values()):
        assert np.abs(part.difference("never").interval).max() <= 1


def test_a_disagreement_quotes_the_other_estimators_own_interval():
    td = Score("td", terms(noise(0) + 4), assumes=MARKOV, is_reserve=True)
    model = Score("model", terms(noise(1) + 2), assumes=MARKOV)
    found = conclude([td, model], FACTS)
    low, high = found.answers["td"].interval
    assert high - low > 0.1
    assert f"says 4 ({low:.4g} to {high:.4g})" in found.verdict.caveats[0].message
    assert found.verdict.interval[1] == pytest.approx(4)
