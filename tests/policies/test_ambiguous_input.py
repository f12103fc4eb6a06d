"""Policies and options that could be misread in silence get the right number, or one message."""

import random
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from torch import distributions as D

import tdformer
from tdformer import InputError
from tdformer.policies.calling import UserPolicy
from tests.helpers.checks import holds, textbook_width
from tests.helpers.decisions import steering, table_log
from tests.helpers.tuned import LEAST, MODEST
from tests.helpers.walks import STREAMED, walks
from tests.logs.test_library_objects import guesses


class TowardsGoal:
    """It has the interface of a Stable-Baselines3 model with dict observations."""

    observation_space = gym.spaces.Dict({k: gym.spaces.Box(-9, 9, (1,)) for k in ("pos", "goal")})

    def predict(self, observation, deterministic=False):
        return 1 * (observation["goal"] > observation["pos"])[:, 0], None


def goals(pos, goal):
    rng = np.random.default_rng(0)
    here, there, action = rng.integers(3, size=600), *rng.integers(2, size=(2, 600))
    reward = action == (3 * there - 0.5 > here)
    columns = {pos: here, goal: 6 * there - 1, "action": action, "reward": reward}
    return tdformer.load(columns, state=[pos, goal], one_step=True)


@pytest.mark.parametrize("names", [("pos_0", "goal_0"), ("obs.pos", "obs.goal"), ("Pos", "Goal")])
def test_a_dict_policy_gets_each_column_under_the_key_that_it_is_named_for(names):
    assert tdformer.evaluate(goals(*names), 1, policy=TowardsGoal()).value == pytest.approx(1)


def test_columns_that_name_no_key_are_not_dealt_out_by_place():
    with pytest.raises(InputError, match=r"keys 'goal', 'pos'.*'goal_0'"):
        tdformer.evaluate(goals("x", "target"), 1, policy=TowardsGoal())


class Masked(TowardsGoal):
    def predict(self, observation, deterministic=False, action_masks=None):
        raise AssertionError("it must not run without masks")


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (lambda: torch.nn.Sequential(torch.nn.GRU(1, 2)), "without its memory"),
        (lambda: SimpleNamespace(policy=torch.nn.LSTM(1, 2), predict=print), "without its memory"),
        (Masked, r"action_masks=masks\(o\)"),
    ],
)
def test_a_model_that_needs_more_than_observations_is_refused(policy, message):
    with pytest.raises(InputError, match=message):
        tdformer.evaluate(guesses(None), 0.9, policy=policy())


def actor(distribution, mode):
    """A TorchRL actor that steers against the state."""
    with warnings.catch_warnings(action="ignore"):
        from tensordict.nn import InteractionType, TensorDictModule
        from torchrl import modules

    def parameters(state):
        return -state, torch.full_like(state, 0.5)

    return modules.ProbabilisticActor(
        TensorDictModule(parameters, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        distribution_class=getattr(modules, distribution),
        default_interaction_type=InteractionType[mode],
    )


@pytest.mark.parametrize(
    "policy",
    [
        lambda o: torch.randint(3, (len(o),)),
        lambda o: np.random.randint(3, size=len(o)),  # noqa: NPY002
        lambda o: [random.randrange(3) for _ in o],
    ],
    ids=["torch", "numpy", "python"],
)
@pytest.mark.usefixtures("least_work")
def test_a_policy_that_draws_from_a_global_generator_repeats_on_any_thread(policy):
    log, before = tdformer.load(table_log()), torch.get_rng_state()
    with ThreadPoolExecutor(4) as threads:
        found = threads.map(lambda _: tdformer.evaluate(log, 0.9, policy=policy), range(4))
    (interval,) = {result.interval for result in found}
    exact = tdformer.evaluate(log, 0.9, policy=lambda o: np.full((len(o), 3), 1 / 3))
    assert interval[0] < exact.value < interval[1] < interval[0] + 2 * np.ptp(exact.interval)
    assert torch.equal(before, torch.get_rng_state())


def test_a_torchrl_actor_that_samples_repeats_and_has_its_density():
    states, rng = np.linspace(-1, 1, 9)[:, None], np.random.default_rng
    policy, actions = UserPolicy(actor("TanhNormal", "RANDOM")), 0.9 * states[::-1] ** 3
    assert (policy(states, rng(0)) == policy(states, rng(0))).all()
    assert (policy(states, rng(0)) != policy(states, rng(1))).all()
    expected = stats.norm.logpdf(np.arctanh(actions), -states, 0.5) - np.log1p(-(actions**2))
    assert policy.log_density(states, actions, rng(0)) == pytest.approx(expected[:, 0], abs=1e-4)
    modal = UserPolicy(actor("TanhNormal", "DETERMINISTIC"))
    assert modal(states, rng(0)) == pytest.approx(np.tanh(-states), abs=1e-5)


def squashed(loc, scale):
    return D.TransformedDistribution(D.Normal(loc, scale), D.TanhTransform(cache_size=1))


def scaled_beta(states):
    base = D.Beta(torch.ones_like(states), 1.0)
    return D.TransformedDistribution(base, D.AffineTransform(-1.0, 2.0))


@pytest.mark.parametrize("kind", ["tanh", "beta", "TanhNormal", "TruncatedNormal"])
def test_a_bounded_density_is_finite_at_its_bounds_and_zero_beyond(kind):
    own = {"tanh": lambda x: squashed(x, 3.0), "beta": scaled_beta}.get(kind)
    policy = UserPolicy((lambda o: own(torch.tensor(o).float())) if own else actor(kind, "RANDOM"))
    actions = np.array([[-1.0], [1.0], [1 + 1e-7], [0.5], [-1.1], [3.0]])
    found = policy.log_density(0 * actions, actions, np.random.default_rng(0))
    assert np.isfinite(found[:4]).all()
    assert (found[4:] == -np.inf).all()
    if kind == "beta":
        assert found[:4] == pytest.approx(np.log(0.5), abs=1e-5)


def test_weights_are_sound_where_tanh_rounds_logged_actions_onto_the_bound():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        logger, state = squashed(torch.zeros(3000, 1), 2.0), torch.randn(3000, 1)
        exact = logger.sample()
    action = exact.round(decimals=4)
    assert (action.abs() == 1).float().mean() > 0.005
    columns = {"state": state, "action": action, "reward": action, "logp": logger.log_prob(exact)}
    result = MODEST.evaluate(
        tdformer.load(columns, one_step=True),
        1,
        policy=lambda o: squashed(torch.ones(len(o), 1), 1.5),
        estimator="importance",
    )
    truth = stats.norm(1, 1.5).expect(np.tanh)
    assert holds(result, truth, widest=1.5 * textbook_width(float(action.std()), 3000))
    assert result.warnings == []


def test_a_density_is_made_float64_only_once_it_is_on_the_cpu():
    class WithoutDoubles(torch.Tensor):
        def double(self):
            raise TypeError("as on mps")

        def cpu(self):
            return self.as_subclass(torch.Tensor)

    class Elsewhere(D.Normal):
        def log_prob(self, value):
            return super().log_prob(value).as_subclass(WithoutDoubles)

    policy, zeros = UserPolicy(lambda o: Elsewhere(torch.zeros(2, 1), 1.0)), np.zeros((2, 1))
    found = policy.log_density(zeros, zeros, np.random.default_rng(0))
    assert found == pytest.approx(stats.norm.logpdf(0))


@pytest.mark.parametrize("unit", ["s", "ms", "ns"])
@pytest.mark.usefixtures("least_work")
def test_a_span_of_time_is_read_in_seconds_however_it_is_stored(unit, tmp_path):
    table = walks().assign(wait=2)
    expected = (table.reward * 0.9 ** (2 * table.step)).sum() / 60
    table["wait"] = pd.to_timedelta(table.wait, unit="s").dt.as_unit(unit)
    table.to_parquet(tmp_path / "log.parquet")
    arrays = {name: cells.to_numpy() for name, cells in table.items()}
    for source in (table, arrays, tmp_path / "log.parquet"):
        result = STREAMED.evaluate(tdformer.scan(source, duration="wait"), 0.9)
        assert result.logged_return == pytest.approx(expected)
        assert any("'wait' is read in seconds" in note for note in result.assumptions)


def test_dates_are_no_durations():
    with pytest.raises(InputError, match="'wait' holds dates"):
        tdformer.load(walks().assign(wait=pd.Timestamp("2024-01-01")), duration="wait")


@pytest.mark.parametrize("first", [True, False])
def test_an_update_must_have_durations_just_if_the_first_log_had(first):
    table = pd.DataFrame(table_log()).assign(wait=2.0)
    logs = [tdformer.load(table, duration="wait" if x else None) for x in (first, not first)]
    with pytest.raises(InputError, match=r"Only th.* log was read with duration="):
        tdformer.evaluate(logs[0], 0.9).update(logs[1])


def test_autocast_changes_no_answer():
    log, states = steering(True, 20), np.linspace(-1, 1, 5)[:, None]
    tuned = LEAST.but(training=(20, 20), short_training=20)

    def answers():
        own = tuned.evaluate(log, 0.5)
        other = tuned.evaluate(log, 0.5, policy=lambda x: 1 - 2 * (x[:, 0] > 0))
        found = own.predict(states), own.q(states), other.q(states), own.update(log).value
        return np.hstack([*own.interval, *other.interval, *map(np.ravel, found)])

    with torch.autocast("cpu"):
        under = answers()
    assert under == pytest.approx(answers())


def test_a_policy_in_bfloat16_has_the_value_of_its_probabilities():
    linear = torch.nn.Linear(1, 3)
    linear.load_state_dict({"weight": torch.zeros(3, 1), "bias": torch.zeros(3)})
    module, log = torch.nn.Sequential(linear, torch.nn.Softmax(1)), table_log()
    expected = tdformer.evaluate(log, 0.9, policy=module).value
    assert tdformer.evaluate(log, 0.9, policy=module.bfloat16()).value == pytest.approx(expected)


def test_carried_cells_may_be_empty_in_predictions_and_in_kept_columns():
    table = walks()[["episode", "obs_0", "obs_1", "action", "reward", "terminated"]]
    table["site"] = np.where(table.episode % 3, table.episode, np.nan)
    table.loc[5::7, "obs_1"] = np.nan
    log = tdformer.load(table, missing="carry", keep="site")
    result = MODEST.evaluate(log, 0.9, history=2)
    flagged = [[[0.2, 1.0, 0, 0], [0.3, 1.0, 0, 1]]]
    assert result.predict([[[0.2, 1.0], [0.3, np.nan]]]) == result.predict(flagged)
    single = MODEST.evaluate(log, 0.9)
    assert single.predict([[0.3, np.nan, 0, 0]]) == single.predict([[0.3, np.nan]])
    segments = MODEST.compare(log, 0.9, {}, by="site").segments
    assert segments["empty"].results["logged"].episodes == 20


def test_a_mask_may_be_written_as_yes_and_no():
    log = pd.DataFrame(guesses(None)).assign(first="yes", second="No")
    policy = tdformer.improve(log, 0.9, allowed=["first", "second"])
    assert policy.comparison.results["improved"].value == pytest.approx(0)
