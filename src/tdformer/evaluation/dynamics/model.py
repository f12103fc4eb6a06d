"""The model of a log: from states and actions to rewards, terminations and next states."""

from dataclasses import dataclass, fields
from typing import NamedTuple

import torch
from torch import Tensor

from tdformer.evaluation.core.actions import ActionSpace
from tdformer.evaluation.core.log import Log
from tdformer.evaluation.core.survey import Range
from tdformer.evaluation.dynamics.columns import idle_columns
from tdformer.evaluation.dynamics.moves import Moves
from tdformer.evaluation.dynamics.outcomes import Endings, Rewards, mixed
from tdformer.evaluation.features.nystrom import Scaler
from tdformer.logs.states import StateSchema

_LARGEST_INPUT = 100.0


class Step(NamedTuple):
    """`states` follow if the episode goes on. Those that went `astray` were kept in the range."""

    rewards: Tensor
    ending: Tensor
    states: Tensor
    astray: Tensor
    disagreement: Tensor


@dataclass(frozen=True, eq=False)
class Inputs:
    """States and actions as the networks read them, on their device."""

    scaler: Scaler
    actions: ActionSpace
    device: torch.device

    def __call__(self, states: Tensor, actions: Tensor) -> Tensor:
        both = torch.cat([self.scaler(states), self.actions.standardised(actions)], dim=1)
        return both.clamp_(-_LARGEST_INPUT, _LARGEST_INPUT).float().to(self.device)

    def with_move(self, inputs: Tensor, outputs: Tensor, moves: Moves) -> Tensor:
        move = outputs[:, : len(moves.learned.columns)]
        return torch.cat([inputs, move.to(self.device)], dim=1)


@dataclass(frozen=True, eq=False)
class Model:
    """Attributes:
    range: of the logged observations, with a margin.
    astray_ends: to leave it counts as a termination. So it does where episodes can end and
        going on pays, since a failure that the log never shows looks like this.
    transitions: the number that it was fitted to.
    """

    schema: StateSchema
    inputs: Inputs
    moves: Moves
    endings: Endings
    rewards: Rewards
    range: Range
    astray_ends: bool
    transitions: int

    @classmethod
    def fit(cls, log: Log) -> "Model":
        assert log.actions
        tuning = log.tuning
        batch = log.stretches(min(tuning.model_rows, tuning.model_cells // len(log.schema.names)))
        sources, latest = batch.sources, batch.states[:, : log.schema.width]
        now, ends = latest[sources], batch.discounts[sources] == 0
        # If nothing ever goes on, the next state does not matter, and stays as it is.
        going = (~ends | ends.all()).nonzero()[:, 0]
        after = latest[(sources + ~ends)[going]]
        paid, taken, scaler = batch.rewards[sources], batch.actions[sources], Scaler.of(log)
        idle = idle_columns(
            now,
            latest[sources + ~ends],
            log.actions.standardised(taken),
            torch.stack([paid, ends], dim=1),
            tuning,
        )
        idle &= torch.tensor(log.schema.category_counts[: log.schema.width]) == 0
        heeded = ~idle[scaler.column % log.schema.width]
        inputs = Inputs(
            Scaler(*(getattr(scaler, f.name)[heeded] for f in fields(scaler))),
            log.actions,
            log.settings.device,
        )
        read, fold = inputs(batch.states[sources], taken), batch.fold_of(sources)
        moves = Moves.fit(read[going], now[going], after, idle, fold[going], log)

        parts = read.split(tuning.held_out_rows)
        outputs = torch.cat([moves.network(part).mean(dim=0).cpu() for part in parts])
        read = inputs.with_move(read, outputs, moves)
        endings = Endings.fit(read, moves.expected(outputs, now), ends, fold, log)
        rewards = Rewards.fit(read, paid, ends, fold, log)
        low, high = (x[: log.schema.width] for x in vars(log.totals.states).values())
        margin = tuning.range_margin * (high - low)
        known = (
            Range(low - margin, high + margin),
            log.totals.terminates and bool(rewards.mean[0] > 0),
        )
        return cls(log.schema, inputs, moves, endings, rewards, *known, len(sources))

    def step(self, states: Tensor, actions: Tensor, mixture: Tensor, luck: Tensor) -> Step:
        """`mixture` weighs the members for each state, (members, N). `luck` is uniform, (N,)."""
        read, now = self.inputs(states, actions), states[:, : self.schema.width]
        each = self.moves.network(read).cpu()
        outputs = mixed(each, mixture)
        read = self.inputs.with_move(read, outputs, self.moves)
        ending = self.endings(read, self.moves.expected(outputs, now), mixture)
        drawn = self.moves.drawn(outputs, now, luck)
        kept = drawn.clamp(self.range.low, self.range.high)
        after = torch.from_numpy(self.schema.advanced(states.numpy(), kept.numpy()))
        rewards, astray = self.rewards(read, ending, mixture), (kept != drawn).any(dim=1)
        return Step(rewards, ending, after, astray, self.moves.disagreement(each))
