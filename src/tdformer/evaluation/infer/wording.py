"""The words of each warning about an estimate: its cause, and then the remedy."""

from collections.abc import Sequence

from tdformer.evaluation.scores import Shift
from tdformer.support.messages import Caveat, listed, option

_WIDENED = "the interval was widened"
_ALLOWED = "the range that the logged rewards allow, {low:.4g} to {high:.4g}"
_LONGER = f"Log more and longer episodes, lower gamma, or give {option('horizon')}."
_THEIRS = "{value:.4g} ({low:.4g} to {high:.4g})"
_HISTORY = option("history")
_SHARED = (
    "That showed in {subject}, whose warning has the remedy. It is a doubt about the log, so any "
    "answer or ranking from it may be wrong."
)

# A name is a warning's code, and after any slash the case that these words are for.
WARNINGS = {
    "no_terminations": (
        "No episode in the log terminates, so with gamma = 1 the return has no end. Give a gamma "
        f"below 1, or a number of steps with {option('horizon')}."
    ),
    "undetermined": f"The log does not determine a finite value and interval. {_LONGER}",
    "impossible_value": f"The estimate, {{value:.4g}}, is far outside {_ALLOWED}. {_LONGER}",
    "diverged": f"The values of many logged states are far outside {_ALLOWED}. {_LONGER}",
    "clipped_value": f"The estimate, {{value:.6g}}, was moved into {_ALLOWED}. {_LONGER}",
    "wide_interval": (
        "The interval is wide beside the log's own returns, {low:.4g} to {high:.4g}, so the log "
        "says little of this value. Log more episodes, of this policy or one like it."
    ),
    "few_episodes": (
        "The {where} has only {count} independent {units}, so the interval is rough and may be too "
        "narrow. Log at least {least}."
    ),
    "rare_outcomes": (
        "One or two unusual episodes cause most of the uncertainty, so the interval may be too "
        "narrow. Check them for errors, or log more episodes."
    ),
    "no_variation": (
        "All {count} episodes give the same value. Unless the task is deterministic, that does not "
        "rule out rarer outcomes, and the interval is too narrow. Log more."
    ),
    "zero_rewards": f"Every reward is 0, and so is every value. Check {option('reward')}.",
    "constant_rewards": (
        "Every reward is the same and no episode terminates, so the value only says what would be "
        f"earned if that never changed, and {_WIDENED} for that. Log episodes until they end."
    ),
    "unfamiliar_start_states": (
        f"{{share:.0%}} of the start states are unlike any in the log, and {_WIDENED} for that. "
        "Check their units, or log episodes from there."
    ),
    "cut_off_early": (
        "Episodes are cut off too early to determine the value: about {share:.0%} of it rests on "
        f"states or steps that the log never goes on from, and {_WIDENED} for that. Log longer "
        f"episodes, lower gamma, give {option('horizon')}, or leave a column that only counts time "
        "out of the state."
    ),
    "poor_coverage": (
        "About {share:.0%} of the value rests on actions or states that the log does not cover. "
        f"For that share {_WIDENED} by the range of the log's own returns, which is no guarantee. "
        "Log episodes closer to this policy, or keep it to the logged actions."
    ),
    "poor_coverage/dither": (
        "The logged action hardly varies given the state, so the log cannot show what another "
        "action would do, and this policy is not covered. Log a run of the same length with "
        "random dither added to the action, of a standard deviation of about {dither}."
    ),
    "history_would_help": (
        "The step before explains a further {share:.0%} of the variance of returns, so the state "
        f"seems to miss something. Add the missing column, or raise {_HISTORY}."
    ),
    "delayed_effects": (
        "Actions have later effects that the next state does not show, or that the fit misses, so "
        "this policy's value may be biased. Add what is missing to the state, such as a velocity "
        f"or the last action, or raise {_HISTORY}."
    ),
    "delayed_effects/log": (
        "In this log, actions have an effect {steps} later that the state does not carry, so the "
        "value of any other policy may be biased. Add what is missing to the state, such as a "
        "velocity or the actions since then."
    ),
    "delayed_effects/shared": f"Actions have later effects that the state does not show. {_SHARED}",
    "guessed_state/shared": f"The state was guessed, and values turn on that guess. {_SHARED}",
    "history_would_help/shared": f"The state seems to miss something. {_SHARED}",
    "propensities_disagree/shared": f"There is hidden state or confounding. {_SHARED}",
    "implausible_propensities/shared": f"The propensities are not those of the actions. {_SHARED}",
    "guessed_state/taken": (
        "The state was guessed, and without {columns} a linear fit moves the value to about "
        "{value:.4g}. The interval holds both readings. Leave out whatever was measured after the "
        "action, as {other} does. If all was known before it, give {own}."
    ),
    "guessed_state/left_out": (
        "The state was guessed, and with {columns} in it a linear fit moves the value to about "
        "{value:.4g}. The interval holds both readings. Add whatever was known before the action, "
        "as {other} does. If all was measured after it, give {own}."
    ),
    "estimators_disagree": (
        f"The {{name}} estimator says {_THEIRS}, so one of the two is wrong, and {_WIDENED} to "
        "hold both values. Log episodes closer to this policy, or check whether the state misses "
        f"something ({_HISTORY})."
    ),
    "own_episodes_disagree": (
        f"The logged episodes, as far as they follow this policy, put its value at {_THEIRS}, and "
        f"{_WIDENED} to hold that. Evaluate those episodes alone, or check whether the state "
        f"misses something ({_HISTORY})."
    ),
    "backtest_failed": (
        "The model does not give back the returns of the logged episodes that are most like this "
        f"policy's. If it is as far off here, the value is {_THEIRS}, and {_WIDENED} for that. "
        "Look at its `backtest`, and log more episodes of this policy or one like it."
    ),
    "propensities_disagree": (
        f"Weighting by the propensities gives {_THEIRS}, and {_WIDENED} to hold that. A gap like "
        "this means hidden state or confounding: the state misses something, or something that was "
        f"not logged drove the actions. Add it to the state, or raise {_HISTORY}."
    ),
    "implausible_propensities": (
        "The weights from the propensities in {name} average {value:.3g}, where they should "
        "average 1. So the column is not the chance of the action that was logged{cause}. Check "
        f"it, or name another with {option('propensity')}. If it is the chance of one of two "
        f"actions, name that with {option('propensity_of')}."
    ),
    "returns_disagree": (
        "The state values disagree with the logged returns by more than chance allows, and "
        f"{_WIDENED} for that. Check whether the state misses something that matters."
    ),
    "returns_disagree/states": (
        "The state values disagree with the logged returns by more than chance allows, so they may "
        "be biased. The value from the log's own start states rests on the returns and is not "
        "affected. Check whether the state misses something that matters, or the policy changed "
        "within the log."
    ),
    "never_seen": (
        "It is 0 throughout the log, which says little of how often or how large it can be. The "
        "interval takes it for a flag that may be 1. Log episodes in which it occurs."
    ),
    "thin_tail": (
        "The worst {percent:.3g}% is only about {count:.2g} logged episodes, so a failure that the "
        "log never shows could fill much of it. Log more episodes, of this policy or one like it, "
        "or ask for a larger share."
    ),
    "cut_off_early/tail": (
        "Episodes are cut off with about {share:.0%} of their return to come, and the spread of "
        f"that part is not known. Log longer episodes, lower gamma, or give {option('horizon')}."
    ),
    "poor_coverage/tail": (
        "Up to {share:.0%} of the worst returns may come from actions or states that the log does "
        "not cover, and may be worse than any that it shows. Log episodes closer to this policy."
    ),
    "no_distribution": (
        "The log gives no distribution of this policy's returns. That takes its own episodes, "
        "sound importance weights, or a model that is not refuted. Give the policy as a function, "
        "or log its episodes."
    ),
    "poor_fit": (
        "On held-out episodes the state values predict returns worse than a constant does "
        "(R² = {value:.2g}), so do not rely on predictions. Log more episodes, or check "
        f"{option('state')}."
    ),
}


def worded(kind: str, /, **figures: object) -> Caveat:
    return Caveat(kind.partition("/")[0], WARNINGS[kind].format(**figures))


def about_a_late_effect(lag: int) -> Caveat:
    return worded("delayed_effects/log", steps="a step" if lag == 1 else f"{lag} steps")


def about_a_guess(shift: Shift, value: float) -> Caveat:
    is_taken = shift.columns[0] in shift.state
    if is_taken:
        other_state = [name for name in shift.state if name not in shift.columns]
    else:
        other_state = [*shift.state, *shift.columns]
    if other_state:
        other = f"{_as_argument(other_state)} (--state)"
    else:
        other = f"a constant column as {option('state')}"
    return worded(
        "guessed_state/taken" if is_taken else "guessed_state/left_out",
        columns=listed(shift.columns),
        value=value + shift.terms.mean,
        own=_as_argument(shift.state),
        other=other,
    )


def _as_argument(state: Sequence[str]) -> str:
    return f"state=[{listed(state, len(state))}]"
