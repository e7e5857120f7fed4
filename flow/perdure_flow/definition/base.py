"""The base model and the field types that all parts of a flow definition share."""

from contextlib import suppress
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)
from pydantic_core import InitErrorDetails, PydanticCustomError

from perdure_flow.errors import format_suggestion
lazy from perdure_flow.templates.template import is_template


def _expand_boolean_schema(schema: Any) -> Any:
    if isinstance(schema, bool):
        return {} if schema else {"not": {}}
    return schema


Schema = Annotated[
    dict[str, Any], BeforeValidator(_expand_boolean_schema, json_schema_input_type=dict[str, Any] | bool)
]
"""A JSON Schema. The schemas `true` and `false` are converted to the equivalent objects."""
KeyPath = tuple[str | int, ...]
"""The keys and list indexes that lead to a value inside a flow or other JSON data."""

NAME_PATTERN = r"^[A-Za-z_][A-Za-z0-9_]{0,63}$"
Name = Annotated[str, Field(pattern=NAME_PATTERN)]
# Ten years. A longer duration overflows Temporal's duration type when backoff multiplies it.
MAX_SECONDS = 315_360_000
Seconds = Annotated[float, Field(ge=0, le=MAX_SECONDS, strict=True)]


def _validate_templated_seconds(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
    """Report one error for an invalid value, instead of one for each member of the union."""
    with suppress(ValidationError):
        if not isinstance(value, str) or is_template(value):
            return handler(value)
    raise ValueError(f"must be a number of seconds from 0 to {MAX_SECONDS:,}, or a template")


TemplatedSeconds = Annotated[Seconds | str, WrapValidator(_validate_templated_seconds)]


class DefinitionModel(BaseModel):
    """The base class of every part of a flow. Unknown keys are errors, and a field's docstring is its documentation."""

    model_config = ConfigDict(
        extra="forbid",
        use_attribute_docstrings=True,
        validate_by_name=True,
        serialize_by_alias=True,
        allow_inf_nan=False,
        defer_build=True,
    )

    @model_validator(mode="wrap")
    @classmethod
    def _add_suggestions(cls, data: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        """Rewrite the errors for unknown keys and values, so that they name the valid alternatives."""
        try:
            return handler(data)
        except ValidationError as validation_error:
            valid_keys = [field.alias or name for name, field in cls.model_fields.items()]
            errors: list[InitErrorDetails] = []
            for error in validation_error.errors():
                error_type = error["type"]
                message = error["msg"]
                if error_type == "extra_forbidden":
                    error_type = "unknown_key"
                    message = f"unknown key{format_suggestion(error['loc'][-1], valid_keys)}"
                elif error_type == "literal_error":
                    error_type = "unknown_value"
                    message = f"must be {error.get('ctx', {})['expected']}"
                errors.append(
                    {"type": PydanticCustomError(error_type, message), "loc": error["loc"], "input": error["input"]}
                )
            raise ValidationError.from_exception_data(cls.__name__, errors) from None


class Secret(DefinitionModel):
    """A value that is read from the worker's environment and is never stored."""

    env: str
    """The name of the environment variable."""
    prefix: str = ""
    """Text to put before the value, such as `Bearer `."""
