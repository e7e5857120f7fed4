"""Finding the finished steps that must run again although their requests are unchanged."""

from collections.abc import Iterator
from functools import cache, partial

from perdure_activities.reuse.data_flow import iter_data_sources
from perdure_activities.reuse.dependencies import StepGroup, StepSet, list_dependents
from perdure_activities.reuse.flow_diff import list_closure_refs, uses_any_input
from perdure_activities.reuse.origin import OriginRun
from perdure_activities.reuse.outcomes import get_outcome
from perdure_activities.reuse.paths import PathLevel, get_pattern, resolve_levels
from perdure_activities.reuse.selection import Changes
from perdure_flow.compiler.program import NodeSite
from perdure_flow.contracts.node_paths import get_child_path_prefixes, get_top_level_node, is_in_tool_call
from perdure_flow.nodes import Http, Shell
from perdure_flow.templates.template import is_template, iter_strings, parse_template
from perdure_store.database import Database
from perdure_store.rows import ReusableStep, StoredNode

_RESOURCE_FIELDS = ("url", "command", "cwd")
"""The fields in which `run.id` names a resource. Elsewhere it may be only a label, which justifies no repeat."""


def discard_unusable_steps(database: Database, origin: OriginRun, changes: Changes) -> None:
    for path in list(_Exclusions(database, origin, changes).iter_paths()):
        origin.discard_step(path)


class _Exclusions:
    def __init__(self, database: Database, origin: OriginRun, changes: Changes) -> None:
        self._database = database
        self._origin = origin
        self._changes = changes
        self._flow = changes.compiled_flow
        self._is_plain = changes.is_plain()
        self._find_levels = cache(partial(resolve_levels, self._flow))
        self._reads_run_id = cache(self._does_closure_read_run_id)
        self._has_changed_request = cache(self._has_closure_changed_request)

    def iter_paths(self) -> Iterator[str]:
        failure_sources = StepSet(self._iter_failure_sources())
        for path, step in self._origin.steps.items():
            levels = self._find_levels(get_pattern(path))
            if not levels or step.status != "completed":
                continue
            site = levels[-1].site
            if site.node.kind == "approval" and not self._is_plain and self._guards_changed_effect(path):
                yield path
            elif site.node.kind == "effect":
                is_repeatable = site.node.is_idempotent and site.node.undo is None and not is_in_tool_call(path)
                is_stale_read = is_repeatable and path in failure_sources
                if is_stale_read or self._is_response_rejected(site, step) or self._shares_run_id(site, path):
                    yield path

    def _iter_failure_sources(self) -> Iterator[StepGroup]:
        """Yield the steps whose values have decided a failure, which would recur if they were all reused."""
        for path, row in self._origin.nodes.items():
            levels = resolve_levels(self._flow, path) if row.status == "failed" and row.error else []
            if levels and self._is_decided_by_values(levels[-1].site, row) and not self._is_failure_kept(levels):
                yield from (StepGroup(source_path) for source_path, _ in iter_data_sources(self._flow, levels))

    def _is_decided_by_values(self, site: NodeSite, row: StoredNode) -> bool:
        error = self._database.decode_json(row.error)
        diff = self._changes.flow_diff.compare_node(site.planned_node.ref)
        is_own_error = not error["message"].startswith(get_child_path_prefixes(row.path))
        if not is_own_error or diff is None or not (diff.has_same_result and diff.has_same_condition):
            return False
        is_exhausted_loop = row.type == "loop" and error["type"] == "limit"
        return row.type == "fail" or is_exhausted_loop or (error["type"] == "template" and self._is_plain)

    def _is_failure_kept(self, levels: list[PathLevel]) -> bool:
        """Return whether a model has received the failure, or `on_error` has handled it and it is not retried."""
        return any(
            level.body is None or (not self._changes.retries_handled_failures and self._has_handled_outcome(level))
            for level in levels
        )

    def _has_handled_outcome(self, level: PathLevel) -> bool:
        row = self._origin.nodes.get(level.prefix + level.name)
        return row is not None and row.status != "completed" and bool(get_outcome(self._database, level.site, row))

    def _is_response_rejected(self, site: NodeSite, step: ReusableStep) -> bool:
        """Return whether an edited `ok_status` or `ok_exit_codes` makes the step's response a failure."""
        node = site.node
        if self._is_plain or not isinstance(node, Http | Shell):
            return False
        diff = self._changes.flow_diff.compare_node(site.planned_node.ref)
        if diff is not None and diff.has_same_result:
            return False
        output = self._database.decode_json(step.output)
        if isinstance(node, Shell):
            return "exit_code" in output and output["exit_code"] not in node.ok_exit_codes
        return "status" in output and output["status"] not in (node.ok_status or range(200, 300))

    def _shares_run_id(self, site: NodeSite, path: str) -> bool:
        """Return whether the step has used `run.id`, and a dependent in its item or top-level node has yet to."""
        if "." not in path or not self._reads_run_id(site.planned_node.ref):
            return False
        return any(
            get_top_level_node(levels[-1].prefix) == get_top_level_node(path)
            and self._reads_run_id(levels[-1].site.planned_node.ref)
            and levels[-1].prefix + levels[-1].name not in self._origin.steps
            and not self._has_handled_outcome(levels[-1])
            for levels in self._iter_dependents_in_item(path)
        )

    def _does_closure_read_run_id(self, ref: str) -> bool:
        for node in (site.node for site in self._list_closure_sites(ref)):
            fields = [node.get_templated_field(name) for name in node.templated if name in _RESOURCE_FIELDS]
            templates = (parse_template(source) for _, source in iter_strings(fields) if is_template(source))
            if any(key_path[:2] == ("run", "id") for template in templates for key_path, _ in template.references):
                return True
        return False

    def _guards_changed_effect(self, path: str) -> bool:
        """Return whether an edit or an input may change the request of a side effect after the approval at `path`."""
        for levels in self._iter_dependents_in_item(path):
            if any(site.node.kind == "effect" for site in self._list_closure_sites(levels[-1].site.planned_node.ref)):
                sources = iter_data_sources(self._flow, levels)
                if any(self._has_changed_request(site.planned_node.ref) for _, site in sources):
                    return True
        return False

    def _has_closure_changed_request(self, ref: str) -> bool:
        for site in self._list_closure_sites(ref):
            diff = self._changes.flow_diff.compare_node(site.planned_node.ref)
            input_names = () if site.module.key else self._changes.input_names
            if diff is None or not diff.has_same_request or uses_any_input(site.planned_node.uses, input_names):
                return True
        return False

    def _list_closure_sites(self, ref: str) -> list[NodeSite]:
        return [self._flow.sites[inner_ref] for inner_ref in list_closure_refs(self._flow, ref)]

    def _iter_dependents_in_item(self, path: str) -> Iterator[list[PathLevel]]:
        """Yield the levels of the nodes that depend on the step at `path`, within its map item if it is in one."""
        item_prefix = ""
        for level in resolve_levels(self._flow, path):
            if level.site.node.kind == "map":
                item_prefix = f"{level.prefix}{level.name}[{level.index}]."
        for group in list_dependents(self._flow, path):
            if group.after_index is None and group.path.startswith(item_prefix):
                yield resolve_levels(self._flow, group.path)
