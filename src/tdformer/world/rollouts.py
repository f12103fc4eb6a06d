"""The one loop that rolls a policy out in a model.

Values, the distribution of returns, forecasts and the agent's plans each reduce its moments in
their own way.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from tdformer.world.base import Model, ModelState, Starts, Step
from tdformer.world.steps import Steps

# Both are given the runs that are still going, as their places among those that started.
Act = Callable[[ModelState, Tensor], Tensor]
Draw = Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Moment:
    """A moment is one `step` of some `runs`, with the state and the actions that led to it."""

    runs: Tensor
    state: ModelState
    actions: Tensor
    step: Step


class Rollout:
    """Iterating over a rollout takes all its runs one step further at a time.

    It goes on for as long as any run is left. Between two moments the caller may `keep` some of the
    runs, or `restart` some. Without `draw`, the runs meet no noise.
    """

    def __init__(self, model: Model, state: ModelState, act: Act, draw: Draw | None = None) -> None:
        self.state = state
        self.runs = torch.arange(len(state))
        self._model = model
        self._act = act
        self._draw = draw

    def __iter__(self) -> Iterator[Moment]:
        while len(self.runs):
            state, runs = self.state, self.runs
            actions = self._act(state, runs)
            draws = self._draw(runs) if self._draw else None
            step = self._model.step(state, actions, draws)
            self.state = step.next_state
            yield Moment(runs, state, actions, step)

    def keep(self, goes_on: Tensor) -> None:
        """Go on with the runs that are flagged, and drop the others."""
        if not goes_on.all():
            rows = goes_on.nonzero()[:, 0]
            self.state = self.state[rows]
            self.runs = self.runs[rows]

    def restart(self, is_over: Tensor, fresh: ModelState) -> None:
        """Let the runs that are flagged go on from their rows of the `fresh` state."""
        self.state = fresh.where(is_over, self.state)


def forecast(
    model: Model, steps: Steps, rows: Tensor, ahead: int, member: Tensor | None = None
) -> Tensor:
    """Follow the logged actions from those rows, with no noise.

    Each row must have `ahead` steps of its run from itself on.

    Returns:
        The states after 1 to `ahead` steps, (ahead, N, d).
    """
    logged_actions = (steps.actions[rows + k] for k in range(ahead))
    state = model.reset(Starts.logged(steps, rows), member)
    rollout = Rollout(model, state, act=lambda state, runs: next(logged_actions))
    return torch.stack([x.step.next_state.observations for x in islice(rollout, ahead)])
