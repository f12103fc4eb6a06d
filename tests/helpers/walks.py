"""Episodes of a random walk, and a check that a file is read as just those episodes."""

import numpy as np
import pandas as pd
import pytest

import tdformer
from tests.helpers.tuned import LEAST, in_pieces_of

GAMMA = 0.9
STREAMED = LEAST.but(sizes=in_pieces_of(128, block_rows=90, text_bytes=3000))


def walks(episodes=60, limit=30, goal=1.0, seed=0):
    """From near 0, x drifts up and y settles. An episode ends at the goal, or is cut off."""
    rng, rows = np.random.default_rng(seed), []
    for episode in range(episodes):
        x, y = rng.uniform(0, 0.1), rng.uniform(1, 2)
        for step in range(limit):
            action = int(rng.integers(2))
            after = x + 0.05 + 0.08 * action + 0.02 * rng.normal(), 0.9 * y + 0.01 * rng.normal()
            ended = after[0] > goal
            cut = step == limit - 1 and not ended
            rows.append((episode, step, x, y, action, 1 + x + y, *after, ended, cut))
            x, y = after
            if ended:
                break
    names = "episode step obs_0 obs_1 action reward next_obs_0 next_obs_1 terminated truncated"
    return pd.DataFrame(rows, columns=names.split())


def mean_return(table, gamma=GAMMA):
    return (table.reward * gamma**table.step).sum() / table.episode.nunique()


def vectors(table, prefix="obs"):
    return table[[f"{prefix}_0", f"{prefix}_1"]].to_numpy()


def assert_read_as(table, source, *, warnings=(), streams=True, **options):
    """Whole and in pieces. It gives the log."""
    log = tdformer.load(source, **options)
    assert (len(log), log.episodes) == (len(table), table.episode.nunique())
    assert np.sort(log.observations, axis=0) == pytest.approx(np.sort(vectors(table), axis=0))
    assert log.terminated.sum() == table.terminated.sum()
    assert [each.code for each in log.warnings] == list(warnings)
    in_pieces = STREAMED.evaluate(tdformer.scan(source, **options), GAMMA)
    for result in (tdformer.evaluate(log, GAMMA), in_pieces):
        assert (result.episodes, result.transitions) == (log.episodes, log.transitions)
        assert result.logged_return == pytest.approx(mean_return(table))
    assert streams != any("memory whole" in each for each in in_pieces.assumptions)
    return log
