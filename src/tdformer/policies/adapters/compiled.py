"""What TorchScript and `torch.export` made, as a policy. Its layers are a fixed graph."""

import io
import re
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from tdformer.policies.adapters.modules import ModuleCall, without_memory
from tdformer.policies.exported import require_numbers
from tdformer.support.messages import InputError, option, printable

_RECURRENT_OPERATOR = re.compile(r"aten(::|\.)(lstm|gru|rnn_)")


def portable(policy: Any) -> Any:
    """Return a compiled module in a form that reaches other processes, and others as they are."""
    if isinstance(policy, torch.export.ExportedProgram):
        policy = policy.module()
    if isinstance(policy, torch.jit.ScriptFunction):
        policy = _from_script_file(_as_script_file(policy))
    if isinstance(policy, torch.jit.ScriptModule):
        return _Scripted(policy)
    if isinstance(policy, torch.fx.GraphModule) and _example_inputs(policy):
        return _Exported(policy)
    return policy


class CompiledModule:
    """It has a memory if it takes a second argument, which must then accept None."""

    asks_by_row = False

    def __init__(self, module: nn.Module, graph: str, has_memory: bool) -> None:
        if _RECURRENT_OPERATOR.search(graph) and not has_memory:
            raise without_memory()
        self._module = module
        self._call = ModuleCall(module)
        self._has_memory = has_memory
        self._is_tried = False

    @property
    def function(self) -> Callable[..., Any]:
        return self._step if self._has_memory else self._act

    def _act(self, observations: NDArray[Any]) -> Any:
        return self._run(self._call.inputs(observations))

    def _step(self, observations: NDArray[Any], memory: Any) -> Any:
        return self._run(self._call.inputs(observations), memory)

    def _run(self, inputs: Tensor, *memory: Any) -> Any:
        buffers = None if self._is_tried else [x.clone() for x in self._module.buffers()]
        try:
            with self._call.evaluating():
                output = self._module(inputs, *memory)
        except (RuntimeError, AssertionError, TypeError, ValueError, torch.jit.Error) as error:
            raise _cannot_run(inputs, error) from error
        if buffers is not None:
            self._refuse_changes(buffers)
            self._is_tried = True
        return output

    def _refuse_changes(self, earlier_buffers: list[Tensor]) -> None:
        for earlier, buffer in zip(earlier_buffers, self._module.buffers(), strict=True):
            if not torch.equal(earlier.nan_to_num(), buffer.nan_to_num()):
                raise InputError(
                    "The policy changes its own buffers when it is called, so its episodes would "
                    "affect each other. Export it in evaluation mode, or give a function "
                    "f(observations, memory) that returns (actions, memory)."
                )


class _Scripted(CompiledModule):
    def __init__(self, module: Any) -> None:
        graph = str(module.inlined_graph)
        further = module.forward.schema.arguments[2:3]  # after `self` and the observations
        is_recurrent = bool(_RECURRENT_OPERATOR.search(graph))
        has_memory = any(
            not x.has_default_value() or x.name == "memory" or is_recurrent for x in further
        )
        takes_sequences = re.search(r"aten::(lstm|gru|rnn_tanh|rnn_relu)\(", graph)
        if has_memory and takes_sequences:
            raise InputError(
                "The policy has a compiled recurrent layer, which could take the rows for the "
                "steps of one episode. Give a function f(observations, memory) that shapes its "
                "input and returns (actions, memory)."
            )
        super().__init__(module, graph, has_memory)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rescripted, (_as_script_file(self._module),)


class _Exported(CompiledModule):
    """Its input has the type of the example that it was exported with, and perhaps its rows."""

    def __init__(self, module: torch.fx.GraphModule) -> None:
        example, *further = _example_inputs(module)
        if further:
            raise InputError(
                "The exported policy takes more than observations. Give a function that feeds it "
                "the rest, or f(observations, memory) that returns (actions, memory)."
            )
        super().__init__(module, str(module.graph), has_memory=False)
        rows, *shape = example.shape
        self._rows = rows if isinstance(rows, int) else None
        self._shape = shape if all(isinstance(size, int) for size in shape) else [-1]
        self._device = example.device
        self._dtype = example.dtype
        self.asks_by_row = self._rows is not None

    def _act(self, observations: NDArray[Any]) -> Any:
        require_numbers(observations[0])
        inputs = torch.as_tensor(observations).to(self._dtype).to(self._device)
        if np.prod(self._shape) == inputs.shape[1]:
            inputs = inputs.reshape(len(inputs), *self._shape)
        if self._rows is None:
            return self._run(inputs)
        spare_rows = -len(inputs) % self._rows
        padded = torch.cat([inputs, inputs[[0] * spare_rows]])
        outputs = [self._run(part) for part in padded.split(self._rows)]
        if not isinstance(outputs[0], Tensor):
            return outputs[0]  # which is refused as no actions
        return torch.cat(outputs)[: len(inputs)]

    def __getstate__(self) -> dict[str, Any]:
        plain = _without_guards(self._module)
        return vars(self) | {"_module": plain, "_call": ModuleCall(plain)}


def _without_guards(module: Any) -> torch.fx.GraphModule:
    """Return the same graph without the checks of its input's shape, which cannot be pickled."""
    graph = torch.fx.Graph()
    outputs: Any = graph.graph_copy(module.graph, {})
    is_single = isinstance(outputs, tuple | list) and len(outputs) == 1
    graph.output(outputs[0] if is_single else outputs)
    for node in list(graph.nodes):
        if node.op == "call_module" and node.target == "_guards_fn":
            graph.erase_node(node)
    return torch.fx.GraphModule(module, graph)


def _example_inputs(module: torch.fx.GraphModule) -> list[Any]:
    """Return the shapes and types that `torch.export` recorded, as tensors without numbers."""
    inputs = [node for node in module.graph.nodes if node.op == "placeholder"]
    return [node.meta["val"] for node in inputs if isinstance(node.meta.get("val"), Tensor)]


def _as_script_file(compiled: Any) -> bytes:
    """TorchScript cannot be pickled, so it travels in its own format."""
    return bytes(compiled.save_to_buffer())


def _from_script_file(saved: bytes) -> Any:
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return torch.jit.load(io.BytesIO(saved))


def _rescripted(saved: bytes) -> _Scripted:
    return _Scripted(_from_script_file(saved))


def _cannot_run(inputs: Tensor, error: Exception) -> InputError:
    lines = [line for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    return InputError(
        f"The compiled policy cannot take observations of the shape {list(inputs.shape)} "
        f"({printable(lines[-1])[:200]}). Name the columns that it was trained on with "
        f"{option('state')}, or give a function that prepares its arguments and calls it."
    )
