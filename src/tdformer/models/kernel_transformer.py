"""The two-head kernel-attention transformer whose every layer is one step of kernel TD."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tdformer._messages import InputError
from tdformer.td.kernels import Kernel


class KernelTDTransformer(nn.Module):
    """Kernel TD by attention, for any context length and any number of queries.

    The prompt Z has one token per column: [s_i; s'_i; r_i] for a transition and [s; 0; 0] for a
    query. Only the transitions, C, are sources. Layer k computes

        Z ← Z + α_k Σ_h V_h C κ(K_h C, Q_h Z) diag(g_h),    g_1 = 1,  g_2 = γ_i.

    As constructed, both heads have keys s_j and values ∓δ_j; the first queries with s_i and the
    second with s'_i. The last row then holds δ_i under a transition and −v(s) under a query.

    Args:
        state_dim: d.
        kernel: κ, one from `tdformer.td` or any function with their signature.
        step_sizes: α_k, one per layer. Attention is a sum, so these should shrink as 1/n.
        dtype: of the weights. Inputs are converted to it.

    Attributes:
        key, query: K and Q, (2, d, 2d + 1), shared by all layers.
        value: V, (2, 2d + 1, 2d + 1), shared by all layers.
        step_sizes: α, (L,).
    """

    def __init__(
        self,
        state_dim: int,
        *,
        kernel: Kernel,
        step_sizes: Sequence[float],
        dtype: torch.dtype = torch.float64,
    ) -> None:
        super().__init__()
        if state_dim < 1:
            raise InputError(f"state_dim is {state_dim}. Give the number of state columns.")
        rows = torch.eye(2 * state_dim + 1, dtype=dtype)
        read_state, read_next_state, read_error = rows.split([state_dim, state_dim, 1])
        copy_error = read_error.T @ read_error
        self.kernel = kernel
        self.key = nn.Parameter(torch.stack([read_state, read_state]))
        self.query = nn.Parameter(torch.stack([read_state, read_next_state]))
        self.value = nn.Parameter(torch.stack([-copy_error, copy_error]))
        self.step_sizes = nn.Parameter(torch.tensor(list(step_sizes), dtype=dtype))

    def forward(
        self,
        states: Tensor,
        rewards: Tensor,
        next_states: Tensor,
        discounts: Tensor | float,
        queries: Tensor,
        *,
        query_discount: float = 0.0,
        every_layer: bool = False,
    ) -> Tensor:
        """Values at the queries, (..., q). Leading dimensions are a batch of tasks.

        Args:
            states: (..., n, d).
            rewards: (..., n).
            next_states: (..., n, d).
            discounts: γ, or (..., n) with 0 after a termination.
            queries: (..., q, d), or (q, d) for all tasks alike.
            query_discount: the second head reads a query's empty next-state slot as the state
                0, so the output is v(s) − query_discount · v(0). The default removes that
                offset exactly; γ gives the raw read-out.
            every_layer: return (L + 1, ..., q): the values after 0, 1, …, L layers.
        """
        states, rewards, next_states, discounts, queries = (
            torch.as_tensor(part, dtype=self.key.dtype, device=self.key.device)
            for part in (states, rewards, next_states, discounts, queries)
        )
        self._check_shapes(states, rewards, next_states, discounts, queries)
        *batch, n, d = states.shape
        queries = queries.expand(*batch, -1, -1)
        transitions = torch.cat([states, next_states, rewards[..., None]], dim=-1)
        prompt = torch.cat([transitions, nn.functional.pad(queries, (0, d + 1))], dim=-2).mT
        second_gate = nn.functional.pad(
            discounts.expand_as(rewards), (0, queries.shape[-2]), value=query_discount
        )
        gates = torch.stack([torch.ones_like(second_gate), second_gate], dim=-2)

        read_outs = [-prompt[..., -1, n:]]
        for step_size in self.step_sizes:
            prompt = prompt + step_size * self._attend(prompt, gates, n)
            read_outs.append(-prompt[..., -1, n:])
        return torch.stack(read_outs) if every_layer else read_outs[-1]

    def _attend(self, prompt: Tensor, gates: Tensor, sources: int) -> Tensor:
        tokens = prompt.unsqueeze(-3)  # one copy per head
        context = tokens[..., :sources]
        scores = self.kernel((self.key @ context).mT, (self.query @ tokens).mT)
        return (self.value @ context @ scores * gates.unsqueeze(-2)).sum(dim=-3)

    def _check_shapes(
        self,
        states: Tensor,
        rewards: Tensor,
        next_states: Tensor,
        discounts: Tensor,
        queries: Tensor,
    ) -> None:
        d = self.key.shape[1]
        if (
            min(states.ndim, queries.ndim) < 2
            or (states.shape[-1], queries.shape[-1]) != (d, d)
            or next_states.shape != states.shape
            or rewards.shape != states.shape[:-1]
            or discounts.shape not in ((), rewards.shape[-1:], rewards.shape)
            or queries.shape[:-2] not in ((), states.shape[:-2])
        ):
            given = (tuple(x.shape) for x in (states, rewards, next_states, discounts, queries))
            raise InputError(
                f"The shapes {', '.join(map(str, given))} do not fit. Give states (..., n, {d}), "
                f"rewards (..., n), next_states (..., n, {d}), discounts as a number or "
                f"(..., n), and queries (..., q, {d})."
            )
