"""`improve`: policy iteration on half of a log, and its gain on the other half."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdformer._messages import InputError, option
from tdformer.evaluation.answer import Starts
from tdformer.evaluation.display import results_table
from tdformer.evaluation.greedy import Policy, as_mask, ranks
from tdformer.evaluation.inputs import as_log, never_ends
from tdformer.evaluation.offpolicy.actions import Choice, actions_of
from tdformer.evaluation.offpolicy.asking import column_names, column_values
from tdformer.evaluation.offpolicy.evaluator import OffPolicy, Solved
from tdformer.evaluation.offpolicy.table import TableModel, TableSolution
from tdformer.evaluation.onpolicy import OnPolicy
from tdformer.evaluation.ranking import LOGGED, Comparison, ranked
from tdformer.evaluation.settings import Settings
from tdformer.logs.trajectories import Trajectories

_IMPROVED = "improved"
_LEAST_GROUPS = 4
_TABLE_ROUNDS, _KERNEL_ROUNDS = 20, 4
_LEAST_VISITS = 2
_CAUTION = 2.0  # standard errors taken off a table's action values


@dataclass(frozen=True, eq=False)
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

    def _repr_html_(self) -> str:
        verdict = "The new policy is better." if self.better else "The log shows no clear gain."
        return results_table(self.comparison.results, verdict)

    def to_dict(self) -> dict[str, Any]:
        """The object that `tdformer improve --json` prints."""
        interval = self.interval and list(self.interval)
        summary = {"gain": self.gain, "interval": interval, "better": self.better}
        return summary | {"results": self.comparison.to_dict()["results"]}


def improve(
    log: Any, gamma: float, *, allowed: Any = None, confidence: float = 0.95, seed: int = 0
) -> Improvement:
    """Derive a better policy that stays within the actions that the log supports.

    Args:
        allowed: a mask over discrete actions, in the order of `log.action_labels`: flags (A,), a
            function from observations (N, d) to flags (N, A), or the names of A columns.
            Other arguments are as for `evaluate`.
    """
    settings, names = Settings(gamma=gamma, confidence=confidence, seed=seed), column_names(allowed)
    log, rng = as_log(log, settings, names or ()), np.random.default_rng(settings.seed)
    actions, groups = actions_of(log, rng), int(log._groups.max()) + 1
    if groups < _LEAST_GROUPS:
        raise InputError(
            "Some episodes must choose the policy and others judge it, and there are only "
            f"{groups} independent ones. Log at least {_LEAST_GROUPS}, and better 20."
        )
    choosing = rng.permutation(groups)[log._groups] % 2 == 0
    halves = log._rows(choosing), log._rows(~choosing)
    if any(never_ends(half, settings) or not half.transitions for half in halves):
        raise InputError(
            f"Too few episodes terminate or have transitions. Give {option('gamma')} below 1, or "
            "log more."
        )

    own: Any = False if allowed is None else True if names else allowed
    if not (isinstance(own, bool) or callable(own)):
        own = as_mask(own, 1, actions)[0].numpy()
    masks = [column_values(half, names) if names else None for half in halves]
    with warnings.catch_warnings():
        # States that one half lacks count as not covered, which the result then says.
        warnings.filterwarnings("ignore", ".*do not occur in the log")
        policy = _iterate(halves[0], settings, own, masks[0])
        judging = OffPolicy(halves[1], settings)
        observations = log._schema.as_logged(halves[1].observations)
        solved = (
            judging.solve_rows(policy(observations, masks[1])) if names else judging.solve(policy)
        )
    answers = {
        LOGGED: OnPolicy(halves[1], settings).answer(Starts()),
        _IMPROVED: judging.answer(solved, Starts()),
    }
    return Improvement(policy, ranked(answers, halves[1], settings, Starts()))


def _iterate(log: Trajectories, settings: Settings, allowed: Any, by_row: Any) -> Policy:
    """Fitted values can lead iteration astray, so the policy with the best lower bound is kept."""
    prepared = OffPolicy(log, settings)
    model, actions = prepared.model, prepared.actions
    tabular = isinstance(model, TableModel)
    nearest = None if isinstance(model, TableModel) else model.neighbours.of(model.keys)
    assert log.actions is not None
    solved, chosen, best, floor = prepared.solve_rows(log.actions), None, None, -math.inf
    for _ in range(_TABLE_ROUNDS if tabular else _KERNEL_ROUNDS):
        policy = Policy(log._schema, solved.solution.critic, _support(prepared, solved), allowed)
        if by_row is None:
            mask = policy._mask(model.points, None)
        else:
            mask = prepared.at_points(as_mask(by_row, len(log), actions).double()) > 0.5
        chosen, before = policy._choose(model.points, mask, nearest), chosen
        if before is not None and torch.equal(chosen, before):
            break
        choice = Choice(actions.embed(chosen), None if chosen.ndim == 1 else chosen[:, None])
        solved = prepared.solve_choice(choice)
        interval = prepared.answer(solved, Starts()).verdict.interval
        if best is None or (interval and interval[0] >= floor):
            best, floor = policy, interval[0] if interval else floor
    assert best is not None
    return best


def _support(prepared: OffPolicy, solved: Solved) -> Tensor:
    model, solution = prepared.model, solved.solution
    if not isinstance(model, TableModel):
        return model.neighbours.taken
    assert isinstance(solution, TableSolution)
    counts = torch.zeros_like(solution.critic.table)
    counts[model.state, model.action] = torch.from_numpy(model.counts).double()
    cautious = solution.critic.table - _CAUTION * solution.usual_error / counts.clamp(min=1).sqrt()
    # Where nothing was taken, the log's most common action ranks first.
    return ranks(cautious, counts + counts.sum(dim=0) / (1 + counts.sum()), counts >= _LEAST_VISITS)
