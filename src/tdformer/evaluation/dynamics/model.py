"""The model of a log: from states and actions to rewards, terminations and next states."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from tdformer.evaluation.core.actions import ActionSpace
from tdformer.evaluation.core.batch import Batch
from tdformer.evaluation.core.log import Log
from tdformer.evaluation.core.survey import Range
from tdformer.evaluation.dynamics.columns import correlations, linked_columns
from tdformer.evaluation.dynamics.moves import Moves
from tdformer.evaluation.dynamics.outcomes import Endings, Rewards, mixed
from tdformer.evaluation.features.scaling import Scaler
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
    """States and actions as the networks read them, on their device.

    If it `recalls`, they read the action before too, as `last_actions` gives it.
    """

    scaler: Scaler
    actions: ActionSpace
    device: torch.device
    recalls: bool = False

    def __call__(self, states: Tensor, actions: Tensor, last: Tensor) -> Tensor:
        parts = [self.scaler(states), self.actions.standardised(actions), *[last] * self.recalls]
        return torch.cat(parts, 1).clamp_(-_LARGEST_INPUT, _LARGEST_INPUT).float().to(self.device)

    def with_move(self, inputs: Tensor, outputs: Tensor, moves: Moves) -> Tensor:
        move = outputs[:, : len(moves.learned.columns)]
        return torch.cat([inputs, move.to(self.device)], dim=1)

    def last_actions(self, batch: Batch, tokens: Tensor) -> Tensor:
        """Standardised, and 0 where the token follows none."""
        follows = batch.discounts[tokens - 1, None] > 0
        return self.actions.standardised(batch.actions[tokens - 1]) * follows


@dataclass(frozen=True, eq=False)
class Model:
    """Three ensembles, of which each member has not seen one fold.

    Attributes:
        range: of the logged observations, with a margin. Like the moves, it is in warped columns.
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
        """Motors lag and drugs linger. If the errors show that, it is fitted again, to recall."""
        assert log.actions
        tuning, scaler = log.tuning, Scaler.of(log)
        batch = log.stretches(min(tuning.model_rows, tuning.model_cells // len(log.schema.names)))
        idle = _idle(replace(batch, states=scaler.warp(batch.states)), log.actions, log)
        heeded = ~idle[scaler.column % log.schema.width]
        model = cls._fit(batch, Inputs(scaler[heeded], log.actions, log.settings.device), idle, log)
        if model._last_action_matters(batch, log):
            return cls._fit(batch, replace(model.inputs, recalls=True), idle, log)
        return model

    def step(
        self, states: Tensor, actions: Tensor, last: Tensor, mixture: Tensor, luck: Tensor
    ) -> Step:
        """`mixture` weighs the members for each state, (members, N). `luck` is uniform, (N,)."""
        read, warp = self.inputs(states, actions, last), self.inputs.scaler.warp
        now = warp(states)[:, : self.schema.width]
        each = self.moves.network(read).cpu()
        outputs = mixed(each, mixture)
        read = self.inputs.with_move(read, outputs, self.moves)
        ending = self.endings(read, self.moves.expected(outputs, now), mixture)
        drawn = self.moves.drawn(outputs, now, luck)
        kept = drawn.clamp(self.range.low, self.range.high)
        raw = warp.among_first(self.schema.width).undone(kept)
        after = torch.from_numpy(self.schema.advanced(states.numpy(), raw.numpy()))
        rewards, astray = self.rewards(read, ending, mixture), (kept != drawn).any(dim=1)
        return Step(rewards, ending, after, astray, self.moves.disagreement(each))

    def held_out(self, batch: Batch, tokens: Tensor, log: Log) -> Step:
        """What the member that never saw a token's fold makes of it."""
        rng, steps = log.settings.rng(14), []
        for part in tokens.split(log.tuning.held_out_rows):
            mixture = torch.eye(log.tuning.folds).float()[:, batch.fold_of(part)]
            given = batch.states[part], batch.actions[part], self.inputs.last_actions(batch, part)
            steps.append(self.step(*given, mixture, torch.from_numpy(rng.random(len(part)))))
        return Step(*map(torch.cat, zip(*steps, strict=True)))

    @classmethod
    def _fit(cls, batch: Batch, inputs: Inputs, idle: Tensor, log: Log) -> "Model":
        tuning, sources, width = log.tuning, batch.sources, log.schema.width
        states, ends = batch.states[sources], batch.discounts[sources] == 0
        read = inputs(states, batch.actions[sources], inputs.last_actions(batch, sources))
        warp = inputs.scaler.warp.among_first(width)
        now, fold = warp(states[:, :width]), batch.fold_of(sources)
        # If nothing ever goes on, the next state does not matter, and stays as it is.
        going = (~ends | ends.all()).nonzero()[:, 0]
        after = warp(batch.states[(sources + ~ends)[going], :width])
        moves = Moves.fit(read[going], now[going], after, idle, fold[going], log)

        parts = read.split(tuning.held_out_rows)
        outputs = torch.cat([moves.network(part).mean(dim=0).cpu() for part in parts])
        read = inputs.with_move(read, outputs, moves)
        endings = Endings.fit(read, moves.expected(outputs, now), ends, fold, log)
        rewards = Rewards.fit(read, batch.rewards[sources], ends, fold, log)
        low, high = warp(torch.stack([log.totals.states.low, log.totals.states.high])[:, :width])
        margin = tuning.range_margin * (high - low)
        known = Range(low - margin, high + margin)
        astray_ends = log.totals.terminates and bool(rewards.mean[0] > 0)
        return cls(log.schema, inputs, moves, endings, rewards, known, astray_ends, len(sources))

    def _last_action_matters(self, batch: Batch, log: Log) -> bool:
        """Whether a part of it goes with the held-out errors of some column, or of the reward."""
        tuning, width = log.tuning, log.schema.width
        tokens = (batch.is_source & (batch.discounts.roll(1) > 0)).nonzero()[:, 0]
        if not len(tokens := tokens[:: len(tokens) // tuning.pool_rows + 1]):
            return False
        made, going_on = self.held_out(batch, tokens, log), batch.discounts[tokens] > 0
        real, imagined = map(
            self.inputs.scaler.warp, (batch.states[tokens + going_on], made.states)
        )
        moves = (real - imagined)[:, :width] * going_on[:, None]
        errors = [moves, batch.rewards[tokens] - made.rewards]
        last = self.inputs.last_actions(batch, tokens)
        strongest = float(correlations(last, torch.column_stack(errors)).abs().max())
        return strongest > max(tuning.least_lag, tuning.link_errors / len(tokens) ** 0.5)


def _idle(batch: Batch, actions: ActionSpace, log: Log) -> Tensor:
    """Flags the idle numbers of an observation."""
    sources, width = batch.sources, log.schema.width
    if width < log.tuning.screened_from:
        return torch.zeros(width, dtype=torch.bool)
    ends = batch.discounts[sources] == 0
    now, after = batch.states[sources, :width], batch.states[sources + ~ends, :width]
    taken = actions.standardised(batch.actions[sources])
    outcomes = torch.stack([batch.rewards[sources], ends], dim=1)
    is_number = torch.tensor(log.schema.category_counts[:width]) == 0
    return is_number & ~linked_columns(now, after, taken, outcomes, log.tuning)
