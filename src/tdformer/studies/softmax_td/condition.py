"""What happens where the diagonality condition is broken."""

from typing import Any

import numpy as np
import torch

from tdformer.report.figures import band, panels
from tdformer.studies.claims import Claim
from tdformer.studies.experiments import Findings, Setup
from tdformer.studies.softmax_td.contexts import endless, margins, merged, worst_error
from tdformer.tasks import BoyanChains, cartpole
from tdformer.td import DotProductScore, Transitions, softmax_backup, softmax_td

_POLE_GAMMA = 0.99


@torch.no_grad()
def broken_condition(setup: Setup) -> Findings:
    """On U(−1, 1) features, at the paper's score scale of 1 and around it."""
    depth, scales = setup.pick(1000, 300), [0.125, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0]

    def measure(rng: np.random.Generator) -> dict[str, Any]:
        tasks = BoyanChains(features=8).draw(setup.pick(100, 30), rng)
        contexts = {"endless": endless(tasks), "short": merged(tasks, tasks.paths(30, rng))}
        found: dict[str, Any] = {"meets": [(margins(tasks, s) > 0).double().mean() for s in scales]}
        limit = 2 * tasks.rewards.abs().amax(dim=1) / (1 - tasks.gamma)
        for label, run in (("td", softmax_td), ("backup", softmax_backup)):
            for length, context in contexts.items():
                outputs = (
                    run(context, tasks.features, depth, score=DotProductScore(s)) for s in scales
                )
                errors = torch.stack([worst_error(values[-1], tasks) for values in outputs])
                found[f"{label}_{length}_error"] = errors.nan_to_num(torch.inf).median(dim=1).values
                if run is softmax_td:  # the backup is a convex average, which cannot diverge
                    found[f"td_{length}_diverged"] = 1 - (errors <= limit).double().mean(dim=1)
        return found | _largest_pole_values(depth, rng)

    found, usual = setup.each_seed(measure), scales.index(1.0)
    figure, (shares, errors, pole) = panels(3)
    band(shares, scales, found["meets"], "meet the condition")
    band(shares, scales, found["td_endless_diverged"], "TD diverges, n = ∞")
    band(shares, scales, found["td_short_diverged"], "TD diverges, n = 30")
    shares.set(xlabel="score scale", ylabel="share of tasks", xscale="log")
    band(errors, scales, found["td_endless_error"], "softmax TD")
    band(errors, scales, found["backup_endless_error"], "softmax backup")
    errors.set(xlabel="score scale", ylabel="median error at n = ∞", xscale="log", yscale="log")
    band(pole, np.arange(1, depth + 1), found["td_cartpole"][:, 1:], "softmax TD")
    band(pole, np.arange(1, depth + 1), found["backup_cartpole"][:, 1:], "softmax backup")
    pole.set(xlabel="layers", ylabel="largest value on CartPole", yscale="log")
    claims = [
        Claim(
            "U(−1, 1) features break the condition",
            "share of tasks that meet it",
            found["meets"][:, usual],
            at_most=0.01,
        ),
        Claim(
            "Without it softmax TD diverges on some chains",
            "share of tasks, n = 30",
            found["td_short_diverged"][:, usual],
            at_least=0.01,
        ),
        Claim(
            "It diverges on continuous states",
            "largest CartPole value ÷ the most possible",
            found["td_cartpole"][:, -1] * (1 - _POLE_GAMMA),
            at_least=10,
        ),
    ]
    return Findings(claims, {"scales": scales, "depth": depth} | found, figure)


def _largest_pole_values(depth: int, rng: np.random.Generator) -> dict[str, Any]:
    """After each layer, on a CartPole log with standardised states."""
    log = cartpole.roll_out(episodes=8, seed=int(rng.integers(2**31)))
    mean, spread = log["observations"].mean(axis=0), log["observations"].std(axis=0)
    now, after = ((log[name] - mean) / spread for name in ("observations", "next_observations"))
    context = Transitions(now, log["rewards"], after, _POLE_GAMMA * ~log["terminals"])
    return {
        f"{label}_cartpole": run(context, now, depth).abs().amax(dim=1)
        for label, run in (("td", softmax_td), ("backup", softmax_backup))
    }
