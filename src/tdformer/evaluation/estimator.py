"""`evaluate`: from a log to a `Result`."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdformer._messages import InputError, option
from tdformer.evaluation.anchors import episode_starts, episode_tails, given_starts, logged_returns
from tdformer.evaluation.bounds import steps_worth, value_bounds
from tdformer.evaluation.comparison import judge_layers
from tdformer.evaluation.context import Context, Layout, lay_out
from tdformer.evaluation.fitting import KernelFit, TableFit
from tdformer.evaluation.goodness import held_out_r2
from tdformer.evaluation.interval import Margin, blended_margin, td_margin
from tdformer.evaluation.layers import default_depth, run_layers
from tdformer.evaluation.result import Result, ValueFunction
from tdformer.evaluation.settings import Settings
from tdformer.evaluation.tabular import is_discrete
from tdformer.evaluation.trained import run_model, trained_model
from tdformer.evaluation.verdict import NO_TERMINATIONS, Evidence, Verdict, judge
from tdformer.logs.loading import load
from tdformer.logs.trajectories import Trajectories
from tdformer.models.base import TDTransformer

_ROUNDING = 1e-9
_CHECKED_STATES = 2000


def evaluate(
    log: Any,
    gamma: float,
    *,
    horizon: int | None = None,
    confidence: float = 0.95,
    start_states: Any = None,
    method: str = "auto",
    depth: int | None = None,
    weights: Any = None,
    seed: int = 0,
) -> Result:
    """Estimate the value of the policy that made a log, and of every state under it.

    Args:
        log: `Trajectories`, or anything that `load` reads without options.
        gamma: the discount per step. 1 needs terminations or a horizon.
        horizon: count the rewards of this many steps only.
        confidence: the level of the interval.
        start_states: the states to average over, in any form that `Result.predict` takes. By
            default the episodes' first states, as a sample of where episodes start.
        method: "auto" is a table for discrete states, and otherwise the fixed point of kernel TD.
            "softmax", "softmax-backup", "cot" and "kernel" go layer by layer, and are checked
            against it.
        depth: their number of layers. By default, seven times the steps that matter.
        weights: a checkpoint's path, or one of `tdformer.models`, to run on the raw states.
        seed: for the folds and the kernel's centres. It also picks among a checkpoint's seeds.

    Raises:
        InputError: an argument cannot be used. A log that cannot support an answer is no error:
            see the result's `status` and `warnings`.
    """
    settings = Settings(
        gamma=gamma,
        horizon=horizon,
        confidence=confidence,
        method=method,
        depth=depth,
        has_weights=weights is not None,
        seed=seed,
    )
    if not isinstance(log, Trajectories):
        log = load(log)
    starts = None if start_states is None else torch.from_numpy(log._schema.read(start_states))
    if starts is not None and not len(starts):
        raise InputError(f"{option('start_states')} is empty. Give at least one state.")
    model = None if weights is None else trained_model(weights, settings, log._schema)
    if model is not None:
        settings = replace(settings, method=model._kind, depth=model.layers)
    elif settings.by_layers:
        settings = replace(settings, depth=settings.depth or default_depth(log, settings.gamma))

    if settings.gamma == 1 and settings.horizon is None and not log.terminated.any():
        answer = _Answer(Verdict([NO_TERMINATIONS]))
    else:
        answer = _answer(log, starts, settings, model)
    verdict = answer.verdict
    # The order of the rows matters only for finding start states.
    read = [c for c in log.warnings if starts is None or c.code != "unordered_rows"]
    return Result(
        value=verdict.value,
        interval=verdict.interval,
        warnings=verdict.caveats + read,
        logged_return=float(logged_returns(log, settings.gamma, settings.horizon).mean()),
        held_out_r2=_if_finite(answer.held_out_r2),
        gamma=settings.gamma,
        horizon=settings.horizon,
        confidence=settings.confidence,
        episodes=log.episodes,
        transitions=log.transitions,
        method=settings.method,
        depth=settings.depth,
        margin=_if_finite(answer.margin),
        assumptions=[*log.assumptions, *answer.notes],
        _function=None if verdict.value is None else answer.function,
    )


@dataclass(frozen=True)
class _Answer:
    verdict: Verdict
    function: ValueFunction | None = None
    held_out_r2: float | None = None
    margin: float | None = None
    notes: tuple[str, ...] = ()


def _answer(
    log: Trajectories, starts: Tensor | None, settings: Settings, model: TDTransformer | None
) -> _Answer:
    rng = np.random.default_rng(settings.seed)
    context, layout = lay_out(log, settings.gamma, rng)
    fit = (
        TableFit(context, log._schema, settings.stages)
        if is_discrete(context, log._schema)
        else KernelFit(context, log._schema, settings.stages, rng)
    )
    evidence = _gather_evidence(log, fit, layout, starts, settings)
    verdict = judge(log, evidence)
    function = ValueFunction(log._schema, fit.critic, evidence.bounds)
    if settings.depth is None:
        return _Answer(verdict, function, evidence.held_out_r2)

    layers = (
        run_layers(fit, settings.method, settings.depth, settings.gamma, rng)
        if model is None
        else run_model(model, context, settings.gamma, rng)
    )
    if starts is None:
        starts = episode_starts(log, context, layout, None).states
    note = f"The layers read a sample of {layers.transitions:,} transitions."
    return _Answer(
        judge_layers(layers, fit.critic, evidence, verdict, starts, _some_states(context)),
        replace(function, critic=layers.critic),
        margin=layers.margin,
        notes=(note,) if layers.transitions < log.transitions else (),
    )


def _gather_evidence(
    log: Trajectories,
    fit: TableFit | KernelFit,
    layout: Layout,
    start_states: Tensor | None,
    settings: Settings,
) -> Evidence:
    gamma, horizon, context = settings.gamma, settings.stages, fit.context
    steps = steps_worth(gamma, horizon)
    steps = steps if steps < math.inf else len(log) / log.episodes
    noise = _ROUNDING * float(np.abs(log.rewards).max()) * steps
    starts = episode_starts(log, context, layout, horizon)
    tails = episode_tails(log, context, layout, gamma, horizon)
    given = [] if start_states is None else [given_starts(fit.encode(start_states), horizon)]
    td, returns, *from_given = fit.estimates([starts, tails, *given])
    margin = (
        blended_margin(td, returns, starts, layout, settings.confidence, noise)
        if layout.units_are_groups
        else td_margin(td, starts, layout, settings.confidence)
    )
    exact = isinstance(fit, TableFit) and not margin.disagrees
    if given:
        # Only TD reaches other start states. What the returns show of its bias carries over.
        td, tails, exact = from_given[0], given[0], isinstance(fit, TableFit)
        own = td_margin(td, tails, layout, settings.confidence)
        margin = Margin(own.centre, math.hypot(own.half_width, margin.td_bias), margin.disagrees)

    return Evidence(
        value=td.plain if exact else margin.centre,
        margin=margin,
        state_values=fit.space.read(_some_states(context), fit.weights[:, -1:]),
        bounds=value_bounds(log, gamma, horizon),
        noise=noise,
        held_out_r2=held_out_r2(fit, gamma, noise),
        tail_share=float(tails.weight.mean()),
        unsupported_share=fit.unsupported_share(tails),
        unfamiliar_share=0.0 if start_states is None else fit.unfamiliar_share(start_states),
    )


def _some_states(context: Context) -> Tensor:
    return context.states[:: len(context) // _CHECKED_STATES + 1]


def _if_finite(number: float | None) -> float | None:
    return number if number is not None and math.isfinite(number) else None
