"""Validation of a test case against its flow, before the case runs."""

from collections.abc import AsyncIterator, Iterator, Mapping, Sequence

from perdure.recovery.skip_outputs import build_skip_outputs
from perdure.testing.cases import OUTPUTS_KEY, Answer, FlowCase, as_list
from perdure.testing.matchers import validate_matchers
from perdure_flow.compiler.planner import CompiledFlow
from perdure_flow.compiler.program import NodeSite
from perdure_flow.compiler.site_lookup import resolve_site
from perdure_flow.contracts.node_paths import UNDO_SUFFIX
from perdure_flow.conversation.messages import normalize_messages
from perdure_flow.definition.base import KeyPath
from perdure_flow.errors import FlowError, StepError, UsageError, format_suggestion
from perdure_flow.nodes import Llm, Map, Python

_REMOTE_KINDS = ("effect", "model")
_LEAF_KINDS = ("quick", *_REMOTE_KINDS)
_WAIT_SECTION_MESSAGE = "the event for a wait node belongs under `events`"
_PAUSE_FIELDS = ("type", "node", "message", "attempts", "failed_steps")


def iter_entries[T](section: str, entries: Mapping[str, T | list[T]]) -> Iterator[tuple[KeyPath, str, T]]:
    """Yield the key path, the node's key and the value of each entry in a section of a case."""
    for key, entry in entries.items():
        if isinstance(entry, list):
            yield from (((section, key, index), key, item) for index, item in enumerate(entry))
        else:
            yield (section, key), key, entry


def validate_case(case: FlowCase, flows: Sequence[CompiledFlow]) -> Iterator[tuple[KeyPath, str]]:
    """Yield the key path and the message of each validation error in `case`.

    `flows` has the case's flow, and then those on which it resumes. A reference must be valid in one of them.
    """
    for key_path, node_key in _iter_node_keys(case):
        messages_by_flow = [list(_validate_node_key(case, flow, key_path, node_key)) for flow in flows]
        if all(messages_by_flow):
            yield from ((key_path, message) for message in messages_by_flow[0])
    outputs = [name for flow in flows for name in flow.program.flow.outputs]
    for name in case.expect.outputs:
        if name not in outputs:
            yield ("expect", "outputs", name), f"the flow has no such output{format_suggestion(name, outputs)}"
    yield from _validate_repetitions(case)
    yield from _validate_pause_assertions(case)
    modules = [module for flow in flows for module in flow.program.modules.values()]
    server_names = [name for module in modules for name, tool in module.flow.tools.items() if tool.mcp]
    for name in case.mcp:
        if name not in server_names:
            yield ("mcp", name), f"the flow has no such MCP server{format_suggestion(name, server_names)}"
    yield from validate_matchers(case.expect.model_dump(), ("expect",))
    try:
        normalize_messages(case.history)
    except StepError as error:
        yield ("history",), error.message


async def validate_skip_outputs(case: FlowCase, flows: Sequence[CompiledFlow]) -> AsyncIterator[tuple[KeyPath, str]]:
    """Yield the errors of each `skip` in `case` that `perdure skip` would reject in all of `flows`."""
    for key_path, node_key, decision in iter_entries("on_pause", case.on_pause):
        if decision.action != "skip":
            continue
        errors: list[UsageError] = []
        for flow, path in _list_skip_targets(flows, node_key):
            try:
                await build_skip_outputs(flow, path, decision.output)
                break
            except UsageError as error:
                errors.append(error)
        else:
            if not errors:
                yield key_path, "the flow's `outputs` cannot be skipped; use `resume` with a corrected `flow`"
            elif isinstance(errors[0], FlowError):
                for fault in errors[0].faults:
                    yield (*key_path, *fault.path), fault.message
            else:
                yield key_path, str(errors[0])


def _list_skip_targets(flows: Sequence[CompiledFlow], node_key: str) -> Iterator[tuple[CompiledFlow, str]]:
    """Yield each flow that has the node, with a path that `node_key` matches. A map's key also matches its items."""
    for flow in flows:
        try:
            site = resolve_site(flow, node_key)
        except ValueError:
            continue
        yield flow, node_key
        if isinstance(site.node, Map) and not node_key.endswith("]"):
            yield flow, f"{node_key}[0]"


def _validate_repetitions(case: FlowCase) -> Iterator[tuple[KeyPath, str]]:
    for key, answer in case.script.items():
        if not isinstance(answer, list) and (answer.times > 1 or answer.duration not in (None, "unlimited")):
            message = "a single response applies to every call; with `times` or `duration`, put it in a list"
            yield ("script", key), f"{message}, before the response that follows it"


def _validate_pause_assertions(case: FlowCase) -> Iterator[tuple[KeyPath, str]]:
    expect = case.expect
    if expect.failed_steps and expect.expected_status != "paused":
        message = f"only a paused run has failed steps, but `status` is {expect.status}; use `pauses` for earlier ones"
        yield ("expect", "failed_steps"), message
    for index, pause in enumerate(expect.pauses or ()):
        for name in pause.keys() - _PAUSE_FIELDS:
            yield ("expect", "pauses", index, name), f"unknown key{format_suggestion(name, _PAUSE_FIELDS)}"


def _iter_node_keys(case: FlowCase) -> Iterator[tuple[KeyPath, str]]:
    """Yield every reference to a node in `case`, with its location."""
    yield from ((("script", key), key) for key in case.script)
    yield from ((("approvals", key), key) for key in case.approvals)
    yield from ((("events", key), key) for key in case.events)
    yield from ((("on_pause", key), key) for key in case.on_pause if key != OUTPUTS_KEY)
    yield from ((("expect", "failed_steps", index), key) for index, key in enumerate(case.expect.failed_steps or ()))
    yield from ((("expect", "nodes", key), key) for key in case.expect.nodes)
    yield from ((("expect", "sent", key), key) for key in case.expect.sent)
    yield from ((("expect", "path", index), key) for index, key in enumerate(case.expect.path or ()))
    yield from ((("expect", "skipped", index), key) for index, key in enumerate(case.expect.skipped))


def _validate_node_key(case: FlowCase, compiled_flow: CompiledFlow, key_path: KeyPath, node_key: str) -> Iterator[str]:
    try:
        site = resolve_site(compiled_flow, node_key)
    except ValueError as error:
        yield str(error)
        return
    if key_path[0] == "script":
        for answer in as_list(case.script[node_key]):
            yield from _validate_answer(answer, site)
    elif key_path[0] == "events" and site.node.kind != "wait":
        yield f"only a wait node takes an event, and {node_key} has the type {site.node.type}"
    elif key_path[0] == "approvals" and site.node.kind == "wait" and not site.node.approve:
        yield _WAIT_SECTION_MESSAGE
    elif key_path[0] == "on_pause" and UNDO_SUFFIX in node_key:
        yield "the failure of an undo never pauses a run"
    elif key_path[:2] == ("expect", "sent") and site.node.kind not in _REMOTE_KINDS and node_key not in case.script:
        yield f"{node_key} sends no request; assert on its outputs under `nodes`"


def _validate_answer(answer: Answer, site: NodeSite) -> Iterator[str]:
    node = site.node
    if node.kind == "approval":
        yield "the decision for an approval node belongs under `approvals`"
    elif node.kind == "wait":
        yield _WAIT_SECTION_MESSAGE
    elif answer.fail is None and not answer.real and node.kind not in _LEAF_KINDS:
        yield f"a {node.type} node can only be scripted to fail; script the nodes inside it"
    elif answer.real and node.kind in _REMOTE_KINDS and not isinstance(node, Python):
        yield "of the mocked nodes, only a Python function can be `real`"
    elif node.kind not in _REMOTE_KINDS and (answer.cause or answer.duration is not None):
        yield f"`cause` and `duration` apply only to a model call or a side effect, not to a {node.type} node"
    elif not isinstance(node, Llm) and (answer.data is not None or answer.tool_calls or answer.cut_off):
        yield "`data`, `tool_calls` and `cut_off` apply only to an llm node; use `output`"
    output_schemas = node.get_output_schemas(site)
    for name in answer.output or ():
        if name not in output_schemas and "*" not in output_schemas:
            yield f"the node has no output '{name}'{format_suggestion(name, output_schemas)}"
