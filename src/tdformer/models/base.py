"""What the TD transformers have in common.

Prompts are drawn with one token per column, as in the papers, and computed with one per row.
Every weight has a leading dimension of layers, of size 1 if they share it. During pretraining a
dimension of seeds comes before that, and is matched to the first dimension of the context.
"""

from collections.abc import Callable, Iterator
from numbers import Real
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from tdformer.support.arrays import Array, as_array
from tdformer.support.checks import require, require_positive, require_whole
from tdformer.support.messages import InputError
from tdformer.td.algorithms import StepSize, schedule
from tdformer.td.transitions import Transitions, as_queries

# From a gradient at the values to the gradient of each parameter.
PullBack = Callable[[Array], list[Array]]
# From a slice of windows to the values at their queries.
Slider = Callable[[slice], tuple[Array, PullBack]]


class TDTransformer(nn.Module):
    """The interface of every model. As built, each of its layers is one step of TD.

    Every model takes:
        state_dim: d.
        layers: L. If they are shared, the attribute may be changed later.
        step_size: α, or one for each layer if they are not shared.
        shared: all layers use the same weights.
        masked: train only the blocks of the weights that the construction uses.
        dtype: of the weights. Inputs are converted to it.
    """

    _kind: ClassVar[str] = "own"  # as files and results name it

    def __init__(self, state_dim: int, layers: int, *, shared: bool, masked: bool) -> None:
        super().__init__()
        require_whole("state_dim", state_dim)
        require_whole("layers", layers)
        self.state_dim, self.shared, self.masked = int(state_dim), bool(shared), bool(masked)
        self._layers = int(layers)

    @property
    def layers(self) -> int:
        return self._layers

    @layers.setter
    def layers(self, layers: int) -> None:
        require_whole("layers", layers)
        remedy = f"{self._layers}, since each layer of this model has weights of its own"
        require("layers", layers, self.shared or layers == self._layers, remedy)
        self._layers = int(layers)

    def forward(self, context: Transitions, queries: Any, *, every_layer: bool = False) -> Tensor:
        """Values at the queries, (..., q), for a context of any length. Action values add an axis.

        Args:
            context: its leading dimensions are a batch of tasks.
            queries: (..., q, d), or (q, d) for all tasks alike. They do not affect each other.
            every_layer: return (L + 1, ..., q): the values after 0, 1, …, L layers.
        """
        context = self._accept(context)
        return collect(self._read_outs(context, as_queries(queries, context)), every_layer)

    def randomise(self, scale: float = 0.03, seed: int = 0) -> Self:
        """Replace every trainable entry by a draw from N(0, scale²), in place.

        Submodules, such as a learnable kernel, keep their own initialisation.
        """
        require_positive("scale", scale)
        require_whole("seed", seed, least=0)
        generator = torch.Generator().manual_seed(int(seed))
        with torch.no_grad():
            for name, weight in self.named_parameters(recurse=False):
                draw = torch.randn(weight.shape, generator=generator, dtype=torch.float64)
                weight.copy_(scale * draw).mul_(getattr(self, f"{name}_mask", 1))
        return self

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._options().items())

    def _step_sizes(self, step_size: StepSize, dtype: torch.dtype) -> Tensor:
        """One for each set of weights."""
        one_size = isinstance(step_size, Real)
        require("step_size", step_size, one_size or not self.shared, "one number, or shared=False")
        return torch.tensor(schedule(step_size, 1 if self.shared else self.layers), dtype=dtype)

    def _read_outs(self, context: Transitions, queries: Tensor) -> Iterator[Tensor]:
        """The values at the queries after 0, 1, …, L layers."""
        raise NotImplementedError

    def _options(self) -> dict[str, Any]:
        """The arguments that build a model of this shape."""
        names = ("state_dim", "layers", "shared", "masked")
        return {name: getattr(self, name) for name in names}

    def _slide(self, stream: Transitions, queries: Tensor) -> Slider:
        """For pretraining on the windows of `stream`, with their queries (..., windows, q, d)."""
        length = stream.rewards.shape[-1] - queries.shape[-3] + 1

        def predict(some: slice) -> tuple[Array, PullBack]:
            values = self(windows(stream, length, some), queries[..., some, :, :])
            return as_array(values), lambda slope: self._gradients(values, torch.as_tensor(slope))

        return predict

    def _gradients(self, outputs: Tensor, slope: Tensor) -> list[Array]:
        """For every parameter, with 0 for frozen ones."""
        trained = [weight for weight in self.parameters() if weight.requires_grad]
        found = iter(torch.autograd.grad(outputs, trained, slope, materialize_grads=True))
        every = (next(found) if w.requires_grad else torch.zeros_like(w) for w in self.parameters())
        return [as_array(gradient) for gradient in every]

    def _add_weight(self, name: str, values: Tensor, mask: Tensor) -> None:
        self.register_parameter(name, nn.Parameter(values.clone()))
        if self.masked:
            self.register_buffer(f"{name}_mask", mask.to(values), persistent=False)

    def _under_mask(self, name: str) -> Tensor:
        weight: Tensor = getattr(self, name)
        mask = self._buffers.get(f"{name}_mask")
        return weight if mask is None else weight * mask

    def _by_layer(self, name: str, dims: int = 2) -> list[Tensor]:
        """Each layer's own part, of `dims` dimensions, of a weight."""
        weight = self._under_mask(name)
        if self.shared:
            return [weight.squeeze(-dims - 1)] * self.layers
        return list(weight.unbind(-dims - 1))

    def _accept(self, context: Transitions) -> Transitions:
        return accepted(context, self.state_dim, like=next(self.parameters()))


def accepted(context: Transitions, state_dim: int, like: Tensor) -> Transitions:
    """Return the context in a weight's dtype and on its device, if its states are that wide."""
    if not isinstance(context, Transitions):
        raise InputError(f"The context is a {type(context).__name__}. Give td.Transitions.")
    if context.states.shape[-1] != state_dim:
        raise InputError(
            f"The context's states have {context.states.shape[-1]} columns, and the model was "
            f"built for {state_dim}. Give states (..., n, {state_dim})."
        )
    return context.to(like)


def collect(read_outs: Iterator[Tensor], every_layer: bool) -> Tensor:
    history = list(read_outs)
    return torch.stack(history) if every_layer else history[-1]


def apply(weight: Tensor, tokens: Tensor) -> Tensor:
    """W z for every token z (..., b), where W is (a, b) or, for each seed, (seeds, a, b)."""
    if weight.ndim == 2:
        return tokens @ weight.T
    rows = tokens.reshape(len(weight), -1, tokens.shape[-1])
    return torch.bmm(rows, weight.mT).view(*tokens.shape[:-1], -1)


def scaled(factor: Tensor, tokens: Tensor) -> Tensor:
    """Tokens times a number, or times one for each seed."""
    return factor.reshape(-1, *[1] * (tokens.ndim - 1)) * tokens


def windows(stream: Transitions, length: int, some: slice) -> Transitions:
    """Some of the runs of `length` consecutive transitions, as a new last batch dimension."""
    states, next_states = (
        x.unfold(-2, length, 1).mT[..., some, :, :] for x in (stream.states, stream.next_states)
    )
    rewards, discounts, counts = (
        x.unfold(-1, length, 1)[..., some, :]
        for x in (stream.rewards, stream.discounts, stream.counts)
    )
    return Transitions(states, rewards, next_states, discounts, counts)


def linear_tokens(context: Transitions) -> Tensor:
    """[s_i; γ_i s'_i; r_i], (..., n, 2d + 1): all that linear TD needs of a transition."""
    ahead = context.discounts[..., None] * context.next_states
    return torch.cat([context.states, ahead, context.rewards[..., None]], dim=-1)
