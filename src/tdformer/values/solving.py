"""Solving TD for a policy: sum, solve, and weigh the errors. It is the same for all features."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import torch
from torch import Tensor

from tdformer.policies.targets import Target
from tdformer.settings.thresholds import NOTABLE
from tdformer.support.devices import moved
from tdformer.support.parallel import Each
from tdformer.transitions.batch import Returns
from tdformer.transitions.log import Passes, spaced
from tdformer.values.critics import KINDS
from tdformer.values.critics.base import Features, Solved
from tdformer.values.errors import Asked, Errors, weigh
from tdformer.values.features.nystrom import Nystrom
from tdformer.values.groundwork import Groundwork
from tdformer.values.sums import DenseSolution
from tdformer.values.td_layers import Layer, Whitening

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


@dataclass(frozen=True)
class Weighed:
    """A solution is weighed once it has its `means`, and each amount's `errors` in them."""

    solved: Solved
    means: list[Mean]
    errors: list[Errors]


def solve(
    ground: Groundwork,
    passes: Passes,
    targets: Sequence[Target],
    given: Tensor | None = None,
    earlier: Features | None = None,
    kinds: Sequence[type[Features]] = KINDS,
) -> list[Solved]:
    """Solve for the logging policy alone, or for other targets, which then share the passes.

    Dense features are summed on a sample of a large log, and layers do the rest. Where those do not
    converge the sample grows, at worst to the whole log.
    """
    suited = (kind for kind in kinds if kind.suits(ground, targets[0].on_policy))
    kind = type(earlier) if earlier else next(suited)
    log = ground.log
    found = dict[Target, Solved]()
    share = len(log.sample.sources) / log.survey.totals.transitions
    sample = replace(passes, kept=log.sample, share=share)
    left = list(targets)
    while left and kind.is_dense and passes.share == 1 and 0 < _LARGER * sample.share < 1:
        found |= _by_layers(kind.solve(ground, sample, left, earlier), passes, given)
        sample = replace(passes, kept=None, share=_LARGER * sample.share)
        left = [x for x in left if x not in found]
    if left:
        found |= zip(left, kind.solve(ground, passes, left, earlier), strict=True)
    return [found[x] for x in targets]


def weighed(every: list[Solved], given: Tensor | None) -> list[Weighed]:
    """Return each solution with its means. Those that need a pass for their errors share it."""
    means = [_means(solved, given) for solved in every]
    first = every[0]
    asked = [_asked(x, y) for x, y in zip(every, means, strict=True) if not x.errors]
    work = partial(weigh, first.solution.design, asked, first.passes.layout)
    found = iter(first.passes.run("Weighing the errors", work) if asked else ())
    return [Weighed(x, y, x.errors or next(found)[0]) for x, y in zip(every, means, strict=True)]


def _by_layers(every: list[Solved], passes: Passes, given: Tensor | None) -> dict[Target, Solved]:
    """Take solutions of a sample to the whole log, and return those that converge.

    The first layer only has to come nearer, so it reads the geometric mean of the two in rows. Each
    later one also weighs the errors, with the weights and adjoints that it began with. So a target
    stops once its weights are near LSTD's and its adjoints have kept their size.
    """
    tuning = every[0].ground.settings.tuning
    done = {}
    design = cast(Nystrom, every[0].solution.design)
    between = replace(passes, kept=None, share=every[0].passes.share ** 0.5)
    running = {x.target: (x, _whitening(x)) for x in every}
    every.clear()  # their sums go as soon as they are scaled up
    for depth, over in enumerate([between, *[passes] * tuning.most_layers], 1):
        found = list[tuple[Asked, Each]]()
        planned = [_with_layer(*x, given) for x in running.values()]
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
            growth = whitening.growth(own.adjoints, _adjoints(_means(solved, given)))
            if is_near and abs(growth - 1) <= 2 * NOTABLE:
                done[own.target] = replace(solved, errors=errors)
            else:
                running[own.target] = solved, whitening
        if not running:
            break
    return done


def _with_layer(
    solved: Solved, whitening: Whitening, given: Tensor | None
) -> tuple[Asked, torch.dtype]:
    asked = _asked(solved, _means(solved, given))
    solution = cast(DenseSolution, solved.solution)
    layer = whitening.layer(solution, asked.adjoints, solved.ground.settings.rng(21))
    return replace(asked, layer=layer), whitening.precision(layer, solution, solved.passes.share)


def _adjoints(means: list[Mean]) -> Tensor:
    return torch.stack([x.adjoint for x in means], dim=1)


def _whitening(solved: Solved) -> Whitening:
    ground = solved.ground
    solution = cast(DenseSolution, solved.solution)
    pool = ground.log.pool
    design = cast(Nystrom, solution.design)
    policy = design.decisions(pool, solved.target)
    tokens = spaced(len(pool))
    probes = torch.cat([design.of_states(pool.states[tokens], policy[tokens]), design.of_centres()])
    transitions = round(solved.passes.share * ground.log.survey.totals.transitions)
    return Whitening(solution, transitions, probes, probes[len(tokens) :])


def _asked(solved: Solved, means: list[Mean]) -> Asked:
    solution = solved.solution
    adjoints = _adjoints(means)
    # A table's rare pair is in no other fold, so there the errors are those of the whole fit.
    if solution.design.is_table and not solved.target.on_policy:
        return Asked(solved.target, [solution.by_amount] * len(solution.can_hold_out), adjoints)
    return Asked(solved.target, solution.held_out_by_amount, adjoints)


def _means(solved: Solved, given: Tensor | None) -> list[Mean]:
    log = solved.ground.log
    solution = solved.solution
    design = solved.solution.design
    functionals = list((solved.functionals / solved.passes.episodes).unbind(dim=1))
    amounts = range(log.amounts)
    none = [0.0] * log.amounts
    logged = [
        (log.totals.of_outcome(k) if k else log.totals).earned / log.totals.weights.episodes
        for k in amounts
    ]
    earned = [none, logged][: len(functionals)]
    if given is not None:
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
