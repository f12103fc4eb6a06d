"""Find the limited outcomes that are events, and value them again without the discount."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tdformer.evaluation.fit.fit import Fit
from tdformer.evaluation.infer.limits import Event
from tdformer.policies.targets import Target


@dataclass(frozen=True)
class Recount:
    """A recount is what it takes to value the `events` without the discount.

    Attributes:
        fit: of the same log, with a discount of 1.
        targets: the policies by name, as that fit asks them.
    """

    events: Mapping[str, Event]
    fit: Fit
    targets: Mapping[str, Target]


def events_among(names: Sequence[str], fit: Fit) -> dict[str, Event]:
    """Return those outcomes that no episode has twice, if the discount changes their sums."""
    is_one_step = fit.log.survey.terminations == fit.log.totals.rows
    if fit.settings.gamma == 1 or is_one_step or fit.log.is_long_run:
        return {}
    events = {}
    for name in names:
        amount = 1 + fit.log.outcomes.index(name)
        if fit.parts.occurrences[amount - 1].is_once_at_most():
            totals = fit.log_of(amount).totals
            paid = totals.ongoing + totals.final
            events[name] = Event(low=min(float(paid.low), 0.0), high=max(float(paid.high), 0.0))
    return events
