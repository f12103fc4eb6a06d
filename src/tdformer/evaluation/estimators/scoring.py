"""Every estimator that applies scores each policy. None of them decides anything."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from threading import Lock

from tdformer.evaluation.estimators.advantages import steps_to_keep
from tdformer.evaluation.estimators.allowances import (
    about_clocks,
    about_propensities,
    with_allowances,
    with_heavy_units,
    with_late_steps,
)
from tdformer.evaluation.estimators.episodes import EPISODES
from tdformer.evaluation.estimators.importance import WEIGHTED, with_refuted_reading
from tdformer.evaluation.estimators.inquiry import Estimator, Inquiry, Scored
from tdformer.evaluation.estimators.logged import of_logging_policy
from tdformer.evaluation.estimators.model import MODEL
from tdformer.evaluation.estimators.replay import with_logged_returns
from tdformer.evaluation.estimators.td import TD
from tdformer.evaluation.fit.fit import Fit
from tdformer.evaluation.imagining.recording import UnansweredError
from tdformer.evaluation.scores import Score
from tdformer.evaluation.valuation import Later, Statistics, Valuation
from tdformer.logs.notes import Note
from tdformer.policies.targets import Target
from tdformer.settings.thresholds import NEGLIGIBLE
from tdformer.support.messages import InputError, option
from tdformer.support.parallel import both
from tdformer.values.critics.base import Solved
from tdformer.values.solving import solve

ESTIMATORS = (TD, MODEL, WEIGHTED, EPISODES)
_ALL_ALONG = Note(
    "sentence",
    (
        "The log is of long runs that never end, so the value is the mean over starts all along "
        "them. To value certain states, such as the first row, give `evaluate` or `compare` "
        f"{option('start_states')}.",
    ),
)
_POLICIES_AT_ONCE = 12  # in an inquiry; each adds up to 50 MB


@dataclass(frozen=True)
class _Plan:
    """A plan has the `estimators` that apply to a policy, and `notes` on those that do not."""

    estimators: list[Estimator]
    notes: tuple[Note, ...]

    @property
    def uses_model(self) -> bool:
        return any(estimator.uses_model for estimator in self.estimators)


def valued(
    fit: Fit, targets: Sequence[Target], estimators: Sequence[Estimator] = ESTIMATORS
) -> list[Valuation]:
    """Value each target. The others that are asked for change its valuation only by rounding."""
    if fit.never_ends:
        return [Valuation([]) for _ in targets]
    others = [target for target in targets if not target.on_policy]
    plans = {target: _plan(_fit_for(target, fit), target, estimators) for target in others}
    inquiries = _inquiries(fit, plans)
    valuations: dict[Target, Valuation] = {}

    def value_own() -> None:
        valuations.update({x: _kept_own(fit) for x in targets if x.on_policy})

    if inquiries and inquiries[0].beside_model:
        ahead = partial(_score_without_model, inquiries[0], plans)
        while_model_trains(inquiries[0].fit, first=value_own, then=ahead)
        del ahead  # it would keep that inquiry's memory
    else:
        value_own()
    while inquiries:  # each is let go when it is done, and its memory with it
        inquiry = inquiries.pop(0)
        for target in inquiry.targets:
            valuations[target] = _valuation(_fit_for(target, fit), inquiry, target, plans[target])
    return [valuations[target] for target in targets]


def prepare(fit: Fit) -> None:
    """Make the parts of a fit that any other policy than the logging one will need."""
    if fit.never_ends:
        return
    clocked = fit.clocked(on_policy=False)
    if clocked.ground.counts_pairs:
        return

    def make_the_rest() -> object:
        return clocked.ground.pair_kernel, clocked.process.logger, fit.parts.doubts

    if fit.log.has_durations:
        make_the_rest()
    elif MODEL.suffices(fit):
        while_model_trains(fit, first=partial(_kept_own, fit), then=lambda: None)
    else:
        while_model_trains(clocked, first=partial(_kept_own, fit), then=make_the_rest)
        _ = clocked.process.reenactment


def while_model_trains(fit: Fit, first: Callable[[], object], then: Callable[[], object]) -> None:
    """Do work that needs no model in this thread, while others fit it.

    The `first` part starts at once. The other waits until the kind of model has been chosen.
    A user's policy is thus only ever called from the caller's thread.
    """
    process, device = fit.process, fit.settings.device
    if process.has_model:
        first()
        then()
        return
    # What both sides read is made first, so that it is made once.
    _ = process.checked_sample, process.sampled_steps, process.logged_starts
    fitting, choosing = process.fitting, Lock()

    def after_the_choice(work: Callable[[], object]) -> None:
        with choosing:
            _ = fitting.entrants
        work()

    def in_this_thread() -> None:
        first()
        after_the_choice(then)

    both(in_this_thread, partial(after_the_choice, lambda: process.model), device)


def of_own_policy(fit: Fit, earlier: Statistics | None = None) -> Valuation:
    """Return the logging policy's valuation.

    Its critic reads no clocks, since `predict` is given none.
    """
    logged = of_logging_policy(fit, earlier)
    score, notes = logged.score, logged.notes
    if not earlier and (clocked := fit.clocked(on_policy=True)) is not fit:
        notes += about_clocks(clocked)
        if fit.tail_share > NEGLIGIBLE:
            score = of_logging_policy(clocked).score
        score = with_late_steps(score, fit, on_policy=True)
    if fit.log.is_long_run:
        notes += (_ALL_ALONG,) if fit.log.given is None else ()
        is_sampled = fit.log.actions and not (earlier or fit.ground.counts_states)
        if is_sampled and fit.log.given is None and not fit.log.has_durations:
            score = with_logged_returns(score, fit)
    return Valuation(
        scores=[with_heavy_units(score, fit)],
        critics={"td": Later.known(logged.statistics.features)},
        notes=notes,
        statistics=logged.statistics,
        explanation=logged.explanation,
        steps=steps_to_keep(fit.log.survey.sample),
    )


def _kept_own(fit: Fit) -> Valuation:
    """The fit keeps its own policy's valuation, unless the question has other start states."""
    if fit.log.given is not fit.request.given:
        return of_own_policy(fit)
    kept = fit.parts.own_valuations
    key = fit.settings.confidence, fit.passes.layout.by_episode
    if key not in kept:
        kept[key] = of_own_policy(fit)
    return kept[key]


def _fit_for(target: Target, fit: Fit) -> Fit:
    return fit.for_memory() if target.has_memory else fit


def _plan(fit: Fit, target: Target, estimators: Sequence[Estimator]) -> _Plan:
    asked = fit.settings.estimator
    applying, notes, obstacles = [], [], []
    for estimator in estimators:
        is_asked_for = asked in estimator.names
        if not (is_asked_for or asked == "auto" or estimator.always_runs):
            continue
        obstacle = estimator.obstacle(fit, target)
        if obstacle is None:
            applying.append(estimator)
        elif is_asked_for:
            raise InputError(f"The {asked!r} estimator {obstacle}, or set {option('estimator')}.")
        else:
            obstacles.append(f"The {estimator.names[0]!r} estimator {obstacle}.")
            if remark := estimator.remark(fit, obstacle):
                notes.append(Note("sentence", (remark,)))
    if not applying:
        raise InputError(" ".join(["No estimator can value the policy.", *obstacles]))
    if sufficing := [estimator for estimator in applying if estimator.suffices(fit)]:
        return _Plan(sufficing, notes=())
    return _Plan(applying, tuple(notes))


def _inquiries(fit: Fit, plans: dict[Target, _Plan]) -> list[Inquiry]:
    """Group the policies that can share their work. Those that need the model come first."""
    groups: dict[tuple[bool, bool], list[Target]] = {}
    for target, plan in plans.items():
        groups.setdefault((plan.uses_model, target.has_memory), []).append(target)
    inquiries = []
    for (uses_model, _), targets in sorted(groups.items(), reverse=True):
        own = _fit_for(targets[0], fit).clocked(on_policy=False)
        beside_model = uses_model and not own.ground.counts_pairs
        for first in range(0, len(targets), _POLICIES_AT_ONCE):
            inquiries.append(Inquiry(own, targets[first : first + _POLICIES_AT_ONCE], beside_model))
    return inquiries


def _score_without_model(inquiry: Inquiry, plans: dict[Target, _Plan]) -> None:
    """Make the scores that need no model, unless that is likely to overrule them."""
    is_overruled = inquiry.fit.process.is_likely_to_follow_log
    for target in inquiry.targets:
        for estimator in plans[target].estimators:
            if not (estimator.uses_model or (is_overruled and estimator is TD)):
                inquiry.scores(estimator, target)


def _scored(inquiry: Inquiry, target: Target, plan: _Plan) -> tuple[list[Scored], tuple[str, ...]]:
    """Return the scores, and the names of the estimators that the policy failed."""
    found: dict[Estimator, list[Scored]] = {}
    unanswered: tuple[str, ...] = ()
    overruled: set[str] = set()
    for estimator in sorted(plan.estimators, key=lambda x: not x.uses_model):
        if overruled.issuperset(estimator.names):
            continue
        try:
            found[estimator] = inquiry.scores(estimator, target)
        except UnansweredError:
            if inquiry.fit.settings.estimator != "auto" or len(plan.estimators) == 1:
                raise
            unanswered += estimator.names
        else:
            overruled.update(name for scored in found[estimator] for name in scored.overrules)
    return [scored for x in plan.estimators for scored in found.get(x, [])], unanswered


def _valuation(plain: Fit, inquiry: Inquiry, target: Target, plan: _Plan) -> Valuation:
    """Values come from the inquiry's fit, with any clocks, and critics from the `plain` one."""
    every, unanswered = _scored(inquiry, target, plan)
    scores = [_ranked(scored.score, every) for scored in every]
    scores = with_refuted_reading(scores, inquiry, target)
    notes = plan.notes + tuple(note for scored in every for note in scored.notes)
    valuation = Valuation(
        scores=with_allowances(scores, plain, target),
        notes=notes + about_clocks(inquiry.fit) + about_propensities(inquiry.fit, scores),
        unanswered=unanswered,
        paths=next((scored.paths for scored in every if scored.paths), None),
    )
    if target.has_memory:  # a state alone has no value under it
        target.forget()
        return valuation
    critics = {x.score.estimator: Later.known(x.critic) for x in every if x.critic}
    if critics and inquiry.fit.parts is plain.parts:
        support = Later.known(inquiry.solutions[target].solved.greedy_support())
        target.forget()
        return replace(valuation, critics=critics, greedy_support=support)
    solved = _solved_later(plain, target)
    return replace(
        valuation,
        critics={scores[0].estimator: Later(lambda: solved.get().critic)},
        greedy_support=Later(lambda: solved.get().greedy_support()),
    )


def _solved_later(fit: Fit, target: Target) -> Later[Solved]:
    """Return TD's solution on the log's sample, which is made only if a critic is asked for.

    The policy decides now, since it may be a network that trains on.
    """
    log, ground = fit.log, fit.ground
    target.forget()
    for batch in (log.sample, log.pool):
        target.remembered(batch)
    of_starts = log.sample.sample_weights[log.sample.starts.token]
    passes = replace(
        fit.passes,
        kept=log.sample,
        episodes=float(of_starts.sum()) or 1.0,
        share=len(log.sample.sources) / log.survey.totals.transitions,
    )
    return Later(lambda: solve(ground, passes, [target])[0])


def _ranked(score: Score, every: list[Scored]) -> Score:
    """Put a score in reserve if another supersedes it."""
    if any(score.estimator in other.supersedes for other in every):
        return score.each(lambda own, _: replace(own, is_reserve=True))
    return score
