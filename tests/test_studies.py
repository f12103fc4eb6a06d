"""The verdict rule, and each study from end to end."""

import json
import math
from importlib import import_module
from pathlib import Path

import joblib
import pytest
import torch

from tdformer.studies.claims import Claim, line_fit, verdicts
from tdformer.studies.cross_domain import domains
from tdformer.studies.experiments import Setup

CLAIM_KEYS = {"claim", "source", "measure", "measured", "spread", "threshold", "holds", "by_seed"}


@pytest.mark.parametrize(
    ("values", "limits", "measured", "holds"),
    [
        ([1, 2, 9], {"at_most": 3}, 2, True),
        ([1, 2, 9], {"at_most": 3, "every_seed": True}, 9, False),
        ([4, 5, 9], {"at_least": 3, "every_seed": True}, 4, True),
        ([-0.7, -0.9], {"at_least": -0.6, "at_most": -0.4}, -0.8, False),
        ([1, math.nan, math.nan], {"at_most": 3}, math.inf, False),
        ([5, math.nan], {"at_least": 3, "every_seed": True}, -math.inf, False),
    ],
)
def test_a_verdict_follows_the_threshold_and_a_lost_seed_counts_against(
    values, limits, measured, holds
):
    claim = Claim("claim", "measure", values, **limits)
    assert (claim.measured, claim.holds) == (pytest.approx(measured), holds)


@pytest.mark.parametrize(
    ("plain", "changed", "verdict"),
    [
        ([1, 1], [0], "Reproduces"),
        ([1, 0], [1, 1], "Needs a change: more"),
        ([1, 0], [1, 0], "In part: 1 of 2 measurements hold"),
        ([0], [], "Does not reproduce"),
    ],
)
def test_a_paper_is_judged_by_its_own_claims_alone(plain, changed, verdict):
    claims = [Claim("a", "", [x], 1, tests="theirs") for x in plain]
    claims += [Claim("b", "", [x], 1, tests="theirs", change="more") for x in changed]
    claims.append(Claim("ours, and wrong", "", [0], 1))
    assert verdicts(claims) == {"theirs": verdict}
    assert [x.source for x in claims] == ["paper"] * len(plain) + ["ours"] * (len(changed) + 1)
    assert claims[-1].cells()["Found"] == "no"


def test_a_line_fit_gives_the_slope_and_the_share_explained():
    slope, explained = line_fit([0, 1, 2], [[1, 3, 5], [0, 0, 3]])
    assert (slope.tolist(), explained.tolist()) == ([2, 1.5], [1, 0.75])


@pytest.mark.parametrize(
    ("name", "must_hold"),
    [
        (
            "softmax-td",
            ["Both blocks equal", "It stays inside", "A nears a multiple of I, 3 layers"],
        ),
        (
            "cot-td",
            ["Generation, cached or not", "An error of ε", "Q nears the construction, masked"],
        ),
        ("cross-domain", ["A value in the kernel's RKHS", "The raw read-out is off"]),
        ("boolean", ["RL's attention matches", "SFT learns one level per update, PARITY serial"]),
    ],
)
def test_a_quick_study_writes_its_claims_numbers_and_figures(run, name, must_hold, monkeypatch):
    # Three domains keep the test short, and only this process would know of the change.
    monkeypatch.setattr(joblib, "cpu_count", lambda: 1)
    for module in ("domains", "temperature", "transfer", "weights"):
        module = import_module(f"tdformer.studies.cross_domain.{module}")
        monkeypatch.setattr(module, "DOMAINS", ("pick-place", "plate-slide", "button-press"))
    outcome = run("study", name, "--quick", "--seeds", 1, "--out", "new/folder", "--json")
    assert outcome.status == 0, outcome.err
    summary = json.loads(outcome.out)
    assert summary.keys() >= {"study", "quick", "seeds", "seconds", "versions", "claims", "files"}
    assert summary["claims"][0].keys() >= CLAIM_KEYS
    held = [claim["claim"] for claim in summary["claims"] if claim["holds"]]
    assert [start for start in must_hold if not any(c.startswith(start) for c in held)] == []
    stored = json.loads(Path(f"new/folder/{name}-quick.json").read_text())
    assert (stored["version"], stored["claims"]) == (1, summary["claims"])
    figures = [Path(file) for file in summary["files"] if file.endswith(".png")]
    assert {figure.read_bytes()[1:4] for figure in figures} == {b"PNG"}

    page = (Path(__file__).parents[1] / f"docs/{name}.md").read_text(encoding="utf-8")
    rows = (f"| {claim['claim']} | {claim['measure']} |" for claim in summary["claims"])
    assert [row for row in rows if row not in page] == []


def test_rollouts_are_collected_once_and_an_interrupted_one_again(tmp_path, monkeypatch):
    monkeypatch.setattr(domains, "DOMAINS", ("button-press",))
    setup = Setup((0,), True, tmp_path, torch.device("cpu"), False)
    domains.collect_missing(setup)
    written = {path: path.stat().st_mtime_ns for path in (tmp_path / "rollouts").iterdir()}
    lost = domains.training_tasks(setup, "button-press", 0)[0]._path("log")
    content = lost.read_bytes()
    lost.unlink()
    domains.collect_missing(setup)
    assert [path for path, time in written.items() if path.stat().st_mtime_ns != time] == [lost]
    assert lost.read_bytes() == content
