"""Another policy on continuous states or actions: LSTDQ on Nyström features of pairs (s, a).

Only the lookahead depends on the policy, through its mean action at the next state. There is no
trace, since the logged actions that follow are not the policy's.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from tdformer._devices import CPU, moved
from tdformer._progress import working
from tdformer.evaluation.checks.coverage import Coverage
from tdformer.evaluation.core.actions import ActionSpace, Decisions, stored_actions
from tdformer.evaluation.core.batch import Batch, Context, and_one_more, slices
from tdformer.evaluation.core.errors import Errors
from tdformer.evaluation.core.log import Log, Starts
from tdformer.evaluation.core.lstd import Design
from tdformer.evaluation.core.neighbours import distinct, nearest
from tdformer.evaluation.core.sums import DenseEquations, DenseSolution, Problem, SummingPass, Sums
from tdformer.evaluation.core.targets import Target
from tdformer.evaluation.core.tuning import Tuning
from tdformer.evaluation.features.base import (
    SUMMING,
    ActionCritic,
    Assessment,
    Estimand,
    Features,
    Fit,
    Tensors,
    state_values,
)
from tdformer.evaluation.features.nystrom import Nystrom, spread_out, with_bandwidth
from tdformer.evaluation.features.search import Search

_STATES_AT_ONCE = 4096


class NearestColumns:
    """A cut-off's final state is no row of the log, so it takes the nearest landmark's columns."""

    def __init__(self, basis: Nystrom, coverage: Coverage, pool: Batch) -> None:
        self._basis, self._keys = basis, coverage.keys
        self._columns = {name: x[coverage.landmarks.numpy()] for name, x in pool.columns.items()}

    def __call__(self, batch: Batch) -> Batch:
        lacking, columns = ~batch.has_columns, {}
        near = nearest(self._basis.place(batch.states[torch.from_numpy(lacking)]), self._keys, 1)[
            :, 0
        ].numpy()
        for name, own in batch.columns.items():
            borrowed = self._columns[name][near]
            columns[name] = own.astype(np.result_type(own, borrowed))
            columns[name][lacking] = borrowed
        return replace(batch, columns=columns)


@dataclass(frozen=True, eq=False)
class PairBasis(Design):
    """φ_j(s, a) = κ(s, c_j) (shared + (1 − shared) ⟨g(a), g(a_j)⟩) for logged pairs (c_j, a_j).

    It is linear in g, so a policy's mean g gives its expected features.
    """

    states: Nystrom
    actions: ActionSpace
    centre_actions: Tensor
    shared: float
    complete: NearestColumns | None = None

    @property
    def size(self) -> int:
        return self.states.size

    @property
    def device(self) -> torch.device:
        return self.states.device

    @property
    def chunk_rows(self) -> int:
        return self.states.chunk_rows

    def encode(self, states: Tensor) -> Tensor:
        return self.states.encode(states)

    def of_states(self, states: Tensor, policy: Decisions | None = None) -> Tensor:
        assert policy
        return self._modulated(self.states.of_states(states), policy.mean.to(self.device))

    def of_transitions(
        self, context: Context, rows: slice, policies: Sequence[Decisions]
    ) -> tuple[Tensor, Iterator[Tensor]]:
        scores = self.states.of_states(and_one_more(context.states, rows))
        means = (policy.means[and_one_more(policy.index, rows)] for policy in policies)
        taken = self._modulated(scores[:-1], self.actions.embed(context.actions[rows]))
        return taken, (self._modulated(scores, mean) for mean in means)

    def decisions(self, batch: Batch, target: Target) -> Decisions:
        if not (target.columns and (complete := self.complete)):
            return super().decisions(batch, target)
        completed = batch.remembered(complete, partial(complete, batch))
        return super().decisions(completed, target)

    def penalty(self) -> Tensor:
        padded = torch.nn.functional.pad(self.centre_actions, (0, 0, 0, 1))
        return self._modulated(self.states.penalty(), padded)

    def split(self, states: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        shared, keys = self._keys
        read = self.states.read(states, (torch.cat([shared[None], keys]) * weights).T)
        return read[:, 0], read[:, 1:]

    def _modulated(self, scores: Tensor, embedded: Tensor) -> Tensor:
        shared, keys = self._keys
        return torch.addmm(shared, embedded, keys).mul_(scores)

    @cached_property
    def _keys(self) -> tuple[Tensor, Tensor]:
        """The last feature is the constant."""
        pad, keys = torch.nn.functional.pad, (1 - self.shared) * self.centre_actions.T
        return pad(keys.new_full(keys.shape[1:], self.shared), (0, 1), value=1), pad(keys, (0, 1))


@dataclass(frozen=True, eq=False)
class KernelQ(ActionCritic):
    """A file holds no code, so the policy is kept as its `choices` at logged states, the `keys`.

    A state's value is Q under the choice at the nearest of them.
    """

    name: ClassVar[str] = "kernel-q"
    basis: PairBasis
    weights: Tensor
    keys: Tensor
    choices: Tensor

    @property
    def actions(self) -> ActionSpace:
        return self.basis.actions

    @property
    def kernel(self) -> Nystrom:
        return self.basis.states

    def __call__(self, states: Tensor) -> Tensor:
        return self._under_choices(states, 1)

    def usual_values(self, states: Tensor, tuning: Tuning) -> Tensor:
        return self._under_choices(states, tuning.neighbours)

    def split(self, states: Tensor) -> tuple[Tensor, Tensor]:
        return self.basis.split(states, self.weights)

    def greedy(
        self, states: Tensor, support: Tensor, mask: Tensor | None, tuning: Tuning
    ) -> Tensor:
        chosen = [support[:0]]
        for rows in slices(0, len(states), _STATES_AT_ONCE):
            nearby = support[self._near(states[rows], tuning.neighbours)]
            allowed = None if mask is None else mask[rows]
            chosen.append(self.actions.best(self.split(states[rows])[1], nearby, allowed, tuning))
        return torch.cat(chosen)

    def unseen(self, states: Tensor) -> tuple[Tensor, str]:
        return self.basis.states.scaler.unseen(states)

    def stored(self) -> tuple[dict[str, Any], Tensors]:
        own = {"weights": self.weights, "keys": self.keys, "choices": self.choices}
        own |= {"centre_actions": self.basis.centre_actions} | self.actions.tensors()
        description = {"actions": self.actions.labels, "shared": self.basis.shared}
        return description, self.basis.states.tensors() | own

    @classmethod
    def restored(cls, description: dict[str, Any], tensors: Tensors) -> Self:
        states, actions = Nystrom.restored(tensors), stored_actions(description["actions"], tensors)
        basis = PairBasis(states, actions, tensors["centre_actions"], description["shared"])
        return cls(basis, tensors["weights"], tensors["keys"], tensors["choices"])

    def _under_choices(self, states: Tensor, neighbours: int) -> Tensor:
        values = states.new_empty(len(states))
        for rows in slices(0, len(states), _STATES_AT_ONCE):
            (base, slopes), near = self.split(states[rows]), self._near(states[rows], neighbours)
            values[rows] = base + (slopes * self.choices[near].mean(dim=1)).sum(dim=1)
        return values

    def _near(self, states: Tensor, count: int) -> Tensor:
        return nearest(self.basis.states.place(states), self.keys, count)


@dataclass(frozen=True, eq=False)
class ActionKernel(Features):
    """`logged` has the logging policy's values, from the first part of the search for a kernel."""

    basis: PairBasis
    logged: DenseSolution
    coverage: Coverage

    @classmethod
    def chosen(cls, log: Log, on_policy: bool) -> Self | None:
        if on_policy or not log.actions:
            return None
        tuning, pool, rng = log.tuning, log.pool, log.settings.rng(6)
        with working("Choosing the kernel", log.settings.progress):
            rough = Search(log, tuning.rough_centres).rough(tuning.trace)
        found = moved(rough.basis, CPU)
        strengths, directions = torch.linalg.eigh(found.metric @ found.metric.T)
        scales = (strengths / strengths.mean() + tuning.metric_floor).sqrt()

        landmarks = pool.sources[rng.permutation(len(pool.sources))[: tuning.pool_rows]]
        states, taken = (
            found.scaler(pool.states[landmarks]),
            log.actions.embed(pool.actions[landmarks]),
        )
        metric = with_bandwidth(directions * scales, states, tuning.bandwidth)
        places = torch.cat([states @ metric, tuning.action_spacing * taken], dim=1)
        kinds = distinct(places)[0]
        centres = kinds[spread_out(places[kinds], tuning.action_centres, tuning, rng)]
        kernel = Nystrom(found.scaler, metric, states[centres])
        coverage = Coverage(log, log.actions, landmarks, kernel.place)
        complete = NearestColumns(kernel, coverage, pool)
        basis = PairBasis(kernel, log.actions, taken[centres], tuning.shared_kernel, complete)
        return cls(basis, rough.scored.solution, coverage)

    def fit(self, log: Log, targets: Sequence[Target]) -> list[Fit]:
        basis, horizon, tuning = (
            moved(self.basis, log.settings.device),
            log.settings.stages,
            log.tuning,
        )
        backup = partial(_backup, self.logged.design, self.logged.weights[:, 0])
        sums = log.run(SUMMING, SummingPass(basis, targets, tuning.folds, horizon, None, backup))
        penalty, fits = basis.penalty(), list[Fit]()
        decay = _best_decay(sums, penalty, log)
        for i, target in enumerate(targets):
            problem = Problem(basis, sums, penalty, horizon, log.folds.can_hold_out, i)
            for raises in range(tuning.decay_raises + 1):
                solution = DenseSolution(problem, decay * 10**raises)
                if _mostly_within(state_values(log, solution, target), log.bounds, tuning):
                    break
            weights, keys = solution.weights[:, -1].cpu().clone(), self.coverage.keys
            choices = basis.decisions(log.pool, target)[self.coverage.landmarks].mean
            critic = KernelQ(replace(self.basis, complete=None), weights, keys, choices)
            functionals = sums.functionals[i]
            fits.append(
                _ActionFit(
                    log, target, solution, functionals, critic, self.logged, None, self.coverage
                )
            )
        return fits


@dataclass(frozen=True, eq=False)
class _ActionFit(Fit):
    solution: DenseSolution
    coverage: Coverage

    def assess(self, starts: Starts, estimand: Estimand, errors: Errors) -> Assessment:
        log, design, probes = self.log, self.solution.design, self.coverage.probes
        assert log.actions
        policy, taken = design.decisions(log.pool, self.target), log.pool.actions[probes]
        weights = design.read(
            log.pool.states[probes], estimand.adjoint.sum(dim=1), log.actions.always(taken)
        )
        net, absolute = (
            x[:, estimand.column].sum()
            for x in (errors.by_unit.weight, errors.by_unit.absolute_weight)
        )
        uncovered, adjustment = self.coverage.uncovered(policy, weights, float(net / absolute)), 0.0
        if uncovered > log.tuning.uncovered:
            coarse = self.coverage.stitched_value(policy, *self._first_steps(starts))
            adjustment = uncovered * (coarse - estimand.corrected) if math.isfinite(coarse) else 0.0
        support = replace(super().assess(starts, estimand, errors).support, uncovered=uncovered)
        return Assessment(support, adjustment, self._possible_bias(starts, estimand))

    def greedy_support(self, errors: Errors) -> Tensor:
        return self.coverage.taken

    def _first_steps(self, starts: Starts) -> tuple[Tensor, Decisions]:
        if starts.given is not None:
            return starts.given, self.target.at(starts.given)
        batch = self.log.layout.batch(starts.firsts)
        first = batch.starts.token
        return batch.states[first], self.solution.design.decisions(batch, self.target)[first]

    def _possible_bias(self, starts: Starts, estimand: Estimand) -> float:
        """TD errors show only part of what the features miss. More shows when the decay changes,
        and it grows with the distance from the logging policy, whose errors largely cancel."""
        states = torch.from_numpy(starts.firsts.states) if starts.given is None else starts.given
        distance, tuning = (
            estimand.plain - float(self.logged.values(states).mean()),
            self.log.tuning,
        )
        return math.hypot(
            float((estimand.functional * self._change_with_decay).sum()),
            tuning.bias_of_distance * distance,
            tuning.bias_of_spread * float(self.state_values.std(correction=0)),
        )

    @cached_property
    def _change_with_decay(self) -> Tensor:
        smoother = DenseSolution(self.solution.problem, 10 * self.solution.decay)
        return smoother.weights - self.solution.weights


def _backup(design: Design, weights: Tensor, batch: Batch) -> Tensor:
    """r + γ V(s')."""
    return batch.rewards + batch.discounts * design.read(batch.states, weights).roll(-1)


def _best_decay(sums: Sums, penalty: Tensor, log: Log) -> float:
    """The best, on held-out folds, for the ridge regression of the logging policy's backup."""
    decays, total = log.tuning.action_decays, sums.total
    folds = [fold for fold, possible in enumerate(log.folds.can_hold_out) if possible]
    losses = torch.zeros(len(decays), dtype=torch.float64)
    for fold in folds[: log.tuning.decay_folds]:
        gram, right = (
            total.gram[0] - sums.gram[fold],
            (total.rewards[0] - sums.rewards[fold])[:, 1:],
        )
        for i, decay in enumerate(decays):
            w = DenseEquations(gram + decay * penalty, right).solve(right)
            losses[i] += float(w.T @ (sums.gram[fold] @ w - 2 * sums.rewards[fold, :, 1:]))
    return decays[int(losses.nan_to_num(math.inf).argmin())]


def _mostly_within(values: Tensor, bounds: tuple[float, float], tuning: Tuning) -> bool:
    lowest, highest = bounds
    span = highest - lowest if math.isfinite(highest - lowest) else float(values.std())
    slack = tuning.bounds_slack * span + 1e-6 * float(values.abs().max())
    inside = (values >= lowest - slack) & (values <= highest + slack)
    return float(inside.double().mean()) >= tuning.tame_share
