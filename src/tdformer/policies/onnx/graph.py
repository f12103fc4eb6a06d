"""Questions about how a graph computes its outputs."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal

Ending = Literal["tanh", "limited", "open"]

RANDOM_OPERATORS = {
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}
_RESHAPING = {"Cast", "Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
_ARITHMETIC = {"Add", "Div", "Mul", "Neg", "Sub"}
_LIMITING = {"Clip", "HardSigmoid", "Max", "Min", "Sigmoid", "Sign", "Tanh", "Where"}


class Graph:
    """Every tensor has a name, and is an input, a weight, or the output of one node."""

    def __init__(self, model: Any) -> None:
        self._makers = {name: node for node in model.graph.node for name in node.output}
        weights = {weight.name for weight in model.graph.initializer}
        self._varying = {x.name for x in model.graph.input} - weights
        for node in model.graph.node:  # which come in the order of computation
            if node.op_type in RANDOM_OPERATORS or self._varying & set(_inputs_of(node)):
                self._varying.update(node.output)

    def varies(self, name: str) -> bool:
        """Tell whether a tensor depends on the inputs or on chance."""
        return name in self._varying

    def sources(self, names: Iterable[str]) -> set[str]:
        """Return those tensors, and all that they are computed from."""
        found: set[str] = set()
        waiting = list(names)
        while waiting:
            name = waiting.pop()
            if name not in found and name in self._makers:
                waiting += _inputs_of(self._makers[name])
            found.add(name)
        return found

    def uses_layer(self, name: str, *layers: str) -> bool:
        """Tell whether a tensor is computed by one of these layers. Torch's names are kept."""
        weights = tuple(f".{layer}.weight" for layer in layers)
        return any(f".{source}".endswith(weights) for source in self.sources([name]))

    def ending(self, name: str) -> Ending:
        """Tell whether a tensor is a bare tanh, is limited in another way, or has no limits."""
        is_scaled = False
        while node := self._makers.get(name):
            varying = [x for x in node.input if self.varies(x)]
            if node.op_type in _RESHAPING:
                name = node.input[0]
            elif node.op_type in _ARITHMETIC and len(varying) == 1:
                name = varying[0]
                is_scaled = True
            elif node.op_type == "Tanh" and not is_scaled:
                return "tanh"
            else:
                return "limited" if node.op_type in _LIMITING else "open"
        return "open"


def inner_nodes(node: Any) -> Iterator[Any]:
    """Yield the nodes in the branches of an If, or in the body of a Loop."""
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield inner
            yield from inner_nodes(inner)


def _inputs_of(node: Any) -> list[str]:
    return [name for each in (node, *inner_nodes(node)) for name in each.input if name]
