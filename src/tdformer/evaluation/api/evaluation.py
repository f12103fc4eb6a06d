"""`evaluate`: from a log to a `Result`."""

from dataclasses import replace
from typing import Any

import torch

from tdformer._cluster import spread_over
from tdformer._devices import usable_device
from tdformer._messages import InputError, option
from tdformer.evaluation.api.layers import by_layers, check_width, default_depth
from tdformer.evaluation.api.policy import target_of
from tdformer.evaluation.api.result import (
    Result,
    as_result,
    facts_of,
    load_result,
    only_result,
    read_starts,
)
from tdformer.evaluation.core.log import Request
from tdformer.evaluation.core.settings import Settings
from tdformer.evaluation.core.targets import column_names
from tdformer.evaluation.estimators.scoring import valued
from tdformer.evaluation.fit.fit import Fit
from tdformer.evaluation.infer.choice import Conclusion, conclude
from tdformer.logs.streaming.opening import open_pieces
from tdformer.models.adaptive.model import AdaptiveTDTransformer
from tdformer.models.base import TDTransformer
from tdformer.models.storing import trained_model


def evaluate(
    log: Any,
    gamma: float,
    *,
    policy: Any = None,
    estimator: str = "auto",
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
            are streamed.
        gamma: the discount per step. 1 needs terminations or a horizon.
        policy: by default the one that made the log. Another is a function of raw observations
            (N, d) that returns actions, or probabilities in the order of `log.action_labels`; a
            torch, Stable-Baselines3 or d3rlpy model; or the names of columns that hold its output.
        estimator: for another policy, "td", "model", "importance" or "doubly-robust". "auto" runs
            all that apply, and tests each against those that assume less.
        horizon: count the rewards of this many steps only.
        history: the state is this many of the latest observations.
        confidence: the level of the interval.
        start_states: the states to average over, in any form that `Result.predict` takes. By
            default the episodes' first states, as a sample of where episodes start.
        method: "auto" is a table for discrete states, and otherwise the pretrained model.
            "softmax", "softmax-backup", "cot" and "kernel" go layer by layer, and are checked
            against it.
        depth: their number of layers. By default, seven times the steps that matter.
        weights: a checkpoint's path, or one of `tdformer.models`. An adaptive one takes the
            shipped model's place, and any other runs on the raw states.
        kernel: an earlier result or its file, whose kernel is used in place of a new one.
        seed: for the folds and the kernel's centres. It also picks among a checkpoint's seeds.
        device: where a kernel's sums and solves are done, and the model is, such as "cuda".
        scheduler: the address of a Dask scheduler, or a client, to share out the log's files.
        progress: show it on standard error, in a terminal or a notebook.

    Raises:
        InputError: an argument cannot be used. A log that cannot support an answer is no error:
            see the result's `status` and `warnings`.
    """
    model = None if weights is None else trained_model(weights, method, depth, seed)
    own = model if isinstance(model, AdaptiveTDTransformer) else None
    layered = model if isinstance(model, TDTransformer) else None
    settings = Settings(
        gamma=gamma,
        estimator=estimator,
        horizon=horizon,
        history=history,
        confidence=confidence,
        method=method,
        depth=depth,
        has_weights=layered is not None,
        model=own,
        seed=seed,
        device=usable_device(device, torch.float64),
        progress=progress,
    )
    return evaluate_with(settings, log, policy, start_states, layered, kernel, scheduler)


def evaluate_with(
    settings: Settings,
    source: Any,
    policy: Any = None,
    start_states: Any = None,
    model: TDTransformer | None = None,
    kernel: Any = None,
    scheduler: Any = None,
) -> Result:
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
    if kernel is not None:
        if policy is not None or settings.by_layers or settings.model:
            raise InputError(
                f"{option('kernel')} is for the logging policy and the default method. Omit it."
            )
        kernel = kernel if isinstance(kernel, Result) else load_result(kernel)
        kernel._require_statistics()

    with spread_over(scheduler):
        keep, sizes = column_names(policy), settings.tuning.sizes
        pieces = open_pieces(source, settings.history, keep, None, sizes, settings.progress)
        if kernel is not None:
            result: Result = kernel._on(pieces, settings, start_states)
            return result
        given = read_starts(start_states, pieces.schema)
        fit = Fit.of(pieces, settings, Request(with_actions=policy is not None, given=given))
        if model is not None:
            check_width(model, fit.log.schema)
        (valuation,) = valued(fit, [target_of(policy, fit)])
        if not settings.by_layers:
            return only_result(valuation, fit, pieces)
        method, depth = settings.method, settings.depth or default_depth(fit)
        method, depth = (model._kind, model.layers) if model else (method, depth)
        verdict, margin = conclude(valuation.scores, facts := facts_of(fit)).verdict, None
        if verdict.interval:
            verdict, valuation, margin = by_layers(
                method, depth, model, fit, facts, valuation, verdict
            )
        result = as_result(valuation, Conclusion(verdict, ranking=("td",)), fit, pieces)
        return replace(result, method=method, depth=depth, margin=margin)
