"""Refuses trees that are well-formed but mean nothing, in Prometheus's words."""

from promlake.model.labels import METRIC_NAME

from .functions import AGGREGATIONS, FUNCTIONS, ValueType
from .lexer import ParseError
from .literals import quote
from .nodes import (
    COMPARISON_OPERATORS,
    SET_OPERATORS,
    TRIM_OPERATORS,
    Aggregate,
    Binary,
    Call,
    Cardinality,
    Expr,
    Subquery,
    Unary,
    VectorSelector,
    children,
)

_OPERAND_TYPES = (ValueType.SCALAR, ValueType.VECTOR)


def check_types(expr: Expr) -> None:
    if isinstance(expr, Call):
        _check_call(expr)
    elif isinstance(expr, Aggregate):
        _expect(expr.expr, ValueType.VECTOR, "aggregation expression")
        if expr.param is not None and (wanted := AGGREGATIONS[expr.op]) is not None:
            _expect(expr.param, wanted, "aggregation parameter")
    else:
        for child in children(expr):
            check_types(child)
    match expr:
        case VectorSelector():
            _check_selector(expr)
        case Binary():
            _check_binary(expr)
        case Unary() if expr.type not in _OPERAND_TYPES:
            raise ParseError(
                expr.position,
                "unary expression only allowed on expressions of type scalar or instant vector, "
                f'got "{expr.type.description}"',
            )
        case Subquery() if expr.expr.type is not ValueType.VECTOR:
            raise ParseError(
                expr.position, f"subquery is only allowed on instant vector, got {expr.expr.type} instead"
            )


def _expect(expr: Expr, wanted: ValueType, context: str) -> None:
    check_types(expr)
    if expr.type is not wanted:
        raise ParseError(
            expr.position, f"expected type {wanted.description} in {context}, got {expr.type.description}"
        )


def _check_selector(selector: VectorSelector) -> None:
    if selector.name:
        for matcher in selector.matchers[:-1]:
            if matcher.name == METRIC_NAME:
                names = f"{quote(selector.name[:200])} or {quote(matcher.value[:200])}"
                raise ParseError(selector.position, f"metric name must not be set twice: {names}")
    elif all(matcher.matches_empty for matcher in selector.matchers):
        raise ParseError(selector.position, "vector selector must contain at least one non-empty matcher")


def _check_call(call: Call) -> None:
    signature = FUNCTIONS[call.name]
    declared, given = len(signature.arg_types), len(call.args)
    bound = None
    if signature.variadic == 0 and given != declared:
        bound = str(declared)
    elif given < declared - 1:
        bound = f"at least {declared - 1}"
    elif signature.variadic > 0 and given > (most := declared - 1 + signature.variadic):
        bound = f"at most {most}"
    if bound is not None:
        raise ParseError(call.position, f'expected {bound} argument(s) in call to "{call.name}", got {given}')
    for i, arg in enumerate(call.args):
        if call.name == "info" and i == 1:
            _check_info_labels(arg)
        else:
            _expect(arg, signature.arg_types[min(i, declared - 1)], f'call to function "{call.name}"')


def _check_info_labels(arg: Expr) -> None:
    """These matchers choose labels and not series, so all of them may match the empty string."""
    if not isinstance(arg, VectorSelector):
        raise ParseError(arg.position, "expected label selectors only")
    if arg.name:
        raise ParseError(arg.position, "expected label selectors only, got vector selector instead")


def _check_binary(expr: Binary) -> None:
    types = (expr.lhs.type, expr.rhs.type)
    matching = expr.matching
    is_comparison = expr.op in COMPARISON_OPERATORS
    if expr.return_bool and not is_comparison:
        raise ParseError(expr.op_position, "bool modifier can only be used on comparison operators")
    if is_comparison and not expr.return_bool and types == (ValueType.SCALAR, ValueType.SCALAR):
        raise ParseError(expr.op_position, "comparisons between scalars must use BOOL modifier")
    if matching is not None and matching.on and (repeated := set(matching.labels) & set(matching.include)):
        name = quote(min(repeated)[:200])
        raise ParseError(expr.op_position, f"label {name} must not occur in ON and GROUP clause at once")
    for side, side_type in zip((expr.lhs, expr.rhs), types, strict=True):
        if side_type not in _OPERAND_TYPES:
            raise ParseError(
                side.position, "binary expression must contain only scalar and instant vector types"
            )
    if matching is not None and ValueType.SCALAR in types:
        what = "vector matching" if matching.labels else "filling in missing series"
        raise ParseError(expr.position, f"{what} only allowed between instant vectors")
    if expr.op in TRIM_OPERATORS and types == (ValueType.SCALAR, ValueType.SCALAR):
        raise ParseError(expr.op_position, f'operator "{expr.op}" not allowed for Scalar operations')
    if expr.op in SET_OPERATORS:
        if matching is None:
            raise ParseError(
                expr.position, f'set operator "{expr.op}" not allowed in binary scalar expression'
            )
        if matching.cardinality is not Cardinality.MANY_TO_MANY:
            raise ParseError(expr.position, f'no grouping allowed for "{expr.op}" operation')
        if matching.fills:
            raise ParseError(expr.position, "filling in missing series not allowed for set operators")
