"""The next observation, given that the episode goes on: a location and a scale for each number,
and chances for each label. Noise is drawn from the log's own standardised residuals."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from tdformer.evaluation.dynamics.columns import Labels, Numbers, Ties, walls_of
from tdformer.evaluation.dynamics.networks import Ensemble, Problem
from tdformer.settings.arguments import Settings
from tdformer.transitions.survey import Range

_LEAST_LOG_SCALE = -9.0


@dataclass(frozen=True, eq=False)
class Dynamics:
    """The networks give the `learned` numbers' locations, their log scales, and then the logits.

    Attributes:
        plain: the other numbers, which are exact or idle.
        carries: the second half of the columns flag those of the first that keep their last value.
        noise: for each logged move, the residuals of both over their scales, and labels' quantiles.
            A row is drawn whole, which keeps the tails and what the columns have in common.
        real: the share of each row that is taken as the world's own noise. Where members disagree
            unusually, as at an impact, the rest is their error, and would shake other states.
        largest_scale: of those at logged moves. Off the log, the networks' own mean nothing.
    """

    learned: Numbers
    plain: Numbers
    ties: Ties
    walls: Range
    labels: tuple[Labels, ...]
    carries: bool
    network: Ensemble
    noise: Tensor
    real: Tensor
    largest_scale: Tensor

    @classmethod
    def fit(
        cls,
        inputs: Tensor,
        now: Tensor,
        after: Tensor,
        fold: Tensor,
        idle: Tensor,
        are_names: list[bool],
        carries: bool,
        train: Callable[[Problem, Numbers], Ensemble],
        settings: Settings,
    ) -> "Dynamics":
        """Fit the dynamics.

        `now` and `after` hold the latest observation only. `train` is told what is learned.
        """
        tuning, device, labels, amounts = settings.tuning, inputs.device, [], []
        for i, is_name in enumerate(are_names):
            values = torch.from_numpy(np.unique(torch.cat([now[:, i], after[:, i]])))
            few = is_name or len(values) <= tuning.few_values
            if few and (now[:, i] != after[:, i]).any():
                labels.append(Labels.of(i, values, now, after))
            else:
                amounts.append(i)
        columns = torch.tensor(amounts, dtype=torch.int64)
        numbers = Numbers.of(columns, now, after, 0)
        is_plain = idle[columns] | (numbers.spread == 0)
        learned = Numbers.of(columns[~is_plain], now, after, tuning.forgetful)
        plain = numbers[is_plain]
        targets, is_new = learned.standardised(now, after), _is_new(after, learned.columns, carries)
        before, chosen = ([x.index(states) for x in labels] for states in (now, after))
        counted = [x.logits[index] for x, index in zip(labels, before, strict=True)]

        outputs = 2 * targets.shape[1] + sum(len(x.values) for x in labels)
        is_large = len(now) * targets.shape[1] >= tuning.wide_from
        sizes = [tuning.network_width * (1 + is_large)] * tuning.network_depth + [max(outputs, 1)]
        bases, indices = ([x.to(device) for x in each] for each in (counted, chosen))
        loss = partial(
            _loss, targets.to(device), is_new.float().to(device), bases, indices, tuning.least_error
        )
        least, most = tuning.training
        work = min(least + len(now) // tuning.rows_per_step, most)
        network = train(Problem("dynamics", inputs, fold, sizes, loss, work), learned)

        rng = settings.rng(9)
        rows = torch.from_numpy(rng.permutation(len(now))[: tuning.pool_rows])
        ties, walls = (
            Ties.of(learned.columns, after, tuning),
            walls_of(after[:, learned.columns], tuning),
        )
        blank = cls(learned, plain, ties, walls, tuple(labels), carries, network, *[targets] * 3)
        each = network(inputs[rows]).cpu()
        location, scale, chances = blank._parts(each.mean(dim=0), now[rows])
        own = (targets[rows] - location) / scale
        for column, known in zip(own.T, is_new[rows].T, strict=True):
            if known.any():  # a carried cell has no residual, and takes that of a measured one
                column[~known] = torch.from_numpy(rng.choice(column[known], int((~known).sum())))
        noise = [own, plain.standardised(now[rows], after[rows])]
        spreads = (each[..., : own.shape[1]] / scale - location / scale).square().sum(dim=0)
        unsure = 1 + 2 * spreads.sum(dim=1) / max((len(each) - 1) * own.shape[1], 1)
        real = (unsure.median() / unsure).clamp(max=1).sqrt()
        for chance, index in zip(chances, chosen, strict=True):
            upto, own = (x.gather(1, index[rows, None]) for x in (chance.cumsum(dim=1), chance))
            noise.append(upto - own * torch.from_numpy(rng.random(own.shape)).float())
        return replace(
            blank, noise=torch.cat(noise, dim=1), real=real, largest_scale=scale.amax(dim=0)
        )

    def expected(self, outputs: Tensor, now: Tensor) -> Tensor:
        """Return the next observation's numbers without noise. Labels stay as they are."""
        after = now.clone()
        location = outputs[:, : len(self.learned.columns)]
        after[:, self.learned.columns] = self.learned.restored(now, location)
        after[:, self.plain.columns] = self.plain.restored(now, 0)
        return after

    def drawn(self, outputs: Tensor, now: Tensor, uniform: Tensor, in_full: Tensor) -> Tensor:
        """Return the next observation.

        Each `uniform` draw picks a row of the noise, maybe `in_full`.
        """
        location, scale, chances = self._parts(outputs, now)
        widths = [len(self.learned.columns), len(self.plain.columns), len(self.labels)]
        row = (uniform * len(self.noise)).long()
        noise, of_plain, quantiles = self.noise[row].split(widths, dim=1)
        noise = noise * self.real[row].maximum(in_full.float())[:, None]
        after = self.expected(location + scale.minimum(self.largest_scale) * noise, now)
        after[:, self.plain.columns] += self.plain.spread * of_plain
        self.ties.restore(after)
        learned = self.learned.columns
        after[:, learned] = after[:, learned].clamp(self.walls.low, self.walls.high)
        counts = torch.cat([x.columns[x.whole] for x in (self.learned, self.plain)])
        after[:, counts] = after[:, counts].round()
        for label, chance, quantile in zip(self.labels, chances, quantiles.T, strict=True):
            index = (chance.cumsum(dim=1)[:, :-1] < quantile[:, None]).sum(dim=1)
            after[:, label.column] = label.values[index]
        return after.where(_is_new(after, torch.arange(after.shape[1]), self.carries), now)

    def move(self, now: Tensor, after: Tensor) -> Tensor:
        """Return a move between observations, as standardised numbers and changes of labels."""
        changes = (
            one_hot(x.index(after), len(x.values)) - one_hot(x.index(now), len(x.values))
            for x in self.labels
        )
        return torch.cat([self.learned.standardised(now, after), *changes], dim=1)

    def disagreement(self, outputs: Tensor) -> Tensor:
        """Return the disagreement between the members' `outputs`, for each row.

        Scales do not count.
        """
        location, _, *logits = _split(outputs, len(self.learned.columns), self._counts)
        answers = torch.cat([location, *(x - x.mean(dim=2, keepdim=True) for x in logits)], dim=2)
        return (answers - answers.mean(dim=0)).square().sum(dim=(0, 2)).sqrt()

    def _parts(self, outputs: Tensor, now: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
        location, log_scale, *logits = _split(outputs, len(self.learned.columns), self._counts)
        pairs = zip(self.labels, logits, strict=True)
        chances = [(own + x.logits[x.index(now)]).softmax(dim=1) for x, own in pairs]
        return location, log_scale.exp(), chances

    @property
    def _counts(self) -> list[int]:
        return [len(label.values) for label in self.labels]


def _is_new(after: Tensor, columns: Tensor, carries: bool) -> Tensor:
    """Flag the cells of those columns that were measured, and not carried forward."""
    half = after.shape[1] // 2
    return ~(carries & (columns < half) & (after[:, (columns + half) % after.shape[1]] > 0))


def _split(outputs: Tensor, numbers: int, counts: list[int]) -> list[Tensor]:
    sizes = [numbers, numbers, *counts]
    location, log_scale, *logits = outputs[..., : sum(sizes)].split(sizes, dim=-1)
    return [location, log_scale.clamp(_LEAST_LOG_SCALE, 3), *logits]


def _loss(
    targets: Tensor,
    is_new: Tensor,
    counted: list[Tensor],
    chosen: list[Tensor],
    least: float,
    outputs: Tensor,
    rows: Tensor,
) -> Tensor:
    """Return the logarithm of each column's mean error, so that every column's gains count alike.

    Absolute errors keep a rare impact from blurring the smooth moves. Squares take over where
    errors are large, so that under noise the location is about the mean.
    """
    counts = [x.shape[1] for x in counted]
    location, log_scale, *logits = _split(outputs, targets.shape[1], counts)
    errors, shares = (location - targets[rows]).abs(), is_new[rows]
    shares = shares / shares.sum(dim=1, keepdim=True).clamp(min=1)
    total = ((shares * (errors + errors.square())).sum(dim=1) + least).log().sum(dim=1)
    laplace = (errors.detach() + least / 10) / log_scale.exp() + log_scale
    total = total + 0.2 * (shares * laplace).sum(dim=(1, 2))
    for own, base, index in zip(logits, counted, chosen, strict=True):
        surprise = -(own + base[rows]).log_softmax(dim=2).gather(2, index[rows][..., None])
        total = total + (surprise.mean(dim=(1, 2)) + least).log()
    return total / math.sqrt(max(targets.shape[1] + len(counts), 1))
