"""The default estimator: all that apply side by side, and the answer that the log bears out."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import repeat

from tdformer._messages import Caveat, InputError, option
from tdformer.evaluation.checks.verdict import Verdict, judge
from tdformer.evaluation.core.intervals import Interval, on_more, summed, widened
from tdformer.evaluation.core.log import Log, Starts
from tdformer.evaluation.core.targets import Target
from tdformer.evaluation.dynamics.rollouts import UnansweredError
from tdformer.evaluation.estimators import weighted
from tdformer.evaluation.estimators.estimate import Answer, Estimate
from tdformer.evaluation.estimators.model import Modelled, by_model
from tdformer.evaluation.estimators.td import each_fit
from tdformer.evaluation.estimators.weighted import Weighted, by_weights
from tdformer.evaluation.features.action_kernel import PairFit
from tdformer.evaluation.features.base import Fit
from tdformer.evaluation.features.table import Table
from tdformer.logs.notes import Note

_HIDDEN = "the state misses something, or something that was not logged drove the actions"


def as_asked(log: Log, targets: Sequence[Target]) -> list[list[Estimate]]:
    """An `Estimator`. A table is its own exact model, and some policies cannot be rolled out.

    Beside the model, TD first runs on a large log's sample, and on all of it only if it could win.
    """
    asked, others = log.settings.estimator, [x for x in targets if not x.on_policy]
    for obstacle in filter(None, (_why_no_weights(x, log) for x in others)):
        if asked in weighted.NAMES:
            raise InputError(f"The {asked!r} estimator {obstacle}, or set {option('estimator')}.")
    has_model = asked in ("auto", "model") and not Table.suits(log, on_policy=False)
    if has_model and log.has_durations and asked == "model":
        raise InputError(
            f"The model does not learn how long steps take. Leave out {option('estimator')}."
        )
    has_model &= not log.has_durations
    rolled_out = [x for x in others if has_model and not x.columns]
    found, models = dict[Target, list[Estimate]](), dict[Target, list[Modelled] | None]()
    # The logging policy goes first, while the memory that the others keep is still free.
    found |= {fit.target: x for fit, x in each_fit(log, [x for x in targets if x.on_policy])}
    for fit, tds in each_fit(log.sampled, rolled_out) if rolled_out else ():
        assert isinstance(fit, PairFit)
        models[fit.target] = modelled = _modelled(fit)
        if log.sampled is log or not _could_win(tds, modelled, fit.log):
            found[fit.target] = _answered(fit, tds, models, log)
    for fit, tds in each_fit(log, [x for x in targets if x not in found]):
        found[fit.target] = _answered(fit, tds, models, log)
    return [found[target] for target in targets]


def _answered(
    fit: Fit, tds: list[Estimate], models: dict[Target, list[Modelled] | None], log: Log
) -> list[Estimate]:
    target, found = fit.target, tds
    if target in models:
        three = zip(tds, models[target] or repeat(None), log.starts, strict=False)
        found = [_td_or_model(*each, log) for each in three]
    if log.settings.estimator in ("td", "model"):
        return found
    if obstacle := _why_no_weights(target, log):
        note = Note("sentence", (f"The propensities were not used. Weighting {obstacle}.",))
        return [replace(x, notes=(*x.notes, note)) for x in found] if log.propensities else found
    return [
        _direct_or_weighted(*x, log) for x in zip(found, by_weights(fit, tds, log), strict=True)
    ]


def _why_no_weights(target: Target, log: Log) -> str | None:
    for note in (x for x in log.totals.notes if x.kind == "unused_propensities"):
        return f"cannot use {note.subjects[0]}. Name it with {option('propensity')} to be shown why"
    if not log.propensities:
        return f"needs the logging policy's propensities. Name them with {option('propensity')}"
    if log.starts[0].given is not None:
        return f"follows the logged episodes from their starts. Leave out {option('start_states')}"
    if log.actions and not log.actions.labels and not target.has_density:
        return "needs the density of a continuous action. Let the policy return a distribution"
    return None


def _modelled(fit: PairFit) -> list[Modelled] | None:
    try:
        return by_model(fit)
    except UnansweredError:
        if fit.log.settings.estimator == "model":
            raise
        return None


def _could_win(tds: list[Estimate], modelled: list[Modelled] | None, sampled: Log) -> bool:
    """Whether TD would be chosen, were its sampling error that of the whole log."""
    for td, model, starts in zip(tds, modelled or repeat(None), sampled.starts, strict=False):
        assert td.evidence
        interval = on_more(td.evidence.interval, 1 / sampled.share, sampled.settings.confidence)
        hoped = replace(td, evidence=replace(td.evidence, interval=interval))
        if _td_or_model(hoped, model, starts, sampled).estimator == "td":
            return True
    return False


def _td_or_model(td: Estimate, modelled: Modelled | None, starts: Starts, log: Log) -> Estimate:
    """The one with the narrower interval, once TD's allows for what its features miss."""
    if modelled is None:
        return replace(td, answers=_answers(td) | {"model": Answer(None, None)})
    assert td.evidence
    evidence, critic, missed = modelled
    # The model's errors are the finer test of whether the state is Markov.
    own = replace(td.evidence, history_gain=evidence.history_gain)
    own = replace(own, interval=widened(own.interval, log.tuning.bias_of_features * missed))
    model = replace(td, evidence=evidence, critic=critic, estimator="model")
    both = [
        replace(td, evidence=own, verdict=judge(own, log, starts)),
        replace(
            model, verdict=judge(evidence, log, starts), coverage=1 - evidence.support.uncovered
        ),
    ]
    is_model = log.settings.estimator == "model" or both[1].reach <= both[0].reach
    other, chosen = both if is_model else reversed(both)
    return replace(chosen, verdict=_beside(chosen.verdict, other), answers=_answers(*both))


def _direct_or_weighted(direct: Estimate, found: Weighted, log: Log) -> Estimate:
    """Weights assume less, so they answer if nearly as precise, or if the other is in doubt."""
    tuning, asked = log.tuning, log.settings.estimator
    answers = (direct.answers or _answers(direct)) | _answers(*found.estimates)
    shown = {"answers": answers, "effective_episodes": found.effective_episodes}
    direct, *estimates = (replace(x, **shown) for x in (direct, *found.estimates))  # type: ignore[arg-type]
    if asked != "auto":
        return estimates[weighted.NAMES.index(asked)]
    if found.fault:
        caveats = [*direct.verdict.caveats, found.fault]
        return replace(direct, verdict=replace(direct.verdict, caveats=caveats))

    best = replace(min(reversed(estimates), key=lambda x: x.reach), critic=direct.critic)
    is_sound, gap = not best.verdict.caveats, _gap(direct, found.check, log)
    if is_sound and gap > 1:
        message = f"The propensities refute the {direct.estimator!r} estimator: {_HIDDEN}. "
        message += "This value does not rest on it, but the values of states and actions do."
        best = replace(best, notes=(*best.notes, Note("sentence", (message,))))
    is_precise = best.reach <= tuning.precise_enough * direct.reach
    if is_sound and (is_precise or direct.verdict.caveats or gap > tuning.refuting_gap):
        return best
    if not (gap > 1 and found.check):
        return direct
    centre, (below, above) = found.check.centre, found.check.sides
    low, high = max(centre - below, log.bounds[0]), min(centre + above, log.bounds[1])
    message = (
        f"Weighting by the propensities gives {centre:.4g} ({low:.4g} to {high:.4g}), and the "
        f"interval was widened to hold that. A gap like this means hidden state or confounding: "
        f"{_HIDDEN}. Add it to the state, or raise {option('history')}."
    )
    verdict = direct.verdict.holding((low, high), Caveat("propensities_disagree", message))
    return replace(direct, verdict=verdict)


def _gap(direct: Estimate, check: Interval | None, log: Log) -> float:
    """Between them, in units of what chance allows."""
    if not (check and direct.evidence and direct.verdict.value is not None):
        return 0.0
    difference = summed(check, direct.evidence.interval, -1, log.settings.confidence)
    gap = check.centre - direct.verdict.value
    return abs(gap) / (difference.sides[gap < 0] + direct.verdict.widening + log.noise + 1e-300)


def _answers(*estimates: Estimate) -> dict[str, Answer]:
    return {x.estimator: Answer(x.verdict.value, x.verdict.interval) for x in estimates}


def _beside(verdict: Verdict, other: Estimate) -> Verdict:
    value, theirs = other.verdict.value, other.verdict.interval
    if verdict.interval is None or theirs is None or value is None:
        return verdict
    if verdict.interval[0] <= theirs[1] and theirs[0] <= verdict.interval[1]:
        return verdict
    message = (
        f"The {other.estimator!r} estimator says {value:.4g} ({theirs[0]:.4g} to {theirs[1]:.4g}), "
        "so one of the two is wrong, and the interval was widened to hold both. Log episodes "
        f"closer to this policy, or check whether the state misses something ({option('history')})."
    )
    return verdict.holding((value, value), Caveat("estimators_disagree", message))
