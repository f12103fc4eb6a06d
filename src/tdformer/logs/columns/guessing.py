"""Choose the state where the user has not, and keep the columns that might belong in it."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from tdformer.logs.columns.table import NO_STATE, Blank, Columns, ObjectsError, canonical
from tdformer.logs.notes import Note
from tdformer.support.messages import InputError, listed, option

_STATE = re.compile(r"(observations?|obs|states?)(_.+|\[?\d+\]?)?")
_NEXT = re.compile(r"next_.+|.+_next(_\d+)?")
_NEVER_GUESSED = re.compile(
    r"|unnamed:_\d+|_?index(_level_\d+_)?|time|timestamp|tstamp|date|datetime|is_first|task_index"
    r"|tdformer_log|(actions?|rewards?|returns?|infos?|(log_)?propensity)(_.+)?"
)
_TIME = re.compile(
    r"(elapsed_?)?(time|time_?stamp|tstamp|date|date_?time)"
    r"(_?[(\[].*[)\]]|_(ms|s|secs?|seconds|mins?|minutes|h|hrs?|hours|utc|local))?"
    r"|t_?[(\[](ms|s|sec|min|h)[)\]]"
)
_PEOPLE = "patient|subject|participant|person|user|customer|client|student|player|account|member"
_ID = re.compile(rf"(.+_)?(id|uuid|guid|mrn)|({_PEOPLE}|session|visit|stay)(_?(id|no|nr|number))?")
_MANY_EPISODES = 100  # then a whole number that is each one's own is no measurement
_FEW_LABELS, _MOST_SPARE, _JUDGED_ROWS = 20, 50, 2**13
_LONGEST_LABEL = 40


@dataclass(frozen=True)
class Guess:
    """A guess says which columns are the state.

    The `spare` columns were left out of the `state`. The `labels` are few-valued text ones.
    """

    state: list[str]
    spare: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()


def is_named_as_time(name: str) -> bool:
    return bool(_TIME.fullmatch(canonical(name)))


def guess_state(
    columns: Columns,
    free: list[str],
    *,
    never: set[str],
    episode: str | None,
    wanted: Sequence[str],
    one_step: bool,
) -> Guess:
    """Take the `free` columns that are called a state, or else the numbers among them.

    The `wanted` columns are part of it in any case, unless they are next states. Episodes of
    `one_step` need no state: a trial may record nothing but the arm and the outcome.
    """
    free, wanted = ([x for x in own if not _NEXT.fullmatch(canonical(x))] for own in (free, wanted))
    usable = [x for x in free if not _NEVER_GUESSED.fullmatch(canonical(x)) and x not in never]
    usable = [name for name in usable if not is_named_as_time(name)]
    if called := [name for name in usable if _STATE.fullmatch(canonical(name))]:
        state, explained = _measurements(columns, called), called
        # A state that is one vector is a simulator's, and complete.
        is_table = all(columns.array(name).ndim == 1 for name in state)
        state = [*state, *(name for name in wanted if name not in state)]
        others = [x for x in usable * is_table if x not in {*called, *wanted}]
        found = Guess(state, _spare(columns, others, episode))
    elif one_step and not wanted and all(_names_each_row(columns, name) for name in usable):
        columns.notes.append(Note("no_state"))
        found, explained = Guess([Blank.of(NO_STATE, like=columns.names[0])]), []
    else:
        found, explained = _guessed(columns, usable, episode, wanted), usable
    if unused := [name for name in free if name not in {*explained, *wanted, "", "tdformer_log"}]:
        columns.notes.append(Note("not_in_state", (listed(unused),)))
    return found


def _guessed(
    columns: Columns, usable: list[str], episode: str | None, wanted: Sequence[str]
) -> Guess:
    usable = _measurements(columns, usable)
    ids = {name for name in usable if name not in wanted and _is_id(columns, name, episode)}
    measured = [name for name in usable if name not in ids] or usable
    # Text beside numbers is more often a note or an outcome than part of the state.
    state = [name for name in measured if not columns.is_text(name)] or measured
    if wanted:
        state = [name for name in columns.names if name in {*state, *wanted}]
    if not state:
        columns.refuse(
            "no column is left for the state",
            f"Add one called 'state' or 'observations', or name it with {option('state')}",
        )
    columns.notes.append(Note("guessed_state", (listed(state),)))
    if texts := [name for name in measured if name not in state]:
        columns.notes.append(Note("text_left_out", (listed(texts),)))
    if len(measured) < len(usable):
        columns.notes.append(Note("ids_left_out", (listed(x for x in usable if x in ids),)))
    spare = _spare(columns, texts, episode)
    return Guess(state, spare, tuple(name for name in spare if _has_few_labels(columns, name)))


def _measurements(columns: Columns, names: list[str]) -> list[str]:
    """Leave out objects, images and free text, unless nothing else is left."""
    kinds = {name: _kind_of_no_use(columns, name) for name in names}
    if not (kept := [name for name in names if not kinds[name]]):
        kept = [name for name in names if kinds[name] != "objects"] or names
    for kind in ("objects", "images", "free_text", "one_cell"):
        if left_out := [name for name in names if kinds[name] == kind and name not in kept]:
            columns.notes.append(Note(kind, (listed(left_out),)))
    return kept


def _kind_of_no_use(columns: Columns, name: str) -> str | None:
    try:
        cells = columns.array(name)[:_JUDGED_ROWS]
    except ObjectsError:
        return "objects"
    except InputError:  # it is reported if the column is used
        return None
    if name in columns.images:
        return "images"
    if len(cells) > _FEW_LABELS and columns.missing(name)[1:].all():
        return "one_cell"
    if cells.dtype.kind != "U" or not columns.is_text(name):
        return None
    kinds = np.unique(filled := cells[cells != ""])
    is_wordy = (np.char.count(kinds, " ") > 1) | (np.char.str_len(kinds) > _LONGEST_LABEL)
    is_varied = len(kinds) > max(_FEW_LABELS, len(filled) / 10)
    return "free_text" if is_varied and is_wordy.mean() > 0.5 else None


def _spare(columns: Columns, names: list[str], episode: str | None) -> tuple[str, ...]:
    """Pick those that hold one measurement or label in each row. They must never stop a reading."""
    found = []
    for name in names[:_MOST_SPARE]:
        with suppress(InputError):
            if columns.array(name).ndim == 1 and not _is_id(columns, name, episode):
                found += [name] * (not _kind_of_no_use(columns, name))
    return tuple(found)


def _has_few_labels(columns: Columns, name: str) -> bool:
    cells = columns.array(name)
    return 1 < len(np.unique(cells)) <= min(_FEW_LABELS, len(cells) / 10)


def _names_each_row(columns: Columns, name: str) -> bool:
    if not _is_id(columns, name, episode=None):
        return False
    cells = columns.array(name)[:_JUDGED_ROWS]
    return len(np.unique(cells)) > len(cells) / 2  # some people may have come back


def _is_id(columns: Columns, name: str, episode: str | None) -> bool:
    if _ID.fullmatch(canonical(re.sub(r"(?<=[a-z])(Id|ID)$", "_id", name))):
        return True
    if not episode or (cells := columns.array(name)).dtype.kind not in "iu" or cells.ndim > 1:
        return False
    ids = np.unique(columns.single(episode, columns.array(episode)), return_inverse=True)[1]
    pairs = np.unique(np.c_[ids, cells.astype(np.int64)], axis=0)
    return bool(len(pairs) == ids.max(initial=0) + 1 == len(np.unique(cells)) >= _MANY_EPISODES)
