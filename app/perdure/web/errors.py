"""The body of every error response, which OpenAI's clients can also parse, and the handlers that produce it."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from perdure.records import Record
from perdure.web.access import Forbidden, TokenRevoked
from perdure.web.dependencies import get_context
from perdure_flow.definition.base import KeyPath
from perdure_flow.definition.inputs import InputLimitError
from perdure_flow.errors import Conflict, Fault, FlowError, NotFound, PerdureError, SetupError, StepError
from perdure_flow.truncation import truncate_for_message

MAX_VALIDATION_ERRORS = 50
_ERROR_TYPE_BY_STATUS = {
    400: "bad_request",
    401: "unauthorized",
    403: "forbidden",
    404: "not_found",
    405: "method_not_allowed",
    409: "conflict",
    413: "too_large",
    422: "invalid_input",
    429: "rate_limit",
    502: "run_failed",
    503: "unavailable",
}
_STATUS_BY_ERROR_CLASS = {Forbidden: 403, NotFound: 404, Conflict: 409, SetupError: 503}


class FaultRecord(Record):
    """A validation error."""

    field: str
    """A dotted path into the request, or into the flow's file if `file` is set."""
    message: str
    file: str | None = None
    line: int | None = None

    @classmethod
    def from_error(cls, error: Fault) -> FaultRecord:
        return cls(field=".".join(map(str, error.path)), message=error.message, file=error.file, line=error.line)


class Problem(Record):
    """The details of an error response."""

    type: str
    message: str
    param: str | None = None
    """The first invalid field of the request."""
    faults: list[FaultRecord] = []
    """The validation errors."""


class Refusal(Record):
    """The body of an error response."""

    error: Problem


ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": Refusal, "description": "The request was rejected, and nothing ran."},
    "5XX": {"model": Refusal, "description": "The server or one of its dependencies is unavailable."},
}


def create_field_error(message: str, *field_path: str | int) -> FlowError:
    """Return the exception to raise for one invalid field of a request."""
    return FlowError([Fault(message, field_path)])


def build_error_response(
    status: int,
    message: str,
    validation_errors: Sequence[Fault] = (),
    *,
    headers: Mapping[str, str] | None = None,
    error_type: str | None = None,
) -> Response:
    records = [FaultRecord.from_error(error) for error in validation_errors]
    problem = Problem(
        type=error_type or _ERROR_TYPE_BY_STATUS.get(status, "internal"),
        message=message,
        param=next((record.field for record in records if record.file is None), None),
        faults=records,
    )
    return Response(Refusal(error=problem).model_dump_json(), status, headers, "application/json")


def build_unauthorized_response(message: str) -> Response:
    return build_error_response(401, message, headers={"www-authenticate": "Bearer"})


def build_validation_response(status: int, validation_errors: Iterable[Fault]) -> Response:
    """Return an error response that lists the first `MAX_VALIDATION_ERRORS` errors."""
    reported_errors = list(islice(validation_errors, MAX_VALIDATION_ERRORS))
    return build_error_response(status, "\n".join(map(str, reported_errors)), reported_errors)


def register_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(PerdureError)
    async def handle_perdure_error(request: Request, error: PerdureError) -> Response:
        if isinstance(error, TokenRevoked):
            return build_unauthorized_response(str(error))
        if isinstance(error, InputLimitError):
            return build_error_response(422, str(error), error.faults[:MAX_VALIDATION_ERRORS], error_type="limit")
        if isinstance(error, StepError) and error.type == "limit":
            return build_error_response(422, error.message, error_type="limit")
        if isinstance(error, FlowError):
            is_flow_file_invalid = any(validation_error.file for validation_error in error.faults)
            validation_errors = map(get_context(request).catalog.strip_directory, error.faults)
            return build_validation_response(409 if is_flow_file_invalid else 422, validation_errors)
        return build_error_response(_get_status(error), str(error))

    @app.exception_handler(RequestValidationError)
    async def handle_request_validation_error(_: Request, error: RequestValidationError) -> Response:
        validation_errors = (Fault(detail["msg"], _get_field_path(detail["loc"])) for detail in error.errors())
        return build_validation_response(422, validation_errors)

    @app.exception_handler(HTTPException)
    async def handle_http_exception(_: Request, error: HTTPException) -> Response:
        return build_error_response(error.status_code, error.detail, headers=error.headers)

    @app.exception_handler(Exception)
    async def handle_unexpected_error(_request: Request, _error: Exception) -> Response:
        return build_error_response(500, "internal server error; the server's log has the cause")


def _get_status(error: PerdureError) -> int:
    for error_class, status in _STATUS_BY_ERROR_CLASS.items():
        if isinstance(error, error_class):
            return status
    return 400


def _get_field_path(location: Sequence[str | int]) -> KeyPath:
    """Convert FastAPI's error location to a field path, without a prefix such as "body" unless that is all of it."""
    return tuple(truncate_for_message(key) if isinstance(key, str) else key for key in location[1:] or location)
