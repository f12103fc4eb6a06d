"""Train K, Q and V too, and not the step size and the temperature alone."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from tdformer.models import KernelTDTransformer
from tdformer.pretraining import pretrain
from tdformer.report.figures import number_grid, panels
from tdformer.studies.claims import Claim
from tdformer.studies.cross_domain import domains
from tdformer.studies.cross_domain.domains import DOMAINS, MEASURES, STATE_DIM, Test
from tdformer.studies.experiments import Findings, Setup, stacked
from tdformer.support.parallel import in_parallel
from tdformer.td import GaussianKernel

_LAYERS, _LEARNING_RATE = 16, 1e-3  # fewer layers, since each now has scores of its own


def free_weights(setup: Setup) -> Findings:
    """On the first domain. K, Q and V start as constructed, with the two scalars trained."""
    domains.collect_missing(setup)
    rows = in_parallel("Training", partial(_scores, setup), setup.seeds, progress=setup.progress)
    found = stacked(rows)
    means = {name: scores.mean(axis=2) for name, scores in found.items()}
    scalars, free = (scores[..., 1] for scores in means.values())
    claims = [
        Claim(
            f"Training K, Q and V lowers the value error on {where}",
            "its ratio to that with two scalars trained",
            np.median((free / scalars)[:, some], axis=1),
            at_most=0.9,
        )
        for where, some in (("their own domain", slice(1)), ("the median other", slice(1, None)))
    ]
    figure, axes = panels(2, height=2)
    for m, panel in enumerate(axes):
        medians = np.median([scores[..., m] for scores in means.values()], axis=1)
        number_grid(panel, medians, list(means), DOMAINS, MEASURES[m])
    return Findings(claims, {"axes": ["seed", "tested on", "noise", "measure"]} | found, figure)


def _scores(setup: Setup, seed: int) -> dict[str, Any]:
    source, recipe = domains.training_source(setup, DOMAINS[0], seed), domains.recipe(setup)
    train = partial(pretrain, source=source, seeds=[seed], device=setup.device)
    options: dict[str, Any] = {"kernel": GaussianKernel(), "dtype": torch.float32}
    scalars = train(KernelTDTransformer(STATE_DIM, _LAYERS, **options), recipe=recipe).models[seed]
    start = KernelTDTransformer(STATE_DIM, _LAYERS, masked=False, **options)
    start.load_state_dict(scalars.state_dict(), strict=False)
    gently = replace(recipe, tasks=1, learning_rate=_LEARNING_RATE, half_life=recipe.steps / 2)
    models = {"α and τ": scalars, "K, Q and V too": train(start, recipe=gently).models[seed]}
    tests = [[Test(task) for task in domains.test_tasks(setup, d, seed)] for d in DOMAINS]
    with torch.no_grad():
        return {
            name: [[x.score(model(x.context, x.queries)) for x in row] for row in tests]
            for name, model in models.items()
        }
