"""Read an ONNX file, and write one that says what its numbers stand for."""

import json
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tdformer.policies.exported import Interface
from tdformer.support.messages import InputError, printable

_METADATA_KEY = "tdformer.labels"


def require_libraries(purpose: str, *names: str) -> None:
    if not all(find_spec(name) for name in names):
        raise InputError(
            f"{purpose} needs {' and '.join(names)}. Install them with `pip install '.[onnx]'` in "
            "tdformer's folder."
        )


@contextmanager
def reading(path: str | os.PathLike[str]) -> Iterator[None]:
    """Turn any failure of the libraries, which have many kinds of their own, into one message."""
    require_libraries("An ONNX policy", "onnx", "onnxruntime")
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{printable(os.fspath(path))} cannot be read as ONNX ({printable(error)[:200]}). "
            "Give the path of a file such as torch.onnx.export writes."
        ) from error


def load(path: str | os.PathLike[str]) -> Any:
    """Return the model as one graph, with any weights that lie beside the file."""
    import onnx
    import onnx.inliner

    model = onnx.load(Path(path).expanduser(), format="protobuf")
    return onnx.inliner.inline_local_functions(model) if model.functions else model


def interface_of(model: Any) -> Interface | None:
    """Return what `as_bytes` wrote, or None for another program's file."""
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    if _METADATA_KEY not in metadata:
        return None
    stored = json.loads(metadata[_METADATA_KEY])
    sizes = [size.dim_value for size in model.graph.input[0].type.tensor_type.shape.dim]
    return Interface(
        names=stored.get("names"),
        labels=stored["states"],
        actions=stored["actions"],
        history=sizes[1] if len(sizes) == 3 else 1,
    )


def as_bytes(module: nn.Module, examples: dict[str, Tensor], interface: Interface) -> bytes:
    """Return a file that takes inputs like the `examples`, for any number of rows."""
    with _quietly():
        program = torch.onnx.export(
            module,
            tuple(examples.values()),
            input_names=list(examples),
            output_names=["actions"],
            dynamic_shapes=[{0: torch.export.Dim("rows")}] * len(examples),
            verbose=False,
        )
    assert program
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # which hold paths of the machine that exported it
    stored = {"names": interface.names, "states": interface.labels, "actions": interface.actions}
    model.metadata_props.add(key=_METADATA_KEY, value=json.dumps(stored))
    return bytes(model.SerializeToString())


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter tells of libraries that it lacks and does not need."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
