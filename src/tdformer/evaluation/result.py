"""The answer of `evaluate`."""

import os
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal

import torch

from tdformer._messages import Caveat, InputError
from tdformer._storage import Format
from tdformer.evaluation.critics import Critic, describe_critic, stored_critic
from tdformer.logs.columns import Floats
from tdformer.logs.states import StateField, StateSchema

_FORMAT = Format("result", 1, "`tdformer evaluate --save` or Result.save")


@dataclass(frozen=True)
class ValueFunction:
    """A critic with the means to read raw states, and the range that its values are kept in."""

    schema: StateSchema
    critic: Critic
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
    method: str = "auto"
    depth: int | None = None
    margin: float | None = None
    assumptions: list[str] = field(repr=False)
    _function: ValueFunction | None = field(repr=False)

    @property
    def status(self) -> Literal["ok", "doubtful", "failed"]:
        return "failed" if self.value is None else "doubtful" if self.warnings else "ok"

    def predict(self, observations: Any) -> Floats:
        """The value of each state, (N,).

        Args:
            observations: raw states as an (N, d) array, or as a file, data frame or mapping with
                the log's state columns.
        """
        function = self._require_function()
        states = torch.from_numpy(function.schema.read(observations))
        return function.critic(states).clamp(*function.bounds).numpy()

    def to_dict(self) -> dict[str, Any]:
        """The object that `tdformer evaluate --json` prints."""
        public = {f.name: getattr(self, f.name) for f in fields(self) if f.name != "_function"}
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
        description = describe_critic(function.critic) | {
            "result": self.to_dict(),
            "state": [asdict(column) for column in function.schema.fields],
        }
        bounds = torch.tensor(function.bounds, dtype=torch.float64)
        tensors = function.critic.tensors() | {"bounds": bounds}
        _FORMAT.write(path, description, tensors)

    def _require_function(self) -> ValueFunction:
        if self._function is None:
            raise InputError(f"The evaluation failed, so it has no values. {self.warnings[0]}")
        return self._function


def load_result(path: str | os.PathLike[str]) -> Result:
    """Read what `Result.save` wrote. Its predictions are identical to the original's."""
    description, tensors = _FORMAT.read(path)
    schema = StateSchema(
        tuple(
            StateField(f["name"], f["width"], f["categories"] and tuple(f["categories"]))
            for f in description["state"]
        )
    )
    lowest, highest = tensors["bounds"].tolist()
    stored = description["result"]
    del stored["status"]
    stored["interval"] = tuple(stored["interval"])
    stored["warnings"] = [Caveat(**caveat) for caveat in stored["warnings"]]
    function = ValueFunction(schema, stored_critic(description, tensors), (lowest, highest))
    return Result(**stored, _function=function)
