"""Nyström features of pairs (s, a), for other policies than the logging one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from tdformer.models.adaptive.heads import Heads, spread_out, with_bandwidth
from tdformer.policies.targets import Target
from tdformer.settings.arguments import Settings
from tdformer.settings.thresholds import BANDWIDTH
from tdformer.support.rows import distinct
from tdformer.td.context import Context, and_one_more
from tdformer.transitions.actions import ActionSpace, Decisions
from tdformer.transitions.batch import Batch
from tdformer.transitions.log import Log
from tdformer.transitions.neighbours import nearest
from tdformer.values.features.nystrom import Nystrom
from tdformer.values.lstd import Design

_METRIC_FLOOR = 0.05  # what mattered little to the logging policy may matter to another
_SHARED_KERNEL = 0.9  # the part that ignores the action: states matter more than actions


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
        lacking = ~batch.has_columns
        columns = {}
        states = self._place(batch.states[torch.from_numpy(lacking)])
        near = nearest(states, self.keys, 1)[:, 0].numpy()
        for name, own in batch.columns.items():
            columns[name] = own.astype(np.result_type(own, self._columns[name]))
            columns[name][lacking] = self._columns[name][near]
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
        means = (policy.means[and_one_more(policy.index, rows)] for policy in policies)
        taken = self._modulated(scores[:-1], self.actions.embed(context.actions[rows]))
        return taken, (self._modulated(scores, mean) for mean in means)

    chunks = Design.chunks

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
        return (pad(embedded, (1, 0), value=1).to(scores) @ self.factors.to(scores)).mul_(scores)


def pair_kernel(log: Log, guides: Sequence[Nystrom], settings: Settings) -> PairKernel:
    """The metric is the harmonic mean of those of the `guides`, each with a floor.

    They were set on separate episodes, so a direction counts only if all of them found it, and not
    if it merely fits the noise in some rewards.
    """
    tuning = settings.tuning
    pool = log.pool
    actions = log.actions
    rng = settings.rng(6)
    assert actions
    scaler = guides[0].scaler
    squares = [x.heads.metric @ x.heads.metric.T for x in guides]
    floor = _METRIC_FLOOR * torch.eye(len(squares[0]), dtype=torch.float64)
    inverses = [(x / x.diagonal().mean() + floor).inverse() for x in squares]
    lengths, directions = torch.linalg.eigh(torch.stack(inverses).mean(dim=0))

    tokens = pool.sources[rng.permutation(len(pool.sources))[: tuning.pool_rows]]
    states = scaler(pool.states[tokens])
    taken = actions.embed(pool.actions[tokens])
    metric = with_bandwidth(directions * lengths.rsqrt(), states, BANDWIDTH)
    places = torch.cat([states @ metric, (1 - _SHARED_KERNEL) * taken], dim=1)
    kinds = distinct(places)[0]
    centres = kinds[spread_out(places[kinds], tuning.action_centres, rng)]
    heads = Heads.single(metric, states[centres])
    kernel = PairKernel(
        scaler, heads, actions=actions, centre_actions=taken[centres], shared=_SHARED_KERNEL
    )
    return replace(kernel, landmarks=Landmarks(pool, tokens, kernel))
