"""Metering of a template that renders inline, so that it stops before it can block the event loop.

Each operation is charged before it runs. Only the operations listed here have a known cost; any other ends the inline
attempt immediately. In a helper process there is no meter, and nothing is charged.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from typing import Any

from jinja2 import Environment, nodes
from jinja2.runtime import Context
from jinja2.sandbox import safe_range
from jinja2.visitor import NodeTransformer

from perdure_flow.isolation.computation import ITEM_COST, MAX_INLINE_COST, measure_cost, record_cost

_NODE_COST = 50
_MAX_INLINE_NODES = 2000
"""A larger template takes too long to compile."""
_POWER_COST = 20 * ITEM_COST
_ITEM_FILTER_CHARACTER_COST = 20
_PRODUCT_DIVISOR = 16
"""Converts the product of two operand sizes to a cost."""

# These take constant time, or go through `to_text`, which charges for itself.
_FREE_FILTERS = {"abs", "count", "d", "default", "first", "last", "length", "main_text", "string", "truncate"}
# These cost at most the size of their operand times that of their text and integer arguments.
_TEXT_FILTERS = {
    *("capitalize", "center", "e", "escape", "float", "fromjson", "indent", "int", "lower", "replace", "round"),
    *("tojson", "trim", "upper"),
}
# These have the same bound, but process a string one character at a time.
_ITEM_FILTERS = {
    *("batch", "dictsort", "from_table", "groupby", "items", "join", "list", "map", "max", "min", "reject"),
    *("rejectattr", "reverse", "select", "selectattr", "slice", "sort", "sum", "title", "to_table", "urlencode"),
    "wordcount",
}
_FREE_TESTS = {
    *("boolean", "callable", "defined", "escaped", "false", "float", "integer", "iterable", "mapping", "none"),
    *("number", "sameas", "sequence", "string", "true", "undefined"),
}
# With a string as their operand, the `%` in these would be a format operation.
_REMAINDER_TESTS = {"divisibleby", "even", "odd"}
_LINEAR_METHODS = {
    *("capitalize", "count", "endswith", "items", "keys", "lower", "lstrip", "removeprefix", "removesuffix"),
    *("replace", "rsplit", "rstrip", "split", "splitlines", "startswith", "strip", "title", "upper", "values"),
}
# These filter names are not valid syntax, so a template cannot call them.
_CHARGE_VALUE = "(charge value)"
_CHARGE_LOOP = "(charge loop)"


class InlineCostExceeded(BaseException):
    """The template must render in a helper process. This is not an Exception, so that no filter catches it."""


@dataclass(slots=True)
class _Meter:
    cost: int = 0

    def charge(self, cost: int) -> None:
        self.cost += cost
        if self.cost > MAX_INLINE_COST:
            raise InlineCostExceeded


_meter: ContextVar[_Meter | None] = ContextVar("meter", default=None)


def run_metered[T](base_cost: int, function: Callable[..., T], *arguments: Any) -> T:
    """Return `function(*arguments)`. Raises InlineCostExceeded."""
    meter = _Meter()
    token = _meter.set(meter)
    try:
        meter.charge(base_cost)
        result = function(*arguments)
    finally:
        _meter.reset(token)
    record_cost(meter.cost)
    return result


def charge_value[T](value: T) -> T:
    """Charge for one pass over `value`, and return it."""
    if meter := _meter.get():
        meter.charge(ITEM_COST + measure_cost(value))
    return value


def charge_operator(operator: str, left: Any, right: Any) -> None:
    if (meter := _meter.get()) is None:
        return
    if operator == "%" and isinstance(left, str):
        raise InlineCostExceeded
    left_cost = measure_cost(left)
    right_cost = measure_cost(right)
    meter.charge(ITEM_COST + left_cost + right_cost)
    if operator == "**":
        meter.charge(_POWER_COST)
    elif operator == "*" and isinstance(left, int) and isinstance(right, int):
        meter.charge(left_cost * right_cost // _PRODUCT_DIVISOR)
    elif operator == "*" and isinstance(left, int):
        meter.charge(max(left, 0) * right_cost)
    elif operator == "*" and isinstance(right, int):
        meter.charge(max(right, 0) * left_cost)


def charge_call(function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> None:
    if (meter := _meter.get()) is None:
        return
    owner = getattr(function, "__self__", None) if callable(function) else None
    # Jinja passes the variables of the enclosing loop or block to every call.
    operands = [*arguments, *(value for name, value in keywords.items() if name not in ("_loop_vars", "_block_vars"))]
    if function is safe_range:
        meter.charge(ITEM_COST)
    elif isinstance(owner, dict) and function.__name__ == "get":
        charge_value(operands[:1])
    elif isinstance(owner, str | dict) and function.__name__ in _LINEAR_METHODS:
        _charge_product(meter, owner, operands)
    else:
        raise InlineCostExceeded


def install_meters(environment: Environment) -> None:
    """Wrap the filters and tests of `environment`, which also meters those that `map` and `select` call by name."""
    for name, function in environment.filters.items():
        if name in _TEXT_FILTERS or name in _ITEM_FILTERS:
            character_cost = _ITEM_FILTER_CHARACTER_COST if name in _ITEM_FILTERS else 0
            environment.filters[name] = _meter_function(function, character_cost)
        elif name not in _FREE_FILTERS:
            environment.filters[name] = _forbid_inline(function)
    for name, function in environment.tests.items():
        if name in _REMAINDER_TESTS:
            environment.tests[name] = _meter_function(function, MAX_INLINE_COST)
        elif name not in _FREE_TESTS:
            environment.tests[name] = _meter_function(function, 0, is_linear=True)
    environment.filters[_CHARGE_VALUE] = charge_value
    environment.filters[_CHARGE_LOOP] = _charge_loop


def instrument_tree(tree: nodes.Template) -> int:
    """Add charges for the operations that Jinja compiles to plain Python. Return the cost of one pass over `tree`."""
    if sum(1 for _ in tree.find_all(nodes.Node)) > _MAX_INLINE_NODES:
        return MAX_INLINE_COST + 1
    _Instrumenter().visit(tree)
    return _estimate_tree_cost(tree)


class _Instrumenter(NodeTransformer):
    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node, *args, **kwargs)
        match node:
            case nodes.For():
                node.iter = apply_filter(_CHARGE_LOOP, node.iter, nodes.Const(_estimate_tree_cost(node)))
            case nodes.Compare() | nodes.Operand() if not isinstance(node.expr, nodes.Const):
                node.expr = apply_filter(_CHARGE_VALUE, node.expr)
            case nodes.Getitem(arg=nodes.Slice()) | nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load"):
                return apply_filter(_CHARGE_VALUE, node)
            case nodes.Getitem() if not isinstance(node.arg, nodes.Const):
                node.arg = apply_filter(_CHARGE_VALUE, node.arg)
        return node


def apply_filter(name: str, operand: Any, *arguments: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(
        operand, name, list(arguments), [], None, None, lineno=operand.lineno, environment=operand.environment
    )


def _estimate_tree_cost(tree: nodes.Node) -> int:
    cost = _NODE_COST
    for node in tree.find_all(nodes.Node):
        cost += _NODE_COST + sum(len(value) for _, value in node.iter_fields() if isinstance(value, str))
    return cost


def _charge_loop(items: Any, iteration_cost: int) -> Any:
    if (meter := _meter.get()) is None:
        return items
    if isinstance(items, Sized):
        meter.charge(len(items) * abs(iteration_cost))
    return _charge_items(meter, items, abs(iteration_cost)) if isinstance(items, Iterator) else items


def _charge_items(meter: _Meter, items: Iterable[Any], extra_cost: int) -> Iterator[Any]:
    for item in items:
        meter.charge(extra_cost + measure_cost(item))
        yield item


def _charge_product(meter: _Meter, operand: Any, arguments: Sequence[Any]) -> None:
    factor = _PRODUCT_DIVISOR
    for argument in arguments:
        if isinstance(argument, str | int):
            factor += len(argument) if isinstance(argument, str) else abs(argument)
        else:
            meter.charge(measure_cost(argument))
    meter.charge((ITEM_COST + measure_cost(operand)) * factor // _PRODUCT_DIVISOR)


def _charge_products(meter: _Meter, items: Iterable[Any], arguments: Sequence[Any]) -> Iterator[Any]:
    for item in items:
        _charge_product(meter, item, arguments)
        yield item


def _meter_function(function: Any, character_cost: int, *, is_linear: bool = False) -> Any:
    @wraps(function)
    def call_metered(*arguments: Any, **keywords: Any) -> Any:
        if (meter := _meter.get()) is None:
            return function(*arguments, **keywords)
        values = [*arguments, *keywords.values()]
        if isinstance(values[0], Context | nodes.EvalContext | Environment):
            del values[0]
        if isinstance(values[0], str):
            meter.charge(len(values[0]) * character_cost)
        if is_linear:
            charge_value(values)
        elif isinstance(values[0], Iterator):
            # Its size is unknown, so each of its items is charged times the arguments.
            index = next(index for index, argument in enumerate(arguments) if argument is values[0])
            arguments = (*arguments[:index], _charge_products(meter, values[0], values[1:]), *arguments[index + 1 :])
            _charge_product(meter, None, values[1:])
        else:
            _charge_product(meter, values[0], values[1:])
        result = function(*arguments, **keywords)
        # An iterator has no size until it is consumed.
        return _charge_items(meter, result, ITEM_COST) if isinstance(result, Iterator) else result

    return call_metered


def _forbid_inline(function: Any) -> Any:
    @wraps(function)
    def call_unmetered(*arguments: Any, **keywords: Any) -> Any:
        if _meter.get():
            raise InlineCostExceeded
        return function(*arguments, **keywords)

    return call_unmetered
