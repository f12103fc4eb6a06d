"""A doubt about the log reaches every answer from it, whichever answer it showed in."""

from collections.abc import Iterable, Sequence

from tdformer.evaluation.infer.caveats import needs_no_state
from tdformer.evaluation.infer.choice import Conclusion
from tdformer.evaluation.infer.facts import Facts
from tdformer.evaluation.infer.wording import worded
from tdformer.evaluation.scores import Score
from tdformer.support.messages import Caveat

# These say that the state misses something, or holds something that it should not.
OF_THE_STATE = ("guessed_state", "delayed_effects", "history_would_help", "propensities_disagree")
OF_THE_PROPENSITIES = "implausible_propensities"
OF_THE_LOG = (*OF_THE_STATE, OF_THE_PROPENSITIES)


def shared_doubts(caveats: Iterable[Caveat], scores: Sequence[Score], subject: str) -> list[Caveat]:
    """Return the warnings for other answers, from those of one answer for another policy.

    Args:
        scores: those of that policy.
        subject: what to call the answer.
    """
    codes = list(OF_THE_STATE)
    # Where the log itself shows no late effect at all, the fit has only missed this policy's.
    if not any(x.diagnostics.late_effect for x in scores):
        codes.remove("delayed_effects")
    # Weights that average less than 1 may only show that this policy leaves the logged actions.
    if any((x.diagnostics.mean_ratio or 0) > 1 for x in scores):
        codes.append(OF_THE_PROPENSITIES)
    return [worded(f"{x.code}/shared", subject=subject) for x in caveats if x.code in codes]


def reaching(doubts: Sequence[Caveat], conclusion: Conclusion, facts: Facts) -> list[Caveat]:
    """Return those doubts about the log that concern the estimator which gave an answer."""
    if conclusion.score and needs_no_state(conclusion.score, facts):
        return [x for x in doubts if x.code not in OF_THE_STATE]
    return list(doubts)


def has_doubt_about_the_log(caveats: Iterable[Caveat]) -> bool:
    return any(x.code in OF_THE_LOG for x in caveats)
