"""The checked keywords of `load` and `scan`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any, Literal

import numpy as np

from tdformer.logs.columns.spelling import DATE_ORDERS, MARKS
from tdformer.support.messages import InputError, listed, option, quoted

Names = str | Sequence[str] | None
ActionType = Literal["discrete", "continuous"]
Ends = Literal["terminated", "truncated"]

_ROLES = (
    "state", "action", "reward", "episode", "step", "next_state", "terminated", "truncated",
    "group", "propensity", "duration", "weight", "censored", "keep", "cost", "outcomes",
)  # fmt: skip
_OF_A_STAGE = ("state", "action", "reward", "cost", "propensity")
_NOT_WIDE = (
    "reward", "step", "next_state", "terminated", "truncated", "propensity", "duration",
    "one_step", "ends", "time_limit", "reward_on", "cost", "observed",
)  # fmt: skip
_CHOICES = {
    "action_type": ("discrete", "continuous"),
    "ends": ("terminated", "truncated"),
    "reward_on": ("leaving", "arriving", "episode", "step"),
    "observed": ("before", "after"),
    "missing": ("refuse", "carry"),
    "decimal": MARKS,
    "date_order": DATE_ORDERS,
}


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    state: Names = None
    action: Names = None
    reward: Names | Literal[False] = None
    cost: Names = None
    outcomes: Any = None  # names, or a mapping from each name to a column or a formula
    exogenous: Names = None
    episode: Names = None
    step: Names = None
    next_state: Names = None
    terminated: Names = None
    truncated: Names = None
    group: Names = None
    propensity: Names = None
    duration: Names = None
    weight: Names = None
    censored: Names = None
    keep: Names = None
    propensity_of: Any = None
    names: Names = None
    stages: Sequence[Mapping[str, Any]] | None = None
    one_step: bool = False
    missing: str = "refuse"
    action_type: ActionType | None = None
    ends: Ends | None = None
    time_limit: int | None = None
    reward_on: str = "leaving"
    observed: str = "before"
    skip_incomplete: bool = False
    decimal: str | None = None
    date_order: str | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        for keyword, (*some, last) in _CHOICES.items():
            if (value := getattr(self, keyword)) not in (None, *some, last):
                raise InputError(
                    f"{option(keyword)} is {quoted(value)}. Give {listed(some)} or {last!r}."
                )
        if (limit := self.time_limit) is not None:
            if isinstance(limit, bool) or not isinstance(limit, Integral) or limit < 1:
                raise InputError(
                    f"{option('time_limit')} is {limit!r}. Give a positive whole number."
                )
            vars(self)["time_limit"] = int(limit)
        for keyword in (*_ROLES, "names", "exogenous"):
            given = getattr(self, keyword)
            if given is not None and not (keyword == "reward" and given is False):
                vars(self)[keyword] = (_as_outcomes if keyword == "outcomes" else _as_list)(given)
        if self.reward is False and self.cost:  # which already takes the reward's place
            vars(self)["reward"] = None
        if self.reward and self.cost:
            raise InputError(
                f"{option('cost')} takes the place of {option('reward')}. Give one of them, and "
                f"name the other column in {option('outcomes')}."
            )
        if isinstance(self.propensity_of, np.generic):
            vars(self)["propensity_of"] = self.propensity_of.item()
        if self.stages is not None:
            vars(self)["stages"] = _checked_stages(self.stages)
            for keyword in (x for x in _NOT_WIDE if x in self.given()):
                raise InputError(
                    f"{option('stages')} leaves no use for {option(keyword)}. Omit it."
                )
        if self.reward_on == "episode" and (self.ends == "truncated" or self.time_limit):
            raise InputError(
                "An episode's one outcome leaves nothing to be earned after it. Leave out "
                f"{option('ends')} and {option('time_limit')}, and flag the episodes whose outcome "
                f"was never seen with {option('censored')}."
            )
        if self.observed == "after" and (self.one_step or self.censored or self.next_state):
            raise InputError(
                f"With {option('observed')} set to 'after', a step's state is in the row before, "
                f"which leaves no use for {option('one_step')}, {option('censored')} or "
                f"{option('next_state')}. Leave out one or the other."
            )
        if self.stages and isinstance(self.outcomes, dict):
            raise InputError(
                f"With {option('stages')}, each of the {option('outcomes')} is a column. Give a "
                "list of their names."
            )
        if self.censored and self.arriving:
            raise InputError(
                f"{option('censored')} needs each reward on the row that earned it. Move the "
                f"rewards up a row, and leave out {option('reward_on')}."
            )
        vars(self).update(keep=self.keep or None, skip_incomplete=bool(self.skip_incomplete))
        vars(self).update(one_step=bool(self.one_step), outcomes=self.outcomes or None)
        if self.one_step and (self.ends == "truncated" or self.time_limit or self.arriving):
            raise InputError(
                f"With {option('one_step')} every row ends its episode. Leave out "
                f"{option('ends')}, {option('time_limit')} and {option('reward_on')}."
            )

    @property
    def roles(self) -> dict[str, Any]:
        """Return the columns or formulas that were given for each role."""
        roles = {role: getattr(self, role) for role in _ROLES}
        if isinstance(self.outcomes, dict):
            roles["outcomes"] = list(self.outcomes.values())
        return roles | ({"reward": None} if self.reward is False else {})

    @property
    def carries(self) -> bool:
        return self.missing == "carry"

    @property
    def arriving(self) -> bool:
        """Tell whether a step's reward stands in the row of the state that it led to."""
        return self.reward_on == "arriving" or self.observed == "after"

    def given(self) -> dict[str, Any]:
        """Return the options that are not at their default, as JSON takes them."""
        return {f.name: x for f in fields(self) if (x := getattr(self, f.name)) != f.default}


def _as_list(names: Any) -> list[str]:
    several = isinstance(names, Iterable) and not isinstance(names, str)
    return [str(name) for name in names] if several else [str(names)]


def _as_outcomes(given: Any) -> list[str] | dict[str, str]:
    """Return names, or if any has a formula or another column, a mapping for them all."""
    is_list = isinstance(given, Iterable) and not isinstance(given, str | Mapping)
    pairs: list[tuple[str, str]] = []
    for each in given if is_list else [given]:
        named = each.items() if isinstance(each, Mapping) else [(each, each)]
        pairs += [(str(name), str(text)) for name, text in named]
    if all(name == text for name, text in pairs):
        return [name for name, _ in pairs]
    if len(set(pairs)) > len(dict(pairs)):
        raise InputError(f"Two of the {option('outcomes')} have the same name. Rename one.")
    return dict(pairs)


def _checked_stages(given: Any) -> list[dict[str, list[str]]]:
    is_list = isinstance(given, list | tuple) and all(isinstance(x, Mapping) for x in given)
    stages = [
        {role: _as_list(names) for role, names in stage.items() if names not in (None, [], ())}
        for stage in (given if is_list else ())
    ]
    shapes = {(len(x.get("action", ())), len(x.get("propensity", ()))) for x in stages}
    paid = {role for x in stages for role in x if role in ("reward", "cost")}
    is_sound = all(x.keys() <= {*_OF_A_STAGE} for x in stages)
    is_sound &= all(len(x.get(role, ())) < 2 for x in stages for role in paid)
    is_even = len(shapes) == 1 and all(actions and chances < 2 for actions, chances in shapes)
    if not (is_sound and is_even and len(paid) == 1):
        raise InputError(
            f"{option('stages')} is not a list of stages such as "
            '[{"state": ["age"], "action": "A1"}, {"state": ["R"], "action": "A2", "reward": "Y"}]'
            ". Give each an action, some a reward or else a cost, and all or none a propensity."
        )
    return stages
