"""The models of a test case, and the parser of a flow's case file.

The class names are also the definition names in the output of `perdure schema --cases`.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, TypeAdapter, ValidationError, model_validator

from perdure_flow.contracts.plan import ErrorPolicy
from perdure_flow.definition.base import DefinitionModel, Schema, Seconds
from perdure_flow.errors import ErrorType, FlowError
from perdure_flow.loader.document import Document, read_document
from perdure_flow.loader.flow_loader import explain_validation_errors
from perdure_flow.nodes.control import parse_aware_timestamp
from perdure_flow.schemas.editor_schema import EditorSchemaGenerator

CASES_FILE_SUFFIX = ".cases.yaml"
MAX_CASES_FILE_BYTES = 20_000_000
MAX_CASE_NAME_LENGTH = 200
MAX_RESPONSE_REPETITIONS = 1000
OUTPUTS_KEY = "outputs"
"""The key in `on_pause` for a failure of the flow's `outputs`."""
RETRYABLE_ERROR_TYPES = ("timeout", "rate_limit", "unavailable", "command", "exception")
_CAUSES_BY_ERROR_TYPE = {"unavailable": ("outage", "request", "connection"), "timeout": ("outage", "request")}
Fields = dict[str, JsonValue]
Action = Literal["approve", "reject", "expire", "cancel", "wait"]
EventAction = Literal["send", "timeout", "cancel", "wait"]
PauseAction = Literal["resume", "skip", "cancel", "wait"]
_ACTIONS_BY_EVENT_ACTION: dict[EventAction, Action] = {
    "send": "approve",
    "timeout": "expire",
    "cancel": "cancel",
    "wait": "wait",
}
FailureCause = Literal["outage", "request", "connection"]


class ToolCall(DefinitionModel):
    """A tool call in a scripted model response."""

    name: str
    arguments: Fields = {}
    id: str | None = None
    """Defaults to `call_1`, `call_2` and so on, numbered across the case."""


class Answer(DefinitionModel):
    """A scripted response to a step: a model response, a node's `output`, a failure, or the `real` result."""

    text: str | None = None
    """A model's text. For any other node, its main output."""
    data: JsonValue = None
    """A model's structured response, returned as JSON text."""
    thought: str = ""
    """A model's reasoning."""
    tool_calls: list[ToolCall] = []
    """A model's tool calls."""
    cut_off: bool = False
    """The model's response was truncated at its token limit."""
    output: Fields | None = None
    """The node's outputs."""
    fail: ErrorType | None = None
    """The attempt fails with an error of this type."""
    message: str = "a scripted failure"
    """The error's message."""
    retryable: bool | None = None
    """Whether the failure is retryable. The default depends on the error type."""
    cause: FailureCause | None = None
    """For `unavailable` and `timeout`: an `outage` of the provider, this `request` alone, or no `connection`."""
    duration: Seconds | Literal["unlimited"] | None = None
    """The simulated seconds for which the failure repeats. It ends earlier if the step pauses or fails."""
    pause: bool = False
    """The failure pauses the run, whatever the flow's policies."""
    real: bool = False
    """Call a `python` node's function, which must have no side effects, or run a node that is not mocked."""
    times: Annotated[int, Field(ge=1, le=MAX_RESPONSE_REPETITIONS, strict=True)] = 1
    """In a list, the number of consecutive calls that receive this response."""

    @property
    def is_retryable(self) -> bool:
        return self.fail in RETRYABLE_ERROR_TYPES if self.retryable is None else self.retryable

    @property
    def effective_cause(self) -> FailureCause:
        return self.cause or ("request" if self.fail == "timeout" and self.duration is None else "outage")

    @property
    def is_model_response(self) -> bool:
        return self.text is not None or self.data is not None or bool(self.tool_calls)

    @model_validator(mode="after")
    def _validate_single_kind(self) -> Self:
        kinds = (self.is_model_response, self.output is not None, self.fail is not None, self.real)
        if kinds.count(True) != 1:
            raise ValueError("needs one of: a model response (`text`, `data`, `tool_calls`), `output`, `fail`, `real`")
        if self.text is not None and self.data is not None:
            raise ValueError("accepts `text` or `data`, not both")
        return self

    @model_validator(mode="after")
    def _validate_failure_keys(self) -> Self:
        if self.fail is None and (self.cause or self.duration is not None or self.pause):
            raise ValueError("`cause`, `duration` and `pause` apply only to `fail`")
        if self.cause is not None and self.cause not in _CAUSES_BY_ERROR_TYPE.get(self.fail or "", ()):
            error_types = " or ".join(name for name, causes in _CAUSES_BY_ERROR_TYPE.items() if self.cause in causes)
            raise ValueError(f"`cause: {self.cause}` applies only to the error type {error_types}, not {self.fail}")
        if self.duration is not None and self.times > 1:
            raise ValueError("accepts `times` or `duration`, not both")
        if self.duration is not None and (self.pause or not self.is_retryable):
            raise ValueError("`duration` applies only to a failure that is retried; this one ends the call at once")
        return self


class Decision(DefinitionModel):
    """A scripted decision on an approval request."""

    action: Action = "approve"
    """`expire` leaves it unanswered until its timeout, `wait` leaves it open, and `cancel` cancels the run."""
    arguments: Fields | None = None
    """Edited arguments."""
    data: JsonValue = None
    """The data that an approval asks for."""
    comment: str | None = None


class WaitEvent(DefinitionModel):
    """What happens at a `wait` node."""

    action: EventAction = "send"
    """`timeout` reaches its timeout with no event, `wait` leaves it open, and `cancel` cancels the run."""
    data: JsonValue = None
    """The event to send."""

    @model_validator(mode="after")
    def _validate_action_keys(self) -> Self:
        if self.data is not None and self.action != "send":
            raise ValueError(f"`data` applies only to the action `send`, not `{self.action}`")
        return self

    def to_decision(self) -> Decision:
        return Decision(action=_ACTIONS_BY_EVENT_ACTION[self.action], data=self.data)


def _validate_timestamp(text: str) -> str:
    parse_aware_timestamp(text)
    return text


class RunValues(DefinitionModel):
    """The values that a trigger would give `run` in templates."""

    previous: Fields | None = None
    """The outputs of the trigger's previous run."""
    scheduled_at: Annotated[str, AfterValidator(_validate_timestamp)] | None = None
    """The scheduled time, in ISO 8601 with a UTC offset."""
    started_at: Annotated[str, AfterValidator(_validate_timestamp)] | None = None
    """The start of the run, in ISO 8601 with a UTC offset. The default is the present time."""


class PauseDecision(DefinitionModel):
    """A scripted decision on a failed step that has paused the run."""

    action: PauseAction
    """`wait` leaves the run paused."""
    output: Fields | None = None
    """For `skip`, the step's outputs. Omitted outputs are null."""
    flow: str | None = None
    """For `resume`, the edited flow file on which the run continues, relative to the flow's directory."""

    @model_validator(mode="after")
    def _validate_action_keys(self) -> Self:
        if self.output is not None and self.action != "skip":
            raise ValueError(f"`output` applies only to the action `skip`, not `{self.action}`")
        if self.flow is not None and self.action != "resume":
            raise ValueError(f"`flow` applies only to the action `resume`, not `{self.action}`")
        return self


class McpTool(DefinitionModel):
    """A tool that a mocked MCP server offers."""

    name: str
    parameters: Schema = {"type": "object"}


def _expand_shorthand(key: str, input_type: Any) -> BeforeValidator:
    """Return a validator that converts a string to `{key: string}`. `input_type` is used in the JSON Schema."""
    return BeforeValidator(lambda value: {key: value} if isinstance(value, str) else value, input_type)


AnswerOrText = Annotated[Answer, _expand_shorthand("text", Answer | str)]
DecisionOrAction = Annotated[Decision, _expand_shorthand("action", Decision | Action)]
WaitEventOrAction = Annotated[WaitEvent, _expand_shorthand("action", WaitEvent | EventAction)]
PauseDecisionOrAction = Annotated[PauseDecision, _expand_shorthand("action", PauseDecision | PauseAction)]


class Expectation(DefinitionModel):
    """The assertions on the result of a case."""

    status: Literal["completed", "failed", "cancelled", "paused", "waiting"] | None = None
    """Defaults to `paused` if there are `failed_steps`, to `failed` if there is an `error`, or else to `completed`."""
    error: Fields | None = None
    """A subset of the fields of the run's error: `type`, `node`, `message` and `attempts`."""
    failed_steps: list[str] | None = None
    """The paths of all the steps at which the run is still paused, in any order."""
    pauses: list[Fields] | None = None
    """For each pause in order, a subset of the fields of its error and its `failed_steps`."""
    outputs: Fields = {}
    """A subset of the flow's outputs."""
    path: list[str] | None = None
    """Every top-level node that ran, in any order, and any nested nodes and undos that must have run."""
    skipped: list[str] = []
    """Nodes that must not have run."""
    nodes: dict[str, Fields | list[Fields]] = {}
    """For each node, a subset of its last outputs, or a list with one entry per execution."""
    sent: dict[str, Fields | list[Fields]] = {}
    """For each scripted node, a subset of its last request, or a list with one entry per request."""

    @property
    def expected_status(self) -> str:
        if self.status is not None:
            return self.status
        if self.failed_steps:
            return "paused"
        return "completed" if self.error is None else "failed"


class FlowCase(DefinitionModel):
    """A test case: inputs, scripted responses and assertions."""

    name: Annotated[str, Field(min_length=1, max_length=MAX_CASE_NAME_LENGTH)] = "the case"
    """A description of what the case tests."""
    inputs: Fields = {}
    """The flow's inputs. A file path is relative to the flow's directory."""
    history: list[Fields] | None = None
    """The messages already on the run's thread."""
    run: RunValues = RunValues()
    """The values of `run.previous`, `run.scheduled_at` and `run.started_at`."""
    script: dict[str, AnswerOrText | list[AnswerOrText]] = {}
    """For each node, one response for all its calls, or a list with one response per call."""
    approvals: dict[str, DecisionOrAction | list[DecisionOrAction]] = {}
    """For each node, one decision for all its requests, or a list."""
    events: dict[str, WaitEventOrAction | list[WaitEventOrAction]] = {}
    """For each `wait` node, one event or action for all its executions, or a list."""
    on_error: ErrorPolicy | None = None
    """Overrides the `on_error` at the top of the flow, as `perdure run --on-error` does."""
    on_pause: dict[str, PauseDecisionOrAction | list[PauseDecisionOrAction]] = {}
    """For each node, the decision when its failure pauses the run, or a list with one decision per pause."""
    mcp: dict[str, list[Annotated[McpTool, _expand_shorthand("name", McpTool | str)]]] = {}
    """The tools that each MCP server offers."""
    expect: Expectation = Expectation()


def build_cases_schema() -> Schema:
    schema = TypeAdapter(list[FlowCase]).json_schema(schema_generator=EditorSchemaGenerator)
    return {"$schema": EditorSchemaGenerator.schema_dialect, "title": "Perdure test cases", **schema}


def get_cases_path(flow_path: Path) -> Path:
    return flow_path.with_name(flow_path.stem + CASES_FILE_SUFFIX)


def read_cases(path: Path) -> tuple[list[FlowCase], Document]:
    """Return the cases in the file `path`, and its parsed document. Raise `FlowError` if the file is invalid."""
    document = read_document(path, max_bytes=MAX_CASES_FILE_BYTES)
    if not isinstance(document.data, list | None):
        raise FlowError([document.create_error((), "a case file must be a list; start each case with `- name:`")])
    cases = parse_cases(document)
    errors = list(document.errors)
    errors += [document.create_error(key_path, message) for key_path, message in _validate_names(cases)]
    if errors:
        raise FlowError(errors)
    return cases, document


def parse_cases(document: Document) -> list[FlowCase]:
    try:
        return TypeAdapter(list[FlowCase]).validate_python(document.data or [])
    except ValidationError as error:
        explanations = explain_validation_errors(error.errors(), document.data)
        errors = [document.create_error(key_path, message) for key_path, (message, _) in explanations.items()]
        raise FlowError(errors) from None


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _validate_names(cases: list[FlowCase]) -> Iterator[tuple[tuple[int, str], str]]:
    seen_names = set()
    for index, case in enumerate(cases):
        if "name" not in case.model_fields_set:
            yield (index, "name"), "is required"
        elif case.name in seen_names:
            yield (index, "name"), "an earlier case has this name"
        seen_names.add(case.name)
