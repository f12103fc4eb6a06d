"""What a step costs a policy in training, where the model is unsure of it.

Gradients find a model's errors as readily as its truths. The members' disagreement shows some of
those. It misses what all of them get wrong alike, as a linear model does with a contact, so the
distance to the nearest logged step counts too.
"""

import numpy as np
import torch
from torch import Tensor

from tdformer.evaluation.fit.process import Process
from tdformer.settings.thresholds import LEAST_GAP, PROBES
from tdformer.world.base import Starts

_USUAL = 0.95  # the quantile, on logged steps, up to which nothing is charged
# In deviations of the reward, for each multiple of the usual beyond that.
_FOR_DISAGREEMENT = 0.5
_FOR_DISTANCE = 1.0
_FOR_UNSEEN = 4  # times what the judging half allows for, so that a gain can still be clear
_MOST_MULTIPLES = 8
_LOST = 4  # multiples of the usual disagreement


class Unsureness:
    """It is measured against the steps that a process's model was fitted to."""

    def __init__(self, process: Process, rng: np.random.Generator) -> None:
        model, steps = process.drawing_model, process.material.steps
        self.reward_size = float(steps.amounts[:, 0].std(correction=0)) or 1.0
        self._process = process
        self._inputs = model.inputs

        shuffled = torch.from_numpy(rng.permutation(len(steps)))
        anchors, probes = shuffled[:PROBES], shuffled[-PROBES:]
        self._anchors = self._points(steps.states[anchors], steps.actions[anchors])
        distances = torch.cdist(
            self._points(steps.states[probes], steps.actions[probes]), self._anchors
        )
        # A step's neighbours in its own episode would make the log seem denser than it is.
        distances[steps.fold[probes, None] == steps.fold[anchors]] = torch.finfo().max
        self._usual_distance = max(float(distances.amin(dim=1).quantile(_USUAL)), LEAST_GAP)

        step = model.step(model.reset(Starts.logged(steps, probes)), steps.actions[probes], None)
        self._usual_disagreement = float(step.disagreement.quantile(_USUAL))

    def penalties(self, states: Tensor, actions: Tensor, disagreement: Tensor) -> Tensor:
        """Return what each of N steps costs, in the reward's units."""
        of_members = _excess(disagreement / self._usual_disagreement)
        of_distance = _excess(self._distances(states, actions) / self._usual_distance)
        charged = _FOR_DISAGREEMENT * of_members + _FOR_DISTANCE * of_distance
        return self.reward_size * charged + _FOR_UNSEEN * self._process.unseen_penalties(states)

    def is_lost(self, disagreement: Tensor) -> Tensor:
        """Flag the steps after which the model no longer knows what becomes of a run."""
        return disagreement > _LOST * self._usual_disagreement

    def _distances(self, states: Tensor, actions: Tensor) -> Tensor:
        points = self._points(states, actions)
        # ⟨x, a⟩ − |a|² / 2 is highest for the nearest anchor a.
        half_squares = self._anchors.square().sum(dim=1) / 2
        nearness = torch.addmm(-half_squares, points.detach(), self._anchors.T)
        nearest = self._anchors[nearness.numpy().argmax(axis=1)]
        distances: Tensor = (points - nearest).norm(dim=1)
        return distances

    def _points(self, states: Tensor, actions: Tensor) -> Tensor:
        parts = [self._inputs.scaler(states), self._inputs.actions.standardised(actions)]
        return torch.cat(parts, dim=1).float()


def _excess(multiples: Tensor) -> Tensor:
    return (multiples - 1).clamp(0, _MOST_MULTIPLES)
