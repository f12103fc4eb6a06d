"""The two passes of importance weighting: one sums by step, and one finds each episode's error.

`importance.py` has the notation, and turns these sums into scores.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from tdformer.evaluation.fit.propensities import Logger
from tdformer.logs.streaming.piece import LOG_PROPENSITIES
from tdformer.policies.targets import Target
from tdformer.support.devices import moved
from tdformer.support.parallel import Additive, added
from tdformer.td.scan import accumulate
from tdformer.transitions.actions import Decisions
from tdformer.transitions.batch import Batch, Episodes, UnitSums
from tdformer.transitions.layout import Layout
from tdformer.transitions.totals import Range
from tdformer.values.lstd import Design

# Places on a last axis. Terms have the first two, and an episode's errors have all four.
PLAIN, ROBUST, POOLED, SAMPLE_WEIGHT = range(4)

_LARGEST_LOG = 300.0  # the square of such a weight is still finite
_LOG_OF_ZERO = -1e4  # finite, so that it can be added up and multiplied by 0


@dataclass(frozen=True, kw_only=True)
class _Paths:
    """Paths are the transitions of each episode that starts in a batch, up to its first cut.

    Attributes:
        lengths: (episodes,). An episode may have no transition.
        episode, step, token: of each transition, (steps,). Episodes are numbered from 0.
        is_last: it is the last of its path.
        goes_on: its discount, or 0 at the horizon.
    """

    lengths: Tensor
    episode: Tensor
    step: Tensor
    token: Tensor
    is_last: Tensor
    goes_on: Tensor

    @classmethod
    def of(cls, batch: Batch, horizon: int | None) -> "_Paths":
        first = batch.starts.token
        stop = batch.stops(first)
        lengths = (stop - first + batch.is_source[stop]).clamp(max=horizon or len(batch))
        episode = torch.arange(len(first)).repeat_interleave(lengths)
        steps_before = lengths.cumsum(0) - lengths
        step = torch.arange(len(episode)) - steps_before[episode]
        token = first[episode] + step
        goes_on = batch.discounts[token]
        if horizon:
            goes_on = goes_on * (step + 1 < horizon)
        is_last = step + 1 == lengths[episode]
        return cls(
            lengths=lengths,
            episode=episode,
            step=step,
            token=token,
            is_last=is_last,
            goes_on=goes_on,
        )

    def stages(self, batch: Batch, horizon: int | None) -> Tensor:
        """Return each token's stage, which is the steps that the horizon leaves, less one."""
        stage = torch.full_like(batch.unit, (horizon or 1) - 1)
        if horizon:
            has_next = self.goes_on > 0
            stage[self.token[has_next] + 1] = horizon - 2 - self.step[has_next]
        return stage

    def at_ends(self, by_step: Tensor, without_steps: Tensor) -> Tensor:
        """Return each episode's figure at its last step, or that for an episode with no step."""
        by_episode = without_steps.clone()
        by_episode[self.episode[self.is_last]] = by_step[self.is_last]
        return by_episode


@dataclass(frozen=True, kw_only=True)
class _Steps:
    """These are a batch's paths, with their weights and terms.

    Attributes:
        episode, step: as in `_Paths`, (steps,).
        ratios, weights: π/μ of the step, and W, (steps,).
        terms: the x of plain weighting and of the doubly robust estimate, (steps, amounts, 2).
        pace: the discount to the step, over what it would be if all had the mean duration.
        sample_weights, last_step, last_weights: (episodes,).
        tails: the discount that is left where each episode is cut off.
        returns: each episode's discounted rewards, with V where it is cut off.
        first_values: V of each start, (episodes, amounts).
    """

    episode: Tensor
    step: Tensor
    ratios: Tensor
    weights: Tensor
    terms: Tensor
    pace: Tensor
    sample_weights: Tensor
    last_step: Tensor
    last_weights: Tensor
    tails: Tensor
    returns: Tensor
    first_values: Tensor

    @property
    def td_errors(self) -> Tensor:
        return self.terms[..., ROBUST]


@dataclass(frozen=True)
class StepSums(Additive):
    """`StepSums` are the sums of the first pass, all under the sample weights.

    Attributes:
        weights, squares: Σ W and Σ W² at each step t, (T,).
        terms: Σ W x at each step, (T, amounts, 2).
        running: the episodes that take each step, (T,).
        count, tails, first_values: the number of episodes, and the sums of those of `_Steps`.
        ratios, ratio_errors: the sum of all steps' π/μ, and of it times the TD error, (amounts,).
        moments, moments_by_squares: the sums of π/μ to the powers 0, 1 and 2, over the steps that
            the policy could have come to. The second are under the sample weights' squares.
        surprises: the range of the held-out TD errors.
        episodes: their returns and their last weights.
    """

    weights: Tensor
    squares: Tensor
    terms: Tensor
    running: Tensor
    count: float
    tails: float
    first_values: Tensor
    ratios: Tensor
    ratio_errors: Tensor
    moments: Tensor
    moments_by_squares: Tensor
    surprises: Range
    episodes: Episodes

    @property
    def pooled_error(self) -> Tensor:
        """Return the mean TD error of all steps, each under its own π/μ alone, (amounts,)."""
        return (self.ratio_errors / self.ratios).nan_to_num(0)


@dataclass(frozen=True, eq=False, kw_only=True)
class Weigher:
    """A weigher is all that a worker needs for the two passes.

    Attributes:
        held_out: the critic's weights without each fold.
        discount: that of a step of the mean duration.
        logger: gives the propensities μ. Without one, they are the log's.
    """

    layout: Layout
    design: Design
    held_out: list[Tensor]
    target: Target
    discount: float
    logger: Logger | None

    def sums(self, batches: Iterable[Batch]) -> StepSums:
        return added(map(self._sums, batches))

    def errors(self, sums: StepSums, counted: Tensor, batches: Iterable[Batch]) -> UnitSums:
        """Return how far each episode moves each estimate, and its weight, (rows, amounts, 4).

        Args:
            counted: what each step counts in each of the two estimates, (T, 2).
        """
        return added(self._errors(sums, counted, batch) for batch in batches)

    def forget(self, batch: Batch) -> None:
        """Drop the steps that a kept batch remembers from one pass to the next."""
        batch.forget((self.target, "steps"))

    def _sums(self, batch: Batch) -> StepSums:
        steps = self._steps(batch)

        def by_step(step: Tensor, figures: Tensor) -> Tensor:
            sums = figures.new_zeros(self.layout.stretch + 1, *figures.shape[1:])
            return sums.index_add_(0, step, figures)[:-1]

        def weights_by_step(power: int) -> Tensor:
            """An episode that has ended keeps its last weight at all later steps."""
            of_ended = by_step(steps.last_step + 1, steps.last_weights**power).cumsum(0)
            return by_step(steps.step, steps.weights**power) + of_ended

        counts = steps.sample_weights[steps.episode]
        weighted_terms = (steps.weights * steps.pace)[:, None, None] * steps.terms
        is_possible = (steps.step == 0) | (steps.weights.roll(1) > 0)
        powers = steps.ratios[is_possible, None] ** torch.arange(3)
        return StepSums(
            weights=weights_by_step(power=1),
            squares=weights_by_step(power=2),
            terms=by_step(steps.step, weighted_terms),
            running=by_step(steps.step, counts),
            count=float(steps.sample_weights.sum()),
            tails=float(steps.sample_weights @ steps.tails),
            first_values=steps.sample_weights @ steps.first_values,
            ratios=counts @ steps.ratios,
            ratio_errors=(counts * steps.ratios) @ steps.td_errors,
            moments=counts[is_possible] @ powers,
            moments_by_squares=counts[is_possible].square() @ powers,
            surprises=Range.of(steps.td_errors.numpy()),
            episodes=self.layout.episodes(
                batch, returns=steps.returns, weights=steps.last_weights, left=steps.tails
            ),
        )

    def _errors(self, sums: StepSums, counted: Tensor, batch: Batch) -> UnitSums:
        steps = self._steps(batch)
        sample_weights = steps.sample_weights[:, None]
        errors = steps.terms.new_zeros(*steps.first_values.shape, 4)
        errors[..., [PLAIN, ROBUST]] = _errors_of_means(steps, sums, counted)
        start_errors = steps.first_values - sums.first_values / sums.count
        errors[..., ROBUST] += sample_weights * start_errors / sums.count
        errors[..., POOLED] = _errors_of_pooled(steps, sums)
        errors[..., SAMPLE_WEIGHT] = sample_weights

        by_token = errors.new_zeros(len(batch), *errors.shape[1:])
        by_token[batch.starts.token] = errors
        return self.layout.summed(batch, by_token)

    def _steps(self, batch: Batch) -> _Steps:
        return batch.remembered((self.target, "steps"), partial(self._weighed_paths, batch))

    def _weighed_paths(self, batch: Batch) -> _Steps:
        horizon = self.layout.settings.stages
        paths = _Paths.of(batch, horizon)
        token = paths.token
        first = batch.starts.token
        policy = self.design.decisions(batch, self.target)
        q, v = self._held_out_values(batch, policy, paths.stages(batch, horizon))

        paid = batch.amounts[token]
        next_value = paths.goes_on[:, None] * v[(token + 1) % len(batch)]
        paid_with_tail = paid + paths.is_last[:, None] * next_value
        td_errors = paid + next_value - q[token]

        log_ratios = self._log_ratios(batch, policy, token)
        log_products = accumulate(log_ratios[:, None], (paths.step > 0).double())[:, 0]
        sample_weights = batch.sample_weights[first]
        weights = sample_weights[paths.episode] * log_products.clamp(max=_LARGEST_LOG).exp()

        # An episode with no transition keeps its sample weight, and is cut off at its start.
        discount = batch.discount(first[paths.episode], token)
        returns = v[first, 0] * (paths.lengths == 0)
        returns.index_add_(0, paths.episode, discount * paid_with_tail[:, 0])
        return _Steps(
            episode=paths.episode,
            step=paths.step,
            ratios=log_ratios.exp(),
            weights=weights,
            terms=torch.stack([paid_with_tail, td_errors], dim=2),
            pace=(discount / self.discount ** paths.step.double()).nan_to_num(1, 1),
            sample_weights=sample_weights,
            last_step=paths.lengths - 1,
            last_weights=paths.at_ends(weights, without_steps=sample_weights),
            tails=paths.at_ends(discount * paths.goes_on, torch.ones_like(sample_weights)),
            returns=returns,
            first_values=v[first],
        )

    def _held_out_values(
        self, batch: Batch, policy: Decisions, stage: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return each token's held-out Q and V at its stage, each (tokens, amounts)."""
        design = self.design
        on_device = batch.on(design.device)
        policy, stage = moved((policy, stage), design.device)
        q = torch.empty_like(batch.amounts)
        v = torch.empty_like(batch.amounts)
        for fold, rows in batch.chunks(design.chunk_rows):
            critic = self.held_out[fold]
            chunk_q, chunk_v = design.action_values(on_device, rows, policy, critic, stage[rows])
            q[rows] = chunk_q.cpu()
            v[rows] = chunk_v.cpu()
        return q, v

    def _log_ratios(self, batch: Batch, policy: Decisions, tokens: Tensor) -> Tensor:
        """Return log π/μ of those tokens' actions."""
        if policy.draws is None:
            of_policy = policy.means[policy.index, batch.actions].log()
        else:
            of_policy = self.target.log_density(batch)
        if self.logger:
            of_logger = self.logger.log_chances(batch, tokens)
        else:
            of_logger = torch.from_numpy(batch.columns[LOG_PROPENSITIES])[tokens]
        log_ratios = of_policy[tokens] - of_logger
        return log_ratios.nan_to_num(_LOG_OF_ZERO).clamp(_LOG_OF_ZERO, _LARGEST_LOG)


def _errors_of_means(steps: _Steps, sums: StepSums, counted: Tensor) -> Tensor:
    """Return how far each episode moves Σ_t counted_t · mean_t, (episodes, amounts, 2).

    With s = W / Σ W, it moves the weighted mean of x at a step by s (x − mean). Once it has ended,
    its x is 0.
    """
    inverse_sums = (1 / sums.weights).nan_to_num(posinf=0)
    means = sums.terms * inverse_sums[:, None, None]
    counted = counted[:, None]

    # The jackknife's factor 1 / (1 − s): an episode with much weight pulls the mean to itself.
    share = steps.weights * inverse_sums[steps.step]
    leverage = share / (1 - share).clamp(min=0.5)
    departures = steps.pace[:, None, None] * steps.terms - means[steps.step]
    while_running = departures * (leverage[:, None, None] * counted[steps.step])

    from_step_on = (counted * means * inverse_sums[:, None, None]).flip(0).cumsum(0).flip(0)
    from_step_on = torch.cat([from_step_on, torch.zeros_like(from_step_on[:1])])
    once_ended = -steps.last_weights[:, None, None] * from_step_on[steps.last_step + 1]
    return once_ended.index_add_(0, steps.episode, while_running)


def _errors_of_pooled(steps: _Steps, sums: StepSums) -> Tensor:
    """Return how far each episode moves the pooled error, (episodes, amounts)."""
    ratios = (steps.sample_weights[steps.episode] * steps.ratios)[:, None]
    by_step = ratios * (steps.td_errors - sums.pooled_error) / sums.ratios
    return torch.zeros_like(steps.first_values).index_add_(0, steps.episode, by_step.nan_to_num(0))
