"""A model in onnxruntime."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Feed = dict[str, NDArray[Any]]

_NUMPY_NAMES = {"float": "float32", "double": "float64"}
_ONLY_FATAL_ERRORS = 4


@dataclass(frozen=True)
class Port:
    """An input or an output. A size of None is free, as the number of rows usually is."""

    name: str
    shape: tuple[int | None, ...]
    dtype: str

    @classmethod
    def of(cls, argument: Any) -> "Port":
        kind = argument.type.removeprefix("tensor(").removesuffix(")")
        shape = tuple(size if isinstance(size, int) else None for size in argument.shape)
        return cls(argument.name, shape, _NUMPY_NAMES.get(kind, kind))

    def shape_for(self, rows: int) -> tuple[int, ...]:
        return tuple(rows if size is None else size for size in self.shape)

    def filled(self, value: int, rows: int) -> NDArray[Any]:
        return np.full(self.shape_for(rows), value, dtype=self.dtype)


class Session:
    """It travels to other processes as the model's bytes, and starts again there."""

    def __init__(self, model: Any) -> None:
        self._model = model.SerializeToString()

    @property
    def inputs(self) -> list[Port]:
        return [Port.of(argument) for argument in self._runtime.get_inputs()]

    @property
    def outputs(self) -> list[Port]:
        return [Port.of(argument) for argument in self._runtime.get_outputs()]

    def run(self, outputs: Sequence[str], feed: Feed) -> list[NDArray[Any]]:
        return list(self._runtime.run(outputs, feed))

    def __getstate__(self) -> dict[str, Any]:
        return {"_model": self._model}

    @cached_property
    def _runtime(self) -> Any:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = _ONLY_FATAL_ERRORS
        return onnxruntime.InferenceSession(self._model, options, ["CPUExecutionProvider"])
