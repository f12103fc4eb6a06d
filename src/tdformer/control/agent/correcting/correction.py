"""A correction is what the agent adds to the baseline's action, as a function of the situation."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from tdformer.control.agent.history import Situation
from tdformer.models.adaptive.heads import Heads
from tdformer.support.storage import Tensors, prefixed, under
from tdformer.transitions.scaling import Scaler
from tdformer.world.attention.smoothing import Smooth

_LARGEST_INPUT = 6.0  # in standard deviations


@dataclass(frozen=True, eq=False, kw_only=True)
class Reading:
    """A reading makes standardised inputs (N, p) of a situation.

    They are the observation, the baseline's action, and for 1, 2, 4, … steps back, up to the
    `window`, how the `lagged` columns have changed since, and how the actions since differ from the
    baseline's on average. All but the first two are 0 at rest, and at the start of an episode.
    """

    window: int
    lagged: Tensor
    scaler: Scaler | None = None

    def scaled_for(self, situation: Situation) -> "Reading":
        return replace(self, scaler=Scaler.standardising(self._unscaled(situation)))

    def __call__(self, situation: Situation) -> Tensor:
        return self.standardised(situation).clamp_(-_LARGEST_INPUT, _LARGEST_INPUT)

    def standardised(self, situation: Situation) -> Tensor:
        assert self.scaler
        return self.scaler(self._unscaled(situation))

    def tensors(self) -> Tensors:
        assert self.scaler
        return {"window": torch.tensor(self.window), "lagged": self.lagged} | self.scaler.tensors()

    @classmethod
    def restored(cls, tensors: Tensors) -> "Reading":
        window = int(tensors["window"])
        return cls(window=window, lagged=tensors["lagged"], scaler=Scaler.restored(tensors))

    def _unscaled(self, situation: Situation) -> Tensor:
        now, suggested = situation.observations, situation.suggested
        assert suggested is not None
        history = situation.history.latest(self.window)
        earlier = history.observations[:, self._lags - 1]
        changes = (now[:, None] - earlier)[..., self.lagged]
        departures = (history.actions - suggested[:, None]).nan_to_num_(0)
        mean_departures = departures.cumsum(dim=1)[:, self._lags - 1] / self._lags[:, None]
        return torch.cat([now, suggested, changes.flatten(1), mean_departures.flatten(1)], dim=1)

    @cached_property
    def _lags(self) -> Tensor:
        lags: Tensor = 2 ** torch.arange(self.window.bit_length())
        return lags


@dataclass(frozen=True, eq=False)
class Correction:
    """It maps a situation to a change of each column of the action, (N, k), in the task's units."""

    reading: Reading
    function: Smooth

    def __call__(self, situation: Situation) -> Tensor:
        return self.function(self.reading(situation))

    def zeroed(self) -> "Correction":
        return self.with_weights(torch.zeros_like(self.function.weights))

    def with_weights(self, weights: Tensor) -> "Correction":
        return Correction(self.reading, replace(self.function, weights=weights))

    def tensors(self) -> Tensors:
        heads = self.function.heads
        own = {"metric": heads.metric, "centres": heads.centres, "weights": self.function.weights}
        return own | prefixed("reading.", self.reading.tensors())

    @classmethod
    def restored(cls, tensors: Tensors) -> "Correction":
        function = Smooth(Heads.single(tensors["metric"], tensors["centres"]), tensors["weights"])
        return cls(Reading.restored(under("reading.", tensors)), function)
