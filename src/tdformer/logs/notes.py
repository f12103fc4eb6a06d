"""What the reader had to assume. A note is data until it is printed, so those of pieces add up."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any

from tdformer._messages import Caveat, option

_ASSUMPTIONS = {
    "sentence": "{0}",
    "other_files": "Not read as part of the log: {0}.",
    "title": "What stands above the header was passed over: {0}.",
    "empty_rows": "{rows:,} empty rows were passed over.",
    "images": "Left out, as images: {0}.",
    "wrapped_buffer": "The buffer has wrapped around, so its oldest episodes may begin midway.",
    "scaled_actions": "Actions are as stored. Stable-Baselines3's algorithms scale them to ±1.",
    "success_as_reward": "There is no reward, so {0} pays 1 wherever it is true.",
    "clock": "The rows of an episode are ordered by {0}.",
    "guessed_state": (
        "No column is called a state, so the state is taken to be {0}. "
        f"Choose others with {option('state')}."
    ),
    "not_in_state": "Left out of the state: {0}.",
    "step_restarts": "An episode starts wherever {0} restarts.",
    "ids_in_groups": "The same episode id in two groups is taken as two episodes.",
    "joined_files": "{episodes:,} episodes go on from one file into the next.",
    "separate_files": "No episode goes on past the end of {0} of the files.",
    "final_rows": "{rows:,} rows only hold the last state of an episode.",
    "jumps_end_episodes": (
        "In {rows:,} rows, first {example}, the next state is not the state of the following row. "
        "An episode is taken to end there."
    ),
    "one_run": "No column marks an end, so the log is one run, cut off.",
    "one_end_flag": (
        "{0} is the only end flag, and is read as termination. If episodes also had a time limit, "
        f"give it with {option('time_limit')}."
    ),
    "no_last_state": (
        "The last row of {episodes:,} cut-off episode{s} has no next state, and counts only toward "
        "the logged return."
    ),
    "propensities": "{0} is taken for the logging policy's propensities.",
    "unused_propensities": (
        "{0} is not used after all, since some cells are no chance or density of the logged "
        f"action. Name it with {option('propensity')} to be shown which."
    ),
    "far_cells": (
        "Column {0} is far outside its usual range in {rows:,} of the rows, such as {example}. "
        "Check for a typing error, or a code for a missing value."
    ),
    "read_whole": (
        "The log was read into memory whole. To stream it, keep each episode's rows together and "
        "in order."
    ),
}
# What stands before a slash is the warning's public code.
WARNINGS = {
    "lookalike_labels": (
        "Column {0} has both {1} and {2}, which were taken as different. If they are one, spell "
        "them alike."
    ),
    "skipped_episodes": (
        "{episodes:,} episodes ({rows:,} rows) were left out for their empty cells, first in "
        "{example}. If they are unlike the others, the answer is biased."
    ),
    "assumed_step": (
        "Rows were ordered by {0}, which does not advance evenly. If it is the step, say so with "
        f"{option('step')}; if not, rename it."
    ),
    "missing_steps": (
        "{0} skips steps in {rows:,} places, first before {example}. The rows around a gap were "
        "treated as consecutive; restore the missing rows or remove those episodes."
    ),
    "early_end_flags/ignored": (
        "Episodes end where {0} says, so the end flags on {rows:,} earlier rows were ignored, "
        "first {example}. Flag only the last row of each episode."
    ),
    "early_end_flags/within_id": (
        "{rows:,} rows have an end flag although their {0} goes on, first {example}. Each run of "
        "flagged rows was taken as one end, at its last row. Flag only the last row of each "
        "episode."
    ),
    "broken_episodes": (
        "In {rows:,} rows, first {example}, the next state is not the state of the following row. "
        "Check that the next-state columns are right and no row is missing."
    ),
    "unordered_rows": (
        "In {rows:,} rows, first {example}, the next state is not the state of the following row, "
        "so the rows seem to be out of order and the start states are unknown. Add "
        f"{option('episode')} and {option('step')} columns, or give {option('start_states')}."
    ),
    "assumed_ends/by_length": (
        "No column says how episodes end; the ends were taken as {0}. Say which with "
        f"{option('terminated')}, {option('ends')} or {option('time_limit')}."
    ),
    "assumed_ends/not_truncated": (
        "{episodes:,} episodes end without {0}, and no column marks terminations, so they were "
        f"taken as terminated. Name one with {option('terminated')}, or give {option('ends')}."
    ),
    "possible_time_limit": (
        "{episodes:,} episodes end at exactly {1} steps, which looks like a time limit, but {0} "
        "was taken to mean termination. If it is one, give time_limit={1} (--time-limit {1}); if "
        f"not, name the column with {option('terminated')}."
    ),
    "unused_final_rewards/cut_off": (
        "The rewards on the last rows of cut-off episodes are unlike the others, and state values "
        "leave them out because those rows have no next state. If they are a final score, give "
        "ends='terminated' (--ends terminated) and put the step in the state."
    ),
    "unused_final_rewards/final_rows": (
        "The {0} rows only hold a final state, so their rewards were left out. If a row has the "
        f"reward for arriving there, set {option('reward_on')} to 'arriving'."
    ),
}


@dataclass(frozen=True)
class Note:
    """Stored results hold notes, so a kind is never renamed or removed.

    Attributes:
        kind: a key of the tables above; or "sentence/CODE", for a warning that is already worded.
        subjects: what it is about, such as columns, ready to print.
        example: the place of the first case.
    """

    kind: str
    subjects: tuple[str, ...] = ()
    rows: int = 0
    episodes: int = 0
    example: str = ""

    @classmethod
    def worded(cls, caveat: Caveat) -> "Note":
        return cls(f"sentence/{caveat.code}", (caveat.message,))

    @classmethod
    def described(cls, stored: dict[str, Any]) -> "Note":
        return replace(cls(**stored), subjects=tuple(stored["subjects"]))

    def describe(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def code(self) -> str | None:
        """That of a warning. None for a plain assumption."""
        first, _, second = self.kind.partition("/")
        return first if self.kind in WARNINGS else second or None

    def __str__(self) -> str:
        template = WARNINGS.get(self.kind) or _ASSUMPTIONS[self.kind.partition("/")[0]]
        return template.format(*self.subjects, **vars(self), s="s" * (self.episodes > 1))


def joined(notes: Iterable[Note]) -> tuple[Note, ...]:
    """Notes that differ only in their counts and examples become one. A warning comes only once."""
    merged: dict[object, Note] = {}
    for note in notes:
        first = merged.get(key := note.code or (note.kind, note.subjects))
        if first is None:
            merged[key] = note
        elif (first.kind, first.subjects) == (note.kind, note.subjects):
            rows, episodes = first.rows + note.rows, first.episodes + note.episodes
            merged[key] = replace(first, rows=rows, episodes=episodes)
    return tuple(merged.values())


def as_assumptions(notes: Iterable[Note]) -> tuple[str, ...]:
    return tuple(str(note) for note in notes if note.code is None)


def as_warnings(notes: Iterable[Note]) -> tuple[Caveat, ...]:
    return tuple(Caveat(note.code, str(note)) for note in notes if note.code is not None)
