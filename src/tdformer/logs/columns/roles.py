"""Decide which column is what."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tdformer._messages import listed, option, quoted
from tdformer.logs.columns.libraries import LIBRARIES, PACKED, Library, library_of
from tdformer.logs.columns.table import Columns, Key, Spelling, canonical
from tdformer.logs.notes import Note
from tdformer.logs.options import ReadOptions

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
                "trajectory", "trajectory_id", "traj", "traj_id", "run", "run_id",
                "collector_traj_ids"),
    "step": ("step", "steps", "timestep", "time_step", "step_index", "step_id", "t",
             "frame_index", "step_count"),
    "terminated": ("terminated", "terminals", "terminal", "terminations", "termination",
                   "is_terminal", "is_terminated", "next_terminated", "not_terminal"),
    "truncated": ("truncated", "timeouts", "timeout", "truncations", "truncation", "is_truncated",
                  "next_truncated"),
    "done": ("done", "dones", "is_done", "next_done", "not_done"),
    "boundary": ("episode_terminals",),
    "start": ("episode_starts", "episode_start"),
    "final": ("is_last",),
    "propensity": _PROPENSITIES,
}  # fmt: skip
_LISTS = ("state", "next_state", "action", "episode", "keep")
_OF_EPISODES = ("episode", "step", "next_state", "terminated", "truncated", "duration")
_STATE = re.compile(r"(observations?|obs|states?)(_.+|\[?\d+\]?)?")
_ACTION = re.compile(r"(actions?|acts?)(_?\[?\d+\]?)?")
_NESTED_ACTION = re.compile(r"actions?[./].+")
AUTO = "auto"  # as `by=`, unless a column has that name
_DATES, _TIMES = ("date", "datetime"), ("timestamp", "time")
_NEXT = re.compile(r"next_.+|.+_next(_\d+)?")
_NEVER_GUESSED = re.compile(
    r"|unnamed:_\d+|_?index(_level_\d+_)?|time|timestamp|tstamp|date|datetime|is_first|task_index|tdformer_log"
    r"|(actions?|rewards?|returns?|infos?|(log_)?propensity)(_.+)?"
)
_PEOPLE = "patient|subject|participant|person|user|customer|client|student|player|account|member"
_ID = re.compile(rf"(.+_)?(id|uuid|guid|mrn)|({_PEOPLE}|session|visit|stay)(_?(id|no|nr|number))?")
_MANY_EPISODES = 100  # then a whole number that is each one's own is no measurement


@dataclass(frozen=True)
class Roles:
    """Column names, and how the rows make episodes.

    Attributes:
        clock: dates or times that stand in for the step, as far as they can.
        done: an end of either kind.
        boundary, start: mark every episode's last row, or its first.
        final: marks a row that only holds the last state.
        kept: from the user's spelling to the log's.
        named: the roles that the user assigned.
        leak: how resets show in the log, as one of `leaks.KINDS`.
    """

    state: list[str]
    next_state: list[str]
    action: list[str]
    reward: str
    kept: dict[str, str]
    named: frozenset[str]
    episode: str | None = None
    step: str | None = None
    clock: str | None = None
    terminated: str | None = None
    truncated: str | None = None
    done: str | None = None
    boundary: str | None = None
    start: str | None = None
    final: str | None = None
    group: str | None = None
    propensity: str | None = None
    duration: str | None = None
    one_step: bool = False
    ids_are_global: bool = False
    leak: str | None = None

    @property
    def end_flags(self) -> list[str]:
        return [name for name in (self.terminated, self.truncated, self.done) if name]

    def showing(self, columns: Columns, name: str | None) -> "Roles":
        """With that column kept unless it is in the state. The state stays as it was guessed."""
        entry_of_state = re.sub(r"(\[\d+\])?( \(\d+ back\))?$", "", name or "") in self.state
        is_no_column = name == AUTO and name not in columns.names
        if name is None or is_no_column or name in self.state or entry_of_state:
            return self
        found = columns.find(name, f"Give {option('by')} one of these")
        return replace(self, kept=self.kept | {name: found})

    def by_column(self) -> dict[str, str]:
        """The role of each column that has one."""
        words = {"done": "end of either kind", "boundary": "episode's end", "final": "final row"}
        words |= {"start": "episode's start", "clock": "step"}
        found = dict.fromkeys(self.kept.values(), "kept")
        for role, names in vars(self).items():
            if isinstance(names, str | list) and role != "leak":
                parts = getattr(names, "parts", [names]) if isinstance(names, str) else names
                found |= dict.fromkeys(parts, words.get(role, role.replace("_", " ")))
        return found


def spelling_of(options: ReadOptions) -> Spelling:
    """With the columns that may turn out to be ids, which a reader of text must know first."""
    theirs = [name for each in LIBRARIES.values() for name in each.usual.get("episode", ())]
    episodes = options.names["episode"] or [*_USUAL_NAMES["episode"], *theirs]
    ids = frozenset(map(canonical, [*episodes, *(options.names["group"] or ())]))
    duration = next(map(canonical, options.names["duration"] or ()), None)
    return Spelling(options.decimal, options.date_order, ids, duration)


def assign_roles(columns: Columns, options: ReadOptions) -> Roles:
    """Take the columns that the user named, and find the rest by their usual names."""
    chosen, library = _chosen(columns, options), library_of(map(canonical, columns.names))
    # A kept column may have a role as well, but is not guessed to be the state.
    kept = dict(zip(options.names["keep"] or [], chosen.pop("keep", []), strict=True))
    single = _single_roles(columns, chosen, library, options)
    if (reward := single.pop("reward")) is None:
        columns.refuse(
            "no column is called 'reward'",
            f"Name it with {option('reward')}, or remove any lines above a file's header. The "
            f"columns are {listed(columns.names) or 'none'}",
        )
    if canonical(reward) == "next_success" and "reward" not in chosen:
        columns.notes.append(Note("success_as_reward", (quoted(reward),)))
    taken = {reward, *single.values(), *(name for names in chosen.values() for name in names)}
    single.pop("overruled", None)
    free = [name for name in columns.names if name not in taken]
    if single["episode"] and "episode" not in chosen:
        more = [
            x for x in free if canonical(x) in library.also_key and not columns.missing(x).any()
        ]
        chosen["key"] = [single["episode"], *more]
    if len(key := chosen.pop("key", chosen.get("episode", []))) > 1:
        single["episode"] = Key.of(key)
    if not single["step"]:
        # Without ids, only a date is sure not to restart with each episode.
        clocks = library.usual.get("clock", _DATES + _TIMES if single["episode"] else _DATES)
        single["clock"] = next((x for name in clocks for x in free if canonical(x) == name), None)

    actions = [n for n in free if _ACTION.fullmatch(canonical(n)) or _NESTED_ACTION.fullmatch(n)]
    action = chosen.get("action") or actions
    taken = {*action, *kept.values(), *key, single.get("clock")}
    free = [name for name in free if name not in taken]
    own, following = map(columns.fields_of, library.states) if library.states else ([], [])
    state = chosen.get("state") or _state_columns(columns, free, own, single["episode"])
    next_state = _alike(state, chosen.get("next_state") or following * (state == own))
    next_state = next_state or _next_state_columns(columns, free, state)
    if library.states and columns.is_text(state[0]):
        _refuse_pickles(columns, state[0])
    rlds = {"is_first", "is_terminal", "discount"} & set(map(canonical, columns.names))
    if single["final"] and (next_state or not rlds):
        single["done"], single["final"] = single["done"] or single["final"], None

    if options.one_step:  # what was found of episodes only stays out of the state
        single, next_state = {role: single[role] for role in ("group", "propensity")}, []
    roles = Roles(state, next_state, action, reward, kept, frozenset(chosen), **single)  # type: ignore[arg-type]
    is_global = library.ids_are_global and "episode" not in chosen
    return replace(roles, one_step=options.one_step, ids_are_global=is_global)


def _chosen(columns: Columns, options: ReadOptions) -> dict[str, list[str]]:
    chosen = {}
    for role, names in options.names.items():
        if names is None:
            continue
        if not names or (len(names) > 1 and role not in _LISTS):
            columns.refuse(f"{option(role)} names {len(names)} columns", "Name one")
        if options.one_step and role in _OF_EPISODES:
            columns.refuse(
                f"{option('one_step')} leaves no use for {option(role)}",
                f"Leave one out. Rows that belong together, as a user's do, take {option('group')}",
            )
        # The command line parts a list at commas, which one name may have too.
        names = [whole] if (whole := ",".join(names)) in columns.names and role != "keep" else names
        nests, remedy = role in _LISTS[:3], f"Give {option(role)} one of these"
        chosen[role] = [
            found
            for name in names
            for found in (nests and columns.fields_of(name)) or [columns.find(name, remedy)]
        ]
    return chosen


def _single_roles(
    columns: Columns, chosen: dict[str, list[str]], library: Library, options: ReadOptions
) -> dict[str, str | None]:
    taken = {name for names in chosen.values() for name in names}
    free = [name for name in columns.names if name not in taken]
    # The step and the reward may also be part of the state, and the episode may be the group.
    in_state = chosen.get("state", [])
    shared = {"episode": chosen.get("group", []), "step": in_state, "reward": in_state}
    single = {role: chosen.get(role, [None])[0] for role in (*_USUAL_NAMES, "group", "duration")}
    for role, usual in _USUAL_NAMES.items():
        # Beside others in the state, a bare `r` or `t` is more likely a radius or a temperature.
        also = [name for name in shared.get(role, []) if len(name) > 1]
        found = single[role] or _usual_column(columns, free + also, library.usual.get(role, usual))
        single[role] = found
    # Where ids mark the episodes and the user says how they end, the other kind of flag is none.
    other = {"terminated": "truncated", "truncated": "terminated"}.get(options.ends or "", "")
    if single["episode"] and other not in chosen and (name := single.get(other)):
        single[other], single["overruled"] = None, name
        columns.notes.append(Note("overruled_flag", (quoted(name),)))
    single["start"] = None if single["episode"] else single["start"]
    return single


def _usual_column(columns: Columns, free: list[str], usual: Sequence[str]) -> str | None:
    candidates = [name for name in free if canonical(name) in usual]
    for wanted in usual:
        found = [name for name in candidates if canonical(name) == wanted]
        if len(set(found)) > 1:
            columns.refuse(f"the columns {listed(found)} seem to be the same", "Rename all but one")
        if found:
            return found[0]
    return None


def _state_columns(
    columns: Columns, free: list[str], known: list[str], episode: str | None
) -> list[str]:
    """`known` are those that the log's library keeps the state in."""
    if known:
        return known
    free = [name for name in free if not _NEXT.fullmatch(canonical(name))]
    usable = [name for name in free if not _NEVER_GUESSED.fullmatch(canonical(name))]
    usable = [name for name in usable if canonical(name) not in _PROPENSITIES]
    explained: list[str] = []
    if not (state := [name for name in usable if _STATE.fullmatch(canonical(name))]):
        state, explained = _guessed(columns, usable, episode), usable
    used = {*state, *explained, "", "tdformer_log"}
    if unused := [name for name in free if name not in used]:
        columns.notes.append(Note("not_in_state", (listed(unused),)))
    return state


def _guessed(columns: Columns, usable: list[str], episode: str | None) -> list[str]:
    ids = {name for name in usable if _is_id(columns, name, episode)}
    measured = [name for name in usable if name not in ids] or usable
    # Text beside numbers is more often a note or an outcome than part of the state.
    state = [name for name in measured if not columns.is_text(name)] or measured
    if not state:
        columns.refuse(
            "no column is left for the state",
            f"Add one called 'state' or 'observations', or name it with {option('state')}",
        )
    columns.notes.append(Note("guessed_state", (listed(state),)))
    if len(state) < len(measured):
        left_out = [name for name in measured if columns.is_text(name)]
        columns.notes.append(Note("text_left_out", (listed(left_out),)))
    if len(measured) < len(usable):
        columns.notes.append(Note("ids_left_out", (listed(x for x in usable if x in ids),)))
    return state


def _is_id(columns: Columns, name: str, episode: str | None) -> bool:
    if _ID.fullmatch(canonical(re.sub(r"(?<=[a-z])(Id|ID)$", "_id", name))):
        return True
    if not episode or (cells := columns.array(name)).dtype.kind not in "iu" or cells.ndim > 1:
        return False
    ids = np.unique(columns.single(episode, columns.array(episode)), return_inverse=True)[1]
    pairs = np.unique(np.c_[ids, cells.astype(np.int64)], axis=0)
    return bool(len(pairs) == ids.max(initial=0) + 1 == len(np.unique(cells)) >= _MANY_EPISODES)


def _refuse_pickles(columns: Columns, name: str) -> None:
    if str(columns.array(name)[0]).startswith(PACKED):
        columns.refuse(
            f"{quoted(name)} is packed as a pickle, which runs code when opened",
            "Write the log with output_compress_columns=[], or unpack it yourself if you trust it",
        )


def _alike(state: list[str], following: list[str]) -> list[str]:
    """The fields of a nested next state, in the order of the state's."""
    ours, theirs = ([re.sub(r"^.*?[./]", "", x) for x in names] for names in (state, following))
    by_field = dict(zip(theirs, following, strict=True))
    same = sorted(ours) == sorted(by_field) and len(by_field) == len(following)
    return [by_field[name] for name in ours] if same else following


def _next_state_columns(columns: Columns, free: list[str], state: list[str]) -> list[str]:
    own = set(state)
    by_name = {canonical(name): name for name in free if name not in own}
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
