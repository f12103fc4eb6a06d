"""What rollouts take from the log as they follow it in time."""

from dataclasses import dataclass

import torch
from torch import Tensor

_PLACES_TO_RESUME = 4000


@dataclass(frozen=True, eq=False, kw_only=True)
class Misses:
    """Misses are what a model got wrong on each of N logged steps.

    A rollout that meets them again has the log's own disturbances, measured or not, and under the
    logged actions it gives back the log (Buesing et al., 2019). Each is (members + 1, N, width),
    for each member and last for their mean.

    Attributes:
        learned, plain: in standardised moves of those numbers.
        amounts: in their own units.
    """

    learned: Tensor
    plain: Tensor
    amounts: Tensor


@dataclass(frozen=True, eq=False, kw_only=True)
class Script:
    """A script has a line for each of N steps, and every run is at some line of it.

    Attributes:
        following: the line that comes after each, (N,).
        exogenous: the values that those columns take after each, (N, columns).
        misses: the disturbances to meet, in place of drawn noise.
    """

    following: Tensor
    exogenous: Tensor
    misses: Misses | None = None


def following_lines(
    steps_before: Tensor, steps_after: Tensor, now: Tensor, after: Tensor
) -> Tensor:
    """Return the logged step that follows each.

    Where a run stops, it resumes at the step whose exogenous columns are the most alike. `now` and
    `after` have those columns before and after each step.
    """
    following = torch.arange(1, len(now) + 1)
    last = (steps_after == 0).nonzero()[:, 0]
    # A place to resume has a past, and a long way to go.
    is_inner = (steps_after >= steps_after.median()) & (steps_before >= steps_before.median() // 4)
    places = (is_inner if is_inner.any() else steps_after >= 0).nonzero()[:, 0]
    places = places[:: len(places) // _PLACES_TO_RESUME + 1]
    spread = (now - now.mean(dim=0)).square().mean(dim=0).sqrt()  # there may be no columns
    following[last] = places[nearest_rows(after[last], now[places], spread)]
    return following


def nearest_rows(wanted: Tensor, rows: Tensor, spread: Tensor) -> Tensor:
    """Return the place of the row that is nearest to each wanted one. Ties are dealt out evenly."""
    scale = (1 / spread).nan_to_num(0, 0, 0)
    origin = rows[:1]
    rows = (rows - origin) * scale
    found = []
    for turns in torch.arange(len(wanted)).split(1024):
        distances = torch.cdist((wanted[turns] - origin) * scale, rows)
        lots = ((turns[:, None] + 1) * 0.618034 - torch.arange(len(rows)) / len(rows)) % 1
        found.append((distances + 1e-6 * lots).argmin(dim=1))
    return torch.cat(found)
