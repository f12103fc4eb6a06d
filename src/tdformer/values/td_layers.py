"""TD layers over a large log, which cost m operations a row where LSTD's sums cost m².

In the notation of `lstd`, let A be C − B without the penalty. A layer is one pass that takes TD's
update at the current weights, whitened by an estimate Â of the equations:

    w ← w + (Â + ρK)⁻¹ (Σ z δ(w) − ρKw).

Â starts as the equations of a sample, scaled up with their penalty, as in Falkon (Rudi et al.,
2017). Each centre counts there as a few more rows, so that no step overshoots in a region that the
sample lacks. The same pass gives AW and AᵀU for a few directions: those of the weights, of the
held-out weights and of the adjoints. The least change then makes Â exact along all of them, which
is Broyden's multisecant update, or Anderson acceleration (Fang and Saad, 2009). So the layers leave
ordinary `Sums`, which are solved, stored and added to as exact ones are.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from tdformer.support.parallel import Additive
from tdformer.td.scan import accumulate, accumulate_backward
from tdformer.transitions.actions import Decisions
from tdformer.transitions.batch import Batch
from tdformer.values.lstd import Chunk, Design
from tdformer.values.sums import DenseSolution, Sums

_LEAST_NEW = 1e-4  # of a direction's length; a smaller new part is mostly rounding
_NEGLIGIBLE = 1e-4  # of the values, for a log that has no noise
_ROWS_IN_A_CENTRE = 3  # a run that passes by leaves about as many; ten slow the layers down
_SKETCH = 128  # directions, which is more than those in which a sample is off by a factor of 2
_MOST_ROUNDING = 0.3  # of unit directions, all together; twice that leaves noise in the weights
_STAGES = 8  # of a horizon, at growing intervals; the weights of the others lie near their span


@dataclass(frozen=True)
class Products(Additive):
    """The products of one layer have an entry for each fold, except for the `functionals`.

    Attributes:
        counts: the transitions, (folds,).
        update: Σ z δ(w), (folds, m, amounts).
        right, left: AW and AᵀU, (folds, 1, m, directions). With a horizon, the second dimension
            has the products of C and of B.
    """

    counts: Tensor
    update: Tensor
    right: Tensor
    left: Tensor
    functionals: Tensor


@dataclass(frozen=True)
class Layer:
    """A layer holds all that a worker needs: w, (m, amounts), and W and U, (m, directions)."""

    weights: Tensor
    right: Tensor
    left: Tensor
    horizon: int | None

    @property
    def columns(self) -> Tensor:
        return torch.cat([self.weights, self.right, self.left], dim=1)

    def split(self, read: Tensor) -> tuple[Tensor, ...]:
        """Split what was read of the `columns` into that of w, of W and of U."""
        widths = [self.weights.shape[1], self.right.shape[1], self.left.shape[1]]
        return tuple(read.split(widths, dim=1))


class RunningProducts:
    """`RunningProducts` add up a layer's products over one batch, in chunks of whole runs."""

    def __init__(
        self, design: Design, layer: Layer, batch: Batch, policy: Decisions, on_policy: bool
    ) -> None:
        folds = len(batch.fold_edges) - 1
        self._layer = layer
        self._trace = design.trace
        self._tokens = batch.on(design.device)
        self._counts = torch.bincount(batch.fold_of(batch.sources), minlength=folds)
        self._functionals = design.functionals(batch, policy, on_policy, layer.horizon)
        self._matrices = 2 if layer.horizon else 1  # C and B, or only their difference
        self._widths = [
            layer.weights.shape[1],
            self._matrices * layer.right.shape[1],
            self._matrices * layer.left.shape[1],
        ]
        self._sums = layer.weights.new_zeros(folds, design.size, sum(self._widths))

    def add(self, fold: int, rows: slice, chunk: Chunk, q: Tensor, v: Tensor) -> None:
        """Take in a chunk, which has read the layer's `columns` as q, (n, c), and v, (n + 1, c)."""
        discounts = self._tokens.discounts[rows, None]
        q_of_w, q_of_right, q_of_left = self._layer.split(q * self._tokens.is_source[rows, None])
        next_of_w, next_of_right, _ = self._layer.split(discounts * v[1:])
        td_errors = self._tokens.amounts[rows] + next_of_w - q_of_w
        ratios = self._traced_forward(rows, q_of_left)

        # AᵀU = Σ (φ − γφ') zᵀU, so its columns are the only ones with a term at the next state.
        if self._layer.horizon:
            errors = [td_errors, q_of_right, next_of_right]
            of_left = [ratios, torch.zeros_like(ratios)]
            of_next = discounts * ratios
        else:
            errors = [td_errors, q_of_right - next_of_right]
            of_left = [ratios]
            of_next = -discounts * ratios
        at_pairs = torch.cat([self._traced_back(rows, torch.cat(errors, dim=1)), *of_left], dim=1)
        at_states = pad(of_next, (at_pairs.shape[1] - of_next.shape[1], 0, 1, 0))
        self._sums[fold] += chunk.summed(at_pairs, at_states)

    def result(self) -> Products:
        update, right, left = self._sums.split(self._widths, dim=2)
        return Products(
            counts=self._counts,
            update=update,
            right=torch.stack(right.tensor_split(self._matrices, dim=2), dim=1),
            left=torch.stack(left.tensor_split(self._matrices, dim=2), dim=1),
            functionals=self._functionals,
        )

    def _traced_forward(self, rows: slice, of_features: Tensor) -> Tensor:
        """Return zᵀU from φᵀU, under the sample weights."""
        if self._trace:
            decays = self._trace * self._tokens.discounts[rows].roll(1)
            of_features = accumulate(of_features, decays) * self._tokens.is_source[rows, None]
        return self._weighted(rows, of_features)

    def _traced_back(self, rows: slice, errors: Tensor) -> Tensor:
        """Return e such that Σ φ e = Σ z `errors`, so that no traces of features are needed."""
        if self._trace:
            errors = accumulate_backward(errors, self._trace * self._tokens.discounts[rows])
        return self._weighted(rows, errors)

    def _weighted(self, rows: slice, by_token: Tensor) -> Tensor:
        weighting = self._tokens.weighting
        return by_token if weighting is None else weighting[rows, None] * by_token


class Probes(NamedTuple):
    """Probes are the features of some logged `states`, (n, m), and of the kernel's `centres`."""

    states: Tensor
    centres: Tensor

    def read(self, weights: Tensor) -> Tensor:
        """Return the values at all of them, for weights (m, c)."""
        return torch.cat([self.states @ weights, self.centres @ weights])

    def lengths(self, weights: Tensor) -> Tensor:
        """Return the root mean square of each column's values, (c,)."""
        return self.read(weights).square().mean(dim=0).sqrt()

    def moments(self, weights: Tensor) -> Tensor:
        """Return E[φφᵀ] `weights`, (m, c)."""
        total = self.states.T @ (self.states @ weights) + self.centres.T @ (self.centres @ weights)
        return total / (len(self.states) + len(self.centres))


class Whitening:
    """A whitening is Â for one target, with the directions along which it is already exact.

    It starts from the solution of a `sample` of that many `transitions`. Unless that `is_first`,
    it comes from an earlier layer, and its sums already count the centres.
    """

    def __init__(
        self, sample: DenseSolution, transitions: int, probes: Probes, is_first: bool
    ) -> None:
        self.probes = probes
        self._sample: DenseSolution | None = sample
        self._transitions = transitions
        self._is_first = is_first
        self._penalty = sample.penalty
        self._decay_per_row = sample.decay / transitions
        self._sums: Sums | None = None
        no_directions = sample.penalty.new_zeros(len(sample.penalty), 0)
        self._known_right = no_directions
        self._known_left = no_directions
        self._missed = no_directions  # (A − Â)W of the last layer

    def of_more(self, solution: DenseSolution, products: Products) -> "Whitening":
        """Return the whitening of more rows, for which those of the last layer are the sample."""
        return Whitening(solution, int(products.counts.sum()), self.probes, is_first=False)

    def layer(self, solution: DenseSolution, adjoints: Tensor, rng: np.random.Generator) -> Layer:
        """Return the next layer, at that solution. `adjoints` are (m, estimates, stages)."""
        weights = solution.by_amount
        horizon = solution.horizon or 1
        stages = (horizon ** torch.linspace(1, 0, _STAGES)).round().long().unique() - 1
        right = [weights[..., stages].flatten(1)]
        right += [(held_out - weights)[..., -1] for held_out in solution.held_out_by_amount]
        if self._is_first:  # random rewards at the centres move the least settled values
            centres = self.probes.centres
            rewards = torch.from_numpy(rng.normal(size=(len(centres), _SKETCH))).to(centres)
            right.append(solution.whole.solve(centres.T @ rewards))
        left = adjoints[..., horizon - 1 - stages].flatten(1)
        return Layer(
            weights=weights[..., -1].nan_to_num(0, 0, 0),
            right=self._new_part(torch.cat(right, dim=1), self._known_right),
            left=self._new_part(left, self._known_left),
            horizon=solution.horizon,
        )

    def precision(self, layer: Layer, solution: DenseSolution, share: float) -> torch.dtype:
        """Return float32 unless its rounding would matter. The solution is of that share of a log.

        It matters where keys are so collinear that huge weights cancel, as with very few columns.
        """
        epsilon = torch.finfo(torch.float32).eps
        in_directions = epsilon * torch.cat([layer.right, layer.left], dim=1).norm()
        in_values = epsilon * layer.weights.norm(dim=0)
        errors_of_whole_log = self._standard_errors(solution) * share**0.5
        is_fine = in_directions <= _MOST_ROUNDING and (in_values <= errors_of_whole_log / 2).all()
        return torch.float32 if is_fine else torch.float64

    def after(self, layer: Layer, products: Products) -> Sums:
        """Take the layer's products in, and return the sums that they leave, changed in place."""
        if self._sums:
            gram, lookaheads = self._sums.gram, self._sums.lookaheads
        else:
            gram, lookaheads = self._scaled_up(products.counts)

        right, left = products.right[:, 0], products.left[:, 0]
        if layer.horizon:
            of_gram = self._mend(gram, layer, right, left)
            of_next = self._mend(lookaheads[0], layer, products.right[:, 1], products.left[:, 1])
            self._missed = of_gram - of_next
        elif lookaheads:  # only C − B matters, so B takes the change, and C stays symmetric
            right, left = gram @ layer.right - right, gram.mT @ layer.left - left
            self._missed = self._mend(lookaheads[0], layer, right, left)
        else:
            self._missed = self._mend(gram, layer, right, left)
        self._known_right = torch.cat([self._known_right, layer.right], dim=1)
        self._known_left = torch.cat([self._known_left, layer.left], dim=1)

        # b = Σ z δ(w) + Aw. Sums of errors are far smaller than those of rewards, as is their
        # rounding.
        rewards = products.update + gram @ layer.weights
        for lookahead in lookaheads:
            rewards -= lookahead @ layer.weights
        self._sums = Sums(gram, rewards, lookaheads, functionals=products.functionals[None])
        return self._sums

    def error_left(self, layer: Layer, solution: DenseSolution) -> float:
        """Return how far the solution after that layer is from LSTD's, in its standard errors.

        The layer's directions include the folds' differences, which are drawn as its step's errors
        are. So what Â missed along those is the share of the step that is still to be made.
        """
        lengths = self.probes.lengths
        step = lengths(solution.by_amount[..., -1] - layer.weights)
        shares_missed = lengths(solution.moved_by(self._missed)) / lengths(layer.right)
        typical_share = shares_missed.square().mean().sqrt() if len(shares_missed) else 0.0
        return float((typical_share * step / self._standard_errors(solution)).max())

    def growth(self, before: Tensor, after: Tensor) -> float:
        """Return the factor by which a layer has changed the size of the adjoints."""
        old_size = self.probes.lengths(before.flatten(1)).norm()
        new_size = self.probes.lengths(after.flatten(1)).norm()
        return float((new_size / old_size).nan_to_num(1))

    def _mend(self, matrices: Tensor, layer: Layer, right: Tensor, left: Tensor) -> Tensor:
        """Change each fold's matrix M by the least that makes MW `right` and MᵀU `left`.

        Return what they missed along W before, all together.
        """
        missed = (right - matrices @ layer.right).sum(dim=0)
        dual_right = self._metric(layer.right)
        dual_left = self._metric(layer.left)
        for matrix, true_right, true_left in zip(matrices, right, left, strict=True):
            # Rounding sets the two a little at odds. W goes last, as the values rest on it.
            matrix.addmm_(dual_left, true_left.T - layer.left.T @ matrix)
            matrix.addmm_(true_right - matrix @ layer.right, dual_right.T)
        return missed

    def _standard_errors(self, solution: DenseSolution) -> Tensor:
        """Return the jackknife's for each amount's values, or a small share of those if none."""
        by_fold = torch.stack([each[..., -1] for each in solution.held_out_by_amount], dim=2)
        _, amounts, folds = by_fold.shape
        deviations = by_fold - by_fold.mean(dim=2, keepdim=True)
        lengths = self.probes.lengths(deviations.flatten(1)).view(amounts, folds)
        variances = lengths.square().mean(dim=1) * (folds - 1)
        least = _NEGLIGIBLE * self.probes.lengths(solution.by_amount[..., -1])
        return (variances.sqrt() + least).clamp(min=1e-300)

    def _metric(self, directions: Tensor) -> Tensor:
        """Return G `directions`. wᵀGw is the mean square of w's values, plus its penalty a row."""
        return self.probes.moments(directions) + self._decay_per_row * (self._penalty @ directions)

    def _scaled_up(self, counts: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Return the sample's gram and any lookahead, scaled to each fold's `counts`."""
        sample = self._sample
        assert sample
        self._sample = None  # its memory is freed
        folds = len(counts)
        gram = sample.sums.gram[:folds]
        shares = counts.to(gram)[:, None, None] / self._transitions

        # The true penalty alone would not hold the directions that the sample is thin in.
        damping = sample.decay * (1 - self._transitions / int(counts.sum())) * sample.penalty
        if self._is_first:
            damping.addmm_(self.probes.centres.T, self.probes.centres, alpha=_ROWS_IN_A_CENTRE)

        # Sums that other targets share must stay as they are. Any others are overwritten.
        is_shared = len(sample.sums.lookaheads) > 1
        gram = torch.mul(shares, gram.sum(dim=0).add_(damping), out=None if is_shared else gram)
        if not sample.sums.lookaheads:
            return gram, ()
        lookahead = sample.sums.lookaheads[sample.target][:folds]
        lookahead = torch.mul(shares, lookahead.sum(dim=0), out=None if is_shared else lookahead)
        return gram, (lookahead,)

    def _new_part(self, directions: Tensor, known: Tensor) -> Tensor:
        """Return what they add to the `known` ones, orthonormal in the metric."""
        spanning = torch.cat([known, directions.nan_to_num(0, 0, 0)], dim=1)
        # Gram-Schmidt on their coefficients, which takes the metric only once.
        metric = spanning.T @ self._metric(spanning)
        basis, candidates = torch.eye(len(metric)).to(metric).tensor_split([known.shape[1]], dim=1)
        for direction in candidates.split(1, dim=1):
            square = direction.T @ metric @ direction
            for _ in range(2):  # it needs a second round where little is left
                direction = direction - basis @ (basis.T @ (metric @ direction))
            square_left = direction.T @ metric @ direction
            if square_left > _LEAST_NEW**2 * square:
                basis = torch.cat([basis, direction / square_left.sqrt()], dim=1)
        return spanning @ basis[:, known.shape[1] :]
