"""`tdformer evaluate`, `predict` and `demo`."""

import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

import tdformer
from tdformer._files import writable_file
from tdformer._messages import InputError, printable
from tdformer.cli import printing
from tdformer.cli.flags import Json, Seed

_DEMO_GAMMA, _DEMO_EPISODES, _DEMO_TRUTH_EPISODES = 0.99, 100, 20_000


def _column(meaning: str, metavar: str = "COLUMN") -> Any:
    return typer.Option(help=meaning, metavar=metavar, rich_help_panel="Reading the log")


def evaluate(
    log: Annotated[Path, typer.Argument(help="A CSV, Parquet, .npz or HDF5 file.")],
    gamma: Annotated[float, typer.Option(help="The discount per step, from 0 to 1.")],
    horizon: Annotated[int | None, typer.Option(help="Count this many steps only.")] = None,
    confidence: Annotated[float, typer.Option(help="The level of the interval.")] = 0.95,
    start_states: Annotated[
        Path | None, typer.Option(help="A file of states to start from, in place of the log's.")
    ] = None,
    method: Annotated[
        str, typer.Option(help="auto, or layer by layer: softmax, softmax-backup, cot, kernel.")
    ] = "auto",
    depth: Annotated[int | None, typer.Option(help="The layers of such a method.")] = None,
    weights: Annotated[Path | None, typer.Option(help="A checkpoint from `pretrain`.")] = None,
    seed: Seed = 0,
    save: Annotated[
        Path | None, typer.Option(help="Save the result for `predict`. It holds logged states.")
    ] = None,
    as_json: Json = False,
    state: Annotated[str | None, _column("The state's columns.", "A,B,...")] = None,
    action: Annotated[str | None, _column("The action's columns.", "A,B,...")] = None,
    reward: Annotated[str | None, _column("The reward for leaving the row's state.")] = None,
    episode: Annotated[str | None, _column("The episode's id.")] = None,
    step: Annotated[str | None, _column("Orders the rows of an episode.")] = None,
    next_state: Annotated[str | None, _column("The next state's columns.", "A,B,...")] = None,
    terminated: Annotated[str | None, _column("True where an episode ended by itself.")] = None,
    truncated: Annotated[str | None, _column("True where an episode was cut off.")] = None,
    group: Annotated[str | None, _column("The independent unit, such as a patient.")] = None,
    action_type: Annotated[str | None, _column("discrete or continuous.", "TYPE")] = None,
    ends: Annotated[
        str | None, _column("How every episode ends: terminated or truncated.", "HOW")
    ] = None,
    time_limit: Annotated[int | None, _column("Episodes this long were cut off.", "STEPS")] = None,
) -> None:
    """Estimate the value of the policy that made a log, with an interval."""
    if save is not None:
        _check_destination(save, inputs=[log, start_states, weights])
    choices: dict[str, Any] = {"action_type": action_type, "ends": ends}  # `load` checks them
    trajectories = tdformer.load(
        log,
        state=_names(state),
        action=_names(action),
        reward=reward,
        episode=episode,
        step=step,
        next_state=_names(next_state),
        terminated=terminated,
        truncated=truncated,
        group=group,
        time_limit=time_limit,
        **choices,
    )
    with printing.working(f"Evaluating {trajectories.transitions:,} transitions"):
        result = tdformer.evaluate(
            trajectories,
            gamma,
            horizon=horizon,
            confidence=confidence,
            start_states=start_states,
            method=method,
            depth=depth,
            weights=weights,
            seed=seed,
        )
    printing.result(result, as_json, own_starts=start_states is not None)
    if result.status == "failed":
        raise typer.Exit(1)
    if save is not None:
        result.save(save)


def predict(
    model: Annotated[Path, typer.Argument(help="A file from `evaluate --save`.")],
    states: Annotated[Path, typer.Argument(help="A CSV, Parquet, .npy, .npz or HDF5 file.")],
    as_json: Json = False,
) -> None:
    """Print the value of each state, in the order given."""
    result = tdformer.load_result(model)
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        values = result.predict(states)
    unseen = [tdformer.Caveat("unseen_states", str(warning.message)) for warning in caught]
    printing.values(values.tolist(), result.warnings + unseen, as_json)


def demo(seed: Seed = 0, as_json: Json = False) -> None:
    """Log a CartPole policy, evaluate the log, and compare with the simulated truth."""
    with printing.working("Logging CartPole episodes and evaluating them"):
        from tdformer.tasks import cartpole

        result = tdformer.evaluate(cartpole.roll_out(_DEMO_EPISODES, seed), _DEMO_GAMMA, seed=seed)
        truth, error = cartpole.simulated_value(_DEMO_GAMMA, _DEMO_TRUTH_EPISODES, seed)
    printing.demo(result, truth, error, _DEMO_TRUTH_EPISODES, as_json)


def _names(text: str | None) -> list[str] | None:
    return None if text is None else [name.strip() for name in text.split(",") if name.strip()]


def _check_destination(path: Path, inputs: list[Path | None]) -> None:
    """Before the work, so that none is lost, and no input is overwritten."""
    target = writable_file(path)
    if any(source and source.expanduser().resolve() == target for source in inputs):
        raise InputError(f"--save would overwrite the input {printable(path)}. Give another name.")
