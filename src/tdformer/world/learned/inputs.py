"""What a learned model reads: the state, the action, and what it recalls of earlier steps."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tdformer.td.scan import accumulate
from tdformer.transitions.actions import ActionSpace
from tdformer.transitions.scaling import Scaler
from tdformer.world.base import Starts
from tdformer.world.steps import Steps

LARGEST_INPUT = 100.0  # in standard deviations
_FADING = 0.7  # the fading sum then has a variance of about 1


@dataclass(frozen=True, eq=False)
class Inputs:
    """Inputs are standardised, with the scaling that the model was fitted with.

    If it `recalls`, a run's *past* has the action before, and a fading sum of those before that.
    This shows a lag, a hidden velocity, or what was done since a measurement. A past is 0 at the
    start of a run.
    """

    scaler: Scaler
    actions: ActionSpace
    recalls: bool = False

    def __call__(self, states: Tensor, actions: Tensor, past: Tensor) -> Tensor:
        """Return what the model reads, (N, width), in float32."""
        parts = [self.scaler(states), self.actions.standardised(actions), past]
        return torch.cat(parts, dim=1).clamp_(-LARGEST_INPUT, LARGEST_INPUT).float()

    @property
    def width(self) -> int:
        return len(self.scaler.column) + self.actions.width + self._past_width

    def pasts_of(self, steps: Steps) -> Tensor:
        """Return the past of each logged step, (N, p)."""
        if not self.recalls:
            return steps.states[:, :0]
        follows = steps.follows.double()
        last = self.actions.standardised(steps.actions).roll(1, dims=0) * follows[:, None]
        before_last = last.roll(1, dims=0) * follows[:, None]
        return torch.cat([last, accumulate(_FADING * before_last, _FADING * follows)], dim=1)

    def pasts_at(self, starts: Starts) -> Tensor:
        if starts.steps is None:
            return starts.states.new_zeros(len(starts), self._past_width)
        return self.pasts_of(starts.steps)[starts.rows]

    def past_after(self, past: Tensor, actions: Tensor) -> Tensor:
        """Return the past one step later."""
        if not self.recalls:
            return past
        last, fading = past.chunk(2, dim=1)
        return torch.cat([self.actions.standardised(actions), _FADING * (last + fading)], dim=1)

    @property
    def _past_width(self) -> int:
        return 2 * self.actions.width if self.recalls else 0


def with_move(inputs: Tensor, move: Tensor) -> Tensor:
    """Append a standardised move to the inputs. Amounts and endings often depend on it simply."""
    return torch.cat([inputs, move.clamp(-LARGEST_INPUT, LARGEST_INPUT).to(inputs)], dim=1)


def mixed(outputs: Tensor, mixture: Tensor) -> Tensor:
    """Weigh the members' outputs (members, N, k) by each run's `mixture` (N, members)."""
    return (outputs.cpu() * mixture.T[..., None]).sum(dim=0)
