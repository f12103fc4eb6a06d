"""Work a log's formulas out on its rows."""

from dataclasses import replace

import numpy as np

from tdformer.logs.columns import Floats, Integers
from tdformer.logs.columns.actions import action_entries
from tdformer.logs.columns.roles import Roles
from tdformer.logs.columns.states import StateSchema
from tdformer.logs.columns.table import Columns, canonical
from tdformer.logs.formulas.formula import Formula, Input
from tdformer.logs.formulas.language import parsed
from tdformer.logs.formulas.naming import ACTION, refusing
from tdformer.logs.notes import Note
from tdformer.logs.options import ReadOptions
from tdformer.logs.trajectories import Trajectories
from tdformer.support.messages import quoted


def bound_formulas(
    columns: Columns, roles: Roles, options: ReadOptions, schema: StateSchema
) -> dict[int, Formula]:
    """Return the formulas by amount: 0 is the reward or cost, and then come the outcomes."""
    if not roles.formulas:
        return {}
    inputs = {name: Input(name, i, is_action=False) for i, name in enumerate(schema.names)}
    entries = action_entries(columns, roles.action, options.action_type)
    inputs |= {name: Input(name, i, is_action=True) for i, name in enumerate(entries)}
    if ACTION not in map(canonical, inputs):
        aliases = [f"{ACTION}[{i}]" for i in range(len(entries))]
        inputs |= {name: Input(name, i, is_action=True) for i, name in enumerate(aliases)}
        if len(entries) == 1:
            inputs[ACTION] = Input(ACTION, 0, is_action=True)

    formulas = {}
    for amount, text in roles.formulas.items():
        with refusing(columns, text):
            names = parsed(text, tuple(inputs)).columns
        formulas[amount] = Formula(text, tuple(inputs[name] for name in names))
    return formulas


def with_amounts(log: Trajectories, columns: Columns, rows: Integers) -> Trajectories:
    """Put in what the log's formulas give. `rows` has each row's place among the `columns`."""
    amounts = [log.rewards, *log._outcomes.values()]
    for amount, formula in log._origin.formulas.items():
        amounts[amount] = _on_rows(formula, log, columns, rows)
    outcomes = dict(zip(log._outcomes, amounts[1:], strict=True))
    return replace(log, rewards=amounts[0], _outcomes=outcomes)


def unseen_labels(log: Trajectories) -> list[Note]:
    """Point out a label that a formula looks for and no row has, as it may be misspelt."""
    notes = []
    for formula in log._origin.formulas.values():
        if labels := formula.expression.labels:
            cells = (x.cells(log._schema, log.observations, log.actions) for x in formula.inputs)
            seen = {x for column in cells if column.dtype.kind == "U" for x in np.unique(column)}
            notes += [Note("unseen_label", (quoted(x),)) for x in labels if x not in seen]
    return notes


def _on_rows(formula: Formula, log: Trajectories, columns: Columns, rows: Integers) -> Floats:
    with refusing(columns, formula.text):
        amounts = formula.of(log._schema, log.observations, log.actions)
    if log._censored is not None:
        amounts = np.where(log._censored, 0.0, amounts)
    if (bad := ~np.isfinite(amounts)).any():
        columns.refuse(
            f"the formula {quoted(formula.text)} gives {amounts[bad.argmax()]} in "
            f"{columns.row(int(rows[bad.argmax()]))}",
            "Keep it from dividing by 0 and from the root or logarithm of a negative number, as "
            "with max(x, 0.001)",
        )
    return amounts
