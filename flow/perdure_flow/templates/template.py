"""Parsed templates and their rendering, and helpers for the template strings inside a flow's values."""

import re
from collections import ChainMap
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

import jinja2
from jinja2 import nodes

from perdure_flow.errors import StepError
from perdure_flow.isolation.computation import MAX_INLINE_COST, record_cost, run_isolated
from perdure_flow.templates.jinja_environment import Null, jinja_environment, to_json_value
from perdure_flow.templates.metering import InlineCostExceeded, charge_value, instrument_tree, run_metered
from perdure_flow.templates.segments import FilterBlockRewriter, iter_files, iter_segments, marking_environment
from perdure_flow.templates.syntax_tree import (
    find_single_expression,
    get_access_path,
    iter_references,
    mark_method_calls,
    prepare_tree,
)
from perdure_flow.truncation import MAX_DETAIL_LENGTH, truncate_for_message
lazy from perdure_flow.conversation.messages import File
lazy from perdure_flow.definition.base import KeyPath

Segment = tuple[str, bool]
"""A part of the rendered text, and whether it is an interpolated value (True) or the template's literal text."""

_COMPILE_COST_FACTOR = 100
"""Compiling a template costs about this many times as much as one pass over it."""
_POSITIONAL_REFERENCE = re.compile(r"(?P<escape>\$?)\$\{(?P<position>\d{1,6})\}")


class Verbatim(str):
    """Text that is already a value, and is therefore never rendered as a template."""


def is_template(text: str) -> bool:
    return not isinstance(text, Verbatim) and ("{{" in text or "{%" in text or "{#" in text)


def wrap_expression(condition: str | bool) -> str:
    """Return `condition` as a template, adding its optional braces if they are missing."""
    return condition if isinstance(condition, str) and "{{" in condition else f"{{{{ {condition} }}}}"


@lru_cache(maxsize=20_000)
def parse_template(source: str) -> Template:
    """Return the cached `Template` of `source`. Raises ValueError if `source` can never be rendered."""
    return Template(source)


class Template:
    """A parsed template. Its rendering methods raise StepError of type `template` or `limit`."""

    def __init__(self, source: str) -> None:
        self.source = source
        try:
            self._tree = jinja_environment.parse(source)
            prepare_tree(self._tree)
            self.references = list(iter_references(self._tree, source))
            """Each path that the template reads from its scope, and whether the path must exist."""
            mark_method_calls(self._tree)
            FilterBlockRewriter().visit(self._tree)
            self._base_cost = instrument_tree(self._tree)
        except jinja2.TemplateSyntaxError as error:
            raise ValueError(f"bad template: {error.message}") from None
        except RecursionError:
            raise ValueError("bad template: it is nested too deeply") from None
        self._expression = find_single_expression(self._tree)

    @property
    def is_expression(self) -> bool:
        return self._expression is not None

    @property
    def path(self) -> tuple[KeyPath, bool] | None:
        """The path with True for `{{ a.b }}`, the path with False for `{{ not a.b }}`, and None for other templates."""
        expression = self._expression
        key_path = get_access_path(expression.node if isinstance(expression, nodes.Not) else expression)
        return (key_path, not isinstance(expression, nodes.Not)) if key_path else None

    def render_value(self, scope: Mapping[str, Any], optional_keys: Container[str] | None = None) -> Any:
        """Return the value of a single expression, or the text of any other template.

        A missing key is an error, unless it is in `optional_keys` or `optional_keys` is None.
        """
        if self._expression is None:
            return self.render_text(scope)
        return self._render(Template._evaluate, scope, optional_keys)

    def render_text(self, scope: Mapping[str, Any]) -> str:
        if self._expression is not None:
            text, _ = self.render_segments(scope)[0]
            return text
        return self._render(Template._write_text, scope)

    def render_segments(self, scope: Mapping[str, Any], *, for_escaping: bool = False) -> list[Segment]:
        """Return the text as segments. With `for_escaping`, a value that is already escaped counts as literal text."""
        return self._render(Template._write_segments, scope, for_escaping and self._expression is None)

    def list_files(self, scope: Mapping[str, Any]) -> list[File]:
        """Return the file values that are interpolated into the text."""
        return self._render(Template._find_files, scope)

    def __reduce__(self) -> tuple[Any, ...]:
        return parse_template, (str.__str__(self.source[:]),)

    def _render[T](self, method: Callable[..., T], scope: Mapping[str, Any], *arguments: Any) -> T:
        """Call `method` inline, and again in a helper process if it proves expensive. Rendering has no side effects."""
        render: Callable[..., T] = self._call_guarded
        with suppress(InlineCostExceeded):
            return run_metered(self._base_cost, render, method, scope, *arguments)
        scope_copy = _ScopeCopy(scope, {str(path[0]) for path, _ in self.references})
        subject = f"the template {self._excerpt!r}"
        return run_isolated(render, method, scope_copy, *arguments, key=self.source, subject=subject)

    def _call_guarded[T](self, method: Callable[..., T], *arguments: Any) -> T:
        """Call `method`, and convert its exceptions to StepError."""
        try:
            return method(self, *arguments)
        except StepError, MemoryError:
            raise
        except RecursionError:
            raise StepError("limit", f"the template {self._excerpt!r} exceeded the recursion limit") from None
        except Exception as error:  # Filters and methods can raise any Python exception.
            error_type: str = "limit" if isinstance(error, OverflowError) else "template"
            message = f"{truncate_for_message(error, MAX_DETAIL_LENGTH)} (in {self._excerpt!r})"
            raise StepError(error_type, message) from None

    def _evaluate(self, scope: Mapping[str, Any], optional_keys: Container[str] | None) -> Any:
        def check_missing_key(null: Null) -> None:
            if optional_keys is not None and null.key not in optional_keys:
                null.raise_missing_key()

        context = self._assignment_template.new_context(_add_globals(scope), shared=True)
        for _ in self._assignment_template.root_render_func(context):
            pass
        return to_json_value(charge_value(context.vars["result"]), check_missing_key)

    def _write_text(self, scope: Mapping[str, Any]) -> str:
        return "".join(_render_chunks(self._text_template, scope))

    def _write_segments(self, scope: Mapping[str, Any], for_escaping: bool) -> list[Segment]:
        segments = iter_segments(_render_chunks(self._marking_template, scope), for_escaping=for_escaping)
        if self._expression is None:
            return list(segments)
        # The whitespace around a single expression is not part of its text.
        return [(text, is_value) for text, is_value in segments if is_value]

    def _find_files(self, scope: Mapping[str, Any]) -> list[File]:
        return list(iter_files(_render_chunks(self._marking_template, scope)))

    @property
    def _excerpt(self) -> str:
        return truncate_for_message(self.source)

    @cached_property
    def _text_template(self) -> jinja2.Template:
        return self._compile(jinja_environment, self._tree)

    @cached_property
    def _marking_template(self) -> jinja2.Template:
        return self._compile(marking_environment, self._tree)

    @cached_property
    def _assignment_template(self) -> jinja2.Template:
        """A template that assigns the single expression to the variable `result`, which preserves its type."""
        assignment = nodes.Assign(nodes.Name("result", "store"), self._expression, lineno=1)
        tree = nodes.Template([assignment], lineno=1)
        tree.set_environment(jinja_environment)
        return self._compile(jinja_environment, tree)

    def _compile(self, environment: jinja2.Environment, tree: nodes.Template) -> jinja2.Template:
        record_cost(min(self._base_cost * _COMPILE_COST_FACTOR, MAX_INLINE_COST))
        return environment.from_string(tree)


class _ScopeCopy(dict[str, Any]):
    """A picklable copy of the `names` in a scope. A variable that cannot be rendered raises only when it is read."""

    def __init__(self, scope: Mapping[str, Any], names: set[str]) -> None:
        self._errors: dict[str, tuple[str, str]] = {}
        for name in names:
            try:
                self[name] = scope[name]
            except KeyError:
                continue
            except StepError as error:
                self[name] = None
                self._errors[name] = (error.type, error.message)

    def __getitem__(self, name: str) -> Any:
        if name in self._errors:
            raise StepError(*self._errors[name])
        return super().__getitem__(name)


def _add_globals(scope: Mapping[str, Any]) -> Any:
    return ChainMap(scope, jinja_environment.globals)  # type: ignore[arg-type]


def _render_chunks(template: jinja2.Template, scope: Mapping[str, Any]) -> list[str]:
    return list(template.root_render_func(template.new_context(_add_globals(scope), shared=True)))


def iter_strings(value: Any, key_path: KeyPath = ()) -> Iterator[tuple[KeyPath, str]]:
    """Yield every string in the JSON data `value`, with its path appended to `key_path`."""
    if isinstance(value, str):
        yield key_path, value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from iter_strings(item, (*key_path, key))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from iter_strings(item, (*key_path, index))


def map_strings(value: Any, transform: Callable[[str], Any]) -> Any:
    """Return a copy of the JSON data `value` with `transform` applied to each string that is not a key."""
    if isinstance(value, str):
        return transform(value)
    if isinstance(value, dict):
        return {key: map_strings(item, transform) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(item, transform) for item in value]
    return value


def validate_condition(condition: str | bool | None) -> str | None:
    """Return an error message if `condition` has text outside its braces, because it would always be true."""
    try:
        if condition is None or parse_template(wrap_expression(condition)).is_expression:
            return None
    except ValueError:
        return None  # The planner reports syntax errors.
    return "must be one expression, either entirely inside braces or without braces"


def expand_positional_references(source: str, after: list[str]) -> str:
    """Replace `${1}`, `${2}` and so on in `source` with templates that read the corresponding nodes of `after`."""

    def expand_match(match: re.Match[str]) -> str:
        if match["escape"]:
            return match[0].removeprefix("$")
        position = int(match["position"])
        return f"{{{{ {after[position - 1]} | main_text }}}}" if 1 <= position <= len(after) else match[0]

    if not after or isinstance(source, Verbatim):
        return source
    return _POSITIONAL_REFERENCE.sub(expand_match, source)


def validate_positional_references(source: str, after: list[str]) -> Iterator[str]:
    if not after:
        return
    for match in _POSITIONAL_REFERENCE.finditer(source):
        if not match["escape"] and not 1 <= int(match["position"]) <= len(after):
            yield f"{match[0]} needs that many nodes in `after`; write ${match[0]} for the literal text"
