"""What a deterministic policy earned where the log itself follows it.

Episodes that follow it to the end are no fair sample: short ones do so more often by chance. So
every episode counts up to its first other action, and V completes it. Whatever made the log depart,
those returns less V of their starts then have a mean of 0 if V is right.
"""

import torch
from torch import Tensor

from tdformer.evaluation.core.actions import Decisions
from tdformer.evaluation.core.intervals import t_half_width
from tdformer.evaluation.core.log import Log
from tdformer.evaluation.core.lstd import Solution
from tdformer.td.scan import discounted_returns


def own_episodes(
    log: Log, solution: Solution, policy: Decisions, segment: int
) -> tuple[float, float] | None:
    """An interval on the policy's value. None unless whole episodes give most of the evidence."""
    sample, tuning, horizon = log.sample, log.tuning, log.settings.stages
    assert log.actions
    if log.starts[segment].given is not None:
        return None
    first = sample.starts.token[torch.from_numpy(sample.start_sets[segment])]
    follows = log.actions.repeats(policy, sample.actions) & sample.is_source
    departures = torch.cat([(~follows).nonzero()[:, 0], torch.tensor([len(sample)])])
    stop = departures[torch.searchsorted(departures, first)].minimum(sample.stops(first) + 1)
    steps = (stop - first).clamp(max=horizon or len(sample))
    ended = (steps > 0) & (sample.discounts[first + steps - 1] == 0) | (steps == (horizon or -1))
    discount = sample.discount(first, first + steps)
    left = discount * ~ended
    seen = 1 - left
    whole = seen > tuning.whole_episode
    if whole.sum() < tuning.few_groups or seen[whole].sum() < seen.sum() / 2:
        return None

    def values(tokens: Tensor, steps_before: Tensor) -> Tensor:
        every = solution.design.read(sample.states[tokens], solution.weights, policy[tokens])
        stage = (every.shape[1] - 1 - steps_before).clamp(min=0)
        return every.gather(1, stage[:, None])[:, 0].clamp(*log.bounds)

    last = (first + steps).clamp(max=len(sample) - 1)
    to_go = discounted_returns(sample.rewards, sample.discounts)
    cut = (steps == 0) | (sample.discounts[first + steps - 1] > 0)
    earned = to_go[first] - cut * discount * to_go[last]
    before = values(first, 0 * steps)
    gaps = earned + left * values(last, steps) - before
    gap = gaps.sum() / seen.sum()
    errors = (gaps - gap * seen) / seen.sum() + (before - before.mean()) / len(first)
    by_unit = torch.bincount(sample.unit[first].unique(return_inverse=True)[1], errors)
    centre, half_width = float(before.mean() + gap), t_half_width(by_unit, tuning.sure)
    return centre - half_width - log.noise, centre + half_width + log.noise
