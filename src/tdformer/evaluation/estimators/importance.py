"""Self-normalised per-decision importance weights, in two passes over a log.

With W_it episode i's sample weight times the product of π/μ over its steps up to t, which stays as
it is once the episode has ended, an estimate is

    base + Σ_t γᵗ Σ_i W_it x_it / Σ_i W_it.

Here π is the policy's chance of the logged action, and μ the logging policy's, its propensity.

For plain importance weighting x is the reward, and the base is 0 (Precup et al., 2000). For the
doubly robust estimate x is the held-out TD error, and the base is the mean V of the starts (Thomas
and Brunskill, 2016). V stands for what follows a cut-off, and in the doubly robust estimate also
for the steps at which too few episodes have weight. That part is corrected by the *pooled error*,
the mean TD error of all steps, each under its own π/μ alone.
"""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tdformer.evaluation.estimators.base import as_terms, unseen
from tdformer.evaluation.estimators.distributions import of_episodes
from tdformer.evaluation.estimators.inquiry import Estimator, Inquiry, Scored
from tdformer.evaluation.estimators.td import TD
from tdformer.evaluation.estimators.weighting import (
    PLAIN,
    POOLED,
    ROBUST,
    SAMPLE_WEIGHT,
    StepSums,
    Weigher,
)
from tdformer.evaluation.fit.fit import Fit
from tdformer.evaluation.fit.propensities import Logger
from tdformer.evaluation.fit.refutation import has_outcome_in_state
from tdformer.evaluation.scores import EITHER, PROPENSITIES, Bias, Diagnostics, Score, Terms
from tdformer.logs.notes import Note
from tdformer.policies.targets import Target
from tdformer.settings.thresholds import ENOUGH, LONG_EPISODE, REJECT, SURE_ERRORS
from tdformer.support.messages import option
from tdformer.transitions.batch import UnitSums
from tdformer.transitions.totals import Range, steps_worth
from tdformer.values.critics.base import Solved

_RATIO_SLACK = 0.05  # a mean ratio this near to 1 passes, however many rows there are
_MOSTLY_UNREACHED = 0.5  # of the steps: weights that miss more cannot test another estimator

_CONTRADICTED = (
    "The doubly robust estimate contradicts plain importance weighting, which therefore has no "
    "say. The propensities in {} may be slightly off."
)


class Weighting(Estimator):
    names = ("importance", "doubly-robust")

    def obstacle(self, fit: Fit, target: Target) -> str | None:
        if obstacle := _obstacle_to_any_weights(fit, target):
            return obstacle
        # The chances of discrete actions can be estimated instead, but not densities.
        if not _is_discrete(fit) and fit.clocked(on_policy=False).parts.propensities_are_refuted:
            column = fit.log.propensities
            return f"cannot use {column}, which the logged actions refute. Check that column"
        return None

    def remark(self, fit: Fit, obstacle: str) -> str | None:
        if not fit.log.propensities:
            return None
        return f"The propensities were not used. Weighting {obstacle}."

    def score(self, inquiry: Inquiry, target: Target) -> list[Scored]:
        fit = inquiry.fit
        (td,) = inquiry.scores(TD, target)
        logger = None if fit.trusts_propensities else fit.process.logger
        weighted = _Weighted.of(fit, inquiry.solutions[target].solved, logger)
        robust = replace(td.score.each(weighted.doubly_robust), distribution=None)
        plain = td.score.each(weighted.plain)
        return [_checked_plain(plain, robust, weighted), Scored(robust)]


WEIGHTED = Weighting()


def with_refuted_reading(scores: list[Score], inquiry: Inquiry, target: Target) -> list[Score]:
    """Where the log refutes its propensities, give each score what plain weighting by them says.

    They may be true all the same, if the state holds something that followed the action. Plain
    weighting reads no state, and would then be the only estimate that is right.
    """
    fit = inquiry.fit
    if not fit.parts.propensities_are_refuted or _obstacle_to_any_weights(fit, target):
        return scores
    (td,) = inquiry.scores(TD, target)
    weighted = _Weighted.of(fit, inquiry.solutions[target].solved, logger=None)
    readings = [weighted.plain(own, amount) for amount, own in enumerate(td.score.by_amount)]

    def with_reading(score: Score, amount: int) -> Score:
        return replace(score, other_reading=readings[amount])

    return [score.each(with_reading) for score in scores]


def _obstacle_to_any_weights(fit: Fit, target: Target) -> str | None:
    log = fit.log
    for note in log.totals.notes:
        if note.kind == "unused_propensities":
            column = note.subjects[0]
            return f"cannot use {column}. Name it with {option('propensity')} to be shown why"
    if log.given is not None:
        return f"follows the logged episodes from their starts. Leave out {option('start_states')}"
    if _is_discrete(fit):
        return None
    if not log.propensities:
        return f"needs the densities of continuous actions. Name them with {option('propensity')}"
    if not target.has_density:
        return "needs the density of a continuous action. Let the policy return a distribution"
    return None


def _is_discrete(fit: Fit) -> bool:
    return bool(fit.log.actions and fit.log.actions.labels)


@dataclass(frozen=True, kw_only=True)
class _Reach:
    """This says how far along the episodes the weights reach.

    Attributes:
        effective: the effective number of episodes at each step, (Σ W)² / Σ W², (T,).
        shares: each step's share of all the discounted steps, (T,).
        counted: what each step counts in the two estimates, (T, 2). That is its discount, or for
            the doubly robust estimate 0 from the first step that too few episodes reach.
        unreached: the share of the discounted steps from that one on.
        tail: the mean discount at which episodes are cut off.
        steps: the discounted steps of an episode that is not cut off.
    """

    effective: Tensor
    shares: Tensor
    counted: Tensor
    unreached: float
    tail: float
    steps: float

    @classmethod
    def of(cls, sums: StepSums, fit: Fit) -> "_Reach":
        discounts = fit.log.discount ** torch.arange(len(sums.weights)).double()
        effective = (sums.weights.square() / sums.squares).nan_to_num(0).clamp(min=1)
        # Weights that average less than 1 have missed episodes, however even they are.
        mean_weights = (sums.weights / sums.count).clamp(max=1)
        is_reached = (effective * mean_weights.square() >= ENOUGH).cummin(dim=0).values

        all_steps = float(discounts @ sums.running)
        shares = (discounts * sums.running / all_steps).nan_to_num(0)
        whole_episodes = max(sums.count - sums.tails, 1)
        most_steps = steps_worth(fit.log.discount, fit.settings.stages)
        return cls(
            effective=effective,
            shares=shares,
            counted=torch.stack([discounts, discounts * is_reached], dim=1),
            unreached=float(shares[~is_reached].sum()),
            tail=sums.tails / sums.count,
            steps=min(all_steps / whole_episodes, most_steps),
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class _Weighted:
    """This has what the two passes found, and makes the scores from it.

    Its methods take TD's score of the same amount, since both estimates rest in part on its critic.

    Attributes:
        is_estimated: the propensities are a fitted logging policy's, and not the log's.
        errors: as `Weigher.errors` returns them.
        mean_ratio: that of π/μ, or None if it is 1 as it should be.
    """

    fit: Fit
    target: Target
    is_estimated: bool
    sums: StepSums
    reach: _Reach
    errors: UnitSums
    mean_ratio: float | None

    @classmethod
    def of(cls, fit: Fit, solved: Solved, logger: Logger | None) -> "_Weighted":
        """Make the two passes. Without a `logger`, the propensities are the log's."""
        totals = fit.log.totals
        has_long_episodes = totals.rows > LONG_EPISODE * totals.episodes
        # Weights that will not reach far are not worth a pass over more than TD has read.
        passes = solved.passes if logger and has_long_episodes else fit.passes
        weigher = Weigher(
            layout=passes.layout,
            design=solved.solution.design,
            held_out=solved.solution.held_out_by_amount,
            target=solved.target,
            discount=fit.log.discount,
            logger=logger,
        )
        sums = passes.run("Weighting the episodes", weigher.sums)
        reach = _Reach.of(sums, fit)
        errors = passes.run("Weighing the errors", partial(weigher.errors, sums, reach.counted))
        if passes.kept is not None:
            weigher.forget(passes.kept)
        return cls(
            fit=fit,
            target=solved.target,
            is_estimated=logger is not None,
            sums=sums,
            reach=reach,
            errors=errors,
            mean_ratio=_mean_ratio(sums),
        )

    def plain(self, td: Score, amount: int) -> Score:
        """Return the score of plain weighting, whose critic stands only for what is cut off."""
        critic_share = self.reach.tail
        has_critic = math.isfinite(self._start_value(amount))
        few_weights = self.reach.unreached * np.ptp(self.fit.own_range(amount))
        return Score(
            "importance",
            terms=self._terms(PLAIN, amount, critic_share, base=0.0 if has_critic else math.nan),
            diagnostics=self._diagnostics(td, amount),
            bias=self._critic_bias(td, critic_share) | {"few weights": np.array([few_weights])},
            unseen=self._unseen(PLAIN, amount),
            lean=critic_share * td.lean,
            assumes=PROPENSITIES,
            refutation=self._refutation(PLAIN),
        )

    def doubly_robust(self, td: Score, amount: int) -> Score:
        """Return the doubly robust score, whose critic stands for the unreached steps too."""
        critic_share = 1 - (1 - self.reach.unreached) * (1 - self.reach.tail)
        base = math.nan if math.isnan(td.terms.mean) else self._start_value(amount)
        return Score(
            "doubly-robust",
            terms=self._terms(ROBUST, amount, critic_share, base=base),
            diagnostics=self._diagnostics(td, amount),
            bias=self._critic_bias(td, critic_share),
            unseen=self._unseen(ROBUST, amount),
            lean=critic_share * td.lean,
            assumes=EITHER,
            refutation=self._refutation(ROBUST),
        )

    def _start_value(self, amount: int) -> float:
        return float(self.sums.first_values[amount]) / self.sums.count

    def _terms(self, estimate: int, amount: int, critic_share: float, base: float) -> Terms:
        """Return the terms of base + Σ_t counted_t · mean_t + the critic's steps · pooled error."""
        sums = self.sums
        means = (sums.terms[:, amount, estimate] / sums.weights).nan_to_num(0, 0, 0)
        critic_steps = critic_share * self.reach.steps
        value = base + float(self.reach.counted[:, estimate] @ means)
        value += critic_steps * float(sums.pooled_error[amount])

        errors = self.errors.sums[:, amount]
        of_means = as_terms(self.errors, sums.count * errors[:, estimate], errors[:, SAMPLE_WEIGHT])
        of_pooled = as_terms(self.errors, errors[:, POOLED])
        return of_means.plus(of_pooled, times=critic_steps).at(value)

    def _critic_bias(self, td: Score, critic_share: float) -> Bias:
        """Scale TD's biases to the critic's share. The noise of a policy's draws stays whole."""
        return {
            source: sizes if source == self.target.noise else sizes * critic_share
            for source, sizes in td.bias.items()
        }

    def _diagnostics(self, td: Score, amount: int) -> Diagnostics:
        reach = self.reach
        of_td = td.diagnostics
        # Estimated ratios that do not average 1 show actions that the log lacks.
        missed = 0.0
        if self.is_estimated and self.mean_ratio is not None:
            missed = abs(1 - self.mean_ratio)
        # A critic has no memory, so it does not cover what a policy with one does after a cut-off.
        uncovered_by_critic = 1 if self.target.has_memory else of_td.uncovered or 0
        return Diagnostics(
            unsupported=of_td.unsupported,
            uncovered=min(max(reach.unreached, missed, reach.tail * uncovered_by_critic), 1),
            history_gain=reach.tail * of_td.history_gain,
            mean_ratio=None if self.is_estimated else self.mean_ratio,
            effective_episodes=float(1 / (reach.shares / reach.effective).sum()),
            state_values=np.nan_to_num(of_td.state_values).clip(*self.fit.log_of(amount).bounds),
        )

    def _unseen(self, estimate: int, amount: int) -> tuple[float, float]:
        """One more episode would have 1 / `effective` of the weight at a step."""
        reach = self.reach
        weight = float((reach.shares / reach.effective) @ reach.counted[:, estimate])
        surprises = Range(self.sums.surprises.low[amount], self.sums.surprises.high[amount])
        return unseen(weight, surprises, self.fit, amount)

    def _refutation(self, estimate: int) -> str | None:
        """Return the warning for an estimator that disagrees with this one, if it has a say."""
        reaches_little = self.reach.unreached > _MOSTLY_UNREACHED
        if self.is_estimated:
            # Without a critic, an error in estimated propensities goes straight into the value.
            has_say = estimate == ROBUST and not reaches_little
            return "own_episodes_disagree" if has_say else None
        has_say = self.mean_ratio is None and (estimate == ROBUST or not reaches_little)
        return "propensities_disagree" if has_say else None


def _mean_ratio(sums: StepSums) -> float | None:
    """Return the mean of π/μ, or None if it is 1 within chance.

    True ratios average 1 if the log covers the policy.
    """
    count, total, _ = sums.moments.tolist()
    count = count or 1
    mean = total / count
    # With w the sample weights, this is Σ w² (ratio − mean)².
    zeroth, first, second = sums.moments_by_squares.tolist()
    scatter = second - 2 * mean * first + mean**2 * zeroth
    chance = SURE_ERRORS * math.sqrt(max(scatter, 0)) / count
    return None if abs(mean - 1) <= max(chance, _RATIO_SLACK) else float(mean)


def _checked_plain(plain: Score, robust: Score, weighted: _Weighted) -> Scored:
    """Set plain weighting against the doubly robust estimate, and give it its distribution."""
    fit = weighted.fit
    is_by_logged_weights_alone = not (weighted.is_estimated or weighted.reach.unreached)
    if is_by_logged_weights_alone and not has_outcome_in_state(fit.log.sample):
        had_say = plain.refutation is not None
        plain = plain.each(partial(_checked_against, robust, fit))
        if had_say and plain.refutation is None:
            note = Note("sentence", (_CONTRADICTED.format(fit.log.propensities),))
            return Scored(replace(plain, distribution=None), notes=(note,))
    # Weights that do not average 1 are wrong, or have missed episodes.
    if weighted.mean_ratio is not None:
        return Scored(replace(plain, distribution=None))
    return Scored(replace(plain, distribution=partial(of_episodes, weighted.sums.episodes)))


def _checked_against(robust: Score, fit: Fit, plain: Score, amount: int) -> Score:
    """Take away plain weighting's say, if the doubly robust estimate contradicts it.

    The two differ by the weighted mean of Q less that of V. Under true propensities that is 0,
    however wrong the critic is. So a gap speaks against the weights, and never against the critic.
    """
    gap = replace(plain.terms, sums=plain.terms.sums - robust.by_amount[amount].terms.sums)
    allowed = gap.half_width(REJECT) + fit.log_of(amount).noise
    return replace(plain, refutation=None) if abs(gap.mean) > allowed else plain
