"""The model of a log: from states and actions to rewards, terminations and next states."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from tdformer.evaluation.dynamics.columns import Numbers, correlations, linked_columns
from tdformer.evaluation.dynamics.moves import Dynamics
from tdformer.evaluation.dynamics.networks import Ensemble, Problem, Train, Trainer
from tdformer.evaluation.dynamics.outcomes import Endings, Rewards, Scatter, mixed
from tdformer.logs.columns.states import StateSchema
from tdformer.settings.arguments import Settings
from tdformer.settings.tuning import Tuning
from tdformer.td.scan import accumulate
from tdformer.transitions import weighted
from tdformer.transitions.actions import ActionSpace
from tdformer.transitions.batch import Batch
from tdformer.transitions.log import Log
from tdformer.transitions.scaling import Scaler
from tdformer.transitions.survey import Range

_LARGEST_INPUT = 100.0
_FADING = 0.7  # the sum then has a variance of about 1


class Step(NamedTuple):
    """A step is what the model makes of some states and actions.

    `states` follow if the episode goes on. Those that `left` the range were kept in it.

    `ongoing` has the mean of each amount if the episode goes on, and `final` if it ends.
    """

    ongoing: Tensor
    final: Tensor
    ending: Tensor
    states: Tensor
    left: Tensor
    disagreement: Tensor

    @property
    def amounts(self) -> Tensor:
        return (1 - self.ending[:, None]) * self.ongoing + self.ending[:, None] * self.final


# The inputs, amounts and folds of the steps that go on, and then of those that end an episode.
_Lessons = list[tuple[Tensor, Tensor, Tensor]]


@dataclass(frozen=True, eq=False)
class Inputs:
    """`Inputs` turn states and actions into what the networks read, on their device.

    If it `recalls`, they read the action before too, and a fading sum of those before that. This
    shows a lag, a hidden velocity, or what was done since a measurement.
    """

    scaler: Scaler
    actions: ActionSpace
    device: torch.device
    recalls: bool = False

    def __call__(self, states: Tensor, actions: Tensor, last: Tensor) -> Tensor:
        parts = [self.scaler(states), self.actions.standardised(actions), last]
        return torch.cat(parts, 1).clamp_(-_LARGEST_INPUT, _LARGEST_INPUT).float().to(self.device)

    def last_actions(self, batch: Batch, tokens: Tensor) -> Tensor:
        """Return what the networks recall at those tokens. It is 0 at the start of a run."""

        def every() -> Tensor:
            follows = (batch.discounts.roll(1) > 0).double()
            last = self.actions.standardised(batch.actions).roll(1, dims=0) * follows[:, None]
            before = _FADING * last.roll(1, dims=0) * follows[:, None]
            return torch.cat([last, accumulate(before, _FADING * follows)], dim=1).float()

        if not self.recalls:
            return batch.states.new_zeros(len(tokens), 0)
        return batch.remembered("last actions", every)[tokens].double()

    def width(self, batch: Batch) -> int:
        state, action = self.scaler(batch.states[:1]), self.actions.standardised(batch.actions[:1])
        return state.shape[1] + action.shape[1] * (1 + 2 * self.recalls)

    def then(self, last: Tensor, actions: Tensor) -> Tensor:
        """Return what the networks recall one step later."""
        if not self.recalls:
            return last
        earlier = _FADING * last.unflatten(1, (2, -1)).sum(dim=1)
        return torch.cat([self.actions.standardised(actions), earlier], dim=1)


@dataclass(frozen=True, eq=False)
class Model:
    """The model is four ensembles, of which each member has not seen one fold.

    Attributes:
        paying: the means of the steps that go on and of those that end: for the reward, and in
            networks of their own, which leave the reward's as they are, for any further outcomes.
        scatter: the reward's noise in those two kinds of step.
        range: of the logged observations, with a margin. Like the moves, it is in warped columns.
        leaving_ends: to leave it counts as a termination. So it does where episodes can end and
            going on pays, since a failure that the log never shows looks like this.
        transitions: the number that it was fitted to.
    """

    schema: StateSchema
    inputs: Inputs
    moves: Dynamics
    endings: Endings
    paying: list[list[Rewards]]
    scatter: list[Scatter]
    range: Range
    leaving_ends: bool
    transitions: int

    @classmethod
    def fit(cls, batch: Batch, log: Log, scaler: Scaler, trainer: Trainer) -> "Model":
        """Fit the model. It recalls the action before if the errors of a first one go with that."""
        assert log.actions
        settings, tuning = trainer.settings, trainer.settings.tuning
        idle = _idle(replace(batch, states=scaler.warp(batch.states)), log, tuning)
        unread = pad(idle.repeat(log.schema.history), (0, len(log.schema.clocks)))
        inputs = Inputs(scaler[~unread[scaler.column]], log.actions, settings.device)
        # A small log is short of rows, and a large one of time: fewer members then get more steps.
        rows, cells = len(batch.sources), len(batch.sources) * int((~idle).sum())
        is_large = rows > tuning.pool_rows and cells >= tuning.wide_from and all(log.can_hold_out)
        members = tuning.few_members if is_large else tuning.folds
        fitted = partial(cls._fit, batch, idle, log, members)
        either = [inputs, replace(inputs, recalls=True)]
        earlier = trainer.known("dynamics")
        for known in (x for x in either if earlier and x.width(batch) == earlier.network.width):
            return cls._with_outcomes(*fitted(known, trainer), trainer)
        brief = replace(tuning, training=(tuning.trial,) * 2, short_training=tuning.trial)
        first = fitted(inputs, Trainer(replace(settings, tuning=brief)) if is_large else trainer)
        recalls = first[0]._last_action_matters(batch, settings)
        last = fitted(either[recalls], trainer) if recalls or is_large else first
        return cls._with_outcomes(*last, trainer)

    @property
    def members(self) -> int:
        return self.moves.network.members

    def step(
        self, states: Tensor, actions: Tensor, last: Tensor, mixture: Tensor, uniform: Tensor
    ) -> Step:
        """Take one step from each state.

        `mixture` weighs the members for each state, (members, N). `uniform` are draws, (N,).

        A single member gets the residuals in full, so that its rollouts show how much that matters.
        """
        read, warp = self.inputs(states, actions, last), self.inputs.scaler.warp
        now, clocks = warp(states)[:, : self.schema.width], _clocks(states, self.schema)
        each = self.moves.network(read).cpu()
        outputs = mixed(each, mixture)
        usual = _with(read, outputs[:, : len(self.moves.learned.columns)])
        expected = torch.cat([self.moves.expected(outputs, now), clocks], dim=1)
        ending = self.endings(usual, expected, mixture)
        drawn = self.moves.drawn(outputs, now, uniform, mixture.amax(dim=0) == 1)
        kept = drawn.clamp(self.range.low, self.range.high)
        raw = warp.among_first(self.schema.width).undone(kept)
        after = torch.from_numpy(self.schema.advanced(states.numpy(), raw.numpy()))
        made = _with(read, self.moves.move(now, kept))
        ongoing = torch.cat([x(made, mixture) for x, _ in self.paying], dim=1)
        final = torch.cat([x(usual, mixture) for _, x in self.paying], dim=1)
        left = (kept != drawn).any(dim=1)
        return Step(ongoing, final, ending, after, left, self.moves.disagreement(each))

    def held_out(self, batch: Batch, tokens: Tensor, settings: Settings) -> Step:
        """Return what the member that was not trained on a token's fold makes of it.

        There must be one.
        """
        rng, steps = settings.rng(14), []
        for part in tokens.split(settings.tuning.probes):
            mixture = torch.eye(self.members).float()[:, batch.fold_of(part)]
            given = batch.states[part], batch.actions[part], self.inputs.last_actions(batch, part)
            steps.append(self.step(*given, mixture, torch.from_numpy(rng.random(len(part)))))
        return Step(*map(torch.cat, zip(*steps, strict=True)))

    @classmethod
    def _fit(
        cls, batch: Batch, idle: Tensor, log: Log, members: int, inputs: Inputs, trainer: Trainer
    ) -> tuple["Model", _Lessons]:
        def train_moves(problem: Problem, learned: Numbers) -> Ensemble:
            if members < tuning.folds and (runs := _runs(batch, members, tuning)) is not None:
                problem = replace(problem, judge=partial(_replayed, batch, runs, inputs, learned))
            return train(problem)

        settings, train = trainer.settings, partial(trainer, members=members)
        tuning, sources, width = settings.tuning, batch.sources, log.schema.width
        count = max(len(sources), min(8 * len(sources), tuning.sample_rows))
        sources = weighted.in_proportion(batch, sources, count)
        states, ends = batch.states[sources], batch.discounts[sources] == 0
        read = inputs(states, batch.actions[sources], inputs.last_actions(batch, sources))
        warp = inputs.scaler.warp.among_first(width)
        now, fold = warp(states[:, :width]), batch.fold_of(sources)
        # If nothing ever goes on, the next state does not matter, and stays as it is.
        going = (~ends | ends.all()).nonzero()[:, 0]
        after = warp(batch.states[(sources + ~ends)[going], :width])
        names = [bool(x) or log.has_ids(tuning) for x in log.schema.category_counts[:width]]
        kinds = idle, names, bool(log.schema.fields[0].usual)
        moves = Dynamics.fit(
            read[going], now[going], after, fold[going], *kinds, train_moves, settings
        )

        parts = read.split(tuning.probes)
        outputs = torch.cat([moves.network(part).mean(dim=0).cpu() for part in parts])
        usual, paid = _with(read, outputs[:, : len(moves.learned.columns)]), batch.amounts[sources]
        expected = torch.cat([moves.expected(outputs, now), _clocks(states, log.schema)], dim=1)
        endings = Endings.fit(usual, expected, ends, fold, train, tuning)
        made, last = _with(read[going], moves.move(now[going], after)), ends.nonzero()[:, 0]
        lessons = [
            (made, paid[going] * ~ends[going, None], fold[going]),
            (usual[last], paid[last], fold[last]),
        ]
        rewards = _fitted("rewards", slice(1), lessons, train, tuning)
        scatter = [
            Scatter.of(own, x, y[:, 0], folds, tuning)
            for own, (x, y, folds) in zip(rewards, lessons, strict=True)
        ]
        low, high = warp(torch.stack([log.totals.states.low, log.totals.states.high])[:, :width])
        margin = tuning.range_margin * (high - low)
        known = Range(low - margin, high + margin)
        pays = bool(rewards[0].mean < 0 if log.is_cost else rewards[0].mean > 0)
        parts = log.schema, inputs, moves, endings, [rewards], scatter, known
        return cls(*parts, log.totals.terminates and pays, len(batch.sources)), lessons

    def _with_outcomes(self, lessons: _Lessons, trainer: Trainer) -> "Model":
        if lessons[0][1].shape[1] == 1:
            return self
        train, tuning = partial(trainer, members=self.members), trainer.settings.tuning
        outcomes = _fitted("outcomes", slice(1, None), lessons, train, tuning)
        return replace(self, paying=[*self.paying, outcomes])

    def _last_action_matters(self, batch: Batch, settings: Settings) -> bool:
        """Tell whether the last action goes with the held-out errors of any output."""
        tuning, width = settings.tuning, self.schema.width
        tokens = (batch.is_source & (batch.discounts.roll(1) > 0)).nonzero()[:, 0]
        tokens = tokens[tokens < batch.fold_edges[self.members]]
        if not len(tokens := tokens[:: len(tokens) // tuning.pool_rows + 1]):
            return False
        made, going_on = self.held_out(batch, tokens, settings), batch.discounts[tokens] > 0
        real, imagined = map(
            self.inputs.scaler.warp, (batch.states[tokens + going_on], made.states)
        )
        moves = (real - imagined)[:, :width] * going_on[:, None]
        errors = [moves, batch.rewards[tokens] - made.amounts[:, 0]]
        last = self.inputs.actions.standardised(batch.actions[tokens - 1])
        strongest = float(correlations(last, torch.column_stack(errors)).abs().max())
        # A large log's trial model is rough, and its errors go a little with anything.
        least = tuning.least_lag * (self.members < tuning.folds)
        return strongest > max(least, tuning.link_errors / len(tokens) ** 0.5)


def _fitted(
    name: str, amounts: slice, lessons: _Lessons, train: Train, tuning: Tuning
) -> list[Rewards]:
    return [
        Rewards.fit(kind + name, inputs, paid[:, amounts], fold, train, tuning)
        for kind, (inputs, paid, fold) in zip(("", "last "), lessons, strict=True)
    ]


def _runs(batch: Batch, members: int, tuning: Tuning) -> Tensor | None:
    """Return evenly spaced tokens of each member's fold, with `replayed_steps` after them."""
    tokens, edges = torch.arange(len(batch)), batch.fold_edges[: members + 1]
    is_long = batch.stops(tokens) - tokens >= tuning.replayed_steps
    each = [tokens[a:b][is_long[a:b]] for a, b in pairwise(edges)]
    if min(map(len, each)) < tuning.batch_rows:
        return None
    firsts = [x[torch.linspace(0, len(x) - 1, tuning.batch_rows).long()] for x in each]
    return torch.stack(firsts).flatten()[:, None] + torch.arange(tuning.replayed_steps + 1)


def _replayed(
    batch: Batch, runs: Tensor, inputs: Inputs, learned: Numbers, network: Ensemble
) -> Tensor:
    """Return each member's loss after it has followed the logged actions of its `runs`."""
    warp, columns, members = inputs.scaler.warp, learned.columns, network.members
    states, last = batch.states[runs[:, 0]], inputs.last_actions(batch, runs[:, 0])
    for tokens in runs.T[:-1]:
        read = inputs(states, batch.actions[tokens], last).unflatten(0, (members, -1))
        after = warp(batch.states[tokens + 1]).clone()
        outputs = network(read).flatten(0, 1)[:, : len(columns)].cpu()
        after[:, columns] = learned.restored(warp(states), outputs)
        states, last = warp.undone(after), inputs.last_actions(batch, tokens + 1)
    errors = (warp(states) - warp(batch.states[runs[:, -1]]))[:, columns] / learned.spread
    by_column = errors.abs().log1p().unflatten(0, (members, -1)).mean(dim=1)
    losses: Tensor = by_column.clamp(min=1e-30).log().sum(dim=1).div(max(len(columns), 1) ** 0.5)
    return losses.to(network.layers[0])


def _with(inputs: Tensor, move: Tensor) -> Tensor:
    return torch.cat([inputs, move.clamp(-_LARGEST_INPUT, _LARGEST_INPUT).to(inputs)], dim=1)


def _clocks(states: Tensor, schema: StateSchema) -> Tensor:
    return states[:, schema.width * schema.history :]


def _idle(batch: Batch, log: Log, tuning: Tuning) -> Tensor:
    """Flag the idle numbers of an observation."""
    sources, width = batch.sources, log.schema.width
    if width < tuning.screened_from:
        return torch.zeros(width, dtype=torch.bool)
    ends = batch.discounts[sources] == 0
    now, after = batch.states[sources, :width], batch.states[sources + ~ends, :width]
    assert log.actions
    taken = log.actions.standardised(batch.actions[sources])
    outcomes = torch.column_stack([batch.amounts[sources], ends])
    is_number = torch.tensor(log.schema.category_counts[:width]) == 0
    return is_number & ~linked_columns(now, after, taken, outcomes, tuning)
