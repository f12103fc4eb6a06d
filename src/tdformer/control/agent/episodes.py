"""What the agent remembers of the episodes in which it is acting."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdformer.control.agent.experience import Experience
from tdformer.control.agent.guard import Baseline
from tdformer.control.agent.history import LONGEST_WINDOW, History, Situation
from tdformer.policies.memory import Memory


@dataclass
class Episodes:
    """N episodes run side by side. At each step, call `situation` once, and then `record`.

    Attributes:
        history: None until the first step.
        of_baseline: the value of its memory, if it has one.
    """

    baseline: Baseline | None
    action_width: int
    history: History | None = None
    of_baseline: Any = None

    @classmethod
    def resumed(cls, baseline: Baseline | None, experience: Experience) -> "Episodes":
        """Return the episode that is still running at the end of the experience, if any is."""
        episode = cls(baseline, len(experience.actions.columns))
        running = experience.running_episode()
        if not (baseline and baseline.has_memory):
            running = running[-LONGEST_WINDOW:]
        steps = experience.fields(running)
        spare_rng = np.random.default_rng(0)
        for observation, action in zip(steps.observations, steps.actions, strict=True):
            situation = episode.situation(torch.tensor(observation[None]), spare_rng)
            episode.record(situation, torch.tensor(action[None]))
        return episode

    def situation(self, observations: Tensor, rng: np.random.Generator) -> Situation:
        history = self.history or History.at_start(observations, LONGEST_WINDOW, self.action_width)
        if not self.baseline:
            return Situation(observations, history)
        memory = Memory(self.of_baseline, axes=(), rows=len(observations))
        suggested, remembered = self.baseline.step(observations, memory, rng)
        self.of_baseline = remembered.value if remembered else None
        return Situation(observations, history, suggested)

    def record(self, situation: Situation, actions: Tensor) -> None:
        """Add the step that was taken in a situation. A second call replaces the first's."""
        self.history = situation.history.after(situation.observations, actions)
