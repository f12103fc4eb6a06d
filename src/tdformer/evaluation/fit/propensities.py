"""The logging policy, as far as the log shows it, and the test of logged propensities against it.

Each row is judged without its own fold.
"""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from tdformer.evaluation.scores import events_unseen, t_half_width
from tdformer.logs.streaming.piece import LOG_PROPENSITIES
from tdformer.networks.ensemble import Ensemble
from tdformer.networks.losses import CrossEntropy, LogSquaredError, Loss
from tdformer.networks.training import WIDTH, Problem, Trainer
from tdformer.policies.targets import Target
from tdformer.settings.thresholds import (
    ENOUGH,
    FOLDS,
    LEAST_GAP,
    NEGLIGIBLE,
    NOTABLE,
    REJECT,
    ROUNDING,
)
from tdformer.support.devices import CPU, moved
from tdformer.transitions import weighted
from tdformer.transitions.actions import ActionSpace, ContinuousActions, Decisions
from tdformer.transitions.batch import Batch
from tdformer.transitions.log import spaced
from tdformer.transitions.scaling import Scaler
from tdformer.transitions.table import StateTable

_MATCHING_EPISODES = 0.1  # the share of a log that is enough to stand for a policy
_UNLIKE_LOGGER = 1.0  # nats or deviations beyond the log's rarest actions: uncovered

_LARGEST_INPUT = 100.0
_LARGEST_RATIO = 10.0  # of a fitted chance to a logged one; a few larger ones would drown the rest
_PRIOR_COUNTS = torch.logspace(-2, 6, 17, dtype=torch.float64)


@dataclass(frozen=True, eq=False)
class CountedLogger:
    """A counted logger estimates the logging policy in a table.

    In a table, the chances are the counts in one cell after another, each with those before as its
    prior. Cells are the state, the last action, and that with the step and with the state.

    Attributes:
        usual: the frequency of each action.
        keys, counts: for each kind of cell, its sorted pairs with an action, and how often each
            occurs outside each fold. The action one past the last stands for any.
        priors: for each kind, the prior count that predicts held-out actions best.
    """

    table: StateTable
    usual: Tensor
    keys: list[Tensor]
    counts: list[Tensor]
    priors: list[float]

    @classmethod
    def fit(cls, batch: Batch, width: int) -> "CountedLogger":
        tokens = batch.sources
        folds = FOLDS
        taken = batch.actions[tokens]
        fold = batch.fold_of(tokens)
        weights = batch.sample_weights[tokens]
        found = cls(StateTable.of(batch.states), _frequencies(taken, weights, width), [], [], [])
        chances = found.usual[taken, None]
        for kind, cell in enumerate(found._cells(batch, tokens)):
            keys, key = torch.cat([cell + taken, cell + width]).unique(return_inverse=True)
            inside = torch.bincount(
                key * folds + fold.repeat(2), weights.repeat(2), minlength=len(keys) * folds
            )
            found.keys.append(keys)
            found.counts.append(inside.view(-1, folds).sum(1, True) - inside.view(-1, folds))
            own, total = (
                found._counted(kind, cell[:, None] + x, fold) for x in (taken[:, None], width)
            )
            tried = (own + _PRIOR_COUNTS * chances) / (total + _PRIOR_COUNTS)
            best = int((weights @ tried.log()).argmax())
            found.priors.append(float(_PRIOR_COUNTS[best]))
            chances = tried[:, best, None]
        return found

    def log_chances(self, batch: Batch, tokens: Tensor) -> Tensor:
        """Return the logarithm of the chance of each token's action."""
        taken = batch.actions[tokens, None]
        fold = batch.fold_of(tokens)
        width = len(self.usual)
        chances = self.usual[taken]
        for kind, cell in enumerate(self._cells(batch, tokens)):
            own, total = (self._counted(kind, cell[:, None] + x, fold) for x in (taken, width))
            chances = (own + self.priors[kind] * chances) / (total + self.priors[kind])
        return chances[:, 0].log()

    log_likelihoods = log_chances  # these chances add up to 1 as they are

    def _cells(self, batch: Batch, tokens: Tensor) -> list[Tensor]:
        size = len(self.usual) + 1
        step = batch.step[tokens]
        state = self.table.locate(batch.states[tokens])
        last = (batch.actions[tokens - 1] + 1) * (batch.discounts[tokens - 1] > 0)
        return [size * x for x in (state, last, step * size + last, state * size + last)]

    def _counted(self, kind: int, keys: Tensor, fold: Tensor) -> Tensor:
        place = torch.searchsorted(self.keys[kind], keys).clamp(max=len(self.keys[kind]) - 1)
        return self.counts[kind][place, fold[:, None]] * (self.keys[kind][place] == keys)


@dataclass(frozen=True, eq=False)
class FittedLogger:
    """A fitted logger's networks add to the `usual` chances.

    They read the state, the step and the last action.

    They also learn to do with the state alone, which is what support depends on. For continuous
    actions they read only that, and give the mean, standardised. `whitening` then makes the
    held-out departures from that mean independent, with a variance of 1.
    """

    scaler: Scaler
    actions: ActionSpace
    network: Ensemble
    usual: Tensor
    whitening: Tensor
    rows: int

    @classmethod
    def fit(
        cls, batch: Batch, scaler: Scaler, actions: ActionSpace, trainer: Trainer, steps: int
    ) -> "FittedLogger":
        tokens = batch.sources
        taken = batch.actions[tokens]
        weights = batch.sample_weights[tokens]
        inputs = _inputs(batch, tokens, scaler, actions, recalls=tokens % 3 > 0)
        usual = torch.zeros(0)
        loss: Loss
        if actions.labels:
            usual = _frequencies(taken, weights, actions.width)
            loss = CrossEntropy(taken.to(trainer.device), usual.log().float().to(trainer.device))
        else:
            taken = actions.standardised(taken)
            loss = LogSquaredError(taken.float().to(trainer.device), scale=actions.width**-0.5)
        problem = Problem(
            name="logging policy",
            inputs=inputs.to(trainer.device),
            fold=batch.fold_of(tokens),
            weights=None if batch.weighting is None else weights,
            sizes=[WIDTH, WIDTH, actions.width],
            loss=loss,
            members=FOLDS,
            steps=steps,
        )
        network = moved(trainer.train(problem), CPU)
        logger = cls(scaler, actions, network, usual, whitening=torch.zeros(0), rows=len(tokens))
        if actions.labels:
            return logger
        shares = (weights / weights.sum()).nan_to_num(1 / len(tokens))
        departures = (taken - logger._outputs(batch, tokens)) * shares.sqrt()[:, None]
        variances, directions = torch.linalg.eigh(departures.T @ departures)
        return replace(logger, whitening=directions / variances.clamp(min=LEAST_GAP**2).sqrt())

    def log_chances(self, batch: Batch, tokens: Tensor) -> Tensor:
        """Return the log chance of each token's action, or its log density plus a constant."""
        outputs = self._outputs(batch, tokens, recalls=True)
        taken = batch.actions[tokens]
        if not self.actions.labels:
            departures = (self.actions.standardised(taken) - outputs) @ self.whitening
            return -departures.square().sum(dim=1) / 2
        chances = (self.usual.log() + outputs).softmax(dim=1)
        # A network can be surer than its rows allow, and one such row would have all the weight.
        return chances.maximum(self.usual / self.rows**0.5).gather(1, taken[:, None])[:, 0].log()

    def log_likelihoods(self, batch: Batch, tokens: Tensor) -> Tensor:
        """Return the log of each token's chance or density, under a law whose total is 1."""
        if isinstance(self.actions, ContinuousActions):
            width = len(self.whitening)
            # The columns are scaled by the spread over √width, and then whitened.
            scales = self.actions.spread / width**0.5
            stretch = float(self.whitening.slogdet()[1] - scales.log().sum())
            return self.log_chances(batch, tokens) + stretch - width / 2 * math.log(2 * math.pi)
        logits = self.usual.log() + self._outputs(batch, tokens, recalls=True)
        return logits.log_softmax(dim=1).gather(1, batch.actions[tokens, None])[:, 0]

    def support(
        self, batch: Batch, policy: Decisions, target: Target, visits: Tensor
    ) -> tuple[float, float]:
        """Return the share of `visits` with hardly logged actions, and the policy's distance.

        Such an action would surprise the logger more than all but a few of its own do. The distance
        is that of a continuous mean from the actions of the likest episodes, in their deviations.
        """
        tokens = batch.sources
        actions = self.actions
        outputs = batch.remembered(self, partial(self._outputs, batch, tokens))
        wanted = policy[tokens].mean
        level = max(1 - ENOUGH / len(tokens), 0.5)
        if not isinstance(actions, ContinuousActions):
            surprises = -(self.usual.log() + outputs).log_softmax(dim=1)
            usual = surprises.gather(1, batch.actions[tokens, None])
            distance = 0.0
        else:
            taken = (actions.standardised(batch.actions[tokens]) - outputs) @ self.whitening
            usual = taken.norm(dim=1)
            probes = spaced(len(tokens))
            # A row has few draws of a random policy, whose noise would pass for a shift.
            rough = policy[tokens := tokens[probes]]
            exact = rough if target.needs_rows else target.closely(batch, tokens)
            shift, other = (
                (actions.standardised_mean(x) - outputs[probes]) @ self.whitening
                for x in (exact, rough)
            )
            gains = (shift * (taken[probes] - other / 2)).sum(dim=1)  # in log-likelihood
            distance = max(-2 * _likest(gains, batch.episode[tokens]), 0) ** 0.5
            wanted = torch.ones_like(surprises := shift.norm(dim=1, keepdim=True))
        is_beyond = surprises > usual.quantile(level) + _UNLIKE_LOGGER
        beyond = visits[tokens] @ (wanted * is_beyond).sum(dim=1) / visits[tokens].sum()
        return float(beyond.nan_to_num(0)), distance

    def _outputs(self, batch: Batch, tokens: Tensor, recalls: bool = False) -> Tensor:
        """Return each token's outputs, from the member that was not trained on its fold."""
        inputs = _inputs(batch, tokens, self.scaler, self.actions, torch.tensor([recalls]))
        found = inputs.new_empty(len(tokens), self.network.outputs)
        for k in (fold := batch.fold_of(tokens)).unique().tolist():
            found[fold == k] = self.network[k : k + 1](inputs[fold == k])[0]
        return found.double()


Logger = CountedLogger | FittedLogger


def refutes_propensities(logger: Logger, batch: Batch) -> bool:
    """Tell whether the actions in the batch are too unlike what their logged propensities say.

    Let p be a row's logged propensity, and q the chance that the `logger` gives its action. If p is
    true, q / p averages at most 1, whatever q is and whatever else p depends on. If p is not, and q
    is near the truth, the mean exceeds 1 by their χ² divergence. A mean below 1 refutes nothing,
    since some actions may have been ruled out by something that the state lacks.
    """
    if has_outcome_in_state(batch):
        return False
    logged = torch.from_numpy(batch.columns[LOG_PROPENSITIES])
    # Censored rows count too, or an action whose outcomes go missing would seem too rare.
    tokens = (torch.from_numpy(batch.has_columns) & logged.isfinite()).nonzero()[:, 0]
    logged = logged[tokens]
    weights = batch.sample_weights[tokens]
    if not (weights.any() and _has_likelihoods(logger, batch.actions[tokens])):
        return False
    ratios = (logger.log_likelihoods(batch, tokens) - logged).exp().clamp(max=_LARGEST_RATIO)
    excess = float(weighted.mean(ratios, weights)) - 1
    shares = weights / weights.sum()

    unit = batch.unit[tokens].unique(return_inverse=True)[1]
    errors = torch.bincount(unit, shares * (ratios - 1 - excess))
    # Each fold's q has seen the other folds' actions, which can double the variance.
    sampled = math.sqrt(2) * t_half_width(errors.numpy(), REJECT)
    unseen = events_unseen(REJECT) * float(shares @ shares)  # rows with a ratio near 0
    return excess > sampled + unseen + _rounding(logged, weights, len(logger.usual))


def has_outcome_in_state(batch: Batch) -> bool:
    """Tell whether episodes are of one step, and a column of the state repeats the reward.

    That column followed the action, so it goes with the action under true propensities too.
    """
    if batch.discounts.any() or (batch.step[batch.sources] > 0).any():
        return False
    columns = torch.column_stack([batch.rewards, batch.states])[batch.sources]
    scaled = (columns - columns.mean(dim=0)) / columns.std(dim=0, correction=0)
    correlations = scaled[:, 0] @ scaled[:, 1:] / len(scaled)
    return bool((correlations.abs() > 1 - ROUNDING**0.5).any())


def _has_likelihoods(logger: Logger, taken: Tensor) -> bool:
    """Tell whether the logger's likelihoods are on the scale of any true propensities.

    Continuous actions have no density if a column is constant or follows from the others, as where
    shares add up to 1.
    """
    if not (isinstance(logger, FittedLogger) and isinstance(logger.actions, ContinuousActions)):
        return True
    scaled = logger.actions.standardised(taken)
    variances = torch.linalg.eigvalsh(scaled.T.cov(correction=0).reshape(scaled.shape[1], -1))
    return bool(variances.min() > NEGLIGIBLE)


def _rounding(logged: Tensor, weights: Tensor, actions: int) -> float:
    """Return the excess that rounded propensities may cause, as 0.33 for a third does.

    That shows in the mean ratio of equal chances for all of the `actions`, and is at most what the
    last decimal allows. Densities are many different numbers, whose roundings cancel.
    """
    chances = logged.exp()
    decimals = next((k for k in (1, 2, 3) if chances.allclose(chances.round(decimals=k))), None)
    if not (actions and decimals):
        return NEGLIGIBLE
    inverse = float(weighted.mean(1 / chances, weights))
    most = min(inverse * 10**-decimals / 2, NOTABLE)
    return min(max(inverse / actions - 1, 0), most) + NEGLIGIBLE


def _likest(gains: Tensor, episodes: Tensor) -> float:
    """Return the mean gain in the best episodes, which other steps of theirs picked."""
    episode = episodes.unique(return_inverse=True)[1]
    cell = 2 * episode + torch.arange(len(gains)) % 2
    size = 2 * int(episode.max()) + 2
    means = (torch.bincount(cell, gains, size) / torch.bincount(cell, minlength=size)).view(-1, 2)
    if not len(means := means[means.isfinite().all(dim=1)]):
        return float(gains.mean())
    best = means.topk(math.ceil(_MATCHING_EPISODES * len(means)), dim=0).indices
    return float(means.flip(1).gather(0, best).mean())


def _frequencies(taken: Tensor, weights: Tensor, width: int) -> Tensor:
    """Return each action's frequency. One that a sample lacks has half a count."""
    counts = torch.bincount(taken, weights, minlength=width).double().clamp(min=0.5)
    return counts / counts.sum()


def _inputs(
    batch: Batch, tokens: Tensor, scaler: Scaler, actions: ActionSpace, recalls: Tensor
) -> Tensor:
    inputs = scaler(batch.states[tokens]).clamp(-_LARGEST_INPUT, _LARGEST_INPUT)
    if actions.labels:
        last = actions.embed(batch.actions[tokens - 1]) * (batch.discounts[tokens - 1, None] > 0)
        past = torch.column_stack([last, 1 + batch.step[tokens].double().log1p() / 2])
        inputs = torch.column_stack([inputs, past * recalls[:, None]])
    return inputs.float()
