"""The logging policy, as far as the log shows it.

Each row is judged without its own fold.
"""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from tdformer.networks.ensemble import Ensemble
from tdformer.networks.losses import CrossEntropy, LogSquaredError, Loss
from tdformer.networks.training import WIDTH, Problem, Trainer
from tdformer.policies.targets import Target
from tdformer.settings.thresholds import FOLDS, LEAST_GAP
from tdformer.support.devices import CPU, moved
from tdformer.transitions.actions import ActionSpace, ContinuousActions, Decisions
from tdformer.transitions.batch import Batch
from tdformer.transitions.log import spaced
from tdformer.transitions.scaling import Scaler
from tdformer.transitions.table import StateTable

_MATCHING_EPISODES = 0.1  # the share of a log that is enough to stand for a policy
_UNLIKE_LOGGER = 1.0  # nats or deviations beyond the log's rarest actions: uncovered
_RARE_ROWS = 20  # this many logged actions may be more surprising than a covered one

_LARGEST_INPUT = 100.0
_PRIOR_COUNTS = torch.logspace(-2, 6, 17, dtype=torch.float64)


@dataclass(frozen=True, eq=False)
class CountedLogger:
    """A counted logger estimates the logging policy in a table.

    It starts from each action's frequency, and refines that by the counts in four kinds of cell in
    turn: the state, the last action, that with the step, and that with the state. At each turn,

        chance = (the action's count + prior · the chance so far) / (the cell's count + prior).

    Attributes:
        usual: the frequency of each action.
        keys: for each kind of cell, its sorted pairs with an action. The action one past the last
            stands for any, and so has the cell's own count.
        counts: for each kind, how often each key occurs outside each fold, (keys, folds).
        priors: for each kind, the prior count that predicts held-out actions best.
    """

    table: StateTable
    usual: Tensor
    keys: list[Tensor]
    counts: list[Tensor]
    priors: list[float]

    @classmethod
    def fit(cls, batch: Batch, width: int) -> "CountedLogger":
        """Count the batch's actions, of which there are `width` kinds."""
        tokens = batch.sources
        taken = batch.actions[tokens]
        fold = batch.fold_of(tokens)
        weights = batch.sample_weights[tokens]
        usual = _frequencies(taken, weights, width)
        logger = cls(table=StateTable.of(batch.states), usual=usual, keys=[], counts=[], priors=[])

        chances = usual[taken]
        for kind, cell in enumerate(logger._cells(batch, tokens)):
            pairs = torch.cat([cell + taken, cell + width])
            keys, counts = _counts_outside_folds(pairs, fold.repeat(2), weights.repeat(2))
            logger.keys.append(keys)
            logger.counts.append(counts)

            of_action, of_cell = logger._held_out_counts(kind, cell, taken, fold)
            numerators = of_action[:, None] + _PRIOR_COUNTS * chances[:, None]
            by_prior = numerators / (of_cell[:, None] + _PRIOR_COUNTS)  # (tokens, priors)
            best = int((weights @ by_prior.log()).argmax())
            logger.priors.append(float(_PRIOR_COUNTS[best]))
            chances = by_prior[:, best]
        return logger

    def log_chances(self, batch: Batch, tokens: Tensor) -> Tensor:
        """Return the logarithm of the chance of each token's action."""
        taken = batch.actions[tokens]
        fold = batch.fold_of(tokens)
        chances = self.usual[taken]
        for kind, cell in enumerate(self._cells(batch, tokens)):
            of_action, of_cell = self._held_out_counts(kind, cell, taken, fold)
            chances = (of_action + self.priors[kind] * chances) / (of_cell + self.priors[kind])
        return chances.log()

    log_likelihoods = log_chances  # these chances add up to 1 as they are

    def _cells(self, batch: Batch, tokens: Tensor) -> list[Tensor]:
        """Return each token's cell of each kind, as a number to which an action can be added."""
        size = len(self.usual) + 1
        step = batch.step[tokens]
        state = self.table.locate(batch.states[tokens])
        has_last_action = batch.discounts[tokens - 1] > 0
        last_action = (batch.actions[tokens - 1] + 1) * has_last_action  # 0 stands for none
        cells = [state, last_action, step * size + last_action, state * size + last_action]
        return [size * cell for cell in cells]

    def _held_out_counts(
        self, kind: int, cell: Tensor, taken: Tensor, fold: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return how often the other folds have each token's action in its cell, and its cell."""
        keys = self.keys[kind]

        def count_of(wanted: Tensor) -> Tensor:
            place = torch.searchsorted(keys, wanted).clamp(max=len(keys) - 1)
            return self.counts[kind][place, fold] * (keys[place] == wanted)

        any_action = len(self.usual)
        return count_of(cell + taken), count_of(cell + any_action)


@dataclass(frozen=True, eq=False)
class FittedLogger:
    """A fitted logger estimates the logging policy by networks, one without each fold.

    For discrete actions they add to the log of the `usual` chances. They read the state, the step
    and the last action, and also learn to do with the state alone, which support depends on. For
    continuous actions they read only the state, and give the standardised mean.

    Attributes:
        usual: the frequency of each discrete action.
        whitening: makes the held-out departures of continuous actions from their mean independent,
            with a variance of 1, (columns, columns).
        rows: the transitions that it was fitted to.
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
        sees_past = tokens % 3 > 0  # a third of the rows teach it to do without
        inputs = _inputs(batch, tokens, scaler, actions, sees_past)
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
        logger = cls(
            scaler=scaler,
            actions=actions,
            network=network,
            usual=usual,
            whitening=torch.zeros(0),
            rows=len(tokens),
        )
        if actions.labels:
            return logger
        departures = taken - logger._outputs(batch, tokens)
        return replace(logger, whitening=_whitening(departures, weights))

    def log_chances(self, batch: Batch, tokens: Tensor) -> Tensor:
        """Return the log chance of each token's action, or its log density plus a constant."""
        outputs = self._outputs(batch, tokens, sees_past=True)
        taken = batch.actions[tokens]
        if not self.actions.labels:
            departures = (self.actions.standardised(taken) - outputs) @ self.whitening
            return -departures.square().sum(dim=1) / 2
        chances = (self.usual.log() + outputs).softmax(dim=1)
        # A network can be surer than its rows allow, and one such row would have all the weight.
        least = self.usual / self.rows**0.5
        return chances.maximum(least).gather(1, taken[:, None])[:, 0].log()

    def log_likelihoods(self, batch: Batch, tokens: Tensor) -> Tensor:
        """Return the log of each token's chance or density, under a law whose total is 1."""
        if isinstance(self.actions, ContinuousActions):
            return self._log_densities(batch, tokens, self.actions)
        logits = self.usual.log() + self._outputs(batch, tokens, sees_past=True)
        return logits.log_softmax(dim=1).gather(1, batch.actions[tokens, None])[:, 0]

    def _log_densities(self, batch: Batch, tokens: Tensor, actions: ContinuousActions) -> Tensor:
        """The covariance is held out too. In many columns it would otherwise beat the truth."""
        departures = actions.standardised(batch.actions[tokens]) - self._outputs(batch, tokens)
        fold, weights = batch.fold_of(tokens), batch.sample_weights[tokens]
        logs = torch.empty_like(weights)
        for own in (fold == each for each in fold.unique()):
            others = own if own.all() else ~own
            whitening = _whitening(departures[others], weights[others])
            squares = (departures[own] @ whitening).square().sum(dim=1)
            logs[own] = whitening.slogdet()[1] - squares / 2
        # The columns were scaled by the spread over √width.
        scales: Tensor = actions.spread / actions.width**0.5
        return logs - scales.log().sum() - actions.width / 2 * math.log(2 * math.pi)

    def mean_actions(self, states: Tensor) -> Tensor:
        """Return the mean continuous action in any states, by all the members."""
        actions = self.actions
        assert isinstance(actions, ContinuousActions)
        inputs = self.scaler(states).clamp(-_LARGEST_INPUT, _LARGEST_INPUT).float()
        deviations: Tensor = actions.spread / actions.width**0.5
        return actions.mean + deviations * self.network(inputs).mean(dim=0)

    def chances_by_state(self, batch: Batch) -> Tensor:
        """Return the chances of the discrete actions given each source's state alone."""
        outputs = batch.remembered(self, partial(self._outputs, batch, batch.sources))
        chances: Tensor = (self.usual.log() + outputs).softmax(dim=1)
        return chances

    def support(
        self, batch: Batch, policy: Decisions, target: Target, visits: Tensor
    ) -> tuple[float, float]:
        """Return the share of `visits` with hardly logged actions, and the policy's distance.

        Such an action would surprise the logger more than all but a few of its own do. The distance
        is that of a continuous mean from the actions of the likest episodes, in their deviations.
        """
        outputs = batch.remembered(self, partial(self._outputs, batch, batch.sources))
        if isinstance(self.actions, ContinuousActions):
            return self._support_of_amounts(batch, outputs, policy, target, visits)

        tokens = batch.sources
        surprises = -(self.usual.log() + outputs).log_softmax(dim=1)  # (tokens, actions)
        of_logged = surprises.gather(1, batch.actions[tokens, None])
        is_rare = surprises > _most_surprise(of_logged)
        chance_of_rare = (policy[tokens].mean * is_rare).sum(dim=1)
        return _share_of(visits[tokens], chance_of_rare), 0.0

    def _support_of_amounts(
        self, batch: Batch, means: Tensor, policy: Decisions, target: Target, visits: Tensor
    ) -> tuple[float, float]:
        """Here an action's surprise is its whitened distance from the logger's mean."""
        actions = self.actions
        assert isinstance(actions, ContinuousActions)
        logged = (actions.standardised(batch.actions[batch.sources]) - means) @ self.whitening
        probes = spaced(len(batch.sources))
        tokens = batch.sources[probes]

        def shift_of(decisions: Decisions) -> Tensor:
            return (actions.standardised_mean(decisions) - means[probes]) @ self.whitening

        # A row has few draws of a random policy, whose noise would pass for a shift.
        rough_shift = shift_of(policy[tokens])
        shift = rough_shift if target.needs_rows else shift_of(target.closely(batch, tokens))
        is_rare = shift.norm(dim=1) > _most_surprise(logged.norm(dim=1))

        # A shift d raises the log-likelihood of a logged departure x by d·x − |d|²/2.
        gains = (shift * (logged[probes] - rough_shift / 2)).sum(dim=1)
        distance = math.sqrt(max(-2 * _gain_in_likest(gains, batch.episode[tokens]), 0))
        return _share_of(visits[tokens], is_rare.double()), distance

    def _outputs(self, batch: Batch, tokens: Tensor, sees_past: bool = False) -> Tensor:
        """Return each token's outputs, from the member that was not trained on its fold."""
        inputs = _inputs(batch, tokens, self.scaler, self.actions, torch.tensor([sees_past]))
        outputs = inputs.new_empty(len(tokens), self.network.outputs)
        fold = batch.fold_of(tokens)
        for member in fold.unique().tolist():
            rows = fold == member
            outputs[rows] = self.network[member : member + 1](inputs[rows])[0]
        return outputs.double()


Logger = CountedLogger | FittedLogger


def _counts_outside_folds(keys: Tensor, fold: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return the distinct keys, and the weight of each outside each fold, (keys, folds)."""
    distinct, key = keys.unique(return_inverse=True)
    inside = torch.bincount(key * FOLDS + fold, weights, minlength=len(distinct) * FOLDS)
    inside = inside.view(-1, FOLDS)
    return distinct, inside.sum(dim=1, keepdim=True) - inside


def _whitening(departures: Tensor, weights: Tensor) -> Tensor:
    shares = (weights / weights.sum()).nan_to_num(1 / len(weights))
    scaled = departures * shares.sqrt()[:, None]
    variances, directions = torch.linalg.eigh(scaled.T @ scaled)
    whitening: Tensor = directions / variances.clamp(min=LEAST_GAP**2).sqrt()
    return whitening


def _most_surprise(of_logged: Tensor) -> Tensor:
    """Return the most that a covered action may surprise the logger, given what its own do."""
    level = max(1 - _RARE_ROWS / len(of_logged), 0.5)
    return of_logged.quantile(level) + _UNLIKE_LOGGER


def _share_of(visits: Tensor, chances: Tensor) -> float:
    return float((visits @ chances / visits.sum()).nan_to_num(0))


def _gain_in_likest(gains: Tensor, episodes: Tensor) -> float:
    """Return the mean gain in the episodes that have the highest.

    Each half of an episode's rows picks for the other, so that luck in picking is no gain.
    """
    _, episode = episodes.unique(return_inverse=True)
    half = 2 * episode + torch.arange(len(gains)) % 2
    halves = 2 * (int(episode.max()) + 1)
    means = torch.bincount(half, gains, halves) / torch.bincount(half, minlength=halves)
    means = means.view(-1, 2)
    means = means[means.isfinite().all(dim=1)]
    if not len(means):
        return float(gains.mean())
    picked = means.topk(math.ceil(_MATCHING_EPISODES * len(means)), dim=0).indices
    return float(means.flip(1).gather(0, picked).mean())


def _frequencies(taken: Tensor, weights: Tensor, width: int) -> Tensor:
    """Return each action's frequency. One that a sample lacks has half a count."""
    counts = torch.bincount(taken, weights, minlength=width).double().clamp(min=0.5)
    return counts / counts.sum()


def _inputs(
    batch: Batch, tokens: Tensor, scaler: Scaler, actions: ActionSpace, sees_past: Tensor
) -> Tensor:
    """Return the scaled states. Discrete actions add the last one and the step, or else zeros."""
    inputs = scaler(batch.states[tokens]).clamp(-_LARGEST_INPUT, _LARGEST_INPUT)
    if actions.labels:
        has_last_action = batch.discounts[tokens - 1, None] > 0
        last_action = actions.embed(batch.actions[tokens - 1]) * has_last_action
        clock = 1 + batch.step[tokens].double().log1p() / 2
        past = torch.column_stack([last_action, clock])
        inputs = torch.column_stack([inputs, past * sees_past[:, None]])
    return inputs.float()
