"""Beyond the mean reward: further outcomes, limits, risk, more data, and policies with memory.

Generated seeds below 2,000 are for setting constants. Published figures come from the others.
"""

import argparse
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator
from scipy.special import expit
from scipy.stats import spearmanr

import tdformer
from benchmarks.cache import Arrays, cached
from benchmarks.generated import FIRST_PUBLISHED, POLICIES
from benchmarks.processes import Process
from benchmarks.snapshots import GAMMA, MAKERS, actions_of, make
from benchmarks.tables import print_header, print_row
from tdformer.tasks import collect

SHARE = 0.1
_MOST_ROWS = 40_000  # of a log that is made to check `episodes_needed`


class WithOutcomes(Process):
    """Each step also takes effort and may bring an incident, and an end may be a failure."""

    def outcomes(self, steps: Arrays, ends: np.ndarray, rng: Generator) -> Arrays:
        action, read = steps["action"], np.tanh(self._features(steps["state"]) @ self.reads)
        force = self.effect[action] if self.is_discrete else action @ self.effect
        return {
            "effort": np.linalg.norm(force, axis=1) * rng.lognormal(0, 0.3, len(ends)),
            "incident": rng.random(len(ends)) < expit(read[:, 2] + np.tanh(force[:, 0]) - 3),
            "failure": ends & (rng.random(len(ends)) < expit(2 * read[:, 3] + force[:, 1] - 1)),
        }

    def loaded(self, with_outcomes: bool = True, draw: int = 0) -> tdformer.Trajectories:
        log = self.log(draw)
        if self.parts["propensities"] == "missing":
            del log["propensity"]
        more = self.outcomes(log, log["terminated"], np.random.default_rng([self.seed, 3]))
        return (
            tdformer.load(log | more, outcomes=list(more)) if with_outcomes else tdformer.load(log)
        )

    def sums(self, policy: Any) -> np.ndarray:
        """Return the reward and each outcome of fresh episodes, (episodes, 4)."""
        rng, total, left = np.random.default_rng([self.seed, 4]), 0, 1.0
        for step in self.simulated(policy, rng):
            ends = rng.random(len(step["hazard"])) < step["hazard"]
            paid = [self._paid(step["reward"], rng), *self.outcomes(step, ends, rng).values()]
            total, left = total + left * np.array(paid), left * self.gamma * ~ends
        return np.transpose(total)


def truth_of(sums: Iterable[np.ndarray]) -> Arrays:
    """Each policy has a row: its value, the mean of each outcome, and its tail mean."""
    rows = [[*x.mean(axis=0), np.sort(x[:, 0])[: round(SHARE * len(x))].mean()] for x in sums]
    return {"truth": np.array(rows)}


def answers(found: tdformer.Comparison, names: Iterable[str], truth: np.ndarray) -> Arrays:
    """Columns are as in `truth_of`. Each outcome gets two limits in turn.

    One is halfway between the policies' true values. The other is just below that of the policy
    with the highest estimate, which is the hardest case.
    """
    names = list(names)
    results = [found.results[name] for name in names]
    parts = [[x, *x.outcomes.values(), x.risk(SHARE)] for x in results]
    top = max(range(len(names)), key=lambda i: np.nan_to_num(results[i].value or 0))
    picks = []
    for name, true in zip(results[0].outcomes, truth.T[1:], strict=False):
        for most in ((true.min() + true.max()) / 2, true[top] * (1 - 1e-9)) * bool(np.ptp(true)):
            own = replace(found, results={k: x for k, x in found.results.items() if k in names})
            best = replace(own, _limits={name: most}).best
            picks.append(0 if best is None else -1 if true[names.index(best)] > most else 1)
    return {
        "truth": truth,
        "interval": np.array([[x.interval or (np.nan,) * 2 for x in row] for row in parts]),
        "ok": np.array([[x.status == "ok" for x in row] for row in parts]),
        "codes": np.array([[" ".join(w.code for w in x.warnings) for x in row] for row in parts]),
        "source": np.array([str(row[-1].source) for row in parts]),
        "picks": np.reshape(picks, (-1, 2)),
    }


def print_answers(title: str, runs: list[Arrays]) -> None:
    """An outcome that is truly 0 is left out."""
    found = {key: np.concatenate([x[key] for x in runs]) for key in runs[0]}
    truth, (low, high) = found["truth"], np.moveaxis(found["interval"], 2, 0)
    inside, ok, cells = (low <= truth) & (truth <= high), found["ok"], []
    for columns in (slice(1, -1), slice(-1, None)):
        counted = (truth[:, columns] != 0) | (columns.start < 0)
        kinds = (x[:, columns][counted] for x in (ok & ~inside, ~ok, inside))
        cells += [counted.sum(), *(f"{x.mean():.1%}" for x in kinds)]
    for picks in found["picks"].T:
        cells.append(f"{np.sum(picks < 0)}, {np.sum(picks == 0)} of {len(picks)}")
    plain, more = found["seconds"].sum(axis=0)
    print_row(title, *cells, f"{plain:.0f} s, {more / plain - 1:+.0%}" if plain else "")


def _print_titles() -> None:
    shares = ("`ok` and wrong", "Warned", "Inside")
    limits = ("Halfway limit: broken, none", "Tight limit: broken, none")
    print_header("Logs", "Outcomes", *shares, "Tail means", *shares, *limits, "Time")


def _timed(
    load: Callable[[bool], Any], gamma: float, policies: dict[str, Any], both_ways: bool
) -> tuple[tdformer.Comparison, Arrays]:
    """Compare with the outcomes. If asked, give the CPU time without them and with them."""
    seconds = np.zeros((1, 2))
    for with_outcomes in (False, True)[not both_ways :]:
        log, start = load(with_outcomes), time.process_time()
        found = tdformer.compare(log, gamma, policies)
        seconds[0, int(with_outcomes)] = (time.process_time() - start) * both_ways
    return found, {"seconds": seconds}


def _remembered(key: str, run: str | None, work: Callable[[], Arrays]) -> Arrays:
    return cached(f"outcomes-{run}-{key}", work) if run else work()


def _generated_truth(process: WithOutcomes) -> np.ndarray:
    sums = map(process.sums, [None, *process.policies.values()])
    return cached(f"outcomes-truth-{process.seed}", partial(truth_of, sums))["truth"]


def generated(arguments: argparse.Namespace) -> None:
    def work(process: WithOutcomes) -> Arrays:
        is_timed = process.seed < arguments.first + arguments.timed
        found, seconds = _timed(process.loaded, process.gamma, process.policies, is_timed)
        return answers(found, POLICIES, _generated_truth(process)) | seconds

    _print_titles()
    runs = [_remembered(str(x.seed), arguments.run, partial(work, x)) for x in _drawn(arguments)]
    print_answers(f"{len(runs)} generated", runs)


def _drawn(arguments: argparse.Namespace) -> Iterator[WithOutcomes]:
    return map(WithOutcomes, range(arguments.first, arguments.first + arguments.processes))


def _of_lander(
    states: np.ndarray, actions: np.ndarray, paid: np.ndarray, ends: np.ndarray
) -> Arrays:
    return {
        "crash": ends & (paid == -100),
        "main engine": actions == 2,
        "side engines": actions % 2,
    }


def _of_hopper(
    states: np.ndarray, actions: np.ndarray, paid: np.ndarray, ends: np.ndarray
) -> Arrays:
    return {"fall": ends, "effort": np.square(actions).sum(axis=1), "tilt": np.abs(states[:, 1])}


# The simulator, its outcomes, and the episodes of each policy that give the truth.
_TASKS = {"lander": ("LunarLander-v3", _of_lander, 300), "hopper": ("Hopper-v5", _of_hopper, 100)}
_TIME_LIMIT = 1000


def simulated(task: str, policies: dict[str, Any]) -> Arrays:
    """Each policy's sums in fresh episodes, (episodes, γ, amounts), for `GAMMA` and for 1."""
    name, outcomes, episodes = _TASKS[task]

    def sums(policy: Any) -> np.ndarray:
        rng, envs = np.random.default_rng(999), [make(name).unwrapped for _ in range(episodes)]
        states = np.array([env.reset(seed=10_000 + i)[0] for i, env in enumerate(envs)])
        total, alive = np.zeros((episodes, 2, 4)), np.arange(episodes)
        for step in range(_TIME_LIMIT):
            actions = actions_of(policy, rng, states[alive])
            made = (envs[i].step(x)[:3] for i, x in zip(alive, actions, strict=True))
            after, paid, ends = map(np.array, zip(*made, strict=True))
            amounts = np.column_stack(
                [paid, *outcomes(states[alive], actions, paid, ends).values()]
            )
            total[alive] += amounts[:, None] * np.array([[GAMMA**step], [1]])
            states[alive], alive = after, alive[~ends]
            if not len(alive):
                break
        return total

    return cached(f"outcomes-truth-{task}", lambda: {k: sums(x) for k, x in policies.items()})


def _snapshots(name: str, seed: int, with_outcomes: bool = True) -> tdformer.Trajectories:
    log = MAKERS[name](seed).log
    steps = (log[key] for key in ("observations", "actions", "rewards", "terminals"))
    more = _TASKS[name.partition("-")[0]][1](*steps) if with_outcomes else {}
    return tdformer.load(log | more, outcomes=list(more))


def snapshots(arguments: argparse.Namespace) -> None:
    def work(name: str, seed: int) -> Arrays:
        sums = simulated(name.partition("-")[0], policies := MAKERS[name](seed).policies)
        truth = truth_of(sums[policy][:, 0] for policy in policies)["truth"]
        is_timed = seed in arguments.seeds[: arguments.timed]
        found, seconds = _timed(partial(_snapshots, name, seed), GAMMA, policies, is_timed)
        return answers(found, policies, truth) | seconds

    _print_titles()
    for name in arguments.only:
        for seed in arguments.seeds:
            found = _remembered(f"{name}-{seed}", arguments.run, partial(work, name, seed))
            print_answers(f"{name}, seed {seed}", [found])


def crashes(arguments: argparse.Namespace) -> None:
    """The chance of a crash is its sum with no discount."""
    for seed in arguments.seeds:
        log, policies = _snapshots("lander-mixed", seed), MAKERS["lander-mixed"](seed).policies
        sums = simulated("lander", policies)
        found = tdformer.compare(log, 1, policies, horizon=_TIME_LIMIT, limits={"crash": 0.5})
        print_header(
            "Policy", "Chance of a crash", "Estimate", "Interval", "Status", "Limit of 0.5"
        )
        truth = [sums[name][:, 1, 1].mean() for name in policies]
        said = [found.results[name].outcomes["crash"] for name in policies]
        for name, true, x in zip(policies, truth, said, strict=True):
            figures = [f"{y:.2f}" for y in (true, *([x.value, *x.interval] if x.interval else []))]
            print_row(
                name, *figures[:2], " to ".join(figures[2:]), x.status, found._by_limits(name)
            )
        rank = spearmanr(truth, [np.inf if x.value is None else x.value for x in said])[0]
        print(f"\nSeed {seed}: rank correlation {rank:.2f}, best {found.best}\n")


def more_data(arguments: argparse.Namespace) -> None:
    """A first log says how many episodes part a policy from the logger. Fresh logs check it."""

    def work(process: WithOutcomes) -> Arrays:
        truth, rows = _generated_truth(process)[:, 0], []
        name = POLICIES[index := 1 + process.seed % 2]
        compare = partial(
            tdformer.compare, gamma=process.gamma, policies={name: process.policies[name]}
        )
        pilot = compare(process.loaded(False))
        for difference in (truth[index] - truth[0], None):
            with warnings.catch_warnings(action="ignore"):
                count = pilot.differences and pilot.episodes_needed(name, "logged", difference)
            clear = np.full(arguments.repeats, np.nan)
            if count and count * process.steps <= _MOST_ROWS:
                process.episodes = count
                for draw in range(arguments.repeats):
                    found = compare(process.loaded(False, 1 + draw)).differences
                    clear[draw] = any(x.clear for x in found)
            rows.append([count or np.nan, *clear])
        return {"rows": np.array(rows)}

    runs = [
        _remembered(f"more-{x.seed}", arguments.run, partial(work, x)) for x in _drawn(arguments)
    ]
    print_header(
        "Difference", "Processes", "More would not help", "Too many to try", "Logs", "Clear"
    )
    for title, rows in zip(
        ("True", "Estimated"), np.stack([x["rows"] for x in runs], 1), strict=True
    ):
        none, untried = np.isnan(rows[:, :2]).sum(axis=0)
        clear = rows[:, 1:][np.isfinite(rows[:, 1:])]
        print_row(title, len(rows), none, untried - none, len(clear), f"{clear.mean():.0%}")


def without_velocities() -> Any:
    import gymnasium as gym

    space = gym.spaces.Box(-np.inf, np.inf, (2,))
    return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda x: x[::2], space)


def memory(arguments: argparse.Namespace) -> None:
    """RecurrentPPO learns CartPole without its velocities, and is valued from two other logs."""
    from sb3_contrib import RecurrentPPO

    print_header("Seed", "Log", "Truth", "Estimate", "Interval", "Status", "With its memory wiped")
    for seed in arguments.seeds:
        sizes = {"lstm_hidden_size": 32, "net_arch": [32]}
        settings = {
            "n_steps": 256,
            "batch_size": 256,
            "learning_rate": 3e-3,
            "policy_kwargs": sizes,
        }
        model = RecurrentPPO("MlpLstmPolicy", without_velocities(), seed=seed, **settings)
        model.learn(arguments.steps)
        run = partial(collect, without_velocities, max_steps=500, workers=1)
        truth = tdformer.evaluate(run(model, episodes=300, seed=999).log, GAMMA, horizon=500)
        for title, policy, noise in (("its own, 30% random", model, 0.3), ("random", "random", 0)):
            log = run(policy, noise=noise, episodes=300, seed=seed).log
            fitted = tdformer.fit(log, GAMMA)
            found = fitted.evaluate(model)
            wiped = fitted.evaluate(lambda x, model=model: model.predict(x, deterministic=True)[0])
            true = f"{truth.value:.1f} ± {np.ptp(truth.interval) / 2:.1f}"
            ends, codes = (
                "{:.1f} to {:.1f}".format(*found.interval),
                [x.code for x in found.warnings],
            )
            print_row(
                seed,
                title,
                true,
                f"{found.value:.1f}",
                ends,
                ", ".join(codes) or "ok",
                f"{wiped.value:.1f}",
            )


def main() -> None:
    parts = {
        x.__name__.replace("_", "-"): x for x in (generated, snapshots, crashes, more_data, memory)
    }
    logs = [name for name in MAKERS if name.partition("-")[0] in _TASKS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--processes", type=int, default=100)
    parser.add_argument("--first", type=int, default=FIRST_PUBLISHED, help="the first seed")
    parser.add_argument(
        "--repeats", type=int, default=2, help="fresh logs of the size that is needed"
    )
    parser.add_argument("--only", nargs="+", choices=logs, default=logs)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--steps", type=int, default=15_000, help="of RecurrentPPO's training")
    parser.add_argument("--timed", type=int, default=0, help="logs to also time with no outcomes")
    parser.add_argument("--run", help="a name under which to cache answers, and to resume")
    arguments = parser.parse_args()
    if arguments.timed:  # so that no time includes the imports
        tdformer.evaluate((first := WithOutcomes(0)).loaded(), first.gamma)
    parts[arguments.part](arguments)


if __name__ == "__main__":
    main()
