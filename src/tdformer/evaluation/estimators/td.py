"""The TD estimator: sum, solve, weigh the errors, judge. It is the same for all features."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from tdformer._devices import moved
from tdformer.evaluation.checks import held_out
from tdformer.evaluation.checks.own_episodes import own_episodes
from tdformer.evaluation.checks.verdict import Evidence, judge, repeated_episodes
from tdformer.evaluation.core import intervals
from tdformer.evaluation.core.batch import Returns
from tdformer.evaluation.core.errors import THROUGH_FIT, Errors, Solved, weigh
from tdformer.evaluation.core.intervals import Estimand
from tdformer.evaluation.core.log import Log
from tdformer.evaluation.core.survey import Totals, steps_worth
from tdformer.evaluation.core.targets import Target
from tdformer.evaluation.estimators.estimate import Estimate, Statistics
from tdformer.evaluation.features import KINDS
from tdformer.evaluation.features.base import Features, Fit
from tdformer.logs.notes import Note
from tdformer.logs.streaming.plan import STRETCH


def td(
    log: Log,
    targets: Sequence[Target],
    earlier: Statistics | None = None,
    kinds: Sequence[type[Features]] = KINDS,
) -> list[list[Estimate]]:
    """An `Estimator`. The logging policy uses the features of an `earlier` result, if given."""
    found = {fit.target: estimates for fit, estimates in each_fit(log, targets, earlier, kinds)}
    return [found[target] for target in targets]


def each_fit(
    log: Log,
    targets: Sequence[Target],
    earlier: Statistics | None = None,
    kinds: Sequence[type[Features]] = KINDS,
) -> Iterator[tuple[Fit, list[Estimate]]]:
    """With its estimates. Only a few are held at a time."""
    others, size = [x for x in targets if not x.on_policy], log.tuning.policies_at_once
    groups = [[target] for target in targets if target.on_policy]
    groups += [others[first : first + size] for first in range(0, len(others), size)]
    for group in groups:
        features = earlier.features if earlier else None
        suited = (kind for kind in kinds if kind.suits(log, group[0].on_policy))
        fits = (type(features) if features else next(suited)).fit(log, group, features)
        functionals = list(map(_functionals, fits))
        solved = list(map(_solved, fits, functionals))
        work = partial(weigh, fits[0].solution.design, solved, log.layout)
        for i, errors in enumerate(log.run("Weighing the errors", work)):
            if earlier and log.earlier:
                errors = _after(errors, earlier, log)
            estimands = _estimands(fits[i], functionals[i], solved[i], errors)
            if group[i].on_policy:
                estimates = _of_logging_policy(fits[i], estimands, errors, earlier)
            else:
                estimates = _of_another(fits[i], estimands, errors)
            yield fits[i], estimates
            log.forget(group[i])
        if group[0].on_policy and (kernel := fits[0].critic.kernel):
            log.forget(kernel.scores_key)


def _functionals(fit: Fit) -> list[Tensor]:
    """(m, returns, stages) for each of the log's `starts`, and then for any given states."""
    log, design = fit.log, fit.solution.design
    blocks = zip(fit.functionals.chunk(len(log.starts), dim=1), log.episodes, strict=True)
    means = [block / episodes for block, episodes in blocks]
    if (given := log.starts[0].given) is not None:
        policy, stages = moved(fit.target.at(given), design.device), fit.solution.horizon
        returns = Returns.from_start(torch.arange(len(given)), stages)
        means.append(design.functional(given, policy, returns, stages)[:, None] / len(given))
    return means


def _solved(fit: Fit, functionals: list[Tensor]) -> Solved:
    solution = fit.solution
    adjoints = [torch.stack(list(map(solution.adjoint, x.unbind(1))), dim=1) for x in functionals]
    return Solved(fit.target, solution.weights, solution.held_out, adjoints)


def _after(errors: Errors, earlier: Statistics, log: Log) -> Errors:
    """A transition's weight in an estimate falls in step with its share of all transitions."""
    sums = earlier.errors.sums.clone()
    sums[:, THROUGH_FIT] *= earlier.totals.transitions / log.totals.transitions
    by_unit = errors.by_unit + replace(earlier.errors, sums=sums)
    return replace(errors, by_unit=by_unit, surprises=errors.surprises + earlier.surprises)


def _estimands(
    fit: Fit, means: list[Tensor], solved: Solved, errors: Errors
) -> list[list[Estimand]]:
    columns, blocks = iter(errors.by_unit.sums.unbind(dim=2)), list[list[Estimand]]()
    earned = [starts.totals.earned / starts.totals.episodes for starts in fit.log.starts]
    for functionals, adjoints, whole in zip(means, solved.adjoints, [*earned, 0.0], strict=False):
        blocks.append([])
        for f, u, known in zip(functionals.unbind(1), adjoints.unbind(1), (0, whole), strict=False):
            plain = known + float((f * solved.weights).sum())
            corrected = plain + fit.solution.shrinkage(u)
            by_unit = errors.by_unit.units, next(columns)
            blocks[-1].append(Estimand(plain, corrected, *by_unit, f, u, errors.squares))
    return blocks


def _of_logging_policy(
    fit: Fit, blocks: list[list[Estimand]], errors: Errors, earlier: Statistics | None
) -> list[Estimate]:
    log, settings, exact = fit.log, fit.log.settings, fit.solution.design.is_table
    added_to, kept_share = log.earlier and earlier, earlier.share if earlier and not exact else None
    checks, explanation = held_out.check(log, fit.solution, None if added_to else errors.largest)
    caveats, estimates = earlier.features.doubts(log) if earlier else [], list[Estimate]()
    caveats += repeated_episodes(added_to.totals, log.survey.totals, log.tuning) if added_to else []
    notes = tuple(map(Note.worded, caveats))
    for starts, (own, future) in zip(log.starts, blocks, strict=False):
        interval = intervals.blended(own, future, log, kept_share)
        tail_share = starts.totals.tail_weight / starts.totals.episodes
        if starts.given is not None:
            own = future = blocks[-1][0]
            interval, tail_share = intervals.elsewhere(own, interval, settings), 1.0
        unseen = intervals.unseen(_typical_weight(starts.totals, log), errors.surprises, log)
        interval, support = replace(interval, unseen=unseen), fit.support(starts, future)
        checks = replace(checks, unsupported=support.unsupported, unfamiliar=support.unfamiliar)
        if added_to:
            checks = checks.after(added_to.checks, log)
        if not exact:  # a table's shares come from its sums, and hold for all its logs
            support = replace(support, unsupported=checks.unsupported, unfamiliar=checks.unfamiliar)
        is_exact = exact and (starts.given is not None or not interval.disagrees)
        value = own.plain if is_exact else interval.centre
        measured = tail_share, checks.history_gain, checks.r2(log), checks.variance**0.5
        evidence = Evidence(value, interval, fit.state_values, support, *measured)
        kept = None
        if starts.segment is None:
            share = interval.share if kept_share is None else kept_share
            options = added_to.options if added_to else log.pieces.options
            totals = replace(log.totals, notes=log.totals.notes + notes)
            sums = errors.by_unit.sums[..., : 2 if starts.given is None else 3]
            choices = share, STRETCH if exact else log.layout.stretch, options
            by_unit = replace(errors.by_unit, sums=sums)
            measures = by_unit, checks, errors.surprises
            kept = Statistics(fit.critic, *choices, totals, *measures, starts.given)
        found = Estimate(judge(evidence, log, starts), evidence, fit.critic, notes=notes)
        estimates.append(replace(found, explanation=explanation, statistics=kept))
    return estimates


def _typical_weight(totals: Totals, log: Log) -> float:
    """Of a transition in the logging policy's value: the steps that count, over those logged."""
    steps = steps_worth(log.discount, log.settings.stages)
    return 1 / max(totals.transitions / steps, totals.episodes - totals.tail_weight, 1)


def _of_another(fit: Fit, blocks: list[list[Estimand]], errors: Errors) -> list[Estimate]:
    log, estimates = fit.log, []
    gain = log.sample.remembered(fit.logged, partial(held_out.history_gain, log, fit.logged))
    if gain > log.tuning.history_gain:
        gain = min(gain, held_out.history_gain(log, fit.logged, errors=fit.td_errors))
    policy = fit.solution.design.decisions(log.sample, fit.target)
    for segment, (starts, (own,)) in enumerate(zip(log.starts, blocks, strict=False)):
        own = own if starts.given is None else blocks[-1][0]
        support, (balanced, left) = fit.support(starts, own), fit.balanced(own)
        adjusted = replace(balanced, corrected=balanced.corrected + support.adjustment)
        error = math.hypot(support.error, left.error)
        interval = intervals.off_policy(adjusted, error, errors.surprises, log)
        interval = intervals.widened(interval, 0, left.peak)
        tail_share = starts.totals.tail_weight / starts.totals.episodes
        evidence = Evidence(interval.centre, interval, fit.state_values, support, tail_share, gain)
        evidence = replace(evidence, own_episodes=own_episodes(log, fit.solution, policy, segment))
        found = Estimate(judge(evidence, log, starts), evidence, fit.critic, 1 - support.uncovered)
        estimates.append(replace(found, greedy_support=partial(fit.greedy_support, own)))
    return estimates
