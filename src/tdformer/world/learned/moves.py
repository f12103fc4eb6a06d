"""The next observation, given that the episode goes on.

A predictor gives a location and a scale for each learned number, and chances for each label.
Noise is drawn from the log's own standardised residuals.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tdformer.networks.ensemble import Ensemble
from tdformer.networks.losses import CrossEntropy, at_rows
from tdformer.settings.thresholds import LEAST_ERROR
from tdformer.world.learned.closed_form import ClosedForm
from tdformer.world.learned.columns import Columns

_LOG_SCALES = (-9.0, 3.0)  # the least and the most
_SCALE_WEIGHT = 0.2  # of the scales' loss, beside the locations'
_NOISE_ROWS = 20_000


class Outputs(NamedTuple):
    """The networks' outputs, in their parts. Each is (..., N, its own width).

    The `logits` of each label are added to those of the counted changes.
    """

    location: Tensor
    log_scale: Tensor
    logits: list[Tensor]

    @classmethod
    def split(cls, outputs: Tensor, columns: Columns) -> "Outputs":
        widths = output_widths(columns)
        location, log_scale, *logits = outputs[..., : sum(widths)].split_with_sizes(widths, dim=-1)
        # Operations on a few columns of a wider array are several times slower.
        return cls(location.contiguous(), log_scale.contiguous().clamp(*_LOG_SCALES), logits)


def output_widths(columns: Columns) -> list[int]:
    numbers = len(columns.learned)
    return [numbers, numbers, *map(len, columns.labels)]


@dataclass(frozen=True, eq=False, kw_only=True)
class Noise:
    """Noise has a row for each of some logged steps.

    A row is drawn whole, which keeps the tails and what the columns have in common.

    Attributes:
        learned: the learned numbers' residuals, over their scales.
        plain: the standardised moves of the plain numbers.
        quantiles: where each label fell among its chances, from 0 to 1.
        real_share: how much of `learned` is taken as the world's own noise. Where the members
            disagree unusually, as at an impact, the rest is their error, and would shake others.
        largest_scale: of those at logged steps. Away from the log, the networks' own mean nothing.
    """

    learned: Tensor
    plain: Tensor
    quantiles: Tensor
    real_share: Tensor
    largest_scale: Tensor

    @classmethod
    def fit(
        cls,
        columns: Columns,
        each_member: Tensor,
        now: Tensor,
        after: Tensor,
        rng: np.random.Generator,
    ) -> "Noise":
        """`each_member` has the networks' outputs at those steps, (members, N, outputs)."""
        outputs = Outputs.split(each_member.mean(dim=0), columns)
        scale = outputs.log_scale.exp()
        residuals = (columns.learned.standardised(now, after) - outputs.location) / scale
        is_measured = columns.is_measured(after)[:, columns.learned.columns]
        for own, measured in zip(residuals.T, is_measured.T, strict=True):
            if measured.any():  # a carried cell has no residual, and takes that of a measured one
                own[~measured] = torch.from_numpy(rng.choice(own[measured], int((~measured).sum())))

        gaps = (Outputs.split(each_member, columns).location - outputs.location) / scale
        freedom = max((len(each_member) - 1) * len(columns.learned), 1)
        unsureness = 1 + 2 * gaps.square().sum(dim=(0, 2)) / freedom

        quantiles = torch.empty(len(now), len(columns.labels))
        for k, chances in enumerate(_chances(columns, outputs, now)):
            logged = columns.labels[k].index(after)[:, None]
            lots = torch.from_numpy(rng.random(logged.shape)).float()
            up_to = chances.cumsum(dim=1).gather(1, logged)
            quantiles[:, k] = (up_to - lots * chances.gather(1, logged))[:, 0]
        return cls(
            learned=residuals,
            plain=columns.plain.standardised(now, after),
            quantiles=quantiles,
            real_share=(unsureness.median() / unsureness).clamp(max=1).sqrt(),
            largest_scale=scale.amax(dim=0),
        )


def noise_rows(count: int, weights: Tensor | None, rng: np.random.Generator) -> Tensor:
    """Choose the steps whose residuals are the noise, in proportion to their weights."""
    if weights is None:
        return torch.from_numpy(rng.permutation(count)[:_NOISE_ROWS])
    evenly = (torch.arange(_NOISE_ROWS) + rng.random()) * (weights.sum() / _NOISE_ROWS)
    return torch.searchsorted(weights.cumsum(dim=0), evenly).clamp(max=count - 1)


@dataclass(frozen=True, eq=False)
class Moves:
    """Moves lead from an observation to the next. Without `noise`, none can be drawn."""

    columns: Columns
    predictor: Ensemble | ClosedForm
    noise: Noise | None = None

    def expected(self, outputs: Outputs, now: Tensor) -> Tensor:
        """Return the next observation's numbers with no noise. Labels stay as they are."""
        learned, plain = self.columns.learned, self.columns.plain
        after = now.index_copy(1, learned.columns, learned.moved(now, outputs.location))
        if len(plain):
            after.index_copy_(1, plain.columns, plain.moved(now, torch.zeros(())))
        return after

    def drawn(self, outputs: Outputs, now: Tensor, draws: Tensor, in_full: Tensor) -> Tensor:
        """Return the next observation, with the row of the noise that each draw picks.

        Where `in_full` (N,) is 1, all of a residual is taken as real.
        """
        noise = self.noise
        assert noise
        rows = (draws * len(noise.learned)).long()
        share = noise.real_share.index_select(0, rows).maximum(in_full)
        scale = outputs.log_scale.exp().minimum(noise.largest_scale).mul_(share[:, None])
        learned = torch.addcmul(outputs.location, scale, noise.learned.index_select(0, rows))
        labels = self._drawn_labels(outputs, now, rows)
        return self._observation(now, learned, noise.plain.index_select(0, rows), labels)

    def replayed(
        self, outputs: Outputs, now: Tensor, draws: Tensor, learned: Tensor, plain: Tensor
    ) -> Tensor:
        """Return the next observation, with those misses of the numbers. Labels are drawn."""
        assert self.noise
        labels = self._drawn_labels(outputs, now, (draws * len(self.noise.learned)).long())
        return self._observation(now, outputs.location + learned, plain, labels)

    def typical(self, outputs: Outputs, now: Tensor) -> Tensor:
        """Return the next observation with no noise, and with the likeliest labels."""
        labels = [chances.argmax(dim=1) for chances in _chances(self.columns, outputs, now)]
        return self._observation(now, outputs.location, torch.zeros(()), labels)

    def disagreement(self, each_member: Tensor) -> Tensor:
        """Return how far the members' locations and logits are apart, (N,)."""
        location, _, logits = Outputs.split(each_member, self.columns)
        answers = torch.cat([location, *(x - x.mean(dim=2, keepdim=True) for x in logits)], dim=2)
        gaps = answers.sub_(answers.mean(dim=0))
        # The root has no gradient at 0.
        return gaps.square_().sum(dim=0).sum(dim=1).clamp_(min=1e-30).sqrt_()

    def _drawn_labels(self, outputs: Outputs, now: Tensor, rows: Tensor) -> list[Tensor]:
        assert self.noise
        return [
            (chances.cumsum(dim=1)[:, :-1] < self.noise.quantiles[rows, k, None]).sum(dim=1)
            for k, chances in enumerate(_chances(self.columns, outputs, now))
        ]

    def _observation(
        self, now: Tensor, learned: Tensor, plain: Tensor, labels: list[Tensor]
    ) -> Tensor:
        """Put together standardised moves of both kinds of number, and the places of labels."""
        columns = self.columns
        numbers = columns.constraints(columns.learned.moved(now, learned))
        after = now.index_copy(1, columns.learned.columns, columns.learned.rounded(numbers))
        if len(columns.plain):
            numbers = columns.plain.rounded(columns.plain.moved(now, plain))
            after.index_copy_(1, columns.plain.columns, numbers)
        for label, index in zip(columns.labels, labels, strict=True):
            after[:, label.column] = label.values[index]
        return after.where(columns.is_measured(after), now) if columns.carries else after


def _chances(columns: Columns, outputs: Outputs, now: Tensor) -> list[Tensor]:
    """Return the chances of each label's next value, (N, values)."""
    return [
        (logits + label.logits[label.index(now)]).softmax(dim=1)
        for label, logits in zip(columns.labels, outputs.logits, strict=True)
    ]


class MoveLoss:
    """It adds up the logarithm of each column's mean error, so that all gains count alike.

    A number's error is |e| + e². The first keeps a rare impact from blurring the smooth moves. The
    second takes over where errors are large, so that under noise the location is about the mean.
    The scale has the loss of a Laplace distribution, which does not move the location.
    """

    def __init__(self, columns: Columns, now: Tensor, after: Tensor, device: torch.device) -> None:
        self._columns = columns
        self._targets = columns.learned.standardised(now, after).to(device)
        self._is_measured = None
        if columns.carries:
            is_measured = columns.is_measured(after)[:, columns.learned.columns]
            self._is_measured = is_measured.float().to(device)
        self._of_labels = [
            CrossEntropy(
                labels=label.index(after).to(device),
                logits=label.logits[label.index(now)].to(device),
                floor=LEAST_ERROR,
            )
            for label in columns.labels
        ]
        self._unit = math.sqrt(max(len(columns.learned) + len(columns.labels), 1))

    def __call__(self, outputs: Tensor, rows: Tensor) -> Tensor:
        location, log_scale, logits = Outputs.split(outputs, self._columns)
        sizes = (location - at_rows(self._targets, rows)).abs()
        shares = self._shares(rows)
        total = self._mean_errors(sizes, shares).log().sum(dim=(1, 2))
        laplace = (sizes + LEAST_ERROR / 10) * (-log_scale).exp() + log_scale
        total += _SCALE_WEIGHT * (shares * laplace).sum(dim=(1, 2))
        for loss, own in zip(self._of_labels, logits, strict=True):
            total += loss(own, rows)
        return total / self._unit

    def slopes(self, outputs: Tensor, rows: Tensor) -> Tensor:
        location, log_scale, logits = Outputs.split(outputs, self._columns)
        errors = location - at_rows(self._targets, rows)
        sizes = errors.abs()
        shares = self._shares(rows)
        of_location = errors.sign().add_(errors, alpha=2)
        of_location *= shares / self._mean_errors(sizes, shares)
        of_scale = 1 - (sizes + LEAST_ERROR / 10) * (-log_scale).exp()
        # Once it is clamped, a scale no longer moves the loss.
        of_scale *= (log_scale - _LOG_SCALES[0]).mul_(_LOG_SCALES[1] - log_scale).sign_()
        of_scale *= _SCALE_WEIGHT * shares
        of_labels = [loss.slopes(x, rows) for loss, x in zip(self._of_labels, logits, strict=True)]
        unused = torch.zeros_like(outputs[..., sum(output_widths(self._columns)) :])
        return torch.cat([of_location, of_scale, *of_labels, unused], dim=2).div_(self._unit)

    def _shares(self, rows: Tensor) -> Tensor | float:
        """Return each cell's share in its column's mean. A carried cell has none."""
        if self._is_measured is None:
            return 1 / rows.shape[1]
        is_measured = at_rows(self._is_measured, rows)
        return is_measured / is_measured.sum(dim=1, keepdim=True).clamp(min=1)

    @staticmethod
    def _mean_errors(sizes: Tensor, shares: Tensor | float) -> Tensor:
        errors = torch.addcmul(sizes, sizes, sizes).mul_(shares)
        return errors.sum(dim=1, keepdim=True) + LEAST_ERROR
