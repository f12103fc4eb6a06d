"""Other libraries' models as functions of raw observations (N, d). No library is imported."""

import copy
import gc
import inspect
import math
import re
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tdformer._messages import InputError, listed, option
from tdformer.policies.memory import takes_memory, with_memory

_PLACE = re.compile(r"_?\[?(\d+)\]?$")
_COMPARED_STATES = 1000
_FAR = 4  # times another distance, which chance then no longer explains
_WRAP = "give a function such as lambda o: model.predict(o, deterministic=True)[0]"


def adapted(policy: Any, names: Sequence[str], logged: NDArray[Any] | None) -> Any:
    """Return a model as a function, and anything else as it is.

    The `names` are those of the observations' columns, and `logged` holds some of the log's.
    """
    network = policy if isinstance(policy, torch.nn.Module) else getattr(policy, "policy", None)
    parts = network.modules() if isinstance(network, torch.nn.Module) else ()
    layers = [x for x in parts if isinstance(x, torch.nn.RNNBase | torch.nn.RNNCellBase)]
    predict = getattr(policy, "predict", None)
    takes = inspect.signature(predict).parameters if callable(predict) else {}
    if "deterministic" in takes and ("state" in takes or not layers):
        own = _model_of(policy) if policy is network else policy
        model = _Baselines(own, names, logged, "action_masks" in takes)
        # Every such model takes a state, and only sb3-contrib's recurrent ones use it.
        if not layers or hasattr(network, "lstm_actor"):
            return model.step if layers else model
    elif isinstance(policy, torch.nn.Module) and not (takes or hasattr(policy, "out_keys")):
        arguments = list(inspect.signature(policy.forward).parameters)
        if takes_memory(policy.forward) or (layers and arguments[1:]):
            return _Recurrent(policy, layers)
    if layers:
        raise InputError(
            "The policy is recurrent, and would be run without its memory. Give a function or a "
            "module f(observations, memory) that returns (actions, memory)."
        )
    if callable(predict):  # d3rlpy
        return lambda observations: predict(observations.astype(np.float32))
    return partial(_call_module, policy) if isinstance(policy, torch.nn.Module) else policy


def _model_of(policy: Any) -> Any:
    """A bare policy does not know of its VecNormalize, so ask the objects that are in memory.

    Return its model, if that is at hand. A copy has none, and is doubted if a normaliser fits it.
    """
    models = _instances("stable_baselines3.common.base_class", "BaseAlgorithm")
    if model := next((x for x in models if getattr(x, "policy", None) is policy), None):
        normalisers = list(filter(None, [model.get_vec_normalize_env()]))
    else:
        del models
        gc.collect()  # one that is no longer in use says nothing
        normalisers = _instances("stable_baselines3.common.vec_env", "VecNormalize")
    if any(x.norm_obs and x.observation_space == policy.observation_space for x in normalisers):
        raise InputError(
            "The policy seems to be trained under VecNormalize, which a model's `policy` does not "
            f"hold. Give the model itself. If it was trained on raw observations, {_WRAP}."
        )
    return model or policy


def _instances(module: str, name: str) -> list[Any]:
    kinds = [getattr(sys.modules[module], name)] if module in sys.modules else []
    for kind in kinds:
        kinds += kind.__subclasses__()
    return [x for x in gc.get_referrers(*kinds) if type(x) in kinds]


class _Baselines:
    """A Stable-Baselines3 model is shown what it was trained on: its keys, and normalised."""

    def __init__(
        self, model: Any, names: Sequence[str], logged: NDArray[Any] | None, is_masked: bool
    ) -> None:
        self._mask = _key_of_mask(model) if is_masked else None
        space = model.observation_space
        parts = getattr(space, "spaces", {"": space})
        self._model, self._shapes = model, {key: parts[key].shape for key in sorted(parts)}
        sizes = {key: math.prod(shape) for key, shape in self._shapes.items()}
        self._width = sum(sizes.values())
        self._check_width(len(names) or self._width)
        self._order = _in_order_of_keys(sizes, names)
        # A copy leaves the environments behind.
        self._normaliser = copy.deepcopy(getattr(model, "get_vec_normalize_env", lambda: None)())
        if self._normaliser is None and self._was_normalised(logged):
            raise InputError(
                "The model was trained under VecNormalize, to judge by its last observation, and "
                "was loaded without it. Load it with env=VecNormalize.load(path, env), so that it "
                f"is shown what it was trained on. If it was not, {_WRAP}."
            )

    def __call__(self, observations: NDArray[Any]) -> Any:
        return self.step(observations, None)[0]

    def step(self, observations: NDArray[Any], memory: Any) -> Any:
        self._check_width(observations.shape[1])
        ends = np.cumsum([math.prod(shape) for shape in self._shapes.values()])
        parts = np.split(observations[:, self._order], ends[:-1], axis=1)
        shown: Any = {
            key: part.reshape(-1, *shape)
            for (key, shape), part in zip(self._shapes.items(), parts, strict=True)
        }
        more = {"action_masks": shown[self._mask] != 0} if self._mask else {}
        more |= {} if memory is None else {"state": memory}
        shown = shown.get("", shown)
        shown = self._normaliser.normalize_obs(shown) if self._normaliser else shown
        return self._model.predict(shown, deterministic=True, **more)

    def _check_width(self, width: int) -> None:
        if width != self._width:
            raise InputError(
                f"The model reads {self._width} numbers, and the log's state has {width}. Name "
                f"the columns that it was trained on with {option('state')}."
            )

    def _was_normalised(self, logged: NDArray[Any] | None) -> bool:
        """A saved model keeps no statistics, but has its last observation as raw and as shown.

        Without VecNormalize, an off-policy model keeps the observation before as the raw one. So
        the two always differ, and the question is whether the shown one could be raw too.
        """
        model = self._model
        raw, shown = (getattr(model, name, None) for name in ("_last_original_obs", "_last_obs"))
        if raw is None or hasattr(model, "rollout_buffer"):
            return raw is not None and str(raw) != str(shown)
        if shown is None:
            return False
        raw, shown = (x if isinstance(x, Mapping) else {"": x} for x in (raw, shown))
        spaces = getattr(model.observation_space, "spaces", {"": model.observation_space})
        for key, space in spaces.items():
            fits = [all(map(space.contains, x[key])) for x in (raw, shown)]
            if raw[key].dtype != shown[key].dtype or fits == [True, False]:
                return True
        if logged is None or logged.dtype.kind != "f":
            return False
        raw, shown = (np.concatenate([x[k][0].ravel() for k in self._shapes]) for x in (raw, shown))
        return _is_standardised(shown, raw, logged[:, self._order])


def _key_of_mask(model: Any) -> str:
    """A simulator gives masks for its own state only, so logged ones must be in the observation."""
    keys = getattr(getattr(model, "observation_space", None), "spaces", {})
    for key in (x for x in keys if re.fullmatch("actions?_?masks?", x, re.I)):
        return str(key)
    raise InputError(
        "The model was trained with action masks, and would be run without them. Give a function "
        "such as lambda o: model.predict(o, deterministic=True, action_masks=masks(o))[0]."
    )


def _is_standardised(shown: NDArray[Any], raw: NDArray[Any], logged: NDArray[Any]) -> bool:
    """Whether `shown` lies far from all logged states, or far nearer to `raw` standardised."""
    from scipy.spatial.distance import cdist

    logged = np.unique(logged, axis=0)
    logged = logged[:: len(logged) // _COMPARED_STATES + 1]
    mean, spread = logged.mean(axis=0), logged.std(axis=0)
    spread = np.where(spread > 0, spread, 1)
    places = np.vstack([shown, raw, (raw - mean) / spread, logged]) / spread
    apart = cdist(places, places) + np.diag(np.full(len(places), math.inf))
    nearest = apart[:, 3:].min(axis=1)
    is_unlike_log = nearest[0] > _FAR * max(nearest[1], np.quantile(nearest[3:], 0.9))
    is_its_image = _FAR * apart[0, 2] < apart[0, 1] and np.mean(apart[2, 3:] < apart[0, 2]) < 0.01
    return bool(is_unlike_log or is_its_image)


def _in_order_of_keys(sizes: dict[str, int], names: Sequence[str]) -> list[int]:
    """Order the columns by the key that each is named for, as in `pos_0` or `obs/pos[0]`.

    The entries of one vector are in the order of the keys already, as Gymnasium flattens them.
    """
    stems = [_PLACE.sub("", name) for name in names]
    if len(sizes) == 1 or not names:
        return list(range(sum(sizes.values())))

    def key_of(name: str) -> str | None:
        found = (k for k in sizes if re.search(rf"(^|[\s_./-]){re.escape(k)}$", name, re.I))
        return max(found, key=len, default=None)

    keys = [key_of(name) or key_of(stem) for name, stem in zip(names, stems, strict=True)]
    if Counter(keys) == sizes:
        places = [int(found[1]) if (found := _PLACE.search(x)) else 0 for x in names]
        return sorted(range(len(names)), key=lambda i: (keys[i], places[i]))
    if len(set(stems)) > 1:
        raise InputError(
            f"The model reads the keys {listed(sizes)}, and the state's columns ({listed(names)}) "
            f"do not say which is which. Name each for its key, as in '{next(iter(sizes))}_0', or "
            "give a function that makes the dict and calls the model."
        )
    return list(range(len(names)))


class _Recurrent:
    """A module that hands its input to a recurrent layer as it is gets sequences of one step.

    Such a layer would otherwise take the rows for the steps of a single episode.
    """

    def __init__(self, module: torch.nn.Module, layers: Sequence[torch.nn.Module]) -> None:
        self._module, self._is_settled = module, False
        self._layer = next((x for x in layers if isinstance(x, torch.nn.RNNBase)), None)
        self._time_axis: int | None = None

    def __call__(self, observations: NDArray[Any], memory: Any) -> Any:
        if self._layer and not self._is_settled:
            self._time_axis = (
                None if self._takes_rows(observations) else int(self._layer.batch_first)
            )
            self._is_settled = True
        if (axis := self._time_axis) is None:
            return _call_module(self._module, observations, memory)
        steps = np.expand_dims(observations, axis)
        output, memory = with_memory(_call_module(self._module, steps, memory))
        is_sequence = isinstance(output, torch.Tensor) and output.shape[:2] == steps.shape[:2]
        return output.squeeze(axis) if is_sequence else output, memory

    def _takes_rows(self, observations: NDArray[Any]) -> bool:
        assert self._layer
        seen: list[int] = []
        hook = self._layer.register_forward_pre_hook(lambda _, given: seen.append(given[0].ndim))
        with hook, suppress(IndexError, RuntimeError, ValueError):
            _call_module(self._module, observations[[0, 0, 0]], None)
            return 2 not in seen
        return False


@torch.no_grad()
def _call_module(module: torch.nn.Module, observations: NDArray[Any], *memory: Any) -> Any:
    modes = {part: part.training for part in module.modules()}
    inputs = torch.as_tensor(observations).to(next(module.parameters(), torch.zeros(())))
    first = next(part for part in modes if not any(True for _ in part.children()))
    if isinstance(first, torch.nn.Embedding):
        inputs = torch.tensor(observations, device=inputs.device).long().squeeze(-1)
    try:
        module.eval()
        if hasattr(module, "out_keys"):
            return _call_torchrl(module, inputs)
        return module(inputs, *memory)
    finally:
        for part, training in modes.items():
            part.training = training


def _call_torchrl(module: Any, inputs: torch.Tensor) -> Any:
    """An actor that would sample gives its distribution. Others answer with each of their keys."""
    if hasattr(module, "get_dist") and len(module.in_keys) == 1:
        library = sys.modules["tensordict"]
        own = (getattr(part, "default_interaction_type", None) for part in module.modules())
        asked = library.nn.probabilistic.interaction_type() or [None, *filter(None, own)][-1]
        if asked == library.nn.InteractionType.RANDOM:
            return module.get_dist(library.TensorDict({module.in_keys[0]: inputs}, [len(inputs)]))
    output, keys = module(inputs), module.out_keys
    return output[keys.index("action")] if len(keys) > 1 and "action" in keys else output
