"""Every estimator that applies scores each policy. None of them decides anything."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import product

import numpy as np
from torch import Tensor

from tdformer._messages import Caveat, InputError, option
from tdformer.evaluation.checks.held_out import Explanation
from tdformer.evaluation.core.targets import Target
from tdformer.evaluation.critics.base import Critic
from tdformer.evaluation.dynamics.rollouts import UnansweredError
from tdformer.evaluation.estimators import td
from tdformer.evaluation.estimators.advantages import steps_to_keep
from tdformer.evaluation.estimators.base import Estimator, Scored
from tdformer.evaluation.estimators.importance import WEIGHTED
from tdformer.evaluation.estimators.logged import Statistics, of_logging_policy
from tdformer.evaluation.estimators.model import MODEL
from tdformer.evaluation.fit.amendments import StepEffect
from tdformer.evaluation.fit.doubts import doubts_about, guess_of
from tdformer.evaluation.fit.fit import Fit
from tdformer.evaluation.scores import MARKOV, PROPENSITIES, Score, Shift
from tdformer.logs.columns.states import STEP
from tdformer.logs.notes import Note
from tdformer.logs.streaming.piece import Piece

ESTIMATORS = (MODEL, WEIGHTED)
_POLICIES_AT_ONCE = 6  # share a pass; each adds about 70 MB
_ABOUT_MEMORY = Note(
    "sentence",
    ("The policy has a memory, so TD stands aside, and the state has the observation before too.",),
)


@dataclass(frozen=True)
class Valuation:
    """A valuation has one policy's scores, and what a result keeps beside them.

    Attributes:
        critics: by the name of the estimator that each belongs to. A policy with memory has none.
        unanswered: the estimators that the policy failed.
        steps: some logged ones, to fit the logging policy's advantages to.
        greedy_support: gives what a policy that is greedy for a critic needs.
    """

    scores: list[Score]
    critics: dict[str, Critic] = field(default_factory=dict)
    notes: tuple[Note, ...] = ()
    unanswered: tuple[str, ...] = ()
    statistics: Statistics | None = None
    explanation: Explanation | None = None
    steps: Piece | None = None
    greedy_support: Callable[[], Tensor] | None = None


def valued(
    fit: Fit, targets: Sequence[Target], estimators: Sequence[Estimator] = ESTIMATORS
) -> list[Valuation]:
    """Value each target. No policy's valuation depends on which others are asked for."""
    if fit.never_ends:
        return [Valuation([]) for _ in targets]
    # The logging policy goes first, while the memory that the others keep is still free.
    found = {x: _kept_own(fit) for x in targets if x.on_policy}
    others = [x for x in targets if not x.on_policy]
    fits = {x: fit.for_memory() if x.has_memory else fit for x in others}
    chosen = {x: _applicable(fits[x], x, estimators) for x in others}
    for kind in product((True, False), repeat=2):
        alike = [x for x in others if (MODEL in chosen[x][0], x.has_memory) == kind]
        for first in range(0, len(alike), _POLICIES_AT_ONCE):
            group, own = alike[first : first + _POLICIES_AT_ONCE], fits[alike[0]]
            try:
                found |= zip(group, _of_others(own, group, kind[0], chosen), strict=True)
            finally:
                for target, each in product(group, (own, own.clocked(False))):
                    each.forget(target)
    return [found[target] for target in targets]


def _kept_own(fit: Fit) -> Valuation:
    """The fit keeps its own policy's valuation, unless the question has other start states."""
    key = "logging policy", fit.settings.confidence, fit.passes.layout.by_episode
    if fit.log.given is not fit.request.given:
        return of_own_policy(fit)
    return fit.kept(key, lambda: of_own_policy(fit))


def of_own_policy(fit: Fit, earlier: Statistics | None = None) -> Valuation:
    """Return the logging policy's valuation.

    A critic reads no clocks, since `predict` is given none.
    """
    score, kept, explanation, notes = of_logging_policy(fit, earlier)
    if not earlier and (clocked := fit.clocked(True)) is not fit:
        notes += _about_clocks(clocked)
        if fit.tail_share > fit.settings.tuning.negligible:
            score = of_logging_policy(clocked).score
        score = _with_late_steps(score, fit, True)
    score = _with_heavy_units(score, fit)
    steps = steps_to_keep(fit.log.survey.sample)
    return Valuation([score], {"td": kept.features}, notes, (), kept, explanation, steps)


def _applicable(
    fit: Fit, target: Target, estimators: Sequence[Estimator]
) -> tuple[list[Estimator], tuple[Note, ...]]:
    asked, found, notes = fit.settings.estimator, [], []
    for estimator in (x for x in estimators if asked in ("auto", *x.names)):
        if not (obstacle := estimator.obstacle(fit, target)):
            found.append(estimator)
        elif asked != "auto":
            raise InputError(f"The {asked!r} estimator {obstacle}, or set {option('estimator')}.")
        elif estimator is WEIGHTED and fit.log.propensities:
            notes.append(
                Note("sentence", (f"The propensities were not used. Weighting {obstacle}.",))
            )
    if target.has_memory and not found:
        cause = f"Set {option('estimator')} to 'auto'"
        if asked == "auto":
            cause = f"The model {MODEL.obstacle(fit, target)}"
        raise InputError(f"The policy has a memory, which TD cannot carry. {cause}.")
    return found, tuple(notes)


def _of_others(
    plain: Fit,
    targets: list[Target],
    has_model: bool,
    chosen: dict[Target, tuple[list[Estimator], tuple[Note, ...]]],
) -> list[Valuation]:
    """Value policies other than the logging one.

    Values come from the fit with any clocks, and critics for `predict` from the plain one.
    """
    fit, found = plain.clocked(False), []
    passes = fit.model_passes if has_model and not fit.is_table(False) else fit.passes
    solutions = clocked = td.solve(fit, passes, targets)
    has_memory = targets[0].has_memory
    if fit is not plain and not has_memory:
        solutions = td.solve(plain, plain.passes, targets)
    for bare, (solved, means, errors) in zip(solutions, td.weighed(clocked), strict=True):
        first, (estimators, notes) = td.of_another(solved, means, errors), chosen[solved.target]
        every, unanswered = [Scored(first, bare.critic)], list[str]()
        for estimator in estimators:
            try:
                every += estimator.score(solved, first)
            except UnansweredError:
                if plain.settings.estimator != "auto" or (has_memory and len(estimators) == 1):
                    raise
                unanswered += estimator.names
        # A model of all the rows assumes the same as TD, and blurs less.
        if fit.model_leads and any(x.score.estimator == "model" for x in every):
            every[0] = Scored(first.each(lambda x, _: replace(x, is_reserve=True)), bare.critic)
        if has_memory:  # TD's values are then only a rough guide, which the others correct
            every, notes = [Scored(x.score) for x in every[1:]], (*notes, _ABOUT_MEMORY)
        notes += tuple(note for x in every for note in x.notes)
        moved = _shifts(plain, solved.target)
        scores = [_with_late_steps(_with_unshown(x.score, fit), plain, False) for x in every]
        scores = [_with_heavy_units(_with_doubts(x, moved, plain), fit) for x in scores]
        critics = {
            x.score.estimator: x.critic for x in every[: None if fit is plain else 1] if x.critic
        }
        notes += _about_clocks(fit) + _about_propensities(fit)
        support = bare.greedy_support
        found.append(Valuation(scores, critics, notes, tuple(unanswered), greedy_support=support))
    return found


def _with_late_steps(score: Score, fit: Fit, on_policy: bool) -> Score:
    """Count what follows the cut-offs as unsupported, where the step goes on mattering.

    If the step goes on mattering, the log says nothing of those after its cut-offs.
    """
    effects, totals = fit.step_effects(on_policy), fit.log.totals

    def with_share(own: Score, amount: int) -> Score:
        late = (effects[amount] == StepEffect.LASTING) * totals.tail_share
        return own.diagnosed(unsupported=max(own.diagnostics.unsupported, late))

    return score.each(with_share)


def _with_heavy_units(score: Score, fit: Fit) -> Score:
    """Allow for the spread that the units with the largest sample weights have not shown.

    They carry much of the variance, and are too few to estimate it. So together they are taken to
    scatter at least as much as units usually do.
    """
    if fit.log.sample.weighting is None:
        return score

    def with_bias(own: Score, _: int) -> Score:
        (units, errors), terms = own.terms.errors(), own.terms
        weights = np.bincount(units.searchsorted(terms.units), terms.counts)
        errors, weights = errors[weights > 0], weights[weights > 0]
        if not len(weights):
            return own
        # Units of a weight that many share are not among them.
        is_heavy = weights > np.sort(weights)[-fit.settings.tuning.enough :][0]
        usual = np.average((errors / weights) ** 2, weights=weights)
        unshown = (usual * weights**2 - errors**2)[is_heavy].sum()
        return replace(own, bias=own.bias | {"heavy units": 2 * np.sqrt([max(unshown, 0.0)])})

    return score.each(with_bias)


def _with_unshown(score: Score, fit: Fit) -> Score:
    """Count an outcome that the log never shows as not covered.

    A smooth fit to an outcome that is always 0 says so everywhere, and no error shows that.
    """
    if score.assumes < MARKOV or fit.is_table(False):
        return score
    return score.each(lambda x, k: x.diagnosed(uncovered=1.0) if fit.log.never_shows(k) else x)


def _shifts(fit: Fit, target: Target) -> list[tuple[Shift, ...]]:
    """Return, for each amount, how other readings of a guessed state would move its value."""
    deciding = doubts_about(fit).deciding
    guess = guess_of(fit)
    return guess.shifts(target, deciding) if guess else [()] * fit.log.amounts


def _with_doubts(score: Score, shifts: list[tuple[Shift, ...]], fit: Fit) -> Score:
    """Add what speaks against the log's state to the score of each amount."""
    by_propensities = score.assumes < MARKOV and fit.clocked(False).trusts_propensities

    def applies(shift: Shift) -> bool:
        """Logged propensities make up for a missing column, and plain weights need no state."""
        if not by_propensities:
            return True
        return shift.columns[0] in shift.state and score.assumes > PROPENSITIES

    def doubted(own: Score, amount: int) -> Score:
        return own.diagnosed(
            shifts=tuple(filter(applies, shifts[amount])),
            late_effect=doubts_about(fit).late_effect,
            by_propensities=by_propensities,
        )

    return score.each(doubted)


def _about_propensities(fit: Fit) -> tuple[Note, ...]:
    if not fit.propensities_are_refuted:
        return ()
    message = (
        f"The logged actions refute the propensities in {fit.log.propensities}: in some states, an "
        "action was taken more often than they allow. They were set aside, so the value assumes "
        "that the state came before the action, and that nothing else drove it. Check the state "
        "and that column, or name another with "
        f"{option('propensity')}. If it is the chance of one of two actions, name that with "
        f"{option('propensity_of')}."
    )
    return (Note.worded(Caveat("implausible_propensities", message)),)


def _about_clocks(fit: Fit) -> tuple[Note, ...]:
    clocks = fit.log.schema.clocks
    parts = ["the step, on which rewards or ends depend"] * (STEP in clocks)
    parts += ["the time since each carried cell was measured"] * bool(set(clocks) - {STEP})
    text = (
        f"The value allows for {', and for '.join(parts)}. The values of single states and actions "
        f"do not, unless that is among the columns of {option('state')}."
    )
    return (Note("sentence", (text,)),) * bool(clocks)
