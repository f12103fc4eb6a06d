"""Choose the kernel's metric and bandwidth, the trace and the decay, by held-out returns."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from tdformer._devices import CPU, moved
from tdformer._progress import working
from tdformer.evaluation.checks.held_out import is_clear_gain
from tdformer.evaluation.core.batch import Context
from tdformer.evaluation.core.log import Log
from tdformer.evaluation.core.sums import DenseSolution, Sums
from tdformer.evaluation.core.tuning import Tuning
from tdformer.evaluation.features.nystrom import Nystrom, shuffled_distinct
from tdformer.evaluation.features.scaling import Scaler

_FAILED = 1e290  # the loss of a value that is not finite; many still add up to a number


class Scored(NamedTuple):
    """A solution with each token's value: `fitted`, and `held_out` from the token's fold."""

    solution: DenseSolution
    fitted: Tensor
    held_out: Tensor


class Candidate(NamedTuple):
    metric: Tensor
    bandwidth: float
    kernel: Nystrom
    scored: Scored


class Search:
    """With few centres, on a sample. For a horizon, on the discounted problem of like reach."""

    def __init__(self, log: Log, centres: int) -> None:
        self._log, self._centres, self._tuning = log, centres, log.tuning
        self.rng, self._scaler = log.settings.rng(), Scaler.of(log)
        sample = log.sample.thinned(log.tuning.search_tokens, log.tuning.window, self.rng)
        self._context = context = sample.looking_ahead(log.settings.stages)
        self._pool = shuffled_distinct(self._scaler(context.states), len(context), self.rng)
        sizes = torch.bincount(context.fold_of(context.sources), minlength=log.tuning.folds)
        self._can_hold_out = ((sizes > 0) & (sizes < sizes.sum())).tolist()

    def fit(self, metric: Tensor, bandwidth: float, trace: float) -> Candidate:
        settings, tuning = self._log.settings, self._tuning
        kernel = Nystrom.drawn(self._scaler, self._pool, metric, bandwidth, self._centres, settings)
        kernel = moved(replace(kernel, trace=trace), settings.device)
        sums = Sums.zeros(kernel, tuning.folds).add(kernel, self._context)
        solution = DenseSolution(kernel, None, self._can_hold_out, sums, kernel.penalty(), 0.0)
        scored = at_best_decay(solution, tuning.decays, self._context, tuning)
        return Candidate(metric, bandwidth, kernel, scored)

    def duel(self, holder: Candidate, challenger: Candidate, standard_errors: float) -> Candidate:
        """The challenger, if it is better by that many standard errors."""
        tail = (holder.scored.held_out + challenger.scored.held_out) / 2
        old, new = _losses([holder.scored, challenger.scored], tail, self._context, self._tuning)
        return challenger if is_clear_gain(old - new, standard_errors, self._tuning) else holder

    def rough(self, trace: float) -> Candidate:
        """Scale each column by how much the value changes along it, which silences noise."""
        identity, tuning = torch.eye(self._pool.shape[1], dtype=torch.float64), self._tuning
        leader = latest = self.fit(identity, tuning.bandwidth, trace)
        for _ in range(tuning.column_rounds):
            metric = torch.diag(self._relative(self._gradients(latest).square().sum(dim=0)).sqrt())
            latest = self.fit(metric, tuning.bandwidth, trace)
            leader = self.duel(leader, latest, tuning.column_gain)
        return leader

    def stretched(self, fit: Candidate) -> Tensor:
        """Its metric, gently stretched where the value changes: by a power of Σ ∇v ∇vᵀ."""
        gradients = torch.linalg.solve(fit.metric, self._gradients(fit).T)
        strengths, directions = torch.linalg.eigh(gradients @ gradients.T)
        scales = self._relative(strengths) ** self._tuning.stretch_power
        stretch: Tensor = directions * scales @ directions.T
        return fit.metric @ stretch

    def _gradients(self, fit: Candidate) -> Tensor:
        states = self._pool[: self._tuning.checked_states]
        gradients = fit.kernel.gradients(states, fit.scored.solution.weights[:, 0])
        return (gradients / gradients.abs().max()).nan_to_num(0, 0, 0)

    def _relative(self, strengths: Tensor) -> Tensor:
        return (strengths / strengths.max()).nan_to_num(1) + self._tuning.least_strength


def best_kernel(log: Log) -> tuple[Nystrom, float]:
    """The search's winner with all its centres, drawn from the whole log; and its decay."""
    tuning, has_traces = log.tuning, log.settings.stages is None
    with working("Choosing the kernel", log.settings.progress):
        search = Search(log, tuning.search_centres)
        leader = search.rough(tuning.trace * has_traces)
        for bandwidth in tuning.other_bandwidths:
            challenger = search.fit(leader.metric, bandwidth, leader.kernel.trace)
            leader = search.duel(leader, challenger, tuning.setting_gain)
        for trace in tuning.other_traces * has_traces:
            challenger = search.fit(leader.metric, leader.bandwidth, trace)
            leader = search.duel(leader, challenger, tuning.setting_gain)
        # A full matrix can memorise the folds that are held out, which flatters it in a duel. So
        # the first stretch is not put to one, and further ones need an overwhelming gain.
        (_, bandwidth, found, (solution, *_)), metric = leader, search.stretched(leader)
        for _ in range(tuning.most_stretches - 1):
            challenger = search.fit(metric, bandwidth, found.trace)
            if search.duel(leader, challenger, tuning.stretch_gain) is leader:
                break
            leader, metric = challenger, search.stretched(challenger)
        scaler = moved(found.scaler, CPU)
        pool = shuffled_distinct(scaler(log.pool.states), tuning.sample_rows, search.rng)
        kernel = Nystrom.drawn(scaler, pool, metric, bandwidth, tuning.centres, log.settings)
    return replace(kernel, trace=found.trace), solution.decay


def at_best_decay(
    solution: DenseSolution, decays: Sequence[float], context: Context, tuning: Tuning
) -> Scored:
    solutions, values = [replace(solution, decay=decay) for decay in decays], []
    states = context.on(solution.design.device).states
    for fold, rows in enumerate(map(slice, context.fold_edges, context.fold_edges[1:])):
        weights = [x.weights for x in solutions] + [x.held_out[fold] for x in solutions]
        values.append(solution.design.read(states[rows], torch.cat(weights, dim=1)))
    fitted, held_out = torch.cat(values).T.contiguous().cpu().chunk(2)
    candidates, tail = list(map(Scored, solutions, fitted, held_out)), held_out.nanmedian(0).values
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
