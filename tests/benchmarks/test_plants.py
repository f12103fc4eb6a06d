"""The plants' benchmark, against plain loops and exact answers."""

import runpy
from types import SimpleNamespace

import numpy as np
import pytest

import tdformer
from benchmarks import cache
from benchmarks.plants import arx, cases, problems, scoring, simulation
from benchmarks.plants.generator import GeneratedPlant
from benchmarks.plants.simulation import GAMMA, run_log, true_values

needs_plants = pytest.mark.skipif(not cases.PLANTS_FILE.exists(), reason="needs the shared folder")


class DelayedLag:
    """x' = 0.8 x + (the action of `delay` steps ago) + noise, and the reward is x."""

    seconds, is_cost = 1, False
    low, high, dither = np.array([-9.0]), np.array([9.0]), np.array([0.5])

    def __init__(self, delay):
        self.delay = delay
        self.names, self.exogenous = ["x"], []
        self.incumbent = np.zeros_like
        self.candidates = {"on": np.ones_like}

    def reset(self, rng):
        return {"x": np.zeros((1, 1)), "pipe": np.zeros((1, self.delay))}

    def observe(self, state):
        return state["x"]

    def step(self, state, actions, rng):
        pipe = np.hstack([actions, state["pipe"]])
        noise = 0.05 * rng.normal(size=actions.shape)
        return {"x": 0.8 * state["x"] + pipe[:, -1:] + noise, "pipe": pipe[:, :-1]}

    def reward(self, observations, actions):
        return observations[:, 0]

    def exact_gain(self):
        return GAMMA ** (self.delay + 1) / (1 - GAMMA) / (1 - 0.8 * GAMMA)


def test_the_true_gain_is_the_exact_one():
    plant = DelayedLag(delay=3)
    states, _ = run_log(plant, seed=0, rows=500)
    truth = true_values(plant, states, seed=0)
    assert np.diff(truth["values"])[0] == pytest.approx(plant.exact_gain(), rel=0.01)
    assert 0 < truth["noise"] < 0.01


def test_arx_finds_the_dead_time_and_the_exact_gain():
    plant = DelayedLag(delay=6)
    states, actions = run_log(plant, seed=0, rows=2000)
    assert arx.fit(arx.Signals.of(plant, states["x"], actions)).orders[1] >= 7
    values = arx.arx_values(plant, states["x"], actions)
    assert values[1] - values[0] == pytest.approx(plant.exact_gain(), rel=0.03)


@pytest.mark.parametrize("seed", range(12))
def test_actions_reach_the_output_after_the_dead_time_and_never_an_exogenous_column(seed):
    plant = GeneratedPlant(seed)
    paths = []
    for action in plant.low, plant.high:
        rng = np.random.default_rng(0)
        state, path = plant.reset(rng), []
        for _ in range(20):
            path.append(plant.observe(state)[0])
            state = plant.step(state, action[None], rng)
        paths.append(np.array(path))
    differs = paths[0] != paths[1]
    assert differs[:, plant.columns["pv"]].any(axis=1).argmax() == plant.dead_times.min() + 1
    assert [x for x, moved in zip(plant.names, differs.any(axis=0), strict=True) if not moved] == (
        plant.exogenous
    )


@pytest.mark.parametrize("seed", [0, 1])
def test_a_table_loads_with_only_its_state_named(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "FOLDER", tmp_path)
    monkeypatch.setattr(problems, "run_log", lambda *x: simulation.run_log(*x, rows=100))
    problem = problems.generated(seed)
    log = tdformer.load(problem.table, state=problem.state)
    np.testing.assert_allclose(log.actions, problem.actions[: len(log.actions)], rtol=1e-5)


@needs_plants
@pytest.mark.parametrize("name", cases.CASES)
def test_a_shared_plant_gives_its_own_log(name):
    plant = cases.shared_plant(name)
    make_log = runpy.run_path(str(cases.PLANTS_FILE))["make_log"]
    table, _ = make_log(plant.plant, plant.incumbent, rows=200, dither=plant.dither[0], seed=3)
    states, actions = run_log(plant, seed=3, rows=200)
    np.testing.assert_allclose(actions[:, 0], table["action"])
    np.testing.assert_allclose(plant.reward(plant.observe(states), actions), table["reward"])


def test_scores_count_misses_signs_and_failures():
    truth = np.array([0.0, 10, -10, 1, 8])
    values = np.array([0.0, 9, 4, 1, np.nan])
    answers = {
        "values": values,
        "intervals": values[:, None] + [-2, 2],
        "ok": np.array([True, True, True, False, False]),
        "gain intervals": values[1:, None] + [-0.5, 0.5],
        "clear": np.array([True, True, False, False]),
    }
    score = scoring.score(answers, truth)
    assert score["error"] == pytest.approx((1 + 14 + 0 + 8) / 4 / 20)
    assert score["wrong values"].tolist() == [False, False, True, False, False]
    assert score["wrong gains"].tolist() == [True, True, False, False]
    assert score["large gains found"].tolist() == [True, False, False]
    assert score["wrong signs"].tolist() == [False, True, False, False]


def test_costs_are_scored_as_rewards():
    action = np.arange(400) % 2
    cost = 5 - 2 * action + np.random.default_rng(0).normal(0, 0.1, 400)
    table = {"episode": np.arange(400), "action": action, "cost": cost}
    table |= {"state": np.zeros(400), "terminated": np.ones(400, bool)}
    controllers = {"on": lambda x: np.ones(len(x), int)}
    comparison = tdformer.compare(tdformer.load(table), 1.0, controllers, quick=True)
    problem = SimpleNamespace(
        plant=SimpleNamespace(is_cost=True), policies=["logged", "on"], controllers=controllers
    )
    answers = scoring.answers_of(problem, comparison)
    np.testing.assert_allclose(answers["values"], [-4, -3], atol=0.05)
    low, high = answers["gain intervals"][0]
    assert 0.5 < low < 1 < high < 1.5
