"""Find the start states from which a policy gains or loses most, for other episodes to test."""

import math
from collections.abc import Sequence

import torch
from scipy.special import ndtri

from tdformer.evaluation.core.intervals import summed
from tdformer.evaluation.core.log import Log
from tdformer.evaluation.core.targets import Target
from tdformer.evaluation.estimators.estimate import Estimate
from tdformer.evaluation.estimators.td import td
from tdformer.logs.conditions import Condition, best_condition
from tdformer.logs.segments import table_of

_LEAST_SHARE = 0.15  # of the episodes, on either side
_MOST_SPLITS = 3  # each costs every policy two more values, and the others some power


def proposed(log: Log, targets: Sequence[Target]) -> list[Condition]:
    """For each policy after the logging one, that which best explains its fitted gains."""
    ends = log.starts[0].ends
    firsts, critics = ends[ends.step == 0], [x.critic for (x,) in td(log, targets)]
    read = {name for target in targets for name in target.columns}
    table = {k: x for k, x in table_of(firsts).items() if k not in read or k in log.schema.names}
    least = max(round(_LEAST_SHARE * len(firsts)), log.tuning.few_groups)
    states = torch.from_numpy(firsts.states)
    logged, *others = (x(states).clamp(*log.bounds).nan_to_num() if x else None for x in critics)
    found = [
        best_condition(table, (values - logged)[:, None].numpy(), least, bands=True)
        for values in others
        if logged is not None and values is not None
    ]
    ranked = (condition for condition, _ in sorted(found, key=lambda x: -x[1]) if condition)
    return list(dict.fromkeys(ranked))[:_MOST_SPLITS]


def gains_differ(
    inside: Sequence[Estimate], outside: Sequence[Estimate], splits: int, confidence: float
) -> bool:
    """For some policy after the logging one, by more than chance allows among all such tests."""
    each = confidence ** (1 / (splits * (len(inside) - 1)))
    stretch = float(ndtri((1 + each) / 2) / ndtri((1 + confidence) / 2))
    logged, *others = (
        summed(x.evidence.interval, y.evidence.interval, -1, confidence)
        if x.evidence and y.evidence and math.isfinite(x.reach + y.reach)
        else None
        for x, y in zip(inside, outside, strict=True)
    )
    gaps = (summed(other, logged, -1, confidence) for other in others if other and logged)
    return any(abs(gap.centre) > stretch * gap.sides[gap.centre < 0] for gap in gaps)
