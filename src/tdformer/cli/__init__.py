"""The command line. It parses, calls the library and prints."""

import sys

from tdformer._messages import InputError, printable
from tdformer.cli.commands import app


def main() -> None:
    try:
        app(prog_name="tdformer")
    except InputError as error:
        _fail(str(error), 2)
    except OSError as error:
        _fail(f"{error}. Check the path, its permissions and the free space on its disk.", 1)
    except MemoryError:
        _fail("There is not enough memory. Use fewer rows or state columns.", 1)


def _fail(message: str, status: int) -> None:
    sys.stderr.write(f"error: {printable(message)}\n")
    sys.exit(status)
