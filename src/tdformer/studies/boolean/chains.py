"""RL beside fine-tuning, on the tree and on the serial chain."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tdformer.reasoning import PARITY, Gate, PolicyGradient, Supervised
from tdformer.reasoning.layout import Layout, Shape
from tdformer.report.figures import band, panels
from tdformer.studies.boolean.conditions import (
    GATES,
    LEARNED,
    STEP_SIZE,
    Condition,
    D,
    K,
    learned,
    run_conditions,
    without_attention,
)
from tdformer.studies.claims import Claim
from tdformer.studies.experiments import Arrays, Findings, Setup

_TREE_UPDATES = 3  # the top level sees only its own two children
_ON_TREES = (
    "RL with process rewards learns every level of a tree in one update",
    "SFT without teacher forcing learns one level per update",
    "With teacher forcing it learns them all at once",
)
_SERIAL_GATES, _SMALL = ("PARITY", "AND or OR"), (10, 8)
# A slope that grows with the mean tells a token's own input from the bits before it.
_CURVED = (
    Gate("squared AND", torch.minimum, lambda z: torch.relu(z) ** 2),
    Gate("squared OR", torch.maximum, lambda z: 1 - torch.relu(-z) ** 2),
)


def tree(setup: Setup) -> Findings:
    conditions = _three_learners(GATES, "tree", _TREE_UPDATES)
    conditions["PARITY RL, true labels"] = Condition(
        PARITY, PolicyGradient(labels="true"), _TREE_UPDATES
    )
    runs = run_conditions(setup, conditions)
    visible = (layout := Layout(D, K, "tree")).visible(masked=True).sum(dim=0).numpy()
    closed_form = 1 / (2 + (visible - 2) * math.exp(-2 * STEP_SIZE))
    claims = [
        *_contrast(runs, GATES, layout, _ON_TREES),
        Claim(
            "RL's attention matches the closed form, PARITY",
            "largest difference",
            np.abs(runs["PARITY RL"]["child_attention"][:, -1] - closed_form).max(axis=1),
            at_most=1e-9,
            every_seed=True,
            tests=_ON_TREES[0],
        ),
        _stepwise(
            "RL with the true chain as labels learns one level per update, PARITY tree",
            runs["PARITY RL, true labels"],
            layout,
        ),
    ]
    return Findings(claims, without_attention(runs), _attention_figure(runs))


def serial(setup: Setup) -> Findings:
    runs = run_conditions(setup, _three_learners(GATES, "serial", K - 1))
    variants = {
        name: replace(x, rule=_TopTwo, samples=None, size=_SMALL)
        for name, x in _three_learners(_CURVED, "serial", _SMALL[1] - 1).items()
    }
    runs |= run_conditions(setup, variants)
    figure, axes = panels(len(GATES) + len(_CURVED))
    for panel, gate in zip(axes, (*GATES, *_CURVED), strict=True):
        for learner, style in (("RL", "-"), ("forced SFT", "--"), ("SFT", "-")):
            count = (runs[f"{gate.name} {learner}"]["child_attention"] >= LEARNED).sum(axis=2)
            band(panel, range(count.shape[1]), count, learner, linestyle=style, marker=".")
        panel.set(title=gate.name, xlabel="updates", ylabel="tokens learned", ylim=(-0.5, K))
    parity, others = (f"A serial chain of {x} shows the same contrast" for x in _SERIAL_GATES)
    change = "a squared ψ, exact gradients, and a step on each token's two largest entries"
    claims = [
        *_contrast(runs, GATES[:1], Layout(D, K, "serial"), [parity] * 3),
        *_contrast(runs, GATES[1:], Layout(D, K, "serial"), [others] * 3),
        *_contrast(runs, _CURVED, Layout(*_SMALL, "serial"), [others] * 3, change),
    ]
    return Findings(claims, without_attention(runs), figure)


class _TopTwo(torch.optim.Optimizer):
    """Raises the two positions that a token's gradient favours most, and lowers the others."""

    def __init__(self, parameters: Iterable[torch.Tensor]) -> None:
        super().__init__(parameters, {})

    def step(self, closure: Any = None) -> Any:
        (scores,) = self.param_groups[0]["params"]
        best = scores.grad.where(scores.grad != 0, math.inf).topk(2, dim=0, largest=False).indices
        signs = torch.full_like(scores, -1).scatter(0, best, 1)
        scores.add_(STEP_SIZE * signs * scores.grad.any(dim=0))


def _three_learners(gates: Sequence[Gate], shape: Shape, updates: int) -> dict[str, Condition]:
    learners: list[tuple[str, PolicyGradient | Supervised, int]] = [
        ("RL", PolicyGradient(), 1),
        ("SFT", Supervised(loss_filter=shape == "serial"), updates),
        ("forced SFT", Supervised(teacher_forcing=True), 1),
    ]
    return {
        f"{gate.name} {name}": Condition(gate, learner, count, shape)
        for gate in gates
        for name, learner, count in learners
    }


def _contrast(
    runs: dict[str, Arrays],
    gates: Sequence[Gate],
    layout: Layout,
    tests: Sequence[str],
    change: str | None = None,
) -> list[Claim]:
    """`tests` are the paper's claims for RL, for SFT and for teacher forcing."""
    claims = []
    for gate in (gate.name for gate in gates):
        case = f"{gate} {layout.shape}"
        three = (
            learned(f"RL learns all in one update, {case}", runs[f"{gate} RL"]),
            _stepwise(f"SFT learns one level per update, {case}", runs[f"{gate} SFT"], layout),
            learned(f"Teacher forcing learns all at once, {case}", runs[f"{gate} forced SFT"]),
        )
        claims += [replace(x, tests=y, change=change) for x, y in zip(three, tests, strict=True)]
    return claims


def _stepwise(claim: str, run: Arrays, layout: Layout) -> Claim:
    """After update t exactly the first t levels are learned, and at the end the chain is right."""
    known = run["child_attention"] >= LEARNED
    level = np.concatenate([[t] * (s.stop - s.start) for t, s in enumerate(layout.levels)])
    no_choice = layout.visible(masked=True).sum(dim=0).numpy() == 2
    expected = (level < np.arange(known.shape[1])[:, None]) | no_choice
    as_expected = (known == expected)[:, 1:].all(axis=2).mean(axis=1)
    return Claim(
        claim,
        "lesser of updates that do so and chain accuracy",
        np.minimum(as_expected, run["accuracy"][:, -1]),
        at_least=1,
        every_seed=True,
    )


def _attention_figure(runs: dict[str, Arrays]) -> Figure:
    figure, axes = panels(2 + _TREE_UPDATES, rows=len(GATES), height=2.1)
    shown = [("RL", 0), ("RL", 1), *(("SFT", t + 1) for t in range(_TREE_UPDATES))]
    for i, panel in enumerate(axes):
        gate, (learner, update) = GATES[i // len(shown)].name, shown[i % len(shown)]
        _draw_attention(panel, runs[f"{gate} {learner}"], update)
        when = f"{learner}, update {update}" if update else "start"
        panel.set_title(f"{gate}: {when}", fontsize="medium")
    return figure


def _draw_attention(panel: Axes, run: Arrays, update: int) -> None:
    """Of the first seed. Dots mark the true children."""
    panel.imshow(run["attention"][0, update].T, cmap="Blues", vmin=0, vmax=0.5, aspect="auto")
    panel.plot(run["children"][0].ravel(), np.arange(K - 1).repeat(2), ".", color="C1", ms=3)
    panel.set(xlabel="position", ylabel="token", xticks=[0, D, D + K // 2], yticks=[0, K // 2])
