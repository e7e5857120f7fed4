"""The keyword arguments of the methods that start a run or a batch. Each is declared only here."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypedDict, get_args

from perdure.executions.ids import validate_id
from perdure_flow.contracts.plan import ErrorPolicy
from perdure_flow.errors import UsageError

_MAX_BUDGET = 1e15


class StartOptions(TypedDict, total=False):
    """The options of every run, rerun and batch."""

    id: str | None
    """The id to create, or to attach to if it exists. By default, an id is generated."""
    model: str | None
    """Overrides the flow's models."""
    on_error: ErrorPolicy | None
    """Overrides the `on_error` at the top of the flow."""
    max_cost: float | None
    """The budget in US dollars."""
    max_tokens: int | None
    """The budget in tokens."""
    read_paths: bool
    """Whether a file input can be a path on this machine. It defaults to True; pass False for untrusted inputs."""


class RunOptions(StartOptions, total=False):
    thread: str | None
    """The id of the thread that the run is a turn of."""


class BatchOptions(StartOptions, total=False):
    concurrency: int | None
    """The maximum number of rows in progress."""
    limit: int | None
    """Runs only this many rows, from the start of the table."""
    retry_failed: bool
    """Runs the failed and cancelled rows of the existing batch `id` again."""
    sheet: str | None
    """The worksheet to read from an xlsx table."""
    decimal: str | None
    """The decimal separator of the table's numbers."""


@dataclass(frozen=True)
class BudgetLimits:
    """The limits of a budget. None means that the caller did not set that limit."""

    max_cost: float | None = None
    max_tokens: int | None = None

    @classmethod
    def from_options(cls, options: StartOptions) -> Self:
        return cls(options.get("max_cost"), options.get("max_tokens"))

    @property
    def is_set(self) -> bool:
        return self.max_cost is not None or self.max_tokens is not None

    def validate(self) -> None:
        """Raise UsageError if a limit is out of range."""
        for name, value in (("max_cost", self.max_cost), ("max_tokens", self.max_tokens)):
            if value is not None and not 0 < value < _MAX_BUDGET:
                raise UsageError(f"{name} must be a number above 0, not {value}")


NO_LIMITS = BudgetLimits()


def validate_options(options: StartOptions, options_type: Any, *, id_label: str = "run id") -> None:
    """Validate the `**options` of a method whose annotation is `Unpack[options_type]`.

    Raise TypeError for an unknown keyword, as Python does for a declared parameter list. Raise UsageError for an
    invalid id, error policy or budget.
    """
    for name in options:
        if name not in options_type.__optional_keys__:
            expected_names = ", ".join(sorted(options_type.__optional_keys__))
            raise TypeError(f"unexpected keyword argument {name!r}; the start options are {expected_names}")
    validate_id(id_label, options.get("id"))
    if options.get("on_error") not in (None, *get_args(ErrorPolicy)):
        raise UsageError(f"on_error must be 'pause' or 'interrupt', not {options['on_error']!r}")
    BudgetLimits.from_options(options).validate()


def get_base_directory(options: StartOptions) -> Path | None:
    """Return the directory that paths in inputs are relative to, or None if paths are rejected."""
    return Path.cwd() if options.get("read_paths", True) else None
