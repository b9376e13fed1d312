"""Affine maps and sets, which attributes hold as text. A map's inputs are its dimensions, then its symbols."""

import operator
import re
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from passlens.compiler.errors import InvalidIR

_MAP = re.compile(r"(?:affine_(?:map|set)\s*<)?\s*\(([^()]*)\)\s*(?:\[([^\]]*)\])?\s*(?:->|:)\s*\((.*)\)\s*>?", re.S)
_TOKEN = re.compile(r"\d{1,19}|[A-Za-z_][\w$.]*|[<>=]=|\S")
_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "floordiv": operator.floordiv,
    "ceildiv": lambda a, b: -(-a // b),
    "mod": operator.mod,
    ">=": operator.ge,
    "<=": operator.le,
    "==": operator.eq,
}
_LEVELS = ((">=", "<=", "=="), ("+", "-"), ("*", "floordiv", "ceildiv", "mod"))


class AffineInput(NamedTuple):
    position: int


class AffineBinary(NamedTuple):
    operator: str
    left: "Expression"
    right: "Expression"


type Expression = int | AffineInput | AffineBinary
type LinearForm = dict[Hashable, int]
"""The coefficient of each term; the key None holds the constant."""


def _evaluate_expression(expression: Expression, inputs: Sequence[Any]) -> Any:
    """Return the value of `expression` at `inputs`, which are numbers or arrays."""
    if isinstance(expression, AffineBinary):
        left, right = _evaluate_expression(expression.left, inputs), _evaluate_expression(expression.right, inputs)
        return _OPERATORS[expression.operator](left, right)
    return inputs[expression.position] if isinstance(expression, AffineInput) else expression


def combine_linear_forms(symbol: str, left: LinearForm | None, right: LinearForm | None) -> LinearForm | None:
    """Return `left` `symbol` `right` for the operator `symbol`, or None if the result is not linear."""
    if left is None or right is None:
        return None
    if symbol in ("+", "-"):
        return {term: _OPERATORS[symbol](left.get(term, 0), right.get(term, 0)) for term in {*left, *right}}
    factor, other = (left, right) if left.keys() == {None} else (right, left)
    return {term: n * factor[None] for term, n in other.items()} if symbol == "*" and factor.keys() == {None} else None


def to_linear_form(expression: Expression, inputs: Sequence[LinearForm | None]) -> LinearForm | None:
    """Return the linear form of `expression`, given those of its `inputs`, or None if it is not linear."""
    if isinstance(expression, AffineBinary):
        return combine_linear_forms(expression.operator, *(to_linear_form(side, inputs) for side in expression[1:]))
    return inputs[expression.position] if isinstance(expression, AffineInput) else {None: expression}


class AffineMap(NamedTuple):
    arity: int
    results: tuple[Expression, ...]

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        return [_evaluate_expression(result, inputs) for result in self.results]


def _parse_expression(tokens: list[str], names: Sequence[str], level: int = 0) -> Expression:
    """Parse an expression at precedence `level`, popping from `tokens`, which are in reverse order."""
    if level < len(_LEVELS):
        left = _parse_expression(tokens, names, level + 1)
        while tokens[-1] in _LEVELS[level]:
            left = AffineBinary(tokens.pop(), left, _parse_expression(tokens, names, level + 1))
            if left.operator in _LEVELS[-1][1:] and left.right == 0:
                raise ValueError
        return left
    token = tokens.pop()
    if token == "-":
        return AffineBinary("-", 0, _parse_expression(tokens, names, level))
    if token == "(":
        inner = _parse_expression(tokens, names)
        if tokens.pop() != ")":
            raise ValueError
        return inner
    return AffineInput(names.index(token)) if token in names else int(token)


@lru_cache(maxsize=1 << 12)
def parse_affine_map(text: str) -> AffineMap:
    """Parse the affine map or integer set `text`, or raise InvalidIR."""
    try:
        if (match := _MAP.fullmatch(text.strip())) is None:
            raise ValueError
        names = f"{match[1]},{match[2] or ''}".replace(",", " ").split()
        tokens, results = [",", *reversed(_TOKEN.findall(match[3]))], []
        while len(tokens) > 1:
            results.append(_parse_expression(tokens, names))
            if tokens.pop() != ",":
                raise ValueError
    except (ValueError, IndexError):
        raise InvalidIR(f"cannot read the affine map {text[:200]}") from None
    return AffineMap(len(names), tuple(results))


@lru_cache(maxsize=1 << 12)
def parse_affine_maps(text: str) -> tuple[AffineMap, ...]:
    """Parse each affine map in the array attribute `text`."""
    return tuple(parse_affine_map(part.strip().rstrip(",]")) for part in re.split(r"affine_map\s*<", text)[1:])


def format_affine_map(arity: int, results: Sequence[str]) -> str:
    """Return the text of the map from `arity` dimensions d0, d1, ... to the expressions `results`."""
    return f"affine_map<({', '.join(f'd{n}' for n in range(arity))}) -> ({', '.join(results)})>"
