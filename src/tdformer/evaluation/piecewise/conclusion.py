"""From what the passes found to an answer."""

from dataclasses import replace

from torch import Tensor

from tdformer.evaluation.answer import Answer
from tdformer.evaluation.bounds import rounding_noise, value_bounds
from tdformer.evaluation.context import Context
from tdformer.evaluation.critics import TableCritic
from tdformer.evaluation.interval import Margin, blended_margin, margin_elsewhere, td_margin
from tdformer.evaluation.piecewise.checks import Checks
from tdformer.evaluation.piecewise.errors import GIVEN, STARTS, ErrorSums
from tdformer.evaluation.piecewise.solving import Solved
from tdformer.evaluation.piecewise.survey import Totals
from tdformer.evaluation.piecewise.tokens import Dealer
from tdformer.evaluation.result import ValueFunction
from tdformer.evaluation.verdict import Evidence, judge


def conclude(
    dealer: Dealer,
    solved: Solved,
    errors: ErrorSums,
    checks: Checks,
    totals: Totals,
    sample: Context,
    given: Tensor | None,
    kept_share: float | None,
) -> Answer:
    settings, census, critic = dealer.settings, totals.census, solved.critic
    noise = rounding_noise(census, settings.gamma, settings.stages)
    margin = _margin(dealer, solved, errors, noise, kept_share)
    value = margin.centre
    if isinstance(critic, TableCritic):
        if given is not None or not margin.disagrees:
            value = solved.plain[STARTS if given is None else GIVEN]
        # The last feature stands for the states that the log never leaves from.
        arrivals = solved.solution.adjoints[-1].unflatten(0, (len(solved.plain), -1))[-1].sum()
        unseen = 0.0 if given is None else float(critic.locate(given)[1].double().mean())
        checks = replace(checks, unsupported_share=min(1, float(arrivals)), unfamiliar_share=unseen)

    evidence = Evidence(
        value=value,
        margin=margin,
        state_values=solved.solution.values(sample.some_states()),
        bounds=value_bounds(census, settings.gamma, settings.stages),
        noise=noise,
        held_out_r2=checks.held_out_r2(noise),
        tail_share=totals.tail_weight / census.episodes if given is None else 1.0,
        unsupported_share=checks.unsupported_share,
        unfamiliar_share=checks.unfamiliar_share,
        history_gain=checks.history_gain,
        returns_spread=checks.variance**0.5,
    )
    function = ValueFunction(dealer.schema, critic, evidence.bounds)
    return Answer(judge(census, evidence), function, margin, evidence.held_out_r2)


def _margin(
    dealer: Dealer, solved: Solved, errors: ErrorSums, noise: float, kept_share: float | None
) -> Margin:
    confidence, by_group = dealer.settings.confidence, dealer.units_are_groups
    td, returns, *given = (
        errors.of(i, *pair, by_group)
        for i, pair in enumerate(zip(solved.plain, solved.corrected, strict=True))
    )
    margin = (
        blended_margin(td, returns, confidence, noise, kept_share)
        if by_group
        else td_margin(td, confidence)
    )
    return margin_elsewhere(given[0], margin, confidence) if given else margin
