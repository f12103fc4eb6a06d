"""Another policy on continuous states or actions: LSTDQ on Nyström features of pairs (s, a).

Only the lookahead depends on the policy, through its mean action at the next state. There is no
trace, since the logged actions that follow are not the policy's.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Self

import torch
from torch import Tensor

from tdformer.policies.targets import Target
from tdformer.settings.thresholds import NOTABLE
from tdformer.settings.tuning import Tuning
from tdformer.support.devices import moved
from tdformer.support.storage import Description, Tensors
from tdformer.td.context import slices
from tdformer.transitions.actions import ActionSpace, stored_actions
from tdformer.transitions.log import Passes
from tdformer.transitions.neighbours import nearest
from tdformer.values.critics.base import SUMMING, Features, Solved, last_stage
from tdformer.values.features.pairs import PairKernel
from tdformer.values.groundwork import Groundwork, LoggedPairs
from tdformer.values.sums import DenseEquations, DenseSolution, Sums, dense_sums

_DECAYS = (1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0, 100.0)
_DECAY_RAISES = 3  # tenfold each, while values leave the bounds; more leaves a constant
_BOUNDS_SLACK = 0.1  # of their span; a sound fit overshoots less
_NEIGHBOURS = 64  # an action with a chance of 5% is among them 96% of the time

_STATES_AT_ONCE = 4096


@dataclass(frozen=True, eq=False)
class ActionKernel(Features):
    """A file holds no code, so the policy is kept as its `choices` at logged states, the `keys`.

    A state's value is Q under the choice at the nearest of them.
    """

    name: ClassVar[str] = "kernel-q"
    kernel: PairKernel
    actions: ActionSpace
    weights: Tensor
    keys: Tensor
    choices: Tensor

    def __call__(self, states: Tensor) -> Tensor:
        values = states.new_empty(len(states))
        for rows, base, slopes, near in self._in_chunks(states, 1):
            values[rows] = base + (slopes * self.choices[near[:, 0]]).sum(dim=1)
        return values

    def split(self, states: Tensor) -> tuple[Tensor, Tensor]:
        read = self.kernel.read(states, (self.kernel.factors * self.weights).T)
        return read[:, 0], read[:, 1:]

    def greedy(
        self, states: Tensor, support: Tensor, mask: Tensor | None, tuning: Tuning
    ) -> Tensor:
        chosen = [support[:0]]
        for rows, _, slopes, near in self._in_chunks(states, _NEIGHBOURS):
            allowed = None if mask is None else mask[rows]
            chosen.append(self.actions.best(slopes, support[near], allowed, tuning))
        return torch.cat(chosen)

    @classmethod
    def suits(cls, ground: Groundwork, on_policy: bool) -> bool:
        return not on_policy

    @classmethod
    def solve(
        cls, ground: Groundwork, passes: Passes, targets: Sequence[Target], earlier: Self | None
    ) -> list[Solved]:
        log = ground.log
        settings = ground.settings
        kernel = ground.pair_kernel
        assert kernel.landmarks
        passes.sample.on(settings.device).keep_for_rereading(kernel.scores_key)
        design = moved(kernel, settings.device)
        sums, decay = _summed(ground, passes, design, targets)
        # A model's sample lacks some folds, and there is nothing to leave out for those.
        can_hold_out = [
            is_possible and bool(gram[-1, -1] > 0)  # which counts the fold's transitions
            for is_possible, gram in zip(log.can_hold_out, sums.gram, strict=True)
        ]

        solutions: list[Solved] = []
        for index, target in enumerate(targets):
            solution = DenseSolution(
                design=design,
                horizon=settings.stages,
                can_hold_out=can_hold_out,
                sums=sums,
                penalty=ground.pair_penalty,
                decay=decay,
                target=index,
                amounts=log.amounts,
            )
            critic = cls(
                kernel=replace(kernel, landmarks=None),
                actions=kernel.actions,
                weights=last_stage(solution),
                keys=kernel.landmarks.keys,
                choices=kernel.decisions(log.pool, target)[kernel.landmarks.tokens].mean,
            )
            solved = SolvedPairs(ground, passes, target, solution, sums.functionals[index], critic)
            solutions.append(solved.stabilised(partial(with_more_decay, solution), NOTABLE))
        return solutions

    def stored(self) -> tuple[Description, Tensors]:
        description = {"actions": self.actions.labels, "shared": self.kernel.shared}
        tensors = {
            "weights": self.weights,
            "keys": self.keys,
            "choices": self.choices,
            "centre_actions": self.kernel.centre_actions,
        }
        return description, self.kernel.tensors() | tensors | self.actions.tensors()

    @classmethod
    def restored(cls, description: Description, tensors: Tensors) -> Self:
        actions = stored_actions(description["actions"], tensors)
        kernel = PairKernel.restored(
            tensors,
            actions=actions,
            centre_actions=tensors["centre_actions"],
            shared=description["shared"],
        )
        return cls(kernel, actions, tensors["weights"], tensors["keys"], tensors["choices"])

    def _in_chunks(
        self, states: Tensor, count: int
    ) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
        """Yield some rows, their `split`, and that many nearest keys of each."""
        for rows in slices(0, len(states), _STATES_AT_ONCE):
            near = nearest(self.kernel.place(states[rows]), self.keys, count)
            yield rows, *self.split(states[rows]), near


@dataclass(frozen=True, eq=False)
class SolvedPairs(Solved):
    solution: DenseSolution
    critic: ActionKernel

    def with_sums(self, sums: Sums, passes: Passes) -> "SolvedPairs":
        can_hold_out = self.ground.log.can_hold_out
        solution = replace(self.solution, sums=sums, target=0, can_hold_out=can_hold_out)
        solved = replace(self, passes=passes, functionals=sums.functionals[0])
        return solved.stabilised(partial(with_more_decay, solution), NOTABLE)

    def stabilised(self, damped: Callable[[float], DenseSolution], share: float) -> "SolvedPairs":
        """Return the first of damped(1), damped(10), … with at most that share of wild values."""
        for raises in range(_DECAY_RAISES + 1):
            solution = damped(10**raises)
            critic = replace(self.critic, weights=last_stage(solution))
            solved = replace(self, solution=solution, critic=critic)
            if 1 - _share_within(solved.state_values[:, 0], self.ground.log.bounds) <= share:
                break
        return solved

    def greedy_support(self) -> Tensor:
        """Return the action that was taken at each of the critic's keys."""
        landmarks = self.ground.pair_kernel.landmarks
        assert landmarks
        return self.ground.log.pool.actions[landmarks.tokens]


def _summed(
    ground: Groundwork, passes: Passes, kernel: PairKernel, targets: Sequence[Target]
) -> tuple[Sums, float]:
    """Return the targets' sums, and the decay. Only the lookaheads differ from call to call."""
    log = ground.log
    work = partial(dense_sums, kernel, targets, ground.settings, amounts=log.amounts)
    if known := ground.logged_pairs.get(passes.share):
        sums = passes.run(SUMMING, partial(work, only_lookaheads=True))
        return replace(sums, gram=known.sums.gram, rewards=known.sums.rewards), known.decay
    sums = passes.run(SUMMING, partial(work, regressands=[ground.kernel_values.backups]))
    decay = _best_decay(sums, ground.pair_penalty, log.can_hold_out)
    ground.logged_pairs[passes.share] = LoggedPairs(replace(sums, lookaheads=()), decay)
    return sums, decay


def with_more_decay(solution: DenseSolution, factor: float) -> DenseSolution:
    if factor == 1:  # it keeps what it has already solved
        return solution
    return replace(solution, decay=factor * solution.decay)


def _best_decay(sums: Sums, penalty: Tensor, can_hold_out: list[bool]) -> float:
    """Return the decay that best fits the logging policy's backup on two held-out folds."""
    backups = sums.rewards[..., -1:]
    losses = torch.zeros(len(_DECAYS), dtype=torch.float64)
    for fold in [fold for fold, is_possible in enumerate(can_hold_out) if is_possible][:2]:
        gram = sums.total.gram[0] - sums.gram[fold]
        right = backups.sum(dim=0) - backups[fold]
        for index, decay in enumerate(_DECAYS):
            weights = DenseEquations(torch.add(gram, penalty, alpha=decay), right).solve(right)
            # The fold's squared error, less a constant.
            losses[index] += float(weights.T @ (sums.gram[fold] @ weights - 2 * backups[fold]))
    return _DECAYS[int(losses.nan_to_num(math.inf).argmin())]


def _share_within(values: Tensor, bounds: tuple[float, float]) -> float:
    lowest, highest = bounds
    span = highest - lowest if math.isfinite(highest - lowest) else float(values.std())
    slack = _BOUNDS_SLACK * span + 1e-6 * float(values.abs().max())
    inside = (values >= lowest - slack) & (values <= highest + slack)
    return float(inside.double().mean())
