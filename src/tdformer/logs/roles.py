"""Decide which column is what."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tdformer._messages import listed, option, quoted
from tdformer.logs.columns import Columns, canonical
from tdformer.logs.notes import Note

Names = str | Sequence[str] | None

_PROPENSITIES = (
    "propensity", "propensities", "propensity_score", "propensity_scores", "pscore", "action_prob",
    "action_probability", "behavior_prob", "behaviour_prob", "logging_prob", "action_logp",
    "action_log_prob", "action_log_probs", "infos_action_log_probs", "log_prob", "log_probs",
    "logprob", "logprobs", "logp", "sample_log_prob", "log_propensity",
)  # fmt: skip
# In order of preference.
_USUAL_NAMES = {
    "reward": ("reward", "rewards", "rew", "rews", "r", "next_reward", "next_success"),
    "episode": ("episode", "episode_id", "episode_index", "episode_idx", "episodes", "ep",
                "trajectory", "trajectory_id", "traj", "traj_id", "run", "run_id"),
    "step": ("step", "steps", "timestep", "time_step", "step_index", "step_id", "t",
             "frame_index", "step_count"),
    "terminated": ("terminated", "terminals", "terminal", "terminations", "termination",
                   "is_terminal", "is_terminated"),
    "truncated": ("truncated", "timeouts", "timeout", "truncations", "truncation", "is_truncated"),
    "done": ("done", "dones", "is_done", "next_done"),
    "boundary": ("episode_terminals",),
    "final": ("is_last",),
    "propensity": _PROPENSITIES,
}  # fmt: skip
_STATE = re.compile(r"(observations?|obs|states?)(_.+|\[?\d+\]?)?")
_ACTION = re.compile(r"(actions?|acts?)(_?\[?\d+\]?)?")
_NESTED_ACTION = re.compile(r"actions?[./].+")
_DATES, _TIMES = ("date", "datetime"), ("timestamp", "time")
_NEXT = re.compile(r"next_.+|.+_next(_\d+)?")
_NEVER_GUESSED = re.compile(
    r"|unnamed:_\d+|_?index(_level_\d+_)?|time|timestamp|tstamp|date|datetime|is_first|task_index|tdformer_log"
    r"|(actions?|rewards?|returns?|infos?)(_.+)?"
)


@dataclass(frozen=True)
class Roles:
    """Column names. `done` is an end of either kind; `boundary` marks every episode's last row, and
    `final` a row that only holds the last state."""

    state: list[str]
    next_state: list[str]
    action: list[str]
    reward: str
    episode: str | None
    step: str | None
    terminated: str | None
    truncated: str | None
    done: str | None
    boundary: str | None
    final: str | None
    group: str | None
    propensity: str | None
    kept: dict[str, str]  # from the user's spelling to the log's
    named: frozenset[str]  # the roles that the user assigned

    @property
    def end_flags(self) -> list[str]:
        return [name for name in (self.terminated, self.truncated, self.done) if name]

    def showing(self, columns: Columns, name: str | None) -> "Roles":
        """With that column kept unless it is in the state. The state stays as it was guessed."""
        entry_of_state = re.sub(r"(\[\d+\])?( \(\d+ back\))?$", "", name or "") in self.state
        if name is None or name in self.state or entry_of_state:
            return self
        found = columns.find(name, f"Give {option('by')} one of these")
        return replace(self, kept=self.kept | {name: found})

    def by_column(self) -> dict[str, str]:
        """The role of each column that has one."""
        words = {"done": "end of either kind", "boundary": "episode's end", "final": "final row"}
        found = dict.fromkeys(self.kept.values(), "kept")
        for role, names in vars(self).items():
            if role not in ("kept", "named") and names:
                label = words.get(role, role.replace("_", " "))
                found |= dict.fromkeys([names] if isinstance(names, str) else names, label)
        return found


def assign_roles(columns: Columns, given: dict[str, list[str] | None]) -> Roles:
    """Take the columns that the user named, and find the rest by their usual names."""
    chosen = {
        role: [columns.find(name, f"Give {option(role)} one of these") for name in names]
        for role, names in given.items()
        if names is not None
    }
    for role, names in chosen.items():
        if not names or (len(names) > 1 and role not in ("state", "next_state", "action", "keep")):
            columns.refuse(f"{option(role)} names {len(names)} columns", "Name one")
    # A kept column may have a role as well, but is not guessed to be the state.
    kept = dict(zip(given["keep"] or [], chosen.pop("keep", []), strict=True))
    # The step and the reward may also be part of the state, and the episode may be the group.
    in_state = chosen.get("state", [])
    shared = {"episode": chosen.get("group", []), "step": in_state, "reward": in_state}
    free = [name for name in columns.names if not any(name in taken for taken in chosen.values())]

    single = {
        role: chosen[role][0] if role in chosen else None for role in (*_USUAL_NAMES, "group")
    }
    for role, usual in _USUAL_NAMES.items():
        # Beside others in the state, a bare `r` or `t` is more likely a radius or a temperature.
        also = [name for name in shared.get(role, []) if len(name) > 1]
        single[role] = single[role] or _usual_column(columns, free + also, usual)
    if (reward := single.pop("reward")) is None:
        columns.refuse(
            "no column is called 'reward'",
            f"Name it with {option('reward')}, or remove any lines above a file's header. The "
            f"columns are {listed(columns.names) or 'none'}",
        )
    free = [name for name in free if name != reward and name not in single.values()]
    if canonical(reward) == "next_success" and "reward" not in chosen:
        columns.notes.append(Note("success_as_reward", (quoted(reward),)))
    if not single["step"] and (clock := _ordering_clock(columns, free, single["episode"])):
        columns.notes.append(Note("clock", (quoted(clock),)))
        free.remove(clock)
        single["step"], chosen["step"] = clock, [clock]  # it need not advance evenly
    actions = [n for n in free if _ACTION.fullmatch(canonical(n)) or _NESTED_ACTION.fullmatch(n)]
    action = chosen.get("action") or actions
    free = [name for name in free if name not in action and name not in kept.values()]
    state = chosen.get("state") or _state_columns(columns, free)
    next_state = chosen.get("next_state") or _next_state_columns(columns, free, state)
    rlds = {"is_first", "is_terminal"} & set(map(canonical, columns.names)) and not next_state
    if single["final"] and not rlds:
        single["done"], single["final"] = single["done"] or single["final"], None
    return Roles(state, next_state, action, reward, **single, kept=kept, named=frozenset(chosen))


def _usual_column(columns: Columns, free: list[str], usual: Sequence[str]) -> str | None:
    for wanted in usual:
        found = [name for name in free if canonical(name) == wanted]
        if len(set(found)) > 1:
            columns.refuse(f"the columns {listed(found)} seem to be the same", "Rename all but one")
        if found:
            return found[0]
    return None


def _ordering_clock(columns: Columns, free: list[str], episode: str | None) -> str | None:
    """A date or time stands in for the step, if it tells an episode's rows apart."""
    # Without ids, only a date is sure not to restart with each episode.
    clocks = _DATES + _TIMES if episode else _DATES
    clock = next((name for wanted in clocks for name in free if canonical(name) == wanted), None)
    if clock is None or columns.missing(clock).any():
        return None
    keys = [columns.single(name, columns.array(name)) for name in (clock, episode) if name]
    codes = np.column_stack([np.unique(key, return_inverse=True)[1] for key in keys])
    return clock if len(np.unique(codes, axis=0)) == len(codes) else None


def _state_columns(columns: Columns, free: list[str]) -> list[str]:
    free = [name for name in free if not _NEXT.fullmatch(canonical(name))]
    usable = [name for name in free if not _NEVER_GUESSED.fullmatch(canonical(name))]
    usable = [name for name in usable if canonical(name) not in _PROPENSITIES]
    state = [name for name in usable if _STATE.fullmatch(canonical(name))]
    if not state:
        # Text beside numbers is more often a note or an outcome than part of the state.
        state = [name for name in usable if not columns.is_text(name)] or usable
        if not state:
            columns.refuse(
                "no column is left for the state",
                f"Add one called 'state' or 'observations', or name it with {option('state')}",
            )
        columns.notes.append(Note("guessed_state", (listed(state),)))
    if unused := [name for name in free if name not in state and name not in ("", "tdformer_log")]:
        columns.notes.append(Note("not_in_state", (listed(unused),)))
    return state


def _next_state_columns(columns: Columns, free: list[str], state: list[str]) -> list[str]:
    by_name = {canonical(name): name for name in free if name not in state}
    found = [
        by_name.get(f"next_{name}")
        or by_name.get(f"{name}_next")
        or by_name.get(re.sub(r"(_\d+)$", r"_next\1", name))
        for name in map(canonical, state)
    ]
    if any(found) and not all(found):
        columns.refuse(
            f"some state columns have a next value but {quoted(state[found.index(None)])} has none",
            f"Name all of them with {option('next_state')}, or remove the others",
        )
    return [name for name in found if name]
