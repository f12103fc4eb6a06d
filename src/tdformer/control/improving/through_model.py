"""Train an actor by the gradient of its imagined returns, through the steps of a learned model.

Each update takes some runs T steps further. Their λ-returns are

    G_t = r_t + c_t ((1 − λ) V(s_{t+1}) + λ G_{t+1}),      G_T = V(s_T),

where r is the reward less a penalty where the model is unsure, and c is a discount times the chance
of going on. The actor climbs G, and a critic V learns G, to stand for all that comes later.

A model's small errors add up over a long run, and an actor would learn to live on them. So runs
last only a few updates before they start again from a logged step.
"""

import math
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from tdformer.control.improving.actor import Actor
from tdformer.control.improving.learners import ActorLearner, CriticLearner
from tdformer.control.improving.unsureness import Unsureness
from tdformer.evaluation.fit.fit import Fit
from tdformer.support.parallel import on_one_thread
from tdformer.support.progress import progress_bar
from tdformer.transitions.totals import episode_worth, steps_worth
from tdformer.world.base import ModelState, Starts
from tdformer.world.rollouts import Rollout

_RUNS = 64
_WINDOW = 8  # T at most; gradients through more steps of a chaotic process are mostly noise
_ROWS_PER_UPDATE = 4  # a small log's model has little more to teach
_TRACE = 0.9
_RESTARTED = 1 / 3  # of the runs, after each update
_LONGEST_REACH = 300  # of 1 / (1 − γ), the discounted number of steps that count
_CRITIC_ALONE = 0.05  # of the updates; an actor would unlearn what it knows from a blank critic
_OVERSHOOT = 0.2  # the weight of a squared output beyond the logged actions' range
_JITTER = 0.4  # of the logged actions' deviation; it lets a clipped action find its way back
_STREAM = 32


def can_train_through_model(fit: Fit) -> bool:
    """Tell whether the model passes gradients to the actions."""
    assert fit.log.actions
    return not (fit.log.actions.labels or fit.log.has_durations)


def trained_through_model(fit: Fit, first: Actor) -> Actor:
    """Train on from a `first` actor of continuous actions."""
    settings = fit.settings
    updates = min(settings.tuning.policy_updates, len(fit.process.rows) // _ROWS_PER_UPDATE)
    bar = progress_bar("Training a policy in the model", updates, settings.progress)
    with on_one_thread(), torch.enable_grad(), bar as advance:
        training = _Training(fit.clocked(on_policy=False), first)
        for update in range(updates):
            training.update(share_done=update / updates)
            advance(1)
    return training.actor.actor()


def lambda_returns(rewards: Tensor, discounts: Tensor, next_values: Tensor) -> Tensor:
    """Return G of each step. All are (T, N)."""
    later = next_values[-1]
    returns = []
    for step in reversed(range(len(rewards))):
        later = rewards[step] + discounts[step] * next_values[step].lerp(later, _TRACE)
        returns.append(later)
    return torch.stack(returns[::-1])


class _Window(NamedTuple):
    """A window is T steps of N runs. Its tensors are (T, N), but for these.

    Attributes:
        states: before each step and after the last, (T + 1, N, d).
        actions: (T, N, k).
    """

    states: Tensor
    actions: Tensor
    rewards: Tensor
    disagreement: Tensor
    going_on: Tensor

    @property
    def alive(self) -> Tensor:
        """Return the chance that each step is reached."""
        going_on = self.going_on.detach()
        return torch.vstack([torch.ones_like(going_on[0]), going_on[:-1].cumprod(dim=0)])


class _Training:
    def __init__(self, fit: Fit, first: Actor) -> None:
        process, settings = fit.process, fit.settings
        model = process.replaying_model if process.follows_log else process.drawing_model
        reach = min(steps_worth(settings.gamma, settings.stages), _LONGEST_REACH)
        episode = episode_worth(fit.log.totals, settings.gamma, settings.stages)
        self._discount = 1 - 1 / reach
        self._window_steps = max(math.ceil(min(episode, _WINDOW)), 1)
        self._rng = settings.rng(_STREAM)
        self._model = model.with_wider_rewards()
        self._steps = process.material.steps
        self._unsureness = Unsureness(process, self._rng)
        self.actor = ActorLearner(first, self._steps.actions)
        self._critic = CriticLearner(first, fit.log.schema, self._unsureness.reward_size, self._rng)
        self._jitter = _JITTER
        self._rollout = Rollout(
            self._model,
            self._fresh_runs(),
            act=self._jittered_actions,
            draw=lambda runs: torch.from_numpy(self._rng.random(len(runs))),
        )

    def update(self, share_done: float) -> None:
        """Take the runs one window further, and let all three networks learn from it."""
        trains_actor = share_done >= _CRITIC_ALONE
        pace = min(2 * (1 - share_done), 1)
        self._jitter = _JITTER * pace
        with torch.set_grad_enabled(trains_actor):
            window = self._next_window()
            returns = self._cautious_returns(window)
        visited = window.states[:-1].detach()
        if trains_actor:
            gain = (window.alive * returns).mean() / self._unsureness.reward_size
            loss = _OVERSHOOT * self.actor.overshoot(visited.flatten(0, 1)) - gain
            self.actor.layers.descend(loss, pace)
        self._critic.learn(visited, returns.detach(), window.alive, pace=1 - share_done / 2)
        self._unsureness.learn(visited.flatten(0, 1), window.actions.detach().flatten(0, 1))
        self._restart_some(window)

    def _jittered_actions(self, state: ModelState, runs: Tensor) -> Tensor:
        noise = self._rng.normal(0, self._jitter, (len(runs), self._steps.actions.shape[1]))
        return self.actor.act(state.observations, jitter=torch.from_numpy(noise).float())

    def _next_window(self) -> _Window:
        moments = list(islice(self._rollout, self._window_steps))
        steps = [moment.step for moment in moments]
        states = [moment.state.observations for moment in moments]
        return _Window(
            states=torch.stack([*states, self._rollout.state.observations]),
            actions=torch.stack([moment.actions for moment in moments]),
            rewards=torch.stack([step.amounts[:, 0] for step in steps]),
            disagreement=torch.stack([step.disagreement for step in steps]),
            going_on=1 - torch.stack([step.ending for step in steps]),
        )

    def _cautious_returns(self, window: _Window) -> Tensor:
        penalties = self._unsureness.penalties(
            states=window.states[:-1].flatten(0, 1),
            actions=window.actions.flatten(0, 1),
            disagreement=window.disagreement.flatten(),
        )
        return lambda_returns(
            rewards=window.rewards - penalties.view_as(window.rewards),
            discounts=self._discount * window.going_on,
            next_values=self._critic.values(window.states[1:]),
        )

    def _restart_some(self, window: _Window) -> None:
        stays = (1 - _RESTARTED) * window.going_on.detach().prod(dim=0)
        is_over = torch.from_numpy(self._rng.random(_RUNS)) >= stays
        is_over |= self._unsureness.is_lost(window.disagreement[-1])
        self._rollout.state = self._rollout.state.detached()
        self._rollout.restart(is_over, self._fresh_runs())

    def _fresh_runs(self) -> ModelState:
        """Each starts at any logged step, and follows one member of the ensemble."""
        rows = torch.from_numpy(self._rng.integers(len(self._steps), size=_RUNS))
        members = torch.from_numpy(self._rng.integers(self._model.members, size=_RUNS))
        return self._model.reset(Starts.logged(self._steps, rows), members)
