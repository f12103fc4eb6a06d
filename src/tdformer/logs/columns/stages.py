"""A wide table, with a row for each episode and columns for each stage, as one row per step."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tdformer.logs.columns import Flags, Floats, Integers
from tdformer.logs.columns.attrition import follow_up_weights
from tdformer.logs.columns.table import Columns, canonical
from tdformer.logs.notes import Note
from tdformer.logs.options import ReadOptions
from tdformer.support.messages import option, quoted

_NOT_YET = "(none)"
_FOLLOW_UP = "weight for follow-up"
_LEAST_ROWS = 10  # fewer may add up to the next by chance


def unfolded(wide: Columns, options: ReadOptions, by: str | None) -> tuple[Columns, ReadOptions]:
    """Return the long table, and the options that name its columns.

    A stage's state is its number, its own columns, and all columns of the stages before. A stage
    with an empty action is no decision, so its reward goes to the step before.
    """
    remedy = f"Give {option('stages')} these"
    stages: list[dict[str, list[str]]] = [
        {
            role.replace("cost", "reward"): [wide.find(x, remedy) for x in names]
            for role, names in stage.items()
        }
        for stage in options.stages or ()
    ]
    paid = "cost" if any("cost" in x for x in options.stages or ()) else "reward"
    reached = np.column_stack([~wide.missing(stage["action"][0]) for stage in stages])
    if not len(reached):
        wide.refuse("there are no rows: the log is empty", "Give a log with one row per episode")
    if not reached[:, 0].all():
        wide.refuse(
            f"{quoted(stages[0]['action'][0])} is empty in {wide.row(int(reached[:, 0].argmin()))}",
            "Give every row the action of its first stage",
        )
    episode, stage = np.nonzero(reached)
    taken = set(map(canonical, wide.names))
    own = {x: f"{x} of the step" if x in taken else x for x in ("stage", "action", paid)}
    own["reward"] = own[paid]
    if not any("reward" in x for x in stages[:-1]):  # messages then name the user's own column
        own["reward"] = stages[-1]["reward"][0]
    for name in (name for x in stages for name in x.get("reward", ())):
        refuse_total_row(wide, name)

    def by_stage(role: str, entry: int = 0) -> NDArray[Any]:
        return np.stack([wide.array(x[role][entry]) for x in stages], axis=1)[episode, stage]

    state = {own["stage"]: stage + 1}
    for k, names in enumerate(stages):
        later = [*names["action"], *names.get("reward", ())] if k + 1 < len(stages) else []
        for name, since in [
            *((x, k) for x in names.get("state", ())),
            *((x, k + 1) for x in later),
        ]:
            is_known = (stage >= since) & (reached[:, k] | ~wide.missing(name))[episode]
            state.setdefault(name, _once_known(wide, name, episode, is_known, stage >= since))
    width = len(stages[0]["action"])
    actions = {own["action"] + f"_{i}" * (width > 1): by_stage("action", i) for i in range(width)}
    steps = {**state, **actions, own["reward"]: _rewards(wide, stages, reached)[episode, stage]}
    named = {"state": [*state], "action": [*actions], paid: own["reward"], "step": own["stage"]}
    if "propensity" in stages[0]:
        steps[name := stages[0]["propensity"][0]] = by_stage("propensity")
        named["propensity"] = name
    if not options.episode:
        steps[name := "row of the table"] = episode
        named["episode"] = name
    is_last = np.append(np.diff(episode) > 0, True)
    for name in (wide.find(x, remedy) for x in options.outcomes or ()):
        if name in steps:
            wide.refuse(f"the outcome {quoted(name)} is also part of a stage", "Give it a copy")
        cells = wide.single(name, wide.amounts(name, ~wide.missing(name)))
        steps[name] = np.where(is_last, cells[episode], 0)
    if options.censored:  # the outcome that was never seen is that of the last step
        if (flag := wide.find(options.censored[0], remedy)) in stages[-1].get("reward", ()):
            named["censored"] = own["reward"]
            censored = _lack_outcome(wide, flag, reached, steps[own["reward"]], episode)
            steps[own["reward"]] = np.where(
                censored[episode] & is_last, np.nan, steps[own["reward"]]
            )
        else:
            censored = wide.flags(flag)
            steps[flag] = censored[episode] & is_last
        weight = wide.find(options.weight[0], remedy) if options.weight else _FOLLOW_UP
        sampled = (
            wide.single(weight, wide.numbers(weight)) if options.weight else np.ones(len(censored))
        )
        if sampled.min() >= 0:  # a negative weight is refused later
            factors = follow_up_weights(wide, stages, reached, censored, sampled)
            if factors is not None:
                named["weight"] = weight
                steps[weight] = (sampled * factors)[episode]

    # Other columns are repeated if they are asked for, and none is taken for what its name says.
    asked = [x for role, names in options.roles.items() if role != "state" for x in names or ()]
    wanted = set(map(canonical, [*asked, by or ""]))
    long = wide.select(episode, steps)
    long = replace(long, names=[x for x in long.names if x in steps or canonical(x) in wanted])
    long.source_rows, long.files = None, None
    skipped = int(np.sum(~reached))
    long.notes += [Note("skipped_stages", rows=skipped)] * bool(skipped)
    # A log that joins an earlier one comes with that one's state, in its order.
    named["state"] = options.state or named["state"]
    return long, replace(options, **named, ends="terminated", stages=None)  # type: ignore[arg-type]


def refuse_total_row(columns: Columns, reward: str) -> None:
    """Refuse a last row of totals.

    Where each row is an episode, nothing else would show that the last is a row of totals.
    """
    *rows, last = np.nan_to_num(columns.single(reward, columns.amounts(reward, False))).tolist()
    stands_out = np.count_nonzero(rows) >= _LEAST_ROWS and abs(last) > np.abs(rows).max()
    if stands_out and np.isclose(last, sum(rows), rtol=1e-3):
        columns.refuse(
            f"{quoted(reward)} in {columns.row(len(rows))} is the sum of all rows above",
            "Remove the row of totals",
        )


def _lack_outcome(
    wide: Columns, outcome: str, reached: Flags, rewards: Floats, episode: Integers
) -> Flags:
    """Flag the episodes that an empty last reward shows to be censored, from each step's `rewards`.

    An episode that stops early, with a reward, needs no last one unless others that do so have it.
    """
    empty = wide.missing(outcome)
    if (~reached[:, -1] & ~empty).any():
        return empty
    return empty & (np.bincount(episode, np.isnan(rewards)) > 0)


def _once_known(
    wide: Columns, name: str, episode: NDArray[Any], is_known: Flags, is_due: Flags
) -> NDArray[Any]:
    """Return a column as it was known at each stage.

    Before its stage a column is 0. If that stage is skipped, it is below all of its values.
    """
    if wide.is_text(name):
        return np.where(is_known, wide.array(name)[episode].T, _NOT_YET).T
    cells = wide.array(name)
    cells = cells if cells.dtype.kind in "iu" else wide.numbers(name, ~wide.empty_cells(name))
    absent = np.where(is_due, np.nan_to_num(cells).min() - 1, 0)
    return np.where(is_known, cells[episode].T, absent).T


def _rewards(wide: Columns, stages: list[dict[str, list[str]]], reached: Flags) -> Floats:
    """Return those of each episode and stage. One is NaN if nothing says what was earned."""
    paid, later = np.zeros(reached.shape), np.zeros(len(reached))
    for k in reversed(range(len(stages))):
        own = np.zeros(len(reached))
        for name in stages[k].get("reward", ()):
            own = wide.single(name, wide.amounts(name, ~wide.missing(name)))
            later = np.where(np.isnan(own), later, np.nan_to_num(later))  # it ended with this one
        paid[:, k] = own + later
        later = np.where(reached[:, k], 0, paid[:, k])
    return paid
