"""A learned model: from states and actions to next states, terminations and amounts."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from tdformer.logs.columns.states import StateSchema
from tdformer.logs.formulas.formula import Formula
from tdformer.networks.ensemble import Ensemble
from tdformer.transitions.actions import ContinuousActions
from tdformer.transitions.scaling import Warp
from tdformer.world.base import ALL_MEMBERS, Model, ModelState, Starts, Step
from tdformer.world.learned.amounts import Payments, Scatter
from tdformer.world.learned.closed_form import ClosedForm
from tdformer.world.learned.endings import Endings
from tdformer.world.learned.gradients import advanced, formula_with_slopes
from tdformer.world.learned.inputs import Inputs, mixed, with_move
from tdformer.world.learned.moves import Moves, Outputs
from tdformer.world.learned.script import Misses, Script, following_lines
from tdformer.world.learned.terms import Terms, readings_of
from tdformer.world.steps import Steps

_RANGE_MARGIN = 0.25  # of a column's logged range: so far out, the log says nothing
_LINEAR_MARGIN = 10.0  # but a linear model may be followed this far, as when a loop is unstable


@dataclass(frozen=True, eq=False)
class LearnedState(ModelState):
    """A learned model remembers a little of each run, and which members it follows.

    Attributes:
        past: what it reads of earlier steps, (N, p).
        member: the one that it follows, or `ALL_MEMBERS`.
        mixture: the weight that this gives each member, (N, members).
        line: where it is in the model's script.
    """

    past: Tensor
    member: Tensor
    mixture: Tensor
    line: Tensor


@dataclass(frozen=True, eq=False, kw_only=True)
class LearnedModel(Model):
    """It carries all the scaling that it was fitted with.

    Only the latest observation in a state moves as it has learned. Any history and clocks there
    follow by the `schema`. Moves are in warped columns, in which no outlier dominates.

    A step passes gradients back to continuous actions, so that a policy can be trained through it.

    Attributes:
        low, high: the range of the logged observations.
        ongoing, final: what the steps pay that go on, and that terminate. None for no amounts.
        transitions: the number that it was fitted to.
        formulas: for each amount, one that gives it exactly, or None if it is learned.
        terms: likewise, those that were found to give it.
        script: it needs one if it has exogenous columns. See `along`.
        stretch: multiplies each member's departure from their mean. See `in_doubt`.
    """

    schema: StateSchema
    inputs: Inputs
    moves: Moves
    low: Tensor
    high: Tensor
    endings: Endings = field(default_factory=Endings)
    ongoing: Payments | None = None
    final: Payments | None = None
    transitions: int
    formulas: tuple[Formula | None, ...] = ()
    terms: tuple[Terms | None, ...] = ()
    script: Script | None = None
    stretch: float = 1.0

    @property
    def members(self) -> int:
        return self.moves.predictor.members

    @property
    def is_closed_form(self) -> bool:
        return isinstance(self.moves.predictor, ClosedForm)

    @property
    def holds_beyond_log(self) -> bool:
        """Tell whether it is a closed form whose errors are of one size in all logged states."""
        predictor = self.moves.predictor
        return isinstance(predictor, ClosedForm) and predictor.scales is None

    @property
    def networks(self) -> dict[str, Ensemble]:
        """Return its ensembles by the names under which they were trained."""
        named = {"dynamics": self.moves.predictor, "endings": self.endings.network}
        if self.ongoing and self.final:
            named |= self.ongoing.networks("") | self.final.networks("last ")
        return {name: x for name, x in named.items() if isinstance(x, Ensemble)}

    @property
    def exogenous(self) -> Tensor:
        """Return the places of those columns in an observation."""
        return self.moves.columns.exogenous

    @property
    def recalls(self) -> bool:
        """Tell whether it reads the action before."""
        return self.inputs.recalls

    @property
    def work(self) -> int:
        """Return about how many multiplications one member takes for a step."""
        return self.moves.predictor.weights_per_member

    @property
    def scatters(self) -> tuple[Scatter, Scatter]:
        """Return how rewards lie around their means, on steps that go on and on those that end."""
        assert self.ongoing
        assert self.final
        return self.ongoing.scatter, self.final.scatter

    @property
    def reads_time(self) -> bool:
        """Tell whether it has lags or exogenous columns, so that the state alone does not do."""
        return bool(self.inputs.lags) or len(self.exogenous) > 0

    def knows_exactly(self, amount: int) -> bool:
        """Tell whether a formula or exact terms give that amount."""
        terms = self.terms[amount] if self.terms else None
        return bool(self.formulas and self.formulas[amount]) or bool(terms and terms.is_exact)

    def along(self, steps: Steps, replays: bool = False) -> "LearnedModel":
        """Return the model whose runs follow those steps in time, from the rows where they start.

        Exogenous columns take their logged values. If it `replays`, the other numbers and the
        amounts meet what the model missed on the logged step, in place of drawn noise.
        """
        columns = self.exogenous
        now, after = (self.latest(x)[:, columns] for x in (steps.states, steps.next_states))
        script = Script(
            following=following_lines(steps.steps_before, steps.steps_after, now, after),
            exogenous=after,
            misses=self._misses(steps) if replays else None,
        )
        return replace(self, script=script)

    def with_less_noise(self, share: float) -> "LearnedModel":
        """Return the model whose learned numbers meet only that share of their noise or misses."""
        noise, script = self.moves.noise, self.script
        if share == 1 or noise is None:
            return self
        if script and (misses := script.misses):
            script = replace(script, misses=replace(misses, learned=share * misses.learned))
        moves = replace(self.moves, noise=replace(noise, learned=share * noise.learned))
        return replace(self, moves=moves, script=script)

    def in_doubt(self) -> "LearnedModel":
        """Return the model whose members are as far apart as fits to other logs would be.

        Those of a closed form share all but one fold, so they are nearer by the jackknife's factor.
        """
        return replace(self, stretch=(self.members - 1) ** 0.5) if self.is_closed_form else self

    def with_wider_rewards(self) -> "LearnedModel":
        """Let a learned reward pass its logged range by half, so that its gradient does too."""
        assert self.ongoing
        reward = self.ongoing.reward
        margin = (reward.high - reward.low) / 2
        wider = replace(reward, low=reward.low - margin, high=reward.high + margin)
        return replace(self, ongoing=replace(self.ongoing, reward=wider))

    def reset(self, starts: Starts, member: Tensor | None = None) -> LearnedState:
        if member is None:
            member = torch.full((len(starts),), ALL_MEMBERS)
        return LearnedState(
            observations=starts.states,
            past=self.inputs.pasts_at(starts),
            member=member,
            mixture=self._mixtures[member],
            line=torch.zeros_like(member) if starts.rows is None else starts.rows,
        )

    def step(self, state: ModelState, actions: Tensor, draws: Tensor | None) -> Step:
        assert isinstance(state, LearnedState)
        inputs = self.inputs(state.observations, actions, state.past)
        each_member = self._predicted(inputs)
        outputs = Outputs.split(mixed(each_member, state.mixture), self.moves.columns)
        now = self.latest(state.observations)
        unbounded = self._next_observations(state, outputs, now, draws)
        after = unbounded.clamp(*self._followed_range)

        recent = inputs[:, : self.inputs.recent_width]
        ongoing = self._ongoing_amounts(recent, now, after, state.mixture)
        if self.script and self.script.misses and draws is not None:
            ongoing = ongoing + self.script.misses.amounts[state.member, state.line]
        ending, final = now.new_zeros(len(now)), ongoing
        if self.endings.can_end and self.final:
            with_expected_move = with_move(recent, outputs.location)
            expected = self.expected_states(outputs, state.observations)
            ending = self.endings(with_expected_move, expected, state.mixture)
            final = self.final(with_expected_move, state.mixture)
        left_range = (unbounded.clamp(*self._known_range) != unbounded).any(dim=1)
        next_state = self._advanced(state, actions, after)
        if any(self.formulas) or any(self.terms):
            exact = self._exact(state.observations, state.past, actions, next_state.observations)
            left_range |= ~exact.isfinite().all(dim=1)  # a formula may have no value there
            exact = exact.nan_to_num(0, 0, 0)
            ongoing, final = ongoing + exact, final + exact
        return Step(
            next_state=next_state,
            ending=ending,
            ongoing=ongoing,
            final=final,
            left_range=left_range,
            disagreement=self.moves.disagreement(each_member),
        )

    def latest(self, states: Tensor) -> Tensor:
        """Return the latest observation in each state, in warped columns."""
        return self._warp(states[:, : self.schema.width])

    def expected_states(self, outputs: Outputs, states: Tensor) -> Tensor:
        """Return what endings depend on: the expected next observation, and any clocks."""
        clocks = states[:, self.schema.width * self.schema.history :]
        return torch.cat([self.moves.expected(outputs, self.latest(states)), clocks], dim=1)

    def _exact(self, states: Tensor, past: Tensor, actions: Tensor, next_states: Tensor) -> Tensor:
        """Return the amounts that have formulas or terms, with 0 for the others, (N, amounts)."""
        exact = states.new_zeros(len(states), len(self.formulas))
        if any(self.terms):
            width, changes = self.schema.width, self.inputs.action_changes(actions, past)
            readings = readings_of(states[:, :width], actions, next_states[:, :width], changes)
        for amount, terms in enumerate(self.terms):
            if terms:
                # Rollouts that do not follow the log are checked by TD, within its range.
                exact[:, amount] = terms(readings, extrapolating=self.script is not None)
        for amount, formula in enumerate(self.formulas):
            if formula:
                exact[:, amount] = self._by_formula(formula, states, actions)
        return exact

    def _by_formula(self, formula: Formula, states: Tensor, actions: Tensor) -> Tensor:
        space = self.inputs.actions
        if not actions.requires_grad:
            return torch.tensor(formula.of(self.schema, states.numpy(), space.as_logged(actions)))
        assert isinstance(space, ContinuousActions)
        low, high = self._warp.undone(torch.stack([self.low, self.high]))
        sizes = torch.cat([high - low, space.spread])
        return formula_with_slopes(formula, self.schema, states, actions, sizes)

    def _predicted(self, inputs: Tensor) -> Tensor:
        """Return the members' outputs, (members, N, outputs), on the CPU."""
        return self.moves.predictor(inputs).cpu()

    def _next_observations(
        self, state: LearnedState, outputs: Outputs, now: Tensor, draws: Tensor | None
    ) -> Tensor:
        script = self.script
        if draws is None:
            after = self.moves.typical(outputs, now)
        elif script and script.misses:
            learned = script.misses.learned[state.member, state.line]
            plain = script.misses.plain[state.member, state.line]
            after = self.moves.replayed(outputs, now, draws, learned, plain)
        else:
            # A single member meets the residuals in full, so its runs show how much that matters.
            in_full = (state.member != ALL_MEMBERS).float()
            after = self.moves.drawn(outputs, now, draws, in_full)
        if len(exogenous := self.exogenous):
            assert script
            after.index_copy_(1, exogenous, script.exogenous.index_select(0, state.line))
        return after

    def _ongoing_amounts(
        self, recent: Tensor, now: Tensor, after: Tensor, mixture: Tensor
    ) -> Tensor:
        if not self.ongoing:
            return now[:, :0]
        return self.ongoing(with_move(recent, self.moves.columns.move(now, after)), mixture)

    def _advanced(self, state: LearnedState, actions: Tensor, after: Tensor) -> LearnedState:
        observations = self._warp.undone(after)
        if state.observations.shape != observations.shape:
            observations = advanced(self.schema, state.observations, observations)
        return LearnedState(
            observations=observations,
            past=self.inputs.past_after(state.past, state.observations, actions, observations),
            member=state.member,
            mixture=state.mixture,
            line=self.script.following[state.line] if self.script else state.line,
        )

    def _misses(self, steps: Steps) -> Misses:
        columns = self.moves.columns
        past = self.inputs.pasts_at(Starts.logged(steps, torch.arange(len(steps))))
        inputs = self.inputs(steps.states, steps.actions, past)
        now, after = self.latest(steps.states), self.latest(steps.next_states)
        locations = Outputs.split(self._predicted(inputs), columns).location
        locations = torch.cat([locations, locations.mean(dim=0, keepdim=True)])
        recent = inputs[:, : self.inputs.recent_width]
        amounts = [
            self._ongoing_amounts(recent, now, after, mixture.expand(len(steps), -1))
            for mixture in self._mixtures
        ]
        logged = steps.amounts[:, : amounts[0].shape[1]]
        if any(self.formulas) or any(self.terms):
            logged = logged - self._exact(steps.states, past, steps.actions, steps.next_states)
        return Misses(
            learned=columns.learned.standardised(now, after) - locations,
            plain=columns.plain.standardised(now, after).expand(len(locations), -1, -1),
            amounts=logged - torch.stack(amounts),
        )

    @cached_property
    def _mixtures(self) -> Tensor:
        """Return the weights of each single member, and last, for `ALL_MEMBERS`, of their mean."""
        mean = torch.full((1, self.members), 1 / self.members)
        return torch.cat([mean.lerp(torch.eye(self.members), self.stretch), mean])

    @cached_property
    def _known_range(self) -> tuple[Tensor, Tensor]:
        return self._with_margin(_RANGE_MARGIN)

    @cached_property
    def _followed_range(self) -> tuple[Tensor, Tensor]:
        return self._with_margin(_LINEAR_MARGIN if self.is_closed_form else _RANGE_MARGIN)

    def _with_margin(self, share: float) -> tuple[Tensor, Tensor]:
        margin = share * (self.high - self.low)
        return self.low - margin, self.high + margin

    @cached_property
    def _warp(self) -> Warp:
        return self.inputs.scaler.warp.among_first(self.schema.width)
