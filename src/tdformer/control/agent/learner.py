"""A learner turns experience into actions.

- `correcting` has the one that adjusts a baseline's continuous actions.
- `table` has the one for discrete states and actions.
- `kernel` has the one for all other tasks.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from tdformer.control.agent.history import Situation
from tdformer.support.storage import Description, Tensors

LEAST_STEPS = 50  # between two plans, and before the first action that is not the baseline's
MOST_ROWS = 8000  # that one plan reads


class Learner(Protocol):
    """Its actions are (N, k), in the task's units."""

    @property
    def window(self) -> int:
        """Return how many earlier steps `exploit` reads."""

    def update(self) -> None:
        """Take in the steps that the experience has gained."""

    def explore(self, situation: Situation, rng: np.random.Generator) -> Tensor:
        """Return actions that seek what is still unknown."""

    def settle(self, least_new: int = 1) -> None:
        """Bring the plan that `exploit` follows up to date, if it lacks that many steps."""

    def exploit(self, situation: Situation) -> Tensor:
        """Return actions that keep to what is known to work."""

    def stored(self) -> tuple[Description, Tensors]: ...

    def restore(self, description: Description, tensors: Tensors) -> None: ...


def defers_to_baseline(steps: int, rng: np.random.Generator) -> bool:
    """A label cannot be changed a little. So the baseline hands over by choosing ever fewer."""
    return rng.random() * steps <= LEAST_STEPS


@contextmanager
def for_small_products() -> Iterator[None]:
    """A second thread would only wait for the first, and autograd's records would slow each."""
    with threadpool_limits(1), torch.inference_mode():
        yield
