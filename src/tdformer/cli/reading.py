"""The flags that say how to read a log, for every command that takes one."""

import functools
import inspect
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import tdformer
from tdformer.cli.flags import at_most_one, named_outcomes, names, typed
from tdformer.support.messages import InputError, option, printable

if TYPE_CHECKING:
    from tdformer.api.evaluator import Evaluator
    from tdformer.api.model.world_model import WorldModel
    from tdformer.logs.loading import Scan
    from tdformer.logs.trajectories import Trajectories

_LIST = "A,B,..."
_FLAGS: dict[str, tuple[type, str, str]] = {
    "state": (str, _LIST, "The state's columns."),
    "action": (str, _LIST, "The action's columns."),
    "reward": (str, "COLUMN", "The reward for leaving the row's state. It may be a formula."),
    "no_reward": (bool, "", "The log has no reward."),
    "cost": (str, "COLUMN", "In place of the reward, if lower is better. Also a formula."),
    "outcomes": (str, _LIST, "Further columns that add up as rewards do, or NAME=FORMULA."),
    "exogenous": (str, _LIST, "The state columns that no action affects, or none."),
    "episode": (str, _LIST, "The episode's id, in one column or several."),
    "step": (str, "COLUMN", "Orders the rows of an episode."),
    "next_state": (str, _LIST, "The next state's columns."),
    "terminated": (str, "COLUMN", "True where an episode ended by itself."),
    "truncated": (str, "COLUMN", "True where an episode was cut off."),
    "group": (str, "COLUMN", "The independent unit, such as a patient."),
    "propensity": (str, "COLUMN", "The logging policy's chance or density of the action."),
    "duration": (str, "COLUMN", "The time to the next row. Gamma is then per unit of it."),
    "weight": (str, "COLUMN", "How much each episode counts, such as a sampling weight."),
    "censored": (str, "COLUMN", "True where the outcome was never seen."),
    "propensity_of": (str, "ACTION", "The propensity is the chance of this action, of two."),
    "names": (str, _LIST, "The columns' names, if the table has no header."),
    "stages": (str, "JSON", "A wide table: a list of each stage's state, action and reward."),
    "one_step": (bool, "", "Each row is an episode of its own."),
    "action_type": (str, "TYPE", "discrete or continuous."),
    "ends": (str, "HOW", "How every episode ends: terminated or truncated."),
    "time_limit": (int, "STEPS", "Episodes this long were cut off."),
    "reward_on": (str, "WHEN", "leaving (the default), arriving, episode or step."),
    "observed": (str, "WHEN", "before (the default) or after: when a row's state was read."),
    "missing": (str, "HOW", "carry: an empty state cell takes the last known value."),
    "skip_incomplete": (bool, "", "Leave out the episodes that have an empty cell."),
    "decimal": (str, "MARK", "The decimal mark: . or ,"),
    "date_order": (str, "ORDER", "dmy or mdy."),
    "sheet": (str, "NAME", "The sheet, R data frame or MATLAB variable."),
}


@dataclass(frozen=True)
class LogFile:
    path: Path
    options: dict[str, Any]

    def load(self, keep: Sequence[str] = ()) -> "Trajectories":
        from tdformer.logs.loading import load_for

        if self._holds_a_fit():
            return self._fit()._whole().log
        return load_for(self.scan(), keep, None)

    def opened(
        self,
        invocation: typer.Context,
        gamma: float | None,
        device: str,
        scheduler: str | None = None,
        keep: Sequence[str] | None = None,
        by: str | None = None,
        outcomes: Sequence[str] = (),
    ) -> tuple[Any, float]:
        """The log or the evaluator that the file holds, and its gamma. With `keep` it is loaded."""
        from tdformer.logs.loading import load_for, with_outcomes

        if not self._holds_a_fit():
            if gamma is None:
                raise InputError("Missing option '--gamma'. Give a discount, such as 0.99.")
            log = with_outcomes(self.scan(), outcomes)
            return log if keep is None else load_for(log, keep, by), gamma
        found = self._fit(device, scheduler)
        found = found._told(**typed(invocation, "confidence", "history", "seed"))
        return found, found._settings.gamma if gamma is None else gamma

    def model(self, invocation: typer.Context, device: str, **options: Any) -> "WorldModel":
        """The model of a fit, or one that is fitted to the log with those options."""
        if self._holds_a_fit():
            return self._fit(device)._told(**typed(invocation, "history", "seed")).model
        return tdformer.fit_model(self.load(), device=device, progress=True, **options)

    def unread(self) -> "Scan | Trajectories":
        """The log, for a caller that reads it with options of its own. A fit's is read already."""
        return self.load() if self._holds_a_fit() else self.scan()

    def scan(self) -> "Scan":
        return tdformer.scan(self.path, **self.options)

    def _holds_a_fit(self) -> bool:
        from tdformer.support.storage import kind_of

        kind = kind_of(self.path) if self.path.expanduser().is_file() else None
        if kind not in (None, "evaluator"):
            raise InputError(
                f"{printable(self.path)} is a saved {printable(kind)}. Give a log, or a file from "
                "`tdformer fit`."
            )
        return kind is not None

    def _fit(self, device: str = "cpu", scheduler: str | None = None) -> "Evaluator":
        for name in self.options:
            raise InputError(
                f"An evaluator has read its log already. Leave out {option(name)}, or fit again."
            )
        return tdformer.load_evaluator(self.path, device=device, scheduler=scheduler, progress=True)


def _from_json(flag: str, text: str | None) -> Any:
    try:
        return text and json.loads(text)
    except ValueError as error:
        raise InputError(
            f"{option(flag)} is not JSON ({error}). Give it in single quotes, as in "
            """'[{"state": "age", "action": "A1", "reward": "Y"}]'."""
        ) from error


def reads_a_log(command: Callable[..., None]) -> Callable[..., None]:
    """Turns the command's parameter `log`, a `LogFile`, into an argument and those flags."""

    @functools.wraps(command)
    def with_flags(log: Path, **given: Any) -> None:
        options = {flag: given.pop(flag) for flag in _FLAGS}
        formulas = named_outcomes(options["outcomes"])
        options |= {flag: names(options[flag]) for flag in _FLAGS if _FLAGS[flag][1] == _LIST}
        options["outcomes"] = formulas
        if options["exogenous"] == ["none"]:
            options["exogenous"] = []
        if options.pop("no_reward"):
            at_most_one(no_reward=True, reward=options["reward"])
            options["reward"] = False
        options["stages"] = _from_json("stages", options["stages"])
        command(log=LogFile(log, {k: x for k, x in options.items() if x is not None}), **given)

    def parameter(name: str, kind: Any, info: Any, **default: Any) -> inspect.Parameter:
        style = inspect.Parameter.POSITIONAL_OR_KEYWORD
        return inspect.Parameter(name, style, annotation=Annotated[kind, info], **default)

    source = typer.Argument(help="A file, a folder, a glob in quotes, a Minari id, or a fit.")
    parameters = [
        parameter("log", Path, source) if name == "log" else own
        for name, own in inspect.signature(command).parameters.items()
    ]
    for flag, (kind, metavar, meaning) in _FLAGS.items():
        spelled = f"--{flag.replace('_', '-')}"
        info = typer.Option(spelled, help=meaning, metavar=metavar)
        parameters.append(parameter(flag, kind | None, info, default=None))
    vars(with_flags)["__signature__"] = inspect.Signature(parameters)
    with_flags.__annotations__ = {each.name: each.annotation for each in parameters}
    return with_flags
