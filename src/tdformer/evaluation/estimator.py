"""`evaluate`: from a log to a `Result`."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdformer._messages import InputError, option
from tdformer.evaluation.anchors import episode_starts, episode_tails, given_starts, logged_returns
from tdformer.evaluation.bounds import steps_worth, value_bounds
from tdformer.evaluation.context import Layout, lay_out
from tdformer.evaluation.fitting import KernelFit, TableFit
from tdformer.evaluation.goodness import held_out_r2
from tdformer.evaluation.interval import Margin, blended_margin, td_margin
from tdformer.evaluation.result import Result, ValueFunction
from tdformer.evaluation.settings import Settings, check_settings
from tdformer.evaluation.tabular import is_discrete
from tdformer.evaluation.verdict import NO_TERMINATIONS, Evidence, Verdict, judge
from tdformer.logs.loading import load
from tdformer.logs.trajectories import Trajectories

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
        seed: for the folds and the kernel's centres.

    Raises:
        InputError: an argument cannot be used. A log that cannot support an answer is no error:
            see the result's `status` and `warnings`.
    """
    settings = check_settings(gamma, horizon, confidence, method, seed)
    if not isinstance(log, Trajectories):
        log = load(log)
    starts = None if start_states is None else torch.from_numpy(log._schema.read(start_states))
    if starts is not None and not len(starts):
        raise InputError(f"{option('start_states')} is empty. Give at least one state.")

    if settings.gamma == 1 and settings.horizon is None and not log.terminated.any():
        verdict, function, r2 = Verdict([NO_TERMINATIONS]), None, None
    else:
        rng = np.random.default_rng(settings.seed)
        context, layout = lay_out(log, settings.gamma, rng)
        fit = (
            TableFit(context, log._schema, settings.stages)
            if is_discrete(context, log._schema)
            else KernelFit(context, log._schema, settings.stages, rng)
        )
        evidence = _gather_evidence(log, fit, layout, starts, settings)
        verdict, r2 = judge(log, evidence), evidence.held_out_r2
        function = ValueFunction(log._schema, fit.critic, evidence.bounds)

    # The order of the rows matters only for finding start states.
    read = [c for c in log.warnings if starts is None or c.code != "unordered_rows"]
    return Result(
        value=verdict.value,
        interval=verdict.interval,
        warnings=verdict.caveats + read,
        logged_return=float(logged_returns(log, settings.gamma, settings.horizon).mean()),
        held_out_r2=r2 if r2 is not None and math.isfinite(r2) else None,
        gamma=settings.gamma,
        horizon=settings.horizon,
        confidence=settings.confidence,
        episodes=log.episodes,
        transitions=log.transitions,
        assumptions=list(log.assumptions),
        _function=None if verdict.value is None else function,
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

    checked = context.states[:: len(context) // _CHECKED_STATES + 1]
    return Evidence(
        value=td.plain if exact else margin.centre,
        margin=margin,
        state_values=fit.space.read(checked, fit.weights[:, -1:]),
        bounds=value_bounds(log, gamma, horizon),
        noise=noise,
        held_out_r2=held_out_r2(fit, gamma, noise),
        tail_share=float(tails.weight.mean()),
        unsupported_share=fit.unsupported_share(tails),
        unfamiliar_share=0.0 if start_states is None else fit.unfamiliar_share(start_states),
    )
