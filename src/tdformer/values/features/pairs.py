"""Nyström features of pairs (s, a), for other policies than the logging one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from tdformer.models.adaptive.heads import Heads, rows_in_cache, spread_out, with_bandwidth
from tdformer.policies.targets import Target
from tdformer.settings.arguments import Settings
from tdformer.settings.thresholds import BANDWIDTH
from tdformer.support.rows import distinct
from tdformer.td.context import Context, and_one_more, slices
from tdformer.transitions.actions import ActionSpace, Decisions
from tdformer.transitions.batch import Batch
from tdformer.transitions.log import Log
from tdformer.transitions.neighbours import nearest
from tdformer.values.features.nystrom import Nystrom
from tdformer.values.lstd import Chunk, product

_METRIC_FLOOR = 0.05  # what mattered little to the logging policy may matter to another
_SHARED_KERNEL = 0.9  # the part that ignores the action: states matter more than actions
_FEW_COLUMNS = 4  # of weights; to read more, it pays to form the features
_CENTRES_STREAM = 6


class Landmarks:
    """Landmarks are some `tokens` of a log's pool, as `keys` in the metric of a kernel."""

    def __init__(self, pool: Batch, tokens: Tensor, kernel: Nystrom) -> None:
        self.tokens = tokens
        self._place = kernel.place
        self.keys = kernel.place(pool.states[tokens])
        self._columns = {name: x[tokens.numpy()] for name, x in pool.columns.items()}

    def completed(self, batch: Batch) -> Batch:
        """Return the batch with columns for every token.

        A cut-off's final state is no row of the log, so it takes the nearest one's columns.
        """
        is_lacking = ~batch.has_columns
        places = self._place(batch.states[torch.from_numpy(is_lacking)])
        landmark = nearest(places, self.keys, 1)[:, 0].numpy()
        columns = {}
        for name, cells in batch.columns.items():
            columns[name] = cells.astype(np.result_type(cells, self._columns[name]))
            columns[name][is_lacking] = self._columns[name][landmark]
        return replace(batch, columns=columns)


@dataclass(frozen=True, eq=False, kw_only=True)
class PairKernel(Nystrom):
    """A pair kernel has features of states and actions.

    φ_j(s, a) = κ(s, c_j) (shared + (1 − shared) ⟨g(a), g(a_j)⟩) for logged pairs (c_j, a_j).

    It is linear in g, so a policy's mean g gives its expected features. Without one, they are κ.
    """

    actions: ActionSpace
    centre_actions: Tensor
    shared: float
    landmarks: Landmarks | None = None

    def of_states(self, states: Tensor, policy: Decisions | None = None) -> Tensor:
        scores = super().of_states(states)
        return self._modulated(scores, policy.mean.to(self.device)) if policy else scores

    def of_transitions(
        self, context: Context, rows: slice, policies: Sequence[Decisions]
    ) -> tuple[Tensor, Iterator[Tensor]]:
        scores = self.of_tokens(context, rows)
        taken = self._modulated(scores[:-1], self.actions.embed(context.actions[rows]))
        return taken, (self._modulated(scores, _means_at(policy, rows)) for policy in policies)

    def chunks(
        self, context: Context, rows: slice, policies: Sequence[Decisions]
    ) -> Iterator[Chunk]:
        scores = self.of_tokens(context, rows)
        factors = self.factors.to(scores)
        taken = _Pairs(scores[:-1], self.actions.embed(context.actions[rows]), factors)
        for policy in policies:
            yield _PairChunk(taken, expected=_Pairs(scores, _means_at(policy, rows), factors))

    def of_centres(self) -> Tensor:
        return self._modulated(super().of_centres(), self.centre_actions)

    def decisions(self, batch: Batch, target: Target) -> Decisions:
        if target.columns and self.landmarks:
            batch = batch.remembered(self.landmarks, partial(self.landmarks.completed, batch))
        return super().decisions(batch, target)

    def penalty(self) -> Tensor:
        return self._modulated(super().penalty(), pad(self.centre_actions, (0, 0, 0, 1)))

    @cached_property
    def factors(self) -> Tensor:
        """Return what multiplies a score, and that per unit of each entry of g(a), (1 + p, m)."""
        slopes = pad((1 - self.shared) * self.centre_actions.T, (0, 0, 1, 0), value=self.shared)
        factors = pad(slopes, (0, 1))
        factors[0, -1] = 1  # the last feature is the constant
        return factors

    def _modulated(self, scores: Tensor, embedded: Tensor) -> Tensor:
        return _Pairs(scores, embedded, self.factors.to(scores)).features


def _means_at(policy: Decisions, rows: slice) -> Tensor:
    """Return the policy's mean g(a) at those tokens and one more."""
    return policy.means[and_one_more(policy.index, rows)]


@dataclass(frozen=True)
class _Pairs:
    """Pairs have the `scores` of their states, (n, m), and their actions `embedded`, (n, p)."""

    scores: Tensor
    embedded: Tensor
    factors: Tensor

    @cached_property
    def loadings(self) -> Tensor:
        """Return 1 and then g(a), (n, 1 + p)."""
        return pad(self.embedded, (1, 0), value=1)

    @cached_property
    def features(self) -> Tensor:
        """Return φ(s, a), (n, m)."""
        features = self.scores.new_empty(self.scores.shape)
        loadings = self.loadings.to(features)
        for rows in slices(0, len(features), rows_in_cache(features)):
            torch.mm(loadings[rows], self.factors, out=features[rows]).mul_(self.scores[rows])
        return features


@dataclass(frozen=True)
class _PairChunk:
    """A few columns of weights are read from the scores, without forming any features."""

    taken: _Pairs
    expected: _Pairs

    def read(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        if weights.shape[1] > _FEW_COLUMNS:
            return product(self.taken.features, weights), product(self.expected.features, weights)
        by_factor = weights[:, :, None] * self.expected.factors.T[:, None]  # (m, c, 1 + p)
        slopes = product(self.expected.scores, by_factor.flatten(1))
        slopes = slopes.unflatten(1, by_factor.shape[1:])
        q = (slopes[:-1] * self.taken.loadings[:, None]).sum(dim=2)
        v = (slopes * self.expected.loadings[:, None]).sum(dim=2)
        return q, v

    def summed(self, at_pairs: Tensor, at_states: Tensor) -> Tensor:
        of_pairs = product(self.taken.features.T, at_pairs)
        return of_pairs + product(self.expected.features.T, at_states)


def pair_kernel(log: Log, guides: Sequence[Nystrom], settings: Settings) -> PairKernel:
    """Return a kernel whose centres are spread over the log's pairs, in the `guides`' metric."""
    assert log.actions
    pool = log.pool
    scaler = guides[0].scaler
    rng = settings.rng(_CENTRES_STREAM)
    tokens = pool.sources[rng.permutation(len(pool.sources))[: settings.tuning.pool_rows]]
    states = scaler(pool.states[tokens])
    embedded = log.actions.embed(pool.actions[tokens])

    metric = with_bandwidth(_agreed_metric(guides), states, BANDWIDTH)
    places = torch.cat([states @ metric, (1 - _SHARED_KERNEL) * embedded], dim=1)
    candidates, _ = distinct(places)
    centres = candidates[
        spread_out(places[candidates], settings.tuning.pair_centres(log.totals.rows), rng)
    ]
    kernel = PairKernel(
        scaler,
        Heads.single(metric, states[centres]),
        actions=log.actions,
        centre_actions=embedded[centres],
        shared=_SHARED_KERNEL,
    )
    return replace(kernel, landmarks=Landmarks(pool, tokens, kernel))


def _agreed_metric(guides: Sequence[Nystrom]) -> Tensor:
    """Return the harmonic mean of the guides' metrics, each with a floor, (d, d).

    They were set on separate episodes, so a direction counts only if all of them found it, and not
    if it merely fits the noise in some rewards.
    """
    inverses = []
    for guide in guides:
        square = guide.heads.metric @ guide.heads.metric.T
        floor = _METRIC_FLOOR * torch.eye(len(square), dtype=torch.float64)
        inverses.append((square / square.diagonal().mean() + floor).inverse())
    lengths, directions = torch.linalg.eigh(torch.stack(inverses).mean(dim=0))
    metric: Tensor = directions * lengths.rsqrt()
    return metric
