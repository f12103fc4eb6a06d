"""Tell a formula from a column's name, and find the columns that it reads."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from tdformer.logs.columns.table import Columns, canonical
from tdformer.logs.formulas.language import FormulaError, columns_in, looks_like_formula
from tdformer.support.messages import listed, option, quoted

ACTION = "action"  # in a formula, whatever the action's column is called


def is_formula(columns: Columns, text: str) -> bool:
    is_column = text in columns.aliases or canonical(text) in map(canonical, columns.names)
    return not is_column and looks_like_formula(text)


@contextmanager
def refusing(columns: Columns, text: str) -> Iterator[None]:
    """Report a fault of that formula as one of the log."""
    try:
        yield
    except FormulaError as error:
        cause, remedy = error.args
        columns.refuse(f"there is no column {quoted(text)}, and as a formula it {cause}", remedy)


def columns_read(
    columns: Columns, formulas: Mapping[int, str], action: Sequence[str]
) -> dict[str, str]:
    """Return the columns that formulas read beside the action, each with a formula that does."""
    names = list(columns.names)
    own = set(action)
    if action and ACTION not in map(canonical, names):
        names.append(ACTION)
        own.add(ACTION)
    found: dict[str, str] = {}
    for text in formulas.values():
        with refusing(columns, text):
            found |= {name: text for name in columns_in(text, names) if name not in own}
    return found


def require_in_state(columns: Columns, read: Mapping[str, str], state: Sequence[str]) -> None:
    for name, text in read.items():
        if name not in state:
            columns.refuse(
                f"the formula {quoted(text)} has {quoted(name)}, which is neither in the state "
                f"({listed(state)}) nor the action",
                f"Add it to {option('state')} if it is known before the action. If not, work the "
                "formula out in a column of the log, and name that",
            )
