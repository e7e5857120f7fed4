"""The nodes that open a request and wait for its answer: `approval` and `wait`."""

from typing import Any, Literal

from pydantic import Field

from perdure_flow.definition.base import Schema, TemplatedSeconds
from perdure_flow.definition.node import Node, ValidationErrors, register
from perdure_flow.schemas.validation import validate_schema
lazy from perdure_flow.compiler.program import NodeSite


class RequestNode(Node):
    """The base class of the nodes whose output `data` comes from outside the run."""

    runner = "perdure_activities.runners.approval"

    timeout: TemplatedSeconds | None = None  # type: ignore[assignment]
    """Seconds until the request expires, or a template. By default, and with 0, it never expires."""
    reminder_interval: TemplatedSeconds | None = None
    """Seconds between reminders while the request is open, or a template. By default there are none."""
    schema_: Schema | None = Field(None, alias="schema")
    """A JSON Schema for the output `data`. Invalid data is refused, and the request stays open."""

    def get_output_schemas(self, site: NodeSite) -> dict[str, Schema]:
        return {**super().get_output_schemas(site), "data": self.schema_ or {}}

    def faults(self, site: NodeSite) -> ValidationErrors:
        if self.schema_:
            for key_path, message in validate_schema(self.schema_):
                yield ("schema", *key_path), message

    def get_plan_fields(self, site: NodeSite) -> dict[str, Any]:
        """A template is rendered when the request opens, so the plan cannot have its value."""
        return {"timeout": 0} if isinstance(self.timeout, str) else {}


@register
class Approval(RequestNode):
    """Waits for a person to approve or reject a request. A request that reaches its `timeout` counts as rejected."""

    kind = "approval"
    templated = ("message", "timeout", "reminder_interval")
    gives = ("approved", "data", "comment", "actor")

    type: Literal["approval"] = "approval"
    message: str
    """The question for the approver."""
    on_reject: Literal["fail", "continue"] = "fail"
    """Whether a rejection fails the node, or continues with the output `approved: false`."""


@register
class Wait(RequestNode):
    """Waits for an event: a POST of JSON to `run.callback_urls.NODE`, or `perdure signal`."""

    kind = "wait"
    templated = ("timeout", "reminder_interval")
    gives = ("data", "timed_out")

    type: Literal["wait"] = "wait"
    on_timeout: Literal["fail", "continue"] = "fail"
    """Whether reaching the `timeout` fails the node, or continues with the output `timed_out: true`."""

    def faults(self, site: NodeSite) -> ValidationErrors:
        yield from super().faults(site)
        if self.retries:
            yield ("retries",), "a wait is not retried; raise its `timeout`, or set `retries` on a body around it"
