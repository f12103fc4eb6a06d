"""What a learned model reads: the state, the action, and a window of earlier steps."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from tdformer.td.scan import accumulate
from tdformer.transitions.actions import ActionSpace
from tdformer.transitions.scaling import Scaler
from tdformer.world.base import Starts
from tdformer.world.steps import Steps

ACTION = -1  # as the source of an input
LARGEST_INPUT = 100.0  # in standard deviations
SLOW_SCALES = (4, 8, 16, 32, 64)  # in steps
_FADING = 0.7  # the fading sum then has a variance of about 1


@dataclass(frozen=True)
class Lags:
    """Lags are the numbers of earlier observations and actions that the moves depend on.

    Beyond those, the moves may read moving averages of both over that many `slow` time scales. A
    slow plant with a noisy sensor, or with a load that drifts, would otherwise need dozens of lags.
    """

    states: int = 0
    actions: int = 0
    slow: int = 0

    def __bool__(self) -> bool:
        return bool(self.states or self.actions or self.slow)


@dataclass(frozen=True, eq=False)
class Inputs:
    """Inputs are standardised, with the scaling that the model was fitted with.

    They are the state, the action, and a run's *past*, which is 0 before the run began. That has:

    1. If the model `recalls`: the action before, and a fading sum of those before that. This shows
       what was done since a measurement, or a reward that comes late.
    2. The earlier actions of the `lags`, from the latest back.
    3. Likewise the changes from each observation to the next, as `changes` scales them.
    4. For each slow time scale, the moving averages of the actions and of those changes.

    Amounts and endings read the inputs up to the first of these, which are the `recent` ones.
    """

    scaler: Scaler
    actions: ActionSpace
    recalls: bool = False
    lags: Lags = Lags()
    changes: Scaler | None = None

    def __call__(self, states: Tensor, actions: Tensor, past: Tensor) -> Tensor:
        """Return what the model reads, (N, width), in float32."""
        parts = [self.scaler(states), self.actions.standardised(actions), past]
        return torch.cat(parts, dim=1).clamp_(-LARGEST_INPUT, LARGEST_INPUT).float()

    def of_steps(self, steps: Steps, rows: Tensor) -> Tensor:
        past = self.pasts_at(Starts.logged(steps, rows))
        return self(steps.states[rows], steps.actions[rows], past)

    def action_changes(self, actions: Tensor, past: Tensor) -> Tensor:
        """Return each standardised action less the one before, which is known if it `recalls`."""
        taken = self.actions.standardised(actions)
        return taken - past[:, : self.actions.width] if self.recalls else torch.zeros_like(taken)

    def with_changes_of(self, steps: Steps, columns: Tensor) -> "Inputs":
        """Let the lags read the changes of those columns, in units of their size in the steps."""
        scaler = self.scaler[torch.isin(self.scaler.column, columns) & (self.scaler.label < 0)]
        sizes = (scaler(steps.next_states) - scaler(steps.states)).square().mean(dim=0).sqrt()
        return replace(self, changes=replace(scaler, spread=scaler.spread * sizes)[sizes > 0])

    @property
    def width(self) -> int:
        return self.present_width + sum(self._past_widths)

    @property
    def present_width(self) -> int:
        return len(self.scaler.column) + self.actions.width

    @property
    def recent_width(self) -> int:
        return self.present_width + self._past_widths[0]

    @property
    def sources(self) -> Tensor:
        """Return the column of the state that each input comes from, or `ACTION`, (width,)."""
        of_action = torch.full((self.actions.width,), ACTION)
        of_change = self.changes.column if self.changes else of_action[:0]
        return torch.cat(
            [
                self.scaler.column,
                of_action.repeat(1 + 2 * self.recalls + self.lags.actions),
                of_change.repeat(self.lags.states),
                torch.cat([of_action, of_change]).repeat(self.lags.slow),
            ]
        )

    def places_within(self, wider: "Inputs") -> Tensor:
        """Return where these inputs stand among others that differ only in having more lags."""
        places, first = [torch.arange(self.present_width)], self.present_width
        for own, theirs in zip(self._past_widths, wider._past_widths, strict=True):
            places.append(first + torch.arange(own))
            first += theirs
        return torch.cat(places)

    def pasts_at(self, starts: Starts) -> Tensor:
        """Return the past of each start, (N, p)."""
        steps, rows = starts.steps, starts.rows
        if steps is None or rows is None or not any(self._past_widths):
            return starts.states.new_zeros(len(starts), sum(self._past_widths))
        taken = self.actions.standardised(steps.actions)
        parts = []
        if self.recalls:
            follows = steps.follows.double()
            last = taken.roll(1, dims=0) * follows[:, None]
            before_last = last.roll(1, dims=0) * follows[:, None]
            parts += [last[rows], accumulate(_FADING * before_last, _FADING * follows)[rows]]
        if not self.lags:
            return torch.cat(parts, dim=1)
        changes = self._change(steps.states, steps.next_states)
        parts += _earlier(taken, steps, rows, self.lags.actions)
        parts += _earlier(changes, steps, rows, self.lags.states)
        follows = steps.follows.double()
        before = torch.cat([taken, changes], dim=1).roll(1, dims=0) * follows[:, None]
        for scale in SLOW_SCALES[: self.lags.slow]:
            parts.append(accumulate(before / scale, (1 - 1 / scale) * follows)[rows])
        return torch.cat(parts, dim=1)

    def past_after(
        self, past: Tensor, states: Tensor, actions: Tensor, next_states: Tensor
    ) -> Tensor:
        """Return the past one step later."""
        if not past.shape[1]:
            return past
        recalled, earlier_actions, earlier_changes, slow = past.split(self._past_widths, dim=1)
        taken = self.actions.standardised(actions)
        parts = []
        if self.recalls:
            last, fading = recalled.chunk(2, dim=1)
            parts += [taken, _FADING * (last + fading)]
        if self.lags:
            change = self._change(states, next_states)
            parts += [_shifted_in(taken, earlier_actions), _shifted_in(change, earlier_changes)]
            latest = torch.cat([taken, change], dim=1).repeat(1, self.lags.slow)
            parts.append(slow.lerp(latest, self._slow_rates))
        return torch.cat(parts, dim=1)

    @cached_property
    def _slow_rates(self) -> Tensor:
        scales = torch.tensor(SLOW_SCALES[: self.lags.slow], dtype=torch.float64)
        return (1 / scales).repeat_interleave(self._past_widths[3] // max(self.lags.slow, 1))

    def _change(self, states: Tensor, next_states: Tensor) -> Tensor:
        assert self.changes
        return self.changes(next_states) - self.changes(states)

    @cached_property
    def _past_widths(self) -> list[int]:
        changing = len(self.changes.column) if self.changes else 0
        of_action = self.actions.width
        return [
            2 * of_action * self.recalls,
            self.lags.actions * of_action,
            self.lags.states * changing,
            self.lags.slow * (of_action + changing),
        ]


def _shifted_in(latest: Tensor, window: Tensor) -> Tensor:
    return torch.cat([latest, window], dim=1)[:, : window.shape[1]]


def _earlier(by_step: Tensor, steps: Steps, rows: Tensor, count: int) -> list[Tensor]:
    """Return that many steps' entries before each row, from the latest back."""
    known = steps.steps_before[rows, None]
    return [by_step[(rows - lag).clamp(min=0)] * (known >= lag) for lag in range(1, count + 1)]


def with_move(inputs: Tensor, move: Tensor) -> Tensor:
    """Append a standardised move to the inputs. Amounts and endings often depend on it simply."""
    return torch.cat([inputs, move.clamp(-LARGEST_INPUT, LARGEST_INPUT).to(inputs)], dim=1)


def mixed(outputs: Tensor, mixture: Tensor) -> Tensor:
    """Weigh the members' outputs (members, N, k) by each run's `mixture` (N, members)."""
    return (outputs.cpu() * mixture.T[..., None]).sum(dim=0)
