"""The model estimator: a policy's mean return in a learned model, checked on the real transitions.

By the simulation lemma, that return is off by Σ_j w_j e_j. Here e_j is a real transition's
r + γ V(s') less the model's, and w_j is how much more often the policy makes it than the log does.
Both V and w come from TD's features, once the imagined transitions have joined the real ones.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from tdformer.evaluation.dynamics.rollouts import Rollouts, asking_off_the_log, roll_out
from tdformer.evaluation.estimators.base import Estimator, Scored, as_terms, on_sample, unseen
from tdformer.evaluation.estimators.distributions import of_rollouts
from tdformer.evaluation.estimators.smoothing import smoothed
from tdformer.evaluation.fit.fit import Fit
from tdformer.evaluation.scores import MARKOV, Bias, Score, Terms
from tdformer.policies.targets import Target
from tdformer.settings.thresholds import EDGE, FAR_GAP
from tdformer.support.devices import moved
from tdformer.support.messages import option
from tdformer.support.progress import working
from tdformer.transitions.survey import Range
from tdformer.values.critics.action_kernel import SolvedPairs
from tdformer.values.critics.base import Solved
from tdformer.values.sums import DenseEquations, DenseSolution, Sums

_IMAGINED_TRACE = 0.9  # they follow the policy, so a trace is sound
_RATIO_DECAY = 1.0  # at least, for the visit ratios, which few rollouts make noisy
_USUAL_DISAGREEMENT = 0.99  # the quantile of the members', on logged transitions


def _obstacle(fit: Fit, target: Target) -> str | None:
    if target.columns:
        return f"rolls a policy out, so it needs {option('policy')} as a function, and any mask too"
    if fit.log.has_durations and not fit.is_table(False):
        return f"does not learn how long steps take. Leave out {option('duration')}"
    return None


def _score(solved: Solved, td: Score) -> list[Scored]:
    if not isinstance(solved, SolvedPairs):  # a table's counts are already the exact model
        return []
    fit = solved.fit
    target = solved.target
    log = solved.fit.log
    settings = solved.fit.settings
    sample = solved.sample
    steps = fit.model_steps
    starts = log.firsts.states[log.start_tokens()] if log.given is None else log.given
    with working("Rolling the policy out", settings.progress):
        rollouts = roll_out(fit.model, target, starts, log, settings)
    joined = _joined(solved, rollouts)
    solution = joined.solution
    design = joined.solution.design

    # With a horizon, one V stands for all stages, each as it counts in the return.
    stages = settings.gamma ** torch.arange(solution.weights.shape[1]).flip(0).double()
    critic = solution.by_amount @ (stages / stages.sum()).to(design.device)
    columns = torch.column_stack([critic, _visit_ratios(solved, rollouts)])
    read, values = design.read_transitions(sample, columns, target.remembered(sample))
    with asking_off_the_log():
        later = design.read(steps.states, critic, target.after(sample, steps.states))
    later, values = (_with_outcomes_in_bounds(x, fit) for x in (later, values[:, :-1]))
    imagined = steps.amounts + settings.gamma * (1 - steps.ending[:, None]) * later
    real = sample.amounts + sample.discounts[:, None] * values.roll(-1, 0)
    errors = (real - imagined.view(-1, *real.shape).mean(dim=0)) * sample.is_source[:, None]
    weights = read[:, -1] * solved.multiplicities

    # The model has learned from rows that the sample lacks, and its own draws add noise to e, so
    # only this share of the correction is news. That share of its variance is the estimate's.
    draws = len(steps.states) // len(sample)
    share = min(len(sample.sources) / fit.model.transitions, 1) * draws / (draws + 1)
    typical = share * float(weights @ weights / weights.abs().sum())
    usual = steps.disagreement[: len(sample)][sample.is_source].quantile(_USUAL_DISAGREEMENT)
    is_strange = rollouts.disagreement > FAR_GAP * usual
    strange = float(rollouts.visits[is_strange].sum() / rollouts.visits.sum())
    uncovered = max(strange, rollouts.uncovered)
    scores = []
    every = _with_outcomes_in_bounds(joined.state_values, fit)
    for amount, terms in enumerate(_imagined_terms(joined, rollouts, starts)):
        correction = weights * errors[:, amount]
        state_values = every[:, amount]
        value = terms.mean + share * float(correction.nansum())
        terms = terms.plus(on_sample(solved, correction.nan_to_num(0)), share**0.5).at(value)
        found = replace(td.diagnostics, uncovered=uncovered, state_values=state_values.numpy())
        bias = _bias(rollouts, amount, log.given is not None)
        rare = unseen(typical, Range.of(errors[:, amount].numpy()), fit, amount)
        scores.append(Score("model", terms, found, bias, rare, assumes=MARKOV))
    score = Score.of_amounts(scores, of_rollouts(solved, rollouts, errors[:, 0]))
    score = smoothed(score, joined, weights, errors, share, td)
    score = score.each(partial(_drawn_back, rollouts, fit))
    if fit.model.inputs.recalls:  # its errors then hide that the state misses something
        gain = td.diagnostics.history_gain
        score = score.each(lambda x, _: x.diagnosed(history_gain=gain))
    return [Scored(score, joined.critic)]


MODEL = Estimator(("model",), _obstacle, _score)


def _with_outcomes_in_bounds(values: Tensor, fit: Fit) -> Tensor:
    """Keep further outcomes' values within their bounds.

    The kernel and its decay were chosen for the reward, so an outcome's values may run wild.
    """
    bounds = [(-torch.inf, torch.inf), *(fit.paying(k).bounds for k in range(1, fit.log.amounts))]
    return values.clamp(*values.new_tensor(bounds).T)


def _drawn_back(rollouts: Rollouts, fit: Fit, score: Score, amount: int) -> Score:
    """An outcome's rough V makes its correction noisy, so the value takes only a share of that.

    It is the best share if the rollouts are off by about a quarter of the range of the log's own
    sums. The interval stays where the whole correction puts it.
    """
    if not amount:
        return score
    plain = float(rollouts.returns[:, amount].mean())
    prior = np.ptp(fit.own_range(amount)) / 4
    noise = np.linalg.norm(score.terms.errors()[1])
    share = float(prior**2 / (prior**2 + noise**2)) if noise else 1.0
    return replace(score, exact=plain + share * (score.terms.mean - plain))


def _bias(rollouts: Rollouts, amount: int, has_given_starts: bool) -> Bias:
    count = len(rollouts.members)
    returns = rollouts.returns[:, amount].numpy()
    # That of the members is twice the standard error of their mean.
    bias = {"members": 2 * rollouts.members[:, amount].numpy() / (count * (count - 1)) ** 0.5}
    bias["averaging"] = np.array([rollouts.averaging[amount]])
    if has_given_starts:
        bias["rollouts"] = 2 * (returns - returns.mean()) / len(returns)
    return bias


def _imagined_terms(joined: Solved, rollouts: Rollouts, starts: Tensor) -> list[Terms]:
    """An episode's term is V of its start, put right by the rollouts from there if it had any."""
    fit = joined.fit
    firsts = joined.fit.log.firsts
    solution = joined.solution
    token = firsts.starts.token
    by_token = firsts.rewards.new_zeros(len(firsts), 1 + fit.log.amounts)
    weights = firsts.sample_weights[token, None]
    values = rollouts.returns.mean(dim=0).expand(len(token), -1)
    if fit.log.given is None:
        policy = joined.target.remembered(firsts)[token]
        values = solution.design.read(firsts.states[token], solution.by_amount[..., -1], policy)
        bounds = values.new_tensor([fit.paying(k).bounds for k in range(fit.log.amounts)])
        values = values.nan_to_num(0).clamp(*bounds.T)
        drawn = fit.log.start_tokens()
        at_drawn = torch.zeros_like(by_token[:, 1:]).index_copy_(0, token, values)[drawn]
        counts = torch.bincount(rollouts.origins, minlength=len(starts))[:, None]
        means = torch.zeros_like(values).index_add_(0, rollouts.origins, rollouts.returns) / counts
        gaps = (means - at_drawn).where(counts > 0, 0) * weights.sum() / (counts > 0).sum()
        by_token.index_add_(0, drawn, pad(gaps, (0, 1)))
    by_token[token] += weights * pad(values, (0, 1), value=1)
    found = fit.passes.layout.summed(firsts, by_token)
    return [as_terms(found, sums, found.sums[:, -1]) for sums in found.sums.T[:-1]]


def _joined(solved: SolvedPairs, rollouts: Rollouts) -> SolvedPairs:
    """Solve TD on the real and the imagined transitions, which count alike in all.

    The real ones are off-policy and can make it diverge. They then count for less, and the decay
    grows, since the imagined ones alone leave the other states' values free.
    """
    fit = solved.fit
    real = solved.solution
    tokens = rollouts.tokens
    trace = 0.0 if real.horizon else _IMAGINED_TRACE
    design = moved(replace(solved.critic.kernel, trace=trace), real.design.device)
    taken = moved(solved.critic.actions.always(tokens.actions), design.device)
    imagined = Sums.zeros(design, 1, int(bool(real.horizon)), real.amounts)
    imagined.add(design, tokens, [taken], list(rollouts.amounts.T[1:].to(design.device)))
    total = real.sums.total
    weight = solved.passes.share * fit.log.totals.transitions / len(tokens)

    def with_less(factor: float) -> DenseSolution:
        gram = total.gram / factor + weight * imagined.gram
        rewards = total.rewards[..., : real.amounts] / factor + weight * imagined.rewards
        lookahead = total.lookaheads[real.target] / factor + weight * sum(imagined.lookaheads)
        sums = Sums(gram, rewards, (lookahead,), gram)
        return replace(real, sums=sums, decay=real.decay * factor, target=0)

    return solved.stabilised(with_less, EDGE)  # wild values would inflate e


def _visit_ratios(solved: SolvedPairs, rollouts: Rollouts) -> Tensor:
    """Return weights under which the logged features add up to those that the rollouts met."""
    solution = solved.solution
    design = solved.solution.design
    tokens = rollouts.tokens
    visits = rollouts.visits.to(design.device)
    taken = solved.critic.actions.always(tokens.actions)
    chunks = (rows for _, rows in tokens.chunks(design.chunk_rows))
    parts = [visits[x] @ design.of_states(tokens.states[x], taken[x]) for x in chunks]
    met = torch.stack(parts).sum(dim=0)[:, None]
    decay = max(_RATIO_DECAY, solution.decay)
    return DenseEquations(solution.sums.total.gram[0] + decay * solution.penalty, met).solve(met)
