"""Judge a layer-by-layer method, which has no interval of its own, by the default estimator."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from tdformer._messages import Caveat, option
from tdformer.evaluation.critics import Critic, ModelCritic
from tdformer.evaluation.layers import Layers
from tdformer.evaluation.verdict import Evidence, Verdict, diverged, value_span

_STILL_MOVING = 0.05
_FAR_VALUES = 0.5


def judge_layers(
    layers: Layers,
    default: Critic,
    evidence: Evidence,
    verdict: Verdict,
    starts: Tensor,
    states: Tensor,
) -> Verdict:
    """`evidence` and `verdict` are the default's, and `states` a sample of the log's."""
    if verdict.interval is None:
        return verdict
    values, (low, high) = layers.critic(states), verdict.interval
    value, (lowest, highest) = float(layers.critic(starts).mean()), evidence.bounds
    slack = 0.01 * value_span(evidence) + evidence.noise
    if not (
        math.isfinite(value)
        and lowest - slack <= value <= highest + slack
        and not diverged(values, evidence)
    ):
        return Verdict([_divergence(layers), *verdict.caveats])

    value, caveats = min(max(value, lowest), highest), []
    expected = default(states).clamp(lowest, highest)
    size = float(expected.square().mean().sqrt())
    # Exact agreement is not asked of a finite depth, even where the log leaves no doubt.
    tolerance = 2e-3 * size + evidence.noise
    if layers.margin is not None and layers.margin <= 0:
        message = (
            f"The diagonality margin is {layers.margin:.3g}, so softmax TD may diverge at a "
            "greater depth. The method 'softmax-backup' cannot."
        )
        caveats.append(Caveat("not_diagonal", message))
    if layers.halfway is not None:
        moved = _distance(values, layers.halfway(states))
        if moved > _STILL_MOVING * size + evidence.noise:
            message = (
                f"The state values moved by {moved:.3g} in the last half of the layers, so they "
                f"have not settled. Raise {option('depth')}, or use the default method."
            )
            caveats.append(Caveat("not_converged", message))
    gap = _distance(values.clamp(lowest, highest), expected)
    spread = float(expected.std(correction=0))
    if not low - tolerance <= value <= high + tolerance or gap > _FAR_VALUES * spread + tolerance:
        message = (
            f"The default method finds a value from {low:.4g} to {high:.4g}. Its state values "
            f"have a spread of {spread:.3g}, and these differ from them by {gap:.3g}. Prefer the "
            "default."
        )
        caveats.append(Caveat("method_disagrees", message))
    interval = (min(low, value), max(high, value))
    return replace(verdict, caveats=caveats + verdict.caveats, value=value, interval=interval)


def _divergence(layers: Layers) -> Caveat:
    cause, remedy = "", f"Use the default method, or lower {option('depth')}."
    if isinstance(layers.critic, ModelCritic):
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
    return float(torch.dist(these, those)) / math.sqrt(len(these))
