"""A fit: the parts that are learned from a log, as one question sees them."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from tdformer.evaluation.fit.learning import Learning
from tdformer.evaluation.fit.parts import Doubts, Parts
from tdformer.evaluation.fit.process import Process
from tdformer.logs.streaming.pieces import OpenedPieces
from tdformer.settings.arguments import Settings
from tdformer.transitions.log import Log, Passes, Request
from tdformer.values.groundwork import Groundwork
from tdformer.values.support import shares_unknown


@dataclass(frozen=True, eq=False)
class Fit:
    """A question may have its own estimator, confidence, start states and segments.

    The `log`, `passes` and `settings` have those. The `parts` are the same for every question, so
    a fit is cheap to make from them.
    """

    parts: Parts
    log: Log
    passes: Passes
    settings: Settings

    @classmethod
    def of(
        cls,
        pieces: OpenedPieces,
        settings: Settings,
        request: Request,
        learning: Learning | None = None,
    ) -> "Fit":
        parts = Parts.of(pieces, settings, request, learning or Learning())
        return cls(parts, parts.log, parts.passes, settings)

    def asked(self, settings: Settings, given: Tensor | None, by_episode: bool) -> "Fit":
        """Return the fit for another question."""
        return _asking(self.parts, settings, given, by_episode)

    def with_doubts(self, doubts: Doubts) -> "Fit":
        return replace(self, parts=replace(self.parts, inherited_doubts=doubts))

    def clocked(self, on_policy: bool) -> "Fit":
        """Return the fit whose states have the step if it matters, and carried cells' ages."""
        parts, given = self.parts.clocked(on_policy), self.log.given
        if parts is self.parts:
            return self
        if given is not None:
            steps = np.zeros(len(given), int)
            given = torch.from_numpy(parts.log.schema.with_clocks(given.numpy(), steps))
        return _asking(parts, self.settings, given, self.passes.layout.by_episode)

    def for_memory(self) -> "Fit":
        """Return the fit for policies with memory."""
        has_history, given = self.log.schema.history > 1, self.log.given
        if (has_history or self.log.is_long_run) and not self.ground.counts_pairs:
            return self
        parts = self.parts.for_memory
        if given is not None and not has_history:
            given = torch.from_numpy(parts.log.schema.stack(given[:, None].repeat(1, 2, 1).numpy()))
        return _asking(parts, self.settings, given, self.passes.layout.by_episode)

    def undiscounted(self) -> "Fit":
        """Return the fit to the same log with a discount of 1."""
        parts = self.parts.undiscounted
        settings = replace(self.settings, gamma=1, horizon=parts.settings.horizon)
        return _asking(parts, settings, self.log.given, self.passes.layout.by_episode)

    @property
    def request(self) -> Request:
        return self.parts.request

    @property
    def ground(self) -> Groundwork:
        return self.parts.ground

    @property
    def process(self) -> Process:
        return self.parts.process

    def log_of(self, amount: int) -> Log:
        """Return the log with that amount in the reward's place. The reward is amount 0."""
        return self.parts.outcome_logs[amount - 1] if amount else self.log

    def own_range(self, amount: int) -> tuple[float, float]:
        """Return the range of the log's own returns."""
        return self.parts.return_ranges[amount]

    @property
    def never_ends(self) -> bool:
        has_end = self.settings.horizon or self.log.totals.terminates
        return self.settings.gamma == 1 and not has_end

    @property
    def tail_share(self) -> float:
        """Return the mean discount at which episodes were cut off. From given states, it is 1."""
        return self.log.totals.tail_share if self.log.given is None else 1.0

    @property
    def trusts_propensities(self) -> bool:
        """Tell whether the log has propensities, and its own actions do not refute them."""
        return bool(self.log.propensities) and not self.parts.propensities_are_refuted

    @property
    def start_states(self) -> Tensor:
        """Return the states to play episodes out from, each of which counts alike."""
        log = self.log
        return log.firsts.states[log.start_tokens()] if log.given is None else log.given

    @cached_property
    def shares_unknown(self) -> tuple[float, float]:
        """Return the shares of another policy's value that are unsupported and unfamiliar."""
        return shares_unknown(self.log, self.ground.scaler, False, self.settings)


def _asking(parts: Parts, settings: Settings, given: Tensor | None, by_episode: bool) -> Fit:
    layout = parts.passes.layout
    layout = replace(layout, by_episode=by_episode or layout.by_episode)
    return Fit(
        parts, replace(parts.log, given=given), replace(parts.passes, layout=layout), settings
    )
