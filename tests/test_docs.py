"""The docs' snippets compute what they say, and no argument or warning goes undocumented."""

import re
import runpy
import shlex
import shutil
from functools import cache
from importlib import import_module
from inspect import signature
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

from tdformer.control.tuning import trials
from tdformer.evaluation.infer import wording
from tdformer.logs.notes import WARNINGS
from tdformer.settings.tuning import QUICK, TUNING
from tests.helpers import surface

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(page):
    """Return the page's (language, code) pairs that tdformer runs, in order."""
    found = re.findall(r"```(python|sh)\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    return [(kind, code) for kind, code in found if kind == "python" or commands(code)]


def commands(code):
    return [shlex.split(line)[1:] for line in code.splitlines() if line.startswith("tdformer ")]


def steered(count, rule=None, seed=0):
    """The robot of the docs: "right" adds to x, a step costs x², and one in ten is the last."""
    rng, rows = np.random.default_rng(seed), []
    for run, length in enumerate(rng.geometric(0.1, count)):
        x = rng.normal()
        for t in range(length):
            action = rule(x) if rule else ["left", "right"][rng.integers(2)]
            rows.append((run, t, x, rng.normal(), -x * x, t == length - 1, action))
            x = 0.8 * x + (0.5 if action == "right" else -0.5) + 0.1 * rng.normal()
    return pd.DataFrame(rows, columns=["run", "t", "x", "y", "r", "terminated", "action"])


def towards_zero(x):
    return "left" if x > 0 else "right"


def trial(count):
    """The chance of a stroke is 0.3, or 0.1 on the drug for the five in nine who are over 60."""
    rng = np.random.default_rng(0)
    age = rng.integers(41, 86, count)
    arm = rng.choice(["Drug", "Placebo"], count)
    has_stroke = rng.random(count) < np.where((arm == "Drug") & (age > 60), 0.1, 0.3)
    table = pd.DataFrame({"Age": age, "Sex": rng.choice(["F", "M"], count), "Arm": arm})
    table["Stroke"] = np.where(rng.random(count) < 0.05, "", np.where(has_stroke, "Yes", "No"))
    return table


@cache
def simulated(rule):
    return steered(3000, rule, seed=1)


def holds_truth(result, rule=None):
    runs = simulated(rule).query(f"t < {result.horizon or np.inf}")
    truth = (runs.r * result.gamma**runs.t).sum() / 3000
    return result.interval[0] < truth < result.interval[1] < result.interval[0] - 1.5 * truth


def holds_risk_difference(found):
    low, high = found.difference("drug", "placebo").interval
    return -0.25 < low < -0.2 * 5 / 9 < high < 0


# What each page's Python snippets, in order, must have computed.
CHECKS = {
    "README": [lambda x: x.ranking.best == "mild" and x.ranking.results["mild"].per_step < 1.5],
    "agent": [lambda x: x.action == 0],
    "checkpoints": [
        lambda x: holds_truth(x.result, towards_zero),
        lambda x: holds_truth(x.result) and x.states.grad[0, 0] < -1,
    ],
    "choosing": [lambda x: (next(iter(x.found.results)), x.found.best) == ("steer", "save fuel")],
    "collecting": [lambda x: np.abs(x.errors).mean() < 0.25 * x.collected.truth["values"].mean()],
    "laboratory": [
        lambda x: x.ours.mean() < x.thompson.mean() < 7,
        lambda x: x.error < 0.01,
        lambda x: str(x.matches[0]) in x.code,
    ],
    "model": [lambda x: x.typical_x == pytest.approx(2.5 * (1 - 0.8**5), abs=0.25)],
    "models": [
        lambda x: x.error < 0.1 * x.chains.values.square().mean(),
        lambda x: (x.values - 10 * x.path[:5, 0].mean()).abs().max() < 5,
        lambda x: x.found.margin == pytest.approx(1 / (1 + 4 / np.exp(8)) - 0.95),
    ],
    "pretraining": [
        lambda x: holds_truth(x.result),
        lambda x: torch.equal(x.model.P, x.run.models[2].P) and x.run.diverged == [],
        lambda x: x.result.method == "own" and x.result.value < 0,
    ],
    "reasoning": [lambda x: x.history.accuracy[1] == 1, lambda x: x.margins[1] < 0 < x.margins[0]],
    "scale": [lambda x: holds_truth(x.result)],
    "trials": [lambda x: holds_risk_difference(x.found)],
    "tuning": [lambda x: x.found.better and 0.8 < x.found.parameters["kp"] < 3],
}
# What each page's commands must have printed.
PRINTED = {
    "checkpoints": r"best +rule",
    "choosing": r"status +ok.*clear.*best +rule",
    "improving": r"policy is better.*action\s+left\s+right",
    "model": r"'temp': model 0\.",
    "scale": r"episodes +40.*episodes +80",
    "trials": r"best +Drug",
}


@pytest.fixture(scope="module")
def example_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    runs = steered(80)
    runs.assign(rule=runs.x.map(towards_zero)).to_csv(folder / "runs.csv", index=False)
    runs.query("run < 40").to_csv(folder / "may.csv", index=False)
    runs.query("run >= 40").to_csv(folder / "june.csv", index=False)
    pd.DataFrame({"x": [0.5, -0.5], "y": 0.0}).to_csv(folder / "states.csv", index=False)
    trial(600).to_csv(folder / "trial.csv", index=False)

    plant = runpy.run_path(str(ROOT / "examples/plant.py"))
    plant["write_historian"](folder / "historian.csv", 2000)
    export = pd.read_csv(folder / "historian.csv", dtype=str).drop(columns="last_valve")
    export.loc[1000, "temp"] = "Bad Input"
    export.to_csv(folder / "export.csv", index=False)
    return folder


@pytest.fixture
def little_work(monkeypatch):
    """The snippets run as they are written, with small kernels, brief training and few rollouts."""
    constants = {
        "centres": 120,
        "rough_centres": 60,
        "action_centres": 100,
        "training": (300, 300),
        "short_training": 400,
        "least_draws": 2000,
        "rollouts": (200, 200),
        "logged_starts": 100,
        "trial_runs": 16,
        "last_discount": 0.2,
        "longest_warm_up": 4,
        "imagined_tokens": 1000,
    }
    for tuning in (TUNING, QUICK):
        for name, value in constants.items():
            assert name in vars(tuning)
            monkeypatch.setitem(vars(tuning), name, value)
    monkeypatch.setattr(trials, "_LAST_DISCOUNT", 0.4)
    monkeypatch.setattr(trials, "_BRIEF_WARM_UP", 4)
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # each worker of `collect` would import torch


@pytest.mark.usefixtures("little_work")
@pytest.mark.parametrize("page", [x for x in PAGES if snippets(x)], ids=lambda x: x.stem)
def test_snippets_compute_what_they_say(page, example_files, run):
    shutil.copytree(example_files, Path.cwd(), dirs_exist_ok=True)
    computed = []
    printed = ""
    for kind, code in snippets(page):
        if kind == "python":
            with torch.random.fork_rng():
                torch.manual_seed(0)
                exec(code, names := {})
            computed.append(SimpleNamespace(**names | {"code": code}))
        else:
            for command in commands(code):
                finished = run(*command)
                assert finished.status == 0, (command, finished.err)
                printed += finished.out
    for names, check in zip(computed, CHECKS.get(page.stem, []), strict=True):
        assert check(names), names.code
    assert re.search(PRINTED.get(page.stem, ""), printed, re.DOTALL), printed


def test_every_page_with_a_check_has_snippets():
    assert {*CHECKS, *PRINTED} <= {page.stem for page in PAGES if snippets(page)}


@pytest.mark.parametrize("part", ["", ".models", ".td", ".tasks", ".pretraining", ".reasoning"])
def test_the_reference_has_every_public_name_and_just_its_arguments(part):
    module, reference = import_module(f"tdformer{part}"), ROOT / "docs/api.md"
    section = reference.read_text(encoding="utf-8").split(f"## `tdformer{part}`")[1].split("##")[0]
    for name in module.__all__:
        found = re.search(rf"`{name}(?:\((.*?)\))?`", section)
        assert found, name
        if found[1]:
            written = set(re.findall(r"\w+", found[1]))
            real = set(signature(getattr(module, name)).parameters)
            assert written <= real if "…" in found[1] else written == real, name


def test_every_public_member_argument_and_flag_is_documented():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))
    known = set(re.findall(r"\w+", code.replace("--", " ").replace("-", "_")))
    known |= {"self", "extra_repr", "install_completion", "show_completion"}  # torch's and Typer's
    missing = []
    for name, arguments in (surface.names() | surface.flags()).items():
        member = name.rpartition(".")[2].strip("_").replace("call", "")
        given = [x.lstrip("*-").partition("=")[0].replace("-", "_") for x in arguments]
        missing += [f"{name}: {x}" for x in (member, *given) if x and x not in known]
    assert missing == []


def test_every_link_leads_to_a_page_and_a_heading():
    for page in [*PAGES, ROOT / "CONTRIBUTING.md"]:
        text = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
        for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", text):
            target = page.parent / file if file else page
            assert target.is_file(), (page.name, file)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                assert anchor in [
                    re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in titles
                ]


def test_every_warning_code_is_documented():
    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "src").rglob("*.py"))
    docs = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    codes = set(re.findall(r'Caveat\(\s*"(\w+)"', source))
    codes |= {kind.partition("/")[0] for kind in WARNINGS}
    codes |= {kind.partition("/")[0] for kind in wording.WARNINGS}
    assert len(codes) > 30
    assert {code for code in codes if f"`{code}`" not in docs} == set()
