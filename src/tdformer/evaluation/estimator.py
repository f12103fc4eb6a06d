"""`evaluate`: from a log to a `Result`."""

from dataclasses import replace
from typing import Any

from tdformer._messages import InputError, option
from tdformer.evaluation.answer import Answer
from tdformer.evaluation.inputs import as_log, as_starts, never_ends
from tdformer.evaluation.layers import default_depth
from tdformer.evaluation.offpolicy.asking import column_names
from tdformer.evaluation.offpolicy.evaluator import OffPolicy, check_policy
from tdformer.evaluation.onpolicy import OnPolicy
from tdformer.evaluation.result import Result
from tdformer.evaluation.settings import Settings
from tdformer.evaluation.trained import trained_model
from tdformer.evaluation.verdict import NO_TERMINATIONS, Verdict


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
    seed: int = 0,
) -> Result:
    """Estimate the value of a policy from a log, and of every state under it.

    Args:
        log: `Trajectories`, or anything that `load` reads without options.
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
        seed: for the folds and the kernel's centres. It also picks among a checkpoint's seeds.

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
    )
    if policy is not None and settings.by_layers:
        raise InputError(
            f"Only the default method takes {option('policy')}. Leave out {option('method')} and "
            f"{option('weights')}."
        )
    log = as_log(log, settings, column_names(policy) or ())
    starts = as_starts(start_states, log)
    model = None if weights is None else trained_model(weights, settings, log._schema)
    if model is not None:
        settings = replace(settings, method=model._kind, depth=model.layers)
    elif settings.by_layers:
        settings = replace(settings, depth=settings.depth or default_depth(log, settings.gamma))
    elif policy is not None:
        check_policy(log, policy)

    if never_ends(log, settings):
        answer = Answer(Verdict([NO_TERMINATIONS]))
    elif policy is not None:
        prepared = OffPolicy(log, settings)
        answer = prepared.answer(prepared.solve(policy), starts)
    elif settings.by_layers:
        answer = OnPolicy(log, settings).answer_by_layers(starts, model)
    else:
        answer = OnPolicy(log, settings).answer(starts)
    return answer.result(log, settings, starts)
