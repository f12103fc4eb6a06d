"""`improve` makes candidates from half of a log, and the other half chooses and judges."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tdformer.control.improving.candidates import CLONE, candidates
from tdformer.control.improving.policy import Greedy, Policy, as_mask
from tdformer.evaluation.fit.fit import Fit
from tdformer.evaluation.infer.conditions import all_hold, rule
from tdformer.evaluation.infer.ranking import Difference
from tdformer.evaluation.results.comparison import LOGGED, Comparison, compared
from tdformer.evaluation.results.display import (
    improvement_lines,
    results_table,
    verdict_on,
    warning_lines,
)
from tdformer.evaluation.results.steps import SampledSteps
from tdformer.logs.streaming.pieces import MemoryPieces
from tdformer.policies.targets import LoggingPolicy, column_names
from tdformer.settings.arguments import Settings
from tdformer.support.messages import InputError, option
from tdformer.transitions.log import Request

_IMPROVED, _RULE_LINES = "improved", 6
_LEAST_GROUPS = 4  # each half needs two for an interval
_BLOCKS = 4  # of a long run, so that each half has some of its beginning and of its end


@dataclass(frozen=True, eq=False, repr=False)
class Improvement:
    """An improvement is the outcome of `improve`.

    All but the policy comes from episodes that did not train it.

    Attributes:
        comparison: of "improved" with "logged", with the warnings of each.
    """

    policy: Policy
    comparison: Comparison
    _method: str = ""

    @property
    def gain(self) -> float | None:
        """The gain is the reward that is added, or the cost that is saved, over the logged policy.

        It is None if the log cannot value the new policy.
        """
        return _gain(self.comparison, _IMPROVED).value if self.comparison.differences else None

    @property
    def interval(self) -> tuple[float, float] | None:
        return None if self.gain is None else _gain(self.comparison, _IMPROVED).interval

    @property
    def better(self) -> bool:
        """The interval is above 0, and no warning casts doubt on either value."""
        return (self.gain or 0) > 0 and self.comparison.difference(_IMPROVED).clear

    def __str__(self) -> str:
        return "\n".join(improvement_lines(self) + warning_lines(self.comparison))

    def __repr__(self) -> str:
        return f"Improvement(gain={self.gain!r}, interval={self.interval!r}, better={self.better})"

    def _repr_html_(self) -> str:
        return results_table(self.comparison.results, verdict_on(self))

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `tdformer improve --json` prints."""
        interval = self.interval and list(self.interval)
        summary = {"gain": self.gain, "interval": interval, "better": self.better}
        return summary | {"results": self.comparison.to_dict()["results"]}


def improved(pieces: MemoryPieces, settings: Settings, allowed: Any) -> Improvement:
    columns = column_names(allowed)
    request = Request(with_actions=True)
    whole = Fit.of(pieces, settings, request)
    halves = pieces.halves_in_time(_BLOCKS) if whole.log.cutting else _halves(pieces, settings)
    halves[0] = replace(halves[0], log=halves[0].log._to_maximise())
    request = replace(request, cutting=whole.log.cutting)
    fits = [Fit.of(x, settings, request) for x in halves if x.log.transitions]
    if len(fits) < 2 or any(fit.never_ends for fit in fits):
        raise InputError(
            f"Too few episodes terminate or have transitions. Give {option('gamma')} below 1, or "
            "log more."
        )

    choosing, judging = fits
    judging = judging.with_doubts(whole.parts.doubts)
    own: Any = False if allowed is None else True if columns else allowed
    if not (isinstance(own, bool) or callable(own)):
        own = as_mask(own, 1, choosing.log.actions)[0].numpy()
    policies = candidates(choosing, own, columns)
    targets = {method: Greedy(x, judging.log, columns) for method, x in policies.items()}
    every = compared(judging, halves[1], {LOGGED: LoggingPolicy(), **targets})
    method = max(policies, key=partial(_merit, every))
    comparison = _of_one(every, method)
    assert comparison._steps
    policy = replace(policies[method], _inputs=pieces.files, _rule=_as_rule(comparison._steps))
    return Improvement(policy, comparison, method)


def _halves(pieces: MemoryPieces, settings: Settings) -> list[MemoryPieces]:
    if (groups := int(pieces.groups.max()) + 1) < _LEAST_GROUPS:
        raise InputError(
            "Some episodes must choose the policy and others judge it, and there are only "
            f"{groups} independent ones. Log at least {_LEAST_GROUPS}, and better 20."
        )
    return pieces.halves(settings.rng())


def _gain(found: Comparison, name: str) -> Difference:
    """Return the difference from the logging policy, with the sign that makes better positive."""
    is_cost = found.results[LOGGED].lower_is_better
    return found.difference(LOGGED, name) if is_cost else found.difference(name)


def _merit(every: Comparison, method: str) -> tuple[bool, bool, float]:
    """A clear gain comes first, and then the gain's lower bound.

    The others lean toward better actions on purpose. So a plain clone, whose bound is high because
    it is so near the log, must show a gain or be clearly better than one of them to count in full.
    """
    if not any({x.policy, x.other} == {method, LOGGED} for x in every.differences):
        return False, False, -np.inf
    gain = _gain(every, method)
    is_clear = gain.clear and gain.value > 0
    is_idle = method == CLONE and not any(x.policy == CLONE and x.clear for x in every.differences)
    return is_clear, not is_idle, gain.interval[0]


def _of_one(every: Comparison, method: str) -> Comparison:
    """The intervals of all differences hold together, so that of the chosen one still holds."""
    names = {LOGGED: LOGGED, method: _IMPROVED}
    steps = every._steps
    assert steps
    planning = every._planning
    assert planning
    own = [x for x in every.differences if {x.policy, x.other} == set(names)]
    return Comparison(
        {names[name]: x for name, x in every.results.items() if name in names},
        [replace(x, policy=names[x.policy], other=names[x.other]) for x in own],
        _steps=replace(steps, decisions={_IMPROVED: steps.decisions[method]}),
        _beats=frozenset((names[x.policy], names[x.other]) for x in own if x.clear),
        _planning=replace(planning, prospects={x: planning.prospects[k] for k, x in names.items()}),
        _doubts=every._doubts,
    )


def _as_rule(steps: SampledSteps) -> list[str]:
    """Describe the policy by a rule, grown on every other step and checked on the rest."""
    actions = steps.actions
    chosen = steps.decisions[_IMPROVED]
    taken = chosen.mean.argmax(dim=1) if chosen.draws is None else chosen.draws[chosen.index]
    targets = actions.standardised(taken).numpy()
    table = steps.schema.table(steps.states.numpy())
    grows = np.arange(len(taken)) % 2 == 0
    lines = []
    said = np.zeros_like(targets)
    for leaf in rule({k: x[grows] for k, x in table.items()}, targets[grows], _RULE_LINES):
        rows = all_hold(leaf, table)
        said[rows] = mean = targets[rows & grows].mean(axis=0)
        if actions.labels:
            action = str(actions.labels[mean.argmax()])
        else:
            action = ", ".join(f"{x:.3g}" for x in taken[rows & grows].mean(dim=0))
        lines.append(f"{'if ' * bool(leaf)}{' and '.join(map(str, leaf)) or 'always'}: {action}")
    said, targets = (x[~grows | (len(x) < 2)] for x in (said, targets))
    if actions.labels:
        share = np.mean(said.argmax(axis=1) == targets.argmax(axis=1))
        return [*lines, f"This rule agrees with the policy in {share:.0%} of logged states."]
    left = np.square(targets - said).mean() ** 0.5
    return [*lines, f"This rule is off the policy by {left:.2f} standard deviations of the action."]
