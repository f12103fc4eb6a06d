"""`load` and `scan`: a file, a table or arrays as a log."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import reduce
from typing import Any, Literal

from tdformer.logs.assembly import assemble
from tdformer.logs.columns.roles import assign_roles, spelling_of
from tdformer.logs.columns.stages import refuse_total_row, unfolded
from tdformer.logs.columns.table import Blank
from tdformer.logs.formats.sources import files_of, open_columns
from tdformer.logs.joining import action_names, appended
from tdformer.logs.options import ActionType, Ends, ReadOptions
from tdformer.logs.trajectories import Trajectories
from tdformer.support.messages import InputError, listed, option, quoted

NO_TRANSITIONS = (
    "no row has a next state or ends in a termination",
    f"Log longer episodes, or name {option('next_state')} or {option('terminated')}. If each row "
    f"is an episode of its own, give {option('one_step')}",
)


def load(
    source: Any,
    *,
    state: str | Sequence[str] | None = None,
    action: str | Sequence[str] | None = None,
    reward: str | Literal[False] | None = None,
    cost: str | None = None,
    outcomes: str | Mapping[str, str] | Sequence[str | Mapping[str, str]] | None = None,
    exogenous: str | Sequence[str] | None = None,
    episode: str | Sequence[str] | None = None,
    step: str | None = None,
    next_state: str | Sequence[str] | None = None,
    terminated: str | None = None,
    truncated: str | None = None,
    group: str | None = None,
    propensity: str | None = None,
    duration: str | None = None,
    weight: str | None = None,
    censored: str | None = None,
    propensity_of: Any = None,
    names: Sequence[str] | None = None,
    stages: Sequence[Mapping[str, Any]] | None = None,
    one_step: bool = False,
    action_type: ActionType | None = None,
    ends: Ends | None = None,
    time_limit: int | None = None,
    keep: str | Sequence[str] | None = None,
    reward_on: Literal["leaving", "arriving", "episode", "step"] = "leaving",
    observed: Literal["before", "after"] = "before",
    missing: Literal["refuse", "carry"] = "refuse",
    skip_incomplete: bool = False,
    decimal: Literal[".", ","] | None = None,
    date_order: Literal["dmy", "mdy"] | None = None,
    sheet: str | None = None,
) -> Trajectories:
    """Read a log with one row per step. Columns that are not named are found by their usual names.

    Args:
        source: a file, folder, glob or list of paths; a local Minari id; a data frame, a mapping
            of arrays or a replay buffer; or a list of logs, of episodes or of steps.
        state: the state's columns. The name of a nested object stands for its fields.
        action: the action's columns. A log needs none.
        reward: the reward earned on leaving the row's state. It is a column, or a formula in the
            state and the action such as "-abs(sp - pv)". False means that the log has none.
        cost: in place of the reward, if lower is better. Values keep the column's sign and units.
        outcomes: further columns that add up as rewards do, such as fuel or a flag for a crash.
            A mapping gives each name a column or a formula, as in {"alarm": "temp > 340"}.
        exogenous: the state columns that no action affects, such as the weather. By default they
            are found, and [] means none.
        episode: the episode's id, in one column or several.
        step: orders the rows of an episode.
        next_state: the next state's columns. By default it is the episode's next row.
        terminated: true where the episode ended by itself, so that nothing more is earned.
        truncated: true where the episode was cut off.
        group: the independent unit for intervals, such as a patient. By default the episode.
        propensity: the logging policy's chance, or density, of the logged action. It is read as a
            logarithm if its name says so, as "log_prob" does.
        duration: the time from each row to the next. The discount is then per unit of it.
        weight: how much each episode counts, such as a survey's sampling weight.
        censored: true where the row's outcome was never seen. The reward's own name means the
            rows in which that is empty.
        propensity_of: the one of two actions whose chance the propensity is, whichever was logged.
        names: those of the columns, for a table that has no header.
        stages: for a wide table, with a row for each episode. Each stage maps "state", "action",
            "reward" or "cost", and "propensity" to its own columns.
        one_step: each row is an episode of its own, as in a click log.
        action_type: by default integers, text and a few whole numbers are discrete.
        ends: how every episode ends, whatever the flags say.
        time_limit: episodes of at least this many steps were cut off, whatever the flags say.
        keep: further columns to hold in `columns`, for a policy or segments. They are never
            guessed to be part of the state.
        reward_on: "arriving" if a row holds the reward for reaching its state, one row late.
            "episode" if each row repeats its episode's one outcome, and "step" if it only seems to.
        observed: "after" if each row's state was read after that row's action.
        missing: "carry" fills an empty state cell with the episode's last known value, and adds a
            flag for each state column that says so.
        skip_incomplete: leave out the episodes that have an empty cell, with a warning.
        decimal, date_order: for numbers such as 1,234 and dates such as 01/02/2024.
        sheet: picks among a workbook's sheets, an R file's frames or a MATLAB file's variables.

    Raises:
        InputError: the log cannot be read. The message names the place and the remedy.
    """
    options = ReadOptions(**{name: x for name, x in locals().items() if name != "source"})
    return _read(source, options)


def _read(
    source: Any, options: ReadOptions, by: str | None = None, spare: Sequence[str] = ()
) -> Trajectories:
    given = options.given()
    if isinstance(source, list | tuple) and any(isinstance(x, Trajectories | Scan) for x in source):
        return reduce(appended, (_part(x, options, by) for x in source))
    with open_columns(source, spelling_of(options), options.sheet) as columns:
        if options.stages:
            columns, options = unfolded(columns, options, by)
        roles = assign_roles(columns, options).showing(columns, by)
        roles = replace(roles, spare=(*roles.spare, *(x for x in spare if x in columns.names)))
        if not len(columns.array(roles.reward)):
            columns.refuse(
                "there are no rows: the log is empty", "Give a log with one row per step"
            )
        if options.one_step and not isinstance(roles.reward, Blank):
            refuse_total_row(columns, roles.reward)
        log = assemble(columns, roles, options)
    if not log.transitions:
        columns.refuse(*NO_TRANSITIONS)
    return replace(log, _origin=replace(log._origin, files=files_of(source), options=given))


def _part(log: Any, options: ReadOptions, by: str | None) -> Trajectories:
    """Read one of a list of logs. A loaded one must have been read with the same options."""
    if not isinstance(log, Trajectories):
        return load_for(with_defaults(log, options.given()), options.keep or (), by)
    own = {"state": [x.name for x in log._schema.logged], "action": action_names(log)}
    kind = {"action_type": "discrete" if log.action_labels else "continuous"}
    for keyword, value in options.given().items():
        if keyword != "keep" and value != (own | kind | log._origin.options).get(keyword):
            raise InputError(
                f"A log in the list was read already. Give {option(keyword)} when it is loaded."
            )
    return log


@dataclass(frozen=True, eq=False)
class Scan:
    """A scan is a log that has not been read yet. `tdformer.scan` makes one."""

    _source: Any
    _options: dict[str, Any] = field(default_factory=dict)

    def load(self) -> Trajectories:
        """Read it whole."""
        return load(self._source, **self._options)


def scan(source: Any, **options: Any) -> Scan:
    """Name a log without reading it, so that `evaluate` can stream it. The options are `load`'s."""
    known = [each.name for each in fields(ReadOptions)]
    for keyword in options:
        if keyword not in known:
            raise InputError(f"There is no option {quoted(keyword)}. Give one of {listed(known)}.")
    checked = ReadOptions(**options)
    return Scan(source, {keyword: getattr(checked, keyword) for keyword in options})


def as_scan(log: Any) -> Scan:
    return log if isinstance(log, Scan) else Scan(log)


def with_defaults(log: Any, options: dict[str, Any]) -> Any:
    """A log that is still to be read takes these options, unless it has its own."""
    if isinstance(log, Trajectories):
        return log
    named = as_scan(log)
    return Scan(named._source, options | named._options)


def with_outcomes(log: Any, names: Sequence[str]) -> Any:
    """A log that is still to be read takes these outcomes beside its own."""
    if isinstance(log, Trajectories) or not names:
        return log
    named = as_scan(log)
    own = named._options.get("outcomes") or []
    further = [name for name in dict.fromkeys(names) if name not in own]
    outcomes = own | {x: x for x in further} if isinstance(own, dict) else [*own, *further]
    return Scan(named._source, named._options | {"outcomes": outcomes})


def options_for(log: Any, keep: Sequence[str]) -> ReadOptions:
    given = as_scan(log)._options
    kept = list(dict.fromkeys([*(given.get("keep") or ()), *keep]))
    return replace(ReadOptions(**given), keep=kept)


def load_for(
    log: Any, keep: Sequence[str], by: str | None, spare: Sequence[str] = ()
) -> Trajectories:
    """Load a log with a policy's columns, and a column to split by, which may be a state's."""
    return _read(as_scan(log)._source, options_for(log, keep), by, spare)
