"""The note that says what a plant's model found: its lags, dead time and exogenous columns."""

from tdformer.evaluation.fit.fit import Fit
from tdformer.logs.notes import Note
from tdformer.world.learned.inputs import SLOW_SCALES


def about_the_plant(fit: Fit) -> Note:
    text = f"The model reads {_past_read(fit)}{_dead_time(fit)}. {_exogenous(fit)}."
    return Note("sentence", (text,))


def _past_read(fit: Fit) -> str:
    inputs = fit.process.model.inputs
    states = inputs.lags.states + fit.log.schema.history - 1
    actions = max(inputs.lags.actions, int(inputs.recalls))
    parts = []
    if states:
        parts.append(_counted(states, "earlier state"))
    if actions:
        parts.append(_counted(actions, "earlier action"))
    if inputs.lags.slow:
        parts.append(f"moving averages over up to {SLOW_SCALES[inputs.lags.slow - 1]} steps")
    if len(parts) > 1:
        return f"{', '.join(parts[:-1])} and {parts[-1]}"
    return parts[0] if parts else "no earlier steps"


def _dead_time(fit: Fit) -> str:
    steps = fit.process.dead_time
    if steps is None:
        return ""
    if not steps:
        return ", and shows no dead time"
    return f", and shows a dead time of {_counted(steps, 'step')}"


def _exogenous(fit: Fit) -> str:
    names = fit.log.schema.names
    exogenous = [repr(names[k]) for k in fit.process.model.exogenous.tolist()]
    if not exogenous:
        return "No column is taken as exogenous"
    return f"Taken as exogenous, and so replayed as logged: {', '.join(exogenous)}"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
