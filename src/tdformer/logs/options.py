"""The checked keywords of `load` and `scan`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any, Literal

from tdformer._messages import InputError, option, quoted
from tdformer.logs.columns.spelling import DATE_ORDERS, MARKS

Names = str | Sequence[str] | None
ActionType = Literal["discrete", "continuous"]
Ends = Literal["terminated", "truncated"]

_ROLES = (
    "state", "action", "reward", "episode", "step", "next_state", "terminated", "truncated",
    "group", "propensity", "duration", "keep",
)  # fmt: skip
_CHOICES = {
    "action_type": ("discrete", "continuous"),
    "ends": ("terminated", "truncated"),
    "reward_on": ("leaving", "arriving"),
    "missing": ("refuse", "carry"),
    "decimal": MARKS,
    "date_order": DATE_ORDERS,
}


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    state: Names = None
    action: Names = None
    reward: Names = None
    episode: Names = None
    step: Names = None
    next_state: Names = None
    terminated: Names = None
    truncated: Names = None
    group: Names = None
    propensity: Names = None
    duration: Names = None
    keep: Names = None
    one_step: bool = False
    missing: str = "refuse"
    action_type: ActionType | None = None
    ends: Ends | None = None
    time_limit: int | None = None
    reward_on: str = "leaving"
    skip_incomplete: bool = False
    decimal: str | None = None
    date_order: str | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        for keyword, (one, other) in _CHOICES.items():
            if (value := getattr(self, keyword)) not in (None, one, other):
                raise InputError(
                    f"{option(keyword)} is {quoted(value)}. Give {one!r} or {other!r}."
                )
        if (limit := self.time_limit) is not None:
            if isinstance(limit, bool) or not isinstance(limit, Integral) or limit < 1:
                raise InputError(
                    f"{option('time_limit')} is {limit!r}. Give a positive whole number."
                )
            vars(self)["time_limit"] = int(limit)
        for role, names in self.names.items():
            if names is not None:
                several = isinstance(names, Iterable) and not isinstance(names, str)
                vars(self)[role] = [str(name) for name in names] if several else [str(names)]
        vars(self).update(keep=self.keep or None, skip_incomplete=bool(self.skip_incomplete))
        vars(self).update(one_step=bool(self.one_step))
        if self.one_step and (self.ends == "truncated" or self.time_limit or self.arriving):
            raise InputError(
                f"With {option('one_step')} every row ends its episode. Leave out "
                f"{option('ends')}, {option('time_limit')} and {option('reward_on')}."
            )

    @property
    def names(self) -> dict[str, Any]:
        return {role: getattr(self, role) for role in _ROLES}

    @property
    def carries(self) -> bool:
        return self.missing == "carry"

    @property
    def arriving(self) -> bool:
        return self.reward_on == "arriving"

    def given(self) -> dict[str, Any]:
        """Those that are not at their default, as JSON takes them."""
        return {f.name: x for f in fields(self) if (x := getattr(self, f.name)) != f.default}
