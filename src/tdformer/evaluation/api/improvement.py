"""`improve`: policy iteration on half of a log, and its gain on the other half."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from tdformer._devices import usable_device
from tdformer._display import improvement_lines, results_table, verdict_on, warning_lines
from tdformer._messages import InputError, option
from tdformer.evaluation.api.comparison import LOGGED, Comparison, compared
from tdformer.evaluation.api.conduct import Conduct
from tdformer.evaluation.api.policy import Greedy, Policy, as_mask
from tdformer.evaluation.core.log import Log
from tdformer.evaluation.core.settings import Settings
from tdformer.evaluation.core.targets import LoggingPolicy, as_target, column_names
from tdformer.evaluation.estimators.choice import as_asked
from tdformer.evaluation.estimators.td import td
from tdformer.logs.conditions import all_hold, rule
from tdformer.logs.piece import ACTIONS
from tdformer.logs.streaming.opening import read_whole

_IMPROVED, _RULE_LINES = "improved", 6


@dataclass(frozen=True, eq=False, repr=False)
class Improvement:
    """The outcome of `improve`. All but the policy comes from episodes that did not choose it.

    Attributes:
        comparison: of "improved" with "logged", with the warnings of each.
    """

    policy: Policy
    comparison: Comparison

    @property
    def gain(self) -> float | None:
        """Over the logging policy. None if the log cannot value the new one."""
        return self.comparison.difference(_IMPROVED).value if self.comparison.differences else None

    @property
    def interval(self) -> tuple[float, float] | None:
        return None if self.gain is None else self.comparison.difference(_IMPROVED).interval

    @property
    def better(self) -> bool:
        """The interval is above 0, and neither value has a warning."""
        return (self.gain or 0) > 0 and self.comparison.difference(_IMPROVED).clear

    def __str__(self) -> str:
        return "\n".join(improvement_lines(self) + warning_lines(self.comparison))

    def __repr__(self) -> str:
        return f"Improvement(gain={self.gain!r}, interval={self.interval!r}, better={self.better})"

    def _repr_html_(self) -> str:
        return results_table(self.comparison.results, verdict_on(self))

    def to_dict(self) -> dict[str, Any]:
        """The object that `tdformer improve --json` prints."""
        interval = self.interval and list(self.interval)
        summary = {"gain": self.gain, "interval": interval, "better": self.better}
        return summary | {"results": self.comparison.to_dict()["results"]}


def improve(
    log: Any,
    gamma: float,
    *,
    allowed: Any = None,
    horizon: int | None = None,
    history: int = 1,
    confidence: float = 0.95,
    seed: int = 0,
    device: Any = "cpu",
    progress: bool = False,
) -> Improvement:
    """Derive a better policy that stays within the actions that the log supports.

    Args:
        allowed: a mask over discrete actions, in the order of `log.action_labels`: flags (A,), a
            function from observations (N, d) to flags (N, A), or the names of A columns.
            Other arguments are as for `evaluate`.
    """
    settings = Settings(
        gamma=gamma,
        horizon=horizon,
        history=history,
        confidence=confidence,
        seed=seed,
        device=usable_device(device, torch.float64),
        progress=progress,
    )
    columns = column_names(allowed)
    pieces, least = read_whole(log, settings.history, columns), settings.tuning.least_groups
    if (groups := int(pieces.groups.max()) + 1) < least:
        raise InputError(
            "Some episodes must choose the policy and others judge it, and there are only "
            f"{groups} independent ones. Log at least {least}, and better 20."
        )
    halves = pieces.halves(settings.rng())
    logs = [Log(half, settings, with_actions=True) for half in halves if half.log.transitions]
    if len(logs) < 2 or any(half.never_ends for half in logs):
        raise InputError(
            f"Too few episodes terminate or have transitions. Give {option('gamma')} below 1, or "
            "log more."
        )

    choosing, judging = logs
    own: Any = False if allowed is None else True if columns else allowed
    if not (isinstance(own, bool) or callable(own)):
        own = as_mask(own, 1, choosing.actions)[0].numpy()
    policy = replace(_policy_iteration(choosing, own, columns), _inputs=pieces.files)
    targets = {LOGGED: LoggingPolicy(), _IMPROVED: Greedy(policy, judging, columns)}
    comparison = compared(judging, targets)
    assert comparison._conduct
    return Improvement(replace(policy, _rule=_as_rule(comparison._conduct)), comparison)


def _as_rule(conduct: Conduct) -> list[str]:
    """It is grown on every other step, and checked against the policy on the rest."""
    actions, chosen = conduct.actions, conduct.decisions[_IMPROVED]
    taken = chosen.mean.argmax(dim=1) if chosen.draws is None else chosen.draws[chosen.index, 0]
    targets, table = (
        actions.standardised(taken).numpy(),
        conduct.schema.table(conduct.states.numpy()),
    )
    grows = np.arange(len(taken)) % 2 == 0
    lines, said = [], np.zeros_like(targets)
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


def _policy_iteration(log: Log, allowed: Any, columns: list[str]) -> Policy:
    """Fitted values can lead iteration astray, so the policy with the best lower bound is kept."""
    before, best, floor = None, None, -math.inf
    ((estimate,),) = td(log, [as_target(ACTIONS, log)])
    assert estimate.critic
    is_table = estimate.critic.kernel is None
    for _ in range(log.tuning.table_rounds if is_table else log.tuning.kernel_rounds):
        assert estimate.critic
        assert estimate.greedy_support
        policy = Policy(log.schema, estimate.critic, estimate.greedy_support(), allowed, log.tuning)
        target = Greedy(policy, log, columns)
        chosen = target.remembered(log.pool).mean
        if before is not None and torch.equal(chosen, before):
            break
        ((estimate,),), before = as_asked(log, [target]), chosen
        interval = estimate.verdict.interval
        if best is None or (interval and interval[0] >= floor):
            best, floor = policy, interval[0] if interval else floor
    assert best is not None
    return best
