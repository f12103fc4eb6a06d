"""Train on one domain at high noise, and test the frozen weights on all."""

from dataclasses import asdict
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from tdformer._parallel import in_parallel
from tdformer.models import KernelTDTransformer, TDTransformer
from tdformer.pretraining import Recipe, pretrain
from tdformer.report.figures import band, number_grid, panels
from tdformer.studies.claims import Claim
from tdformer.studies.cross_domain import domains
from tdformer.studies.cross_domain.domains import DOMAINS, EPISODE, GAMMA, TEST_NOISE, Test
from tdformer.studies.experiments import Arrays, Findings, Setup, stacked
from tdformer.td import GaussianKernel, LinearKernel, Transitions

_KERNELS: dict[str, Any] = {"kernel": GaussianKernel(), "linear": LinearKernel()}
_LAYERS, _DEPTHS = 64, [1, 2, 4, 8, 16, 32, 64, 128, 256]
_MEASURES = ("TD loss", "value error")
_CONVERGED, _ACCURATE = 0.1, 0.5


def transfer(setup: Setup) -> Findings:
    domains.collect_missing(setup)
    jobs = list(product(setup.seeds, DOMAINS))
    rows = in_parallel("Training", partial(_train_and_test, setup), jobs, progress=setup.progress)
    found = {k: x.reshape(-1, len(DOMAINS), *x.shape[1:]) for k, x in stacked(rows).items()}
    lengths = domains.context_lengths(setup)
    settings = {
        "axes": ["seed", "trained on", "tested on", "noise", "depth or length", "measure"],
        "domains": DOMAINS,
        "noise": TEST_NOISE,
        "depths": _DEPTHS,
        "lengths": lengths,
        "measures": _MEASURES,
        "recipe": asdict(_recipe(setup)),
    }
    return Findings(_claims(found), settings | found, _figure(found, lengths))


def _recipe(setup: Setup) -> Recipe:
    return Recipe(
        steps=setup.pick(300, 100),
        context=2 * EPISODE,
        held_out=EPISODE,
        tasks=setup.pick(2, 1),
        learning_rate=0.05,
        start_scale=None,
    )


def _train_and_test(setup: Setup, job: tuple[int, str]) -> dict[str, Any]:
    seed, domain = job
    tasks = [task.transitions() for task in domains.training_tasks(setup, domain, seed)]
    tests = [[Test(task) for task in domains.test_tasks(setup, d, seed)] for d in DOMAINS]
    found: dict[str, Any] = {}
    for name, kernel in _KERNELS.items():
        start = KernelTDTransformer(domains.STATE_DIM, _LAYERS, kernel=kernel, dtype=torch.float32)
        source = partial(_shuffled_episodes, tasks)
        model = pretrain(start, source, _recipe(setup), seeds=[seed], device=setup.device).models[
            seed
        ]
        scores = [[_scores(model, t, domains.context_lengths(setup)) for t in ts] for ts in tests]
        found[f"{name}_by_depth"] = [[pair[0] for pair in row] for row in scores]
        found[f"{name}_by_length"] = [[pair[1] for pair in row] for row in scores]
        found |= {f"{name}_{key}": weight for key, weight in model.named_parameters()}
    own = tests[DOMAINS.index(domain)]
    # Training takes the linear model's step to the edge of stability, and its start is well within.
    start = KernelTDTransformer(domains.STATE_DIM, _LAYERS, kernel=LinearKernel())
    found["linear_untrained"] = [test.score(start(test.context, test.queries)) for test in own]
    found["lstd"] = [test.score(_lstd(test)) for test in own]
    return found


def _shuffled_episodes(
    tasks: list[Transitions], count: int, length: int, rng: np.random.Generator
) -> Transitions:
    draws = []
    for task in rng.integers(len(tasks), size=count):
        episodes = rng.permutation(len(tasks[task].rewards) // EPISODE)
        steps = (EPISODE * episodes[:, None] + np.arange(EPISODE)).ravel()[:length]
        draws.append(vars(tasks[task][steps]).values())
    return Transitions(*(torch.stack(part) for part in zip(*draws, strict=True)))


@torch.no_grad()
def _scores(model: TDTransformer, test: Test, lengths: list[int]) -> tuple[Tensor, Tensor]:
    """By depth on the whole context, and by length at the trained depth."""
    model.layers = _DEPTHS[-1]
    by_depth = test.score(model(test.context, test.queries, every_layer=True)[_DEPTHS])
    model.layers = _LAYERS
    shorter = torch.stack([model(test.context[:n], test.queries) for n in lengths])
    return by_depth, test.score(shorter)


def _lstd(test: Test) -> Tensor:
    """Where linear TD would end at any depth, with a constant and a slight decay."""
    context = test.context
    now, after, asked = (
        torch.nn.functional.pad(x, (0, 1), value=1)
        for x in (context.states, context.next_states, test.queries)
    )
    system = now.T @ (now - GAMMA * after) + 1e-3 * torch.eye(now.shape[1])
    weights: Tensor = torch.linalg.solve(system, now.T @ context.rewards)
    return asked @ weights


def _claims(found: Arrays) -> list[Claim]:
    kernel, linear = (found[f"{name}_by_length"][..., -1, :] for name in _KERNELS)
    every = np.arange(len(DOMAINS))
    own, matrix = kernel[:, every, every], kernel.mean(axis=3)
    among_four = matrix[:, :-1, :-1][:, ~np.eye(len(DOMAINS) - 1, dtype=bool)].max(axis=1)
    own_linear, own_kernel = linear.mean(axis=3)[:, every, every], own.mean(axis=2)
    best_linear = np.minimum(own_linear, found["linear_untrained"].mean(axis=2))
    return [
        *(
            Claim(
                f"Trained at high noise, the TD loss converges at {level} noise",
                "TD loss on the worst domain",
                own[:, :, i, 0].max(axis=1),
                at_most=_CONVERGED,
            )
            for i, level in enumerate(TEST_NOISE)
        ),
        Claim(
            "Those values are accurate",
            "value error on the worst domain",
            own_kernel[..., 1].max(axis=1),
            at_most=_ACCURATE,
        ),
        Claim(
            "It converges across the first four domains",
            "TD loss of the worst pair",
            among_four[:, 0],
            at_most=_CONVERGED,
        ),
        Claim(
            "Those transferred values are accurate",
            "value error of the worst pair",
            among_four[:, 1],
            at_most=_ACCURATE,
        ),
        Claim(
            "Transfer to button-press fails",
            "median TD loss under the others' weights",
            np.median(matrix[:, :-1, -1, 0], axis=1),
            at_least=_CONVERGED,
        ),
        Claim(
            "The linear transformer does not converge",
            "TD loss on its median domain",
            np.median(own_linear[..., 0], axis=1),
            at_least=_CONVERGED,
        ),
        Claim(
            "Nor does it at a stable step size",
            "the same, with the better of trained and starting weights",
            np.median(best_linear[..., 0], axis=1),
            at_least=_CONVERGED,
        ),
        Claim(
            "Even so it is less accurate than the kernel one",
            "ratio of value errors on the median domain",
            np.median(best_linear[..., 1] / own_kernel[..., 1], axis=1),
            at_least=1.5,
        ),
    ]


def _figure(found: Arrays, lengths: list[int]) -> Figure:
    figure, axes = panels(4, rows=1 + len(DOMAINS), height=2.9)
    for panel, (name, m) in zip(axes, product(_KERNELS, range(2)), strict=False):
        matrix = np.median(found[f"{name}_by_length"][..., -1, m].mean(axis=3), axis=0)
        number_grid(panel, matrix, DOMAINS, f"{name}: {_MEASURES[m]}")
        panel.set(xlabel="tested on", ylabel="trained on")
    sweeps = [("depth", _DEPTHS, "layers"), ("length", lengths, "context length")]
    cells = product(range(len(DOMAINS)), sweeps, range(2))
    for i, (panel, (target, (axis, x, label), m)) in enumerate(zip(axes[4:], cells, strict=True)):
        kernel, linear = (
            found[f"{k}_by_{axis}"][:, :, target, ..., m].mean(axis=2) for k in _KERNELS
        )
        for source, domain in enumerate(DOMAINS):
            band(panel, x, kernel[:, source], None if i else f"from {domain}")
        band(panel, x, linear[:, target], None if i else "linear, own domain", color="0.3", ls="--")
        limits = (5e-4, 3) if m == 0 else (0.02, 5)
        panel.set(xlabel=label, ylabel=_MEASURES[m], xscale="log", yscale="log", ylim=limits)
        panel.set_title(f"on {DOMAINS[target]}", fontsize="medium")
    return figure
