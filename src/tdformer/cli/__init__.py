"""The command line. It parses, calls the library and prints. Heavy imports wait for a command."""

import sys
from typing import Annotated

import typer

import tdformer
from tdformer.cli.collecting import collect
from tdformer.cli.deciding import compare, demo, improve
from tdformer.cli.evaluating import evaluate, fit, predict, update
from tdformer.cli.inspecting import inspect
from tdformer.cli.learning import learn
from tdformer.cli.modelling import backtest, simulate
from tdformer.cli.pretraining import pretrain
from tdformer.cli.studying import study
from tdformer.cli.tuning import tune
from tdformer.support.messages import ClusterError, InputError, printable

_NO_MEMORY = "There is not enough memory. Use fewer rows, state columns, tasks or seeds."

# Importing Rich to draw the help would take longer than all the rest of it.
app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (
    evaluate,
    fit,
    update,
    inspect,
    compare,
    improve,
    tune,
    predict,
    simulate,
    backtest,
    learn,
    demo,
    collect,
    pretrain,
    study,
):
    # Left to itself, the list of commands cuts each summary off at the end of a line.
    app.command(short_help=str(command.__doc__).partition("\n")[0])(command)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"tdformer {tdformer.__version__}")
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Which policy to run and what it is worth, from logged trajectories, with nothing to tune."""


def main() -> None:
    try:
        app(prog_name="tdformer")
    except InputError as error:
        _fail(str(error), 2)
    except ClusterError as error:
        _fail(str(error), 1)
    except OSError as error:
        _fail(f"{error}. Check the path, its permissions and the free space on its disk.", 1)
    except MemoryError:
        _fail(_NO_MEMORY, 1)
    except RuntimeError as error:
        # torch has no class of its own for this on the CPU.
        if not any(sign in str(error) for sign in ("allocate memory", "out of memory")):
            raise
        _fail(_NO_MEMORY, 1)


def _fail(message: str, status: int) -> None:
    sys.stderr.write(f"error: {printable(message)}\n")
    sys.exit(status)
