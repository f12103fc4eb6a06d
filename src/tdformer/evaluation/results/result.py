"""The answer of `evaluate`."""

import math
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from tdformer.evaluation.estimators.advantages import Advantages, steps_to_keep
from tdformer.evaluation.estimators.scoring import of_own_policy
from tdformer.evaluation.fit.fit import Fit
from tdformer.evaluation.infer.caveats import one_of_each, with_new
from tdformer.evaluation.infer.choice import Answer, Conclusion, conclude
from tdformer.evaluation.infer.doubts import reaching, shared_doubts
from tdformer.evaluation.infer.evidence import Evidence, evidence_of, pooled
from tdformer.evaluation.infer.facts import Facts
from tdformer.evaluation.infer.outcomes import Outcome, outcome_of
from tdformer.evaluation.infer.risk import Risk, risk_of
from tdformer.evaluation.infer.verdict import status_of
from tdformer.evaluation.results import stored
from tdformer.evaluation.results.display import result_lines, result_warnings, results_table
from tdformer.evaluation.results.module import CriticModule
from tdformer.evaluation.scores import Diagnostics, Distribution
from tdformer.evaluation.valuation import Later, Statistics, Valuation
from tdformer.logs import keeping
from tdformer.logs.columns import Floats
from tdformer.logs.columns.queries import state_blocks
from tdformer.logs.columns.states import StateSchema
from tdformer.logs.loading import with_defaults
from tdformer.logs.notes import Note, as_assumptions, as_warnings, joined
from tdformer.logs.streaming.opening import open_pieces
from tdformer.logs.streaming.piece import Piece
from tdformer.logs.streaming.pieces import OpenedPieces
from tdformer.settings.arguments import Settings
from tdformer.settings.tuning import TUNING, Tuning
from tdformer.support.checks import real, require
from tdformer.support.cluster import spread_over
from tdformer.support.devices import full_precision, usable_device
from tdformer.support.messages import Caveat, InputError, option, quoted
from tdformer.support.storage import prefixed, under
from tdformer.transitions import weighted
from tdformer.transitions.log import Request
from tdformer.transitions.totals import Totals, steps_worth
from tdformer.values.critics.base import Critic
from tdformer.values.held_out import Explanation

_REFUTED = (
    "Weighting refutes the {} estimator: the state misses something, or something that was not "
    "logged drove the actions. This value does not rest on it, but those of states and actions do."
)


@dataclass(frozen=True)
class ValueFunction:
    """A value function is a critic that reads raw states, and keeps its values in a range."""

    schema: StateSchema
    later_critic: Later[Critic]
    bounds: tuple[float, float]

    @property
    def critic(self) -> Critic:
        return self.later_critic.get()

    def values(self, states: Tensor) -> Tensor:
        return self.critic(states).clamp(*self.bounds)

    def unseen(self, states: Tensor) -> dict[str, Tensor]:
        """Return flags for each way of being unlike the log's states, by what becomes of those."""
        new, outcome = self.critic.unseen(states)
        kernel = self.critic.kernel
        far = kernel.is_far(states) & ~new if kernel else torch.zeros_like(new)
        return {outcome: new, "are so far from it that their values mean little": far}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Result:
    """A result says what a policy is worth, and how far to trust that.

    Attributes:
        value: the expected return from the start states, in reward units. None if failed.
        interval: (low, high) at `confidence`. None if failed.
        warnings: reasons for doubt, each with a stable `code` and a `message`.
        logged_return: the mean return of the episodes as logged, with nothing added at cut-offs.
        held_out_r2: the share of the variance of returns that state values explain on episodes
            that they were not fitted to. None if returns do not vary, or unless "auto".
        per_step: for a process that never ends, (1 − γ) times the value. Otherwise None.
        coverage: for another policy, the share of its value that rests on what the log covers.
        estimator: the one that gave `value`.
        estimates: the `value` and `interval` of each estimator that ran, by its name.
        effective_sample_size: in episodes, of the importance weights, if any were made.
        method, depth: what was run, and with how many layers. "auto" has no depth.
        margin: C of the diagonality condition, for softmax TD.
        assumptions: what had to be assumed about the log.
        lower_is_better: the log has costs in place of rewards.
        outcomes: the `value`, `interval`, `status` and `warnings` of each further one, by name.
    """

    value: float | None
    interval: tuple[float, float] | None
    warnings: list[Caveat]
    logged_return: float
    held_out_r2: float | None
    gamma: float
    horizon: int | None
    confidence: float
    episodes: int
    transitions: int
    per_step: float | None = None
    coverage: float | None = None
    history: int = 1
    seed: int = 0
    estimator: str = "td"
    estimates: dict[str, Answer] = field(default_factory=dict)
    effective_sample_size: float | None = None
    method: str = "auto"
    depth: int | None = None
    margin: float | None = None
    assumptions: list[str]
    lower_is_better: bool = False
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    _function: ValueFunction | None  # a policy with memory has none
    _evidence: Callable[[], list[Evidence]] = list
    _statistics: Statistics | None = None
    _options: dict[str, Any] = field(default_factory=dict)  # how the first log was read
    _explanation: Explanation | None = None
    # The logging policy's advantages, or some steps to fit them to when they are first needed.
    _acted: Advantages | Piece | None = None
    _own_starts: bool = False
    _tuning: Tuning = TUNING
    _inputs: tuple[Path, ...] = ()

    @property
    def status(self) -> Literal["ok", "doubtful", "failed"]:
        return status_of(self.value, self.warnings)

    def risk(self, share: float = 0.1) -> Risk:
        """Return the `quantile` and the `tail_mean` of the worst `share` of returns.

        The `interval` is the latter's. Where the log cannot support them, `warnings` say why.
        """
        require(option("risk"), share, 0 < real(share) < 1, "a share of episodes, such as 0.1")
        return self._risk(real(share))[0]

    @full_precision()
    def predict(self, observations: Any) -> Floats:
        """Return the value of each state, (N,).

        Args:
            observations: raw states as an (N, d) array, or as a file, data frame or mapping with
                the log's state columns. With a `history` of k, (N, k, d) with the latest last.
        """
        function = self._require_function()
        values = []
        unseen = []
        for states in map(torch.from_numpy, state_blocks(function.schema, observations)):
            values.append(function.values(states))
            unseen.append(function.unseen(states))
        for outcome in unseen[0]:
            warn_of_unseen(torch.cat([block[outcome] for block in unseen]), outcome)
        return torch.cat(values).numpy()

    @full_precision()
    def q(self, observations: Any, actions: Any = None) -> Floats:
        """Return the value of taking an action and then following the policy.

        Returns:
            (N,) for the given actions. Without them, (N, A) in the order of `log.action_labels`.
        """
        function = self._require_function()
        critic = function.critic
        space = critic.actions or self._advantages.actions
        states = torch.from_numpy(function.schema.read(observations))
        for outcome, unseen in function.unseen(states).items():
            warn_of_unseen(unseen, outcome)
        if actions is None and not space.labels:
            raise InputError("The actions are continuous. Give one for each observation.")
        if critic.actions and actions is None:
            base, slopes = critic.split(states)
            found = base[:, None] + slopes
        elif critic.actions:
            found = critic.q(states, np.asarray(actions))
        elif actions is None:
            every = torch.arange(len(space.labels or ()))[:, None].expand(-1, len(states))
            found = torch.stack([self._advantages(states, x) for x in every], dim=1)
            found += function.values(states)[:, None]
        else:
            taken = space.read(np.asarray(actions), len(states))
            found = function.values(states) + self._advantages(states, taken)
        return found.clamp(*function.bounds).numpy()

    def advantage(self, observations: Any, actions: Any = None) -> Floats:
        """Return how much better an action is: `q` less `predict`, or for costs the reverse."""
        return self._sign * (self.q(observations, actions).T - self.predict(observations)).T

    def as_module(self) -> torch.nn.Module:
        """Return `predict` as a differentiable module, from raw states (..., d) to (...).

        Columns are as in `log.observations`. With a `history` of k, states are (..., k, d).
        """
        function = self._require_function()
        return CriticModule(function.schema, function.critic, function.bounds)

    def update(
        self, log: Any, *, device: Any = "cpu", scheduler: Any = None, progress: bool = False
    ) -> "Result":
        """Return a new result with further episodes, for which the earlier ones are not read again.

        Args:
            log: as for `evaluate`. It is read with the options of the first log, unless it is
                `Trajectories`, or a `scan` that gives others.
        """
        self._require_statistics()
        state = self._require_function().schema.logged
        usable = usable_device(device, torch.float64)
        settings = replace(self._settings(), device=usable, progress=progress)
        log = with_defaults(log, self._options | {"state": [x.name for x in state], "keep": None})
        with spread_over(scheduler):
            pieces = open_pieces(log, self.history, sizes=self._tuning.sizes, progress=progress)
            keeping.check_read_alike(self._options, pieces.options)
            updated = self._on(pieces, settings, added=True)
        acted = updated._acted
        if isinstance(acted, Piece) and isinstance(self._acted, Piece):
            acted = steps_to_keep([acted, self._acted.recoded(acted.schema)])
        inputs = self._inputs + updated._inputs
        earlier = self._require_statistics()
        every = updated._statistics or self._require_statistics()
        share = earlier.totals.weights.episodes / every.totals.weights.episodes
        evidence = pooled(self._known, updated._known, share, updated.episodes)
        own: dict[str, Any] = {"_evidence": evidence.copy, "_options": self._options}
        return replace(updated, _acted=acted, _inputs=inputs, **own)

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `tdformer evaluate --json` prints."""
        public = {f.name: getattr(self, f.name) for f in fields(self) if f.name[0] != "_"}
        public["interval"] = self.interval and list(self.interval)
        public["estimates"] = {
            name: {"value": value, "interval": interval and list(interval)}
            for name, (value, interval) in self.estimates.items()
        }
        public["warnings"] = [asdict(caveat) for caveat in self.warnings]
        public["outcomes"] = {name: x.to_dict() for name, x in self.outcomes.items()}
        return {"status": self.status} | public | {"assumptions": list(self.assumptions)}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file, atomically. It contains some rows of the log."""
        description, tensors = stored.store_evidence(self._known)
        description["result"] = self.to_dict()
        if self._function or self.value is None:
            function = self._require_function()
            critic, own = stored.store_critic(function.schema, function.critic)
            description |= critic
            tensors |= own | {"bounds": torch.tensor(function.bounds, dtype=torch.float64)}
        if self._statistics:
            description["sums"], sums = stored.store_statistics(self._statistics)
            description["sums"]["options"] = self._options
            tensors |= prefixed("sums.", sums)
        if self._explanation:
            tensors |= prefixed("explanation.", vars(self._explanation))
        description["steps"] = None
        if isinstance(self._acted, Piece):
            description["steps"], own = keeping.stored_piece(self._acted)
            tensors |= prefixed("steps.", own)
        elif self._acted:
            description["advantages"], own = self._acted.stored()
            tensors |= prefixed("advantages.", own)
        stored.RESULT.write(path, description, tensors, self._inputs)

    def __str__(self) -> str:
        return "\n".join(result_lines(self) + result_warnings(self))

    def __repr__(self) -> str:
        return f"Result(value={self.value!r}, interval={self.interval!r}, status={self.status!r})"

    def _repr_html_(self) -> str:
        return results_table({"logged policy" if self.coverage is None else "policy": self})

    @property
    def _sign(self) -> int:
        """Return the sign that makes a better value the higher one."""
        return -1 if self.lower_is_better else 1

    @cached_property
    def _known(self) -> list[Evidence]:
        return self._evidence() if self.value is not None else []

    def _risk(self, share: float) -> tuple[Risk, Distribution | None]:
        return risk_of(self._known, share, self.lower_is_better, self.confidence)

    @cached_property
    def _advantages(self) -> Advantages:
        if self._acted is None:
            raise InputError(
                "This result has state values only, since its log or its file has no actions. "
                f"Name their column with {option('action')}, and evaluate again."
            )
        return self._fitted_to(self._acted) if isinstance(self._acted, Piece) else self._acted

    def _fitted_to(self, steps: Piece) -> Advantages:
        function = self._require_function()
        return Advantages.fit(steps, function.critic, function.values, self._settings())

    def _require_function(self) -> ValueFunction:
        if self._function is None and self.value is not None:
            raise InputError(
                "The policy has a memory, so a state alone has no value under it. Evaluate it from "
                f"the states in question with {option('start_states')}."
            )
        if self._function is None:
            raise InputError(f"The evaluation failed, so it has no values. {self.warnings[0]}")
        return self._function

    def _require_statistics(self) -> Statistics:
        self._require_function()
        if self._statistics is None:
            raise InputError(
                "This result keeps no sums or kernel to build on. Only one for the logging policy "
                "and the default method does. Evaluate the whole log."
            )
        return self._statistics

    def _settings(self) -> Settings:
        given = {x: getattr(self, x) for x in ("gamma", "confidence", "seed", "horizon", "history")}
        return Settings(**given, tuning=self._tuning)

    @full_precision()
    def _on(
        self,
        pieces: OpenedPieces,
        settings: Settings,
        start_states: Any = None,
        added: bool = False,
    ) -> "Result":
        """Return the result of another log with these features, alone or `added` to this one."""
        kept = self._require_statistics()
        own = self._require_function().schema
        is_weighted = "weight" in pieces.roles.values()
        if added and is_weighted != (kept.weight_unit is not None):
            raise InputError(
                f"Only {'this' if is_weighted else 'the first'} log has a {option('weight')}, so "
                "the two are on no common scale. Give both one, or evaluate the logs together."
            )
        if added and self.lower_is_better != ("cost" in pieces.roles.values()):
            role = "cost" if self.lower_is_better else "reward"
            raise InputError(
                f"The first log has a {role}, and this one does not. Name it with {option(role)}."
            )
        pieces = pieces if own.as_loaded is own else pieces.for_policies()
        schema = own.admitting(pieces.schema, kept.features.takes_new_labels)
        given = read_starts(start_states, schema)
        if added and kept.given is not None:
            given = torch.from_numpy(schema.recode(kept.given.numpy(), own))
        earlier = kept.totals if added else None
        request = Request(given=given, earlier=earlier, schema=schema, stretch=kept.stretch)
        if added:
            request = replace(request, weight_unit=kept.weight_unit, cutting=kept.cutting)
        kept = replace(kept, features=kept.features.recoded(schema, own))
        fit = Fit.of(pieces, settings, request)
        return only_result(
            Valuation([]) if fit.never_ends else of_own_policy(fit, kept), fit, pieces
        )


def load_result(path: str | os.PathLike[str]) -> Result:
    """Read what `Result.save` wrote. Its predictions are identical to the original's."""
    description, tensors = stored.RESULT.read(path)
    public = _as_fields(description["result"])
    outcomes = public.get("outcomes", {}).items()
    public["outcomes"] = {name: Outcome(**_as_fields(x)) for name, x in outcomes}
    public["_evidence"] = stored.restore_evidence(description, tensors).copy
    public["estimates"] = {
        name: Answer(x["value"], x["interval"] and tuple(x["interval"]))
        for name, x in public["estimates"].items()
    }
    if "critic" not in description:
        return Result(**public, _function=None)
    lowest, highest = tensors["bounds"].tolist()
    schema, critic = stored.restore_critic(description, tensors)
    function = ValueFunction(schema, Later.known(critic), (lowest, highest))
    if sums := description.get("sums"):
        own = under("sums.", tensors)
        public["_statistics"] = stored.restore_statistics(sums, own, function.critic)
        public["_options"] = sums["options"]
    if explanation := under("explanation.", tensors):
        public["_explanation"] = Explanation(**explanation)
    if fitted := description.get("advantages"):
        own = under("advantages.", tensors)
        public["_acted"] = Advantages.restored(fitted, own)
    elif steps := description["steps"]:
        public["_acted"] = keeping.restored_piece(steps, under("steps.", tensors))
    public["_own_starts"] = "sums.given" in tensors
    return Result(**public, _function=function)


def _as_fields(printed: dict[str, Any]) -> dict[str, Any]:
    own = {"interval": printed["interval"] and tuple(printed["interval"])}
    own["warnings"] = [Caveat(**caveat) for caveat in printed["warnings"]]
    return {name: x for name, x in printed.items() if name != "status"} | own


def read_starts(start_states: Any, schema: StateSchema) -> Tensor | None:
    if start_states is None:
        return None
    if not len(states := schema.read_first(start_states)):
        raise InputError(f"{option('start_states')} is empty. Give at least one state.")
    return torch.from_numpy(states)


def facts_of(fit: Fit, segment: Totals | None = None, amount: int = 0) -> Facts:
    """Return what inference must know of an amount, in the log or in a segment's totals."""
    log = fit.log_of(amount)
    settings = fit.settings
    totals = segment or fit.log.totals
    steps = log.discount * steps_worth(log.discount, settings.stages)
    ongoing = log.totals.ongoing
    never_terminates = not (log.totals.terminates or fit.never_ends)
    return Facts(
        episodes=totals.episodes,
        groups=len(totals.groups),
        bounds=_bounds(fit, amount),
        own_range=fit.own_range(amount),
        confidence=settings.confidence,
        noise=log.noise,
        tail_share=segment.tail_share if segment else fit.tail_share,
        tail_steps=steps * log.totals.design_effect / log.totals.transitions
        if never_terminates
        else 0.0,
        is_constant=never_terminates and bool(ongoing.low == ongoing.high),
        propensities=log.propensities,
        is_segment=segment is not None,
        lacks_step=not (fit.request.schema or fit.never_ends)
        and any(fit.parts.step_effects(on_policy=True)),
    )


def _bounds(fit: Fit, amount: int) -> tuple[float, float]:
    """Return the values that an amount allows. A formula may go beyond what the log shows of it."""
    formula = fit.passes.pieces.formulas.get(amount)
    if formula is None or not fit.log.actions or fit.ground.counts_pairs:
        return fit.log_of(amount).bounds
    if formula.is_flag:
        return 0.0, steps_worth(fit.log.discount, fit.settings.stages)
    return -math.inf, math.inf


def only_result(valuation: Valuation, fit: Fit, pieces: OpenedPieces) -> Result:
    """Return the result of a policy that is valued alone."""
    facts = facts_of(fit)
    conclusion = conclude(valuation.scores, facts, fit.settings.estimator)
    result = as_result(valuation, conclusion, fit, pieces)
    doubts = doubts_in(result, valuation, "the policy's value")
    return with_doubts(result, reaching(doubts, conclusion, facts))


def doubts_in(result: Result, valuation: Valuation, subject: str) -> list[Caveat]:
    """Return the doubts about the log that a result raises, in words for other answers.

    The logging policy raises none. What its states miss may be only which policy was being logged.
    """
    if all(x.diagnostics.uncovered is None for x in valuation.scores):
        return []
    doubts = shared_doubts(result.warnings, valuation.scores, subject)
    for name, outcome in result.outcomes.items():
        own_subject = f"the outcome {quoted(name)} beside {subject}"
        doubts += shared_doubts(outcome.warnings, valuation.scores, own_subject)
    return one_of_each(doubts)


def with_doubts(result: Result, doubts: Sequence[Caveat]) -> Result:
    """Add doubts about the log to a result's value, its outcomes and its risk."""
    if not doubts:
        return result
    return replace(
        result,
        warnings=with_new(result.warnings, doubts),
        outcomes={name: x.doubted(doubts) for name, x in result.outcomes.items()},
        _evidence=partial(_doubted_evidence, result._evidence, doubts),
    )


def _doubted_evidence(
    make: Callable[[], list[Evidence]], doubts: Sequence[Caveat]
) -> list[Evidence]:
    return [replace(x, caveats=with_new(x.caveats, doubts)) for x in make()]


def as_result(
    valuation: Valuation,
    conclusion: Conclusion,
    fit: Fit,
    pieces: OpenedPieces,
    segment: Totals | None = None,
) -> Result:
    log = fit.log
    settings = fit.settings
    verdict = conclusion.verdict
    score = conclusion.score
    totals = segment or log.totals
    found = score.diagnostics if score else Diagnostics()
    own = next((x for x in conclusion.ranking if x in valuation.critics), None)
    critic = valuation.critics[own] if own and verdict.value is not None else None

    notes = log.totals.notes + valuation.notes
    if own in conclusion.refuted:
        notes += (Note("sentence", (_REFUTED.format(repr(own)),)),)
    for amount, name in enumerate(log.outcomes, 1):
        notes += _about_a_flag(name, fit.log_of(amount).totals, settings.gamma)
    read = readers_warnings(valuation, fit)
    outcomes = {name: outcome_named(name, valuation, fit, segment) for name in log.outcomes}
    answers = conclusion.answers | dict.fromkeys(valuation.unanswered, Answer(None, None))
    sizes = (x.diagnostics.effective_episodes for x in valuation.scores)
    return Result(
        value=verdict.value,
        interval=verdict.interval,
        warnings=verdict.caveats + read,
        logged_return=_logged_return(fit, totals),
        per_step=_per_step(fit, verdict.value),
        held_out_r2=_if_finite(found.held_out_r2),
        gamma=settings.gamma,
        horizon=settings.horizon,
        confidence=settings.confidence,
        episodes=_episodes(valuation, fit, totals),
        transitions=totals.transitions,
        coverage=None if found.uncovered is None else _if_finite(1 - found.uncovered),
        history=settings.frames,
        seed=settings.seed,
        estimator=score.estimator if score else "td",
        estimates=answers or {"td": Answer(verdict.value, verdict.interval)},
        effective_sample_size=_if_finite(next(filter(None, sizes), None)),
        method=settings.method,
        depth=settings.depth,
        assumptions=list(as_assumptions(joined(notes))),
        lower_is_better=log.is_cost,
        outcomes=outcomes,
        _evidence=partial(evidence_of, valuation.scores, conclusion, facts_of(fit, segment), read),
        _function=ValueFunction(log.schema, critic, log.bounds) if critic else None,
        _statistics=None if segment else valuation.statistics,
        _options=pieces.options,
        _explanation=valuation.explanation,
        _acted=valuation.steps if critic else None,
        _own_starts=log.given is not None,
        _tuning=settings.tuning,
        _inputs=pieces.files,
    )


def outcome_named(
    name: str,
    valuation: Valuation,
    fit: Fit,
    segment: Totals | None,
    own_range: tuple[float, float] | None = None,
) -> Outcome:
    """Conclude on one of a policy's further outcomes, in the log or in a segment.

    Args:
        own_range: that of an episode's sum, if it is known better than the fit's sample shows.
    """
    amount = 1 + fit.log.outcomes.index(name)
    facts = facts_of(fit, segment, amount)
    # A formula is exact on a model's states, whether or not the log ever shows it.
    by_model = any(score.estimator == "model" for score in valuation.scores)
    is_imagined = by_model and amount in fit.passes.pieces.formulas
    return outcome_of(
        [score.by_amount[amount] for score in valuation.scores],
        replace(facts, own_range=own_range or facts.own_range),
        asked=fit.settings.estimator,
        is_shown=is_imagined or not fit.log.never_shows(amount),
        read=readers_warnings(valuation, fit),
    )


def readers_warnings(valuation: Valuation, fit: Fit) -> list[Caveat]:
    """Return the warnings from reading the log, which cast doubt on every value."""
    every = as_warnings(joined(fit.log.totals.notes + valuation.notes))
    # The order of the rows matters only for finding start states.
    return [x for x in every if fit.log.given is None or x.code != "unordered_rows"]


def _logged_return(fit: Fit, totals: Totals) -> float:
    """In a long run, it is what the logged rewards make of a return from any step on."""
    if not fit.log.is_long_run:
        return totals.returns / totals.episodes
    sample = fit.log.sample
    mean_reward = weighted.mean(
        sample.rewards[sample.sources], sample.sample_weights[sample.sources]
    )
    return float(mean_reward) * steps_worth(fit.log.discount, fit.settings.stages)


def _per_step(fit: Fit, value: float | None) -> float | None:
    if value is None or fit.log.totals.terminates or fit.settings.stages:
        return None
    return (1 - fit.log.discount) * value


def _episodes(valuation: Valuation, fit: Fit, totals: Totals) -> int:
    """Long runs count as they were logged, and not as the short episodes that they are cut into."""
    if not fit.log.is_long_run:
        return totals.episodes
    return valuation.statistics.runs if valuation.statistics else fit.log.runs


def _about_a_flag(name: str, totals: Totals, gamma: float) -> tuple[Note, ...]:
    """A flag on an episode's end is easily read as a chance, which a discount makes too small."""
    is_flag = totals.ongoing.high == totals.ongoing.low == 0 and totals.final.high == 1
    text = (
        f"{quoted(name)} is discounted as rewards are, so a late one counts for less. For the "
        f"chance of one, set {option('gamma')} to 1."
    )
    return (Note("sentence", (text,)),) * bool(is_flag and gamma < 1)


def warn_of_unseen(unseen: Tensor, outcome: str) -> None:
    if unseen.any():
        warnings.warn(
            f"{int(unseen.sum()):,} of {len(unseen):,} states (the first at index "
            f"{int(unseen.nonzero()[0])}) do not occur in the log, and {outcome}.",
            stacklevel=3,
        )


def _if_finite(number: float | None) -> float | None:
    return number if number is not None and math.isfinite(number) else None
