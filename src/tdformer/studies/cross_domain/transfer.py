"""Train on one domain at high noise, and test the frozen weights on all."""

from dataclasses import asdict
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from tdformer.models import KernelTDTransformer, pretrained
from tdformer.pretraining import pretrain
from tdformer.report.figures import band, number_grid, panels
from tdformer.studies.claims import Claim
from tdformer.studies.cross_domain import domains
from tdformer.studies.cross_domain.domains import (
    BUTTON_PRESS,
    DOMAINS,
    GAMMA,
    MEASURES,
    TEST_NOISE,
    Test,
)
from tdformer.studies.experiments import Arrays, Findings, Setup, stacked
from tdformer.support.parallel import in_parallel
from tdformer.td import GaussianKernel, LinearKernel

_KERNELS: dict[str, Any] = {"kernel": GaussianKernel(), "linear": LinearKernel()}
_LAYERS, _DEPTHS = 64, [1, 4, 16, 64, 256, 1024]
_CONVERGED, _ACCURATE = 0.1, 0.5
_SUMMARIES: dict[str, Any] = {"median": np.median, "worst": np.max}
_TO_LESS_NOISE = "Weights trained at high noise make the TD loss converge at medium and low noise"
_ACROSS = "They transfer among pick-place, pick-place-wall, shelf-place and plate-slide"
_NOT_LINEAR = "A linear transformer does not converge"


def transfer(setup: Setup) -> Findings:
    domains.collect_missing(setup)
    jobs = list(product(setup.seeds, DOMAINS))
    rows = in_parallel("Training", partial(_train_and_test, setup), jobs, progress=setup.progress)
    found = {k: x.reshape(-1, len(DOMAINS), *x.shape[1:]) for k, x in stacked(rows).items()}
    lengths = domains.context_lengths(setup)
    settings = {
        "axes": ["seed", "own domain", "tested on, if all", "noise", "depth or length", "measure"],
        "domains": DOMAINS,
        "noise": TEST_NOISE,
        "depths": _DEPTHS,
        "lengths": lengths,
        "measures": MEASURES,
        "recipe": asdict(domains.recipe(setup)),
    }
    claims = _of_transfer(found) + _of_linearity(found)
    return Findings(claims, settings | found, _figure(found, lengths))


def _train_and_test(setup: Setup, job: tuple[int, str]) -> dict[str, Any]:
    seed, domain = job
    source, lengths = domains.training_source(setup, domain, seed), domains.context_lengths(setup)
    tests = [[Test(task) for task in domains.test_tasks(setup, d, seed)] for d in DOMAINS]
    own, found = tests[DOMAINS.index(domain)], dict[str, Any]()
    for name, kernel in _KERNELS.items():
        start = KernelTDTransformer(domains.STATE_DIM, _LAYERS, kernel=kernel, dtype=torch.float32)
        run = pretrain(start, source, domains.recipe(setup), seeds=[seed], device=setup.device)
        model = run.models[seed].requires_grad_(False)
        found[f"{name}_by_length"] = [[_by_length(model, x, lengths) for x in row] for row in tests]
        found |= {f"{name}_{key}": weight for key, weight in model.named_parameters()}
        found[f"{name}_by_depth"] = [_by_depth(model, test) for test in own]
        found[f"untrained {name}_by_depth"] = [_by_depth(start, test) for test in own]
    found["shipped_by_length"] = [_by_length(pretrained(), test, lengths) for test in own]
    found["lstd"] = [test.score(_lstd(test)) for test in own]
    return found


@torch.no_grad()
def _by_length(model: torch.nn.Module, test: Test, lengths: list[int]) -> Tensor:
    return test.score(torch.stack([model(test.context[:n], test.queries) for n in lengths]))


@torch.no_grad()
def _by_depth(model: KernelTDTransformer, test: Test) -> Tensor:
    model.layers = _DEPTHS[-1]
    return test.score(model(test.context, test.queries, every_layer=True)[_DEPTHS])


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


def _of_transfer(found: Arrays) -> list[Claim]:
    kernel, every = found["kernel_by_length"][..., -1, :], np.arange(len(DOMAINS))
    own, matrix = kernel[:, every, every], kernel.mean(axis=3)
    among_four = matrix[:, :-1, :-1][:, ~np.eye(len(DOMAINS) - 1, dtype=bool)]
    shipped = found["shipped_by_length"][..., -1, 1].mean(axis=2)
    return [
        *(
            Claim(
                f"The TD loss converges at {level} noise, on the {which} domain",
                "TD loss",
                summary(own[:, :, i, 0], axis=1),
                at_most=_CONVERGED,
                tests=_TO_LESS_NOISE,
            )
            for i, level in enumerate(TEST_NOISE)
            for which, summary in _SUMMARIES.items()
        ),
        *(
            Claim(
                f"It converges across the first four domains, for the {which} pair",
                "TD loss",
                summary(among_four[..., 0], axis=1),
                at_most=_CONVERGED,
                tests=_ACROSS,
            )
            for which, summary in _SUMMARIES.items()
        ),
        Claim(
            "Transfer to button-press fails",
            "median TD loss under the others' weights",
            np.median(matrix[:, :-1, -1, 0], axis=1),
            at_least=_CONVERGED,
            tests=BUTTON_PRESS,
        ),
        Claim(
            "The transferred values are accurate",
            "value error of the worst pair",
            among_four[..., 1].max(axis=1),
            at_most=_ACCURATE,
        ),
        Claim(
            "The shipped weights beat those trained on the domain itself",
            "ratio of value errors on the median domain",
            np.median(shipped / own[..., 1].mean(axis=2), axis=1),
            at_most=1,
        ),
    ]


def _of_linearity(found: Arrays) -> list[Claim]:
    """Both have the same training, and are measured on their median domain."""

    def measured(name: str, depth: int, measure: int = 0) -> Any:
        scores = found[f"{name}_by_depth"][..., _DEPTHS.index(depth), measure]
        return np.median(scores.mean(axis=2), axis=1)

    loss, deepest = "TD loss on the median domain", _DEPTHS[-1]
    return [
        Claim(
            f"With the same training, the linear model does not converge at {_LAYERS} layers",
            loss,
            measured("linear", _LAYERS),
            at_least=_CONVERGED,
            tests=_NOT_LINEAR,
        ),
        Claim(
            f"Untrained, the linear model does not converge at {deepest:,} layers",
            loss,
            measured("untrained linear", deepest),
            at_least=_CONVERGED,
            tests=_NOT_LINEAR,
        ),
        Claim(
            f"With that training, the kernel model converges at {_LAYERS} layers",
            loss,
            measured("kernel", _LAYERS),
            at_most=_CONVERGED,
        ),
        *(
            Claim(
                f"Untrained, the {name} model converges at {depth:,} layers",
                loss,
                measured(f"untrained {name}", depth),
                at_most=_CONVERGED,
            )
            for name, depth in (("kernel", _LAYERS), ("linear", _LAYERS), ("kernel", deepest))
        ),
        Claim(
            f"Untrained, the linear one is less accurate at {deepest:,} layers",
            "ratio of value errors on the median domain",
            measured("untrained linear", deepest, 1) / measured("untrained kernel", deepest, 1),
            at_least=1.5,
        ),
    ]


def _figure(found: Arrays, lengths: list[int]) -> Figure:
    figure, axes = panels(4, rows=1 + len(DOMAINS), height=2.9)
    for panel, (name, m) in zip(axes, product(_KERNELS, range(2)), strict=False):
        rows = found[f"{name}_by_length"], found["shipped_by_length"][:, None]
        matrix = np.median(np.concatenate(rows, axis=1)[..., -1, m].mean(axis=3), axis=0)
        number_grid(panel, matrix, [*DOMAINS, "shipped"], DOMAINS, f"{name}: {MEASURES[m]}")
        panel.set(xlabel="tested on", ylabel="trained on")
    cells = product(range(len(DOMAINS)), ("layers", "context length"), range(2))
    for i, (panel, (target, label, m)) in enumerate(zip(axes[4:], cells, strict=True)):
        if label == "layers":
            names = [*_KERNELS, *(f"untrained {name}" for name in _KERNELS)]
            x, curves = _DEPTHS, {name: found[f"{name}_by_depth"][:, target] for name in names}
        else:
            trained = found["kernel_by_length"][:, :, target]
            x, curves = lengths, {f"from {d}": trained[:, k] for k, d in enumerate(DOMAINS)}
            curves["shipped"] = found["shipped_by_length"][:, target]
        for name, scores in curves.items():
            band(panel, x, scores[..., m].mean(axis=1), name if i in (0, 2) else None)
        limits = (1e-4, 3) if m == 0 else (0.005, 5)
        panel.set(xlabel=label, ylabel=MEASURES[m], xscale="log", yscale="log", ylim=limits)
        panel.set_title(f"on {DOMAINS[target]}", fontsize="medium")
    return figure
