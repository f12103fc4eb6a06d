"""Draws and densities of a policy, apart from the generators that all threads share."""

import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from threading import RLock
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.distributions import Independent, TransformedDistribution

_SEEDING = RLock()
_ROUNDING = 1e-5  # of the range: an action that is logged this far beyond a bound was at it
_LEGACY: Any = np.random  # its functions draw from NumPy's global generator


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Give this thread the global generators of torch, NumPy and Python, and then restore them."""
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with _SEEDING, torch.random.fork_rng(devices=gpus):
        numpy_state = _LEGACY.get_state()
        python_state = random.getstate()
        for generator in (torch.default_generator, *torch.cuda.default_generators[: len(gpus)]):
            generator.manual_seed(seed)
        _LEGACY.seed(seed % 2**32)
        random.seed(seed)
        try:
            yield
        finally:
            _LEGACY.set_state(numpy_state)
            random.setstate(python_state)


def global_state() -> list[object]:
    """Return something that changes with every draw from a global generator."""
    generators = (torch.default_generator, *torch.cuda.default_generators)
    torch_states = [generator.get_state().tolist() for generator in generators]
    _, numpy_key, *numpy_place = _LEGACY.get_state()
    return [torch_states, numpy_key.tobytes(), numpy_place, random.getstate()]


def log_density(distribution: Any, actions: NDArray[Any]) -> NDArray[np.float64]:
    """Return that of each action (N, k). A distribution for each column counts as their product."""
    with seeded(0):
        example = distribution.sample()
    given = torch.as_tensor(actions).to(example).reshape(example.shape)
    given, is_inside = _into_support(distribution, given)
    # The formula may raise an error outside the support, so there it gets the example.
    by_entry = distribution.log_prob(given.where(is_inside, example)).reshape(len(given), -1)
    logs = by_entry.cpu().double().sum(dim=1)  # in that order, since some devices have no float64
    is_possible = is_inside.reshape(len(given), -1).all(dim=1).cpu() & ~logs.isnan()
    found: NDArray[np.float64] = logs.where(is_possible, -math.inf).numpy()
    return found


def _into_support(distribution: Any, actions: Tensor) -> tuple[Tensor, Tensor]:
    """Return the actions, and whether each entry is possible.

    A squashed action is often rounded onto its bound, where the formula has no value. It is read
    as the nearest number inside.
    """
    low, high = bounds_of(distribution, actions)
    size = torch.maximum(low.abs().nan_to_num(posinf=0), high.abs().nan_to_num(posinf=0))
    is_inside = (actions >= low - _ROUNDING * size) & (actions <= high + _ROUNDING * size)
    if not actions.is_floating_point():
        return actions, is_inside
    if (low.isfinite() | high.isfinite()).any():
        precision = torch.finfo(actions.dtype)
        step = (precision.eps * size).clamp(min=precision.tiny)
        return actions.clamp(low + step, high - step), is_inside
    fits = distribution.support.check(actions)  # it may still be a simplex
    event_axes = (1,) * (actions.ndim - fits.ndim)
    return actions, is_inside & fits.reshape(fits.shape + event_axes)


def bounds_of(distribution: Any, example: Tensor) -> tuple[Tensor, Tensor]:
    """Return the lowest and highest value of each entry, in the shape of an example draw."""
    if hasattr(distribution, "low") and hasattr(distribution, "high"):
        low, high = distribution.low, distribution.high
    elif isinstance(distribution, Independent):
        return bounds_of(distribution.base_dist, example)
    elif isinstance(distribution, TransformedDistribution):
        low, high = _transformed_bounds(distribution, example)
    else:
        support = getattr(distribution.support, "base_constraint", distribution.support)
        low = getattr(support, "lower_bound", -math.inf)
        high = getattr(support, "upper_bound", math.inf)
    zeros = torch.zeros_like(example, dtype=torch.result_type(example, 1.0))
    return zeros + low, zeros + high


def _transformed_bounds(distribution: Any, example: Tensor) -> tuple[Tensor, Tensor]:
    """Its own `support` ignores that of its base."""
    low, high = bounds_of(distribution.base_dist, example)
    infinity = torch.full_like(low, math.inf)
    for transform in distribution.transforms:
        if transform.domain.event_dim:  # it mixes the entries
            low, high = -infinity, infinity
            continue
        ends = torch.stack([transform(low), transform(high)])
        low, high = ends.aminmax(dim=0)
        low = low.where(~low.isnan(), -infinity)
        high = high.where(~high.isnan(), infinity)
    return low, high
