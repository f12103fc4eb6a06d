"""Make a random graph follow a seed.

onnxruntime starts its generator afresh in each session, so every process would draw the same
numbers. Each random node is therefore replaced by an input, which is drawn with NumPy.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tdformer.policies.onnx.graph import RANDOM_OPERATORS, inner_nodes
from tdformer.policies.onnx.session import Feed, Session
from tdformer.support.messages import InputError

_CHOOSING = ("Bernoulli", "Multinomial")  # their noise has the shape of their input


@dataclass(frozen=True)
class Noise:
    """An input that stands in for a random node.

    For n rows, its shape is `fixed_shape` + n `shape_per_row`. It is drawn by that `method` of
    NumPy's generator, with those `parameters`.
    """

    name: str
    method: str
    parameters: tuple[float, ...]
    dtype: np.dtype[Any]
    fixed_shape: NDArray[np.int64]
    shape_per_row: NDArray[np.int64]

    def draw(self, rows: int, rng: np.random.Generator) -> NDArray[Any]:
        shape = tuple(self.fixed_shape + rows * self.shape_per_row)
        return np.asarray(getattr(rng, self.method)(*self.parameters, size=shape), self.dtype)


def take_out_noise(model: Any, needed: set[str], blank: Callable[[int], Feed]) -> list[Noise]:
    """Replace the model's random nodes by inputs, in place, and return those inputs.

    Args:
        needed: the tensors that the actions and the memory are computed from.
        blank: gives some inputs for that many rows.
    """
    from onnx import helper

    nodes = [node for node in model.graph.node if needed.intersection(node.output)]
    for node in nodes:
        _refuse_other_chance(node, model)
    random_nodes = [node for node in nodes if node.op_type in RANDOM_OPERATORS]
    if not random_nodes:
        return []
    noises = _noises_of(random_nodes, model, blank)
    by_output = {node.output[0]: noise for node, noise in zip(random_nodes, noises, strict=True)}
    rewritten = []
    for node in model.graph.node:
        noise = by_output.get(node.output[0])
        rewritten += [node] if noise is None else _fed_by(noise, node)
    graph = helper.make_graph(rewritten, "rewritten", [], [])  # which copies the nodes
    del model.graph.node[:]
    model.graph.node.extend(graph.node)
    for noise in noises:
        kind = helper.np_dtype_to_tensor_dtype(noise.dtype)
        free_shape = [None] * len(noise.fixed_shape)
        model.graph.input.append(helper.make_tensor_value_info(noise.name, kind, free_shape))
    return noises


def _noises_of(nodes: list[Any], model: Any, blank: Callable[[int], Feed]) -> list[Noise]:
    """Find each noise's shape and type by running a copy of the model on two and on three rows."""
    import onnx

    watched = [x.input[0] if x.op_type in _CHOOSING else x.output[0] for x in nodes]
    trial = onnx.ModelProto()
    trial.CopyFrom(model)
    for name in set(watched) - {output.name for output in model.graph.output}:
        trial.graph.output.add(name=name)
    session = Session(trial)
    of_two = session.run(watched, blank(2))
    of_three = session.run(watched, blank(3))
    noises = []
    for node, two, three in zip(nodes, of_two, of_three, strict=True):
        method, parameters = _distribution(node)
        per_row = np.subtract(three.shape, two.shape).astype(np.int64)
        noise = Noise(
            name=f"{node.output[0]} noise",
            method=method,
            parameters=parameters,
            dtype=two.dtype,
            fixed_shape=np.array(two.shape, np.int64) - 2 * per_row,
            shape_per_row=per_row,
        )
        noises.append(noise)
    return noises


def _distribution(node: Any) -> tuple[str, tuple[float, ...]]:
    given = _attributes(node)
    if node.op_type.startswith("RandomNormal"):
        return "normal", (given.get("mean", 0.0), given.get("scale", 1.0))
    if node.op_type == "Multinomial":
        return "gumbel", ()
    return "uniform", (given.get("low", 0.0), given.get("high", 1.0))


def _fed_by(noise: Noise, node: Any) -> list[Any]:
    """Return nodes that make the random node's output from that noise."""
    from onnx import TensorProto, helper

    (output,) = node.output
    kind = _attributes(node).get("dtype")
    if node.op_type == "Bernoulli":
        own_kind = helper.np_dtype_to_tensor_dtype(noise.dtype)
        return [
            helper.make_node("Less", [noise.name, node.input[0]], [f"{output} flags"]),
            helper.make_node("Cast", [f"{output} flags"], [output], to=kind or own_kind),
        ]
    if node.op_type == "Multinomial":
        # The largest of the logits plus Gumbel noise is a draw from their softmax.
        return [
            helper.make_node("Add", [node.input[0], noise.name], [f"{output} scores"]),
            helper.make_node("ArgMax", [f"{output} scores"], [f"{output} best"], axis=1),
            helper.make_node("Cast", [f"{output} best"], [output], to=kind or TensorProto.INT32),
        ]
    return [helper.make_node("Identity", [noise.name], [output])]


def _refuse_other_chance(node: Any, model: Any) -> None:
    if node.op_type == "Dropout" and _is_training(node, model):
        raise InputError(
            "The ONNX file has dropout switched on. Export the module in evaluation mode, after "
            "calling its eval()."
        )
    draws_several = _attributes(node).get("sample_size", 1) != 1
    if draws_several or any(x.op_type in RANDOM_OPERATORS for x in inner_nodes(node)):
        raise InputError(
            "The ONNX file draws random numbers in a branch or a loop, or several choices at once, "
            "and those cannot follow the seed. Export its probabilities, or give the module itself."
        )


def _is_training(dropout: Any, model: Any) -> bool:
    from onnx import numpy_helper

    switch = dropout.input[2] if len(dropout.input) > 2 else ""
    constants = {weight.name: weight for weight in model.graph.initializer}
    constants |= {
        x.output[0]: x.attribute[0].t for x in model.graph.node if x.op_type == "Constant"
    }
    if switch in constants:
        return bool(numpy_helper.to_array(constants[switch]))
    return bool(switch)


def _attributes(node: Any) -> dict[str, Any]:
    from onnx import helper

    return {x.name: helper.get_attribute_value(x) for x in node.attribute}
