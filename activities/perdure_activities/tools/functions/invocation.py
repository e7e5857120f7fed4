"""Functions that import, describe and call a user's Python function in the current process."""

import inspect
import numbers
import re
import sys
import traceback
from annotationlib import Format
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_jsonable_python
lazy import docstring_parser

from perdure_activities.tools.functions.change_detection import FunctionLoadError
from perdure_activities.tools.functions.module_loader import strip_package_prefixes
from perdure_flow.errors import StepError, format_suggestion
from perdure_flow.surrogates import serialize_json

_IDEMPOTENCY_KEY_PARAMETER = "idempotency_key"
_MAX_REPORTED_ERRORS = 10


def invoke_function(
    target: str, function: Callable[..., Any], arguments: Mapping[str, Any], idempotency_key: str | None
) -> Any:
    """Validate `arguments` and call `function`. The result is awaitable if the function is asynchronous."""
    values = dict(arguments)
    if idempotency_key and _IDEMPOTENCY_KEY_PARAMETER in _get_parameters(function):
        values.setdefault(_IDEMPOTENCY_KEY_PARAMETER, idempotency_key)
    args, kwargs = _bind_arguments(target, function, values)
    return function(*args, **kwargs)


@contextmanager
def convert_exceptions(target: str, directory: Path) -> Iterator[None]:
    """Raise any exception from the function `target` as a `StepError`."""
    try:
        yield
    except StepError:
        raise
    except BaseException as error:
        raise StepError(
            "exception", f"{target} raised {_describe_exception(error, directory)}", retryable=True
        ) from error


def serialize_result(target: str, value: Any) -> bytes:
    """Return `value` as JSON. The function has already returned, so a failure here makes its step uncertain."""
    try:
        return serialize_json(to_jsonable_python(value, inf_nan_mode="null", fallback=_convert_unknown_type))
    except Exception as error:
        message = strip_package_prefixes(f"{target} returned a value that is not JSON serializable: {error}")
        raise StepError("invalid_output", message, uncertain=True) from error


def _convert_unknown_type(value: Any) -> Any:
    """Convert the numbers and arrays of numerical libraries to built-in types."""
    if numpy := sys.modules.get("numpy"):
        # In nanoseconds, `tolist` returns an integer instead of a datetime or a timedelta.
        if isinstance(value, numpy.generic | numpy.ndarray) and value.dtype.name.endswith("64[ns]"):
            return value.astype(value.dtype.name.replace("[ns]", "[us]")).tolist()
        if isinstance(value, numpy.longdouble):
            return float(value)
    # A labelled array, such as a pandas Series, would lose its labels.
    if hasattr(type(value), "tolist") and not hasattr(type(value), "to_dict"):
        return value.tolist()
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    raise ValueError(f"the type {type(value).__module__}.{type(value).__qualname__} has no JSON representation")


def build_definition(target: str, function: Callable[..., Any]) -> dict[str, Any]:
    """Return a tool definition built from the annotations and docstring of `function`."""
    try:
        schema = _build_arguments_model(function).model_json_schema(schema_generator=_UntitledSchemaGenerator)
    except PydanticUserError as error:
        message = f"{target} has a parameter whose type has no JSON Schema: {error.message}"
        raise FunctionLoadError("invalid_input", message) from error
    del schema["title"]
    schema["properties"].pop(_IDEMPOTENCY_KEY_PARAMETER, None)
    schema["required"] = [name for name in schema.get("required", []) if name != _IDEMPOTENCY_KEY_PARAMETER]
    docstring = docstring_parser.parse(inspect.getdoc(function) or "")
    for parameter in docstring.params:
        if parameter.description and parameter.arg_name in schema["properties"]:
            schema["properties"][parameter.arg_name].setdefault("description", parameter.description)
    name = re.split(r"[:.]", target)[-1]
    return {"name": name, "description": (docstring.description or "").strip(), "parameters": schema}


class _UntitledSchemaGenerator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def load_function(target: str, directory: Path, import_module: Callable[[str], ModuleType]) -> Callable[..., Any]:
    """Return the function that `target` names, for the flow in `directory`."""
    module_name, _, path = target.partition(":")
    if not all(part.isidentifier() for part in (*module_name.split("."), *path.split("."))):
        raise StepError("invalid_input", f"{target!r} is not of the form module:function")
    try:
        module = import_module(module_name)
    except (Exception, SystemExit) as error:
        raise FunctionLoadError(
            "exception", f"cannot import {module_name} in {directory}: {_describe_exception(error, directory)}"
        ) from error
    function: Any = module
    for name in path.split("."):
        function = getattr(function, name, None)
    if not callable(function):
        function_names = [name for name, item in vars(module).items() if inspect.isfunction(item)]
        raise FunctionLoadError(
            "invalid_input", f"{module_name} has no function {path}{format_suggestion(path, function_names)}"
        )
    return function  # type: ignore[no-any-return]


def _get_parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function, annotation_format=Format.FORWARDREF).parameters


def _list_named_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    variadic_kinds = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return [parameter for parameter in _get_parameters(function).values() if parameter.kind not in variadic_kinds]


@lru_cache(maxsize=1024)
def _build_arguments_model(function: Callable[..., Any]) -> type[BaseModel]:
    try:
        hints = get_type_hints(function, include_extras=True) if inspect.isroutine(function) else {}
    except NameError as error:
        message = f"cannot read the annotations of {function.__name__}: {error}"
        raise FunctionLoadError("invalid_input", message) from error
    # Fields are numbered because a parameter may be called `schema`, `_id` or `model_config`.
    fields: dict[str, Any] = {
        f"field_{index}": (
            Annotated[hints.get(parameter.name, Any), Field(alias=parameter.name)],
            ... if parameter.default is parameter.empty else parameter.default,
        )
        for index, parameter in enumerate(_list_named_parameters(function))
    }
    accepts_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in _get_parameters(function).values())
    config = ConfigDict(extra="allow" if accepts_kwargs else "forbid", arbitrary_types_allowed=True)
    return create_model("Arguments", __config__=config, **fields)


def _bind_arguments(
    target: str, function: Callable[..., Any], values: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Validate `values` against the signature of `function`, and return its positional and keyword arguments."""
    try:
        validated = _build_arguments_model(function).model_validate(values)
    except ValidationError as error:
        details = error.errors()[:_MAX_REPORTED_ERRORS]
        summary = "; ".join(f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}" for detail in details)
        raise FunctionLoadError("invalid_input", f"invalid arguments for {target}: {summary}") from error
    parameters = _list_named_parameters(function)
    kwargs = {parameter.name: getattr(validated, f"field_{index}") for index, parameter in enumerate(parameters)}
    args = [kwargs.pop(parameter.name) for parameter in parameters if parameter.kind is parameter.POSITIONAL_ONLY]
    return args, kwargs | (validated.model_extra or {})


def _describe_exception(error: BaseException, directory: Path) -> str:
    """Return the type and message of `error`, with the location of its last traceback frame in `directory`."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename).parent == directory]
    location = f" ({Path(frames[-1].filename).name}:{frames[-1].lineno})" if frames else ""
    return strip_package_prefixes(f"{type(error).__name__}: {error}{location}")
