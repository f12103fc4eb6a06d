"""The model of a log: from states and actions to rewards, terminations and next states."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from tdformer.evaluation.core.actions import ActionSpace
from tdformer.evaluation.core.batch import Batch
from tdformer.evaluation.core.log import Log, Passes
from tdformer.evaluation.core.settings import Settings
from tdformer.evaluation.core.survey import Range
from tdformer.evaluation.core.tuning import Tuning
from tdformer.evaluation.dynamics.columns import correlations, linked_columns
from tdformer.evaluation.dynamics.moves import Dynamics
from tdformer.evaluation.dynamics.outcomes import Endings, Rewards, mixed
from tdformer.evaluation.features.scaling import Scaler
from tdformer.logs.states import StateSchema

_LARGEST_INPUT = 100.0
_MOST_CELLS = 2**23  # of the states that it is fitted to, which bounds their memory


class Step(NamedTuple):
    """`states` follow if the episode goes on. Those that `left` the range were kept in it."""

    rewards: Tensor
    ending: Tensor
    states: Tensor
    left: Tensor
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

    def last_actions(self, batch: Batch, tokens: Tensor) -> Tensor:
        """Standardised, and 0 where the token follows none."""
        follows = batch.discounts[tokens - 1, None] > 0
        return self.actions.standardised(batch.actions[tokens - 1]) * follows


@dataclass(frozen=True, eq=False)
class Model:
    """It is four ensembles, of which each member has not seen one fold.

    Attributes:
        range: of the logged observations, with a margin. Like the moves, it is in warped columns.
        leaving_ends: to leave it counts as a termination. So it does where episodes can end and
            going on pays, since a failure that the log never shows looks like this.
        transitions: the number that it was fitted to.
    """

    schema: StateSchema
    inputs: Inputs
    moves: Dynamics
    endings: Endings
    rewards: Rewards
    last_rewards: Rewards
    range: Range
    leaving_ends: bool
    transitions: int

    @classmethod
    def fit(cls, log: Log, passes: Passes, scaler: Scaler, settings: Settings) -> "Model":
        """The model is fitted again to read the action before, if its errors go with that."""
        assert log.actions
        tuning = settings.tuning
        batch = passes.drawn(min(tuning.model_rows, _MOST_CELLS // len(log.schema.names)))
        idle = _idle(replace(batch, states=scaler.warp(batch.states)), log, tuning)
        unread = pad(idle.repeat(log.schema.history), (0, len(log.schema.clocks)))
        inputs = Inputs(scaler[~unread[scaler.column]], log.actions, settings.device)
        model = cls._fit(batch, inputs, idle, log, settings)
        if model._last_action_matters(batch, settings):
            return cls._fit(batch, replace(inputs, recalls=True), idle, log, settings)
        return model

    def step(
        self, states: Tensor, actions: Tensor, last: Tensor, mixture: Tensor, uniform: Tensor
    ) -> Step:
        """`mixture` weighs the members for each state, (members, N). `uniform` are draws, (N,)."""
        read, warp = self.inputs(states, actions, last), self.inputs.scaler.warp
        now, clocks = warp(states)[:, : self.schema.width], _clocks(states, self.schema)
        each = self.moves.network(read).cpu()
        outputs = mixed(each, mixture)
        usual = _with(read, outputs[:, : len(self.moves.learned.columns)])
        expected = torch.cat([self.moves.expected(outputs, now), clocks], dim=1)
        ending = self.endings(usual, expected, mixture)
        drawn = self.moves.drawn(outputs, now, uniform)
        kept = drawn.clamp(self.range.low, self.range.high)
        raw = warp.among_first(self.schema.width).undone(kept)
        after = torch.from_numpy(self.schema.advanced(states.numpy(), raw.numpy()))
        rewards = self.rewards(_with(read, self.moves.move(now, kept)), mixture)
        rewards = (1 - ending) * rewards + ending * self.last_rewards(usual, mixture)
        left = (kept != drawn).any(dim=1)
        return Step(rewards, ending, after, left, self.moves.disagreement(each))

    def held_out(self, batch: Batch, tokens: Tensor, settings: Settings) -> Step:
        """What the member that was not trained on a token's fold makes of it."""
        rng, steps = settings.rng(14), []
        for part in tokens.split(settings.tuning.probes):
            mixture = torch.eye(settings.tuning.folds).float()[:, batch.fold_of(part)]
            given = batch.states[part], batch.actions[part], self.inputs.last_actions(batch, part)
            steps.append(self.step(*given, mixture, torch.from_numpy(rng.random(len(part)))))
        return Step(*map(torch.cat, zip(*steps, strict=True)))

    @classmethod
    def _fit(
        cls, batch: Batch, inputs: Inputs, idle: Tensor, log: Log, settings: Settings
    ) -> "Model":
        tuning, sources, width = settings.tuning, batch.sources, log.schema.width
        states, ends = batch.states[sources], batch.discounts[sources] == 0
        read = inputs(states, batch.actions[sources], inputs.last_actions(batch, sources))
        warp = inputs.scaler.warp.among_first(width)
        now, fold = warp(states[:, :width]), batch.fold_of(sources)
        # If nothing ever goes on, the next state does not matter, and stays as it is.
        going = (~ends | ends.all()).nonzero()[:, 0]
        after = warp(batch.states[(sources + ~ends)[going], :width])
        names = [bool(x) or log.has_ids(tuning) for x in log.schema.category_counts[:width]]
        moves = Dynamics.fit(read[going], now[going], after, idle, fold[going], names, settings)

        parts = read.split(tuning.probes)
        outputs = torch.cat([moves.network(part).mean(dim=0).cpu() for part in parts])
        usual, paid = _with(read, outputs[:, : len(moves.learned.columns)]), batch.rewards[sources]
        expected = torch.cat([moves.expected(outputs, now), _clocks(states, log.schema)], dim=1)
        endings = Endings.fit(usual, expected, ends, fold, settings)
        made, last = _with(read[going], moves.move(now[going], after)), ends.nonzero()[:, 0]
        last_rewards = Rewards.fit(usual[last], paid[last], fold[last], settings)
        rewards = Rewards.fit(made, paid[going] * ~ends[going], fold[going], settings)
        low, high = warp(torch.stack([log.totals.states.low, log.totals.states.high])[:, :width])
        margin = tuning.range_margin * (high - low)
        known = Range(low - margin, high + margin)
        leaving_ends = log.totals.terminates and rewards.mean > 0
        return cls(
            log.schema,
            inputs,
            moves,
            endings,
            rewards,
            last_rewards,
            known,
            leaving_ends,
            len(sources),
        )

    def _last_action_matters(self, batch: Batch, settings: Settings) -> bool:
        """Whether a part of it goes with the held-out errors of some column, or of the reward."""
        tuning, width = settings.tuning, self.schema.width
        tokens = (batch.is_source & (batch.discounts.roll(1) > 0)).nonzero()[:, 0]
        if not len(tokens := tokens[:: len(tokens) // tuning.pool_rows + 1]):
            return False
        made, going_on = self.held_out(batch, tokens, settings), batch.discounts[tokens] > 0
        real, imagined = map(
            self.inputs.scaler.warp, (batch.states[tokens + going_on], made.states)
        )
        moves = (real - imagined)[:, :width] * going_on[:, None]
        errors = [moves, batch.rewards[tokens] - made.rewards]
        last = self.inputs.last_actions(batch, tokens)
        strongest = float(correlations(last, torch.column_stack(errors)).abs().max())
        return strongest > max(tuning.least_lag, tuning.link_errors / len(tokens) ** 0.5)


def _with(inputs: Tensor, move: Tensor) -> Tensor:
    return torch.cat([inputs, move.clamp(-_LARGEST_INPUT, _LARGEST_INPUT).to(inputs)], dim=1)


def _clocks(states: Tensor, schema: StateSchema) -> Tensor:
    return states[:, schema.width * schema.history :]


def _idle(batch: Batch, log: Log, tuning: Tuning) -> Tensor:
    """Flags the idle numbers of an observation."""
    sources, width = batch.sources, log.schema.width
    if width < tuning.screened_from:
        return torch.zeros(width, dtype=torch.bool)
    ends = batch.discounts[sources] == 0
    now, after = batch.states[sources, :width], batch.states[sources + ~ends, :width]
    assert log.actions
    taken = log.actions.standardised(batch.actions[sources])
    outcomes = torch.stack([batch.rewards[sources], ends], dim=1)
    is_number = torch.tensor(log.schema.category_counts[:width]) == 0
    return is_number & ~linked_columns(now, after, taken, outcomes, tuning)
