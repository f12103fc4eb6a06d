"""Whether another program's file gives continuous actions in the task's own units.

Libraries train a network whose output is a tanh, or has no limits, and scale or clip it outside the
network. An export often leaves that step out, and holds no trace of the bounds. A simulator has
them. A log only shows that they are needed, and then the file is refused.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tdformer.policies.observations import Floats, Setting
from tdformer.policies.onnx.graph import Ending
from tdformer.support.messages import InputError

Conversion = Callable[[NDArray[Any]], NDArray[Any]]

_STRAY_SHARE = 0.1  # of the actions: noise or a rare state may take fewer beyond a range
_MARGIN = 0.02  # of the logged range, since a sample does not reach its very bounds
_NEAR_BOUND = 0.9  # a log whose actions reach ± this is taken to have the bounds ±1


@dataclass(frozen=True)
class Units:
    """The `ending` is the graph's last step. Stable-Baselines3 is known to leave the next out."""

    place: str
    ending: Ending
    is_baselines: bool

    def conversion(self, setting: Setting, tried: NDArray[Any] | None) -> Conversion | None:
        """Return what must still be done to every output, if anything.

        Args:
            tried: the file's actions at some logged states.
        """
        if self.ending == "limited":
            return None
        if setting.bounds is not None:
            return self._in_simulator(*setting.bounds)
        if setting.actions is not None:
            return self._in_log(setting.actions, tried)
        return None

    def _in_simulator(self, low: Floats, high: Floats) -> Conversion | None:
        """A simulator clips every action by itself."""
        has_bounds = np.isfinite(low).all() and np.isfinite(high).all()
        if self.ending != "tanh" or not has_bounds or ((low == -1) & (high == 1)).all():
            return None
        if not self.is_baselines:
            raise self._unscaled(f"the task's run from {low.min():.3g} to {high.max():.3g}")
        return partial(_scaled, low, high)

    def _in_log(self, logged: Floats, tried: NDArray[Any] | None) -> Conversion | None:
        low, high = logged.min(axis=0), logged.max(axis=0)
        if self.ending == "tanh" and not self._suits_tanh(logged):
            column = np.argmax(np.abs(low + 1) + np.abs(high - 1))
            raise self._unscaled(f"the log's run from {low[column]:.3g} to {high[column]:.3g}")
        if self.is_baselines and self.ending == "open":
            return partial(self._within, low, high, 0)
        if tried is not None:
            self._within(low, high, _STRAY_SHARE, tried)
        return None

    def _suits_tanh(self, logged: Floats) -> bool:
        beyond = (np.abs(logged) > 1 + _MARGIN).mean(axis=0)
        if not self.is_baselines:
            return bool((beyond <= _STRAY_SHARE).all())
        reach = np.minimum(-logged.min(axis=0), logged.max(axis=0))
        return bool((beyond == 0).all() and (reach >= _NEAR_BOUND).all())

    def _within(
        self, low: Floats, high: Floats, share: float, actions: NDArray[Any]
    ) -> NDArray[Any]:
        """Return the actions, unless more than that share of them leave the logged range."""
        if actions.size != len(actions) * len(low):
            return actions  # which are refused for their shape
        rows = actions.reshape(len(actions), -1)
        excess = np.maximum(low - rows, rows - high) - _MARGIN * (high - low)
        if (excess > 0).mean(axis=0).max() <= share:
            return actions
        row, column = np.unravel_index(excess.argmax(), excess.shape)
        raise InputError(
            f"{self.place} gives actions such as {rows[row, column]:.3g}, and the log's run from "
            f"{low[column]:.3g} to {high[column]:.3g}. The file does not say what the task's "
            "bounds are. Export it with any scaling and then actions.clamp(low, high) as its last "
            "steps, or give the model itself."
        )

    def _unscaled(self, other_range: str) -> InputError:
        return InputError(
            f"{self.place} ends in a tanh, so its actions run from -1 to 1, and {other_range}. "
            "Export it with low + (actions + 1) / 2 * (high - low) as its last step, or with "
            "actions.clamp(-1, 1) if it needs no scaling. Or give the model itself."
        )


def _scaled(low: Floats, high: Floats, actions: NDArray[Any]) -> NDArray[Any]:
    if actions.size != len(actions) * len(low):
        return actions  # which are refused for their shape
    scaled: Floats = low + (actions.reshape(len(actions), -1) + 1) / 2 * (high - low)
    return scaled
