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
        numpys, pythons = _LEGACY.get_state(), random.getstate()
        for generator in (torch.default_generator, *torch.cuda.default_generators[: len(gpus)]):
            generator.manual_seed(seed)
        _LEGACY.seed(seed % 2**32)
        random.seed(seed)
        try:
            yield
        finally:
            _LEGACY.set_state(numpys)
            random.setstate(pythons)


def global_state() -> list[object]:
    """Return something that changes with every draw from a global generator."""
    generators = (torch.default_generator, *torch.cuda.default_generators)
    _, key, *place = _LEGACY.get_state()
    return [key.tobytes(), place, random.getstate(), *(x.get_state().tolist() for x in generators)]


def log_density(distribution: Any, actions: NDArray[Any]) -> NDArray[np.float64]:
    """Return that of each action (N, k). A distribution for each column counts as their product.

    A squashed action is often rounded onto its bound, where the formula has no value. It is read
    as the nearest number inside.
    """
    with seeded(0):
        example = distribution.sample()
    given = torch.as_tensor(actions).to(example).reshape(example.shape)
    low, high = _bounds(distribution, example)
    size = torch.maximum(*(x.abs().nan_to_num(posinf=0) for x in (low, high)))
    inside = (given >= low - _ROUNDING * size) & (given <= high + _ROUNDING * size)
    if given.is_floating_point() and not (low.isfinite() | high.isfinite()).any():
        fits = distribution.support.check(given)  # it may still be a simplex
        inside = inside & fits.reshape(*fits.shape, *[1] * (given.ndim - fits.ndim))
    elif given.is_floating_point():
        step = (torch.finfo(given.dtype).eps * size).clamp(min=torch.finfo(given.dtype).tiny)
        given = given.clamp(low + step, high - step)
    logs = distribution.log_prob(given.where(inside, example)).reshape(len(given), -1)
    summed = logs.cpu().double().sum(dim=1)  # in that order, since some devices have no float64
    possible = inside.reshape(len(given), -1).all(dim=1).cpu() & ~summed.isnan()
    found: NDArray[np.float64] = summed.where(possible, -math.inf).numpy()
    return found


def _bounds(distribution: Any, example: Tensor) -> tuple[Tensor, Tensor]:
    """Return those of each entry. A transformed distribution's `support` ignores its base's."""
    every = torch.full_like(example, math.inf, dtype=torch.result_type(example, 1.0))
    if hasattr(distribution, "low") and hasattr(distribution, "high"):
        low, high = distribution.low, distribution.high
    elif isinstance(distribution, Independent):
        return _bounds(distribution.base_dist, example)
    elif isinstance(distribution, TransformedDistribution):
        low, high = _bounds(distribution.base_dist, example)
        for transform in distribution.transforms:
            if transform.domain.event_dim:  # it mixes the entries
                low, high = -every, every
            else:
                ends = torch.stack([transform(low), transform(high)])
                low, high = ends.amin(dim=0), ends.amax(dim=0)
                low, high = low.where(~low.isnan(), -every), high.where(~high.isnan(), every)
    else:
        support = getattr(distribution.support, "base_constraint", distribution.support)
        low, high = getattr(support, "lower_bound", -every), getattr(support, "upper_bound", every)
    return torch.zeros_like(every) + low, torch.zeros_like(every) + high
