"""Checks of what a policy returns."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tdformer.logs.columns import Floats
from tdformer.support.messages import InputError

_SUM_TOLERANCE = 1e-3


def as_numbers(output: NDArray[Any]) -> Floats:
    if output.dtype.kind not in "biuf" or not np.isfinite(output).all():
        raise InputError("The policy returned NaN, infinity or no numbers. Return finite numbers.")
    return output.astype(np.float64)


def as_probabilities(output: NDArray[Any]) -> Floats:
    """Return rows (N, A) that sum to exactly 1."""
    chances = as_numbers(output)
    totals = chances.sum(axis=1, keepdims=True)
    errors = np.abs(totals - 1)
    if (chances < 0).any() or errors.max() > _SUM_TOLERANCE:
        raise InputError(
            "The policy returned probabilities that are negative or do not sum to 1 (one row sums "
            f"to {totals[errors.argmax(), 0]:.4g}). Pass logits through a softmax."
        )
    normalised: Floats = chances / totals
    return normalised


def wrong_shape(output: NDArray[Any], observations: int, wanted: str) -> InputError:
    return InputError(
        f"For {observations:,} observations the policy returned shape {output.shape}. "
        f"Return {wanted}."
    )
