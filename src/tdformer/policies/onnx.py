"""An ONNX file as a policy. It holds a graph of standard operators, and no code that could run."""

import json
import os
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tdformer._messages import InputError, listed, option, printable, quoted

_Arrays = list[NDArray[Any]]
_TYPES = {"tensor(float)": "float32", "tensor(double)": "float64"}
_LABELS = "tdformer.labels"


def is_onnx(policy: Any) -> bool:
    """Whether the policy is given as a path. Other text names a column."""
    is_named = isinstance(policy, str) and policy.lower().endswith(".onnx")
    return is_named or isinstance(policy, os.PathLike)


def with_labels(model: Any, states: Sequence[Any], actions: Sequence[Any] | None) -> bytes:
    """Return a model's file, with the text that the numbers of its states and actions stand for."""
    is_text = bool(actions) and np.array(actions).dtype.kind == "U"
    labels = {"states": states, "actions": actions if is_text else None}
    model.metadata_props.add(key=_LABELS, value=json.dumps(labels))
    return bytes(model.SerializeToString())


class OnnxPolicy:
    """The first input takes observations, and the output called `actions`, or the first, answers.

    Further inputs are its memory. They start at 0, and take the last outputs in the same order.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        try:
            import onnx
            import onnxruntime  # noqa: F401
        except ImportError as error:
            raise InputError(
                "An ONNX policy needs onnx and onnxruntime. Install them with `pip install "
                "'.[onnx]'` in tdformer's folder."
            ) from error
        self._place = printable(os.fspath(path))
        try:  # as bytes, with any weights that lie beside it, it can travel to a cluster
            model = onnx.load(os.path.expanduser(path), format="protobuf")  # noqa: PTH111
            self._graph = model.SerializeToString()
            first, *memory = self._session.get_inputs()
            labels = json.loads({x.key: x.value for x in model.metadata_props}.get(_LABELS, "{}"))
            self._places = {
                column: {label: place for place, label in enumerate(own)}
                for column, own in enumerate(labels.get("states", ()))
                if own
            }
            self._actions = labels.get("actions")
        except Exception as error:  # both libraries have many kinds of their own
            raise InputError(
                f"{self._place} cannot be read as ONNX ({printable(error)[:200]}). Give the path "
                "of a file such as torch.onnx.export writes."
            ) from error
        outputs = self._session.get_outputs()
        names, kept = [x.name for x in outputs], outputs[len(outputs) - len(memory) :]
        if len(outputs) <= len(memory) or any(
            len(x.shape) != len(y.shape) or x.type != y.type
            for x, y in zip(memory, kept, strict=True)
        ):
            raise InputError(
                f"{self._place} also reads {listed(x.name for x in memory)}, and has no outputs "
                "that carry those on as a memory. Give a function that feeds them and runs it."
            )
        answer = next((x for x in names if x.lower() in ("action", "actions")), names[0])
        self._outputs = [answer, *(x.name for x in kept)]
        self.asks_by_row = first.shape[:1] == [1]
        self.function: Callable[..., Any] = self._step if memory else self._act

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name != "_session"}

    @cached_property
    def _session(self) -> Any:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        return onnxruntime.InferenceSession(self._graph, options, ["CPUExecutionProvider"])

    def _act(self, observations: NDArray[Any]) -> NDArray[Any]:
        actions = np.asarray(self._step(observations, None)[0])
        return np.take(self._actions, actions, axis=0) if self._actions else actions

    def _as_numbers(self, observations: NDArray[Any]) -> NDArray[Any]:
        """A label that the network has not met gets the place −1."""
        if observations.dtype.kind != "O":
            return observations
        cells = observations.copy()
        for column, places in self._places.items():
            for own in cells.T[column : column + 1]:
                own[:] = [places.get(x, -1) for x in own]
        if text := [x for x in cells[0] if isinstance(x, str)]:
            raise InputError(
                f"{self._place} reads numbers, and the log's state has text such as "
                f"{quoted(text[0])}. Log the numbers that it was trained on, and name their "
                f"columns with {option('state')}."
            )
        return cells

    def _step(self, observations: NDArray[Any], memory: _Arrays | None) -> tuple[Any, _Arrays]:
        observations = self._as_numbers(observations)
        if not self.asks_by_row:
            actions, *memory = self._run(observations, memory)
            return actions, memory
        rows = enumerate(observations)
        each = [self._run(row[None], memory and [x[i] for x in memory]) for i, row in rows]
        answers, *kept = zip(*each, strict=True)
        return np.concatenate(list(map(np.atleast_1d, answers))), list(map(np.stack, kept))

    def _run(self, observations: NDArray[Any], memory: _Arrays | None) -> _Arrays:
        inputs, rows = self._session.get_inputs(), len(observations)
        first, *others = ([x if isinstance(x, int) else rows for x in y.shape] for y in inputs)
        try:
            shown = observations.reshape(first) if len(first) != 2 else observations
            given = zip(inputs, [shown, *(memory or map(np.zeros, others))], strict=True)
            feed = {x.name: y.astype(_TYPES.get(x.type, x.type[7:-1])) for x, y in given}
            return list(self._session.run(self._outputs, feed))
        except Exception as error:
            raise InputError(
                f"{self._place} reads numbers of the shape {printable(inputs[0].shape)}, and "
                f"cannot take observations of the shape {list(observations.shape)} "
                f"({printable(error)[:200]}). Name the columns that it was trained on with "
                f"{option('state')}, and export it for any number of rows, or for one."
            ) from error
