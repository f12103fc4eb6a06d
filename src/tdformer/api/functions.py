"""`fit` and `fit_model`, and the functions that fit a log for one question."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from tdformer.api.evaluator import Evaluator, check_question
from tdformer.api.model.world_model import WorldModel
from tdformer.control.improving.improvement import Improvement
from tdformer.evaluation.fit.learning import Learning
from tdformer.evaluation.results.comparison import Comparison, check_policies, checked_limits
from tdformer.evaluation.results.result import Result, load_result
from tdformer.logs.columns.roles import AUTO
from tdformer.logs.loading import with_outcomes
from tdformer.logs.streaming.opening import open_pieces, read_whole
from tdformer.models.adaptive.model import AdaptiveTDTransformer
from tdformer.models.base import TDTransformer
from tdformer.models.storing import trained_model
from tdformer.policies.targets import column_names
from tdformer.settings.arguments import Settings
from tdformer.settings.tuning import QUICK, TUNING
from tdformer.support.cluster import spread_over
from tdformer.support.devices import usable_device
from tdformer.support.messages import InputError, option

# A long run is held out in blocks, whose length follows from the steps that a discount looks ahead.
# A model has no discount, so it takes one that looks this far, or less in a short log.
_MODEL_REACH = 50
_LEAST_REACHES = 64


def fit(
    log: Any,
    gamma: float,
    *,
    horizon: int | None = None,
    history: int | None = None,
    confidence: float = 0.95,
    start_states: Any = None,
    quick: bool = False,
    seed: int = 0,
    device: Any = "cpu",
    scheduler: Any = None,
    progress: bool = False,
) -> Evaluator:
    """Learn all that does not depend on a policy, so that each one is then valued in a moment.

    The arguments are as for `evaluate`. Columns that hold a policy or that split the episodes must
    be kept when the log is loaded, as in `load(source, keep=["site"])`.
    """
    settings = Settings(
        gamma=gamma,
        horizon=horizon,
        history=history,
        confidence=confidence,
        seed=seed,
        device=usable_device(device, torch.float64),
        progress=progress,
        tuning=QUICK if quick else TUNING,
    )
    return Evaluator._of(log, settings, start_states, scheduler)._prepared()


def fit_model(
    log: Any,
    *,
    history: int | None = None,
    quick: bool = False,
    seed: int = 0,
    device: Any = "cpu",
    progress: bool = False,
) -> WorldModel:
    """Learn how a log's state moves, to simulate and to backtest. The log needs no reward.

    The arguments are as for `evaluate`.
    """
    settings = Settings(
        gamma=0,
        history=history,
        seed=seed,
        device=usable_device(device, torch.float64),
        progress=progress,
        tuning=QUICK if quick else TUNING,
    )
    pieces = read_whole(log, settings.frames, sizes=settings.tuning.sizes, needs_reward=False)
    reach = min(max(pieces.rows / _LEAST_REACHES, 2), _MODEL_REACH)
    return Evaluator(pieces, replace(settings, gamma=1 - 1 / reach), None, Learning()).model


def evaluate(
    log: Any,
    gamma: float,
    *,
    policy: Any = None,
    estimator: str = "auto",
    horizon: int | None = None,
    history: int | None = None,
    confidence: float = 0.95,
    start_states: Any = None,
    method: str = "auto",
    depth: int | None = None,
    weights: Any = None,
    kernel: Any = None,
    quick: bool = False,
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
            torch, Stable-Baselines3 or d3rlpy model; the path of an ONNX file; or the names of
            columns that hold its output. With memory, `f(observations, memory)` returns
            (actions, memory), and `memory` is None at an episode's start.
        estimator: for another policy, "td", "model", "importance" or "doubly-robust". "auto" runs
            all that apply, and tests each against those that assume less.
        horizon: count the rewards of this many steps only.
        history: the state is this many of the latest observations, and the model reads the actions
            between them. By default the state is one, and the model finds its own lags.
        confidence: the level of the interval.
        start_states: the states to average over, in any form that `Result.predict` takes. By
            default the episodes' first states, as a sample of where episodes start.
        method: "auto" is a table for discrete states, and otherwise the pretrained model.
            "softmax", "softmax-backup", "cot" and "kernel" go layer by layer, and are checked
            against it.
        depth: their number of layers. By default, seven times the steps that matter.
        weights: a checkpoint's path, or a module as `pretrain` takes it. An adaptive one takes the
            shipped model's place, and any other runs on the raw states.
        kernel: an earlier result or its file, whose kernel is used in place of a new one.
        quick: train the model briefly and use smaller kernels, for a first look. The interval
            allows for that.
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
        tuning=QUICK if quick else TUNING,
    )
    return evaluate_with(settings, log, policy, start_states, layered, kernel, scheduler)


def compare(
    log: Any,
    gamma: float,
    policies: Mapping[str, Any],
    *,
    by: str | None = None,
    limits: Mapping[str, float] | None = None,
    estimator: str = "auto",
    horizon: int | None = None,
    history: int | None = None,
    confidence: float = 0.95,
    start_states: Any = None,
    quick: bool = False,
    seed: int = 0,
    device: Any = "cpu",
    scheduler: Any = None,
    progress: bool = False,
) -> Comparison:
    """Rank policies and the logging one. Each result is what `evaluate` would give.

    Args:
        policies: by name, each as for `evaluate`. Other arguments are as there too.
        by: a state column, or one that the log keeps. Episodes are split into segments by its
            value in their first row; by quartile if it is a number with over 12 values.
            "auto" finds segments on half of the episodes, and measures them on the others.
        limits: the most that each of those further outcomes may be. `best` is then the best of the
            policies whose intervals stay within all. One that happens at most once in an episode is
            judged without the discount, so a limit on a flag means its chance.
    """
    settings = Settings(
        gamma=gamma,
        estimator=estimator,
        horizon=horizon,
        history=history,
        confidence=confidence,
        seed=seed,
        device=usable_device(device, torch.float64),
        progress=progress,
        tuning=QUICK if quick else TUNING,
    )
    return compare_with(settings, log, policies, by, start_states, scheduler, limits)


def improve(
    log: Any,
    gamma: float,
    *,
    allowed: Any = None,
    horizon: int | None = None,
    history: int | None = None,
    confidence: float = 0.95,
    seed: int = 0,
    device: Any = "cpu",
    progress: bool = False,
) -> Improvement:
    """Derive a better policy that stays within the actions that the log supports.

    Args:
        allowed: a mask over discrete actions, in the order of `log.action_labels`: flags (A,), a
            function from observations (N, d) to flags (N, A), or the names of A columns.
            Other arguments are as for `evaluate`.
    """
    settings = Settings(
        gamma=gamma,
        horizon=horizon,
        history=history,
        confidence=confidence,
        seed=seed,
        device=usable_device(device, torch.float64),
        progress=progress,
    )
    keep = column_names(allowed)
    log = log if isinstance(log, Evaluator) else read_whole(log, settings.frames, keep).log
    return Evaluator._of(log, settings).improve(allowed=allowed)


def tune(
    log: Any,
    gamma: float,
    family: Callable[..., Any],
    ranges: Mapping[str, tuple[float, float]],
    *,
    limits: Mapping[str, float] | None = None,
    horizon: int | None = None,
    history: int | None = None,
    confidence: float = 0.95,
    quick: bool = False,
    seed: int = 0,
    device: Any = "cpu",
    progress: bool = False,
) -> Improvement:
    """Search the parameters of your own controller on half of a log, and judge it on the rest.

    The search keeps to what the log covers. A setting at which the controller fails is passed
    over, with a note.

    Args:
        family: `family(**parameters)` is a policy, as for `evaluate`.
        ranges: the (low, high) of each parameter, which is given to the family as a float. Equal
            ends hold it there. Positive ends that are a factor of ten apart are searched by ratios.
        limits: the most that each of those further outcomes may be, as for `compare`. Other
            arguments are as for `evaluate`.

    Returns:
        An `Improvement`, whose `parameters` are the setting, and whose `policy` is the family's.
    """
    settings = Settings(
        gamma=gamma,
        horizon=horizon,
        history=history,
        confidence=confidence,
        seed=seed,
        device=usable_device(device, torch.float64),
        progress=progress,
        tuning=QUICK if quick else TUNING,
    )
    if not isinstance(log, Evaluator):
        log = read_whole(with_outcomes(log, list(checked_limits(limits))), settings.frames).log
    return Evaluator._of(log, settings).tune(family, ranges, limits=limits)


def evaluate_with(
    settings: Settings,
    source: Any,
    policy: Any = None,
    start_states: Any = None,
    model: TDTransformer | None = None,
    kernel: Any = None,
    scheduler: Any = None,
) -> Result:
    check_question(settings, policy)
    if kernel is None:
        reading = start_states, scheduler, column_names(policy)
        fitted = Evaluator._of(source, settings, *reading, for_policies=policy is not None)
        return fitted._evaluate(policy, fitted._settings, model=model)
    if policy is not None or settings.by_layers or settings.model or isinstance(source, Evaluator):
        raise InputError(
            f"{option('kernel')} is for a log's own policy and the default method. Omit it."
        )
    earlier: Result = kernel if isinstance(kernel, Result) else load_result(kernel)
    earlier._require_statistics()
    with spread_over(scheduler):
        sizes = settings.tuning.sizes
        progress = settings.progress
        pieces = open_pieces(source, settings.frames, sizes=sizes, progress=progress)
        return earlier._on(pieces, settings, start_states)


def compare_with(
    settings: Settings,
    source: Any,
    policies: Mapping[str, Any],
    by: str | None = None,
    start_states: Any = None,
    scheduler: Any = None,
    limits: Mapping[str, float] | None = None,
) -> Comparison:
    check_policies(policies, by, start_states)
    if not isinstance(source, Evaluator):
        source = with_outcomes(source, list(checked_limits(limits)))
    keep = [name for policy in policies.values() for name in column_names(policy)]
    if by == AUTO and not isinstance(source, Evaluator):
        source = read_whole(source, settings.frames, keep, by).log
    fitted = Evaluator._of(source, settings, start_states, scheduler, keep, by, bool(policies))
    return fitted.compare(policies, by=by, limits=limits, estimator=settings.estimator)
