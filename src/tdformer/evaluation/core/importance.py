"""Self-normalised per-decision importance weights, in two passes over a log.

With W_it the product of π/μ over episode i's steps up to t, which stays as it is once the episode
has ended, an estimate is

    base + Σ_t γᵗ Σ_i W_it x_it / Σ_i W_it.

For importance weighting x is the reward (Precup et al., 2000). For the doubly robust estimate it is
the held-out TD error, and the base is the mean V of the starts (Thomas and Brunskill, 2016). Where
an episode is cut off, V stands for the rest.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from tdformer._devices import moved
from tdformer._parallel import Additive, added
from tdformer.evaluation.core.batch import Batch
from tdformer.evaluation.core.errors import UnitSums
from tdformer.evaluation.core.layout import Layout
from tdformer.evaluation.core.lstd import Design
from tdformer.evaluation.core.survey import Range
from tdformer.evaluation.core.targets import Target
from tdformer.logs.piece import LOG_PROPENSITIES
from tdformer.td.scan import accumulate

_LOG_LIMIT = 300.0  # the square of such a weight is still finite


class Steps(NamedTuple):
    """The transitions of each episode up to its first cut, and each episode's first and last.

    Attributes:
        ratios, weights: π/μ of the step, and W.
        terms: (steps, 2), the x of importance weighting and of the doubly robust estimate.
        pace: the discount to the step, over what it would be if all had the mean duration.
        first_values, tails: V of each start, and the discount that is left where it is cut off.
    """

    episode: Tensor
    step: Tensor
    ratios: Tensor
    weights: Tensor
    terms: Tensor
    pace: Tensor
    first_values: Tensor
    last_step: Tensor
    last_weights: Tensor
    tails: Tensor


@dataclass(frozen=True)
class StepSums(Additive):
    """Each tensor has a first axis for the log's `starts`. Those by step have one for t as well.

    Attributes:
        weights, squares: Σ W and Σ W² over all episodes.
        terms: Σ W x.
        steps: the number of episodes that take a step t.
        of_episodes: their number, and the sums of their `first_values` and `tails`.
        ratios: the number of `ratios`, and the sums of them, of their squares, and of them times
            the TD errors.
        surprises: the range of the held-out TD errors.
    """

    surprises: Range
    weights: Tensor
    squares: Tensor
    terms: Tensor
    steps: Tensor
    of_episodes: Tensor
    ratios: Tensor


@dataclass(frozen=True, eq=False)
class Weighting:
    """All that a worker needs. `held_out` are the critic's weights without each fold."""

    layout: Layout
    design: Design
    held_out: list[Tensor]
    target: Target
    discount: float

    def sums(self, batches: Iterable[Batch]) -> StepSums:
        return added(map(self._sums, batches))

    def errors(self, sums: StepSums, counted: Tensor, batches: Iterable[Batch]) -> UnitSums:
        """How far each unit moves each estimate, (units, starts, estimates).

        Step t counts `counted[start, t, k]` in estimate k. The first is by importance weighting,
        and the others are doubly robust. A last one is the mean TD error under the `ratios`.
        """
        return added(self._errors(sums, counted, batch) for batch in batches)

    def _sums(self, batch: Batch) -> StepSums:
        found, length, parts = self._steps(batch), self.layout.stretch, []

        def by_step(step: Tensor, amounts: Tensor) -> Tensor:
            return amounts.new_zeros(length + 1, *amounts.shape[1:]).index_add_(0, step, amounts)

        for episodes in map(torch.from_numpy, batch.start_sets):
            own = episodes[found.episode]
            weights, last = found.weights * own, found.last_weights * episodes
            powers = [
                by_step(found.step, weights**k) + by_step(found.last_step + 1, last**k).cumsum(0)
                for k in (1, 2)
            ]
            terms = by_step(found.step, (weights * found.pace)[:, None] * found.terms)
            by_t = [x[:-1] for x in (*powers, terms, by_step(found.step, own.double()))]
            each = torch.stack([torch.ones_like(found.tails), found.first_values, found.tails])
            ratios, errors = found.ratios[own], found.terms[own, 1]
            moments = torch.stack([*((ratios**k).sum() for k in range(3)), ratios @ errors])
            parts.append([*by_t, each @ episodes.double(), moments])
        surprises = Range.of(found.terms[:, 1].numpy())
        return StepSums(surprises, *map(torch.stack, zip(*parts, strict=True)))

    def _errors(self, sums: StepSums, counted: Tensor, batch: Batch) -> UnitSums:
        found, columns = self._steps(batch), []
        kinds = torch.arange(counted.shape[2]).clamp(max=1)
        for i, episodes in enumerate(map(torch.from_numpy, batch.start_sets)):
            inverse = (1 / sums.weights[i]).nan_to_num(posinf=0)
            means = (sums.terms[i] * inverse[:, None])[:, kinds]
            # The jackknife's errors: an episode with much of the weight pulls the mean to itself.
            share = found.weights * inverse[found.step]
            own = (share / (1 - share).clamp(min=0.5))[:, None] * counted[i, found.step]
            own *= found.pace[:, None] * found.terms[:, kinds] - means[found.step]
            later = pad((counted[i] * means * inverse[:, None]).flip(0).cumsum(0), (0, 0, 1, 0))
            errors = -found.last_weights[:, None] * later.flip(0)[found.last_step + 1]
            count, total, _ = sums.of_episodes[i]
            errors[:, 1:] += ((found.first_values - total / count) / count)[:, None]
            _, total, _, weighted = sums.ratios[i]
            pooled = (found.ratios * (found.terms[:, 1] - weighted / total) / total).nan_to_num(0)
            errors = pad(errors, (0, 1)).index_add_(
                0, found.episode, torch.column_stack([own, pooled])
            )
            columns.append(errors.where(episodes[:, None], 0))
        units, unit = batch.unit[batch.starts.token].unique(return_inverse=True)
        stacked = torch.stack(columns, dim=1)
        by_unit = stacked.new_zeros(len(units), *stacked.shape[1:]).index_add_(0, unit, stacked)
        return UnitSums(self.layout.modulus, units, by_unit)

    def _steps(self, batch: Batch) -> Steps:
        return batch.remembered((self.target, "steps"), lambda: self._followed(batch))

    def _followed(self, batch: Batch) -> Steps:
        settings, first = self.layout.settings, batch.starts.token
        horizon, stop = settings.stages, batch.stops(first)
        lengths = (stop - first + batch.is_source[stop]).clamp(max=horizon or len(batch))
        episode = torch.arange(len(first)).repeat_interleave(lengths)
        step = torch.arange(len(episode)) - (lengths.cumsum(0) - lengths)[episode]
        token = first[episode] + step
        goes_on = batch.discounts[token] * (step + 1 != (horizon or 0))

        stage = torch.full_like(batch.unit, (horizon or 1) - 1)
        if horizon:
            stage[token[goes_on > 0] + 1] = horizon - 2 - step[goes_on > 0]
        q, v, log_chances = self._read(batch, stage)
        later = goes_on * v[(token + 1) % len(batch)]
        is_last, rewards = step + 1 == lengths[episode], batch.rewards[token]
        terms = torch.stack([rewards + is_last * later, rewards + later - q[token]], dim=1)

        logged = torch.from_numpy(batch.columns[LOG_PROPENSITIES])
        log_ratios = (log_chances - logged)[token].clamp(-1e4, _LOG_LIMIT)
        log_weights = accumulate(log_ratios[:, None], (step > 0).double())[:, 0]
        weights = log_weights.clamp(max=_LOG_LIMIT).exp()
        # An episode with no transition keeps a weight of 1, and is cut off at once.
        last_weights, tails = (torch.ones(len(first), dtype=torch.float64) for _ in range(2))
        last_weights[episode[is_last]] = weights[is_last]
        discount = batch.discount(first[episode], token)
        tails[episode[is_last]] = (discount * goes_on)[is_last]
        pace = (discount / self.discount ** step.double()).nan_to_num(1, 1)
        ends = v[first], lengths - 1, last_weights, tails
        return Steps(episode, step, log_ratios.exp(), weights, terms, pace, *ends)

    def _read(self, batch: Batch, stage: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Held-out Q and V of each token at its stage, and the logarithm of π of its action."""
        design, policy = self.design, self.design.decisions(batch, self.target)
        q, v = (batch.rewards.new_empty(len(batch)) for _ in range(2))
        there, decisions, stages = batch.on(design.device), *moved((policy, stage), design.device)
        for fold, rows in batch.chunks(design.chunk_rows):
            given = decisions, self.held_out[fold], stages[rows]
            q[rows], v[rows] = (x.cpu() for x in design.action_values(there, rows, *given))
        if policy.draws is None:
            return q, v, policy.means[policy.index, batch.actions].log()
        return q, v, self.target.log_density(batch.states, batch.actions)
