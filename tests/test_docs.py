"""The snippets of the README and the docs run, and the docs list every warning."""

import re
import shlex
from importlib import import_module
from inspect import signature
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tdformer.logs.notes import WARNINGS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(language):
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


@pytest.fixture(autouse=True)
def example_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    rows = [
        (run, t, *rng.normal(size=3), t == length - 1)
        for run, length in enumerate(rng.geometric(0.1, 30))
        for t in range(length)
    ]
    runs = pd.DataFrame(rows, columns=["run", "t", "x", "y", "r", "terminated"])
    runs["action"] = rng.choice(["left", "right"], len(runs))
    runs["rule"] = np.where(runs["x"] > 0, "left", "right")
    runs.to_csv("runs.csv", index=False)
    runs[["x", "y"]].head().to_csv("states.csv", index=False)


@pytest.mark.parametrize("code", snippets("python"), ids=lambda code: code.split("\n")[2][:30])
def test_python_snippets_run(code, capsys):
    exec(code, {})
    assert "failed" not in capsys.readouterr().out


def test_command_lines_run(run):
    lines = [line for code in snippets("sh") for line in code.splitlines()]
    commands = [shlex.split(line)[1:] for line in lines if line.startswith("tdformer ")]
    assert len(commands) > 3
    assert [command for command in commands if run(*command).status] == []


@pytest.mark.parametrize("part", ["", ".models", ".td", ".tasks", ".pretraining", ".reasoning"])
def test_the_reference_has_every_public_name_and_only_real_arguments(part):
    module, reference = import_module(f"tdformer{part}"), ROOT / "docs/api.md"
    section = reference.read_text(encoding="utf-8").split(f"## `tdformer{part}`")[1].split("##")[0]
    for name in module.__all__:
        found = re.search(rf"`{name}(?:\((.*?)\))?`", section)
        assert found, name
        if found[1]:
            assert set(re.findall(r"\w+", found[1])) <= set(
                signature(getattr(module, name)).parameters
            )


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
    assert len(codes) > 30
    assert {code for code in codes if f"`{code}`" not in docs} == set()
