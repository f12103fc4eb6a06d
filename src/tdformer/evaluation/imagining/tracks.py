"""A few of a policy's rollouts, which a comparison keeps for its report."""

import numpy as np

from tdformer.evaluation.fit.fit import Fit
from tdformer.evaluation.imagining.recording import Record
from tdformer.evaluation.imagining.runs import Runs
from tdformer.world.base import ALL_MEMBERS
from tdformer.world.tracks import Contrast, Tracks, columns_of, spaced_steps

_MOST_RUNS, _MOST_STEPS = 100, 100


def tracks_of(record: Record, runs: Runs, width: int) -> Tracks:
    """Take long-lived runs that follow the members' mean. An observation has that `width`."""
    lasting = np.flatnonzero((runs.member == ALL_MEMBERS) & (runs.lifetime == runs.lifetime.max()))
    chosen = lasting[spaced_steps(len(lasting), _MOST_RUNS)]
    steps = spaced_steps(int(record.step[-1]) + 1, _MOST_STEPS)
    # Terminations are chances, so each run is drawn for as long as its chance is above a lot.
    lots = np.full(len(runs), np.inf)
    lots[chosen] = (np.arange(len(chosen)) + 0.5) / len(chosen)
    rows = record[np.flatnonzero((record.alive > lots[record.run]) & np.isin(record.step, steps))]

    own = np.column_stack([rows.states[:, :width], rows.actions])
    cells = np.full((len(chosen), len(steps), own.shape[1]), np.nan)
    cells[chosen.searchsorted(rows.run), steps.searchsorted(rows.step)] = own
    return Tracks(steps, cells)


def beside_the_log(imagined: Tracks, fit: Fit) -> Contrast:
    process, schema = fit.process, fit.log.schema
    starts = process.logged_starts.rows
    starts = starts[:: len(starts) // _MOST_RUNS + 1]
    logged = Tracks.logged(process.material.steps, starts, imagined.steps, schema.width)
    columns = columns_of(schema, process.material.spaces.actions, fit.parts.source.roles)
    return Contrast(imagined, logged, columns)
