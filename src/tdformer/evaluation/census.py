"""What the checks and the result need to know of a log. It adds up over pieces."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from torch import Tensor

from tdformer._messages import Caveat
from tdformer.evaluation.anchors import logged_returns
from tdformer.evaluation.settings import Settings
from tdformer.logs.columns import Floats
from tdformer.logs.episodes import positions
from tdformer.logs.streaming.notes import joined_caveats, joined_notes
from tdformer.logs.trajectories import Trajectories


@dataclass(frozen=True)
class Census:
    """Of a segment, the counts are its own, and the rewards are the whole log's.

    Attributes:
        groups: independent units. They do not add up, since a group may be in several pieces.
        returns: the sum of the episodes' logged returns.
        ongoing, final: the least and the most reward of rows that go on, and that terminate.
    """

    rows: int = 0
    transitions: int = 0
    episodes: int = 0
    groups: int = 0
    returns: float = 0.0
    ongoing: tuple[float, ...] = ()
    final: tuple[float, ...] = ()
    assumptions: tuple[str, ...] = ()
    warnings: tuple[Caveat, ...] = ()
    is_segment: bool = False

    @classmethod
    def of(cls, log: Trajectories, settings: Settings, segment: Tensor | None = None) -> "Census":
        """`segment` marks some episodes."""
        last = log.terminated | log.truncated
        chosen = np.ones(log.episodes, bool) if segment is None else segment.numpy()
        rows = chosen[(positions(last) == 0).cumsum() - 1]
        return cls(
            int(rows.sum()),
            int(log._has_outcome[rows].sum()),
            int(chosen.sum()),
            len(np.unique(log._groups[last][chosen])),
            float(logged_returns(log, settings.gamma, settings.horizon)[chosen].sum()),
            _extremes(log.rewards[~log.terminated]),
            _extremes(log.rewards[log.terminated]),
            log.assumptions,
            log.warnings,
            segment is not None,
        )

    def __add__(self, other: "Census") -> "Census":
        return Census(
            self.rows + other.rows,
            self.transitions + other.transitions,
            self.episodes + other.episodes,
            max(self.groups, other.groups),
            self.returns + other.returns,
            _extremes(np.array(self.ongoing + other.ongoing)),
            _extremes(np.array(self.final + other.final)),
            joined_notes(self.assumptions + other.assumptions),
            joined_caveats(self.warnings + other.warnings),
        )

    @property
    def largest_reward(self) -> float:
        return max(map(abs, self.ongoing + self.final))

    def never_ends(self, settings: Settings) -> bool:
        return settings.gamma == 1 and settings.horizon is None and not self.final

    def describe(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def described(cls, stored: dict[str, Any]) -> "Census":
        parts: dict[str, Any] = {
            k: tuple(x) if isinstance(x, list) else x for k, x in stored.items()
        }
        parts["warnings"] = tuple(Caveat(**caveat) for caveat in stored["warnings"])
        return cls(**parts)


def _extremes(rewards: Floats) -> tuple[float, ...]:
    return (float(rewards.min()), float(rewards.max())) if rewards.size else ()
