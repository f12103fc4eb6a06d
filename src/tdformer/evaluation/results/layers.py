"""The papers' methods on a log, layer by layer. They have no interval, so TD's judges them."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from tdformer.evaluation.fit.fit import Fit
from tdformer.evaluation.infer.facts import Facts
from tdformer.evaluation.infer.verdict import Verdict
from tdformer.evaluation.results.constructions import Layers, constructed, run_model
from tdformer.evaluation.valuation import Later, Valuation
from tdformer.logs.columns.states import StateSchema
from tdformer.logs.notes import Note
from tdformer.models.base import TDTransformer
from tdformer.settings.thresholds import (
    NEGLIGIBLE,
    NOTABLE,
    OVERSHOOT,
)
from tdformer.support.messages import Caveat, InputError, listed, option
from tdformer.transitions.batch import Batch
from tdformer.transitions.log import spaced
from tdformer.transitions.totals import steps_worth
from tdformer.values.critics.base import Critic

_DEEPEST = 5000  # by default, to bound the time
_FAR_FROM_DEFAULT = 0.5  # of the spread of its state values


def by_layers(
    method: str,
    depth: int,
    model: TDTransformer | None,
    fit: Fit,
    facts: Facts,
    default: Valuation,
    verdict: Verdict,
) -> tuple[Verdict, Valuation, float | None]:
    """Run a trained `model`, or else a construction, and set it beside the default's `verdict`.

    Return its margin too.
    """
    td = default.critics["td"].get()
    layers = run_model(model, fit) if model else constructed(method, depth, td, fit)
    notes: tuple[Note, ...] = ()
    if layers.transitions < fit.log.totals.transitions:
        sentence = f"The layers read a sample of {layers.transitions:,} transitions."
        notes = (Note("sentence", (sentence,)),)
    valuation = Valuation(
        scores=[], critics={"td": Later.known(layers.critic)}, notes=notes, steps=default.steps
    )

    margin = layers.margin
    if margin is not None and not math.isfinite(margin):
        margin = None
    return _judged(layers, td, verdict, facts, fit), valuation, margin


def default_depth(fit: Fit) -> int:
    """Return the depth at which γ, or the ends of episodes, leave a thousandth of the error."""
    log = fit.log
    lifetime = 2 * log.totals.rows / max(log.survey.terminations, 1e-9)
    steps = min(steps_worth(log.discount, None), lifetime)
    # The error falls by a factor of e in that many steps.
    factors_of_e = math.ceil(-math.log(NEGLIGIBLE))
    return min(round(factors_of_e * steps), _DEEPEST)


def check_width(weights: TDTransformer, schema: StateSchema) -> None:
    width = weights.state_dim or len(schema.names)
    if any(schema.category_counts) or len(schema.names) > width:
        raise InputError(
            f"The model reads at most {width} numeric state columns, and the log has "
            f"{listed(schema.names)}. Choose among them with {option('state')}, or pretrain a "
            "model with more features."
        )


def _value_of_starts(critic: Critic, fit: Fit) -> float:
    if fit.log.given is not None:
        return float(critic(fit.log.given).mean())
    total = fit.passes.run("Reading the start states", partial(_summed_at_starts, critic))
    return total / fit.log.totals.weights.episodes


def _summed_at_starts(critic: Critic, batches: Iterable[Batch]) -> float:
    total = 0.0
    for batch in batches:
        first = batch.starts.token
        total += float((batch.sample_weights[first] * critic(batch.states[first])).sum())
    return total


def _judged(layers: Layers, default: Critic, verdict: Verdict, facts: Facts, fit: Fit) -> Verdict:
    """Give the default method's `verdict` the layers' value, and stretch its interval to that."""
    assert verdict.interval
    log = fit.log
    value = _value_of_starts(layers.critic, fit)
    states = log.pool.states[spaced(len(log.pool))]
    values = layers.critic(states)
    default_values = default(states)

    lowest, highest = log.bounds
    slack = OVERSHOOT * facts.span(default_values.numpy()) + log.noise
    is_possible = math.isfinite(value) and lowest - slack <= value <= highest + slack
    if not is_possible or facts.is_wild(values.numpy(), usual=default_values.numpy()):
        return Verdict([_divergence(layers), *verdict.caveats])

    value = min(max(value, lowest), highest)
    default_values = default_values.clamp(lowest, highest)
    size = float(default_values.square().mean().sqrt())
    caveats = _about_convergence(layers, states, values, tolerance=NOTABLE * size + log.noise)
    caveats += _about_disagreement(
        value,
        values.clamp(lowest, highest),
        default_interval=verdict.interval,
        default_values=default_values,
        # Exact agreement is not asked of a finite depth, even where the log leaves no doubt.
        tolerance=2 * NEGLIGIBLE * size + log.noise,
    )
    low, high = verdict.interval
    interval = (min(low, value), max(high, value))
    return replace(verdict, caveats=caveats + verdict.caveats, value=value, interval=interval)


def _about_convergence(
    layers: Layers, states: Tensor, values: Tensor, tolerance: float
) -> list[Caveat]:
    """Warn if more layers may diverge, or would still move those `values` of the `states`."""
    caveats = []
    if layers.margin is not None and layers.margin <= 0:
        message = (
            f"The diagonality margin is {layers.margin:.3g}, so softmax TD may diverge at a "
            "greater depth. The method 'softmax-backup' cannot."
        )
        caveats.append(Caveat("not_diagonal", message))
    if layers.halfway is not None:
        moved = _distance(values, layers.halfway(states))
        if moved > tolerance:
            message = (
                f"The state values moved by {moved:.3g} in the last half of the layers, so they "
                f"have not settled. Raise {option('depth')}, or use the default method."
            )
            caveats.append(Caveat("not_converged", message))
    return caveats


def _about_disagreement(
    value: float,
    values: Tensor,
    default_interval: tuple[float, float],
    default_values: Tensor,
    tolerance: float,
) -> list[Caveat]:
    low, high = default_interval
    gap = _distance(values, default_values)
    spread = float(default_values.std(correction=0))
    is_inside = low - tolerance <= value <= high + tolerance
    is_far = gap > _FAR_FROM_DEFAULT * spread + tolerance
    if is_inside and not is_far:
        return []
    message = (
        f"The default method finds a value from {low:.4g} to {high:.4g}. Its state values "
        f"have a spread of {spread:.3g}, and these differ from them by {gap:.3g}. Prefer the "
        "default."
    )
    return [Caveat("method_disagrees", message)]


def _divergence(layers: Layers) -> Caveat:
    cause = ""
    remedy = f"Use the default method, or lower {option('depth')}."
    if layers.halfway is None:
        remedy = (
            "Pretrain on tasks like this log's, in its units and at its gamma, or leave out "
            f"{option('weights')}."
        )
    elif layers.margin is not None:
        cause = f" States do not attend enough to themselves: the margin is {layers.margin:.3g}."
        remedy = "Use the method 'softmax-backup', which is always stable, or the default."
    message = f"The layers diverged: values are far outside what the rewards allow.{cause} {remedy}"
    return Caveat("diverged", message)


def _distance(these: Tensor, those: Tensor) -> float:
    """Return the root-mean-square difference."""
    return float(torch.dist(these, those)) / math.sqrt(len(these))
