"""The model estimator: a policy's mean return in a learned model, checked on the real transitions.

By the simulation lemma, that return is off by Σ_j w_j e_j. Here e_j is a real transition's
r + γ V(s') less the model's, and w_j is how much more often the policy makes it than the log does.
Both V and w come from TD's features, once the imagined transitions have joined the real ones.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from tdformer._devices import moved
from tdformer._progress import working
from tdformer.evaluation.checks import held_out
from tdformer.evaluation.checks.balance import balance
from tdformer.evaluation.checks.own_episodes import own_episodes
from tdformer.evaluation.checks.verdict import Evidence
from tdformer.evaluation.core import intervals
from tdformer.evaluation.core.errors import (
    ABSOLUTE_WEIGHT,
    EPISODES,
    LAGGED,
    RETURNS,
    SQUARED_WEIGHT,
    THROUGH_FIT,
)
from tdformer.evaluation.core.log import Log, Starts
from tdformer.evaluation.core.lstd import Trace
from tdformer.evaluation.core.sums import DenseEquations, DenseSolution, Sums
from tdformer.evaluation.core.survey import Range
from tdformer.evaluation.dynamics.model import Model, Step
from tdformer.evaluation.dynamics.rollouts import Rollouts, asking_off_the_log, roll_out
from tdformer.evaluation.features.action_kernel import ActionKernel, PairFit


class Modelled(NamedTuple):
    """`missed` is how far TD may be off, by what its features miss and the model does not."""

    evidence: Evidence
    critic: ActionKernel
    missed: float


def by_model(fit: PairFit) -> list[Modelled]:
    """For each of the log's `starts`."""
    log, target, sample = fit.log, fit.target, fit.log.sample
    checked = log.pool.remembered(_Checked, lambda: _Checked.of(log))
    with working("Rolling the policy out", log.settings.progress):
        every = [roll_out(checked.model, target, x.states, log) for x in log.starts]
    joined = _joined(fit, every[0])
    solution, design, steps = joined.solution, joined.solution.design, checked.steps
    state_values, critic = joined.state_values, joined.critic

    # With a horizon, one V stands for all stages, each as it counts in the return.
    stages = log.settings.gamma ** torch.arange(solution.weights.shape[1]).flip(0).double()
    weights = solution.weights @ (stages / stages.sum()).to(design.device)
    # Q and the ratios, for each segment apart, so that none changes the rounding of another.
    columns = (torch.column_stack([weights, _visit_ratios(fit, x)]) for x in every)
    both = [design.read_transitions(sample, x, target.remembered(sample)) for x in columns]
    reads, values = [q for q, _ in both], both[0][1][:, 0]
    with asking_off_the_log():
        following = target.at(steps.states, int(sample.row.min()))
    later = design.read(steps.states, weights, following)
    real = sample.rewards + sample.discounts * values.roll(-1)
    imagined = steps.rewards + log.settings.gamma * (1 - steps.ending) * later
    errors, misses = ((real - x) * sample.is_source for x in (imagined, reads[0][:, 0]))
    # One draw of the model's next state doubles the variance of that part of an error.
    drawn = sample.discounts * (values.roll(-1) - later)
    lasting = errors - (1 - 0.5**0.5) * drawn
    # The model's errors have its drawn noise in them, and TD's what its features miss.
    gain = held_out.history_gain(log, fit.logged, errors=min(errors, misses, key=Tensor.norm))

    def gains(tokens: Tensor, actions: Tensor) -> Tensor:
        """In rewards only, since dynamics are smooth in the action."""
        changed = replace(sample, actions=sample.actions.index_copy(0, tokens, actions))
        return sample.rewards[tokens] - checked.model.held_out(changed, tokens, log).rewards

    found = []
    for segment, (starts, rollouts) in enumerate(zip(log.starts, every, strict=True)):
        ratio = (
            reads[segment][:, 1] * sample.is_source * log.summed_transitions / len(sample.sources)
        )
        change, left, peak = balance(log, target, target.remembered(sample), ratio, errors, gains)
        ratio = ratio + change
        support = replace(fit.support_of_starts(starts), uncovered=checked.uncovered(rollouts, fit))
        terms = _Terms(ratio, errors, lasting, len(sample.sources) / checked.model.transitions)
        mean = _mean(fit, solution, starts, terms, rollouts.value, 1 - support.uncovered)
        # What the errors would come to if all had one sign, and the scale of any value's error.
        drift, size = float(ratio.abs() @ errors.abs()), float(state_values.std(correction=0))
        bias = math.hypot(log.tuning.bias_of_model * drift, log.tuning.least_model_bias * size)
        other = math.hypot(rollouts.noise, rollouts.spread, bias, left)
        interval = _interval(mean, other, Range.of(lasting.numpy()), log)
        interval = intervals.widened(interval, 0, peak)
        tail_share = starts.totals.tail_weight / starts.totals.episodes
        evidence = Evidence(interval.centre, interval, state_values, support, tail_share, gain)
        own = own_episodes(log, solution, target.remembered(sample), segment)
        evidence = replace(evidence, own_episodes=own)
        excess = float(ratio.abs().sum() * (ratio.abs() @ (misses.square() - errors.square())))
        found.append(Modelled(evidence, critic, max(excess, 0) ** 0.5))
    return found


@dataclass(frozen=True, eq=False)
class _Checked:
    """A model, with what the member that never saw it makes of each token of the log's sample."""

    model: Model
    steps: Step
    usual_disagreement: float

    @classmethod
    def of(cls, log: Log) -> "_Checked":
        model, sample, tuning = Model.fit(log), log.sample, log.tuning
        steps = model.held_out(sample, torch.arange(len(sample)), log)
        usual = steps.disagreement[sample.is_source].quantile(tuning.usual_disagreement)
        return cls(model, steps, float(usual))

    def uncovered(self, rollouts: Rollouts, fit: PairFit) -> float:
        """If the log's actions follow from its states, the members agree on what none has seen."""
        strange = rollouts.disagreement > fit.log.tuning.strange * self.usual_disagreement
        untried = fit.coverage.untried(rollouts.tokens, rollouts.visits)
        share = float(rollouts.visits[strange].sum() / rollouts.visits.sum())
        return max(share, untried, rollouts.astray)


def _joined(fit: PairFit, rollouts: Rollouts) -> PairFit:
    """TD on the real and the imagined transitions, which count alike in all.

    The real ones are off-policy and can make it diverge. They then count for less, and the decay
    grows, since the imagined ones alone leave the other states' values free.
    """
    log, real, tokens = fit.log, fit.solution, rollouts.tokens
    trace = 0.0 if real.horizon else log.tuning.imagined_trace
    design = moved(replace(fit.critic.kernel, trace=trace), real.design.device)
    taken = moved(fit.critic.actions.always(tokens.actions), design.device)
    imagined = Sums.zeros(design, 1, int(bool(real.horizon))).add(design, tokens, [taken])
    total, weight = real.sums.total, log.summed_transitions / len(tokens)

    def with_less(factor: float) -> DenseSolution:
        gram = total.gram / factor + weight * imagined.gram
        rewards = total.rewards[..., :1] / factor + weight * imagined.rewards
        lookahead = total.lookaheads[real.target] / factor + weight * sum(imagined.lookaheads)
        sums = Sums(gram, rewards, (lookahead,), gram)
        return replace(real, sums=sums, decay=real.decay * factor, target=0)

    return fit.tamed(with_less, log.tuning.joined_tame_share)


def _visit_ratios(fit: PairFit, rollouts: Rollouts) -> Tensor:
    """Weights that make the logged transitions' features add up to those that the rollouts met."""
    solution, design, tokens = fit.solution, fit.solution.design, rollouts.tokens
    visits, taken = rollouts.visits.to(design.device), fit.critic.actions.always(tokens.actions)
    chunks = (rows for _, rows in tokens.chunks(design.chunk_rows))
    parts = [visits[x] @ design.of_states(tokens.states[x], taken[x]) for x in chunks]
    met = torch.stack(parts).sum(dim=0)[:, None]
    decay = max(fit.log.tuning.ratio_decay, solution.decay)
    return DenseEquations(solution.sums.total.gram[0] + decay * solution.penalty, met).solve(met)


class _Terms(NamedTuple):
    """Of the sample's tokens, which are a `share` of those that the model saw.

    The `lasting` errors have only the variance of the real transitions.
    """

    ratio: Tensor
    errors: Tensor
    lasting: Tensor
    share: float


def _mean(
    fit: PairFit,
    solution: DenseSolution,
    starts: Starts,
    of_tokens: _Terms,
    imagined: float,
    covered: float,
) -> intervals.Mean:
    """The sums that TD keeps for each unit, with the model's errors in place of TD's."""
    log, sample, (ratio, errors, lasting, share) = fit.log, fit.log.sample, of_tokens
    firsts = log.first_rows(starts) if starts.given is None else sample
    units = torch.cat([sample.unit, firsts.unit]).unique()
    trace = Trace(log.tuning.lag_trace, sample.discounts)
    earlier = trace(ratio[:, None].clone(), slice(0, len(sample)))[:, 0]
    # Ratios change slowly, so the model's own bias would pass for a delayed effect.
    earlier -= ratio * (earlier @ ratio / (ratio @ ratio)).nan_to_num(0)
    terms = errors.new_zeros(len(sample), SQUARED_WEIGHT + 1)
    terms[:, THROUGH_FIT], terms[:, LAGGED] = share**0.5 * ratio * lasting, earlier * errors
    terms[:, ABSOLUTE_WEIGHT], terms[:, SQUARED_WEIGHT] = ratio.abs(), share * ratio.square()
    unit = torch.searchsorted(units, sample.unit)
    by_unit = terms.new_zeros(len(units), terms.shape[1]).index_add_(0, unit, terms)

    # What the sample's luck, the model's draws and extrapolated ratios add to the correction counts
    # only beyond chance.
    corrections = torch.bincount(unit, ratio * errors)
    correction, chance = float(corrections.sum()), float(corrections.norm())
    real = covered * min(float(by_unit[:, THROUGH_FIT].norm()) / chance, 1) ** 2 if chance else 0.0
    beyond_chance = max(correction**2 - (log.tuning.correction_errors * chance) ** 2, 0)
    plain = imagined + real * correction
    value = plain + (1 - real) * (beyond_chance and beyond_chance / correction)
    if starts.given is None:
        token = firsts.starts.token
        values = solution.values(firsts.states[token], fit.target.remembered(firsts)[token])
        unit = torch.searchsorted(units, firsts.unit[token])
        by_unit[:, RETURNS].index_add_(0, unit, values.clamp(*log.bounds))
        by_unit[:, EPISODES] = torch.bincount(unit, minlength=len(units))
    plain, value = (min(max(x, log.bounds[0]), log.bounds[1]) for x in (plain, value))
    return intervals.Mean(plain, value, units, by_unit)


def _interval(
    mean: intervals.Mean, other_error: float, surprises: Range, log: Log
) -> intervals.Interval:
    found = intervals.off_policy(mean, other_error, surprises, log)
    # A few episodes may hold most of the model's errors, and still little of its uncertainty.
    sampled = intervals.t_half_width(found.errors, log.settings.confidence)
    return (
        found if 2 * sampled**2 > found.half_width**2 else replace(found, dominant_units=math.inf)
    )
