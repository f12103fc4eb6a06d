"""What a fitted action-value function says of some start states."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Reading:
    """One policy's value, in parts.

    Attributes:
        values: of each start state.
        per_token: how far each transition's TD error moves their mean.
        correction: of that mean, for the bias of the fit.
        other_error: a standard error for what `per_token` does not show.
        uncovered: the share of the policy's future that the log does not cover.
        lagged: each TD error times the weights of the steps before it. If the state is Markov and
            the fit is sound, earlier actions leave no trace in it, so these have a mean of 0.
    """

    values: Tensor
    per_token: Tensor
    correction: float
    other_error: float
    uncovered: float
    lagged: Tensor | None = None
