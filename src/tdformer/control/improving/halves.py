"""One half of a log proposes policies, and the other half judges them.

A policy that was chosen for its value in one fit has profited from that fit's errors. Only a fit to
other rows can say what it gains.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from torch import Tensor

from tdformer.evaluation.fit.fit import Fit
from tdformer.logs.streaming.pieces import MemoryPieces
from tdformer.settings.arguments import Settings
from tdformer.support.messages import InputError, option
from tdformer.transitions.log import Request

_LEAST_GROUPS = 4  # each half needs two for an interval
_BLOCKS = 4  # of a long run, so that each half has some of its beginning and of its end


@dataclass(frozen=True, eq=False)
class Halves:
    """Halves are the rows that are `proposing` and those that are `judging`, of a `whole` log."""

    whole: Fit
    proposing: MemoryPieces
    judging: MemoryPieces

    @classmethod
    def of(cls, pieces: MemoryPieces, settings: Settings, given: Tensor | None = None) -> Self:
        """Split a log by its independent units, or in time if it is a long run.

        Args:
            given: the states to start from, in place of the log's.
        """
        whole = Fit.of(pieces, settings, Request(with_actions=True, given=given))
        if whole.log.cutting:
            return cls(whole, *pieces.halves_in_time(_BLOCKS))
        if (groups := int(pieces.groups.max()) + 1) < _LEAST_GROUPS:
            raise InputError(
                "Some episodes must choose the policy and others judge it, and there are only "
                f"{groups} independent ones. Log at least {_LEAST_GROUPS}, and better 20."
            )
        return cls(whole, *pieces.halves(settings.rng()))

    def fit(self, half: MemoryPieces, settings: Settings) -> Fit:
        if half.log.transitions:
            fit = Fit.of(half, settings, self._request)
            if not fit.never_ends:
                return fit
        raise InputError(
            f"Too few episodes terminate or have transitions. Give {option('gamma')} below 1, or "
            "log more."
        )

    def judge(self) -> Fit:
        """Return the fit to the judging half, with any doubts that only the whole log shows."""
        fit = self.fit(self.judging, self.whole.settings)
        return fit.with_doubts(self.whole.parts.doubts)

    @cached_property
    def _request(self) -> Request:
        """A long run's halves are cut as long runs too, and get the whole's exogenous columns.

        Half of a run may be too short to show that an action has an effect on a column.
        """
        whole = self.whole
        if not whole.log.cutting:
            return whole.request
        exogenous = tuple(whole.process.material.columns.exogenous.tolist())
        cutting = whole.log.cutting.for_half(whole.log.totals, whole.settings)
        return replace(whole.request, cutting=cutting, exogenous=exogenous)
