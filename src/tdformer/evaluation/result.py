"""The answer of `evaluate`."""

import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Literal

import numpy as np
import torch

from tdformer._messages import Caveat, InputError
from tdformer._storage import Format
from tdformer.evaluation.critics import Critic, describe_critic, stored_critic
from tdformer.evaluation.display import results_table
from tdformer.evaluation.offpolicy.actions import DiscreteActions
from tdformer.evaluation.offpolicy.critics import QCritic, describe_q, stored_q
from tdformer.evaluation.piecewise.ledger import Choices, Ledger
from tdformer.evaluation.unseen import one_warning
from tdformer.logs.columns import Floats
from tdformer.logs.queries import state_blocks
from tdformer.logs.states import StateSchema

_FORMAT = Format("result", "`tdformer evaluate --save` or Result.save")


@dataclass(frozen=True)
class ValueFunction:
    """A critic with the means to read raw states, and the range that its values are kept in."""

    schema: StateSchema
    critic: Critic | QCritic
    bounds: tuple[float, float]


@dataclass(frozen=True, eq=False, kw_only=True)
class Result:
    """What a policy is worth, and how far to trust that.

    Attributes:
        value: the expected return from the start states, in reward units. None if failed.
        interval: (low, high) at `confidence`. None if failed.
        warnings: reasons for doubt, each with a stable `code` and a `message`.
        logged_return: the mean return of the episodes as logged, with nothing added at cut-offs.
        held_out_r2: the share of the variance of returns that state values explain on episodes
            that they were not fitted to. None if returns do not vary, or unless "auto".
        coverage: for another policy, the share of its value that rests on what the log covers.
        method, depth: what was run, and with how many layers. "auto" has no depth.
        margin: C of the diagonality condition, for softmax TD.
        assumptions: what had to be assumed about the log.
    """

    value: float | None
    interval: tuple[float, float] | None
    warnings: list[Caveat]
    logged_return: float
    held_out_r2: float | None
    gamma: float
    horizon: int | None
    confidence: float
    episodes: int
    transitions: int
    coverage: float | None = None
    history: int = 1
    seed: int = 0
    method: str = "auto"
    depth: int | None = None
    margin: float | None = None
    assumptions: list[str] = field(repr=False)
    _function: ValueFunction | None = field(repr=False)
    _choices: Choices | None = field(default=None, repr=False)
    # Of a log that was fitted in one piece, it is worked out when it is first needed.
    _ledger: Ledger | Callable[[], Ledger] | None = field(default=None, repr=False)

    @property
    def status(self) -> Literal["ok", "doubtful", "failed"]:
        return "failed" if self.value is None else "doubtful" if self.warnings else "ok"

    def predict(self, observations: Any) -> Floats:
        """The value of each state, (N,).

        Args:
            observations: raw states as an (N, d) array, or as a file, data frame or mapping with
                the log's state columns. With a `history` of k, (N, k, d) with the latest last.
        """
        function = self._require_function()
        blocks = map(torch.from_numpy, state_blocks(function.schema, observations))
        with one_warning():
            values = torch.cat([function.critic(states) for states in blocks])
        return values.clamp_(*function.bounds).numpy()

    def q(self, observations: Any, actions: Any = None) -> Floats:
        """The value of taking an action and then following the policy. It needs `policy=`.

        Returns:
            (N,) for the given actions. Without them, (N, A) in the order of `log.action_labels`.
        """
        function = self._require_function()
        if not isinstance(critic := function.critic, QCritic):
            raise InputError(
                "This result has state values only. For those of actions, evaluate with policy=; "
                "for the logging policy, that is the name of the action's column."
            )
        base, slopes = critic.split(torch.from_numpy(function.schema.read(observations)))
        if actions is not None:
            embedded = critic.actions.embed(critic.actions.read(np.asarray(actions), len(base)))
            return (base + (slopes * embedded).sum(dim=1)).clamp(*function.bounds).numpy()
        if not isinstance(critic.actions, DiscreteActions):
            raise InputError("The actions are continuous. Give one for each observation.")
        return (base[:, None] + slopes).clamp(*function.bounds).numpy()

    def advantage(self, observations: Any, actions: Any = None) -> Floats:
        """`q` less `predict`."""
        return (self.q(observations, actions).T - self.predict(observations)).T

    def update(
        self, log: Any, *, device: Any = "cpu", scheduler: Any = None, progress: bool = False
    ) -> "Result":
        """A new result with further episodes, for which the earlier ones are not read again.

        Args:
            log: as for `evaluate`. It is read with the options of the first log, unless it is
                `Trajectories`, or a `scan` that gives others.
        """
        from tdformer.evaluation.estimator import update

        return update(self, log, device, scheduler, progress)

    def to_dict(self) -> dict[str, Any]:
        """The object that `tdformer evaluate --json` prints."""
        public = {f.name: getattr(self, f.name) for f in fields(self) if f.name[0] != "_"}
        return (
            {"status": self.status}
            | public
            | {
                "interval": self.interval and list(self.interval),
                "warnings": [asdict(caveat) for caveat in self.warnings],
                "assumptions": list(self.assumptions),
            }
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file, atomically. It contains states from the log."""
        function = self._require_function()
        critic = function.critic
        description = describe_q(critic) if isinstance(critic, QCritic) else describe_critic(critic)
        description |= function.schema.describe() | {"result": self.to_dict()}
        bounds = torch.tensor(function.bounds, dtype=torch.float64)
        tensors = function.critic.tensors() | {"bounds": bounds}
        if self._ledger is not None:
            description["sums"] = self._require_ledger().describe()
            tensors |= self._require_ledger().tensors()
        _FORMAT.write(path, description, tensors)

    def _repr_html_(self) -> str:
        return results_table({"logged policy" if self.coverage is None else "policy": self})

    def _require_function(self) -> ValueFunction:
        if self._function is None:
            raise InputError(f"The evaluation failed, so it has no values. {self.warnings[0]}")
        return self._function

    def _require_choices(self) -> Choices:
        self._require_function()
        if self._choices is None:
            raise InputError(
                "This result keeps no sums or kernel to build on. Only `evaluate` does, for the "
                "logging policy and the default method. Evaluate the whole log."
            )
        return self._choices

    def _require_ledger(self) -> Ledger:
        self._require_choices()
        if callable(self._ledger):
            vars(self)["_ledger"] = self._ledger()
        assert isinstance(self._ledger, Ledger)
        return self._ledger


def load_result(path: str | os.PathLike[str]) -> Result:
    """Read what `Result.save` wrote. Its predictions are identical to the original's."""
    description, tensors = _FORMAT.read(path)
    schema = StateSchema.described(description)
    critic = (stored_q if "actions" in description else stored_critic)(description, tensors)
    lowest, highest = tensors["bounds"].tolist()
    stored = description["result"]
    del stored["status"]
    stored["interval"] = tuple(stored["interval"])
    stored["warnings"] = [Caveat(**caveat) for caveat in stored["warnings"]]
    function = ValueFunction(schema, critic, (lowest, highest))
    result = Result(**stored, _function=function)
    if "sums" not in description:
        return result
    ledger = Ledger.stored(description["sums"], tensors, schema, critic)
    return replace(result, _choices=ledger.choices, _ledger=ledger)
