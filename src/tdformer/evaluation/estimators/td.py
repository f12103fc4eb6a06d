"""The default estimator: sum, solve, weigh the errors, judge. It is the same for all features."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from tdformer._devices import moved
from tdformer.evaluation.checks.held_out import Explanation, HeldOutFit, realised_returns
from tdformer.evaluation.checks.markov import history_gain
from tdformer.evaluation.checks.support import Support
from tdformer.evaluation.checks.verdict import Evidence, judge, repeated_episodes
from tdformer.evaluation.core.errors import ErrorPass, Errors, UnitSums, Weights
from tdformer.evaluation.core.intervals import (
    Influence,
    Interval,
    blended_interval,
    interval_elsewhere,
    off_policy_interval,
    td_interval,
)
from tdformer.evaluation.core.log import Log, Starts
from tdformer.evaluation.core.lstd import Solution
from tdformer.evaluation.core.targets import Target
from tdformer.evaluation.estimators.estimate import Estimate, Statistics
from tdformer.evaluation.features import KINDS
from tdformer.evaluation.features.base import Estimand, Features, Fit
from tdformer.logs.notes import Note, joined
from tdformer.logs.streaming.plan import STRETCH


class TD:
    """An `Estimator`. Features are chosen once for a log, however often it is called.

    Args:
        earlier: a result whose features serve the logging policy. If the log was surveyed as an
            addition to that result's, its sums are added to.
    """

    def __init__(
        self, earlier: Statistics | None = None, kinds: Sequence[type[Features]] = KINDS
    ) -> None:
        self._earlier, self._kinds = earlier, kinds
        self._chosen: dict[tuple[Log, bool], Features] = {}

    def __call__(self, log: Log, targets: Sequence[Target]) -> list[list[Estimate]]:
        others, size = [x for x in targets if not x.on_policy], log.tuning.policies_at_once
        groups = [[target] for target in targets if target.on_policy]
        groups += [others[first : first + size] for first in range(0, len(others), size)]
        found: dict[Target, list[Estimate]] = {}
        for group in groups:
            found |= dict(zip(group, self._in_two_passes(log, group), strict=True))
        return [found[target] for target in targets]

    def _in_two_passes(self, log: Log, targets: list[Target]) -> list[list[Estimate]]:
        fits = self._features(log, targets[0].on_policy).fit(log, targets)
        estimands = [_estimands(fit) for fit in fits]
        weights = [
            Weights(
                fit.solution.weights,
                fit.solution.held_out,
                [torch.stack([each.adjoint for each in block], dim=1) for block in blocks],
            )
            for fit, blocks in zip(fits, estimands, strict=True)
        ]
        weigh = ErrorPass(
            fits[0].solution.design, targets, weights, log.settings, log.folds.modulus
        )
        errors = log.run("Weighing the errors", weigh)
        conclude = (
            partial(_of_logging_policy, self._earlier) if targets[0].on_policy else _of_another
        )
        return list(map(conclude, fits, estimands, errors))

    def _features(self, log: Log, on_policy: bool) -> Features:
        if self._earlier and on_policy:
            return self._earlier.features if log.earlier else self._earlier.features.without_sums()
        if (log, on_policy) not in self._chosen:
            suited = (kind.chosen(log, on_policy) for kind in self._kinds)
            self._chosen[log, on_policy] = next(filter(None, suited))
        return self._chosen[log, on_policy]


def _estimands(fit: Fit) -> list[list[Estimand]]:
    """In the order of a batch's `returns`, with a block for each of the log's `starts`.

    Given start states have one more block.
    """
    log, solution, on_policy, found = fit.log, fit.solution, fit.target.on_policy, list[Estimand]()

    def estimand(summed: Tensor, earned: float, count: int) -> Estimand:
        functional = summed / count
        adjoint = solution.adjoint(functional)
        plain = earned / count + float((functional * solution.weights).sum())
        corrected = plain + solution.shrinkage(adjoint)
        found.append(Estimand(functional, adjoint, plain, corrected, len(found)))
        return found[-1]

    blocks = [
        [
            estimand(fit.functionals[:, len(found)], earned, starts.counts.episodes)
            for earned in (0.0, starts.counts.earned)[: 1 + on_policy]
        ]
        for starts in log.starts
    ]
    if (given := log.starts[0].given) is not None:
        design, stages = solution.design, solution.weights.shape[1]
        policy, stage = (
            moved(fit.target.at(given), design.device),
            torch.full([len(given)], stages - 1),
        )
        summed = design.functional(given, policy, given.new_ones(len(given)), stage, stages)
        blocks.append([estimand(summed, 0.0, len(given))])
    return blocks


def _of_logging_policy(
    earlier: Statistics | None, fit: Fit, blocks: list[list[Estimand]], errors: Errors
) -> list[Estimate]:
    log, solution, by_unit, sample = fit.log, fit.solution, errors.by_unit, fit.log.sample
    values, exact = solution.held_out_values(sample), solution.design.is_table
    predicted, realised = (
        values[sample.is_source],
        realised_returns(solution, sample, log.settings.gamma),
    )
    held_out = HeldOutFit.of(predicted, realised, _history_gain(log, solution, values))
    caveats = earlier.features.doubts(log) if earlier else []
    if added_to := log.earlier and earlier:
        new = log.survey.totals.counts.transitions / log.totals.counts.transitions
        by_unit, held_out = (
            by_unit + added_to.errors.diluted(1 - new),
            held_out.after(added_to.held_out, new),
        )
        caveats += repeated_episodes(added_to.totals, log.survey.totals, log.tuning)
    notes, kept_share = (
        tuple(map(Note.worded, caveats)),
        earlier.share if earlier and not exact else None,
    )
    # After an update, the rows of the earlier logs are not at hand.
    explanation = (
        None if added_to else Explanation.of(log, solution, errors.surprises, predicted, realised)
    )

    estimates = []
    for starts, (td, future) in zip(log.starts, blocks, strict=False):
        interval = _blended(log, _influence(td, by_unit), _influence(future, by_unit), kept_share)
        if is_given := starts.given is not None:
            td = future = blocks[-1][0]
            interval = interval_elsewhere(_influence(td, by_unit), interval, log.settings)
        support = fit.assess(starts, future, errors).support
        if added_to and not exact:
            support = _support_after(support, added_to, log)
        value = td.plain if exact and (is_given or not interval.disagrees) else interval.centre
        evidence = replace(
            _evidence(fit, starts, value, interval, support, held_out.history_gain),
            held_out_r2=held_out.r2(log.noise) if any(solution.can_hold_out) else None,
            returns_spread=held_out.variance**0.5,
        )
        evidence = replace(evidence, tail_share=1.0) if is_given else evidence
        verdict = judge(evidence, log.tuning)
        estimates.append(
            Estimate(verdict, evidence, fit.critic, notes=notes, explanation=explanation)
        )

    if fit.kept and len(estimates) == 1:
        statistics = Statistics(
            fit.kept,
            interval.share if kept_share is None else kept_share,
            log.folds.stretch if not exact else STRETCH,
            added_to.options if added_to else log.pieces.options,
            replace(log.totals, notes=joined(log.totals.notes + notes)),
            by_unit,
            held_out,
            support.unsupported,
            support.unfamiliar,
            starts.given,
        )
        return [replace(estimates[0], statistics=statistics)]
    return estimates


def _of_another(fit: Fit, blocks: list[list[Estimand]], errors: Errors) -> list[Estimate]:
    log, logged, estimates = fit.log, fit.logged, []
    gain = log.sample.remembered(logged, partial(_history_gain, log, logged))
    for starts, (td,) in zip(log.starts, blocks, strict=False):
        td = td if starts.given is None else blocks[-1][0]
        assessed = fit.assess(starts, td, errors)
        influence = _influence(
            replace(td, corrected=td.corrected + assessed.adjustment), errors.by_unit
        )
        lagged = errors.by_unit.lagged[:, td.column]
        interval = off_policy_interval(influence, assessed.error, lagged, log.settings, log.noise)
        evidence = _evidence(fit, starts, interval.centre, interval, assessed.support, gain)
        estimates.append(
            Estimate(
                judge(evidence, log.tuning),
                evidence,
                fit.critic,
                coverage=1 - assessed.support.uncovered,
                greedy_support=partial(fit.greedy_support, errors),
            )
        )
    return estimates


def _influence(estimand: Estimand, by_unit: UnitSums) -> Influence:
    return Influence.of(estimand.plain, estimand.corrected, by_unit, estimand.column)


def _blended(log: Log, td: Influence, returns: Influence, kept_share: float | None) -> Interval:
    if not log.folds.by_group:
        return td_interval(td, log.settings)
    return blended_interval(td, returns, log.settings, log.noise, kept_share)


def _history_gain(log: Log, logged: Solution, values: Tensor | None = None) -> float:
    """Values by stage have no TD errors of their own to explain."""
    if logged.horizon:
        return 0.0
    sample = log.sample.looking_ahead(log.settings.stages)
    values = logged.held_out_values(sample) if values is None else values
    return history_gain(sample, logged.design, values, log.tuning)


def _support_after(new: Support, earlier: Statistics, log: Log) -> Support:
    """For shares that were measured on the new log's sample alone."""
    share = log.survey.totals.counts.episodes / log.totals.counts.episodes
    unsupported = share * new.unsupported + (1 - share) * earlier.unsupported
    return Support(unsupported, min(new.unfamiliar, earlier.unfamiliar))


def _evidence(
    fit: Fit, starts: Starts, value: float, interval: Interval, support: Support, gain: float
) -> Evidence:
    return Evidence(
        value=value,
        interval=interval,
        state_values=fit.state_values,
        counts=starts.counts,
        rewards=fit.log.totals.rewards,
        bounds=fit.log.bounds,
        noise=fit.log.noise,
        support=support,
        is_segment=starts.segment is not None,
        tail_share=starts.counts.tail_weight / starts.counts.episodes,
        history_gain=gain,
    )
