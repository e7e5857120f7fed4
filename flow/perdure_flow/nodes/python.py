"""The `python` node, and static validation of `module:function` paths."""

import ast
import re
from collections.abc import Iterator
from difflib import get_close_matches
from importlib.machinery import PathFinder
from inspect import ismethod
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, JsonValue

from perdure_flow.definition.node import Node, ValidationErrors, register
from perdure_flow.errors import format_suggestion
from perdure_flow.templates.template import is_template
lazy from perdure_flow.compiler.program import NodeSite

CALL_PATTERN = r"^[\w.]+:[\w.]+$"
_MIN_MODULE_NAME_SIMILARITY = 0.8
_DYNAMIC_DEFINITION_NAMES = ("*", "__getattr__", "globals")
"""A module that uses one of these may define names that are not in its source."""


def to_function_path(value: Any) -> Any:
    """Convert a function to the `module:function` path by which a worker imports it, or check the form of a path."""
    if isinstance(value, str) and (not re.fullmatch(CALL_PATTERN, value) or ".py:" in value):
        raise ValueError("must be module:function, such as tools:lookup for `lookup` in tools.py")
    if not callable(value):
        return value
    has_importable_name = "<" not in getattr(value, "__qualname__", "<anonymous>")
    is_instance_method = ismethod(value) and not isinstance(value.__self__, type)
    if not has_importable_name or is_instance_method:
        raise ValueError("must be a function at the top level of a module, so that a worker can import it")
    return f"{value.__module__}:{value.__qualname__}"


def validate_function_path(call: str, directory: Path) -> Iterator[str]:
    """Yield the errors of the path `call` that can be found without running any code.

    A module that is not in `directory` is an error only if it looks like a typo, since a worker may have it installed.
    """
    module_name, _, function_name = call.partition(":")
    path = directory / f"{module_name.replace('.', '/').strip('/')}.py"
    try:
        tree = ast.parse(path.read_bytes())
    except SyntaxError as error:
        yield f"{path.name}:{error.lineno}: {error.msg}"
    except OSError, ValueError:
        local_names = [file.stem for file in directory.glob("*.py")]
        matches = get_close_matches(module_name, local_names, n=1, cutoff=_MIN_MODULE_NAME_SIMILARITY)
        if matches and not _can_find_package(module_name.partition(".")[0], directory):
            yield f"there is no module {module_name}; did you mean '{matches[0]}'?"
    else:
        identifiers = {getattr(node, key, None) for node in ast.walk(tree) for key in ("name", "asname", "id")}
        if identifiers.isdisjoint((function_name.partition(".")[0], *_DYNAMIC_DEFINITION_NAMES)):
            functions = [node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
            yield f"{path.name} has no function '{function_name}'{format_suggestion(function_name, functions)}"


def _can_find_package(name: str, directory: Path) -> bool:
    return bool(PathFinder.find_spec(name) or PathFinder.find_spec(name, [str(directory)]))


@register
class Python(Node):
    """Calls a Python function."""

    runner = "perdure_activities.runners.python"
    templated = ("args",)
    gives = ("value",)

    type: Literal["python"] = "python"
    call: Annotated[str, BeforeValidator(to_function_path), Field(pattern=CALL_PATTERN)]
    """The function, as `module:function`. The module is in the flow's directory or in an installed package."""
    args: dict[str, JsonValue] | str = {}
    """The keyword arguments."""

    def faults(self, site: NodeSite) -> ValidationErrors:
        for message in validate_function_path(self.call, site.module.flow.directory):
            yield ("call",), message
        if isinstance(self.args, str) and not is_template(self.args):
            yield ("args",), "must be a mapping, or a template that evaluates to one"

    def get_plan_fields(self, site: NodeSite) -> dict[str, Any]:
        # A call may wait for a free process before its timeout starts.
        return {"patient": True}
