"""The model estimator: a policy's mean return in a learned model, checked on the real transitions.

By the simulation lemma, that return is off by Σ_j w_j e_j. Here e_j is a real transition's
r + γ V(s') less the model's, and w_j is how much more often the policy makes it than the log does.
Both V and w come from TD's features, once the imagined transitions have joined the real ones.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from tdformer.evaluation.estimators.backtest import with_backtest
from tdformer.evaluation.estimators.base import as_terms, on_sample, unseen
from tdformer.evaluation.estimators.distributions import of_rollouts
from tdformer.evaluation.estimators.findings import about_the_plant
from tdformer.evaluation.estimators.inquiry import Estimator, Inquiry, Scored
from tdformer.evaluation.estimators.replay import replayed_score
from tdformer.evaluation.estimators.smoothing import calibration, smoothed
from tdformer.evaluation.estimators.td import TD
from tdformer.evaluation.fit.fit import Fit
from tdformer.evaluation.fit.propensities import FittedLogger
from tdformer.evaluation.imagining.recording import asking_off_the_log
from tdformer.evaluation.imagining.returns import Imagined
from tdformer.evaluation.imagining.tracks import beside_the_log
from tdformer.evaluation.scores import MARKOV, Bias, Score, Terms, beyond_chance, t_half_width
from tdformer.policies.targets import Target
from tdformer.settings.thresholds import EDGE, FAR_GAP, REJECT
from tdformer.support.devices import moved
from tdformer.support.messages import option
from tdformer.transitions.actions import Decisions
from tdformer.transitions.totals import Range
from tdformer.values.critics.action_kernel import SolvedPairs
from tdformer.values.sums import DenseEquations, DenseSolution, Sums

_IMAGINED_TRACE = 0.9  # imagined transitions follow the policy, so a trace is sound
_RATIO_DECAY = 1.0  # at least, for the visit ratios, which few rollouts make noisy
_ONE_ERROR = 0.68  # the level of one standard error
_LEAST_CHANCE = 0.1  # of an action's frequency; a fitted chance below that is mostly error


class ModelEstimator(Estimator):
    names = ("model",)
    uses_model = True

    def obstacle(self, fit: Fit, target: Target) -> str | None:
        if target.columns:
            policy = option("policy")
            return f"rolls a policy out, so it needs {policy} as a function, and any mask too"
        if fit.log.has_durations and not fit.ground.counts_pairs:
            return f"does not learn how long steps take. Leave out {option('duration')}"
        return None

    def suffices(self, fit: Fit) -> bool:
        """A long run has no episodes to weight, and no Markov state for TD to rely on."""
        return fit.log.is_long_run and not (fit.ground.counts_pairs or fit.log.propensities)

    def score(self, inquiry: Inquiry, target: Target) -> list[Scored]:
        fit = inquiry.fit
        if fit.ground.counts_pairs:  # a table's counts are already the exact model
            return []
        if fit.process.follows_log:
            followed = inquiry.followed(target)
            score = with_backtest(replayed_score(inquiry.along, followed), inquiry, target)
            paths = beside_the_log(followed.tracks, fit)
            return [Scored(score, overrules=TD.names, notes=(about_the_plant(fit),), paths=paths)]
        solved = inquiry.solutions[target].solved
        assert isinstance(solved, SolvedPairs)
        (of_td,) = inquiry.scores(TD, target)
        check = _Check(fit, solved, inquiry.imagined(target))
        # A model of all the rows assumes the same as TD, and blurs less.
        supersedes = TD.names if fit.process.model_leads else ()
        score = with_backtest(check.score(of_td.score), inquiry, target)
        paths = beside_the_log(check.imagined.tracks, fit)
        return [Scored(score, check.joined.critic, supersedes=supersedes, paths=paths)]


MODEL = ModelEstimator()


@dataclass(frozen=True, eq=False)
class _Check:
    """A check sets one policy's rollouts against the real transitions of TD's sample."""

    fit: Fit
    real: SolvedPairs
    imagined: Imagined

    def score(self, td: Score) -> Score:
        fit = self.fit
        scores = [self._of_amount(k, terms, td) for k, terms in enumerate(self._terms_of_starts())]
        distribution = of_rollouts(fit, self.real.sample, self.imagined, self._errors[:, 0])
        score = Score.of_amounts(scores, distribution)
        score = smoothed(score, fit, self.joined, self._weights, self._errors, self._news, td)
        score = score.each(self._without_noise)
        if fit.process.model.recalls:  # its errors then hide that the state misses something
            score = score.each(lambda x, _: x.diagnosed(history_gain=td.diagnostics.history_gain))
        return score

    @cached_property
    def joined(self) -> SolvedPairs:
        """Solve TD on the real and the imagined transitions, which count alike in all.

        The real ones are off-policy and can make it diverge. They then count for less, and the
        decay grows, since the imagined ones alone leave the other states' values free.
        """
        real = self.real.solution
        imagined, total = self._imagined_sums(), real.sums.total
        summed = self.real.passes.share * self.fit.log.totals.transitions
        weight = summed / len(self.imagined.tokens.context)

        def with_less_of_the_real(factor: float) -> DenseSolution:
            lookahead = total.lookaheads[real.target] / factor + weight * sum(imagined.lookaheads)
            sums = Sums(
                gram=total.gram / factor + weight * imagined.gram,
                rewards=total.rewards[..., : real.amounts] / factor + weight * imagined.rewards,
                lookaheads=(lookahead,),
                functionals=total.functionals,
            )
            return replace(real, sums=sums, decay=real.decay * factor, target=0)

        return self.real.stabilised(with_less_of_the_real, EDGE)  # wild values would inflate e

    def _imagined_sums(self) -> Sums:
        real, tokens = self.real.solution, self.imagined.tokens
        trace = 0.0 if real.horizon else _IMAGINED_TRACE
        design = moved(replace(self.real.critic.kernel, trace=trace), real.design.device)
        sums = Sums.zeros(design, folds=1, lookaheads=int(bool(real.horizon)), columns=real.amounts)
        outcomes = list(tokens.amounts.T[1:].to(design.device))
        return sums.add(design, tokens.context, [moved(self._taken, design.device)], outcomes)

    @cached_property
    def _taken(self) -> Decisions:
        return self.real.critic.actions.always(self.imagined.tokens.context.actions)

    @cached_property
    def _ratio_weights(self) -> Tensor:
        """Return weights under which the logged features add up to those that the rollouts met."""
        solution, tokens = self.real.solution, self.imagined.tokens
        design = solution.design
        visits = tokens.visits.to(design.device)
        parts = [
            visits[rows] @ design.of_states(tokens.context.states[rows], self._taken[rows])
            for _, rows in tokens.context.chunks(design.chunk_rows)
        ]
        met = torch.stack(parts).sum(dim=0)[:, None]
        system = solution.sums.total.gram[0] + max(_RATIO_DECAY, solution.decay) * solution.penalty
        return DenseEquations(system, met).solve(met)

    @cached_property
    def _critic_weights(self) -> Tensor:
        """Return the weights of each amount's V, (features, amounts).

        With a horizon, one V stands for all stages, each as it counts in the return.
        """
        solution = self.joined.solution
        stages = self.fit.settings.gamma ** torch.arange(solution.weights.shape[1]).flip(0).double()
        return solution.by_amount @ (stages / stages.sum()).to(solution.design.device)

    @cached_property
    def _read_on_sample(self) -> tuple[Tensor, Tensor]:
        """Return each token's visit ratio, and its V, in one pass over the features."""
        sample = self.real.sample
        columns = torch.column_stack([self._critic_weights, self._ratio_weights])
        decisions = self.real.target.remembered(sample)
        of_pairs, of_states = self.real.solution.design.read_transitions(sample, columns, decisions)
        return of_pairs[:, -1], of_states[:, :-1]

    @cached_property
    def _weights(self) -> Tensor:
        """Return w, (tokens,)."""
        return self._read_on_sample[0] * self._counts

    @cached_property
    def _counts(self) -> Tensor:
        """Return how many transitions each token stands for, or 0 far from all the rollouts.

        A smooth ratio is never quite 0, and errors can be huge where the policy never goes.
        """
        scaler = self.fit.ground.scaler
        low, high = scaler(self.imagined.tokens.context.states).aminmax(dim=0)
        states = scaler(self.real.sample.states)
        is_reached = ((low - FAR_GAP <= states) & (states <= high + FAR_GAP)).all(dim=1)
        return self.real.multiplicities * is_reached

    @cached_property
    def _calibrated(self) -> Tensor:
        """Return w with the change that `smoothed` makes for discrete actions."""
        weights = self._weights.nan_to_num(0, 0, 0)
        if self.real.critic.actions.labels and weights.any():
            return weights + calibration(self.fit, self.joined, weights)
        return weights

    @cached_property
    def _sharpening(self) -> Tensor:
        """Return what w lacks, even once it is calibrated, for the errors of the amounts alone.

        Those of V would make these rougher weights too noisy.
        """
        if not self.real.critic.actions.labels:
            return torch.zeros_like(self._weights)
        return self._sharp_ratios() * self._counts - self._calibrated

    def _sharp_ratios(self) -> Tensor:
        """Return each state's smooth ratio, times π/μ of its discrete action.

        A smooth ratio of pairs would blur the lines at which the policy changes its action. A
        reward often jumps just there, and the model's blur of that would go uncorrected.
        """
        sample, design = self.real.sample, self.real.solution.design
        logger = self.fit.process.logger
        assert isinstance(logger, FittedLogger)
        of_logger = logger.usual.repeat(len(sample), 1)
        of_logger[sample.sources] = logger.chances_by_state(sample)
        decisions = Decisions(of_logger, draws=None, index=torch.arange(len(sample)))
        _, of_states = design.read_transitions(sample, self._ratio_weights, decisions)
        action_ratios = self.real.decisions.mean / of_logger.maximum(_LEAST_CHANCE * logger.usual)
        return (of_states * action_ratios.gather(1, sample.actions[:, None]))[:, 0]

    @cached_property
    def _errors(self) -> Tensor:
        """Return e, (tokens, amounts)."""
        sample, steps = self.real.sample, self.fit.process.held_out_steps
        with asking_off_the_log():
            decisions = self.real.target.after(sample, steps.next_states)
        later = self.real.solution.design.read(steps.next_states, self._critic_weights, decisions)
        discounts = self.fit.settings.gamma * (1 - steps.ending[:, None])
        of_model = steps.amounts + discounts * self._within_bounds(later)
        values = self._within_bounds(self._read_on_sample[1])
        of_log = sample.amounts + sample.discounts[:, None] * values.roll(-1, 0)
        errors = of_log - of_model.view(steps.draws, *of_log.shape).mean(dim=0)
        return errors * sample.is_source[:, None]

    @cached_property
    def _errors_of_amounts(self) -> Tensor:
        """Return the part of e that rests on no V: the amounts' own, on steps that go on."""
        sample, steps = self.real.sample, self.fit.process.held_out_steps
        paid = steps.ongoing.view(steps.draws, *sample.amounts.shape).mean(dim=0)
        return (sample.amounts - paid) * (sample.discounts > 0)[:, None]

    @property
    def _news(self) -> float:
        """Return the share of the correction that is news to the model.

        It has learned from rows that the sample lacks, and its own draws add noise to e. That share
        of the correction's variance is the estimate's.
        """
        process = self.fit.process
        draws = process.held_out_steps.draws
        sampled = min(len(self.real.sample.sources) / process.model.transitions, 1)
        return sampled * draws / (draws + 1)

    def _of_amount(self, amount: int, of_starts: Terms, td: Score) -> Score:
        weights, errors = self._weights, self._errors[:, amount]
        correction = weights * errors + self._sharpening * self._errors_of_amounts[:, amount]
        correction = correction.nan_to_num(0)
        value = of_starts.mean + self._news * float(correction.sum())
        typical_weight = self._news * float(weights @ weights / weights.abs().sum())
        diagnostics = replace(
            td.diagnostics,
            uncovered=self.imagined.uncovered,
            state_values=self._within_bounds(self.joined.state_values)[:, amount].numpy(),
        )
        return Score(
            estimator="model",
            terms=of_starts.plus(on_sample(self.real, correction), self._news**0.5).at(value),
            diagnostics=diagnostics,
            bias=self._bias(amount),
            unseen=unseen(typical_weight, Range.of(errors.numpy()), self.fit, amount),
            assumes=MARKOV,
            uncorrected=of_starts.mean,
        )

    def _bias(self, amount: int) -> Bias:
        """The members' part is twice the standard error of their mean."""
        members, returns = self.imagined.members[:, amount], self.imagined.returns[:, amount]
        bias = {
            "members": 2 * members / (len(members) * (len(members) - 1)) ** 0.5,
            "averaging": np.array([self.imagined.averaging[amount]]),
        }
        if self.fit.log.given is not None:  # else the rollouts' noise is in the episodes' terms
            bias["rollouts"] = 2 * (returns - returns.mean()) / len(returns)
        return bias

    def _terms_of_starts(self) -> list[Terms]:
        """Return the terms of each amount before the correction, with one for each episode."""
        log = self.fit.log
        firsts, tokens = log.firsts, log.firsts.starts.token
        sample_weights = firsts.sample_weights[tokens, None]
        by_token = firsts.rewards.new_zeros(len(firsts), log.amounts)
        if log.given is None:
            by_token[tokens] = self._start_values()
            by_token = by_token * firsts.sample_weights[:, None] + self._gaps_to_rollouts(by_token)
        else:
            by_token[tokens] = sample_weights * torch.from_numpy(self.imagined.returns.mean(axis=0))
        by_token = pad(by_token, (0, 1))
        by_token[tokens, -1:] = sample_weights
        found = self.fit.passes.layout.summed(firsts, by_token)
        return [as_terms(found, sums, found.sums[:, -1]) for sums in found.sums.T[:-1]]

    def _start_values(self) -> Tensor:
        """Return V of each episode's start, (episodes, amounts)."""
        log, solution = self.fit.log, self.joined.solution
        tokens = log.firsts.starts.token
        policy = self.real.target.remembered(log.firsts)[tokens]
        values = solution.design.read(
            log.firsts.states[tokens], solution.by_amount[..., -1], policy
        )
        bounds = values.new_tensor([self.fit.log_of(k).bounds for k in range(log.amounts)])
        return values.nan_to_num(0).clamp(*bounds.T)

    def _gaps_to_rollouts(self, values: Tensor) -> Tensor:
        """Return what the rollouts add to the `values` of the tokens where they start.

        Those starts stand for all, so their gaps are scaled up to the weight of all.
        """
        log = self.fit.log
        tokens, origins = log.start_tokens(), torch.from_numpy(self.imagined.origins)
        counts = torch.bincount(origins, minlength=len(tokens))[:, None]
        sums = torch.zeros_like(values[tokens])
        sums.index_add_(0, origins, torch.from_numpy(self.imagined.returns))
        gaps = (sums / counts - values[tokens]).where(counts > 0, 0)
        scale = log.firsts.sample_weights[log.firsts.starts.token].sum() / (counts > 0).sum()
        return torch.zeros_like(values).index_add_(0, tokens, scale * gaps)

    def _within_bounds(self, values: Tensor) -> Tensor:
        """Keep further outcomes' values, (N, amounts), within what those outcomes allow.

        The kernel and its decay were chosen for the reward, so an outcome's values may run wild.
        """
        of_outcomes = [log.bounds for log in self.fit.parts.outcome_logs]
        return values.clamp(*values.new_tensor([(-torch.inf, torch.inf), *of_outcomes]).T)

    def _without_noise(self, score: Score, amount: int) -> Score:
        """Let the correction move the value only as far as it stands out from its own noise.

        V is rough where the policy seldom goes, so the part that rests on it must be sure. The
        interval stays where the whole correction puts it.
        """
        of_amounts = self._errors_of_amounts[:, amount]
        of_values = self._errors[:, amount] - of_amounts
        noise = self._noise_in(self._calibrated * of_values, confidence=REJECT)
        noise += self._noise_in((self._calibrated + self._sharpening) * of_amounts, _ONE_ERROR)
        return replace(score, exact=score.terms.mean - noise)

    def _noise_in(self, moves: Tensor, confidence: float) -> float:
        """Return the part of the sum of the tokens' `moves` that chance allows at that level."""
        by_unit = on_sample(self.real, (self._news * moves).nan_to_num(0)).by_unit()
        found = float(by_unit.sum())
        sure = beyond_chance(found, t_half_width(by_unit, confidence))
        return found - math.copysign(sure, found)
