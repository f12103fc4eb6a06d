"""Moves in closed form: linear in the inputs, with a head of kernel attention where that helps.

It is the in-context counterpart of the TD layers. The log is the context, some of its rows are the
keys, and the weights are where regression layers over that context would come to rest. No gradient
step is taken. Without the head, it is an ARX model with a ridge penalty.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from tdformer.models.adaptive.heads import Heads, spread_out
from tdformer.transitions.scaling import Scaler
from tdformer.world.learned.columns import Columns

_CANDIDATES_PER_KEY = 20
_FARTHEST = 3.0  # standard deviations


@dataclass(frozen=True, eq=False)
class Attention:
    """Attention scores the inputs in some `places` against `keys`, which are logged ones.

    `whitening` makes a ridge penalty on the features the norm of the kernel's function space.
    """

    places: Tensor
    metric: Tensor
    keys: Tensor
    whitening: Tensor

    @classmethod
    def over(
        cls, inputs: Tensor, places: Tensor, keys: int, reach: float, rng: np.random.Generator
    ) -> "Attention":
        """Spread the keys over the rows. `reach` is in root-mean-square distances between rows."""
        rows = rng.permutation(len(inputs))[: _CANDIDATES_PER_KEY * keys]
        pool = inputs[rows][:, places].double()
        typical = float((2 * pool.var(dim=0, correction=0).sum()).sqrt()) or 1.0
        metric = torch.eye(len(places), dtype=torch.float64) / (reach * typical)
        chosen = pool[spread_out(pool, keys, rng)]
        factor = torch.linalg.cholesky(Heads.single(metric, chosen).penalty()[:-1, :-1])
        return cls(places, metric, chosen, torch.linalg.inv(factor).T.contiguous())

    def __call__(self, inputs: Tensor) -> Tensor:
        """Return the features, (N, keys)."""
        return self.scores(inputs) @ self.whitening

    def scores(self, inputs: Tensor) -> Tensor:
        return self._heads.scores(inputs.index_select(1, self.places).double())[:, :-1]

    @cached_property
    def _heads(self) -> Heads:
        return Heads.single(self.metric, self.keys)


@dataclass(frozen=True, eq=False)
class Bends:
    """Bends are the squares of the inputs in some `places`, such as a valve's at each lag.

    Beyond the logged range, from `low` to `high`, each goes on along its tangent.
    """

    places: Tensor
    low: Tensor
    high: Tensor

    @classmethod
    def of(cls, inputs: Tensor, places: Tensor) -> "Bends":
        low, high = inputs[:, places].double().aminmax(dim=0)
        return cls(places, low, high)

    def __call__(self, inputs: Tensor) -> Tensor:
        cells = inputs.index_select(1, self.places).double()
        within = cells.clamp(self.low, self.high)
        return within * (2 * cells - within)


@dataclass(frozen=True, eq=False)
class Scales:
    """They give each number's log scale, from what `sizes_of` makes of the first inputs."""

    slopes: Tensor
    constants: Tensor

    def __call__(self, inputs: Tensor) -> Tensor:
        return self.constants + sizes_of(inputs[:, : len(self.slopes) // 2]) @ self.slopes


def sizes_of(inputs: Tensor) -> Tensor:
    """Return standardised inputs and their sizes, (N, 2 × inputs). Far ones count as less far."""
    near = inputs.double().clamp(-_FARTHEST, _FARTHEST)
    return torch.cat([near, near.abs()], dim=1)


@dataclass(frozen=True, eq=False)
class Walls:
    """Walls stop a move where its column is clipped, as a full tank's level is.

    The room for a move depends on the present: it is from `low` to `high`, (numbers,), plus the
    first inputs times the `slopes`, (inputs, numbers).
    """

    slopes: Tensor
    low: Tensor
    high: Tensor

    @classmethod
    def of(cls, columns: Columns, scaler: Scaler) -> "Walls | None":
        """Return the walls in standardised moves, or None if no column is clipped."""
        numbers, constraints = columns.learned, columns.constraints
        is_own = (scaler.column[:, None] == numbers.columns) & (scaler.label[:, None] < 0)
        walls = torch.stack([constraints.low_wall, constraints.high_wall])
        is_known = walls.isfinite() & is_own.any(dim=0) & (numbers.spread > 0)
        if not is_known.any():
            return None
        trend = numbers.offset + numbers.slope * (scaler.mean[:, None] * is_own).sum(dim=0)
        none = torch.tensor([[-torch.inf], [torch.inf]])
        low, high = ((walls - trend) / numbers.spread).where(is_known, none)
        slopes = -scaler.spread[:, None] * is_own * numbers.slope / numbers.spread
        return cls(slopes.nan_to_num(0, 0, 0), low, high)

    def __call__(self, locations: Tensor, inputs: Tensor) -> Tensor:
        """Hold the moves (members, N, numbers) within the walls."""
        shift = inputs[:, : len(self.slopes)] @ self.slopes
        return locations.clamp(self.low + shift, self.high + shift)


@dataclass(frozen=True, eq=False)
class ClosedForm:
    """It is called as an ensemble is. Member k is the fit without fold k.

    Attributes:
        weights: of the inputs, their bends, any attention's features and a constant, in that
            order, (members, features, numbers).
        constants: the outputs after the numbers' locations: their log scales, and zeros.
        scales: they replace those log scales, if the noise depends on the inputs.
        walls: None if no column is clipped.
    """

    weights: Tensor
    bends: Bends
    attention: Attention | None
    constants: Tensor
    scales: Scales | None = None
    walls: Walls | None = None

    @property
    def members(self) -> int:
        return len(self.weights)

    @property
    def weights_per_member(self) -> int:
        return self.weights[0].numel()

    def __call__(self, inputs: Tensor) -> Tensor:
        """Map (N, inputs) to (members, N, outputs)."""
        inputs = inputs.cpu().double()
        linear, of_scores, constant = self._parts
        locations = torch.addmm(constant, torch.cat([inputs, self.bends(inputs)], dim=1), linear)
        if self.attention:
            locations.addmm_(self.attention.scores(inputs), of_scores)
        locations = locations.view(len(inputs), self.members, self.weights.shape[2]).transpose(0, 1)
        if self.walls:
            locations = self.walls(locations, inputs)
        constants = self.constants.expand(self.members, len(inputs), -1)
        outputs = torch.cat([locations.float(), constants], dim=2)
        if self.scales:
            numbers = locations.shape[2]
            outputs[..., numbers : 2 * numbers] = self.scales(inputs)
        return outputs

    @cached_property
    def _parts(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the members' weights side by side: of inputs and bends, raw scores, and the 1."""
        together = self.weights.transpose(0, 1).flatten(1)
        if not self.attention:
            return together[:-1], together[:0], together[-1]
        inputs = len(together) - 1 - len(self.attention.keys)
        return together[:inputs], self.attention.whitening @ together[inputs:-1], together[-1]


def constant_outputs(errors: Tensor, width: int) -> Tensor:
    """Return a closed form's other outputs, given its numbers' mean absolute errors."""
    log_scales = errors.clamp(min=1e-30).log().float()
    return pad(log_scales, (0, width - 2 * len(errors)))
