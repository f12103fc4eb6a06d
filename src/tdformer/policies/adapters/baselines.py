"""A Stable-Baselines3 model as a policy. It is shown what it was trained on."""

import copy
import inspect
import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gymnasium import spaces
from numpy.typing import NDArray
from torch import nn

from tdformer.policies.adapters.modules import recurrent_layers, without_memory
from tdformer.policies.exported import require_numbers
from tdformer.support.messages import InputError, listed, option

_WHOLE = ""  # the key of an observation that is no dict
_ENTRY_NUMBER = re.compile(r"_?\[?(\d+)\]?$")
_AS_FUNCTION = "give a function such as lambda o: model.predict(o, deterministic=True)[0]"


def is_model(policy: Any) -> bool:
    predict = getattr(policy, "predict", None)
    return callable(predict) and "deterministic" in inspect.signature(predict).parameters


def as_function(model: Any, names: Sequence[str]) -> Callable[..., Any]:
    """The `names` are those of the observations' columns, if they have any."""
    network = model if isinstance(model, nn.Module) else getattr(model, "policy", None)
    # Every model takes a `state`, and only sb3-contrib's recurrent ones use it.
    has_memory = hasattr(network, "lstm_actor")
    if recurrent_layers(model) and not has_memory:
        raise without_memory()
    adapter = _Model(model, names)
    return adapter.step if has_memory else adapter.act


class _Model:
    def __init__(self, model: Any, names: Sequence[str]) -> None:
        self._model = model
        is_masked = "action_masks" in inspect.signature(model.predict).parameters
        self._mask_key = _key_of_mask(model) if is_masked else None
        self._shapes = {key: part.shape for key, part in _parts(model).items()}
        sizes = {key: math.prod(shape) for key, shape in self._shapes.items()}
        self._width = sum(sizes.values())
        if names:
            self._check_width(len(names))
        self._columns = _columns_of_keys(sizes, names)
        self._normaliser = _normaliser_of(model)

    def act(self, observations: NDArray[Any]) -> Any:
        return self.step(observations, None)[0]

    def step(self, observations: NDArray[Any], memory: Any) -> Any:
        self._check_width(observations.shape[1])
        require_numbers(observations[0])
        parts = {
            key: observations[:, self._columns[key]].reshape(-1, *shape)
            for key, shape in self._shapes.items()
        }
        options: dict[str, Any] = {"deterministic": True}
        if self._mask_key is not None:
            options["action_masks"] = parts[self._mask_key] != 0
        if memory is not None:
            options["state"] = memory
        shown = parts.get(_WHOLE, parts)
        if self._normaliser is not None:
            shown = self._normaliser.normalize_obs(shown)
        return self._model.predict(shown, **options)

    def _check_width(self, width: int) -> None:
        if width != self._width:
            raise InputError(
                f"The model reads {self._width} numbers, and the log's state has {width}. Name "
                f"the columns that it was trained on with {option('state')}."
            )


def _parts(model: Any) -> dict[str, Any]:
    """Return the spaces of its observation by their keys, in the space's own order."""
    space = model.observation_space
    return dict(getattr(space, "spaces", {_WHOLE: space}))


def _normaliser_of(model: Any) -> Any:
    """Return a copy of its `VecNormalize`, or None if it reads raw observations.

    Only a model's environment holds the statistics. Where the model does not show that it needs
    none, the environment is asked for.
    """
    if not any(isinstance(part, spaces.Box) for part in _parts(model).values()):
        return None  # nothing else is ever normalised
    if _is_bare_network(model):
        raise InputError(
            "A model's `policy` does not say whether it was trained under VecNormalize. Give the "
            f"model itself. If it was trained on raw observations, {_AS_FUNCTION}."
        )
    normaliser = model.get_vec_normalize_env() if hasattr(model, "get_vec_normalize_env") else None
    if normaliser is None:
        _refuse_if_unknown(model)
        return None
    if normaliser.norm_obs and model.num_timesteps and not _has_statistics(normaliser):
        raise InputError(
            "The model's VecNormalize is new, and has no statistics. Load the one that it was "
            "trained under, with env=VecNormalize.load(path, env)."
        )
    return copy.deepcopy(normaliser)  # which leaves its environments behind


def _is_bare_network(model: Any) -> bool:
    libraries = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    return isinstance(model, nn.Module) and "stable_baselines3" in libraries


def _has_statistics(normaliser: Any) -> bool:
    moments = normaliser.obs_rms
    by_key = moments if isinstance(moments, Mapping) else {_WHOLE: moments}
    return all(each.count >= 1 for each in by_key.values())


def _refuse_if_unknown(model: Any) -> None:
    """Refuse a model without a `VecNormalize` that may have been trained under one.

    An on-policy model keeps a raw observation just if it was trained under one. An off-policy model
    always does, so there the environment that it has is taken for the one that it was trained on.
    """
    if getattr(model, "_last_original_obs", None) is None:
        return
    if hasattr(model, "rollout_buffer"):
        raise InputError(
            "The model was trained under VecNormalize, and its file does not say whether that "
            "changed its observations. Load it with env=VecNormalize.load(path, env). If only "
            "rewards were normalised, env=VecNormalize(env, norm_obs=False) will do."
        )
    if model.get_env() is None:
        raise InputError(
            "The model's file does not say whether it was trained under VecNormalize. Load it with "
            "the environment that it was trained on: env=env, or env=VecNormalize.load(path, env). "
            f"If it was trained on raw observations, you may instead {_AS_FUNCTION}."
        )


def _key_of_mask(model: Any) -> str:
    """A simulator gives masks for its own state only, so logged ones must be in the observation."""
    for key in _parts(model):
        if re.fullmatch("actions?_?masks?", key, re.IGNORECASE):
            return key
    raise InputError(
        "The model was trained with action masks, and would be run without them. Give a function "
        "such as lambda o: model.predict(o, deterministic=True, action_masks=masks(o))[0]."
    )


def _columns_of_keys(sizes: dict[str, int], names: Sequence[str]) -> dict[str, list[int]]:
    """Return each key's columns: those that are named for it, as `pos_0` and `obs/pos[0]` are.

    The entries of a single vector follow the order of `sizes`, as Gymnasium flattens a Dict.
    """
    if len(sizes) == 1 or not names:
        return _side_by_side(sizes)
    stems = [_ENTRY_NUMBER.sub("", name) for name in names]
    keys = [_key_in(name, sizes) or _key_in(x, sizes) for name, x in zip(names, stems, strict=True)]
    if Counter(keys) == sizes:
        in_order = sorted(range(len(names)), key=lambda i: _entry_number(names[i]))
        return {key: [i for i in in_order if keys[i] == key] for key in sizes}
    if len(set(stems)) == 1:
        return _side_by_side(sizes)
    raise InputError(
        f"The model reads the keys {listed(sizes)}, and the state's columns ({listed(names)}) "
        f"do not say which is which. Name each for its key, as in '{next(iter(sizes))}_0', or "
        "give a function that makes the dict and calls the model."
    )


def _side_by_side(sizes: dict[str, int]) -> dict[str, list[int]]:
    columns = {}
    start = 0
    for key, size in sizes.items():
        columns[key] = list(range(start, start + size))
        start += size
    return columns


def _key_in(name: str, keys: Mapping[str, Any]) -> str | None:
    """Return the longest key that is the name's last word or words."""
    found = [x for x in keys if re.search(rf"(^|[\s_./-]){re.escape(x)}$", name, re.IGNORECASE)]
    return max(found, key=len, default=None)


def _entry_number(name: str) -> int:
    found = _ENTRY_NUMBER.search(name)
    return int(found[1]) if found else 0
