"""Run an ONNX file on observations."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tdformer.policies.exported import require_numbers
from tdformer.policies.observations import Setting, without_last
from tdformer.policies.onnx import files
from tdformer.policies.onnx.graph import Graph
from tdformer.policies.onnx.noise import take_out_noise
from tdformer.policies.onnx.ports import Inputs, action_output, from_baselines
from tdformer.policies.onnx.session import Session
from tdformer.policies.onnx.units import Conversion, Units
from tdformer.support.messages import InputError, option, printable

_Arrays = list[NDArray[Any]]
_Rng = np.random.Generator | None

_TRIED_ROWS = 200


def is_onnx(policy: Any) -> bool:
    """Tell whether the policy is given as a path. Other text names a column."""
    is_named = isinstance(policy, str) and policy.lower().endswith(".onnx")
    return is_named or isinstance(policy, os.PathLike)


class OnnxPolicy:
    """A file's network as a function from numbers (N, d) to actions or probabilities.

    Attributes:
        interface: what the numbers stand for, if tdformer wrote the file.
        asks_by_row: it was exported for a single row.
    """

    def __init__(self, path: str | os.PathLike[str], setting: Setting) -> None:
        self._place = printable(os.fspath(path))
        self._convert: Conversion | None = None
        with files.reading(path):
            model = files.load(path)
            graph = Graph(model)
            self.interface = files.interface_of(model)
            self._session = Session(model)
            self._inputs = Inputs.of(
                self._session.inputs, self._session.outputs, graph, self._place
            )
            self._outputs = [self._find_actions(graph, setting), *self._inputs.memory_outputs]
            self._noises = take_out_noise(model, graph.sources(self._outputs), self._inputs.blank)
            if self._noises:
                self._session = Session(model)
        self.asks_by_row = self._inputs.takes_one_row
        if self.interface is None:
            self._check_foreign(graph, setting)

    @property
    def function(self) -> Callable[..., Any]:
        """Return one whose signature shows whether it has a memory, and whether it is random."""
        if self._inputs.memory:
            return self._step if self._noises else self._step_surely
        return self._act if self._noises else self._act_surely

    def _find_actions(self, graph: Graph, setting: Setting) -> str:
        names = [x.name for x in self._session.outputs if x.name not in self._inputs.memory_outputs]
        return action_output(names, graph, partial(self._fits, setting.action_width), self._place)

    def _fits(self, action_width: int | None, name: str) -> bool:
        """Tell whether an output is as wide as continuous actions, or holds labels or chances."""
        (output,) = self._session.run([name], self._inputs.blank(1))
        if action_width is not None:
            return output.dtype.kind == "f" and output.size == action_width
        are_chances = output.size > 1 and (output >= 0).all() and abs(output.sum() - 1) < 1e-3
        return bool(output.dtype.kind in "biu" or are_chances)

    def _check_foreign(self, graph: Graph, setting: Setting) -> None:
        """Try another program's file on logged states, and find out the units of its actions."""
        tried = None
        if setting.observations is not None:
            stride = max(len(setting.observations) // _TRIED_ROWS, 1)
            observations = without_last(setting.observations[::stride], setting.added)
            tried = self._act(observations, np.random.default_rng(0))
            if not self._noises:
                self._refuse_mixed_rows(observations, tried)
        actions = self._outputs[0]
        units = Units(self._place, graph.ending(actions), from_baselines(actions, graph))
        self._convert = units.conversion(setting, tried)

    def _refuse_mixed_rows(self, observations: NDArray[Any], actions: NDArray[Any]) -> None:
        """Half of the rows, in reverse, must get the actions that they got among all."""
        rows = np.arange(len(observations) // 2)[::-1]
        if actions.shape[:1] != observations.shape[:1] or not len(rows):
            return
        again = self._act_surely(observations[rows]).astype(float)
        first = actions[rows].astype(float)
        rounding = 1e-3 * np.abs(first).max()
        # A near tie between two discrete actions may fall either way.
        if (np.abs(again - first) > rounding).mean() > 0.02:
            raise InputError(
                f"{self._place} gives a row an action that depends on the other rows, as a "
                "sequence model or batch normalisation in training does. Export it in evaluation "
                "mode, with one row for each episode, and any memory as an input and an output."
            )

    def _act_surely(self, observations: NDArray[Any]) -> NDArray[Any]:
        return self._step(observations, None, None)[0]

    def _act(self, observations: NDArray[Any], rng: _Rng) -> NDArray[Any]:
        return self._step(observations, None, rng)[0]

    def _step_surely(self, observations: NDArray[Any], memory: _Arrays | None) -> Any:
        return self._step(observations, memory, None)

    def _step(
        self, observations: NDArray[Any], memory: _Arrays | None, rng: _Rng
    ) -> tuple[NDArray[Any], _Arrays]:
        require_numbers(observations[:1].ravel())
        run = self._run_by_row if self.asks_by_row else self._run
        actions, *remembered = run(observations, memory, rng)
        return (self._convert(actions) if self._convert else actions), remembered

    def _run_by_row(self, observations: NDArray[Any], memory: _Arrays | None, rng: _Rng) -> _Arrays:
        """The rows' memories are stacked along a new first axis."""
        by_row = []
        for i in range(len(observations)):
            own_memory = None if memory is None else [part[i] for part in memory]
            by_row.append(self._run(observations[i : i + 1], own_memory, rng))
        actions, *remembered = (np.stack(parts) for parts in zip(*by_row, strict=True))
        has_axis_of_rows = actions.shape[1:2] == (1,)
        return [actions[:, 0] if has_axis_of_rows else actions, *remembered]

    def _run(self, observations: NDArray[Any], memory: _Arrays | None, rng: _Rng) -> _Arrays:
        """Return the actions, and then each part of the memory."""
        try:
            feed = self._inputs.feed(observations, memory)
            for noise in self._noises:
                assert rng is not None
                feed[noise.name] = noise.draw(len(observations), rng)
            return self._session.run(self._outputs, feed)
        except Exception as error:  # onnxruntime has many kinds of its own
            shapes = [["N" if x is None else x for x in y.shape] for y in self._inputs.observations]
            raise InputError(
                f"{self._place} reads numbers of the shape {' and '.join(map(str, shapes))}, and "
                f"cannot take observations of the shape {list(observations.shape)} "
                f"({printable(error)[:200]}). Name the columns that it was trained on with "
                f"{option('state')}, and export it for any number of rows, or for one."
            ) from error
