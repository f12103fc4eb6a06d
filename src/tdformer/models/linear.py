"""The linear-attention transformer whose every layer is one step of batch TD."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from tdformer.models.base import PullBack, Slider, TDTransformer, apply, linear_tokens
from tdformer.models.gram_recursion import DEEPEST, GramRecursion
from tdformer.support.arrays import Array, as_array
from tdformer.td.algorithms import StepSize
from tdformer.td.transitions import Transitions, shares


class LinearTDTransformer(TDTransformer):
    """Batch TD, one step a layer. `TDTransformer` has the common arguments.

    The prompt Z has columns [s_i; γ_i s'_i; r_i] for the transitions, C, and [s; 0; 0] for the
    queries. A layer is Z ← Z + (1/n) P C Cᵀ Q Z, and the answer is minus the last row.

    As constructed it equals `KernelTDTransformer` with `LinearKernel`. It is a class of its own
    for its single head with dense P and Q, and because it needs no n × n matrix.

    Attributes:
        P, Q: (1 or L, 2d + 1, 2d + 1). The masks are P's last entry and Q's top d × 2d block.
    """

    _kind = "linear"
    P: Tensor
    Q: Tensor

    def __init__(
        self,
        state_dim: int,
        layers: int,
        *,
        step_size: StepSize = 1.0,
        shared: bool = True,
        masked: bool = True,
        dtype: torch.dtype = torch.float64,
    ) -> None:
        super().__init__(state_dim, layers, shared=shared, masked=masked)
        d, sizes = self.state_dim, self._step_sizes(step_size, dtype)
        state, ahead, error = torch.eye(2 * d + 1, dtype=dtype).split([d, d, 1])
        self._add_weight("P", sizes[:, None, None] * (error.T @ error), error.T @ error)
        score = (state.T @ (ahead - state)).expand(len(sizes), -1, -1)
        self._add_weight("Q", score, state.sum(0).outer(1 - error[0]))

    def _read_outs(self, context: Transitions, queries: Tensor) -> Iterator[Tensor]:
        """A layer multiplies every column by T = I + P G Q, so G = CCᵀ/n becomes T G Tᵀ."""
        sources, tokens = linear_tokens(context), pad(queries, (0, self.state_dim + 1))
        gram = sources.mT @ (shares(context)[..., None] * sources)
        identity = torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
        yield -tokens[..., -1]
        for value, query in zip(self._by_layer("P"), self._by_layer("Q"), strict=True):
            transform = identity + apply(query.mT, apply(value, gram).mT)
            tokens, gram = tokens @ transform.mT, transform @ gram @ transform.mT
            yield -tokens[..., -1]

    def _slide(self, stream: Transitions, queries: Tensor) -> Slider:
        """A window's Gram matrix is the difference of two running sums."""
        seeds, tasks, count, asked, d = queries.shape
        if self.layers > DEEPEST or asked > 1:
            return super()._slide(stream, queries)
        length, height = stream.rewards.shape[-1] - count + 1, 2 * d + 1
        columns = pad(linear_tokens(stream), (0, 0, 1, 0)).permute(0, 3, 1, 2).contiguous()
        sums = as_array((columns[:, None] * (columns[:, :, None] / length)).cumsum_(dim=-1))
        tokens = as_array(pad(-queries[..., 0, :].permute(0, 3, 1, 2), (0, 0, 0, 0, 0, d + 1)))
        weights = [as_array(self.P), as_array(self.Q)]
        masks = [as_array(mask) for mask in self.buffers()]

        def under_masks(pair: list[Array]) -> list[Array]:
            return [x * mask for x, mask in zip(pair, masks, strict=True)] if masks else pair

        def predict(some: slice) -> tuple[Array, PullBack]:
            grams = sums[..., length:][..., some] - sums[..., some]
            p, q = under_masks(weights)
            recursion = GramRecursion(grams.reshape(seeds, height, height, -1), p, q, self.layers)
            values = recursion.forward(tokens[..., some].reshape(seeds, height, -1))
            return values.reshape(seeds, tasks, -1, 1), lambda slope: under_masks(
                recursion.backward(slope.reshape(seeds, -1))
            )

        return predict
