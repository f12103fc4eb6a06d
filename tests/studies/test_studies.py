"""The verdict rule, and each study from end to end."""

import json
import math
from pathlib import Path

import joblib
import pytest
import torch
from matplotlib.layout_engine import ConstrainedLayoutEngine

from tdformer.models import KernelTDTransformer, kernel
from tdformer.studies.claims import Claim, line_fit, verdicts
from tdformer.studies.cross_domain import domains, synthetic, walk
from tdformer.studies.experiments import Setup
from tdformer.td import GaussianKernel, Transitions
from tests.studies.shortening import SHORTENED, shorten_episodes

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
            [
                "Both blocks equal",
                "With one-hot states",
                "It stays inside",
                "A nears a multiple of I, 3 layers",
            ],
        ),
        (
            "cot-td",
            ["Generation, cached or not", "An error of ε", "Q nears the construction, masked"],
        ),
        ("cross-domain", ["A value in the kernel's RKHS", "The raw read-out is off"]),
        ("boolean", ["RL's attention matches", "SFT learns one level per update, PARITY serial"]),
        ("control", ["Each layer is a step of SARSA", "With known dynamics", "It solves Darkroom"]),
    ],
)
def test_a_quick_study_writes_its_claims_numbers_and_figures(run, name, must_hold, monkeypatch):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 1)  # only this process knows of the changes
    monkeypatch.setattr(ConstrainedLayoutEngine, "execute", lambda *_: None)  # half of drawing
    SHORTENED[name](monkeypatch)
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

    published = Path(__file__).parents[2] / f"benchmarks/results/studies/{name}.md"
    tables = published.read_text(encoding="utf-8")
    rows = (f"| {claim['claim']} | {claim['measure']} |" for claim in summary["claims"])
    assert [row for row in rows if row not in tables] == []


def random_steps():
    generator = torch.Generator().manual_seed(0)
    draws = torch.rand(40, 5, dtype=torch.float64, generator=generator)
    return Transitions(draws[:, :2], draws[:, 2], draws[:, 3:], walk.GAMMA)


def test_the_comparison_with_kernel_td_notices_a_wrong_layer(monkeypatch):
    context = random_steps()
    arguments = (context, context.next_states, GaussianKernel(0.5), 1.0)
    with torch.no_grad():
        assert synthetic._departure(*arguments) < 1e-10
        right = kernel._constructed
        monkeypatch.setattr(kernel, "_constructed", lambda *x: right(*x) | {"Q": right(*x)["K"]})
        assert synthetic._departure(*arguments) > 0.01


def test_a_centred_read_out_has_no_mean_td_error_on_its_context():
    context, model = random_steps(), KernelTDTransformer(2, 5, kernel=GaussianKernel(0.5))
    with torch.no_grad():
        constant = synthetic._centring(model, context)[-1]
        now, after = (
            model(context, states, query_discount=walk.GAMMA) + constant
            for states in (context.states, context.next_states)
        )
    assert abs(constant) > 1
    assert (context.rewards + walk.GAMMA * after - now).mean() == pytest.approx(0, abs=1e-12)


def test_a_greedy_step_gains_by_its_values_and_an_offset_matters_only_if_the_walk_may_stop():
    def value(states):
        return states[..., 0] + states[..., 1] ** 3 / 3 + 0.01  # never 0, where stopping would tie

    truth = value(walk.grid())
    rewards = truth - walk.GAMMA * value(walk.successors(walk.grid())).mean(dim=-1)
    assert walk.share_of_gain(truth, rewards) == pytest.approx(1)
    assert walk.share_of_gain(truth, rewards, may_stop=True) == pytest.approx(1)
    assert walk.share_of_gain(-truth, rewards) < 0
    assert walk.share_of_gain(truth - 5, rewards) == pytest.approx(1)
    # Every value then looks negative, so the walk stops at once and forgoes a mean value of 0.01.
    assert walk.share_of_gain(truth - 5, rewards, may_stop=True) < 0


def test_rollouts_are_collected_once_and_an_interrupted_one_again(tmp_path, monkeypatch):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 1)
    monkeypatch.setattr(domains, "DOMAINS", ("button-press",))
    shorten_episodes(monkeypatch)
    setup = Setup((0,), True, tmp_path, torch.device("cpu"), False)
    domains.collect_missing(setup)
    written = {path: path.stat().st_mtime_ns for path in (tmp_path / "rollouts").iterdir()}
    lost = domains.training_tasks(setup, "button-press", 0)[0]._path("log")
    content = lost.read_bytes()
    lost.unlink()
    domains.collect_missing(setup)
    assert [path for path, time in written.items() if path.stat().st_mtime_ns != time] == [lost]
    assert lost.read_bytes() == content
