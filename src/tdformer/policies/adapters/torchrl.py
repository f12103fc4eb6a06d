"""A TorchRL actor as a policy."""

import sys
from typing import Any

import torch
from numpy.typing import NDArray
from torch import nn

from tdformer.policies.adapters.modules import ModuleCall
from tdformer.policies.distributions import bounds_of, seeded
from tdformer.support.messages import InputError, listed


def is_actor(module: nn.Module) -> bool:
    return hasattr(module, "out_keys") and "tensordict" in sys.modules


class TorchRLActor:
    """An actor that would sample gives its distribution. Any other is read at its `action`.

    With `safe=True` an actor moves its draws into its spec's bounds. If its distribution reaches
    beyond those, it is not that of the actions, and the actor is left to sample by itself.
    """

    def __init__(self, actor: Any) -> None:
        if len(actor.in_keys) != 1:
            raise InputError(
                f"The actor reads the keys {listed(actor.in_keys)}. Give a function that makes "
                "their TensorDict from the observations, and returns the action."
            )
        self._actor = actor
        self._call = ModuleCall(actor)
        self._action_key = _action_key(actor.out_keys)
        self._samples = hasattr(actor, "get_dist") and _is_set_to_sample(actor)
        self._is_projected: bool | None = None  # its first distribution shows that

    def __call__(self, observations: NDArray[Any]) -> Any:
        with self._call.evaluating():
            if self._samples and not self._is_projected:
                distribution = self._actor.get_dist(self._as_tensordict(observations))
                if self._is_projected is None:
                    self._is_projected = self._projection_matters(distribution)
                if not self._is_projected:
                    return distribution
            return self._actor(self._as_tensordict(observations))[self._action_key]

    def _as_tensordict(self, observations: NDArray[Any]) -> Any:
        entries = {self._actor.in_keys[0]: self._call.inputs(observations)}
        return sys.modules["tensordict"].TensorDict(entries, [len(observations)])

    def _projection_matters(self, distribution: Any) -> bool:
        specs = [part.spec for part in self._actor.modules() if getattr(part, "safe", False)]
        specs = [x.get(self._action_key, None) if hasattr(x, "keys") else x for x in specs]
        specs = [spec for spec in specs if spec is not None]
        if not specs:
            return False
        with seeded(0):
            example = distribution.sample()
        if not example.is_floating_point():
            return False
        ends = bounds_of(distribution, example)
        return not all(torch.allclose(spec.project(x.clone()), x) for spec in specs for x in ends)


def _action_key(keys: list[Any]) -> Any:
    """A key may be nested, as ("agents", "action") is."""
    named = [key for key in keys if (key if isinstance(key, str) else key[-1]) == "action"]
    if len(named or keys) != 1:
        raise InputError(
            f"The actor writes the keys {listed(keys)}, and no single 'action'. Give a function "
            "that calls it and returns the action."
        )
    return (named or keys)[0]


def _is_set_to_sample(actor: nn.Module) -> bool:
    """A surrounding `set_exploration_type` overrules the actor's own default."""
    library = sys.modules["tensordict"].nn
    defaults = [getattr(part, "default_interaction_type", None) for part in actor.modules()]
    own = next((default for default in reversed(defaults) if default), None)
    asked = library.probabilistic.interaction_type() or own
    return bool(asked == library.InteractionType.RANDOM)
