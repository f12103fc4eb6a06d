"""An evaluator keeps a log's fit, and answers one question after another from it."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from threading import RLock
from typing import Any

import torch
from torch import Tensor

from tdformer.api.learned import restore_learning, store_learning
from tdformer.api.model.subject import Subject
from tdformer.api.model.world_model import WorldModel
from tdformer.api.repeats import repeat_notes
from tdformer.control.improving.halves import Halves
from tdformer.control.improving.improvement import Improvement, improved
from tdformer.control.improving.policy import target_of
from tdformer.control.tuning.family import Family
from tdformer.control.tuning.tuned import Tuner
from tdformer.evaluation.estimators.scoring import prepare, valued
from tdformer.evaluation.fit.fit import Fit
from tdformer.evaluation.fit.learning import Learning
from tdformer.evaluation.infer.choice import Conclusion, conclude
from tdformer.evaluation.results.comparison import (
    LOGGED,
    Comparison,
    check_limited,
    check_policies,
    checked_limits,
    compared,
)
from tdformer.evaluation.results.events import Recount, events_among
from tdformer.evaluation.results.layers import by_layers, check_width, default_depth
from tdformer.evaluation.results.result import Result, as_result, facts_of, only_result, read_starts
from tdformer.evaluation.results.stored import EVALUATOR, sources_of, store_sources
from tdformer.logs import keeping
from tdformer.logs.columns.roles import AUTO
from tdformer.logs.streaming.opening import open_pieces, read_whole
from tdformer.logs.streaming.pieces import MemoryPieces, OpenedPieces
from tdformer.logs.streaming.segments import Segments, table_of
from tdformer.models.base import TDTransformer
from tdformer.policies.targets import LoggingPolicy, Target, column_names
from tdformer.settings.arguments import Settings
from tdformer.settings.tuning import QUICK, TUNING
from tdformer.support.cluster import spread_over
from tdformer.support.devices import full_precision, usable_device
from tdformer.support.files import writable_file
from tdformer.support.messages import InputError, option
from tdformer.support.storage import prefixed, under
from tdformer.transitions.log import Request

_OF_THE_FIT = ("gamma", "horizon", "history", "seed")
_CONTENTS = "This file contains every row of the log that it was fitted to, and no code."


@dataclass(frozen=True, eq=False, repr=False)
class Evaluator:
    """An evaluator is a log's kept fit, which `fit` returns.

    Its answers are exactly those of the functions with the same names.

    Several threads may share it, and are then answered one at a time.
    """

    _pieces: OpenedPieces
    _settings: Settings
    _given: Tensor | None
    _learning: Learning
    _scheduler: Any = None
    _reread: Callable[[], MemoryPieces] | None = None  # for a log that is streamed from files
    _dealt: tuple[int, ...] = ()
    _fits: dict[bool, Fit] = field(default_factory=dict)  # with actions, and without
    _tuners: list[Tuner] = field(default_factory=list)  # one, from the first search on
    _lock: Any = field(default_factory=RLock)

    def evaluate(
        self,
        policy: Any = None,
        *,
        estimator: str = "auto",
        confidence: float | None = None,
        start_states: Any = None,
    ) -> Result:
        """Value a policy. The `confidence` and `start_states` are by default those of `fit`."""
        settings = self._asking(estimator, confidence)
        check_question(settings, policy)
        return self._evaluate(policy, settings, start_states)

    def compare(
        self,
        policies: Mapping[str, Any],
        *,
        by: str | None = None,
        limits: Mapping[str, float] | None = None,
        estimator: str = "auto",
        confidence: float | None = None,
        start_states: Any = None,
    ) -> Comparison:
        """Rank policies and the logging one."""
        check_policies(policies, by, self._given if start_states is None else start_states)
        settings = self._asking(estimator, confidence)
        limits = checked_limits(limits)
        with self._working():
            whole = self._whole() if by == AUTO else None
            searched = whole if whole and AUTO not in table_of(whole.whole()[:1]) else None
            fit = self._fit(bool(policies), settings, start_states, by is not None)
            segments = None
            if by is not None and not searched:
                segments = Segments.of(self._pieces, by, settings.progress, fit.log.cutting)
            check_limited(limits, fit)
            targets = _targets(policies, fit)
            recount = None
            if events := events_among(list(limits), fit):
                undiscounted = fit.undiscounted()
                recount = Recount(events, undiscounted, _targets(policies, undiscounted))
            found = compared(fit, self._pieces, targets, segments, searched, limits, recount)
            # An updated fit has folds of its own, which a report could not deal again.
            if self._dealt or not found._paths:
                return found
            return replace(found, _learned=store_learning(self._learning))

    def improve(self, *, allowed: Any = None, confidence: float | None = None) -> Improvement:
        """Derive a better policy. It fits each half of the log afresh, to keep them apart."""
        with self._lock, full_precision():
            whole = keeping.with_flags(self._whole(), column_names(allowed))
            return improved(whole, self._asking("auto", confidence), allowed)

    def tune(
        self,
        family: Callable[..., Any],
        ranges: Mapping[str, tuple[float, float]],
        *,
        limits: Mapping[str, float] | None = None,
        confidence: float | None = None,
    ) -> Improvement:
        """Search a controller's parameters. The first call fits a model to each half of the log."""
        checked = Family.checked(family, ranges)
        limits = checked_limits(limits)
        settings = self._asking("auto", confidence)
        with self._lock, full_precision():
            if not self._tuners:
                self._tuners.append(Tuner(Halves.of(self._whole(), settings, self._given)))
            return self._tuners[0].tuned(checked, limits, settings)

    @property
    def model(self) -> WorldModel:
        """Return the model of the dynamics. It is fitted now, if no question has needed it yet."""
        if not self._pieces.has_actions:
            raise InputError(
                "The log has no actions, so it cannot show what they do. Name their column with "
                f"{option('action')}."
            )
        with self._working():
            fit = self._fit(with_actions=True, settings=self._settings).clocked(on_policy=False)
            if not fit.ground.counts_pairs:
                _ = fit.process.model
        return WorldModel(Subject(fit, self._whole), self._working)

    def update(self, log: Any) -> "Evaluator":
        """Return a new evaluator with further episodes.

        Its networks train on from this one's weights. If it has some of the episodes already, its
        answers get the warning `repeated_episodes`.

        Args:
            log: as for `evaluate`. Its columns are matched to the first log's by name.
        """
        with self._working():
            old = self._whole()
            fit = self._fit(self._pieces.has_actions, self._settings)
            pieces = replace(old, log=keeping.extended(old, log))
            pieces = pieces.for_policies() if old.added else pieces
            notes = pieces.notes + repeat_notes(pieces, old.rows, self._settings)
            pieces = replace(pieces, log=replace(pieces.log, _notes=notes))
            learning = self._learning.continued(new_share=1 - old.rows / pieces.rows)
        given = self._given
        if given is not None:
            given = torch.from_numpy(pieces.schema.recode(given.numpy(), old.schema))
        dealt = fit.passes.layout.dealt
        assert dealt is not None
        kept = tuple(dealt.tolist()) * fit.passes.layout.by_group
        # If the folds change, a member would have seen its own.
        learning = learning if kept else Learning()
        new = Evaluator(pieces, self._settings, given, learning, self._scheduler, _dealt=kept)
        return new._prepared()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file, atomically. It contains the log's rows and the networks."""
        with self._working():
            whole = self._whole()
            learned, learned_tensors = store_learning(self._learning)
        settings = self._settings
        log, rows = keeping.stored(whole.log)
        description = {
            "contents": _CONTENTS,
            "settings": {name: getattr(settings, name) for name in (*_OF_THE_FIT, "confidence")},
            "quick": settings.tuning is QUICK,
            "log": log,
            "dealt": self._dealt,
            "with_labels": bool(whole.added),
            "learned": learned,
        }
        description |= store_sources(whole.files, writable_file(path, kind=EVALUATOR.noun))
        tensors = prefixed("log.", rows) | ({} if self._given is None else {"given": self._given})
        tensors |= learned_tensors
        EVALUATOR.write(path, description, tensors, whole.files)

    def __repr__(self) -> str:
        return f"Evaluator(rows={self._pieces.rows}, gamma={self._settings.gamma})"

    @classmethod
    def _of(
        cls,
        log: Any,
        settings: Settings,
        start_states: Any = None,
        scheduler: Any = None,
        keep: Sequence[str] = (),
        by: str | None = None,
        for_policies: bool = True,
    ) -> "Evaluator":
        """Return an evaluator that has fitted nothing yet.

        If `log` is an evaluator, the two share their fit.
        """
        if isinstance(log, Evaluator):
            return log._for(settings, start_states)
        reading = log, settings.frames, keep, by, settings.tuning.sizes
        with spread_over(scheduler):
            pieces = open_pieces(*reading, settings.progress)
        # Given states and frames of history come without the text that other policies would add.
        if for_policies and start_states is None and settings.frames == 1:
            pieces = pieces.for_policies()
        given = read_starts(start_states, pieces.schema)
        reread = partial(read_whole, *reading)
        is_whole = isinstance(pieces, MemoryPieces)
        return cls(pieces, settings, given, Learning(), scheduler, None if is_whole else reread)

    def _for(self, settings: Settings, start_states: Any) -> "Evaluator":
        """Return the evaluator for one question.

        Any `settings` that are not the defaults must be the fit's own.
        """
        own = self._settings
        usual = Settings(gamma=self._settings.gamma)
        for name in (*_OF_THE_FIT, "model", "tuning"):
            if getattr(settings, name) != getattr(usual, name):
                self._require_fitted_with(name, getattr(settings, name))
        given = read_starts(start_states, self._pieces.schema)
        asked = {x: getattr(settings, x) for x in ("estimator", "method", "depth", "has_weights")}
        if settings.confidence != usual.confidence:
            asked["confidence"] = settings.confidence
        own = replace(own, **asked)
        return replace(self, _settings=own, _given=self._given if given is None else given)

    def _told(self, **options: Any) -> "Evaluator":
        """Return the evaluator for options that the user gave, even if they equal the defaults."""
        confidence = options.pop("confidence", None)
        for name, value in options.items():
            self._require_fitted_with(name, value)
        return replace(self, _settings=self._asking(self._settings.estimator, confidence))

    def _require_fitted_with(self, name: str, value: Any) -> None:
        if value != getattr(self._settings, name):
            named = option({"model": "weights", "tuning": "quick"}.get(name, name))
            raise InputError(
                f"The evaluator was fitted with another {named}. Leave that out, or fit again."
            )

    def _prepared(self) -> "Evaluator":
        with self._working():
            fit = self._fit(self._pieces.has_actions, self._settings)
            if self._pieces.has_actions:
                prepare(fit)
            else:
                valued(fit, [LoggingPolicy()])
        return self

    def _evaluate(
        self,
        policy: Any,
        asked: Settings,
        start_states: Any = None,
        model: TDTransformer | None = None,
    ) -> Result:
        with self._working():
            fit = self._fit(policy is not None, asked, start_states)
            if model is not None:
                check_width(model, fit.log.schema)
            (valuation,) = valued(fit, [target_of(policy, fit)])
            if not asked.by_layers:
                return only_result(valuation, fit, self._pieces)
            method = asked.method
            depth = asked.depth or default_depth(fit)
            method, depth = (model._kind, model.layers) if model else (method, depth)
            verdict = conclude(valuation.scores, facts := facts_of(fit)).verdict
            margin = None
            default = only_result(valuation, fit, self._pieces)
            if verdict.interval:
                checked = fit, facts, valuation, verdict
                verdict, valuation, margin = by_layers(method, depth, model, *checked)
            result = as_result(valuation, Conclusion(verdict, ranking=("td",)), fit, self._pieces)
            result = replace(result, outcomes=default.outcomes, _evidence=default._evidence)
            return replace(result, method=method, depth=depth or None, margin=margin)

    def _asking(self, estimator: str, confidence: float | None) -> Settings:
        level = self._settings.confidence if confidence is None else confidence
        return replace(self._settings, estimator=estimator, confidence=level)

    def _fit(
        self, with_actions: bool, settings: Settings, start_states: Any = None, by: bool = False
    ) -> Fit:
        """Return the fit for a question. One with actions serves the logging policy too."""
        if (with_actions := with_actions or True in self._fits) not in self._fits:
            request = Request(with_actions=with_actions, given=self._given, dealt=self._dealt)
            self._fits[with_actions] = Fit.of(self._pieces, self._settings, request, self._learning)
        given = read_starts(start_states, self._pieces.schema)
        return self._fits[with_actions].asked(settings, self._given if given is None else given, by)

    def _whole(self) -> MemoryPieces:
        if isinstance(self._pieces, MemoryPieces):
            return self._pieces
        assert self._reread
        for file in self._pieces.plan.files:
            file.check()
        whole = self._reread()
        return whole.for_policies() if self._pieces.added else whole

    @contextmanager
    def _working(self) -> Iterator[None]:
        with self._lock, spread_over(self._scheduler), full_precision():
            yield


def _targets(policies: Mapping[str, Any], fit: Fit) -> dict[str, Target]:
    """Return the logging policy and the others, as the fit asks them."""
    targets: dict[str, Target] = {LOGGED: LoggingPolicy()}
    for name, policy in policies.items():
        try:
            targets[name] = target_of(policy, fit)
        except InputError as error:
            raise InputError(f"Policy {name!r}: {error}") from error
    return targets


def load_evaluator(
    path: str | os.PathLike[str],
    *,
    device: Any = "cpu",
    scheduler: Any = None,
    progress: bool = False,
) -> Evaluator:
    """Read what `Evaluator.save` wrote. Its answers are the original's, with no training.

    The file has the rows, and the trained models with their scaling. What is quick to work out is
    made again when it is first needed, so a later release can do that in a better way.
    """
    description, tensors = EVALUATOR.read(path)
    tuning = QUICK if description["quick"] else TUNING
    usable = usable_device(device, torch.float64)
    settings = Settings(**description["settings"], device=usable, progress=progress, tuning=tuning)
    log = keeping.restored(description["log"], under("log.", tensors))
    log = replace(log, _origin=replace(log._origin, files=sources_of(path)))
    pieces = MemoryPieces(log, settings.frames, tuning.sizes)
    dealt = tuple(description["dealt"])
    pieces = pieces.for_policies() if description.get("with_labels") else pieces
    learning = restore_learning(description["learned"], tensors, usable)
    return Evaluator(pieces, settings, tensors.get("given"), learning, scheduler, _dealt=dealt)


def check_question(settings: Settings, policy: Any) -> None:
    if policy is not None and settings.by_layers:
        raise InputError(
            f"Only the default method takes {option('policy')}. Leave out {option('method')} and "
            f"{option('weights')}."
        )
    if settings.estimator == "model" and policy is None:
        raise InputError(
            f"The model rolls a policy out, so it needs {option('policy')} as a function. Give "
            f"one, or leave out {option('estimator')}."
        )
    if settings.estimator not in ("auto", "td") and policy is None:
        raise InputError(
            f"Weights are for another policy. Give {option('policy')}, or leave out "
            f"{option('estimator')}."
        )
