"""What an experiment is given, and what it returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from matplotlib.figure import Figure

from tdformer.pretraining import Pretrained, Recipe, pretrain
from tdformer.pretraining.metrics import Measure
from tdformer.pretraining.streams import Source
from tdformer.studies.claims import Claim
from tdformer.support.cluster import cluster_threads
from tdformer.support.parallel import each_job

_T = TypeVar("_T")
Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Setup:
    seeds: tuple[int, ...]
    quick: bool
    folder: Path
    device: torch.device
    progress: bool

    def pick(self, full: _T, quick: _T) -> _T:
        return quick if self.quick else full

    def each_seed(self, measure: Callable[[np.random.Generator], Mapping[str, Any]]) -> Arrays:
        """The measurements by name, with the seeds as a first dimension."""
        generators = [np.random.default_rng(seed) for seed in self.seeds]
        # A worker does not inherit this thread's mode.
        work = measure if torch.is_grad_enabled() else torch.no_grad()(measure)
        return stacked(list(each_job("Measuring", work, generators, self.progress)))

    def pretrained(
        self, model: torch.nn.Module, source: Source, recipe: Recipe, measure: Measure | None = None
    ) -> Pretrained:
        """All seeds as one batch or, on a cluster, as one batch for each thread."""

        def train(seeds: Sequence[int], progress: bool = False) -> Pretrained:
            options: dict[str, Any] = {"device": self.device, "progress": progress}
            return pretrain(model, source, recipe, seeds=seeds, measure=measure, **options)

        if not (threads := cluster_threads()):
            return train(self.seeds, self.progress)
        batches = [x.tolist() for x in np.array_split(self.seeds, min(threads, len(self.seeds)))]
        runs = list(each_job("Pretraining", train, batches, self.progress))
        return Pretrained(
            {seed: trained for run in runs for seed, trained in run.models.items()},
            {name: torch.cat([x.metrics[name] for x in runs], dim=1) for name in runs[0].metrics},
        )


@dataclass(frozen=True)
class Findings:
    """`numbers` holds the settings and raw measurements, from which the rest follows."""

    claims: list[Claim]
    numbers: Mapping[str, Any]
    figure: Figure | None = field(default=None, repr=False)


def stacked(rows: Sequence[Mapping[str, Any]]) -> Arrays:
    def plain(value: Any) -> np.ndarray:
        if isinstance(value, list):
            return np.array([plain(item) for item in value])
        return np.asarray(value.detach().cpu() if isinstance(value, torch.Tensor) else value)

    return {name: plain([row[name] for row in rows]) for name in rows[0]}


def cosine(these: torch.Tensor, those: torch.Tensor) -> float:
    return float(torch.cosine_similarity(these.detach().flatten(), those.detach().flatten(), dim=0))
