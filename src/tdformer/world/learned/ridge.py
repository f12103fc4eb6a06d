"""Ridge regressions of several targets on one design, from its sums by fold."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

# For each row. Below the least, a column's rounding would pass for information.
_PENALTIES = torch.logspace(-7, 2, 19, dtype=torch.float64)
_LEAST_VARIANCE = 1e-4  # a target that is this exact is not worth a further column
_CAUTION = 2.0
_FREEDOM = 1.4  # neighbouring steps are alike, so a weight counts for more (Kim and Gu, 2004)


@dataclass(frozen=True, eq=False)
class Moments:
    """Moments are the weighted sums of products of a design X (N, p) and targets Y (N, k).

    X has a 1 appended, and the weights end with that constant's, which is not penalised.

    Attributes:
        gram: XᵀX in each fold, (folds, p + 1, p + 1).
        cross: XᵀY, (folds, p + 1, k).
        squares: the diagonal of YᵀY, (folds, k).
    """

    gram: Tensor
    cross: Tensor
    squares: Tensor

    @classmethod
    def of(
        cls, design: Tensor, targets: Tensor, fold: Tensor, folds: int, weights: Tensor | None
    ) -> "Moments":
        both = torch.cat([pad(design.double(), (0, 1), value=1), targets.double()], dim=1)
        if weights is not None:
            both *= weights.sqrt()[:, None]
        sums = torch.stack([(rows := both[fold == k]).T @ rows for k in range(folds)])
        size = design.shape[1] + 1
        squares = sums.diagonal(dim1=1, dim2=2)[:, size:]
        return cls(sums[:, :size, :size], sums[:, :size, size:], squares)

    def among(self, columns: Tensor) -> "Moments":
        """Return the moments of those columns of the design."""
        kept = pad(columns, (0, 1), value=self.gram.shape[1] - 1)
        return Moments(self.gram[:, kept][:, :, kept], self.cross[:, kept], self.squares)

    def best_penalties(self, fixed: Tensor | None = None) -> Tensor:
        """Return each target's penalty on each column, (k, p), by generalised cross-validation.

        Args:
            fixed: the penalties of the first columns, (k, q). The others then share a new one.
        """
        targets, columns = self.cross.shape[2], self.gram.shape[1] - 1
        fixed = self.gram.new_zeros(targets, 0) if fixed is None else fixed
        found = self.gram.new_empty(targets, columns - fixed.shape[1])
        for penalties, alike in _groups(fixed):
            found[alike] = self._best_further_penalty(penalties, alike)[:, None]
        return torch.cat([fixed, found], dim=1)

    def least_penalties(self) -> Tensor:
        """Return penalties that only keep the solution well defined, (k, p)."""
        least = float(self.gram[:, -1, -1].sum() * _PENALTIES[0])
        return self.gram.new_full((self.cross.shape[2], self.gram.shape[1] - 1), least)

    def without_each_fold(self, penalties: Tensor) -> Tensor:
        """Return the weights of the fit that leaves out each fold, (folds, p + 1, k).

        A fold that has all the rows is not left out.
        """
        total = self.gram.sum(dim=0)
        has_rest = (self.gram[:, -1, -1] < total[-1, -1])[:, None, None]
        gram = total - self.gram * has_rest
        cross = self.cross.sum(dim=0) - self.cross * has_rest
        weights = torch.empty_like(cross)
        for own, alike in _groups(penalties):
            factor = torch.linalg.cholesky(gram + pad(own, (0, 1)).diag())
            weights[..., alike] = torch.cholesky_solve(cross[..., alike], factor)
        return weights

    def held_out_squares(self, weights: Tensor) -> Tensor:
        """Return each fold's sum of squared errors under its own weights, (folds, k)."""
        return self.squares + (weights * (self.gram @ weights - 2 * self.cross)).sum(dim=1)

    def needless(self, penalties: Tensor, target: int, groups: list[Tensor]) -> list[int]:
        """Return which groups of columns a target does without, by backward elimination.

        The group that explains least goes, while that is below the charge of the Bayesian
        information criterion. Of two groups that repeat each other, one goes, and the other stays.
        """
        gram, cross = self.gram.sum(dim=0), self.cross.sum(dim=0)[:, target]
        rows = float(gram[-1, -1])
        covariance = torch.linalg.inv(gram + pad(penalties, (0, 1)).diag())
        weights = covariance @ cross
        left = float(self.squares[:, target].sum() - weights @ cross)
        charge = math.log(rows) * max(left / rows, _LEAST_VARIANCE)
        kept, gone = dict(enumerate(groups)), []
        while kept:
            pulls = {
                k: torch.linalg.solve(covariance[x][:, x], weights[x]) for k, x in kept.items()
            }
            worths = {k: float(weights[x] @ pulls[k]) / len(x) ** 0.5 for k, x in kept.items()}
            least = min(worths, key=worths.__getitem__)
            if worths[least] > _CAUTION * charge:
                break
            gone.append(least)
            shared = covariance[:, own := kept.pop(least)]
            weights = weights - shared @ pulls[least]
            covariance = covariance - shared @ torch.linalg.solve(shared[own], shared.T)
        return gone

    def _best_further_penalty(self, fixed: Tensor, targets: Tensor) -> Tensor:
        """Regress the constant and the first columns out of the rest, and try each penalty."""
        gram, cross = self.gram.sum(dim=0), self.cross.sum(dim=0)[:, targets]
        rows = gram[-1, -1]
        first = pad(torch.arange(len(fixed)), (0, 1), value=len(gram) - 1)
        rest = slice(len(fixed), -1)
        factor = torch.linalg.cholesky(gram[first][:, first] + pad(fixed, (0, 1)).diag())
        of_rest = torch.linalg.solve_triangular(factor, gram[first][:, rest], upper=False)
        of_targets = torch.linalg.solve_triangular(factor, cross[first], upper=False)
        left = self.squares.sum(dim=0)[targets] - of_targets.square().sum(dim=0)
        sizes, directions = torch.linalg.eigh(gram[rest, rest] - of_rest.T @ of_rest)
        along = directions.T @ (cross[rest] - of_rest.T @ of_targets)

        penalties = rows * _PENALTIES.flip(0)  # a tie goes to the largest
        sizes = sizes.clamp(min=0)[:, None]
        inverse = 1 / (sizes + penalties)  # (directions, penalties)
        explained = (inverse * (2 - sizes * inverse)).T @ along.square()
        freedom = len(first) + (sizes * inverse).sum(dim=0)
        spare = (1 - _FREEDOM * freedom / rows).clamp(min=1e-9)
        scores = (left - explained).clamp(min=0) / spare[:, None].square()
        chosen: Tensor = penalties[scores.argmin(dim=0)]
        return chosen


def _groups(penalties: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Return the distinct rows, each with the targets that have it, which can share a solve."""
    if not penalties.shape[1]:
        return [(penalties.new_zeros(0), torch.arange(len(penalties)))]
    distinct, kind = penalties.unique(dim=0, return_inverse=True)
    return [(own, (kind == k).nonzero()[:, 0]) for k, own in enumerate(distinct)]
