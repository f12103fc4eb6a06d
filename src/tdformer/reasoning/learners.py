"""What a model is taught by. Each learner says how hard every sample pulls on every token's ξ."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from tdformer.reasoning.model import BooleanTransformer
from tdformer.reasoning.task import BooleanTask
from tdformer.support.checks import require


@dataclass(frozen=True)
class PolicyGradient:
    """REINFORCE on sampled chains.

    Attributes:
        reward: "process" pays token j y_j φ₂(its children)/(k − 1). Tokens of a level are
            independent given the level before, so crediting each with its own term gives the
            gradient of the level's reward, with less noise. "final" pays ±1 for the last token,
            and credits all with that.
        labels: for process rewards, "own" takes the children that the model sampled, and "true"
            those of the input's true chain.
    """

    reward: Literal["process", "final"] = "process"
    labels: Literal["own", "true"] = "own"

    def __post_init__(self) -> None:
        require("reward", self.reward, self.reward in ("process", "final"), "'process' or 'final'")
        require("labels", self.labels, self.labels in ("own", "true"), "'own' or 'true'")

    def _sequences(
        self,
        model: BooleanTransformer,
        task: BooleanTask,
        inputs: Tensor,
        rng: np.random.Generator | None,
    ) -> Tensor:
        return model.generate(inputs, rng)

    def _pull(self, task: BooleanTask, rows: Tensor, chance: Tensor, slope: Tensor) -> Tensor:
        tokens = rows[task.d :]
        if self.reward == "final":
            rewards = tokens[-1:] * _true_chain(task, rows)[-1:]
        else:
            labels = task._labels(rows) if self.labels == "own" else _true_chain(task, rows)
            rewards = tokens * labels / (task.k - 1)
        # ∂ log π / ∂ξ is ψ'/ψ for a +1 and ψ'/(ψ − 1) for a −1. It is 0/0 only where ψ' is 0.
        return (slope / (chance + (tokens - 1) / 2)).nan_to_num_(0, 0, 0).mul_(rewards)


@dataclass(frozen=True)
class Supervised:
    """Fine-tuning on the hinge loss Σ_j max(0, 1 − q_j ỹ_j)/(k − 1), with q = 2ψ(ξ) − 1.

    Attributes:
        teacher_forcing: tokens read the true chain ỹ, and not the model's own sign(q).
        loss_filter: withhold the loss of every level after the first that has not settled on two
            positions. The serial chain is said to need it.
    """

    teacher_forcing: bool = False
    loss_filter: bool = False

    def _sequences(
        self,
        model: BooleanTransformer,
        task: BooleanTask,
        inputs: Tensor,
        rng: np.random.Generator | None,
    ) -> Tensor:
        return task.sequences(inputs) if self.teacher_forcing else model.generate(inputs)

    def _pull(self, task: BooleanTask, rows: Tensor, chance: Tensor, slope: Tensor) -> Tensor:
        # Since |q| ≤ 1, the hinge is never flat.
        return torch.mul(slope, _true_chain(task, rows)).mul_(2 / (task.k - 1))


Learner = PolicyGradient | Supervised


def _true_chain(task: BooleanTask, rows: Tensor) -> Tensor:
    return task.sequences(rows[: task.d].T).T[task.d :].to(rows)
