"""The benchmarks whose results are published."""

from typing import NamedTuple


class Benchmark(NamedTuple):
    """A benchmark prints Markdown.

    Attributes:
        command: what follows `python -m`. PYTHON stands for an interpreter that has d3rlpy.
        is_timed: it runs alone, on all cores. The others get one core each.
        resumes: it takes `--run`, a name under which it keeps each log's answers.
    """

    name: str
    title: str
    command: str
    is_timed: bool = False
    resumes: bool = False


BENCHMARKS = [
    Benchmark(
        "improve-random",
        "`improve` from random steps of HalfCheetah",
        "benchmarks.improving random --seeds 20 21 22",
    ),
    Benchmark(
        "improve-tasks", "`improve` on small tasks", "benchmarks.off_policy improvement --seeds 1"
    ),
    Benchmark("improve-plants", "`improve` on plants", "benchmarks.improving plants --seeds 2000"),
    Benchmark("improve-mixed", "`improve` on mixed logs", "benchmarks.improving mixed --seeds 2"),
    Benchmark(
        "improve-no-effect", "`improve` where no action matters", "benchmarks.improving no-effect"
    ),
    Benchmark(
        "improve-iql",
        "d3rlpy's IQL on mixed logs",
        "benchmarks.improving iql --seeds 2 --d3rlpy PYTHON",
    ),
    Benchmark(
        "tune-generated",
        "`tune` on generated plants",
        "benchmarks.plants.tuning generated --count 20",
    ),
    Benchmark("tune-cases", "`tune` on the named plants", "benchmarks.plants.tuning cases"),
    Benchmark("tune-times", "Time for `tune`", "benchmarks.plants.tuning times", is_timed=True),
    Benchmark(
        "plants-generated",
        "Controllers' gains on generated plants",
        "benchmarks.plants generated",
        resumes=True,
    ),
    Benchmark(
        "plants-cases",
        "Controllers' gains on the named plants",
        "benchmarks.plants cases",
        resumes=True,
    ),
    Benchmark("plants-times", "Time for six controllers", "benchmarks.plants times", is_timed=True),
    Benchmark("real-equipment", "Forecasts of real equipment", "benchmarks.real_logs"),
    Benchmark("bands", "How often a forecast's band holds the truth", "benchmarks.bands"),
    Benchmark(
        "generated",
        "Intervals on generated processes",
        "benchmarks.generated --ablate",
        resumes=True,
    ),
    Benchmark(
        "other-policies",
        "Values of other policies",
        "benchmarks.off_policy accuracy --seeds 2",
        resumes=True,
    ),
    Benchmark(
        "other-policies-fqe",
        "Values of other policies, beside FQE",
        "benchmarks.off_policy fqe --d3rlpy PYTHON",
        resumes=True,
    ),
    Benchmark(
        "snapshots",
        "Snapshots of a neural policy",
        "benchmarks.selection accuracy --seeds 1",
        resumes=True,
    ),
    Benchmark(
        "snapshots-repeated",
        "How far values move with the seed",
        "benchmarks.selection repeatability --seeds 1 --only hopper-mixed halfcheetah-mixed "
        "door-mixed",
        resumes=True,
    ),
    Benchmark(
        "snapshots-fqe",
        "Time for eleven policies, beside FQE",
        "benchmarks.selection speed --only halfcheetah-mixed --d3rlpy PYTHON --fqe-steps 2000",
        is_timed=True,
    ),
    Benchmark(
        "kept-fits", "Time for eleven policies", "benchmarks.kept_fits kept quick", is_timed=True
    ),
    Benchmark("rates", "Shares of the processor's rate", "benchmarks.rates", is_timed=True),
    Benchmark("trust", "Confident errors", "benchmarks.trust coverage --ablate", resumes=True),
    Benchmark(
        "trust-trials", "A/B tests, beside Welch's test", "benchmarks.trust trials --logs 60"
    ),
    Benchmark(
        "trust-no-effect",
        "Clear differences where no action matters",
        "benchmarks.trust no-effect --logs 200",
    ),
    Benchmark(
        "outcomes-generated",
        "Outcomes, limits and risk on generated processes",
        "benchmarks.outcomes generated --processes 50",
        resumes=True,
    ),
    Benchmark(
        "outcomes-snapshots",
        "Outcomes, limits and risk on mixed logs",
        "benchmarks.outcomes snapshots --seeds 1 --only lander-mixed hopper-mixed",
        resumes=True,
    ),
    Benchmark(
        "crashes", "The chance of a crash on LunarLander", "benchmarks.outcomes crashes --seeds 1"
    ),
    Benchmark(
        "episodes-needed",
        "Logs of the size that `episodes_needed` gives",
        "benchmarks.outcomes more-data --processes 60 --first 2300 --repeats 2",
        resumes=True,
    ),
    Benchmark("memory", "A policy with memory", "benchmarks.outcomes memory --seeds 2"),
    Benchmark(
        "agent",
        "The agent on its tuning tasks",
        "benchmarks.learning agent --marks 1 2 --only CartPole-v1 MountainCar-v0 Acrobot-v1 "
        "Pendulum-v1",
        resumes=True,
    ),
    Benchmark(
        "agent-other-tasks",
        "The agent on other tasks",
        "benchmarks.learning agent --marks 1 --seeds 10 --only InvertedPendulum-v5 "
        "FrozenLake-v1 CliffWalking-v1 MountainCarContinuous-v0 InvertedDoublePendulum-v5 "
        "Reacher-v5 reach-v3 button-press-v3 LunarLander-v3",
        resumes=True,
    ),
    Benchmark(
        "agent-hidden",
        "The agent with hidden velocities",
        "benchmarks.learning agent --marks 1 --seeds 10 11 12 --only CartPole-positions "
        "Pendulum-angle",
        resumes=True,
    ),
    Benchmark(
        "agent-peer",
        "Stable-Baselines3 on the agent's tuning tasks",
        "benchmarks.learning peer --seeds 10",
        resumes=True,
    ),
    Benchmark(
        "agent-pretrained",
        "The agent with a pretrained kernel",
        "benchmarks.learning pretrained-kernel --marks 1 --seeds 10 11 12 --only CartPole-v1 "
        "MountainCar-v0 Acrobot-v1 Pendulum-v1",
        resumes=True,
    ),
    Benchmark(
        "agent-long-run",
        "The agent's time and memory over a long run",
        "benchmarks.learning long-run",
    ),
    Benchmark(
        "agent-reactor",
        "The agent beside the reactor's controller",
        "benchmarks.plants.trials reactor --seeds 10 11 12 13 14",
    ),
    Benchmark(
        "agent-plants",
        "The agent beside other named plants' controllers",
        "benchmarks.plants.trials exchanger building --seeds 10 11 12",
    ),
    Benchmark(
        "agent-generated",
        "The agent beside generated plants' controllers",
        "benchmarks.plants.trials 2000 2001 2002 2003",
    ),
    Benchmark("accuracy", "Error of state values", "benchmarks.accuracy"),
    Benchmark("pretrained", "What pretraining adds", "benchmarks.pretrained"),
    Benchmark("speed", "Time for state values", "benchmarks.speed", is_timed=True),
    Benchmark(
        "coverage", "Coverage of the logging policy's interval", "benchmarks.coverage --repeats 100"
    ),
    Benchmark(
        "coverage-updated",
        "Coverage after two updates",
        "benchmarks.coverage --repeats 100 --updates 2 --only frozenlake taxi wobbly-cartpole",
    ),
    Benchmark("scale", "Large logs", "benchmarks.scale --only rows peers", is_timed=True),
    Benchmark(
        "scale-policies",
        "Other policies on large logs",
        "benchmarks.scale --only policies quick",
        is_timed=True,
    ),
    Benchmark(
        "scale-coverage",
        "Intervals of TD layers",
        "benchmarks.scale --only coverage --processes 12",
    ),
    Benchmark(
        "small-times",
        "Saving, predicting, starting and a cluster's traffic",
        "benchmarks.scale --only save predict help traffic",
        is_timed=True,
    ),
    Benchmark("bad-steps", "Finding bad steps", "benchmarks.advantages"),
    Benchmark(
        "pretraining", "Time for a step of pretraining", "benchmarks.pretraining", is_timed=True
    ),
    Benchmark("parity", "Parity of 64 among 128 bits", "benchmarks.parity", is_timed=True),
    Benchmark("pictures", "The manual's pictures", "benchmarks.pictures"),
]
