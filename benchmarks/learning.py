"""How soon the agent learns each task, beside Stable-Baselines3 with its zoo's settings.

A score is the mean return of 20 fresh episodes without exploration. Times are CPU seconds of
learning, without those episodes.
"""

import argparse
import resource
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import gymnasium as gym
import numpy as np
import torch

import tdformer
from benchmarks.cache import Arrays, cached
from benchmarks.tables import print_header, print_row
from tdformer.control.agent import planning
from tdformer.models import pretrained
from tdformer.tasks.collecting import made
from tdformer.td import Transitions
from tdformer.td.context import Context

EPISODES = 20


class Task(NamedTuple):
    """A task has the return to reach, the agent's steps for that, and the peer's settings."""

    goal: float
    steps: int
    algorithm: str = ""
    total: int = 0
    settings: dict[str, Any] = {}  # noqa: RUF012


def _dqn(rate: float, batch: int, buffer: int, every: int, steps: int, **more: Any) -> dict:
    settings = {"learning_rate": rate, "batch_size": batch, "buffer_size": buffer}
    settings |= {"train_freq": every, "gradient_steps": steps, "learning_starts": 0}
    settings |= {"target_update_interval": 250, "exploration_fraction": 0.12}
    return (
        settings | {"exploration_final_eps": 0.1, "policy_kwargs": {"net_arch": [256, 256]}} | more
    )


_PPO = {"n_steps": 32, "batch_size": 256, "gae_lambda": 0.8, "gamma": 0.98, "n_epochs": 20}
_PPO |= {"learning_rate": lambda left: 1e-3 * left, "clip_range": lambda left: 0.2 * left}
_CAR = {"learning_starts": 1000, "gamma": 0.98, "target_update_interval": 600}
_CAR |= {"exploration_fraction": 0.2, "exploration_final_eps": 0.07}
TUNED = {
    "CartPole-v1": Task(475, 2000, "PPO", 100_000, _PPO),
    "MountainCar-v0": Task(-110, 2500, "DQN", 120_000, _dqn(4e-3, 128, 10_000, 16, 8, **_CAR)),
    "Acrobot-v1": Task(-100, 3000, "DQN", 100_000, _dqn(6.3e-4, 128, 50_000, 4, -1)),
    "Pendulum-v1": Task(-200, 1200, "SAC", 20_000, {"learning_rate": 1e-3}),
    "LunarLander-v3": Task(150, 20_000, "DQN", 100_000, _dqn(6.3e-4, 128, 50_000, 4, -1)),
}
# The goals are Gymnasium's thresholds. MetaWorld has none.
OTHERS = {
    "InvertedPendulum-v5": Task(950, 1500),
    "InvertedDoublePendulum-v5": Task(9100, 2000),
    "MountainCarContinuous-v0": Task(90, 2500),
    "Reacher-v5": Task(-3.75, 2000),
    "FrozenLake-v1": Task(0.7, 10_000),
    "CliffWalking-v1": Task(-13, 1000),
    "reach-v3": Task(np.inf, 2500),
    "button-press-v3": Task(np.inf, 2500),
}
# Each shows only some columns of another task's observation.
HIDDEN = {"CartPole-positions": ("CartPole-v1", [0, 2]), "Pendulum-angle": ("Pendulum-v1", [0, 1])}
TASKS = TUNED | OTHERS | {"CartPole-positions": Task(475, 1500), "Pendulum-angle": Task(-200, 1000)}


def make_task(name: str) -> gym.Env:
    if name not in HIDDEN:
        return made(name)
    whole, shown = HIDDEN[name]
    env = made(whole)
    space = gym.spaces.Box(env.observation_space.low[shown], env.observation_space.high[shown])
    return gym.wrappers.TransformObservation(env, lambda x: x[shown], space)


def score(name: str, policy: Callable[[np.ndarray, Any], tuple[np.ndarray, Any]]) -> float:
    """The policy has a memory. Episodes run side by side, unless each needs a robot of its own."""
    width = 1 if name.islower() else EPISODES
    envs = [make_task(name) for _ in range(width)]
    total = 0.0
    for first in range(10_000, 10_000 + EPISODES, width):
        observations = np.array([env.reset(seed=first + i)[0] for i, env in enumerate(envs)])
        running, memory = set(range(width)), None
        while running:
            actions, memory = policy(observations, memory)
            for i in sorted(running):
                observations[i], reward, terminated, truncated, _ = envs[i].step(actions[i])
                total += float(reward)
                if terminated or truncated:
                    running.remove(i)
    return total / EPISODES


def by_agent(name: str, seed: int, marks: list[float]) -> Arrays:
    """It is scored at those multiples of the task's steps. Its time includes settling a policy."""
    env, rows, done, seconds = make_task(name), [], 0, 0.0
    agent = tdformer.Agent(env.observation_space, env.action_space, seed=seed)
    for steps in (round(x * TASKS[name].steps) for x in marks):
        start = time.process_time()
        agent.learn(env, steps - done)
        agent.act(observation := env.reset()[0], explore=False)
        done, seconds = steps, seconds + time.process_time() - start
        rows.append((steps, score(name, agent.with_memory), seconds))
    start = time.process_time()
    for _ in range(200):
        agent.act(observation, explore=False)
    return {"curve": np.array(rows), "acting": np.array((time.process_time() - start) / 200)}


@contextmanager
def pretrained_kernel() -> Iterator[None]:
    """Let the pretrained model set V's metric from the imagined tokens, in place of V's slopes."""
    imagine_tokens, head_over = planning.imagine_tokens, planning.head_over
    model, latest = pretrained(), []

    def recorded(plan: Any, world: Any, *rest: Any) -> Any:
        tokens, positions = imagine_tokens(plan, world, *rest)
        latest[:] = plan, world, tokens
        return tokens, positions

    def set_in_context(states: torch.Tensor, _: torch.Tensor, **options: Any) -> Any:
        plan, world, tokens = latest
        rewards = torch.column_stack([tokens.rewards, world.visited.novelty(states)])
        rewards = rewards @ plan.values.mixture
        task = Transitions(states, rewards, tokens.next_states, tokens.discounts)
        context, counts = Context.of(task.to(torch.float64), folds=5)
        with torch.no_grad():
            *_, last = model._blocks(context, counts, context.states, 100, options["rng"])
        return head_over(states, last.heads.metric, **options)

    with mock.patch.multiple(planning, imagine_tokens=recorded, head_over=set_in_context):
        yield


def long_run(name: str) -> None:
    """Print the time of a step, planning included, and the peak memory, as the context grows."""
    env = make_task(name)
    agent = tdformer.Agent(env.observation_space, env.action_space)
    print_header("Steps", "A step (ms)", "Peak (GB)", "Score")
    for done in range(20_000, 100_001, 20_000):
        start = time.process_time()
        agent.learn(env, 20_000)
        seconds, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF)
        figures = f"{seconds / 20:.2f}", f"{peak.ru_maxrss * 1024 / 1e9:.2f}"
        print_row(f"{done:,}", *figures, f"{score(name, agent.with_memory):.4g}")


def by_peer(name: str, seed: int) -> Arrays:
    """It is scored 40 times over the zoo's budget, and stops when it first reaches the goal."""
    import stable_baselines3 as baselines
    from stable_baselines3.common.env_util import make_vec_env

    task, rows, clock = TASKS[name], [], [time.process_time()]
    env = make_vec_env(name, 8, seed) if task.algorithm == "PPO" else gym.make(name)
    model = getattr(baselines, task.algorithm)("MlpPolicy", env, seed=seed, **task.settings)

    def goes_on(*_: Any) -> bool:
        if model.num_timesteps < (len(rows) + 1) * task.total / 40:
            return True
        seconds = time.process_time() - clock[0]
        found = score(name, lambda states, _: model.predict(states, deterministic=True))
        rows.append((model.num_timesteps, found, seconds))
        clock[0] = time.process_time() - seconds
        return found < task.goal

    model.learn(task.total, goes_on)
    return {"curve": np.array(rows)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("learner", choices=["agent", "pretrained-kernel", "peer", "long-run"])
    parser.add_argument("--only", nargs="+", choices=TASKS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[10, 11, 12, 13, 14])
    parser.add_argument("--marks", type=float, nargs="+", default=[0.5, 1, 2])
    parser.add_argument("--run", help="a name under which to cache answers, and to resume")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.learner == "long-run":
        long_run((arguments.only or ["Pendulum-v1"])[0])
        return
    is_agent = arguments.learner != "peer"
    print_header("Task", "Goal", "Seed", "Score, by steps", "Seconds", "Acting (ms)")
    for name in arguments.only or (TASKS if is_agent else TUNED):
        for seed in arguments.seeds:
            work = partial(by_agent, marks=arguments.marks) if is_agent else by_peer
            work, key = partial(work, name, seed), f"learning-{arguments.learner}-{name}-{seed}"
            with pretrained_kernel() if arguments.learner == "pretrained-kernel" else nullcontext():
                found = cached(f"{key}-{arguments.run}", work) if arguments.run else work()
            curve = found["curve"][0 if is_agent else -1 :]
            scores = ", ".join(f"{steps:.0f}: {x:.4g}" for steps, x, _ in curve)
            seconds = ", ".join(f"{x:.0f}" for x in curve[:, 2])
            acting = f"{1000 * found['acting']:.2f}" if is_agent else ""
            print_row(name, TASKS[name].goal, seed, scores, seconds, acting)


if __name__ == "__main__":
    main()
