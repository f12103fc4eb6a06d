"""The two-head kernel-attention transformer whose every layer is one step of kernel TD."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from tdformer.models.base import TDTransformer, apply, collect, scaled
from tdformer.td.algorithms import StepSize
from tdformer.td.kernels import Kernel
from tdformer.td.transitions import Transitions, as_queries, shares


class KernelTDTransformer(TDTransformer):
    """Kernel TD by attention. `TDTransformer` has the common arguments.

    The prompt Z has columns [s_i; s'_i; r_i] for the transitions and [s; 0; 0] for the queries.
    Only the transitions, C, are sources. Layer k computes

        Z ← Z + (α_k/n) Σ_h V_h C κ(K_h C / √τ, Q_h Z / √τ) diag(g_h),    g_1 = 1,  g_2 = γ_i.

    As constructed, both heads have keys s_j and values ∓δ_j; the first queries with s_i and the
    second with s'_i. The last row then holds δ_i under a transition and −v(s) under a query.

    Args:
        kernel: κ, one from `tdformer.td` or any function with their signature.

    Attributes:
        step_sizes: α, (1 or L,).
        log_temperature: log τ, at first 0, for all layers.
        K, Q: (1 or L, 2, d, 2d + 1), and V: (1 or L, 2, 2d + 1, 2d + 1). If the model is masked
            they are buffers, and only α and τ are trained.
    """

    _kind = "kernel"
    K: Tensor
    Q: Tensor
    V: Tensor

    def __init__(
        self,
        state_dim: int,
        layers: int,
        *,
        kernel: Kernel,
        step_size: StepSize = 1.0,
        shared: bool = True,
        masked: bool = True,
        dtype: torch.dtype = torch.float64,
    ) -> None:
        super().__init__(state_dim, layers, shared=shared, masked=masked)
        self.kernel = kernel
        self.step_sizes = nn.Parameter(self._step_sizes(step_size, dtype))
        self.log_temperature = nn.Parameter(torch.zeros((), dtype=dtype))
        for name, pair in _constructed(self.state_dim, self.step_sizes).items():
            weight = pair.repeat(len(self.step_sizes), 1, 1, 1)
            if masked:
                self.register_buffer(name, weight, persistent=False)
            else:
                self.register_parameter(name, nn.Parameter(weight))

    def forward(
        self,
        context: Transitions,
        queries: Any,
        *,
        every_layer: bool = False,
        query_discount: float = 0.0,
    ) -> Tensor:
        """As for `TDTransformer`.

        Args:
            query_discount: the second head reads a query's empty next-state slot as the state
                0, so the output is v(s) − query_discount · v(0). The default removes that
                offset exactly; γ gives the raw read-out.
        """
        context = self._accept(context)
        points = as_queries(queries, context)
        transitions = [context.states, context.next_states, context.rewards[..., None]]
        prompt = torch.cat([torch.cat(transitions, -1), pad(points, (0, self.state_dim + 1))], -2)
        gate = pad(context.discounts, (0, points.shape[-2]), value=query_discount)[..., None]
        built = _constructed(self.state_dim, prompt).items()
        is_plain = self.masked and all((getattr(self, x) == pair).all() for x, pair in built)
        n, share = context.rewards.shape[-1], shares(context)[..., None]
        if is_plain:
            return self._as_constructed(prompt, gate, share, every_layer)
        rows = self._update_prompt(prompt, gate, share)
        return -collect((last_row[..., n:, 0] for last_row in rows), every_layer)

    def _update_prompt(self, prompt: Tensor, gate: Tensor, share: Tensor) -> Iterator[Tensor]:
        yield prompt[..., -1:]
        sizes, values = self._by_layer("step_sizes", dims=0), self._by_layer("V", dims=3)
        for layer, (size, value) in enumerate(zip(sizes, values, strict=True)):
            sources = share * prompt[..., : share.shape[-2], :]
            first, second = (
                scores @ apply(value[..., head, :, :], sources)
                for head, scores in enumerate(self._scores(prompt, share.shape[-2], layer))
            )
            prompt = prompt + scaled(size, first + gate * second)
            yield prompt[..., -1:]

    def _as_constructed(
        self, prompt: Tensor, gate: Tensor, share: Tensor, every_layer: bool
    ) -> Tensor:
        """This gives the same values faster, where K, Q and V are as constructed.

        The scores then never change, so the queries can read the sum of all layers' steps at once.
        """
        n = share.shape[-2]
        first, second = self._scores(prompt, n, layer=0)
        both = (gate * second - first).mT
        to_sources, to_queries = both[..., :n].contiguous(), both[..., n:]
        errors, share = prompt[..., :n, -1:].mT, share.mT
        totals = [torch.zeros_like(errors)]
        for size in self._by_layer("step_sizes", dims=0):
            step = scaled(size, share * errors)
            errors = errors + step @ to_sources
            totals.append(totals[-1] + step)
        if every_layer:
            return -(torch.cat(totals, dim=-2) @ to_queries).movedim(-2, 0)
        return -(totals[-1] @ to_queries)[..., 0, :]

    def _scores(self, prompt: Tensor, sources: int, layer: int) -> Iterator[Tensor]:
        """For each head, from every token to every source."""
        tokens = scaled((-self.log_temperature / 2).exp(), prompt)
        keys, queries = (self._by_layer(name, dims=3)[layer] for name in "KQ")
        for key, query in zip(keys.unbind(-3), queries.unbind(-3), strict=True):
            yield self.kernel(apply(key, tokens[..., :sources, :]), apply(query, tokens)).mT

    def _options(self) -> dict[str, Any]:
        return super()._options() | {"kernel": self.kernel}


def _constructed(d: int, like: Tensor) -> dict[str, Tensor]:
    """K, Q and V of both heads."""
    identity = torch.eye(2 * d + 1, dtype=like.dtype, device=like.device)
    state, next_state, error = identity.split([d, d, 1])
    copy = error.T @ error
    heads = {"K": [state, state], "Q": [state, next_state], "V": [-copy, copy]}
    return {name: torch.stack(pair) for name, pair in heads.items()}
