"""The checked arguments of `evaluate`."""

from dataclasses import dataclass

import numpy as np
import torch

from tdformer.models.adaptive.model import AdaptiveTDTransformer
from tdformer.settings.thresholds import NEGLIGIBLE_DISCOUNT
from tdformer.settings.tuning import TUNING, Tuning
from tdformer.support.checks import real, require, require_whole
from tdformer.support.devices import CPU
from tdformer.support.messages import InputError, listed, option

_ESTIMATORS = ("auto", "td", "model", "importance", "doubly-robust")
_METHODS = ("auto", "softmax", "softmax-backup", "cot", "kernel")
LONGEST_HORIZON = 10_000
_LONGEST_HISTORY = 64
_DEEPEST = 100_000


@dataclass(frozen=True, kw_only=True)
class Settings:
    gamma: float
    confidence: float = 0.95
    seed: int = 0
    horizon: int | None = None
    history: int | None = None
    estimator: str = "auto"
    method: str = "auto"
    depth: int | None = None
    has_weights: bool = False
    model: AdaptiveTDTransformer | None = None  # in place of the shipped one
    device: torch.device = CPU
    progress: bool = False
    tuning: Tuning = TUNING

    def __post_init__(self) -> None:
        gamma = real(self.gamma)
        confidence = real(self.confidence)
        require(
            option("gamma"), self.gamma, 0 <= gamma <= 1, "a discount from 0 to 1, such as 0.99"
        )
        require(option("confidence"), self.confidence, 0 < confidence < 1, "a share such as 0.95")
        known = self.method in _METHODS or (self.method == "linear" and self.has_weights)
        require(option("method"), self.method, known, f"one of {listed(_METHODS)}")
        known = self.estimator in _ESTIMATORS
        require(option("estimator"), self.estimator, known, f"one of {listed(_ESTIMATORS)}")
        vars(self).update(gamma=gamma, confidence=confidence)
        for name, least in (("seed", 0), ("history", 1), ("horizon", 1), ("depth", 1)):
            if (value := getattr(self, name)) is not None or name == "seed":
                require_whole(option(name), value, least)
                vars(self)[name] = int(value)
        remedy = f"at most {LONGEST_HORIZON:,}, or leave it out and give a gamma below 1"
        require(option("horizon"), self.horizon, (self.stages or 0) <= LONGEST_HORIZON, remedy)
        require(option("depth"), self.depth, (self.depth or 0) <= _DEEPEST, f"at most {_DEEPEST:,}")
        require(
            option("history"),
            self.history,
            self.frames <= _LONGEST_HISTORY,
            f"at most {_LONGEST_HISTORY}",
        )
        if self.depth and not self.by_layers:
            raise InputError(
                f"The default method goes straight to its layers' fixed point. Leave out "
                f"{option('depth')}, or choose among {listed(_METHODS[1:])} with "
                f"{option('method')}."
            )
        if self.horizon and self.by_layers:
            raise InputError(
                f"Only the default method takes {option('horizon')}. Leave it out, or leave out "
                f"{option('method')} and {option('weights')}."
            )

    @property
    def frames(self) -> int:
        """Return the number of observations in a state."""
        return self.history or 1

    @property
    def by_layers(self) -> bool:
        return self.method != "auto" or self.has_weights

    @property
    def stages(self) -> int | None:
        """Return the horizon, unless discounting leaves nothing of what lies beyond it."""
        if self.horizon is None or self.gamma**self.horizon < NEGLIGIBLE_DISCOUNT:
            return None
        return self.horizon

    def rng(self, *purpose: int) -> np.random.Generator:
        """Return a fresh stream, so that no answer depends on what was worked out before it."""
        return np.random.default_rng([self.seed, *purpose])
