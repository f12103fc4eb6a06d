"""The docs' snippets compute what they say, and no argument or warning goes undocumented."""

import re
import runpy
import shlex
from importlib import import_module
from inspect import signature
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

from tdformer.evaluation.infer import wording
from tdformer.logs.notes import WARNINGS
from tests.helpers import surface

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(language, pages=PAGES):
    text = "".join(page.read_text(encoding="utf-8") for page in pages)
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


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


def holds_truth(result, rule=None):
    runs = steered(3000, rule, seed=1).query(f"t < {result.horizon or np.inf}")
    truth = (runs.r * result.gamma**runs.t).sum() / 3000
    return result.interval[0] < truth < result.interval[1] < result.interval[0] - 1.5 * truth


# What each page's snippets, in order, must have computed.
CHECKS = {
    "README": [
        lambda x: x.ranking.best == "mild",
        lambda x: holds_truth(x.result) and x.ranking.best == "new",
    ],
    "agent": [lambda x: x.action == 0],
    "collecting": [lambda x: np.abs(x.errors).mean() < 0.25 * x.collected.truth["values"].mean()],
    "decisions": [lambda x: (next(iter(x.found.results)), x.found.best) == ("steer", "save fuel")],
    "fits": [lambda x: holds_truth(x.result, towards_zero)],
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
    "plants": [
        lambda x: x.ranking.best == "mild" and x.ranking.results["mild"].per_step < 1.5,
    ],
    "policies": [
        lambda x: (
            holds_truth(x.result, towards_zero)
            and (x.ranking.best, x.found.better) == ("new", True)
            and x.found.policy([[0.5, 0.0]]) == "left"
        )
    ],
    "pretraining": [
        lambda x: holds_truth(x.result),
        lambda x: torch.equal(x.model.P, x.run.models[2].P) and x.run.diverged == [],
        lambda x: x.result.method == "own" and x.result.value < 0,
    ],
    "reasoning": [lambda x: x.history.accuracy[1] == 1, lambda x: x.margins[1] < 0 < x.margins[0]],
    "results": [lambda x: holds_truth(x.result), lambda x: x.actor.weight[0, 0] < -1],
    "scale": [lambda x: holds_truth(x.result)],
    "tuning": [lambda x: x.found.better and 0.8 < x.found.parameters["kp"] < 3],
}


@pytest.fixture(autouse=True)
def example_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs = steered(80)
    runs.assign(rule=runs.x.map(towards_zero)).to_csv("runs.csv", index=False)
    runs[["x", "y"]].head().to_csv("states.csv", index=False)


@pytest.mark.parametrize(
    "page", [x for x in PAGES if snippets("python", [x])], ids=lambda x: x.stem
)
def test_python_snippets_compute_what_they_say(page):
    if page.stem in ("README", "plants", "tuning"):
        runpy.run_path(str(ROOT / "examples/plant.py"))["write_historian"](
            Path("historian.csv"), 3000
        )
    for code, check in zip(snippets("python", [page]), CHECKS[page.stem], strict=True):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            exec(code, names := {})
        assert check(SimpleNamespace(**names | {"code": code})), code


def test_command_lines_run(run):
    lines = dict.fromkeys(line for code in snippets("sh") for line in code.splitlines())
    commands = [shlex.split(line)[1:] for line in lines if line.startswith("tdformer ")]
    assert len(commands) > 3
    assert [command for command in commands if run(*command).status] == []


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
