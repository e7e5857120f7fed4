"""The sandboxed Jinja environment of flows: attribute lookup, nulls, conversion to text, and filters."""

import json
from collections.abc import Callable, Iterable
from functools import wraps
from itertools import islice
from typing import Any, NoReturn

from jinja2 import TemplateRuntimeError, Undefined, pass_context
from jinja2.exceptions import SecurityError
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from perdure_flow.errors import StepError, format_suggestion
from perdure_flow.templates.metering import charge_call, charge_operator, charge_value, install_meters
from perdure_flow.truncation import truncate_for_message
lazy from perdure_flow.conversation.tables import from_table, to_table
lazy from perdure_flow.surrogates import replace_surrogates

MAX_REPEAT_LENGTH = 10_000_000
MAX_POWER_BITS = 10_000
MAIN_FIELDS = ("text", "value", "reply", "results", "state", "data")
"""A positional reference such as `${1}` reads the first of these outputs that the node has."""
GET_METHOD_FILTER = "(get method)"
"""The name of an internal filter. It is not valid syntax, so a template cannot call the filter."""
_MAX_SUGGESTION_CANDIDATES = 1000


class NodeOutputs(dict[str, Any]):
    """A node's outputs. In a template, a missing output is null instead of an error."""


class EscapedText(str):
    """The result of an escaping filter, which must not be escaped again in a request body."""


class Null(Undefined):
    """A null value or a missing key inside an expression. It keeps the key for the error that rendering it raises."""

    __slots__ = ("is_missing", "key", "owner")

    def __init__(self, key: Any, owner: Any = None, *, is_missing: bool = False) -> None:
        super().__init__(f"'{key}' is null")
        self.key = key
        self.owner = owner
        self.is_missing = is_missing

    def __eq__(self, other: object) -> bool:
        return other is None or isinstance(other, Undefined)

    def __hash__(self) -> int:
        return hash(None)

    def __str__(self) -> NoReturn:
        if self.is_missing:
            self.raise_missing_key()
        raise TemplateRuntimeError(f"'{self.key}' is null, which cannot go into text; add `| default(...)` or `or`")

    def raise_missing_key(self) -> NoReturn:
        keys = islice(self.owner, _MAX_SUGGESTION_CANDIDATES) if isinstance(self.owner, dict) else ()
        raise TemplateRuntimeError(f"the value has no '{self.key}'{format_suggestion(self.key, keys)}")


def is_null(value: Any) -> bool:
    return value is None or isinstance(value, Undefined)


def to_json_value(value: Any, on_missing: Callable[[Null], None] = lambda _: None) -> Any:
    """Convert the result of an expression to JSON data, calling `on_missing` for each missing key in it."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, Null) and value.is_missing:
        on_missing(value)
    if isinstance(value, Undefined):
        return None
    if isinstance(value, str):
        return str.__str__(value[:])
    if isinstance(value, dict):
        return {
            key if isinstance(key, str) else to_text(key): to_json_value(item, on_missing)
            for key, item in value.items()
        }
    if isinstance(value, Iterable) and not isinstance(value, bytes):
        return [to_json_value(item, on_missing) for item in value]
    raise TemplateRuntimeError(f"the result is a {type(value).__name__}, not data")


def to_text(value: Any) -> str:
    """Return a string unchanged, and any other value as JSON. Raises TemplateRuntimeError for null."""
    charge_value(value)
    if type(value) in (str, int):  # The common case in a long loop, where `json.dumps` would take most of the time.
        return str(value)
    if isinstance(value, str | Null):
        return str(value)
    if is_null(value):
        raise TemplateRuntimeError("null cannot go into text; add `| default(...)` or `or`")
    return json.dumps(to_json_value(value), ensure_ascii=False)


class FlowEnvironment(ImmutableSandboxedEnvironment):
    """A sandbox in which `a.b` reads a key of JSON data, null propagates along a path, and operations are metered."""

    intercepted_binops = frozenset(("+", "-", "*", "**", "%"))

    def getattr(self, obj: Any, attribute: str) -> Any:
        if isinstance(obj, dict | list | str | int | float) or is_null(obj):
            return self.getitem(obj, attribute)
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if isinstance(obj, Null):
            return obj
        if is_null(obj):
            return Null(argument)
        if not isinstance(obj, dict | list | str | int | float):
            return super().getitem(obj, argument)
        try:
            value = obj[argument]  # type: ignore[index]
        except LookupError, TypeError:
            return Null(argument, obj, is_missing=not isinstance(obj, NodeOutputs) and not isinstance(argument, int))
        return Null(argument) if value is None else value

    def call(self, context: Context, obj: Any, /, *args: Any, **kwargs: Any) -> Any:
        # A name resolves to a method only when it is called, so that a missing `items` key is not mistaken for one.
        if isinstance(obj, Null) and obj.owner is not None:
            if not hasattr(obj.owner, obj.key):
                obj.raise_missing_key()
            obj = super().getattr(obj.owner, obj.key)
        charge_call(obj, args, kwargs)
        return super().call(context, obj, *args, **kwargs)

    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        raise SecurityError(f"the use of '{attribute}' is unsafe")

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "**" and isinstance(left, int) and isinstance(right, int):
            if left.bit_length() * right > MAX_POWER_BITS:
                raise StepError("limit", f"the result of ** is too large: the limit is {MAX_POWER_BITS:,} bits")
        elif operator == "*" and (_exceeds_repeat_limit(left, right) or _exceeds_repeat_limit(right, left)):
            raise StepError("limit", f"the result of * is too large: the limit is a length of {MAX_REPEAT_LENGTH:,}")
        charge_operator(operator, left, right)
        return super().call_binop(context, operator, left, right)


def _exceeds_repeat_limit(sequence: Any, count: Any) -> bool:
    return isinstance(sequence, str | list) and isinstance(count, int) and len(sequence) * count > MAX_REPEAT_LENGTH


def _get_method(owner: Any, name: str) -> Any:
    """Look up the method `name`, ignoring a key of that name. `FlowEnvironment.call` resolves the missing key."""
    return Null(name, owner, is_missing=True) if isinstance(owner, dict) else jinja_environment.getattr(owner, name)


# Templates can pass a filter's arguments by keyword, so the parameters have Jinja's names.
def _apply_default(value: Any, default_value: Any = "", boolean: bool = False) -> Any:
    return default_value if is_null(value) or (boolean and not value) else value


def _join_items(value: Any, d: str = "", attribute: str | None = None) -> str:
    return d.join(to_text(item if attribute is None else jinja_environment.getitem(item, attribute)) for item in value)


def _get_main_text(outputs: Any) -> Any:
    if is_null(outputs):
        return outputs
    return next((jinja_environment.getitem(outputs, field) for field in MAIN_FIELDS if field in outputs), outputs)


def _parse_json(text: str) -> Any:
    value = json.loads(text)
    return replace_surrogates(value) if "\\ud" in text or "\\uD" in text else value


def _convert_to_int(value: Any) -> int:
    return int(float(value)) if isinstance(value, str) and "." in value else int(value)


def _mark_escaped(function: Callable[..., str]) -> Callable[..., str]:
    @wraps(function)
    def call_filter(*arguments: Any, **keywords: Any) -> str:
        result = function(*arguments, **keywords)
        return EscapedText(result) if type(result) is str else result

    return call_filter


def _create_number_filter(convert: Callable[[Any], Any]) -> Callable[..., Any]:
    """Return a filter that fails on a non-numeric value unless it has a `default`. Jinja's own filters return 0."""

    def convert_number(value: Any, default: Any = None) -> Any:
        try:
            return convert(value)
        except TypeError, ValueError, TemplateRuntimeError:
            if default is None:
                raise TemplateRuntimeError(f"'{truncate_for_message(to_text(value))}' is not a number") from None
            return default

    return convert_number


def _create_environment() -> FlowEnvironment:
    # With these `optimized` and `finalize`, Jinja evaluates no expression at compile time, when nothing is metered.
    environment = FlowEnvironment(
        keep_trailing_newline=True, optimized=False, finalize=pass_context(lambda _, value: to_text(value))
    )
    environment.filters.update(
        default=_apply_default,
        d=_apply_default,
        join=_join_items,
        string=to_text,
        main_text=_get_main_text,
        int=_create_number_filter(_convert_to_int),
        float=_create_number_filter(float),
        tojson=lambda value, indent=None: json.dumps(to_json_value(value), ensure_ascii=False, indent=indent),
        from_table=lambda rows, **columns: from_table(to_json_value(rows), **columns),
        to_table=lambda context, **columns: to_table(to_json_value(context), **columns),
        fromjson=lambda text: _parse_json(to_text(text)),
    )
    for name in ("urlencode", "urlize", "xmlattr"):
        environment.filters[name] = _mark_escaped(environment.filters[name])
    environment.tests.update(none=is_null, defined=lambda value: not is_null(value), undefined=is_null)
    del environment.globals["lipsum"]
    install_meters(environment)
    environment.filters[GET_METHOD_FILTER] = _get_method
    return environment


jinja_environment = _create_environment()
