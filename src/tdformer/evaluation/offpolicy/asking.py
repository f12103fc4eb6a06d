"""Find out what a policy does: by calling it, or from columns of the log."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tdformer._messages import InputError, listed, quoted
from tdformer._policies import UserPolicy
from tdformer.evaluation.offpolicy.actions import Actions, Choice
from tdformer.logs.states import StateSchema
from tdformer.logs.trajectories import Trajectories

_CALL = 20_000  # observations at a time
_DRAWS, _LEAST_DRAWS_IN_ALL, _KEPT_DRAWS = 8, 100_000, 2


def column_names(policy: Any) -> list[str] | None:
    """If that is how the policy is given."""
    names = [policy] if isinstance(policy, str) else policy
    given = isinstance(names, list | tuple) and names and all(isinstance(n, str) for n in names)
    return list(names) if given else None


def column_values(log: Trajectories, names: Sequence[str]) -> NDArray[Any]:
    for name in names:
        if name not in log.columns:
            raise InputError(
                f"The log keeps no column {quoted(name)}. Load it with keep=[{listed(names)}]."
            )
    return (
        log.columns[names[0]]
        if len(names) == 1
        else np.column_stack([log.columns[n] for n in names])
    )


def ask(
    policy: UserPolicy,
    states: Tensor,
    schema: StateSchema,
    actions: Actions,
    rng: np.random.Generator,
) -> Choice:
    """A policy that takes `rng`, or answers differently twice, is sampled and averaged."""
    observations = schema.as_logged(states.numpy())
    probe = observations[:: len(observations) // 200 + 1]
    probe = np.tile(probe, (-(-200 // len(probe)), 1))
    varies = not np.array_equal(policy(probe, rng), policy(probe, rng))
    draws = max(_DRAWS, _LEAST_DRAWS_IN_ALL // len(states)) if varies or policy.takes_rng else 1
    parts = []
    for start in range(0, len(observations), size := max(_CALL // draws, 1)):
        repeated = observations[start : start + size].repeat(draws, axis=0)
        mean, taken = actions.choice(policy(repeated, rng), len(repeated))
        kept = (
            None
            if taken is None
            else taken.view(-1, draws, taken.shape[-1])[:, :_KEPT_DRAWS].clone()
        )
        parts.append(Choice(mean.view(-1, draws, mean.shape[-1]).mean(dim=1), kept))
    drawn = [part.draws for part in parts if part.draws is not None]
    return Choice(torch.cat([part.mean for part in parts]), torch.cat(drawn) if drawn else None)
