"""What the reader had to assume. A note is data until it is printed, so those of pieces add up."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any

from tdformer.support.messages import Caveat, option

_ASSUMPTIONS = {
    "sentence": "{0}",
    "other_files": "Not read as part of the log: {0}.",
    "title": "What stands above the table was passed over: {0}.",
    "empty_rows": "{rows:,} empty rows were passed over.",
    "no_decisions": (
        "{rows:,} records were passed over, as they only report an outcome or were never activated."
    ),
    "images": "Left out, as images: {0}.",
    "objects": "Left out, as objects or lists of them: {0}.",
    "free_text": "Left out, as free text: {0}.",
    "one_cell": "Left out, as empty below the first row: {0}.",
    "labels_for_policies": "For other policies than the logging one, the state also has {0}.",
    "short_reward": f"{{0}} is taken for the reward. If it is not, give {option('reward')}.",
    "whole_actions": (
        "{0} has a few whole numbers, which are taken for discrete actions. If they are amounts, "
        f"set {option('action_type')} to 'continuous'."
    ),
    "censored": (
        "By {0}, {episodes:,} episodes are censored. They are taken to go on as others do from "
        "the same state. Ends that nothing marks as a cut-off are terminations."
    ),
    "lost_between_stages": (
        "{episodes:,} censored episodes have a reading after their last action. Those with the "
        "same history stand in for them, weighted by the inverse of their chance of follow-up."
    ),
    "no_last_action": (
        "The last row of {episodes:,} cut-off episode{s} has no action. It needs none, and repeats "
        "the one before."
    ),
    "no_last_reading": (
        "The last row of {episodes:,} cut-off episode{s} lacks the action and part of the state, "
        "and was left out."
    ),
    "no_final_action": (
        "The last row of {episodes:,} terminated episode{s} has no action, so it is the final "
        "state. What it pays goes to the step that led there."
    ),
    "final_amounts": (
        "What {0} has in the final state of {episodes:,} episode{s} goes to the step that led "
        "there."
    ),
    "amounts_after_cut_off": (
        "What {0} has in the last state of {episodes:,} cut-off episode{s} counts in the value of "
        "that state, and not in the logged return."
    ),
    "first_rewards": (
        "{0} on the first row of {episodes:,} episode{s} was earned before any step, and is left "
        "out."
    ),
    "weights": "Episodes are weighted by {0}, in every value but the logged return.",
    "unavailable": "Where {0} is {1}, the action is never {2}, so its chance there is taken as 0.",
    "skipped_stages": (
        "{rows:,} stages have no action, and are no steps. Their rewards go to the step before."
    ),
    "cost": "{0} is a cost, so lower is better.",
    "cost_as_reward": (
        f"{{0}} is the reward, so higher is better. If lower is, name it with {option('cost')}."
    ),
    "sparse_features": "Features are in the order of their ids, and one that a row lacks is 0.",
    "raw_actions": (
        "Actions are as stored. Tianshou keeps a policy's output before it is clipped and scaled "
        "to the environment's units."
    ),
    "wrapped_buffer": "The buffer has wrapped around, so its oldest episodes may begin midway.",
    "unscaled_actions": "Stable-Baselines3 stores actions scaled to ±1. They were scaled back.",
    "short_episodes": (
        "The final observation is missing in {episodes:,} episode{s}, first {example}."
    ),
    "newest_first": "By {0}, the newest rows come first, so their order was reversed.",
    "uneven_steps": (
        "{0} advances unevenly, and every step is discounted alike. To discount by time, add a "
        f"column with the time to the next row, and name it with {option('duration')}."
    ),
    "duration_in_seconds": (
        "{0} is read in seconds, so gamma is per second. For another unit, give a column of plain "
        "numbers."
    ),
    "overruled_flag": f"{{0}} is not read as an end flag, since {option('ends')} overrules it.",
    "text_left_out": (
        "The text columns {0} are not in that state. To add those that matter, name them and the "
        f"others with {option('state')}."
    ),
    "ids_left_out": (
        "{0} stayed out of it, as ids. One that names the episode goes in "
        f"{option('episode')}, and one that several episodes share in {option('group')}."
    ),
    "carried": (
        "{rows:,} rows have empty state cells. Each took its episode's last known value, or else "
        "the column's usual one, and is flagged in the state."
    ),
    "padding": "{rows:,} rows only repeat an episode's last, first {example}, and were left out.",
    "lingering": (
        "An end flag stays set after the end. Each episode was ended at its first, and the "
        "{rows:,} rows after those were left out, first {example}."
    ),
    "lingering_to_time_out": (
        "Runs go on after a termination until their time limit. Each episode was ended at its "
        "first termination, and the {rows:,} rows after those were left out, first {example}."
    ),
    "idle_rows": (
        "{rows:,} rows only lead from an episode's final state to the next start, first {example}, "
        "and were left out."
    ),
    "reset_as_next_state": (
        "The last next state of {episodes:,} cut-off episode{s} is already the following start, so "
        "it was not used."
    ),
    "stale_flags": "{0} is set where the state is not reset, so it was not used.",
    "scaled_actions": "Actions are as stored. Stable-Baselines3's algorithms scale them to ±1.",
    "success_as_reward": "There is no reward, so {0} pays 1 wherever it is true.",
    "clock": "The rows of an episode are ordered by {0}.",
    "no_state": (
        "No column describes the episodes before their action, so all have the same state. That "
        "is sound only if the action was chosen at random, or the log has its propensities."
    ),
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
    "one_run": (
        "No column marks an end, so the log is one run, cut off. If each row is an episode of its "
        f"own, as in a click log, give {option('one_step')}."
    ),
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
    "gaps": (
        "{0} has {episodes:,} gap{s}, first after {example}. The run was cut off at each, and a "
        "new episode starts after it."
    ),
    "hangs": (
        "The logger seems to have hung {episodes:,} time{s}, first at {example}: a row repeats "
        "exactly, while the state moves before and after. The run was cut off at each, and the "
        "{rows:,} repeats were left out."
    ),
    "unseen_label": "A formula looks for the label {0}, which no row has. Check its spelling.",
    "states_after": (
        "Each state was read after its row's action, so a step starts from the row before. An "
        "episode's first row only gives its start state."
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
        "{example}. If they are unlike the others, the answer is biased. For empty cells of the "
        "state, missing='carry' (--missing carry) keeps them, and for outcomes that were never "
        f"seen, {option('censored')}."
    ),
    "skipped_episodes/no_step": (
        "{episodes:,} episodes have ended in their first row, first {example}. They have no step "
        "and were left out, so values are those of the episodes that got under way."
    ),
    "uneven_censoring/unexplained": (
        "{episodes:,} censored episodes have no {0}, first {example}, and were taken to have "
        "dropped out before it. If they needed none, as others did, the answer is biased. Put a "
        "column that tells them apart, such as the response, in that stage's state."
    ),
    "uneven_censoring/no_peers": (
        "{episodes:,} episodes were censored before {0}, first {example}, and hardly any with "
        "their history was followed up. The values do not hold for such episodes."
    ),
    "repeated_outcome": (
        "{0} is the same on every row of an episode, and was added up over them. If it is the "
        "episode's one outcome, give reward_on='episode' (--reward-on episode); if each step earns "
        "it, give reward_on='step'."
    ),
    "assumed_step": (
        "Rows were ordered by {0}, which does not advance evenly. If it is the step, say so with "
        f"{option('step')}; if not, rename it."
    ),
    "unordered_clock/kept": (
        "{0} does not put an episode's rows in order (see {example}), so they were left as they "
        f"are. Mend it, or name a column that does with {option('step')}."
    ),
    "unordered_clock/sorted": (
        "Rows were out of order by {0}, first {example}, and were sorted by it, but it has ties "
        f"or no date. Name a column that settles the order with {option('step')}."
    ),
    "unordered_clock/reversed": (
        "{0} mostly runs backward (see {example}), so each episode's rows were reversed. If it "
        f"counts down, or is wrong, name a column that orders them with {option('step')}."
    ),
    "unrelated_rows": (
        "No column marks an episode, and a row's state tells nothing of the next. If each row is "
        f"an episode of its own, as in a click log, give {option('one_step')}; if there are ids, "
        f"name them with {option('episode')}; if it is one run, give ends='truncated' "
        "(--ends truncated)."
    ),
    "cut_in_parts": (
        "{episodes:,} episodes stop without an end flag after exactly {0} rows, as if they were "
        "parts of longer ones, cut where a file ends. Name the column that tells whole episodes "
        f"apart with {option('episode')}, and any next state with {option('next_state')}."
    ),
    "lingering_terminals": (
        "Nearly every termination is at once followed by another, and each was read as an episode "
        "of one step. If {0} only stays set, give the episodes' ids with "
        f"{option('episode')}; if those are episodes, name it with {option('terminated')}."
    ),
    "misplaced_ends/periodic": (
        "The state jumps every {0} steps as it would at a reset, first after {example}, but no end "
        "is flagged there. If those are resets, give time_limit={0} (--time-limit {0}); if not, "
        f"name a column that orders the rows with {option('step')}."
    ),
    "misplaced_ends/beside": (
        "The state jumps as it would at a reset one row {0} each end flag, and not at the flag. "
        "Move the flags onto the episodes' last rows. A flag that is on their first rows is read "
        "rightly under the name 'episode_starts'."
    ),
    "observed_after": (
        "{0} seems to answer its own row's action, and not by feedback. If each state was read "
        "after that action, give observed='after' (--observed after), or other policies' values "
        f"are wrong. If only that column was, leave it out of {option('state')}."
    ),
    "late_leak": (
        "From about {example} on, resets show in the rows in a way that the log's first rows do "
        "not, and they were read as steps. Read the log whole, with tdformer.load."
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
    "unused_final_rewards/outcome": (
        "The outcome {0} is unusual on the last rows of cut-off episodes, and its value leaves "
        "those out because they have no next state. If it ends the episode, as a crash does, flag "
        "such rows as terminated."
    ),
    "unused_final_rewards/final_rows": (
        "The {0} rows only hold a final state, so their rewards were left out. If a row has the "
        f"reward for arriving there, set {option('reward_on')} to 'arriving'."
    ),
}


@dataclass(frozen=True)
class Note:
    """A note is something that the reader assumed or doubts.

    Stored results hold notes, so a kind is never renamed or removed.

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
        """Return the code of a warning, or None for a plain assumption."""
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
