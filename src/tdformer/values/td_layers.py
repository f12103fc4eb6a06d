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

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from tdformer.support.parallel import Additive
from tdformer.td.scan import accumulate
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
        counts: the transitions.
        update: Σ z δ(w), (folds, m, amounts).
        right, left: AW and AᵀU, (folds, 1, m, directions). A horizon has C's and B's apart.
    """

    counts: Tensor
    update: Tensor
    right: Tensor
    left: Tensor
    functionals: Tensor


@dataclass(frozen=True)
class Layer:
    """A layer holds all that a worker needs: w, (m, amounts), and the directions W and U."""

    weights: Tensor
    right: Tensor
    left: Tensor
    horizon: int | None


class RunningProducts:
    """`RunningProducts` add up a layer's products over one batch, in chunks of whole runs."""

    def __init__(
        self, design: Design, layer: Layer, batch: Batch, policy: Decisions, on_policy: bool
    ) -> None:
        self._layer = layer
        self._trace = design.trace
        self._tokens = batch.on(design.device)
        parts = 1 + bool(layer.horizon)
        folds = len(batch.fold_edges) - 1
        self._widths = [
            layer.weights.shape[1],
            *(parts * x.shape[1] for x in (layer.right, layer.left)),
        ]
        self._sums = layer.weights.new_zeros(folds, design.size, sum(self._widths))
        self._counts = torch.bincount(batch.fold_of(batch.sources), minlength=folds)
        self._functionals = design.functionals(batch, policy, on_policy, layer.horizon)

    def add(self, fold: int, rows: slice, chunk: Chunk, taken: Tensor, values: Tensor) -> None:
        """Take in a chunk, which has read the layer's weights and then its directions."""
        layer = self._layer
        tokens = self._tokens
        source = tokens.is_source[rows, None]
        discounts = tokens.discounts[rows, None]
        edges = [amounts := layer.weights.shape[1], amounts + layer.right.shape[1]]
        q, now, ratios = (taken * source).tensor_split(edges, dim=1)
        v, later, _ = (discounts * values[1:]).tensor_split(edges, dim=1)
        errors = [tokens.amounts[rows] + v - q, *((now, later) if layer.horizon else [now - later])]
        ahead = torch.cat(errors, dim=1)
        if self._trace:  # errors that are added up backward need no traces of features
            decays = self._trace * discounts[:, 0]
            ahead = accumulate(ahead.flip(0), decays.flip(0)).flip(0)
            ratios = accumulate(ratios, decays.roll(1)) * source
        if tokens.weighting is not None:
            ahead, ratios = (tokens.weighting[rows, None] * x for x in (ahead, ratios))
        following = pad(discounts * ratios, (0, 0, 1, 0))
        if layer.horizon:
            own = torch.cat([ahead, ratios, 0 * ratios], dim=1)
            following = following
        else:
            own = torch.cat([ahead, ratios], dim=1)
            following = -following
        self._sums[fold] += chunk.summed(own, following)

    def result(self) -> Products:
        update, *both = self._sums.split(self._widths, dim=2)
        parts = 1 + bool(self._layer.horizon)
        right, left = (torch.stack(x.tensor_split(parts, dim=2), dim=1) for x in both)
        return Products(self._counts, update, right, left, self._functionals)


class Whitening:
    """A whitening is Â for one target, with the directions along which it is already exact.

    Lengths are the root mean square of values at the `probes`, features (n, m), with the sample's
    penalty. `centres` are the features of those, if the `sample` is still as it was summed.
    """

    def __init__(
        self, sample: DenseSolution, transitions: int, probes: Tensor, centres: Tensor
    ) -> None:
        self._sample: DenseSolution | None = sample
        self._transitions = transitions
        self._probes = probes
        self._centres = centres
        self._penalty = sample.decay / transitions, sample.penalty
        self._sums: Sums | None = None
        self._right = self._left = self._missed = probes.new_zeros(probes.shape[1], 0)

    def of_more(self, solution: DenseSolution, found: Products) -> "Whitening":
        """Return the whitening of more rows, for which those of the last layer are the sample."""
        return Whitening(solution, int(found.counts.sum()), self._probes, self._centres[:0])

    def layer(self, solution: DenseSolution, adjoints: Tensor, rng: np.random.Generator) -> Layer:
        """Return the next layer, at that solution. `adjoints` are (m, estimates, stages)."""
        whole = solution.by_amount
        count = solution.horizon or 1
        stages = (count ** torch.linspace(1, 0, _STAGES)).round().long().unique() - 1
        right = [whole[..., stages].flatten(1)]
        right += [(x - whole)[..., -1] for x in solution.held_out_by_amount]
        if len(centres := self._centres):  # random rewards there move the least settled values
            rewards = torch.from_numpy(rng.normal(size=(len(centres), _SKETCH))).to(centres)
            right.append(solution.whole.solve(centres.T @ rewards))
        left = adjoints[..., count - 1 - stages].flatten(1)
        new = self._new(torch.cat(right, dim=1), self._right), self._new(left, self._left)
        return Layer(whole[..., -1].nan_to_num(0, 0, 0), *new, solution.horizon)

    def precision(self, layer: Layer, solution: DenseSolution, share: float) -> torch.dtype:
        """Return float32 unless its rounding would matter. The solution is of that share of a log.

        It matters where keys are so collinear that huge weights cancel, as with very few columns.
        """
        directions, weights = (
            torch.finfo(torch.float32).eps * x.norm(dim=0)
            for x in (torch.cat([layer.right, layer.left], dim=1), layer.weights)
        )
        errors = self._standard_errors(solution) * share**0.5
        is_fine = directions.norm() <= _MOST_ROUNDING and (weights <= errors / 2).all()
        return torch.float32 if is_fine else torch.float64

    def after(self, layer: Layer, found: Products) -> Sums:
        """Take the layer's products in, and return the sums that they leave, changed in place."""
        sums = self._sums or self._scaled_up(found.counts)
        gram = sums.gram
        lookaheads = sums.lookaheads
        right = self._metric(layer.right)
        left = self._metric(layer.left)

        def mend(matrices: Tensor, of_right: Tensor, of_left: Tensor) -> Tensor:
            missed = (of_right - matrices @ layer.right).sum(dim=0)
            for matrix, aw, au in zip(matrices, of_right, of_left, strict=True):
                # Rounding sets the two a little at odds. W goes last, as the values rest on it.
                matrix.addmm_(left, au.T - layer.left.T @ matrix)
                matrix.addmm_(aw - matrix @ layer.right, right.T)
            return missed

        aw = found.right[:, 0]
        au = found.left[:, 0]
        if layer.horizon:
            of_lookahead = mend(lookaheads[0], found.right[:, 1], found.left[:, 1])
            self._missed = mend(gram, aw, au) - of_lookahead
        elif lookaheads:  # only C − B matters, so C stays symmetric
            self._missed = mend(lookaheads[0], gram @ layer.right - aw, gram.mT @ layer.left - au)
        else:
            self._missed = mend(gram, aw, au)
        self._right = torch.cat([self._right, layer.right], dim=1)
        self._left = torch.cat([self._left, layer.left], dim=1)
        # Sums of errors are far smaller than those of rewards, and so is their rounding.
        rewards = found.update + gram @ layer.weights - sum(x @ layer.weights for x in lookaheads)
        self._sums = Sums(gram, rewards, lookaheads, found.functionals[None])
        return self._sums

    def error_left(self, layer: Layer, solution: DenseSolution) -> float:
        """Return how far the solution after that layer is from LSTD's, in its standard errors.

        The layer's directions include the folds' differences, which are drawn as its step's errors
        are. So what Â missed along those is the share of the step that is still to be made.
        """
        step = self._lengths(solution.by_amount[..., -1] - layer.weights)
        shares = self._lengths(solution.moved_by(self._missed)) / self._lengths(layer.right)
        left = step * shares.square().mean().sqrt() if len(shares) else 0 * step
        return float((left / self._standard_errors(solution)).max())

    def _standard_errors(self, solution: DenseSolution) -> Tensor:
        """Return the jackknife's for each amount's values, or a small share of those if none."""
        folds = torch.stack([x[..., -1] for x in solution.held_out_by_amount], dim=2)
        apart = self._lengths((folds - folds.mean(dim=2, keepdim=True)).flatten(1))
        variances = apart.view(folds.shape[1:]).square().mean(dim=1) * (folds.shape[2] - 1)
        least = _NEGLIGIBLE * self._lengths(solution.by_amount[..., -1])
        return (variances.sqrt() + least).clamp(min=1e-300)

    def growth(self, before: Tensor, after: Tensor) -> float:
        """Return the factor by which a layer has changed the size of the adjoints."""
        old, new = (self._lengths(x.flatten(1)).norm() for x in (before, after))
        return float((new / old).nan_to_num(1))

    def _lengths(self, directions: Tensor) -> Tensor:
        return (self._probes @ directions).square().mean(dim=0).sqrt()

    def _metric(self, directions: Tensor) -> Tensor:
        probes = self._probes
        decay, penalty = self._penalty
        return probes.T @ (probes @ directions) / len(probes) + decay * (penalty @ directions)

    def _scaled_up(self, counts: Tensor) -> Sums:
        sample, folds, self._sample = self._sample, len(counts), None  # its memory is freed
        assert sample
        own = sample.sums
        shares = counts.to(sample.penalty)[:, None, None] / self._transitions
        # The true penalty alone would not hold the directions that the sample is thin in.
        damping = sample.decay * (1 - self._transitions / int(counts.sum())) * sample.penalty
        damping.addmm_(self._centres.T, self._centres, alpha=_ROWS_IN_A_CENTRE)
        wholes = [own.gram[:folds].sum(dim=0).add_(damping)]
        wholes += [x[:folds].sum(dim=0) for x in own.lookaheads[sample.target :][:1]]
        places: list[Tensor | None] = [x[:folds] for x in (own.gram, *own.lookaheads)]
        if len(own.lookaheads) > 1:  # other targets share these sums, which must stay as they are
            places = [None, None]
        gram, *lookaheads = (
            torch.mul(shares, x, out=y) for x, y in zip(wholes, places, strict=True)
        )
        return Sums(gram, gram, tuple(lookaheads), gram)

    def _new(self, directions: Tensor, known: Tensor) -> Tensor:
        """Return what they add to the `known` ones, orthonormal in the metric."""
        every = torch.cat([known, directions.nan_to_num(0, 0, 0)], dim=1)
        # Gram-Schmidt on their coefficients, which takes the metric only once.
        metric = every.T @ self._metric(every)
        first = known.shape[1]
        found, others = torch.eye(len(metric)).to(metric).tensor_split([first], dim=1)
        for direction in others.split(1, dim=1):
            length = direction.T @ metric @ direction
            for _ in range(2):  # it needs a second round where little is left
                direction = direction - found @ (found.T @ metric @ direction)
            if (new := direction.T @ metric @ direction) > _LEAST_NEW**2 * length:
                found = torch.cat([found, direction / new.sqrt()], dim=1)
        return every @ found[:, first:]
