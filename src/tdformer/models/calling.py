"""Calling a model of which only `model(context, queries)` is known, such as a user's own."""

from typing import Any

from torch import Tensor, nn

from tdformer.models.base import TDTransformer
from tdformer.support.messages import InputError, printable
from tdformer.td.transitions import Transitions


def outputs_of(model: Any, context: Transitions, queries: Tensor) -> Tensor:
    """Call a module in its own dtype and on its own device, or else a plain function.

    The context is (tasks, n) and the queries (tasks, q, d). The outputs come back in the queries'
    dtype and on their device, as (tasks, q) or (tasks, q, A).
    """
    like = next(model.parameters(), queries) if isinstance(model, nn.Module) else queries
    outputs = model(context.to(like), queries.to(like))
    check_outputs(outputs, queries, may_have_actions=context.actions is not None)
    converted: Tensor = outputs.to(queries)
    return converted


def check_outputs(outputs: Any, queries: Tensor, *, may_have_actions: bool) -> None:
    wanted = tuple(queries.shape[:-1])
    given = tuple(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
    if given == wanted or (may_have_actions and given[:-1] == wanted):
        return
    or_by_action = ", or one for each action in a further dimension" if may_have_actions else ""
    raise InputError(
        f"For queries of shape {tuple(queries.shape)} the model returned {given}. It must return "
        f"one value for each, {wanted}{or_by_action}."
    )


def require_action_outputs(outputs: Tensor, actions: int) -> None:
    """Refuse outputs for (tasks, q) queries that are not one for each action."""
    if outputs.shape[2:] != (actions,):
        raise InputError(
            f"The model returned {tuple(outputs.shape)}, and the task has {actions} actions. It "
            f"must return a number for each, (tasks, queries, {actions})."
        )


class Wrapped(TDTransformer):
    """Any module as `evaluate` runs its own models: on one log, (n, d), in float64.

    A module without a `state_dim` gets a `state_dim` of 0 here, and reads all of a log's columns.
    """

    def __init__(self, module: nn.Module) -> None:
        nn.Module.__init__(self)
        self.module = module.eval()
        self.state_dim = getattr(module, "state_dim", 0)
        vars(self)["_kind"] = getattr(module, "_kind", self._kind)
        layers = getattr(module, "layers", 0)
        self._layers = layers if isinstance(layers, int) else 0

    def forward(self, context: Transitions, queries: Any, *, every_layer: bool = False) -> Tensor:
        try:
            return outputs_of(self.module, context[None], queries[None])[0]
        except RuntimeError as error:
            raise InputError(
                f"The model failed on states of {queries.shape[-1]} columns ({printable(error)}). "
                "Choose as many as it was built for, or give it a `state_dim`, to which narrower "
                "states are padded."
            ) from error

    def extra_repr(self) -> str:
        return ""
