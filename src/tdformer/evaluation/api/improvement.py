"""`improve`: policy iteration on half of a log, and its gain on the other half."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from tdformer._display import improvement_lines, results_table, verdict_on, warning_lines
from tdformer._messages import InputError, option
from tdformer.evaluation.api.comparison import LOGGED, Comparison, compared
from tdformer.evaluation.api.policy import Greedy, Policy, as_mask, target_of
from tdformer.evaluation.api.result import facts_of
from tdformer.evaluation.api.steps import SampledSteps
from tdformer.evaluation.core.log import Request
from tdformer.evaluation.core.settings import Settings
from tdformer.evaluation.core.targets import LoggingPolicy, column_names
from tdformer.evaluation.critics.base import Critic
from tdformer.evaluation.estimators.scoring import valued
from tdformer.evaluation.estimators.td import solve
from tdformer.evaluation.fit.fit import Fit
from tdformer.evaluation.infer.choice import conclude
from tdformer.evaluation.infer.conditions import all_hold, rule
from tdformer.logs.streaming.piece import ACTIONS
from tdformer.logs.streaming.pieces import MemoryPieces

_IMPROVED, _RULE_LINES = "improved", 6
_LEAST_GROUPS = 4  # each half needs two for an interval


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
        """The interval is above 0, and no warning casts doubt on either value."""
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


def improved(pieces: MemoryPieces, settings: Settings, allowed: Any) -> Improvement:
    columns, least = column_names(allowed), _LEAST_GROUPS
    if (groups := int(pieces.groups.max()) + 1) < least:
        raise InputError(
            "Some episodes must choose the policy and others judge it, and there are only "
            f"{groups} independent ones. Log at least {least}, and better 20."
        )
    halves = pieces.halves(settings.rng())
    fits = [Fit.of(x, settings, Request(with_actions=True)) for x in halves if x.log.transitions]
    if len(fits) < 2 or any(fit.never_ends for fit in fits):
        raise InputError(
            f"Too few episodes terminate or have transitions. Give {option('gamma')} below 1, or "
            "log more."
        )

    choosing, judging = fits
    own: Any = False if allowed is None else True if columns else allowed
    if not (isinstance(own, bool) or callable(own)):
        own = as_mask(own, 1, choosing.log.actions)[0].numpy()
    policy = replace(_policy_iteration(choosing, own, columns), _inputs=pieces.files)
    targets = {LOGGED: LoggingPolicy(), _IMPROVED: Greedy(policy, judging.log, columns)}
    comparison = compared(judging, halves[1], targets)
    assert comparison._steps
    return Improvement(replace(policy, _rule=_as_rule(comparison._steps)), comparison)


def _as_rule(steps: SampledSteps) -> list[str]:
    """It is grown on every other step, and checked against the policy on the rest."""
    actions, chosen = steps.actions, steps.decisions[_IMPROVED]
    taken = chosen.mean.argmax(dim=1) if chosen.draws is None else chosen.draws[chosen.index]
    targets, table = (
        actions.standardised(taken).numpy(),
        steps.schema.table(steps.states.numpy()),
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


def _policy_iteration(fit: Fit, allowed: Any, columns: list[str]) -> Policy:
    """Fitted values can lead iteration astray, so the policy with the best lower bound is kept."""
    log, tuning, before, best, floor = fit.log, fit.settings.tuning, None, None, -math.inf
    (solved,) = solve(fit, fit.passes, [target_of(ACTIONS, fit)])
    critic: Critic = solved.critic
    support = solved.greedy_support()
    for _ in range(tuning.kernel_rounds if critic.kernel else tuning.table_rounds):
        policy = Policy(log.schema, critic, support, allowed, tuning)
        target = Greedy(policy, log, columns)
        chosen = target.remembered(log.pool).mean
        if before is not None and torch.equal(chosen, before):
            break
        (valuation,), before = valued(fit, [target]), chosen
        conclusion = conclude(valuation.scores, facts_of(fit))
        assert valuation.greedy_support
        critic = next(valuation.critics[x] for x in conclusion.ranking if x in valuation.critics)
        support, interval = valuation.greedy_support(), conclusion.verdict.interval
        if best is None or (interval and interval[0] >= floor):
            best, floor = policy, interval[0] if interval else floor
    assert best is not None
    return best
