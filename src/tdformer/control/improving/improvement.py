"""`improve` makes candidates from half of a log, and the other half chooses and judges."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from tdformer.control.improving.candidates import CLONE, candidates
from tdformer.control.improving.halves import Halves
from tdformer.control.improving.policy import Greedy, as_mask
from tdformer.evaluation.infer.conditions import all_hold, rule
from tdformer.evaluation.infer.ranking import Difference
from tdformer.evaluation.results.comparison import LOGGED, Comparison, compared
from tdformer.evaluation.results.display import gain_lines, results_table, warning_lines
from tdformer.evaluation.results.steps import SampledSteps
from tdformer.logs.streaming.pieces import MemoryPieces
from tdformer.policies.targets import LoggingPolicy, column_names
from tdformer.settings.arguments import Settings
from tdformer.world.learned.material import LARGE_FROM

IMPROVED = "improved"
_RULE_LINES = 6
_BOLDER = 2


@dataclass(frozen=True, eq=False, repr=False)
class Improvement:
    """An improvement is the outcome of `improve` or `tune`.

    All but the policy comes from episodes that had no part in making it.

    Attributes:
        policy: a `Policy` from `improve`, and from `tune` the family's own.
        comparison: of "improved" with "logged", with the warnings of each.
        parameters: the setting that `tune` found. `improve` has none.
    """

    policy: Any
    comparison: Comparison
    parameters: dict[str, float] = field(default_factory=dict)
    _method: str = ""

    @property
    def gain(self) -> float | None:
        """The gain is the reward that is added, or the cost that is saved, over the logged policy.

        It is None if the log cannot value the new policy.
        """
        gain = gain_of(self.comparison, IMPROVED)
        return None if gain is None else gain.value

    @property
    def interval(self) -> tuple[float, float] | None:
        gain = gain_of(self.comparison, IMPROVED)
        return None if gain is None else gain.interval

    @property
    def better(self) -> bool:
        """The interval is above 0, no warning casts doubt on either value, and limits are kept."""
        gain = gain_of(self.comparison, IMPROVED)
        is_clear = gain is not None and gain.clear and gain.value > 0
        return is_clear and self.comparison._by_limits(IMPROVED) == "kept"

    def __str__(self) -> str:
        notes = [f"note: {note}" for note in self._notes]
        return "\n".join(self._lines() + notes + warning_lines(self.comparison))

    def __repr__(self) -> str:
        return f"Improvement(gain={self.gain!r}, interval={self.interval!r}, better={self.better})"

    def _repr_html_(self) -> str:
        return results_table(self.comparison.results, self._footnote)

    def to_dict(self) -> dict[str, Any]:
        """Return the object that the command prints with `--json`."""
        interval = self.interval and list(self.interval)
        summary = {"gain": self.gain, "interval": interval, "better": self.better}
        return summary | {"results": self.comparison.to_dict()["results"]}

    def _lines(self) -> list[str]:
        table = gain_lines(self.comparison)
        return [*self._subject.split("\n"), "", self._origin, *table, self._verdict]

    @property
    def _subject(self) -> str:
        return repr(self.policy)

    @property
    def _origin(self) -> str:
        episodes = self.comparison.results[LOGGED].episodes
        return f"Made by {self._method}, and valued on {episodes:,} episodes that did not train it"

    @property
    def _verdict(self) -> str:
        if self.better:
            return "The new policy is better."
        return "The log shows no clear gain, so do not deploy the new policy."

    @property
    def _notes(self) -> list[str]:
        return []

    @property
    def _footnote(self) -> str:
        return self._verdict


def improved(pieces: MemoryPieces, settings: Settings, allowed: Any) -> Improvement:
    columns = column_names(allowed)
    settings = _with_longer_training(settings, rows=pieces.rows // 2)
    halves = Halves.of(pieces, settings)
    to_maximise = replace(halves.proposing, log=halves.proposing.log._to_maximise())
    proposing = halves.fit(to_maximise, settings)
    judging = halves.judge()
    own: Any = False if allowed is None else True if columns else allowed
    if not (isinstance(own, bool) or callable(own)):
        own = as_mask(own, 1, proposing.log.actions)[0].numpy()
    policies = candidates(proposing, own, columns)
    targets = {method: Greedy(x, judging.log, columns) for method, x in policies.items()}
    every = compared(judging, halves.judging, {LOGGED: LoggingPolicy(), **targets})
    method = chosen(every, list(policies))
    comparison = of_one(every, method)
    assert comparison._steps
    policy = replace(policies[method], _inputs=pieces.files, _rule=_as_rule(comparison._steps))
    return Improvement(policy, comparison, _method=method)


def _with_longer_training(settings: Settings, rows: int) -> Settings:
    """A trained policy seeks out a model's errors, so the model needs more care than for a value.

    On that many `rows`, each member then gets about the steps that it would in the largest log.
    """
    if rows >= LARGE_FROM:
        return settings
    _, most = settings.tuning.training
    return replace(settings, tuning=replace(settings.tuning, training=(2 * most, 2 * most)))


def gain_of(found: Comparison, name: str) -> Difference | None:
    """Return the difference from the logging policy, with the sign that makes better positive."""
    if not any({x.policy, x.other} == {name, LOGGED} for x in found.differences):
        return None
    is_cost = found.results[LOGGED].lower_is_better
    return found.difference(LOGGED, name) if is_cost else found.difference(name)


def chosen(every: Comparison, methods: list[str]) -> str:
    """Return the safest candidate, unless a bolder one promises far more.

    That one must have at least twice the estimated gain, and still be ahead a third of the way down
    to the lower bounds. It is then the better one about three times in four.
    """
    safest = max(methods, key=partial(_merit, every))
    gains = {method: gain for method in methods if (gain := gain_of(every, method))}
    if safest not in gains:
        return safest
    least = _BOLDER * max(gains[safest].value, 0)
    likely = {method: (2 * gain.value + gain.interval[0]) / 3 for method, gain in gains.items()}
    bolder = [x for x in gains if x != CLONE and gains[x].value >= least and likely[x] > 0]
    return max([safest, *bolder], key=likely.__getitem__)


def _merit(every: Comparison, method: str) -> tuple[bool, bool, float]:
    """A clear gain comes first, and then the gain's lower bound.

    The others lean toward better actions on purpose. So a plain clone, whose bound is high because
    it is so near the log, must show a gain or be clearly better than one of them to count in full.
    """
    gain = gain_of(every, method)
    if gain is None:
        return False, False, -np.inf
    is_clear = gain.clear and gain.value > 0
    is_idle = method == CLONE and not any(x.policy == CLONE and x.clear for x in every.differences)
    return is_clear, not is_idle, gain.interval[0]


def of_one(every: Comparison, method: str) -> Comparison:
    """Keep just one candidate beside the logging policy, and call it "improved".

    The intervals of all differences hold together, so that of the chosen one still holds.
    """
    names = {LOGGED: LOGGED, method: IMPROVED}
    steps = every._steps
    assert steps
    planning = every._planning
    assert planning
    own = [x for x in every.differences if {x.policy, x.other} == set(names)]
    has_memory = method not in steps.decisions
    decisions = {} if has_memory else {IMPROVED: steps.decisions[method]}
    undiscounted = {
        outcome: replace(x, by_policy={new: x.by_policy[old] for old, new in names.items()})
        for outcome, x in every._undiscounted.items()
    }
    return Comparison(
        {names[name]: x for name, x in every.results.items() if name in names},
        [replace(x, policy=names[x.policy], other=names[x.other]) for x in own],
        _steps=replace(steps, decisions=decisions),
        _beats=frozenset((names[x.policy], names[x.other]) for x in own if x.clear),
        _planning=replace(planning, prospects={x: planning.prospects[k] for k, x in names.items()}),
        _limits=every._limits,
        _undiscounted=undiscounted,
        _doubts=every._doubts,
    )


def _as_rule(steps: SampledSteps) -> list[str]:
    """Describe the policy by a rule, grown on every other step and checked on the rest."""
    actions = steps.actions
    chosen = steps.decisions[IMPROVED]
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
