"""Field types and models that several routes share. A model's class name is its OpenAPI schema name."""

from datetime import timedelta
from typing import Annotated

from pydantic import Base64Bytes, BaseModel, ConfigDict, Field, PlainValidator
from pydantic_core import PydanticCustomError

from perdure.ages import parse_age
from perdure.executions.ids import ID_PATTERN
from perdure.records import Record
from perdure_flow.contracts.plan import ErrorPolicy
from perdure_flow.errors import UsageError


def _validate_age(value: object) -> timedelta:
    try:
        return parse_age("this field", str(value))
    except UsageError as error:
        raise PydanticCustomError("age", "{message}", {"message": str(error)}) from None


Age = Annotated[timedelta, PlainValidator(_validate_age, json_schema_input_type=str)]
Id = Annotated[str, Field(pattern=ID_PATTERN)]
NewId = Annotated[
    Id | None, Field(description="The id to use. An existing id attaches to that run or batch, and starts no other.")
]
OnError = Annotated[ErrorPolicy | None, Field(description="Overrides the `on_error` at the top of the flow.")]
Name = Annotated[str, Field(min_length=1, max_length=1000, pattern=r"^[^\x00]*$")]


class RequestModel(BaseModel):
    """The base class of request bodies and queries. An unknown key is rejected instead of ignored."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)


class Budget(RequestModel):
    """The limits of a run or batch. At a limit it pauses until it is resumed with a higher one."""

    max_cost: Annotated[float, Field(gt=0, lt=1e15, strict=True)] | None = None
    """The maximum cost in US dollars."""
    max_tokens: Annotated[int, Field(gt=0, lt=10**15, strict=True)] | None = None
    """The maximum number of tokens."""


class FileValue(Record):
    """A reference to a stored file. Pass the whole object as a file input."""

    sha256: str
    name: str
    media_type: str
    size: int


class InlineTable(RequestModel):
    """A table file in the request body. Unlike an upload, the file is never stored."""

    name: Name
    """The file name. Its extension determines the format."""
    base64: Base64Bytes
