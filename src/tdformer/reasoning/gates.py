"""A gate of two bits, with the feed-forward function that computes it from their mean."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tdformer.support.messages import InputError, printable, quoted

PAIRS = ((-1.0, -1.0), (-1.0, 1.0), (1.0, -1.0), (1.0, 1.0))


@dataclass(frozen=True)
class Gate:
    """Both functions act on tensors, element by element.

    Attributes:
        combine: φ₂(a, b), from ±1 to ±1.
        activation: ψ, from [−1, 1] to the chance of +1. At (a + b)/2 it must give φ₂(a, b) for
            certain. Its derivative comes from autograd.
    """

    name: str
    combine: Callable[[Tensor, Tensor], Tensor] = field(repr=False)
    activation: Callable[[Tensor], Tensor] = field(repr=False)

    def __post_init__(self) -> None:
        a, b = torch.tensor(PAIRS, dtype=torch.float64).T
        gate = f"The gate {quoted(self.name)}"
        try:
            table, at_means = self.combine(a, b).double(), self.activation((a + b) / 2).double()
            chances, slopes = self.chance_and_slope(torch.linspace(-1, 1, 401, dtype=a.dtype))
        except (TypeError, ValueError, RuntimeError, AttributeError) as error:
            raise InputError(
                f"{gate} fails on tensors ({printable(error)}). Write both of its functions with "
                "torch operations that return tensors."
            ) from error
        if table.shape != (4,) or set(table.tolist()) != {-1, 1}:
            raise InputError(
                f"{gate} gives {table.tolist()}. It must give both −1 and 1, and no more."
            )
        if not ((chances >= -1e-9) & (chances <= 1 + 1e-9) & slopes.isfinite()).all():
            raise InputError(f"{gate} needs an activation from [−1, 1] to [0, 1], of finite slope.")
        if not torch.allclose(2 * at_means - 1, table, atol=1e-6):
            raise InputError(
                f"{gate} gives {table.tolist()} at the means −1, 0, 0 and 1, where its activation "
                f"is {at_means.tolist()}. Make that 0 for −1 and 1 for +1. The gate must be "
                "symmetric, since the model sees only the mean."
            )

    def chance_and_slope(self, means: Tensor) -> tuple[Tensor, Tensor]:
        """ψ and ψ'. Where ψ is 0 or 1 the slope counts as 0, since no sample could show another."""
        with torch.enable_grad():
            means = means.detach().requires_grad_()
            chance = self.activation(means)
            if not chance.requires_grad:
                return chance.to(means.dtype), torch.zeros_like(means)
            (slope,) = torch.autograd.grad(chance, means, torch.ones_like(chance))
        chance = chance.detach()
        return chance, slope.where(chance * (1 - chance) > 1e-20, 0)


PARITY = Gate("PARITY", torch.mul, torch.square)
AND = Gate("AND", torch.minimum, torch.relu)
OR = Gate("OR", torch.maximum, lambda z: 1 - torch.relu(-z))
