"""When an estimate earns each warning. `wording.py` has their words."""

from collections.abc import Sequence

from tdformer.evaluation.infer.facts import Facts
from tdformer.evaluation.infer.intervals import Estimate
from tdformer.evaluation.infer.wording import about_a_late_effect, worded
from tdformer.evaluation.scores import MARKOV, Diagnostics, Score, events_unseen
from tdformer.settings.thresholds import (
    FEW_GROUPS,
    NOTABLE,
    UNSUPPORTED,
)
from tdformer.support.messages import Caveat

_LATE_SHARE = 0.03  # of an outcome's variance; misfit on Markov logs leaves half of that
_FEW_DOMINANT_UNITS = 2.5  # one or two episodes carry the variance
_POOR_FIT = -0.25  # R²; noise alone takes sound values a little below 0
_WIDE = 0.5  # of the bounds' span: a wider interval says little
_MOSTLY_CUT_OFF = 0.5  # above this share of a value, what follows the cut-offs decides it
_LEVEL_OF_UNSEEN = 0.95  # for warnings by the rule of three, whatever the interval's level


def one_of_each(caveats: Sequence[Caveat]) -> list[Caveat]:
    """Return the first warning with each code."""
    firsts: dict[str, Caveat] = {}
    for caveat in caveats:
        firsts.setdefault(caveat.code, caveat)
    return list(firsts.values())


def with_new(caveats: Sequence[Caveat], more: Sequence[Caveat]) -> list[Caveat]:
    """Add the warnings whose codes are not there yet."""
    known = {x.code for x in caveats}
    return [*caveats, *(x for x in more if x.code not in known)]


def needs_no_state(score: Score, facts: Facts) -> bool:
    """Tell whether a value rests on logged propensities, and mostly on logged steps."""
    return score.diagnostics.by_propensities and facts.tail_share <= _MOSTLY_CUT_OFF


def about_the_log(estimate: Estimate, facts: Facts) -> list[Caveat]:
    caveats = _about_the_units(estimate, facts)
    if facts.bounds == (0, 0):
        caveats.append(worded("zero_rewards"))
    elif facts.is_constant and facts.tail_share > UNSUPPORTED:
        caveats.append(worded("constant_rewards"))
    return caveats


def _about_the_units(estimate: Estimate, facts: Facts) -> list[Caveat]:
    """Warn if the independent units are too few, or too uneven, for a t-interval."""
    groups = facts.groups
    if groups < FEW_GROUPS:
        unit = "episode" if groups == facts.episodes else "group"
        units = f"{unit}s" if groups > 1 else unit
        where = "segment" if facts.is_segment else "log"
        return [worded("few_episodes", where=where, count=groups, units=units, least=FEW_GROUPS)]

    sampling_error = max(Estimate(0, estimate.units, estimate.errors).sides(facts.confidence))
    is_mostly_sampling = sampling_error > max(estimate.bound, facts.noise)
    too_few_dominant = min(_FEW_DOMINANT_UNITS, NOTABLE * groups)
    if is_mostly_sampling and estimate.dominant_units() < too_few_dominant:
        return [worded("rare_outcomes")]

    may_miss_outcomes = groups < events_unseen(_LEVEL_OF_UNSEEN) / NOTABLE
    if may_miss_outcomes and max(sampling_error, estimate.bound) <= facts.noise:
        return [worded("no_variation", count=facts.episodes)]
    return []


def about_the_support(diagnostics: Diagnostics) -> list[Caveat]:
    caveats = []
    if diagnostics.unfamiliar > NOTABLE:
        caveats.append(worded("unfamiliar_start_states", share=diagnostics.unfamiliar))
    # The log does not go on from an unfamiliar start either, which needs no second warning.
    if diagnostics.unsupported > max(UNSUPPORTED, diagnostics.unfamiliar + 1e-9):
        caveats.append(worded("cut_off_early", share=diagnostics.unsupported))
    if diagnostics.dither_needed:
        dither = ", ".join(f"{x:.2g}" for x in diagnostics.dither_needed)
        caveats.append(worded("poor_coverage/dither", dither=dither))
    elif (diagnostics.uncovered or 0) > NOTABLE:
        caveats.append(worded("poor_coverage", share=diagnostics.uncovered))
    return caveats


def about_the_assumptions(score: Score, facts: Facts) -> list[Caveat]:
    diagnostics = score.diagnostics
    caveats = []
    if score.assumes >= MARKOV:
        caveats += about_late_effects(diagnostics)
    if diagnostics.history_gain > NOTABLE and _rests_on_states(diagnostics, facts):
        caveats.append(worded("history_would_help", share=diagnostics.history_gain))
    if diagnostics.mean_ratio is not None:
        caveats.append(_about_the_mean_ratio(diagnostics.mean_ratio, facts))
    return caveats


def _about_the_mean_ratio(ratio: float, facts: Facts) -> Caveat:
    cause = ", or the policy takes actions that the logging policy never did" if ratio < 1 else ""
    return worded("implausible_propensities", name=facts.propensities, value=ratio, cause=cause)


def about_late_effects(diagnostics: Diagnostics) -> list[Caveat]:
    """Warn of a large one only. An imperfect fit leaves small ones in any large log."""
    effect = diagnostics.late_effect
    if effect and effect.share > _LATE_SHARE:
        return [about_a_late_effect(effect.lag)]
    return []


def about_the_predictions(diagnostics: Diagnostics, facts: Facts) -> list[Caveat]:
    """Warn of what concerns the values of single states, and not the answer."""
    caveats = []
    if diagnostics.history_gain > NOTABLE and not _rests_on_states(diagnostics, facts):
        caveats.append(worded("history_would_help", share=diagnostics.history_gain))
    if facts.lacks_step:
        return caveats
    if diagnostics.returns_gap > NOTABLE:
        caveats.append(worded("returns_disagree/states"))
    r2 = diagnostics.held_out_r2
    if r2 is not None and not r2 > _POOR_FIT:  # NaN is poor too
        caveats.append(worded("poor_fit", value=r2))
    return caveats


def _rests_on_states(diagnostics: Diagnostics, facts: Facts) -> bool:
    """Tell whether a value rests on state values. The logging policy's does only after cut-offs."""
    return _is_of_another_policy(diagnostics) or facts.tail_share > NOTABLE


def _is_of_another_policy(diagnostics: Diagnostics) -> bool:
    return diagnostics.uncovered is not None


def is_wide(interval: tuple[float, float], diagnostics: Diagnostics, facts: Facts) -> bool:
    """Set a width against what the rewards allow, and for another policy against the returns."""
    lowest, highest = facts.bounds
    widest = _WIDE * (highest - lowest)
    if _is_of_another_policy(diagnostics):
        widest = min(widest, facts.own_range[1] - facts.own_range[0])
    return interval[1] - interval[0] > widest + facts.noise and highest > lowest
