"""Which of a graph's inputs and outputs are the observations, the actions and the memory."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tdformer.policies.onnx.graph import Graph
from tdformer.policies.onnx.session import Feed, Port
from tdformer.support.messages import InputError, listed

_OBSERVATIONS = ("obs", "observation", "observations")
_ACTIONS = ("action", "actions")
_UNITY_ACTIONS = ("continuous_actions", "discrete_actions")
_NO_ACTIONS = re.compile(r"value|critic|std|sigma|log_?p|neglog|entropy|^v$|^vf$", re.IGNORECASE)
_DIRECTION = re.compile(r"(^|_)(in|out|input|output|next|new|prev)(?=_|$)|(?<=^[hc])_?[0n]$")


@dataclass(frozen=True)
class Inputs:
    """What each input is fed.

    Attributes:
        observations: these share out an observation's columns, in order.
        memory: these start at 0. Afterwards each takes its output in `memory_outputs`.
        constants: the others, each with the number that fills it.
    """

    observations: list[Port]
    memory: list[Port]
    memory_outputs: list[str]
    constants: dict[Port, int]

    @classmethod
    def of(cls, inputs: list[Port], outputs: list[Port], graph: Graph, place: str) -> "Inputs":
        is_unity = any(output.name in _UNITY_ACTIONS for output in outputs)
        observations = _observation_inputs(inputs, is_unity)
        used = graph.sources(output.name for output in outputs)
        others = [port for port in inputs if port not in observations]
        constants = {port: 0 for port in others if port.name not in used}
        constants |= {port: 1 for port in others if is_unity and port.name == "action_masks"}
        memory = [port for port in others if port not in constants]
        return cls(observations, memory, _memory_outputs(memory, outputs, place), constants)

    @property
    def takes_one_row(self) -> bool:
        shape = self.observations[0].shape
        has_no_rows = len(shape) == 1 and shape != (None,)
        return shape[:1] == (1,) or has_no_rows

    def feed(self, observations: NDArray[Any], memory: list[NDArray[Any]] | None) -> Feed:
        """Return the inputs for observations (N, d). A `ValueError` says that they do not fit."""
        rows = len(observations)
        feed = {port.name: port.filled(value, rows) for port, value in self.constants.items()}
        for i, port in enumerate(self.memory):
            feed[port.name] = port.filled(0, rows) if memory is None else memory[i]
        parts = [observations]
        if len(self.observations) > 1:
            widths = [math.prod(port.shape_for(1)) for port in self.observations]
            parts = np.split(observations, np.cumsum(widths)[:-1], axis=1)
        for port, part in zip(self.observations, parts, strict=True):
            shaped = part if len(port.shape) in (0, 2) else part.reshape(port.shape_for(rows))
            feed[port.name] = _cast(shaped, port)
        return feed

    def blank(self, rows: int) -> Feed:
        """Return inputs of the right shapes, for that many rows if it takes more than one."""
        width = sum(math.prod(port.shape_for(1)) for port in self.observations)
        return self.feed(np.zeros((1 if self.takes_one_row else rows, width)), None)


def _cast(observations: NDArray[Any], port: Port) -> NDArray[Any]:
    cast = observations.astype(port.dtype)
    if cast.dtype.kind != "f" and (cast != observations).any():
        raise ValueError(f"the state has numbers that {port.dtype} cannot hold")
    return cast


def _observation_inputs(inputs: list[Port], is_unity: bool) -> list[Port]:
    """ML-Agents has an input for each sensor: `obs_0`, `obs_1` and so on."""
    sensors = [port for port in inputs if re.fullmatch(r"obs_\d+", port.name)]
    if is_unity and sensors:
        return sorted(sensors, key=lambda port: int(port.name.removeprefix("obs_")))
    named = [port for port in inputs if port.name.lower() in _OBSERVATIONS]
    return (named or inputs)[:1]


def _memory_outputs(memory: list[Port], outputs: list[Port], place: str) -> list[str]:
    """Pair them by their names, as `h_in` and `h_out`, or else take the last outputs in order."""
    by_stem = {_stem(output.name): output for output in outputs}
    stems = [_stem(port.name) for port in memory]
    if len(set(stems)) == len(stems) and all(stem in by_stem for stem in stems):
        paired = [by_stem[stem] for stem in stems]
    else:
        paired = outputs[len(outputs) - len(memory) :]
    if len(outputs) <= len(memory) or not all(map(_can_carry, paired, memory)):
        raise InputError(
            f"{place} also reads {listed(port.name for port in memory)}, and has no outputs that "
            "carry those on as a memory. Give a function that feeds them and runs it."
        )
    return [output.name for output in paired]


def _stem(name: str) -> str:
    return _DIRECTION.sub("", name.lower()).strip("_")


def _can_carry(output: Port, memory: Port) -> bool:
    if _NO_ACTIONS.search(output.name) or output.name.lower() in _ACTIONS:
        return False
    if output.dtype != memory.dtype or len(output.shape) != len(memory.shape):
        return False
    sizes = zip(output.shape, memory.shape, strict=True)
    return all(given == taken or None in (given, taken) for given, taken in sizes)


def action_output(names: list[str], graph: Graph, fits: Callable[[str], bool], place: str) -> str:
    """Return the output that holds the actions. If several could, the file must name it.

    Args:
        names: those of the outputs that are no memory.
        fits: tells whether an output has the shape and the kind of numbers that actions have.
    """
    named = [name for name in names if name.lower() in _ACTIONS]
    if named or len(names) == 1:
        return (named or names)[0]
    # Unity samples by default, and so does not use the `deterministic_` outputs.
    candidates = [name for name in names if name in _UNITY_ACTIONS]
    if len(candidates) > 1:
        raise InputError(
            f"{place} has both continuous and discrete actions. Give a function that runs it, and "
            "returns the actions as the log holds them."
        )
    candidates = candidates or [name for name in names if _could_be_actions(name, graph)]
    if candidates and from_baselines(candidates[0], graph):
        return candidates[0]  # a log-probability may follow
    if len(candidates) > 1:
        candidates = [name for name in candidates if fits(name)]
    if len(candidates) > 1:
        candidates = [name for name in candidates if "action" in name.lower()]
    if len(candidates) != 1:
        raise InputError(
            f"{place} has the outputs {listed(names)}, and does not say which holds the actions. "
            "Export it with that one named 'actions' in output_names."
        )
    return candidates[0]


def _could_be_actions(name: str, graph: Graph) -> bool:
    is_value = graph.uses_layer(name, "value_net")
    return graph.varies(name) and not is_value and not _NO_ACTIONS.search(name)


def from_baselines(output: str, graph: Graph) -> bool:
    """Tell whether the actor's layers have the names that Stable-Baselines3 gives them."""
    on_policy = ("action_net",)
    off_policy = ("latent_pi.0", "mu.0")
    return graph.uses_layer(output, *on_policy, *off_policy)
