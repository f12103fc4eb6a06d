"""The pretrained model reads a sample of the log, and sets the kernel for all of it."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from tdformer.models.adaptive.heads import Heads
from tdformer.models.storing import shipped
from tdformer.settings.arguments import Settings
from tdformer.settings.thresholds import TRACE
from tdformer.support.devices import moved
from tdformer.support.progress import working
from tdformer.td.context import Context
from tdformer.transitions.scaling import Scaler
from tdformer.values.features.nystrom import Nystrom
from tdformer.values.held_out import is_clear_gain
from tdformer.values.sums import DenseSolution, Sums

_SOFTNESS = 0.6  # the power of the first head's column weights that an added head has
_SOFTER_REACH = 0.7  # its distances, over the first head's
_SOFTER_KEYS = 0.4  # of the first head's
_TAIL_ROUNDS = 3  # of taking the leader as the judging returns' tail; it settles by then

_FAILED = 1e290  # the loss of a value that is not finite; many still add up to a number


@torch.no_grad()
def set_in_context(
    context: Context, pool: Tensor, scaler: Scaler, keys: int, settings: Settings
) -> tuple[Nystrom, float]:
    """Return the last block's heads and trace, and its decay.

    Its keys are raw states from the `pool`.
    """
    scaled = replace(context, states=scaler(context.states))
    counts = context.is_source * context.sample_weights
    model = settings.model or shipped()
    rng = settings.rng(15)
    with working("Reading the context", settings.progress):
        last = deque(model._blocks(scaled, counts, scaler(pool), keys, rng), maxlen=1)[0]
    return Nystrom(scaler, last.heads, float(last.trace)), float(last.decay)


def set_without(
    folds: range, context: Context, pool: Tensor, scaler: Scaler, settings: Settings
) -> DenseSolution:
    """Return the logging policy's rough values, in a kernel set without those folds."""
    count = len(context.fold_edges) - 1
    tuning = settings.tuning
    sizes = torch.bincount(context.fold_of(context.sources), minlength=count)
    can_hold_out = ((sizes > 0) & (sizes < sizes.sum())).tolist()
    others = [k for k in range(count) if k not in folds]
    seen = context.of_folds(others) if sizes[others].sum() > 1 else context
    kernel, decay = set_in_context(seen, pool, scaler, tuning.rough_centres, settings)
    kernel = moved(kernel, settings.device)
    sums = Sums.zeros(kernel, count).add(kernel, context)
    return DenseSolution(kernel, None, can_hold_out, sums, kernel.penalty(), decay)


def with_softer_head(heads: Heads, states: Tensor) -> Heads:
    """Add a head as wide as the first, whose attention over the columns is less sharp.

    A long, clean log shows effects that are finer than the truth which the model was taught on.
    """
    spreads = (states @ heads.metric).std(dim=0, correction=0).clamp(min=1e-12)
    softer = spreads**_SOFTNESS
    softer *= _SOFTER_REACH * spreads.norm() / softer.norm()
    scales = torch.cat([heads.scales, (softer / spreads)[None]])
    sizes = (*heads.sizes, max(round(_SOFTER_KEYS * heads.sizes[0]), 1))
    return Heads(heads.metric, heads.centres, scales, sizes, pad(heads.mixture, (0, 1), value=1))


def at_best_decay(
    solution: DenseSolution, decays: Sequence[float], context: Context
) -> DenseSolution:
    """Keep the solution's decay, unless another is clearly nearer to held-out λ-returns."""
    solutions = [solution, *(replace(solution, decay=x) for x in decays if x != solution.decay)]
    folds = zip(*(x.held_out for x in solutions), strict=True)
    weights = [torch.cat([*(x.weights for x in solutions), *fold], dim=1) for fold in folds]
    both = solution.design.by_fold(context, weights).T.reshape(2, len(solutions), -1)
    tail = both[1].nanmedian(dim=0).values
    every = range(len(solutions))
    for _ in range(_TAIL_ROUNDS):
        tail = tail.nan_to_num(0, 0, 0)  # all are judged by the same returns
        returns = tail + context.lambda_errors(tail, TRACE)
        losses = (context.sample_weights * (both - returns).square())[..., context.is_source]
        losses = losses.nan_to_num(_FAILED, _FAILED)
        # The fit to all folds can be near singular although no held-out one is.
        losses = losses[losses.sum(dim=2).argmax(dim=0), every]
        tail = both[1, leader := int(losses.sum(dim=1).argmin())]
    # Taken as they are, a wild fit's few huge errors would never make a clear loss.
    gains = losses[0].sqrt() - losses[leader].sqrt()
    gains *= context.sample_weights[context.is_source].sqrt()  # the losses' roots had half of it
    return solutions[leader if is_clear_gain(gains) else 0]
