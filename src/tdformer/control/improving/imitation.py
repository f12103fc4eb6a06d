"""Train an actor to take given actions in the states of a log."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tdformer.control.improving.actor import Actor
from tdformer.evaluation.fit.fit import Fit
from tdformer.networks.losses import CrossEntropy, LogSquaredError, Loss
from tdformer.networks.training import WIDTH, Problem, Trainer
from tdformer.transitions.batch import Batch

_WIDE_FROM = 300_000  # cells of the inputs, which pay for layers of twice the width
_FOLDS = 10  # of which one decides when training stops
_FOLD_STREAM = 16


@dataclass(frozen=True, eq=False, kw_only=True)
class _Outputs:
    """The network is trained on standardised outputs, which `mean` and `spread` then undo.

    The actor's outputs stay between `low` and `high`.
    """

    width: int
    loss: Loss
    mean: Tensor
    spread: Tensor
    low: Tensor
    high: Tensor


def imitate(fit: Fit, batch: Batch, actions: Tensor, weights: Tensor) -> Actor:
    """Return an actor that was trained on the batch's sources, in proportion to their weights.

    Args:
        actions: the one to take in each row of the batch.
        weights: one for each of its sources.
    """
    settings = fit.settings
    space = fit.log.actions
    assert space
    rows = batch.sources[weights > 0]
    actor = Actor.blank(batch.states[batch.sources], _label_counts(fit), space)
    inputs = actor.network.inputs(batch.states[rows].float()).to(settings.device)
    if space.labels:
        outputs = _scores(actions[rows], len(space.labels), settings.device)
    else:
        outputs = _numbers(actions[rows], batch.actions[batch.sources], settings.device)

    is_wide = len(batch.sources) * inputs.shape[1] >= _WIDE_FROM
    hidden_width = 2 * WIDTH if is_wide else WIDTH
    problem = Problem(
        name="policy",
        inputs=inputs,
        fold=torch.from_numpy(settings.rng(_FOLD_STREAM).permutation(len(rows)) % _FOLDS),
        weights=weights[weights > 0].float().double(),
        sizes=[hidden_width, hidden_width, outputs.width],
        loss=outputs.loss,
        members=1,
        steps=settings.tuning.short_training,
    )
    trainer = Trainer(seed=settings.seed, device=settings.device, progress=settings.progress)
    *hidden, last = (layer[0].cpu() for layer in trainer.train(problem).layers)
    last = torch.cat([last[:-1] * outputs.spread, last[-1:] * outputs.spread + outputs.mean])
    return actor.with_layers([*hidden, last], low=outputs.low, high=outputs.high)


def _label_counts(fit: Fit) -> list[int]:
    """Return how many labels each column of a state has, or 0. A state's id counts as a label."""
    log = fit.log
    counts = log.schema.category_counts
    if log.has_ids and log.totals.states.low[0] >= 0:
        counts[0] = counts[0] or int(log.totals.states.high[0]) + 1
    return counts


def _scores(places: Tensor, labels: int, device: torch.device) -> _Outputs:
    """Return the outputs for discrete actions, given as `places` (N,) among the labels."""
    return _Outputs(
        width=labels,
        loss=CrossEntropy(places.to(device), torch.zeros(labels, device=device), floor=1e-3),
        mean=torch.zeros(1),
        spread=torch.ones(1),
        low=torch.tensor([-torch.inf]),
        high=torch.tensor([torch.inf]),
    )


def _numbers(actions: Tensor, logged: Tensor, device: torch.device) -> _Outputs:
    """Return the outputs for continuous actions (N, k), in the range of the `logged` ones."""
    width = logged.shape[1]
    spread, mean = torch.std_mean(logged, dim=0, correction=0)
    low, high = logged.aminmax(dim=0)
    targets = ((actions - mean) / spread).nan_to_num(nan=0, posinf=0, neginf=0).float()
    loss = LogSquaredError(targets.to(device), scale=2 / width, pools_outputs=True)
    return _Outputs(width=width, loss=loss, mean=mean, spread=spread, low=low, high=high)
