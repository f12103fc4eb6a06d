"""The default estimator: TD and the model side by side, and the answer that the log bears out."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import repeat

from tdformer._messages import Caveat, option
from tdformer.evaluation.checks.verdict import Verdict, judge
from tdformer.evaluation.core.intervals import on_more, widened
from tdformer.evaluation.core.log import Log, Starts
from tdformer.evaluation.core.targets import Target
from tdformer.evaluation.dynamics.rollouts import UnansweredError
from tdformer.evaluation.estimators.estimate import Answer, Estimate
from tdformer.evaluation.estimators.model import Modelled, by_model
from tdformer.evaluation.estimators.td import each_fit
from tdformer.evaluation.features.action_kernel import PairFit
from tdformer.evaluation.features.table import Table


def as_asked(log: Log, targets: Sequence[Target]) -> list[list[Estimate]]:
    """An `Estimator`. A table is its own exact model, and some policies cannot be rolled out.

    Beside the model, TD first runs on a large log's sample, and on all of it only if it could win.
    """
    has_model = log.settings.estimator != "td" and not Table.suits(log, on_policy=False)
    rolled_out = [x for x in targets if has_model and not (x.on_policy or x.columns)]
    found, models = dict[Target, list[Estimate]](), dict[Target, list[Modelled] | None]()
    for fit, estimates in each_fit(log.sampled, rolled_out) if rolled_out else ():
        assert isinstance(fit, PairFit)
        models[fit.target] = modelled = _modelled(fit)
        if log.sampled is log or not _could_win(estimates, modelled, fit.log):
            found[fit.target] = estimates
    rest = [x for x in targets if x not in found]
    found |= {fit.target: estimates for fit, estimates in each_fit(log, rest)}
    for target, modelled in models.items():
        three = zip(found[target], modelled or repeat(None), log.starts, strict=False)
        found[target] = [_chosen(*each, log) for each in three]
    return [found[target] for target in targets]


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
        if _chosen(hoped, model, starts, sampled).estimator == "td":
            return True
    return False


def _chosen(td: Estimate, modelled: Modelled | None, starts: Starts, log: Log) -> Estimate:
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
    is_model = log.settings.estimator == "model" or _reach(both[1]) <= _reach(both[0])
    other, chosen = both if is_model else reversed(both)
    return replace(chosen, verdict=_beside(chosen.verdict, other), answers=_answers(*both))


def _answers(*estimates: Estimate) -> dict[str, Answer]:
    return {x.estimator: Answer(x.verdict.value, x.verdict.interval) for x in estimates}


def _reach(estimate: Estimate) -> float:
    """The interval's half-width, before it was kept to what the rewards allow."""
    assert estimate.evidence
    failed = estimate.verdict.value is None
    return math.inf if failed else estimate.evidence.interval.half_width + estimate.verdict.widening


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
