"""The public model, against a linear plant whose paths are known exactly."""

import json
import warnings

import numpy as np
import pandas as pd
import pytest
from gymnasium.utils.env_checker import check_env

import tdformer

NOISE = 0.02


def moved(level, delayed_valve, weather):
    return 100 + 0.8 * (level - 100) + 0.5 * delayed_valve + 0.2 * weather


def plant(rows, seed):
    """The valve acts two steps late, and the weather drives the level from outside."""
    rng = np.random.default_rng(seed)
    valve, weather = rng.normal(size=(2, rows))
    level = np.full(rows, 100.0)
    for t in range(2, rows - 1):
        level[t + 1] = moved(level[t], valve[t - 2], weather[t]) + NOISE * rng.normal()
    return pd.DataFrame({"level": level, "weather": weather, "valve": valve})


def loaded(table, **options):
    roles = {"state": ["level", "weather"], "action": "valve", "exogenous": ["weather"]}
    return tdformer.load(table, **roles, **(options or {"reward": False}))


def exact_levels(past, valves, weather):
    valves, weather = [*past.valve[-3:-1], *valves], [past.weather.iloc[-1], *weather]
    levels = [past.level.iloc[-1]]
    for t in range(len(weather) - 1):
        levels.append(moved(levels[-1], valves[t], weather[t]))
    return np.array(levels)


@pytest.fixture(scope="module")
def model():
    return tdformer.fit_model(loaded(plant(1500, seed=0)))


@pytest.fixture(scope="module")
def evaluator():
    return tdformer.fit(loaded(plant(1000, seed=0), cost="abs(level - 100)"), 0.9, quick=True)


def test_a_plan_gives_the_plants_own_path(model):
    past, plan, weather = plant(60, seed=1), np.sin(np.arange(15)), np.linspace(-1, 1, 15)
    paths = model.simulate(plan, 15, after=past, future={"weather": weather})

    levels = paths.observations[:, :, 0]
    assert levels.mean(axis=0) == pytest.approx(exact_levels(past, plan, weather), abs=0.03)
    assert levels[:, -1].std() == pytest.approx(NOISE / (1 - 0.8**2) ** 0.5, rel=0.25)
    assert np.allclose(paths.observations[:, 1:, 1], weather)
    assert np.array_equal(paths.actions, np.tile(plan[:, None], (200, 1, 1)))
    assert paths.rewards is None
    assert paths.alive.all()
    assert "dead_time=2, exogenous=['weather']" in repr(model)


def test_columns_of_another_log_go_by_name(model):
    past = plant(60, seed=1)
    swapped = past[["valve", "weather", "level"]]
    first, second = (model.simulate(np.ones(3), 3, after=x) for x in (past, swapped))
    assert np.array_equal(first.observations, second.observations)


def test_another_log_needs_no_cost(evaluator):
    past = plant(60, seed=1)
    first, second = (evaluator.model.simulate([1], 1, after=x) for x in (past, loaded(past)))
    assert np.array_equal(first.rewards, second.rewards)


def test_a_policy_with_memory_is_warmed_up_along_the_past(model):
    def integrating(observations, memory):
        total = (0 if memory is None else memory) + 100 - observations[:, :1]
        return 0.02 * total, total

    past = plant(60, seed=1)
    paths = model.simulate(integrating, 5, after=past, runs=3)
    seen = np.r_[past.level[:-1], paths.observations[0, :-1, 0]]
    assert paths.actions[0, :, 0] == pytest.approx(0.02 * np.cumsum(100 - seen)[-5:])


@pytest.mark.parametrize("is_own", [True, False])
def test_a_backtest_finds_the_plants_noise(model, is_own):
    test = model.backtest(None if is_own else plant(1500, seed=2), steps=8)

    least = NOISE * np.cumsum(0.64 ** np.arange(8)) ** 0.5
    assert test.errors[:, 0] == pytest.approx(least, rel=0.2)
    assert test.baselines["linear"][:, 0] == pytest.approx(least, rel=0.2)
    spread = (0.29 / 0.36) ** 0.5
    held = spread * (2 - 2 * 0.8 ** np.arange(1, 9)) ** 0.5
    assert test.baselines["last value"][:, 0] == pytest.approx(held, rel=0.2)
    assert test.coverage[:, 0].mean() == pytest.approx(0.9, abs=0.05)
    assert json.loads(json.dumps(test.to_dict()))["errors"] == test.errors.tolist()


def test_an_evaluators_model_pays_its_costs_and_is_stored(evaluator, tmp_path):
    def steady(observations):
        return 0.2 * (100 - observations[:, :1])

    paths = evaluator.model.simulate(steady, 6, runs=10)
    assert paths.rewards == pytest.approx(np.abs(paths.observations[:, :-1, 0] - 100), abs=1e-4)
    evaluator.save(tmp_path / "fit")
    again = tdformer.load_evaluator(tmp_path / "fit").model.simulate(steady, 6, runs=10)
    assert np.array_equal(again.observations, paths.observations)


def test_the_environment_is_the_plant(evaluator):
    env = evaluator.model.as_env()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # its advice is to bound and rescale the spaces
        check_env(env, skip_render_check=True)
    env.reset(seed=0)
    for _ in range(2):
        (level, weather), *_ = env.step([1.0])
    after, reward, terminated, _, info = env.step([0.0])
    assert after[0] == pytest.approx(moved(level, 1, weather), abs=5 * NOISE)
    assert reward == pytest.approx(-abs(level - 100), abs=1e-4)
    assert (terminated, info["left_range"]) == (False, False)
    assert any(env.step([30.0])[4]["left_range"] for _ in range(5))


def test_labels_and_terminations():
    """Going always leads from "a" to "b", and from there to the end, which pays 1."""
    rng, rows = np.random.default_rng(0), []
    for episode in range(150):
        place, is_over = "a", False
        while not is_over:
            action = rng.choice(["go", "stay"])
            is_over = place == "b" and action == "go"
            rows.append((episode, place, action, float(is_over), is_over))
            place = "b" if action == "go" else place
    table = pd.DataFrame(rows, columns=["episode", "state", "action", "reward", "terminated"])
    model = tdformer.fit_model(table, quick=True)

    paths = model.simulate(["go", "stay", "go", "go"], 4)
    assert paths.alive.mean(axis=0) == pytest.approx([1, 1, 1, 0, 0], abs=0.05)
    assert paths.rewards.mean(axis=0) == pytest.approx([0, 0, 1, 0], abs=0.05)
    assert paths.actions[0].tolist() == ["go", "stay", "go", "go"]
    assert model.backtest(steps=1).to_dict()["errors"] == [[None]]


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"steps": 0}, "steps"),
        ({"steps": 10**9}, "at most"),
        ({"steps": 10**5, "runs": 10**4}, "too much memory"),
        ({"steps": 6}, "an action for each"),
        ({"policy": "valve"}, "as a function"),
        ({"future": {"weather": [0, 0]}}, "after each of the 5 steps"),
        ({"future": {"weather": [np.nan] * 5}}, "finite number"),
        ({"future": {"level": np.zeros(5)}}, "exogenous columns are"),
        ({"after": plant(30, seed=0).drop(columns="level")}, "level"),
    ],
)
def test_bad_questions_are_refused(model, changed, message):
    with pytest.raises(tdformer.InputError, match=message):
        model.simulate(**{"policy": np.zeros(5), "steps": 5} | changed)


def test_a_backtest_needs_long_enough_runs(model):
    with pytest.raises(tdformer.InputError, match="goes on for 40 steps"):
        model.backtest(plant(30, seed=0), steps=40)


def test_the_commands_answer_as_the_library_does(evaluator, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    past = plant(60, seed=1)
    past.to_csv("past.csv", index=False)
    pd.DataFrame({"valve": [1.5, 0, -1]}).to_csv("plan.csv", index=False)
    pd.DataFrame({"weather": [0.5, 0, 1]}).to_csv("future.csv", index=False)
    evaluator.save("fit")

    inputs = ["--plan", "plan.csv", "--after", "past.csv", "--future", "future.csv"]
    assert run("simulate", "fit", *inputs, "--steps", "3", "--out", "paths.csv").status == 0
    paths = evaluator.model.simulate([1.5, 0, -1], 3, after=past, future={"weather": [0.5, 0, 1]})
    table = pd.read_csv("paths.csv")
    assert table.level.to_numpy() == pytest.approx(paths.observations[:, :-1, 0].ravel())
    assert table.cost.to_numpy() == pytest.approx(paths.rewards.ravel())
    assert table.valve.tolist() == [1.5, 0, -1] * 200
    assert run("simulate", "fit", *inputs, "--steps", "3", "--out", "past.csv").status == 2

    printed = run("backtest", "fit", "--on", "past.csv", "--steps", "2", "--json")
    expected = evaluator.model.backtest(past, steps=2).errors
    assert np.allclose(json.loads(printed.out)["errors"], expected)
