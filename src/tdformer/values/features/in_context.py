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
_KEYS_STREAM = 15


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
    rng = settings.rng(_KEYS_STREAM)
    with working("Reading the context", settings.progress):
        blocks = model._blocks(scaled, counts, scaler(pool), keys, rng)
        (last,) = deque(blocks, maxlen=1)  # each block is freed as the next one comes
    return Nystrom(scaler, last.heads, float(last.trace)), float(last.decay)


def set_without(
    folds: range, context: Context, pool: Tensor, scaler: Scaler, settings: Settings
) -> DenseSolution:
    """Return the logging policy's rough values, in a kernel set without those folds."""
    count = len(context.fold_edges) - 1
    sizes = torch.bincount(context.fold_of(context.sources), minlength=count)
    others = [fold for fold in range(count) if fold not in folds]
    seen = context.of_folds(others) if sizes[others].sum() > 1 else context
    kernel, decay = set_in_context(seen, pool, scaler, settings.tuning.rough_centres, settings)
    design = moved(kernel, settings.device)
    return DenseSolution(
        design=design,
        horizon=None,
        can_hold_out=((sizes > 0) & (sizes < sizes.sum())).tolist(),
        sums=Sums.zeros(design, folds=count).add(design, context),
        penalty=design.penalty(),
        decay=decay,
    )


def with_softer_head(heads: Heads, states: Tensor) -> Heads:
    """Add a head as wide as the first, whose attention over the columns is less sharp.

    A long, clean log shows effects that are finer than the truth which the model was taught on.
    """
    spreads = (states @ heads.metric).std(dim=0, correction=0).clamp(min=1e-12)
    softer = spreads**_SOFTNESS
    softer *= _SOFTER_REACH * spreads.norm() / softer.norm()
    return Heads(
        metric=heads.metric,
        centres=heads.centres,
        scales=torch.cat([heads.scales, (softer / spreads)[None]]),
        sizes=(*heads.sizes, max(round(_SOFTER_KEYS * heads.sizes[0]), 1)),
        mixture=pad(heads.mixture, (0, 1), value=1),
    )


def at_best_decay(
    solution: DenseSolution, decays: Sequence[float], context: Context
) -> DenseSolution:
    """Keep the solution's decay, unless another is clearly nearer to held-out λ-returns."""
    others = [replace(solution, decay=decay) for decay in decays if decay != solution.decay]
    candidates = [solution, *others]
    fitted, held_out = _values_of(candidates, context)

    # All are judged by the same returns, whose tail is the leader's held-out values.
    tail = held_out.nanmedian(dim=0).values
    for _ in range(_TAIL_ROUNDS):
        tail = tail.nan_to_num(0, 0, 0)
        returns = tail + context.lambda_errors(tail, TRACE)
        of_fitted = _losses(fitted, returns, context)
        of_held_out = _losses(held_out, returns, context)
        # The fit to all folds can be near singular although no held-out one is.
        is_fit_worse = of_fitted.sum(dim=1, keepdim=True) >= of_held_out.sum(dim=1, keepdim=True)
        losses = of_fitted.where(is_fit_worse, of_held_out)
        leader = int(losses.sum(dim=1).argmin())
        tail = held_out[leader]

    # Taken as they are, a wild fit's few huge errors would never make a clear loss.
    gains = losses[0].sqrt() - losses[leader].sqrt()
    gains *= context.sample_weights[context.is_source].sqrt()  # the losses' roots had half of it
    return candidates[leader] if is_clear_gain(gains) else solution


def _values_of(solutions: list[DenseSolution], context: Context) -> tuple[Tensor, Tensor]:
    """Return the values by the whole fit and without each token's fold, (solutions, tokens)."""
    fitted = [solution.weights for solution in solutions]
    by_fold = zip(*(solution.held_out for solution in solutions), strict=True)
    weights = [torch.cat([*fitted, *held_out], dim=1) for held_out in by_fold]
    values = solutions[0].design.by_fold(context, weights).T
    return values[: len(solutions)], values[len(solutions) :]


def _losses(values: Tensor, returns: Tensor, context: Context) -> Tensor:
    """Return the weighted squared errors, (solutions, transitions)."""
    losses = context.sample_weights * (values - returns).square()
    return losses[:, context.is_source].nan_to_num(_FAILED, _FAILED)
