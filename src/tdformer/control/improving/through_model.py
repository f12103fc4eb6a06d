"""Train an actor by the gradient of its imagined returns, through the steps of a learned model.

Each update takes some runs T steps further. Their λ-returns are

    G_t = r_t + c_t ((1 − λ) V(s_{t+1}) + λ G_{t+1}),      G_T = V(s_T),

where r is the reward less a penalty where the model is unsure, and c is a discount times the chance
of going on. The actor climbs G, and a critic V learns G, to stand for all that comes later.

A model's errors add up over many steps, and a far-sighted actor learns to live on them. A
near-sighted one never finds a distant goal. So it is trained in stages that look ever further
ahead, and the best stage's actor is kept.
"""

import math
from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

import numpy as np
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

_RUNS = 128
_WINDOW = 8  # T at most; gradients through more steps of a chaotic process are mostly noise
_ROWS_PER_UPDATE = 4  # a small log's model has little more to teach
_TRACE = 0.9
_MOST_RESTARTED = 1 / 3  # of the runs after each update; else they last for about one reach

# A *reach* is the discounted number of steps that count, 1 / (1 − γ).
_LONGEST_REACH = 300
_STAGES = {10: 0.4, 20: 0.3, _LONGEST_REACH: 0.3}  # the most reach of each: its share of updates
_CRITIC_ALONE = 0.1  # of each stage; an actor would unlearn what it knows from a blank critic
_OVERSHOOT = 0.2  # the weight of a squared output beyond the logged actions' range

_LAST_SCORED_WEIGHT = 0.05  # of a step: its discount, times the chance that it is reached
_SCORED_PENALTIES = 1.5  # a gain that only just pays for its penalties is likely an error
_STREAM, _SCORING_STREAM = 32, 33


def can_train_through_model(fit: Fit) -> bool:
    """Tell whether the model passes gradients to the actions, and a bold policy can be judged.

    Replay takes what a linear model misses for disturbances, which come whatever the policy does.
    That suits a plant's long run. In a task's episodes they are often contacts, and a policy that
    is trained on replay learns to count on those without making them. No judge would notice.
    """
    assert fit.log.actions
    if fit.log.actions.labels or fit.log.has_durations:
        return False
    process = fit.clocked(on_policy=False).process
    return fit.log.is_long_run or not (process.follows_log and process.model.is_closed_form)


def trained_through_model(fit: Fit, first: Actor) -> Actor | None:
    """Train on from a `first` actor of continuous actions. Return None if that gains nothing."""
    settings = fit.settings
    updates = min(settings.tuning.policy_updates, len(fit.process.rows) // _ROWS_PER_UPDATE)
    bar = progress_bar("Training a policy in the model", updates, settings.progress)
    with on_one_thread(), torch.enable_grad(), bar as advance:
        training = _Training(fit.clocked(on_policy=False), first)
        actors = [first]
        for reach, share in _STAGES.items():
            actors.append(
                training.stage(min(reach, training.reach), round(share * updates), advance)
            )
        best = max(actors, key=training.score)
    return None if best is first else best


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
        is_lost: the model no longer knows what becomes of the run, (N,).
    """

    states: Tensor
    rewards: Tensor
    penalties: Tensor
    going_on: Tensor
    is_lost: Tensor

    @property
    def alive(self) -> Tensor:
        """Return the chance that each step is reached."""
        going_on = self.going_on.detach()
        return torch.vstack([torch.ones_like(going_on[0]), going_on[:-1].cumprod(dim=0)])


class _Training:
    def __init__(self, fit: Fit, first: Actor) -> None:
        process, settings = fit.process, fit.settings
        model = process.replaying_model if process.follows_log else process.drawing_model
        self.reach = min(steps_worth(settings.gamma, settings.stages), _LONGEST_REACH)
        episode = episode_worth(fit.log.totals, settings.gamma, settings.stages)
        self._window_steps = max(math.ceil(min(episode, _WINDOW)), 1)
        self._settings = settings
        self._rng = settings.rng(_STREAM)
        self._model = model.with_wider_rewards()
        self._steps = process.material.steps
        # A plant's runs need a logged past. A sample of a large log may have no start.
        rows = process.logged_starts.rows
        self._starts = Starts.logged(self._steps, rows) if len(rows) else Starts(fit.start_states)
        self._unsureness = Unsureness(process, self._rng)
        self._actor = ActorLearner(first, self._steps.actions)
        self._critic = CriticLearner(first, fit.log.schema, self._unsureness.reward_size, self._rng)

    def stage(self, reach: float, updates: int, advance: Callable[[int], None]) -> Actor:
        """Train for returns of that reach, at a falling pace, and return the actor."""
        rollout = self._rollout(self._fresh_runs(), self._actor.act, self._rng)
        restarted = min(_MOST_RESTARTED, _WINDOW / reach)
        for update in range(updates):
            window = self._update(rollout, discount=1 - 1 / reach, share_done=update / updates)
            stays = (1 - restarted) * window.going_on.detach().prod(dim=0)
            is_over = window.is_lost | (torch.from_numpy(self._rng.random(_RUNS)) >= stays)
            rollout.state = rollout.state.detached()
            rollout.restart(is_over, self._fresh_runs())
            advance(1)
        return self._actor.actor()

    @torch.no_grad()
    def score(self, actor: Actor) -> float:
        """Return an actor's cautious return from the log's starts. All meet the same noise."""
        rng = self._settings.rng(_SCORING_STREAM)
        state = self._model.reset(
            self._starts[torch.from_numpy(rng.integers(len(self._starts), size=_RUNS))]
        )
        rollout = self._rollout(state, lambda states: actor.act(states, mask=None), rng)
        total = torch.zeros(_RUNS, dtype=torch.float64)
        weight = torch.ones_like(total)
        while weight.mean() > _LAST_SCORED_WEIGHT:
            window = self._window(rollout)
            cautious = window.rewards - _SCORED_PENALTIES * window.penalties
            for rewards, going_on in zip(cautious, window.going_on, strict=True):
                total += weight * rewards
                weight *= going_on * (1 - 1 / self.reach)
        return float(total.mean())

    def _update(self, rollout: Rollout, discount: float, share_done: float) -> _Window:
        trains_actor = share_done >= _CRITIC_ALONE
        with torch.set_grad_enabled(trains_actor):
            window = self._window(rollout)
            returns = lambda_returns(
                rewards=window.rewards - window.penalties,
                discounts=discount * window.going_on,
                next_values=self._critic.values(window.states[1:]),
            )
        visited = window.states[:-1].detach()
        if trains_actor:
            gain = (window.alive * returns).mean() / self._unsureness.reward_size
            loss = _OVERSHOOT * self._actor.overshoot(visited.flatten(0, 1)) - gain
            self._actor.layers.descend(loss, pace=1 - share_done)
        self._critic.learn(visited, returns.detach(), window.alive, pace=1 - share_done / 2)
        return window

    def _window(self, rollout: Rollout) -> _Window:
        moments = list(islice(rollout, self._window_steps))
        steps = [moment.step for moment in moments]
        states = torch.stack([*(x.state.observations for x in moments), rollout.state.observations])
        penalties = self._unsureness.penalties(
            states=states[:-1].flatten(0, 1),
            actions=torch.cat([moment.actions for moment in moments]),
            disagreement=torch.cat([step.disagreement for step in steps]),
        )
        return _Window(
            states=states,
            rewards=torch.stack([step.amounts[:, 0] for step in steps]),
            penalties=penalties.view(len(steps), -1),
            going_on=1 - torch.stack([step.ending for step in steps]),
            is_lost=self._unsureness.is_lost(steps[-1].disagreement),
        )

    def _rollout(
        self, state: ModelState, act: Callable[[Tensor], Tensor], rng: np.random.Generator
    ) -> Rollout:
        return Rollout(
            self._model,
            state,
            act=lambda state, runs: act(state.observations),
            draw=lambda runs: torch.from_numpy(rng.random(len(runs))),
        )

    def _fresh_runs(self) -> ModelState:
        """Each starts at any logged step, and follows one member of the ensemble."""
        rows = torch.from_numpy(self._rng.integers(len(self._steps), size=_RUNS))
        members = torch.from_numpy(self._rng.integers(self._model.members, size=_RUNS))
        return self._model.reset(Starts.logged(self._steps, rows), members)
