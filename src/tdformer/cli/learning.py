"""`tdformer learn`."""

import json
import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import tdformer
from tdformer.cli import flags, printing
from tdformer.support.files import existing_file, stored_kind, writable_file, write_atomically
from tdformer.support.messages import InputError, printable, quoted
from tdformer.support.progress import working
from tdformer.support.signals import run_and_finish

if TYPE_CHECKING:
    from tdformer.control.agent.agent import Agent


def learn(
    env: Annotated[
        str, typer.Argument(help="A Gymnasium id, or a MetaWorld domain such as reach-v3.")
    ],
    steps: Annotated[int, typer.Option(min=1, help="How many to explore for.")] = 3000,
    gamma: Annotated[
        float | None, typer.Option(help="The discount, below 1.", show_default="0.99")
    ] = None,
    log: Annotated[Path | None, typer.Option(help="A log to start from.")] = None,
    resume: Annotated[Path | None, typer.Option(help="Or a saved agent to go on with.")] = None,
    save: Annotated[Path | None, typer.Option(help="Save the agent, with its steps.")] = None,
    out: Annotated[
        Path | None, typer.Option(help="Write its log: a .npz, .h5, .parquet or .csv file.")
    ] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the learning curve as a PNG.")] = None,
    baseline: Annotated[
        str | None, typer.Option(help="A policy to start from: module:function, or a file.")
    ] = None,
    max_deviation: Annotated[
        str | None,
        typer.Option(help="How far from the baseline an action may be, such as 0.5 or 0.5,2."),
    ] = None,
    unsafe: Annotated[
        str | None, typer.Option(help="A module:function that flags the states to stay out of.")
    ] = None,
    test_episodes: Annotated[
        int, typer.Option(min=0, help="Fresh ones at the end, without exploration.")
    ] = 10,
    seed: flags.Seed = 0,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace another agent that is at --save.")
    ] = False,
    as_json: flags.Json = False,
) -> None:
    """Learn a Gymnasium or MetaWorld task in context, from a few thousand steps."""
    import numpy as np

    from tdformer.tasks.collecting import made

    flags.at_most_one(log=log, resume=resume)
    flags.at_most_one(gamma=gamma, resume=resume)
    _check_outputs(log=log, resume=resume, save=save, out=out, plot=plot, overwrite=overwrite)
    flags.search_this_folder()
    guard: dict[str, Any] = {
        "baseline": None if baseline is None else flags.policy(baseline, "--baseline"),
        "max_deviation": None if max_deviation is None else _deviations(max_deviation),
        "unsafe": None if unsafe is None else flags.imported("--unsafe", unsafe),
    }
    with made(env) as task:
        with working("Reading what the agent starts from"):
            if resume:
                agent = tdformer.load_agent(resume, **guard)
            else:
                given: dict[str, Any] = guard if gamma is None else guard | {"gamma": gamma}
                spaces = task.observation_space, task.action_space
                agent = tdformer.Agent(*spaces, log=log, seed=seed, **given)
        earlier = len(agent._experience)
        origin = {"env": env, "policy": "agent", "seed": seed}
        returns = run_and_finish(
            work=partial(_explore, agent, task, steps, will_act=bool(save or test_episodes)),
            finish=partial(_keep, agent, earlier, save=save, out=out, origin=origin),
        )
        with working("Testing without exploration"):
            tests = [
                _episode(agent, task, seed=10_000 * (seed + 1) + i) for i in range(test_episodes)
            ]

    lasts = np.flatnonzero(agent._experience.table[earlier:, -2:].any(axis=1))[: len(returns)]
    ends, mean = (earlier + lasts + 1).tolist(), float(np.mean(tests)) if tests else None
    if plot:
        write_atomically(plot, _curve(env, ends, returns, earlier + steps, mean))
    summary: dict[str, Any] = {"steps": earlier + steps, "returns": returns, "ends": ends}
    summary["unsafe_steps"] = agent.unsafe_steps if unsafe else None
    if as_json:
        typer.echo(json.dumps(summary | {"test_returns": tests, "test_return": mean}))
        return
    rows = {"steps": f"{earlier + steps:,}", "episodes": len(returns)}
    rows["last returns"] = ", ".join(f"{x:.4g}" for x in returns[-5:]) or "none"
    if unsafe:
        rows["unsafe steps"] = f"{agent.unsafe_steps:,}"
    if tests:
        rows["test return"] = f"{mean:.4g}, from {min(tests):.4g} to {max(tests):.4g}"
    printing.table(rows)


def _deviations(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError as error:
        raise InputError(
            f"--max-deviation is {quoted(text)}. Give a number, or one for each column of the "
            "action, as in 0.5,2."
        ) from error


def _check_outputs(
    *,
    log: Path | None,
    resume: Path | None,
    save: Path | None,
    out: Path | None,
    plot: Path | None,
    overwrite: bool,
) -> None:
    """Before the first step, so that none is lost."""
    from tdformer.logs.formats.sources import files_of
    from tdformer.logs.formats.writing import log_destination

    taken = list(files_of(log)) if log else []
    if save:
        target = writable_file(save, taken, kind="agent")
        goes_on = resume and existing_file(resume).resolve() == target
        if stored_kind(target) and not (goes_on or overwrite):
            raise InputError(
                f"{printable(save)} holds an agent, whose steps would be lost. Go on with it by "
                "giving it as --resume too, or give another --save, or --overwrite."
            )
        taken.append(target)
    for path in filter(None, (out and log_destination(out), plot)):
        taken.append(writable_file(path, taken))
    for path in filter(None, (save, out)):
        if not os.access(path.expanduser().resolve().parent, os.W_OK):
            raise InputError(f"Cannot write to the folder of {printable(path)}. Give another.")
    if plot and plot.suffix.lower() != ".png":
        raise InputError("The learning curve is a PNG. Give --plot a name that ends in .png.")


def _explore(agent: "Agent", task: Any, steps: int, will_act: bool) -> list[float]:
    returns = agent.learn(task, steps, progress=True)
    if will_act:
        with working("Planning"):
            agent._learner.settle()
    return returns


def _keep(
    agent: "Agent", earlier: int, *, save: Path | None, out: Path | None, origin: dict[str, Any]
) -> None:
    """Write each file even if the other fails. It plans no more, since time may be short."""
    from tdformer.logs.formats.writing import write_log

    steps = len(agent._experience)
    try:
        if save and steps > earlier:
            agent._write(save)
    finally:
        if out and steps:
            write_log(out, agent._arrays(), origin)


def _episode(agent: "Agent", task: Any, seed: int) -> float:
    import numpy as np

    agent.reset()
    observation, total, is_over = task.reset(seed=seed)[0], 0.0, False
    while not is_over:
        observation, reward, *flags, _ = task.step(agent.act(observation, explore=False))
        total, is_over = total + np.asarray(reward).item(), any(flags)
    return total


def _curve(
    env: str, ends: list[int], returns: list[float], steps: int, mean: float | None
) -> bytes:
    from tdformer.report.figures import as_png, panels

    figure, (panel,) = panels(1)
    figure.set_figwidth(6)
    panel.plot(ends, returns, marker=".", label="each episode, while exploring")
    if mean is not None:
        panel.plot(steps, mean, "*", markersize=11, label="fresh episodes at the end, mean")
    panel.set(xlabel="Steps", ylabel="Return", xlim=(0, None))
    panel.set_title(env, fontsize="medium", parse_math=False)
    panel.legend(frameon=False, fontsize="small")
    return as_png(figure)
