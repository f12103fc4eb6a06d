"""Pretraining beside a plain loop that makes one forward pass per window."""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from benchmarks.tables import print_header, print_row
from tdformer.models import LinearTDTransformer
from tdformer.pretraining import Recipe, pretrain
from tdformer.tasks import BoyanChains

CHAINS = BoyanChains(states=10, features=4)
RECIPE = Recipe(context=30, tasks=1, windows=64, steps_per_task=5, learning_rate=1e-3, clip=None)
LAYERS, REPEATS = 3, 5


def plain_loop(steps: int, seed: int = 0) -> None:
    """A window's prediction also serves as the target of the one before, so none is made twice."""
    n, d, rng = RECIPE.context, CHAINS.features, np.random.default_rng(seed)
    start = LinearTDTransformer(d, LAYERS, masked=False).randomise(seed=seed)
    p, q = (weight[0].detach().float().requires_grad_() for weight in (start.P, start.Q))
    optimiser = torch.optim.Adam([p, q], lr=RECIPE.learning_rate)
    mask = torch.diag(torch.tensor([1 / n] * n + [0.0]))

    def value(columns: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
        z = torch.cat([columns, query], dim=1)
        for _ in range(LAYERS):
            z = z + p @ z @ mask @ z.T @ q @ z
        return -z[-1, -1]

    for _ in range(steps // RECIPE.steps_per_task):
        path = CHAINS(1, n + RECIPE.windows * RECIPE.steps_per_task + 1, rng)[0].to(torch.float32)
        columns = torch.cat([path.states.T, CHAINS.gamma * path.next_states.T, path.rewards[None]])
        queries = torch.nn.functional.pad(path.states.T, (0, 0, 0, d + 1))
        for first in range(n, len(path.rewards) - 1, RECIPE.windows):
            last = first + RECIPE.windows
            values = torch.stack(
                [
                    value(columns[:, t - n : t], queries[:, t : t + 1])
                    for t in range(first, last + 1)
                ]
            )
            targets = path.rewards[first:last] + CHAINS.gamma * values[1:].detach()
            optimiser.zero_grad()
            ((targets - values[:-1]).square().mean() / 2).backward()
            optimiser.step()


def batched(steps: int, seeds: int) -> None:
    model = LinearTDTransformer(CHAINS.features, LAYERS, masked=False, dtype=torch.float32)
    pretrain(model, CHAINS, replace(RECIPE, steps=steps), seeds=range(seeds))


def milliseconds_per_step(train: Callable[[int], None], steps: int) -> float:
    start = time.perf_counter()
    train(steps)
    return 1000 * (time.perf_counter() - start) / steps


def main() -> None:
    runs: dict[str, tuple[Callable[[int], None], int, int]] = {
        "Plain loop": (plain_loop, 200, 1),
        "`pretrain`, 1 seed": (lambda steps: batched(steps, 1), 5000, 1),
        "`pretrain`, 30 seeds": (lambda steps: batched(steps, 30), 1000, 30),
    }
    for train, *_ in runs.values():
        train(10)
    # In turns, so that a change in the machine's speed falls on all alike.
    times = [
        [milliseconds_per_step(train, steps) / seeds for train, steps, seeds in runs.values()]
        for _ in range(REPEATS)
    ]
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads\n")
    print_header("Run", "ms per step and seed", "Times faster", "In each repeat")
    for i, name in enumerate(runs):
        gains = [repeat[0] / repeat[i] for repeat in times]
        print_row(
            name,
            f"{statistics.median(repeat[i] for repeat in times):.3g}",
            f"{statistics.median(gains):.0f}",
            ", ".join(f"{gain:.0f}" for gain in gains) if i else "",
        )


if __name__ == "__main__":
    main()
