"""The snippets of the README and the docs run, and the docs list every warning."""

import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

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


def test_every_warning_code_is_documented():
    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "src").rglob("*.py"))
    docs = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    codes = set(re.findall(r'Caveat\(\s*"(\w+)"', source))
    assert len(codes) > 15
    assert {code for code in codes if f"`{code}`" not in docs} == set()
