"""Perdure's exceptions.

PerdureError
    UsageError      a call or its input is invalid; nothing ran
        FlowError   all the validation errors of a flow or its inputs, each with its location
        NotFound    the run, request, thread or file does not exist
        Conflict    the call conflicts with the stored state
    SetupError      a program, server or database that Perdure needs is unavailable
    StepError       one attempt of a step failed
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Literal

from perdure_flow.truncation import truncate_for_message

ErrorType = Literal[
    "timeout",
    "rate_limit",
    "unavailable",
    "auth",
    "quota",
    "bad_request",
    "context_length",
    "refused",
    "invalid_output",
    "invalid_input",
    "template",
    "command",
    "http",
    "exception",
    "rejected",
    "limit",
    "failed",
    "cancelled",
    "internal",
]
_MAX_LISTED_NAMES = 16


class PerdureError(Exception):
    """The base class of every exception that Perdure raises deliberately."""


class UsageError(PerdureError):
    """The call or one of its arguments is invalid."""


class NotFound(UsageError):
    """The named run, request, thread or file does not exist."""


class Conflict(UsageError):
    """The call conflicts with the stored state."""


class SetupError(PerdureError):
    """A program, server or database that Perdure needs could not be installed, started or reached."""


@dataclass(frozen=True)
class Fault:
    """One validation error, with its key path and, if known, its file and line."""

    message: str
    path: tuple[str | int, ...] = ()
    file: str | None = None
    line: int | None = None

    def __str__(self) -> str:
        location = f"{self.file}:{self.line}" if self.file and self.line else self.file
        return ": ".join(part for part in (location, format_key_path(self.path), self.message) if part)


class FlowError(UsageError):
    """A flow or its inputs are invalid. `faults` lists all the validation errors."""

    def __init__(self, faults: Sequence[Fault]) -> None:
        super().__init__("\n".join(map(str, faults)))
        self.faults = list(faults)


class StepError(PerdureError):
    """A step failed. Flows can route on `type`, and the step is retried only if the error is `retryable`.

    `uncertain` means that the step's side effect may have happened, as when a connection breaks after the request.
    `pauses` means that a person can remove the cause, so that the run pauses instead of applying its `on_error`.
    """

    status: int | None = None
    """The HTTP status of the failed request, or None if there was no response."""

    def __init__(
        self,
        type: ErrorType | str,
        message: str,
        *,
        retryable: bool = False,
        retry_after_seconds: float | None = None,
        uncertain: bool = False,
        pauses: bool = False,
    ) -> None:
        super().__init__(message)
        self.type = type
        self.message = message
        self.retryable = retryable
        self.retry_after_seconds = retry_after_seconds
        self.uncertain = uncertain
        self.pauses = pauses


def format_key_path(key_path: Iterable[str | int]) -> str:
    return ".".join(map(str, key_path))


def format_suggestion(name: object, valid_names: Iterable[str]) -> str:
    """Return the suffix of a message about the unknown `name`: the closest valid name, or a short list of all."""
    names = list(valid_names)
    if matches := get_close_matches(truncate_for_message(name).lower(), names, n=1):
        return f"; did you mean '{matches[0]}'?"
    return f"; choose from {', '.join(names)}" if 0 < len(names) <= _MAX_LISTED_NAMES else ""
