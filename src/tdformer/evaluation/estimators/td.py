"""The TD estimator: sum, solve, and weigh the errors. It is the same for all features."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from tdformer.evaluation.estimators.base import as_terms, unseen
from tdformer.evaluation.estimators.distributions import of_counts
from tdformer.evaluation.estimators.smoothing import smoothed, with_markov_checks
from tdformer.evaluation.fit.fit import Fit
from tdformer.evaluation.fit.propensities import CountedLogger
from tdformer.evaluation.scores import MARKOV, Diagnostics, Score, Terms
from tdformer.policies.targets import Target
from tdformer.settings.thresholds import NOTABLE
from tdformer.support.devices import moved
from tdformer.support.parallel import Each
from tdformer.transitions.batch import Returns
from tdformer.transitions.log import Passes, spaced
from tdformer.values.critics import KINDS
from tdformer.values.critics.action_kernel import SolvedPairs, with_more_decay
from tdformer.values.critics.base import Features, Solved
from tdformer.values.critics.table import SolvedTable
from tdformer.values.errors import EPISODES, RETURNS, THROUGH_FIT, Asked, Errors, weigh
from tdformer.values.features.nystrom import Nystrom
from tdformer.values.sums import DenseSolution
from tdformer.values.td_layers import Layer, Whitening

_ENDLESS_VALUE = 1e7  # times the largest reward: only a loop at γ = 1 earns that much

# A log must be this many times its sample for layers to pay, and a failed sample grows by as much.
_LARGER = 4


@dataclass(frozen=True)
class Mean:
    """`Mean` is a mean of returns under a solution.

    The last of a solution's is from any given states.

    Attributes:
        plain: for each amount, what they earned, plus ⟨f, w⟩ for the functional f of their values.
        shrinkage: what the decay took off that, to first order.
    """

    plain: list[float]
    shrinkage: list[float]
    adjoint: Tensor
    functional: Tensor

    def terms(self, errors: Errors, column: int, amount: int) -> Terms:
        """Return the mean's terms.

        Given states count as fixed, so their terms differ only by the errors of the fit.
        """
        found = errors.by_unit
        through_fit, returns, _ = found.sums[:, [THROUGH_FIT, RETURNS, EPISODES], column].T
        counts = found.sums[:, EPISODES, 0]
        terms = as_terms(found, returns + counts.sum() * through_fit, counts)
        return terms.at(self.plain[amount] + self.shrinkage[amount])


def solve(
    fit: Fit,
    passes: Passes,
    targets: Sequence[Target],
    earlier: Features | None = None,
    kinds: Sequence[type[Features]] = KINDS,
) -> list[Solved]:
    """Solve for the logging policy alone, or for other targets, which then share the passes.

    Dense features are summed on a sample of a large log, and layers do the rest. Where those do not
    converge the sample grows, at worst to the whole log.
    """
    suited = (kind for kind in kinds if kind.suits(fit, targets[0].on_policy))
    kind = type(earlier) if earlier else next(suited)
    log = fit.log
    found = dict[Target, Solved]()
    share = len(log.sample.sources) / log.survey.totals.transitions
    sample = replace(passes, kept=log.sample, share=share)
    left = list(targets)
    while left and kind.is_dense and passes.share == 1 and 0 < _LARGER * sample.share < 1:
        found |= _by_layers(kind.solve(fit, sample, left, earlier), passes)
        sample = replace(passes, kept=None, share=_LARGER * sample.share)
        left = [x for x in left if x not in found]
    if left:
        found |= zip(left, kind.solve(fit, passes, left, earlier), strict=True)
    return [found[x] for x in targets]


def weighed(every: list[Solved]) -> Iterator[tuple[Solved, list[Mean], list[Errors]]]:
    """Yield each solution with its means, and with how far each episode moves them, by amount."""
    means = list(map(_means, every))
    first = every[0]
    asked = [_asked(x, y) for x, y in zip(every, means, strict=True) if not x.errors]
    work = partial(weigh, first.solution.design, asked, first.passes.layout)
    found = iter(first.passes.run("Weighing the errors", work) if asked else ())
    return ((x, y, x.errors or next(found)[0]) for x, y in zip(every, means, strict=True))


def _by_layers(every: list[Solved], passes: Passes) -> dict[Target, Solved]:
    """Take solutions of a sample to the whole log, and return those that converge.

    The first layer only has to come nearer, so it reads the geometric mean of the two in rows. Each
    later one also weighs the errors, with the weights and adjoints that it began with. So a target
    stops once its weights are near LSTD's and its adjoints have kept their size.
    """
    tuning = every[0].fit.settings.tuning
    done = {}
    design = cast(Nystrom, every[0].solution.design)
    between = replace(passes, kept=None, share=every[0].passes.share ** 0.5)
    running = {x.target: (x, _whitening(x)) for x in every}
    every.clear()  # their sums go as soon as they are scaled up
    for depth, over in enumerate([between, *[passes] * tuning.most_layers], 1):
        found = list[tuple[Asked, Each]]()
        planned = [_with_layer(*x) for x in running.values()]
        for precision in dict.fromkeys(x for _, x in planned):
            alike = [own for own, x in planned if x == precision]
            work = partial(weigh, replace(design, precision=precision), alike, passes.layout)
            found += zip(alike, over.run(f"TD layer {depth}", work), strict=True)
        for own, (errors, products) in found:
            solved, whitening = running.pop(own.target)
            layer = cast(Layer, own.layer)
            solved = solved.with_sums(whitening.after(layer, products), over)
            solution = cast(DenseSolution, solved.solution)
            if over is between:
                running[own.target] = solved, whitening.of_more(solution, products)
                continue
            is_near = whitening.error_left(layer, solution) <= tuning.layer_error
            growth = whitening.growth(own.adjoints, _adjoints(_means(solved)))
            if is_near and abs(growth - 1) <= 2 * NOTABLE:
                done[own.target] = replace(solved, errors=errors)
            else:
                running[own.target] = solved, whitening
        if not running:
            break
    return done


def _with_layer(solved: Solved, whitening: Whitening) -> tuple[Asked, torch.dtype]:
    asked = _asked(solved, _means(solved))
    solution = cast(DenseSolution, solved.solution)
    layer = whitening.layer(solution, asked.adjoints, solved.fit.settings.rng(21))
    return replace(asked, layer=layer), whitening.precision(layer, solution, solved.passes.share)


def _adjoints(means: list[Mean]) -> Tensor:
    return torch.stack([x.adjoint for x in means], dim=1)


def _whitening(solved: Solved) -> Whitening:
    fit = solved.fit
    solution = cast(DenseSolution, solved.solution)
    pool = fit.log.pool
    design = cast(Nystrom, solution.design)
    policy = design.decisions(pool, solved.target)
    tokens = spaced(len(pool), fit.settings)
    probes = torch.cat([design.of_states(pool.states[tokens], policy[tokens]), design.of_centres()])
    transitions = round(solved.passes.share * fit.log.survey.totals.transitions)
    return Whitening(solution, transitions, probes, probes[len(tokens) :])


def _asked(solved: Solved, means: list[Mean]) -> Asked:
    solution = solved.solution
    adjoints = _adjoints(means)
    # A table's rare pair is in no other fold, so there the errors are those of the whole fit.
    if solution.design.is_table and not solved.target.on_policy:
        return Asked(solved.target, [solution.by_amount] * len(solution.can_hold_out), adjoints)
    return Asked(solved.target, solution.held_out_by_amount, adjoints)


def _means(solved: Solved) -> list[Mean]:
    log = solved.fit.log
    solution = solved.solution
    design = solved.solution.design
    functionals = list((solved.functionals / solved.passes.episodes).unbind(dim=1))
    amounts = range(log.amounts)
    none = [0.0] * log.amounts
    logged = [solved.fit.paying(k).totals.earned / log.totals.weights.episodes for k in amounts]
    earned = [none, logged][: len(functionals)]
    if (given := log.given) is not None:
        policy = moved(solved.target.at(given), design.device)
        stages = solution.horizon
        returns = Returns.from_start(torch.arange(len(given)), stages)
        functionals.append(design.functional(given, policy, returns, stages) / len(given))
    return [
        Mean(plain, [solution.shrinkage(u, k) for k in amounts], u, f)
        for known, f in zip([*earned, none], functionals, strict=False)
        for u in [solution.adjoint(f)]
        for plain in [[known[k] + float((f * solution.by_amount[:, k]).sum()) for k in amounts]]
    ]


def of_another(solved: Solved, means: list[Mean], errors: list[Errors]) -> Score:
    """Return TD's score of another policy than the logging one."""
    fit = solved.fit
    mean = means[-1]
    sample = solved.sample
    design = solved.solution.design
    adjoint = mean.adjoint.sum(dim=1, keepdim=True)
    read = design.read_transitions(sample, adjoint, solved.decisions)[0]
    weights = read[:, 0] * solved.multiplicities
    in_log = read[:, 0] * sample.sample_weights * sample.is_source
    typical = float(in_log @ in_log / in_log.abs().sum())
    scores = []
    for amount, own in enumerate(errors):
        terms = mean.terms(own, len(means) - 1, amount)
        rare = unseen(typical, own.surprises, fit, amount)
        diagnostics = Diagnostics(
            uncovered=0.0, state_values=solved.state_values[:, amount].numpy()
        )
        scores.append(Score("td", terms, diagnostics, unseen=rare, assumes=MARKOV))
    if isinstance(solved, SolvedTable):
        score = Score.of_amounts(scores, of_counts(solved)).each(partial(_of_table, solved, mean))
        return with_markov_checks(score, solved, weights, solved.td_errors)
    assert isinstance(solved, SolvedPairs)
    unsupported, unfamiliar = fit.shares_unknown
    stiffer = with_more_decay(solved.solution, 10).by_amount - solved.solution.by_amount

    def with_decay(score: Score, amount: int) -> Score:
        """Bound what TD leaves unbalanced by the decay's pull, in a small step and a large."""
        pulls = 2 * mean.shrinkage[amount], float((mean.functional * stiffer[:, amount]).sum())
        diagnostics = replace(score.diagnostics, unsupported=unsupported, unfamiliar=unfamiliar)
        return replace(score, diagnostics=diagnostics, bias={"decay": np.array(pulls)})

    score = Score.of_amounts(scores).each(with_decay)
    return smoothed(score, solved, weights, solved.td_errors)


def _of_table(solved: SolvedTable, mean: Mean, score: Score, amount: int) -> Score:
    """The adjoint has the expected discounted visits to each state, so all shares are exact."""
    fit = solved.fit
    solution = solved.solution
    table = solved.solution.design.table
    assert solution.policy is not None
    visits, weights = mean.adjoint.sum(dim=1).tensor_split([table.size])
    weights = weights * torch.from_numpy(solution.whole.typical_weights)
    policy = torch.from_numpy(solution.policy)
    q = solution.q(amount)
    counts = solution.by_state(solution.whole.counts)
    # Where the logger is random, a cell is empty by luck, and its action is a typical one.
    prior = cast(CountedLogger, fit.logger).priors[0]
    by_luck = prior / (counts.sum(dim=1, keepdim=True) + prior) > NOTABLE
    # A pair that was logged and has no count was set aside, for leading into a loop.
    by_luck = by_luck & (solution.by_state(np.ones(len(solution.design.pairs))) == 0)
    empty = visits[:, None] * policy * (counts == 0)
    uncovered = float(visits[-1] + (empty * ~by_luck).sum())
    advantages = (counts * (q - (counts * q).sum(1, True) / counts.sum(1, True)).square()).nansum()
    spreads = (policy * (q - (policy * q).sum(dim=1, keepdim=True)).square()).sum(dim=1).sqrt()
    bias = {
        "empty cells": (empty * by_luck).sum()[None] * (advantages / counts.sum()).sqrt() / 2,
        # A rare pair may not have shown its spread, so each gets one more error of the usual size.
        "rare pairs": 2 * solved.usual_error(amount) * weights,
        solved.target.noise: 2 * visits * spreads / solved.target.draws**0.5,
    }
    unfamiliar = 0.0
    if fit.log.given is not None:
        unfamiliar = float(table.unseen(fit.log.given, fit.settings.tuning).double().mean())
    diagnostics = replace(score.diagnostics, uncovered=min(uncovered, 1.0), unfamiliar=unfamiliar)
    # Only a loop that never ends, at γ = 1, earns that much.
    largest = fit.paying(amount).totals.largest_reward
    is_endless = abs(mean.plain[amount]) > _ENDLESS_VALUE * largest
    terms = score.terms.at(math.nan) if is_endless else score.terms
    found = {name: x.numpy() for name, x in bias.items()}
    return replace(score, terms=terms, diagnostics=diagnostics, bias=found)
