"""Every question takes the same way through the code, whatever the log's size or the features."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import tdformer
from tdformer.evaluation.estimators.base import on_sample
from tdformer.evaluation.estimators.inquiry import Estimator, Scored
from tdformer.evaluation.estimators.logged import of_logging_policy
from tdformer.evaluation.estimators.scoring import valued
from tdformer.evaluation.estimators.td import TD
from tdformer.evaluation.fit.fit import Fit
from tdformer.evaluation.results.result import only_result
from tdformer.evaluation.scores import Score
from tdformer.evaluation.valuation import Later, Valuation
from tdformer.logs.streaming.opening import read_whole
from tdformer.policies.targets import as_target
from tdformer.settings.arguments import Settings
from tdformer.transitions.log import Request
from tdformer.values.critics.base import Features, Solved
from tdformer.values.lstd import Design
from tdformer.values.sums import DenseSolution, dense_sums
from tests.helpers.decisions import GAMMA, exact_q, lookup, steered_value, steering, table_log
from tests.helpers.processes import autoregression
from tests.helpers.tuned import LEAST_WORK, MODEST, in_pieces_of

WHOLE = MODEST
IN_PIECES = MODEST.but(sizes=in_pieces_of(1024), sample_rows=1500)


def toward_zero(x):
    return np.where(x[:, 0] > 0, -1, 1)


def written(log, folder):
    pd.DataFrame(log).to_parquet(folder / "log.parquet")
    return folder / "log.parquet"


@pytest.mark.parametrize("tuned", [WHOLE, IN_PIECES], ids=["whole", "in pieces"])
@pytest.mark.parametrize(
    ("log", "policy", "random"),
    [
        (table_log(), lookup([0, 1, 2, 0, 1]), lambda x, rng: rng.integers(3, size=len(x))),
        (steering(True, 90), toward_zero, lambda x, rng: rng.choice([-1, 1], len(x))),
    ],
    ids=["table", "kernel"],
)
@pytest.mark.usefixtures("least_work")
def test_compare_gives_what_evaluate_gives(tuned, log, policy, random, tmp_path):
    """Policies share the model's float32 products, whose rounding depends on their company."""
    path = written(log | {"half": np.arange(len(log["state"])) // 1200}, tmp_path)
    source = tdformer.load(path, keep=["half", "action"]) if tuned is WHOLE else path
    tuned = tuned.but(**LEAST_WORK)
    policies = {"rule": policy, "random": random, "again": "action"}
    compared = tuned.compare(source, GAMMA, policies, by="half").results
    for name, each in (policies | {"logged": None}).items():
        alone = tuned.evaluate(source, GAMMA, policy=each)
        assert compared[name].value == pytest.approx(alone.value, rel=1e-5)
        assert compared[name].interval == pytest.approx(alone.interval, rel=1e-5)
        assert compared[name].warnings == alone.warnings
        assert compared[name].predict([0, 1]) == pytest.approx(alone.predict([0, 1]), rel=1e-5)


def test_another_policy_on_a_table_is_the_same_from_pieces(tmp_path):
    choices, path = [0, 1, 2, 0, 1], written(table_log(episodes=150), tmp_path)
    whole, pieces = (x.evaluate(path, GAMMA, policy=lookup(choices)) for x in (WHOLE, IN_PIECES))
    assert pieces.value == pytest.approx(whole.value, rel=1e-9)
    assert pieces.interval == pytest.approx(whole.interval, rel=1e-5)  # its bound is from a sample
    assert pieces.q(range(5)) == pytest.approx(whole.q(range(5)), rel=1e-9)
    assert pieces.q(range(5)) == pytest.approx(exact_q(np.eye(3)[choices]), abs=0.1)


def test_another_policy_from_pieces_has_its_simulated_value(tmp_path):
    log = steering(True, episodes=200)
    result = IN_PIECES.evaluate(written(log, tmp_path), GAMMA, policy=toward_zero)
    low, high = result.interval
    assert (result.status, result.transitions) == ("ok", 5000)
    assert low < steered_value(toward_zero, log["state"][::25]) < high < low + 1.5


@pytest.mark.usefixtures("modest_work")
def test_states_that_never_vary_leave_the_actions_to_tell():
    actions = np.random.default_rng(0).normal(size=600)
    log = {"state": np.full(600, 0.5), "action": actions, "reward": actions}
    log["terminated"] = np.ones(600, bool)
    result = tdformer.evaluate(log, GAMMA, policy=lambda x: np.full(len(x), 0.5))
    assert result.value == pytest.approx(0.5, abs=0.02)


class Columns(Design):
    size = 3

    def encode(self, states):
        return states

    def of_states(self, states, policy=None):
        return torch.nn.functional.pad(states, (0, 1), value=1)


@dataclass(frozen=True, eq=False)
class Linear(Features):
    """All that a new kind of features takes."""

    weights: torch.Tensor
    name, kernel, actions = "linear", None, None

    def __call__(self, states):
        return Columns().read(states, self.weights)

    @classmethod
    def suits(cls, ground, on_policy):
        return on_policy

    @classmethod
    def solve(cls, ground, passes, targets, earlier):
        sums = passes.run("Summing", partial(dense_sums, Columns(), targets, ground.settings))
        found = DenseSolution(Columns(), None, ground.log.can_hold_out, sums, 0 * sums.gram[0], 0)
        critic = cls(found.weights[:, 0])
        return [Solved(ground, passes, targets[0], found, sums.functionals[0], critic)]

    def stored(self):
        return {}, {"weights": self.weights}

    @classmethod
    def restored(cls, description, tensors):
        return cls(tensors["weights"])


@pytest.mark.parametrize("tuned", [WHOLE, IN_PIECES], ids=["whole", "in pieces"])
def test_a_new_kind_of_features_gets_the_passes_and_the_interval(tuned):
    arrays = autoregression(200, 15)
    pieces = read_whole(arrays, 1, sizes=tuned.tuning.sizes)
    fit = Fit.of(pieces, Settings(gamma=GAMMA, tuning=tuned.tuning), Request())
    logged = of_logging_policy(fit, kinds=[Linear])
    result = only_result(
        Valuation([logged.score], {"td": Later.known(logged.statistics.features)}), fit, pieces
    )

    now, after = (np.c_[arrays[x], np.ones(3000)] for x in ("observations", "next_observations"))
    weights = np.linalg.solve(now.T @ (now - GAMMA * after), now.T @ arrays["rewards"])
    assert result.predict(now[:, :2]) == pytest.approx(now @ weights)
    assert result.status == "ok"
    assert result.interval[0] < 1 / (1 - GAMMA) < result.interval[1] < result.interval[0] + 3


class Matching(Estimator):
    """All that a new estimator takes: here the mean reward where the log did as the policy does."""

    names = ("matching",)

    def score(self, inquiry, target):
        sample, solved = inquiry.fit.log.sample, inquiry.solutions[target].solved
        agrees = target.remembered(sample).mean.gather(1, sample.actions[:, None])[:, 0]
        rewards, counts = (on_sample(solved, x) for x in (agrees * sample.rewards, agrees))
        return [Scored(Score("matching", replace(rewards, counts=counts.sums)))]


def test_a_new_estimator_gets_the_interval_and_takes_part_in_the_choice():
    rng = np.random.default_rng(0)
    state, action = rng.integers(2, size=(2, 4000))
    reward = rng.uniform(action, action + 1)
    log = tdformer.load({"state": state, "action": action, "reward": reward}, one_step=True)
    fit = Fit.of(pieces := read_whole(log, 1), Settings(gamma=1), Request(with_actions=True))
    target = as_target(lookup([1, 1]), fit.log, fit.settings, is_table=True)
    result = only_result(valued(fit, [target], [TD, Matching()])[0], fit, pieces)
    expected = stats.ttest_1samp(reward[action == 1], 0).confidence_interval()
    assert (result.estimator, list(result.estimates)) == ("matching", ["td", "matching"])
    assert result.interval == pytest.approx(tuple(expected), abs=1e-4)
