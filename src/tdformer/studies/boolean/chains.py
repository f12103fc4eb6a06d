"""RL beside fine-tuning, on the tree and on the serial chain."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tdformer.reasoning import PARITY, PolicyGradient, Supervised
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


def tree(setup: Setup) -> Findings:
    conditions = _three_learners("tree", _TREE_UPDATES)
    conditions["PARITY RL, true labels"] = Condition(
        PARITY, PolicyGradient(labels="true"), _TREE_UPDATES
    )
    runs = run_conditions(setup, conditions)
    visible = Layout(D, K, "tree").visible(masked=True).sum(dim=0).numpy()
    closed_form = 1 / (2 + (visible - 2) * math.exp(-2 * STEP_SIZE))
    claims = [
        *_contrast(runs, "tree"),
        Claim(
            "RL's attention matches the closed form, PARITY",
            "largest difference",
            np.abs(runs["PARITY RL"]["child_attention"][:, -1] - closed_form).max(axis=1),
            at_most=1e-9,
            every_seed=True,
        ),
        _stepwise(
            "RL with the true chain as labels", "PARITY", runs["PARITY RL, true labels"], "tree"
        ),
    ]
    return Findings(claims, without_attention(runs), _attention_figure(runs))


def serial(setup: Setup) -> Findings:
    runs = run_conditions(setup, _three_learners("serial", K - 1))
    figure, axes = panels(len(GATES))
    for panel, gate in zip(axes, GATES, strict=True):
        for learner, style in (("RL", "-"), ("forced SFT", "--"), ("SFT", "-")):
            count = (runs[f"{gate.name} {learner}"]["child_attention"] >= LEARNED).sum(axis=2)
            band(panel, range(count.shape[1]), count, learner, linestyle=style, marker=".")
        panel.set(title=gate.name, xlabel="updates", ylabel="tokens learned", ylim=(-0.5, K))
    return Findings(_contrast(runs, "serial"), without_attention(runs), figure)


def _three_learners(shape: Shape, updates: int) -> dict[str, Condition]:
    learners: list[tuple[str, PolicyGradient | Supervised, int]] = [
        ("RL", PolicyGradient(), 1),
        ("SFT", Supervised(loss_filter=shape == "serial"), updates),
        ("forced SFT", Supervised(teacher_forcing=True), 1),
    ]
    return {
        f"{gate.name} {name}": Condition(gate, learner, count, shape)
        for gate in GATES
        for name, learner, count in learners
    }


def _contrast(runs: dict[str, Arrays], shape: Shape) -> list[Claim]:
    names = [gate.name for gate in GATES]
    return [
        *(learned(f"RL learns all in one update, {g} {shape}", runs[f"{g} RL"]) for g in names),
        *(_stepwise("SFT", g, runs[f"{g} SFT"], shape) for g in names),
        *(
            learned(f"Teacher forcing learns all at once, {g} {shape}", runs[f"{g} forced SFT"])
            for g in names
        ),
    ]


def _stepwise(learner: str, gate: str, run: Arrays, shape: Shape) -> Claim:
    """After update t exactly the first t levels are learned, and at the end the chain is right."""
    known, layout = run["child_attention"] >= LEARNED, Layout(D, K, shape)
    level = np.concatenate([[t] * (s.stop - s.start) for t, s in enumerate(layout.levels)])
    no_choice = layout.visible(masked=True).sum(dim=0).numpy() == 2
    expected = (level < np.arange(known.shape[1])[:, None]) | no_choice
    as_expected = (known == expected)[:, 1:].all(axis=2).mean(axis=1)
    return Claim(
        f"{learner} learns one level per update, {gate} {shape}",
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
