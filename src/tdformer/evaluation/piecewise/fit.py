"""The three passes in turn, and the answer that they give."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from torch import Tensor

from tdformer._messages import Caveat, InputError
from tdformer._progress import working
from tdformer.evaluation.answer import Answer
from tdformer.evaluation.census import Census
from tdformer.evaluation.context import Context
from tdformer.evaluation.fitting import ChosenKernel
from tdformer.evaluation.piecewise.checks import (
    check_kernel_still_fits,
    check_not_repeated,
    check_on_sample,
)
from tdformer.evaluation.piecewise.conclusion import conclude
from tdformer.evaluation.piecewise.errors import error_sums
from tdformer.evaluation.piecewise.kernel_sums import KernelSums, kernel_sums, quickest_safe_mixing
from tdformer.evaluation.piecewise.ledger import Choices, Ledger
from tdformer.evaluation.piecewise.passes import run_pass
from tdformer.evaluation.piecewise.solving import solve
from tdformer.evaluation.piecewise.survey import Survey, Totals, survey
from tdformer.evaluation.piecewise.table_sums import TableSums, table_sums
from tdformer.evaluation.piecewise.tokens import Dealer
from tdformer.evaluation.scaling import Scaler
from tdformer.evaluation.selection import choose_space
from tdformer.evaluation.settings import Settings
from tdformer.evaluation.tabular import suits_a_table
from tdformer.evaluation.verdict import NO_TERMINATIONS, Verdict
from tdformer.logs.loading import NO_TRANSITIONS
from tdformer.logs.states import StateSchema
from tdformer.logs.streaming.pieces import Pieces


@dataclass(frozen=True)
class Outcome:
    answer: Answer
    census: Census
    ledger: Ledger | None = None


class PiecewiseFit:
    """With `choices` the kernel is not chosen again, and with `earlier` its sums are added to.

    `is_own` says that the choices were made on this very log.
    """

    def __init__(
        self,
        pieces: Pieces,
        settings: Settings,
        choices: Choices | None = None,
        earlier: Ledger | None = None,
        is_own: bool = False,
    ) -> None:
        self._pieces, self._settings, self._choices = pieces, settings, choices
        self._is_own = is_own
        self._rng = np.random.default_rng(settings.seed)
        schema = pieces.schema
        if choices:
            schema = choices.schema.admitting(schema, new_labels=choices.kernel is None)
        self._earlier = earlier and earlier.recoded(schema)
        self._dealer = Dealer(settings, schema, earlier.totals.census.rows if earlier else 0)

    def run(self, given: Tensor | None) -> Outcome:
        """`given` are start states, as `schema` encodes them."""
        pieces, settings, earlier = self._pieces, self._settings, self._earlier
        given = earlier.given if earlier else given
        work = partial(survey, self._dealer, pieces.rows)
        found = run_pass("Sampling the log", work, pieces, settings.progress)
        totals = self._totals(found)
        if totals.census.never_ends(settings):
            return Outcome(Answer(Verdict([NO_TERMINATIONS])), totals.census)

        self._dealer = dealer = replace(self._dealer, groups=totals.census.groups)
        sample = found.sample(dealer)
        kernel = self._kernel(found, sample)
        sums = self._sums(kernel, sample)
        solved = solve(dealer, kernel, sums, totals, sample, given)
        weigh = partial(error_sums, dealer, solved.solution)
        errors = run_pass("Weighing the errors", weigh, pieces, settings.progress)
        checks = check_on_sample(solved, found, sample, settings.gamma, self._rng)
        if earlier:
            before = earlier.totals.census.transitions / totals.census.transitions
            errors = errors + earlier.errors.diluted(before)
            checks = checks.after(earlier.checks, found.totals.census, totals.census)

        kept = self._choices.share if self._choices and kernel else None
        answer = conclude(dealer, solved, errors, checks, totals, sample, given, kept)
        assert answer.spread
        choices = Choices(dealer.schema, kernel, answer.spread.share if kept is None else kept)
        options = earlier.options if earlier else pieces.options
        ledger = Ledger(choices, options, totals, sums.without_folds(), errors, checks, given)
        return Outcome(answer, totals.census, ledger)

    @property
    def schema(self) -> StateSchema:
        return self._dealer.schema

    def _totals(self, found: Survey) -> Totals:
        census, choices, earlier = found.totals.census, self._choices, self._earlier
        if not census.transitions:
            raise InputError("In the log, {}. {}.".format(*NO_TRANSITIONS))
        caveats: list[Caveat] = []
        if choices and choices.kernel and not self._is_own:
            every = earlier.totals + found.totals if earlier else found.totals
            caveats += check_kernel_still_fits(
                choices.kernel, every, found.pool, self.schema, self._rng
            )
        if earlier:
            caveats += check_not_repeated(earlier.totals, found.totals)
        notes, caveats = self._pieces.notes(census.assumptions), [*census.warnings, *caveats]
        new = replace(
            found.totals, census=replace(census, assumptions=notes, warnings=tuple(caveats))
        )
        return earlier.totals + new if earlier else new

    def _kernel(self, found: Survey, sample: Context) -> ChosenKernel | None:
        horizon, totals = self._settings.stages, found.totals
        if self._choices:
            kernel = self._choices.kernel
            return replace(kernel, trace=0.0) if kernel and horizon else kernel

        def count_distinct(columns: slice) -> int:
            return len(found.distinct[columns.stop is None])

        if suits_a_table(self.schema, totals.census.transitions, count_distinct, found.whole):
            return None
        with working("Choosing the kernel", self._settings.progress):
            scaler = Scaler.fit(found.pool, self.schema, (totals.low, totals.high))
            scaled = sample.with_states(scaler(sample.states))
            return ChosenKernel.of(
                scaler, choose_space(scaled, horizon, self._rng, scaler(found.pool))
            )

    def _sums(self, kernel: ChosenKernel | None, sample: Context) -> KernelSums | TableSums:
        pieces, settings, title = self._pieces, self._settings, "Summing the transitions"
        earlier = self._earlier.sums if self._earlier else None
        if kernel is None:
            counts = run_pass(title, partial(table_sums, self._dealer), pieces, settings.progress)
            return counts + earlier if isinstance(earlier, TableSums) else counts
        scaled = sample.with_states(kernel.scaler(sample.states))
        mixing = quickest_safe_mixing(kernel, scaled, settings.stages, pieces.rows, self._rng)
        work = partial(kernel_sums, self._dealer, kernel, mixing)
        sums = run_pass(title, work, pieces, settings.progress)
        return sums.after(earlier) if isinstance(earlier, KernelSums) else sums
