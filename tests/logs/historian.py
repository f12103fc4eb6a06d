"""Small logs of one control loop, and a check that streaming reads them as loading does."""

import numpy as np
import pandas as pd

import tdformer
from tdformer.logs.notes import joined
from tdformer.logs.streaming import opening, pieces
from tdformer.logs.streaming.piece import RESUMES, Piece
from tests.helpers.tuned import in_pieces_of


def loop(rows=600, delay=0, kp=0.3, ki=0.0, kd=0.0, dither=0.5, seed=0, start="2024-01-08"):
    """x' = 0.8 x + 0.5 u + noise under a PID controller, with a row every 10 s."""
    rng, x, before, total = np.random.default_rng(seed), 0.0, 0.0, 0.0
    pipe, record = [0.0] * delay, []
    for _ in range(rows):
        total += x
        u = -kp * x - ki * total - kd * (x - before) + dither * rng.normal()
        record.append((x, u))
        pipe.append(u)
        before, x = x, 0.8 * x + 0.5 * pipe.pop(0) + 0.2 * rng.normal()
    table = pd.DataFrame(record, columns=["x", "action"]).round(4)
    table.insert(0, "timestamp", pd.date_range(start, periods=rows, freq="10s"))
    return table.assign(cost=(table.x**2).round(4))


def kinds(log):
    return {note.kind for note in log._notes}


def assert_streams_alike(table, folder, **options):
    """Return the log as loaded, and its pieces as streamed."""
    path = folder / "log.csv"
    table.to_csv(path, index=False)
    sizes = in_pieces_of(256, block_rows=150, text_bytes=2**14)
    whole = opening.read_whole(tdformer.scan(path, **options), 1, needs_reward=False)
    found = opening.open_pieces(tdformer.scan(path, **options), 1, sizes=sizes, needs_reward=False)
    assert isinstance(found, pieces.FilePieces)
    read = [piece for part in found.split(2) for piece in part]
    assert len(read) > 1
    ours, theirs = Piece.concatenate(read), whole.whole()
    for name in ("states", "next_states", "amounts", "terminated", "step"):
        np.testing.assert_array_equal(getattr(ours, name), getattr(theirs, name), err_msg=name)
    np.testing.assert_array_equal(ours.columns.get(RESUMES), theirs.columns.get(RESUMES))
    for name in ("formulas", "exogenous", "has_reward", "is_split"):
        assert getattr(found, name) == getattr(whole, name)
    notes = joined([*found.notes, *(note for piece in read for note in piece.notes)])
    assert {x for x in notes if x.kind in ("gaps", "hangs")} == {
        x for x in whole.notes if x.kind in ("gaps", "hangs")
    }
    assert {x.code for x in notes} - {None} == {x.code for x in whole.notes} - {None}
    return whole.log, found
