"""Where to cut a log, from the outlines of its files."""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from tdformer.logs.columns import Flags, Integers
from tdformer.logs.columns.states import StateField, StateSchema
from tdformer.logs.columns.table import Columns
from tdformer.logs.episodes.boundaries import (
    continues_in_next_file,
    counts_off_time_limits,
    notes_on_files,
)
from tdformer.logs.episodes.breaks import Breaks, Signs
from tdformer.logs.formats.folders import concatenated
from tdformer.logs.notes import Note, joined
from tdformer.logs.streaming.outline import Outline, Reader, has_repeats, watched
from tdformer.logs.streaming.rows import File

WINDOWS_IN_A_PIECE = 4
# A longer episode is only cut at multiples of this, so that where it is cut changes no sum.
STRETCH = 1024


@dataclass(frozen=True)
class Span:
    """A span is rows, counted through all files.

    They are whole episodes, or a part of a long one.
    """

    start: int
    stop: int
    steps_before: int = 0
    ends_midway: bool = False


@dataclass(frozen=True)
class Plan:
    """A plan says how a log's files are read.

    File i has the rows `edges[i]:edges[i + 1]`. No episode leaves a run of files.
    """

    reader: Reader
    files: list[File]
    edges: Integers
    runs: Integers
    lengths: Integers  # as `Excerpt` takes them
    notes: tuple[Note, ...]
    added: tuple[StateField, ...]  # to the state of other policies
    breaks: Breaks | None
    runs_given: int  # the episodes, before any was split at a break


def make_plan(
    reader: Reader, files: list[File], outlines: list[Outline]
) -> tuple[Plan, list[Span]] | None:
    """Plan where to cut a log. Return None if an episode's rows are apart or out of order."""
    files = [file for file, outline in zip(files, outlines, strict=True) if outline.rows]
    outlines = [outline for outline in outlines if outline.rows]
    if any(_is_disordered(outline, reader) for outline in outlines):
        return None
    notes = [*reader.notes, *(note for outline in outlines for note in outline.notes)]
    goes_on = _crossings(reader, outlines, notes)
    if goes_on is None:
        return None
    edges = np.cumsum([0, *(outline.rows for outline in outlines)])
    inner = [
        edge + np.array(each.starts, np.int64) for edge, each in zip(edges, outlines, strict=False)
    ]
    seams = edges[1:-1][~goes_on]
    starts = np.unique(np.concatenate([edges[[0, -1]], seams, *inner]))
    options, roles = reader.options, reader.roles
    runs = sum(outline.episodes for outline in outlines) - int(goes_on.sum())
    if breaks := _breaks(reader, outlines, edges, runs):
        if options.time_limit or any(outline.is_unsorted for outline in outlines):
            return None
        notes += breaks.notes
    spans = (
        _broken_spans(reader, starts, edges, breaks) if breaks else _spans(reader, starts, edges)
    )
    looks_back = options.skip_incomplete or options.carries or options.reward_on == "episode"
    if (looks_back or roles.duration or roles.leak or roles.censored) and any(
        span.ends_midway for span in spans
    ):
        return None  # a part of an episode could not be read without the parts before it
    plan = Plan(
        replace(reader, schema=_with_all_labels(reader.schema, outlines)),
        files,
        edges,
        np.cumsum([0, *~goes_on]),
        _lengths(outlines, edges, goes_on),
        joined(notes),
        _added_fields(reader, outlines),
        breaks,
        runs,
    )
    return plan, spans


def _is_disordered(outline: Outline, reader: Reader) -> bool:
    restarts = not reader.roles.episode and has_repeats(outline.steps)
    return has_repeats(outline.runs[:, :1]) or (outline.goes_back and not restarts)


def _crossings(reader: Reader, outlines: list[Outline], notes: list[Note]) -> Flags | None:
    """Flag the files from which an episode goes on into the next.

    Return None if some are scattered.
    """
    roles, ends = reader.roles, np.arange(1, 2 * len(outlines) - 1, 2)
    arrays = {
        name: concatenated([each.edges[name] for each in outlines]) for name in outlines[0].edges
    }
    edges = Columns(reader.place, list(arrays), arrays.__getitem__, spelling=outlines[0].spelling)
    same_id = np.ones(len(ends), bool)
    for name in filter(None, (roles.episode, roles.group)):
        same_id &= arrays[name][ends] == arrays[name][ends + 1]
    steps = edges.moments(roles.step, needed=False) if roles.step else np.zeros(2 * len(outlines))

    every_run = watched(np.concatenate([each.runs for each in outlines]))
    # A file's first run is no new one if its id ends the file before.
    new_runs = [
        each.runs[(each.runs != each.first_run).any(axis=1) | ~same]
        for each, same in zip(outlines, [np.False_, *same_id], strict=True)
    ]
    ids = watched(np.concatenate(new_runs))[:, :1]
    if (roles.ids_are_global or (roles.episode and roles.clock)) and not roles.step:
        return None if has_repeats(ids) else same_id
    if roles.episode and roles.step and not has_repeats(every_run):
        in_order = (steps[ends + 1] > steps[ends])[same_id].all()
        return same_id if in_order and not has_repeats(ids) else None
    strides = [stride for each in outlines for stride in each.strides]
    goes_on = same_id & continues_in_next_file(
        edges,
        roles,
        ends,
        steps,
        usual_stride=float(np.median(strides or [1])),
        ids_are_unique=len(ids) > 1 and not has_repeats(ids),
        has_flags=any(each.has_flags for each in outlines),
    )
    notes += notes_on_files(goes_on)
    return goes_on


def _spans(reader: Reader, starts: Integers, edges: Integers) -> list[Span]:
    """Cut the log into spans. `starts` ends with the number of rows."""
    size, file_ends = WINDOWS_IN_A_PIECE * reader.window, set(edges.tolist())
    spans: list[Span] = []
    begin = 0
    for start, stop in pairwise(starts.tolist()):
        if len(parts := _parts_of_a_gap(reader, start, stop, size)) > 1:
            spans += [Span(begin, start)] * (begin < start) + parts
            begin = stop
        # Ending with a file lets workers share files that can only be read from their start.
        elif stop - begin >= (reader.window // 2 if stop in file_ends else size):
            spans.append(Span(begin, stop))
            begin = stop
    if begin < edges[-1]:
        short = spans and not spans[-1].steps_before and edges[-1] - begin < reader.window // 2
        spans.append(Span(spans.pop().start if short else begin, int(edges[-1])))
    return spans


def _breaks(reader: Reader, outlines: list[Outline], edges: Integers, runs: int) -> Breaks | None:
    if not reader.watch:
        return None
    signs = Signs()
    for outline, edge in zip(outlines, edges.tolist(), strict=False):
        signs.extend(outline.signs, edge)
    return reader.watch.breaks(signs, int(edges[-1]), runs)


def _broken_spans(reader: Reader, starts: Integers, edges: Integers, breaks: Breaks) -> list[Span]:
    """Cut the log into spans, where a break starts an episode too.

    A span that stops at a break ends midway, as far as ids and flags show. One with nothing but
    the repeats of a hang is not read.
    """
    midway = {*(breaks.stops + 1).tolist(), *breaks.restarts[breaks.is_resumed].tolist()}
    every_start = np.unique(np.concatenate([starts, breaks.stops + 1, breaks.restarts]))
    return [
        replace(span, ends_midway=span.ends_midway or span.stop in midway)
        for span in _spans(reader, every_start, edges)
        if not breaks.among(span.start, span.stop).hung.all()
    ]


def _parts_of_a_gap(reader: Reader, start: int, stop: int, size: int) -> list[Span]:
    """Cut up rows between which nothing in the log marks a start."""
    roles, limit = reader.roles, reader.options.time_limit
    ends_by_limit = limit and counts_off_time_limits(roles) and not reader.options.arriving
    unit = limit if limit and ends_by_limit else STRETCH
    stride = unit * max(size // unit, -(-(limit or 1) // unit))
    cuts = [*range(start, stop - stride + 1, stride), stop]
    if ends_by_limit:
        return [Span(a, b) for a, b in pairwise(cuts)]
    return [Span(a, b, a - start, b < stop) for a, b in pairwise(cuts)]


def _lengths(outlines: list[Outline], edges: Integers, goes_on: Flags) -> Integers:
    lengths, start = [], 0
    for edge, each, continues in zip(edges, outlines, [*goes_on, False], strict=False):
        if each.starts:
            lengths += [edge + each.starts[0] - start, *each.lengths[: each.episodes - 2]]
            start = edge + each.starts[-1]
        if not continues:
            lengths.append(edge + each.rows - start)
            start = edge + each.rows
    return np.array(
        lengths if len(lengths) < 3 else [min(lengths[:-1]), max(lengths[:-1]), lengths[-1]]
    )


def _added_fields(reader: Reader, outlines: list[Outline]) -> tuple[StateField, ...]:
    counts = {
        x: sum((each.spare[x] for each in outlines), Counter[str]()) for x in reader.roles.labels
    }
    return tuple(StateField.added(name, found) for name, found in counts.items())


def _with_all_labels(schema: StateSchema, outlines: list[Outline]) -> StateSchema:
    def labels(name: str) -> tuple[str, ...]:
        return tuple(sorted(set[str]().union(*(each.labels[name] for each in outlines)) - {""}))

    fields = [
        f if f.categories is None else replace(f, categories=labels(f.name)) for f in schema.fields
    ]
    return replace(schema, fields=tuple(fields))
