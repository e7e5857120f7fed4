"""The messages of JSON Schema validation errors. They are shown to users and are also sent to models."""

import reprlib
from collections.abc import Iterator, Mapping

from jsonschema_rs import ValidationError
from jsonschema_rs import ValidationErrorKind as Kind

from perdure_flow.errors import StepError
lazy from perdure_flow.definition.base import KeyPath

_FORMAT_EXAMPLES = {
    "date": "2024-01-31",
    "date-time": "2024-01-31T09:30:00Z",
    "time": "09:30:00+01:00",
    "duration": "P1DT12H",
    "email": "name@example.com",
    "uri": "https://example.com/page",
}
_abbreviate = reprlib.Repr(maxlevel=3, maxstring=120, maxother=120, maxlong=120).repr
_abbreviate_options = reprlib.Repr(maxlevel=3, maxlist=50, maxstring=120).repr


def describe_error(error: ValidationError, original_patterns: Mapping[str, str]) -> Iterator[tuple[KeyPath, str]]:
    """Yield the path and message of each cause of `error`. `original_patterns` maps translated patterns back."""
    kind = error.kind
    if isinstance(kind, Kind.AnyOf | Kind.OneOfNotValid):
        # With one option of the value's type, as for an optional field, that option's errors say what to change.
        options = [
            errors for errors in kind.context if not any(_is_type_error(option_error, error) for option_error in errors)
        ]
        if len(options) == 1:
            for option_error in options[0]:
                yield from describe_error(option_error, original_patterns)
            return
    if isinstance(kind, Kind.PropertyNames):
        for key_path, message in describe_error(kind.error, original_patterns):
            yield key_path, f"the key {message}"
        return
    if isinstance(kind, Kind.BacktrackLimitExceeded):
        raise StepError("limit", f"a `pattern` exceeded the limits of its engine on {_abbreviate(error.instance)}")
    message = _format_message(error, original_patterns)
    yield tuple(error.instance_path), _elide_middle(message, length_threshold=1000, head_length=700, tail_length=200)


def _is_type_error(error: ValidationError, parent: ValidationError) -> bool:
    return isinstance(error.kind, Kind.Type) and error.instance_path == parent.instance_path


def _format_message(error: ValidationError, original_patterns: Mapping[str, str]) -> str:
    value = _abbreviate(error.instance)
    match error.kind:
        case Kind.Type(types):
            return f"{value} is not of type {', '.join(map(repr, types))}"
        case Kind.Enum(options):
            return f"{value} is not one of {_abbreviate_options(options)}"
        case Kind.Constant(expected):
            return f"{_abbreviate(expected)} was expected, not {value}"
        case Kind.Required(name):
            return f"{name!r} is a required property"
        case Kind.Pattern(pattern):
            return f"{value} does not match the pattern {original_patterns.get(pattern, pattern)}"
        case Kind.Format(name):
            example = f", such as {_FORMAT_EXAMPLES[name]}" if name in _FORMAT_EXAMPLES else ""
            return f"{value} is not a valid {name}{example}"
        case Kind.FalseSchema() | Kind.Not():
            return f"{value} is not allowed here"
    return _elide_middle(error.message, length_threshold=300, head_length=120, tail_length=120)


def _elide_middle(text: str, *, length_threshold: int, head_length: int, tail_length: int) -> str:
    return text if len(text) < length_threshold else f"{text[:head_length]} ... {text[-tail_length:]}"
