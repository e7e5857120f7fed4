"""The trigger that starts runs from HTTP requests."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, JsonValue

from perdure_flow.definition.base import DefinitionModel, KeyPath, Name, Secret
from perdure_flow.definition.inputs import ValidatedInputs, validate_input_declaration
from perdure_flow.definition.node import ValidationErrors
from perdure_flow.definition.secret_inputs import list_secret_names
from perdure_flow.errors import format_suggestion
from perdure_flow.templates.jinja_environment import jinja_environment
from perdure_flow.templates.template import (
    is_template,
    iter_strings,
    parse_template,
    validate_condition,
    wrap_expression,
)
lazy from perdure_flow.definition.flow import Flow

SignatureScheme = Literal["standard", "github", "stripe", "slack", "token"]
DEFAULT_CONCURRENCY = 20
DEFAULT_RATE_LIMIT = 100
_REQUEST_VARIABLES = ("body", "headers", "query")
_CREDENTIAL_HEADER = re.compile(r"authorization|cookie|signature|secret|password|token|api-?key|jwt|(^|-)auth(-|$)")


def is_credential_header(name: str) -> bool:
    """Return whether the header with the lowercase `name` may authenticate its sender, and so must not be stored."""
    return _CREDENTIAL_HEADER.search(name) is not None


def _convert_to_secret_list(value: Any) -> Any:
    secrets = value if isinstance(value, list) else [value]
    if not all(isinstance(secret, dict | Secret) for secret in secrets):
        # The usual error would quote the value, which may be the secret itself.
        raise ValueError("must be `{env: NAME}` or a list of those, so that the secret is not in the flow's file")
    return secrets


class Webhook(DefinitionModel):
    """How the sender of a webhook is authenticated."""

    signature: SignatureScheme
    """The sender's signature scheme."""
    secret: Annotated[
        list[Secret],
        Field(min_length=1, max_length=5),
        BeforeValidator(_convert_to_secret_list, json_schema_input_type=Secret | list[Secret]),
    ]
    """The secret that the sender has, as `{env: NAME}`. During a rotation, a list of them with the newest first."""


class WebhookTrigger(DefinitionModel):
    """Starts a run for each request to `POST /hooks/FLOW/TRIGGER`. Its templates read `body`, `headers` and `query`."""

    webhook: Webhook
    """How the sender is authenticated."""
    id: str | None = None
    """The id of the sender's event, as a template. The same id never starts a second run. The default is the id that
    the scheme's senders provide."""
    when: str | bool | None = None
    """A condition. No run starts if it is false."""
    inputs: dict[Name, JsonValue] = {}
    """The inputs of the run, as templates."""
    concurrency: Annotated[int, Field(ge=1, le=1000, strict=True)] = DEFAULT_CONCURRENCY
    """The maximum number of this trigger's runs that one server executes at once. Further deliveries are queued."""
    rate_limit: Annotated[float, Field(gt=0, le=1_000_000, strict=True)] = DEFAULT_RATE_LIMIT
    """The requests per second that one server accepts, averaged over 10 seconds. Further requests get 429."""
    max_cost: Annotated[float, Field(gt=0, lt=1e15, strict=True)] | None = None
    """The budget of each run, in US dollars."""
    max_tokens: Annotated[int, Field(gt=0, lt=10**15, strict=True)] | None = None
    """The budget of each run, in tokens."""

    def iter_validation_errors(self, flow: Flow) -> ValidationErrors:
        templates = list(iter_strings(self.inputs, ("inputs",)))
        if self.id is not None:
            templates.append((("id",), self.id))
        if self.when is not None:
            templates.append((("when",), wrap_expression(self.when)))
        for key_path, source in templates:
            yield from _validate_template(key_path, source)
        if message := validate_condition(self.when):
            yield ("when",), message
        yield from self._validate_inputs(flow)

    def _validate_inputs(self, flow: Flow) -> ValidationErrors:
        for name, schema in flow.inputs.items():
            if name not in self.inputs and "default" not in schema:
                yield ("inputs",), f"the flow's input '{name}' is required"
        for name, value in self.inputs.items():
            if name not in flow.inputs:
                yield ("inputs", name), f"unknown input{format_suggestion(name, flow.inputs)}"
            elif name in list_secret_names(flow.inputs):
                message = (
                    "a webhook cannot set a secret input, because deliveries are stored; use `{env: NAME}` in the node"
                )
                yield ("inputs", name), message
            elif not any(is_template(text) for _, text in iter_strings(value)):
                yield from _validate_constant_input(flow, name, value)


def _validate_template(key_path: KeyPath, source: str) -> ValidationErrors:
    try:
        references = parse_template(source).references if is_template(source) else []
    except ValueError as error:
        yield key_path, str(error)
        return
    if key_path == ("id",) and not references:
        yield key_path, "must be a template that reads the request, such as `{{ body.id }}`; a constant allows one run"
    for path in dict.fromkeys(path[:2] for path, is_required in references if is_required):
        match path:
            case ("headers", str(header)) if is_credential_header(header.lower()):
                yield key_path, f"the header '{header}' may contain a credential, so it is neither stored nor readable"
            case ("headers", str(header)) if not header.islower():
                yield key_path, f"header names are lowercase; did you mean '{header.lower()}'?"
            case (name, *_) if name not in _REQUEST_VARIABLES and name not in jinja_environment.globals:
                yield key_path, f"unknown name '{name}'{format_suggestion(name, _REQUEST_VARIABLES)}"


def _validate_constant_input(flow: Flow, name: str, value: Any) -> ValidationErrors:
    schema = flow.inputs[name]
    if any(validate_input_declaration(schema)):
        return  # The planner reports these.
    inputs = ValidatedInputs.validate({name: schema}, {name: value}, flow_directory=flow.directory, base_directory=None)
    for key_path, message in inputs.errors:
        yield ("inputs", *key_path), message
