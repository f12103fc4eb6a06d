"""What a formula may say, and its value on arrays. No part of it is run as Python."""

import ast
import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import lru_cache, reduce
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from simpleeval import InvalidExpression, SimpleEval

from tdformer.logs.columns import Floats
from tdformer.logs.columns.table import canonical
from tdformer.support.messages import listed, quoted

_LONGEST = 2000
_WORDS = ("and", "or", "not", "if", "else", "in", "True", "False")
_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"
_SIGN_OF_A_FORMULA = re.compile(r"[-+*/%<>=(`^&|]|\b(and|or|not|if|in)\b")
_TYPOGRAPHY = str.maketrans(
    {"−": "-", "×": "*", "≤": "<=", "≥": ">=", "≠": "!=", "\n": " ", "\t": " ", "\xa0": " "}
)


def _of_numbers(function: Callable[..., Any], count: int) -> Callable[..., Any]:
    """NumPy would take a further argument for the place to write to."""

    def called(*arguments: Any) -> Any:
        if len(arguments) != count:
            raise TypeError
        return function(*arguments)

    return called


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{
        name: _of_numbers(getattr(np, name), 1)
        for name in ("abs", "sqrt", "exp", "log", "log10", "sin", "cos", "tanh", "sign")
    },
    **{name: _of_numbers(getattr(np, name), 1) for name in ("floor", "ceil", "round")},
    "min": lambda first, second, *more: reduce(np.minimum, (first, second, *more)),
    "max": lambda first, second, *more: reduce(np.maximum, (first, second, *more)),
    "clip": _of_numbers(np.clip, 3),
    "where": _of_numbers(lambda test, yes, no: np.where(_is_true(test), yes, no), 3),
}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.Pow: np.power,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
    ast.Not: lambda x: 1.0 - _is_true(x),
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
    ast.In: lambda x, choices: reduce(np.logical_or, (np.equal(x, each) for each in choices)),
    ast.NotIn: lambda x, choices: ~_OPERATORS[ast.In](x, choices),
}
_SYNTAX = (
    ast.Name, ast.Load, ast.Constant, ast.UnaryOp, ast.BinOp, ast.BoolOp, ast.And, ast.Or,
    ast.Compare, ast.IfExp, ast.Call, ast.Tuple, ast.List, *_OPERATORS,
)  # fmt: skip
_ALLOWED = (
    "Use columns, numbers, labels in quotes, + - * / ** %, comparisons, and, or, not, in, and the "
    f"functions {', '.join(_FUNCTIONS)}"
)


class FormulaError(ValueError):
    """Its arguments are a cause, which goes on from "the formula", and a remedy."""


def looks_like_formula(text: str) -> bool:
    """Tell a formula from a column's name that is only misspelt."""
    return bool(_SIGN_OF_A_FORMULA.search(text.translate(_TYPOGRAPHY)))


def columns_in(text: str, names: Sequence[str]) -> tuple[str, ...]:
    """Return those of the `names` that a formula reads."""
    return _with_placeholders(text, names)[1]


@dataclass(frozen=True)
class Expression:
    """An expression is a parsed formula. Its variable `_i` stands for `columns[i]`."""

    tree: ast.expr
    columns: tuple[str, ...]
    evaluator: "_OnArrays"

    @property
    def is_flag(self) -> bool:
        is_negation = isinstance(self.tree, ast.UnaryOp) and isinstance(self.tree.op, ast.Not)
        return is_negation or isinstance(self.tree, ast.Compare | ast.BoolOp)

    @property
    def labels(self) -> list[str]:
        constants = (x.value for x in ast.walk(self.tree) if isinstance(x, ast.Constant))
        return [x for x in constants if isinstance(x, str)]

    def value(self, cells: Sequence[NDArray[Any]]) -> Floats:
        """Return the value in each row, (N,), from the cells (N,) of each of the `columns`."""
        try:
            found = np.asarray(self.evaluator.value(self.tree, cells))
            if found.dtype.kind != "f" or found.shape != cells[0].shape:
                raise TypeError
        except (TypeError, ValueError, InvalidExpression, RecursionError) as error:
            raise FormulaError(
                "mixes text with numbers, or gives a function the wrong arguments",
                "Compare a text column with a label in quotes, as in mode == 'heat', and a "
                "numeric one with a number",
            ) from error
        return found


@lru_cache(maxsize=256)
def parsed(text: str, names: tuple[str, ...]) -> Expression:
    """Parse a formula in the columns of those `names`."""
    source, columns = _with_placeholders(text, names)
    try:
        tree = ast.parse(source.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise FormulaError(
            "cannot be parsed", "Check its brackets and operators, and compare with =="
        ) from error
    for node in ast.walk(tree):
        if isinstance(node, ast.BitXor):
            raise FormulaError("has ^", "Write a power as x**2")
        if isinstance(node, ast.BitAnd | ast.BitOr | ast.Invert):
            raise FormulaError("has &, | or ~", "Write and, or and not")
        if not isinstance(node, _SYNTAX):
            raise FormulaError("has an operation that formulas lack", _ALLOWED)
    if not columns:
        raise FormulaError("names no column", "Write it in the state's and the action's columns")
    return Expression(tree, columns, _OnArrays())


def _with_placeholders(text: str, names: Sequence[str]) -> tuple[str, tuple[str, ...]]:
    """Put `_0`, `_1` and so on in place of columns, whose names need not be Python's.

    A name such as `Flow (kg/s)` is known by its spelling, and the longest one wins.
    """
    if len(text) > _LONGEST:
        raise FormulaError(f"has over {_LONGEST:,} characters", "Shorten it")
    text = text.translate(_TYPOGRAPHY)
    unusual = [x for x in names if x.lower() in text.lower() and _needs_no_backticks(x)]
    spelled_out = "|".join(map(re.escape, sorted(unusual, key=len, reverse=True))) or "(?!)"
    token = re.compile(
        rf"`(?P<quoted>[^`]+)`|(?P<unusual>(?i:{spelled_out}))(?!(?<=\w)\w)"
        rf"""|'[^']*'|"[^"]*"|{_NUMBER}|(?P<word>[^\W\d][\w.]*)(?P<call>\s*\()?|(?P<comment>#)"""
    )
    columns: list[str] = []

    def placeholder(match: re.Match[str]) -> str:
        if match["comment"]:
            raise FormulaError("has # outside a column's name", _ALLOWED)
        name = match["quoted"] or match["unusual"] or match["word"]
        if not name or match["word"] in _WORDS:
            return match[0]
        if match["call"]:
            if name.lower() not in _FUNCTIONS:
                hint = _hint(text, names) or _hint(name, list(_FUNCTIONS))
                raise FormulaError(f"has {quoted(name)}, which is no function{hint}", _ALLOWED)
            return match[0].lower()
        if (column := _column(name, text, names)) not in columns:
            columns.append(column)
        return f" _{columns.index(column)} "

    return token.sub(placeholder, text), tuple(columns)


def _needs_no_backticks(name: str) -> bool:
    """Tell whether a name is no single word, and yet cannot be taken for a number or a sign."""
    return not name.isidentifier() and bool(re.search(r"[^\W\d]", re.sub(_NUMBER, "", name)))


def _column(name: str, text: str, names: Sequence[str]) -> str:
    if name in names:
        return name
    if len(alike := [x for x in names if canonical(x) == canonical(name)]) == 1:
        return alike[0]
    hint = _hint(name, names) or _hint(text, names)
    raise FormulaError(
        f"has {quoted(name)}, which is no column{hint}",
        f"Put a label in quotes. The columns are {listed(names)}",
    )


def _hint(name: str, known: Sequence[str]) -> str:
    close = get_close_matches(name, known, n=1)
    return f" (did you mean {quoted(close[0])}?)" if close else ""


def _is_true(value: Any) -> Any:
    return np.not_equal(value, 0.0)


class _OnArrays(SimpleEval):  # type: ignore[misc]
    """Logic works row by row, and gives 0.0 or 1.0. Every number is a float, so none grows huge."""

    def __init__(self) -> None:
        super().__init__(operators=_OPERATORS, functions=_FUNCTIONS, names={})
        self._lock = threading.Lock()
        inherited = (ast.Name, ast.UnaryOp, ast.BinOp, ast.Call)
        self.nodes: dict[type, Any] = {kind: self.nodes[kind] for kind in inherited} | {
            ast.Constant: self._constant,
            ast.BoolOp: self._logic,
            ast.Compare: self._comparison,
            ast.IfExp: self._choice,
        }

    def value(self, tree: ast.expr, cells: Sequence[NDArray[Any]]) -> Any:
        with self._lock, np.errstate(all="ignore"):
            self.names = {f"_{i}": column for i, column in enumerate(cells)}
            try:
                return self._eval(tree)
            finally:
                self.names = {}

    def _constant(self, node: Any) -> Any:
        return np.str_(node.value) if isinstance(node.value, str) else np.float64(str(+node.value))

    def _logic(self, node: ast.BoolOp) -> Any:
        join = np.logical_and if isinstance(node.op, ast.And) else np.logical_or
        return 1.0 * reduce(join, (_is_true(self._eval(part)) for part in node.values))

    def _comparison(self, node: ast.Compare) -> Any:
        sides = pairwise(map(self._side, (node.left, *node.comparators)))
        holds = (_OPERATORS[type(op)](*pair) for op, pair in zip(node.ops, sides, strict=True))
        return 1.0 * reduce(np.logical_and, holds)

    def _side(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Tuple | ast.List):
            return [self._eval(choice) for choice in node.elts]
        return self._eval(node)

    def _choice(self, node: ast.IfExp) -> Any:
        return _FUNCTIONS["where"](*map(self._eval, (node.test, node.body, node.orelse)))
