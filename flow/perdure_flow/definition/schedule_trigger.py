"""The trigger that starts runs at scheduled times."""

import time
from functools import cache
from typing import Annotated, Literal
lazy import zoneinfo
lazy from difflib import get_close_matches

from pydantic import Field, JsonValue
lazy from cronsim import CronSimError

from perdure_flow.definition.base import MAX_SECONDS, DefinitionModel, Name
from perdure_flow.definition.node import ValidationErrors
from perdure_flow.definition.secret_inputs import list_secret_names
lazy from perdure_flow.definition.flow import Flow
lazy from perdure_flow.definition.inputs import ValidatedInputs, expand_file_types, validate_input_declaration
lazy from perdure_flow.definition.timetable import Timetable, split_cron
lazy from perdure_flow.templates.template import is_template, iter_strings

_CRON_FIELD_COUNT = 5
_MAX_CRON_LENGTH = 500
_MAX_TIMEZONE_LENGTH = 100
_MACHINE_TIMEZONES = {"localtime", "Factory", "posixrules"}
"""Files of the time zone database that are not time zones, or that differ between machines."""


class ScheduleTrigger(DefinitionModel):
    """Starts a run at scheduled times. Set either `cron` or `interval`."""

    cron: Annotated[str, Field(max_length=_MAX_CRON_LENGTH)] | None = None
    """A cron expression with five fields, such as `0 2 * * *`, or an alias such as `@daily`."""
    timezone: Annotated[str, Field(max_length=_MAX_TIMEZONE_LENGTH)] = "UTC"
    """The time zone of `cron` and of `run.scheduled_at`, such as Europe/Berlin."""
    interval: Annotated[int, Field(ge=1, le=MAX_SECONDS, strict=True)] | None = None
    """The whole seconds between runs, counted from midnight UTC on 1 January 1970."""
    inputs: dict[Name, JsonValue] = {}
    """The inputs of each run. A file input is a path relative to the flow's file, and is read for each run."""
    overlap: Literal["skip", "queue", "allow"] = "skip"
    """What happens at a scheduled time if an earlier run has not finished."""
    catchup: Literal["last", "all", "none"] = "last"
    """Which of the times that were missed during downtime are run afterwards."""
    max_cost: Annotated[float, Field(gt=0, lt=1e15, strict=True)] | None = None
    """The budget of each run, in US dollars."""
    max_tokens: Annotated[int, Field(gt=0, lt=10**15, strict=True)] | None = None
    """The budget of each run, in tokens."""

    @property
    def timetable(self) -> Timetable:
        return Timetable(self.cron, self.timezone, self.interval)

    def iter_validation_errors(self, flow: Flow) -> ValidationErrors:
        if self.cron is None and self.interval is None:
            yield (), "needs one of `cron`, `interval` and `webhook`"
        elif self.cron is not None and self.interval is not None:
            yield ("interval",), "cannot be combined with `cron`; use two triggers"
        timezone_error = _validate_timezone(self.timezone)
        if timezone_error:
            yield ("timezone",), timezone_error
        if self.cron is not None and (
            cron_error := _validate_cron(self.cron, "UTC" if timezone_error else self.timezone)
        ):
            yield ("cron",), cron_error
        yield from self._iter_input_errors(flow)

    def _iter_input_errors(self, flow: Flow) -> ValidationErrors:
        """Validate `inputs`, without reading files: a file only has to exist when its run starts."""
        values = dict(self.inputs)
        declarations = {}
        for name, schema in flow.inputs.items():
            if name in list_secret_names(flow.inputs) and (name in values or "default" not in schema):
                yield ("inputs", name), "a schedule cannot supply a secret input; read it in the node with {env: NAME}"
                values.pop(name, None)
            elif expand_file_types(schema) != schema or any(validate_input_declaration(schema)):
                declarations[name] = {"default": None} if "default" in schema else {}
            else:
                declarations[name] = schema
        inputs = ValidatedInputs.validate(
            declarations, values, flow_directory=flow.directory, base_directory=flow.directory
        )
        for key_path, message in inputs.errors:
            yield ("inputs", *key_path), message
        for key_path, text in iter_strings(values):
            if is_template(text):
                yield ("inputs", *key_path), "a schedule's inputs are not templates; read run.scheduled_at in a node"


@cache
def _list_timezones() -> list[str]:
    return sorted(zoneinfo.available_timezones() - _MACHINE_TIMEZONES)


def _validate_timezone(name: str) -> str | None:
    if name == "UTC" or name in _list_timezones():
        return None
    names_by_city = {zone.rpartition("/")[2].lower(): zone for zone in _list_timezones()}
    city = name.rpartition("/")[2].lower()
    if cities := get_close_matches(city, names_by_city, n=1, cutoff=0.9):
        return f"unknown time zone {name!r}; did you mean '{names_by_city[cities[0]]}'?"
    return f"unknown time zone {name!r}; use an IANA name such as Europe/Berlin"


def _validate_cron(cron: str, timezone: str) -> str | None:
    if len(split_cron(cron)) != _CRON_FIELD_COUNT:
        return f"{cron!r} must have five fields: minute, hour, day of month, month and day of week"
    try:
        next_time = Timetable(cron, timezone, None).find_next_time(time.time())
    except CronSimError as error:
        return f"{cron!r} has an invalid or impossible {str(error).removeprefix('Bad ')} field"
    return f"{cron!r} never matches a time in {timezone}" if next_time is None else None
