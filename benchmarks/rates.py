"""The share of the processor's rate that training and rollouts reach.

Only the networks' products count as work, and all that goes on between them counts as time. It
runs on one thread, so that the two do not overlap. `benchmarks.large_logs` has a TD layer's rate.
"""

import argparse
import time
from collections import Counter
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

import tdformer
from benchmarks.large_logs import processor_rate
from benchmarks.snapshots import GAMMA, MAKERS
from benchmarks.tables import print_header, print_row
from tdformer.evaluation.imagining.recording import Recorder
from tdformer.networks.ensemble import Ensemble
from tdformer.networks.training import Trainer


class Meter:
    """A meter adds up the seconds of each phase, and the operations within it."""

    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()
        self.operations: Counter[str | None] = Counter()
        self._phase: str | None = None

    def timing(self, phase: str, work: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any, **options: Any) -> Any:
            self._phase, start = phase, time.perf_counter()
            done = work(*arguments, **options)
            self.seconds[phase] += time.perf_counter() - start
            self._phase = None
            return done

        return timed

    def counting(self, per_weight: int, work: Callable[..., Any]) -> Callable[..., Any]:
        """Count a method of an ensemble whose last argument has the rows."""

        def counted(network: Ensemble, *arguments: Any) -> Any:
            weights = network.members * network.weights_per_member
            self.operations[self._phase] += per_weight * weights * arguments[-1].shape[-2]
            return work(network, *arguments)

        return counted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--log", choices=MAKERS, default="hopper-mixed")
    problem, meter = MAKERS[parser.parse_args().log](0), Meter()
    torch.set_num_threads(1)
    with (
        mock.patch.object(Trainer, "train", meter.timing("Training", Trainer.train)),
        mock.patch.object(Recorder, "record", meter.timing("Rollouts", Recorder.record)),
        mock.patch.object(Ensemble, "activations", meter.counting(2, Ensemble.activations)),
        mock.patch.object(Ensemble, "gradients", meter.counting(4, Ensemble.gradients)),
    ):
        tdformer.compare(problem.log, GAMMA, problem.policies, horizon=problem.horizon)
    peak = processor_rate()
    print_header("Phase", "Seconds", "GFLOP/s", f"Share of {peak:.0f} GFLOP/s")
    for phase, seconds in meter.seconds.items():
        rate = meter.operations[phase] / seconds / 1e9
        print_row(phase, f"{seconds:.1f}", f"{rate:.0f}", f"{rate / peak:.0%}")


if __name__ == "__main__":
    main()
