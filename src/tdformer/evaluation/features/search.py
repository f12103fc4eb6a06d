"""Choose the kernel's metric and bandwidth, the trace and the decay, by held-out returns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tdformer._devices import moved
from tdformer.evaluation.checks.markov import is_clear_gain
from tdformer.evaluation.core.batch import Context
from tdformer.evaluation.core.log import Log
from tdformer.evaluation.core.sums import DenseSolution, Problem, RunningSums
from tdformer.evaluation.core.tuning import Tuning
from tdformer.evaluation.features.nystrom import Nystrom, Scaler, shuffled_distinct, with_bandwidth

_FAILED = 1e290  # the loss of a value that is not finite; many still add up to a number


@dataclass(frozen=True)
class Hyperparameters:
    metric: Tensor
    bandwidth: float
    trace: float


@dataclass(frozen=True)
class Scored:
    """A solution with each token's value: `fitted`, and `held_out` from the token's fold."""

    solution: DenseSolution
    fitted: Tensor
    held_out: Tensor


@dataclass(frozen=True)
class Candidate:
    hyperparameters: Hyperparameters
    basis: Nystrom
    scored: Scored


class Search:
    """With few centres, on a sample. For a horizon, on the discounted problem of like reach."""

    def __init__(self, log: Log, centres: int) -> None:
        self._log, self._centres, self._tuning = log, centres, log.tuning
        self._rng, self._scaler = log.settings.rng(), Scaler.of(log)
        sample = log.sample.thinned(log.tuning.search_tokens, log.tuning.window, self._rng)
        self._context = context = sample.looking_ahead(log.settings.stages)
        self._pool = shuffled_distinct(self._scaler(context.states), len(context), self._rng)
        sizes = torch.bincount(context.fold_of(context.sources), minlength=context.folds)
        self._can_hold_out = ((sizes > 0) & (sizes < sizes.sum())).tolist()

    def rough(self, trace: float) -> Candidate:
        """Scale each column by how much the value changes along it. That silences noise."""
        identity = torch.eye(self._pool.shape[1], dtype=torch.float64)
        leader = latest = self._fit(Hyperparameters(identity, self._tuning.bandwidth, trace))
        for _ in range(self._tuning.column_rounds):
            metric = torch.diag(self._relative(self._gradients(latest).square().sum(dim=0)).sqrt())
            latest = self._fit(replace(latest.hyperparameters, metric=metric))
            leader = self._duel(leader, latest, self._tuning.column_gain)
        return leader

    def best(self) -> tuple[Nystrom, float]:
        """The winner with all its centres, drawn from the whole log; and its decay."""
        tuning, has_traces = self._tuning, self._log.settings.stages is None
        leader = self.rough(tuning.trace * has_traces)
        for bandwidth in tuning.other_bandwidths:
            challenger = self._fit(replace(leader.hyperparameters, bandwidth=bandwidth))
            leader = self._duel(leader, challenger, tuning.setting_gain)
        for trace in tuning.other_traces * has_traces:
            challenger = self._fit(replace(leader.hyperparameters, trace=trace))
            leader = self._duel(leader, challenger, tuning.setting_gain)
        pool = shuffled_distinct(self._scaler(self._log.pool.states), tuning.sample_rows, self._rng)
        return self._basis(
            self._stretch(leader), pool, tuning.centres
        ), leader.scored.solution.decay

    def _stretch(self, leader: Candidate) -> Hyperparameters:
        """Gently stretch the directions along which the value changes: a power of Σ ∇v ∇vᵀ.

        A full matrix can memorise the folds that are held out, which flatters it in a duel. So the
        first stretch is not put to one, and further ones need an overwhelming gain.
        """

        def stretched(fit: Candidate) -> Hyperparameters:
            metric = fit.hyperparameters.metric
            gradients = torch.linalg.solve(metric, self._gradients(fit).T)
            strengths, directions = torch.linalg.eigh(gradients @ gradients.T)
            scales = self._relative(strengths) ** self._tuning.stretch_power
            return replace(
                fit.hyperparameters, metric=metric @ (directions * scales @ directions.T)
            )

        found = stretched(leader)
        for _ in range(self._tuning.most_stretches - 1):
            challenger = self._fit(found)
            if self._duel(leader, challenger, self._tuning.stretch_gain) is leader:
                break
            leader, found = challenger, stretched(challenger)
        return found

    def _basis(self, chosen: Hyperparameters, pool: Tensor, centres: int) -> Nystrom:
        metric = with_bandwidth(chosen.metric, pool, chosen.bandwidth)
        # The same draws for every candidate, so that luck does not pass for merit.
        rng = self._log.settings.rng(4)
        basis = Nystrom.drawn(self._scaler, pool, metric, centres, self._tuning, rng)
        return replace(basis, trace=chosen.trace)

    def _fit(self, chosen: Hyperparameters) -> Candidate:
        basis = moved(self._basis(chosen, self._pool, self._centres), self._log.settings.device)
        running = RunningSums(basis, self._context.folds, targets=0)
        running.add(self._context)
        problem = Problem(basis, running.sums, basis.penalty(), None, self._can_hold_out)
        scored = at_best_decay(problem, self._tuning.decays, self._context, self._tuning)
        return Candidate(chosen, basis, scored)

    def _duel(self, holder: Candidate, challenger: Candidate, standard_errors: float) -> Candidate:
        """The challenger, if it is better by that many standard errors."""
        both = [holder.scored, challenger.scored]
        old, new = _losses(
            both, (both[0].held_out + both[1].held_out) / 2, self._context, self._tuning
        )
        return challenger if is_clear_gain(old - new, standard_errors, self._tuning) else holder

    def _gradients(self, fit: Candidate) -> Tensor:
        states = self._pool[: self._tuning.checked_states]
        gradients = fit.basis.gradients(states, fit.scored.solution.weights[:, 0])
        return (gradients / gradients.abs().max()).nan_to_num(0, 0, 0)

    def _relative(self, strengths: Tensor) -> Tensor:
        return (strengths / strengths.max()).nan_to_num(1) + self._tuning.least_strength


def at_best_decay(
    problem: Problem, decays: Sequence[float], context: Context, tuning: Tuning
) -> Scored:
    solutions, values = [DenseSolution(problem, decay) for decay in decays], []
    states = context.on(problem.design.device).states
    for fold, rows in enumerate(map(slice, context.fold_edges, context.fold_edges[1:])):
        weights = [x.weights for x in solutions] + [x.held_out[fold] for x in solutions]
        values.append(problem.design.read(states[rows], torch.cat(weights, dim=1)))
    fitted, held_out = torch.cat(values).T.contiguous().cpu().chunk(2)
    candidates = list(map(Scored, solutions, fitted, held_out))
    tail = held_out.nanmedian(dim=0).values
    for _ in range(tuning.tail_rounds):
        leader = candidates[int(_losses(candidates, tail, context, tuning).sum(dim=1).argmin())]
        tail = leader.held_out
    return leader


def _losses(candidates: list[Scored], tail: Tensor, context: Context, tuning: Tuning) -> Tensor:
    """Squared errors against λ-returns, (candidates, sources). All share those returns' `tail`."""
    tail, losses = tail.nan_to_num(0, 0, 0), []
    targets = (tail + context.lambda_errors(tail, tuning.target_trace))[context.is_source]
    for candidate in candidates:
        held_out, fitted = (
            (values[context.is_source] - targets).square().nan_to_num(_FAILED, _FAILED)
            for values in (candidate.held_out, candidate.fitted)
        )
        # The fit to all folds can be near singular although no held-out one is.
        losses.append(held_out if held_out.sum() >= fitted.sum() else fitted)
    return torch.stack(losses)
