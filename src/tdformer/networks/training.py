"""Training an ensemble.

Member k never trains on fold k, and keeps the weights that did best there.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tdformer.networks.ensemble import Ensemble
from tdformer.networks.losses import Loss, at_rows
from tdformer.networks.soap import Soap
from tdformer.support.devices import CPU, moved
from tdformer.support.parallel import on_one_thread, side_by_side, stop_if_cancelled
from tdformer.support.progress import progress_bar

WIDTH = 64  # of a hidden layer; enough for a few columns
BATCH_ROWS = 256  # a step's products then cost about as much as its optimiser's
_LEARNING_RATE = 0.01  # twice that fits no better, and four times diverges
_WEIGHT_DECAY = 0.03  # smooths the networks away from the log; 0.1 blurs the fit
_WARM_UP_STEPS = 25

_HELD_OUT_ROWS = 2000  # a mean over them is good to 2% of its spread
_STEPS_PER_ROUND = 25  # checks come after whole rounds; a small log is overfitted within a few
_MOST_CHECKS = 60
_LEAST_PATIENCE = 3  # checks in which the held-out loss must fall by the least gain
_LEAST_GAIN = 0.01  # about that share of the error

_LEAST_SHARE = 0.1  # of the steps, when training goes on; fewer would not regain what they stir up
_RELEARNING = 0.25  # a held-out loss this much above the earlier one calls for training in full
_WEIGHTS_STREAM, _ROWS_STREAM = 7, 8


@dataclass(frozen=True, kw_only=True)
class Problem:
    """A problem is what an ensemble learns.

    Attributes:
        name: shown with its progress, and its key among earlier networks.
        inputs: (rows, inputs), on the trainer's device, as are the tensors of the `loss`.
        fold: that of each row, on the CPU.
        weights: rows are drawn in proportion to these. None if all count alike.
        sizes: the widths of the layers after the inputs.
        steps: the most that the members take together.
        held_out_parts: the held-out loss is the median over so many stretches of a fold. One
            episode where no other fold has been would otherwise end a member's training.
        members_apart: each member is trained by itself, and so can have a core of its own.
    """

    name: str
    inputs: Tensor
    fold: Tensor
    weights: Tensor | None = None
    sizes: list[int]
    loss: Loss
    members: int
    steps: int
    batch_rows: int = BATCH_ROWS
    held_out_parts: int = 1
    members_apart: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class Trainer:
    """A trainer makes networks, from scratch or from those of an earlier fit.

    Attributes:
        earlier: by name, the networks of a fit to the first rows of this log.
        new_share: the share of the rows that came after those.
    """

    seed: int = 0
    device: torch.device = CPU
    progress: bool = False
    earlier: Mapping[str, Ensemble] = field(default_factory=dict)
    new_share: float = 0.0

    def train(self, problem: Problem) -> Ensemble:
        steps = problem.steps // problem.members
        sizes = [problem.inputs.shape[1], *problem.sizes]
        start = Ensemble.drawn(problem.members, sizes, self.rng(_WEIGHTS_STREAM))
        earlier = self.earlier.get(problem.name)
        if earlier and earlier.loss is not None and earlier.shapes == start.shapes:
            share = max(self.new_share, _LEAST_SHARE) if self.new_share else 0.0
            start = self._trained(problem, earlier, math.ceil(share * steps), pace=share**0.5)
            # New rows may be unlike the old, or the columns may now be scaled in another way.
            if start.loss is not None and start.loss <= earlier.loss + _RELEARNING:
                return start
        return self._trained(problem, start, steps, pace=1.0)

    def rng(self, *stream: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, *stream])

    def _trained(self, problem: Problem, start: Ensemble, steps: int, pace: float) -> Ensemble:
        start = moved(start, self.device)
        groups = [range(problem.members)]
        if problem.members_apart:
            groups = [range(member, member + 1) for member in range(problem.members)]
        title = f"Fitting the {problem.name}"
        # Training magnifies rounding, which would otherwise depend on the number of threads.
        with on_one_thread(), progress_bar(title, steps * len(groups), self.progress) as advance:
            jobs = [
                partial(
                    _train_members,
                    problem,
                    start[members.start : members.stop],
                    members,
                    _Schedule(steps, pace),
                    self.rng(_ROWS_STREAM, members.start),
                    advance,
                )
                for members in groups
            ]
            parts = side_by_side(jobs, self.device)
        layers = zip(*(part.layers for part in parts), strict=True)
        loss = sum(part.loss or 0.0 for part in parts) / len(parts)
        return Ensemble(tuple(torch.cat(layer) for layer in layers), loss)


class _Schedule:
    """The rate is level until the held-out loss levels off, or half of the steps are done.

    It then falls to 0 over as many steps again.
    """

    def __init__(self, steps: int, pace: float) -> None:
        self.last_step = steps
        self._pace = pace
        self._steps_per_check = _STEPS_PER_ROUND * max(
            round(steps / _STEPS_PER_ROUND / _MOST_CHECKS), 1
        )
        self._losses: list[float] = []

    def rate(self, step: int) -> float:
        rising = step / _WARM_UP_STEPS
        falling = 2 * (1 - step / self.last_step)
        return self._pace * _LEARNING_RATE * min(rising, 1, falling)

    def is_check(self, step: int) -> bool:
        return step % self._steps_per_check == 0 or step == self.last_step

    def record(self, step: int, loss: float) -> None:
        """Take in the lowest held-out loss so far, and end sooner if it has levelled off."""
        losses = self._losses
        losses.append(loss)
        patience = max(_LEAST_PATIENCE, len(losses) // 4)  # progress slows as training goes on
        if len(losses) <= patience or losses[-1 - patience] - loss >= _LEAST_GAIN:
            return
        # A lower rate gains nothing where noise is all that is left.
        only_noise_is_left = losses[len(losses) // 2] - loss < _LEAST_GAIN
        self.last_step = step if only_noise_is_left else min(self.last_step, 2 * step)


class _Rows:
    """It draws some members' rows: those to train on, and those that each has held out."""

    def __init__(self, problem: Problem, members: range, rng: np.random.Generator) -> None:
        self._rng = rng
        self._device = problem.inputs.device
        self._weights = None if problem.weights is None else problem.weights.numpy()
        every = np.arange(len(problem.fold))
        in_fold = [problem.fold.numpy() == member for member in members]
        self._trained_on = [every if own.all() else every[~own] for own in in_fold]
        self._held_out = [every[own] if own.any() else every for own in in_fold]

    def batches(self, steps: int, batch_rows: int) -> Tensor:
        """Return the rows of that many steps, (steps, members, batch_rows)."""
        each = [self._drawn(rows, (steps, batch_rows)) for rows in self._trained_on]
        return torch.from_numpy(np.stack(each, axis=1)).to(self._device)

    def held_out(self) -> Tensor:
        """Return the rows to judge by, in order, (members, N)."""
        if self._weights is None:
            count = min(max(map(len, self._held_out)), _HELD_OUT_ROWS)
            each = [np.resize(self._rng.permutation(rows), count) for rows in self._held_out]
        else:
            each = [self._drawn(rows, (_HELD_OUT_ROWS,)) for rows in self._held_out]
        return torch.from_numpy(np.sort(each, axis=1)).to(self._device)

    def _drawn(self, rows: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        if self._weights is None or not (total := self._weights[rows].sum()):
            return self._rng.choice(rows, shape)
        return self._rng.choice(rows, shape, p=self._weights[rows] / total)


@torch.no_grad()
def _train_members(
    problem: Problem,
    start: Ensemble,
    members: range,
    schedule: _Schedule,
    rng: np.random.Generator,
    advance: Callable[[int], None],
) -> Ensemble:
    """Train those members. What is judged and kept is a running average of their weights."""
    rows = _Rows(problem, members, rng)
    held_out = rows.held_out()
    held_out_inputs = at_rows(problem.inputs, held_out)

    def held_out_losses(network: Ensemble) -> Tensor:
        outputs = network(held_out_inputs).tensor_split(problem.held_out_parts, dim=1)
        stretches = held_out.tensor_split(problem.held_out_parts, dim=1)
        return torch.stack(list(map(problem.loss, outputs, stretches))).median(dim=0).values

    network, average, best = start.copy(), start.copy(), start.copy()
    optimisers = [Soap(layer) for layer in network.layers]
    lowest = held_out_losses(best)
    schedule.record(0, float(lowest.mean()))
    step = 0
    while step < schedule.last_step:
        stop_if_cancelled()
        count = min(_STEPS_PER_ROUND, schedule.last_step - step)
        for batch in rows.batches(count, problem.batch_rows):
            step += 1
            activations = network.activations(at_rows(problem.inputs, batch))
            slopes = problem.loss.slopes(activations[-1], batch)
            gradients = network.gradients(activations, slopes)
            for optimiser, gradient in zip(optimisers, gradients, strict=True):
                optimiser.step(gradient, schedule.rate(step), _WEIGHT_DECAY)
            for mean, layer in zip(average.layers, network.layers, strict=True):
                mean.lerp_(layer, 1 / math.sqrt(step))
        advance(count)
        if schedule.is_check(step):
            losses = held_out_losses(average)
            has_improved = (losses < lowest)[:, None, None]
            for kept, mean in zip(best.layers, average.layers, strict=True):
                kept.copy_(mean.where(has_improved, kept))
            lowest = lowest.fmin(losses)
            schedule.record(step, float(lowest.mean()))
    return replace(best, loss=float(lowest.mean()))
