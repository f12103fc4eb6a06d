import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tdformer
from tests.helpers.checks import textbook_width
from tests.helpers.processes import SHARED_LOGS, needs_shared_logs, walk
from tests.helpers.surface import paths
from tests.test_released import lost_keys


@pytest.fixture(autouse=True)
def log_file(tmp_path):
    pd.DataFrame(walk()).to_csv(tmp_path / "log.csv", index=False)


def test_json_is_one_object_with_the_librarys_answer(run):
    done = run("evaluate", "log.csv", "--gamma", 0.9, "--horizon", 8, "--confidence", 0.8, "--json")
    answer = json.loads(done.out)
    assert done.status == 0
    assert answer == tdformer.evaluate(walk(), 0.9, horizon=8, confidence=0.8).to_dict()
    assert set(answer) >= {
        "status", "value", "interval", "logged_return", "episodes", "transitions", "warnings"
    }  # fmt: skip


def test_results_go_to_standard_output_and_warnings_to_standard_error(run):
    pd.DataFrame(walk(episodes=8)).to_csv("few.csv", index=False)
    done = run("evaluate", "few.csv", "--gamma", 1)
    assert done.status == 0
    assert f"{tdformer.evaluate(walk(episodes=8), 1).value:.4g}" in done.out
    assert "doubtful" in done.out
    assert "few_episodes" in done.err
    assert "few_episodes" not in done.out


def test_predict_gives_the_values_of_the_saved_result(run):
    run("evaluate", "log.csv", "--gamma", 0.9, "--save", "critic.safetensors")
    expected = tdformer.evaluate(walk(), 0.9).predict([5, 1]).tolist()
    Path("states.csv").write_text("state\n5\n1\n")
    lines = run("predict", "critic.safetensors", "states.csv").out.split()
    assert (lines[0], list(map(float, lines[1:]))) == ("value", expected)
    np.save("states.npy", [5, 1, 77])
    answer = json.loads(run("predict", "critic.safetensors", "states.npy", "--json").out)
    assert (answer["values"][:2], answer["warnings"][0]["code"]) == (expected, "unseen_states")


@pytest.mark.parametrize("content", ["5\n1\n", "a,b\n1,2\n"], ids=["no header", "two columns"])
def test_predict_refuses_states_that_it_would_misread(run, content):
    run("evaluate", "log.csv", "--gamma", 0.9, "--save", "critic.safetensors")
    Path("states.csv").write_text(content)
    done = run("predict", "critic.safetensors", "states.csv")
    assert (done.status, done.out) == (2, "")
    assert "'state'" in done.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("evaluate absent.csv --gamma 0.9", "no file absent.csv"),
        ("evaluate log.csv --gamma 1.5", "--gamma"),
        ("evaluate log.csv --gamma 0.9 --state state,speed", "'speed'"),
        ("evaluate log.csv --gamma 0.9 --save log.csv", "overwrite"),
        ("evaluate log.csv --gamma 0.9 --save nowhere/critic", "folder does not exist"),
        ("predict log.csv log.csv", "not a saved result"),
    ],
)
def test_bad_input_gets_one_line_and_status_two(run, arguments, message):
    before = Path("log.csv").read_bytes()
    done = run(*arguments.split())
    assert (done.status, done.out, done.err.count("\n")) == (2, "", 1)
    assert message in done.err
    assert Path("log.csv").read_bytes() == before


def test_a_failed_result_has_status_one_and_saves_nothing(run):
    done = run("evaluate", "log.csv", "--gamma", 1, "--ends", "truncated", "--json", "--save", "c")
    assert (done.status, json.loads(done.out)["value"], Path("c").exists()) == (1, None, False)


def test_column_names_cannot_control_the_terminal(run):
    pd.DataFrame(walk()).rename(columns={"state": "\x1b[2J[red]x"}).to_csv("odd.csv", index=False)
    done = run("evaluate", "odd.csv", "--gamma", 0.9)
    assert r"\x1b[2J[red]x" in done.err
    assert "\x1b" not in done.err + done.out


@pytest.mark.parametrize(
    "program",
    [["-m", "tdformer"], [Path(sys.executable).with_name("tdformer")]],
    ids=["-m", "script"],
)
def test_help_does_not_import_torch(program):
    command = [sys.executable, "-X", "importtime", *program, "evaluate", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "gamma" in done.stdout
    assert "typer" in done.stderr
    assert "torch" not in done.stderr


def test_the_demo_brackets_the_simulated_truth(run):
    answer = json.loads(run("demo", "--json").out)
    assert lost_keys("demo", paths(answer)) == set()
    assert answer["status"] == "ok"
    assert answer["interval"][0] < answer["truth"] < answer["interval"][1]
    assert answer["comparison"]["best"] == max(answer["truths"], key=answer["truths"].get)
    spread = np.ptp(list(answer["truths"].values()))
    for name, result in answer["comparison"]["results"].items():
        low, high = result["interval"]
        assert low < answer["truths"][name] < high < low + spread / 3


@needs_shared_logs
@pytest.mark.parametrize(
    ("file", "flags", "episodes", "logged", "spread"),
    [
        ("d3rlpy_v1_cartpole/cartpole_random_v1.1.0.h5", [], 4512, 19.45, 8.6),
        ("deepracer/22-iteration.csv", ["--state", "X,Y,yaw,progress"], 20, 51.44, 13.3),
    ],
)
@pytest.mark.usefixtures("modest_work")
def test_public_logs(run, file, flags, episodes, logged, spread):
    done = run("evaluate", SHARED_LOGS / file, "--gamma", 0.99, "--json", *flags)
    answer = json.loads(done.out)
    assert (done.status, answer["episodes"]) == (0, episodes)
    assert answer["logged_return"] == pytest.approx(logged, abs=0.005)
    assert answer["value"] == pytest.approx(logged, rel=0.02)
    low, high = answer["interval"]
    assert low < logged < high < low + 1.5 * textbook_width(spread, episodes)
