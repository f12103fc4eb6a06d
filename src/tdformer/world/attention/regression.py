"""Ridge regressions on the products of a state's features and an action's basis.

Their weights are where regression layers over the context would come to rest.
"""

import torch
from torch import Tensor

from tdformer.models.adaptive.heads import Heads
from tdformer.world.attention.dynamics import features_of

_PENALTIES = torch.logspace(-9, 1, 21, dtype=torch.float64)  # for each row
_FREEDOM = 1.4  # neighbouring steps are alike, so a weight counts for more (Kim and Gu, 2004)
_ACTION_KEYS = 400  # in all, for the effects of actions
_CONSTANT_SIZE = 10.0  # its prior size, beside that of the kernel and the linear part


class Regression:
    """It fits Σ_j ψ_j(a) φ(s)ᵀw_j to any targets on the same N steps.

    Args:
        states: (N, d), standardised.
        basis: ψ of each step's action, (N, basis).
        row_weights: how much each step counts, (N,).
    """

    def __init__(self, heads: Heads, states: Tensor, basis: Tensor, row_weights: Tensor) -> None:
        self._keys = heads.size - 1
        self._row_weights = row_weights
        self._whitening = _whitening(heads, columns=states.shape[1])
        features = features_of(heads, states, torch.float64) @ self._whitening

        # The effects of actions read only the first keys, which are spread over all states too.
        functions = basis.shape[1]
        keys_of_effect = _ACTION_KEYS // max(functions - 1, 1)
        self._is_read = torch.ones(functions, features.shape[1], dtype=torch.bool)
        self._is_read[1:, keys_of_effect : self._keys] = False
        blocks = [features[:, self._is_read[j]] * basis[:, j, None] for j in range(functions)]
        self._ridge = Ridge(torch.cat(blocks, dim=1), row_weights)

    def solve(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return weights (features, basis, k) and fitted values (N, k), for targets (N, k)."""
        mean = self._row_weights @ targets / self._row_weights.sum()
        solution, fitted = self._ridge.solve(targets - mean)
        whitened = solution.new_zeros(*self._is_read.shape, targets.shape[1])
        whitened[self._is_read] = solution
        weights = (self._whitening @ whitened).transpose(0, 1)
        weights[self._keys, 0] += mean  # the constant feature follows the keys
        return weights, fitted + mean

    def solve_one(self, target: Tensor) -> tuple[Tensor, Tensor]:
        """Return weights (features, basis) and fitted values (N,), for one target (N,)."""
        weights, fitted = self.solve(target.double()[:, None])
        return weights[..., 0], fitted[..., 0]


def _whitening(heads: Heads, columns: int) -> Tensor:
    """Return the map of the features after which their penalty is the identity.

    The inverse of a Cholesky factor is triangular, so it whitens any first keys by themselves.
    """
    keys = heads.size - 1
    factor = torch.linalg.cholesky(heads.penalty()[:keys, :keys])
    of_scores = torch.linalg.inv(factor).T.triu()
    of_others = torch.eye(1 + columns, dtype=torch.float64)
    of_others[0, 0] = _CONSTANT_SIZE
    whitening: Tensor = torch.block_diag(of_scores, of_others)
    return whitening


class Ridge:
    """Weighted ridge regressions on one design (N, p), which is decomposed once."""

    def __init__(self, design: Tensor, row_weights: Tensor) -> None:
        self._design = design
        self._row_weights = row_weights[:, None]
        sizes, self._directions = torch.linalg.eigh(gram(self._row_weights.sqrt() * design))
        self._sizes = sizes.clamp(min=0)[:, None]

    def solve(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return weights (p, k) and fitted values (N, k), for targets (N, k).

        Generalised cross-validation picks each target's penalty.
        """
        rows = len(targets)
        projections = self._directions.T @ (self._design.T @ (self._row_weights * targets))
        inverses = 1 / (self._sizes + rows * _PENALTIES)  # (p, penalties)
        shrinkage = self._sizes * inverses

        total = (self._row_weights * targets.square()).sum(dim=0)
        explained = (inverses * (2 - shrinkage)).T @ projections.square()  # (penalties, k)
        spare_share = (1 - _FREEDOM * shrinkage.sum(dim=0) / rows).clamp(min=1e-9)
        scores = (total - explained).clamp(min=0) / spare_share[:, None].square()

        best = scores.flip(0).argmin(dim=0)  # flipped, so that a tie goes to the largest penalty
        weights = self._directions @ (inverses.flip(1)[:, best] * projections)
        return weights, self._design @ weights


def gram(features: Tensor) -> Tensor:
    """Return ΦᵀΦ in float64. NumPy uses its symmetry, which halves the work."""
    rows = features.double().numpy()
    return torch.from_numpy(rows.T @ rows)
