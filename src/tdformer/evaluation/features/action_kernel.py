"""Another policy on continuous states or actions: LSTDQ on Nyström features of pairs (s, a).

Only the lookahead depends on the policy, through its mean action at the next state. There is no
trace, since the logged actions that follow are not the policy's.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import ClassVar, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from tdformer._devices import moved
from tdformer._rows import distinct
from tdformer._storage import Description, Tensors
from tdformer.evaluation.checks.balance import Balance, balance
from tdformer.evaluation.checks.support import Coverage, Landmarks, Support
from tdformer.evaluation.core.actions import ActionSpace, Decisions, stored_actions
from tdformer.evaluation.core.batch import Batch
from tdformer.evaluation.core.errors import ABSOLUTE_WEIGHT, SQUARED_WEIGHT, THROUGH_FIT
from tdformer.evaluation.core.intervals import Estimand
from tdformer.evaluation.core.log import Log, Starts
from tdformer.evaluation.core.lstd import Design
from tdformer.evaluation.core.neighbours import nearest
from tdformer.evaluation.core.sums import DenseEquations, DenseSolution, Sums, dense_sums
from tdformer.evaluation.core.targets import Target
from tdformer.evaluation.core.tuning import Tuning
from tdformer.evaluation.features.base import SUMMING, Features, Fit
from tdformer.evaluation.features.in_context import at_best_decay, set_in_context
from tdformer.evaluation.features.nystrom import Nystrom, with_bandwidth
from tdformer.models.adaptive.heads import Heads, spread_out
from tdformer.td.context import Context, and_one_more, slices

_STATES_AT_ONCE = 4096


@dataclass(frozen=True, eq=False, kw_only=True)
class PairKernel(Nystrom):
    """φ_j(s, a) = κ(s, c_j) (shared + (1 − shared) ⟨g(a), g(a_j)⟩) for logged pairs (c_j, a_j).

    It is linear in g, so a policy's mean g gives its expected features. Without one, they are κ.
    """

    actions: ActionSpace
    centre_actions: Tensor
    shared: float
    landmarks: Landmarks | None = None

    def of_states(self, states: Tensor, policy: Decisions | None = None) -> Tensor:
        scores = super().of_states(states)
        return self._modulated(scores, policy.mean.to(self.device)) if policy else scores

    def of_transitions(
        self, context: Context, rows: slice, policies: Sequence[Decisions]
    ) -> tuple[Tensor, Iterator[Tensor]]:
        scores = self.of_tokens(context, rows)
        means = (policy.means[and_one_more(policy.index, rows)] for policy in policies)
        taken = self._modulated(scores[:-1], self.actions.embed(context.actions[rows]))
        return taken, (self._modulated(scores, mean) for mean in means)

    def decisions(self, batch: Batch, target: Target) -> Decisions:
        if target.columns and self.landmarks:
            batch = batch.remembered(self.landmarks, partial(self.landmarks.completed, batch))
        return super().decisions(batch, target)

    def penalty(self) -> Tensor:
        return self._modulated(super().penalty(), pad(self.centre_actions, (0, 0, 0, 1)))

    @cached_property
    def factors(self) -> Tensor:
        """(1 + p, m): what multiplies a score, and that per unit of each entry of g(a)."""
        slopes = pad((1 - self.shared) * self.centre_actions.T, (0, 0, 1, 0), value=self.shared)
        factors = pad(slopes, (0, 1))
        factors[0, -1] = 1  # the last feature is the constant
        return factors

    def _modulated(self, scores: Tensor, embedded: Tensor) -> Tensor:
        return (pad(embedded, (1, 0), value=1) @ self.factors).mul_(scores)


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
        return self._under_choices(states, 1)

    def usual(self, states: Tensor, tuning: Tuning) -> Tensor:
        return self._under_choices(states, tuning.neighbours)

    def split(self, states: Tensor) -> tuple[Tensor, Tensor]:
        read = self.kernel.read(states, (self.kernel.factors * self.weights).T)
        return read[:, 0], read[:, 1:]

    def greedy(
        self, states: Tensor, support: Tensor, mask: Tensor | None, tuning: Tuning
    ) -> Tensor:
        chosen = [support[:0]]
        for rows, _, slopes, near in self._in_chunks(states, tuning.neighbours):
            allowed = None if mask is None else mask[rows]
            chosen.append(self.actions.best(slopes, support[near], allowed, tuning))
        return torch.cat(chosen)

    @classmethod
    def suits(cls, log: Log, on_policy: bool) -> bool:
        return not on_policy

    @classmethod
    def fit(cls, log: Log, targets: Sequence[Target], earlier: Self | None) -> list[Fit]:
        own, logged, coverage = log.pool.remembered(cls, partial(_chosen, log))
        settings, kernel = log.settings, moved(own, log.settings.device)
        backup = partial(_backup, logged.design, logged.weights[:, 0])
        work = partial(dense_sums, kernel, targets, settings, regressands=[backup])
        sums, horizon = log.run(SUMMING, work), settings.stages
        penalty, bare, fits = kernel.penalty(), replace(own, landmarks=None), list[Fit]()
        decay = _best_decay(sums, penalty, log)
        for i, target in enumerate(targets):
            choices = own.decisions(log.pool, target)[coverage.tokens].mean
            first = DenseSolution(kernel, horizon, log.can_hold_out, sums, penalty, decay, i)
            blank = cls(bare, own.actions, torch.zeros(0), coverage.landmarks.keys, choices)
            fit = PairFit(log, target, first, sums.functionals[i], blank, logged, coverage)
            fits.append(fit.tamed(partial(_with_more_decay, first), log.tuning.tame_share))
        return fits

    def stored(self) -> tuple[Description, Tensors]:
        own = {"weights": self.weights, "keys": self.keys, "choices": self.choices}
        own |= {"centre_actions": self.kernel.centre_actions} | self.actions.tensors()
        description = {"actions": self.actions.labels, "shared": self.kernel.shared}
        return description, self.kernel.tensors() | own

    @classmethod
    def restored(cls, description: Description, tensors: Tensors) -> Self:
        actions, shared = stored_actions(description["actions"], tensors), description["shared"]
        own = {"actions": actions, "centre_actions": tensors["centre_actions"], "shared": shared}
        kernel = PairKernel.restored(tensors, **own)
        return cls(kernel, actions, tensors["weights"], tensors["keys"], tensors["choices"])

    def _under_choices(self, states: Tensor, neighbours: int) -> Tensor:
        values = states.new_empty(len(states))
        for rows, base, slopes, near in self._in_chunks(states, neighbours):
            values[rows] = base + (slopes * self.choices[near].mean(dim=1)).sum(dim=1)
        return values

    def _in_chunks(
        self, states: Tensor, count: int
    ) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
        for rows in slices(0, len(states), _STATES_AT_ONCE):
            near = nearest(self.kernel.place(states[rows]), self.keys, count)
            yield rows, *self.split(states[rows]), near


@dataclass(frozen=True, eq=False)
class PairFit(Fit):
    solution: DenseSolution
    critic: ActionKernel
    coverage: Coverage

    def tamed(self, damped: Callable[[float], DenseSolution], share: float) -> "PairFit":
        """With the first of damped(1), damped(10), … that keeps that share of values in bounds."""
        for raises in range(self.log.tuning.decay_raises + 1):
            solution = damped(10**raises)
            critic = replace(self.critic, weights=solution.weights[:, -1].cpu().clone())
            fit = replace(self, solution=solution, critic=critic)
            if _share_within(fit.state_values, self.log.bounds, self.log.tuning) >= share:
                break
        return fit

    def balanced(self, estimand: Estimand) -> tuple[Estimand, Balance]:
        log, sample, design = self.log, self.log.sample, self.solution.design
        scale, errors = log.summed_transitions / len(sample.sources), self.td_errors
        decisions = design.decisions(sample, self.target)
        columns = torch.stack(
            [scale * estimand.adjoint.sum(dim=1), self.solution.weights[:, -1]], 1
        )
        before, q = design.read_transitions(sample, columns, decisions)[0].T * sample.is_source

        def gains(tokens: Tensor, actions: Tensor) -> Tensor:
            other = self.critic.actions.always(actions)
            return torch.sub(
                (errors + q)[tokens], self.solution.values(sample.states[tokens], other)
            )

        found = balance(log, self.target, decisions, before, errors, gains)
        change = found.change
        by_unit, unit = estimand.by_unit.clone(), torch.searchsorted(estimand.units, sample.unit)
        after, shift = before + change, float(change @ errors)
        by_unit[:, THROUGH_FIT].index_add_(0, unit, change * errors)
        by_unit[:, ABSOLUTE_WEIGHT].index_add_(0, unit, after.abs() - before.abs())
        by_unit[:, SQUARED_WEIGHT].index_add_(0, unit, (after.square() - before.square()) / scale)
        plain, corrected = estimand.plain + shift, estimand.corrected + shift
        return replace(estimand, plain=plain, corrected=corrected, by_unit=by_unit), found

    def support(self, starts: Starts, estimand: Estimand) -> Support:
        log, design, tuning = self.log, self.solution.design, self.log.tuning
        policy, states = design.decisions(log.pool, self.target), starts.states
        uncovered, coarse = self.coverage.uncovered(policy, design, estimand), math.nan
        if uncovered > tuning.uncovered and starts.given is not None:
            coarse = self.coverage.stitched_value(policy, states, self.target.at(states))
        elif uncovered > tuning.uncovered and len(states):
            batch = log.first_rows(starts)
            first = design.decisions(batch, self.target)[batch.starts.token]
            coarse = self.coverage.stitched_value(policy, batch.states[batch.starts.token], first)
        # TD errors show only part of what the features miss. More shows when the decay changes,
        # and it grows with the distance from the logging policy, whose errors largely cancel.
        distance = estimand.plain - float(self.logged.values(states).mean()) if len(states) else 0
        error = math.hypot(
            float((estimand.functional * (self._smoother - self.solution.weights)).sum()),
            tuning.bias_of_distance * distance,
            tuning.bias_of_spread * float(self.state_values.std(correction=0)),
        )
        adjustment = uncovered * (coarse - estimand.corrected) if math.isfinite(coarse) else 0.0
        found = self.support_of_starts(starts)
        return replace(found, uncovered=uncovered, adjustment=adjustment, error=error)

    def greedy_support(self, estimand: Estimand) -> Tensor:
        return self.coverage.taken

    @cached_property
    def _smoother(self) -> Tensor:
        return _with_more_decay(self.solution, 10).weights


def _chosen(log: Log) -> tuple[PairKernel, DenseSolution, Coverage]:
    """The metric is that of the logging policy's rough values, as the pretrained model sets it."""
    tuning, pool, actions, rng = log.tuning, log.pool, log.actions, log.settings.rng(6)
    assert actions
    log.sample.on(log.settings.device).keep_for_rereading()
    found, decay, context = set_in_context(log, tuning.rough_centres)
    strengths, directions = torch.linalg.eigh(found.heads.metric @ found.heads.metric.T)
    scales = (strengths / strengths.mean() + tuning.metric_floor).sqrt()

    tokens = pool.sources[rng.permutation(len(pool.sources))[: tuning.pool_rows]]
    states, taken = found.scaler(pool.states[tokens]), actions.embed(pool.actions[tokens])
    metric = with_bandwidth(directions * scales, states, tuning.bandwidth)
    places = torch.cat([states @ metric, tuning.action_spacing * taken], dim=1)
    kinds = distinct(places)[0]
    centres = kinds[spread_out(places[kinds], tuning.action_centres, rng)]
    own = {"actions": actions, "centre_actions": taken[centres], "shared": tuning.shared_kernel}
    kernel = PairKernel(found.scaler, Heads.single(metric, states[centres]), **own)  # type: ignore[arg-type]
    coverage = Coverage(log, actions, tokens, kernel.place)
    rough = _solved(moved(found, log.settings.device), decay, context)
    rough = at_best_decay(rough, [decay * x for x in tuning.final_decays], context, tuning)
    return replace(kernel, landmarks=coverage.landmarks), rough, coverage


def _solved(kernel: Nystrom, decay: float, context: Context) -> DenseSolution:
    folds = len(context.fold_edges) - 1
    sizes = torch.bincount(context.fold_of(context.sources), minlength=folds)
    can_hold_out = ((sizes > 0) & (sizes < sizes.sum())).tolist()
    sums = Sums.zeros(kernel, folds).add(kernel, context)
    return DenseSolution(kernel, None, can_hold_out, sums, kernel.penalty(), decay)


def _with_more_decay(solution: DenseSolution, factor: float) -> DenseSolution:
    return replace(solution, decay=factor * solution.decay)


def _backup(design: Design, weights: Tensor, batch: Batch) -> Tensor:
    """r + γ V(s')."""
    return batch.rewards + batch.discounts * design.read(batch.states, weights).roll(-1)


def _best_decay(sums: Sums, penalty: Tensor, log: Log) -> float:
    """The best, on held-out folds, for the ridge regression of the logging policy's backup."""
    decays, total, backups = log.tuning.action_decays, sums.total, sums.rewards[..., 1:]
    folds = [fold for fold, possible in enumerate(log.can_hold_out) if possible]
    losses = torch.zeros(len(decays), dtype=torch.float64)
    for fold in folds[: log.tuning.decay_folds]:
        gram, right = total.gram[0] - sums.gram[fold], backups.sum(dim=0) - backups[fold]
        for i, decay in enumerate(decays):
            w = DenseEquations(gram + decay * penalty, right).solve(right)
            losses[i] += float(w.T @ (sums.gram[fold] @ w - 2 * backups[fold]))
    return decays[int(losses.nan_to_num(math.inf).argmin())]


def _share_within(values: Tensor, bounds: tuple[float, float], tuning: Tuning) -> float:
    lowest, highest = bounds
    span = highest - lowest if math.isfinite(highest - lowest) else float(values.std())
    slack = tuning.bounds_slack * span + 1e-6 * float(values.abs().max())
    inside = (values >= lowest - slack) & (values <= highest + slack)
    return float(inside.double().mean())
