"""Choose between reading a log whole and streaming it."""

from contextlib import closing
from dataclasses import replace
from functools import partial

from tdformer._cluster import cluster_threads
from tdformer._parallel import each_job
from tdformer.logs.formats.folders import Listing
from tdformer.logs.loading import Scan
from tdformer.logs.options import ReadOptions
from tdformer.logs.roles import assign_roles
from tdformer.logs.sources import comes_in_blocks, list_files, place_of
from tdformer.logs.states import StateSchema
from tdformer.logs.streaming.outline import Reader, outline_file
from tdformer.logs.streaming.pieces import FilePieces, MemoryPieces, Pieces, piece_rows
from tdformer.logs.streaming.plan import WINDOWS_IN_A_PIECE, make_plan
from tdformer.logs.streaming.rows import File, FileRows

_SMALL_BYTES = 2**22
_FIRST_ROWS = 2**13


def open_pieces(log: Scan, history: int, least_rows: int, progress: bool) -> Pieces:
    """Up to `least_rows` are read whole, and so are small files if there is no cluster."""
    listing, options = list_files(log._source), ReadOptions(**log._options)
    files = [File.at(path) for path in listing.paths] if listing else []
    large = cluster_threads() or sum(file.stamp[0] for file in files) > _SMALL_BYTES
    if not (listing and large and (len(files) > 1 or comes_in_blocks(files[0].path))):
        return MemoryPieces(log.load(), history)

    notes: list[str] = []
    place = place_of(log._source)
    if not (reader := _settle(place, listing, files, options, history, notes)):
        return MemoryPieces(log.load(), history)
    outlines = list(each_job("Finding episodes", partial(outline_file, reader), files, progress))
    if sum(outline.rows for outline in outlines) <= least_rows:
        return MemoryPieces(log.load(), history)
    if not (plan := make_plan(reader, files, outlines)):
        whole = log.load()
        note = (
            "The log was read into memory whole. To stream it, keep each episode's rows together "
            "and in order."
        )
        return MemoryPieces(replace(whole, assumptions=(*whole.assumptions, note)), history)
    return FilePieces(replace(plan, notes=(*notes, *plan.notes)), plan.spans, history)


def _settle(
    place: str,
    listing: Listing,
    files: list[File],
    options: ReadOptions,
    history: int,
    notes: list[str],
) -> Reader | None:
    """From the first rows. None if there are none."""
    for file in files:
        with closing(FileRows(file, options)) as rows:
            if block := rows.read(0, _FIRST_ROWS):
                columns, header = block.columns, (block.columns.place, block.columns.names)
                roles = assign_roles(listing.finish(columns), options.names, columns.assumptions)
                schema = StateSchema.infer(columns, roles.state, roles.next_state)
                notes += columns.assumptions
                window = piece_rows(replace(schema, history=history)) // WINDOWS_IN_A_PIECE
                return Reader(place, header, roles, options, schema, window)
    return None
