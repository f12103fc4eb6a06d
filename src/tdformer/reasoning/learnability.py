"""The separation condition, computed exactly for any size.

At the start attention is uniform, so a token sees only how many of its visible bits are +1. The
distribution of that count is all that passes from one level to the next.
"""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.stats import binom

from tdformer.reasoning.gates import PAIRS, Gate
from tdformer.reasoning.task import BooleanTask
from tdformer.support.checks import require

Floats = NDArray[np.float64]


class Separation(NamedTuple):
    """`margins` has E[γ^child − γ^other] for each level, at its least. Infinite with no other."""

    margins: tuple[float, ...]

    @property
    def learnable(self) -> bool:
        return min(self.margins) > 0


def separation(task: BooleanTask, inputs: Literal["sampled", "true"] = "sampled") -> Separation:
    """Whether the masked model's first gradient prefers each token's children to other positions.

    A small margin is learnable too, but takes many samples.

    Args:
        inputs: what a level reads. "sampled" is the untrained model's own chain, as in RL. "true"
            is the right chain, as in fine-tuning once earlier levels are learned.
    """
    require("task", task, isinstance(task, BooleanTask), "a BooleanTask")
    require("inputs", inputs, inputs in ("sampled", "true"), "'sampled' or 'true'")
    serial = _true_serial if inputs == "true" else _serial
    margins = _tree(task, inputs == "true") if task.shape == "tree" else serial(task)
    return Separation(tuple(2 / (task.k - 1) * margin for margin in margins))


def _tree(task: BooleanTask, true_inputs: bool) -> Iterator[float]:
    m, share = task.d, 0.5
    counts = binom.pmf(np.arange(m + 1), m, share)
    for level in task._layout.levels:
        chance, slope = _activation(task.gate, (2 * np.arange(m + 1) - m) / m)
        yield _sum(counts * slope * _contrast_among(task.gate, m))
        m = level.stop - level.start
        if true_inputs:
            odds = {1: share, -1: 1 - share}
            share = sum(odds[a] * odds[b] for a, b, output in _table(task.gate) if output > 0)
            counts = binom.pmf(np.arange(m + 1), m, share)
        else:
            counts = binom.pmf(np.arange(m + 1)[:, None], m, chance) @ counts


def _serial(task: BooleanTask) -> Iterator[float]:
    """A later token's children are the token before it and one input. The weaker one counts."""
    d, plus = task.d, np.arange(task.d + 1)
    counts = binom.pmf(plus, d, 0.5)
    chance, slope = _activation(task.gate, (2 * plus - d) / d)
    yield _sum(counts * slope * _contrast_among(task.gate, d))
    reads = {a: _activation(task.gate, (2 * plus - d + a) / (d + 1)) for a in (-1, 1)}
    for _ in range(task.k - 2):
        previous, terms = {1: chance, -1: 1 - chance}, []
        for a, b, output in _table(task.gate):
            weight = counts * previous[a] * _share(plus, d, b) * reads[a][1] * output
            other = (2 * plus - d - b) / (d - 1)
            terms.append([weight * (a - other), weight * (b - other)])
        yield min(_sum(child) for child in np.sum(terms, axis=0))
        chance = previous[1] * reads[1][0] + previous[-1] * reads[-1][0]


def _true_serial(task: BooleanTask) -> Iterator[float]:
    """Here the bits that the chain has taken bear on a token's label too, each in its own way.

    `sums[p, y, c]` is E[x_p] over the cases where the chain stands at y with c bits of +1 taken.
    Row 0 has 1 in place of x_p.
    """
    d, table = task.d, _table(task.gate)
    yield next(_serial(task))
    sums = np.array([[[0.5, 0], [0, 0.5]], [[-0.5, 0], [0, 0.5]]])
    for taken in range(2, task.k):
        before, sums = sums / 2, np.zeros((taken + 1, 2, taken + 1))
        for y, b, output in table:
            old = before[:, int(y > 0)]
            sums[:, int(output > 0), int(b > 0) :][:, :taken] += np.vstack([old, b * old[0]])
        rest, terms = np.arange(d - taken), []
        odds = binom.pmf(rest, rest[-1], 0.5)
        for y, b, output in table:
            plus = np.arange(taken + 1)[:, None] + (b > 0) + rest
            slope = _activation(task.gate, (2 * plus - d + y) / (d + 1))[1] * odds * output / 2
            own, pull = sums[:, int(y > 0)], slope.sum(axis=1)
            unused = [own[0] * (slope @ (2 * rest / rest[-1] - 1))] if rest[-1] else []
            terms.append([y * own[0] * pull, b * own[0] * pull, *(own[1:] * pull), *unused])
        previous, new, *others = np.concatenate(terms, axis=1)
        yield min(_sum(np.r_[child, -other]) for child in (previous, new) for other in others)


def _contrast_among(gate: Gate, m: int) -> Floats:
    """E[φ₂(a, b) (a − another bit)] for each count of +1 among m exchangeable bits."""
    if m == 2:
        return np.full(m + 1, np.nan)
    plus, total = np.arange(m + 1), np.zeros(m + 1)
    for a, b, output in _table(gate):
        both = _share(plus, m, a) * _share(plus - (a > 0), m - 1, b)
        total += both * output * (a - (2 * plus - m - a - b) / (m - 2))
    return total


def _share(plus: NDArray[np.int64], m: int, bit: int) -> Floats:
    return (plus if bit > 0 else m - plus) / m


def _sum(terms: Floats) -> float:
    """Terms that cancel to within rounding give 0."""
    total = float(terms.sum())
    return (
        math.inf if math.isnan(total) else total * (abs(total) > 1e-12 * float(np.abs(terms).sum()))
    )


def _table(gate: Gate) -> list[tuple[int, int, float]]:
    outputs = gate.combine(*torch.tensor(PAIRS, dtype=torch.float64).T).tolist()
    return [(int(a), int(b), output) for (a, b), output in zip(PAIRS, outputs, strict=True)]


def _activation(gate: Gate, means: Floats) -> tuple[Floats, Floats]:
    chance, slope = gate.chance_and_slope(torch.from_numpy(means))
    return chance.clamp(0, 1).numpy(), slope.numpy()
