"""Decide which column is what."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from tdformer.logs.columns.guessing import Guess, guess_state, is_named_as_time
from tdformer.logs.columns.libraries import COSTS, LIBRARIES, PACKED, REWARDS, Library, library_of
from tdformer.logs.columns.propensities import unavailable
from tdformer.logs.columns.spelling import parse_number
from tdformer.logs.columns.table import Blank, Columns, Key, Spelling, canonical
from tdformer.logs.formulas.naming import columns_read, is_formula, require_in_state
from tdformer.logs.notes import Note
from tdformer.logs.options import ReadOptions
from tdformer.support.messages import InputError, listed, option, quoted

_PROPENSITIES = (
    "propensity", "propensities", "propensity_score", "propensity_scores", "pscore", "action_prob",
    "action_probability", "behavior_prob", "behaviour_prob", "logging_prob", "action_logp",
    "action_log_prob", "action_log_probs", "infos_action_log_probs", "log_prob", "log_probs",
    "logprob", "logprobs", "logp", "sample_log_prob", "log_propensity",
)  # fmt: skip
# In order of preference.
_USUAL_NAMES = {
    "reward": REWARDS,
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
_LISTS = ("state", "next_state", "action", "episode", "keep", "outcomes")
_OF_ONE_STEP = ("group", "propensity", "weight", "censored")
_OF_EPISODES = ("episode", "step", "next_state", "terminated", "truncated", "duration")
_ACTION = re.compile(r"(actions?|acts?)(_?\[?\d+\]?)?")
_NESTED_ACTION = re.compile(r"actions?[./].+")
AUTO = "auto"  # as `by=`, unless a column has that name
_DATES, _TIMES = ("date", "datetime"), ("timestamp", "time")
_WEIGHTS = ("sample_weight", "sampling_weight", "survey_weight")
_CENSORED = ("censored", "censor", "is_censored", "lost_to_follow_up")
_NO_REWARD = "\0no reward"
FOR_POLICIES = "state of other policies"  # the role of the `labels`


@dataclass(frozen=True)
class Roles:
    """Roles are column names, and how the rows make episodes.

    Attributes:
        clock: dates or times that stand in for the step, as far as they can.
        timer: a time that orders nothing, but may show gaps.
        formulas: by amount, where 0 is the reward. Their columns are `Blank`, as is no reward.
        done: an end of either kind.
        boundary, start: mark every episode's last row, or its first.
        final: marks a row that only holds the last state.
        kept, outcomes: from the user's spelling to the log's.
        is_cost: the `reward` column holds costs.
        named: the roles that the user assigned.
        spare: left out of a state that the user did not name, and kept to see if that matters.
        labels: those of them that join the state for other policies.
        unavailable: a column, and the value at which it rules out the action `propensity_of`.
        leak: how resets show in the log, as one of `leaks.KINDS`.
    """

    state: list[str]
    next_state: list[str]
    action: list[str]
    reward: str
    kept: dict[str, str]
    outcomes: dict[str, str]
    named: frozenset[str]
    episode: str | None = None
    step: str | None = None
    clock: str | None = None
    timer: str | None = None
    terminated: str | None = None
    truncated: str | None = None
    done: str | None = None
    boundary: str | None = None
    start: str | None = None
    final: str | None = None
    group: str | None = None
    propensity: str | None = None
    duration: str | None = None
    weight: str | None = None
    censored: str | None = None
    spare: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    unavailable: tuple[str, str] | None = None
    is_cost: bool = False
    one_step: bool = False
    ids_are_global: bool = False
    leak: str | None = None
    formulas: dict[int, str] = field(default_factory=dict)

    @property
    def end_flags(self) -> list[str]:
        return [name for name in (self.terminated, self.truncated, self.done) if name]

    def showing(self, columns: Columns, name: str | None) -> "Roles":
        """Return the roles with that column kept, unless it is in the state.

        The state stays as it was guessed.
        """
        entry_of_state = re.sub(r"(\[\d+\])?( \(\d+ back\))?$", "", name or "") in self.state
        is_no_column = name == AUTO and name not in columns.names
        if name is None or is_no_column or name in self.state or entry_of_state:
            return self
        found = columns.find(name, f"Give {option('by')} one of these")
        return replace(self, kept=self.kept | {name: found})

    def by_column(self) -> dict[str, str]:
        """Return the role of each column that has one."""
        words = {"done": "end of either kind", "boundary": "episode's end", "final": "final row"}
        words |= {"start": "episode's start", "clock": "step", "timer": "time"}
        words |= {"reward": "cost"} if self.is_cost else {}
        found = dict.fromkeys(self.kept.values(), "kept")
        found |= dict.fromkeys(map(str, self.outcomes.values()), "outcome")
        for role, names in vars(self).items():
            if (role == "censored" and names == self.reward) or names == _NO_REWARD:
                continue
            if role == "timer" and names in (*self.state, *found):
                continue
            if isinstance(names, str | list) and role != "leak":
                parts = getattr(names, "parts", [str(names)]) if isinstance(names, str) else names
                found |= dict.fromkeys(parts, words.get(role, role.replace("_", " ")))
        return found


def spelling_of(options: ReadOptions) -> Spelling:
    """Return the spelling, with the possible ids, which a reader of text must know first."""
    theirs = [name for each in LIBRARIES.values() for name in each.usual.get("episode", ())]
    episodes = options.roles["episode"] or [*_USUAL_NAMES["episode"], *theirs]
    ids = frozenset(map(canonical, [*episodes, *(options.roles["group"] or ())]))
    duration = next(map(canonical, options.roles["duration"] or ()), None)
    return Spelling(options.decimal, options.date_order, ids, duration, tuple(options.names or ()))


def assign_roles(columns: Columns, options: ReadOptions) -> Roles:
    """Take the columns that the user named, and find the rest by their usual names."""
    _refuse_data_as_header(columns)
    chosen, library = _chosen(columns, options), library_of(map(canonical, columns.names))
    # A kept column or an outcome may have a role as well, but is not guessed to be the state.
    kept, outcomes = (
        dict(zip(getattr(options, role) or [], chosen.pop(role, []), strict=True))
        for role in ("keep", "outcomes")
    )
    if options.reward is False:
        chosen["reward"] = [_NO_REWARD]
    is_cost = _takes_cost(columns, chosen, library)
    single = _single_roles(columns, chosen, library, options)
    if list(columns.names) == ["item"]:
        columns.refuse(
            "the only column is 'item', as when RLlib packs whole episodes with msgpack",
            "Write the log with output_write_episodes=False and output_compress_columns=[]",
        )
    if (reward := single.pop("reward")) is None:
        columns.refuse(
            "no column is called 'reward'",
            f"Name it with {option('reward')} or {option('cost')}, or remove any lines above a "
            f"file's header. If it has none, give {option('names')}. Either may be a formula, such "
            "as 'abs(sp - pv)'. If the log has no reward, give reward=False (--no-reward). The "
            "columns are "
            f"{listed(columns.names) or 'none'}",
        )
    amounts = enumerate([reward, *outcomes.values()])
    formulas = {i: text for i, text in amounts if text not in (*columns.names, _NO_REWARD)}
    is_blank = reward not in columns.names
    if is_blank and (options.reward_on in ("arriving", "episode")):
        columns.refuse(
            f"{option('reward_on')} says where a column holds the reward, and none does",
            f"Leave it out. For states read after their row's action, give {option('observed')}",
        )
    if canonical(reward) == "next_success" and "reward" not in chosen:
        columns.notes.append(Note("success_as_reward", (quoted(reward),)))
    if is_cost or canonical(reward) in COSTS:
        columns.notes.append(Note("cost" if is_cost else "cost_as_reward", (quoted(reward),)))
    if len(reward) == 1 and "reward" not in chosen:
        columns.notes.append(Note("short_reward", (quoted(reward),)))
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
    if not (single["step"] or single["clock"]):
        single["timer"] = _timer(columns, [*free, *chosen.get("state", [])])
        has_flags = any(single[role] for role in ("terminated", "truncated", "done", "start"))
        if single["timer"] and not has_flags and _is_newest_first(columns, single["timer"]):
            single["clock"] = single.pop("timer")

    actions = [n for n in free if _ACTION.fullmatch(canonical(n)) or _NESTED_ACTION.fullmatch(n)]
    action = chosen.get("action") or actions
    if any(canonical(name) in _WEIGHTS + _CENSORED for name in free):
        is_one_step = options.one_step or _is_one_step(columns, single)
        _found_by_name(columns, single, reward, free, is_one_step)
    taken = {*action, *kept.values(), *key, *map(single.get, ("clock", "weight", "censored"))}
    read = columns_read(columns, formulas, action)
    exogenous = [x for name in options.exogenous or () for x in columns.fields_of(name)]
    may_join = {*free, single["step"], *kept.values()} - {*action, single.get("clock")}
    wanted = [name for name in dict.fromkeys([*read, *exogenous]) if name in may_join]
    free = [name for name in free if name not in {*taken, *outcomes.values()}]
    own, following = map(columns.fields_of, library.states) if library.states else ([], [])
    guess = Guess(chosen.get("state") or own)
    if not guess.state:
        never = {name for name in free if canonical(name) in _PROPENSITIES}
        never |= {x for x in free if x == single.get("timer") or (is_blank and _is_paid(x))}
        guess = guess_state(
            columns,
            free,
            never=never,
            episode=single["episode"],
            wanted=wanted,
            one_step=options.one_step,
        )
    state = guess.state
    require_in_state(columns, read, state)
    reward = Blank.of(reward, like=state[0]) if is_blank else reward
    outcomes = {k: x if x in columns.names else Blank.of(x, state[0]) for k, x in outcomes.items()}
    next_state = _alike(state, chosen.get("next_state") or following * (state == own))
    next_state = next_state or _next_state_columns(columns, free, state)
    if library.states and columns.is_text(state[0]):
        _refuse_pickles(columns, state[0])
    rlds = {"is_first", "is_terminal", "discount"} & set(map(canonical, columns.names))
    if single["final"] and (next_state or not rlds):
        single["done"], single["final"] = single["done"] or single["final"], None

    if options.one_step:  # what was found of episodes only stays out of the state
        single, next_state = {role: single[role] for role in _OF_ONE_STEP}, []
    roles = Roles(state, next_state, action, reward, kept, outcomes, frozenset(chosen), **single)  # type: ignore[arg-type]
    is_global = library.ids_are_global and "episode" not in chosen
    roles = replace(roles, is_cost=is_cost, one_step=options.one_step, ids_are_global=is_global)
    roles = replace(roles, formulas=formulas)
    if options.propensity_of is not None:
        found = unavailable(columns, roles.propensity, action, reward, options.propensity_of)
        roles = replace(roles, unavailable=found)
    return _with_spare(columns, roles, guess, options) if guess.spare else roles


def _chosen(columns: Columns, options: ReadOptions) -> dict[str, list[str]]:
    chosen: dict[str, list[str]] = {}
    for role, names in options.roles.items():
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
        is_one = (whole := ",".join(names)) in columns.names and role not in ("keep", "outcomes")
        names = [whole] if is_one else names
        nests, remedy = role in _LISTS[:3], f"Give {option(role)} one of these"
        chosen[role] = []
        for name in names:
            if role in ("reward", "cost", "outcomes") and is_formula(columns, name):
                chosen[role].append(name)
            else:
                chosen[role] += (nests and columns.fields_of(name)) or [columns.find(name, remedy)]
    return chosen


def _is_paid(name: str) -> bool:
    return len(name) > 1 and canonical(name) in (*REWARDS, *COSTS)


def _timer(columns: Columns, names: list[str]) -> str | None:
    """Find a column that is called a time, or else the table's first if that holds dates."""
    with suppress(InputError):
        if called := [name for name in names if is_named_as_time(name)]:
            return called[0]
        if (first := columns.names[0]) in names and columns.holds_dates(first):
            return first
    return None


def _is_newest_first(columns: Columns, name: str) -> bool:
    with suppress(InputError):
        if columns.holds_dates(name):
            first_rows = columns.select(np.arange(min(len(columns.array(name)), 100)), {})
            steps = np.diff(first_rows.moments(name))
            return len(steps) > 1 and bool((steps < 0).all())
    return False


def _takes_cost(columns: Columns, chosen: dict[str, list[str]], library: Library) -> bool:
    """Choose a cost as the reward's column, if one is named or no column is called a reward."""
    free = [x for x in columns.names if not any(x in names for names in chosen.values())]
    rewards = library.usual.get("reward", REWARDS)
    has_reward = "reward" in chosen or any(canonical(x) in rewards for x in columns.names)
    cost = None if has_reward else _usual_column(columns, free, library.usual.get("cost", COSTS))
    if found := chosen.pop("cost", cost and [cost]):
        chosen["reward"] = found
    return bool(found)


def _single_roles(
    columns: Columns, chosen: dict[str, list[str]], library: Library, options: ReadOptions
) -> dict[str, str | None]:
    taken = {name for names in chosen.values() for name in names}
    free = [name for name in columns.names if name not in taken]
    # The step and the reward may also be part of the state, and the episode may be the group.
    in_state = chosen.get("state", [])
    shared = {"episode": chosen.get("group", []), "step": in_state}
    shared["reward"] = [*in_state, *chosen.get("censored", [])]
    single = {x: chosen.get(x, [None])[0] for x in (*_USUAL_NAMES, *_OF_ONE_STEP, "duration")}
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


def _found_by_name(
    columns: Columns, single: dict[str, str | None], reward: str, free: list[str], is_one_step: bool
) -> None:
    """Take a column for the weights or for censoring only if its cells bear its name out."""
    with suppress(InputError):
        if not single["censored"] and (name := _usual_column(columns, free, _CENSORED)):
            flags = columns.flags(name, needed=False)
            if flags.any() and reward in columns.names and columns.missing(reward)[flags].all():
                single["censored"] = name
    with suppress(InputError):
        if not single["weight"] and (name := _usual_column(columns, free, _WEIGHTS)):
            cells, ids = columns.single(name, columns.numbers(name)), single["episode"]
            pairs = set(zip(columns.array(ids).tolist(), cells, strict=True)) if ids else set()
            if (is_one_step or 0 < len(pairs) == len(dict(pairs))) and cells.min(initial=0) >= 0:
                single["weight"] = name


def _is_one_step(columns: Columns, single: dict[str, str | None]) -> bool:
    """Tell whether ids or end flags show that each row is an episode."""
    with suppress(InputError):
        if name := single["episode"]:
            return len(np.unique(columns.array(name))) == len(columns.array(name))
        flag = single["terminated"] or single["done"]
        return bool(flag and columns.flags(flag, needed=False).all())
    return False


def _with_spare(columns: Columns, roles: Roles, guess: Guess, options: ReadOptions) -> Roles:
    """Add the spare columns to the roles.

    Text joins the state of other policies, unless it may tell how a longer episode went on.
    """
    if not roles.action:
        return roles
    before = columns.names[: list(columns.names).index(roles.action[0])]
    labels = guess.labels
    if not (options.one_step or _is_one_step(columns, vars(roles))):
        labels = tuple(name for name in labels if name in before and not roles.next_state)
    labels = () if options.carries else labels
    columns.notes += [Note("labels_for_policies", (listed(labels),))] * bool(labels)
    return replace(roles, spare=guess.spare, labels=labels)


def _refuse_data_as_header(columns: Columns) -> None:
    """Refuse a header that is a row of data.

    Numbers that count the columns are a header, as pandas writes it.
    """
    names = [name for name in columns.names if name]
    numbers = [parse_number(name.replace(",", "."), ".") for name in names]
    if len(numbers) > 1 and not np.isnan(numbers).any() and set(np.diff(numbers)) != {1}:
        columns.refuse(
            "the table's first row holds numbers, so there seems to be no header",
            f"Give the {len(numbers)} columns' names with {option('names')}",
        )


def _refuse_pickles(columns: Columns, name: str) -> None:
    if str(columns.array(name)[0]).startswith(PACKED):
        columns.refuse(
            f"{quoted(name)} is packed as a pickle, which runs code when opened",
            "Write the log with output_compress_columns=[], or unpack it yourself if you trust it",
        )


def _alike(state: list[str], following: list[str]) -> list[str]:
    """Return the fields of a nested next state, in the order of the state's."""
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
