"""Time and peak memory to learn a parity of 64 hidden bits among 128."""

import argparse
import resource
import sys
import time

from benchmarks.tables import print_header, print_row
from tdformer import reasoning


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    print_header("Learner", "Seed", "Updates", "Seconds", "Least child attention", "Chain accuracy")
    for seed in range(parser.parse_args().seeds):
        for name, learner, updates, samples in (
            ("RL", reasoning.PolicyGradient(), 1, 1_000_000),
            ("SFT", reasoning.Supervised(), 5, 200_000),
        ):
            start = time.perf_counter()
            task = reasoning.BooleanTask(reasoning.PARITY, 128, 64, seed=seed)
            model = reasoning.BooleanTransformer(reasoning.PARITY, 128, 64)
            rule = reasoning.SignUpdate(step_size=5)
            run = reasoning.train(
                model, task, learner, updates=updates, samples=samples, rule=rule, seed=seed
            )
            seconds, attention = time.perf_counter() - start, run.child_attention[-1].min()
            print_row(
                name, seed, updates, f"{seconds:.1f}", f"{attention:.3f}", f"{run.accuracy[-1]:.3f}"
            )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    print(f"\npeak memory {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
