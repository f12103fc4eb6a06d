"""The model of a plant: the world's closed form, with rewards and endings that need no network.

Its runs follow the agent's own steps in time, and meet the disturbances that those met.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from tdformer.control.agent.experience import Experience
from tdformer.control.agent.learner import MOST_ROWS
from tdformer.transitions.scaling import Scaler
from tdformer.world.attention.endings import Endings
from tdformer.world.attention.smoothing import Smooth, adapted_head
from tdformer.world.base import Model, ModelState, Starts, Step
from tdformer.world.learned.inputs import Inputs, Lags
from tdformer.world.learned.material import Material
from tdformer.world.learned.model import LearnedModel, LearnedState
from tdformer.world.learned.moves import Noise
from tdformer.world.learned.searching import Search
from tdformer.world.learned.terms import Terms, readings_of

# From what `readings_of` returns to rewards, (N,).
Reward = Callable[[Tensor], Tensor]

_EXACT = 1e-4  # of the rewards' variance
_SCEPTICAL_LAGS = Lags(states=2, actions=16)
_REWARD_KEYS = 200
_REWARD_ROUNDS = 3
_REWARD_ROWS = 3000


@dataclass(frozen=True, eq=False, kw_only=True)
class PlantModel(Model):
    """Observations and actions are in the task's units. The `endings` read the `scaler`'s."""

    moves: LearnedModel
    reward: Reward
    endings: Endings
    scaler: Scaler

    @classmethod
    def fit(
        cls,
        material: Material,
        experience: Experience,
        earlier_terms: Terms | None,
        rng: np.random.Generator,
    ) -> "PlantModel":
        """The `material` is the latest of the experience, which also has the terminations."""
        readings = _readings(material)
        terms = earlier_terms
        if not _still_hold(terms, readings, material):
            (terms,) = material.terms
        # A reward of unknown form may charge for changing the action.
        first_change = readings.shape[1] - material.steps.actions.shape[1]
        inputs = replace(material.inputs, recalls=not terms or terms.reads_any_from(first_change))
        reward = terms or _smooth_reward(material, readings, rng)
        return cls(
            moves=_replaying_moves(material, inputs, lags=None, rng=rng),
            reward=reward,
            endings=_endings(experience, material, reward, rng),
            scaler=material.spaces.scaler,
        )

    @property
    def members(self) -> int:
        return self.moves.members

    @property
    def terms(self) -> Terms | None:
        return self.reward if isinstance(self.reward, Terms) else None

    def sceptical(self, material: Material, rng: np.random.Generator) -> "PlantModel":
        """Return a model in which an action may affect every column, and may do so late.

        A search among few steps has no room for a long dead time. It then finds that the actions do
        nothing, and its members all agree on that.
        """
        material = Material(material.steps, replace(material.spaces, exogenous=()))
        inputs = replace(self.moves.inputs, lags=Lags(), changes=None)
        return replace(self, moves=_replaying_moves(material, inputs, _SCEPTICAL_LAGS, rng))

    def reset(self, starts: Starts, member: Tensor | None = None) -> LearnedState:
        return self.moves.reset(starts, member)

    def step(self, state: ModelState, actions: Tensor, draws: Tensor | None) -> Step:
        assert isinstance(state, LearnedState)
        step = self.moves.step(state, actions, draws)
        after = step.next_state.observations
        changes = self.moves.inputs.action_changes(actions, state.past)
        rewards = self.reward(readings_of(state.observations, actions, after, changes))[:, None]
        ending, payoffs = self.endings(self.scaler(after).float())
        final = rewards + payoffs[:, None]
        return replace(step, ending=ending.double(), ongoing=rewards, final=final)


def _replaying_moves(
    material: Material, inputs: Inputs, lags: Lags | None, rng: np.random.Generator
) -> LearnedModel:
    """With no `lags`, they are found."""
    model = Search(material, inputs, lags=lags, rng=rng).best()
    rows = material.going_on
    outputs = model.moves.predictor(model.inputs.of_steps(material.steps, rows))
    noise = Noise.fit(material.columns, outputs, *material.observations_at(rows), rng)
    model = replace(model, moves=replace(model.moves, noise=noise))
    return model.along(material.steps, replays=True)


def _readings(material: Material) -> Tensor:
    """Return what a reward may depend on, at each step."""
    steps, spaces = material.steps, material.spaces
    recalling = Inputs(spaces.scaler, spaces.actions, recalls=True)
    past = recalling.pasts_at(Starts.logged(steps, torch.arange(len(steps))))
    changes = recalling.action_changes(steps.actions, past)
    return readings_of(steps.states, steps.actions, steps.next_states, changes)


def _still_hold(terms: Terms | None, readings: Tensor, material: Material) -> bool:
    """Terms that gave later steps' rewards too are worth more than a new search's."""
    if not terms:
        return False
    rewards = material.steps.amounts[:, 0]
    return bool((terms(readings) - rewards).square().mean() < _EXACT * rewards.var())


def _smooth_reward(material: Material, readings: Tensor, rng: np.random.Generator) -> Reward:
    """Return a kernel regression, for a reward whose terms were not recovered."""
    steps = material.steps
    rows = torch.from_numpy(rng.permutation(len(steps))[:_REWARD_ROWS])
    width = steps.states.shape[1]
    first_after = width + steps.actions.shape[1]

    def with_moves(readings: Tensor) -> Tensor:
        """The next observation is much like this one, and only their difference is news."""
        readings = readings.clone()
        readings[:, first_after : first_after + width] -= readings[:, :width]
        return readings

    scaler = Scaler.standardising(with_moves(readings))
    standardised = scaler(with_moves(readings[rows]))
    rewards = steps.amounts[rows]
    heads = adapted_head(standardised, rewards, keys=_REWARD_KEYS, rounds=_REWARD_ROUNDS, rng=rng)
    smooth = Smooth.fit(heads, standardised, rewards)
    best = rewards.max()  # a plan must not count on more than was ever paid
    return lambda readings: smooth(scaler(with_moves(readings)))[:, 0].minimum(best)


def _endings(
    experience: Experience, material: Material, reward: Reward, rng: np.random.Generator
) -> Endings:
    """A termination's payoff is what it paid beyond the `reward` of a step that goes on."""
    steps = experience.fields(experience.table[-MOST_ROWS:])
    now = torch.from_numpy(steps.observations)
    actions = torch.from_numpy(steps.actions)
    after = torch.from_numpy(steps.next_observations)
    after = now.where(after.isnan(), after)
    expected = reward(readings_of(now, actions, after, torch.zeros_like(actions)))
    payoffs = torch.from_numpy(steps.rewards) - expected
    terminated = torch.from_numpy(steps.terminated > 0)
    return Endings.fit(material.spaces.scaler(after).float(), terminated, payoffs.float(), rng)
