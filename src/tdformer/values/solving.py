"""Solving TD for a policy: sum, solve, and weigh the errors. It is the same for all features."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import torch
from torch import Tensor

from tdformer.policies.targets import Target
from tdformer.settings.thresholds import NOTABLE
from tdformer.support.devices import moved
from tdformer.transitions.batch import Returns
from tdformer.transitions.log import Passes, spaced
from tdformer.values.critics import KINDS
from tdformer.values.critics.base import Features, Solved
from tdformer.values.errors import Answer, Asked, Errors, Weighing, weigh
from tdformer.values.features.nystrom import Nystrom
from tdformer.values.groundwork import Groundwork
from tdformer.values.sums import DenseSolution
from tdformer.values.td_layers import Probes, Whitening

_LARGER = 4  # a log that is this many times its sample gets layers
_SAMPLE_GROWTH = 4  # where the layers have not converged
_MOST_CHANGE = 2 * NOTABLE  # of the adjoints in a last layer, which weighs errors with the old ones
_SKETCH_STREAM = 21


@dataclass(frozen=True)
class Mean:
    """A mean of returns under a solution. The last of a solution's is from any given states.

    Attributes:
        plain: for each amount, what they earned, plus ⟨f, w⟩ where f is the `functional`.
        shrinkage: what the decay took off that, to first order.
        adjoint, functional: (m, stages).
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
    if earlier:
        kind = type(earlier)
    else:
        kind = next(kind for kind in kinds if kind.suits(ground, targets[0].on_policy))

    log = ground.log
    solutions: dict[Target, Solved] = {}
    unsolved = list(targets)
    share = len(log.sample.sources) / log.survey.totals.transitions
    sample = replace(passes, kept=log.sample, share=share)
    while unsolved and kind.is_dense and passes.share == 1 and 0 < _LARGER * sample.share < 1:
        # The solutions of the sample get no name here, so that their sums can be freed.
        running = _started(kind.solve(ground, sample, unsolved, earlier), given)
        for layers in _converged(running, passes):
            solutions[layers.solved.target] = layers.result(may_adapt=earlier is None)
        unsolved = [target for target in unsolved if target not in solutions]
        sample = replace(passes, kept=None, share=_SAMPLE_GROWTH * sample.share)

    if unsolved:
        solutions |= zip(unsolved, kind.solve(ground, passes, unsolved, earlier), strict=True)
    return [solutions[target] for target in targets]


def weighed(solutions: list[Solved], given: Tensor | None) -> list[Weighed]:
    """Return each solution with its means. Those that need a pass for their errors share it."""
    means = {solved: _means(solved, given) for solved in solutions}
    errors = {solved: solved.errors for solved in solutions if solved.errors}
    if unweighed := [solved for solved in solutions if not solved.errors]:
        questions = [Asked(each.target, _weighing(each, means[each])) for each in unweighed]
        passes = solutions[0].passes
        work = partial(weigh, solutions[0].solution.design, questions, passes.layout)
        for solved, answer in zip(unweighed, passes.run("Weighing the errors", work), strict=True):
            errors[solved] = answer.errors
    return [Weighed(solved, means[solved], errors[solved]) for solved in solutions]


class _Layers:
    """These are the layers of one target, which take its solution from a sample to the whole log.

    The first one only has to come nearer. Each later one also weighs the errors, with the weights
    and adjoints that it began with. So they have converged once the weights are near LSTD's and
    the adjoints have kept their size.
    """

    def __init__(self, of_sample: Solved, given: Tensor | None) -> None:
        self.solved = of_sample
        self.has_converged = False
        self._given = given
        self._means = _means(of_sample, given)
        rows = round(of_sample.passes.share * of_sample.ground.log.survey.totals.transitions)
        self._whitening = Whitening(self._solution, rows, _probes(of_sample), is_first=True)

    def next_layer(self, is_first: bool) -> tuple[Asked, torch.dtype]:
        """Return what the next pass is asked, and the precision that its scores need."""
        solved = self.solved
        rng = solved.ground.settings.rng(_SKETCH_STREAM)
        layer = self._whitening.layer(self._solution, _adjoints(self._means), rng)
        weighing = None if is_first else _weighing(solved, self._means)
        precision = self._whitening.precision(layer, self._solution, solved.passes.share)
        return Asked(solved.target, weighing, layer), precision

    def take(self, asked: Asked, answer: Answer, passes: Passes) -> None:
        """Make the step of a layer that has gone over those passes."""
        assert asked.layer
        assert answer.products
        self.solved = self.solved.with_sums(
            self._whitening.after(asked.layer, answer.products), passes
        )
        self._means = _means(self.solved, self._given)
        if not asked.weighing:
            self._whitening = self._whitening.of_more(self._solution, answer.products)
            return

        error_left = self._whitening.error_left(asked.layer, self._solution)
        growth = self._whitening.growth(asked.weighing.adjoints, _adjoints(self._means))
        is_near = error_left <= self.solved.ground.settings.tuning.layer_error
        self.has_converged = is_near and abs(growth - 1) <= _MOST_CHANGE
        self.solved = replace(self.solved, errors=answer.errors)

    def result(self, may_adapt: bool) -> Solved:
        """Return the solution, with its penalty chosen anew for the whole log if that may be."""
        if not may_adapt:
            return self.solved
        functionals = [mean.functional for mean in self._means]
        return self.solved.with_best_penalty(self._whitening.probes, functionals)

    @property
    def _solution(self) -> DenseSolution:
        return cast(DenseSolution, self.solved.solution)


def _started(of_sample: list[Solved], given: Tensor | None) -> list[_Layers]:
    return [_Layers(solved, given) for solved in of_sample]


def _converged(running: list[_Layers], passes: Passes) -> Iterator[_Layers]:
    """Run layers, and yield those that converge.

    The first reads the geometric mean of the sample's rows and the log's.
    """
    sample_share = running[0].solved.passes.share
    most_layers = running[0].solved.ground.settings.tuning.most_layers
    _run_layer(running, replace(passes, kept=None, share=sample_share**0.5), depth=1)
    for depth in range(2, 2 + most_layers):
        _run_layer(running, passes, depth)
        yield from (layers for layers in running if layers.has_converged)
        running = [layers for layers in running if not layers.has_converged]
        if not running:
            return


def _run_layer(running: list[_Layers], passes: Passes, depth: int) -> None:
    """Make one layer for each target. Those that need the same precision share a pass."""
    by_precision: dict[torch.dtype, dict[_Layers, Asked]] = {}
    for layers in running:
        asked, precision = layers.next_layer(is_first=depth == 1)
        by_precision.setdefault(precision, {})[layers] = asked

    for precision, questions in by_precision.items():
        design = replace(cast(Nystrom, running[0].solved.solution.design), precision=precision)
        work = partial(weigh, design, list(questions.values()), passes.layout)
        answers = passes.run(f"TD layer {depth}", work)
        for (layers, asked), answer in zip(questions.items(), answers, strict=True):
            layers.take(asked, answer, passes)


def _probes(solved: Solved) -> Probes:
    pool = solved.ground.log.pool
    design = cast(Nystrom, solved.solution.design)
    tokens = spaced(len(pool))
    policy = design.decisions(pool, solved.target)[tokens]
    return Probes(states=design.of_states(pool.states[tokens], policy), centres=design.of_centres())


def _adjoints(means: list[Mean]) -> Tensor:
    """Return all the adjoints, (m, estimates, stages)."""
    return torch.stack([mean.adjoint for mean in means], dim=1)


def _weighing(solved: Solved, means: list[Mean]) -> Weighing:
    solution = solved.solution
    # A table's rare pair is in no other fold, so there the errors are those of the whole fit.
    if solution.design.is_table and not solved.target.on_policy:
        return Weighing([solution.by_amount] * len(solution.can_hold_out), _adjoints(means))
    return Weighing(solution.held_out_by_amount, _adjoints(means))


def _means(solved: Solved, given: Tensor | None) -> list[Mean]:
    """Return the means of a batch's `returns`, and then that of the values of any given states."""
    log = solved.ground.log
    nothing = [0.0] * log.amounts
    of_starts, *of_tails = (solved.functionals / solved.passes.episodes).unbind(dim=1)
    means = [_mean(solved, of_starts, earned=nothing)]
    if of_tails:
        totals = [log.totals, *(log.totals.of_outcome(k) for k in range(1, log.amounts))]
        earned = [each.earned / log.totals.weights.episodes for each in totals]
        means.append(_mean(solved, of_tails[0], earned))
    if given is not None:
        means.append(_mean(solved, _functional_of(given, solved), earned=nothing))
    return means


def _mean(solved: Solved, functional: Tensor, earned: list[float]) -> Mean:
    solution = solved.solution
    adjoint = solution.adjoint(functional)
    amounts = range(len(earned))
    return Mean(
        plain=[earned[k] + float((functional * solution.by_amount[:, k]).sum()) for k in amounts],
        shrinkage=[solution.shrinkage(adjoint, k) for k in amounts],
        adjoint=adjoint,
        functional=functional,
    )


def _functional_of(states: Tensor, solved: Solved) -> Tensor:
    """Return the functional of the states' mean value, (m, stages)."""
    design = solved.solution.design
    horizon = solved.solution.horizon
    policy = moved(solved.target.at(states), design.device)
    returns = Returns.from_start(torch.arange(len(states)), horizon)
    return design.functional(states, policy, returns, horizon) / len(states)
