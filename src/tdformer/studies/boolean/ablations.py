"""Take away the mask, the freezing rule and the loss filter, one at a time."""

from dataclasses import replace

from tdformer.reasoning import PARITY, PolicyGradient, Supervised
from tdformer.report.figures import band, panels
from tdformer.studies.boolean.conditions import (
    GATES,
    PLAIN_SIGN,
    Condition,
    K,
    learned,
    run_conditions,
    without_attention,
)
from tdformer.studies.experiments import Findings, Setup


def ablations(setup: Setup) -> Findings:
    """Each hypothesis is that learning still succeeds, so a no shows what the device was for."""
    groups: dict[str, dict[str, Condition]] = {"no mask": {}, "no freezing": {}}
    for gate in GATES:
        rl, sft = Condition(gate, PolicyGradient()), Condition(gate, Supervised(), updates=4)
        groups["no mask"][f"RL, {gate.name}"] = replace(rl, masked=False)
        groups["no mask"][f"SFT, {gate.name}"] = replace(sft, masked=False)
        groups["no freezing"][f"RL, {gate.name}"] = replace(rl, freeze=False, updates=3)
        groups["no freezing"][f"SFT, {gate.name}"] = replace(sft, freeze=False)
    unfiltered = Condition(PARITY, Supervised(), K - 1, "serial")
    paper = replace(unfiltered, updates=7, rule=PLAIN_SIGN, samples=None, size=(10, 8))
    groups["serial PARITY SFT"] = {
        "no filter": unfiltered,
        "no filter, exact plain sign": paper,
        "filter, exact plain sign": replace(paper, learner=Supervised(loss_filter=True)),
    }
    runs = {group: run_conditions(setup, conditions) for group, conditions in groups.items()}

    figure, axes = panels(len(groups))
    for panel, (group, members) in zip(axes, runs.items(), strict=True):
        for name, run in members.items():
            band(panel, range(run["accuracy"].shape[1]), run["accuracy"], name)
        panel.set(title=group, xlabel="updates", ylabel="chain accuracy")
    *ours, without, filtered = (
        (f"{group}, {name}", run)
        for group, members in runs.items()
        for name, run in members.items()
    )
    tests = "SFT on a serial chain needs a loss filter"
    claims = [
        *(learned(f"Still learned: {name}", run) for name, run in ours),
        learned(f"Not learned: {without[0]}", without[1], holds=False, tests=tests),
        learned(f"Learned: {filtered[0]}", filtered[1], tests=tests),
    ]
    return Findings(
        claims, {group: without_attention(members) for group, members in runs.items()}, figure
    )
