"""`closest_algorithms`: which known algorithm a model's outputs are nearest to."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np
import torch
from scipy.optimize import least_squares
from torch import Tensor

from tdformer.models.calling import outputs_of, require_action_outputs
from tdformer.pretraining import known_algorithms
from tdformer.pretraining.known_algorithms import Algorithm
from tdformer.pretraining.playing import UNSEEN_STREAM, for_inference
from tdformer.support.checks import require, require_whole
from tdformer.support.messages import InputError
from tdformer.tasks.mrps import MRPs
from tdformer.td.transitions import Transitions

_QUERIES = 8  # of each task
_WILD = 1e6  # outputs that diverged count as this far off, in units of the model's own
_REACH = 7.0  # the search may change a setting by a factor of e to this power
_EVALUATIONS = 20  # of one search
_WORTH_IT = 0.99  # another depth must leave at most this share of the error
_SIGNED = "sink_value"  # every other setting is positive


@dataclass(frozen=True)
class Match:
    """An algorithm, with the settings that bring it nearest to the model.

    Attributes:
        error: ‖its outputs − the model's‖ / ‖the model's‖. 0 is the same function, and 1 is no
            nearer than outputs of 0.
        cosine: between the two.
        depth, step_size: None where it has none.
        settings: any others, such as the sharpness of its attention.
    """

    algorithm: str
    error: float
    cosine: float
    depth: int | None = None
    step_size: float | None = None
    settings: dict[str, float] = field(default_factory=dict)

    def __str__(self) -> str:
        every = {"depth": self.depth, "step_size": self.step_size, **self.settings}
        given = [f"{name} {x:.3g}" for name, x in every.items() if x is not None]
        at = f" ({', '.join(given)})" if given else ""
        return f"{self.algorithm}{at}: error {self.error:.3f}, cosine {self.cosine:.3f}"


@torch.no_grad()
def closest_algorithms(
    model: Any,
    source: Any,
    *,
    context: int = 30,
    tasks: int = 32,
    max_depth: int = 32,
    logits: bool = False,
    seed: int = 0,
) -> list[Match]:
    """Tune each known algorithm to give the model's outputs, and return them, the nearest first.

    The true values are among them if the source knows those. It compares outputs, so it says what
    the model computes, and not how.

    Args:
        model: a module or a function, as `pretrain` or `play` takes it.
        source: as for `pretrain`. The queries are the states that follow each context.
        context: its length. Give the one that the model was trained for.
        tasks: how many are drawn.
        max_depth: the most steps that are tried.
        logits: the outputs are logits, so compare them up to a scale, and a shift in each state.
        seed: of the tasks, from a stream that pretraining lacks.
    """
    require("model", type(model).__name__, callable(model), "a module such as run.models[0]")
    is_source = callable(source) and not isinstance(source, type)
    require("source", source, is_source, "one that `pretrain` takes, such as tasks.Bandits()")
    for name, size in {"context": context, "tasks": tasks, "max_depth": max_depth}.items():
        require_whole(name, size)
    require_whole("seed", seed, least=0)
    rng = np.random.default_rng([seed, UNSEEN_STREAM])
    stream, true_values = _drawn(source, tasks, context + _QUERIES, rng)
    seen, queries = stream[:, :context], stream.states[:, context:]
    outputs = outputs_of(for_inference(model), seen, queries)

    has_actions = outputs.ndim == 3
    if logits and not has_actions:
        raise InputError("The model gives one value for a state, which is no logit. Omit logits=.")
    mean_reward = known_algorithms.mean_reward(seen).reshape(-1, *[1] * (outputs.ndim - 1))
    answers = {"mean reward": mean_reward.expand_as(outputs)}
    if has_actions:
        algorithms = known_algorithms.of_actions(seen, queries, outputs.shape[-1])
        if stream.optimal_values is not None:
            require_action_outputs(outputs, stream.optimal_values.shape[-1])
            answers["optimal values"] = stream.optimal_values[:, context:]
    else:
        algorithms = known_algorithms.of_states(seen, queries)
        if true_values is not None:
            answers["true values"] = true_values[:, context:]

    target = _Target(outputs, logits)
    matches = [Match(name, *target.nearness(answer)) for name, answer in answers.items()]
    matches += [_tuned(algorithm, target, max_depth) for algorithm in algorithms]
    # The simpler ones come first, and stay there where the errors are as good as equal.
    return sorted(matches, key=lambda match: round(match.error, 3))


def _drawn(
    source: Any, tasks: int, length: int, rng: np.random.Generator
) -> tuple[Transitions, Tensor | None]:
    """Return a trajectory of each task and, for a family of MRPs, its states' true values."""
    processes = source.draw(tasks, rng) if hasattr(source, "draw") else None
    if isinstance(processes, MRPs):
        path = processes.paths(length, rng)
        return processes.along(path), processes.values.gather(1, path[:, :-1])
    stream = source(tasks, length, rng)
    if not isinstance(stream, Transitions) or stream.rewards.shape != (tasks, length):
        raise InputError("The task source must return td.Transitions of shape (count, length).")
    return stream.to("cpu", torch.float64), None


class _Target:
    """The model's outputs, scaled to length 1, against which others are measured."""

    def __init__(self, outputs: Tensor, logits: bool) -> None:
        self._logits = logits
        flat = self._flat(outputs)
        self._length = float(flat.norm())
        if not 0 < self._length < math.inf:
            raise InputError(
                "The model's outputs are all 0, or not finite, so no algorithm is near them. Give "
                "a model that was trained, on a source like its own."
            )
        self._direction = flat / self._length

    def residuals(self, outputs: Tensor) -> Tensor:
        flat = self._in_units(outputs)
        if self._logits and flat.any():
            flat = flat * (flat @ self._direction).clamp(min=0) / (flat @ flat)
        return flat - self._direction

    def error(self, outputs: Tensor) -> float:
        return float(self.residuals(outputs).norm())

    def nearness(self, outputs: Tensor) -> tuple[float, float]:
        """Return the error and the cosine."""
        cosine = torch.cosine_similarity(self._in_units(outputs), self._direction, dim=0)
        return self.error(outputs), float(cosine)

    def _in_units(self, outputs: Tensor) -> Tensor:
        return (self._flat(outputs) / self._length).nan_to_num(_WILD).clamp(-_WILD, _WILD)

    def _flat(self, outputs: Tensor) -> Tensor:
        if self._logits:
            outputs = outputs - outputs.mean(dim=-1, keepdim=True)
        return outputs.flatten()


def _tuned(algorithm: Algorithm, target: _Target, max_depth: int) -> Match:
    """Start from the grid's best point, and then go from depth to depth while the error falls."""
    starts = []
    for point in product(*algorithm.grid.values()):
        settings = dict(zip(algorithm.grid, point, strict=True))
        errors = [target.error(outputs) for outputs in algorithm.run(max_depth, **settings)[1:]]
        starts.append((min(errors), int(np.argmin(errors)) + 1, settings))
    _, depth, settings = min(starts, key=lambda start: start[0])

    error, settings = _refined(algorithm.run, depth, settings, target)
    for direction in (-1, 1):
        while 1 <= depth + direction <= max_depth:
            guess = dict(settings)
            if "step_size" in guess:
                guess["step_size"] *= depth / (depth + direction)
            other_error, other = _refined(algorithm.run, depth + direction, guess, target)
            if other_error >= _WORTH_IT * error:
                break
            error, depth, settings = other_error, depth + direction, other

    error, cosine = target.nearness(algorithm.run(depth, **settings)[-1])
    step_size = settings.pop("step_size", None)
    return Match(algorithm.name, error, cosine, depth, step_size, settings)


def _refined(
    run: Callable[..., Tensor], depth: int, start: dict[str, float], target: _Target
) -> tuple[float, dict[str, float]]:
    """Return the least error at that depth, by a local search, and its settings."""

    def moved(shifts: Any) -> dict[str, float]:
        return {
            name: value + abs(value) * shift if name == _SIGNED else value * math.exp(shift)
            for (name, value), shift in zip(start.items(), shifts.tolist(), strict=True)
        }

    def residuals(shifts: Any) -> Any:
        return target.residuals(run(depth, **moved(shifts))[-1]).numpy()

    found = least_squares(
        residuals,
        np.zeros(len(start)),
        bounds=(-_REACH, _REACH),
        ftol=1e-3,
        max_nfev=_EVALUATIONS,
    )
    return float(np.linalg.norm(found.fun)), moved(found.x)
