"""The pretrained model reads a sample of the log, and sets the kernel that all of it is summed in."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace

import torch

from tdformer._progress import working
from tdformer.evaluation.core.log import Log
from tdformer.evaluation.core.sums import DenseSolution
from tdformer.evaluation.core.tuning import Tuning
from tdformer.evaluation.features.nystrom import Nystrom
from tdformer.evaluation.features.scaling import Scaler
from tdformer.models.storing import shipped
from tdformer.td.context import Context

_FAILED = 1e290  # the loss of a value that is not finite; many still add up to a number


@torch.no_grad()
def set_in_context(log: Log, keys: int) -> tuple[Nystrom, float, Context]:
    """The last block's heads and trace, its decay, and the context that they were set on.

    For a horizon, that is the discounted problem of like reach.
    """
    settings, tuning, scaler, rng = log.settings, log.tuning, Scaler.of(log), log.settings.rng()
    context = log.sample.thinned(tuning.context_tokens, tuning.window, rng)
    context = context.looking_ahead(settings.stages)
    scaled, counts = replace(context, states=scaler(context.states)), context.is_source.double()
    with working("Reading the context", settings.progress):
        blocks = (settings.model or shipped())._blocks(
            scaled, counts, scaler(log.pool.states), keys, rng
        )
        last = deque(blocks, maxlen=1)[0]
    return Nystrom(scaler, last.heads, float(last.trace)), float(last.decay), context


def at_best_decay(
    solution: DenseSolution, decays: Sequence[float], context: Context, tuning: Tuning
) -> DenseSolution:
    """By squared errors against held-out λ-returns, which all end in the leader's values."""
    solutions, source = [replace(solution, decay=decay) for decay in decays], context.is_source
    folds = zip(*(x.held_out for x in solutions), strict=True)
    weights = [torch.cat([*(x.weights for x in solutions), *fold], dim=1) for fold in folds]
    both = solution.design.by_fold(context, weights).T.reshape(2, len(decays), -1)
    tail = both[1].nanmedian(dim=0).values
    for _ in range(tuning.tail_rounds):
        tail = tail.nan_to_num(0, 0, 0)
        returns = tail + context.lambda_errors(tail, tuning.target_trace)
        losses = (both - returns)[..., source].square().nan_to_num(_FAILED, _FAILED).sum(dim=2)
        # The fit to all folds can be near singular although no held-out one is.
        tail = both[1, leader := int(losses.amax(dim=0).argmin())]
    return solutions[leader]
