"""The root model of a flow definition."""

import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import Discriminator, Field, PrivateAttr, Tag

import perdure_flow.nodes  # noqa: F401 - registers the built-in node types
from perdure_flow.contracts.plan import ErrorPolicy
from perdure_flow.definition.base import Name, Schema, Seconds
from perdure_flow.definition.node import Body
from perdure_flow.definition.notifications import Notification
from perdure_flow.definition.schedule_trigger import ScheduleTrigger
from perdure_flow.definition.tools import AnyTool, ToolName
from perdure_flow.definition.webhook_trigger import WebhookTrigger
from perdure_flow.loader.document import Document
from perdure_flow.models.config import ModelConfig
from perdure_flow.models.providers import Provider

DEFAULT_OUTAGE_TIMEOUT_SECONDS = 3600
MAX_TRIGGERS = 100


def _get_trigger_tag(trigger: Any) -> str:
    is_webhook = "webhook" in trigger if isinstance(trigger, dict) else isinstance(trigger, WebhookTrigger)
    return "WebhookTrigger" if is_webhook else "ScheduleTrigger"


Trigger = Annotated[
    Annotated[ScheduleTrigger, Tag("ScheduleTrigger")] | Annotated[WebhookTrigger, Tag("WebhookTrigger")],
    Discriminator(_get_trigger_tag),
]


class Flow(Body):
    """A flow definition, loaded from a file or built in Python.

    flow = Flow(name="greet", nodes={"hello": Llm(prompt="Say hello")}, outputs={"text": "{{ hello.text }}"})
    """

    name: Annotated[str, Field(pattern=r"^\w[\w .-]{0,99}$")]
    """Identifies the flow in lists of runs and in the Temporal UI."""
    description: str | None = None
    """A description for readers of the flow."""
    inputs: dict[Name, Schema] = {}
    """A JSON Schema, or `type: file`, for each input. An input with a `default` is optional, and one with
    `secret: true` is kept out of records."""
    providers: dict[str, Provider] = {}
    """Providers in addition to the built-in ones, by name."""
    models: dict[str, ModelConfig | str] = {}
    """Model configs that nodes can reference by name."""
    tools: dict[ToolName, AnyTool] = {}
    """The tools that models can call. Each `llm` node lists the ones that it offers."""
    workspace: str = "."
    """The directory that the built-in tools are restricted to."""
    tool_env: list[Annotated[str, Field(pattern=r"^[A-Za-z_*][A-Za-z0-9_*]*$")]] = []
    """Environment variables to pass to `bash` and `shell` tools, in addition to standard ones such as PATH and HOME.
    `*` is a wildcard."""
    on_error: ErrorPolicy | None = None
    """What happens after a failure that no node handles: `pause` the run, or `interrupt` it and undo its work. By
    default, a provider's failure pauses the run and any other failure interrupts it."""
    outage_timeout: Seconds = DEFAULT_OUTAGE_TIMEOUT_SECONDS
    """Seconds for which a step is retried during an outage, before the run pauses. With 0, there is no limit."""
    triggers: Annotated[dict[Name, Trigger], Field(max_length=MAX_TRIGGERS)] = {}
    """The schedules and webhooks that start runs while `perdure serve` serves the flow, by name."""
    notifications: list[Notification] = []
    """The receivers to notify about runs, in addition to those in `perdure.yaml`."""

    _document: Document = PrivateAttr(default_factory=Document)
    _directory: Path = PrivateAttr(default_factory=Path.cwd)
    _is_internal: bool = PrivateAttr(default=False)

    @property
    def directory(self) -> Path:
        """The base of relative paths: the directory of the flow file, or the working directory when it was built."""
        return self._directory

    @property
    def document(self) -> Document:
        return self._document

    @property
    def is_internal(self) -> bool:
        """Whether Perdure runs the flow for its own purposes, so that it inherits no notifications."""
        return self._is_internal

    def mark_internal(self) -> Flow:
        self._is_internal = True
        return self

    def set_source(self, document: Document, directory: Path) -> Flow:
        """Record the `document` and `directory` that the flow was loaded from, and return the flow."""
        self._document = document
        self._directory = Path(os.path.realpath(directory))
        return self

    def to_dict(self) -> dict[str, Any]:
        """Return the flow as JSON data, without the fields that have their default value."""
        return self.model_dump(mode="json", exclude_defaults=True)
