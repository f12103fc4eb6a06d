"""What every score of a log must allow for, whichever estimator made it, and the notes on that."""

from dataclasses import replace

import numpy as np

from tdformer.evaluation.fit.fit import Fit
from tdformer.evaluation.fit.step_effects import StepEffect
from tdformer.evaluation.scores import MARKOV, PROPENSITIES, LateEffect, Score, Shift
from tdformer.logs.columns.states import STEP
from tdformer.logs.notes import Note
from tdformer.policies.targets import Target
from tdformer.settings.thresholds import ENOUGH
from tdformer.support.messages import Caveat, option


def with_allowances(scores: list[Score], plain: Fit, target: Target) -> list[Score]:
    """Add the allowances to another policy's scores. The `plain` fit has no clocks."""
    clocked = plain.clocked(on_policy=False)
    shifts = _shifts(plain, target)
    found = []
    for score in scores:
        score = _with_unshown(score, clocked)
        score = with_late_steps(score, plain, on_policy=False)
        score = _with_doubts(score, shifts, plain)
        found.append(with_heavy_units(score, clocked))
    return found


def with_late_steps(score: Score, fit: Fit, on_policy: bool) -> Score:
    """Count what follows the cut-offs as unsupported, where the step goes on mattering.

    If the step goes on mattering, the log says nothing of those after its cut-offs.
    """
    effects = fit.parts.step_effects(on_policy)
    totals = fit.log.totals

    def with_share(own: Score, amount: int) -> Score:
        late = (effects[amount] == StepEffect.LASTING) * totals.tail_share
        return own.diagnosed(unsupported=max(own.diagnostics.unsupported, late))

    return score.each(with_share)


def with_heavy_units(score: Score, fit: Fit) -> Score:
    """Allow for the spread that the units with the largest sample weights have not shown.

    They carry much of the variance, and are too few to estimate it. So together they are taken to
    scatter at least as much as units usually do.
    """
    if fit.log.sample.weighting is None:
        return score

    def with_bias(own: Score, _: int) -> Score:
        units, errors = own.terms.errors()
        terms = own.terms
        weights = np.bincount(units.searchsorted(terms.units), terms.counts)
        errors = errors[weights > 0]
        weights = weights[weights > 0]
        if not len(weights):
            return own
        # Units of a weight that many share are not among them.
        is_heavy = weights > np.sort(weights)[-ENOUGH:][0]
        usual = np.average((errors / weights) ** 2, weights=weights)
        unshown = (usual * weights**2 - errors**2)[is_heavy].sum()
        return replace(own, bias=own.bias | {"heavy units": 2 * np.sqrt([max(unshown, 0.0)])})

    return score.each(with_bias)


def _with_unshown(score: Score, fit: Fit) -> Score:
    """Count an outcome that the log never shows as not covered.

    A smooth fit to an outcome that is always 0 says so everywhere, and no error shows that. A
    formula is exact on the model's states, though.
    """
    if score.assumes < MARKOV or fit.ground.counts_pairs:
        return score

    def with_share(own: Score, amount: int) -> Score:
        is_exact = own.estimator == "model" and amount in fit.passes.pieces.formulas
        return own.diagnosed(uncovered=1.0) if fit.log.never_shows(amount) and not is_exact else own

    return score.each(with_share)


def _shifts(fit: Fit, target: Target) -> list[tuple[Shift, ...]]:
    """Return, for each amount, how other readings of a guessed state would move its value."""
    deciding = fit.parts.deciding
    guess = fit.parts.guess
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
            late_effect=_missed_effect(own, fit),
            by_propensities=by_propensities,
        )

    return score.each(doubted)


def _missed_effect(score: Score, fit: Fit) -> LateEffect | None:
    """Return any late effect in the log, unless the estimate reads that far back."""
    history = fit.settings.history
    if score.diagnostics.reads_past and history is None:
        return None
    effect = fit.parts.late_effect
    if score.diagnostics.reads_past and effect and history and effect.lag < history:
        return None
    return effect


def about_propensities(fit: Fit, scores: list[Score]) -> tuple[Note, ...]:
    if not fit.parts.propensities_are_refuted:
        return ()
    held = ""
    if any(score.other_reading for score in scores):
        held = " The interval also holds what plain weighting by them gives."
    message = (
        f"The logged actions refute the propensities in {fit.log.propensities}: in some states, an "
        "action was taken more often than they allow. Either they are wrong, or the state has a "
        "column that was measured after the action, and the log cannot tell which. The value "
        f"assumes that they are wrong, and that only the state drove the action.{held} Leave any "
        f"such column out of {option('state')}, or name other propensities with "
        f"{option('propensity')}. If they are the chance of one of two actions, name that with "
        f"{option('propensity_of')}."
    )
    return (Note.worded(Caveat("implausible_propensities", message)),)


def about_clocks(fit: Fit) -> tuple[Note, ...]:
    clocks = fit.log.schema.clocks
    parts = ["the step, on which rewards or ends depend"] * (STEP in clocks)
    parts += ["the time since each carried cell was measured"] * bool(set(clocks) - {STEP})
    text = (
        f"The value allows for {', and for '.join(parts)}. The values of single states and actions "
        f"do not, unless that is among the columns of {option('state')}."
    )
    return (Note("sentence", (text,)),) * bool(clocks)
