"""Which expressions can be evaluated for a few of their series at a time."""

from promlake.query.engine.operators.elementwise import ELEMENTWISE_FUNCTIONS
from promlake.query.engine.operators.windows import WINDOW_FUNCTIONS
from promlake.query.promql.functions import ValueType
from promlake.query.promql.nodes import Aggregate, Binary, Call, Expr, VectorSelector, children, walk

_FUNCTIONS = frozenset(
    {*ELEMENTWISE_FUNCTIONS, *WINDOW_FUNCTIONS, "timestamp", "label_replace", "label_join"}
    - {"absent_over_time"}
)
# Pickling recurses, several frames to a level.
_MAX_HEIGHT = 64


def is_per_series(expr: Expr) -> bool:
    """Whether it has one selector, and each of its output series comes from one selected series alone."""
    if expr.height > _MAX_HEIGHT or sum(isinstance(node, VectorSelector) for node in walk(expr)) != 1:
        return False
    while not isinstance(expr, VectorSelector):
        match expr:
            case Aggregate():
                return False
            case Binary() if expr.matching is not None:
                return False
            case Call() if expr.name not in _FUNCTIONS:
                return False
        inputs = [child for child in children(expr) if child.type in (ValueType.VECTOR, ValueType.MATRIX)]
        if not inputs:
            return False
        [expr] = inputs
    return True
