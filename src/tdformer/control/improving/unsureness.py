"""What a step costs a policy in training, where the model is unsure of it.

Gradients find a model's errors as readily as its truths. The members' disagreement shows some of
those. It misses what all of them get wrong alike, where the log has never been. In many columns no
distance shows such a place: a body that stands still is near the mean of a log in which it always
moved. So a classifier learns to tell the imagined steps from the logged ones. Its log-odds are
those of how often the policy and the log take such a step. They cost nothing in a linear model
whose reward is known exactly, since that hides no such errors.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from tdformer.control.improving.learners import Layers
from tdformer.evaluation.fit.process import Process
from tdformer.settings.thresholds import PROBES
from tdformer.world.base import Starts

_USUAL = 0.95  # the quantile of the disagreement on logged steps, up to which nothing is charged
# In deviations of the reward:
_FOR_DISAGREEMENT = 0.5  # for each multiple of the usual beyond that
_FOR_STRANGENESS = 0.15  # for each unit of the log-odds
_FOR_UNSEEN = 4  # times what the judging half allows for, so that a gain can still be clear
_MOST_MULTIPLES = 8
_LOST = 4  # multiples of the usual disagreement
_CLASSIFIER_WIDTH = 64
_CLASSIFIER_PACE = 0.6


class Unsureness:
    """It is measured against the steps that a process's model was fitted to."""

    def __init__(self, process: Process, rng: np.random.Generator) -> None:
        model, steps = process.drawing_model, process.material.steps
        self.reward_size = float(steps.amounts[:, 0].std(correction=0)) or 1.0
        self._process = process
        self._rng = rng
        is_trusted = model.holds_beyond_log and model.knows_exactly(0)
        self._for_strangeness = 0.0 if is_trusted else _FOR_STRANGENESS
        self._inputs = model.inputs
        self._logged = self._points(steps.states, steps.actions)
        self._classifier = Layers.drawn(self._logged.shape[1], _CLASSIFIER_WIDTH, rng)

        probes = torch.from_numpy(rng.permutation(len(steps))[:PROBES])
        step = model.step(model.reset(Starts.logged(steps, probes)), steps.actions[probes], None)
        self._usual_disagreement = float(step.disagreement.quantile(_USUAL))

    def penalties(self, states: Tensor, actions: Tensor, disagreement: Tensor) -> Tensor:
        """Return what each of N steps costs, in the reward's units."""
        multiples = (disagreement / self._usual_disagreement - 1).clamp(0, _MOST_MULTIPLES)
        strangeness = softplus(self._classifier(self._points(states, actions))[:, 0])
        charged = _FOR_DISAGREEMENT * multiples + self._for_strangeness * strangeness
        return self.reward_size * charged + _FOR_UNSEEN * self._process.unseen_penalties(states)

    def learn(self, states: Tensor, actions: Tensor) -> None:
        """Learn a little better to tell those N imagined steps from logged ones."""
        rows = torch.from_numpy(self._rng.integers(len(self._logged), size=len(states)))
        of_imagined = self._classifier(self._points(states, actions))
        of_logged = self._classifier(self._logged[rows])
        loss = (softplus(-of_imagined) + softplus(of_logged)).mean()
        self._classifier.descend(loss, _CLASSIFIER_PACE)

    def is_lost(self, disagreement: Tensor) -> Tensor:
        """Flag the steps after which the model no longer knows what becomes of a run."""
        return disagreement > _LOST * self._usual_disagreement

    def _points(self, states: Tensor, actions: Tensor) -> Tensor:
        parts = [self._inputs.scaler(states), self._inputs.actions.standardised(actions)]
        return torch.cat(parts, dim=1).float()
