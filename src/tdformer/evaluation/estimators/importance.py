"""Self-normalised per-decision importance weights, in two passes over a log.

With W_it episode i's sample weight times the product of π/μ over its steps up to t, which stays as
it is once the episode has ended, an estimate is

    base + Σ_t γᵗ Σ_i W_it x_it / Σ_i W_it.

For importance weighting x is the reward (Precup et al., 2000). For the doubly robust estimate it is
the held-out TD error, and the base is the mean V of the starts (Thomas and Brunskill, 2016). V
stands for what follows a cut-off, and for the doubly robust estimate also for the steps at which
too few episodes have weight. That part is corrected by the mean TD error under one step's π/μ.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from tdformer.evaluation.estimators.base import as_terms, unseen
from tdformer.evaluation.estimators.distributions import of_episodes
from tdformer.evaluation.estimators.inquiry import Estimator, Inquiry, Scored
from tdformer.evaluation.estimators.td import TD
from tdformer.evaluation.fit.fit import Fit
from tdformer.evaluation.fit.propensities import Logger, has_outcome_in_state
from tdformer.evaluation.scores import EITHER, PROPENSITIES, Diagnostics, Score
from tdformer.logs.notes import Note
from tdformer.logs.streaming.piece import LOG_PROPENSITIES
from tdformer.policies.targets import Target
from tdformer.settings.thresholds import ENOUGH, MATTERS, NOTABLE, REJECT, SURE_ERRORS
from tdformer.support.devices import moved
from tdformer.support.messages import option
from tdformer.support.parallel import Additive, added
from tdformer.td.scan import accumulate
from tdformer.transitions.batch import Batch, Episodes, UnitSums
from tdformer.transitions.layout import Layout
from tdformer.transitions.totals import Range, steps_worth
from tdformer.values.critics.base import Solved
from tdformer.values.lstd import Design

_NAMES = ("importance", "doubly-robust")
_CONTRADICTED = (
    "The doubly robust estimate contradicts plain importance weighting, which therefore has no "
    "say. The propensities in {} may be slightly off."
)
_LOG_LIMIT = 300.0  # the square of such a weight is still finite


def _obstacle(fit: Fit, target: Target) -> str | None:
    log = fit.log
    for note in (x for x in log.totals.notes if x.kind == "unused_propensities"):
        return f"cannot use {note.subjects[0]}. Name it with {option('propensity')} to be shown why"
    if log.given is not None:
        return f"follows the logged episodes from their starts. Leave out {option('start_states')}"
    if log.actions and log.actions.labels:
        return None
    if not log.propensities:
        return f"needs the densities of continuous actions. Name them with {option('propensity')}"
    if not target.has_density:
        return "needs the density of a continuous action. Let the policy return a distribution"
    if fit.clocked(False).parts.propensities_are_refuted:
        return f"cannot use {log.propensities}, which the logged actions refute. Check that column"
    return None


class Weighting(Estimator):
    names = _NAMES

    def obstacle(self, fit: Fit, target: Target) -> str | None:
        return _obstacle(fit, target)

    def remark(self, fit: Fit, obstacle: str) -> str | None:
        if not fit.log.propensities:
            return None
        return f"The propensities were not used. Weighting {obstacle}."

    def score(self, inquiry: Inquiry, target: Target) -> list[Scored]:
        (of_td,) = inquiry.scores(TD, target)
        return _score(inquiry.fit, inquiry.solutions[target].solved, of_td.score)


WEIGHTED = Weighting()


def _score(fit: Fit, solved: Solved, td: Score) -> list[Scored]:
    solution = solved.solution
    log = fit.log
    logger = None if fit.trusts_propensities else fit.process.logger
    # Estimated weights seldom reach the end of a long episode, and are then not worth a pass.
    is_long = log.totals.rows > ENOUGH * log.totals.episodes
    passes = solved.passes if logger and is_long else fit.passes
    given = solution.design, solution.held_out_by_amount, solved.target, log.discount, logger
    weighting = _Weighting(passes.layout, *given)
    sums = passes.run("Weighting the episodes", weighting.sums)

    episodes, tails, *first_values = sums.of_episodes.tolist()
    weights = sums.weights
    discounts = log.discount ** torch.arange(len(weights)).double()
    effective = (weights.square() / sums.squares).nan_to_num(0).clamp(min=1)  # Kish's
    # Weights that average less than 1 have missed episodes, however even they are.
    seen = effective * (weights / episodes).clamp(max=1).square()
    is_reached = (seen >= ENOUGH).cummin(dim=0).values
    counted = torch.stack([discounts, discounts * is_reached], dim=1)
    found = passes.run("Weighing the errors", partial(weighting.errors, sums, counted))
    if passes.kept is not None:
        passes.kept.forget((solved.target, "steps"))

    length = float(discounts @ sums.steps)
    tail = tails / episodes
    shares = (discounts * sums.steps / length).nan_to_num(0)
    beyond = float(shares[~is_reached].sum())
    ratio = sums.mean_ratio(fit)
    steps = min(length / max(episodes - tails, 1), steps_worth(log.discount, fit.settings.stages))
    means = (sums.terms / weights[:, None, None]).nan_to_num(0, 0, 0)
    values = (counted[:, None] * means).sum(dim=0).tolist()
    count = found.sums[:, 0, 3]

    def scored(k: int, theirs: Score, amount: int) -> Score:
        """Estimate 0 is importance weighting, and 1 is doubly robust. `theirs` is TD's score."""
        left = 1 - (1 - k * beyond) * (1 - tail)  # the critic's share in the value
        own = found.sums[:, amount, k]
        pooled = as_terms(found, found.sums[:, amount, 2])
        terms = as_terms(found, episodes * own, count).plus(pooled, left * steps)
        value = k * first_values[amount] / episodes + values[amount][k]
        value += left * steps * float(sums.pooled_error[amount])
        terms = terms.at(math.nan if k and math.isnan(theirs.terms.mean) else value)
        noise = solved.target.noise
        checked = theirs.diagnostics
        bias = {name: x * (left if name != noise else 1) for name, x in theirs.bias.items()}
        bias["few weights"] = np.array([(1 - k) * beyond * np.ptp(fit.own_range(amount))])
        missed = abs(1 - ratio) if logger and ratio is not None else 0.0
        # A critic has no memory, so it does not cover what a policy with one does after a cut-off.
        after = tail * (1 if solved.target.has_memory else checked.uncovered or 0)
        diagnostics = Diagnostics(
            unsupported=checked.unsupported,
            uncovered=min(max(beyond, missed, after), 1),
            history_gain=tail * checked.history_gain,
            mean_ratio=None if logger else ratio,
            effective_episodes=float(1 / (shares / effective).sum()),
            state_values=np.nan_to_num(checked.state_values).clip(*fit.log_of(amount).bounds),
        )
        # One more episode would weigh 1 / effective at a step.
        surprises = Range(sums.surprises.low[amount], sums.surprises.high[amount])
        rare = unseen(float((shares / effective) @ counted[:, k]), surprises, fit, amount)
        # Without a critic, an error in estimated propensities would go straight into the value.
        code = ("own_episodes_disagree" if k else None) if logger else "propensities_disagree"
        # Nor has it anything to say of the steps that its weights do not reach.
        if diagnostics.mean_ratio is not None or ((logger or not k) and beyond > MATTERS):
            code = None
        doubts = diagnostics, bias, rare, left * theirs.lean
        return Score(_NAMES[k], terms, *doubts, assumes=(PROPENSITIES, EITHER)[k], refutation=code)

    plain, robust = (td.each(partial(scored, k)) for k in range(2))
    notes: tuple[Note, ...] = ()
    if not (logger or beyond or has_outcome_in_state(log.sample)):
        checked = plain.each(partial(_checked_against, robust, fit))
        if plain.refutation and not checked.refutation:
            notes = (Note("sentence", (_CONTRADICTED.format(log.propensities),)),)
        plain = checked
    # Weights that do not average 1 are wrong, or have missed episodes.
    distribution = partial(of_episodes, sums.episodes) if ratio is None else None
    return [
        Scored(replace(plain, distribution=None if notes else distribution), notes=notes),
        Scored(replace(robust, distribution=None)),
    ]


def _checked_against(robust: Score, fit: Fit, plain: Score, amount: int) -> Score:
    """Take away plain weighting's say, if the doubly robust estimate contradicts it.

    The two differ by the weighted mean of Q less that of V. Under true propensities that is 0,
    however wrong the critic is. So a gap speaks against the weights, and never against the critic.
    """
    gap = replace(plain.terms, sums=plain.terms.sums - robust.by_amount[amount].terms.sums)
    allowed = gap.half_width(REJECT) + fit.log_of(amount).noise
    return replace(plain, refutation=None) if abs(gap.mean) > allowed else plain


class _Steps(NamedTuple):
    """`_Steps` are each episode's transitions up to its first cut, with its first and last.

    Attributes:
        sample_weights: those of the episodes.
        ratios, weights: π/μ of the step, and W.
        terms: (steps, amounts, 2), the x of importance weighting and of the doubly robust estimate.
        pace: the discount to the step, over what it would be if all had the mean duration.
        returns: each episode's rewards, with V where it is cut off.
        first_values, tails: V of each start, and the discount that is left where it is cut off.
    """

    sample_weights: Tensor
    episode: Tensor
    step: Tensor
    ratios: Tensor
    weights: Tensor
    terms: Tensor
    pace: Tensor
    returns: Tensor
    first_values: Tensor
    last_step: Tensor
    last_weights: Tensor
    tails: Tensor


@dataclass(frozen=True)
class _StepSums(Additive):
    """`_StepSums` are the sums of the first pass, all under the sample weights.

    Attributes:
        surprises: the range of the held-out TD errors.
        weights, squares, terms, steps: for each t, Σ W, Σ W², Σ W x and the episodes that take it.
        of_episodes: their number, and the sums of their `tails` and `first_values`.
        ratios: the sums of the `ratios`, and of them times the TD errors.
        moments: the first three of the ratios, at steps that the policy could have come to. A
            second row has them under the squares of the sample weights.
        episodes: their returns and their last weights.
    """

    surprises: Range
    weights: Tensor
    squares: Tensor
    terms: Tensor
    steps: Tensor
    of_episodes: Tensor
    ratios: Tensor
    moments: Tensor
    episodes: Episodes

    @property
    def pooled_error(self) -> Tensor:
        return (self.ratios[1:] / self.ratios[0]).nan_to_num(0)

    def mean_ratio(self, fit: Fit) -> float | None:
        """Return the mean ratio, or None if it is 1 within chance.

        True ratios average 1 if the log covers the policy.
        """
        (count, total, _), squared = self.moments.tolist()
        count = count or 1
        mean = total / count
        scatter = squared[2] - 2 * mean * squared[1] + mean**2 * squared[0]  # Σ w² (ratio − mean)²
        chance = SURE_ERRORS * math.sqrt(max(scatter, 0)) / count
        return None if abs(mean - 1) <= max(chance, NOTABLE) else float(mean)


@dataclass(frozen=True, eq=False)
class _Weighting:
    """A weighting is all that a worker needs.

    Without a `logger`, the propensities are the log's.
    """

    layout: Layout
    design: Design
    held_out: list[Tensor]
    target: Target
    discount: float
    logger: Logger | None

    def sums(self, batches: Iterable[Batch]) -> _StepSums:
        return added(map(self._sums, batches))

    def errors(self, sums: _StepSums, counted: Tensor, batches: Iterable[Batch]) -> UnitSums:
        """Return how far each episode moves the two estimates and the pooled error, and its weight.

        Step t counts `counted[t, k]` in estimate k.
        """
        return added(self._errors(sums, counted, batch) for batch in batches)

    def _sums(self, batch: Batch) -> _StepSums:
        found = self._steps(batch)
        length = self.layout.stretch

        def by_step(step: Tensor, amounts: Tensor) -> Tensor:
            return amounts.new_zeros(length + 1, *amounts.shape[1:]).index_add_(0, step, amounts)

        weights = found.weights
        last = found.last_weights
        ratios = found.ratios
        powers = [
            by_step(found.step, weights**k) + by_step(found.last_step + 1, last**k).cumsum(0)
            for k in (1, 2)
        ]
        terms = by_step(found.step, (weights * found.pace)[:, None, None] * found.terms)
        counts = found.sample_weights[found.episode]
        steps = by_step(found.step, counts)
        by_t = powers[0][:-1], powers[1][:-1], terms[:-1], steps[:-1]
        each = torch.column_stack([torch.ones_like(found.tails), found.tails, found.first_values])
        pooled = torch.cat([(counts @ ratios)[None], (counts * ratios) @ found.terms[..., 1]])
        is_possible = (found.step == 0) | (weights.roll(1) > 0)
        possible = ratios[is_possible, None] ** torch.arange(3)
        moments = torch.stack([counts[is_possible] ** k @ possible for k in (1, 2)])
        surprises = Range.of(found.terms[..., 1].numpy())
        episodes = self.layout.episodes(batch, found.returns, last, found.tails)
        return _StepSums(surprises, *by_t, found.sample_weights @ each, pooled, moments, episodes)

    def _errors(self, sums: _StepSums, counted: Tensor, batch: Batch) -> UnitSums:
        found = self._steps(batch)
        inverse = (1 / sums.weights).nan_to_num(posinf=0)
        means = sums.terms * inverse[:, None, None]
        counted = counted[:, None]
        # The jackknife's errors: an episode with much of the weight pulls the mean to itself.
        share = found.weights * inverse[found.step]
        own = found.pace[:, None, None] * found.terms - means[found.step]
        own *= (share / (1 - share).clamp(min=0.5))[:, None, None] * counted[found.step]
        later = (counted * means * inverse[:, None, None]).flip(0).cumsum(0).flip(0)
        later = torch.cat([later, torch.zeros_like(later[:1])])
        errors = -found.last_weights[:, None, None] * later[found.last_step + 1]
        count = sums.of_episodes[0]
        total = sums.of_episodes[2:]
        sample_weights = found.sample_weights[:, None]
        errors[..., 1] += sample_weights * (found.first_values - total / count) / count
        ratios = sample_weights[found.episode] * found.ratios[:, None]
        pooled = ratios * (found.terms[..., 1] - sums.pooled_error) / sums.ratios[0]
        own = torch.cat([own, pooled.nan_to_num(0)[..., None]], dim=2)
        errors = pad(pad(errors, (0, 1)).index_add_(0, found.episode, own), (0, 1))
        errors[..., -1] = sample_weights
        by_token = errors.new_zeros(len(batch), *errors.shape[1:])
        by_token[batch.starts.token] = errors
        return self.layout.summed(batch, by_token)

    def _steps(self, batch: Batch) -> _Steps:
        return batch.remembered((self.target, "steps"), lambda: self._followed(batch))

    def _followed(self, batch: Batch) -> _Steps:
        settings = self.layout.settings
        first = batch.starts.token
        horizon = settings.stages
        stop = batch.stops(first)
        lengths = (stop - first + batch.is_source[stop]).clamp(max=horizon or len(batch))
        episode = torch.arange(len(first)).repeat_interleave(lengths)
        step = torch.arange(len(episode)) - (lengths.cumsum(0) - lengths)[episode]
        token = first[episode] + step
        goes_on = batch.discounts[token] * (step + 1 != (horizon or 0))

        stage = torch.full_like(batch.unit, (horizon or 1) - 1)
        if horizon:
            stage[token[goes_on > 0] + 1] = horizon - 2 - step[goes_on > 0]
        q, v, log_chances = self._read(batch, stage)
        later = goes_on[:, None] * v[(token + 1) % len(batch)]
        is_last = step + 1 == lengths[episode]
        paid = batch.amounts[token]
        terms = torch.stack([paid + is_last[:, None] * later, paid + later - q[token]], dim=2)

        if self.logger:
            logged = self.logger.log_chances(batch, token)
        else:
            logged = torch.from_numpy(batch.columns[LOG_PROPENSITIES])[token]
        log_ratios = (log_chances[token] - logged).nan_to_num(-1e4).clamp(-1e4, _LOG_LIMIT)
        log_weights = accumulate(log_ratios[:, None], (step > 0).double())[:, 0]
        sample_weights = batch.sample_weights[first]
        weights = sample_weights[episode] * log_weights.clamp(max=_LOG_LIMIT).exp()
        # An episode with no transition keeps its sample weight, and is cut off at once.
        last_weights = sample_weights.clone()
        tails = torch.ones_like(sample_weights)
        last_weights[episode[is_last]] = weights[is_last]
        discount = batch.discount(first[episode], token)
        tails[episode[is_last]] = (discount * goes_on)[is_last]
        pace = (discount / self.discount ** step.double()).nan_to_num(1, 1)
        returns = (v[first, 0] * (lengths == 0)).index_add_(0, episode, discount * terms[:, 0, 0])
        ends = returns, v[first], lengths - 1, last_weights, tails
        return _Steps(sample_weights, episode, step, log_ratios.exp(), weights, terms, pace, *ends)

    def _read(self, batch: Batch, stage: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return each token's held-out Q and V at its stage, and log π of its action."""
        design = self.design
        policy = self.design.decisions(batch, self.target)
        q, v = (torch.empty_like(batch.amounts) for _ in range(2))
        there, decisions, stages = batch.on(design.device), *moved((policy, stage), design.device)
        for fold, rows in batch.chunks(design.chunk_rows):
            given = decisions, self.held_out[fold], stages[rows]
            q[rows], v[rows] = (x.cpu() for x in design.action_values(there, rows, *given))
        if policy.draws is None:
            return q, v, policy.means[policy.index, batch.actions].log()
        return q, v, self.target.log_density(batch)
