"""The columns from which keys are made: the state's own, and directions in it that matter.

Each is described by numbers that depend neither on its unit and sign nor on its place.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from tdformer.td.context import Context

_PRINCIPAL, _OF_VALUES, _OF_REWARDS = 8, 6, 3  # directions of each kind, at most
_RIDGE = 10.0  # transitions' worth, for the linear fits
_FLAT = 1e-6  # of the largest variance: a direction with less is only rounding
_KINDS = 5

# A column's features: its kind, shape, links to the outcomes, and part in the last gradients.
_SHAPES, _LINKS, _SLOPES = 3, 4, 7
COLUMN_FEATURES = _KINDS + _SHAPES + 2 * _LINKS + _SLOPES
DIRECTIONS, ENERGY = slice(1, 3), COLUMN_FEATURES - _SLOPES + 1


class Columns(NamedTuple):
    """`Columns` have `directions` of variance 1, (d, columns), each with a row of `features`."""

    directions: Tensor
    features: Tensor


@dataclass(frozen=True, eq=False)
class Stream:
    """A stream is what every block reads of a context.

    Attributes:
        targets: the rewards, returns and discounts of its sources, as unit vectors.
        base: the state's own columns, its principal ones, and the slopes of two linear fits.
    """

    context: Context
    covariance: Tensor
    targets: Tensor
    base: Columns
    mean: Tensor

    @classmethod
    def of(cls, context: Context) -> "Stream":
        states, source = context.states[context.is_source], context.is_source
        mean = states.mean(dim=0)
        covariance = (states - mean).T @ (states - mean) / len(states)
        level = context.rewards[source].mean() / (1 - context.discounts[source].mean() + 1e-9)
        returns = context.lambda_errors(level.expand(len(context)), 0.97)
        parts = [context.rewards, returns, context.discounts]
        targets = _unit(torch.stack(parts, dim=1)[source])

        variances, axes = torch.linalg.eigh(covariance)
        ridge = variances.clamp(min=0) + _RIDGE / len(states)
        slopes = axes @ (axes.T @ (states.T @ targets[:, :2]) / ridge[:, None])
        varies = (covariance.diagonal() > 0).nonzero()[:, 0]
        own = torch.eye(len(mean)).to(mean)[:, varies if len(varies) else [0]]
        principal = axes[:, variances > _FLAT * variances[-1]][:, -_PRINCIPAL:]
        blank = cls(context, covariance, targets, Columns(own, own), mean)
        return replace(blank, base=blank._described([own, principal, slopes], 0))

    def columns(self, last: tuple[Tensor, Tensor] | None) -> Columns:
        """Return the columns, given the last block's metric and its `Findings`' gradients."""
        directions, features = self.base
        if last is None:
            return Columns(directions, torch.nn.functional.pad(features, (0, _SLOPES)))
        metric, gradients = last
        inner = metric.T @ self.covariance @ metric
        found = [
            metric @ _leading(slopes, inner, count)
            for slopes, count in zip(gradients, (_OF_VALUES, _OF_REWARDS), strict=False)
        ]
        more = self._described(found, 3)
        directions = torch.cat([directions, more.directions], dim=1)
        features = torch.cat([features, more.features])

        # The change along a column with the others following it, and with the others held.
        following = metric.T @ self.covariance @ directions
        held = (metric.T @ directions / directions.square().sum(dim=0)).where(
            features[:, 0] > 0, following
        )
        grams = gradients.mT @ gradients
        grams, steps = (
            torch.cat([grams[:2], grams[2:].sum(0, True)]),
            torch.stack([following, held]),
        )
        energies = ((grams[:, None] @ steps) * steps).sum(dim=2).clamp(min=0)
        relative = energies[:2] / energies[:2].amax(dim=2, keepdim=True)
        noise = energies[2] / energies[0]
        slope = gradients[0].mean(dim=0) @ held
        curved = 1 - slope.square() * gradients.shape[1] / energies[0, 1]
        ratios = torch.cat([relative.flatten(0, 1), noise, curved[None]]).T.nan_to_num(1)
        return Columns(
            directions, torch.cat([features, (ratios.clamp(0, 100) + 1e-4).log() / 3], 1)
        )

    def _described(self, groups: list[Tensor], first_kind: int) -> Columns:
        context, directions = self.context, torch.cat(groups, dim=1)
        kinds = torch.cat([torch.full(x.shape[1:], k) for k, x in enumerate(groups, first_kind)])
        pulled = self.covariance @ directions
        variances = (directions * pulled).sum(dim=0)
        kept = (variances > _FLAT * directions.square().sum(dim=0)).cpu() | (kinds == 0)
        spread = variances[kept].sqrt().where(variances[kept] > 0, 1)
        directions, pulled = directions[:, kept] / spread, pulled[:, kept] / spread

        cells = (context.states - self.mean) @ directions
        goes_on = ((context.discounts > 0) & context.is_source.roll(-1)).nonzero()[:, 0]
        steps = cells[goes_on + 1] - cells[goes_on]
        speed = (steps.square().sum(dim=0) + 2e-3) / (len(steps) + 1e-3)
        shape = [speed + 1e-4, cells.square().square().mean(dim=0), pulled.square().sum(dim=0)]

        # Changes from step to step show a link to the rewards where slow columns only seem to.
        bent = (cells / 2).tanh_()
        paid = _unit((context.rewards[goes_on + 1] - context.rewards[goes_on])[:, None])
        links = cells.new_zeros(cells.shape[1], _LINKS)
        for term in (bent, bent.square()):
            links[:, :3] += (_unit(term[context.is_source]).T @ self.targets).square()
            links[:, 3:] += (_unit(term[goes_on + 1] - term[goes_on]).T @ paid).square()
        links = (len(self.targets) * links).log1p()
        base = 4 * self.base.features[:, _KINDS + _SHAPES :][:, :_LINKS] if first_kind else links
        shapes = torch.stack(shape, dim=1).clamp(min=1e-4).log() / 3
        features = [torch.eye(_KINDS)[kinds[kept]].to(cells), shapes, links / 4]
        return Columns(directions, torch.cat([*features, (links - base.amax(dim=0)) / 3], dim=1))


def _unit(columns: Tensor) -> Tensor:
    """Centre each column and give it a length of 1, or else 0."""
    centred = columns - columns.mean(dim=0)
    lengths: Tensor = centred.norm(dim=0)
    return centred / lengths.where(lengths > 1e-9 * columns.norm(dim=0), torch.inf)


def _leading(gradients: Tensor, covariance: Tensor, count: int) -> Tensor:
    """Return the uncorrelated directions along which a function changes most, from Σ ∇f ∇fᵀ."""
    energies, axes = torch.linalg.eigh(gradients.T @ gradients)
    root = axes * (energies / energies[-1]).nan_to_num(0).clamp(min=0).sqrt()
    shares, turns = torch.linalg.eigh(root.T @ covariance @ root)
    leading: Tensor = (root @ turns[:, shares > _FLAT * shares[-1]])[:, -count:]
    return leading
