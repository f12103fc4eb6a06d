"""The settings that decide what pretraining computes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tdformer.support.checks import real, require, require_positive, require_whole
from tdformer.support.messages import listed, option

OBJECTIVES = ("td", "optimal-action", "distillation")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How to pretrain. An Adam step averages over `tasks` × `windows` predictions.

    Attributes:
        objective: "td"; "optimal-action", as for the Decision-Pretrained Transformer;
            "distillation", of a learner's history; or `function(model, tasks)`, which gives the
            loss of one seed's model on `Transitions` (tasks, context + what is predicted).
        steps: Adam steps.
        context: n, the transitions in a window. With actions, every length up to n is trained.
        tasks: how many are drawn at a time.
        windows: of each task in a step. Each is the one before, slid by one transition.
        steps_per_task: steps that go on along the same trajectories, before new tasks are drawn.
        held_out: if positive, a context does not slide. It predicts this many transitions that
            follow it, and their targets, in one pass: far cheaper for a long context.
        learning_rate: Adam's, at first.
        half_life: the steps in which it halves. None keeps it constant.
        weight_decay: an L2 penalty. That times the weights joins the gradient, once it is clipped.
        clip: the largest norm of a seed's gradient. None for no limit.
        start_scale: the size of a construction's random start. Other modules are drawn afresh by
            their `reset_parameters`. With None, every seed starts from the model's own weights.
        report_every: steps that one row of metrics covers.
    """

    objective: str | Callable[[Any, Any], Any] = "td"
    steps: int = 2500
    context: int = 30
    tasks: int = 64
    windows: int = 1
    steps_per_task: int = 1
    held_out: int = 0
    learning_rate: float = 3e-3
    half_life: float | None = None
    weight_decay: float = 0.0
    clip: float | None = 1.0
    start_scale: float | None = 0.03
    report_every: int = 100

    def __post_init__(self) -> None:
        is_named = isinstance(self.objective, str) and self.objective in OBJECTIVES
        remedy = f"one of {listed(OBJECTIVES)}, or a function"
        require(option("objective"), self.objective, is_named or callable(self.objective), remedy)
        require_whole(option("held_out"), self.held_out, least=0)
        if self.objective == "distillation":
            remedy = "0, since a learner's later actions rest on steps that the context lacks"
            require(option("held_out"), self.held_out, self.held_out == 0, remedy)
        slides = self.windows != 1 or self.steps_per_task != 1
        remedy = "0, or else one window and one step for each task"
        require(option("held_out"), self.held_out, not (self.held_out and slides), remedy)
        vars(self)["held_out"] = int(self.held_out)
        decay = real(self.weight_decay)
        require(option("weight_decay"), self.weight_decay, 0 <= decay < math.inf, "0 or more")
        vars(self)["weight_decay"] = decay
        # NumPy's numbers become Python's, which JSON takes.
        for name in ("steps", "context", "tasks", "windows", "steps_per_task", "report_every"):
            require_whole(option(name), value := getattr(self, name))
            vars(self)[name] = int(value)
        for name in ("learning_rate", "half_life", "clip", "start_scale"):
            if (value := getattr(self, name)) is not None or name == "learning_rate":
                require_positive(option(name), value)
                vars(self)[name] = float(value)
