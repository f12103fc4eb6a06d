"""The public model, against a linear plant whose paths are known exactly."""

import json
import warnings

import numpy as np
import pandas as pd
import pytest
from gymnasium.utils.env_checker import check_env

import tdformer
from tests.report.test_page import HOSTILE, Page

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
    assert "counts" in repr(model)
    test = model.backtest(steps=1).to_dict()
    assert (test["errors"], test["coverage"]) == ([[0]], [[None]])
    assert test["baselines"]["last value"][0][0] == pytest.approx(1 / 3, abs=0.1)


def test_a_table_is_simulated_by_its_counts():
    """Among 60 ids, the action picks one of two permutations, and a step slips one time in five."""
    rng = np.random.default_rng(0)
    leads_to = np.stack([rng.permutation(60), rng.permutation(60)])
    actions, states = rng.integers(2, size=12_000), [0]
    for action in actions:
        states.append(leads_to[action, states[-1]] if rng.random() < 0.8 else states[-1])
    table = {"state": states[:-1], "next_state": states[1:], "action": actions}
    table["truncated"] = np.arange(12_000) % 50 == 49
    model = tdformer.fit_model(tdformer.load(table, reward=False))

    paths = model.simulate([0, 1] * 10, 20)
    now, after = paths.observations[:, :-1, 0].astype(int), paths.observations[:, 1:, 0]
    is_meant = after == leads_to[paths.actions, now]
    assert (is_meant | (after == now)).all()
    assert is_meant.mean() == pytest.approx(0.8, abs=0.03)
    env = model.as_env()
    state, _ = env.reset(seed=0)
    assert env.step(1)[0][0] in (state[0], leads_to[1, int(state[0])])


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

    assert run("simulate", "fit", *inputs, "--steps", "3", "--report", "paths.html").status == 0
    assert "200 runs start where the given log ends" in (tmp_path / "paths.html").read_text()
    assert run("simulate", "fit", *inputs, "--steps", "3").status == 2
    assert run("backtest", "fit", "--on", "past.csv", "--report", "past.csv").status == 2

    printed = run("backtest", "fit", "--on", "past.csv", "--steps", "2", "--json")
    expected = evaluator.model.backtest(past, steps=2).errors
    assert np.allclose(json.loads(printed.out)["errors"], expected)


def test_a_comparison_keeps_its_rollouts_beside_the_log(evaluator, tmp_path, monkeypatch):
    log = loaded(plant(1000, seed=0), cost="abs(level - 100)")
    found = evaluator.compare({"shut": lambda x: 0 * x[:, :1], "open": lambda x: 1 + 0 * x[:, :1]})
    imagined, logged, columns = found._paths["open"]
    assert [x.name for x in columns] == ["level", "weather", "valve"]
    assert imagined.cells[:, -1].mean(axis=0) == pytest.approx([102.5, 0, 1], abs=0.3)
    assert np.nanmean(logged.cells[:, -1], axis=0) == pytest.approx([100, 0, 0], abs=0.3)

    monkeypatch.delattr("tdformer.world.learned.fitting.Fitting.model")
    tdformer.write_report(found, log, tmp_path / "page.html")
    page = Page((tmp_path / "page.html").read_text())
    assert "What shut would do" in page.text
    assert f"level{evaluator.model.backtest().errors[-1, 0]:.3g}" in page.text


@pytest.mark.usefixtures("least_work")
def test_pages_of_paths_and_backtests_show_names_as_text(tmp_path):
    table = plant(400, seed=0).rename(columns={"level": HOSTILE})
    table.to_csv(source := tmp_path / "log.csv", index=False)
    log = tdformer.load(source, state=[HOSTILE, "weather"], action="valve", reward=False)
    model = tdformer.fit_model(log, quick=True)
    paths, test = model.simulate(np.ones(8), 8), model.backtest(steps=5)
    for answer, charts in ((paths, 3), (test, 1)):
        tdformer.write_report(answer, None, tmp_path / "page.html")
        page = Page((tmp_path / "page.html").read_text())
        assert [x[:15] for x in page.sources] == ["data:image/png;"] * charts
        with pytest.raises(tdformer.InputError):
            tdformer.write_report(answer, log, source)
    assert HOSTILE in page.text
