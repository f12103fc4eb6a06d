"""A learned model: from states and actions to next states, terminations and amounts."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from tdformer.logs.columns.states import StateSchema
from tdformer.networks.ensemble import Ensemble
from tdformer.transitions.scaling import Warp
from tdformer.world.base import ALL_MEMBERS, Model, ModelState, Starts, Step
from tdformer.world.learned.amounts import Payments
from tdformer.world.learned.endings import Endings
from tdformer.world.learned.inputs import Inputs, mixed, with_move
from tdformer.world.learned.moves import Moves, Outputs


@dataclass(frozen=True, eq=False)
class LearnedState(ModelState):
    """A learned model remembers a little of each run, and which members it follows.

    Attributes:
        past: what it recalls of earlier steps, (N, p).
        mixture: the weight of each member, (N, members).
        is_single: 1 for a run that follows one member, and 0 for one that follows their mean.
    """

    past: Tensor
    mixture: Tensor
    is_single: Tensor


@dataclass(frozen=True, eq=False, kw_only=True)
class LearnedModel(Model):
    """It carries all the scaling that it was fitted with.

    Only the latest observation in a state moves as it has learned. Any history and clocks there
    follow by the `schema`. Moves are in warped columns, in which no outlier dominates.

    Attributes:
        low, high: imagined observations stay within these, which lie a margin beyond the log's.
        ongoing, final: what the steps pay that go on, and that terminate. None for no amounts.
        transitions: the number that it was fitted to.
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

    @property
    def members(self) -> int:
        return self.moves.network.members

    @property
    def networks(self) -> dict[str, Ensemble]:
        """Return its ensembles by the names under which they were trained."""
        named = {"dynamics": self.moves.network, "endings": self.endings.network}
        if self.ongoing and self.final:
            named |= self.ongoing.networks("") | self.final.networks("last ")
        return {name: network for name, network in named.items() if network}

    def reset(self, starts: Starts, member: Tensor | None = None) -> LearnedState:
        if member is None:
            member = torch.full((len(starts),), ALL_MEMBERS)
        mean = torch.full((1, self.members), 1 / self.members)
        mixtures = torch.cat([torch.eye(self.members), mean])  # `ALL_MEMBERS` picks the last
        return LearnedState(
            observations=starts.states,
            past=self.inputs.pasts_at(starts),
            mixture=mixtures[member],
            is_single=(member != ALL_MEMBERS).float(),
        )

    def step(self, state: ModelState, actions: Tensor, draws: Tensor | None) -> Step:
        """A single member meets the residuals in full, so its runs show how much that matters."""
        assert isinstance(state, LearnedState)
        inputs = self.inputs(state.observations, actions, state.past).to(self._device)
        each_member = self.moves.network(inputs).cpu()
        outputs = Outputs.split(mixed(each_member, state.mixture), self.moves.columns)
        now = self.latest(state.observations)
        if draws is None:
            unbounded = self.moves.typical(outputs, now)
        else:
            unbounded = self.moves.drawn(outputs, now, draws, in_full=state.is_single)
        after = unbounded.clamp(self.low, self.high)

        ongoing = now[:, :0]
        if self.ongoing:
            move = self.moves.columns.move(now, after)
            ongoing = self.ongoing(with_move(inputs, move), state.mixture)
        ending, final = now.new_zeros(len(now)), ongoing
        if self.endings.can_end and self.final:
            with_expected_move = with_move(inputs, outputs.location)
            expected = self.expected_states(outputs, state.observations)
            ending = self.endings(with_expected_move, expected, state.mixture)
            final = self.final(with_expected_move, state.mixture)
        return Step(
            next_state=self._advanced(state, actions, after),
            ending=ending,
            ongoing=ongoing,
            final=final,
            left_range=(after != unbounded).any(dim=1),
            disagreement=self.moves.disagreement(each_member),
        )

    def latest(self, states: Tensor) -> Tensor:
        """Return the latest observation in each state, in warped columns."""
        return self._warp(states[:, : self.schema.width])

    def expected_states(self, outputs: Outputs, states: Tensor) -> Tensor:
        """Return what endings depend on: the expected next observation, and any clocks."""
        clocks = states[:, self.schema.width * self.schema.history :]
        return torch.cat([self.moves.expected(outputs, self.latest(states)), clocks], dim=1)

    def _advanced(self, state: LearnedState, actions: Tensor, after: Tensor) -> LearnedState:
        observations = self._warp.undone(after)
        if state.observations.shape != observations.shape:
            states = self.schema.advanced(state.observations.numpy(), observations.numpy())
            observations = torch.from_numpy(states)
        past = self.inputs.past_after(state.past, actions)
        return LearnedState(observations, past, state.mixture, state.is_single)

    @cached_property
    def _warp(self) -> Warp:
        return self.inputs.scaler.warp.among_first(self.schema.width)

    @cached_property
    def _device(self) -> torch.device:
        return self.moves.network.layers[0].device
