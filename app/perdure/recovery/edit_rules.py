"""The rules for editing the nodes of a flow under paused runs.

A workflow restarts its coroutines on the edited plan from its saved state, so an edit is safe if it neither
contradicts a finished result, nor changes a value that the state already has, nor reads a value that the state lacks.
"""

from collections.abc import Iterable, Iterator

from perdure.recovery.flow_progress import FlowProgress
from perdure.recovery.flow_templates import is_certain_to_run, list_needed_sites
from perdure.recovery.node_changes import TOOL_KEY_PREFIX, list_changed_keys
from perdure_activities.runtime.services import Services
from perdure_flow.compiler.planner import CompiledFlow
from perdure_flow.compiler.program import NodeSite
from perdure_flow.definition.approval_answers import get_displayed_fields
from perdure_flow.json_values import is_json_equal
from perdure_flow.nodes import Llm, Loop, Wait
from perdure_flow.nodes.requests import RequestNode

_POLICY_KEYS = {
    *("description", "progress", "approve", "idempotent", "on_error"),
    *("timeout", "retries", "retry_interval", "retry_backoff", "reminder_interval"),
    *("concurrency", "max_failures", "max_turns", "dangerously_allow_all"),
}
"""The keys that have no effect on the result of a node that has completed."""
_CONDITION_KEYS = ("when", "join", "after")
_EVALUATED_KEYS_BY_KIND = {
    "map": ("over", "vars"),
    "loop": ("state", "vars"),
    "flow": ("inputs", "vars"),
    "sleep": ("seconds", "until", "vars"),
}
"""The keys that a node evaluates once, when it begins."""
_CONVERSATION_KEYS = ("prompt", "context", "attachments", "history")


class NodeRules:
    """Finds the conflicts between the progress of paused runs and the edits to the nodes of their flow."""

    def __init__(
        self, services: Services, old_flow: CompiledFlow, new_flow: CompiledFlow, progress: FlowProgress
    ) -> None:
        self._services = services
        self._old_flow = old_flow
        self._new_flow = new_flow
        self._progress = progress

    def iter_conflicts(self, ref: str) -> Iterator[str]:
        """Yield the conflicts of the node `ref` of the old flow. Those of the nodes in its body are not included."""
        old_site = self._old_flow.sites[ref]
        new_site = self._new_flow.sites.get(ref)
        yield from self._check_undo(old_site, new_site)
        if new_site is None:
            yield from self._check_removal(ref)
            return
        unreported_keys = list_changed_keys(self._services, old_site, new_site)
        for keys, reason in self._iter_fixed_keys(old_site, new_site, tuple(unreported_keys)):
            fixed_keys = [key for key in keys if key in unreported_keys]
            if fixed_keys:
                yield f"{format_keys(fixed_keys)} changed, but {reason}"
                unreported_keys = [key for key in unreported_keys if key not in fixed_keys]
        yield from self._check_dependencies(old_site, new_site)
        yield from self._check_called_tool(old_site, new_site)

    def _iter_fixed_keys(
        self, old_site: NodeSite, new_site: NodeSite, changed_keys: tuple[str, ...]
    ) -> Iterator[tuple[Iterable[str], str]]:
        """Yield each group of keys that may not change, with the reason."""
        ref = old_site.planned_node.ref
        find_path = self._progress.find_path
        is_repairable = self._progress.is_repairable(ref)
        if not is_repairable:
            if path := find_path(ref, "finished"):
                result_keys = [key for key in changed_keys if self._affects_result(key, old_site, new_site)]
                hint = "; give the unfinished nodes a model of their own" if "model" in result_keys else ""
                yield result_keys, f"{path} has finished{hint}"
            if path := find_path(ref, "handled"):
                yield ["on_error"], f"it has handled the failure of {path}"
            if path := find_path(ref, "skipped"):
                yield _CONDITION_KEYS, f"{path} has been skipped"
        if path := find_path(ref, "requested"):
            keys = {*get_displayed_fields(old_site.node), *get_displayed_fields(new_site.node)} - _POLICY_KEYS
            keys |= {"type", "vars", "approve", *_CONDITION_KEYS}
            if isinstance(old_site.node, RequestNode):
                keys |= {"timeout", "reminder_interval"}
            reason = f"a person has been asked about {path}; reject that request, or let the step run first"
            yield sorted(keys), f"{path} is waiting for its event" if isinstance(old_site.node, Wait) else reason
        if path := find_path(ref, "begun"):
            yield ("type", "file", "approve", *_CONDITION_KEYS), f"{path} has begun"
            if find_path(ref, "failed") and _is_error_output_narrowed(old_site, new_site):
                yield ["on_error"], f"it must handle the failure inside {path}; edit only its `output`"
            if isinstance(old_site.node, Llm):
                yield _CONVERSATION_KEYS, f"{path} has called tools and keeps its conversation; edit `system` instead"
            elif not find_path(ref, "failed_to_begin"):
                yield _list_evaluated_keys(new_site), f"{path} has begun with the previous value"
            elif new_names := _list_new_variables(old_site, new_site):
                yield _list_evaluated_keys(new_site), f"{path} has begun without {format_keys(new_names)}"
        if path := find_path(ref, "open", "called"):
            yield ["type"], f"{path} is in progress"
        if path := find_path(ref, "has_turns"):
            yield ["type"], f"the responses of {path} are recorded under its name; rename the node"
        if path := find_path(ref, "called"):
            yield ["approve"], f"the model has already requested {path}; let that call finish first"

    def _affects_result(self, key: str, old_site: NodeSite, new_site: NodeSite) -> bool:
        if key.startswith(TOOL_KEY_PREFIX):
            return not self._progress.is_repairable(old_site.module.get_tool_ref(key.removeprefix(TOOL_KEY_PREFIX)))
        if key == "max" and isinstance(old_site.node, Loop) and isinstance(new_site.node, Loop):
            # Such a loop can have completed only because `until` was true.
            return old_site.node.until is None or old_site.node.on_max != "fail"
        return key not in _POLICY_KEYS

    def _check_removal(self, ref: str) -> Iterator[str]:
        find_path = self._progress.find_path
        if path := find_path(ref, "begun", "open", "called"):
            yield f"it was removed, but {path} is in progress"
        elif not self._progress.is_repairable(ref) and (path := find_path(ref, "finished", "skipped")):
            yield f"it was removed, but {path} has finished"

    def _check_undo(self, old_site: NodeSite, new_site: NodeSite | None) -> Iterator[str]:
        """A registered undo is found by its ref, and has only the values that the undo read when it was registered."""
        path = self._progress.find_path(old_site.planned_node.ref, "undoable")
        old_undo = old_site.planned_node.undo
        new_undo = new_site.planned_node.undo if new_site else None
        if path is None:
            return
        if old_undo and new_undo:
            if new_names := [name for name in new_undo.waits if name not in (*old_undo.waits, "inputs")]:
                yield f"`undo` now reads {format_keys(new_names)}, which was not saved for the undo of {path}"
        elif old_undo:
            yield f"`undo` was removed, but {path} may still have to be undone"
        elif new_undo:
            yield f"`undo` was added, but {path} has already run without one"

    def _check_dependencies(self, old_site: NodeSite, new_site: NodeSite) -> Iterator[str]:
        """The workflow evaluates `join` again for a node in progress, and never again for a node with an outcome."""
        old_node = old_site.planned_node
        new_node = new_site.planned_node
        find_path = self._progress.find_path
        new_senders = [name for name in new_node.senders if name not in old_node.senders]
        if new_senders and (path := find_path(old_node.ref, "kept", "begun", "open")):
            yield f"the `on_error` of {format_keys(new_senders)} now names it, but {path} has started or been skipped"
        if new_node.join != old_node.join or new_node.join == "always":
            return
        removed_names = [name for name in old_node.needs if name not in new_node.needs]
        removed_names += [name for name in old_node.senders if not new_node.senders]
        is_repairable = self._progress.is_repairable(old_node.ref)
        if removed_names and not is_repairable and (path := find_path(old_node.ref, "skipped")):
            yield f"it no longer depends on {format_keys(removed_names)}, but {path} has been skipped"
        path = find_path(old_node.ref, "begun", "open")
        if path and (names := self._list_uncertain_needs(old_site, new_site)):
            advice = "remove that dependency, or read the value in a later node"
            yield f"it now depends on {format_keys(names)}, which may be skipped, but {path} has begun; {advice}"

    def _list_uncertain_needs(self, old_site: NodeSite, new_site: NodeSite) -> list[str]:
        """Return the dependencies that could make the workflow skip a node whose old dependencies let it start."""
        old_node = old_site.planned_node
        if old_node.join == "any" and old_node.needs and set(old_node.needs) <= set(new_site.planned_node.needs):
            return []
        ran_refs = set(self._progress.completed_names or ())
        if old_node.join == "all":
            ran_refs.update(site.planned_node.ref for site in list_needed_sites(self._old_flow, old_site))
        needed_sites = list_needed_sites(self._new_flow, new_site)
        names = [site.name for site in needed_sites if not self._is_certain_to_run(site, ran_refs)]
        return [] if old_node.join == "any" and len(names) < len(needed_sites) else names

    def _is_certain_to_run(self, site: NodeSite, ran_refs: set[str]) -> bool:
        def is_unconditional(site: NodeSite) -> bool:
            return site.node.when is None and not self._progress.find_path(site.planned_node.ref, "skipped")

        return is_certain_to_run(self._new_flow, site, ran_refs, is_unconditional)

    def _check_called_tool(self, old_site: NodeSite, new_site: NodeSite) -> Iterator[str]:
        path = self._progress.find_path(old_site.planned_node.ref, "called")
        if path and not is_json_equal(old_site.symbols["args"].schema, new_site.symbols["args"].schema):
            yield f"`parameters` changed, but the model has already requested {path}; let that call finish first"


def format_keys(keys: Iterable[str]) -> str:
    return ", ".join(f"`{key}`" for key in keys)


def _is_error_output_narrowed(old_site: NodeSite, new_site: NodeSite) -> bool:
    """Return whether a body's failure, which its `on_error` could not replace with outputs, may now be unhandled."""
    old_node = old_site.planned_node
    new_node = new_site.planned_node
    if old_node.kind == "model" or old_node.on_error != "output":
        return False
    return new_node.on_error not in ("output", "run") or new_node.error_types not in (None, old_node.error_types)


def _list_evaluated_keys(site: NodeSite) -> tuple[str, ...]:
    keys = _EVALUATED_KEYS_BY_KIND.get(site.node.kind, ())
    return (*keys, "max") if isinstance(site.node, Loop) and isinstance(site.node.max, str) else keys


def _list_new_variables(old_site: NodeSite, new_site: NodeSite) -> list[str]:
    """Return the names that only the new version of a node evaluates for its body."""
    names = [name for name in new_site.node.vars if name not in old_site.node.vars]
    if isinstance(old_site.node, Loop) and isinstance(new_site.node, Loop):
        names += [name for name in new_site.node.state if name not in old_site.node.state]
    return names
