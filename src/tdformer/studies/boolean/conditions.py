"""One setting of the laboratory, run on every seed."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from tdformer.reasoning import (
    AND,
    OR,
    PARITY,
    BooleanTask,
    BooleanTransformer,
    Gate,
    PolicyGradient,
    SignUpdate,
    Supervised,
    train,
)
from tdformer.reasoning.layout import Shape
from tdformer.reasoning.training import Optimiser
from tdformer.studies.claims import Claim
from tdformer.studies.experiments import Arrays, Setup, stacked
from tdformer.support.parallel import in_parallel

GATES = (PARITY, AND, OR)
D, K, STEP_SIZE = 20, 16, 3.0
LEARNED = 0.45  # attention on each of a token's two children
GUARDED_SIGN, PLAIN_SIGN = SignUpdate(STEP_SIZE), SignUpdate(STEP_SIZE, 0)


@dataclass(frozen=True)
class Condition:
    gate: Gate
    learner: PolicyGradient | Supervised
    updates: int = 1
    shape: Shape = "tree"
    masked: bool = True
    freeze: bool = True
    rule: SignUpdate | Optimiser = GUARDED_SIGN
    samples: int | None = 2**18
    size: tuple[int, int] = (D, K)


def run_conditions(setup: Setup, conditions: Mapping[str, Condition]) -> dict[str, Arrays]:
    jobs = list(product(conditions.values(), setup.seeds))
    rows = in_parallel("Training", partial(_run, setup), jobs, progress=setup.progress)
    count = len(setup.seeds)
    return {name: stacked(rows[i * count : (i + 1) * count]) for i, name in enumerate(conditions)}


def learned(claim: str, run: Arrays, holds: bool = True, **bearing: Any) -> Claim:
    """The claim that the last update leaves every token learned or, if not `holds`, does not."""
    right = np.minimum(
        (run["child_attention"][:, -1] >= LEARNED).mean(axis=1), run["accuracy"][:, -1]
    )
    measure = "lesser of tokens learned and chain accuracy"
    return (
        Claim(claim, measure, right, at_least=1, every_seed=True, **bearing)
        if holds
        else Claim(claim, measure, right, at_most=0.9, **bearing)
    )


def without_attention(runs: dict[str, Arrays]) -> dict[str, Arrays]:
    return {name: {k: x for k, x in run.items() if k != "attention"} for name, run in runs.items()}


def _run(setup: Setup, job: tuple[Condition, int]) -> dict[str, Any]:
    condition, seed = job
    task = BooleanTask(condition.gate, *condition.size, shape=condition.shape, seed=seed)
    model = BooleanTransformer(task.gate, task.d, task.k, shape=task.shape, masked=condition.masked)
    history = train(
        model,
        task,
        condition.learner,
        updates=condition.updates,
        samples=condition.samples and condition.samples // setup.pick(1, 4),
        rule=condition.rule,
        freeze=condition.freeze,
        seed=seed,
    )
    inputs = task.inputs(20_000, np.random.default_rng([seed, 2]))
    answers = model.generate(inputs)[:, -1] == task.sequences(inputs)[:, -1]
    return history._asdict() | {
        "children": task.children,
        "uniform_accuracy": answers.double().mean(),
    }
