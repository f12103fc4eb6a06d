"""`evaluate` and `Result.update`: from a log to a `Result`."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from tdformer._cluster import spread_over
from tdformer._devices import usable_device
from tdformer._messages import InputError, option
from tdformer._progress import working
from tdformer.evaluation.answer import Answer, Starts
from tdformer.evaluation.census import Census
from tdformer.evaluation.inputs import ONE_PIECE, as_log, as_pieces, as_starts
from tdformer.evaluation.layers import default_depth
from tdformer.evaluation.offpolicy.asking import column_names
from tdformer.evaluation.offpolicy.evaluator import OffPolicy, check_policy
from tdformer.evaluation.onpolicy import OnPolicy
from tdformer.evaluation.piecewise.fit import Outcome, PiecewiseFit
from tdformer.evaluation.piecewise.ledger import Choices, Ledger
from tdformer.evaluation.result import Result, load_result
from tdformer.evaluation.rows import settings_of
from tdformer.evaluation.settings import Settings
from tdformer.evaluation.trained import trained_model
from tdformer.evaluation.verdict import NO_TERMINATIONS, Verdict
from tdformer.logs.history import with_history
from tdformer.logs.loading import Scan, as_scan
from tdformer.logs.streaming.pieces import MemoryPieces, Pieces
from tdformer.logs.trajectories import Trajectories


def evaluate(
    log: Any,
    gamma: float,
    *,
    policy: Any = None,
    horizon: int | None = None,
    history: int = 1,
    confidence: float = 0.95,
    start_states: Any = None,
    method: str = "auto",
    depth: int | None = None,
    weights: Any = None,
    kernel: Any = None,
    seed: int = 0,
    device: Any = "cpu",
    scheduler: Any = None,
    progress: bool = False,
) -> Result:
    """Estimate the value of a policy from a log, and of every state under it.

    Args:
        log: `Trajectories`, a `scan`, or anything that `load` reads without options. Large files
            are streamed, except for another policy or another method.
        gamma: the discount per step. 1 needs terminations or a horizon.
        policy: by default the one that made the log. Another is a function of raw observations
            (N, d) that returns actions, or probabilities in the order of `log.action_labels`; a
            torch, Stable-Baselines3 or d3rlpy model; or the names of columns that hold its output.
        horizon: count the rewards of this many steps only.
        history: the state is this many of the latest observations.
        confidence: the level of the interval.
        start_states: the states to average over, in any form that `Result.predict` takes. By
            default the episodes' first states, as a sample of where episodes start.
        method: "auto" is a table for discrete states, and otherwise the fixed point of kernel TD.
            "softmax", "softmax-backup", "cot" and "kernel" go layer by layer, and are checked
            against it.
        depth: their number of layers. By default, seven times the steps that matter.
        weights: a checkpoint's path, or one of `tdformer.models`, to run on the raw states.
        kernel: an earlier result or its file, whose kernel is used in place of a search.
        seed: for the folds and the kernel's centres. It also picks among a checkpoint's seeds.
        device: where the large matrix products are taken, such as "cuda".
        scheduler: the address of a Dask scheduler, or a client, to share out the log's files.
        progress: show it on standard error, in a terminal or a notebook.

    Raises:
        InputError: an argument cannot be used. A log that cannot support an answer is no error:
            see the result's `status` and `warnings`.
    """
    settings = Settings(
        gamma=gamma,
        horizon=horizon,
        history=history,
        confidence=confidence,
        method=method,
        depth=depth,
        has_weights=weights is not None,
        seed=seed,
        device=usable_device(device, torch.float64),
        progress=progress,
    )
    if policy is not None and settings.by_layers:
        raise InputError(
            f"Only the default method takes {option('policy')}. Leave out {option('method')} and "
            f"{option('weights')}."
        )
    if policy is not None or settings.by_layers:
        for name, given in (("kernel", kernel), ("scheduler", scheduler)):
            if given is not None:
                raise InputError(
                    f"{option(name)} is for the logging policy and the default method. Omit it."
                )
        with working("Evaluating", progress):
            return _evaluate_otherwise(log, settings, policy, start_states, weights)

    if kernel is not None and not isinstance(kernel, Result):
        kernel = load_result(kernel)
    choices = None if kernel is None else kernel._require_choices()
    with spread_over(scheduler):
        pieces = as_pieces(log, settings)
        if isinstance(pieces, MemoryPieces) and pieces.rows <= ONE_PIECE and not choices:
            with working(f"Evaluating {pieces.log.transitions:,} transitions", progress):
                return _evaluate_in_one_piece(pieces, settings, start_states)
        fit = PiecewiseFit(pieces, settings, choices)
        starts = as_starts(start_states, fit.schema)
        return _result(fit.run(starts.states), settings, starts)


def update(result: Result, log: Any, device: Any, scheduler: Any, progress: bool) -> Result:
    ledger, usable = result._require_ledger(), usable_device(device, torch.float64)
    settings = replace(settings_of(result), device=usable, progress=progress)
    if not isinstance(log, Trajectories):
        named, state = as_scan(log), [field.name for field in ledger.choices.schema.fields]
        log = Scan(named._source, ledger.options | {"state": state, "keep": None} | named._options)
    with spread_over(scheduler):
        fit = PiecewiseFit(as_pieces(log, settings), settings, ledger.choices, ledger)
        return _result(fit.run(None), settings, Starts(ledger.given))


def _result(outcome: Outcome, settings: Settings, starts: Starts) -> Result:
    result, ledger = outcome.answer.result(outcome.census, settings, starts), outcome.ledger
    return replace(result, _choices=ledger.choices, _ledger=ledger) if ledger else result


def _evaluate_in_one_piece(pieces: MemoryPieces, settings: Settings, start_states: Any) -> Result:
    log = with_history(pieces.log, settings.history)
    starts, census = as_starts(start_states, log._schema), Census.of(log, settings)
    if census.never_ends(settings):
        return Answer(Verdict([NO_TERMINATIONS])).result(census, settings, starts)
    fit = OnPolicy(log, settings)
    answer = fit.answer(starts)
    assert answer.spread
    choices = Choices(log._schema, fit.chosen_kernel(), answer.spread.share)
    ledger = partial(_ledger_of, pieces, replace(settings, progress=False), choices, starts)
    return replace(answer.result(census, settings, starts), _choices=choices, _ledger=ledger)


def _ledger_of(pieces: Pieces, settings: Settings, choices: Choices, starts: Starts) -> Ledger:
    ledger = PiecewiseFit(pieces, settings, choices, is_own=True).run(starts.states).ledger
    assert ledger
    return ledger


def _evaluate_otherwise(
    log: Any, settings: Settings, policy: Any, start_states: Any, weights: Any
) -> Result:
    """Another policy or another method, for which the log is held in memory."""
    log = as_log(log, settings, column_names(policy) or ())
    starts = as_starts(start_states, log._schema)
    model = None if weights is None else trained_model(weights, settings, log._schema)
    if model is not None:
        settings = replace(settings, method=model._kind, depth=model.layers)
    elif settings.by_layers:
        settings = replace(settings, depth=settings.depth or default_depth(log, settings.gamma))
    else:
        check_policy(log, policy)

    census = Census.of(log, settings)
    if census.never_ends(settings):
        answer = Answer(Verdict([NO_TERMINATIONS]))
    elif policy is not None:
        prepared = OffPolicy(log, settings)
        answer = prepared.answer(prepared.solve(policy), starts)
    else:
        answer = OnPolicy(log, settings).answer_by_layers(starts, model)
    return answer.result(census, settings, starts)
