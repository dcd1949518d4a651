"""A calculator that is safe with whatever a model writes: it walks the syntax tree itself."""

import ast
import math
import operator

MAX_LENGTH = 200
MAX_DIGITS = 100
OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}


def calculator(expression: str) -> str:
    """Evaluates arithmetic.

    Args:
        expression: Numbers with + - * / // % ** and brackets.
    """
    if len(expression) > MAX_LENGTH:
        raise ValueError(f"an expression may have at most {MAX_LENGTH} characters")
    try:
        value = _evaluate(ast.parse(expression.strip(), mode="eval").body)
    except SyntaxError as error:
        raise ValueError(f"this is not arithmetic: {error.msg}") from None
    return str(value) if isinstance(value, int) else f"{value:.15g}"


def _evaluate(node: ast.expr) -> int | float:
    match node:
        case ast.Constant(value) if type(value) in (int, float):
            result = value
        case ast.UnaryOp(op, operand) if type(op) in OPERATORS:
            result = OPERATORS[type(op)](_evaluate(operand))
        case ast.BinOp(left, op, right) if type(op) in OPERATORS:
            a, b = _evaluate(left), _evaluate(right)
            # Judged beforehand: no deadline can interrupt Python inside one huge power.
            if isinstance(op, ast.Pow) and a and b * math.log10(abs(a)) > MAX_DIGITS:
                raise ValueError("the result is too large")
            result = OPERATORS[type(op)](a, b)
        case _:
            raise ValueError(f"{ast.unparse(node)} is not arithmetic")
    if isinstance(result, complex):
        raise ValueError("the result is not a real number")
    if abs(result) > 10**MAX_DIGITS:
        raise ValueError("the result is too large")
    return result
