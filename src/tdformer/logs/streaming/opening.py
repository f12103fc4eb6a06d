"""Choose between reading a log whole and streaming it."""

from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from tdformer.logs.assembly import sorted_rows
from tdformer.logs.columns.exogenous import exogenous_places
from tdformer.logs.columns.roles import Roles, assign_roles
from tdformer.logs.columns.states import StateSchema
from tdformer.logs.columns.table import Columns
from tdformer.logs.episodes.breaks import watch_for
from tdformer.logs.episodes.leaks import JUDGED_ROWS, diagnose
from tdformer.logs.formats.folders import Listing
from tdformer.logs.formats.sources import comes_in_blocks, list_files, place_of
from tdformer.logs.formulas.amounts import bound_formulas
from tdformer.logs.limits import SIZES, Sizes
from tdformer.logs.loading import Scan, as_scan, load_for, options_for
from tdformer.logs.notes import Note
from tdformer.logs.options import ReadOptions
from tdformer.logs.streaming.outline import Reader, outline_file
from tdformer.logs.streaming.pieces import FilePieces, MemoryPieces, OpenedPieces
from tdformer.logs.streaming.plan import WINDOWS_IN_A_PIECE, make_plan
from tdformer.logs.streaming.rows import File, FileRows, Header
from tdformer.logs.trajectories import Trajectories, require_reward
from tdformer.support.cluster import cluster_threads
from tdformer.support.messages import InputError, quoted
from tdformer.support.parallel import each_job


def read_whole(
    log: Any,
    history: int,
    keep: Sequence[str] = (),
    by: str | None = None,
    sizes: Sizes = SIZES,
    *,
    needs_reward: bool = True,
) -> MemoryPieces:
    """Read a log into memory.

    `log` is `Trajectories`, a `Scan` or a source. See `load_for` for `keep` and `by`.
    """
    if needs_reward:
        require_reward(_options_of(log))
    whole = log if isinstance(log, Trajectories) else load_for(log, keep, by)
    return MemoryPieces(whole, history, sizes)


def open_pieces(
    log: Any,
    history: int,
    keep: Sequence[str] = (),
    by: str | None = None,
    sizes: Sizes = SIZES,
    progress: bool = False,
    *,
    needs_reward: bool = True,
) -> OpenedPieces:
    """A small log is read whole. Without a cluster, a small file is taken to hold one."""
    if needs_reward:
        require_reward(_options_of(log))
    whole = partial(read_whole, log, history, keep, by, sizes, needs_reward=needs_reward)
    source = as_scan(log)._source
    listing = None if isinstance(log, Trajectories) else list_files(source)
    files = [File.at(path) for path in listing.paths] if listing else []
    large = cluster_threads() or sum(file.stamp[0] for file in files) > sizes.small_bytes
    if not (listing and large and (len(files) > 1 or comes_in_blocks(files[0].path))):
        return whole()

    options = options_for(log, keep)
    if options.stages:  # a wide table has only a row for each episode
        return whole()
    if not (reader := _settle(place_of(source), listing, files, options, by, history, sizes)):
        return whole()
    outlines = list(each_job("Finding episodes", partial(outline_file, reader), files, progress))
    if sum(outline.rows for outline in outlines) <= sizes.small_rows:
        return whole()
    if not (planned := make_plan(reader, files, outlines)):
        found = whole()
        return replace(found, log=replace(found.log, _notes=(*found.notes, Note("read_whole"))))
    return FilePieces(*planned, history)


def _options_of(log: Any) -> dict[str, Any]:
    if isinstance(log, list | tuple) and log and isinstance(log[0], Trajectories | Scan):
        return _options_of(log[0])
    return log._origin.options if isinstance(log, Trajectories) else as_scan(log)._options


def _settle(
    place: str,
    listing: Listing,
    files: list[File],
    options: ReadOptions,
    by: str | None,
    history: int,
    sizes: Sizes,
) -> Reader | None:
    """Settle from the first rows how the log is read. Return None if there are none."""
    for file in files:
        with closing(FileRows(file, options, sizes)) as rows:
            if block := rows.read(0, JUDGED_ROWS):
                header = Header(block.columns.place, block.columns.names, block.columns.offered)
                columns = listing.finish(block.columns)
                roles = assign_roles(columns, options).showing(columns, by)
                schema = StateSchema.infer(columns, roles.state, roles.next_state, options.carries)
                roles = _with_leak(columns, roles, schema, options)
                window = sizes.rows_in_piece(len(schema.names) * history) // WINDOWS_IN_A_PIECE
                exogenous_places(schema, options.exogenous)  # refuses a wrong name at once
                watched = watch_for(columns, roles, options)
                return Reader(
                    place=place,
                    example=header,
                    roles=roles,
                    options=options,
                    schema=schema,
                    sizes=sizes,
                    window=window,
                    notes=tuple(columns.notes),
                    formulas=bound_formulas(columns, roles, options, schema),
                    watch=watched[0] if watched else None,
                )
    return None


def _with_leak(columns: Columns, roles: Roles, schema: StateSchema, options: ReadOptions) -> Roles:
    """Add any leak to the roles, since it decides where the log can be cut.

    A bad cell is reported when its piece is read.
    """
    with suppress(InputError):
        rows = sorted_rows(columns, roles, schema, [])[1]
        found = diagnose(rows, columns, roles, options.time_limit)
        if found == "stale_flags":
            columns.notes.append(Note("stale_flags", (quoted(roles.truncated),)))
            return replace(roles, truncated=None)
        return replace(roles, leak=found if isinstance(found, str) else None)
    return roles
